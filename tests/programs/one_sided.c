/* One-sided calls: atomicity, ordering, locks, errors and resources. random_epochs.c checks layouts and epochs. */
#include "window.h"
#include <complex.h>
#include <dirent.h>
#include <pthread.h>

#define CHECK_CLASS(call, class) CHECK_EQUAL(get_error_class(call), class)

/* Reads a long from this rank's window, after all ranks have arrived. */
static long read_settled_long(const Window *window, int index) {
    barrier();
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window->handle);
    long value = ((long *)window->memory)[index];
    MPI_Win_unlock(rank, window->handle);
    return value;
}

enum { INCREMENT_COUNT = 150, ARRAY_LENGTH = 5000 };

/* Increments element 0 by fetch-and-add, element 1 by compare-and-swap, and all later ones by one accumulate. */
static void *increment_counters(void *argument) {
    const Window *window = argument;
    long ones[ARRAY_LENGTH], latest = -1, fetched, expected = 0;
    MPI_Aint base = window->bases[0];
    for (int i = 0; i < ARRAY_LENGTH; i++) ones[i] = 1;
    for (int i = 0; i < INCREMENT_COUNT; i++) {
        MPI_Accumulate(ones, ARRAY_LENGTH, MPI_LONG, 0, base + 16, ARRAY_LENGTH, MPI_LONG, MPI_SUM, window->handle);
        MPI_Fetch_and_op(ones, &fetched, MPI_LONG, 0, base, MPI_SUM, window->handle);
        MPI_Win_flush(0, window->handle);
        CHECK_RELATION(fetched, >, latest);
        latest = fetched;
        for (bool is_swapped = false; !is_swapped; is_swapped = fetched == expected, expected = fetched + is_swapped) {
            long incremented = expected + 1;
            MPI_Compare_and_swap(&incremented, &expected, &fetched, MPI_LONG, 0, base + 8, window->handle);
            MPI_Win_flush_local(0, window->handle);
        }
    }
    return NULL;
}

CASE(accumulates_are_atomic) {
    int thread_count = get_parameter("THREAD_MULTIPLE", 0) ? 3 : 1;
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, (2 + ARRAY_LENGTH) * sizeof(long));
        pthread_t threads[3];
        MPI_Win_lock_all(0, window.handle);
        for (int i = 1; i < thread_count; i++) pthread_create(&threads[i], NULL, increment_counters, &window);
        increment_counters(&window);
        for (int i = 1; i < thread_count; i++) pthread_join(threads[i], NULL);
        MPI_Win_unlock_all(window.handle);
        read_settled_long(&window, 0);
        for (int i = 0; rank == 0 && i < 2 + ARRAY_LENGTH; i++)
            CHECK_EQUAL(((long *)window.memory)[i], size * thread_count * INCREMENT_COUNT);
        free_window(&window);
    }
}

CASE(accumulates_are_ordered_and_may_fetch_more_than_they_update) {
    enum { N = 70000 };
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, N * sizeof(int));
        int *values = allocate_pattern(N, 1, rank), *fetched = allocate_untouched(N), increment = 5;
        MPI_Aint base = window.bases[next];
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.handle);
        MPI_Accumulate(values, N, MPI_INT, next, base, N, MPI_INT, MPI_REPLACE, window.handle);
        MPI_Accumulate(&increment, 1, MPI_INT, next, base + (N - 1) * sizeof(int), 1, MPI_INT, MPI_SUM, window.handle);
        MPI_Get_accumulate(&increment, 1, MPI_INT, fetched, N, MPI_INT, next, base, N, MPI_INT, MPI_SUM, window.handle);
        MPI_Win_unlock(next, window.handle);
        fetched[N - 1] -= increment;
        CHECK_PATTERN(fetched, N, 1, rank);
        int first_two[2];
        memcpy(first_two, (long[]){read_settled_long(&window, 0)}, sizeof first_two);
        CHECK(first_two[0] == compute_pattern(previous, 0) + increment && first_two[1] == compute_pattern(previous, 1));
        free(values), free(fetched), free_window(&window);
    }
}

