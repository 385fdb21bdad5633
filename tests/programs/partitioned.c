/* Partitioned sends and receives. Every rank sends to the next one. */
#include "check.h"
#include <pthread.h>

static MPI_Request create_send(void *buffer, int partition_count, long int_count, MPI_Datatype type, int tag) {
    MPI_Request request;
    MPI_Psend_init(buffer, partition_count, int_count / partition_count, type, next, tag, WORLD, MPI_INFO_NULL,
                   &request);
    return request;
}

static MPI_Request create_receive(void *buffer, int partition_count, long int_count, MPI_Datatype type, int tag) {
    MPI_Request request;
    MPI_Precv_init(buffer, partition_count, int_count / partition_count, type, previous, tag, WORLD, MPI_INFO_NULL,
                   &request);
    return request;
}

static bool has_arrived(MPI_Request request, int partition) {
    int flag;
    MPI_Parrived(request, partition, &flag);
    return flag;
}

/* The first send partition is withheld, so exactly the receive partitions that do not overlap it may arrive. */
CASE(any_partition_counts_and_types) {
    static const int partition_counts[][2] = {{1, 1}, {4, 4}, {2, 12}, {12, 2}, {3, 4}, {60, 5}};
    for (int i = 0; i < 3 * LENGTH(partition_counts); i++) {
        int send_count = partition_counts[i / 3][0], receive_count = partition_counts[i / 3][1];
        int send_stride = 1 + i % 2, receive_stride = 1 + i / 2 % 3;
        long int_count = 60L * (int[]){1, 300, 8000}[i % 3], receive_len = int_count / receive_count;
        SET_STEP("%d to %d partitions, %ld ints", send_count, receive_count, int_count);
        int *input = allocate_untouched(int_count * send_stride),
            *output = allocate_untouched(int_count * receive_stride);
        MPI_Datatype send_type = create_strided_type(send_stride), receive_type = create_strided_type(receive_stride);
        MPI_Request requests[] = {create_send(input, send_count, int_count, send_type, 3),
                                  create_receive(output, receive_count, int_count, receive_type, 3)};
        MPI_Status statuses[2];
        MPI_Type_free(&send_type), MPI_Type_free(&receive_type);
        CHECK(has_arrived(requests[1], 0));
        for (int round = 0; round < 3; round++) {
            MPI_Startall(2, requests);
            fill_pattern(input, int_count, send_stride, rank + round);
            for (int partition = send_count - 1; partition > 0; partition--) MPI_Pready(partition, requests[0]);
            for (int partition = receive_count - 1; partition >= 0; partition--) {
                long last = (partition + 1) * receive_len - 1;
                bool is_expected = partition * receive_len >= int_count / send_count;
                while (has_arrived(requests[1], partition) != is_expected) CHECK(is_expected);
                CHECK(!is_expected || output[last * receive_stride] == compute_pattern(previous + round, last));
            }
            barrier();
            MPI_Pready(0, requests[0]);
            MPI_Waitall(2, requests, statuses);
            CHECK_PATTERN(output, int_count, receive_stride, previous + round);
            CHECK(statuses[1].MPI_SOURCE == previous && statuses[1].MPI_TAG == 3);
            CHECK_EQUAL(get_count(&statuses[1], MPI_INT), int_count);
        }
        MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]), free(input), free(output);
    }
}

/* Operation 0 is freed without a start. The others start in the opposite order, beside a wildcard receive. */
CASE(operations_match_in_the_order_of_their_creation) {
    int inputs[3][4], outputs[3][4], value = 0;
    MPI_Request sends[3], receives[3], wildcard;
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &wildcard);
    for (int i = 0; i < 3; i++) receives[i] = create_receive(outputs[i], 2, 4, MPI_INT, 0);
    MPI_Request_free(&receives[0]);
    MPI_Start(&receives[2]), MPI_Start(&receives[1]);
    barrier();
    for (int i = 0; i < 3; i++) sends[i] = create_send(fill_pattern(inputs[i], 4, 1, i), 4, 4, MPI_INT, 0);
    MPI_Request_free(&sends[0]);
    for (int i = 2; i > 0; i--) MPI_Start(&sends[i]), MPI_Pready_range(0, 3, sends[i]);
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE), MPI_Waitall(3, receives, MPI_STATUSES_IGNORE);
    CHECK(!memcmp(inputs[1], outputs[1], 2 * sizeof inputs[1]) && !is_complete(&wildcard));
    MPI_Cancel(&wildcard), wait_request(&wildcard);
    for (int i = 1; i < 3; i++) MPI_Request_free(&sends[i]), MPI_Request_free(&receives[i]);
}

enum { THREAD_COUNT = 4, PARTITIONS_PER_THREAD = 50 };
static MPI_Request shared_send;

static void *mark_partitions_ready(void *first) {
    for (int i = 0; i < PARTITIONS_PER_THREAD; i++) MPI_Pready((intptr_t)first + i * THREAD_COUNT, shared_send);
    return NULL;
}

