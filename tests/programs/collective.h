/* Runs any collective in any call mode on random layouts. The expected result is computed locally from a seed. */
#pragma once
#include "group.h"
#include "layout.h"

typedef enum { BLOCKING, NONBLOCKING, PERSISTENT, CALL_MODE_COUNT } CallMode;
typedef enum {
    BARRIER,
    BCAST,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    ALLTOALLW,
    REDUCE,
    ALLREDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTER_BLOCK,
    SCAN,
    EXSCAN,
    NEIGHBOR_ALLGATHER,
    NEIGHBOR_ALLGATHERV,
    NEIGHBOR_ALLTOALL,
    NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW,
    KIND_COUNT
} Kind;

enum {
    FROM_ROOT = 1,
    TO_ROOT = 2,
    BLOCK_PER_PEER = 4, /* each peer receives a different block */
    V_VARIANT = 8,      /* blocks differ in size */
    W_VARIANT = 16,     /* blocks differ in type */
    IS_REDUCTION = 32,
    PREFIX = 64,
    NEIGHBORHOOD = 128,
};
static const struct {
    const char *name;
    int traits;
} KIND_TABLE[] = {
    {"barrier", 0},
    {"bcast", FROM_ROOT},
    {"gather", TO_ROOT},
    {"gatherv", TO_ROOT | V_VARIANT},
    {"scatter", FROM_ROOT | BLOCK_PER_PEER},
    {"scatterv", FROM_ROOT | BLOCK_PER_PEER | V_VARIANT},
    {"allgather", 0},
    {"allgatherv", V_VARIANT},
    {"alltoall", BLOCK_PER_PEER},
    {"alltoallv", BLOCK_PER_PEER | V_VARIANT},
    {"alltoallw", BLOCK_PER_PEER | V_VARIANT | W_VARIANT},
    {"reduce", IS_REDUCTION | TO_ROOT},
    {"allreduce", IS_REDUCTION},
    {"reduce_scatter", IS_REDUCTION | BLOCK_PER_PEER | V_VARIANT},
    {"reduce_scatter_block", IS_REDUCTION | BLOCK_PER_PEER},
    {"scan", IS_REDUCTION | PREFIX},
    {"exscan", IS_REDUCTION | PREFIX},
    {"neighbor_allgather", NEIGHBORHOOD},
    {"neighbor_allgatherv", NEIGHBORHOOD | V_VARIANT},
    {"neighbor_alltoall", NEIGHBORHOOD | BLOCK_PER_PEER},
    {"neighbor_alltoallv", NEIGHBORHOOD | BLOCK_PER_PEER | V_VARIANT},
    {"neighbor_alltoallw", NEIGHBORHOOD | BLOCK_PER_PEER | V_VARIANT | W_VARIANT},
};

static inline bool is_supported(Kind kind, const Group *group) {
    return KIND_TABLE[kind].traits & NEIGHBORHOOD ? group->has_topology
                                                  : !(KIND_TABLE[kind].traits & PREFIX && group->is_inter);
}

typedef enum { SUM, MAXIMUM, USER_SUM, USER_COMPOSE, OPERATION_COUNT } Operation;

/* The send or the receive buffers of a call. Only the w variants have more than one layout. */
typedef struct {
    int block_count, layout_count;
    Layout layouts[MAX_PEERS];
    int counts[MAX_PEERS], displacements[MAX_PEERS];
    long offsets[MAX_PEERS], bytes[MAX_PEERS];
    MPI_Aint byte_displacements[MAX_PEERS];
    MPI_Datatype types[MAX_PEERS];
    Buffer buffer;
} BufferSet;

typedef struct {
    const Group *group;
    Kind kind;
    CallMode mode;
    uint64_t seed;
    Unit unit;
    /* A block is `granule_count` * `granularity` units. Each layout's unit count divides `granularity`. */
    int granularity, granule_count;
    int root, root_side, round;
    bool in_place;
    bool frees_handles_early; /* frees its datatypes and MPI_Op as soon as the call is posted */
    Operation operation;
    MPI_Op op;
    int scatter_counts[MAX_PEERS]; /* of a reduce-scatter */
    BufferSet send, receive;
    MPI_Request request;
    char name[160];
} Call;

