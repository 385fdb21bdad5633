/* Random one-sided epochs, checked against a model of every rank's window that each rank computes for itself.
 *
 * In an epoch each origin has its own slots at each target, with one operation per slot, so the result is unique. */
#include "window.h"

enum { SLOT_COUNT = 3, SLOT_BYTES = 1 << 19 };
typedef enum { FENCE, GROUPS, LOCK, LOCK_ALL, MODE_COUNT } Mode;
typedef enum { PUT, GET, REPLACE, SWAP, READ, SUM, FETCH_AND_SUM, KIND_COUNT } Kind;

typedef struct {
    Layout operand_layout, result_layout, target_layout;
    int operand_count, result_count, target_count;
    Kind kind;
    long target_offset;
    Buffer operand, result;
    bool has_request, is_used;
    MPI_Request request;
} Operation;

/* Creates a layout and a count that have `unit_count` units together. */
static Layout split_units(Rng *rng, Unit unit, int unit_count, int *count) {
    *count = choose_divisor(rng, unit_count);
    return create_random_layout(rng, unit, unit_count / *count);
}

static void allocate_buffer(Buffer *buffer, const Layout *layout, int count) {
    extend_buffer(buffer, layout, 0, count), reset_buffer(buffer);
}

/* Chooses an operation on `slot`, which is `slot_offset` bytes into a window, and applies it to that model. */
static Operation choose_operation(Rng *rng, unsigned char *slot, long slot_offset) {
    Operation operation = {.kind = random_below(rng, KIND_COUNT), .has_request = random_one_in(rng, 3)};
    bool is_sum = operation.kind >= SUM;
    Unit unit = is_sum ? UNSIGNED : random_below(rng, operation.kind <= GET ? UNIT_COUNT : STRUCT);
    int unit_count = 1 + random_below(rng, random_one_in(rng, 12)  ? 60000 / UNIT_BYTES[unit]
                                           : random_one_in(rng, 2) ? 4
                                                                   : 500);
    long bytes = (long)unit_count * UNIT_BYTES[unit];
    operation.operand_layout = split_units(rng, unit, unit_count, &operation.operand_count);
    operation.result_layout = split_units(rng, unit, unit_count, &operation.result_count);
    Layout *target = &operation.target_layout;
    *target = split_units(rng, unit, unit_count, &operation.target_count);
    long start = -get_min_offset(target, operation.target_count),
         free_bytes = SLOT_BYTES - get_span(target, operation.target_count);
    /* A displacement cannot be negative. */
    operation.is_used = free_bytes >= 0 && slot_offset + start >= 0;
    if (!operation.is_used) return operation;
    start += random_one_in(rng, 4) ? free_bytes : random_below(rng, MIN(free_bytes, 200) + 1);
    operation.target_offset = slot_offset + start;

    unsigned char *stream = create_random_stream(rng->state++, bytes), *previous_bytes = allocate_zeroed(bytes);
    allocate_buffer(&operation.operand, &operation.operand_layout, operation.operand_count);
    allocate_buffer(&operation.result, &operation.result_layout, operation.result_count);
    unpack_stream(&operation.operand, &operation.operand_layout, 0, stream, bytes, WRITE_ACTUAL | WRITE_EXPECTED);
#define TARGET_BYTE(i) slot[start + (i) / target->bytes * target->extent + target->offsets[(i) % target->bytes]]
    for (long i = 0; i < bytes; i++) previous_bytes[i] = TARGET_BYTE(i);
    for (long i = 0; is_sum && i < unit_count; i++) ((unsigned *)stream)[i] += ((unsigned *)previous_bytes)[i];
    for (long i = 0; operation.kind != GET && operation.kind != READ && i < bytes; i++) TARGET_BYTE(i) = stream[i];
    if (operation.kind != PUT && operation.kind != REPLACE && operation.kind != SUM)
        unpack_stream(&operation.result, &operation.result_layout, 0, previous_bytes, bytes, WRITE_EXPECTED);
    free(stream), free(previous_bytes);
    return operation;
}

