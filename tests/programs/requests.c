/* Request completion, and the lifetime of the objects that requests refer to. */
#include "collective.h"

/* Creates a datatype and requests, which are likely to reuse the handles and the memory that were just freed. */
static void reuse_freed_handles(void) {
    MPI_Datatype type = create_strided_type(5);
    int send_buffer[5] = {3}, receive_buffer;
    MPI_Sendrecv(send_buffer, 1, type, 0, 0, &receive_buffer, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    CHECK_EQUAL(receive_buffer, 3);
    MPI_Type_free(&type);
}

CASE(freed_active_requests_still_deliver) {
    FOR_COUNTS(int_count)
        for (int method = 0; method < 4; method++) {
            int *send_buffer = allocate_pattern(int_count, 2, rank);
            int *receive_buffer = allocate_untouched(2 * int_count);
            int flag = 0;
            MPI_Datatype strided_type = create_strided_type(2);
            MPI_Request request;
            (typeof(MPI_Isend) *[]){MPI_Isend, MPI_Issend, MPI_Send_init, MPI_Ssend_init}[method](
                send_buffer, int_count, strided_type, next, 0, WORLD, &request);
            if (method >= 2) MPI_Start(&request);
            MPI_Request_free(&request);
            CHECK(request == MPI_REQUEST_NULL);
            MPI_Irecv(receive_buffer, int_count, strided_type, previous, 0, WORLD, &request);
            MPI_Type_free(&strided_type), reuse_freed_handles();
            if (method % 2) MPI_Request_free(&request);
            wait_request(&request);
            /* The completion of a freed receive can be detected only from its data. */
            for (long i = 0; i < int_count; i++)
                while (((volatile int *)receive_buffer)[2 * i] == UNTOUCHED)
                    MPI_Iprobe(0, 1, WORLD, &flag, MPI_STATUS_IGNORE);
            barrier();
            CHECK_PATTERN(receive_buffer, int_count, 2, previous);
            free(send_buffer), free(receive_buffer);
        }
}

CASE(persistent_requests_outlive_their_type_and_communicator) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_untouched(2 * int_count), *receive_buffer = allocate_untouched(3 * int_count);
        MPI_Datatype types[] = {create_strided_type(2), create_strided_type(3)};
        MPI_Comm comm = duplicate_comm(WORLD);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Send_init(send_buffer, int_count, types[0], next, 2, comm, &requests[0]);
        MPI_Recv_init(receive_buffer, int_count, types[1], MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &requests[1]);
        MPI_Type_free(&types[0]), MPI_Type_free(&types[1]), MPI_Comm_free(&comm);
        for (int round = 0; round < 3; round++) {
            reuse_freed_handles();
            fill_pattern(send_buffer, int_count, 2, rank + round);
            MPI_Startall(2, requests), MPI_Waitall(2, requests, statuses);
            CHECK_EQUAL(statuses[1].MPI_SOURCE, previous);
            CHECK_PATTERN(receive_buffer, int_count, 3, previous + round);
        }
        MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]), free(send_buffer), free(receive_buffer);
    }
}

CASE(persistent_receive_keeps_its_wildcards) {
    int value;
    MPI_Request receive;
    MPI_Status status;
    MPI_Recv_init(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
    MPI_Wait(&receive, &status);
    CHECK(status.MPI_SOURCE == MPI_ANY_SOURCE && status.MPI_TAG == MPI_ANY_TAG && get_count(&status, MPI_INT) == 0);
    for (int round = 0; round < 2 * size; round++, barrier()) {
        MPI_Start(&receive);
        MPI_Send(&round, round % 2, MPI_INT, (rank + round) % size, round, WORLD);
        MPI_Wait(&receive, &status);
        CHECK_EQUAL((status.MPI_SOURCE + round) % size, rank);
        CHECK_EQUAL(status.MPI_TAG, round);
        CHECK_EQUAL(get_count(&status, MPI_INT), round % 2);
    }
    MPI_Request_free(&receive);
}

CASE(receive_pending_on_a_freed_communicator_ignores_the_next_one) {
    for (int round = 0; round < 5; round++) {
        int old_comm_value = -1, new_comm_value = -1, cancelled;
        MPI_Request pending;
        MPI_Status status;
        MPI_Comm comm = duplicate_comm(WORLD);
        if (rank == round % size) MPI_Irecv(&old_comm_value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &pending);
        MPI_Comm_free(&comm);
        comm = duplicate_comm(WORLD);
        MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &new_comm_value, 1, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE);
        CHECK(old_comm_value == -1 && new_comm_value == previous);
        if (rank == round % size) {
            MPI_Cancel(&pending);
            MPI_Wait(&pending, &status);
            MPI_Test_cancelled(&status, &cancelled);
            CHECK(cancelled);
        }
        MPI_Comm_free(&comm);
    }
}

