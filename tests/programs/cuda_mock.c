/* A mock of libcuda.so.1. Its device memory faults when the CPU accesses it. A stream does its work as late as
 * possible: when an event is queried for the second time, or when the stream is queried or synchronized.
 *
 * It rejects what `cuda.h` forbids: a call without a live context, a resource of a destroyed context, an event and a
 * stream of different contexts, and a copy that leaves its allocation.
 *
 * It has three devices, or as many as CUDA_VISIBLE_DEVICES lists. */
#include "cuda.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    UNSUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    MAX_DEVICES = 8
};
#define ASSERT(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "CUDA mock: assertion failed: %s\n", #condition), abort()))

/* The arena has three regions: device addresses, their backing memory, which IPC peers map, and pinned host memory. */
static const size_t REGION_BYTES = 1ul << 33;
static char *arena;
static size_t device_used;
static int backing_file;
static int device_count;

/* Only primary contexts exist. A reset changes the id and keeps the handle. */
static struct context {
    bool active;
    int reset_count, retain_count;
    unsigned flags;
    CUstream legacy_stream;
} contexts[MAX_DEVICES];
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
#define NEEDS_INIT \
    if (!arena) return NOT_INITIALIZED
#define NEEDS_CONTEXT                          \
    NEEDS_INIT;                                \
    if (!stack[depth]) return INVALID_CONTEXT; \
    if (!stack[depth]->active) return CONTEXT_IS_DESTROYED

static uint64_t get_context_id(CUcontext context) { return context - contexts + context->reset_count * MAX_DEVICES; }
static bool is_context_live(uint64_t id) { return get_context_id(&contexts[id % MAX_DEVICES]) == id; }

/* Device, managed or pinned memory. Pool and cuMemMap memory has no context. */
static struct allocation {
    char *start, *end;
    CUcontext context;
    int device, managed;
    struct allocation *previous;
    bool has_sync_memops, is_exported, is_imported;
} *allocations;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

static bool is_in_region(const void *address, int region) {
    return (size_t)((char *)address - arena) / REGION_BYTES == region;
}
static char *get_backing_address(const void *address) {
    return (char *)address + (is_in_region(address, 0) ? REGION_BYTES : 0);
}

/* Counters that the program reads. */
long cuda_mock_pinned_bytes, cuda_mock_copy_count, cuda_mock_query_count;
/* The program may set this before cuInit, to choose the address of the first device allocation. */
void *cuda_mock_arena_address;
/* The program may set this to the names of functions that are to fail. */
const char *cuda_mock_failing_functions = "";
#define FAIL_IF_REQUESTED \
    if (strstr(cuda_mock_failing_functions, __func__)) return ILLEGAL_ADDRESS

static void map_backing_memory(size_t arena_offset, size_t bytes, int file, size_t file_offset) {
    char *address = arena + REGION_BYTES + arena_offset;
    ASSERT(mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, file_offset) == address);
}

int cuInit(unsigned flags) {
    LOCKED;
    if (arena) return 0;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    device_count = !visible ? 3 : *visible >= '0' && *visible <= '9';
    for (; device_count && visible && *visible; visible++) device_count += *visible == ',';
    if (!device_count) return NO_DEVICE;
    arena =
        mmap(cuda_mock_arena_address, 3 * REGION_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    ASSERT(device_count <= MAX_DEVICES && arena != MAP_FAILED);
    backing_file = syscall(SYS_memfd_create, "cuda_mock", 0);
    ASSERT(!ftruncate(backing_file, REGION_BYTES));
    map_backing_memory(0, REGION_BYTES, backing_file, 0);
    return mprotect(arena + 2 * REGION_BYTES, REGION_BYTES, PROT_READ | PROT_WRITE);
}

/* During a capture in global mode, some calls fail and invalidate it, unless their thread is in relaxed mode. */
enum { CAPTURE_MODE_RELAXED = 2 };
static _Thread_local int capture_mode;
static int is_capturing, capture_status;
#define FAIL_DURING_CAPTURE                                   \
    if (is_capturing && capture_mode != CAPTURE_MODE_RELAXED) \
    return capture_status = CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED

int cuStreamBeginCapture_v2(CUstream stream, int mode) { return is_capturing = true, capture_status = 0; }
int cuStreamEndCapture(CUstream stream, void **graph) { return is_capturing = false, capture_status; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = capture_mode;
    return capture_mode = *mode, *mode = previous, 0;
}

int cuGetErrorString(int status, const char **text) {
    return *text = status == NO_DEVICE         ? "no device is visible"
                   : status == ILLEGAL_ADDRESS ? "illegal address"
                                               : "error",
           0;
}
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) { return arena ? (*count = device_count, 0) : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) {
    NEEDS_INIT;
    return ordinal < 0 || ordinal >= device_count ? INVALID_DEVICE : (*device = ordinal, 0);
}
int cuDeviceGetName(char *name, int capacity, int device) { return snprintf(name, capacity, "mock %d", device), 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    NEEDS_INIT;
    return *flags = contexts[device].flags, *active = contexts[device].active, 0;
}

