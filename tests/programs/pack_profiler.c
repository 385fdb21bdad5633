/* A profiling tool, for LD_PRELOAD, that counts the calls of MPI_Pack. */
#include <mpi.h>
#include <stdio.h>

static int call_count;

int MPI_Pack(const void *input, int count, MPI_Datatype type, void *output, int bytes, int *position, MPI_Comm comm) {
    call_count++;
    return PMPI_Pack(input, count, type, output, bytes, position, comm);
}

int MPI_Finalize(void) {
    printf("profiled_call_count %d\n", call_count);
    return PMPI_Finalize();
}
