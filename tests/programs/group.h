/* A description of any kind of communicator. Topology neighbors are computed here, not queried from MPI. */
#pragma once
#include "check.h"

enum { MAX_PEERS = 64 };

/* The peers that a collective exchanges blocks with. Incoming block j is block `source_block[j]` of rank
 * `source[j]`. */
typedef struct {
    int outgoing_count, incoming_count;
    int source[MAX_PEERS], source_block[MAX_PEERS];
} Edges;

typedef struct {
    MPI_Comm comm;
    int rank, size;
    int remote_size; /* equals `size` on an intracommunicator */
    bool is_inter;
    int side, remote_side; /* 0 or 1 for the two groups of an intercommunicator; otherwise both 0 */
    bool has_topology;
    Edges all_pairs, neighbors;
} Group;

static inline Group describe_group(MPI_Comm comm, int side) {
    Group group = {.comm = comm};
    int is_inter;
    MPI_Comm_rank(comm, &group.rank);
    MPI_Comm_size(comm, &group.size);
    MPI_Comm_test_inter(comm, &is_inter);
    group.remote_size = group.size;
    if (is_inter) {
        group.is_inter = true;
        group.side = side;
        group.remote_side = !side;
        MPI_Comm_remote_size(comm, &group.remote_size);
    }
    CHECK_AT_MOST(group.remote_size, MAX_PEERS);
    group.all_pairs.outgoing_count = group.all_pairs.incoming_count = group.remote_size;
    for (int j = 0; j < group.remote_size; j++)
        group.all_pairs.source[j] = j, group.all_pairs.source_block[j] = group.rank;
    return group;
}

/* Creates an intercommunicator between the first `first_group_size` ranks of `comm` and the rest. */
static inline Group create_intercomm_group(MPI_Comm comm, int first_group_size) {
    int comm_rank;
    MPI_Comm local_comm, intercomm;
    MPI_Comm_rank(comm, &comm_rank);
    MPI_Comm_split(comm, comm_rank >= first_group_size, 0, &local_comm);
    MPI_Intercomm_create(local_comm, 0, comm, comm_rank >= first_group_size ? 0 : first_group_size, 77, &intercomm);
    MPI_Comm_free(&local_comm);
    return describe_group(intercomm, comm_rank >= first_group_size);
}

/* A block sent in one direction arrives from the opposite direction, even if both neighbors are the same rank. */
static inline Group create_cartesian_group(MPI_Comm comm, int dim_count, const int *sizes, const int *periodic) {
    MPI_Comm cartesian_comm;
    MPI_Cart_create(comm, dim_count, sizes, periodic, 0, &cartesian_comm);
    Group group = describe_group(cartesian_comm, 0);
    group.has_topology = true;
    group.neighbors.outgoing_count = group.neighbors.incoming_count = 2 * dim_count;
    for (int d = dim_count - 1, stride = 1; d >= 0; stride *= sizes[d--])
        for (int j = 2 * d; j < 2 * d + 2; j++) {
            int coordinate = group.rank / stride % sizes[d], neighbor_coordinate = coordinate + (j % 2 ? 1 : -1);
            bool exists = periodic[d] || (neighbor_coordinate >= 0 && neighbor_coordinate < sizes[d]);
            group.neighbors.source[j] =
                exists ? group.rank + ((neighbor_coordinate + sizes[d]) % sizes[d] - coordinate) * stride
                       : MPI_PROC_NULL;
            group.neighbors.source_block[j] = j ^ 1;
        }
    return group;
}

/* Creates a graph topology with `count_edges(source_rank, target_rank)` parallel edges between two ranks. Unless
 * `distributed` is set, `count_edges` must be symmetric. */
static inline Group create_graph_group(MPI_Comm comm, int (*count_edges)(int source_rank, int target_rank),
                                       bool distributed) {
    Group parent = describe_group(comm, 0);
    int rank_count = parent.size;
    int local_rank = parent.rank;
    int end_indices[rank_count];
    int targets[rank_count * MAX_PEERS];
    int edge_count = 0;
    Edges local_edges = {0};
    for (int source_rank = 0; source_rank < rank_count; source_rank++) {
        int first_edge = edge_count;
        for (int target_rank = rank_count - 1; target_rank >= 0; target_rank--)
            for (int k = 0; k < count_edges(source_rank, target_rank); k++, edge_count++) {
                targets[edge_count] = target_rank;
                if (target_rank == local_rank) {
                    local_edges.source[local_edges.incoming_count] = source_rank;
                    local_edges.source_block[local_edges.incoming_count++] = edge_count - first_edge;
                }
            }
        end_indices[source_rank] = edge_count;
        if (source_rank == local_rank) local_edges.outgoing_count = edge_count - first_edge;
    }
    MPI_Comm graph_comm;
    int *local_targets = targets + end_indices[local_rank] - local_edges.outgoing_count;
    if (distributed) {
        int weights[MAX_PEERS] = {0};
        MPI_Dist_graph_create_adjacent(comm, local_edges.incoming_count, local_edges.source, weights,
                                       local_edges.outgoing_count, local_targets, weights, MPI_INFO_NULL, 0,
                                       &graph_comm);
    } else {
        /* MPI_Graph_create has one adjacency list for both directions, so blocks arrive in the order of that list. */
        Edges by_source = local_edges;
        for (int j = 0, k = 0; j < local_edges.incoming_count; j++, k++) {
            if (j == 0 || local_targets[j] != local_targets[j - 1])
                for (k = 0; by_source.source[k] != local_targets[j];) k++;
            local_edges.source[j] = by_source.source[k], local_edges.source_block[j] = by_source.source_block[k];
        }
        MPI_Graph_create(comm, rank_count, end_indices, targets, 0, &graph_comm);
    }
    Group group = describe_group(graph_comm, 0);
    group.has_topology = true, group.neighbors = local_edges;
    return group;
}