int cuDevicePrimaryCtxRetain(CUcontext *context, int device) {
    NEEDS_INIT;
    ASSERT(device >= 0 && device < device_count);
    LOCKED;
    if (!contexts[device].active) printf("CUDA mock: created a context on device %d\n", device), fflush(stdout);
    contexts[device].active = true, contexts[device].retain_count++;
    return *context = &contexts[device], 0;
}

int cuDevicePrimaryCtxReset_v2(int device) {
    LOCKED;
    CUcontext context = &contexts[device];
    for (struct allocation *owned = allocations; owned; owned = owned->previous)
        if (owned->context == context) owned->end = owned->start;
    *context = (struct context){.reset_count = context->reset_count + 1, .retain_count = context->retain_count};
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    int retain_count = __atomic_sub_fetch(&contexts[device].retain_count, 1, __ATOMIC_RELAXED);
    ASSERT(retain_count >= 0);
    return retain_count ? 0 : cuDevicePrimaryCtxReset_v2(device);
}

int cuCtxGetCurrent(CUcontext *context) { return arena ? (*context = stack[depth], 0) : NOT_INITIALIZED; }
int cuCtxSetCurrent(CUcontext context) { return arena ? (stack[depth] = context, 0) : NOT_INITIALIZED; }
int cuCtxPushCurrent_v2(CUcontext context) {
    ASSERT(depth < 7);
    return context ? (stack[++depth] = context, 0) : INVALID_VALUE;
}
int cuCtxPopCurrent_v2(CUcontext *context) {
    ASSERT(depth > 0);
    if (context) *context = stack[depth];
    return depth--, 0;
}
int cuCtxGetId(CUcontext context, uint64_t *id) {
    if (!(context = context ?: stack[depth])) return INVALID_CONTEXT;
    return context->active ? (*id = get_context_id(context) + 1, 0) : CONTEXT_IS_DESTROYED;
}
int cuCtxGetDevice(int *device) {
    NEEDS_CONTEXT;
    return *device = stack[depth] - contexts, 0;
}

enum { CONTEXT_MAP_HOST = 0x08, CONTEXT_SYNC_MEMOPS = 0x80 };
int cuCtxGetFlags(unsigned *flags) {
    NEEDS_CONTEXT;
    return *flags = stack[depth]->flags | CONTEXT_MAP_HOST, 0;
}
int cuCtxSetFlags(unsigned flags) {
    NEEDS_CONTEXT;
    FAIL_IF_REQUESTED;
    return stack[depth]->flags = flags, 0;
}

static size_t allocated_bytes;

static void add_allocation(char *start, size_t bytes, CUcontext owner, int managed) {
    struct allocation *added = malloc(sizeof *added);
    *added = (struct allocation){start, start + bytes, owner, stack[depth] - contexts, managed, allocations};
    allocations = added;
}

static int allocate(void **memory, size_t bytes, CUcontext owner, int managed) {
    NEEDS_CONTEXT;
    FAIL_DURING_CAPTURE;
    if (!bytes) return INVALID_VALUE;
    LOCKED;
    add_allocation(*memory = arena + device_used, bytes, owner, managed), allocated_bytes += bytes;
    device_used += (bytes + 511) / 512 * 512;
    ASSERT(device_used < REGION_BYTES);
    return 0;
}
int cuMemAlloc_v2(void **memory, size_t bytes) {
    return strstr(cuda_mock_failing_functions, __func__) ? OUT_OF_MEMORY : allocate(memory, bytes, stack[depth], 0);
}
int cuMemAllocManaged(void **memory, size_t bytes, unsigned flags) { return allocate(memory, bytes, stack[depth], 1); }
int cuMemAllocAsync(void **memory, size_t bytes, CUstream stream) { return allocate(memory, bytes, NULL, 0); }

