/* Random datatypes, message orders and collective sequences on several threads, checked against locally computed
 * results.
 *
 * SEED seeds the run, and THREADS is the number of threads per rank. The run lasts at least ROUNDS rounds and DURATION
 * seconds. */
#include "collective.h"
#include <malloc.h>
#include <pthread.h>

enum { MAX_MESSAGES = 24, MAX_CALLS = 5, TAG_COUNT = 3 };

static long choose_byte_count(Rng *rng) {
    return random_one_in(rng, 12)
               ? 0
               : 1 + random_below(rng, 1 << (1 + random_below(rng, random_one_in(rng, 6) ? 19 : 13)));
}

/* Stays outside MPI for up to 2 ms, so that peers and the progress thread take over at any stage of a transfer. */
static void leave_mpi_sometimes(Rng *local_rng) {
    if (random_one_in(local_rng, 20)) usleep(random_below(local_rng, 1 << random_below(local_rng, 12)));
}

/* All ranks generate all messages of a round from the same seed. Each rank then sends and receives those that involve
 * it. */
typedef struct {
    int source, destination, tag, granularity, granule_count;
    Unit unit;
    uint64_t seed;
} Message;

/* The send or the receive operation of one message. */
typedef struct {
    const Message *message;
    Layout layout;
    Buffer buffer;
    int count;
    bool persistent;
    MPI_Request request;
    MPI_Status status;
} Transfer;

static long get_message_bytes(const Message *message) {
    return (long)message->granule_count * message->granularity * UNIT_BYTES[message->unit];
}

static Transfer create_transfer(Rng *local_rng, const Message *message, int extra_count, WriteTarget target) {
    Transfer transfer = {
        message, create_random_layout(local_rng, message->unit, choose_divisor(local_rng, message->granularity)),
        .request = MPI_REQUEST_NULL};
    transfer.count = get_message_bytes(message) / transfer.layout.bytes + extra_count;
    extend_buffer(&transfer.buffer, &transfer.layout, 0, transfer.count);
    reset_buffer(&transfer.buffer);
    unpack_random_stream(&transfer.buffer, &transfer.layout, 0, message->seed, get_message_bytes(message), target);
    return transfer;
}

static void check_envelope(const Transfer *transfer) {
    CHECK_EQUAL(transfer->status.MPI_SOURCE, transfer->message->source);
    CHECK_EQUAL(transfer->status.MPI_TAG, transfer->message->tag);
    CHECK_EQUAL(get_count(&transfer->status, MPI_BYTE), get_message_bytes(transfer->message));
}

static void start_send(Rng *local_rng, Transfer *transfer, const Message *message, MPI_Comm comm) {
    typeof(MPI_Isend) *const send_functions[] = {MPI_Isend, MPI_Isend, MPI_Issend, MPI_Send_init, MPI_Ssend_init};
    int method = random_below(local_rng, LENGTH(send_functions));
    *transfer = create_transfer(local_rng, message, 0, WRITE_EXPECTED | WRITE_ACTUAL);
    send_functions[method](get_origin(&transfer->buffer), transfer->count, transfer->layout.type, message->destination,
                           message->tag, comm, &transfer->request);
    if (random_one_in(local_rng, 2)) free_type(&transfer->layout);
    if ((transfer->persistent = method >= 3)) MPI_Start(&transfer->request);
    leave_mpi_sometimes(local_rng);
}

/* Chooses a source and a tag that, by MPI's matching order, match exactly one pending message. Removes and returns that
 * message. */
static const Message *choose_message(Rng *local_rng, const Message **pending, int *pending_count, int *source,
                                     int *tag) {
    int chosen_index = random_below(local_rng, *pending_count);
    *tag = random_one_in(local_rng, 3) ? MPI_ANY_TAG : pending[chosen_index]->tag;
    *source = pending[chosen_index]->source;
    bool has_single_sender = true;
    for (int i = *pending_count - 1; i >= 0; i--)
        if (*tag != MPI_ANY_TAG && pending[i]->tag != *tag) continue;
        else if (pending[i]->source == *source) chosen_index = i;
        else has_single_sender = false;
    if (has_single_sender && random_one_in(local_rng, 2)) *source = MPI_ANY_SOURCE;
    const Message *message = pending[chosen_index];
    memmove(&pending[chosen_index], &pending[chosen_index + 1], (--*pending_count - chosen_index) * sizeof *pending);
    return message;
}