static inline bool has_trait(const Call *call, int trait) { return KIND_TABLE[call->kind].traits & trait; }
static inline bool is_root(const Call *call) {
    return call->group->side == call->root_side && call->group->rank == call->root;
}
static inline const Edges *get_edges(const Call *call) {
    return has_trait(call, NEIGHBORHOOD) ? &call->group->neighbors : &call->group->all_pairs;
}
static inline const Layout *get_layout(const BufferSet *buffers, int block) {
    return &buffers->layouts[buffers->layout_count > 1 ? block : 0];
}

/* Returns the seed of the data in one block that rank `source` contributes. */
static inline uint64_t get_block_seed(const Call *call, int side, int source, int source_block) {
    bool differs_per_peer = has_trait(call, BLOCK_PER_PEER) && !has_trait(call, IS_REDUCTION);
    return hash_pair(hash_pair(call->seed, call->round),
                     (side * MAX_PEERS + source) * MAX_PEERS + (differs_per_peer ? source_block : 0));
}

static inline int get_block_units(const Call *call, int side, int source, int source_block) {
    /* The two directions of an intercommunicator may have different block sizes, including zero. */
    if (!has_trait(call, V_VARIANT))
        return call->granularity *
               (side != call->root_side ? call->granule_count * (call->seed % 3) / 2 : call->granule_count);
    if (!has_trait(call, BLOCK_PER_PEER)) source_block = 0;
    bool symmetric = call->in_place && has_trait(call, BLOCK_PER_PEER);
    uint64_t block_key = symmetric ? hash_pair(MIN(source, source_block), MAX(source, source_block))
                                   : hash_pair(source + side * MAX_PEERS, source_block);
    Rng rng = {hash_pair(call->seed, block_key)};
    return random_one_in(&rng, 4)
               ? 0
               : call->granularity *
                     (random_one_in(&rng, 2) ? call->granule_count : random_below(&rng, call->granule_count + 1));
}

/* Chooses layouts, counts and displacements for blocks of `unit_counts[i]` units. */
static inline void plan_buffers(BufferSet *buffers, const Call *call, Rng *rng, int block_count, const int *unit_counts,
                                bool has_displacements) {
    int order[MAX_PEERS], total_units = 0;
    buffers->block_count = block_count;
    /* Open MPI requires a valid count even from a rank with no neighbors (docs/limits.md). */
    block_count = MAX(block_count, 1);
    for (int i = 0; i < block_count; i++) order[i] = i, total_units += unit_counts[i];
    buffers->layout_count = has_trait(call, W_VARIANT) ? block_count : 1;
    for (int i = 0; i < buffers->layout_count; i++) {
        bool is_empty = (has_trait(call, W_VARIANT) ? unit_counts[i] : total_units) == 0 &&
                        !has_trait(call, IS_REDUCTION) && random_one_in(rng, 2);
        bool is_predefined =
            has_trait(call, IS_REDUCTION) ? call->operation < USER_SUM : random_one_in(rng, 3) && call->unit != STRUCT;
        buffers->layouts[i] =
            is_predefined && !is_empty
                ? create_unit_layout(rng, call->unit)
                : create_random_layout(rng, call->unit, is_empty ? 0 : choose_divisor(rng, call->granularity));
    }
    if (has_displacements) choose_order(rng, order, block_count);
    long end = has_displacements && !random_one_in(rng, 2) ? random_below(rng, 5) - 2 : 0;
    bool has_gaps = has_displacements && random_one_in(rng, 2);
    for (int k = 0; k < block_count; k++) {
        int i = order[k];
        const Layout *layout = get_layout(buffers, i);
        buffers->bytes[i] = (long)unit_counts[i] * UNIT_BYTES[call->unit];
        int count = buffers->counts[i] = layout->bytes ? buffers->bytes[i] / layout->bytes : 3;
        buffers->offsets[i] = has_trait(call, W_VARIANT) ? end - get_min_offset(layout, count) : end * layout->extent;
        buffers->displacements[i] = buffers->byte_displacements[i] =
            has_trait(call, W_VARIANT) ? buffers->offsets[i] : end;
        end += (has_trait(call, W_VARIANT) ? get_span(layout, count) : count) + (has_gaps ? random_below(rng, 3) : 0);
        buffers->types[i] = layout->type;
        extend_buffer(&buffers->buffer, layout, buffers->offsets[i], count);
    }
}

