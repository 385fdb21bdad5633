/* Messages of derived datatypes: random types, and layouts that MPI libraries are known to mishandle. */
#include "layout.h"
#include <sys/mman.h>

/* Sends `count` copies to the next rank and to self, in three variants: layout to packed, packed to layout, and layout
 * to layout. */
static void check_round_trip(const Layout *layout, int count) {
    long bytes = count * layout->bytes;
    Buffer send_buffer = {0}, receive_buffer = {0};
    extend_buffer(&send_buffer, layout, 0, count), extend_buffer(&receive_buffer, layout, 0, count);
    unsigned char *stream = create_random_stream(bytes, bytes), *packed = allocate_zeroed(bytes);
    reset_buffer(&send_buffer), unpack_stream(&send_buffer, layout, 0, stream, bytes, WRITE_EXPECTED | WRITE_ACTUAL);
    for (int variant = 0; variant < 6; variant++) {
        int destination = variant % 2 ? rank : next, source = variant % 2 ? rank : previous;
        bool to_packed = variant / 2 == 0, from_packed = variant / 2 == 1;
        reset_buffer(&receive_buffer), memset(packed, 0, bytes);
        MPI_Sendrecv(from_packed ? stream : get_origin(&send_buffer), from_packed ? bytes : count,
                     from_packed ? MPI_PACKED : layout->type, destination, 0,
                     to_packed ? packed : get_origin(&receive_buffer), to_packed ? bytes : count,
                     to_packed ? MPI_PACKED : layout->type, source, 0, WORLD, MPI_STATUS_IGNORE);
        if (to_packed) CHECK(!memcmp(packed, stream, bytes));
        else {
            unpack_stream(&receive_buffer, layout, 0, stream, bytes, WRITE_EXPECTED);
            check_buffer(&receive_buffer, "receive");
        }
    }
    check_buffer(&send_buffer, "send");
    free_buffer(&send_buffer), free_buffer(&receive_buffer), free(stream), free(packed);
}

/* Checks and frees a type whose typemap is `block_count` blocks of `block_bytes`, `stride` bytes apart, from
 * `first_offset`. */
static void check_strided(MPI_Datatype type, long first_offset, int block_count, int block_bytes, long stride) {
    Layout layout = allocate_layout(block_count * block_bytes);
    layout.type = commit_type(type);
    for (int i = 0; i < block_count; i++) append_bytes(&layout, first_offset + i * stride, block_bytes);
    layout = compute_bounds(layout);
    for (long count = 1; count == 1 || count * layout.bytes < 500000; count = count * 9 + 1)
        check_round_trip(&layout, count);
    free_layout(&layout);
}

CASE(random_types) {
    for (long i = 0; i < get_parameter("ROUNDS", 300); i++) {
        Rng rng = {hash_pair(get_parameter("SEED", 0), i)};
        SET_STEP("random type %ld", i);
        Unit unit = random_below(&rng, UNIT_COUNT);
        Layout layout = create_random_layout(&rng, unit, 1 + random_below(&rng, 1 << random_below(&rng, 11)));
        check_round_trip(&layout, 1 + random_below(&rng, 1 + (1 << random_below(&rng, 19)) / layout.bytes));
        free_layout(&layout);
    }
}

CASE(stride_that_is_not_a_multiple_of_the_element_size) {
    MPI_Datatype type;
    MPI_Type_create_hvector(4, 1, 24, MPI_C_DOUBLE_COMPLEX, &type), check_strided(type, 0, 4, 16, 24);
    MPI_Type_create_hvector(5, 2, 11, MPI_INT, &type), check_strided(type, 0, 5, 8, 11);
}

CASE(gapless_type_that_starts_past_its_lower_bound) {
    MPI_Datatype type;
    for (MPI_Aint start = -24; start <= 8; start += 32) {
        MPI_Type_create_hindexed(1, (int[]){2}, &start, MPI_INT, &type);
        check_strided(resize_type(type, 0, 8), start, 1, 8, 0);
    }
}

/* The empty member increases the extent, but Open MPI still flags the type as having no gaps. */
CASE(struct_with_a_member_of_size_zero) {
    MPI_Datatype empty, type;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_SHORT, empty}, &type);
    check_strided(type, 0, 1, 2, 0);
    MPI_Type_free(&empty);
}

