/* Random datatypes from all of MPI's constructors. Each typemap is computed here, independently of MPI, as a flat list
 * of byte offsets.
 *
 * Only extents are queried from Open MPI, since it decides their padding. */
#pragma once
#include "check.h"

/* A counter-based random number generator. */
typedef struct {
    uint64_t state;
} Rng;

static inline uint64_t hash_pair(uint64_t a, uint64_t b) {
    uint64_t x = (a + 1) * 0x9e3779b97f4a7c15 ^ b;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

/* Returns a random integer from 0 to `bound` - 1. */
static inline int random_below(Rng *rng, int bound) { return hash_pair(rng->state++, 1) % bound; }
static inline bool random_one_in(Rng *rng, int bound) { return random_below(rng, bound) == 0; }

static inline int choose_divisor(Rng *rng, int number) {
    int chosen = 1, divisor_count = 0;
    for (int divisor = 1; divisor <= number; divisor++)
        if (number % divisor == 0 && random_one_in(rng, ++divisor_count)) chosen = divisor;
    return chosen;
}

static inline void shuffle_array(Rng *rng, int *array, int length) {
    for (int i = length - 1; i > 0; i--) {
        int j = random_below(rng, i + 1), swapped = array[i];
        array[i] = array[j], array[j] = swapped;
    }
}

/* Fills `order` with 0 to `length` - 1, either ascending or shuffled. */
static inline void choose_order(Rng *rng, int *order, int length) {
    for (int i = 0; i < length; i++) order[i] = i;
    if (random_one_in(rng, 2)) shuffle_array(rng, order, length);
}

/* A type signature is a repetition of one of these units. STRUCT is a double, three chars and an unsigned. */
typedef enum { CHAR, SHORT, UNSIGNED, DOUBLE, COMPLEX, SHORT_INT, DOUBLE_INT, STRUCT, UNIT_COUNT } Unit;
static const int UNIT_BYTES[] = {1, 2, 4, 8, 16, 6, 12, 15};

typedef struct {
    MPI_Datatype type;
    MPI_Aint extent;
    long bytes;
    long *offsets;               /* of each byte, in typemap order */
    long min_offset, end_offset; /* the minimum offset, and the maximum plus one */
    bool predefined;
} Layout;

static inline void append_bytes(Layout *layout, long offset, int byte_count) {
    for (int i = 0; i < byte_count; i++) layout->offsets[layout->bytes++] = offset + i;
}

static inline void append_copies(Layout *layout, const Layout *child, long offset, int count) {
    for (int copy = 0; copy < count; copy++)
        for (long i = 0; i < child->bytes; i++)
            layout->offsets[layout->bytes++] = offset + copy * child->extent + child->offsets[i];
}

static inline Layout allocate_layout(long bytes) { return (Layout){.offsets = allocate_zeroed(bytes * sizeof(long))}; }

/* Fills in `extent`, `min_offset` and `end_offset` once the type and the offsets are complete. */
static inline Layout compute_bounds(Layout layout) {
    MPI_Aint lower_bound;
    MPI_Type_get_extent(layout.type, &lower_bound, &layout.extent);
    layout.min_offset = layout.end_offset = layout.offsets[0];
    for (long i = 0; i < layout.bytes; i++) {
        layout.min_offset = MIN(layout.min_offset, layout.offsets[i]);
        layout.end_offset = MAX(layout.end_offset, layout.offsets[i] + 1);
    }
    return layout;
}

static inline void free_type(Layout *layout) {
    if (!layout->predefined && layout->type != MPI_DATATYPE_NULL) MPI_Type_free(&layout->type);
}
static inline void free_layout(Layout *layout) { free_type(layout), free(layout->offsets); }

static inline Layout resize_layout(Layout layout, MPI_Aint lower_bound, MPI_Aint extent) {
    Layout old = layout;
    MPI_Type_create_resized(old.type, lower_bound, extent, &layout.type);
    free_type(&old);
    layout.predefined = false;
    return compute_bounds(layout);
}

/* The number of bytes that `count` copies span, and their minimum offset. */
static inline long get_span(const Layout *layout, int count) {
    return count ? layout->end_offset - layout->min_offset + (count - 1) * labs(layout->extent) : 0;
}
static inline long get_min_offset(const Layout *layout, int count) {
    return layout->min_offset + (count ? MIN(0, (count - 1) * layout->extent) : 0);
}

static inline int choose_gap(Rng *rng) {
    return random_one_in(rng, 2) ? 0 : random_one_in(rng, 2) ? 4 * random_below(rng, 5) : random_below(rng, 9);
}

/* Never returns -1, because Open MPI treats a stride of -1 byte as the default stride (docs/limits.md). */
static inline long negate_randomly(Rng *rng, long stride) {
    return stride > 1 && random_one_in(rng, 5) ? -stride : stride;
}

/* Returns `layout`, resized if necessary so that consecutive copies do not overlap. */
static inline Layout ensure_disjoint_extent(Rng *rng, Layout layout) {
    long span = get_span(&layout, 1);
    if (labs(layout.extent) >= span && labs(layout.extent) <= 2 * span + 16 && !random_one_in(rng, 6)) return layout;
    return resize_layout(layout, random_one_in(rng, 2) ? layout.min_offset : random_below(rng, 64) - 32,
                         negate_randomly(rng, span + choose_gap(rng)));
}

/* Creates a struct type of `counts[i]` copies of each `children[i]`, in random memory order. Frees the children. */
static inline Layout create_struct_layout(Rng *rng, int child_count, Layout *children, const int *counts) {
    CHECK(child_count > 0);
    int order[child_count];
    MPI_Aint displacements[child_count], end = random_below(rng, 3) * 8 - 8, bytes = 0;
    MPI_Datatype types[child_count];
    choose_order(rng, order, child_count);
    for (int k = 0; k < child_count; k++) {
        int i = order[k];
        displacements[i] = end - get_min_offset(&children[i], counts[i]);
        end += get_span(&children[i], counts[i]) + choose_gap(rng);
        types[i] = children[i].type, bytes += children[i].bytes * counts[i];
    }
    Layout layout = allocate_layout(bytes);
    MPI_Type_create_struct(child_count, counts, displacements, types, &layout.type);
    for (int i = 0; i < child_count; i++)
        append_copies(&layout, &children[i], displacements[i], counts[i]), free_layout(&children[i]);
    return compute_bounds(layout);
}

static inline Layout create_unit_layout(Rng *rng, Unit unit) {
    if (unit == STRUCT) {
        Layout fields[] = {create_unit_layout(rng, DOUBLE), create_unit_layout(rng, CHAR),
                           create_unit_layout(rng, UNSIGNED)};
        return create_struct_layout(rng, 3, fields, (int[]){1, 3, 1});
    }
    Layout layout = allocate_layout(UNIT_BYTES[unit]);
    layout.predefined = true;
    layout.type = (MPI_Datatype[]){MPI_CHAR,      MPI_SHORT,     MPI_UNSIGNED, MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX,
                                   MPI_SHORT_INT, MPI_DOUBLE_INT}[unit];
    if (unit == SHORT_INT) append_bytes(&layout, 0, 2), append_bytes(&layout, 4, 4);
    else append_bytes(&layout, 0, UNIT_BYTES[unit]);
    return compute_bounds(layout);
}

/* Each `build_*` function builds `layout` from `copy_count` copies of `child`. */

static inline void build_contiguous(Rng *rng, Layout *layout, const Layout *child, int copy_count) {
    if (copy_count == 1 && random_one_in(rng, 2)) MPI_Type_dup(child->type, &layout->type);
    else MPI_Type_contiguous(copy_count, child->type, &layout->type);
    append_copies(layout, child, 0, copy_count);
}

static inline void build_vector(Rng *rng, Layout *layout, const Layout *child, int copy_count) {
    int block_length = choose_divisor(rng, copy_count), block_count = copy_count / block_length;
    long stride;
    if (random_one_in(rng, 2)) {
        stride = negate_randomly(rng, get_span(child, block_length) + choose_gap(rng));
        MPI_Type_create_hvector(block_count, block_length, stride, child->type, &layout->type);
    } else {
        int element_stride = negate_randomly(rng, block_length + random_below(rng, 3));
        stride = element_stride * child->extent;
        MPI_Type_vector(block_count, block_length, element_stride, child->type, &layout->type);
    }
    for (int i = 0; i < block_count; i++) append_copies(layout, child, i * stride, block_length);
}

static inline void build_indexed(Rng *rng, Layout *layout, const Layout *child, int copy_count) {
    bool equal_lengths = random_one_in(rng, 2), in_bytes = random_one_in(rng, 2);
    int base_length = choose_divisor(rng, copy_count);
    int block_count = 0;
    int lengths[2 * copy_count];
    int order[2 * copy_count];
    int indices[2 * copy_count];
    MPI_Aint displacements[2 * copy_count];
    for (int remaining = copy_count; remaining; remaining -= lengths[block_count++]) {
        int random_length =
            block_count < copy_count ? random_below(rng, base_length + 2) : 1 + random_below(rng, base_length);
        lengths[block_count] = equal_lengths ? base_length : MIN(remaining, random_length);
    }
    choose_order(rng, order, block_count);
    long end = random_below(rng, 5) - 2;
    for (int k = 0; k < block_count; k++) {
        int i = order[k];
        indices[i] = end;
        displacements[i] = in_bytes ? end - get_min_offset(child, lengths[i]) : end * child->extent;
        end += in_bytes ? get_span(child, lengths[i]) + choose_gap(rng) : lengths[i] + random_below(rng, 2);
    }
    if (equal_lengths && in_bytes)
        MPI_Type_create_hindexed_block(block_count, base_length, displacements, child->type, &layout->type);
    else if (equal_lengths)
        MPI_Type_create_indexed_block(block_count, base_length, indices, child->type, &layout->type);
    else if (in_bytes) MPI_Type_create_hindexed(block_count, lengths, displacements, child->type, &layout->type);
    else MPI_Type_indexed(block_count, lengths, indices, child->type, &layout->type);
    for (int i = 0; i < block_count; i++) append_copies(layout, child, displacements[i], lengths[i]);
}

/* A matrix traversed by columns, so that the copies of the column type interleave. */
static inline void build_transpose(Rng *rng, Layout *layout, const Layout *child, int copy_count) {
    int row_count = choose_divisor(rng, copy_count), column_count = copy_count / row_count;
    MPI_Datatype column;
    MPI_Type_vector(row_count, 1, column_count, child->type, &column);
    column = resize_type(column, 0, child->extent);
    MPI_Type_contiguous(column_count, column, &layout->type);
    MPI_Type_free(&column);
    for (int i = 0; i < copy_count; i++)
        append_copies(layout, child, (i % row_count * column_count + i / row_count) * child->extent, 1);
}

/* A subarray, or one process's part of a distributed array. */
static inline void build_array(Rng *rng, Layout *layout, const Layout *child, int copy_count) {
    enum { MAX_DIMS = 5 };
    bool distributed = random_one_in(rng, 3), fortran_order = random_one_in(rng, 2);
    int dim_count = 1 + random_below(rng, distributed ? 3 : MAX_DIMS);
    int sizes[MAX_DIMS];
    int local_sizes[MAX_DIMS];
    int starts[MAX_DIMS];
    int grid[MAX_DIMS];
    int block_lengths[MAX_DIMS];
    int distributions[MAX_DIMS], distribution_args[MAX_DIMS], process_rank = 0, process_count = 1;
    for (int d = 0, remaining = copy_count; d < dim_count; remaining /= local_sizes[d++]) {
        block_lengths[d] = local_sizes[d] = d == dim_count - 1 ? remaining : choose_divisor(rng, remaining);
        grid[d] = distributed ? 1 + random_below(rng, 2) : 1;
        distributions[d] = random_one_in(rng, 2) ? MPI_DISTRIBUTE_CYCLIC
                           : grid[d] > 1         ? MPI_DISTRIBUTE_BLOCK
                                                 : MPI_DISTRIBUTE_NONE;
        distribution_args[d] = MPI_DISTRIBUTE_DFLT_DARG;
        if (distributions[d] == MPI_DISTRIBUTE_CYCLIC)
            distribution_args[d] = block_lengths[d] = choose_divisor(rng, local_sizes[d]);
        int coordinate = random_below(rng, grid[d]);
        int margin = distributed ? 0 : random_below(rng, dim_count > 2 ? 2 : 3);
        sizes[d] = local_sizes[d] * grid[d] + margin;
        starts[d] = coordinate * block_lengths[d] + random_below(rng, margin + 1);
        process_rank = process_rank * grid[d] + coordinate, process_count *= grid[d];
    }
    int order = fortran_order ? MPI_ORDER_FORTRAN : MPI_ORDER_C;
    if (distributed)
        MPI_Type_create_darray(process_count, process_rank, dim_count, sizes, distributions, distribution_args, grid,
                               order, child->type, &layout->type);
    else MPI_Type_create_subarray(dim_count, sizes, local_sizes, starts, order, child->type, &layout->type);
    for (int i = 0; i < copy_count; i++) {
        long offset = 0, stride = 1;
        for (int k = 0, remaining = i; k < dim_count; k++) {
            int d = fortran_order ? k : dim_count - 1 - k, local_index = remaining % local_sizes[d];
            offset += (starts[d] + local_index / block_lengths[d] * block_lengths[d] * grid[d] +
                       local_index % block_lengths[d]) *
                      stride;
            remaining /= local_sizes[d], stride *= sizes[d];
        }
        append_copies(layout, child, offset * child->extent, 1);
    }
}

/* Creates a layout of `unit_count` units from randomly chosen constructors, nested about `depth` levels deep. */
static inline Layout create_nested_layout(Rng *rng, Unit unit, int unit_count, int depth) {
    if (unit_count == 1 && (depth <= 0 || random_one_in(rng, 2)))
        return ensure_disjoint_extent(rng, create_unit_layout(rng, unit));
    if (depth > 0 && random_one_in(rng, 6)) {
        Layout children[4];
        int counts[4], child_count = 0;
        for (int remaining = unit_count; remaining; child_count++) {
            int child_units = child_count == 3 ? remaining : 1 + random_below(rng, remaining);
            counts[child_count] = choose_divisor(rng, child_units);
            children[child_count] = create_nested_layout(rng, unit, child_units / counts[child_count], depth - 1);
            remaining -= child_units;
        }
        return ensure_disjoint_extent(rng, create_struct_layout(rng, child_count, children, counts));
    }
    int child_count = depth > 1 ? choose_divisor(rng, unit_count) : unit_count;
    Layout child = create_nested_layout(rng, unit, unit_count / child_count, depth - 1);
    Layout layout = allocate_layout(child_count * child.bytes);
    typeof(build_vector) *const constructors[] = {build_contiguous, build_vector,    build_vector, build_indexed,
                                                  build_indexed,    build_transpose, build_array};
    constructors[random_below(rng, LENGTH(constructors) - (child.extent < 0))](rng, &layout, &child, child_count);
    free_layout(&child);
    return ensure_disjoint_extent(rng, compute_bounds(layout));
}

/* Creates a committed type whose signature is `unit_count` units, and whose copies do not overlap. */
static inline Layout create_random_layout(Rng *rng, Unit unit, int unit_count) {
    Layout layout;
    if (unit_count == 0) layout = allocate_layout(0), MPI_Type_contiguous(0, MPI_INT, &layout.type);
    else layout = create_nested_layout(rng, unit, unit_count, random_below(rng, 4));
    if (!layout.predefined) MPI_Type_commit(&layout.type);
    return layout;
}

/* A buffer that is passed to MPI (`actual`), and the expected value of each of its bytes (`expected`). */
typedef struct {
    unsigned char *actual, *expected;
    long min_offset, end_offset;
} Buffer;

enum { GUARD_BYTES = 80, GAP_BYTE = 0xa5 };

/* Extends the bounds of a buffer that is not yet allocated to include `count` copies at `offset`. */
static inline void extend_buffer(Buffer *buffer, const Layout *layout, long offset, int count) {
    buffer->min_offset = MIN(buffer->min_offset, offset + get_min_offset(layout, count));
    buffer->end_offset = MAX(buffer->end_offset, offset + get_min_offset(layout, count) + get_span(layout, count));
}

/* Allocates the buffer on first use, and fills both copies with GAP_BYTE. */
static inline void reset_buffer(Buffer *buffer) {
    long bytes = buffer->end_offset - buffer->min_offset + 2 * GUARD_BYTES;
    if (!buffer->actual) buffer->actual = allocate_zeroed(bytes), buffer->expected = allocate_zeroed(bytes);
    memset(buffer->actual, GAP_BYTE, bytes), memset(buffer->expected, GAP_BYTE, bytes);
}

static inline void free_buffer(Buffer *buffer) { free(buffer->actual), free(buffer->expected); }

/* Returns the address to pass to MPI, which corresponds to offset 0. */
static inline void *get_origin(const Buffer *buffer) { return buffer->actual + GUARD_BYTES - buffer->min_offset; }

/* Flags that select which copies of a Buffer to write. */
typedef enum { WRITE_EXPECTED = 1, WRITE_ACTUAL = 2 } WriteTarget;

/* Unpacks `bytes` bytes of `stream` into consecutive copies of `layout`, starting at `offset`. */
static inline void unpack_stream(Buffer *buffer, const Layout *layout, long offset, const unsigned char *stream,
                                 long bytes, WriteTarget target) {
    for (offset += GUARD_BYTES - buffer->min_offset; bytes > 0; offset += layout->extent)
        for (long i = 0; i < layout->bytes && bytes > 0; i++, bytes--, stream++) {
            if (target & WRITE_EXPECTED) buffer->expected[offset + layout->offsets[i]] = *stream;
            if (target & WRITE_ACTUAL) buffer->actual[offset + layout->offsets[i]] = *stream;
        }
}

/* Allocates a packed byte stream that depends only on `seed`. */
static inline unsigned char *create_random_stream(uint64_t seed, long bytes) {
    uint64_t *words = allocate_zeroed(bytes + 8);
    for (long i = 0; i * 8 < bytes; i++) words[i] = hash_pair(seed, i);
    return (unsigned char *)words;
}

static inline void unpack_random_stream(Buffer *buffer, const Layout *layout, long offset, uint64_t seed, long bytes,
                                        WriteTarget target) {
    unsigned char *stream = create_random_stream(seed, bytes);
    unpack_stream(buffer, layout, offset, stream, bytes, target);
    free(stream);
}

/* Checks the data, the gaps and the guard bytes. */
static inline void check_buffer(const Buffer *buffer, const char *name) {
    long bytes = buffer->end_offset - buffer->min_offset + 2 * GUARD_BYTES, i = 0;
    if (!memcmp(buffer->actual, buffer->expected, bytes)) return;
    while (buffer->actual[i] == buffer->expected[i]) i++;
    FAIL("byte %ld of the %s buffer (offsets %ld to %ld) is %#x, expected %#x; gap bytes are %#x",
         i - GUARD_BYTES + buffer->min_offset, name, buffer->min_offset, buffer->end_offset, buffer->actual[i],
         buffer->expected[i], GAP_BYTE);
}