static inline void plan_data_movement(Call *call, Rng *rng) {
    const Group *group = call->group;
    const Edges *edges = get_edges(call);
    bool is_peer_of_root = !group->is_inter || group->side != call->root_side;
    bool sends = has_trait(call, FROM_ROOT) ? is_root(call) : !has_trait(call, TO_ROOT) || is_peer_of_root;
    bool receives = has_trait(call, TO_ROOT) ? is_root(call) : !has_trait(call, FROM_ROOT) || is_peer_of_root;
    int send_units[MAX_PEERS], receive_units[MAX_PEERS];
    for (int i = 0; i < MAX(edges->outgoing_count, 1); i++)
        send_units[i] = get_block_units(call, group->side, group->rank, i);
    for (int j = 0; j < MAX(edges->incoming_count, 1); j++)
        receive_units[j] = get_block_units(call, group->remote_side, edges->source[j], edges->source_block[j]);
    bool scatters = has_trait(call, BLOCK_PER_PEER), is_v_variant = has_trait(call, V_VARIANT);
    if (sends)
        plan_buffers(&call->send, call, rng, scatters ? edges->outgoing_count : 1, send_units,
                     scatters && is_v_variant);
    if (receives && has_trait(call, FROM_ROOT))
        plan_buffers(&call->receive, call, rng, 1, &receive_units[call->root], false);
    else if (receives) plan_buffers(&call->receive, call, rng, edges->incoming_count, receive_units, is_v_variant);
}

/* Composes maps x -> a * x + b modulo 16, with an odd a in the high nibble and b in the low one. Associative, but not
 * commutative. */
static inline unsigned char compose_affine(unsigned char first, unsigned char second) {
    int a = first >> 4 | 1, c = second >> 4 | 1;
    return a * c << 4 | (c * first + second) % 16;
}

static inline void combine_streams(Operation operation, const void *left, void *right, long bytes) {
    const unsigned char *left_bytes = left;
    unsigned char *right_bytes = right;
    const unsigned *left_words = left;
    unsigned *right_words = right;
    for (long i = 0; i < (operation < USER_SUM ? bytes / 4 : bytes); i++)
        if (operation == SUM) right_words[i] += left_words[i];
        else if (operation == MAXIMUM) right_words[i] = MAX(left_words[i], right_words[i]);
        else if (operation == USER_SUM) right_bytes[i] += left_bytes[i];
        else right_bytes[i] = compose_affine(left_bytes[i], right_bytes[i]);
}

/* A user operation finds its Call, and so its layout, in an attribute of the datatype that MPI passes to it. */
static int call_keyval = MPI_KEYVAL_INVALID;

static inline void apply_user_operation(void *left, void *right, int *count, MPI_Datatype *type) {
    const Call *call;
    int found;
    MPI_Type_get_attr(*type, call_keyval, &call, &found);
    CHECK(found);
    const Layout *layout = &call->send.layouts[0];
    for (long copy = 0; copy < *count; copy++)
        for (long i = 0; i < layout->bytes; i++) {
            long offset = copy * layout->extent + layout->offsets[i];
            combine_streams(call->operation, (char *)left + offset, (char *)right + offset, 1);
        }
}

/* Call once, before any thread makes a call. */
static inline void init_call_keyval(void) {
    if (call_keyval == MPI_KEYVAL_INVALID)
        MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, MPI_TYPE_NULL_DELETE_FN, &call_keyval, NULL);
}