CASE(negative_strides_and_extents) {
    MPI_Datatype type;
    MPI_Type_vector(7, 2, -3, MPI_SHORT, &type), check_strided(type, 0, 7, 4, -6);
    MPI_Type_vector(9, 1, -1, MPI_DOUBLE, &type), check_strided(type, 0, 9, 8, -8);
    check_strided(create_strided_type(-1), 0, 1, 4, 0);
    MPI_Type_create_resized(MPI_CHAR, 0, -1, &type), check_strided(type, 0, 1, 1, 0);
    check_strided(create_strided_type(-3), 0, 1, 4, 0);
}

CASE(send_type_may_repeat_and_overlap_itself) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count + 2, 1, 0), *receive_buffer = allocate_untouched(3 * int_count);
        MPI_Datatype zero_extent_type = create_strided_type(0), overlapping_type;
        MPI_Type_contiguous(3, MPI_INT, &overlapping_type);
        overlapping_type = resize_type(overlapping_type, 0, sizeof(int));
        MPI_Sendrecv(send_buffer, int_count, zero_extent_type, next, 0, receive_buffer, int_count, MPI_INT, previous, 0,
                     WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < int_count; i++) CHECK_EQUAL(receive_buffer[i], send_buffer[0]);
        MPI_Sendrecv(send_buffer, int_count, overlapping_type, next, 0, receive_buffer, 3 * int_count, MPI_INT,
                     previous, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 3 * int_count; i++) CHECK_EQUAL(receive_buffer[i], send_buffer[i / 3 + i % 3]);
        MPI_Type_free(&zero_extent_type), MPI_Type_free(&overlapping_type), free(send_buffer), free(receive_buffer);
    }
}

/* Two arrays, on the heap and on the stack, more than 2^32 bytes apart. */
static MPI_Datatype create_absolute_type(int *heap, int int_count, int *stack) {
    MPI_Aint addresses[2];
    MPI_Datatype type, strided_type = create_strided_type(2);
    MPI_Get_address(stack, &addresses[0]), MPI_Get_address(heap, &addresses[1]);
    MPI_Type_create_struct(2, (int[]){1, int_count}, addresses, (MPI_Datatype[]){MPI_INT, strided_type}, &type);
    MPI_Type_free(&strided_type);
    return commit_type(type);
}

CASE(absolute_addresses_from_mpi_bottom) {
    FOR_COUNTS(int_count) {
        int *send_buffer = allocate_pattern(int_count + 1, 2, rank);
        int *receive_buffer = allocate_untouched(2 * int_count + 2);
        int sent_rank = rank;
        int received_rank = -1;
        MPI_Datatype send_type = create_absolute_type(send_buffer, int_count + 1, &sent_rank);
        MPI_Datatype receive_type = create_absolute_type(receive_buffer, int_count + 1, &received_rank);
        MPI_Sendrecv(MPI_BOTTOM, 1, send_type, next, 0, MPI_BOTTOM, 1, receive_type, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, int_count + 1, 2, previous), CHECK(received_rank == previous);
        MPI_Bcast(MPI_BOTTOM, 1, receive_type, 0, WORLD);
        CHECK_PATTERN(receive_buffer, int_count + 1, 2, size - 1), CHECK(received_rank == size - 1);
        MPI_Scatter(MPI_BOTTOM, 1, send_type, MPI_BOTTOM, 1, receive_type, 0, MPI_COMM_SELF);
        CHECK_PATTERN(receive_buffer, int_count + 1, 2, rank), CHECK(received_rank == rank);
        MPI_Type_free(&send_type), MPI_Type_free(&receive_type), free(send_buffer), free(receive_buffer);
    }
}

CASE(empty_types_make_empty_messages) {
    MPI_Datatype types[5];
    MPI_Type_contiguous(0, MPI_DOUBLE, &types[0]);
    MPI_Type_vector(4, 0, 9, MPI_INT, &types[1]);
    MPI_Type_create_struct(0, NULL, NULL, NULL, &types[2]);
    MPI_Type_create_resized(types[0], 8, 64, &types[3]);
    MPI_Type_indexed(2, (int[]){3, 5}, (int[]){9, 0}, types[3], &types[4]);
    for (int i = 0; i < LENGTH(types); i++) {
        int *receive_buffer = allocate_untouched(0);
        MPI_Status status;
        MPI_Type_commit(&types[i]);
        MPI_Sendrecv(&rank, 2000000000, types[i], next, i, receive_buffer, 1, MPI_INT, previous, MPI_ANY_TAG, WORLD,
                     &status);
        CHECK(status.MPI_TAG == i && get_count(&status, MPI_INT) == 0);
        MPI_Sendrecv(NULL, 0, MPI_INT, next, i, receive_buffer, 77, types[i], previous, i, WORLD, &status);
        CHECK_PATTERN(receive_buffer, 0, 1, 0), free(receive_buffer);
    }
    for (int i = 0; i < LENGTH(types); i++) MPI_Type_free(&types[i]);
}

