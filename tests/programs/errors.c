/* Calls that must return an error, and subsequent calls, which must succeed. */
#include "check.h"

static MPI_Comm create_errors_return_comm(void) {
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

enum { RECEIVE, POSTED, UNEXPECTED, PERSISTENT, MATCHED, WAIT_ALL, RECEIVE_METHOD_COUNT };

static void check_truncation(MPI_Comm comm, int destination, int source, int method, int send_count, int receive_count,
                             int stride) {
    SET_STEP("method %d from rank %d: send_count %d, receive_count %d, stride %d", method, source, send_count,
             receive_count, stride);
    MPI_Datatype type = create_strided_type(stride);
    int *send_buffer = allocate_pattern(send_count, 1, 6);
    int *receive_buffer = allocate_untouched((long)send_count * stride);
    int error = 0;
    int next_value = 0;
    MPI_Request sends[2], receive = MPI_REQUEST_NULL;
    MPI_Message message;
    MPI_Status status;
    if (method == POSTED || method == WAIT_ALL)
        MPI_Irecv(receive_buffer, receive_count, type, source, 3, comm, &receive), barrier();
    (send_count % 2 ? MPI_Isend : MPI_Issend)(send_buffer, send_count, MPI_INT, destination, 3, comm, &sends[0]);
    MPI_Isend(&send_count, 1, MPI_INT, destination, 3, comm, &sends[1]);
    if (method == UNEXPECTED)
        MPI_Probe(source, 3, comm, &status), MPI_Irecv(receive_buffer, receive_count, type, source, 3, comm, &receive);
    if (method == PERSISTENT)
        MPI_Recv_init(receive_buffer, receive_count, type, source, 3, comm, &receive), MPI_Start(&receive);
    if (method == MATCHED) {
        MPI_Mprobe(source, 3, comm, &message, &status);
        error = MPI_Mrecv(receive_buffer, receive_count, type, &message, &status);
    } else if (method == RECEIVE) error = MPI_Recv(receive_buffer, receive_count, type, source, 3, comm, &status);
    else if (method != WAIT_ALL) error = MPI_Wait(&receive, &status);
    else {
        CHECK_EQUAL(get_error_class(MPI_Waitall(1, &receive, &status)), MPI_ERR_IN_STATUS);
        error = status.MPI_ERROR;
    }
    CHECK_EQUAL(get_error_class(error), MPI_ERR_TRUNCATE);
    CHECK(status.MPI_SOURCE == source && status.MPI_TAG == 3);
    for (long i = 0; i <= (long)send_count * stride; i++)
        if (i % stride || i >= (long)receive_count * stride) CHECK_EQUAL(receive_buffer[i], UNTOUCHED);
    CHECK_EQUAL(MPI_Recv(&next_value, 1, MPI_INT, source, 3, comm, &status), MPI_SUCCESS);
    CHECK_EQUAL(next_value, send_count);
    CHECK_EQUAL(MPI_Waitall(2, sends, MPI_STATUSES_IGNORE), MPI_SUCCESS);
    if (receive != MPI_REQUEST_NULL) MPI_Request_free(&receive);
    MPI_Type_free(&type), free(send_buffer), free(receive_buffer);
}

CASE(truncation_causes_no_overrun_and_preserves_the_next_message) {
    MPI_Comm comm = create_errors_return_comm();
    FOR_COUNTS(send_count)
        for (int i = 0; send_count && i < 4 * RECEIVE_METHOD_COUNT; i++) {
            bool to_self = i / RECEIVE_METHOD_COUNT == 3;
            int receive_count = (int[]){0, send_count / 3, send_count - 1}[(i + i / RECEIVE_METHOD_COUNT) % 3];
            check_truncation(comm, to_self ? rank : next, to_self ? rank : previous, i % RECEIVE_METHOD_COUNT,
                             send_count, receive_count, 1 + (i + count_index) % 2);
        }
    MPI_Comm_free(&comm);
}

static int handled_error_class;
static MPI_Comm handled_comm;

static void record_error(MPI_Comm *comm, int *error, ...) {
    handled_error_class = get_error_class(*error), handled_comm = *comm;
    check_communicator(MPI_COMM_SELF, 3);
}

CASE(error_reaches_the_handler_of_its_own_communicator) {
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Errhandler handler;
    MPI_Request receive;
    MPI_Comm_create_errhandler(record_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    int send_buffer[2] = {0}, receive_buffer;
    MPI_Irecv(&receive_buffer, 1, MPI_INT, previous, 0, comm, &receive);
    MPI_Send(send_buffer, 2, MPI_INT, next, 0, comm);
    wait_request(&receive);
    CHECK(handled_error_class == MPI_ERR_TRUNCATE && handled_comm == comm);
    MPI_Comm_free(&comm);
}

CASE(buffered_send_without_buffer_space_is_an_error) {
    enum { INT_COUNT = 100000 };
    MPI_Comm comm = create_errors_return_comm();
    static char small_buffer[1000];
    int *send_buffer = allocate_pattern(INT_COUNT, 1, 0), bytes;
    void *detached;
    MPI_Request request;
    CHECK_EQUAL(get_error_class(MPI_Bsend(send_buffer, INT_COUNT, MPI_INT, next, 0, comm)), MPI_ERR_BUFFER);
    MPI_Buffer_attach(small_buffer, sizeof small_buffer);
    CHECK_EQUAL(get_error_class(MPI_Bsend(send_buffer, INT_COUNT, MPI_INT, next, 0, comm)), MPI_ERR_BUFFER);
    CHECK_EQUAL(get_error_class(MPI_Ibsend(send_buffer, INT_COUNT, MPI_INT, next, 0, comm, &request)), MPI_ERR_BUFFER);
    MPI_Buffer_detach(&detached, &bytes);
    check_communicator(comm, 5);
    MPI_Comm_free(&comm), free(send_buffer);
}

/* Calls a collective in which the last rank passes `receive_count` and all others `send_count`. `kind` 0 is MPI_Bcast,
 * 1 MPI_Scatter, 2 MPI_Gather and 3 MPI_Alltoall. Returns this rank's error code. */
static int call_with_mismatch(MPI_Comm comm, int kind, bool blocking, int send_count, int receive_count) {
    int last_rank = size - 1;
    int int_count = rank == last_rank ? receive_count : send_count;
    int max_count = MAX(send_count, receive_count);
    int error;
    int *send_buffer = allocate_pattern(max_count * size, 1, 0), *receive_buffer = allocate_untouched(max_count * size);
    MPI_Request request;
#define CALL(name, nonblocking_name, ...) \
    (blocking ? MPI_##name(__VA_ARGS__, comm) : MPI_##nonblocking_name(__VA_ARGS__, comm, &request))
    if (kind == 0) error = CALL(Bcast, Ibcast, rank == 0 ? send_buffer : receive_buffer, int_count, MPI_INT, 0);
    else if (kind == 1)
        error = CALL(Scatter, Iscatter, send_buffer, send_count, MPI_INT, receive_buffer, int_count, MPI_INT, 0);
    else if (kind == 2)
        error = CALL(Gather, Igather, send_buffer, int_count, MPI_INT, receive_buffer, int_count, MPI_INT, last_rank);
    else error = CALL(Alltoall, Ialltoall, send_buffer, int_count, MPI_INT, receive_buffer, int_count, MPI_INT);
    if (!blocking && error == MPI_SUCCESS) error = MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = kind < 2 ? int_count : int_count * size; i <= max_count * size; i++)
        CHECK_EQUAL(receive_buffer[i], UNTOUCHED);
    free(send_buffer), free(receive_buffer);
    return error;
}

CASE(collective_with_too_small_receive_count_is_an_error) {
    for (int warmed_up = 0; warmed_up < 2; warmed_up++)
        for (int kind = 0; kind < 4; kind++)
            for (int i = 0; i < 4; i++) {
                MPI_Comm comm = create_errors_return_comm();
                int send_count = i / 2 ? 24 : 4;
                for (int call = 0; warmed_up && call < 80; call++) MPI_Barrier(comm);
                SET_STEP("kind %d, %d ints, blocking %d, warmed_up %d", kind, send_count, i % 2, warmed_up);
                int error = call_with_mismatch(comm, kind, i % 2, send_count, send_count - 1);
                if (rank == size - 1) CHECK_EQUAL(get_error_class(error), MPI_ERR_TRUNCATE);
                MPI_Comm_free(&comm);
            }
}

/* The error is the same whether the message or the MPI_Wait comes first. */
CASE(small_persistent_collective_size_mismatch_is_an_error) {
    for (int i = 0; i < 4; i++) {
        MPI_Comm comm = create_errors_return_comm();
        MPI_Request request;
        int receive_count = i % 2 ? 3 : 5;
        int *data = rank ? allocate_untouched(5) : allocate_pattern(4, 1, 0);
        int last_rank = size - 1;
        MPI_Bcast_init(data, rank == last_rank ? receive_count : 4, MPI_INT, 0, comm, MPI_INFO_NULL, &request);
        if (rank == (i / 2 ? 0 : last_rank)) usleep(2000);
        MPI_Start(&request);
        int error = get_error_class(MPI_Wait(&request, MPI_STATUS_IGNORE));
        CHECK_EQUAL(error, rank != last_rank ? MPI_SUCCESS : receive_count < 4 ? MPI_ERR_TRUNCATE : MPI_ERR_COUNT);
        if (rank == last_rank) CHECK_EQUAL(data[MIN(receive_count, 4)], UNTOUCHED);
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
        MPI_Comm_free(&comm), free(data);
    }
}

/* On more than two ranks, very different sizes select different algorithms (docs/limits.md). */
CASE(broadcast_size_mismatch_is_an_error) {
    static const int COUNT_PAIRS[][2] = {{3000, 2000}, {200000, 199999}, {200000, 2}, {2, 3}, {2, 200000}};
    MPI_Comm comm = create_errors_return_comm();
    for (int i = 0; i < 4 * LENGTH(COUNT_PAIRS); i++) {
        int send_count = COUNT_PAIRS[i / 2 % LENGTH(COUNT_PAIRS)][0];
        int receive_count = COUNT_PAIRS[i / 2 % LENGTH(COUNT_PAIRS)][1];
        for (int call = 0; i == 2 * LENGTH(COUNT_PAIRS) && call < 80; call++) MPI_Barrier(comm);
        if (size > 2 && MAX(send_count, receive_count) > 2 * MIN(send_count, receive_count)) continue;
        SET_STEP("send_count %d, receive_count %d, blocking %d, call %d", send_count, receive_count, i % 2, i);
        int error = call_with_mismatch(comm, 0, i % 2, send_count, receive_count);
        if (rank == size - 1) CHECK(error != MPI_SUCCESS);
    }
    MPI_Comm_free(&comm);
}

NAMED_CASE(sizes_that_select_different_algorithms) {
    call_with_mismatch(create_errors_return_comm(), get_parameter("KIND", 0), get_parameter("BLOCKING", 0),
                       get_parameter("SEND_COUNT", 0), get_parameter("RECEIVE_COUNT", 0));
}

/* Every rank only receives, so no message arrives that could reveal the mismatch. */
NAMED_CASE(different_collectives) {
    int receive_buffer, send_buffer = 1;
    if (rank == 0) MPI_Reduce(&send_buffer, &receive_buffer, 1, MPI_INT, MPI_SUM, 0, WORLD);
    else MPI_Bcast(&receive_buffer, 1, MPI_INT, 0, WORLD);
}

/* Each rank passes the next rank as the root. */
NAMED_CASE(different_roots) { MPI_Bcast(&(int){0}, 1, MPI_INT, next, WORLD); }

/* The last rank finalizes without calling a collective in which rank 0 receives from it or, with SENDING, sends to
 * it. */
NAMED_CASE(skipped_collective) {
    enum { INT_COUNT = 1 << 20 };
    if (rank == size - 1) MPI_Finalize(), FAIL("MPI_Finalize returned, expected the job to abort");
    if (get_parameter("SENDING", 0)) MPI_Bcast(allocate_untouched(INT_COUNT), INT_COUNT, MPI_INT, 0, WORLD);
    else MPI_Gatherv(NULL, 0, MPI_INT, allocate_untouched(2), (int[]){0, 1}, (int[]){0, 0}, MPI_INT, 0, WORLD);
}

/* Rank 1 receives rank 0's stall query only after it has completed its part and entered MPI_Finalize. Rank 0 then
 * continues to wait for rank 2. */
NAMED_CASE(finalizing_after_a_completed_collective_is_not_an_error) {
    int *gathered = allocate_untouched(size);
    sleep(5 * rank);
    MPI_Gather(&rank, 1, MPI_INT, gathered, 1, MPI_INT, 0, WORLD);
    for (int i = 0; rank == 0 && i < size; i++) CHECK_EQUAL(gathered[i], i);
    exit(MPI_Finalize());
}

/* The waiting ranks send stall queries to each other and to rank 1, which has not yet called the collective. */
NAMED_CASE(slow_rank_is_not_a_mismatch) {
    int *data = allocate_untouched(1000);
    MPI_Bcast(data, 1000, MPI_INT, 0, WORLD);
    if (rank == 1)
        for (double deadline = MPI_Wtime() + 5; MPI_Wtime() < deadline;)
            MPI_Iprobe(0, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    MPI_Bcast(data, 7, MPI_INT, 1, WORLD);
    check_communicator(WORLD, 3), free(data);
}

NAMED_CASE(fatal_truncation) {
    static char data[4321];
    if (rank == 1) MPI_Send(data, 4321, MPI_CHAR, 0, 8765, WORLD);
    if (rank == 0) MPI_Recv(data, 1234, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
}

MAIN(MPI_THREAD_SINGLE)
