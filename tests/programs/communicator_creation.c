/* Creation of communicators while other collectives are in flight, and reuse of their ids. */
#include "check.h"

enum { INT_COUNT = 100, TEST_CALL_COUNT = 300 };

/* Lets only `testing_rank` advance Open MPI's agreement on the new id, as far as it can without the others. */
static void test_on_one_rank(int testing_rank, MPI_Request *request) {
    for (int i = 0; rank == testing_rank && i < TEST_CALL_COUNT; i++) is_complete(request);
}

static void check_and_free(MPI_Comm *comm) {
    check_communicator(*comm, INT_COUNT);
    MPI_Comm_free(comm);
}

CASE(idup_overlaps_nonblocking_collectives) {
    for (int testing_rank = 0; testing_rank < size; testing_rank++) {
        MPI_Comm duplicate;
        MPI_Request requests[3];
        int *buffer = rank == 0 ? allocate_pattern(INT_COUNT, 1, 0) : allocate_untouched(INT_COUNT);
        int value = -100 - rank, maximum = UNTOUCHED;
        MPI_Comm_idup(WORLD, &duplicate, &requests[0]);
        test_on_one_rank(testing_rank, &requests[0]);
        /* The same arguments as Open MPI's own first call. */
        MPI_Iallreduce(&value, &maximum, 1, MPI_INT, MPI_MAX, WORLD, &requests[1]);
        MPI_Ibcast(buffer, INT_COUNT, MPI_INT, 0, WORLD, &requests[2]);
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
        CHECK_EQUAL(maximum, -100);
        CHECK_PATTERN(buffer, INT_COUNT, 1, 0);
        check_and_free(&duplicate), free(buffer);
    }
}

CASE(idup_overlaps_blocking_collectives) {
    for (int testing_rank = 0; testing_rank < size; testing_rank++) {
        MPI_Comm duplicate;
        MPI_Request request;
        MPI_Comm_idup(WORLD, &duplicate, &request);
        test_on_one_rank(testing_rank, &request);
        check_communicator(WORLD, INT_COUNT);
        wait_request(&request);
        check_and_free(&duplicate);
    }
}

/* The first duplicate advances on one rank before the others begin. Each handle must name the same communicator on all
 * ranks, which the tagged exchange checks. */
CASE(creations_on_one_parent_overlap) {
    for (int testing_rank = 0; testing_rank < size; testing_rank++) {
        MPI_Comm duplicates[3];
        MPI_Request requests[2], sends[3];
        MPI_Comm_idup(WORLD, &duplicates[0], &requests[0]);
        test_on_one_rank(testing_rank, &requests[0]);
        MPI_Comm_idup(WORLD, &duplicates[1], &requests[1]);
        test_on_one_rank((testing_rank + 1) % size, &requests[1]);
        duplicates[2] = duplicate_comm(WORLD);
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < LENGTH(duplicates); i++) MPI_Isend(NULL, 0, MPI_INT, next, i, duplicates[i], &sends[i]);
        for (int i = 0; i < LENGTH(duplicates); i++) {
            MPI_Status status;
            MPI_Recv(NULL, 0, MPI_INT, previous, MPI_ANY_TAG, duplicates[i], &status);
            CHECK_EQUAL(status.MPI_TAG, i);
        }
        MPI_Waitall(LENGTH(sends), sends, MPI_STATUSES_IGNORE);
        for (int i = 0; i < LENGTH(duplicates); i++) check_and_free(&duplicates[i]);
    }
}

CASE(idup_of_an_intercommunicator_overlaps_a_collective) {
    MPI_Comm half, intercomm, duplicate;
    MPI_Request requests[2];
    int one = 1, sum = UNTOUCHED, remote_size;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &intercomm);
    MPI_Comm_remote_size(intercomm, &remote_size);
    MPI_Comm_idup(intercomm, &duplicate, &requests[0]);
    test_on_one_rank(0, &requests[0]);
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, intercomm, &requests[1]);
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    CHECK_EQUAL(sum, remote_size);
    MPI_Barrier(duplicate);
    MPI_Comm_free(&duplicate), MPI_Comm_free(&intercomm), MPI_Comm_free(&half);
}

static MPI_Comm create_subset(int rank_count, const int *ranks) {
    MPI_Group world, group;
    MPI_Comm comm;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, rank_count, ranks, &group);
    MPI_Comm_create_group(WORLD, group, 0, &comm);
    MPI_Group_free(&group), MPI_Group_free(&world);
    return comm;
}

/* On 4 ranks. Open MPI's epoch is the maximum of the creation counts of all ranks in a split. Ranks 2 and 3 have the
 * same high count, so ranks 0 and 1 get the same members, index and epoch twice. Rank 0 then waits for seconds in a
 * call that differs from the first communicator's, which is no mismatch. */
NAMED_CASE(slow_collective_on_a_reused_id) {
    MPI_Comm parents[2], pair;
    for (int i = 0; i < 2; i++)
        if (rank < 2 || rank == 2 + i) parents[i] = create_subset(3, (int[]){0, 1, 2 + i});
    for (int i = 0; rank >= 2 && i < 10; i++) pair = duplicate_comm(MPI_COMM_SELF), MPI_Comm_free(&pair);
    for (int i = 0; i < 2; i++) {
        if (rank >= 2 && rank != 2 + i) continue;
        int value = rank;
        MPI_Comm_split(parents[i], rank < 2, rank, &pair);
        if (i == 0) MPI_Bcast(&value, 1, MPI_INT, 0, pair);
        for (double start = MPI_Wtime(); i == 1 && rank == 1 && MPI_Wtime() - start < 6; usleep(1000))
            MPI_Iprobe(0, 0, WORLD, &value, MPI_STATUS_IGNORE);
        if (i == 1) MPI_Barrier(pair);
        MPI_Comm_free(&pair);
    }
}

MAIN(MPI_THREAD_SINGLE)