CASE(exclusive_lock_excludes_other_origins) {
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, 2 * sizeof(long));
        for (int i = 0; i < 100; i++) {
            long pair[2];
            bool is_writer = i % 2;
            if (i % 4 == 0) MPI_Win_lock_all(0, window.handle);
            else MPI_Win_lock(is_writer ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, window.handle);
            MPI_Get(pair, 2, MPI_LONG, 0, window.bases[0], 2, MPI_LONG, window.handle), MPI_Win_flush(0, window.handle);
            CHECK_EQUAL(pair[0], pair[1]);
            for (int half = 0; is_writer && half < 2; half++) {
                pair[half]++;
                MPI_Put(&pair[half], 1, MPI_LONG, 0, window.bases[0] + 8 * half, 1, MPI_LONG, window.handle);
                if (half == 0) MPI_Win_flush(0, window.handle), sched_yield();
            }
            if (i % 4 == 0) MPI_Win_unlock_all(window.handle);
            else MPI_Win_unlock(0, window.handle);
        }
        CHECK_EQUAL(read_settled_long(&window, 1), rank == 0 ? 50 * size : 0);
        free_window(&window);
    }
}

/* Accumulates `operand` into `initial`, at an element after the first, and checks the two elements and the gaps. */
#define CHECK_REDUCTION(ctype, type, op, initial, operand, is_expected)                            \
    do {                                                                                           \
        ctype operands[2] = {operand, operand}, *elements = (ctype *)window.memory, result;        \
        SET_STEP("%s on %s", #op, #type);                                                          \
        elements[0] = elements[1] = initial;                                                       \
        MPI_Win_fence(0, window.handle);                                                           \
        MPI_Accumulate(operands, 2, type, next, window.bases[next], 2, type, op, window.handle);   \
        MPI_Win_fence(0, window.handle);                                                           \
        for (int i = 0; i < 2; i++) result = elements[i], CHECK(is_expected);                      \
    } while (0)

typedef struct { double value; int index; } DoubleInt;
typedef struct { short value; int index; } ShortInt;

CASE(predefined_operations_apply_to_their_types) {
    MPI_Datatype small_integer;
    MPI_Type_create_f90_integer(2, &small_integer);
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, 128);
        CHECK_REDUCTION(signed char, MPI_SIGNED_CHAR, MPI_MIN, 3, -4, result == -4);
        CHECK_REDUCTION(signed char, small_integer, MPI_MAX, 3, -4, result == 3);
        CHECK_REDUCTION(unsigned long, MPI_UNSIGNED_LONG, MPI_MAX, 3, -4ul, result == -4ul);
        CHECK_REDUCTION(MPI_Offset, MPI_OFFSET, MPI_MIN, 3, -4, result == -4);
        CHECK_REDUCTION(MPI_Aint, MPI_AINT, MPI_BOR, 3, 8, result == 11);
        CHECK_REDUCTION(unsigned char, MPI_BYTE, MPI_BXOR, 3, 6, result == 5);
        CHECK_REDUCTION(short, MPI_SHORT, MPI_BAND, 3, 6, result == 2);
        CHECK_REDUCTION(bool, MPI_C_BOOL, MPI_LXOR, true, true, !result);
        CHECK_REDUCTION(int, MPI_INT, MPI_LAND, 2, 4, result == 1);
        CHECK_REDUCTION(int, MPI_LOGICAL, MPI_LOR, 0, 1, result == 1);
        CHECK_REDUCTION(float, MPI_REAL, MPI_PROD, 1.5, 3, result == 4.5);
        CHECK_REDUCTION(long double, MPI_LONG_DOUBLE, MPI_SUM, 1, 0x1p-60L, result == 1 + 0x1p-60L);
        CHECK_REDUCTION(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, 1 + 2 * I, 3 * I, result == -6 + 3 * I);
        CHECK_REDUCTION(DoubleInt, MPI_DOUBLE_INT, MPI_MINLOC, ((DoubleInt){2, 7}), ((DoubleInt){2, 3}),
                        result.index == 3);
        CHECK_REDUCTION(ShortInt, MPI_SHORT_INT, MPI_MAXLOC, ((ShortInt){2, 1}), ((ShortInt){9, 3}), result.index == 3);
        free_window(&window);
    }
}