CASE(short_message_ends_inside_an_element) {
    for (int i = 0; i < 60; i++) {
        Rng rng = {i};
        Layout layout = create_random_layout(&rng, UNSIGNED, 2 + random_below(&rng, 60));
        int elements_per_copy = layout.bytes / 4, copy_count = 1 << random_below(&rng, 13), element_count;
        int int_count = copy_count * elements_per_copy - 1 - random_below(&rng, elements_per_copy - 1);
        unsigned char *stream = create_random_stream(i, 4L * int_count);
        Buffer receive_buffer = {0};
        MPI_Status status;
        extend_buffer(&receive_buffer, &layout, 0, copy_count + 1);
        reset_buffer(&receive_buffer);
        unpack_stream(&receive_buffer, &layout, 0, stream, 4L * int_count, WRITE_EXPECTED);
        MPI_Sendrecv(stream, int_count, MPI_UNSIGNED, next, 0, get_origin(&receive_buffer), copy_count + 1, layout.type,
                     previous, 0, WORLD, &status);
        check_buffer(&receive_buffer, "receive");
        MPI_Get_elements(&status, MPI_UNSIGNED, &element_count);
        CHECK(element_count == int_count && get_count(&status, layout.type) == MPI_UNDEFINED);
        free_buffer(&receive_buffer), free_layout(&layout), free(stream);
    }
}

CASE(packed_messages_agree_with_mpi_pack) {
    FOR_COUNTS(int_count) {
        MPI_Datatype strided_type = create_strided_type(3);
        int *send_buffer = allocate_pattern(int_count, 3, rank);
        int *receive_buffer = allocate_untouched(3 * int_count);
        int *packed = allocate_untouched(int_count);
        int position = 0;
        MPI_Pack(send_buffer, int_count, strided_type, packed, int_count * sizeof(int), &position, WORLD);
        MPI_Sendrecv(packed, position, MPI_PACKED, next, 0, receive_buffer, int_count, strided_type, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, int_count, 3, previous);
        MPI_Type_free(&strided_type), free(send_buffer), free(receive_buffer), free(packed);
    }
}

/* There is a block at both ends of every other page. The pages between are inaccessible, and the source is
 * read-only. */
