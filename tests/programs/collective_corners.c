/* Legal collective calls that Open MPI's own algorithms, or UCC, handle incorrectly. */
#include "check.h"

/* Calls the collective in the call mode that the variable `mode` selects: 0 is blocking, 1 nonblocking, 2
 * persistent. */
#define CALL(name, nonblocking_name, ...)                                                            \
    do {                                                                                             \
        MPI_Request request = MPI_REQUEST_NULL;                                                      \
        if (mode == 0) MPI_##name(__VA_ARGS__);                                                      \
        if (mode == 1) MPI_##nonblocking_name(__VA_ARGS__, &request);                                \
        if (mode == 2) MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, &request), MPI_Start(&request); \
        wait_request(&request);                                                                      \
        if (mode == 2) MPI_Request_free(&request);                                                   \
    } while (0)
#define FOR_CALL_MODES for (int mode = 0; mode < 3; mode++)

static MPI_Datatype create_vector_type(int count, int block_length, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(count, block_length, stride, MPI_INT, &type);
    return commit_type(type);
}

CASE(allgather_copies_the_whole_local_block_between_strided_types) {
    FOR_CALL_MODES
        for (int int_count = 16385; int_count < 50000; int_count += 16386) {
            MPI_Datatype stride_2_type = create_vector_type(int_count, 1, 2);
            MPI_Datatype stride_3_type =
                resize_type(create_vector_type(int_count, 1, 3), 0, 3 * int_count * sizeof(int));
            int *send_buffer = allocate_pattern(int_count, 2, rank);
            int *receive_buffer = allocate_untouched(3 * int_count * size);
            CALL(Allgather, Iallgather, send_buffer, 1, stride_2_type, receive_buffer, 1, stride_3_type, WORLD);
            for (int i = 0; i < 3 * int_count * size; i++)
                CHECK_EQUAL(receive_buffer[i],
                            i % 3 ? UNTOUCHED : compute_pattern(i / 3 / int_count, i / 3 % int_count));
            MPI_Type_free(&stride_2_type), MPI_Type_free(&stride_3_type), free(send_buffer), free(receive_buffer);
        }
}

CASE(type_may_interleave_with_its_own_repetitions) {
    enum { COLUMN_COUNT = 3 };
    FOR_CALL_MODES
        for (int row_count = 2; row_count < 30000; row_count *= 11) {
            int int_count = row_count * COLUMN_COUNT;
            int *original = allocate_pattern(int_count, 1, rank);
            int *scattered = allocate_untouched(int_count);
            int *gathered = allocate_untouched(int_count * size);
            MPI_Datatype column = resize_type(create_vector_type(row_count, 1, COLUMN_COUNT), 0, sizeof(int));
            MPI_Datatype interleaved_type = resize_type(create_vector_type(int_count, 1, size), 0, sizeof(int));
            CALL(Gather, Igather, original, COLUMN_COUNT, column, gathered, int_count, MPI_INT, 1, WORLD);
            for (int i = 0; rank == 1 && i < int_count * size; i++)
                CHECK_EQUAL(gathered[i],
                            compute_pattern(i / int_count, i % row_count * COLUMN_COUNT + i % int_count / row_count));
            CALL(Scatter, Iscatter, gathered, int_count, MPI_INT, scattered, COLUMN_COUNT, column, 1, WORLD);
            CHECK_PATTERN(scattered, int_count, 1, rank);
            CALL(Allgather, Iallgather, original, int_count, MPI_INT, gathered, 1, interleaved_type, WORLD);
            for (int i = 0; i < int_count * size; i++) CHECK_EQUAL(gathered[i], compute_pattern(i % size, i / size));
            CALL(Alltoall, Ialltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, gathered, 1, interleaved_type, WORLD);
            for (int i = 0; i < int_count * size; i++) CHECK_EQUAL(gathered[i], compute_pattern(rank, i / size));
            MPI_Type_free(&column), MPI_Type_free(&interleaved_type), free(original), free(scattered), free(gathered);
        }
}

