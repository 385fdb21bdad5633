/* The life cycle of a communicator's shared-memory segment, and calls that share one. */
#include <math.h>
#include <sys/resource.h>

#include "collective.h"

/* More than the default of `coll_segment_call`. */
enum { SETUP_CALL_COUNT = 17 };

static void run_barriers(MPI_Comm comm, int count) {
    for (int i = 0; i < count; i++) MPI_Barrier(comm);
}

static int count_tandem_mappings(void) {
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) count += strstr(line, "memfd:tandem") != NULL;
    fclose(maps);
    return count;
}

/* Also maps the peers' message segments, so that only communicators change the result afterwards. */
static int count_initial_mappings(void) {
    for (int distance = 1; distance < size; distance++)
        MPI_Sendrecv(NULL, 0, MPI_INT, (rank + distance) % size, 0, NULL, 0, MPI_INT, (rank + size - distance) % size, 0,
                     WORLD, MPI_STATUS_IGNORE);
    run_barriers(WORLD, SETUP_CALL_COUNT);
    return count_tandem_mappings();
}

static void shuffle_calls(Call **calls, int count, Rng *rng) {
    for (int i = count - 1; i > 0; i--) {
        int other = random_below(rng, i + 1);
        Call *call = calls[i];
        calls[i] = calls[other], calls[other] = call;
    }
}

static Call *plan_random_call(const Group *group, CallMode mode, Rng *rng) {
    static const long SIZES[] = {0, 8, 8, 100, 250, 1500, 40000};
    Kind kind = random_below(rng, NEIGHBOR_ALLGATHER);
    long bytes = SIZES[random_below(rng, LENGTH(SIZES))];
    return plan_call(group, kind, mode, bytes, random_below(rng, 1 << 30));
}

/* There are more persistent calls than lanes, and more nonblocking ones than slots. */
CASE(outstanding_calls_start_and_complete_in_different_orders) {
    enum { PERSISTENT_COUNT = 40, CALL_COUNT = 240 };
    Group group = describe_group(duplicate_comm(WORLD), 0);
    Rng shared_rng = {hash_pair(get_parameter("SEED", 0), size)}, local_rng = {hash_pair(rank, size)};
    Call *calls[CALL_COUNT], *completion_order[CALL_COUNT];
    init_call_keyval();
    for (int generation = 0; generation < 2; generation++) {
        run_barriers(group.comm, SETUP_CALL_COUNT);
        for (int i = 0; i < PERSISTENT_COUNT; i++) calls[i] = plan_random_call(&group, PERSISTENT, &shared_rng);
        for (int round = 0; round < 3; round++) {
            shuffle_calls(calls, PERSISTENT_COUNT, &local_rng);
            if (rank == round) usleep(20000);
            for (int i = 0; i < CALL_COUNT; i++) {
                if (i >= PERSISTENT_COUNT)
                    calls[i] = plan_random_call(&group, i % 100 ? NONBLOCKING : BLOCKING, &shared_rng);
                start_call(completion_order[i] = calls[i]);
            }
            shuffle_calls(completion_order, CALL_COUNT, &local_rng);
            for (int i = 0; i < CALL_COUNT; i++) complete_call(completion_order[i]);
            for (int i = PERSISTENT_COUNT; i < CALL_COUNT; i++) free_call(calls[i]);
        }
        for (int i = 0; i < PERSISTENT_COUNT; i++) free_call(calls[i]);
    }
    MPI_Comm_free(&group.comm);
}

/* The root runs ahead until it has used every slot or every fragment. */
CASE(root_does_not_overwrite_what_a_slow_rank_has_not_read) {
    MPI_Comm comm = duplicate_comm(WORLD);
    run_barriers(comm, SETUP_CALL_COUNT);
    for (int int_count = 1; int_count < 5000; int_count *= 60) {
        int *data = allocate_untouched(int_count);
        for (int call = 0; call < 700; call++) {
            if (rank == size - 1 && call % 300 == 0) usleep(10000);
            if (rank == 0) fill_pattern(data, int_count, 1, call);
            MPI_Bcast(data, int_count, MPI_INT, 0, comm);
            CHECK_PATTERN(data, int_count, 1, call);
        }
        free(data);
    }
    MPI_Comm_free(&comm);
}