CASE(pages_outside_the_typemap_are_never_touched) {
    long page_bytes = sysconf(_SC_PAGESIZE), page_count = 64;
    for (int block_bytes = 1; block_bytes < 140; block_bytes += 1 + block_bytes / 8) {
        char *mappings[2];
        MPI_Datatype page_ends_type, type;
        MPI_Type_create_hvector(2, block_bytes, page_bytes - block_bytes, MPI_CHAR, &page_ends_type);
        MPI_Type_create_hvector(page_count, 1, 2 * page_bytes, page_ends_type, &type), MPI_Type_commit(&type);
        for (int i = 0; i < 2; i++) {
            mappings[i] =
                (char *)mmap(NULL, (2 * page_count + 1) * page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) +
                page_bytes;
            for (char *page_start = mappings[i]; page_start < mappings[i] + 2 * page_count * page_bytes;
                 page_start += 2 * page_bytes) {
                mprotect(page_start, page_bytes, PROT_READ | PROT_WRITE);
                memset(page_start, i ? 0 : block_bytes, page_bytes);
                if (i == 0) mprotect(page_start, page_bytes, PROT_READ);
            }
        }
        MPI_Sendrecv(mappings[0], 1, type, next, 0, mappings[1], 1, type, previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Bcast(mappings[rank != 0], 1, type, 0, WORLD);
        MPI_Allgather(mappings[0], 1, type, mappings[1], 1, type, MPI_COMM_SELF);
        for (long i = 0; i < page_count * page_bytes; i++)
            CHECK_EQUAL(mappings[1][i / page_bytes * page_bytes + i],
                        i % page_bytes < block_bytes || i % page_bytes >= page_bytes - block_bytes ? (char)block_bytes
                                                                                                   : 0);
        for (int i = 0; i < 2; i++) munmap(mappings[i] - page_bytes, (2 * page_count + 1) * page_bytes);
        MPI_Type_free(&page_ends_type), MPI_Type_free(&type);
    }
}

CASE(reused_handle_does_not_inherit_a_layout) {
    for (int i = 0; i < 500; i++) {
        int stride = 1 + i % 7;
        int *send_buffer = allocate_pattern(20, stride, i);
        int *receive_buffer = allocate_untouched(20);
        MPI_Datatype original, copy;
        MPI_Type_vector(20, 1, stride, MPI_INT, &original), MPI_Type_commit(&original);
        MPI_Sendrecv(send_buffer, 1, original, next, 0, receive_buffer, 20, MPI_INT, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, 20, 1, i);
        /* Open MPI creates these by cloning a type that tandem has already translated. */
        if (i % 2) MPI_Type_dup(original, &copy);
        else MPI_Type_create_resized(original, 0, 4, &copy), MPI_Type_commit(&copy);
        MPI_Type_free(&original);
        MPI_Sendrecv(send_buffer, 1, copy, next, 0, fill_pattern(receive_buffer, 20, 1, -1), 20, MPI_INT, previous, 0,
                     WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, 20, 1, i);
        MPI_Type_free(&copy), free(send_buffer), free(receive_buffer);
    }
}

CASE(type_resized_from_a_used_one_has_its_own_extent) {
    MPI_Datatype type = MPI_INT;
    for (int stride = 1; stride < 6; stride++) {
        int *send_buffer = allocate_pattern(30, stride, 1), *receive_buffer = allocate_untouched(30);
        MPI_Sendrecv(send_buffer, 30, type, next, 0, receive_buffer, 30, MPI_INT, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, 30, 1, 1);
        type = stride == 1 ? create_strided_type(2) : resize_type(type, 0, (stride + 1) * sizeof(int));
        free(send_buffer), free(receive_buffer);
    }
    MPI_Type_free(&type);
}

CASE(deep_nesting_and_a_million_blocks) {
    enum { BLOCK_COUNT = 1000000, DEPTH = 16 };
    int *indices = allocate_untouched(BLOCK_COUNT);
    int *send_buffer = allocate_pattern(2 * BLOCK_COUNT, 1, 0);
    int *receive_buffer = allocate_untouched(BLOCK_COUNT);
    MPI_Datatype type, inner;
    for (int i = 0; i < BLOCK_COUNT; i++) indices[i] = hash_pair(i, 0) % (2 * BLOCK_COUNT);
    MPI_Type_create_indexed_block(BLOCK_COUNT, 1, indices, MPI_INT, &type), MPI_Type_commit(&type);
    MPI_Sendrecv(send_buffer, 1, type, next, 0, receive_buffer, BLOCK_COUNT, MPI_INT, previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < BLOCK_COUNT; i++) CHECK_EQUAL(receive_buffer[i], send_buffer[indices[i]]);
    MPI_Type_free(&type);

    /* A bit-reversal permutation, in which no two nesting levels can be merged. */
    MPI_Type_dup(MPI_INT, &type);
    for (int level = DEPTH - 1; level >= 0; level--)
        MPI_Type_create_hvector(2, 1, sizeof(int) << level, inner = type, &type), MPI_Type_free(&inner);
    MPI_Type_commit(&type);
    MPI_Sendrecv(send_buffer, 1, type, next, 0, receive_buffer, 1 << DEPTH, MPI_INT, previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < 1 << DEPTH; i++) {
        int reversed = 0;
        for (int bit = 0; bit < DEPTH; bit++) reversed = 2 * reversed + (i >> bit & 1);
        CHECK_EQUAL(receive_buffer[i], send_buffer[reversed]);
    }
    MPI_Type_free(&type), free(indices), free(send_buffer), free(receive_buffer);
}

/* The test counts the translations of this case. */
NAMED_CASE(reuse_types) {
    int send_buffer[64 * size], receive_buffer[64 * size];
    memset(send_buffer, 0, sizeof send_buffer);
    check_communicator(WORLD, 1);
    for (int stride = 2; stride < 2 + get_parameter("TYPES", 0); stride++) {
        MPI_Datatype type = create_strided_type(stride);
        for (int i = 0; i < 100; i++) {
            if ((i + stride) % 3 == 0)
                MPI_Sendrecv(send_buffer, 4, type, next, 0, receive_buffer, 4, type, previous, 0, WORLD,
                             MPI_STATUS_IGNORE);
            if ((i + stride) % 3 == 1) MPI_Bcast(send_buffer, 4, type, 0, WORLD);
            if ((i + stride) % 3 == 2) MPI_Alltoall(send_buffer, 4, type, receive_buffer, 4, type, WORLD);
        }
        MPI_Type_free(&type);
    }
}

MAIN(MPI_THREAD_SINGLE)
