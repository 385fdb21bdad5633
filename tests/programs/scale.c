/* Prints the cost of start-up, a peer, a communicator and a datatype, as measured on rank size / 2. docs/scale.md has
 * the results. */
#include "check.h"
#include <time.h>

static double get_cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static void print_measurement(const char *name, double value) {
    if (rank == size / 2) printf("%s %.1f\n", name, value);
}

static long read_resident_kib(void) { return read_memory_kib("VmRSS"); }

static void check_shift(int distance) {
    int value = rank, from = (rank + size - distance) % size;
    MPI_Sendrecv_replace(&value, 1, MPI_INT, (rank + distance) % size, 0, from, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK_EQUAL(value, from);
}

int main(int argc, char **argv) {
    enum { OBJECT_COUNT = 2000 };
    double start_ms = get_cpu_ms();
    MPI_Init(&argc, &argv);
    double initialized_ms = get_cpu_ms();
    init_ring_ranks(WORLD);
    print_measurement("start_cpu_ms", initialized_ms - start_ms);
    check_shift(1), check_shift(size - 1);
    long before_kib = read_resident_kib();
    print_measurement("two_peers_kib", before_kib), print_measurement("two_peers_data_kib", read_data_kib());
    for (int distance = 1; distance < size; distance++) check_shift(distance);
    print_measurement("all_peers_kib", read_resident_kib());
    if (get_parameter("OBJECTS", 0)) {
        before_kib = read_resident_kib();
        for (int i = 0; i < OBJECT_COUNT; i++) MPI_Barrier(duplicate_comm(WORLD));
        print_measurement("communicator_bytes", (read_resident_kib() - before_kib) * 1024.0 / OBJECT_COUNT);
        before_kib = read_resident_kib();
        for (int i = 0, data[8] = {0}; i < 10 * OBJECT_COUNT; i++) {
            MPI_Datatype type;
            MPI_Type_vector(4, 1, 2, MPI_INT, &type), MPI_Type_commit(&type);
            MPI_Sendrecv_replace(data, 1, type, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);
        }
        print_measurement("datatype_bytes", (read_resident_kib() - before_kib) * 1024.0 / (10 * OBJECT_COUNT));
    }
    MPI_Finalize();
}
