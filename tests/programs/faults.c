/* Jobs for fault injection. The Rust test injects the fault, or checks how the job exits. */
#include "collective.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <time.h>

/* Makes enough calls on MPI_COMM_WORLD to trigger all lazy set-up. */
static void warm_up(void) {
    for (int i = 0; i < 100; i++) check_communicator(WORLD, i % 50 ? 4 : 200000);
}

/* Warms up, then prints the last rank's process id for the test. */
static void print_ready(void) {
    warm_up();
    if (rank == size - 1) printf("ready %d\n", getpid()), fflush(stdout);
}

static void run_workload(void) {
    Group group = describe_group(duplicate_comm(WORLD), 0);
    for (int i = 0; i < 80; i++) check_communicator(group.comm, i % 40 ? 4 : 300000);
    run_calls(&group, BARRIER, 50, 1), run_calls(&group, BARRIER, 60000, 1);
    MPI_Comm_free(&group.comm);
}

enum { ENDLESS_INTS = 1 << 20 };

NAMED_CASE(endless_messages) {
    int *data = allocate_untouched(ENDLESS_INTS);
    for (print_ready();;)
        MPI_Sendrecv_replace(data, ENDLESS_INTS, MPI_INT, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

NAMED_CASE(endless_collectives) {
    int *data = allocate_untouched(ENDLESS_INTS);
    for (print_ready();;) {
        data[0] = data[ENDLESS_INTS - 1] = rank + 1;
        MPI_Allreduce(MPI_IN_PLACE, data, ENDLESS_INTS, MPI_INT, MPI_SUM, WORLD);
        CHECK_EQUAL(data[0] + data[ENDLESS_INTS - 1], size * (size + 1));
    }
}

/* No data is in flight, so only a keepalive can detect a failed link. */
NAMED_CASE(endless_receive) { print_ready(), MPI_Recv(NULL, 0, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE); }

/* The data exceeds the socket buffers, so the sender's kernel waits on a zero TCP window. */
NAMED_CASE(receiver_sleeps_outside_mpi) {
    enum { INT_COUNT = 1000 };
    int *data = allocate_untouched(INT_COUNT);
    check_communicator(WORLD, 1);
    if (rank == 1) sleep(9);
    for (int i = 0; i < 10000; i++)
        if (rank == 0) MPI_Send(data, INT_COUNT, MPI_INT, 1, 0, WORLD);
        else MPI_Recv(data, INT_COUNT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    free(data);
}

NAMED_CASE(abort_while_others_wait) {
    print_ready();
    if (rank == size - 1) MPI_Abort(WORLD, 42);
}

/* Communicates before and after a pause. The test injects its fault, then creates the file "resume". */
NAMED_CASE(pause_midway) {
    check_communicator(WORLD, 1);
    if (rank == 0) puts("ready"), fflush(stdout);
    wait_for_flag_file("resume");
    run_workload();
}

NAMED_CASE(default_workload) { run_workload(); }

static int count_open_segments(void) {
    struct stat file;
    int segment_count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        segment_count += !fstat(descriptor, &file) && S_ISREG(file.st_mode) && file.st_nlink == 0;
    return segment_count;
}

/* With broadcasts running in UCC, UCX allocates another segment for the unexpected messages. */
NAMED_CASE(segment_after_start_up) {
    enum { INT_COUNT = 200 };
    int *data = allocate_untouched(INT_COUNT);
    warm_up();
    int segments_before = count_open_segments();
    /* Without this wait, rank 1 could receive the broadcasts during `warm_up`, before it counts its segments. */
    if (rank == 1) create_flag_file("counted");
    while (access("counted", F_OK)) MPI_Iprobe(0, 1, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 1000; i++) MPI_Bcast(data, INT_COUNT, MPI_INT, 0, WORLD);
    for (int peer = 1; rank == 0 && peer < size; peer++) MPI_Send(NULL, 0, MPI_INT, peer, 0, WORLD);
    if (rank == 1) CHECK(count_open_segments() > segments_before);
}

/* The last rank can open only FREE_DESCRIPTORS more file descriptors when it first connects to its peers. */
NAMED_CASE(descriptor_exhaustion) {
    if (rank == size - 1) {
        int last_descriptor = 0;
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256});
        for (int opened; (opened = open("/dev/null", O_RDONLY)) >= 0;) last_descriptor = opened;
        for (int i = 0; i < get_parameter("FREE_DESCRIPTORS", 0); i++) close(last_descriptor - i);
    }
    run_workload();
}

static void multiply_ints(void *left, void *right, int *count, MPI_Datatype *type) {
    for (int i = 0; i < *count; i++) ((int *)right)[i] *= ((int *)left)[i];
}

/* A single element cannot be reduced in segments, so this call needs a scratch buffer that exceeds RLIMIT_AS. */
NAMED_CASE(memory_exhaustion) {
    enum { INT_COUNT = 32 << 20 };
    int *data = allocate_untouched(INT_COUNT), error;
    MPI_Datatype large_type;
    MPI_Op op;
    MPI_Type_contiguous(INT_COUNT, MPI_INT, &large_type), MPI_Type_commit(&large_type);
    MPI_Op_create(multiply_ints, false, &op);
    warm_up();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    rlim_t limit = (read_memory_kib("VmSize") + 16 * 1024) * 1024;
    setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit});
    if ((error = MPI_Allreduce(MPI_IN_PLACE, data, 1, large_type, op, WORLD))) {
        char message[MPI_MAX_ERROR_STRING];
        MPI_Error_string(error, message, &(int){0});
        puts(message), fflush(stdout), MPI_Abort(WORLD, 1);
    }
}

