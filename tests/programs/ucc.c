/* Collectives of the kinds that run in UCC between nodes. */
#include "check.h"

#include <mpi-ext.h>

/* Checks four collectives on blocks of `int_count` ints, which have gaps on some ranks only. */
static void check_data_movement(MPI_Comm comm, int int_count) {
    int stride = 1 + rank % 3, last_rank = size - 1;
    MPI_Datatype type = create_strided_type(stride);
    int *send_buffer = allocate_untouched((long)int_count * stride * size);
    int *receive_buffer = allocate_untouched((long)int_count * stride * size);
    for (int destination = 0; destination < size; destination++)
        fill_pattern(send_buffer + destination * int_count * stride, int_count, stride, rank * size + destination);
    MPI_Alltoall(send_buffer, int_count, type, receive_buffer, int_count, type, comm);
    for (int i = 0; i < int_count * size; i++)
        CHECK_EQUAL(receive_buffer[i * stride], compute_pattern(i / int_count * size + rank, i % int_count));
    MPI_Allgather(send_buffer, int_count, type, receive_buffer, int_count, type, comm);
    for (int i = 0; i < int_count * size; i++)
        CHECK_EQUAL(receive_buffer[i * stride], compute_pattern(i / int_count * size, i % int_count));
    MPI_Gather(send_buffer + int_count * stride, int_count, type, receive_buffer, int_count, type, last_rank, comm);
    for (int i = 0; rank == last_rank && i < int_count * size; i++)
        CHECK_EQUAL(receive_buffer[i * stride], compute_pattern(i / int_count * size + 1, i % int_count));
    int *bcast_buffer =
        rank == last_rank ? allocate_pattern(int_count, stride, 7) : allocate_untouched((long)int_count * stride);
    MPI_Bcast(bcast_buffer, int_count, type, last_rank, comm);
    CHECK_PATTERN(bcast_buffer, int_count, stride, 7);
    MPI_Type_free(&type), free(send_buffer), free(receive_buffer), free(bcast_buffer);
}

CASE(derived_types) {
    FOR_COUNTS(int_count) check_data_movement(WORLD, int_count);
    check_communicator(WORLD, 100);
}

NAMED_CASE(on_a_duplicate) {
    MPI_Comm comm = duplicate_comm(WORLD);
    for (int round = 0; round < get_parameter("ROUNDS", 1); round++) check_data_movement(comm, 10);
    MPI_Comm_free(&comm);
}

/* More calls are outstanding than there are tags, and a blocking call runs meanwhile. The sums depend on their order. */
NAMED_CASE(nonblocking_sums_equal_blocking_ones) {
    enum { CALL_COUNT = 600 };
    double operands[CALL_COUNT], sums[CALL_COUNT], expected;
    MPI_Request requests[CALL_COUNT];
    for (int i = 0; i < CALL_COUNT; i++) {
        operands[i] = (double[]){0x1p60, i + 1, -0x1p60}[(rank + i) % 3];
        MPI_Iallreduce(operands + i, sums + i, 1, MPI_DOUBLE, MPI_SUM, WORLD, requests + i);
    }
    for (int i = CALL_COUNT; i-- > 0;) {
        MPI_Allreduce(operands + i, &expected, 1, MPI_DOUBLE, MPI_SUM, WORLD);
        wait_request(requests + i);
        CHECK(sums[i] == expected);
    }
}

#if OMPI_MAJOR_VERSION >= 5
NAMED_CASE(persistent_calls_start_in_any_order) {
    enum { CALL_COUNT = 5, INT_COUNT = 100000 };
    int *buffers[CALL_COUNT];
    MPI_Request requests[CALL_COUNT];
    for (int i = 0; i < CALL_COUNT; i++) {
        buffers[i] = allocate_untouched(INT_COUNT);
        MPI_Bcast_init(buffers[i], INT_COUNT, MPI_INT, 0, WORLD, MPI_INFO_NULL, requests + i);
    }
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < CALL_COUNT && rank == 0; i++) fill_pattern(buffers[i], INT_COUNT, 1, 10 * round + i);
        for (int i = 0; i < CALL_COUNT; i++) MPI_Start(requests + (i + rank * (round + 1)) % CALL_COUNT);
        MPI_Waitall(CALL_COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < CALL_COUNT; i++) CHECK_PATTERN(buffers[i], INT_COUNT, 1, 10 * round + i);
    }
    for (int i = 0; i < CALL_COUNT; i++) MPI_Request_free(requests + i), free(buffers[i]);
}
#endif