/* Both buffers of a reduction contain the whole vector, in a layout that is the same on all ranks. */
static inline void plan_reduction(Call *call, Rng *shared_rng) {
    const Group *group = call->group;
    int granule_count = call->granule_count, remaining;
    if (has_trait(call, BLOCK_PER_PEER)) granule_count *= group->size * (group->is_inter ? group->remote_size : 1);
    plan_buffers(&call->send, call, shared_rng, 1, (int[]){granule_count * call->granularity}, false);
    call->receive.buffer = call->send.buffer;
    remaining = call->send.counts[0];
    for (int r = 0; r < group->size; remaining -= call->scatter_counts[r++]) {
        int even_count = remaining / (group->size - r);
        int uneven_count = random_one_in(shared_rng, 4) ? 0 : MIN(remaining, even_count + even_count / 2 + 1);
        call->scatter_counts[r] = has_trait(call, V_VARIANT) && r < group->size - 1 ? uneven_count : even_count;
    }
    call->op = call->operation == SUM ? MPI_SUM : MPI_MAX;
    if (call->operation < USER_SUM) return;
    Layout *layout = &call->send.layouts[0];
    if (layout->predefined) *layout = resize_layout(*layout, 0, layout->extent), MPI_Type_commit(&layout->type);
    call->send.types[0] = layout->type;
    MPI_Type_set_attr(layout->type, call_keyval, call);
    MPI_Op_create(apply_user_operation, call->operation == USER_SUM, &call->op);
}

static inline void fill_reduction_buffers(Call *call) {
    const Group *group = call->group;
    const Layout *layout = &call->send.layouts[0];
    long bytes = call->send.bytes[0], skipped_bytes = 0;
    bool has_result = has_trait(call, TO_ROOT) ? is_root(call) : call->kind != EXSCAN || group->rank > 0;
    bool in_place = call->in_place && (!has_trait(call, TO_ROOT) || is_root(call));
    unpack_random_stream(in_place ? &call->receive.buffer : &call->send.buffer, layout, 0,
                         get_block_seed(call, group->side, group->rank, 0), bytes, WRITE_EXPECTED | WRITE_ACTUAL);
    if (!has_result) return;
    int operand_count = has_trait(call, PREFIX) ? group->rank + (call->kind == SCAN) : group->remote_size;
    unsigned char *result = create_random_stream(get_block_seed(call, group->remote_side, operand_count - 1, 0), bytes);
    for (int r = operand_count - 2; r >= 0; r--) {
        unsigned char *operand = create_random_stream(get_block_seed(call, group->remote_side, r, 0), bytes);
        combine_streams(call->operation, operand, result, bytes);
        free(operand);
    }
    for (int r = 0; has_trait(call, BLOCK_PER_PEER) && r < group->rank; r++)
        skipped_bytes += call->scatter_counts[r] * layout->bytes;
    if (has_trait(call, BLOCK_PER_PEER)) bytes = call->scatter_counts[group->rank] * layout->bytes;
    unpack_stream(&call->receive.buffer, layout, 0, result + skipped_bytes, bytes, WRITE_EXPECTED);
    free(result);
}

static inline void fill_block(BufferSet *buffers, int block, uint64_t seed, WriteTarget target) {
    unpack_random_stream(&buffers->buffer, get_layout(buffers, block), buffers->offsets[block], seed,
                         buffers->bytes[block], target);
}

static inline void fill_data_movement_buffers(Call *call) {
    const Group *group = call->group;
    const Edges *edges = get_edges(call);
    for (int i = 0; i < call->send.block_count; i++)
        fill_block(&call->send, i, get_block_seed(call, group->side, group->rank, i), WRITE_EXPECTED | WRITE_ACTUAL);
    if (has_trait(call, FROM_ROOT) && is_root(call) && (call->in_place || call->kind == BCAST)) return;
    for (int j = 0; j < call->receive.block_count; j++) {
        int edge = has_trait(call, FROM_ROOT) ? call->root : j;
        if (edges->source[edge] == MPI_PROC_NULL) continue;
        fill_block(&call->receive, j,
                   get_block_seed(call, group->remote_side, edges->source[edge], edges->source_block[edge]),
                   WRITE_EXPECTED);
        if (call->in_place && !has_trait(call, FROM_ROOT) && (has_trait(call, BLOCK_PER_PEER) || j == group->rank))
            fill_block(&call->receive, j, get_block_seed(call, 0, group->rank, j), WRITE_ACTUAL);
    }
}

