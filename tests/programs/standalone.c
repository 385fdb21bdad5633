/* Tests the standalone runtime with one thread per rank. The arguments are UCX's library directory, then settings. */
#include <pthread.h>

#include "api.h"

enum { RANK_COUNT = 3 };

static pthread_barrier_t barrier;
static const void *send_buffers[RANK_COUNT];

static int exchange(void *user, const void *local, void *gathered, size_t bytes) {
    send_buffers[((tandem_config *)user)->rank] = local;
    pthread_barrier_wait(&barrier);
    for (int rank = 0; rank < RANK_COUNT; rank++) memcpy((char *)gathered + rank * bytes, send_buffers[rank], bytes);
    pthread_barrier_wait(&barrier);
    return 0;
}

/* Appends decimal digits, which is associative but not commutative. */
static void append_digits(void *user, const void *left, void *right, size_t count) {
    CHECK(user == &barrier && count == 1);
    int shift = 10;
    while (shift <= *(int *)right) shift *= 10;
    *(int *)right += *(const int *)left * shift;
}

static void test_collectives(tandem_runtime *runtime, int rank, tandem_datatype *int_type,
                             tandem_datatype *strided_type) {
    int local = rank + 1, gathered[RANK_COUNT] = {0}, strided[2 * RANK_COUNT] = {0}, result = 0;
    CHECK_OK(tandem_gather(runtime, &local, 1, int_type, rank == 1 ? gathered : NULL, 1, int_type, 1, NULL));
    CHECK_OK(tandem_broadcast(runtime, gathered, RANK_COUNT, int_type, 1, NULL));
    CHECK(gathered[0] == 1 && gathered[1] == 2 && gathered[2] == 3);
    CHECK_OK(tandem_scatter(runtime, gathered, 1, int_type, &result, 1, int_type, 2, NULL));
    CHECK(result == local);
    CHECK_OK(tandem_alltoall(runtime, gathered, 1, int_type, strided, 1, strided_type, NULL));
    CHECK(strided[0] == local && strided[4] == local);
    CHECK_OK(tandem_allgather(runtime, &local, 1, int_type, strided + 1, 1, strided_type, NULL));

    tandem_operator *sum, *digits;
    CHECK_OK(tandem_operator_builtin(TANDEM_SUM, TANDEM_INT32, &sum));
    CHECK_OK(tandem_operator_custom(append_digits, &barrier, false, &digits));
    CHECK_OK(tandem_allreduce(runtime, strided, strided, RANK_COUNT, strided_type, sum, NULL));
    CHECK(!memcmp(strided, (int[]){6, 1, 6, 2, 6, 3}, sizeof strided));
    CHECK_OK(tandem_scan(runtime, &local, &result, 1, int_type, digits, NULL));
    CHECK(result == (rank == 0 ? 1 : rank == 1 ? 12 : 123));
    CHECK_OK(tandem_reduce(runtime, &local, rank == 0 ? &result : NULL, 1, int_type, digits, 0, NULL));
    CHECK(rank != 0 || result == 123);

    tandem_table table = {.struct_size = sizeof table};
    CHECK_OK(tandem_runtime_table(runtime, &table));
    CHECK_OK(table.reduce(table.group, sum, strided_type, strided + 1, strided, RANK_COUNT));
    CHECK(table.rank == (uint32_t)rank && !memcmp(strided, (int[]){7, 1, 8, 2, 9, 3}, sizeof strided));
    CHECK_OK(tandem_operator_free(sum));
    CHECK_OK(tandem_operator_free(digits));
    CHECK_OK(tandem_barrier(runtime, NULL));
}

