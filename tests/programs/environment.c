/* Programs whose process state, or whose use of the rest of Open MPI, affects tandem. */
#include <dlfcn.h>
#include <fenv.h>

#include "check.h"

enum { TRAPS = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW };

__attribute__((constructor)) static void enable_traps_if_requested(void) {
    if (get_parameter("ENABLE_TRAPS", 0)) feenableexcept(TRAPS);
}

/* UCX selects a protocol, in floating point, at the first message of each kind. */
NAMED_CASE(floating_point_traps_stay_enabled_and_silent) {
    MPI_Datatype strided = create_strided_type(2);
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count, 2, rank), *receive_buffer = allocate_untouched(2L * int_count);
        MPI_Sendrecv(send_buffer, int_count, strided, next, 0, receive_buffer, int_count, strided, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, int_count, 2, previous);
        check_communicator(WORLD, int_count);
        free(send_buffer), free(receive_buffer);
    }
    MPI_Type_free(&strided);
    CHECK_EQUAL(fegetexcept(), TRAPS);
}

NAMED_CASE(one_byte_fortran_integers_are_signed) {
    MPI_Datatype types[2];
    MPI_Type_create_f90_integer(2, &types[0]);
    MPI_Type_match_size(MPI_TYPECLASS_INTEGER, 1, &types[1]);
    for (int i = 0; i < LENGTH(types); i++) {
        int8_t value = 1 - 2 * rank, minimum, maximum;
        MPI_Allreduce(&value, &minimum, 1, types[i], MPI_MIN, WORLD);
        MPI_Allreduce(&value, &maximum, 1, types[i], MPI_MAX, WORLD);
        CHECK_EQUAL(minimum, 3 - 2 * size);
        CHECK_EQUAL(maximum, 1);
        MPI_Reduce_local(&minimum, &maximum, 1, types[i], MPI_MAX);
        CHECK_EQUAL(maximum, 1);
    }
    uint8_t value = rank ? 200 : 1, maximum;
    MPI_Allreduce(&value, &maximum, 1, MPI_UINT8_T, MPI_MAX, WORLD);
    CHECK_EQUAL(maximum, 200);
}

NAMED_CASE(buffered_start_without_space_fails) {
    int value = 7;
    MPI_Request request;
    barrier();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Bsend_init(&value, 1, MPI_INT, next, 0, WORLD, &request);
    CHECK_EQUAL(get_error_class(MPI_Start(&request)), MPI_ERR_BUFFER);
    MPI_Request_free(&request);
    /* Open MPI drops the result of MPI_Startall, so the error must also come from the wait. */
    MPI_Bsend_init(&value, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Startall(1, &request);
    CHECK_EQUAL(get_error_class(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPI_ERR_BUFFER);
}

static void send_synchronously(int message_count) {
    for (int i = 0, value = UNTOUCHED; i < message_count; i++) {
        if (rank == 0) MPI_Ssend(&i, 1, MPI_INT, 1, 0, WORLD);
        if (rank != 1) continue;
        MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_EQUAL(value, i);
    }
}

NAMED_CASE(synchronous_sends_do_not_leak) {
    send_synchronously(200);
    long before_kib = read_data_kib();
    send_synchronously(3000);
    CHECK_AT_MOST(read_data_kib() - before_kib, 1024);
}

NAMED_CASE(unexpected_large_payloads_stay_at_the_sender) {
    enum { INT_COUNT = 1 << 18, MESSAGE_COUNT = 64 };
    int *buffer = rank == 0 ? allocate_pattern(INT_COUNT, 1, 0) : allocate_untouched(INT_COUNT);
    MPI_Request requests[MESSAGE_COUNT];
    check_communicator(WORLD, 1);
    long before_kib = read_data_kib();
    if (rank == 0) {
        for (int i = 0; i < MESSAGE_COUNT; i++) MPI_Isend(buffer, INT_COUNT, MPI_INT, 1, 0, WORLD, &requests[i]);
        MPI_Send(NULL, 0, MPI_INT, 1, 1, WORLD);
        MPI_Waitall(MESSAGE_COUNT, requests, MPI_STATUSES_IGNORE);
    } else {
        MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK_AT_MOST(read_data_kib() - before_kib, 16 << 10);
        for (int i = 0; i < MESSAGE_COUNT; i++) MPI_Recv(buffer, INT_COUNT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(buffer, INT_COUNT, 1, 0);
    }
}

/* Each type has its own stride, and so its own shape. In all they send 8 * TYPE_COUNT bytes. */
NAMED_CASE(many_distinct_datatypes) {
    int type_count = get_parameter("TYPE_COUNT", 0), *send_buffer = allocate_pattern(type_count + 3, 1, 0), pair[2];
    for (int i = 0; i < type_count; i++) {
        MPI_Datatype type;
        MPI_Type_vector(2, 1, 2 + i, MPI_INT, &type);
        type = commit_type(type);
        MPI_Sendrecv(send_buffer, 1, type, next, 0, pair, 2, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_EQUAL(pair[1], compute_pattern(0, 2 + i));
        MPI_Type_free(&type);
    }
}

typedef int (*ProgressRegistration)(int (*callback)(void));
static long progress_call_count;
static int count_progress_call(void) { return progress_call_count++, 0; }

/* On 2 ranks. A stock one-sided component serves its peers from Open MPI's progress, even if every wait is short. */
NAMED_CASE(waits_drive_open_mpi_while_a_window_exists) {
    enum { ROUND_COUNT = 1000 };
    MPI_Win window;
    int *memory;
    MPI_Win_allocate(sizeof(int), 1, MPI_INFO_NULL, WORLD, &memory, &window);
    ((ProgressRegistration)dlsym(RTLD_DEFAULT, "opal_progress_register"))(count_progress_call);
    int rounds_with_progress = 0;
    for (int i = 0; i < ROUND_COUNT; i++) {
        long before = progress_call_count;
        /* Rank 1 replies late, so that rank 0 has to wait. */
        if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
        MPI_Recv(NULL, 0, MPI_INT, next, 0, WORLD, MPI_STATUS_IGNORE);
        for (double start = MPI_Wtime(); rank == 1 && MPI_Wtime() - start < 1e-6;) continue;
        if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        rounds_with_progress += progress_call_count > before;
    }
    if (rank == 0) CHECK_RELATION(rounds_with_progress, >=, ROUND_COUNT / 2);
    ((ProgressRegistration)dlsym(RTLD_DEFAULT, "opal_progress_unregister"))(count_progress_call);
    MPI_Win_free(&window);
}

NAMED_CASE(passive_target_between_hosts) {
    long counter = 0, increment = 1, fetched;
    MPI_Win window;
    MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, WORLD, &window);
    for (int i = 0; rank == 1 && i < 50; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Fetch_and_op(&increment, &fetched, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        CHECK_EQUAL(fetched, i);
    }
    barrier();
    MPI_Win_free(&window);
    CHECK_EQUAL(counter, rank == 0 ? 50 : 0);
}

NAMED_CASE(sums_of_every_size) { FOR_COUNTS(int_count) check_communicator(WORLD, int_count); }

NAMED_CASE(large_broadcast) {
    enum { INT_COUNT = 1 << 18 };
    int *buffer = rank == 0 ? allocate_pattern(INT_COUNT, 1, 0) : allocate_untouched(INT_COUNT);
    MPI_Bcast(buffer, INT_COUNT, MPI_INT, 0, WORLD);
    CHECK_PATTERN(buffer, INT_COUNT, 1, 0);
    check_communicator(WORLD, 1);
}

MAIN(MPI_THREAD_SINGLE)
