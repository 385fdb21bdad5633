/* Exchanges the halo of a grid and runs an allreduce, on tandem alone.
 *
 *     halo RANKS [NAME=VALUE...]
 *
 * starts its own ranks. Built with -DWITH_MPI, it takes its ranks from mpiexec and uses that MPI only to exchange
 * addresses. The other arguments are tandem's settings. */
#include <stdio.h>
#include <stdlib.h>
#include <tandem.h>

enum { ROWS = 300, COLUMNS = 10 };

static void try(tandem_status status) {
    if (status == TANDEM_OK) return;
    fprintf(stderr, "halo: %s\n", tandem_last_error());
    exit(1);
}

static double value(uint32_t rank, int row, int column) { return rank * 1e6 + row * COLUMNS + column; }

static int compute(const tandem_config *config) {
    tandem_runtime *runtime;
    tandem_datatype *number, *column;
    try(tandem_runtime_open(config, &runtime));
    try(tandem_type_bytes(runtime, sizeof(double), &number));
    try(tandem_type_hvector(runtime, ROWS, 1, COLUMNS * sizeof(double), number, &column));

    /* The first and last columns are copies of the neighbours' edges. */
    static double grid[ROWS][COLUMNS];
    uint32_t rank = config->rank, ranks = config->ranks;
    uint32_t left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    for (int row = 0; row < ROWS; row++)
        for (int inner = 1; inner < COLUMNS - 1; inner++) grid[row][inner] = value(rank, row, inner);

    tandem_request *requests[4];
    try(tandem_start_receive(runtime, &grid[0][0], 1, column, left, 0, &requests[0]));
    try(tandem_start_receive(runtime, &grid[0][COLUMNS - 1], 1, column, right, 1, &requests[1]));
    try(tandem_start_send(runtime, &grid[0][COLUMNS - 2], 1, column, right, 0, &requests[2]));
    try(tandem_start_send(runtime, &grid[0][1], 1, column, left, 1, &requests[3]));
    for (int i = 0; i < 4; i++) try(tandem_wait(runtime, requests[i], NULL));

    double right_rows = 0;
    for (int row = 0; row < ROWS; row++)
        right_rows += grid[row][0] == value(left, row, COLUMNS - 2) && grid[row][COLUMNS - 1] == value(right, row, 1);
    tandem_operator *sum;
    try(tandem_operator_builtin(TANDEM_SUM, TANDEM_DOUBLE, &sum));
    try(tandem_allreduce(runtime, &right_rows, &right_rows, 1, number, sum, NULL));
    if (rank == 0) printf("%u ranks have %.0f right rows\n", ranks, right_rows);

    try(tandem_operator_free(sum));
    try(tandem_type_free(column));
    try(tandem_type_free(number));
    try(tandem_runtime_close(runtime));
    return right_rows != (double)ROWS * ranks;
}

#ifdef WITH_MPI
#include <mpi.h>

static int exchange(void *user, const void *own, void *all, size_t bytes) {
    (void)user;
    return MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    tandem_config config = {.struct_size = sizeof config, .rank = rank, .ranks = ranks, .exchange = exchange};
    config.settings = (const char *const *)argv + 1;
    config.setting_count = argc - 1;
    int failed = compute(&config);
    MPI_Finalize();
    return failed;
}

#else
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_RANKS = 256 };

/* Rank 0 has a socket to each other rank, and they have one to it, in `sockets[0]`. */
static struct {
    uint32_t rank, ranks;
    int sockets[MAX_RANKS];
} star;

static bool put(int socket, const void *data, size_t bytes) {
    return send(socket, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static bool get(int socket, void *data, size_t bytes) {
    return recv(socket, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static int exchange(void *user, const void *own, void *all, size_t bytes) {
    (void)user;
    if (star.rank != 0) return !(put(star.sockets[0], own, bytes) && get(star.sockets[0], all, bytes * star.ranks));
    memcpy(all, own, bytes);
    for (uint32_t rank = 1; rank < star.ranks; rank++)
        if (!get(star.sockets[rank], (char *)all + rank * bytes, bytes)) return 1;
    for (uint32_t rank = 1; rank < star.ranks; rank++)
        if (!put(star.sockets[rank], all, bytes * star.ranks)) return 1;
    return 0;
}

static void start_ranks(void) {
    for (uint32_t rank = 1; rank < star.ranks && star.rank == 0; rank++) {
        int pair[2];
        pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, pair) ? -1 : fork();
        if (child < 0) {
            perror("halo");
            exit(1);
        }
        if (child == 0) {
            star.rank = rank;
            for (uint32_t earlier = 1; earlier < rank; earlier++) close(star.sockets[earlier]);
        }
        star.sockets[child ? rank : 0] = pair[child == 0];
        close(pair[child != 0]);
    }
}

int main(int argc, char **argv) {
    star.ranks = argc > 1 ? atoi(argv[1]) : 0;
    if (star.ranks < 1 || star.ranks > MAX_RANKS) {
        fprintf(stderr, "usage: halo RANKS [NAME=VALUE...], with 1 to %d ranks\n", MAX_RANKS);
        return 2;
    }
    start_ranks();
    tandem_config config = {.struct_size = sizeof config, .rank = star.rank, .ranks = star.ranks, .exchange = exchange};
    config.settings = (const char *const *)argv + 2;
    config.setting_count = argc - 2;
    int failed = compute(&config), status;
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
#endif
