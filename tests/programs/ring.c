/* Each rank communicates only with its two neighbors and calls no collective, so that a test can count its
 * endpoints. */
#include "check.h"

int main(int argc, char **argv) {
    int value;
    MPI_Init(&argc, &argv);
    init_ring_ranks(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &value, 1, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_EQUAL(value, previous);
    return MPI_Finalize();
}