CASE(allgatherv_with_send_types_and_gaps_that_differ_by_rank) {
    FOR_CALL_MODES
        for (int base_count = 1; base_count < 60000; base_count *= 14) {
            int counts[size], displacements[size], end = 0, int_count = base_count * (rank + 1);
            for (int k = 0; k < size; k++) {
                int r = (k + rank) % size;
                counts[r] = base_count * (r + 1), displacements[r] = end + rank, end += counts[r] + rank;
            }
            MPI_Datatype type = create_vector_type(rank % 2 ? int_count : 1, 1, 1);
            int *send_buffer = allocate_pattern(int_count, 1, rank), *receive_buffer = allocate_untouched(end);
            CALL(Allgatherv, Iallgatherv, send_buffer, rank % 2 ? 1 : int_count, type, receive_buffer, counts,
                 displacements, MPI_INT, WORLD);
            for (int r = 0; r < size; r++)
                for (int i = -rank; i < counts[r]; i++)
                    CHECK_EQUAL(receive_buffer[displacements[r] + i], i < 0 ? UNTOUCHED : compute_pattern(r, i));
            MPI_Type_free(&type), free(send_buffer), free(receive_buffer);
        }
}

CASE(zero_count_matches_nonzero_count_of_an_empty_type) {
    MPI_Datatype empty_type = create_vector_type(0, 1, 1);
    FOR_CALL_MODES
        for (int empty_type_parity = 0; empty_type_parity < 3; empty_type_parity++) {
            MPI_Datatype type = rank % 2 == empty_type_parity ? empty_type : MPI_INT;
            int count = type == empty_type ? 5 : 0;
            int send_buffer = 1;
            int *receive_buffer = allocate_untouched(0);
            int counts[size];
            int zeros[size];
            for (int r = 0; r < size; r++) counts[r] = count, zeros[r] = 0;
            CALL(Bcast, Ibcast, receive_buffer, count, type, 0, WORLD);
            CALL(Gather, Igather, &send_buffer, count, type, receive_buffer, count, type, 0, WORLD);
            CALL(Gatherv, Igatherv, &send_buffer, count, type, receive_buffer, counts, zeros, type, 1, WORLD);
            CALL(Scatter, Iscatter, &send_buffer, count, type, receive_buffer, count, type, 1, WORLD);
            CALL(Scatterv, Iscatterv, &send_buffer, counts, zeros, type, receive_buffer, count, type, 0, WORLD);
            CALL(Allgather, Iallgather, &send_buffer, count, type, receive_buffer, count, type, WORLD);
            CALL(Allgatherv, Iallgatherv, &send_buffer, count, type, receive_buffer, counts, zeros, type, WORLD);
            CALL(Alltoall, Ialltoall, &send_buffer, count, type, receive_buffer, count, type, WORLD);
            CALL(Alltoallv, Ialltoallv, &send_buffer, counts, zeros, type, receive_buffer, counts, zeros, type, WORLD);
            CHECK_PATTERN(receive_buffer, 0, 1, 0), free(receive_buffer);
            check_communicator(WORLD, 2);
        }
    MPI_Type_free(&empty_type);
}

CASE(alltoallw_with_negative_extents_and_displacements_in_bytes) {
    enum { INT_COUNT = 6 };
    MPI_Datatype reversed_type = create_strided_type(-1), int_types[size], reversed_types[size];
    int counts[size], first_offsets[size], last_offsets[size];
    for (int r = 0; r < size; r++) {
        counts[r] = INT_COUNT, int_types[r] = MPI_INT, reversed_types[r] = reversed_type;
        first_offsets[r] = r * INT_COUNT * sizeof(int);
        last_offsets[r] = first_offsets[r] + (INT_COUNT - 1) * sizeof(int);
    }
    FOR_CALL_MODES {
        int *send_buffer = allocate_pattern(INT_COUNT * size, 1, rank);
        int *receive_buffer = allocate_untouched(INT_COUNT * size);
        CALL(Alltoallw, Ialltoallw, send_buffer, counts, last_offsets, reversed_types, receive_buffer, counts,
             first_offsets, int_types, WORLD);
        for (int i = 0; i < INT_COUNT * size; i++)
            CHECK_EQUAL(receive_buffer[i],
                        compute_pattern(i / INT_COUNT, rank * INT_COUNT + INT_COUNT - 1 - i % INT_COUNT));
        CALL(Alltoallw, Ialltoallw, send_buffer, counts, first_offsets + 1, int_types, receive_buffer, counts,
             last_offsets + 1, reversed_types, MPI_COMM_SELF);
        for (int i = 0; i < INT_COUNT; i++)
            CHECK_EQUAL(receive_buffer[INT_COUNT + i], compute_pattern(rank, 2 * INT_COUNT - 1 - i));
        free(send_buffer), free(receive_buffer);
    }
    MPI_Type_free(&reversed_type);
}

