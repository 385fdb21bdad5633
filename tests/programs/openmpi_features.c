/* Open MPI features that are built on the PML and the collectives, and process events during communication: fork,
 * signals and remapped memory. */
#include "check.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>

CASE(one_sided_calls) {
    enum { INT_COUNT = 5000 };
    int *window;
    int *send_buffer = allocate_pattern(INT_COUNT, 1, rank);
    int *receive_buffer = allocate_untouched(INT_COUNT);
    int one = 1;
    int fetched_value;
    int fetched_sum;
    MPI_Datatype strided_type = create_strided_type(2);
    MPI_Win win;
    MPI_Win_allocate((2 * INT_COUNT + 2) * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window, &win);
    for (int i = 0; i <= 2 * INT_COUNT; i++) window[i] = UNTOUCHED;
    window[2 * INT_COUNT + 1] = 0;
    MPI_Win_fence(0, win);
    MPI_Put(send_buffer, INT_COUNT, MPI_INT, next, 0, INT_COUNT, strided_type, win);
    MPI_Win_fence(0, win);
    CHECK_PATTERN(window, INT_COUNT, 2, previous);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_lock_all(0, win);
    MPI_Get(receive_buffer, INT_COUNT, MPI_INT, next, 0, INT_COUNT, strided_type, win);
    MPI_Fetch_and_op(&one, &fetched_value, MPI_INT, 0, 2 * INT_COUNT + 1, MPI_SUM, win);
    MPI_Win_unlock_all(win);
    CHECK_PATTERN(receive_buffer, INT_COUNT, 1, rank);
    MPI_Allreduce(&fetched_value, &fetched_sum, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK_EQUAL(fetched_sum, size * (size - 1) / 2);
    MPI_Win_free(&win), MPI_Type_free(&strided_type), free(send_buffer), free(receive_buffer);
}

/* Rank 1 waits inside tandem, which must drive Open MPI's progress for rank 0's access epoch to complete. */
CASE(passive_target_progresses_while_it_waits_for_a_message) {
    int target_value = 0, value = 42;
    MPI_Win win;
    MPI_Win_create(&target_value, sizeof target_value, 1, MPI_INFO_NULL, WORLD, &win);
    for (int in_barrier = 0; in_barrier < 2; in_barrier++) {
        if (rank == 0) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
            MPI_Accumulate(&value, 1, MPI_INT, 1, 0, 1, MPI_INT, MPI_SUM, win);
            MPI_Win_unlock(1, win);
        }
        if (in_barrier) barrier();
        else if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
        else if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Win_free(&win);
    CHECK_EQUAL(target_value, rank == 1 ? 84 : 0);
}

CASE(collective_file_io_through_interleaved_views) {
    enum { INT_COUNT = 6000 };
    MPI_File file;
    MPI_Request request;
    MPI_Datatype file_type = create_strided_type(size), strided_type = create_strided_type(2);
    int *send_buffer = allocate_pattern(INT_COUNT, 2, rank), *receive_buffer = allocate_untouched(INT_COUNT);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, "interleaved", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, rank * sizeof(int), MPI_INT, file_type, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, send_buffer, INT_COUNT, strided_type, MPI_STATUS_IGNORE);
    MPI_File_sync(file), barrier(), MPI_File_sync(file);
    MPI_File_set_view(file, next * sizeof(int), MPI_INT, file_type, "native", MPI_INFO_NULL);
    MPI_File_read_at_all(file, 0, receive_buffer, INT_COUNT, MPI_INT, MPI_STATUS_IGNORE);
    CHECK_PATTERN(receive_buffer, INT_COUNT, 1, next);
    MPI_File_iread_at_all(file, 0, fill_pattern(receive_buffer, INT_COUNT, 1, -1), INT_COUNT, MPI_INT, &request);
    wait_request(&request);
    CHECK_PATTERN(receive_buffer, INT_COUNT, 1, next);
    MPI_File_close(&file);
    MPI_Type_free(&file_type);
    MPI_Type_free(&strided_type);
    free(send_buffer);
    free(receive_buffer);
}

CASE(fork_and_system_with_messages_in_flight) {
    enum { INT_COUNT = 300000 };
    int *send_buffer = allocate_pattern(INT_COUNT, 1, rank), *receive_buffer = allocate_untouched(INT_COUNT), status;
    MPI_Request requests[2];
    for (int i = 0; i < 80; i++) check_communicator(WORLD, 2);
    MPI_Irecv(receive_buffer, INT_COUNT, MPI_INT, previous, 0, WORLD, &requests[0]);
    MPI_Isend(send_buffer, INT_COUNT, MPI_INT, next, 0, WORLD, &requests[1]);
    pid_t child = fork();
    /* `exit` runs the library's exit handlers in the child. They must not release the parent's resources. */
    if (child == 0)
        CHECK_PATTERN(send_buffer, INT_COUNT, 1, rank), fill_pattern(send_buffer, INT_COUNT, 1, -1), exit(7);
    waitpid(child, &status, 0);
    CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7);
    CHECK_EQUAL(WEXITSTATUS(system("exit 3")), 3);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK_PATTERN(receive_buffer, INT_COUNT, 1, previous);
    check_communicator(WORLD, INT_COUNT), free(send_buffer), free(receive_buffer);
}

static void ignore_signal(int signal) {}

CASE(timer_signals_do_not_interrupt_calls) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    MPI_Comm comm = duplicate_comm(WORLD);
    for (int i = 0; i < 100; i++) check_communicator(comm, i % 10 ? 3 : 100000);
    MPI_Comm_free(&comm);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

CASE(remapped_address_sends_the_new_data) {
    enum { INT_COUNT = 500000, BYTES = (INT_COUNT + 1) * sizeof(int) };
    int *receive_buffer = allocate_untouched(INT_COUNT), *send_buffer = NULL;
    for (int round = 0; round < 4; round++) {
        send_buffer = mmap(send_buffer, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MPI_Sendrecv(fill_pattern(send_buffer, INT_COUNT, 1, round), INT_COUNT, MPI_INT, next, 0, receive_buffer,
                     INT_COUNT, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK_PATTERN(receive_buffer, INT_COUNT, 1, round);
        munmap(send_buffer, BYTES);
    }
    free(receive_buffer);
}

MAIN(MPI_THREAD_SINGLE)
