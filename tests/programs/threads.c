/* MPI_THREAD_MULTIPLE: threads that share communicators, datatypes, buffers and requests. */
#include "check.h"
#include <pthread.h>
#include <stdatomic.h>

enum { THREAD_COUNT = 3 };
static pthread_barrier_t thread_barrier;
static MPI_Comm thread_comms[THREAD_COUNT];
static void (*task)(int thread);

static void *run_task(void *thread) { return task((intptr_t)thread), NULL; }

static void run_in_threads(void (*function)(int thread)) {
    pthread_t threads[THREAD_COUNT];
    task = function;
    pthread_barrier_init(&thread_barrier, NULL, THREAD_COUNT);
    for (int i = 0; i < THREAD_COUNT; i++) thread_comms[i] = duplicate_comm(WORLD);
    for (intptr_t i = 0; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, run_task, (void *)i);
    for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < THREAD_COUNT; i++) MPI_Comm_free(&thread_comms[i]);
    pthread_barrier_destroy(&thread_barrier);
}

#define THREADED_CASE(name)                       \
    static void name##_thread(int thread);        \
    CASE(name) { run_in_threads(name##_thread); } \
    static void name##_thread(int thread)

THREADED_CASE(first_use_of_a_type_is_simultaneous) {
    static MPI_Datatype type;
    for (int round = 0; round < 40; round++) {
        int int_count = 10 + round * round * 9;
        int stride = 2 + round % 3;
        int *send_buffer = allocate_pattern(int_count, stride, thread);
        int *receive_buffer = allocate_untouched(int_count * stride);
        if (thread == round % THREAD_COUNT) type = create_strided_type(stride);
        pthread_barrier_wait(&thread_barrier);
        if (thread == 0)
            MPI_Bcast(rank ? receive_buffer : fill_pattern(receive_buffer, int_count, stride, 0), int_count, type, 0,
                      thread_comms[0]);
        else
            MPI_Sendrecv(send_buffer, int_count, type, next, thread, receive_buffer, int_count, type, previous, thread,
                         WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, int_count, stride, thread);
        pthread_barrier_wait(&thread_barrier);
        if (thread == (round + 1) % THREAD_COUNT) MPI_Type_free(&type);
        free(send_buffer), free(receive_buffer);
    }
}

/* Each thread owns every third int, so a kernel that rewrites a gap with its old value overwrites another thread's
 * data. */
THREADED_CASE(threads_receive_into_interleaved_elements) {
    enum { INT_COUNT = 40000 };
    static int shared_array[INT_COUNT * THREAD_COUNT];
    MPI_Datatype interleaved_type = create_strided_type(THREAD_COUNT);
    int *send_buffer = allocate_untouched(INT_COUNT);
    for (int round = 0; round < 20; round++) {
        MPI_Sendrecv(fill_pattern(send_buffer, INT_COUNT, 1, round + thread), INT_COUNT, MPI_INT, next, thread,
                     shared_array + thread, INT_COUNT, interleaved_type, previous, thread, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < INT_COUNT; i++)
            CHECK_EQUAL(shared_array[i * THREAD_COUNT + thread], compute_pattern(round + thread, i));
    }
    MPI_Type_free(&interleaved_type), free(send_buffer);
}

THREADED_CASE(competing_receivers_get_each_message_once) {
    enum { MESSAGE_COUNT = 600 };
    static atomic_int receive_counts[THREAD_COUNT * MESSAGE_COUNT];
    int receive_buffer[3000], send_buffer[3000];
    for (int i = 0; i < MESSAGE_COUNT; i++) {
        MPI_Request send;
        MPI_Message message;
        MPI_Status status;
        send_buffer[0] = thread * MESSAGE_COUNT + i;
        MPI_Isend(send_buffer, i % 20 ? 1 : LENGTH(send_buffer), MPI_INT, next, send_buffer[0], WORLD, &send);
        if (i % 2)
            MPI_Recv(receive_buffer, LENGTH(receive_buffer), MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        else {
            MPI_Mprobe(previous, MPI_ANY_TAG, WORLD, &message, &status);
            MPI_Mrecv(receive_buffer, LENGTH(receive_buffer), MPI_INT, &message, &status);
        }
        CHECK_EQUAL(receive_buffer[0], status.MPI_TAG);
        CHECK_EQUAL(receive_counts[receive_buffer[0]]++, 0);
        wait_request(&send);
    }
}

THREADED_CASE(blocking_send_to_another_thread_of_the_same_rank) {
    FOR_COUNTS(int_count) {
        int *data = thread == 0 ? allocate_pattern(int_count, 1, 5) : allocate_untouched(int_count);
        if (thread > 0) MPI_Recv(data, int_count, MPI_INT, rank, thread - 1, WORLD, MPI_STATUS_IGNORE);
        if (thread < THREAD_COUNT - 1) (thread ? MPI_Send : MPI_Ssend)(data, int_count, MPI_INT, rank, thread, WORLD);
        CHECK_PATTERN(data, int_count, 1, 5), free(data);
    }
}

THREADED_CASE(request_completes_in_another_thread) {
    static MPI_Request requests[THREAD_COUNT][2];
    static int receive_buffer[THREAD_COUNT];
    for (int round = 0; round < 200; round++) {
        int other_thread = (thread + 1) % THREAD_COUNT, send_buffer = round + thread;
        MPI_Irecv(&receive_buffer[thread], 1, MPI_INT, previous, thread, WORLD, &requests[thread][0]);
        MPI_Issend(&send_buffer, 1, MPI_INT, next, thread, WORLD, &requests[thread][1]);
        pthread_barrier_wait(&thread_barrier);
        MPI_Waitall(2, requests[other_thread], MPI_STATUSES_IGNORE);
        CHECK_EQUAL(receive_buffer[other_thread], round + other_thread);
        pthread_barrier_wait(&thread_barrier);
    }
}

THREADED_CASE(cancel_wakes_the_thread_that_waits) {
    static MPI_Request shared_request;
    MPI_Status status;
    int unused, cancelled;
    if (thread == 0)
        MPI_Recv_init(&unused, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &shared_request), MPI_Start(&shared_request);
    pthread_barrier_wait(&thread_barrier);
    MPI_Request request = shared_request;
    if (thread == 0) MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled), CHECK(cancelled);
    if (thread == 1) usleep(5000), MPI_Cancel(&request);
    pthread_barrier_wait(&thread_barrier);
    if (thread == 2) MPI_Request_free(&request);
}

/* The threads trigger the set-up of teams and segments concurrently, in a different order on each rank. */
THREADED_CASE(communicators_are_created_and_set_up_concurrently) {
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm;
        MPI_Request request;
        usleep((rank + thread + round) % THREAD_COUNT * 500);
        if (round % 2) comm = duplicate_comm(thread_comms[thread]);
        else MPI_Comm_idup(thread_comms[thread], &comm, &request), wait_request(&request);
        for (int i = 0; i < 70; i++) check_communicator(comm, i % 35 ? 1 + thread : 30000);
        MPI_Comm_free(&comm);
    }
}

/* On each rank, one thread's barrier can complete only after another thread's barrier has completed. */
THREADED_CASE(waiting_collective_does_not_block_other_threads) {
    for (int round = 0; round < 80; round++) {
        if (rank == 0 && thread == 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(thread_comms[thread]);
        if (rank == 0 && thread == 1) MPI_Ssend(NULL, 0, MPI_INT, 0, 0, WORLD);
    }
}

MAIN(MPI_THREAD_MULTIPLE)