static inline void free_handles(Call *call) {
    for (BufferSet *buffers = &call->send; buffers <= &call->receive; buffers++)
        for (int i = 0; i < buffers->layout_count; i++) free_type(&buffers->layouts[i]);
    if (has_trait(call, IS_REDUCTION) && call->operation >= USER_SUM && call->op != MPI_OP_NULL) MPI_Op_free(&call->op);
}

#define CALL_IN_MODE(name, nonblocking_name, ...)                                      \
    (call->mode == BLOCKING      ? MPI_##name(__VA_ARGS__)                             \
     : call->mode == NONBLOCKING ? MPI_##nonblocking_name(__VA_ARGS__, &call->request) \
                                 : MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, &call->request))

/* The send or the receive arguments of an MPI call. Arguments that MPI must ignore are deliberately invalid. */
typedef struct {
    void *data;
    int count, counts[MAX_PEERS], displacements[MAX_PEERS];
    MPI_Aint byte_displacements[MAX_PEERS];
    MPI_Datatype type;
    const MPI_Datatype *types;
} Arguments;

static inline Arguments build_arguments(const Call *call, const BufferSet *buffers, bool in_place) {
    Arguments arguments = {.data = in_place ? MPI_IN_PLACE : NULL, .count = 4321, .type = MPI_DATATYPE_NULL};
    if (in_place || !buffers->layout_count) return arguments;
    arguments = (Arguments){get_origin(&buffers->buffer), buffers->counts[0], .type = buffers->types[0],
                            .types = buffers->types};
    memcpy(arguments.counts, buffers->counts, sizeof arguments.counts);
    memcpy(arguments.displacements, buffers->displacements, sizeof arguments.displacements);
    memcpy(arguments.byte_displacements, buffers->byte_displacements, sizeof arguments.byte_displacements);
    return arguments;
}

static inline int call_mpi(Call *call, Arguments *send, Arguments *receive) {
    const Group *group = call->group;
    MPI_Comm comm = group->comm;
    int root = !group->is_inter || group->side != call->root_side ? call->root
               : is_root(call)                                    ? MPI_ROOT
                                                                  : MPI_PROC_NULL;
    /* Open MPI's bindings check a broadcast's type even on idle ranks. */
    Arguments *bcast_arguments = is_root(call) ? send : root == MPI_PROC_NULL ? &(Arguments){.type = MPI_INT} : receive;
#define UNIFORM_ARGS(buffers) buffers->data, buffers->count, buffers->type
#define V_ARGS(buffers) buffers->data, buffers->counts, buffers->displacements, buffers->type
#define W_ARGS(buffers, displacements) buffers->data, buffers->counts, buffers->displacements, buffers->types
#define REDUCTION_ARGS(count) send->data, get_origin(&call->receive.buffer), count, call->send.types[0], call->op
    int count = call->send.counts[0];
    switch (call->kind) {
    case BARRIER: return CALL_IN_MODE(Barrier, Ibarrier, comm);
    case BCAST: return CALL_IN_MODE(Bcast, Ibcast, UNIFORM_ARGS(bcast_arguments), root, comm);
    case GATHER: return CALL_IN_MODE(Gather, Igather, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), root, comm);
    case GATHERV: return CALL_IN_MODE(Gatherv, Igatherv, UNIFORM_ARGS(send), V_ARGS(receive), root, comm);
    case SCATTER: return CALL_IN_MODE(Scatter, Iscatter, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), root, comm);
    case SCATTERV: return CALL_IN_MODE(Scatterv, Iscatterv, V_ARGS(send), UNIFORM_ARGS(receive), root, comm);
    case ALLGATHER: return CALL_IN_MODE(Allgather, Iallgather, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), comm);
    case ALLGATHERV: return CALL_IN_MODE(Allgatherv, Iallgatherv, UNIFORM_ARGS(send), V_ARGS(receive), comm);
    case ALLTOALL: return CALL_IN_MODE(Alltoall, Ialltoall, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), comm);
    case ALLTOALLV: return CALL_IN_MODE(Alltoallv, Ialltoallv, V_ARGS(send), V_ARGS(receive), comm);
    case ALLTOALLW:
        return CALL_IN_MODE(Alltoallw, Ialltoallw, W_ARGS(send, displacements), W_ARGS(receive, displacements), comm);
    case REDUCE: return CALL_IN_MODE(Reduce, Ireduce, REDUCTION_ARGS(count), root, comm);
    case ALLREDUCE: return CALL_IN_MODE(Allreduce, Iallreduce, REDUCTION_ARGS(count), comm);
    case REDUCE_SCATTER:
        return CALL_IN_MODE(Reduce_scatter, Ireduce_scatter,
                            REDUCTION_ARGS(memcpy(receive->counts, call->scatter_counts, sizeof receive->counts)),
                            comm);
    case REDUCE_SCATTER_BLOCK:
        return CALL_IN_MODE(Reduce_scatter_block, Ireduce_scatter_block, REDUCTION_ARGS(call->scatter_counts[0]), comm);
    case SCAN: return CALL_IN_MODE(Scan, Iscan, REDUCTION_ARGS(count), comm);
    case EXSCAN: return CALL_IN_MODE(Exscan, Iexscan, REDUCTION_ARGS(count), comm);
    case NEIGHBOR_ALLGATHER:
        return CALL_IN_MODE(Neighbor_allgather, Ineighbor_allgather, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), comm);
    case NEIGHBOR_ALLGATHERV:
        return CALL_IN_MODE(Neighbor_allgatherv, Ineighbor_allgatherv, UNIFORM_ARGS(send), V_ARGS(receive), comm);
    case NEIGHBOR_ALLTOALL:
        return CALL_IN_MODE(Neighbor_alltoall, Ineighbor_alltoall, UNIFORM_ARGS(send), UNIFORM_ARGS(receive), comm);
    case NEIGHBOR_ALLTOALLV:
        return CALL_IN_MODE(Neighbor_alltoallv, Ineighbor_alltoallv, V_ARGS(send), V_ARGS(receive), comm);
    default:
        return CALL_IN_MODE(Neighbor_alltoallw, Ineighbor_alltoallw, W_ARGS(send, byte_displacements),
                            W_ARGS(receive, byte_displacements), comm);
    }
}

