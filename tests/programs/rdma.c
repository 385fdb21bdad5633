/* Memory registration on an RDMA device. The ranks must be on different hosts of the Soft-RoCE guest. */
#include "check.h"
#include <malloc.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

/* BUFFER_BYTES is above the rendezvous threshold, so the device accesses the user's buffer directly. */
enum { PAGE_BYTES = 4096, BUFFER_BYTES = 1 << 20, ELEMENT_COUNT = BUFFER_BYTES / sizeof(int), ROUND_COUNT = 3 };

static int get_value(int source, int round, long index) { return (source * 16 + round + 1) << 24 | index; }

static void fill_values(int *buffer, long count, int source, int round) {
    for (long i = 0; i < count; i++) buffer[i] = get_value(source, round, i);
}

static void assert_values(const int *buffer, long count, int source, int round) {
    for (long i = 0; i < count; i++)
        if (buffer[i] != get_value(source, round, i))
            FAIL("round %d, index %ld of %ld: actual %#x, expected %#x", round, i, count, buffer[i],
                 get_value(source, round, i));
}

static void *map_anonymous(void *fixed_address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (fixed_address ? MAP_FIXED : 0);
    void *address = mmap(fixed_address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(address != MAP_FAILED);
    return address;
}

/* Maps new pages with a raw system call. It bypasses the memory hooks, so only the preceding release can have
 * invalidated the registration. */
static void map_without_hooks(void *address, size_t bytes) {
    long result;
    register long flags __asm__("r10") = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    register long descriptor __asm__("r8") = -1, offset __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "0"(SYS_mmap), "D"(address), "S"(bytes), "d"(PROT_READ | PROT_WRITE), "r"(flags),
                       "r"(descriptor), "r"(offset)
                     : "rcx", "r11", "memory");
    CHECK_EQUAL(result, (long)address);
}

static long read_sent_packet_count(void) {
    long count;
    FILE *file = fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts", "r");
    CHECK(file && fscanf(file, "%ld", &count) == 1);
    fclose(file);
    return count;
}

/* Checks that the device has sent enough packets for `bytes` since `initial_count`. RoCE's largest MTU is 4096. */
static void assert_sent_over_rdma(long initial_count, long bytes) {
    CHECK(read_sent_packet_count() - initial_count >= bytes / 4096);
}

/* Sends from the first half of `region` and receives into the second. With a stale registration, the device would
 * read and write the pages of the previous round. */
static void exchange_values(int *region, int round) {
    int *send_buffer = region, *receive_buffer = region + ELEMENT_COUNT;
    fill_values(send_buffer, ELEMENT_COUNT, rank, round);
    long initial_count = read_sent_packet_count();
    barrier();
    MPI_Sendrecv(send_buffer, ELEMENT_COUNT, MPI_INT, next, 0, receive_buffer, ELEMENT_COUNT, MPI_INT,
                 previous, 0, WORLD, MPI_STATUS_IGNORE);
    assert_values(receive_buffer, ELEMENT_COUNT, previous, round);
    assert_sent_over_rdma(initial_count, BUFFER_BYTES);
}

/* Between rounds, `replace_pages` maps new physical pages at the addresses of `region`. */
static void test_invalidation(int *region, void (*replace_pages)(void *region, size_t bytes)) {
    for (int round = 0; round < ROUND_COUNT; round++) {
        if (round > 0) replace_pages(region, 2 * BUFFER_BYTES);
        exchange_values(region, round);
    }
}

static void replace_by_munmap(void *region, size_t bytes) {
    CHECK_EQUAL(munmap(region, bytes), 0);
    map_without_hooks(region, bytes);
}
CASE(munmap_invalidates_registration) { test_invalidation(map_anonymous(NULL, 2 * BUFFER_BYTES), replace_by_munmap); }

static void replace_by_madvise(void *region, size_t bytes) { CHECK_EQUAL(madvise(region, bytes, MADV_DONTNEED), 0); }
CASE(madvise_invalidates_registration) { test_invalidation(map_anonymous(NULL, 2 * BUFFER_BYTES), replace_by_madvise); }

static void replace_by_mremap(void *region, size_t bytes) {
    void *destination = map_anonymous(NULL, bytes);
    CHECK(mremap(region, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, destination) == destination);
    map_without_hooks(region, bytes);
}
CASE(mremap_invalidates_registration) { test_invalidation(map_anonymous(NULL, 2 * BUFFER_BYTES), replace_by_mremap); }

