/* Compares contiguous MPI messages between two ranks with a lower bound: baseline loops that make the same two copies
 * through shared memory, with no matching, no requests and no other traffic. Each baseline time is the minimum over
 * several fragment sizes.
 *
 * With the argument `tcp`, the baseline loops make UCX's system calls on a loopback socket instead.
 */
#include <mpi.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define LEN(array) ((int)(sizeof(array) / sizeof *(array)))
enum { RING_BYTES = 256 << 10, FLAG_COUNT = 256, BATCH_LEN = 64, SAMPLE_COUNT = 21 };

typedef struct {
    _Alignas(128) atomic_long count;
} Flag;

/* Flags are indexed by the rank that polls them. A rank writes the ring that it has just read, whose lines its core
 * then owns. */
static struct {
    _Alignas(4096) char rings[2][RING_BYTES];
    Flag sequence, written[2][FLAG_COUNT], read[2];
} *shared;

static int rank;
static char *outgoing, *incoming;
static long bytes, fragment_bytes, fragments_written, fragments_read, cached_read_count, next_sequence;

/* Between cores, `rep movsb` is faster than vector stores, unless the page offset of `target` is 1 to 63 bytes above
 * that of `source`. glibc's `memcpy` does not choose by that rule. `len` is a multiple of 64. */
static void copy_bytes(char *target, const char *source, long len) {
#ifdef __x86_64__
    typedef char Line __attribute__((vector_size(64), aligned(1), may_alias));
    if (((size_t)target - (size_t)source - 1) % 4096 >= 63)
        __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(len) : : "memory");
    else
        for (long offset = 0; offset < len; offset += sizeof(Line)) {
            *(Line *)(target + offset) = *(const Line *)(source + offset);
            /* Keeps the compiler from turning the loop into a call of `memcpy`. */
            atomic_signal_fence(memory_order_seq_cst);
        }
#else
    memcpy(target, source, len);
#endif
}

static long get_fragment_len(long offset) { return bytes - offset < fragment_bytes ? bytes - offset : fragment_bytes; }

/* `slot` counts the fragments of one transfer, which starts on an empty ring. */
static void write_fragment(char *ring, long slot, const char *message, long offset) {
    long slot_count = RING_BYTES / fragment_bytes;
    while (slot >= slot_count && fragments_written - cached_read_count >= slot_count)
        cached_read_count = shared->read[rank].count;
    copy_bytes(ring + slot % slot_count * fragment_bytes, message + offset, get_fragment_len(offset));
    fragments_written++;
    atomic_store_explicit(&shared->written[!rank][fragments_written % FLAG_COUNT].count, fragments_written,
                          memory_order_release);
}

static void read_fragment(const char *ring, long slot, char *message, long offset) {
    fragments_read++;
    while (shared->written[rank][fragments_read % FLAG_COUNT].count != fragments_read) {
    }
    __builtin_prefetch(&shared->written[rank][(fragments_read + 1) % FLAG_COUNT]);
    copy_bytes(message + offset, ring + slot % (RING_BYTES / fragment_bytes) * fragment_bytes,
               get_fragment_len(offset));
    atomic_store_explicit(&shared->read[!rank].count, fragments_read, memory_order_release);
}

static void transfer_messages(int from, char *messages, int count) {
    for (long slot = 0; count--; messages += bytes)
        for (long offset = 0; offset < bytes; offset += fragment_bytes)
            if (rank == from) write_fragment(shared->rings[0], slot++, messages, offset);
            else read_fragment(shared->rings[0], slot++, messages, offset);
}

static void baseline_flag(void) {
    while (shared->sequence.count != next_sequence + rank) {
    }
    atomic_store_explicit(&shared->sequence.count, next_sequence + rank + 1, memory_order_release);
    next_sequence += 2;
}

static void baseline_ping_pong(void) { transfer_messages(0, incoming, 1), transfer_messages(1, incoming, 1); }

