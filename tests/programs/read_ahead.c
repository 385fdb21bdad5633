/* On 2 ranks, over TCP: counts the reads of a socket that replace a call of epoll_wait. */
#include "check.h"
#include <dlfcn.h>
#include <sys/socket.h>

static int read_ahead_count;

/* UCX's own reads do not have MSG_DONTWAIT. */
ssize_t recv(int socket, void *buffer, size_t capacity, int flags) {
    ssize_t length = ((ssize_t(*)(int, void *, size_t, int))dlsym(RTLD_NEXT, "recv"))(socket, buffer, capacity, flags);
    if (flags == MSG_DONTWAIT && length > 0) read_ahead_count++;
    return length;
}

/* Each message has usually arrived before its receive polls, and the longer ones exceed the hook's buffer. */
CASE(exchanges_of_mixed_sizes) {
    for (int i = 0; i < 1000; i++) {
        int int_count = i % 20 == 19 ? 100 * i : i % 50, *sent = allocate_pattern(int_count, 1, i + rank);
        int *received = allocate_untouched(int_count);
        MPI_Request request;
        MPI_Isend(sent, int_count, MPI_INT, next, 0, WORLD, &request);
        usleep(100);
        MPI_Recv(received, int_count, MPI_INT, next, 0, WORLD, MPI_STATUS_IGNORE), wait_request(&request);
        CHECK_PATTERN(received, int_count, 1, i + next);
        free(sent), free(received);
    }
    if (rank == 0) printf("read_ahead_count %d\n", read_ahead_count);
}

MAIN(MPI_THREAD_SINGLE)