static void replace_by_fixed_mmap(void *region, size_t bytes) { map_anonymous(region, bytes); }
CASE(fixed_mmap_invalidates_registration) {
    test_invalidation(map_anonymous(NULL, 2 * BUFFER_BYTES), replace_by_fixed_mmap);
}

static void *attach_new_segment(void *address, size_t bytes) {
    int segment_id = shmget(IPC_PRIVATE, bytes, 0600);
    void *segment = shmat(segment_id, address, 0);
    CHECK(segment != (void *)-1);
    shmctl(segment_id, IPC_RMID, NULL);
    return segment;
}
static void replace_by_shmdt(void *region, size_t bytes) {
    CHECK_EQUAL(shmdt(region), 0);
    attach_new_segment(region, bytes);
}
CASE(shmdt_invalidates_registration) {
    test_invalidation(attach_new_segment(NULL, 2 * BUFFER_BYTES), replace_by_shmdt);
}

/* glibc releases the block by its internal calls: munmap for a block above M_MMAP_THRESHOLD, else brk or madvise. */
static void test_free(int mmap_threshold) {
    mallopt(M_MMAP_THRESHOLD, mmap_threshold);
    for (int round = 0; round < ROUND_COUNT; round++) {
        int *region = malloc(2 * BUFFER_BYTES);
        exchange_values(region, round);
        free(region);
        malloc_trim(0);
    }
}
CASE(free_of_heap_block_invalidates_registration) { test_free(16 * BUFFER_BYTES); }
CASE(free_of_mapped_block_invalidates_registration) { test_free(BUFFER_BYTES); }

static void replace_by_brk(void *region, size_t bytes) {
    CHECK(sbrk(0) == (char *)region + bytes);
    CHECK(brk(region) == 0 && sbrk(bytes) == region);
}
CASE(brk_invalidates_registration) {
    /* Keeps malloc from moving the program break: it gets free heap space now, and never trims it. */
    mallopt(M_MMAP_THRESHOLD, 32 * BUFFER_BYTES), mallopt(M_TRIM_THRESHOLD, -1);
    void *volatile reserve = malloc(16 * BUFFER_BYTES);
    free(reserve);
    sbrk(-(uintptr_t)sbrk(0) % PAGE_BYTES);
    test_invalidation(sbrk(2 * BUFFER_BYTES), replace_by_brk);
}

typedef enum { PAGES_UNTOUCHED, PAGES_READ_ONLY, SECRET_PAGE_AT_SENDER, SECRET_PAGE_AT_RECEIVER } PageType;