static void start_operation(Operation *operation, const Window *window, int target, Mode mode) {
    MPI_Request *request = &operation->request;
    MPI_Op op = operation->kind >= SUM ? MPI_SUM : operation->kind == READ ? MPI_NO_OP : MPI_REPLACE;
    bool has_request = operation->has_request && mode >= LOCK;
#define OPERAND get_origin(&operation->operand), operation->operand_count, operation->operand_layout.type
#define RESULT get_origin(&operation->result), operation->result_count, operation->result_layout.type
#define TARGET                                                                                                         \
    target, window->bases[target] + operation->target_offset, operation->target_count, operation->target_layout.type
#define CALL(plain, with_request, ...)                                                                                 \
    (has_request ? with_request(__VA_ARGS__, window->handle, request) : plain(__VA_ARGS__, window->handle))
    if (operation->kind == PUT) CALL(MPI_Put, MPI_Rput, OPERAND, TARGET);
    else if (operation->kind == GET) CALL(MPI_Get, MPI_Rget, RESULT, TARGET);
    else if (operation->kind == REPLACE || operation->kind == SUM)
        CALL(MPI_Accumulate, MPI_Raccumulate, OPERAND, TARGET, op);
    else CALL(MPI_Get_accumulate, MPI_Rget_accumulate, OPERAND, RESULT, TARGET, op);
    /* A datatype may be freed while an operation uses it. */
    free_type(&operation->result_layout), free_type(&operation->target_layout);
    if (has_request) wait_request(request), check_buffer(&operation->result, "request's result");
}

static void free_operation(Operation *operation) {
    free_layout(&operation->operand_layout), free_layout(&operation->result_layout),
        free_layout(&operation->target_layout);
    free_buffer(&operation->operand), free_buffer(&operation->result);
}

static void run_epoch(Rng *rng, Window *window, unsigned char **models, MPI_Group group) {
    Mode mode = random_below(rng, MODE_COUNT);
    Operation own[size][SLOT_COUNT];
    for (int origin = 0; origin < size; origin++)
        for (int target = 0; target < size; target++)
            for (int slot = 0; slot < SLOT_COUNT; slot++) {
                long offset = (long)(origin * SLOT_COUNT + slot) * SLOT_BYTES;
                Operation operation = choose_operation(rng, models[target] + offset, offset);
                if (origin == rank) own[target][slot] = operation;
                else free_operation(&operation);
            }
    Rng local = {hash_pair(rng->state++, rank)};
    MPI_Win handle = window->handle;
    if (mode == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, handle);
    if (mode == GROUPS) MPI_Win_post(group, 0, handle), MPI_Win_start(group, 0, handle);
    if (mode == LOCK_ALL) MPI_Win_lock_all(random_one_in(&local, 2) ? MPI_MODE_NOCHECK : 0, handle);
    if (random_one_in(&local, 4)) usleep(random_below(&local, 2000));
    for (int target = 0; target < size; target++) {
        if (mode == LOCK)
            MPI_Win_lock(random_one_in(&local, 2) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, target, 0, handle);
        for (Operation *operation = own[target]; operation < own[target] + SLOT_COUNT; operation++) {
            if (!operation->is_used) continue;
            start_operation(operation, window, target, mode);
            int flush = mode >= LOCK ? random_below(&local, 10) : -1;
            if (flush == 0) MPI_Win_flush(target, handle);
            if (flush == 1) MPI_Win_flush_local(target, handle);
            if (flush == 2) MPI_Win_flush_all(handle);
            if (flush == 3) MPI_Win_flush_local_all(handle);
            if (flush >= 0 && flush <= 3) check_buffer(&operation->result, "flushed result");
        }
        if (mode == LOCK) MPI_Win_unlock(target, handle);
    }
    if (mode == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, handle);
    if (mode == GROUPS) MPI_Win_complete(handle);
    for (int is_done = mode != GROUPS; !is_done;)
        if (random_one_in(&local, 8)) MPI_Win_wait(handle), is_done = true;
        else MPI_Win_test(handle, &is_done);
    if (mode == LOCK_ALL) MPI_Win_unlock_all(handle);
    for (Operation *operation = own[0]; operation < own[0] + size * SLOT_COUNT; operation++) {
        if (operation->is_used)
            check_buffer(&operation->result, "result"), check_buffer(&operation->operand, "operand");
        free_operation(operation);
    }
    if (mode >= LOCK) barrier();
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, handle);
    CHECK(!memcmp(window->memory, models[rank], (long)size * SLOT_COUNT * SLOT_BYTES));
    MPI_Win_unlock(rank, handle);
    barrier();
}

CASE(epochs_match_the_model) {
    long bytes = (long)size * SLOT_COUNT * SLOT_BYTES, seed = get_parameter("SEED", 1);
    MPI_Group group;
    MPI_Comm_group(WORLD, &group);
    FOR_FLAVORS(flavor) {
        Window window = create_window(flavor, bytes);
        unsigned char *models[size];
        for (int r = 0; r < size; r++) models[r] = allocate_zeroed(bytes);
        for (int round = 0; round < get_parameter("ROUNDS", 20); round++) {
            SET_STEP("SEED=%ld, flavor %d, round %d", seed, flavor, round);
            run_epoch(&(Rng){hash_pair(hash_pair(seed, flavor), round)}, &window, models, group);
        }
        for (int r = 0; r < size; r++) free(models[r]);
        free_window(&window);
    }
    MPI_Group_free(&group);
}

MAIN(MPI_THREAD_SINGLE)