CASE(communicator_is_freed_while_peers_are_in_its_last_call) {
    enum { COUNT = 3000 };
    int initial_count = count_initial_mappings(), *data = allocate_untouched(COUNT);
    for (int round = 0; round < 30; round++) {
        MPI_Comm comm = duplicate_comm(WORLD);
        int root = round % size;
        run_barriers(comm, SETUP_CALL_COUNT);
        CHECK_EQUAL(count_tandem_mappings(), initial_count + 1);
        if (rank == root) fill_pattern(data, COUNT, 1, round);
        else usleep(1000);
        MPI_Bcast(data, COUNT, MPI_INT, root, comm);
        MPI_Comm_free(&comm);
        CHECK_PATTERN(data, COUNT, 1, round);
    }
    CHECK_EQUAL(count_tandem_mappings(), initial_count);
    free(data);
}

CASE(rarely_used_communicator_has_no_segment) {
    int initial_count = count_initial_mappings();
    MPI_Comm comm = duplicate_comm(WORLD);
    run_barriers(comm, 10);
    CHECK_EQUAL(count_tandem_mappings(), initial_count);
    MPI_Comm_free(&comm);
}

CASE(no_rank_has_a_segment_until_all_can_map_it) {
    int initial_count = count_initial_mappings();
    MPI_Comm comm = duplicate_comm(WORLD);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (rank == size - 1) setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    run_barriers(comm, SETUP_CALL_COUNT);
    setrlimit(RLIMIT_NOFILE, &limit);
    CHECK_EQUAL(count_tandem_mappings(), initial_count);
    check_communicator(comm, 100);
    run_barriers(comm, 2 * SETUP_CALL_COUNT);
    CHECK_EQUAL(count_tandem_mappings(), initial_count + 1);
    check_communicator(comm, 100);
    MPI_Comm_free(&comm);
}

/* The test sets a limit of three segments. */
NAMED_CASE(segment_memory_is_limited) {
    MPI_Comm comms[10];
    int initial_count = count_initial_mappings();
    for (int i = 0; i < LENGTH(comms); i++) run_barriers(comms[i] = duplicate_comm(WORLD), SETUP_CALL_COUNT);
    CHECK_EQUAL(count_tandem_mappings(), initial_count + 2);
    for (int i = 0; i < LENGTH(comms); i++) check_communicator(comms[i], 100), MPI_Comm_free(&comms[i]);
}

/* The test checks that every scan ran on the segment. */
NAMED_CASE(lanes_of_freed_persistent_calls_are_reused) {
    for (int round = 0; round < 10; round++) {
        MPI_Request requests[16];
        int sums[LENGTH(requests)];
        run_barriers(WORLD, SETUP_CALL_COUNT);
        for (int i = 0; i < LENGTH(requests); i++) {
            sums[i] = round + i;
            MPI_Scan_init(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
        }
        MPI_Startall(LENGTH(requests), requests);
        MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < LENGTH(requests); i++) {
            CHECK_EQUAL(sums[i], (round + i) * (rank + 1));
            MPI_Request_free(&requests[i]);
        }
    }
}

/* Stores the result of one of five reductions, on `count` doubles per rank, in `output`. */
static void reduce_doubles(int method, bool in_place, const double *input, double *output, int count, MPI_Comm comm) {
    int root = (count + 1) % size, total_count = method == 4 ? count * size : count;
    const void *send = in_place && (method != 1 || rank == root) ? MPI_IN_PLACE : input;
    memcpy(output, input, total_count * sizeof *output);
    if (method == 0) MPI_Allreduce(send, output, count, MPI_DOUBLE, MPI_SUM, comm);
    if (method == 1) MPI_Reduce(send, output, count, MPI_DOUBLE, MPI_SUM, root, comm);
    if (method == 2) MPI_Scan(send, output, count, MPI_DOUBLE, MPI_SUM, comm);
    if (method == 3) MPI_Exscan(send, output, count, MPI_DOUBLE, MPI_SUM, comm);
    if (method == 4) MPI_Reduce_scatter_block(send, output, count, MPI_DOUBLE, MPI_SUM, comm);
}

