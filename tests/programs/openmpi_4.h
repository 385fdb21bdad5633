/* Lets the programs compile with Open MPI 4.1, which implements MPI 3.1. */
#pragma once
#include <mpi.h>
#if defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>

#define MPI_Allgather_init MPIX_Allgather_init
#define MPI_Allgatherv_init MPIX_Allgatherv_init
#define MPI_Allreduce_init MPIX_Allreduce_init
#define MPI_Alltoall_init MPIX_Alltoall_init
#define MPI_Alltoallv_init MPIX_Alltoallv_init
#define MPI_Alltoallw_init MPIX_Alltoallw_init
#define MPI_Barrier_init MPIX_Barrier_init
#define MPI_Bcast_init MPIX_Bcast_init
#define MPI_Exscan_init MPIX_Exscan_init
#define MPI_Gather_init MPIX_Gather_init
#define MPI_Gatherv_init MPIX_Gatherv_init
#define MPI_Reduce_init MPIX_Reduce_init
#define MPI_Reduce_scatter_init MPIX_Reduce_scatter_init
#define MPI_Reduce_scatter_block_init MPIX_Reduce_scatter_block_init
#define MPI_Scan_init MPIX_Scan_init
#define MPI_Scatter_init MPIX_Scatter_init
#define MPI_Scatterv_init MPIX_Scatterv_init
#define MPI_Neighbor_allgather_init MPIX_Neighbor_allgather_init
#define MPI_Neighbor_allgatherv_init MPIX_Neighbor_allgatherv_init
#define MPI_Neighbor_alltoall_init MPIX_Neighbor_alltoall_init
#define MPI_Neighbor_alltoallv_init MPIX_Neighbor_alltoallv_init
#define MPI_Neighbor_alltoallw_init MPIX_Neighbor_alltoallw_init

/* Replaces a nonblocking call that 4.1 lacks with the blocking one. */
#define COMPLETE_AT_ONCE(call, request) (*(request) = MPI_REQUEST_NULL, call)
#define MPI_Isendrecv(send, send_count, send_type, to, send_tag, receive, count, type, from, tag, comm, request) \
    COMPLETE_AT_ONCE(MPI_Sendrecv(send, send_count, send_type, to, send_tag, receive, count, type, from, tag, comm, \
                                  MPI_STATUS_IGNORE), request)
#define MPI_Isendrecv_replace(buffer, count, type, to, send_tag, from, tag, comm, request) \
    COMPLETE_AT_ONCE(MPI_Sendrecv_replace(buffer, count, type, to, send_tag, from, tag, comm, MPI_STATUS_IGNORE), request)
#endif