/* MPI allows a library to keep the count and displacement arrays, but mpi4py frees them on return, so they are
 * overwritten here. */
static inline void post_call(Call *call) {
    bool in_place = call->in_place && (!has_trait(call, FROM_ROOT | TO_ROOT) || is_root(call));
    Arguments send = build_arguments(call, &call->send, in_place && !has_trait(call, FROM_ROOT));
    Arguments receive = build_arguments(call, &call->receive, in_place && has_trait(call, FROM_ROOT));
    CHECK_EQUAL(call_mpi(call, &send, &receive), MPI_SUCCESS);
    explicit_bzero(&send, sizeof send), explicit_bzero(&receive, sizeof receive);
    if (call->frees_handles_early) free_handles(call);
}

/* Plans a call with blocks of about `bytes`. All ranks pass the same arguments. */
static inline Call *plan_call(const Group *group, Kind kind, CallMode mode, long bytes, uint64_t seed) {
    static const int GRANULARITIES[] = {1, 4, 6, 24, 60, 360};
    Rng shared_rng = {hash_pair(seed, 0)}, local_rng = {hash_pair(seed, 1 + group->rank + group->side * MAX_PEERS)};
    Call *call = allocate_zeroed(sizeof *call);
    call->group = group, call->kind = kind, call->mode = mode, call->seed = seed;
    call->request = MPI_REQUEST_NULL;
    call->operation = random_below(&shared_rng, OPERATION_COUNT);
    call->unit =
        has_trait(call, IS_REDUCTION) && call->operation < USER_SUM ? UNSIGNED : random_below(&shared_rng, UNIT_COUNT);
    long unit_count = (bytes + UNIT_BYTES[call->unit] - 1) / UNIT_BYTES[call->unit];
    do call->granularity = GRANULARITIES[random_below(&shared_rng, LENGTH(GRANULARITIES))];
    while (call->granularity > MAX(unit_count, 1));
    call->granule_count = unit_count / call->granularity;
    call->root_side = group->is_inter && random_one_in(&shared_rng, 2);
    call->root = random_below(&shared_rng, group->side == call->root_side ? group->size : group->remote_size);
    call->in_place =
        random_one_in(&shared_rng, 3) && !group->is_inter && kind != BCAST && !has_trait(call, NEIGHBORHOOD);
    call->frees_handles_early = random_one_in(&local_rng, 2);
    snprintf(call->name, sizeof call->name, "%s%s, mode %d, %d * %d of unit %d, operation %d, root %d%s, seed %#lx",
             KIND_TABLE[kind].name, group->is_inter ? " (intercommunicator)" : "", mode, call->granule_count,
             call->granularity, call->unit, call->operation, call->root, call->in_place ? ", in place" : "", seed);
    SET_STEP("planning %s", call->name);
    if (has_trait(call, IS_REDUCTION)) plan_reduction(call, &shared_rng);
    else if (kind != BARRIER) plan_data_movement(call, &local_rng);
    reset_buffer(&call->send.buffer), reset_buffer(&call->receive.buffer);
    if (mode == PERSISTENT) post_call(call);
    return call;
}