/* Rank `r` has `r` items. The blocks are in reverse rank order, with a gap after each. */
static void test_v_collectives(tandem_runtime *runtime, int rank, tandem_datatype *int_type,
                               tandem_datatype *strided_type) {
    const size_t counts[] = {0, 1, 2}, displacements[] = {5, 3, 0}, send_counts[] = {rank, rank, rank},
                 zeros[RANK_COUNT] = {0};
    int local[] = {rank, rank}, gathered[] = {9, 9, 9, 9, 9}, received[] = {0, 0}, strided[8] = {0};
    CHECK_OK(tandem_gatherv(runtime, local, rank, int_type, gathered, rank ? NULL : counts, rank ? NULL : displacements,
                            int_type, 0, NULL));
    CHECK(rank != 0 || !memcmp(gathered, (int[]){2, 2, 9, 1, 9}, sizeof gathered));
    CHECK_OK(tandem_scatterv(runtime, gathered, counts, displacements, int_type, received, rank, int_type, 0, NULL));
    CHECK(!memcmp(received, local, rank * sizeof *local));
    CHECK_OK(tandem_alltoallv(runtime, local, send_counts, zeros, int_type, gathered, counts, displacements, int_type,
                              NULL));
    CHECK(!memcmp(gathered, (int[]){2, 2, 9, 1, 9}, sizeof gathered));
    int *local_block = strided + 2 * (rank ? displacements[rank] : 0);
    for (int i = 0; i < rank; i++) local_block[2 * i] = rank;
    CHECK_OK(tandem_allgatherv(runtime, local_block, rank, strided_type, strided, counts, displacements, strided_type,
                               NULL));
    CHECK(!memcmp(strided, (int[]){2, 0, 2, 0, 0, 0, 1, 0}, sizeof strided));

    tandem_operator *sum;
    CHECK_OK(tandem_operator_builtin(TANDEM_SUM, TANDEM_INT32, &sum));
    int parts[] = {1, 7, 2, 7, rank, 7};
    CHECK_OK(tandem_reduce_scatter(runtime, parts, parts, counts, strided_type, sum, NULL));
    CHECK(parts[0] == ((int[]){1, 3, 6})[rank] && parts[1] == 7 && (rank != 2 || parts[2] == 3));
    CHECK_OK(tandem_exscan(runtime, local, rank ? received : NULL, 1, int_type, sum, NULL));
    CHECK(rank == 0 || received[0] == rank - 1);
    CHECK_OK(tandem_operator_free(sum));
    CHECK_ERROR(tandem_allgatherv(runtime, local, rank, int_type, gathered, NULL, displacements, int_type, NULL),
                ARGUMENT, "`counts` is a null");
    CHECK_ERROR(tandem_allgatherv(runtime, local, 1, int_type, NULL, counts, displacements, int_type, NULL), ARGUMENT,
                "`receive` is a null");
}

/* Rank 1 starts no collective until rank 0 has started all of them and freed the handles. */
static void test_nonblocking_collectives(tandem_runtime *runtime, int rank, tandem_datatype *int_type) {
    tandem_datatype *temporary_type;
    tandem_operator *digits;
    tandem_request *requests[3];
    CHECK_OK(tandem_type_resized(runtime, 0, 2 * sizeof(int), int_type, &temporary_type));
    CHECK_OK(tandem_operator_custom(append_digits, &barrier, false, &digits));
    int local = rank + 1, result = 0, gathered[RANK_COUNT];
    size_t ones[] = {1, 1, 1}, displacements[] = {2, 1, 0};
    if (rank == 1) CHECK_OK(tandem_receive(runtime, NULL, 0, int_type, 0, 0, NULL));
    CHECK_OK(tandem_allreduce(runtime, &local, &result, 1, temporary_type, digits, &requests[0]));
    CHECK_OK(tandem_allgatherv(runtime, &local, 1, int_type, gathered, ones, displacements, int_type, &requests[1]));
    CHECK_OK(tandem_barrier(runtime, &requests[2]));
    CHECK_OK(tandem_type_free(temporary_type));
    CHECK_OK(tandem_operator_free(digits));
    memset(displacements, 0, sizeof displacements);
    if (rank == 0) {
        bool done;
        CHECK_OK(tandem_cancel(runtime, requests[2]));
        CHECK_OK(tandem_test(runtime, requests[2], &done));
        CHECK(!done);
        CHECK_OK(tandem_send(runtime, NULL, 0, int_type, 1, 0));
    }
    for (int i = 3; i--;) CHECK_OK(tandem_wait(runtime, requests[i], NULL));
    CHECK(result == 123 && gathered[0] == 3 && gathered[1] == 2 && gathered[2] == 1);
}