CASE(message_left_on_a_freed_communicator_never_reaches_the_next_one) {
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm = duplicate_comm(WORLD);
        if (rank == round % size) usleep(1000);
        MPI_Send(&round, 1, MPI_INT, next, 5, comm);
        if (round % 2) barrier();
        MPI_Comm_free(&comm);
        comm = duplicate_comm(WORLD), check_communicator(comm, 2), MPI_Comm_free(&comm);
    }
}

CASE(traffic_in_flight_survives_the_freeing_of_its_communicator) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count, 1, rank);
        int *receive_buffer = allocate_untouched(int_count);
        int *bcast_buffer = rank ? allocate_untouched(int_count) : allocate_pattern(int_count, 1, 0);
        MPI_Request requests[3];
        MPI_Comm comm = duplicate_comm(WORLD);
        MPI_Isend(send_buffer, int_count, MPI_INT, next, 0, comm, &requests[0]);
        if (rank == 1) usleep(2000);
        MPI_Irecv(receive_buffer, int_count, MPI_INT, previous, 0, comm, &requests[1]);
        MPI_Ibcast(bcast_buffer, int_count, MPI_INT, 0, comm, &requests[2]);
        MPI_Comm_free(&comm);
        comm = duplicate_comm(WORLD), check_communicator(comm, 10), MPI_Comm_free(&comm);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK_PATTERN(receive_buffer, int_count, 1, previous), CHECK_PATTERN(bcast_buffer, int_count, 1, 0);
        free(send_buffer), free(receive_buffer), free(bcast_buffer);
    }
}

/* MPI does not guarantee this, but mpi4py's test suite relies on it. */
CASE(message_to_self_completes_the_matching_request_immediately) {
    int value, completed_count, index;
    MPI_Request request;
    MPI_Irecv(&value, 1, MPI_INT, rank, 0, WORLD, &request);
    MPI_Ssend(&rank, 1, MPI_INT, rank, 0, WORLD);
    MPI_Testsome(1, &request, &completed_count, &index, MPI_STATUSES_IGNORE);
    CHECK_EQUAL(completed_count, 1);
    MPI_Issend(&rank, 1, MPI_INT, rank, 0, WORLD, &request);
    MPI_Recv(&value, 1, MPI_INT, rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Testsome(1, &request, &completed_count, &index, MPI_STATUSES_IGNORE);
    CHECK_EQUAL(completed_count, 1);
}

static int query_grequest(void *state, MPI_Status *status) { return MPI_Status_set_elements(status, MPI_INT, 0); }
static int free_grequest(void *state) { return MPI_SUCCESS; }
static int cancel_grequest(void *state, int complete) { return MPI_SUCCESS; }

CASE(each_completion_call_makes_progress_on_each_kind_of_request) {
    enum { INT_COUNT = 90000, REQUEST_COUNT = 6 };
    for (int method = 0; method < 7; method++) {
        int *send_buffer = allocate_pattern(INT_COUNT, 1, method);
        int *receive_buffer = allocate_untouched(INT_COUNT);
        int sum = 1;
        int max_rank = rank;
        int remaining = REQUEST_COUNT;
        int flag;
        int indices[REQUEST_COUNT];
        MPI_Request requests[REQUEST_COUNT], generalized;
        MPI_Irecv(receive_buffer, INT_COUNT, MPI_INT, previous, 0, WORLD, &requests[0]);
        MPI_Issend(send_buffer, INT_COUNT, MPI_INT, next, 0, WORLD, &requests[1]);
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[2]);
        MPI_Allreduce_init(MPI_IN_PLACE, &max_rank, 1, MPI_INT, MPI_MAX, WORLD, MPI_INFO_NULL, &requests[3]);
        MPI_Start(&requests[3]);
        MPI_Ibarrier(WORLD, &requests[4]);
        MPI_Grequest_start(query_grequest, free_grequest, cancel_grequest, NULL, &generalized);
        MPI_Grequest_complete(requests[5] = generalized);
        for (int i = 0; i < REQUEST_COUNT; i++) requests[i] = MPI_Request_f2c(MPI_Request_c2f(requests[i]));
        for (int completed_count = 0; remaining; remaining -= completed_count) {
            if (method == 0) MPI_Waitany(REQUEST_COUNT, requests, indices, MPI_STATUS_IGNORE), completed_count = 1;
            if (method == 1) MPI_Testany(REQUEST_COUNT, requests, indices, &completed_count, MPI_STATUS_IGNORE);
            if (method == 2) MPI_Waitsome(REQUEST_COUNT, requests, &completed_count, indices, MPI_STATUSES_IGNORE);
            if (method == 3) MPI_Testsome(REQUEST_COUNT, requests, &completed_count, indices, MPI_STATUSES_IGNORE);
            if (method == 4) {
                MPI_Testall(REQUEST_COUNT, requests, &flag, MPI_STATUSES_IGNORE);
                completed_count = flag * REQUEST_COUNT;
            }
            if (method == 5) completed_count = is_complete(&requests[remaining - 1]);
            if (method == 6) MPI_Request_get_status(requests[remaining - 1], &completed_count, MPI_STATUS_IGNORE);
        }
        CHECK_PATTERN(receive_buffer, INT_COUNT, 1, method);
        CHECK(sum == size && max_rank == size - 1);
        if (method == 6) MPI_Waitall(REQUEST_COUNT, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < REQUEST_COUNT; i++) CHECK_EQUAL(requests[i] == MPI_REQUEST_NULL, i != 3);
        MPI_Request_free(&requests[3]), free(send_buffer), free(receive_buffer);
    }
}

