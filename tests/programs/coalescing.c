/* On 2 ranks, over the network: messages that are ready at the same time keep their order and their data. */
#include "check.h"

/* Rank 1 receives with MPI_ANY_TAG, so the tags show the order. */
static void receive_in_order(int message_count, int (*get_int_count)(int index)) {
    for (int i = 0; i < message_count; i++) {
        int int_count = get_int_count(i), *buffer = allocate_untouched(int_count);
        MPI_Status status;
        MPI_Recv(buffer, int_count, MPI_INT, 0, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == i && get_count(&status, MPI_INT) == int_count);
        CHECK_PATTERN(buffer, int_count, 1, i);
        free(buffer);
    }
}

static int get_mixed_count(int index) { return index % 17 == 16 ? 100000 : COUNTS[index % 8]; }

NAMED_CASE(startall_mixes_sizes_layouts_and_modes) {
    enum { COUNT = 60, ROUND_COUNT = 3 };
    MPI_Request requests[COUNT];
    MPI_Datatype strided = create_strided_type(2);
    for (int i = 0; rank == 0 && i < COUNT; i++) {
        int int_count = get_mixed_count(i), *buffer = allocate_pattern(int_count, 1 + i % 2, i);
        (i % 11 == 10 ? MPI_Ssend_init : MPI_Send_init)(buffer, int_count, i % 2 ? strided : MPI_INT, 1, i, WORLD,
                                                        &requests[i]);
    }
    for (int round = 0; round < ROUND_COUNT; round++) {
        if (rank == 0) MPI_Startall(COUNT, requests), MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
        else receive_in_order(COUNT, get_mixed_count);
    }
}

/* The sender leaves MPI after its first send, which must not wait for a second one. */
NAMED_CASE(single_send_is_not_delayed) {
    MPI_Request request;
    int value = 5;
    barrier();
    if (rank == 0) {
        MPI_Send_init(&value, 1, MPI_INT, 1, 0, WORLD, &request), MPI_Startall(1, &request);
        wait_for_flag_file("received"), wait_request(&request), MPI_Request_free(&request);
    } else {
        MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), create_flag_file("received");
    }
}

static int get_flood_count(int index) { return 1000 + index % 7; }

/* The receiver stays outside MPI until the sender has filled the socket. */
NAMED_CASE(flood_meets_backpressure) {
    enum { COUNT = 3000 };
    static MPI_Request requests[COUNT];
    barrier();
    for (int i = 0; rank == 0 && i < COUNT; i++)
        MPI_Isend(allocate_pattern(get_flood_count(i), 1, i), get_flood_count(i), MPI_INT, 1, i, WORLD, &requests[i]);
    if (rank == 0) create_flag_file("posted"), MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    else wait_for_flag_file("posted"), receive_in_order(COUNT, get_flood_count);
}

/* In a periodic dimension of 2, both neighbors are the same rank. */
NAMED_CASE(neighbor_has_two_edges) {
    MPI_Comm ring;
    int sent[2] = {10 * rank, 10 * rank + 1}, received[2];
    MPI_Cart_create(WORLD, 1, &size, (int[]){true}, false, &ring);
    MPI_Neighbor_alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, ring);
    CHECK(received[0] == 10 * next + 1 && received[1] == 10 * next);
    MPI_Comm_free(&ring);
}

MAIN(MPI_THREAD_SINGLE)