CASE(threads_mark_partitions_ready) {
    enum { PARTITION_COUNT = THREAD_COUNT * PARTITIONS_PER_THREAD, INT_COUNT = 3000 * PARTITION_COUNT };
    int *input = allocate_untouched(INT_COUNT), *output = allocate_untouched(INT_COUNT);
    MPI_Request requests[] = {shared_send = create_send(input, PARTITION_COUNT, INT_COUNT, MPI_INT, 1),
                              create_receive(output, 3, INT_COUNT, MPI_INT, 1)};
    for (int round = 0; round < 5; round++) {
        pthread_t threads[THREAD_COUNT];
        fill_pattern(input, INT_COUNT, 1, rank + round);
        MPI_Startall(2, requests);
        for (intptr_t i = 0; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, mark_partitions_ready, (void *)i);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
        CHECK_PATTERN(output, INT_COUNT, 1, previous + round);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

CASE(empty_operations_complete) {
    MPI_Request requests[4];
    MPI_Psend_init(NULL, 0, 5, MPI_INT, next, 2, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Precv_init(NULL, 3, 0, MPI_INT, previous, 2, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Psend_init(NULL, 2, 0, MPI_INT, MPI_PROC_NULL, 2, WORLD, MPI_INFO_NULL, &requests[2]);
    MPI_Precv_init(NULL, 2, 0, MPI_INT, MPI_PROC_NULL, 2, WORLD, MPI_INFO_NULL, &requests[3]);
    MPI_Status statuses[4];
    MPI_Startall(4, requests), MPI_Pready_range(0, 1, requests[2]);
    MPI_Waitall(4, requests, statuses);
    CHECK(get_count(&statuses[1], MPI_INT) == 0 && statuses[3].MPI_SOURCE == MPI_PROC_NULL);
    for (int i = 0; i < 4; i++) MPI_Request_free(&requests[i]);
}

CASE(an_empty_partition_arrives_when_it_is_ready) {
    MPI_Request requests[] = {create_send(NULL, 2, 0, MPI_INT, 4), create_receive(NULL, 4, 0, MPI_INT, 4)};
    for (int round = 0; round < 2; round++) {
        MPI_Startall(2, requests);
        MPI_Pready(1, requests[0]);
        while (!has_arrived(requests[1], 2) || !has_arrived(requests[1], 3)) {}
        CHECK(!has_arrived(requests[1], 0) && !has_arrived(requests[1], 1));
        barrier();
        MPI_Pready(0, requests[0]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

#define CHECK_ERROR(call, class) CHECK_EQUAL(get_error_class(call), class)

CASE(invalid_arguments_return_their_error_class) {
    int *input = allocate_pattern(8, 1, 0), *output = allocate_untouched(5), flag;
    MPI_Request send, receive;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    CHECK_ERROR(MPI_Psend_init(input, -1, 1, MPI_INT, next, 0, WORLD, MPI_INFO_NULL, &send), MPI_ERR_ARG);
    CHECK_ERROR(MPI_Psend_init(input, 1, -1, MPI_INT, next, 0, WORLD, MPI_INFO_NULL, &send), MPI_ERR_COUNT);
    CHECK_ERROR(MPI_Psend_init(input, 1, 1, MPI_DATATYPE_NULL, next, 0, WORLD, MPI_INFO_NULL, &send), MPI_ERR_TYPE);
    CHECK_ERROR(MPI_Psend_init(input, 1, 1, MPI_INT, size, 0, WORLD, MPI_INFO_NULL, &send), MPI_ERR_RANK);
    CHECK_ERROR(MPI_Psend_init(input, 1, 1, MPI_INT, 0, 0, MPI_COMM_NULL, MPI_INFO_NULL, &send), MPI_ERR_COMM);
    CHECK_ERROR(MPI_Precv_init(output, 1, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_INFO_NULL, &send), MPI_ERR_RANK);
    CHECK_ERROR(MPI_Precv_init(output, 1, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD, MPI_INFO_NULL, &send), MPI_ERR_TAG);
    send = create_send(input, 4, 8, MPI_INT, 0), receive = create_receive(output, 1, 5, MPI_INT, 0);
    CHECK_ERROR(MPI_Pready(0, send), MPI_ERR_ARG);
    MPI_Start(&send), MPI_Start(&receive);
    CHECK_ERROR(MPI_Pready(4, send), MPI_ERR_ARG);
    CHECK_ERROR(MPI_Pready(0, receive), MPI_ERR_ARG);
    CHECK_ERROR(MPI_Parrived(receive, -1, &flag), MPI_ERR_ARG);
    CHECK_ERROR(MPI_Pready_range(0, 2, send), MPI_SUCCESS);
    CHECK_ERROR(MPI_Pready(1, send), MPI_ERR_ARG);
    MPI_Pready(3, send), wait_request(&send), MPI_Request_free(&send);
    CHECK_ERROR(MPI_Wait(&receive, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
    CHECK_PATTERN(output, 5, 1, 0);
}

MAIN(MPI_THREAD_MULTIPLE)
