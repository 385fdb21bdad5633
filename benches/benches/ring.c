/* Times the ring allgather of examples/ring beside the same algorithm over MPI_Irecv and MPI_Isend. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "../../examples/ring/ring.c"

enum { SAMPLE_COUNT = 15, MAX_BYTES = 1 << 20 };

static void allgather_over_mpi(char *blocks, int bytes, int rank, int size) {
    for (int step = 0; step + 1 < size; step++) {
        int send_index = (rank + size - step) % size, receive_index = (send_index + size - 1) % size;
        MPI_Request requests[2];
        MPI_Irecv(blocks + receive_index * bytes, bytes, MPI_BYTE, (rank + size - 1) % size, step, MPI_COMM_WORLD,
                  requests);
        MPI_Isend(blocks + send_index * bytes, bytes, MPI_BYTE, (rank + 1) % size, step, MPI_COMM_WORLD, requests + 1);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
}

static int compare_doubles(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    tandem_table table = {.struct_size = sizeof table};
    tandem_mpi_table_fn get_table = (tandem_mpi_table_fn)dlsym(RTLD_DEFAULT, "tandem_mpi_table");
    struct ring ring;
    if (!get_table || get_table(MPI_COMM_WORLD, &table) || ring_open(&ring, &table)) MPI_Abort(MPI_COMM_WORLD, 1);
    char *blocks = calloc(table.ranks, MAX_BYTES);
    if (table.rank == 0)
        printf("%s\n%10s %10s %10s %8s\n", getenv("UCX_TLS"), "bytes", "MPI, us", "table, us", "speedup");
    for (int bytes = 8; bytes <= MAX_BYTES; bytes *= bytes < 32768 ? 8 : 32) {
        double samples[2][SAMPLE_COUNT];
        int count = 20 + 2000000 / (bytes + 1000);
        /* The two alternate, so that both meet the same state of the machine. */
        for (int sample = 0; sample < 2 * SAMPLE_COUNT; sample++) {
            MPI_Barrier(MPI_COMM_WORLD);
            double start = MPI_Wtime();
            for (int i = 0; i < count; i++)
                if (sample % 2 == 0) allgather_over_mpi(blocks, bytes, table.rank, table.ranks);
                else if (ring_allgather(&ring, blocks, bytes, MPI_BYTE)) MPI_Abort(MPI_COMM_WORLD, 1);
            samples[sample % 2][sample / 2] = (MPI_Wtime() - start) / count * 1e6;
        }
        for (int i = 0; i < 2; i++) qsort(samples[i], SAMPLE_COUNT, sizeof(double), compare_doubles);
        double over_mpi = samples[0][SAMPLE_COUNT / 2], over_table = samples[1][SAMPLE_COUNT / 2];
        if (table.rank == 0) printf("%10d %10.3f %10.3f %8.2f\n", bytes, over_mpi, over_table, over_mpi / over_table);
    }
    return MPI_Finalize();
}
