/* The loops that `apis.rs` times through MPI and through the C API. */
#include <mpi.h>
#include <stdio.h>
#include <tandem.h>

enum { ROW_LEN = 4, BATCH_LEN = 64 };

static int rank;
static tandem_runtime *runtime;
static tandem_table table = {.struct_size = sizeof table};

/* A double, and the first of a row of doubles. */
static MPI_Datatype mpi_types[2];
static tandem_datatype *types[2];

static void check_status(tandem_status status) {
    if (status == TANDEM_OK) return;
    fprintf(stderr, "%s\n", tandem_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int allgather(void *user, const void *local, void *all, size_t bytes) {
    (void)user;
    return MPI_Allgather(local, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

int initialize(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    mpi_types[0] = MPI_DOUBLE;
    MPI_Type_create_resized(MPI_DOUBLE, 0, ROW_LEN * sizeof(double), &mpi_types[1]);
    MPI_Type_commit(&mpi_types[1]);
    check_status(tandem_mpi_table(MPI_COMM_WORLD, &table));

    tandem_config config = {.struct_size = sizeof config, .rank = rank, .ranks = 2, .exchange = allgather};
    check_status(tandem_runtime_open(&config, &runtime));
    check_status(tandem_type_bytes(runtime, sizeof(double), &types[0]));
    check_status(tandem_type_resized(runtime, 0, ROW_LEN * sizeof(double), types[0], &types[1]));
    return rank;
}

void finalize(void) {
    check_status(tandem_runtime_close(runtime));
    MPI_Finalize();
}

static tandem_status convert_nothing(const tandem_group *group, void *datatype, tandem_conversion *conversion) {
    (void)group, (void)datatype, (void)conversion;
    return TANDEM_OK;
}

void call_convert(bool empty, size_t iteration_count) {
    __typeof__(table.convert) volatile function = empty ? convert_nothing : table.convert;
    tandem_conversion conversion = {.struct_size = sizeof conversion};
    while (iteration_count--) check_status(function(table.group, mpi_types[1], &conversion));
}

/* If `peer` is the calling rank, it sends to itself and then receives. */
void mpi_ping_pong(double *data, size_t count, bool strided, int peer, size_t iteration_count) {
    while (iteration_count--) {
        if (rank <= peer) MPI_Send(data, (int)count, mpi_types[strided], peer, 0, MPI_COMM_WORLD);
        MPI_Recv(data, (int)count, mpi_types[strided], peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank > peer) MPI_Send(data, (int)count, mpi_types[strided], peer, 0, MPI_COMM_WORLD);
    }
}

void c_ping_pong(double *data, size_t count, bool strided, int peer, size_t iteration_count) {
    while (iteration_count--) {
        if (rank <= peer) check_status(tandem_send(runtime, data, count, types[strided], peer, 0));
        check_status(tandem_receive(runtime, data, count, types[strided], peer, 0, NULL));
        if (rank > peer) check_status(tandem_send(runtime, data, count, types[strided], peer, 0));
    }
}

/* Rank 0 sends a batch of nonblocking messages of one double each, followed by a barrier. */
void mpi_stream(double *data, size_t iteration_count) {
    MPI_Request requests[BATCH_LEN];
    while (iteration_count--) {
        for (int i = 0; i < BATCH_LEN; i++)
            if (rank == 0) MPI_Isend(data + i, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else MPI_Irecv(data + i, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(BATCH_LEN, requests, MPI_STATUSES_IGNORE);
        MPI_Barrier(MPI_COMM_WORLD);
    }
}

void c_stream(double *data, size_t iteration_count) {
    tandem_request *requests[BATCH_LEN];
    while (iteration_count--) {
        for (int i = 0; i < BATCH_LEN; i++)
            check_status(rank == 0 ? tandem_start_send(runtime, data + i, 1, types[0], 1, 0, &requests[i])
                          : tandem_start_receive(runtime, data + i, 1, types[0], 0, 0, &requests[i]));
        for (int i = 0; i < BATCH_LEN; i++) check_status(tandem_wait(runtime, requests[i], NULL));
        check_status(tandem_barrier(runtime, NULL));
    }
}
