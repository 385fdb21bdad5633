//! Queries Open MPI for a rank's neighbors.

use std::ffi::c_int;

use tandem_coll_ucc::operation::Neighbors;

use crate::abi::Communicator;
use crate::ompi::ompi;

const CARTESIAN: c_int = 1;
const GRAPH: c_int = 2;

/// # Safety
/// `communicator` is live and has a topology.
pub unsafe fn get_neighbors(communicator: *mut Communicator, rank: c_int) -> Neighbors {
    let ompi = ompi();
    let (mut kind, mut count, mut out_count, mut weighted) = (0, 0, 0, 0);
    // SAFETY: each array has the length that Open MPI just returned.
    let (sources, destinations) = unsafe {
        (ompi.PMPI_Topo_test)(communicator, &mut kind);
        match kind {
            CARTESIAN => {
                (ompi.PMPI_Cartdim_get)(communicator, &mut count);
                let shift = |dimension| {
                    let (mut lower, mut upper) = (0, 0);
                    (ompi.PMPI_Cart_shift)(communicator, dimension, 1, &mut lower, &mut upper);
                    [lower, upper]
                };
                let neighbors: Vec<_> = (0..count).flat_map(shift).collect();
                (neighbors.clone(), neighbors)
            }
            GRAPH => {
                (ompi.PMPI_Graph_neighbors_count)(communicator, rank, &mut count);
                let mut neighbors = vec![0; count as usize];
                (ompi.PMPI_Graph_neighbors)(communicator, rank, count, neighbors.as_mut_ptr());
                (neighbors.clone(), neighbors)
            }
            _ => {
                (ompi.PMPI_Dist_graph_neighbors_count)(communicator, &mut count, &mut out_count, &mut weighted);
                let (mut sources, mut destinations) = (vec![0; count as usize], vec![0; out_count as usize]);
                let mut weights = vec![0; sources.len().max(destinations.len()) + 1];
                let ignored = weights.as_mut_ptr();
                (ompi.PMPI_Dist_graph_neighbors)(
                    communicator,
                    count,
                    sources.as_mut_ptr(),
                    ignored,
                    out_count,
                    destinations.as_mut_ptr(),
                    ignored,
                );
                (sources, destinations)
            }
        }
    };
    let ranks = |ranks: Vec<c_int>| ranks.into_iter().map(|rank| usize::try_from(rank).ok()).collect();
    Neighbors { sources: ranks(sources), destinations: ranks(destinations), cartesian: kind == CARTESIAN }
}