CASE(in_place_alltoallw_in_which_one_rank_has_no_data) {
    MPI_Datatype types[size];
    int counts[size], displacements[size], data[size];
    FOR_CALL_MODES
        for (int idle_rank = 0; idle_rank < size; idle_rank++) {
            for (int r = 0; r < size; r++) {
                types[r] = MPI_INT;
                counts[r] = r != idle_rank && rank != idle_rank;
                displacements[r] = r * sizeof(int);
                data[r] = rank;
            }
            CALL(Alltoallw, Ialltoallw, MPI_IN_PLACE, NULL, NULL, NULL, data, counts, displacements, types, WORLD);
            for (int r = 0; r < size; r++) CHECK_EQUAL(data[r], counts[r] ? r : rank);
            int sum = 1;
            CALL(Allreduce, Iallreduce, MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD);
            CHECK_EQUAL(sum, size);
        }
}

CASE(persistent_collective_restarts_after_its_type_is_freed) {
    enum { INT_COUNT = 5000 };
    int *data = allocate_untouched(2 * INT_COUNT);
    MPI_Datatype type = create_strided_type(2);
    MPI_Request request;
    MPI_Bcast_init(data, INT_COUNT, type, 0, WORLD, MPI_INFO_NULL, &request);
    for (int round = 0; round < 4; round++) {
        MPI_Type_free(&type), type = create_strided_type(3 + round);
        if (rank == 0) fill_pattern(data, INT_COUNT, 2, round);
        MPI_Start(&request), wait_request(&request);
        CHECK_PATTERN(data, INT_COUNT, 2, round);
    }
    MPI_Request_free(&request), MPI_Type_free(&type), free(data);
}

/* Roots and leaves do not wait, so a fast rank can wrap around a shared buffer that a slow rank is still reading. */
CASE(one_slow_rank_among_back_to_back_rooted_collectives) {
    for (int slow_rank = 0; slow_rank < size; slow_rank++)
        for (int int_count = 1; int_count < 20000; int_count *= 26) {
            int *data = allocate_untouched(int_count);
            int *results = allocate_untouched(int_count * size);
            int root = slow_rank / 2;
            for (int i = 0, call_count = int_count < 1000 ? 200 : 20; i < 3 * call_count; i++) {
                if (rank == slow_rank && i % call_count == 0) usleep(2000);
                fill_pattern(data, int_count, 1, i + rank);
                if (i / call_count == 0)
                    MPI_Bcast(data, int_count, MPI_INT, root, WORLD), CHECK_PATTERN(data, int_count, 1, i + root);
                if (i / call_count == 1) MPI_Gather(data, int_count, MPI_INT, results, int_count, MPI_INT, root, WORLD);
                if (i / call_count == 2) MPI_Reduce(data, results, int_count, MPI_INT, MPI_BXOR, root, WORLD);
                for (int k = 0; i >= call_count && rank == root && k < int_count; k++) {
                    int expected_xor = 0;
                    for (int r = 0; r < size; r++) {
                        expected_xor ^= compute_pattern(i + r, k);
                        if (i / call_count == 1) CHECK_EQUAL(results[r * int_count + k], compute_pattern(i + r, k));
                    }
                    if (i / call_count == 2) CHECK_EQUAL(results[k], expected_xor);
                }
            }
            free(data), free(results);
        }
}

CASE(barrier_blocks_until_the_last_rank_enters) {
    FOR_CALL_MODES
        for (int late_rank = 0; late_rank < size; late_rank++) {
            char flag_file[32];
            snprintf(flag_file, sizeof flag_file, "arrived.%d.%d", mode, late_rank);
            if (rank == late_rank) usleep(3000), create_flag_file(flag_file);
            CALL(Barrier, Ibarrier, WORLD);
            CHECK(!access(flag_file, F_OK));
        }
}

MAIN(MPI_THREAD_SINGLE)