/* The kernel does not pin a memfd_secret page, so a buffer that contains one cannot be registered. */
static void map_secret_page(void *address) {
    int descriptor = syscall(SYS_memfd_secret, 0);
    CHECK(descriptor >= 0 && ftruncate(descriptor, PAGE_BYTES) == 0);
    CHECK(mmap(address, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == address);
    close(descriptor);
}

/* Transfers a buffer from rank 0 to every other rank, with messages or with a broadcast. */
static void transfer_pages(PageType type, long bytes, bool use_bcast) {
    long count = bytes / sizeof(int);
    int *buffer = map_anonymous(NULL, bytes);
    if (type == (rank == 0 ? SECRET_PAGE_AT_SENDER : SECRET_PAGE_AT_RECEIVER)) map_secret_page(buffer + count / 2);
    if (rank == 0 && type != PAGES_UNTOUCHED) fill_values(buffer, count, 0, 0);
    if (rank == 0 && type == PAGES_READ_ONLY) CHECK_EQUAL(mprotect(buffer, bytes, PROT_READ), 0);
    /* The sender's untouched pages are zero. In the other cases, the receiver's pages are the untouched ones. */
    if (rank != 0 && type == PAGES_UNTOUCHED) memset(buffer, 0xff, bytes);

    if (use_bcast) MPI_Bcast(buffer, count, MPI_INT, 0, WORLD);
    else if (rank != 0) MPI_Recv(buffer, count, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    else
        for (int peer = 1; peer < size; peer++) MPI_Send(buffer, count, MPI_INT, peer, 0, WORLD);

    if (type != PAGES_UNTOUCHED) assert_values(buffer, count, 0, 0);
    else
        for (long i = 0; i < count; i++) CHECK_EQUAL(buffer[i], 0);
    munmap(buffer, bytes);
}

/* Sums a buffer over all ranks. Rank 0 has the special pages: in its input, or as the receiver in its result. */
static void reduce_pages(PageType type, long bytes) {
    long count = bytes / sizeof(int), block_count = count / size;
    int *input = map_anonymous(NULL, bytes), *result = map_anonymous(NULL, bytes);
    if (rank == 0 && type == SECRET_PAGE_AT_SENDER) map_secret_page(input);
    if (rank == 0 && type == SECRET_PAGE_AT_RECEIVER) map_secret_page(result);
    for (long i = 0; i < count; i++) input[i] = i + rank;
    if (rank == 0 && type == PAGES_READ_ONLY) CHECK_EQUAL(mprotect(input, bytes, PROT_READ), 0);
    MPI_Reduce_scatter_block(input, result, block_count, MPI_INT, MPI_SUM, WORLD);
    for (long i = 0; i < block_count; i++)
        CHECK_EQUAL(result[i], (rank * block_count + i) * size + size * (size - 1) / 2);
    MPI_Allreduce(input, result, count, MPI_INT, MPI_SUM, WORLD);
    for (long i = 0; i < count; i++) CHECK_EQUAL(result[i], i * size + size * (size - 1) / 2);
    munmap(input, bytes), munmap(result, bytes);
}

static void test_page_type(PageType type) {
    reduce_pages(type, BUFFER_BYTES);
    for (long bytes = 2 * PAGE_BYTES; bytes <= 2 * BUFFER_BYTES; bytes *= 4)
        for (int use_bcast = 0; use_bcast < 2; use_bcast++) transfer_pages(type, bytes, use_bcast);
}
NAMED_CASE(untouched_pages) { test_page_type(PAGES_UNTOUCHED); }
NAMED_CASE(read_only_pages) { test_page_type(PAGES_READ_ONLY); }
NAMED_CASE(unregistrable_page_at_sender) { test_page_type(SECRET_PAGE_AT_SENDER); }
NAMED_CASE(unregistrable_page_at_receiver) { test_page_type(SECRET_PAGE_AT_RECEIVER); }

NAMED_CASE(one_sided_calls_use_rdma) {
    int *window_buffer = map_anonymous(NULL, BUFFER_BYTES), *origin_buffer = map_anonymous(NULL, BUFFER_BYTES);
    MPI_Win window;
    MPI_Win_create(window_buffer, BUFFER_BYTES, sizeof(int), MPI_INFO_NULL, WORLD, &window);

    long initial_count = read_sent_packet_count();
    fill_values(origin_buffer, ELEMENT_COUNT, rank, 0);
    MPI_Win_fence(0, window);
    MPI_Put(origin_buffer, ELEMENT_COUNT, MPI_INT, next, 0, ELEMENT_COUNT, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    assert_values(window_buffer, ELEMENT_COUNT, previous, 0);
    assert_sent_over_rdma(initial_count, BUFFER_BYTES);
    barrier();

    /* Passive target: the other ranks wait in a barrier while one reads a window and adds to its first element. */
    for (int origin = 0; origin < size; origin++) {
        if (rank == origin) {
            int increment = 5, old_value;
            memset(origin_buffer, 0, BUFFER_BYTES);
            initial_count = read_sent_packet_count();
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
            MPI_Get(origin_buffer, ELEMENT_COUNT, MPI_INT, next, 0, ELEMENT_COUNT, MPI_INT, window);
            MPI_Win_flush(next, window);
            MPI_Fetch_and_op(&increment, &old_value, MPI_INT, next, 0, MPI_SUM, window);
            MPI_Win_unlock(next, window);
            assert_values(origin_buffer, ELEMENT_COUNT, rank, 0);
            assert_sent_over_rdma(initial_count, BUFFER_BYTES);
            CHECK_EQUAL(old_value, get_value(rank, 0, 0));
        }
        barrier();
    }
    MPI_Win_free(&window);
    CHECK_EQUAL(window_buffer[0], get_value(previous, 0, 0) + 5);
}

MAIN(MPI_THREAD_SINGLE)
