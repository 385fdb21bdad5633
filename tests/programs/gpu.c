/* Device buffers. The same program runs on a GPU and on the mock driver. */
#include "gpu.h"
#include <dlfcn.h>
#include <pthread.h>
#include <tandem.h>

CASE(messages) {
    static const enum memory_type PAIRS[][2] = {
        {DEVICE, DEVICE}, {DEVICE, HOST}, {HOST, DEVICE}, {MANAGED, POOL}, {POOL, MANAGED}};
    MPI_Datatype types[] = {NULL, MPI_INT, create_strided_type(2)};
    for (int pair = 0; pair < LENGTH(PAIRS); pair++)
        for (int variant = 0; variant < 8; variant++)
            FOR_COUNTS(n) {
                int send_stride = 1 + (variant & 1), receive_stride = 1 + (variant >> 1 & 1), to_self = variant >> 2;
                int to = to_self ? rank : next, from = to_self ? rank : previous;
                SET_STEP("pair %d, variant %d, %d ints", pair, variant, n);
                int *send_buffer = store_pattern(PAIRS[pair][0], 0, n, send_stride, rank);
                int *receive_buffer = store_untouched(PAIRS[pair][1], 1, (n + 9) * receive_stride);
                MPI_Status status;
                /* The receive buffer is longer than the message, and its tail must not be written. */
                MPI_Sendrecv(send_buffer, n, types[send_stride], to, n, receive_buffer, n + 9, types[receive_stride],
                             from, MPI_ANY_TAG, WORLD, &status);
                CHECK(get_count(&status, MPI_INT) == n && status.MPI_SOURCE == from && status.MPI_TAG == n);
                int *expected = fill_pattern(allocate_untouched((n + 9) * receive_stride), n, receive_stride, from);
                check_buffers_equal(receive_buffer, expected, (n + 9) * receive_stride), free(expected);
            }
    MPI_Type_free(&types[2]);
}