static void test_messages(tandem_runtime *runtime, uint32_t rank, tandem_datatype *int_type) {
    tandem_datatype *parts[2], *struct_type;
    CHECK_OK(tandem_type_hindexed(runtime, 2, (size_t[]){1, 1}, (ptrdiff_t[]){8, 0}, int_type, &parts[0]));
    CHECK_OK(
        tandem_type_subarray(runtime, 2, (size_t[]){2, 2}, (size_t[]){2, 1}, (size_t[]){0, 1}, int_type, &parts[1]));
    CHECK_OK(tandem_type_struct(runtime, 2, (size_t[]){1, 1}, (ptrdiff_t[]){0, 0}, parts, &struct_type));
    int sent[] = {0, 1, 2, 3}, received[4];
    uint32_t next = (rank + 1) % RANK_COUNT, previous = (rank + RANK_COUNT - 1) % RANK_COUNT;
    tandem_request *request;
    CHECK_OK(tandem_start_send(runtime, sent, 1, struct_type, next, 7, &request));
    for (int i = 0; i < 3; i++) CHECK_OK(tandem_type_free(i < 2 ? parts[i] : struct_type));

    tandem_envelope envelope = {.struct_size = sizeof envelope};
    for (bool found = false; !found;) CHECK_OK(tandem_probe(runtime, TANDEM_ANY_SOURCE, 7, &found, &envelope));
    CHECK(envelope.source == previous && envelope.bytes == sizeof sent);
    CHECK_OK(tandem_receive(runtime, received, 4, int_type, previous, TANDEM_ANY_TAG, &envelope));
    CHECK(envelope.tag == 7 && !memcmp(received, (int[]){2, 0, 1, 3}, sizeof received));
    for (bool done = false; !done;) CHECK_OK(tandem_test(runtime, request, &done));
    CHECK_OK(tandem_wait(runtime, request, NULL));

    CHECK_OK(tandem_send(runtime, sent, 2, int_type, next, 8));
    CHECK_ERROR(tandem_receive(runtime, received, 1, int_type, previous, 8, NULL), TRUNCATED, "does not fit");
}

/* Cancels the request, which must transfer 0 bytes, and returns whether the cancellation succeeded. */
static bool cancel_and_wait(tandem_runtime *runtime, tandem_request *request) {
    tandem_envelope envelope = {.struct_size = sizeof envelope};
    bool cancelled;
    CHECK_OK(tandem_cancel(runtime, request));
    CHECK_ERROR(tandem_was_cancelled(runtime, request, NULL), ARGUMENT, "`cancelled` is a null");
    CHECK_OK(tandem_was_cancelled(runtime, request, &cancelled));
    CHECK_OK(tandem_wait(runtime, request, &envelope));
    CHECK(envelope.bytes == 0);
    return cancelled;
}

static void test_cancel(tandem_runtime *runtime, uint32_t rank, tandem_datatype *int_type) {
    uint32_t next = (rank + 1) % RANK_COUNT, previous = (rank + RANK_COUNT - 1) % RANK_COUNT;
    tandem_request *request;
    int buffer;
    CHECK_OK(tandem_start_receive(runtime, &buffer, 1, int_type, previous, 9, &request));
    CHECK(cancel_and_wait(runtime, request));
    CHECK_OK(tandem_barrier(runtime, &request));
    CHECK(!cancel_and_wait(runtime, request));
    CHECK_OK(tandem_start_send(runtime, NULL, 0, int_type, next, 9, &request));
    CHECK(!cancel_and_wait(runtime, request));
    for (bool found = false; !found;) CHECK_OK(tandem_probe(runtime, previous, 9, &found, NULL));
    CHECK_OK(tandem_start_receive(runtime, &buffer, 1, int_type, previous, 9, &request));
    CHECK(!cancel_and_wait(runtime, request));

    /* A send that waits for its receive is not cancelled either. */
    enum { LARGE_COUNT = 1 << 18 };
    int *sent = calloc(LARGE_COUNT, sizeof(int)), *received = calloc(LARGE_COUNT, sizeof(int));
    sent[LARGE_COUNT - 1] = 4;
    CHECK_OK(tandem_start_send(runtime, sent, LARGE_COUNT, int_type, rank, 10, &request));
    CHECK_OK(tandem_cancel(runtime, request));
    bool found;
    CHECK_OK(tandem_probe(runtime, rank, 10, &found, NULL));
    CHECK(found);
    CHECK_OK(tandem_receive(runtime, received, LARGE_COUNT, int_type, rank, 10, NULL));
    CHECK_OK(tandem_wait(runtime, request, NULL));
    CHECK(received[LARGE_COUNT - 1] == 4);
    free(sent), free(received);
}

enum { THREAD_COUNT = 3, ITERATION_COUNT = 200 };