CASE(invalid_access_returns_its_class_and_modifies_nothing) {
    enum { N = 100000 };
    int *values = allocate_pattern(N + 1, 1, rank), *result = allocate_untouched(N + 1);
    MPI_Datatype strided = create_strided_type(2), backward = create_strided_type(-1);
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, N * sizeof(int));
        MPI_Win handle = window.handle;
        MPI_Aint base = window.bases[next];
        MPI_Win_set_errhandler(handle, MPI_ERRORS_RETURN);
        for (int has_had_epochs = 0; has_had_epochs < 2; has_had_epochs++) {
            CHECK_CLASS(MPI_Put(values, 1, MPI_INT, next, base, 1, MPI_INT, handle), MPI_ERR_RMA_SYNC);
            CHECK_CLASS(MPI_Win_flush(next, handle), MPI_ERR_RMA_SYNC);
            CHECK_CLASS(MPI_Win_unlock(next, handle), MPI_ERR_RMA_SYNC);
            CHECK_CLASS(MPI_Win_unlock_all(handle), MPI_ERR_RMA_SYNC);
            CHECK_CLASS(MPI_Win_complete(handle), MPI_ERR_RMA_SYNC);
            CHECK_CLASS(MPI_Win_wait(handle), MPI_ERR_RMA_SYNC);
            MPI_Win_fence(0, handle), MPI_Win_fence(MPI_MODE_NOSUCCEED, handle);
        }
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, handle);
        CHECK_CLASS(MPI_Win_lock(MPI_LOCK_SHARED, next, 0, handle), MPI_ERR_RMA_SYNC);
        CHECK_CLASS(MPI_Win_lock_all(0, handle), MPI_ERR_RMA_SYNC);
        CHECK_CLASS(MPI_Win_flush(size, handle), MPI_ERR_RANK);
        if (size > 1)
            CHECK_CLASS(MPI_Put(values, 1, MPI_INT, rank, window.bases[rank], 1, MPI_INT, handle), MPI_ERR_RMA_SYNC);
        CHECK_CLASS(MPI_Put(values, 2, MPI_INT, next, base, 1, MPI_INT, handle), MPI_ERR_TRUNCATE);
        CHECK_CLASS(MPI_Get(result, 1, MPI_INT, next, base, 2, MPI_INT, handle), MPI_ERR_TRUNCATE);
        CHECK_CLASS(MPI_Fetch_and_op(values, result, MPI_FLOAT, next, base, MPI_BAND, handle), MPI_ERR_OP);
#define CHECK_RANGE_ERROR(call) CHECK_CLASS((call) ?: MPI_Win_flush(next, handle), MPI_ERR_RMA_RANGE)
        CHECK_RANGE_ERROR(MPI_Put(values, N + 1, MPI_INT, next, base, N + 1, MPI_INT, handle));
        CHECK_RANGE_ERROR(MPI_Put(values, 1, MPI_INT, next, base + N * sizeof(int) - 3, 1, MPI_INT, handle));
        CHECK_RANGE_ERROR(MPI_Put(values, 1, MPI_INT, next, INTPTR_MAX, 1, MPI_INT, handle));
        CHECK_RANGE_ERROR(MPI_Put(values, 2, MPI_INT, next, base, 2, backward, handle));
        CHECK_RANGE_ERROR(MPI_Accumulate(values, N / 2 + 1, MPI_INT, next, base, N / 2 + 1, strided, MPI_SUM, handle));
        CHECK_RANGE_ERROR(MPI_Get(result, N + 1, MPI_INT, next, base, N + 1, MPI_INT, handle));
        MPI_Request request;
        int error = MPI_Rget(result, 1, MPI_INT, next, base + N * sizeof(int), 1, MPI_INT, handle, &request);
        CHECK_CLASS(error ?: MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_RMA_RANGE);
        CHECK_CLASS(MPI_Win_unlock(next, handle), MPI_SUCCESS);
        CHECK_CLASS(MPI_Win_attach(handle, window.memory + 4, 4),
                    flavor == DYNAMIC ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR);
        CHECK_CLASS(MPI_Win_detach(handle, window.memory + 4), flavor == DYNAMIC ? MPI_ERR_BASE : MPI_ERR_RMA_FLAVOR);
        read_settled_long(&window, 0);
        for (int i = 0; i < N; i++) CHECK(((int *)window.memory)[i] == 0 && result[i] == UNTOUCHED);
        free_window(&window);
    }
    MPI_Type_free(&strided), MPI_Type_free(&backward), free(values), free(result);
}