/* Rank 1 enters the collective only after rank 0, which is already inside it, has progressed their pending requests. */
CASE(blocking_collectives_progress_earlier_requests) {
    enum { INT_COUNT = 120000 };
    Group ring = create_cartesian_group(WORLD, 1, &size, (int[]){1});
    int *send_buffer = allocate_pattern(INT_COUNT, 1, 2), *receive_buffer = allocate_untouched(INT_COUNT);
    init_call_keyval();
    for (int i = 0; i < 3 * KIND_COUNT; i++) {
        MPI_Request requests[3];
        int sum = 1;
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[2]);
        requests[0] = requests[1] = MPI_REQUEST_NULL;
        if (rank < 2) {
            MPI_Issend(send_buffer, INT_COUNT, MPI_INT, !rank, 0, WORLD, &requests[0]);
            MPI_Irecv(receive_buffer, INT_COUNT, MPI_INT, !rank, 0, WORLD, &requests[1]);
        }
        if (rank == 1) MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        run_call(&ring, i % KIND_COUNT, BLOCKING, i / KIND_COUNT == 1 ? 100000 : 8, i);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK_EQUAL(sum, size);
    }
    if (rank < 2) CHECK_PATTERN(receive_buffer, INT_COUNT, 1, 2);
    MPI_Comm_free(&ring.comm), free(send_buffer), free(receive_buffer);
}

CASE(blocking_messages_and_probes_advance_a_nonblocking_collective) {
    enum { INT_COUNT = 100000 };
    for (int method = 0; method < 3; method++) {
        int *data = allocate_pattern(INT_COUNT, 1, 0), token = 0;
        MPI_Request collective;
        MPI_Iallreduce(MPI_IN_PLACE, data, INT_COUNT, MPI_INT, MPI_MAX, WORLD, &collective);
        if (rank == 1) wait_request(&collective);
        if (rank == 0 && method == 1) MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE);
        if (rank == (method == 2 ? 0 : 1)) MPI_Ssend(&token, 1, MPI_INT, !rank, 0, WORLD);
        else if (rank < 2) MPI_Recv(&token, 1, MPI_INT, !rank, 0, WORLD, MPI_STATUS_IGNORE);
        wait_request(&collective);
        CHECK_PATTERN(data, INT_COUNT, 1, 0);
        free(data);
    }
}