struct client {
    tandem_runtime *runtime;
    tandem_datatype *int_type;
    int tag;
};

/* Sends rank 0 two integers with a new datatype in each iteration, and checks the echo. */
static void *run_client(void *argument) {
    const struct client *local = argument;
    for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) {
        int sent[] = {iteration, -1, local->tag}, received[] = {-1, -1};
        tandem_datatype *vector_type;
        tandem_request *request;
        CHECK_OK(tandem_type_hvector(local->runtime, 2, 1, 2 * sizeof(int), local->int_type, &vector_type));
        CHECK_OK(tandem_start_send(local->runtime, sent, 1, vector_type, 0, local->tag, &request));
        CHECK_OK(tandem_type_free(vector_type));
        CHECK_OK(tandem_receive(local->runtime, received, 2, local->int_type, 0, local->tag, NULL));
        CHECK_OK(tandem_wait(local->runtime, request, NULL));
        CHECK(received[0] == iteration && received[1] == local->tag);
    }
    return NULL;
}

/* Rank 1 was opened with `threads`. */
static void test_concurrent_threads(tandem_runtime *runtime, int rank, tandem_datatype *int_type) {
    tandem_envelope envelope = {.struct_size = sizeof envelope};
    for (int i = 0, pair[2]; rank == 0 && i < THREAD_COUNT * ITERATION_COUNT; i++) {
        CHECK_OK(tandem_receive(runtime, pair, 2, int_type, 1, TANDEM_ANY_TAG, &envelope));
        CHECK_OK(tandem_send(runtime, pair, 2, int_type, 1, envelope.tag));
    }
    struct client clients[THREAD_COUNT];
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; rank == 1 && i < THREAD_COUNT; i++) {
        clients[i] = (struct client){runtime, int_type, 100 + i};
        CHECK(!pthread_create(&threads[i], NULL, run_client, &clients[i]));
    }
    for (int i = 0; rank == 1 && i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    CHECK_OK(tandem_barrier(runtime, NULL));
}

static __thread bool progressed;

static void record_progress(void *user) { progressed = user != NULL; }

static bool has_progressed(void *argument) { return progressed && !argument; }

static void test_wait_calls_progress_callback(tandem_runtime *runtime) {
    tandem_table table = {.struct_size = sizeof table};
    CHECK_OK(tandem_runtime_table(runtime, &table));
    progressed = false;
    CHECK_OK(table.wait(table.group, has_progressed, NULL));
}

static void test_invalid_arguments(tandem_runtime *runtime, tandem_datatype *int_type) {
    int one = 1;
    tandem_datatype *type;
    tandem_operator *op;
    CHECK_ERROR(tandem_send(NULL, &one, 1, int_type, 0, 0), ARGUMENT, "`runtime` is a null");
    CHECK_ERROR(tandem_send(runtime, NULL, 1, int_type, 0, 0), ARGUMENT, "`buffer` is a null");
    CHECK_ERROR(tandem_send(runtime, &one, 1, NULL, 0, 0), ARGUMENT, "`datatype` is a null");
    CHECK_ERROR(tandem_send(runtime, &one, SIZE_MAX, int_type, 0, 0), ARGUMENT, "overflow");
    CHECK_ERROR(tandem_send(runtime, &one, 1, int_type, RANK_COUNT, 0), ARGUMENT,
                "tandem_send: `destination` is 3; expected a rank below 3");
    CHECK_ERROR(tandem_broadcast(runtime, &one, 1, int_type, RANK_COUNT, NULL), ARGUMENT,
                "tandem_broadcast: `root` is 3");
    CHECK_ERROR(tandem_type_hvector(runtime, SIZE_MAX / 2, 1, 8, int_type, &type), LAYOUT, "overflow");
    CHECK_ERROR(tandem_type_subarray(runtime, 1, (size_t[]){2}, (size_t[]){2}, (size_t[]){1}, int_type, &type), LAYOUT,
                "start 1 and subsize 2");
    CHECK_ERROR(tandem_type_hindexed(runtime, 1, NULL, NULL, int_type, &type), ARGUMENT, "`block_lengths` is a null");
    CHECK_ERROR(tandem_operator_builtin(99, TANDEM_INT8, &op), ARGUMENT,
                "`operation` is 99; expected a tandem_operation, 0 to 9");
    CHECK_ERROR(tandem_operator_builtin(TANDEM_BIT_XOR, TANDEM_DOUBLE_COMPLEX, &op), ARGUMENT,
                "BitXor is not defined on ComplexF64");
}