int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    NEEDS_CONTEXT;
    FAIL_DURING_CAPTURE;
    if (strstr(cuda_mock_failing_functions, __func__)) return OUT_OF_MEMORY;
    LOCKED;
    add_allocation(*memory = arena + 2 * REGION_BYTES + cuda_mock_pinned_bytes, bytes, stack[depth], 0);
    cuda_mock_pinned_bytes += (bytes + 255) / 256 * 256;
    ASSERT(cuda_mock_pinned_bytes < REGION_BYTES);
    return 0;
}

static bool is_pageable(const void *address) { return !is_in_region(address, 0) && !is_in_region(address, 2); }

static struct allocation *find_allocation(const char *address) {
    LOCKED;
    struct allocation *found = is_pageable(address) ? NULL : allocations;
    while (found && (address < found->start || address >= found->end)) found = found->previous;
    return found;
}

/* Addresses are not reused. Memory that was exported stays allocated, as if a peer had cached its mapping. */
int cuMemFree_v2(void *memory) {
    struct allocation *found = find_allocation(memory);
    if (!found || found->start != memory) return INVALID_VALUE;
    if (!found->is_exported) allocated_bytes -= found->end - found->start;
    return found->end = found->start, 0;
}
int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    return *total_bytes = REGION_BYTES, *free_bytes = REGION_BYTES - allocated_bytes, 0;
}

/* A reserved range counts as mapped at once. Only memory without an exportable handle type can be created. */
int cuMemAddressReserve(void **memory, size_t bytes) { return allocate(memory, bytes, NULL, 0); }
int cuMemAddressFree(void *memory) { return cuMemFree_v2(memory); }
int cuMemCreate(void **handle, size_t bytes, const int *properties) { return properties[1] ? UNSUPPORTED : 0; }

struct ipc_handle {
    long pid, file, offset, bytes, unused[4];
};

int cuIpcGetMemHandle(struct ipc_handle *handle, const char *address) {
    NEEDS_CONTEXT;
    FAIL_IF_REQUESTED;
    struct allocation *found = is_in_region(address, 0) ? find_allocation(address) : NULL;
    if (!found || !found->context || found->managed || found->is_imported) return INVALID_VALUE;
    found->is_exported = true;
    return *handle = (struct ipc_handle){getpid(), backing_file, found->start - arena, found->end - found->start}, 0;
}

int cuIpcOpenMemHandle_v2(void **memory, struct ipc_handle handle, unsigned flags) {
    if (strstr(cuda_mock_failing_functions, __func__)) return PEER_ACCESS_UNSUPPORTED;
    enum { LAZY_ENABLE_PEER_ACCESS = 1 };
    ASSERT(handle.pid != getpid() && flags == LAZY_ENABLE_PEER_ACCESS);
    size_t page_bytes = getpagesize(), page_offset = handle.offset % page_bytes;
    char path[64], *start;
    int status = allocate((void **)&start, handle.bytes + 3 * page_bytes, stack[depth], 0);
    if (status) return status;
    allocated_bytes -= handle.bytes + 3 * page_bytes;
    struct allocation *mapping = find_allocation(start);
    start += -(start - arena) & (page_bytes - 1);
    mapping->start = start + page_offset, mapping->end = mapping->start + handle.bytes, mapping->is_imported = true;
    snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle.pid, handle.file);
    int file = open(path, O_RDWR);
    map_backing_memory(start - arena, page_offset + handle.bytes, file, handle.offset - page_offset), close(file);
    return *memory = mapping->start, 0;
}

int cuIpcCloseMemHandle(void *memory) {
    struct allocation *found = find_allocation(memory);
    return found && found->is_imported ? (found->end = found->start, 0) : INVALID_VALUE;
}

enum {
    POINTER_CONTEXT = 1,
    POINTER_MEMORY_TYPE = 2,
    POINTER_BUFFER_ID = 7,
    POINTER_IS_MANAGED = 8,
    POINTER_DEVICE = 9,
    POINTER_SUPPORTS_IPC = 10,
    POINTER_HANDLE_TYPES = 14,
    POINTER_POOL = 17
};