static void start_receive(Rng *local_rng, Transfer *transfer, const Message **pending, int *pending_count,
                          bool may_block, MPI_Comm comm) {
    int source, tag, method = random_below(local_rng, may_block ? 5 : 2);
    *transfer = create_transfer(local_rng, choose_message(local_rng, pending, pending_count, &source, &tag),
                                random_below(local_rng, 3), WRITE_EXPECTED);
    void *data = get_origin(&transfer->buffer);
    MPI_Datatype type = transfer->layout.type;
    MPI_Message matched_message;
    if (method == 2) MPI_Probe(source, tag, comm, &transfer->status), check_envelope(transfer);
    if (method == 3) MPI_Mprobe(source, tag, comm, &matched_message, MPI_STATUS_IGNORE);
    if (method == 0 || method == 2) MPI_Irecv(data, transfer->count, type, source, tag, comm, &transfer->request);
    if (method == 1) MPI_Recv_init(data, transfer->count, type, source, tag, comm, &transfer->request);
    if (method == 3) MPI_Imrecv(data, transfer->count, type, &matched_message, &transfer->request);
    if (method == 4) MPI_Recv(data, transfer->count, type, source, tag, comm, &transfer->status);
    if (random_one_in(local_rng, 2)) free_type(&transfer->layout);
    if ((transfer->persistent = method == 1)) MPI_Start(&transfer->request);
    leave_mpi_sometimes(local_rng);
}

static void complete_transfer(Rng *local_rng, Transfer *transfer, bool is_receive) {
    const Message *message = transfer->message;
    SET_STEP("message %#lx from %d to %d, %d * %d of unit %d", message->seed, message->source, message->destination,
             message->granule_count, message->granularity, message->unit);
    if (transfer->request != MPI_REQUEST_NULL && random_one_in(local_rng, 2))
        MPI_Wait(&transfer->request, &transfer->status);
    else if (transfer->request != MPI_REQUEST_NULL)
        for (int done = 0; !done;) MPI_Test(&transfer->request, &done, &transfer->status);
    leave_mpi_sometimes(local_rng);
    if (is_receive) check_envelope(transfer);
    check_buffer(&transfer->buffer, is_receive ? "receive" : "send");
    if (transfer->persistent) MPI_Request_free(&transfer->request);
    free_layout(&transfer->layout), free_buffer(&transfer->buffer);
}

static Kind choose_kind(Rng *shared_rng, const Group *group) {
    for (;;) {
        Kind kind = random_below(shared_rng, KIND_COUNT);
        if (is_supported(kind, group)) return kind;
    }
}

/* Messages and collectives share the communicator and are in flight together. */
static void run_round(Rng *shared_rng, Rng *local_rng, const Group *group) {
    Message messages[MAX_MESSAGES];
    const Message *pending[MAX_MESSAGES], *outgoing[MAX_MESSAGES];
    Transfer sends[MAX_MESSAGES], receives[MAX_MESSAGES];
    int send_count = 0;
    int receive_count = 0;
    int pending_count = 0;
    int message_count = random_below(shared_rng, MAX_MESSAGES + 1);
    int order[MAX_CALLS];
    for (Message *message = messages; message < messages + message_count; message++) {
        int side = group->is_inter && random_one_in(shared_rng, 2), sizes[2];
        sizes[group->side] = group->size, sizes[!group->side] = group->remote_size;
        message->source = random_below(shared_rng, sizes[side]);
        message->destination = random_below(shared_rng, sizes[!side]);
        message->tag = random_below(shared_rng, TAG_COUNT);
        message->unit = random_below(shared_rng, UNIT_COUNT);
        message->seed = hash_pair(shared_rng->state, 2);
        /* The factor exceeds what a nonblocking send may send eagerly. */
        long unit_count =
            choose_byte_count(shared_rng) * (random_one_in(shared_rng, 4) ? 4 : 1) / UNIT_BYTES[message->unit];
        message->granularity = 1 + random_below(shared_rng, MIN(unit_count + 1, 500));
        message->granule_count = unit_count / message->granularity;
        if (side == group->remote_side && message->destination == group->rank) pending[pending_count++] = message;
        if (side == group->side && message->source == group->rank) outgoing[send_count++] = message;
    }

    for (int preposted_count = random_below(local_rng, pending_count + 1); preposted_count > 0; preposted_count--)
        start_receive(local_rng, &receives[receive_count++], pending, &pending_count, false, group->comm);
    for (int i = 0; i < send_count; i++) start_send(local_rng, &sends[i], outgoing[i], group->comm);

    Call *calls[MAX_CALLS];
    int call_count = random_below(shared_rng, MAX_CALLS + 1);
    for (int i = 0; i < call_count; i++) {
        Kind kind = choose_kind(shared_rng, group);
        CallMode mode = random_below(shared_rng, CALL_MODE_COUNT);
        calls[i] = plan_call(group, kind, mode, choose_byte_count(shared_rng) / (1 + size / 4),
                             hash_pair(shared_rng->state, 3));
        if (mode != PERSISTENT) start_call(calls[i]);
        leave_mpi_sometimes(local_rng);
    }
    choose_order(local_rng, order, call_count);
    for (int i = 0; i < call_count; i++)
        if (calls[order[i]]->mode == PERSISTENT) start_call(calls[order[i]]);

    if (random_one_in(local_rng, 20)) usleep(random_below(local_rng, 2000));
    while (pending_count)
        start_receive(local_rng, &receives[receive_count++], pending, &pending_count, true, group->comm);
    choose_order(local_rng, order, call_count);
    for (int i = 0; i < call_count; i++) complete_call(calls[order[i]]), free_call(calls[order[i]]);
    while (receive_count) complete_transfer(local_rng, &receives[--receive_count], true);
    while (send_count) complete_transfer(local_rng, &sends[--send_count], false);
    /* Without the barrier, a wildcard receive could match a message of the next round. */
    MPI_Barrier(group->comm);
}