/* Only rank 1 passes each invalid argument, and the call must fail on every rank. */
static void test_error_on_one_rank(const tandem_config *valid_config) {
    tandem_runtime *runtime;
    tandem_config config = *valid_config;
    if (valid_config->rank != 1) {
        CHECK_ERROR(tandem_runtime_open(valid_config, &runtime), COMMUNICATION,
                    "rank 1 could not start: `runtime` is a null");
        CHECK_ERROR(tandem_runtime_open(valid_config, &runtime), COMMUNICATION,
                    "rank 1 could not start: `settings` contains `stats`");
        CHECK_ERROR(tandem_runtime_open(valid_config, &runtime), COMMUNICATION,
                    "rank=7, ranks=3 at index 1; expected rank=1, ranks=3");
        return;
    }
    CHECK_ERROR(tandem_runtime_open(&config, NULL), ARGUMENT, "`runtime` is a null");
    config.settings = (const char *[]){"stats"};
    config.setting_count = 1;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "expected NAME=VALUE");
    config = *valid_config;
    config.rank = 7;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "`rank` is 7; expected a rank below 3");
}

static void *run_rank(void *argument) {
    tandem_config *config = argument;
    tandem_runtime *runtime;
    tandem_datatype *int_type, *strided_type;
    test_error_on_one_rank(config);
    CHECK_OK(tandem_runtime_open(config, &runtime));
    CHECK_OK(tandem_type_bytes(runtime, sizeof(int), &int_type));
    CHECK_OK(tandem_type_resized(runtime, 0, 2 * sizeof(int), int_type, &strided_type));
    test_collectives(runtime, config->rank, int_type, strided_type);
    test_v_collectives(runtime, config->rank, int_type, strided_type);
    test_nonblocking_collectives(runtime, config->rank, int_type);
    test_concurrent_threads(runtime, config->rank, int_type);
    test_wait_calls_progress_callback(runtime);
    test_messages(runtime, config->rank, int_type);
    test_cancel(runtime, config->rank, int_type);
    test_invalid_arguments(runtime, int_type);
    CHECK_OK(tandem_type_free(int_type));
    CHECK_OK(tandem_runtime_close(runtime));
    CHECK_OK(tandem_type_free(strided_type));
    return NULL;
}

static int failing_exchange(void *user, const void *local, void *gathered, size_t bytes) {
    return user || local || gathered || bytes ? 42 : 0;
}

static void test_invalid_configs(void) {
    tandem_runtime *runtime;
    tandem_table table = {.struct_size = sizeof table};
    tandem_config config = {.rank = 1, .ranks = 1};
    CHECK_ERROR(tandem_mpi_table(&config, &table), UNAVAILABLE, "libmpi.so.40 is not loaded");
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "`config->struct_size` is 0");
    config.struct_size = sizeof config + 8;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "tandem.h may be newer than libtandem.so");
    config.struct_size = sizeof config;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "`config->exchange` is a null");
    config.exchange = failing_exchange;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "`rank` is 1; expected a rank below 1");
    config.rank = 0;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), COMMUNICATION, "returned 42");
    config.settings = (const char *[]){"transport=tcp"};
    config.setting_count = 1;
    CHECK_ERROR(tandem_runtime_open(&config, &runtime), ARGUMENT, "the nearest is `transports`");
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    test_invalid_configs();
    pthread_barrier_init(&barrier, NULL, RANK_COUNT);
    tandem_config configs[RANK_COUNT];
    pthread_t threads[RANK_COUNT];
    for (int rank = 0; rank < RANK_COUNT; rank++) {
        configs[rank] = (tandem_config){.struct_size = sizeof *configs,
                                        .rank = rank,
                                        .ranks = RANK_COUNT,
                                        .exchange = exchange,
                                        .progress = record_progress,
                                        .user = &configs[rank],
                                        .threads = rank == 1,
                                        .library_folder = argv[1],
                                        .settings = (const char *const *)argv + 2,
                                        .setting_count = argc - 2};
        CHECK(!pthread_create(&threads[rank], NULL, run_rank, &configs[rank]));
    }
    for (int rank = 0; rank < RANK_COUNT; rank++) pthread_join(threads[rank], NULL);
    puts("passed");
    return 0;
}