CASE(send_modes) {
    enum { ATTACHED = 8 << 20 };
    typeof(MPI_Isend) *starts[] = {MPI_Issend, MPI_Ibsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    void *attached = allocate_zeroed(ATTACHED);
    int detached;
    MPI_Buffer_attach(attached, ATTACHED);
    for (int mode = 0; mode < LENGTH(starts); mode++)
        FOR_COUNTS(n) {
            SET_STEP("mode %d, %d ints", mode, n);
            bool persistent = mode >= 2;
            MPI_Request requests[2];
            MPI_Message message;
            for (int round = 0; round < 2; round++) {
                int *send_buffer = store_pattern(DEVICE, 0, n, 1, rank + round),
                    *receive_buffer = store_untouched(DEVICE, 1, n);
                if (!persistent || !round) starts[mode](send_buffer, n, MPI_INT, next, 0, WORLD, &requests[0]);
                if (persistent && !round) MPI_Recv_init(receive_buffer, n, MPI_INT, previous, 0, WORLD, &requests[1]);
                if (persistent) MPI_Startall(2, requests);
                else MPI_Mprobe(previous, 0, WORLD, &message, MPI_STATUS_IGNORE), requests[1] = MPI_REQUEST_NULL;
                if (!persistent && round) MPI_Imrecv(receive_buffer, n, MPI_INT, &message, &requests[1]);
                if (!persistent && !round) MPI_Mrecv(receive_buffer, n, MPI_INT, &message, MPI_STATUS_IGNORE);
                MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
                CHECK_BUFFER_PATTERN(receive_buffer, n, 1, previous + round);
            }
            if (persistent) MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
            barrier();
        }
    MPI_Buffer_detach(&attached, &detached), free(attached);
}

#if OMPI_MAJOR_VERSION >= 5
#define ISENDRECV_REPLACE MPI_Isendrecv_replace
#else
#define ISENDRECV_REPLACE(buffer, count, type, to, send_tag, from, receive_tag, comm, request) \
    (*(request) = MPI_REQUEST_NULL,                                                            \
     MPI_Sendrecv_replace(buffer, count, type, to, send_tag, from, receive_tag, comm, MPI_STATUS_IGNORE))
#endif

CASE(replaced_buffers) {
    MPI_Datatype strided = create_strided_type(2);
    MPI_Request request;
    FOR_COUNTS(n) {
        SET_STEP("%d ints", n);
        int *buffer = store_pattern(DEVICE, 0, n, 2, rank);
        MPI_Sendrecv_replace(buffer, n, strided, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_BUFFER_PATTERN(buffer, n, 2, previous);
        ISENDRECV_REPLACE(buffer, n, strided, previous, 1, MPI_ANY_SOURCE, 1, WORLD, &request), wait_request(&request);
        CHECK_BUFFER_PATTERN(buffer, n, 2, rank);
        barrier();
    }
    MPI_Type_free(&strided);
}

/* Small blocking calls have fast paths that use no request. */
CASE(small_blocking_calls) {
    for (int round = 0; round < 400; round++) {
        int n = 1 + round % 25, *receive_buffer = store_untouched(round % 2 ? DEVICE : HOST, 1, n);
        MPI_Send(store_pattern(round / 2 % 2 ? DEVICE : HOST, 0, n, 1, rank + round), n, MPI_INT, next, 0, WORLD);
        MPI_Recv(receive_buffer, n, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_BUFFER_PATTERN(receive_buffer, n, 1, previous + round);
    }
}

/* Only on the mock, with no device visible. */
NAMED_CASE(no_pointer_queries) {
    long *query_count = dlsym(RTLD_DEFAULT, "cuda_mock_query_count"), before = *query_count;
    check_communicator(WORLD, 10), check_communicator(WORLD, 100000);
    CHECK_EQUAL(*query_count, before);
}

/* Only on the mock. A host buffer costs a driver query only when its page is first used. */
NAMED_CASE(host_buffers_are_queried_once) {
    enum { N = 100000 };
    long *query_count = dlsym(RTLD_DEFAULT, "cuda_mock_query_count"), initial_count = 0;
    int *send_buffer = allocate_pattern(N, 1, rank), *receive_buffer = allocate_untouched(N);
    MPI_Datatype strided = create_strided_type(2);
    MPI_Request request;
    for (int round = 0; round < 20; round++) {
        if (round == 1) initial_count = *query_count;
        for (int n = 1; n <= N; n *= 10) {
            MPI_Irecv(receive_buffer, n, MPI_INT, previous, 0, WORLD, &request);
            MPI_Send(send_buffer, n, MPI_INT, next, 0, WORLD), wait_request(&request);
            MPI_Sendrecv(send_buffer, n / 2, strided, next, 0, receive_buffer, n / 2, strided, previous, 0, WORLD,
                         MPI_STATUS_IGNORE);
            MPI_Allreduce(send_buffer, receive_buffer, n, MPI_INT, MPI_SUM, WORLD);
            /* An argument that is not significant must not be queried, because it may be a freed device pointer. */
            void *unmapped = (void *)((round + 1L) << 20);
            MPI_Reduce(send_buffer, rank ? unmapped : receive_buffer, n, MPI_INT, MPI_SUM, 0, WORLD);
            MPI_Ibcast(rank ? receive_buffer : send_buffer, n, MPI_INT, 0, WORLD, &request), wait_request(&request);
        }
    }
    /* Two of the pages may share a slot of the cache. */
    if (((uintptr_t)receive_buffer / 4096 - (uintptr_t)send_buffer / 4096) % 4096)
        CHECK_EQUAL(*query_count, initial_count);
    CHECK_PATTERN(rank ? receive_buffer : send_buffer, N, 1, 0), free(receive_buffer), free(send_buffer),
        MPI_Type_free(&strided);
}

/* A device-to-device cuMemcpy may return before it is complete, also before the first MPI call on the buffer. */
NAMED_CASE(send_after_memcpy) {
    int *send_buffer = store_untouched(DEVICE, 0, 100), *receive_buffer = allocate_untouched(100);
    for (int round = 0; round < 3; round++) {
        CUDA(cuMemcpy(send_buffer, store_pattern(DEVICE, 1, 100, 1, rank + round), 100 * sizeof(int)));
        MPI_Sendrecv(send_buffer, 100, MPI_INT, next, 0, receive_buffer, 100, MPI_INT, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, 100, 1, previous + round);
    }
    free(receive_buffer);
}

/* Returns a counter of the mock, or 0 on a GPU. */
static long get_mock_counter(const char *name) { return *(long *)(dlsym(RTLD_DEFAULT, name) ?: &(long){0}); }

static int *copy_to_device(int *array, long int_count) {
    void *buffer;
    CUDA(cuMemAlloc_v2(&buffer, (int_count + 1) * sizeof(int)));
    return copy_ints(buffer, array, int_count + 1), free(array), buffer;
}

/* Messages of three IPC fragments, which reuse the sender's two staging buffers. */
CASE(large_messages) {
    enum { N = 8500001 };
    MPI_Datatype types[] = {NULL, MPI_INT, create_strided_type(2)};
    for (int variant = 0; variant < 3; variant++) {
        SET_STEP("variant %d", variant);
        int send_stride = 1 + (variant == 1), receive_stride = 1 + (variant == 0), to_host = variant == 2;
        int *send_buffer = copy_to_device(allocate_pattern(N, send_stride, rank), N * send_stride);
        int *receive_buffer = allocate_untouched(N * receive_stride);
        if (!to_host) receive_buffer = copy_to_device(receive_buffer, N * receive_stride);
        MPI_Sendrecv(send_buffer, N, types[send_stride], next, 0, receive_buffer, N, types[receive_stride], previous, 0,
                     WORLD, MPI_STATUS_IGNORE);
        CHECK_BUFFER_PATTERN(receive_buffer, N, receive_stride, previous);
        CUDA(cuMemFree_v2(send_buffer));
        if (to_host) free(receive_buffer);
        else CUDA(cuMemFree_v2(receive_buffer));
    }
    MPI_Type_free(&types[2]);
}

/* Must be the first case. Large device messages and collectives, and posted receives, use no pinned memory. */
NAMED_CASE(no_host_staging) {
    enum { N = 300000 };
    int *send_buffer = store_pattern(DEVICE, 0, size * N, 1, rank), *receive_buffer = store_untouched(DEVICE, 1, N);
    MPI_Request request;
    MPI_Irecv(receive_buffer, N, MPI_INT, previous, 0, WORLD, &request);
    MPI_Send(send_buffer, N, MPI_INT, next, 0, WORLD), wait_request(&request);
    CHECK_BUFFER_PATTERN(receive_buffer, N, 1, previous);
    MPI_Ibcast(rank ? receive_buffer : send_buffer, N, MPI_INT, 0, WORLD, &request), wait_request(&request);
    if (rank) CHECK_BUFFER_PATTERN(receive_buffer, N, 1, 0);
    MPI_Scatter(send_buffer, N, MPI_INT, receive_buffer, N, MPI_INT, 0, WORLD);
    MPI_Gather(receive_buffer, N, MPI_INT, store_untouched(DEVICE, 2, size * N), N, MPI_INT, 0, WORLD);
    if (rank == 0) CHECK_BUFFER_PATTERN(slots[DEVICE][2], size * N, 1, 0);
    MPI_Allgather(send_buffer, N, MPI_INT, slots[DEVICE][2], N, MPI_INT, WORLD);
    MPI_Alltoall(send_buffer, N, MPI_INT, slots[DEVICE][2], N, MPI_INT, WORLD);
    CHECK_EQUAL(get_mock_counter("cuda_mock_pinned_bytes"), 0);
}

/* Sends `count` elements of `type` from the device to the host, and returns the number of driver copies. */
static long check_send_to_host(const int *on_device, const int *on_host, int count, MPI_Datatype type) {
    int bytes;
    MPI_Type_size(type, &bytes), bytes *= count;
    char *actual = allocate_zeroed(bytes), *expected = allocate_zeroed(bytes);
    long copy_count = -get_mock_counter("cuda_mock_copy_count");
    MPI_Sendrecv(on_device, count, type, next, 0, actual, bytes, MPI_BYTE, previous, 0, WORLD, MPI_STATUS_IGNORE);
    copy_count += get_mock_counter("cuda_mock_copy_count");
    MPI_Pack(on_host, count, type, expected, bytes, &(int){0}, WORLD);
    CHECK(memcmp(actual, expected, bytes) == 0);
    return free(actual), free(expected), copy_count;
}

/* Must be the first case. The pinned memory of a sender does not grow with its message, unless that is an unsorted list. */
NAMED_CASE(pipelined_staging) {
    enum { N = 8500001, BLOCK_INTS = 25, BLOCK_COUNT = N / 32 };
    int *on_host = allocate_pattern(N, 1, 0), *on_device = copy_to_device(allocate_pattern(N, 1, 0), N);
    int *displacements = allocate_untouched(BLOCK_COUNT);
    check_send_to_host(on_device, on_host, N, MPI_INT);
    for (int is_sorted = 1; is_sorted >= 0; is_sorted--) {
        MPI_Datatype type;
        for (long i = 0; i < BLOCK_COUNT; i++)
            displacements[i] = 32 * (is_sorted ? i : i * 100003 % BLOCK_COUNT) + i * i % 1009 % 7;
        MPI_Type_create_indexed_block(BLOCK_COUNT, BLOCK_INTS, displacements, MPI_INT, &type), MPI_Type_commit(&type);
        CHECK_AT_MOST(check_send_to_host(on_device, on_host, 1, type), is_sorted ? 64 : 1);
        if (is_sorted) CHECK_AT_MOST(get_mock_counter("cuda_mock_pinned_bytes"), 16 << 20);
        MPI_Type_free(&type);
    }
    free(on_host), free(displacements), CUDA(cuMemFree_v2(on_device));
}

CASE(cancelled_send) {
    FOR_COUNTS(n) {
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        MPI_Issend(store_pattern(DEVICE, 0, n, 1, rank), n, MPI_INT, next, 1, WORLD, &request);
        MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    barrier();
}

/* Blocks above the eager limit, on device memory in the ranks of the mask $DEVICE_RANKS. The barriers make the
 * communicator set up its faster paths. */
NAMED_CASE(large_collectives) {
    enum { N = 100000 };
    bool is_on_device = get_parameter("DEVICE_RANKS", -1) >> rank & 1;
    int *arrays[] = {allocate_pattern(N, 1, rank), allocate_untouched(size * N), allocate_untouched(size * N)};
    for (int i = 0; is_on_device && i < 3; i++) arrays[i] = copy_to_device(arrays[i], i ? size * N : N);
    for (int i = 0; i < 40; i++) barrier();
    MPI_Request request;
    /* Block r of the first result has the pattern of rank r, and each block of the second that of this rank. */
    MPI_Allgather(arrays[0], N, MPI_INT, arrays[1], N, MPI_INT, WORLD);
    MPI_Ialltoall(arrays[1], N, MPI_INT, arrays[2], N, MPI_INT, WORLD, &request), wait_request(&request);
    MPI_Scatter(arrays[2], N, MPI_INT, arrays[0], N, MPI_INT, size - 1, WORLD);
    MPI_Gather(arrays[0], N, MPI_INT, arrays[1], N, MPI_INT, 0, WORLD);
    MPI_Bcast(arrays[1], size * N, MPI_INT, 0, WORLD);
    MPI_Ibcast(arrays[1], size * N, MPI_INT, 1, WORLD, &request), wait_request(&request);
    int *result = is_on_device ? copy_to_host(arrays[1], size * N) : arrays[1];
    for (int i = 0; i < size * N; i++) CHECK_EQUAL(result[i], compute_pattern(size - 1, i % N));
}

/* Must be the first case. A device buffer is packed, unpacked and replaced without host memory. */
NAMED_CASE(packing_stays_on_device) {
    enum { N = 300000, BYTES = N * sizeof(int) };
    int *source = store_pattern(DEVICE, 0, N, 2, rank), *packed = store_untouched(DEVICE, 1, N);
    int *destination = store_untouched(DEVICE, 2, 2 * N), position = 0;
    MPI_Datatype strided = create_strided_type(2);
    MPI_Pack(source, N, strided, packed, BYTES, &position, WORLD);
    CHECK_BUFFER_PATTERN(packed, N, 1, rank);
    position = 0, MPI_Unpack(packed, BYTES, &position, destination, N, strided, WORLD);
    CHECK_BUFFER_PATTERN(destination, N, 2, rank);
    MPI_Sendrecv_replace(destination, N, strided, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_BUFFER_PATTERN(destination, N, 2, previous);
    CHECK_EQUAL(get_mock_counter("cuda_mock_pinned_bytes"), 0);
    MPI_Type_free(&strided);
}

/* Memory that was sent or received is released by cuMemFree, so no peer has cached a mapping of it. */
NAMED_CASE(freed_memory_is_released) {
    enum { N = 4 << 20 };
    size_t free_bytes[2], total_bytes;
    /* A round needs two staging buffers, unless its send ends before its receive is matched. Two open sends always do. */
    int *source = copy_to_device(allocate_pattern(N, 1, rank), N), *target = copy_to_device(allocate_untouched(N), N);
    MPI_Request sends[2];
    for (int i = 0; i < 2; i++) MPI_Isend(source, N, MPI_INT, next, 0, WORLD, &sends[i]);
    for (int i = 0; i < 2; i++) MPI_Recv(target, N, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    for (int round = 0; round < 2; round++) {
        int *send_buffer = copy_to_device(allocate_pattern(N, 1, rank), N);
        int *receive_buffer = copy_to_device(allocate_untouched(N), N);
        MPI_Sendrecv(send_buffer, N, MPI_INT, next, 0, receive_buffer, N, MPI_INT, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_BUFFER_PATTERN(receive_buffer, N, 1, previous);
        CUDA(cuMemFree_v2(send_buffer)), CUDA(cuMemFree_v2(receive_buffer));
        barrier(), CUDA(cuMemGetInfo_v2(&free_bytes[round], &total_bytes)), barrier();
    }
    CHECK_AT_MOST(free_bytes[0] - free_bytes[1], N * sizeof(int) - 1);
}

/* Only on the mock. A strided message needs few copies, whichever pitches the driver accepts within the device. */
NAMED_CASE(strided_message_needs_few_copies) {
    enum { N = 600000 };
    int *send_buffer = store_pattern(DEVICE, 0, N, 2, rank), *receive_buffer = store_untouched(DEVICE, 1, 3 * N);
    MPI_Datatype send_type = create_strided_type(2), receive_type = create_strided_type(3);
    long initial_count = get_mock_counter("cuda_mock_copy_count");
    MPI_Sendrecv(send_buffer, N, send_type, next, 0, receive_buffer, N, receive_type, previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
    CHECK_AT_MOST(get_mock_counter("cuda_mock_copy_count") - initial_count, 20);
    CHECK_BUFFER_PATTERN(receive_buffer, N, 3, previous);
    MPI_Type_free(&send_type), MPI_Type_free(&receive_type);
}

/* Rank 1 is outside MPI while host data reaches it, with and without a receive to device memory pending. */
NAMED_CASE(host_transfers_overlap) {
    enum { N = 1 << 20, HOST_TAG = 0, DEVICE_TAG = 1 };
    CHECK(size == 2);
    for (int has_device_request = 0; has_device_request < 2; has_device_request++) {
        int *host_buffer = rank ? allocate_untouched(2 * N) : allocate_pattern(N, 2, 5);
        int *device_buffer = rank ? store_untouched(DEVICE, 0, N) : store_pattern(DEVICE, 0, N, 1, 6);
        MPI_Datatype strided = create_strided_type(2);
        MPI_Request requests[3] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        const char *flag_name = has_device_request ? "sent_with_device_request" : "sent";
        if (rank == 1 && has_device_request) MPI_Irecv(device_buffer, N, MPI_INT, 0, DEVICE_TAG, WORLD, &requests[0]);
        if (rank == 1) MPI_Irecv(host_buffer, N, strided, 0, HOST_TAG, WORLD, &requests[1]);
        if (rank == 1) MPI_Irecv(NULL, 0, MPI_INT, 0, HOST_TAG, WORLD, &requests[2]);
        barrier();
        /* Rank 1's progress thread matches this message before the next. */
        if (rank == 0 && has_device_request) MPI_Isend(device_buffer, N, MPI_INT, 1, DEVICE_TAG, WORLD, &requests[0]);
        if (rank == 0) MPI_Ssend(host_buffer, N, strided, 1, HOST_TAG, WORLD);
        /* That send may complete before its last fragments are consumed. This one is matched after them. */
        if (rank == 0) MPI_Ssend(NULL, 0, MPI_INT, 1, HOST_TAG, WORLD), create_flag_file(flag_name);
        wait_for_flag_file(flag_name), MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK_PATTERN(host_buffer, N, 2, 5);
        if (has_device_request) CHECK_BUFFER_PATTERN(device_buffer, N, 1, 6);
        MPI_Type_free(&strided), free(host_buffer);
    }
}

/* Over TCP, a nonblocking send of host data above the eager limit completes before its receive is posted. */
NAMED_CASE(host_send_is_eager) {
    enum { N = 100000 };
    int *send_buffer = allocate_pattern(N, 1, rank), *receive_buffer = allocate_untouched(N);
    MPI_Request request;
    MPI_Isend(send_buffer, N, MPI_INT, next, 0, WORLD, &request), wait_request(&request);
    MPI_Recv(receive_buffer, N, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_PATTERN(receive_buffer, N, 1, previous), free(send_buffer), free(receive_buffer);
}

/* Must be the first case. Each synchronous send to this rank itself is staged until it is received. */
NAMED_CASE(pinned_memory_limit) {
    enum { N = SLOT_INTS - 1, MESSAGE_COUNT = 66 };
    int *send_buffer = store_pattern(DEVICE, 0, N, 1, rank), *receive_buffer = allocate_untouched(N);
    MPI_Request requests[MESSAGE_COUNT];
    for (int i = 0; i < MESSAGE_COUNT; i++) MPI_Issend(send_buffer, N, MPI_INT, rank, 0, WORLD, &requests[i]);
    for (int i = 0; i < MESSAGE_COUNT; i++) {
        MPI_Recv(fill_pattern(receive_buffer, N, 1, 99), N, MPI_INT, rank, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, N, 1, rank), wait_request(&requests[i]);
    }
    CHECK_AT_MOST(get_mock_counter("cuda_mock_pinned_bytes"), 512 << 20);
    free(receive_buffer);
}

/* Must be the first case, so that tandem allocates memory during the capture. */
NAMED_CASE(during_stream_capture) {
    enum { N = 300000, CAPTURE_MODE_GLOBAL = 0 };
    int *send_buffer = store_pattern(DEVICE, 0, N, 2, rank), *receive_buffer = store_untouched(DEVICE, 1, N);
    MPI_Datatype strided = create_strided_type(2);
    CUstream stream;
    void *graph;
    CUDA(cuStreamCreate(&stream, STREAM_NON_BLOCKING)), CUDA(cuStreamBeginCapture_v2(stream, CAPTURE_MODE_GLOBAL));
    for (int n = 3; n <= N; n *= 10)
        MPI_Sendrecv(send_buffer, n, strided, next, 0, receive_buffer, n, MPI_INT, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
    CUDA(cuStreamEndCapture(stream, &graph));
    CHECK_BUFFER_PATTERN(receive_buffer, N, 1, previous);
    MPI_Type_free(&strided);
}

NAMED_CASE(device_window) {
    enum { N = 1000 };
    int *source = store_pattern(DEVICE, 0, N, 1, rank), *result = store_untouched(DEVICE, 1, N);
    int *window_memory = store_untouched(DEVICE, 2, 2 * N);
    MPI_Datatype strided = create_strided_type(2);
    MPI_Win window;
    MPI_Win_create(window_memory, 2 * N * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window), MPI_Put(source, N, MPI_INT, next, 0, N, strided, window);
    MPI_Win_fence(0, window), MPI_Get(result, N, MPI_INT, next, 0, N, strided, window);
    MPI_Win_fence(0, window), MPI_Win_free(&window), MPI_Type_free(&strided);
    CHECK_BUFFER_PATTERN(window_memory, N, 2, previous);
    CHECK_BUFFER_PATTERN(result, N, 1, rank);
}

/* XOR with the same values restores a window, at this rank and at the next, in device and in allocated host memory. */
NAMED_CASE(device_accumulate) {
    enum { N = 200000 };
    int *source = store_pattern(DEVICE, 0, N, 1, 7);
    for (int i = 0; i < 4; i++) {
        int target = i % 2 ? next : rank, *result = store_untouched(DEVICE, 1, N),
            *memory = store_pattern(DEVICE, 2, N, 1, rank);
        MPI_Win window;
        if (i < 2) MPI_Win_create(memory, N * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
        else
            MPI_Win_allocate(N * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &memory, &window),
                fill_pattern(memory, N, 1, rank);
        MPI_Win_fence(0, window);
        for (int k = 0; k < 2; k++) MPI_Accumulate(source, N, MPI_INT, target, 0, N, MPI_INT, MPI_BXOR, window);
        MPI_Get_accumulate(source, N, MPI_INT, result, N, MPI_INT, target, 0, N, MPI_INT, MPI_REPLACE, window);
        MPI_Win_fence(0, window);
        CHECK_BUFFER_PATTERN(result, N, 1, target);
        MPI_Get(result, N, MPI_INT, target, 0, N, MPI_INT, window), MPI_Win_fence(0, window), MPI_Win_free(&window);
        CHECK_BUFFER_PATTERN(result, N, 1, 7);
    }
}

NAMED_CASE(allocate_slots) {
    for (int slot = 0; slot < SLOT_COUNT; slot++) store_untouched(DEVICE, slot, 1);
}

/* Only on the mock. Makes the driver functions in $FAILING fail, on rank $FAILING_RANK or on all. */
NAMED_CASE(inject_driver_failure) {
    if (getenv("FAILING") && rank == get_parameter("FAILING_RANK", rank))
        *(const char **)dlsym(RTLD_DEFAULT, "cuda_mock_failing_functions") = getenv("FAILING");
}

/* Only rank 0 needs a GPU. */
NAMED_CASE(only_rank_zero_has_gpu) {
    enum { N = 300000 };
    int *send_buffer = rank ? allocate_pattern(N, 1, rank) : store_pattern(DEVICE, 0, N, 1, rank);
    int *receive_buffer = rank ? allocate_untouched(N) : store_untouched(DEVICE, 1, N);
    MPI_Sendrecv(send_buffer, N, MPI_INT, next, 0, receive_buffer, N, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_PATTERN(rank ? receive_buffer : copy_to_host(receive_buffer, N), N, 1, previous);
}

/* Only on the mock. One rank's driver or UCX fails, and errors are not fatal. The other rank must not hang. */
NAMED_CASE(failing_transfer) {
    enum { N = 1 << 20 };
    int *send_buffer = store_pattern(getenv("FROM_HOST") ? HOST : DEVICE, 0, N, 1, rank),
        *receive_buffer = store_untouched(DEVICE, 1, N);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (get_parameter("STALL", 0)) check_communicator(WORLD, 1);
    inject_driver_failure();
    /* The other rank stops making progress, so the transfer stays pending like a copy on a failed device. */
    if (get_parameter("STALL", 0) && rank != get_parameter("FAILING_RANK", 0)) {
        MPI_Request request;
        if (rank == 0) MPI_Isend(send_buffer, N, MPI_INT, 1, 0, WORLD, &request);
        pause();
    }
    if (rank == 0) MPI_Send(send_buffer, N, MPI_INT, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(receive_buffer, N, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
}

CASE(blocking_buffered_send) {
    int attached_bytes = 4 << 20, *receive_buffer = allocate_untouched(300000);
    void *attached = allocate_zeroed(attached_bytes);
    MPI_Buffer_attach(attached, attached_bytes);
    MPI_Bsend(store_pattern(DEVICE, 0, 300000, 1, rank), 300000, MPI_INT, next, 0, WORLD);
    store_untouched(DEVICE, 0, 300000), barrier();
    MPI_Recv(receive_buffer, 300000, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_PATTERN(receive_buffer, 300000, 1, previous), free(receive_buffer);
    MPI_Buffer_detach(&attached, &attached_bytes), free(attached);
}

CASE(cancelled_and_truncated) {
    MPI_Comm comm = duplicate_comm(WORLD);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Request request;
    MPI_Status status;
    int cancelled, *receive_buffer = store_untouched(DEVICE, 1, 8);
    MPI_Irecv(receive_buffer, 8, MPI_INT, previous, 1, comm, &request);
    MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
    CHECK_BUFFER_PATTERN(receive_buffer, 0, 1, 0);
    for (enum memory_type memory = HOST; memory <= DEVICE; memory++)
        FOR_COUNTS(n) {
            SET_STEP("%d ints into memory %d", n, memory);
            MPI_Isend(store_pattern(DEVICE, 0, n + 50000, 1, rank), n + 50000, MPI_INT, next, 0, comm, &request);
            receive_buffer = store_untouched(memory, 1, n);
            CHECK_EQUAL(get_error_class(MPI_Recv(receive_buffer, n, MPI_INT, previous, 0, comm, MPI_STATUS_IGNORE)),
                        MPI_ERR_TRUNCATE);
            CHECK_BUFFER_PATTERN(receive_buffer, n, 1, previous);
            wait_request(&request);
        }
    MPI_Comm_free(&comm);
}

static unsigned random_below(unsigned limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

/* Returns a type whose blocks do not overlap. Its strides may be negative. */
static MPI_Datatype create_random_type(int depth) {
    static const int LENGTHS[] = {1, 2, 3, 4, 8, 16, 48, 512, 1000};
    MPI_Datatype type;
    if (!depth) return MPI_Type_contiguous(LENGTHS[random_below(LENGTH(LENGTHS))], MPI_BYTE, &type), type;
    MPI_Datatype inner = create_random_type(depth - 1);
    int count = 1 + random_below(7), lengths[8], displacements[8], len = 1 + random_below(2), kind = random_below(4);
    for (int i = 0, position = 0; i < count; i++) {
        lengths[i] = kind == 2 ? len : 1 + random_below(3);
        displacements[i] = position + random_below(3), position = displacements[i] + lengths[i];
    }
    if (kind < 2) MPI_Type_vector(count, len, (kind ? -1 : 1) * (len + 1 + (int)random_below(2)), inner, &type);
    else MPI_Type_indexed(count, lengths, displacements, inner, &type);
    return MPI_Type_free(&inner), type;
}

/* Open MPI's pack and unpack on host memory give the expected values. */
CASE(layouts) {
    for (int round = 0; round < 300; round++) {
        MPI_Datatype type = commit_type(create_random_type(1 + random_below(3)));
        MPI_Aint lower, extent;
        int bytes, position = 0, misalignment = random_below(4) ? 0 : random_below(16);
        MPI_Type_get_extent(type, &lower, &extent), MPI_Type_size(type, &bytes);
        int count = 1 + random_below(random_below(2) ? 3 : 1 + (1 << 19) / extent), total = count * bytes;
        long ints = count * extent / 4 + 8, shift = misalignment - lower;
        int partial_bytes = random_below(2) ? total : 1 + random_below(total);
        SET_STEP("round %d: %d of %d bytes in %d elements", round, partial_bytes, total, count);
        if (ints < SLOT_INTS) {
            int *source = allocate_pattern(ints, 1, previous), *packed = allocate_untouched(total / 4 + 1),
                *expected = allocate_untouched(ints);
            char *send_buffer = (char *)store_pattern(DEVICE, 0, ints, 1, rank),
                 *packed_buffer = (char *)store_untouched(DEVICE, 2, total / 4 + 1);
            MPI_Pack((char *)source + shift, count, type, packed, total, &position, WORLD);
            MPI_Sendrecv(send_buffer + shift, count, type, next, 0, packed_buffer, total, MPI_BYTE, previous, 0, WORLD,
                         MPI_STATUS_IGNORE);
            check_buffers_equal((int *)packed_buffer, packed, total / 4 + 1);

            /* A message that may end within a block, sent back. */
            char *receive_buffer = (char *)store_untouched(DEVICE, 1, ints), *expected_bytes = allocate_zeroed(total);
            fill_pattern(source, ints, 1, rank);
            position = 0, MPI_Pack((char *)expected + shift, count, type, expected_bytes, total, &position, WORLD);
            position = 0, MPI_Pack((char *)source + shift, count, type, packed, total, &position, WORLD);
            memcpy(expected_bytes, packed, partial_bytes);
            position = 0, MPI_Unpack(expected_bytes, total, &position, (char *)expected + shift, count, type, WORLD);
            MPI_Sendrecv(packed_buffer, partial_bytes, MPI_BYTE, previous, 0, receive_buffer + shift, count, type, next,
                         0, WORLD, MPI_STATUS_IGNORE);
            check_buffers_equal((int *)receive_buffer, expected, ints);
            free(source), free(packed), free(expected), free(expected_bytes);
        }
        MPI_Type_free(&type);
    }
}

/* MPI_Pack and MPI_Unpack between all memory types give the same bytes as on the host. */
CASE(packing) {
    for (int round = 0; round < 150; round++) {
        MPI_Datatype type = commit_type(create_random_type(1 + random_below(3)));
        MPI_Aint lower, extent;
        int bytes;
        MPI_Type_get_extent(type, &lower, &extent), MPI_Type_size(type, &bytes);
        int count = 1 + random_below(1 + (1 << 16) / extent), total = count * bytes, packed_ints = total / 4 + 1;
        enum memory_type typed_memory = random_below(POOL + 1), packed_memory = random_below(POOL + 1);
        long ints = count * extent / 4 + 8;
        SET_STEP("round %d: %d elements in memory %d, packed in %d", round, count, typed_memory, packed_memory);
        if (ints < SLOT_INTS) {
            int *sources[] = {allocate_pattern(ints, 1, round), store_pattern(typed_memory, 0, ints, 1, round)};
            int *packed[] = {allocate_untouched(packed_ints), store_untouched(packed_memory, 1, packed_ints)};
            int *results[] = {allocate_untouched(ints), store_untouched(typed_memory, 2, ints)};
            for (int i = 0; i < 2; i++) {
                MPI_Pack((char *)sources[i] - lower, count, type, packed[i], total, &(int){0}, WORLD);
                MPI_Unpack(packed[i], total, &(int){0}, (char *)results[i] - lower, count, type, WORLD);
            }
            check_buffers_equal(packed[1], packed[0], packed_ints), check_buffers_equal(results[1], results[0], ints);
            free(sources[0]), free(packed[0]), free(results[0]);
        }
        MPI_Type_free(&type);
    }
}

/* Sends from the device to the host and back. Returns the number of driver copies for each, on the mock. */
static void check_round_trip(MPI_Datatype type, int count, long copy_counts[2]) {
    long hardware_count = 0, *call_count = dlsym(RTLD_DEFAULT, "cuda_mock_copy_count") ?: &hardware_count,
         ints = SLOT_INTS - 1;
    int bytes, position = 0, *source = allocate_pattern(ints, 1, rank), *expected = allocate_untouched(ints);
    MPI_Type_commit(&type), MPI_Type_size(type, &bytes), bytes *= count;
    int *send_buffer = store_pattern(DEVICE, 0, ints, 1, rank), *receive_buffer = store_untouched(DEVICE, 1, ints),
        *packed_buffer = allocate_zeroed(bytes);
    copy_counts[0] = -*call_count;
    MPI_Sendrecv(send_buffer, count, type, next, 0, packed_buffer, bytes, MPI_BYTE, previous, 0, WORLD,
                 MPI_STATUS_IGNORE);
    copy_counts[0] += *call_count, copy_counts[1] = -*call_count;
    MPI_Sendrecv(packed_buffer, bytes, MPI_BYTE, previous, 0, receive_buffer, count, type, next, 0, WORLD,
                 MPI_STATUS_IGNORE);
    copy_counts[1] += *call_count;
    MPI_Pack(source, count, type, packed_buffer, bytes, &position, WORLD), position = 0;
    MPI_Unpack(packed_buffer, bytes, &position, expected, count, type, WORLD);
    /* Using the type on host memory must not translate it again. */
    MPI_Sendrecv(source, count, type, rank, 0, packed_buffer, bytes, MPI_BYTE, rank, 0, WORLD, MPI_STATUS_IGNORE);
    check_buffers_equal(receive_buffer, expected, ints), free(source), free(expected), free(packed_buffer),
        MPI_Type_free(&type);
}

CASE(many_small_blocks) {
    enum { N = 100000 };
    MPI_Datatype type, record;
    long copy_counts[2];
    int *lengths = allocate_untouched(N), *displacements = allocate_untouched(N);
    for (int i = 0, position = 0; i < N; i++)
        lengths[i] = 1 + random_below(2), displacements[i] = position + 1 + random_below(9),
        position = displacements[i] + 2;
    MPI_Type_indexed(N, lengths, displacements, MPI_INT, &type), check_round_trip(type, 1, copy_counts);
    CHECK_AT_MOST(copy_counts[0], 1);
    CHECK_AT_MOST(copy_counts[1], 1 + N / 1000);
    /* A few copies for each field, whether the count or the datatype repeats the record. */
    MPI_Type_indexed(3, (int[]){1, 3, 2}, (int[]){0, 2, 7}, MPI_INT, &record), record = resize_type(record, 0, 44);
    MPI_Type_contiguous(N, record, &type), check_round_trip(type, 1, copy_counts);
    CHECK_AT_MOST(copy_counts[0] + copy_counts[1], N / 500);
    check_round_trip(record, N, copy_counts);
    CHECK_AT_MOST(copy_counts[0] + copy_counts[1], N / 500);
    free(lengths), free(displacements);
}

CASE(absolute_addresses) {
    MPI_Datatype types[2];
    int *arrays[] = {store_pattern(DEVICE, 0, 3, 2, rank), store_untouched(DEVICE, 1, 6)};
    for (int i = 0; i < 2; i++) {
        MPI_Aint displacements[] = {(MPI_Aint)arrays[i], (MPI_Aint)(arrays[i] + 2), (MPI_Aint)(arrays[i] + 4)};
        MPI_Type_create_hindexed_block(3, 1, displacements, MPI_INT, &types[i]), MPI_Type_commit(&types[i]);
    }
    MPI_Sendrecv(MPI_BOTTOM, 1, types[0], next, 0, MPI_BOTTOM, 1, types[1], previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_BUFFER_PATTERN(arrays[1], 3, 2, previous);
    MPI_Type_free(&types[0]), MPI_Type_free(&types[1]);
}

/* Allocations at a constant stride, or with no gap between them, compile to one vector or one block. */
CASE(separate_allocations) {
    enum { ARRAY_COUNT = 3, ARRAY_INTS = 1024 };
    int *arrays[ARRAY_COUNT], *all_buffer = allocate_untouched(ARRAY_COUNT * ARRAY_INTS);
    for (int i = 0; i < ARRAY_COUNT; i++) CUDA(cuMemAlloc_v2((void **)&arrays[i], ARRAY_INTS * sizeof(int)));
    for (int n = ARRAY_INTS / 2; n <= ARRAY_INTS; n *= 2) {
        MPI_Datatype type;
        MPI_Aint displacements[ARRAY_COUNT];
        for (int i = 0; i < ARRAY_COUNT; i++) displacements[i] = (MPI_Aint)arrays[i];
        MPI_Type_create_hindexed_block(ARRAY_COUNT, n, displacements, MPI_INT, &type), MPI_Type_commit(&type);
        int *source = allocate_pattern(ARRAY_COUNT * n, 1, rank + n);
        MPI_Sendrecv(source, ARRAY_COUNT * n, MPI_INT, next, 0, MPI_BOTTOM, 1, type, previous, 0, WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < ARRAY_COUNT; i++) copy_ints(all_buffer + i * n, arrays[i], n);
        CHECK_PATTERN(all_buffer, ARRAY_COUNT * n, 1, previous + n);
        MPI_Sendrecv(MPI_BOTTOM, 1, type, previous, 0, all_buffer, ARRAY_COUNT * n, MPI_INT, next, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK_PATTERN(all_buffer, ARRAY_COUNT * n, 1, rank + n);
        MPI_Type_free(&type), free(source);
    }
    free(all_buffer);
}

enum mode { BLOCKING, NONBLOCKING, PERSISTENT };
enum { MAX_RANKS = 16, COLLECTIVE_COUNT = 21 };

static void add_strided(void *receive_buffer, void *inout, int *count, MPI_Datatype *type) {
    for (int i = 0; i < *count; i++) ((int *)inout)[2 * i] += ((int *)receive_buffer)[2 * i];
}

static struct {
    MPI_Comm line, inter;
    MPI_Datatype type;
    MPI_Op op;
    int n, stride;
    bool in_place;
} parameters;

static void run_collective(int which, enum mode mode, void *send_buffer, void *receive_buffer) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Datatype t = parameters.type, types[MAX_RANKS];
    MPI_Op op = parameters.op;
    int n = parameters.n, root = size - 1, equal_counts[MAX_RANKS], variable_counts[MAX_RANKS],
        displacements[MAX_RANKS], bytes[MAX_RANKS];
    for (int r = 0; r < MAX_RANKS; r++) {
        types[r] = t, equal_counts[r] = n, variable_counts[r] = r == 1 ? 0 : n - r % 2;
        displacements[r] = (MAX(size, 2) - 1 - r) * (n + 1),
        bytes[r] = displacements[r] * parameters.stride * sizeof(int);
    }
    void *all_buffer = parameters.in_place ? MPI_IN_PLACE : send_buffer,
         *root_send_buffer = rank == root ? all_buffer : send_buffer;
    void *scattered = parameters.in_place && rank == root ? MPI_IN_PLACE : receive_buffer;
    /* Even and odd ranks are the two groups. */
    int intercomm_root = rank == 0 ? MPI_ROOT : rank % 2 ? 0 : MPI_PROC_NULL;
#define RUN(Name, name, ...)                                                         \
    mode == BLOCKING      ? MPI_##Name(__VA_ARGS__)                                  \
    : mode == NONBLOCKING ? MPI_I##name(__VA_ARGS__, &request)                       \
                          : MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, &request); \
    break
    switch (which) {
    case 0: RUN(Bcast, bcast, receive_buffer, n, t, root, WORLD);
    case 1: RUN(Gather, gather, root_send_buffer, n, t, receive_buffer, n, t, root, WORLD);
    case 2:
        RUN(Gatherv, gatherv, root_send_buffer, variable_counts[rank], t, receive_buffer, variable_counts,
            displacements, t, root, WORLD);
    case 3: RUN(Scatter, scatter, send_buffer, n, t, scattered, n, t, root, WORLD);
    case 4:
        RUN(Scatterv, scatterv, send_buffer, variable_counts, displacements, t, scattered, variable_counts[rank], t,
            root, WORLD);
    case 5: RUN(Allgather, allgather, all_buffer, n, t, receive_buffer, n, t, WORLD);
    case 6:
        RUN(Allgatherv, allgatherv, all_buffer, variable_counts[rank], t, receive_buffer, variable_counts,
            displacements, t, WORLD);
    case 7: RUN(Alltoall, alltoall, all_buffer, n, t, receive_buffer, n, t, WORLD);
    case 8:
        RUN(Alltoallw, alltoallw, all_buffer, equal_counts, bytes, types, receive_buffer, equal_counts, bytes, types,
            WORLD);
    case 9: RUN(Reduce, reduce, root_send_buffer, receive_buffer, n, t, op, root, WORLD);
    case 10: RUN(Allreduce, allreduce, all_buffer, receive_buffer, n, t, op, WORLD);
    case 11: RUN(Scan, scan, all_buffer, receive_buffer, n, t, op, WORLD);
    case 12: RUN(Exscan, exscan, all_buffer, receive_buffer, n, t, op, WORLD);
    case 13: RUN(Neighbor_allgather, neighbor_allgather, send_buffer, n, t, receive_buffer, n, t, parameters.line);
    case 14:
        RUN(Neighbor_alltoallv, neighbor_alltoallv, send_buffer, equal_counts, displacements, t, receive_buffer,
            equal_counts, displacements, t, parameters.line);
    case 15: RUN(Bcast, bcast, receive_buffer, n, t, intercomm_root, parameters.inter);
    case 16: RUN(Allgather, allgather, send_buffer, n, t, receive_buffer, n, t, parameters.inter);
    case 17: RUN(Reduce, reduce, send_buffer, receive_buffer, n, t, op, intercomm_root, parameters.inter);
    case 18: RUN(Allreduce, allreduce, send_buffer, receive_buffer, n, t, op, parameters.inter);
    case 19: RUN(Reduce_scatter, reduce_scatter, all_buffer, receive_buffer, variable_counts, t, op, WORLD);
    case 20: RUN(Reduce_scatter_block, reduce_scatter_block, all_buffer, receive_buffer, n, t, op, WORLD);
    }
    if (mode == PERSISTENT) MPI_Start(&request);
    wait_request(&request);
    if (mode == PERSISTENT) MPI_Request_free(&request);
}

/* Each collective must give the same result as on host memory, including every gap and unused block. */
CASE(collectives) {
    static const int SIZES[] = {2, 1001, 100001};
    MPI_Comm half;
    MPI_Op user_op;
    MPI_Datatype strided = create_strided_type(2);
    CHECK(size >= 2 && size <= MAX_RANKS);
    MPI_Cart_create(WORLD, 1, &size, (int[]){0}, 0, &parameters.line);
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &parameters.inter);
    MPI_Op_create(add_strided, true, &user_op);
    for (int which = 0; which < COLLECTIVE_COUNT; which++)
        for (int variant = 0; variant < 4 * LENGTH(SIZES); variant++) {
            parameters.stride = 1 + variant % 2, parameters.in_place = variant / 2 % 2,
            parameters.n = SIZES[variant / 4];
            parameters.type = parameters.stride == 1 ? MPI_INT : strided,
            parameters.op = parameters.stride == 1 ? MPI_SUM : user_op;
            long ints = size * (parameters.n + 1) * parameters.stride;
            int *source = allocate_pattern(ints, 1, rank), *expected = allocate_pattern(ints, 1, 100 + rank);
            run_collective(which, BLOCKING, source, expected);
            for (enum mode mode = BLOCKING; mode <= PERSISTENT; mode++) {
                int mix = (mode + variant + which) % 3;
                SET_STEP("collective %d, variant %d, mode %d, mix %d", which, variant, mode, mix);
                int *send_buffer = store_pattern(mix == 0 || rank % 2 ? DEVICE : HOST, 0, ints, 1, rank);
                int *receive_buffer =
                    store_pattern(mix == 0 || rank % 2 == mix % 2 ? DEVICE : HOST, 1, ints, 1, 100 + rank);
                run_collective(which, mode, send_buffer, receive_buffer);
                /* An in-place reduce-scatter leaves the rest of its input undefined. */
                if (which >= 19 && parameters.in_place) {
                    long local_ints = (which == 20 ? parameters.n
                                       : rank == 1 ? 0
                                                   : parameters.n - rank % 2) *
                                      parameters.stride;
                    copy_ints(expected + local_ints, receive_buffer + local_ints, ints - local_ints);
                }
                check_buffers_equal(receive_buffer, expected, ints), check_buffers_equal(send_buffer, source, ints);
            }
            free(source), free(expected);
        }
    MPI_Op_free(&user_op), MPI_Type_free(&strided);
    MPI_Comm_free(&parameters.line), MPI_Comm_free(&parameters.inter), MPI_Comm_free(&half);
}

CASE(local_reductions) {
    enum { N = 1000 };
    int *sums = store_pattern(DEVICE, 0, N, 1, rank), *self_sums = store_untouched(DEVICE, 2, N),
        *expected = allocate_pattern(N, 1, rank);
    MPI_Reduce_local(store_pattern(DEVICE, 1, N, 1, 9), sums, N, MPI_INT, MPI_SUM);
    MPI_Allreduce(sums, self_sums, N, MPI_INT, MPI_SUM, MPI_COMM_SELF);
    for (int i = 0; i < N; i++) expected[i] += compute_pattern(9, i);
    check_buffers_equal(sums, expected, N), check_buffers_equal(self_sums, expected, N), free(expected);
}

/* A blocked stream waits until the program increments this counter. */
static volatile uint32_t *unblock_count;

static void enqueue_blocked_copy(CUstream stream, int *to, const int *from, long n) {
    if (!unblock_count)
        CUDA(cuMemHostAlloc((void **)&unblock_count, sizeof *unblock_count, HOST_PORTABLE_AND_MAPPED)),
            *unblock_count = 0;
    CUDA(cuStreamWaitValue32_v2(stream, unblock_count, *unblock_count + 1, WAIT_UNTIL_AT_LEAST));
    CUDA(cuMemcpyAsync(to, from, n * sizeof(int), stream));
}

static void unblock_stream(CUstream stream) { ++*unblock_count, CUDA(cuStreamSynchronize(stream)); }

static void check_pending(MPI_Request *request) {
    for (double end = MPI_Wtime() + 0.02; MPI_Wtime() < end;) CHECK(!is_complete(request));
}

static void *unblock_after_delay(void *unused) { return usleep(20000), ++*unblock_count, NULL; }

/* The calls that block on the device read what `stream` writes. */
static void check_blocking_calls_wait_for_stream(CUstream stream) {
    enum { N = 1000, BYTES = N * sizeof(int), PACK = 0, UNPACK, REPLACE, PUT, GET_FROM_DEVICE_WINDOW, CALL_COUNT };
    int *new_values = store_pattern(DEVICE, 2, N, 1, rank);
    for (int call = PACK; call < CALL_COUNT; call++) {
        SET_STEP("call %d", call);
        int *source = store_pattern(DEVICE, 0, N, 1, 50), *result = store_untouched(DEVICE, 1, N);
        MPI_Win window;
        MPI_Request request;
        pthread_t thread;
        MPI_Win_create(call == PUT ? result : source, BYTES, sizeof(int), MPI_INFO_NULL, WORLD, &window);
        enqueue_blocked_copy(stream, source, new_values, N), pthread_create(&thread, NULL, unblock_after_delay, NULL);
        MPI_Win_fence(0, window);
        if (call == PACK) MPI_Pack(source, N, MPI_INT, result, BYTES, &(int){0}, WORLD);
        if (call == UNPACK) MPI_Unpack(source, BYTES, &(int){0}, result, N, MPI_INT, WORLD);
        if (call == REPLACE)
            ISENDRECV_REPLACE(result = source, N, MPI_INT, next, 0, previous, 0, WORLD, &request),
                wait_request(&request);
        if (call == PUT) MPI_Put(source, N, MPI_INT, next, 0, N, MPI_INT, window);
        if (call == GET_FROM_DEVICE_WINDOW) MPI_Get(result, N, MPI_INT, previous, 0, N, MPI_INT, window);
        MPI_Win_fence(0, window), MPI_Win_free(&window), pthread_join(thread, NULL);
        CHECK_BUFFER_PATTERN(result, N, 1, call < REPLACE ? rank : previous);
    }
}

/* Nonblocking calls return while `stream` is blocked, complete after it, and keep their order. */
static void check_waits_for_stream(CUstream stream) {
    for (long n = 5; n < 1000000; n *= 300) {
        SET_STEP("%ld ints", n);
        MPI_Request requests[3];
        int *send_buffer = store_pattern(DEVICE, 0, n, 1, 50), *receive_buffer = store_untouched(DEVICE, 1, n),
            *second_message = allocate_pattern(1, 1, 7);
        int *new_values = store_pattern(DEVICE, 2, n, 1, rank), *first = allocate_untouched(n),
            *second = allocate_untouched(1);
        enqueue_blocked_copy(stream, send_buffer, new_values, n);
        MPI_Isend(send_buffer, n, MPI_INT, next, 0, WORLD, &requests[0]);
        MPI_Isend(second_message, 1, MPI_INT, next, 0, WORLD, &requests[1]);
        MPI_Irecv(first, n, MPI_INT, previous, 0, WORLD, &requests[2]);
        check_pending(&requests[0]), unblock_stream(stream);
        MPI_Recv(second, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        CHECK_PATTERN(first, n, 1, previous), CHECK_PATTERN(second, 1, 1, 7);

        /* A buffered send completes when its data has been copied, although no receive is posted. */
        int attached_bytes = n * sizeof(int) + MPI_BSEND_OVERHEAD;
        void *attached = allocate_zeroed(attached_bytes);
        MPI_Buffer_attach(attached, attached_bytes);
        enqueue_blocked_copy(stream, store_untouched(DEVICE, 0, n), new_values, n);
        MPI_Ibsend(send_buffer, n, MPI_INT, next, 0, WORLD, &requests[0]);
        check_pending(&requests[0]), unblock_stream(stream), wait_request(&requests[0]);
        store_untouched(DEVICE, 0, n), barrier();
        MPI_Recv(fill_pattern(first, n, 1, 60), n, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(first, n, 1, previous);
        MPI_Buffer_detach(&attached, &attached_bytes), free(attached), copy_ints(send_buffer, new_values, n);

        /* A receive does not overwrite what the stream has yet to read. */
        int *saved = store_untouched(DEVICE, 3, n);
        enqueue_blocked_copy(stream, saved, send_buffer, n);
        MPI_Irecv(send_buffer, n, MPI_INT, previous, 0, WORLD, &requests[0]);
        MPI_Send(first, n, MPI_INT, next, 0, WORLD);
        check_pending(&requests[0]), unblock_stream(stream), wait_request(&requests[0]);
        CHECK_BUFFER_PATTERN(saved, n, 1, rank);
        CHECK_BUFFER_PATTERN(send_buffer, n, 1, (previous + size - 1) % size);

        /* Only rank 0 has to wait, and its next collective must not overtake. */
        MPI_Comm ring;
        int neighbors[2], *pair = store_untouched(HOST, 0, 2 * n);
        MPI_Cart_create(WORLD, 1, &size, (int[]){1}, 0, &ring);
        if (rank == 0) enqueue_blocked_copy(stream, receive_buffer, new_values, n);
        MPI_Ineighbor_allgather(rank == 0 ? receive_buffer : fill_pattern(first, n, 1, rank), n, MPI_INT, pair, n,
                                MPI_INT, ring, &requests[0]);
        MPI_Ineighbor_allgather(&rank, 1, MPI_INT, neighbors, 1, MPI_INT, ring, &requests[1]);
        if (rank == 0) check_pending(&requests[0]), unblock_stream(stream);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK_PATTERN(pair + n, n, 1, next), CHECK(neighbors[0] == previous && neighbors[1] == next);
        MPI_Comm_free(&ring), free(first), free(second), free(second_message);
    }
    check_blocking_calls_wait_for_stream(stream);
}

/* A send completes, with the old values, while `stream` has yet to write the new ones. */
static void check_ignores_stream(CUstream stream, void *(*send)(void *)) {
    int *send_buffer = store_pattern(DEVICE, 0, 100, 1, 50), *new_values = store_pattern(DEVICE, 2, 100, 1, rank),
        *receive_buffer = allocate_untouched(100);
    MPI_Request request;
    MPI_Irecv(receive_buffer, 100, MPI_INT, previous, 0, WORLD, &request);
    enqueue_blocked_copy(stream, send_buffer, new_values, 100);
    send(send_buffer), wait_request(&request), unblock_stream(stream);
    CHECK_PATTERN(receive_buffer, 100, 1, 50), free(receive_buffer);
}

static void *send_on_this_thread(void *send_buffer) {
    return MPI_Send(send_buffer, 100, MPI_INT, next, 0, WORLD), NULL;
}

/* The thread has no current context. */
static void *send_on_another_thread(void *send_buffer) {
    pthread_t thread;
    pthread_create(&thread, NULL, send_on_this_thread, send_buffer), pthread_join(thread, NULL);
    return NULL;
}

NAMED_CASE(stream_ready) {
    check_ignores_stream(STREAM_LEGACY, send_on_this_thread),
        check_ignores_stream(STREAM_PER_THREAD, send_on_this_thread);
}
NAMED_CASE(stream_legacy) { check_waits_for_stream(STREAM_LEGACY); }
NAMED_CASE(stream_per_thread) { check_waits_for_stream(STREAM_PER_THREAD); }
/* The race that the manual shows. */
NAMED_CASE(stream_of_another_thread) { check_ignores_stream(STREAM_PER_THREAD, send_on_another_thread); }

static tandem_table get_world_table(void) {
    tandem_table table = {.struct_size = sizeof table};
    tandem_mpi_table_fn fill_table = dlsym(RTLD_DEFAULT, "tandem_mpi_table");
    CHECK(fill_table && fill_table(WORLD, &table) == TANDEM_OK);
    return table;
}

CASE(stream_given) {
    tandem_table table = get_world_table();
    CUstream stream;
    CUDA(cuStreamCreate(&stream, STREAM_NON_BLOCKING));
    table.set_stream(stream), check_waits_for_stream(stream);
    table.unset_stream(), check_ignores_stream(stream, send_on_this_thread);
}

CASE(table_on_device) {
    enum { N = 1000, BYTES = N * sizeof(int) };
    tandem_table t = get_world_table();
    MPI_Datatype type = create_strided_type(2);
    tandem_conversion conversion = {.struct_size = sizeof conversion};
    int *strided = store_pattern(DEVICE, 0, N, 2, rank), *packed_buffer = store_untouched(DEVICE, 1, N),
        *sums = allocate_pattern(N, 1, rank);
    CHECK_EQUAL(t.convert(t.group, type, &conversion), TANDEM_OK);
    tandem_range from = {sizeof from, conversion.layout, strided, N, 0}, to = from;
    CHECK_EQUAL(t.pack(&from, packed_buffer, BYTES), TANDEM_OK);
    CHECK_BUFFER_PATTERN(packed_buffer, N, 1, rank);
    to.base = store_untouched(DEVICE, 2, 2 * N);
    CHECK_EQUAL(t.unpack(&to, sums, BYTES), TANDEM_OK);
    CHECK_BUFFER_PATTERN(to.base, N, 2, rank);
    CHECK_EQUAL(t.reduce(t.group, MPI_SUM, MPI_INT, sums, packed_buffer, N), TANDEM_OK);
    for (int i = 0; i < N; i++) sums[i] *= 2;
    check_buffers_equal(packed_buffer, sums, N), free(sums), MPI_Type_free(&type);
}

static void *exchange_buffers(void *arrays) {
    int **pair = arrays;
    MPI_Sendrecv(pair[0], 300000, MPI_INT, next, 0, pair[1], 300000, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    return NULL;
}

CASE(thread_without_context) {
    pthread_t thread;
    int *arrays[] = {store_pattern(DEVICE, 0, 300000, 1, rank), store_untouched(DEVICE, 1, 300000)};
    pthread_create(&thread, NULL, exchange_buffers, arrays), pthread_join(thread, NULL);
    CHECK_BUFFER_PATTERN(arrays[1], 300000, 1, previous);
}

/* Many programs reset the device before MPI_Finalize, and some use it again. */
NAMED_CASE(reset) {
    CUcontext context;
    int device;
    CUDA(cuCtxGetDevice(&device)), CUDA(cuDevicePrimaryCtxReset_v2(device));
    CUDA(cuDevicePrimaryCtxRetain(&context, device)), CUDA(cuCtxSetCurrent(context));
    copy_stream = NULL, memset(slots[DEVICE], 0, POOL * sizeof *slots);
}

static int get_device_count(void) {
    int count;
    return CUDA(cuDeviceGetCount(&count)), count;
}

/* Checks that only `expected` has a context, which is current. */
static void check_context_on(int expected) {
    unsigned flags;
    int active, device;
    for (int ordinal = 0; ordinal < get_device_count(); ordinal++)
        CUDA(cuDevicePrimaryCtxGetState(ordinal, &flags, &active)), CHECK(!!active == (ordinal == expected));
    if (expected >= 0) CUDA(cuCtxGetDevice(&device)), CHECK(device == expected);
}

NAMED_CASE(context_by_rank) { check_context_on(rank % get_device_count()); }
NAMED_CASE(context_kept) { check_context_on(get_device_count() - 1); }
NAMED_CASE(no_context) { CUDA(cuInit(0)), check_context_on(-1); }

NAMED_CASE(create_context) {
    CUcontext context;
    CUDA(cuInit(0)), CUDA(cuDevicePrimaryCtxRetain(&context, get_device_count() - 1)), CUDA(cuCtxSetCurrent(context));
}

int main(int argc, char **argv) {
    if (get_parameter("CONTEXT_FIRST", 0)) create_context();
    return run_in_world(argc, argv, MPI_THREAD_SERIALIZED);
}