int cuPointerGetAttributes(unsigned count, const int *names, void **values, const char *address) {
    cuda_mock_query_count++;
    if (!arena) return NOT_INITIALIZED;
    const struct allocation none = {.device = -2}, *found = find_allocation(address);
    int memory_type = !found ? 0 : is_in_region(address, 0) ? 2 : 1;
    if (!found) found = &none;
    for (unsigned i = 0; i < count; i++) {
        switch (names[i]) {
        case POINTER_CONTEXT: *(CUcontext *)values[i] = found->context; break;
        case POINTER_MEMORY_TYPE: *(int *)values[i] = memory_type; break;
        case POINTER_BUFFER_ID: *(const void **)values[i] = found; break;
        case POINTER_IS_MANAGED: *(int *)values[i] = found->managed; break;
        case POINTER_DEVICE: *(int *)values[i] = found->device; break;
        case POINTER_SUPPORTS_IPC: *(int *)values[i] = memory_type == 2 && found->context && !found->managed; break;
        case POINTER_HANDLE_TYPES:
        case POINTER_POOL: *(uint64_t *)values[i] = 0; break;
        default: return INVALID_VALUE;
        }
    }
    return 0;
}

struct rows {
    size_t corner[2];
    unsigned memory_type;
    void *host;
    char *address;
    void *array;
    size_t pitch;
};
struct row_copy {
    struct rows from, to;
    size_t width, height;
};

struct work {
    enum { COPY, WAIT, WAIT_FOR_STREAM } kind;
    struct row_copy copy;
    /* A copy of a pageable source, which the driver reads before it returns. */
    char *snapshot;
    volatile uint32_t *flag;
    CUstream stream;
    long value;
    struct work *next;
};
struct stream {
    uint64_t context_id;
    /* Whether its work waits for the earlier work of the legacy stream. */
    bool is_blocking;
    struct work *first, *last;
    long queued, done;
};
struct event {
    uint64_t context_id;
    CUstream stream;
    long after;
    bool polled;
};

static CUstream create_stream(bool is_blocking) {
    struct stream stream = {get_context_id(stack[depth]), is_blocking};
    return memcpy(malloc(sizeof stream), &stream, sizeof stream);
}

/* The default streams are those of the current context. */
static int resolve_stream(CUstream *stream) {
    static _Thread_local CUstream per_thread[MAX_DEVICES];
    if (*stream <= STREAM_PER_THREAD) {
        NEEDS_CONTEXT;
        LOCKED;
        bool is_per_thread = *stream == STREAM_PER_THREAD;
        CUstream *slot = is_per_thread ? &per_thread[stack[depth] - contexts] : &stack[depth]->legacy_stream;
        *stream = *slot = *slot && is_context_live((*slot)->context_id) ? *slot : create_stream(is_per_thread);
    }
    return is_context_live((*stream)->context_id) ? 0 : CONTEXT_IS_DESTROYED;
}
#define RESOLVE(stream) \
    for (int status = resolve_stream(&stream); status;) return status

static void copy_rows(const struct row_copy *copy) {
    for (size_t row = 0; row < copy->height; row++)
        memcpy(get_backing_address(copy->to.address) + row * copy->to.pitch,
               get_backing_address(copy->from.address) + row * copy->from.pitch, copy->width);
}

/* Returns whether the stream has completed its first `count` operations. The caller holds the mutex. */
static bool run_stream(CUstream stream, long count) {
    for (struct work *work; stream->done < count; stream->done++, free(work->snapshot), free(work)) {
        work = stream->first;
        if (work->kind == WAIT && *work->flag < work->value) return false;
        if (work->kind == WAIT_FOR_STREAM && !run_stream(work->stream, work->value)) return false;
        if (work->kind == COPY) copy_rows(&work->copy);
        stream->first = work->next;
    }
    return true;
}

static bool advance_stream(CUstream stream, long count) {
    LOCKED;
    return run_stream(stream, count);
}

static void append_work(CUstream stream, struct work work) {
    struct work *added = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added, stream->queued++;
}

static int enqueue(CUstream stream, struct work work) {
    NEEDS_CONTEXT;
    RESOLVE(stream);
    LOCKED;
    CUstream legacy = contexts[stream->context_id % MAX_DEVICES].legacy_stream;
    if (stream->is_blocking && legacy && legacy->first)
        append_work(stream, (struct work){WAIT_FOR_STREAM, .stream = legacy, .value = legacy->queued});
    return append_work(stream, work), 0;
}

int cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT;
    return *stream = create_stream(flags != STREAM_NON_BLOCKING), 0;
}

int cuStreamSynchronize(CUstream stream) {
    RESOLVE(stream);
    for (long count = stream->queued; !advance_stream(stream, count);) {
    }
    return 0;
}

int cuCtxSynchronize(void) { return cuStreamSynchronize(STREAM_LEGACY); }

int cuStreamQuery(CUstream stream) {
    FAIL_DURING_CAPTURE;
    FAIL_IF_REQUESTED;
    RESOLVE(stream);
    return advance_stream(stream, stream->queued) ? 0 : NOT_READY;
}

int cuStreamWaitValue32_v2(CUstream stream, volatile uint32_t *address, uint32_t value, unsigned flags) {
    return enqueue(stream, (struct work){WAIT, .flag = address, .value = value});
}

static size_t get_span_bytes(const struct row_copy *copy, const struct rows *side) {
    return (copy->height - 1) * side->pitch + copy->width;
}

static bool is_valid_side(const struct row_copy *copy, const struct rows *side) {
    const struct allocation *found = find_allocation(side->address);
    return found ? side->address + get_span_bytes(copy, side) <= found->end : is_pageable(side->address);
}

/* The driver no longer accesses pageable memory when it returns, but a copy from it to the device may be incomplete. */
static int enqueue_copy(CUstream stream, const struct row_copy *copy) {
    if (!copy->width || !copy->height) return 0;
    if (!is_valid_side(copy, &copy->from) || !is_valid_side(copy, &copy->to)) return INVALID_VALUE;
    struct work work = {COPY, .copy = *copy};
    bool is_from_pageable = is_pageable(copy->from.address), is_to_device = is_in_region(copy->to.address, 0);
    if (is_from_pageable && is_to_device) {
        work.copy.from =
            (struct rows){.address = work.snapshot = malloc(copy->width * copy->height), .pitch = copy->width};
        copy_rows(&(struct row_copy){copy->from, work.copy.from, copy->width, copy->height});
    }
    bool is_synchronous = is_pageable(copy->to.address) || (is_from_pageable && !is_to_device);
    return enqueue(stream, work) ?: is_synchronous ? cuStreamSynchronize(stream) : 0;
}

/* MOCK_REJECTS_2D_COPIES is `all`, or `device` for those within the device whose pitch is not from cuMemAllocPitch. */
int cuMemcpy2DAsync_v2(const struct row_copy *copy, CUstream stream) {
    enum { MEMORY_UNIFIED = 4, MAX_PITCH = INT32_MAX, PITCH_ALIGNMENT = 512 };
    cuda_mock_copy_count++;
    ASSERT(copy->from.memory_type == MEMORY_UNIFIED && copy->to.memory_type == MEMORY_UNIFIED);
    ASSERT(copy->width <= copy->from.pitch && copy->width <= copy->to.pitch);
    const char *rejected = getenv("MOCK_REJECTS_2D_COPIES") ?: "";
    bool is_misaligned = is_in_region(copy->from.address, 0) && is_in_region(copy->to.address, 0) &&
                         (copy->from.pitch | copy->to.pitch) % PITCH_ALIGNMENT;
    if (!strcmp(rejected, "all") || (!strcmp(rejected, "device") && is_misaligned)) return INVALID_VALUE;
    return copy->from.pitch > MAX_PITCH || copy->to.pitch > MAX_PITCH ? INVALID_VALUE : enqueue_copy(stream, copy);
}

static int enqueue_block(void *to, const void *from, size_t bytes, CUstream stream) {
    return enqueue_copy(stream, &(struct row_copy){{.address = (char *)from}, {.address = to}, bytes, 1});
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, CUstream stream) {
    FAIL_IF_REQUESTED;
    cuda_mock_copy_count++;
    return enqueue_block(to, from, bytes, stream);
}
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, CUstream stream) {
    return enqueue_block(to, from, bytes, stream);
}

