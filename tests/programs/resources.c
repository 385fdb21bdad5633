/* Memory use does not grow or is bounded, and a rank outside MPI blocks no other. Run each case in a separate job. */
#include "check.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { MIB = 1024 }; /* in KiB */

/* A segment's pool is allocated at start-up, but a page counts as resident only once a message has used it, and small
 * messages reach the last page after a number of iterations that depends on timing. This sends twice the pool's size.
 */
static void touch_fragment_pools(void) {
    static char buffers[2][4096];
    MPI_Request requests[16];
    for (int round = 0; round < 64; round++) {
        for (int i = 0; i < LENGTH(requests); i++)
            MPI_Isend(buffers[0], sizeof buffers[0], MPI_BYTE, next, 0, WORLD, &requests[i]);
        for (int i = 0; i < LENGTH(requests); i++)
            MPI_Recv(buffers[1], sizeof buffers[1], MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    }
}

/* Calls `run_iteration` `iteration_count` times. The first quarter may fill pools and caches. After that, memory may
 * grow by at most 1 MiB. */
static void check_no_leak(long iteration_count, void (*run_iteration)(long i)) {
    long baseline_kib = 0;
    touch_fragment_pools();
    for (long i = 0; i < iteration_count; i++) {
        if (i == iteration_count / 4) baseline_kib = read_data_kib();
        run_iteration(i);
    }
    CHECK_AT_MOST(read_data_kib() - baseline_kib, MIB);
}

static void use_one_type(long i) {
    int send_buffer[64] = {0}, receive_buffer[64];
    MPI_Datatype type;
    MPI_Request request;
    MPI_Type_vector(2 + i % 5, 1, 2 + i % 7, MPI_INT, &type), MPI_Type_commit(&type);
    if (i % 8 == 0) MPI_Iallgather(send_buffer, 1, type, receive_buffer, 1, type, MPI_COMM_SELF, &request);
    else {
        MPI_Irecv(receive_buffer, 1, type, i % 100 == 1 ? previous : rank, 0, WORLD, &request);
        MPI_Send(send_buffer, 1, type, i % 100 == 1 ? next : rank, 0, WORLD);
    }
    MPI_Type_free(&type);
    wait_request(&request);
}

NAMED_CASE(datatypes_do_not_leak) { check_no_leak(get_parameter("REPEATS", 0), use_one_type); }

/* Rank 0 is the root, and every other rank sends it 8 MiB. */
NAMED_CASE(intercommunicator_root_holds_few_inputs) {
    enum { N = 2 << 20 };
    MPI_Comm local, inter;
    int *buffer = allocate_pattern(N, 1, 3);
    MPI_Comm_split(WORLD, rank > 0, 0, &local), MPI_Intercomm_create(local, 0, WORLD, rank == 0, 0, &inter);
    long baseline_kib = read_memory_kib("VmHWM");
    MPI_Reduce(buffer, rank ? NULL : buffer, N, MPI_INT, MPI_SUM, rank ? 0 : MPI_ROOT, inter);
    for (int i = 0; rank == 0 && i < N; i++) CHECK_EQUAL(buffer[i], (size - 1) * compute_pattern(3, i));
    CHECK_AT_MOST(read_memory_kib("VmHWM") - baseline_kib, 40 * MIB);
}

static void use_one_communicator(long i) {
    MPI_Comm comm = duplicate_comm(WORLD);
    for (int call = 0; call < (i % 100 ? 1 : 80); call++) check_communicator(comm, 1);
    MPI_Comm_free(&comm);
}

NAMED_CASE(communicators_do_not_leak) { check_no_leak(get_parameter("REPEATS", 0), use_one_communicator); }

/* Makes enough calls to create a UCC team, and one more that uses it. */
static void use_one_team(long i) {
    MPI_Comm comm = duplicate_comm(WORLD);
    for (int call = 0; call < 16; call++) MPI_Barrier(comm);
    check_communicator(comm, 1), MPI_Comm_free(&comm);
}

NAMED_CASE(teams_do_not_leak) { check_no_leak(get_parameter("REPEATS", 0), use_one_team); }

enum { BATCH_SIZE = 50 };

static void use_request_batch(long i) {
    static int values[BATCH_SIZE];
    MPI_Request requests[BATCH_SIZE];
    for (int k = 0; k < BATCH_SIZE; k += 2) {
        MPI_Irecv(&values[k], 1, MPI_INT, previous, k, WORLD, &requests[k]);
        MPI_Isend(&rank, 1, MPI_INT, next, k, WORLD, &requests[k + 1]);
    }
    MPI_Request_free(&requests[1]);
    MPI_Waitall(BATCH_SIZE, requests, MPI_STATUSES_IGNORE);
}

NAMED_CASE(requests_do_not_leak) { check_no_leak(get_parameter("REPEATS", 0) / BATCH_SIZE, use_request_batch); }

static void use_persistent_and_cancelled_requests(long i) {
    static int data[2000], sum[2000];
    MPI_Request requests[4];
    MPI_Message message;
    MPI_Datatype type = create_strided_type(2);
    MPI_Irecv(sum, 1, type, previous, 1, WORLD, &requests[0]), MPI_Cancel(&requests[0]), wait_request(&requests[0]);
    MPI_Allreduce_init(data, sum, 100, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(data + 1000, 100, type, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Ssend_init(data, 1, type, next, 0, WORLD, &requests[2]);
    MPI_Ibarrier(WORLD, &requests[3]);
    MPI_Startall(3, requests);
    MPI_Mprobe(previous, 0, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(sum + 1000, 1, type, &message, MPI_STATUS_IGNORE);
    MPI_Type_free(&type);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    for (int k = 0; k < 3; k++) MPI_Request_free(&requests[k]);
}

NAMED_CASE(persistent_and_cancelled_requests_do_not_leak) {
    check_no_leak(get_parameter("REPEATS", 0), use_persistent_and_cancelled_requests);
}

NAMED_CASE(large_message_needs_no_full_size_staging_buffer) {
    enum { INT_COUNT = 32 << 20 };
    MPI_Datatype strided_type = create_strided_type(2);
    int *data = rank == 0 ? allocate_pattern(INT_COUNT, 2, 0) : allocate_untouched(2L * INT_COUNT);
    check_communicator(WORLD, 1);
    long peak_before_kib = read_memory_kib("VmHWM");
    for (int has_gaps = 0; has_gaps < 2; has_gaps++) {
        MPI_Datatype type = has_gaps ? strided_type : MPI_INT;
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Isend(data, INT_COUNT, type, 1, 0, WORLD, &request);
        for (int i = 0; i < 200; i++) check_communicator(WORLD, 1000);
        if (rank == 1) MPI_Recv(data, INT_COUNT, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
        wait_request(&request);
    }
    if (rank < 2) CHECK_PATTERN(data, INT_COUNT, 2, 0);
    CHECK_AT_MOST(read_memory_kib("VmHWM") - peak_before_kib, 24 * MIB);
}

/* Rank 1 stays outside MPI until rank 0 has filled every transport's queues to it and then communicated with rank 2. */
NAMED_CASE(sleeping_peer_blocks_no_other_rank) {
    enum { SEND_COUNT = 4000, LARGE_COUNT = 200000 };
    static MPI_Request requests[SEND_COUNT + 2];
    int *data = allocate_pattern(LARGE_COUNT, 1, 0);
    int *receive_buffer = allocate_untouched(LARGE_COUNT);
    int counts[] = {1, 40, 900, 5000};
    int sum = 1;
    MPI_Comm awake_comm;
    MPI_Comm_split(WORLD, rank == 1, 0, &awake_comm);
    for (int i = 0; i < 80; i++) check_communicator(WORLD, 2);
    /* These large messages are matched but not consumed, so they could exhaust the sender's fragment buffers. */
    int *matched_buffers[8];
    MPI_Request matched_requests[LENGTH(matched_buffers)];
    for (int i = 0; i < LENGTH(matched_buffers); i++) {
        matched_requests[i] = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Isend(data, LARGE_COUNT, MPI_INT, 1, 1, WORLD, &matched_requests[i]);
        if (rank == 1) {
            MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(matched_buffers[i] = allocate_untouched(LARGE_COUNT), LARGE_COUNT, MPI_INT, 0, 1, WORLD,
                      &matched_requests[i]);
        }
    }
    if (rank == 1) create_flag_file("asleep"), wait_for_flag_file("done");
    else
        while (access("asleep", F_OK)) MPI_Iprobe(0, 2, WORLD, &(int){0}, MPI_STATUS_IGNORE);

    for (int i = 0; i < SEND_COUNT; i++) {
        int int_count = i % 100 ? counts[i % 4] : LARGE_COUNT;
        MPI_Status status;
        requests[i] = MPI_REQUEST_NULL;
        if (rank == 0) MPI_Isend(data, int_count, MPI_INT, 1, 0, WORLD, &requests[i]);
        if (rank == 1) {
            MPI_Recv(receive_buffer, LARGE_COUNT, MPI_INT, 0, 0, WORLD, &status);
            CHECK(get_count(&status, MPI_INT) == int_count && !memcmp(receive_buffer, data, int_count * sizeof(int)));
        }
    }
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[SEND_COUNT]);
    MPI_Ibarrier(WORLD, &requests[SEND_COUNT + 1]);
    FOR_COUNTS(int_count) check_communicator(awake_comm, int_count);
    if (rank == 0) create_flag_file("done");
    MPI_Waitall(SEND_COUNT + 2, requests, MPI_STATUSES_IGNORE);
    MPI_Waitall(LENGTH(matched_requests), matched_requests, MPI_STATUSES_IGNORE);
    for (int i = 0; rank == 1 && i < LENGTH(matched_buffers); i++) CHECK_PATTERN(matched_buffers[i], LARGE_COUNT, 1, 0);
    CHECK_EQUAL(sum, size);
}

/* Waits until `sent_count` stops changing, because the sender has either finished or is blocked by flow control. */
static void wait_until_sender_idle(volatile int *sent_count, bool polling) {
    enum { IDLE_TIMEOUT_MS = 200 };
    for (int idle_ms = 0, last_sent_count = 0, found; idle_ms < IDLE_TIMEOUT_MS; idle_ms++) {
        for (double deadline = MPI_Wtime() + 1e-3; MPI_Wtime() < deadline;)
            if (polling) MPI_Iprobe(0, 1, WORLD, &found, MPI_STATUS_IGNORE);
            else usleep(1000);
        if (*sent_count != last_sent_count) last_sent_count = *sent_count, idle_ms = 0;
    }
}

/* Prints the growth of both ranks' peak memory, for comparison with pml/ucx. With POLLING, the receiver drives MPI
 * progress while it delays its receives. */
NAMED_CASE(flood) {
    int int_count = get_parameter("INT_COUNT", 0);
    int message_count = get_parameter("REPEATS", 0);
    int *data = allocate_untouched(int_count);
    int file = open("sent", O_CREAT | O_RDWR, 0600);
    CHECK(!ftruncate(file, sizeof(int)));
    volatile int *sent_count = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check_communicator(WORLD, int_count);
    long growth_kib = -read_memory_kib("VmHWM");
    if (rank == 1) wait_until_sender_idle(sent_count, get_parameter("POLLING", 0));
    for (int i = 0; i < message_count; i++) {
        if (rank == 0) data[0] = i, MPI_Send(data, int_count, MPI_INT, 1, 0, WORLD), ++*sent_count;
        if (rank == 1) MPI_Recv(data, int_count, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), CHECK(data[0] == i);
    }
    growth_kib += read_memory_kib("VmHWM");
    MPI_Allreduce(MPI_IN_PLACE, &growth_kib, 1, MPI_LONG, MPI_SUM, WORLD);
    if (rank == 0) printf("growth_kib %ld\n", growth_kib);
}

/* Prints rank 0's socket count and memory use after it has communicated with every rank, for comparison with
 * pml/ucx. */
NAMED_CASE(footprint) {
    int send_buffer[size], receive_buffer[size], socket_count = 0;
    struct stat file;
    memset(send_buffer, 0, sizeof send_buffer);
    for (int distance = 1; distance < size; distance++)
        MPI_Sendrecv(send_buffer, 1, MPI_INT, (rank + distance) % size, 0, receive_buffer, 1, MPI_INT,
                     (rank + size - distance) % size, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 10; i++)
        MPI_Alltoall(send_buffer, 1, MPI_INT, receive_buffer, 1, MPI_INT, WORLD), check_communicator(WORLD, 4);
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        socket_count += !fstat(descriptor, &file) && S_ISSOCK(file.st_mode);
    if (rank == 0)
        printf("socket_count %d\nresident_kib %ld\ndata_kib %ld\n", socket_count, read_memory_kib("VmRSS"),
               read_data_kib());
}

MAIN(MPI_THREAD_SINGLE)
