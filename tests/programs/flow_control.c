/* The limit on unexpected messages, fairness between senders, and the paths of a large on-node message. */
#include "check.h"
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { FLOOD_INT_COUNT = 250, FLOOD_MESSAGE_COUNT = 50000, LARGE_INT_COUNT = 1 << 20 };

static bool probe_message(int source, int tag) {
    int found;
    MPI_Iprobe(source, tag, WORLD, &found, MPI_STATUS_IGNORE);
    return found;
}

static void send_flood(int destination) {
    int buffer[FLOOD_INT_COUNT];
    for (int i = 0; i < FLOOD_MESSAGE_COUNT; i++)
        MPI_Send(fill_pattern(buffer, FLOOD_INT_COUNT, 1, i), FLOOD_INT_COUNT, MPI_INT, destination, 0, WORLD);
}

/* Each probe lets the sender's messages arrive, so `probe_count` of them make the receiver the slower side. */
static void receive_flood(int source, int probe_count) {
    int *buffer = allocate_untouched(FLOOD_INT_COUNT);
    for (int i = 0; i < FLOOD_MESSAGE_COUNT; i++) {
        MPI_Recv(buffer, FLOOD_INT_COUNT, MPI_INT, source, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(buffer, FLOOD_INT_COUNT, 1, i);
        for (int probe = 0; probe < probe_count; probe++) CHECK(!probe_message(source, 9));
    }
    free(buffer);
}

/* The job sets unexpected_limit to 2 MiB. The flood has 48 MiB. */
NAMED_CASE(slow_receiver_stays_near_the_limit) {
    check_communicator(WORLD, FLOOD_INT_COUNT);
    long baseline_kib = read_memory_kib("VmHWM");
    if (rank == 1) send_flood(0);
    if (rank != 0) return;
    receive_flood(1, 20);
    CHECK_RELATION(read_memory_kib("VmHWM") - baseline_kib, <, 12 << 10);
}

NAMED_CASE(sends_before_any_receive_do_not_deadlock) { send_flood(next), receive_flood(previous, 0); }

NAMED_CASE(probe_finds_a_message_behind_a_flood) {
    if (rank == 1) send_flood(0), MPI_Send(NULL, 0, MPI_INT, 0, 1, WORLD);
    if (rank != 0) return;
    while (!probe_message(1, 1)) {
    }
    MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
    receive_flood(1, 0);
}

/* Rank 1 keeps its fastbox to rank 0 full until rank 2's message has been received. */
NAMED_CASE(stream_does_not_starve_a_wildcard_receive) {
    MPI_Status status = {0};
    MPI_Request stop;
    int value = 0;
    if (rank == 1)
        for (MPI_Irecv(NULL, 0, MPI_INT, 0, 1, WORLD, &stop); !value;)
            value = is_complete(&stop), MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD);
    if (rank == 2) {
        wait_for_flag_file("streaming");
        MPI_Send(&value, 1, MPI_INT, 0, 0, WORLD), create_flag_file("sent");
    }
    if (rank != 0) return;
    for (int i = 0; i < 1000; i++) MPI_Recv(&value, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    create_flag_file("streaming"), wait_for_flag_file("sent");
    for (int count = 0; status.MPI_SOURCE != 2; count++, usleep(50)) {
        CHECK_AT_MOST(count, 1000);
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &status);
    }
    MPI_Send(NULL, 0, MPI_INT, 1, 1, WORLD);
    while (!value) MPI_Recv(&value, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

NAMED_CASE(one_test_receives_all_available_fragments) {
    enum { INT_COUNT = 30000 };
    int *buffer = rank == 1 ? allocate_pattern(INT_COUNT, 2, 3) : allocate_untouched(INT_COUNT);
    MPI_Request request;
    if (rank == 1) MPI_Send(buffer, INT_COUNT, create_strided_type(2), 0, 0, WORLD), create_flag_file("written");
    if (rank != 0) return;
    MPI_Irecv(buffer, INT_COUNT, MPI_INT, 1, 0, WORLD, &request);
    wait_for_flag_file("written");
    CHECK(is_complete(&request));
    CHECK_PATTERN(buffer, INT_COUNT, 1, 3);
}

NAMED_CASE(first_message_needs_no_file_descriptor) {
    int first = open("/dev/null", O_RDONLY), last = first;
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){first + 200, first + 200}));
    static int descriptors[200];
    int count = 0;
    while ((last = dup(first)) >= 0) descriptors[count++] = last;
    check_communicator(WORLD, 1000);
    while (count > 0) close(descriptors[--count]);
}

/* Exchanges enough messages for the ranks to measure their cache locality. */
static void exchange_large_messages(int *send_buffer) {
    for (int i = 0; i < 12; i++) {
        int *receive_buffer = allocate_untouched(LARGE_INT_COUNT);
        MPI_Request request;
        MPI_Isend(fill_pattern(send_buffer, LARGE_INT_COUNT, 1, rank + i), LARGE_INT_COUNT, MPI_INT, next, 0, WORLD,
                  &request);
        MPI_Recv(receive_buffer, LARGE_INT_COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        wait_request(&request);
        CHECK_PATTERN(receive_buffer, LARGE_INT_COUNT, 1, previous + i);
        free(receive_buffer);
    }
}

/* A blocking send uses a single copy only if its receiver prefers that. */
static void send_large_messages(int receive_offset) {
    enum { COUNT = 1 << 18, PAGE_BYTES = 4096 };
    uintptr_t start = (uintptr_t)allocate_untouched(COUNT + PAGE_BYTES);
    int *buffer = (int *)(start + PAGE_BYTES - start % PAGE_BYTES + rank * receive_offset);
    for (int i = 0; i < 100; i++) {
        if (rank == 0) MPI_Send(fill_pattern(buffer, COUNT, 1, i), COUNT, MPI_INT, 1, 0, WORLD);
        else MPI_Recv(buffer, COUNT, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(buffer, COUNT, 1, i);
    }
}

NAMED_CASE(large_messages_between_aligned_buffers) { send_large_messages(0); }

NAMED_CASE(large_messages_between_aliasing_buffers) { send_large_messages(16); }

/* The kernel cannot copy from a page of memfd_secret, so a single copy ends there. */
NAMED_CASE(single_copy_ends_at_a_secret_page) {
    long page_bytes = getpagesize(), bytes = LARGE_INT_COUNT * sizeof(int);
    char *buffer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int secret = syscall(SYS_memfd_secret, 0);
    if (secret < 0 || ftruncate(secret, page_bytes)) puts("memfd_secret is unavailable");
    else
        CHECK(mmap(buffer + bytes / 2, page_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, secret, 0) !=
              MAP_FAILED);
    exchange_large_messages((int *)buffer);
}

/* The filter returns the error that Yama or a container's default policy does. */
NAMED_CASE(single_copy_is_forbidden) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(filter), filter}));
    exchange_large_messages(allocate_untouched(LARGE_INT_COUNT));
}

MAIN(MPI_THREAD_SINGLE)