CASE(segment_reduces_in_the_order_of_the_schedules) {
    enum { MAX_COUNT = 20000 };
    double *buffers[3];
    for (int i = 0; i < 3; i++) buffers[i] = allocate_zeroed(MAX_COUNT * size * sizeof(double));
    double *input = buffers[0], *expected = buffers[1], *actual = buffers[2];
    for (int i = 0; i < MAX_COUNT * size; i++) input[i] = ldexp(hash_pair(rank, i) / 0x1p63 - 1, hash_pair(i, rank) % 9);
    MPI_Comm with_segment = duplicate_comm(WORLD);
    run_barriers(with_segment, SETUP_CALL_COUNT);
    for (int count = 9; count < MAX_COUNT; count = count * 3 + 1) {
        MPI_Comm without_segment = duplicate_comm(WORLD);
        for (int call = 0; call < 10; call++) {
            SET_STEP("method %d, %d doubles, in place %d", call / 2, count, call % 2);
            reduce_doubles(call / 2, !(call % 2), input, expected, count, without_segment);
            reduce_doubles(call / 2, call % 2, input, actual, count, with_segment);
            CHECK(!memcmp(actual, expected, count * sizeof *actual));
        }
        MPI_Request request;
        MPI_Iallreduce(input, expected, count, MPI_DOUBLE, MPI_SUM, without_segment, &request), wait_request(&request);
        MPI_Allreduce_init(input, actual, count, MPI_DOUBLE, MPI_SUM, with_segment, MPI_INFO_NULL, &request);
        MPI_Start(&request), wait_request(&request), MPI_Request_free(&request);
        CHECK(!memcmp(actual, expected, count * sizeof *actual));
        MPI_Comm_free(&without_segment);
    }
    MPI_Comm_free(&with_segment);
    for (int i = 0; i < 3; i++) free(buffers[i]);
}

/* All calls have several rounds, and the later ones also wait for their turn. */
CASE(calls_complete_while_a_rank_is_outside_mpi) {
    enum { COUNT = 300000 };
    MPI_Request requests[3];
    MPI_Comm comm = duplicate_comm(WORLD);
    run_barriers(comm, SETUP_CALL_COUNT);
    int *data = rank == 1 ? allocate_pattern(COUNT, 1, 5) : allocate_untouched(COUNT), *sums = allocate_untouched(COUNT);
    for (int i = 0; i < COUNT; i++) sums[i] = rank == 1 ? compute_pattern(6, i) : 0;
    MPI_Ibcast(data, COUNT, MPI_INT, 1, comm, &requests[0]);
    MPI_Iallreduce(MPI_IN_PLACE, sums, COUNT, MPI_INT, MPI_SUM, comm, &requests[1]);
    MPI_Ibarrier(comm, &requests[2]);
    if (rank != 0) wait_for_flag_file("completed_on_rank_0");
    MPI_Waitall(LENGTH(requests), requests, MPI_STATUSES_IGNORE);
    if (rank == 0) create_flag_file("completed_on_rank_0");
    CHECK_PATTERN(data, COUNT, 1, 5), CHECK_PATTERN(sums, COUNT, 1, 6);
    MPI_Comm_free(&comm), free(data), free(sums);
}

/* Rank 0 is always the last to arrive, so it never waits. The test disables the progress thread. */
NAMED_CASE(loop_of_collectives_progresses_a_send) {
    enum { COUNT = 1 << 19 };
    int *data = rank == 0 ? allocate_pattern(COUNT, 2, 1) : allocate_untouched(COUNT), is_received = rank != 1;
    MPI_Request request = MPI_REQUEST_NULL;
    run_barriers(WORLD, SETUP_CALL_COUNT);
    if (rank == 0) MPI_Isend(data, COUNT, create_strided_type(2), 1, 0, WORLD, &request);
    if (rank == 1) MPI_Irecv(data, COUNT, MPI_INT, 0, 0, WORLD, &request);
    for (int is_done = 0; !is_done;) {
        if (rank == 0) usleep(50);
        if (rank == 1) is_received = is_complete(&request);
        MPI_Allreduce(&is_received, &is_done, 1, MPI_INT, MPI_MIN, WORLD);
    }
    wait_request(&request);
    if (rank == 1) CHECK_PATTERN(data, COUNT, 1, 1);
    free(data);
}

MAIN(MPI_THREAD_SINGLE)
