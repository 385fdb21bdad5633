/* MPI_Pack, MPI_Unpack and MPI_Sendrecv_replace, on random layouts and on invalid arguments. */
#include "layout.h"
#include <dlfcn.h>

static long packed_bytes;

CASE(packed_bytes_are_the_typemap_in_order) {
    for (int round = 0; round < get_parameter("ROUNDS", 300); round++) {
        Rng rng = {hash_pair(get_parameter("SEED", 1), round)};
        SET_STEP("round %d", round);
        int count = random_below(&rng, random_one_in(&rng, 10) ? 3000 : 5);
        Layout layout =
            create_random_layout(&rng, random_below(&rng, UNIT_COUNT), 1 + random_below(&rng, count > 5 ? 20 : 400));
        int bytes = count * layout.bytes, start = random_below(&rng, 9), position = start;
        unsigned char *stream = create_random_stream(rank * 1000 + round, bytes),
                      *packed = allocate_zeroed(start + bytes);
        Buffer buffer = {0};
        extend_buffer(&buffer, &layout, 0, count), reset_buffer(&buffer);
        memcpy(packed + start, stream, bytes);
        unpack_stream(&buffer, &layout, 0, stream, bytes, WRITE_EXPECTED);
        MPI_Unpack(packed, start + bytes, &position, get_origin(&buffer), count, layout.type, WORLD);
        check_buffer(&buffer, "unpacked");
        CHECK_EQUAL(position, start + bytes);

        memset(packed, 0, start + bytes), position = start;
        MPI_Pack(get_origin(&buffer), count, layout.type, packed, start + bytes, &position, WORLD);
        CHECK(position == start + bytes && !memcmp(packed + start, stream, bytes) && !packed[start + bytes]);
        packed_bytes += 2 * bytes;

        MPI_Status status;
        MPI_Sendrecv_replace(get_origin(&buffer), count, layout.type, next, round,
                             round % 2 ? previous : MPI_ANY_SOURCE, round, WORLD, &status);
        unpack_random_stream(&buffer, &layout, 0, previous * 1000 + round, bytes, WRITE_EXPECTED);
        check_buffer(&buffer, "replaced"),
            CHECK(status.MPI_SOURCE == previous && get_count(&status, layout.type) == count);
        free(stream), free(packed), free_buffer(&buffer), free_layout(&layout);
    }
    if (rank == 0) printf("packed_bytes %ld\n", packed_bytes);
}

/* These calls use Open MPI's engine. The first two layouts are those that it gets wrong without tandem's correction. */
CASE(files_and_nonblocking_replace_place_data_correctly) {
    for (int round = 0; round < 100; round++) {
        Rng rng = {hash_pair(get_parameter("SEED", 1), round)};
        SET_STEP("round %d", round);
        Layout layout = round < 2
                            ? allocate_layout(64)
                            : create_random_layout(&rng, random_below(&rng, UNIT_COUNT), 1 + random_below(&rng, 50));
        if (round == 0) {
            MPI_Type_create_hvector(4, 1, 24, MPI_C_DOUBLE_COMPLEX, &layout.type);
            for (int i = 0; i < 4; i++) append_bytes(&layout, 24 * i, 16);
        } else if (round == 1) {
            MPI_Datatype empty;
            MPI_Type_contiguous(0, MPI_INT, &empty);
            MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 12}, (MPI_Datatype[]){MPI_INT, empty},
                                   &layout.type);
            MPI_Type_free(&empty), append_bytes(&layout, 0, 4);
        }
        if (round < 2) MPI_Type_commit(&layout.type), layout = compute_bounds(layout);
        int count = 3, bytes = count * layout.bytes;
        unsigned char *stream = create_random_stream(round, bytes), *content = allocate_zeroed(bytes);
        Buffer buffer = {0};
        extend_buffer(&buffer, &layout, 0, count), reset_buffer(&buffer);
        unpack_stream(&buffer, &layout, 0, stream, bytes, WRITE_EXPECTED | WRITE_ACTUAL);
        char name[32];
        MPI_File file;
        MPI_Request request;
        snprintf(name, sizeof name, "file.%d", rank);
        MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL,
                      &file);
        MPI_File_write_at(file, 0, get_origin(&buffer), count, layout.type, MPI_STATUS_IGNORE);
        MPI_File_read_at(file, 0, content, bytes, MPI_BYTE, MPI_STATUS_IGNORE), MPI_File_close(&file);
        CHECK(!memcmp(content, stream, bytes));
        MPI_Isendrecv_replace(get_origin(&buffer), count, layout.type, next, 0, previous, 0, WORLD, &request),
            wait_request(&request);
        check_buffer(&buffer, "replaced");
        free(stream), free(content), free_buffer(&buffer), free_layout(&layout);
    }
}