/* Each round has a separate generator, so `shared_rng` stays in sync between ranks that are in different groups. */
static Group create_random_group(Rng *shared_rng, MPI_Comm parent_comm) {
    int choice = random_below(shared_rng, 5);
    int first_group_size = 1 + random_below(shared_rng, MAX(size - 1, 1));
    int sizes[2] = {0, 0};
    int periodic[2] = {random_below(shared_rng, 2), random_below(shared_rng, 2)};
    uint64_t split_key = hash_pair(shared_rng->state++, rank);
    MPI_Comm comm;
    MPI_Request request;
    MPI_Dims_create(size, 2, sizes);
    if (choice == 0 && size > 1) return create_intercomm_group(parent_comm, first_group_size);
    if (choice == 1) return create_cartesian_group(parent_comm, 2, sizes, periodic);
    if (choice == 2) MPI_Comm_split(parent_comm, split_key % 4 == 0, split_key % 1000, &comm);
    else MPI_Comm_idup(parent_comm, &comm, &request), wait_request(&request);
    return describe_group(comm, 0);
}

typedef struct {
    pthread_t id;
    MPI_Comm parent_comm;
    uint64_t seed;
    Rng shared_rng;
    long round;
} WorkerThread;

/* The threads are joined after each phase, so that memory is measured with no operation in flight. */
enum { PHASE_COUNT = 4 };
static int phase;

static void *run_worker(void *argument) {
    WorkerThread *worker = argument;
    double deadline = MPI_Wtime() + (double)get_parameter("DURATION", 0) / PHASE_COUNT;
    for (int should_continue = 1; should_continue;) {
        Rng *shared_rng = &worker->shared_rng;
        Group group = create_random_group(shared_rng, worker->parent_comm);
        for (int remaining_rounds = random_one_in(shared_rng, 2) ? 1 : 1 + random_below(shared_rng, 30);
             remaining_rounds > 0; remaining_rounds--) {
            uint64_t seed = hash_pair(worker->seed, worker->round++);
            run_round(&(Rng){seed}, &(Rng){hash_pair(seed, rank)}, &group);
        }
        MPI_Comm_free(&group.comm);
        should_continue = worker->round < get_parameter("ROUNDS", 200) * phase / PHASE_COUNT || MPI_Wtime() < deadline;
        MPI_Bcast(&should_continue, 1, MPI_INT, 0, worker->parent_comm);
    }
    return NULL;
}

typedef struct {
    long allocated_kib, resident_kib;
} MemoryUsage;

/* The allocator retains tens of MiB that the threads have freed, and `malloc_trim` releases only part of it. */
static MemoryUsage measure_memory(void) {
    malloc_trim(0);
    struct mallinfo2 heap = mallinfo2();
    return (MemoryUsage){(heap.uordblks + heap.hblkhd) / 1024, read_memory_kib("VmRSS")};
}

CASE(random_traffic) {
    int thread_count = get_parameter("THREADS", 1);
    MemoryUsage usage[PHASE_COUNT + 1];
    WorkerThread workers[thread_count];
    init_call_keyval();
    for (int i = 0; i < thread_count; i++) {
        uint64_t seed = hash_pair(get_parameter("SEED", 1), i);
        workers[i] = (WorkerThread){.parent_comm = duplicate_comm(WORLD), .seed = seed, .shared_rng = {seed}};
    }
    for (phase = 1; phase <= PHASE_COUNT; phase++) {
        for (int i = 1; i < thread_count; i++) pthread_create(&workers[i].id, NULL, run_worker, &workers[i]);
        run_worker(&workers[0]);
        for (int i = 1; i < thread_count; i++) pthread_join(workers[i].id, NULL);
        usage[phase] = measure_memory();
        if (rank == 0)
            printf("round %ld: %ld KiB allocated, %ld resident\n", workers[0].round, usage[phase].allocated_kib,
                   usage[phase].resident_kib);
    }
    /* UCX's TCP pools grow by 8 MiB whenever a delay queues up messages. Only in a long run do they reach their peak in
     * the first half. */
    CHECK_AT_MOST(usage[PHASE_COUNT].allocated_kib - usage[PHASE_COUNT / 2].allocated_kib,
                  (get_parameter("DURATION", 0) ? 16 : 64) << 10);
    CHECK_AT_MOST(usage[PHASE_COUNT].resident_kib - usage[PHASE_COUNT / 2].resident_kib, 64 << 10);
    for (int i = 0; i < thread_count; i++) MPI_Comm_free(&workers[i].parent_comm);
}

MAIN(get_parameter("THREADS", 1) > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE)
