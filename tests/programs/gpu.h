/* Arrays of known values in each memory type. */
#pragma once
#include "check.h"
#include "cuda.h"

#define CUDA(call) ({ CHECK_EQUAL(call, 0); })

enum memory_type { HOST, DEVICE, MANAGED, POOL };
enum { SLOT_COUNT = 4, SLOT_INTS = 1 << 21 };

/* The stream of the program's copies. It waits for no other stream. */
static CUstream copy_stream;
static void *slots[POOL + 1][SLOT_COUNT];

static void copy_ints(void *destination, const void *source, long int_count) {
    if (!copy_stream) CUDA(cuStreamCreate(&copy_stream, STREAM_NON_BLOCKING));
    CUDA(cuMemcpyAsync(destination, source, int_count * sizeof(int), copy_stream));
    CUDA(cuStreamSynchronize(copy_stream));
}

/* Copies `array`, including its sentinel, to buffer number `slot` of the given memory type, and frees it. */
static int *store_array(enum memory_type memory, int slot, int *array, long n) {
    void **buffer = &slots[memory][slot];
    const size_t bytes = SLOT_INTS * sizeof(int);
    if (!*buffer && memory == HOST) *buffer = allocate_zeroed(bytes);
    if (!*buffer && memory == DEVICE) CUDA(cuMemAlloc_v2(buffer, bytes));
    if (!*buffer && memory == MANAGED) CUDA(cuMemAllocManaged(buffer, bytes, ATTACH_GLOBAL));
    if (!*buffer && memory == POOL) CUDA(cuMemAllocAsync(buffer, bytes, NULL)), CUDA(cuStreamSynchronize(NULL));
    CHECK(n < SLOT_INTS);
    copy_ints(*buffer, array, n + 1), free(array);
    return *buffer;
}

static int *store_pattern(enum memory_type memory, int slot, long n, int stride, int seed) {
    return store_array(memory, slot, allocate_pattern(n, stride, seed), n * stride);
}
static int *store_untouched(enum memory_type memory, int slot, long n) {
    return store_array(memory, slot, allocate_untouched(n), n);
}

static int *copy_to_host(const int *buffer, long n) {
    int *array = allocate_untouched(n);
    return copy_ints(array, buffer, n + 1), array;
}

#define CHECK_BUFFER_PATTERN(array, n, stride, seed)        \
    do {                                                    \
        int *copy_ = copy_to_host(array, (n) * (stride));   \
        CHECK_PATTERN(copy_, n, stride, seed), free(copy_); \
    } while (0)

static void check_buffers_equal(const int *buffer, const int *expected, long n) {
    int *actual = copy_to_host(buffer, n);
    for (long i = 0; i <= n; i++)
        if (actual[i] != expected[i]) FAIL("int %ld of %ld is %#x, expected %#x", i, n, actual[i], expected[i]);
    free(actual);
}
