/* Device memory in a program that is not linked to the CUDA driver, which is therefore not loaded in MPI_Init. */
#include "check.h"
#include <dlfcn.h>
#include <sys/mman.h>

/* Read by accelerator_mock.c. */
const void *rocm_device_buffer, *rocm_unified_buffer;

static void *map_inaccessible_page(void) { return mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static void exchange_buffers(const void *send_buffer, void *receive_buffer) {
    MPI_Sendrecv(send_buffer, 8, MPI_INT, next, 0, receive_buffer, 8, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
}

NAMED_CASE(rocm_unified) {
    int *receive_buffer = allocate_untouched(8);
    exchange_buffers(rocm_unified_buffer = allocate_pattern(8, 1, rank), receive_buffer);
    CHECK_PATTERN(receive_buffer, 8, 1, previous), check_communicator(WORLD, 100);
}

NAMED_CASE(rocm_send) { exchange_buffers(rocm_device_buffer = map_inaccessible_page(), allocate_untouched(8)); }
NAMED_CASE(rocm_receive) {
    exchange_buffers(allocate_untouched(8), (void *)(rocm_device_buffer = map_inaccessible_page()));
}
NAMED_CASE(rocm_collective) { MPI_Bcast((void *)(rocm_device_buffer = map_inaccessible_page()), 8, MPI_INT, 0, WORLD); }
NAMED_CASE(rocm_local) {
    MPI_Reduce_local(rocm_device_buffer = map_inaccessible_page(), allocate_untouched(8), 8, MPI_INT, MPI_SUM);
}

#define CALL(library, name, ...) ((int (*)())dlsym(dlopen(library, RTLD_NOW), name))(__VA_ARGS__)

/* Updates UCX's memory type cache as its hook on ROCm's allocator would. */
NAMED_CASE(rocm_known_to_ucx) {
    enum { UCS_MEMORY_TYPE_ROCM = 3 };
    void *memory = map_inaccessible_page();
    CALL("libucs.so.0", "ucs_memtype_cache_update", memory, 4096ul, UCS_MEMORY_TYPE_ROCM, 0, 0);
    exchange_buffers(memory, allocate_untouched(8));
}

#define CUDA(name, ...) CHECK_EQUAL(CALL("libcuda.so.1", name, __VA_ARGS__), 0)

/* Like a program that links the CUDA runtime statically, and selects its GPU once it knows its rank. */
NAMED_CASE(driver_loaded_late) {
    void *context, *memory;
    int count, *receive_buffer = allocate_untouched(8);
    check_communicator(WORLD, 100), setenv("CUDA_VISIBLE_DEVICES", "1", true);
    /* The device buffer gets the address of an earlier host buffer. */
    const size_t bytes = 1ul << 35;
    int *reused = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(reused, 4096, PROT_READ | PROT_WRITE), exchange_buffers(reused, receive_buffer), munmap(reused, bytes);
    *(void **)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuda_mock_arena_address") = reused;
    CUDA("cuInit", 0);
    CUDA("cuDeviceGetCount", &count);
    CHECK_EQUAL(count, 1);
    CUDA("cuDevicePrimaryCtxRetain", &context, 0);
    CUDA("cuCtxSetCurrent", context);
    CUDA("cuMemAlloc_v2", &memory, 32ul);
    CHECK(memory == reused);
    exchange_buffers(allocate_pattern(8, 1, rank), memory), exchange_buffers(memory, receive_buffer);
    CHECK_PATTERN(receive_buffer, 8, 1, (previous + size - 1) % size);
}

MAIN(MPI_THREAD_SINGLE)
