/* Transfers one derived datatype with MPI_Send, MPI_Bcast and the ring library.
 *
 * With -DLINK_NOTHING it finds tandem's functions with dlsym. Otherwise it links libtandem.so. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "ring.h"

/* The datatype covers `id` and `mass`. */
struct particle {
    int id, scratch;
    double mass;
};

enum { UNTOUCHED = -1 };

static void abort_on_error(const char *error) {
    if (!error) return;
    fprintf(stderr, "ring: %s\n", error);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static const char *get_table(tandem_table *table) {
#ifdef LINK_NOTHING
    tandem_mpi_table_fn mpi_table = (tandem_mpi_table_fn)dlsym(RTLD_DEFAULT, "tandem_mpi_table");
    const char *(*last_error)(void) = (const char *(*)(void))dlsym(RTLD_DEFAULT, "tandem_last_error");
    if (!mpi_table) return "tandem is not loaded; start the job with `tandem run`";
    return mpi_table(MPI_COMM_WORLD, table) ? last_error() : NULL;
#else
    return tandem_mpi_table(MPI_COMM_WORLD, table) ? tandem_last_error() : NULL;
#endif
}

static MPI_Datatype create_particle_type(void) {
    MPI_Datatype type, fields[] = {MPI_INT, MPI_DOUBLE};
    MPI_Aint offsets[] = {offsetof(struct particle, id), offsetof(struct particle, mass)};
    MPI_Type_create_struct(2, (int[]){1, 1}, offsets, fields, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Gives the particles in [first, end) their expected values, and marks the others UNTOUCHED. */
static void fill_particles(struct particle *particles, int total, int first, int end) {
    for (int i = 0; i < total; i++) {
        int id = i >= first && i < end ? i : UNTOUCHED;
        particles[i] = (struct particle){id, id == UNTOUCHED ? UNTOUCHED : 0, id / 2.0};
    }
}

static void check_particles(const struct particle *particles, int first, int end, const char *error) {
    for (int i = first; i < end; i++)
        if (particles[i].id != i || particles[i].mass != i / 2.0 || particles[i].scratch != UNTOUCHED)
            abort_on_error(error);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    tandem_table table = {.struct_size = sizeof table};
    struct ring ring;
    abort_on_error(get_table(&table));
    abort_on_error(ring_open(&ring, &table));

    int rank = (int)table.rank, rank_count = (int)table.ranks;
    MPI_Datatype type = create_particle_type();
    for (int count = 1; count <= 100000; count *= 10) {
        int total = count * rank_count;
        struct particle *particles = malloc(total * sizeof *particles);
        if (!particles) abort_on_error("out of memory");

        fill_particles(particles, total, 0, rank == 0 ? count : 0);
        if (rank == 0 && rank_count > 1) MPI_Send(particles, count, type, 1, 0, MPI_COMM_WORLD);
        if (rank == 1) MPI_Recv(particles, count, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) check_particles(particles, 0, count, "MPI_Send delivered wrong data");

        fill_particles(particles, total, 0, rank == 0 ? count : 0);
        MPI_Bcast(particles, count, type, 0, MPI_COMM_WORLD);
        if (rank != 0) check_particles(particles, 0, count, "MPI_Bcast delivered wrong data");

        fill_particles(particles, total, rank * count, (rank + 1) * count);
        abort_on_error(ring_allgather(&ring, particles, count, type));
        check_particles(particles, 0, rank * count, "ring_allgather delivered wrong data");
        check_particles(particles, (rank + 1) * count, total, "ring_allgather delivered wrong data");
        free(particles);
    }
    if (rank == 0) printf("%d ranks verified MPI_Send, MPI_Bcast and ring_allgather\n", rank_count);
    MPI_Type_free(&type);
    return MPI_Finalize();
}