/* On 2 nodes of 2 ranks, mapped by node. The sum is 2 only if the terms of each node are added first. */
NAMED_CASE(floating_point_sums_on_a_duplicate_use_leaders) {
    MPI_Comm comm = duplicate_comm(WORLD);
    for (int call = 0; call < 40; call++) {
        double sum = (double[]){0x1p60, 1, -0x1p60, 1}[rank];
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, comm);
        CHECK(sum == 2);
    }
    MPI_Comm_free(&comm);
}

/* Runs the hierarchical (node-leader) collectives from every root, with and without MPI_IN_PLACE. */
NAMED_CASE(from_every_root) {
    FOR_COUNTS(int_count)
        for (int root = 0; root < size; root++) {
            SET_STEP("%d ints, root %d", int_count, root);
            bool in_place = (root + count_index) % 2, root_in_place = in_place && rank == root;
            int *operand = allocate_pattern(int_count, 1, rank);
            int *sum = in_place ? allocate_pattern(int_count, 1, rank) : allocate_untouched(int_count);
            MPI_Reduce(root_in_place ? MPI_IN_PLACE : operand, rank == root ? sum : NULL, int_count, MPI_INT, MPI_SUM,
                       root, WORLD);
            MPI_Bcast(sum, int_count, MPI_INT, root, WORLD);
            CHECK_PATTERN(operand, int_count, 1, rank);
            MPI_Allreduce(MPI_IN_PLACE, operand, int_count, MPI_INT, MPI_SUM, WORLD);
            for (int i = 0; i < int_count; i++) {
                int expected = 0;
                for (int r = 0; r < size; r++) expected += compute_pattern(r, i);
                CHECK(sum[i] == expected && operand[i] == expected);
            }
            free(operand), free(sum);
        }
}

/* In each iteration one rank passes one int too few. Ranks that depend on its data get an error, no rank hangs, and the
 * next call succeeds. */
NAMED_CASE(sizes_differ) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int full_count = 6; full_count < 400000; full_count *= 37)
        for (int short_rank = 0; short_rank < size; short_rank++) {
            SET_STEP("%d ints, rank %d passes one fewer", full_count, short_rank);
            int int_count = full_count - (rank == short_rank), root = (short_rank + 1) % size;
            int *send_buffer = allocate_pattern(full_count, 1, 0);
            int *receive_buffer = allocate_untouched(full_count * size);
            int error = MPI_Bcast(rank == root ? send_buffer : receive_buffer, int_count, MPI_INT, root, WORLD);
            CHECK(error || rank != short_rank);
            if (!error && rank != root) CHECK_PATTERN(receive_buffer, int_count, 1, 0);
            CHECK(MPI_Gather(send_buffer, int_count, MPI_INT, receive_buffer, int_count, MPI_INT, root, WORLD) ||
                  rank != root);
            CHECK(MPI_Reduce(send_buffer, receive_buffer, int_count, MPI_INT, MPI_SUM, root, WORLD) || rank != root);
            CHECK(MPI_Allreduce(send_buffer, receive_buffer, int_count, MPI_INT, MPI_SUM, WORLD));
            check_communicator(WORLD, 3);
            free(send_buffer), free(receive_buffer);
        }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* UCC neither sends nor receives an empty block, so it would not detect this mismatch. */
NAMED_CASE(alltoallv_block_that_is_not_expected) {
    int ones[size];
    int counts[size];
    int displacements[size];
    int *send_buffer = allocate_pattern(size, 1, 0);
    int *receive_buffer = allocate_untouched(size);
    for (int r = 0; r < size; r++) ones[r] = 1, counts[r] = rank != 0 || r != 1, displacements[r] = r;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int error =
        MPI_Alltoallv(send_buffer, ones, displacements, MPI_INT, receive_buffer, counts, displacements, MPI_INT, WORLD);
    if (rank == 0) CHECK_EQUAL(get_error_class(error), MPI_ERR_TRUNCATE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(send_buffer), free(receive_buffer);
}

/* UCC has no kernel for these types, but reports success. Open MPI may reject them. */
NAMED_CASE(wide_integers_and_half_floats) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
#ifdef MPI_INTEGER16
    __int128 wide_integer = (__int128)1 << 70;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &wide_integer, 1, MPI_INTEGER16, MPI_SUM, WORLD) || wide_integer == (__int128)size
                                                                                                              << 70);
#endif
#ifdef MPIX_C_FLOAT16
    /* The bit patterns of positive half-precision floats are ordered like their values. */
    uint16_t half_float = 0x3c00 + rank;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &half_float, 1, MPIX_C_FLOAT16, MPI_MAX, WORLD) ||
          half_float == 0x3c00 + size - 1);
#endif
    long double long_double = rank + 1;
    CHECK(!MPI_Allreduce(MPI_IN_PLACE, &long_double, 1, MPI_LONG_DOUBLE, MPI_MAX, WORLD) && long_double == size);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

MAIN(MPI_THREAD_SINGLE)
