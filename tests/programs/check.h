/* Shared by all test programs: case registration, assertions, and arrays of known values.
 *
 * A program's arguments name the cases to run, in order. Without arguments it runs each CASE in the file. */
#pragma once
#include <mpi.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "openmpi_4.h"

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* This process's rank, the communicator size, and its neighbors in the ring of all ranks. See `init_ring_ranks`. */
static int rank, size, next, previous;

/* Describes this thread's current step. A failed check prints it. */
static _Thread_local char current_step[256];
#define SET_STEP(...) snprintf(current_step, sizeof current_step, __VA_ARGS__)

__attribute__((noreturn, format(printf, 3, 4))) static inline void report_failure(const char *file, int line,
                                                                                  const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED on rank %d of %d at %s:%d [%s]: %s\n", rank, size, basename(file), line, current_step,
            message);
    _exit(1);
}
#define FAIL(...) report_failure(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_RELATION(actual, relation, expected)                                        \
    do {                                                                                  \
        long long actual_ = (actual), expected_ = (expected);                             \
        if (!(actual_ relation expected_))                                                \
            FAIL("%s is %lld, expected " #relation " %lld", #actual, actual_, expected_); \
    } while (0)
#define CHECK_EQUAL(actual, expected) CHECK_RELATION(actual, ==, expected)
#define CHECK_AT_MOST(actual, limit) CHECK_RELATION(actual, <=, limit)

static struct {
    const char *name;
    void (*run)(void);
    bool by_default;
} cases[64];
static int case_count;

#define REGISTER(name, by_default)                                       \
    static void name(void);                                              \
    __attribute__((constructor)) static void register_##name(void) {     \
        cases[case_count++] = (typeof(*cases)){#name, name, by_default}; \
    }                                                                    \
    static void name(void)
#define CASE(name) REGISTER(name, true)
/* A case that runs only when a command-line argument names it. */
#define NAMED_CASE(name) REGISTER(name, false)

static inline void run_case(int index) {
    SET_STEP("%s", cases[index].name);
    if (rank == 0) fprintf(stderr, "case %s\n", cases[index].name);
    cases[index].run();
}

/* Runs the cases that `argv` selects. `between_cases` keeps one case's messages from matching in the next. */
static inline void run_cases(int argc, char **argv, void (*between_cases)(void)) {
    for (int i = 0; argc == 1 && i < case_count; i++)
        if (cases[i].by_default) run_case(i), between_cases();
    for (int argument = 1; argument < argc; argument++) {
        int i = 0;
        while (i < case_count && strcmp(cases[i].name, argv[argument])) i++;
        if (i == case_count) FAIL("no case is named %s", argv[argument]);
        run_case(i), between_cases();
    }
}

static inline void init_ring_ranks(MPI_Comm comm) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
}

static inline void barrier(void) { MPI_Barrier(WORLD); }

static inline int run_in_world(int argc, char **argv, int thread_level) {
    int provided;
    MPI_Init_thread(&argc, &argv, thread_level, &provided);
    CHECK(provided >= thread_level);
    init_ring_ranks(WORLD);
    run_cases(argc, argv, barrier);
    return MPI_Finalize();
}
#define MAIN(thread_level) \
    int main(int argc, char **argv) { return run_in_world(argc, argv, thread_level); }

/* Returns the integer in the environment variable `name`, or `default_value` if it is not set. */
static inline long get_parameter(const char *name, long default_value) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 0) : default_value;
}

static inline void *allocate_zeroed(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    CHECK(memory);
    return memory;
}

/* Int counts around the message sizes at which a transport switches protocol. In the body of FOR_COUNTS, `count_index`
 * is the index into COUNTS. */
static const int COUNTS[] = {0, 1, 7, 14, 63, 250, 1025, 2047, 4100, 16385, 70001, 300007};
#define FOR_COUNTS(int_count)                                                                                     \
    for (int count_index = 0, int_count; count_index < LENGTH(COUNTS) && (int_count = COUNTS[count_index], true); \
         count_index++)

/* The sentinel value of ints that MPI must not write. */
enum { UNTOUCHED = -0x21524111 };

static inline int compute_pattern(int seed, long i) { return (int)((seed * 7919u + i * 31u + 1) & 0xffffff); }

/* Writes `int_count` values of the pattern for `seed` to `array`, `stride` ints apart. */
static inline int *fill_pattern(int *array, long int_count, int stride, int seed) {
    for (long i = 0; i < int_count; i++) array[i * stride] = compute_pattern(seed, i);
    return array;
}