/* As a library that is loaded after MPI_Init does, or a language binding. */
NAMED_CASE(function_is_resolved_after_init) {
    int value = 7, packed = 0, position = 0;
    for (int i = 0; i < 2; i++) {
        typeof(MPI_Pack) *pack = dlsym(dlopen("libmpi.so.40", RTLD_NOW), i ? "PMPI_Pack" : "MPI_Pack");
        position = packed = 0, pack(&value, 1, MPI_INT, &packed, sizeof packed, &position, WORLD);
        CHECK(packed == value && position == sizeof packed);
    }
}

/* Rank r sends fewer ints than its buffer has, so the rest of a larger buffer keeps its value. */
CASE(large_replace_keeps_the_tail_and_reports_truncation) {
    enum { N = 600000 };
    int count = N + rank, *buffer = allocate_pattern(count, 2, rank);
    MPI_Datatype strided = create_strided_type(2);
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    int error = MPI_Sendrecv_replace(buffer, count, strided, next, 0, previous, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
    CHECK_EQUAL(get_error_class(error), previous > rank ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
    if (previous < rank) {
        CHECK_EQUAL(buffer[2 * (count - 1)], compute_pattern(rank, count - 1));
        buffer[2 * (count - 1)] = compute_pattern(previous, count - 1);
    }
    CHECK_PATTERN(buffer, count, 2, previous);
    MPI_Comm_free(&comm), MPI_Type_free(&strided), free(buffer);
}

CASE(invalid_arguments_return_their_class) {
    int values[4] = {0}, packed[4] = {UNTOUCHED}, position = 1;
    MPI_Datatype uncommitted;
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, 4, MPI_INT, packed, 16, &position, comm)), MPI_ERR_TRUNCATE);
    CHECK_EQUAL(get_error_class(MPI_Unpack(values, 16, &position, packed, 4, MPI_INT, comm)), MPI_ERR_TRUNCATE);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, -1, MPI_INT, packed, 16, &position, comm)), MPI_ERR_COUNT);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, 1, uncommitted, packed, 16, &position, comm)), MPI_ERR_TYPE);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, 1, MPI_DATATYPE_NULL, packed, 16, &position, comm)), MPI_ERR_TYPE);
    CHECK_EQUAL(get_error_class(MPI_Pack(NULL, 1, MPI_INT, packed, 16, &position, comm)), MPI_ERR_BUFFER);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, 1, MPI_INT, packed, 16, NULL, comm)), MPI_ERR_ARG);
    CHECK_EQUAL(get_error_class(MPI_Pack(values, 1, MPI_INT, packed, 16, &position, MPI_COMM_NULL)), MPI_ERR_COMM);
    CHECK_EQUAL(get_error_class(MPI_Sendrecv_replace(values, 1, MPI_INT, size, 0, 0, 0, comm, MPI_STATUS_IGNORE)),
                MPI_ERR_RANK);
    CHECK(position == 1 && packed[0] == UNTOUCHED);
    MPI_Type_free(&uncommitted), MPI_Comm_free(&comm);
}

MAIN(MPI_THREAD_SINGLE)
