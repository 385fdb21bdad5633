/* Transfers complete while a rank is outside MPI. That rank waits for a file, so a lack of progress is a hang. */
#include "check.h"
#include <dirent.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>

static int step_count;

static const char *format_flag_name(int present_rank) {
    static char name[32];
    snprintf(name, sizeof name, "done.%d.%d", step_count, present_rank);
    return name;
}

/* Rank `absent_rank` enters its wait only after all other ranks have completed theirs. */
static void wait_without(int absent_rank, int request_count, MPI_Request *requests) {
    for (int other = 0; rank == absent_rank && other < size; other++)
        if (other != rank) wait_for_flag_file(format_flag_name(other));
    MPI_Waitall(request_count, requests, MPI_STATUSES_IGNORE);
    create_flag_file(format_flag_name(rank));
    step_count++;
}

enum { SENDER, RECEIVER, MAX_MESSAGES = 40 };

typedef struct {
    int absent_rank, message_count, int_count, send_stride, receive_stride;
    bool is_synchronous, uses_wildcard, matches_first;
} Transfer;

static void run_transfer(Transfer transfer) {
    SET_STEP("absent %d, %d * %d ints, strides %d and %d", transfer.absent_rank, transfer.message_count,
             transfer.int_count, transfer.send_stride, transfer.receive_stride);
    int stride = rank == SENDER ? transfer.send_stride : transfer.receive_stride, count = transfer.int_count;
    int *buffers[MAX_MESSAGES], source = transfer.uses_wildcard ? MPI_ANY_SOURCE : SENDER;
    MPI_Datatype type = create_strided_type(stride);
    MPI_Request requests[MAX_MESSAGES];
    for (int i = 0; i < transfer.message_count; i++) {
        buffers[i] = rank == SENDER ? allocate_pattern(count, stride, i) : allocate_untouched((long)count * stride);
        if (rank == RECEIVER && transfer.matches_first) MPI_Probe(source, i, WORLD, MPI_STATUS_IGNORE), usleep(20000);
        if (rank == RECEIVER) MPI_Irecv(buffers[i], count, type, source, i, WORLD, &requests[i]);
    }
    if (!transfer.matches_first) barrier();
    for (int i = 0; rank == SENDER && i < transfer.message_count; i++)
        (transfer.is_synchronous ? MPI_Issend : MPI_Isend)(buffers[i], count, type, RECEIVER, i, WORLD, &requests[i]);
    MPI_Type_free(&type);
    wait_without(transfer.absent_rank, transfer.message_count, requests);
    for (int i = 0; i < transfer.message_count; i++) CHECK_PATTERN(buffers[i], count, stride, i), free(buffers[i]);
}

NAMED_CASE(either_rank_completes_alone) {
    static const int int_counts[] = {1, 3000, 50000, 1 << 20};
    for (int absent_rank = SENDER; absent_rank <= RECEIVER; absent_rank++) {
        for (int i = 0; i < LENGTH(int_counts); i++)
            for (int strides = 0; strides < 4; strides++)
                run_transfer((Transfer){absent_rank, 1, int_counts[i], 1 + strides % 2, 1 + strides / 2 * 2,
                                        .is_synchronous = i % 2 == 0, .uses_wildcard = strides == 3});
        run_transfer((Transfer){absent_rank, MAX_MESSAGES, 20000, 1, 1});
        run_transfer((Transfer){absent_rank, MAX_MESSAGES, 20000, 2, 2, .uses_wildcard = true});
    }
}

/* These need no progress thread. */
NAMED_CASE(receiver_reads_alone) {
    for (int stride = 1; stride <= 3; stride += 2) run_transfer((Transfer){SENDER, 1, 1 << 20, 1, stride});
}

NAMED_CASE(sender_writes_alone) { run_transfer((Transfer){RECEIVER, 1, 1 << 22, 1, 1, .matches_first = true}); }

NAMED_CASE(cancelled_send_completes_alone) {
    int *buffer = allocate_pattern(1 << 20, 1, 0), is_cancelled;
    MPI_Request request;
    MPI_Status status;
    if (rank == RECEIVER) return wait_for_flag_file("cancelled");
    MPI_Isend(buffer, 1 << 20, MPI_INT, RECEIVER, 0, WORLD, &request);
    MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
    create_flag_file("cancelled");
}