CASE(nonblocking_collectives_start_without_their_peers) {
    Group groups[] = {describe_group(duplicate_comm(WORLD), 0), describe_group(duplicate_comm(WORLD), 0)};
    enum { CALL_COUNT = 2 * NEIGHBOR_ALLGATHER };
    init_call_keyval();
    /* The ranks use the communicators in opposite orders, often enough to exceed any call-count threshold for lazy
     * set-up. */
    for (int round = 0; round < 12; round++) {
        Call *calls[CALL_COUNT];
        for (int i = 0; i < CALL_COUNT; i++) {
            int group_index = (i / NEIGHBOR_ALLGATHER + rank) % 2, kind = i % NEIGHBOR_ALLGATHER;
            start_call(calls[i] = plan_call(&groups[group_index], kind, NONBLOCKING, round % 6 ? 24 : 30000,
                                            hash_pair(round, 2 * kind + group_index)));
        }
        for (int i = CALL_COUNT - 1; i >= 0; i--) complete_call(calls[i]), free_call(calls[i]);
        for (int group_index = 0; round >= 6 && group_index < 2; group_index++)
            check_communicator(groups[group_index].comm, 3);
    }
    MPI_Comm_free(&groups[0].comm), MPI_Comm_free(&groups[1].comm);
}

CASE(two_thousand_collectives_may_be_outstanding) {
    enum { CALL_COUNT = 2000 };
    static int values[CALL_COUNT];
    static MPI_Request requests[CALL_COUNT];
    if (rank == 0) usleep(10000);
    for (int i = 0; i < CALL_COUNT; i++) {
        values[i] = i + rank;
        if (i % 2) MPI_Ibcast(&values[i], 1, MPI_INT, i / 2 % size, WORLD, &requests[i]);
        else MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_INT, MPI_MAX, WORLD, &requests[i]);
    }
    for (int i = CALL_COUNT - 1; i >= 0; i--) {
        wait_request(&requests[i]);
        CHECK_EQUAL(values[i], i + (i % 2 ? i / 2 % size : size - 1));
    }
}

CASE(persistent_collectives_start_in_any_order) {
    Group ring = create_cartesian_group(WORLD, 1, &size, (int[]){1});
    enum { CALL_COUNT = 3 * KIND_COUNT };
    Call *calls[CALL_COUNT];
    int order[CALL_COUNT];
    Rng local_rng = {rank};
    init_call_keyval();
    for (int i = 0; i < CALL_COUNT; i++)
        order[i] = i, calls[i] = plan_call(&ring, i / 3, PERSISTENT, i % 3 ? 16 : 50000, i);
    for (int round = 0; round < 4; round++) {
        shuffle_array(&local_rng, order, CALL_COUNT);
        for (int i = 0; i < CALL_COUNT; i++) start_call(calls[order[i]]);
        shuffle_array(&local_rng, order, CALL_COUNT);
        for (int i = 0; i < CALL_COUNT; i++) complete_call(calls[order[i]]);
    }
    for (int i = 0; i < CALL_COUNT; i++) free_call(calls[order[i]]);
    MPI_Comm_free(&ring.comm);
}

CASE(persistent_broadcast_root_may_run_far_ahead) {
    int value;
    MPI_Request request;
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Bcast_init(&value, 1, MPI_INT, 0, comm, MPI_INFO_NULL, &request);
    MPI_Comm_free(&comm);
    if (rank == 1) usleep(20000);
    for (int round = 0; round < 3000; round++) {
        value = rank == 0 ? round : -1;
        MPI_Start(&request), wait_request(&request);
        CHECK_EQUAL(value, round);
    }
    MPI_Request_free(&request);
}

/* Rank 0 starts the persistent request before the loop and the others after it, so its message stays unexpected while
 * any 15-bit tag wraps. */
NAMED_CASE(collectives_stay_active_across_forty_thousand_others) {
    int persistent_value = rank + 1000000, nonblocking_value = persistent_value;
    MPI_Request persistent, nonblocking, request;
    MPI_Allreduce_init(MPI_IN_PLACE, &persistent_value, 1, MPI_INT, MPI_MAX, WORLD, MPI_INFO_NULL, &persistent);
    MPI_Iallreduce(MPI_IN_PLACE, &nonblocking_value, 1, MPI_INT, MPI_MIN, WORLD, &nonblocking);
    if (rank == 0) MPI_Start(&persistent);
    for (int i = 0; i < 2 * 40000; i++) {
        int value = i + rank;
        if (i % 2) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, WORLD);
        else MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MAX, WORLD, &request), wait_request(&request);
        CHECK_EQUAL(value, i + size - 1);
    }
    if (rank != 0) MPI_Start(&persistent);
    wait_request(&persistent), wait_request(&nonblocking);
    CHECK(persistent_value == size + 999999 && nonblocking_value == 1000000);
    MPI_Request_free(&persistent);
}

MAIN(MPI_THREAD_SINGLE)
