/* Payloads and offsets above 2 GiB, on two ranks. Needs about 10 GiB of memory. */
#include "check.h"
#include <sys/mman.h>

enum { LONG_COUNT = (1 << 28) + 6, HALF_COUNT = LONG_COUNT / 2 };
static long *first_array, *second_array;

/* Only one long in SAMPLE_STRIDE is written and checked, plus all longs near the end of the array. */
enum { SAMPLE_STRIDE = 509 };
#define FOR_SAMPLES(i, long_count) \
    for (long i = 0; i < (long_count); i += i + 2 * SAMPLE_STRIDE < (long_count) ? SAMPLE_STRIDE : 1)

static long *map_longs(long long_count) {
    long *memory = mmap(NULL, long_count * sizeof(long), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(memory != MAP_FAILED);
    madvise(memory, long_count * sizeof(long), MADV_HUGEPAGE);
    return memory;
}

static void fill_samples(long *array, long long_count, long seed) {
    FOR_SAMPLES(i, long_count) array[i] = 3 * i + seed;
}
static void check_samples(const long *array, long long_count, long seed) {
    FOR_SAMPLES(i, long_count) CHECK_EQUAL(array[i], 3 * i + seed);
}

/* Two blocks of HALF_COUNT longs, in reverse memory order. */
static MPI_Datatype create_swapped_type(void) {
    MPI_Datatype type;
    MPI_Type_create_indexed_block(2, HALF_COUNT, (int[]){HALF_COUNT, 0}, MPI_LONG, &type);
    return commit_type(type);
}

CASE(message_of_more_than_2_gib) {
    MPI_Datatype swapped_type = create_swapped_type();
    MPI_Status status;
    MPI_Count bytes;
    if (rank == 0) {
        fill_samples(first_array, LONG_COUNT, 1), MPI_Send(first_array, LONG_COUNT, MPI_LONG, 1, 0, WORLD);
        MPI_Recv(first_array, LONG_COUNT, MPI_LONG, 1, 0, WORLD, &status);
        check_samples(first_array, HALF_COUNT, 3), check_samples(first_array + HALF_COUNT, HALF_COUNT, 2);
    } else {
        MPI_Probe(0, 0, WORLD, &status);
        MPI_Recv(first_array, LONG_COUNT, MPI_LONG, 0, 0, WORLD, MPI_STATUS_IGNORE);
        check_samples(first_array, LONG_COUNT, 1);
        fill_samples(first_array, HALF_COUNT, 2);
        fill_samples(first_array + HALF_COUNT, HALF_COUNT, 3);
        MPI_Send(first_array, 1, swapped_type, 0, 0, WORLD);
    }
    MPI_Get_elements_x(&status, MPI_BYTE, &bytes);
    CHECK_EQUAL(bytes, LONG_COUNT * sizeof(long));
    MPI_Type_free(&swapped_type);
}

CASE(broadcast_and_reduction_of_more_than_2_gib) {
    fill_samples(first_array, LONG_COUNT, 10 + rank);
    MPI_Bcast(first_array, LONG_COUNT, MPI_LONG, 1, WORLD);
    check_samples(first_array, LONG_COUNT, 11);
    fill_samples(first_array, LONG_COUNT, 20 + rank);
    MPI_Allreduce(MPI_IN_PLACE, first_array, LONG_COUNT, MPI_LONG, MPI_MAX, WORLD);
    check_samples(first_array, LONG_COUNT, 21);
}

CASE(blocks_that_add_up_to_more_than_2_gib) {
    MPI_Request request;
    fill_samples(first_array + rank * HALF_COUNT, HALF_COUNT, 30 + rank);
    MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, first_array, HALF_COUNT, MPI_LONG, WORLD, &request);
    wait_request(&request);
    check_samples(first_array, HALF_COUNT, 30), check_samples(first_array + HALF_COUNT, HALF_COUNT, 31);
    fill_samples(first_array, HALF_COUNT, 40 + rank), fill_samples(first_array + HALF_COUNT, HALF_COUNT, 50 + rank);
    MPI_Alltoall(first_array, HALF_COUNT, MPI_LONG, second_array, HALF_COUNT, MPI_LONG, WORLD);
    check_samples(second_array, HALF_COUNT, 40 + 10 * rank);
    check_samples(second_array + HALF_COUNT, HALF_COUNT, 41 + 10 * rank);
}

CASE(small_payload_at_offsets_above_4_gib) {
    enum { LARGE_STRIDE = (1 << 29) + 9 };
    long *sparse = map_longs(3L * LARGE_STRIDE), send_buffer[3] = {rank, 7, 8}, receive_buffer[3];
    MPI_Datatype strided_type;
    MPI_Type_vector(3, 1, LARGE_STRIDE, MPI_LONG, &strided_type), MPI_Type_commit(&strided_type);
    MPI_Sendrecv(send_buffer, 3, MPI_LONG, next, 0, sparse, 1, strided_type, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(sparse[0] == previous && sparse[LARGE_STRIDE] == 7 && sparse[2L * LARGE_STRIDE] == 8);
    MPI_Allgatherv(send_buffer, 1, MPI_LONG, sparse, (int[]){1, 1}, (int[]){2 * LARGE_STRIDE, LARGE_STRIDE}, MPI_LONG,
                   WORLD);
    CHECK(sparse[2L * LARGE_STRIDE] == 0 && sparse[LARGE_STRIDE] == 1);
    MPI_Scatterv(sparse, (int[]){1, 1}, (int[]){LARGE_STRIDE, 2 * LARGE_STRIDE}, MPI_LONG, receive_buffer, 1, MPI_LONG,
                 0, WORLD);
    CHECK_EQUAL(receive_buffer[0], !rank);
    MPI_Type_free(&strided_type);
}

CASE(receive_type_of_more_than_2_to_the_31_elements) {
    MPI_Datatype vector_type, large_type;
    char *sparse = (char *)map_longs(1L << 30), send_buffer[3] = {1, 2, 3};
    MPI_Type_vector(1 << 30, 1, 2, MPI_CHAR, &vector_type);
    MPI_Type_contiguous(3, vector_type, &large_type);
    MPI_Type_commit(&large_type);
    MPI_Sendrecv(send_buffer, 3, MPI_CHAR, next, 0, sparse, 1, large_type, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(!memcmp(sparse, "\1\0\2\0\3\0\0", 7));
    MPI_Type_free(&vector_type), MPI_Type_free(&large_type);
}

int main(int argc, char **argv) {
    first_array = map_longs(LONG_COUNT), second_array = map_longs(LONG_COUNT);
    return run_in_world(argc, argv, MPI_THREAD_SINGLE);
}
