/* Every collective, in all three call modes, on every kind of communicator. */
#include "collective.h"

static void sweep_sizes(Group group, Kind first_kind, int repeat_count, long max_bytes) {
    for (long bytes = 0; bytes <= max_bytes; bytes = bytes * 7 + 1)
        run_calls(&group, first_kind, bytes, bytes < 5000 ? repeat_count : 1);
    if (group.comm != WORLD && group.comm != MPI_COMM_SELF) MPI_Comm_free(&group.comm);
}

CASE(on_comm_world) { sweep_sizes(describe_group(WORLD, 0), BARRIER, 4, 140000); }

CASE(on_comm_self) { sweep_sizes(describe_group(MPI_COMM_SELF, 0), BARRIER, 2, 3000); }

CASE(on_reordered_and_overlapping_groups) {
    MPI_Comm reversed, subgroup;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    sweep_sizes(describe_group(reversed, 0), BARRIER, 1, 20000);
    MPI_Comm_split(WORLD, rank == 1, rank, &subgroup);
    sweep_sizes(describe_group(subgroup, 0), BARRIER, 1, 3000);
}

CASE(on_intercommunicators) {
    for (int first_group_size = 1; first_group_size <= size / 2; first_group_size = MAX(first_group_size + 1, size / 2))
        sweep_sizes(create_intercomm_group(WORLD, first_group_size), BARRIER, 3, 20000);
}

CASE(on_cartesian_grids_with_repeated_neighbors) {
    int dims[2] = {0, 0};
    MPI_Dims_create(size, 2, dims);
    sweep_sizes(create_cartesian_group(WORLD, 1, &size, (int[]){0}), NEIGHBOR_ALLGATHER, 2, 3000);
    sweep_sizes(create_cartesian_group(WORLD, 2, dims, (int[]){1, 1}), NEIGHBOR_ALLGATHER, 2, 20000);
    sweep_sizes(create_cartesian_group(WORLD, 3, (int[]){1, size, 1}, (int[]){1, 1, 0}), NEIGHBOR_ALLGATHER, 1, 3000);
}

static int count_directed_edges(int source_rank, int target_rank) {
    return abs(source_rank - target_rank) > 3 || target_rank == 0 ? 0 : (source_rank + 2 * target_rank) % 3;
}
static int count_symmetric_edges(int source_rank, int target_rank) {
    return abs(source_rank - target_rank) > 3 ? 0 : (source_rank + target_rank + 1) % 3;
}

CASE(on_graphs_with_self_loops_parallel_edges_and_isolated_ranks) {
    sweep_sizes(create_graph_group(WORLD, count_directed_edges, true), NEIGHBOR_ALLGATHER, 2, 20000);
    sweep_sizes(create_graph_group(WORLD, count_symmetric_edges, false), NEIGHBOR_ALLGATHER, 1, 3000);
}

/* Rank 0 fills the other ranks' receive queues, or their segment. */
CASE(small_calls_that_fill_the_receive_queue) {
    enum { CALL_COUNT = 1000 };
    static int data[CALL_COUNT], sums[CALL_COUNT];
    static MPI_Request requests[2 * CALL_COUNT];
    barrier();
    if (rank) usleep(20000);
    for (int i = 0; i < CALL_COUNT; i++) {
        data[i] = rank ? UNTOUCHED : i, sums[i] = i + rank;
        MPI_Ibcast(&data[i], 1, MPI_INT, 0, WORLD, &requests[2 * i]);
        MPI_Iallreduce(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[2 * i + 1]);
    }
    MPI_Waitall(2 * CALL_COUNT, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < CALL_COUNT; i++) CHECK(data[i] == i && sums[i] == i * size + size * (size - 1) / 2);
}

NAMED_CASE(with_megabyte_blocks) {
    Group world = describe_group(WORLD, 0);
    init_call_keyval();
    for (Kind kind = BCAST; kind < NEIGHBOR_ALLGATHER; kind++)
        for (int i = 0; i < 2; i++)
            run_call(&world, kind, i ? 1 + kind % 2 : BLOCKING, 1100000, hash_pair(kind, i + size));
}

/* A short case for jobs with many ranks. The last size exceeds the threshold of the large-message algorithms. */
NAMED_CASE(short_sweep) {
    Group ring = create_cartesian_group(WORLD, 1, &size, (int[]){1});
    run_calls(&ring, BARRIER, 8, 1);
    run_calls(&ring, BARRIER, 1000, 1);
    for (Kind kind = BCAST; kind < NEIGHBOR_ALLGATHER; kind++) {
        bool one_block = kind == BCAST || (KIND_TABLE[kind].traits & (IS_REDUCTION | BLOCK_PER_PEER)) == IS_REDUCTION;
        run_call(&ring, kind, BLOCKING, one_block ? 300000 : 300000 / size, hash_pair(kind, size));
    }
    MPI_Comm_free(&ring.comm);
}

MAIN(MPI_THREAD_SINGLE)