/* Allocates `int_count` ints set to UNTOUCHED, and one more that detects an overrun. */
static inline int *allocate_untouched(long int_count) {
    int *array = allocate_zeroed((int_count + 1) * sizeof(int));
    for (long i = 0; i <= int_count; i++) array[i] = UNTOUCHED;
    return array;
}

static inline int *allocate_pattern(long int_count, int stride, int seed) {
    return fill_pattern(allocate_untouched(int_count * stride), int_count, stride, seed);
}

/* Checks that `array` equals the result of `allocate_pattern`, including the gaps and the final sentinel. */
#define CHECK_PATTERN(array, int_count, stride, seed) check_pattern(__FILE__, __LINE__, array, int_count, stride, seed)
static inline void check_pattern(const char *file, int line, const int *array, long int_count, int stride, int seed) {
    for (long i = 0; i <= int_count * stride; i++) {
        int expected = i % stride == 0 && i < int_count * stride ? compute_pattern(seed, i / stride) : UNTOUCHED;
        if (array[i] != expected)
            report_failure(file, line, "array[%ld] (int_count=%ld, stride=%d) is %#x, expected %#x", i, int_count,
                           stride, array[i], expected);
    }
}

static inline MPI_Datatype commit_type(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

/* Frees `type` and returns a committed copy with the given lower bound and extent. */
static inline MPI_Datatype resize_type(MPI_Datatype type, MPI_Aint lower_bound, MPI_Aint extent) {
    MPI_Datatype resized;
    MPI_Type_create_resized(type, lower_bound, extent, &resized);
    MPI_Type_free(&type);
    return commit_type(resized);
}

/* Creates a committed type of one int with an extent of `stride` ints. */
static inline MPI_Datatype create_strided_type(int stride) {
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, stride * (MPI_Aint)sizeof(int), &type);
    return commit_type(type);
}

static inline MPI_Comm duplicate_comm(MPI_Comm comm) {
    MPI_Comm copy;
    MPI_Comm_dup(comm, &copy);
    return copy;
}

static inline void wait_request(MPI_Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

static inline bool is_complete(MPI_Request *request) {
    int complete;
    MPI_Test(request, &complete, MPI_STATUS_IGNORE);
    return complete;
}

static inline int get_count(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline int get_error_class(int error) {
    int class;
    MPI_Error_class(error, &class);
    return class;
}

/* A smoke test of `comm`: sends `int_count` ints around its ring, sums them with MPI_Allreduce, and checks both
 * results. */
static inline void check_communicator(MPI_Comm comm, int int_count) {
    int comm_rank, comm_size;
    MPI_Comm_rank(comm, &comm_rank);
    MPI_Comm_size(comm, &comm_size);
    int source = (comm_rank + comm_size - 1) % comm_size;
    int *send_buffer = allocate_pattern(int_count, 1, comm_rank);
    int *receive_buffer = allocate_untouched(int_count);
    MPI_Sendrecv(send_buffer, int_count, MPI_INT, (comm_rank + 1) % comm_size, 5, receive_buffer, int_count, MPI_INT,
                 source, 5, comm, MPI_STATUS_IGNORE);
    CHECK_PATTERN(receive_buffer, int_count, 1, source);
    MPI_Allreduce(send_buffer, receive_buffer, int_count, MPI_INT, MPI_SUM, comm);
    for (int i = 0; i < int_count; i++) {
        int sum = 0;
        for (int r = 0; r < comm_size; r++) sum += compute_pattern(r, i);
        CHECK_EQUAL(receive_buffer[i], sum);
    }
    free(send_buffer), free(receive_buffer);
}

/* Synchronization through files in the working directory, so that a rank can wait without driving MPI progress. */
static inline void create_flag_file(const char *name) { fclose(fopen(name, "w")); }
static inline void wait_for_flag_file(const char *name) {
    while (access(name, F_OK)) usleep(1000);
}

/* Returns a field of /proc/self/status, such as "VmHWM", in KiB. */
static inline long read_memory_kib(const char *field) {
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, field, strlen(field))) kib = atol(line + strlen(field) + 1);
    fclose(status);
    CHECK(kib >= 0);
    return kib;
}

/* Returns resident memory excluding code, whose resident size varies with the libraries' load addresses. */
static inline long read_data_kib(void) { return read_memory_kib("RssAnon") + read_memory_kib("RssShmem"); }