/* Starts a call with new data. Only a persistent call may be started again. */
static inline void start_call(Call *call) {
    call->round++;
    SET_STEP("%s, round %d", call->name, call->round);
    if (get_parameter("TRACE", 0)) fprintf(stderr, "rank %d: %s\n", rank, current_step);
    reset_buffer(&call->send.buffer), reset_buffer(&call->receive.buffer);
    if (has_trait(call, IS_REDUCTION)) fill_reduction_buffers(call);
    else fill_data_movement_buffers(call);
    if (call->mode == PERSISTENT) MPI_Start(&call->request);
    else post_call(call);
}

static inline void complete_call(Call *call) {
    SET_STEP("%s, round %d", call->name, call->round);
    CHECK_EQUAL(MPI_Wait(&call->request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    /* MPI leaves these undefined: what follows the result of an in-place reduce-scatter, and rank 0's exscan. */
    bool has_undefined_tail = call->in_place && has_trait(call, IS_REDUCTION) && has_trait(call, BLOCK_PER_PEER);
    if (has_undefined_tail || (call->kind == EXSCAN && call->group->rank == 0)) {
        const Layout *layout = &call->send.layouts[0];
        int defined_count = has_undefined_tail ? call->scatter_counts[call->group->rank] : 0;
        unpack_random_stream(&call->receive.buffer, layout, defined_count * layout->extent, 0,
                             call->send.bytes[0] - defined_count * layout->bytes, WRITE_EXPECTED | WRITE_ACTUAL);
    }
    check_buffer(&call->receive.buffer, "receive");
    check_buffer(&call->send.buffer, "send");
}

static inline void free_call(Call *call) {
    if (call->mode == PERSISTENT) MPI_Request_free(&call->request);
    free_handles(call);
    for (BufferSet *buffers = &call->send; buffers <= &call->receive; buffers++) {
        for (int i = 0; i < buffers->layout_count; i++) free_layout(&buffers->layouts[i]);
        free_buffer(&buffers->buffer);
    }
    free(call);
}

static inline void run_call(const Group *group, Kind kind, CallMode mode, long bytes, uint64_t seed) {
    Call *call = plan_call(group, kind, mode, bytes, seed);
    for (int round = 0; round < (mode == PERSISTENT ? 2 : 1); round++) start_call(call), complete_call(call);
    free_call(call);
}

/* Runs each collective from `first_kind` on that `group` supports, `repeat_count` times in each call mode. */
static inline void run_calls(const Group *group, Kind first_kind, long bytes, int repeat_count) {
    init_call_keyval();
    for (Kind kind = first_kind; kind < KIND_COUNT; kind++)
        for (int i = 0; is_supported(kind, group) && i < CALL_MODE_COUNT * repeat_count; i++)
            run_call(group, kind, i % CALL_MODE_COUNT, bytes,
                     hash_pair(hash_pair(get_parameter("SEED", 0), bytes + group->size + group->remote_size),
                               kind * 1000 + i));
}
