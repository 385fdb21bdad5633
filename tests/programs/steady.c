/* A steady-state loop of small operations makes no allocation and no system call. Requires glibc on x86-64. */
#include "check.h"
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>

static _Thread_local long allocation_count;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);
void *malloc(size_t bytes) { return allocation_count++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocation_count++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocation_count++, __libc_realloc(old, bytes); }
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return allocation_count++, !(*memory = __libc_memalign(alignment, bytes));
}

/* While this is SYSCALL_DISPATCH_FILTER_BLOCK, each system call of this thread raises SIGSYS. */
static volatile char syscall_selector;
static volatile long last_syscall;

static void record_and_restart_syscall(int signal, siginfo_t *info, void *context) {
    enum { SYSCALL_INSTRUCTION_BYTES = 2 };
    syscall_selector = SYSCALL_DISPATCH_FILTER_ALLOW, last_syscall = info->si_syscall;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] -= SYSCALL_INSTRUCTION_BYTES;
}

enum { WARM_UP_STEPS = 2000, BATCH_STEPS = 100, BATCH_COUNT = 100 };

/* A rank makes system calls when it waits long for a descheduled peer, so a tenth of the batches may have some. */
static bool runs_without_syscalls(void (*run_step)(void)) {
    int clean_batch_count = 0;
    for (int batch = 0; batch < BATCH_COUNT; batch++) {
        syscall_selector = SYSCALL_DISPATCH_FILTER_BLOCK;
        for (int i = 0; i < BATCH_STEPS; i++) run_step();
        clean_batch_count += syscall_selector == SYSCALL_DISPATCH_FILTER_BLOCK;
        syscall_selector = SYSCALL_DISPATCH_FILTER_ALLOW;
    }
    return clean_batch_count >= BATCH_COUNT * 9 / 10;
}

/* Repeats until one round has no allocation and almost no system call on both ranks. On a busy machine the ranks may
 * not run concurrently for a while, and the first unexpected message that a delay causes may allocate a pool. */
static void check_steady_state(void (*run_step)(void)) {
    enum { MAX_ROUNDS = 30 };
    for (int i = 0; i < WARM_UP_STEPS; i++) run_step();
    for (int round = 0, allocating_round_count = 0, is_steady = false; !is_steady; round++) {
        if (round == MAX_ROUNDS)
            FAIL("over a tenth of the batches of %d steps made a system call; the last was number %ld", BATCH_STEPS,
                 last_syscall);
        long allocations_before = allocation_count;
        bool no_syscall = runs_without_syscalls(run_step);
        CHECK_AT_MOST(allocating_round_count += allocation_count != allocations_before, 1);
        is_steady = no_syscall && allocation_count == allocations_before;
        MPI_Allreduce(MPI_IN_PLACE, &is_steady, 1, MPI_INT, MPI_LAND, WORLD);
    }
}

/* Ranks that share a core need system calls to yield to each other. */
static void bind_to_exclusive_cores(void) {
    cpu_set_t cores;
    CHECK(!sched_getaffinity(0, sizeof cores, &cores));
    for (int core = 0, index = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && index++ % size != rank) CPU_CLR(core, &cores);
    CHECK(!sched_setaffinity(0, sizeof cores, &cores));
}

#define STEADY_CASE(name)                           \
    static void name##_step(void);                  \
    CASE(name) { check_steady_state(name##_step); } \
    static void name##_step(void)

static int send_buffer[64], receive_buffer[64];
static MPI_Datatype strided_type;
static MPI_Request persistent[3];

STEADY_CASE(ping_pong) {
    if (rank == 0) MPI_Send(send_buffer, 2, MPI_INT, 1, 0, WORLD);
    MPI_Recv(receive_buffer, 2, MPI_INT, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(send_buffer, 2, MPI_INT, 0, 0, WORLD);
}

STEADY_CASE(nonblocking_exchange_of_a_derived_type) {
    MPI_Request requests[2];
    MPI_Irecv(receive_buffer, 32, strided_type, MPI_ANY_SOURCE, 0, WORLD, &requests[0]);
    MPI_Isend(send_buffer, 32, strided_type, !rank, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

STEADY_CASE(blocking_collectives) {
    MPI_Allreduce(send_buffer, receive_buffer, 2, MPI_INT, MPI_SUM, WORLD);
    MPI_Bcast(receive_buffer, 4, strided_type, 0, WORLD);
    MPI_Alltoall(send_buffer, 2, MPI_INT, receive_buffer, 2, strided_type, WORLD);
    MPI_Barrier(WORLD);
}

/* A long wait triggers the check for stalled collectives, which must not allocate. */
CASE(long_wait) {
    for (int i = 0; i < 10; i++) barrier();
    long allocations_before = allocation_count;
    if (rank == 1) usleep(1200000);
    barrier();
    if (rank == 0) CHECK_EQUAL(allocation_count - allocations_before, 0);
}

STEADY_CASE(nonblocking_collective) {
    MPI_Request request;
    MPI_Iallreduce(send_buffer, receive_buffer, 2, MPI_INT, MPI_SUM, WORLD, &request), wait_request(&request);
}

STEADY_CASE(persistent_requests) { MPI_Startall(3, persistent), MPI_Waitall(3, persistent, MPI_STATUSES_IGNORE); }

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, getenv("THREADS") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    init_ring_ranks(WORLD), bind_to_exclusive_cores();
    strided_type = create_strided_type(2);
    MPI_Recv_init(receive_buffer, 4, strided_type, !rank, 1, WORLD, &persistent[0]);
    MPI_Send_init(send_buffer, 4, strided_type, !rank, 1, WORLD, &persistent[1]);
    MPI_Allreduce_init(send_buffer, receive_buffer + 32, 2, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &persistent[2]);
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = record_and_restart_syscall, .sa_flags = SA_SIGINFO}, NULL);
    if (prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &syscall_selector))
        puts("this kernel cannot trap system calls");
    run_cases(argc, argv, barrier);
    for (int i = 0; i < 3; i++) MPI_Request_free(&persistent[i]);
    return MPI_Finalize();
}
