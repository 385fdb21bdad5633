/* Exchanges the halo of a grid and runs an allreduce, with tandem's standalone runtime.
 *
 *     halo RANKS [NAME=VALUE...]
 *
 * forks RANKS processes. Each NAME=VALUE is a tandem setting. With -DWITH_MPI there is no RANKS: mpiexec starts the
 * ranks, and that MPI is used only to exchange addresses. */
#include <stdio.h>
#include <stdlib.h>
#include <tandem.h>

enum { ROWS = 300, COLUMNS = 10 };

static void check_status(tandem_status status) {
    if (status == TANDEM_OK) return;
    fprintf(stderr, "halo: %s\n", tandem_last_error());
    exit(1);
}

static double cell_value(uint32_t rank, int row, int column) { return rank * 1e6 + row * COLUMNS + column; }

static int exchange_halo(const tandem_config *config) {
    tandem_runtime *runtime;
    tandem_datatype *double_type, *column;
    check_status(tandem_runtime_open(config, &runtime));
    check_status(tandem_type_bytes(runtime, sizeof(double), &double_type));
    check_status(tandem_type_hvector(runtime, ROWS, 1, COLUMNS * sizeof(double), double_type, &column));

    /* The first and last columns are copies of the neighbours' edges. */
    static double grid[ROWS][COLUMNS];
    uint32_t rank = config->rank, rank_count = config->ranks;
    uint32_t left = (rank + rank_count - 1) % rank_count, right = (rank + 1) % rank_count;
    for (int row = 0; row < ROWS; row++)
        for (int index = 1; index < COLUMNS - 1; index++) grid[row][index] = cell_value(rank, row, index);

    tandem_request *requests[4];
    check_status(tandem_start_receive(runtime, &grid[0][0], 1, column, left, 0, &requests[0]));
    check_status(tandem_start_receive(runtime, &grid[0][COLUMNS - 1], 1, column, right, 1, &requests[1]));
    check_status(tandem_start_send(runtime, &grid[0][COLUMNS - 2], 1, column, right, 0, &requests[2]));
    check_status(tandem_start_send(runtime, &grid[0][1], 1, column, left, 1, &requests[3]));
    for (int i = 0; i < 4; i++) check_status(tandem_wait(runtime, requests[i], NULL));

    double correct_rows = 0;
    for (int row = 0; row < ROWS; row++)
        correct_rows +=
            grid[row][0] == cell_value(left, row, COLUMNS - 2) && grid[row][COLUMNS - 1] == cell_value(right, row, 1);
    tandem_operator *sum;
    check_status(tandem_operator_builtin(TANDEM_SUM, TANDEM_DOUBLE, &sum));
    check_status(tandem_allreduce(runtime, &correct_rows, &correct_rows, 1, double_type, sum, NULL));
    if (rank == 0) printf("%u ranks have %.0f correct rows\n", rank_count, correct_rows);

    check_status(tandem_operator_free(sum));
    check_status(tandem_type_free(column));
    check_status(tandem_type_free(double_type));
    check_status(tandem_runtime_close(runtime));
    return correct_rows != (double)ROWS * rank_count;
}

#ifdef WITH_MPI
#include <mpi.h>

static int exchange(void *user, const void *send_buffer, void *receive_buffer, size_t bytes) {
    (void)user;
    return MPI_Allgather(send_buffer, (int)bytes, MPI_BYTE, receive_buffer, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, rank_count;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    tandem_config config = {.struct_size = sizeof config, .rank = rank, .ranks = rank_count, .exchange = exchange};
    config.settings = (const char *const *)argv + 1;
    config.setting_count = argc - 1;
    int failed = exchange_halo(&config);
    MPI_Finalize();
    return failed;
}

#else
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_RANKS = 256 };

/* Rank 0 has a socket to each other rank. Each other rank has one socket, to rank 0, in `sockets[0]`. */
static struct {
    uint32_t rank, rank_count;
    int sockets[MAX_RANKS];
} bootstrap;

static bool send_all(int socket, const void *data, size_t bytes) {
    return send(socket, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static bool receive_all(int socket, void *data, size_t bytes) {
    return recv(socket, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

static int exchange(void *user, const void *send_buffer, void *receive_buffer, size_t bytes) {
    (void)user;
    if (bootstrap.rank != 0)
        return !(send_all(bootstrap.sockets[0], send_buffer, bytes) &&
                 receive_all(bootstrap.sockets[0], receive_buffer, bytes * bootstrap.rank_count));
    memcpy(receive_buffer, send_buffer, bytes);
    for (uint32_t rank = 1; rank < bootstrap.rank_count; rank++)
        if (!receive_all(bootstrap.sockets[rank], (char *)receive_buffer + rank * bytes, bytes)) return 1;
    for (uint32_t rank = 1; rank < bootstrap.rank_count; rank++)
        if (!send_all(bootstrap.sockets[rank], receive_buffer, bytes * bootstrap.rank_count)) return 1;
    return 0;
}

static void fork_ranks(void) {
    for (uint32_t rank = 1; rank < bootstrap.rank_count && bootstrap.rank == 0; rank++) {
        int pair[2];
        pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, pair) ? -1 : fork();
        if (child < 0) {
            perror("halo");
            exit(1);
        }
        if (child == 0) {
            bootstrap.rank = rank;
            for (uint32_t earlier = 1; earlier < rank; earlier++) close(bootstrap.sockets[earlier]);
        }
        bootstrap.sockets[child ? rank : 0] = pair[child == 0];
        close(pair[child != 0]);
    }
}

int main(int argc, char **argv) {
    bootstrap.rank_count = argc > 1 ? atoi(argv[1]) : 0;
    if (bootstrap.rank_count < 1 || bootstrap.rank_count > MAX_RANKS) {
        fprintf(stderr, "usage: halo RANKS [NAME=VALUE...], with 1 to %d ranks\n", MAX_RANKS);
        return 2;
    }
    fork_ranks();
    tandem_config config = {
        .struct_size = sizeof config, .rank = bootstrap.rank, .ranks = bootstrap.rank_count, .exchange = exchange};
    config.settings = (const char *const *)argv + 2;
    config.setting_count = argc - 2;
    int failed = exchange_halo(&config), status;
    while (wait(&status) > 0) failed |= status != 0;
    return failed;
}
#endif
