/* Ranks that wait forever. */
#include "check.h"
#include <signal.h>

static void print_message(int signal) {
    static const char MESSAGE[] = "the program's handler ran\n";
    if (write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1) < 0) _exit(1);
}

NAMED_CASE(deadlock) {
    MPI_Comm copy = duplicate_comm(WORLD);
    int value = 0;
    if (rank == 0) MPI_Recv(&value, 1, MPI_INT, 1, 4711, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) {
        for (int tag = 4714; tag > 4711; tag--) MPI_Send(&value, 1, MPI_INT, 0, tag, WORLD);
        MPI_Ssend(&value, 1, MPI_INT, 2, 5, copy);
    }
    if (rank == 2) signal(SIGTERM, print_message), MPI_Probe(MPI_ANY_SOURCE, 5, WORLD, MPI_STATUS_IGNORE);
    if (rank == 3) MPI_Bcast(&value, 1, MPI_INT, 2, WORLD);
    FAIL("a call returned");
}

/* Rank 1 is outside MPI. */
NAMED_CASE(one_rank_skips_a_barrier) {
    barrier();
    while (rank == 1) pause();
    barrier();
    FAIL("the barrier returned");
}

/* On 5 ranks. */
NAMED_CASE(one_sided_deadlock) {
    MPI_Win window, other;
    MPI_Group world, peer;
    int *memory;
    MPI_Win_allocate(4, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_allocate(4, 1, MPI_INFO_NULL, WORLD, &memory, &other);
    MPI_Comm_group(WORLD, &world), MPI_Group_incl(world, 1, &(int){4}, &peer);
    if (rank == 4) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 4, 0, window);
    barrier();
    if (rank == 0) MPI_Win_start(peer, 0, window);
    if (rank == 1) MPI_Win_post(peer, 0, window), MPI_Win_wait(window);
    if (rank == 2) MPI_Win_lock(MPI_LOCK_SHARED, 4, 0, window);
    if (rank >= 3) MPI_Win_fence(0, other);
    FAIL("a call returned");
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
/* On 3 ranks. */
NAMED_CASE(partitioned_deadlock) {
    int values[4] = {0};
    MPI_Request request;
    if (rank == 0) MPI_Psend_init(values, 4, 1, MPI_INT, 1, 7, WORLD, MPI_INFO_NULL, &request);
    else MPI_Precv_init(values, 4, 1, MPI_INT, 0, 7, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    if (rank == 0) MPI_Pready_range(0, 1, request);
    wait_request(&request);
    FAIL("the wait returned");
}
#endif

static bool has_default_action(void) {
    struct sigaction action;
    return !sigaction(SIGTERM, NULL, &action) && action.sa_handler == SIG_DFL;
}

/* On 2 ranks. */
NAMED_CASE(signal_action_is_replaced_only_during_a_long_wait) {
    MPI_Request request;
    CHECK(has_default_action());
    MPI_Irecv(NULL, 0, MPI_INT, previous, 0, WORLD, &request);
    while (rank == 0 && has_default_action()) CHECK(!is_complete(&request));
    if (rank == 1) wait_request(&request);
    MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
    wait_request(&request);
    for (int flag; !has_default_action();) {
        MPI_Iprobe(rank, 1, WORLD, &flag, MPI_STATUS_IGNORE);
        MPI_Sendrecv(NULL, 0, MPI_INT, rank, 1, NULL, 0, MPI_INT, rank, 1, WORLD, MPI_STATUS_IGNORE);
    }
}

MAIN(MPI_THREAD_SINGLE)