/* With Open MPI's parameter checks disabled, an invalid rank fails an assertion in the PML or the coll component. */
NAMED_CASE(send_to_invalid_rank) {
    if (rank == 0) MPI_Send(&rank, 1, MPI_INT, size, 0, WORLD), FAIL("MPI_Send to an invalid rank returned");
}

NAMED_CASE(bcast_from_invalid_root) {
    if (rank == 0) MPI_Bcast(&rank, 1, MPI_INT, size, WORLD), FAIL("MPI_Bcast with an invalid root returned");
}

/* Searches each shared mapping for this job's payload, and checks the permissions of those that contain it. */
NAMED_CASE(payload_is_private) {
    enum { INT_COUNT = 50000, SECRET = 0x5ec2e7a1 };
    const int needle[4] = {SECRET, SECRET, SECRET, SECRET};
    int *data = allocate_untouched(INT_COUNT), match_count = 0;
    warm_up();
    for (int int_count = 16; int_count <= INT_COUNT; int_count *= 5) {
        for (int i = 0; i < int_count; i++) data[i] = SECRET;
        MPI_Sendrecv_replace(data, int_count, MPI_INT, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, data, int_count, MPI_INT, MPI_MAX, WORLD);
    }
    FILE *maps = fopen("/proc/self/maps", "r");
    for (char line[512], permissions[5], link_path[64]; fgets(line, sizeof line, maps);) {
        unsigned long start, end, inode;
        struct stat file;
        struct shmid_ds segment;
        sscanf(line, "%lx-%lx %4s %*s %*s %lu", &start, &end, permissions, &inode);
        if (strcmp(permissions, "rw-s") || !memmem((void *)start, end - start, needle, sizeof needle)) continue;
        snprintf(link_path, sizeof link_path, "/proc/self/map_files/%lx-%lx", start, end);
        bool is_system_v = strstr(line, "/SYSV");
        CHECK(!(is_system_v ? shmctl(inode, IPC_STAT, &segment) : stat(link_path, &file)));
        if ((is_system_v ? segment.shm_perm.mode : file.st_mode) & 077)
            FAIL("a mapping that contains payload has group or other permissions: %s", line);
        match_count++;
    }
    CHECK(match_count);
    fclose(maps), free(data);
}

/* With DIE_AFTER_MS, rank 1 is killed that long after it enters MPI_Init. */
int main(int argc, char **argv) {
    long delay_ms = get_parameter("DIE_AFTER_MS", -1);
    if (delay_ms >= 0 && get_parameter("PMIX_RANK", 0) == 1) {
        timer_t timer;
        puts("ready"), fflush(stdout);
        timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
        timer_settime(timer, 0, &(struct itimerspec){.it_value = {delay_ms / 1000, delay_ms % 1000 * 1000000 + 1}},
                      NULL);
    }
    return run_in_world(argc, argv, MPI_THREAD_SINGLE);
}