static void baseline_exchange(void) {
    static int ring_parity;
    /* A part is half a ring, and the next part is written to the ring that was just read. */
    for (long part = 0; part < bytes; part += RING_BYTES / 2, ring_parity = !ring_parity) {
        long end = part + RING_BYTES / 2 < bytes ? part + RING_BYTES / 2 : bytes;
        for (long offset = part; offset < end; offset += fragment_bytes)
            write_fragment(shared->rings[rank ^ ring_parity], (offset - part) / fragment_bytes, outgoing, offset);
        for (long offset = part; offset < end; offset += fragment_bytes)
            read_fragment(shared->rings[!rank ^ ring_parity], (offset - part) / fragment_bytes, incoming, offset);
    }
}

static void baseline_stream(void) {
    transfer_messages(0, rank ? incoming : outgoing, BATCH_LEN), baseline_flag(), baseline_flag();
}

static int connection, epoll_fd;

static void require(int condition, const char *call) {
    if (!condition) perror(call), MPI_Abort(MPI_COMM_WORLD, 1);
}

static void connect_ranks(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t len = sizeof address;
    int local_socket = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (rank == 0)
        require(!bind(local_socket, (void *)&address, len) && !listen(local_socket, 1) &&
                    !getsockname(local_socket, (void *)&address, &len),
                "listen");
    MPI_Bcast(&address, sizeof address, MPI_BYTE, 0, MPI_COMM_WORLD);
    connection = rank == 0                                      ? accept(local_socket, NULL, NULL)
                 : connect(local_socket, (void *)&address, len) ? -1
                                                                : local_socket;
    require(connection >= 0 && !setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "connect");
    epoll_fd = epoll_create1(0);
    require(!epoll_ctl(epoll_fd, EPOLL_CTL_ADD, connection, &(struct epoll_event){.events = EPOLLIN}), "epoll_ctl");
}

static void socket_send(void) { require(send(connection, outgoing, bytes, 0) == bytes, "send"); }

static void socket_receive(void) {
    for (long remaining = bytes, received; remaining; remaining -= received) {
        while (epoll_wait(epoll_fd, &(struct epoll_event){0}, 1, 0) < 1) {
        }
        require((received = recv(connection, incoming, remaining, 0)) > 0, "recv");
    }
}

static void socket_ping_pong(void) {
    if (rank == 0) socket_send();
    socket_receive();
    if (rank == 1) socket_send();
}

static void socket_exchange(void) { socket_send(), socket_receive(); }