CASE(one_operation_may_span_attached_regions) {
    int *memory = allocate_untouched(4), values[2] = {compute_pattern(rank, 0), compute_pattern(rank, 1)};
    MPI_Aint base, next_base;
    MPI_Datatype strided = create_strided_type(2);
    MPI_Win handle;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &handle), MPI_Win_set_errhandler(handle, MPI_ERRORS_RETURN);
    MPI_Win_attach(handle, memory, sizeof(int)), MPI_Win_attach(handle, memory + 2, sizeof(int));
    MPI_Get_address(memory, &base);
    MPI_Sendrecv(&base, 1, MPI_AINT, previous, 0, &next_base, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    for (int is_detached = 0; is_detached < 2; is_detached++, values[0]++) {
        MPI_Win_fence(0, handle);
        int error = MPI_Put(values, 2, MPI_INT, next, next_base, 2, strided, handle);
        CHECK_CLASS(MPI_Win_fence(0, handle) ?: error, is_detached ? MPI_ERR_RMA_RANGE : MPI_SUCCESS);
        CHECK_PATTERN(memory, 2, 2, previous);
        MPI_Win_detach(handle, memory + 2 * !is_detached);
    }
    MPI_Win_free(&handle), MPI_Type_free(&strided), free(memory);
}

CASE(shared_memory_is_adjacent_or_aligned) {
    enum { ALIGNMENT = 1 << 21 };
    MPI_Comm node;
    MPI_Info info;
    MPI_Win handle;
    MPI_Aint bytes;
    int node_rank, node_size, unit, *own, *first;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &node_rank), MPI_Comm_size(node, &node_size);
    /* Rank r has r ints, and the window outlives its communicator. */
    MPI_Win_allocate_shared(node_rank * sizeof(int), sizeof(int), MPI_INFO_NULL, node, &own, &handle),
        MPI_Comm_free(&node);
    for (int i = 0; i < node_rank; i++) own[i] = node_rank;
    MPI_Win_fence(0, handle);
    MPI_Win_shared_query(handle, MPI_PROC_NULL, &bytes, &unit, &first);
    CHECK(bytes == (node_size > 1) * sizeof(int) && unit == sizeof(int));
    for (int r = 1; r < node_size; r++)
        for (int i = 0; i < r; i++) CHECK_EQUAL(*first++, r);
    MPI_Win_free(&handle);

    MPI_Info_create(&info), MPI_Info_set(info, "mpi_minimum_memory_alignment", "2097152");
    MPI_Win_allocate(sizeof(int), sizeof(int), info, WORLD, &own, &handle), MPI_Info_free(&info);
    CHECK_EQUAL((uintptr_t)own % ALIGNMENT, 0);
    MPI_Win_fence(0, handle), MPI_Put(&rank, 1, MPI_INT, next, 0, 1, MPI_INT, handle), MPI_Win_fence(0, handle);
    CHECK_EQUAL(*own, previous);
    MPI_Win_free(&handle);
}

CASE(allocation_that_is_too_large_fails_on_all_ranks) {
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Win handle;
    void *memory;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_allocate(rank == size - 1 ? INTPTR_MAX : 8, 1, MPI_INFO_NULL, comm, &memory, &handle) != MPI_SUCCESS);
    check_communicator(comm, 1), MPI_Comm_free(&comm);
}

/* Rank 0 stays outside MPI until the last rank has completed its epoch. */
CASE(target_outside_mpi_serves_its_window) {
    enum { N = 300000 };
    MPI_Datatype strided = create_strided_type(2);
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, 2 * N * sizeof(int));
        int *values = allocate_pattern(N, 1, 1), *result = allocate_untouched(N);
        char flag_name[] = {'d', 'o', 'n', 'e', '0' + flavor, 0};
        barrier();
        if (rank == size - 1) {
            MPI_Request request;
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
            MPI_Put(values, N, MPI_INT, 0, window.bases[0], N, MPI_INT, window.handle), MPI_Win_flush(0, window.handle);
            MPI_Get(result, N, MPI_INT, 0, window.bases[0], N, MPI_INT, window.handle), MPI_Win_flush(0, window.handle);
            CHECK_PATTERN(result, N, 1, 1);
            memset(result, 0, N * sizeof(int));
            MPI_Accumulate(values, N, MPI_INT, 0, window.bases[0], N, strided, MPI_REPLACE, window.handle);
            MPI_Rget_accumulate(NULL, 0, MPI_INT, result, N, MPI_INT, 0, window.bases[0], N, strided, MPI_NO_OP,
                                window.handle, &request);
            wait_request(&request);
            CHECK_PATTERN(result, N, 1, 1);
            MPI_Win_unlock(0, window.handle);
            create_flag_file(flag_name);
        }
        if (rank == 0) wait_for_flag_file(flag_name);
        free(values), free(result), free_window(&window);
    }
    MPI_Type_free(&strided);
}