/* The sums are inexact, so they show both the order of the reduction and the rounding mode. */
NAMED_CASE(collectives_complete_without_one_rank) {
    enum { MAX_COUNT = 200000 };
    static double input[MAX_COUNT], expected[MAX_COUNT], nearest[MAX_COUNT], actual[MAX_COUNT];
    MPI_Datatype strided_type = create_strided_type(2);
    MPI_Request requests[2];
    for (int i = 0; i < MAX_COUNT; i++) input[i] = 1.0 / (3 + i + 7 * rank);
    for (int absent_rank = 0; absent_rank < size; absent_rank++)
        for (int count = 200; count <= MAX_COUNT; count *= 1000) {
            SET_STEP("absent %d, count %d", absent_rank, count);
            int *data = rank == 0 ? allocate_pattern(count, 2, count) : allocate_untouched(2L * count);
            MPI_Allreduce_init(input, actual, count, MPI_DOUBLE, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[0]);
            MPI_Start(&requests[0]), wait_request(&requests[0]), memcpy(nearest, actual, sizeof actual);
            fesetround(FE_UPWARD);
            MPI_Allreduce(input, expected, count, MPI_DOUBLE, MPI_SUM, WORLD);
            MPI_Start(&requests[0]);
            MPI_Ibcast(data, count, strided_type, 0, WORLD, &requests[1]);
            wait_without(absent_rank, 2, requests);
            fesetround(FE_TONEAREST);
            CHECK(!memcmp(actual, expected, count * sizeof(double)) && memcmp(actual, nearest, count * sizeof(double)));
            CHECK_PATTERN(data, count, 2, count);
            MPI_Request_free(&requests[0]), free(data);
        }
}

static pthread_t main_thread;

static void add_on_main_thread(void *input, void *output, int *count, MPI_Datatype *type) {
    CHECK(pthread_equal(pthread_self(), main_thread));
    for (int i = 0; i < *count; i++) ((int *)output)[i] += ((int *)input)[i];
}

NAMED_CASE(user_operation_waits_for_the_rank) {
    enum { COUNT = 300000 };
    int *input = allocate_pattern(COUNT, 1, 0), *output = allocate_untouched(COUNT);
    MPI_Op op;
    MPI_Request request;
    main_thread = pthread_self();
    MPI_Op_create(add_on_main_thread, true, &op);
    for (int absent_rank = 0; absent_rank < size; absent_rank++) {
        MPI_Iallreduce(input, output, COUNT, MPI_INT, op, WORLD, &request);
        if (rank == absent_rank) usleep(100000);
        wait_request(&request);
        for (int i = 0; i < COUNT; i++) CHECK_EQUAL(output[i], size * input[i]);
    }
}

/* Returns a field of the progress thread's status, or 0 if there is no such thread. */
static unsigned long long read_thread_status(const char *field, int base) {
    unsigned long long value = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));) {
        char line[300];
        snprintf(line, sizeof line, "/proc/self/task/%s/status", entry->d_name);
        FILE *status = fopen(line, "r");
        bool is_progress_thread = status && fgets(line, sizeof line, status) && strstr(line, "tandem-progress");
        while (is_progress_thread && fgets(line, sizeof line, status))
            if (!strncmp(line, field, strlen(field))) value = strtoull(line + strlen(field) + 1, NULL, base);
        if (status) fclose(status);
    }
    closedir(threads);
    return value;
}

NAMED_CASE(thread_blocks_signals) {
    usleep(100000);
    unsigned long long blocked = read_thread_status("SigBlk", 16);
    for (int signal = 1; signal < 32; signal++)
        CHECK(signal == SIGKILL || signal == SIGSTOP || blocked >> (signal - 1) & 1);
}

NAMED_CASE(thread_does_not_exist) {
    usleep(100000);
    CHECK_EQUAL(read_thread_status("Pid", 10), 0);
}

/* Rank 0 waits in each call for a rank that has posted nothing, which its thread could not change. */
NAMED_CASE(thread_sleeps_unless_it_can_help) {
    int *buffer = allocate_pattern(1 << 20, 1, 0);
    barrier(), usleep(300000);
    unsigned long long sleep_count = read_thread_status("voluntary_ctxt_switches", 10);
    CHECK(sleep_count > 0);
    for (int call = 0; call < 3; call++) {
        if (rank == 1) usleep(50000);
        if (rank == 1) CHECK_EQUAL(read_thread_status("voluntary_ctxt_switches", 10), sleep_count);
        if (call == 0) barrier();
        if (call == 1) MPI_Bcast(buffer, 1, MPI_INT, 1, WORLD);
        if (call == 2 && rank == 0) MPI_Send(buffer, 1 << 20, MPI_INT, 1, 0, WORLD);
        if (call == 2 && rank == 1) MPI_Recv(buffer, 1 << 20, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
}

MAIN(get_parameter("THREAD_MULTIPLE", 0) ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE)