/* Returns before a copy to the device is complete, unless the context or the allocation has SYNC_MEMOPS. */
int cuMemcpy(void *to, const void *from, size_t bytes) {
    int status = enqueue_block(to, from, bytes, STREAM_LEGACY);
    if (status || !bytes) return status;
    bool is_synchronous = !is_in_region(to, 0) || is_in_region(from, 2) || find_allocation(to)->has_sync_memops ||
                          stack[depth]->flags & CONTEXT_SYNC_MEMOPS;
    return is_synchronous ? cuStreamSynchronize(STREAM_LEGACY) : 0;
}

int cuPointerSetAttribute(const unsigned *value, int name, const char *address) {
    ASSERT(name == 6);
    struct allocation *found = find_allocation(address);
    return !found ? INVALID_VALUE : !found->context ? UNSUPPORTED : (found->has_sync_memops = *value, 0);
}

/* The copies of a batch have no order, so they run in reverse. */
int cuMemcpyBatchAsync(void **to, void **from, size_t *bytes, size_t count, const int *attributes,
                       size_t *attribute_indices, size_t attribute_count, size_t *failed, CUstream stream) {
    enum { IN_STREAM_ORDER = 1 };
    ASSERT(count && attribute_count == 1 && *attribute_indices == 0 && *attributes == IN_STREAM_ORDER &&
           stream > STREAM_LEGACY);
    cuda_mock_copy_count++;
    int status = getenv("MOCK_REJECTS_BATCHES") ? UNSUPPORTED : 0;
    for (size_t i = count; i-- && !status;) status = enqueue_block(to[i], from[i], bytes[i], stream), *failed = i;
    return status;
}

int cuEventCreate(struct event **event, unsigned flags) {
    NEEDS_CONTEXT;
    *event = calloc(1, sizeof **event);
    return (*event)->context_id = get_context_id(stack[depth]), 0;
}

int cuEventRecord(struct event *event, CUstream stream) {
    RESOLVE(stream);
    if (event->context_id != stream->context_id) return INVALID_HANDLE;
    LOCKED;
    return *event = (struct event){event->context_id, stream, stream->queued}, 0;
}

int cuEventQuery(struct event *event) {
    FAIL_DURING_CAPTURE;
    FAIL_IF_REQUESTED;
    if (!is_context_live(event->context_id)) return CONTEXT_IS_DESTROYED;
    if (!event->stream) return 0;
    bool is_complete = event->polled && advance_stream(event->stream, event->after);
    event->polled = true;
    return is_complete ? 0 : NOT_READY;
}

/* The rest is for UCX's CUDA transports and Open MPI's CUDA component, which then run on the mock. */
int cuPointerGetAttribute(void *value, int name, const char *address) {
    if (!find_allocation(address) || name == POINTER_POOL) return INVALID_VALUE;
    return cuPointerGetAttributes(1, &name, &value, address);
}

int cuMemGetAddressRange_v2(char **start, size_t *bytes, const char *address) {
    NEEDS_CONTEXT;
    const struct allocation *found = find_allocation(address);
    return found ? (*start = found->start, *bytes = found->end - found->start, 0) : NOT_FOUND;
}

/* UCX treats memory as host memory unless its device has a PCI bus id, which is attribute 33. */
int cuDeviceGetAttribute(int *value, int name, int device) { return *value = name == 33 ? 0xe0 + device : 0, 0; }
int cuDeviceGetUuid_v2(char uuid[16], int device) { return memset(uuid, device + 1, 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = REGION_BYTES, 0; }

/* clang-format off */
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemRelease) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuStreamIsCapturing)

#define FAILS(name) int name() { return UNSUPPORTED; }
FAILS(cuGetProcAddress_v2) FAILS(cuMemExportToShareableHandle)
FAILS(cuMemGetAllocationGranularity) FAILS(cuMemGetAllocationPropertiesFromHandle) FAILS(cuMemImportFromShareableHandle)
FAILS(cuMemPoolDestroy) FAILS(cuMemPoolExportPointer) FAILS(cuMemPoolExportToShareableHandle)
FAILS(cuMemPoolImportFromShareableHandle) FAILS(cuMemPoolImportPointer) FAILS(cuMemPoolSetAccess)
FAILS(cuMemRangeGetAttribute) FAILS(cuMemRetainAllocationHandle) FAILS(cuMemcpyHtoD_v2)
FAILS(cuStreamAddCallback) FAILS(nvmlErrorString) FAILS(cuDeviceCanAccessPeer) FAILS(cuDeviceGetPCIBusId)
FAILS(cuMemGetAccess) FAILS(cuMemPoolGetAccess)