/* After a flush, the release of a shared lock is a message of its own, which the absent target has to execute. */
CASE(lock_follows_unlock_all_while_target_is_outside_mpi) {
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, sizeof(int));
        char flag_name[] = {'l', 'o', 'c', 'k', '0' + flavor, 0};
        barrier();
        if (rank == size - 1) {
            int result = 0;
            MPI_Win_lock_all(0, window.handle);
            MPI_Accumulate(&size, 1, MPI_INT, 0, window.bases[0], 1, MPI_INT, MPI_SUM, window.handle);
            /* The target's progress thread goes back to sleep. */
            MPI_Win_flush(0, window.handle), usleep(20000), MPI_Win_unlock_all(window.handle);
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.handle);
            MPI_Get(&result, 1, MPI_INT, 0, window.bases[0], 1, MPI_INT, window.handle);
            MPI_Win_unlock(0, window.handle);
            CHECK_EQUAL(result, size);
            create_flag_file(flag_name);
        }
        if (rank == 0) wait_for_flag_file(flag_name);
        free_window(&window);
    }
}

/* Sends more layouts than a target caches, and then 2 layouts many times. */
NAMED_CASE(layout_is_sent_once_while_it_is_cached) {
    enum { TYPE_COUNT = 20, N = 10 };
    Window window = create_window(CREATED, N * (2 + TYPE_COUNT) * sizeof(int));
    MPI_Datatype types[TYPE_COUNT];
    for (int i = 0; i < TYPE_COUNT; i++) types[i] = create_strided_type(2 + i);
    for (int i = 0; i < TYPE_COUNT + 50; i++) {
        int index = i < TYPE_COUNT ? i : i % 2, *values = allocate_pattern(N, 1, i);
        MPI_Win_fence(0, window.handle), MPI_Put(values, N, MPI_INT, next, 0, N, types[index], window.handle);
        MPI_Win_fence(0, window.handle), free(values);
        for (int k = 0; k < N; k++) CHECK_EQUAL(((int *)window.memory)[k * (2 + index)], compute_pattern(i, k));
    }
    for (int i = 0; i < TYPE_COUNT; i++) MPI_Type_free(&types[i]);
    free_window(&window);
}

static long count_descriptors_and_mappings(void) {
    long count = 0;
    char line[512];
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *mappings = fopen("/proc/self/maps", "r");
    while (readdir(descriptors)) count++;
    while (fgets(line, sizeof line, mappings)) count += strstr(line, "memfd:tandem") != NULL;
    closedir(descriptors), fclose(mappings);
    return count;
}

NAMED_CASE(freed_windows_leak_nothing) {
    long baseline_kib = 0, baseline_count = 0, round_count = get_parameter("ROUNDS", 0);
    int values[2] = {0};
    for (int round = 0; round < round_count; round++) {
        if (round == round_count / 4)
            baseline_kib = read_memory_kib("RssAnon"), baseline_count = count_descriptors_and_mappings();
        Window window = create_window(round % FLAVOR_COUNT, 1 << 14);
        MPI_Datatype strided = create_strided_type(2 + round % 100);
        MPI_Request request;
        MPI_Win_lock_all(0, window.handle);
        MPI_Rget(values, 2, MPI_INT, next, window.bases[next], 2, strided, window.handle, &request),
            wait_request(&request);
        MPI_Win_unlock_all(window.handle), MPI_Type_free(&strided), free_window(&window);
    }
    CHECK_AT_MOST(read_memory_kib("RssAnon") - baseline_kib, 512);
    CHECK_EQUAL(count_descriptors_and_mappings(), baseline_count);
}

/* MPI_Finalize frees these windows, one of them in an open epoch. */
NAMED_CASE(windows_are_left_open) {
    Window window = create_window(CREATED, 8);
    long value = rank;
    create_window(ALLOCATED, 8);
    MPI_Win_lock_all(0, window.handle), MPI_Put(&value, 1, MPI_LONG, next, 0, 1, MPI_LONG, window.handle);
    MPI_Win_flush(next, window.handle), barrier(), MPI_Win_sync(window.handle);
    CHECK_EQUAL(*(long *)window.memory, previous);
}

MAIN(get_parameter("THREAD_MULTIPLE", 0) ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE)