static void mpi_ping_pong(void) {
    if (rank == 0) MPI_Send(incoming, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(incoming, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(incoming, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void mpi_exchange(void) {
    MPI_Request requests[2];
    MPI_Irecv(incoming, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(outgoing, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
}

static void mpi_stream(void) {
    MPI_Request requests[BATCH_LEN];
    for (int i = 0; i < BATCH_LEN; i++)
        if (rank == 0) MPI_Isend(outgoing + i * bytes, bytes, MPI_BYTE, 1, i, MPI_COMM_WORLD, &requests[i]);
        else MPI_Irecv(incoming + i * bytes, bytes, MPI_BYTE, 0, i, MPI_COMM_WORLD, &requests[i]);
    MPI_Waitall(BATCH_LEN, requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void mpi_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

typedef struct {
    const char *name;
    long bytes;
    void (*mpi)(void), (*baseline)(void);
    /* The number of messages by which the time of one call is divided. */
    int mpi_units, baseline_units;
} Case;

static double time_microseconds(void (*step)(void), int units) {
    int iteration_count = 4000000 / (bytes + 4000) / units + 4;
    step(), step();
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < iteration_count; i++) step();
    double elapsed = MPI_Wtime() - start;
    MPI_Barrier(MPI_COMM_WORLD);
    return elapsed * 1e6 / iteration_count / units;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static double compute_median(double *samples) {
    return qsort(samples, SAMPLE_COUNT, sizeof *samples, compare_doubles), samples[SAMPLE_COUNT / 2];
}

static const long FRAGMENT_SIZES[] = {4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10};

static void run_case(const Case *test_case, int fragment_size_count) {
    double mpi[SAMPLE_COUNT], baseline[LEN(FRAGMENT_SIZES)][SAMPLE_COUNT];
    bytes = test_case->bytes;
    for (int sample = 0; sample < SAMPLE_COUNT; sample++) {
        mpi[sample] = time_microseconds(test_case->mpi, test_case->mpi_units);
        for (int p = 0; p < fragment_size_count; p++)
            fragment_bytes = FRAGMENT_SIZES[p],
            baseline[p][sample] = time_microseconds(test_case->baseline, test_case->baseline_units);
    }
    double best = compute_median(baseline[0]);
    for (int p = 1; p < fragment_size_count; p++)
        best = compute_median(baseline[p]) < best ? compute_median(baseline[p]) : best;
    if (rank == 0)
        printf("%-10s%9ld%10.3f%10.3f%8.2f\n", test_case->name, bytes, compute_median(mpi), best,
               compute_median(mpi) / best);
}

/* The buffer starts 16 bytes into a page, like a large allocation from glibc's malloc or from NumPy. */
static char *allocate_buffer(size_t len, int value) {
    return memset((char *)aligned_alloc(4096, len + 4096) + 16, value, len);
}

int main(int argc, char **argv) {
    static const Case cases[] = {
        {"barrier", 0, mpi_barrier, baseline_flag, 1, 2},
        {"pingpong", 8, mpi_ping_pong, baseline_flag, 2, 2},
        {"pingpong", 4 << 10, mpi_ping_pong, baseline_ping_pong, 2, 2},
        {"pingpong", 64 << 10, mpi_ping_pong, baseline_ping_pong, 2, 2},
        {"pingpong", 1 << 20, mpi_ping_pong, baseline_ping_pong, 2, 2},
        {"exchange", 4 << 10, mpi_exchange, baseline_exchange, 1, 1},
        {"exchange", 64 << 10, mpi_exchange, baseline_exchange, 1, 1},
        {"exchange", 1 << 20, mpi_exchange, baseline_exchange, 1, 1},
        {"stream", 4 << 10, mpi_stream, baseline_stream, BATCH_LEN, BATCH_LEN},
        {"stream", 64 << 10, mpi_stream, baseline_stream, BATCH_LEN, BATCH_LEN},
    };
    static const Case tcp_cases[] = {
        {"pingpong", 8, mpi_ping_pong, socket_ping_pong, 2, 2},
        {"pingpong", 4 << 10, mpi_ping_pong, socket_ping_pong, 2, 2},
        {"exchange", 8, mpi_exchange, socket_exchange, 1, 1},
        {"exchange", 4 << 10, mpi_exchange, socket_exchange, 1, 1},
    };
    const size_t max_bytes = BATCH_LEN * (64 << 10);
    MPI_Win window;
    MPI_Aint size;
    int unit;
    char *memory;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate_shared(rank ? 0 : sizeof *shared + 4096, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &memory);
    shared = (void *)(memory + -(size_t)memory % 4096);
    if (rank == 0) memset(shared, 0, sizeof *shared);
    outgoing = allocate_buffer(max_bytes, 1), incoming = allocate_buffer(max_bytes, 2);
    if (rank == 0) printf("%-10s%9s%10s%10s%8s\n", "", "bytes", "MPI, us", "base, us", "ratio");
    if (argc > 1 && !strcmp(argv[1], "tcp")) {
        connect_ranks();
        for (int i = 0; i < LEN(tcp_cases); i++) run_case(&tcp_cases[i], 1);
    } else {
        for (int i = 0; i < LEN(cases); i++) run_case(&cases[i], LEN(FRAGMENT_SIZES));
    }
    MPI_Win_free(&window);
    return MPI_Finalize();
}
