/* Calls whose counts, bytes and waits a profile must show. */
#include "check.h"

/* Delays rank 1 by much more than the rest of the job takes. */
static void delay_rank_1(void) {
    if (rank == 1) usleep(get_parameter("DELAY_MS", 500) * 1000);
}

NAMED_CASE(known_traffic) {
    enum { COUNT = 1000 };
    int *send = allocate_pattern(2 * COUNT * size, 1, 0), *receive = allocate_untouched(2 * COUNT * size);
    MPI_Datatype strided = create_strided_type(2);
    MPI_Request requests[2];
    MPI_Comm reversed;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_set_name(reversed, "<script>alert(1)</script>");

    /* 4000 bytes to the next rank of `reversed`, which is the previous one of the world. */
    int reversed_rank = size - 1 - rank;
    MPI_Irecv(receive, COUNT, MPI_INT, MPI_ANY_SOURCE, 0, reversed, requests);
    MPI_Send(send, COUNT, strided, (reversed_rank + 1) % size, 0, reversed);
    wait_request(requests);

    /* 3 times 40 bytes to the next rank. */
    MPI_Recv_init(receive, 10, MPI_INT, previous, 0, WORLD, requests);
    MPI_Send_init(send, 10, MPI_INT, next, 0, WORLD, requests + 1);
    for (int i = 0; i < 3; i++) MPI_Startall(2, requests), MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Request_free(requests), MPI_Request_free(requests + 1);

    /* 8 bytes to the next rank, into a larger buffer. */
    MPI_Isend(send, 2, MPI_INT, next, 0, WORLD, requests);
    MPI_Recv(receive, COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    wait_request(requests);

    /* 4 bytes to every rank, and 20 to rank 0. */
    MPI_Alltoall(send, 1, MPI_INT, receive, 1, MPI_INT, WORLD);
    MPI_Gather(rank == 0 ? MPI_IN_PLACE : send, rank == 0 ? 0 : 5, MPI_INT, receive, 5, MPI_INT, 0, WORLD);

    /* 400 bytes to the next rank. */
    MPI_Win window;
    MPI_Win_create(receive, COUNT * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window), MPI_Put(send, 100, MPI_INT, next, 0, 100, MPI_INT, window), MPI_Win_fence(0, window);
    MPI_Win_free(&window), MPI_Comm_free(&reversed), MPI_Type_free(&strided);
}

NAMED_CASE(late_for_allreduce) {
    int value = 1;
    delay_rank_1();
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
}

NAMED_CASE(late_for_nonblocking_allreduce) {
    int value = 1;
    MPI_Request request;
    delay_rank_1();
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD, &request);
    wait_request(&request);
}

/* Each rank waits for all others in one call. */
NAMED_CASE(late_for_messages) {
    MPI_Request *requests = allocate_zeroed(size * sizeof *requests);
    for (int peer = 0; peer < size; peer++) MPI_Irecv(NULL, 0, MPI_INT, peer, 0, WORLD, requests + peer);
    delay_rank_1();
    for (int peer = 0; peer < size; peer++) MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD);
    MPI_Waitall(size, requests, MPI_STATUSES_IGNORE);
}

MAIN(MPI_THREAD_SINGLE)
