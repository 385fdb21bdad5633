//! Reduce and reduce-scatter.

use tandem_common_ucx::Buffer;

use super::allreduce::run_recursive;
use super::gather::scatter_packed;
use super::{
    Batch, MAX_OUTSTANDING_PEERS, Partition, add_modulo, exchange_with_all, iter_powers_of_two_below, receive_reduced,
    subtract_modulo,
};
use crate::arguments::Operands;
use crate::link::{Link, Temporary};
use crate::{Algorithm, Blocks};

/// The most that a rank sends in a pairwise exchange before it receives, unless that is one block.
const MAX_BATCH_BYTES: usize = 128 << 10;

#[inline]
pub async fn reduce<L: Link>(link: L, algorithm: Algorithm, operands: &Operands<L::Reduction>, root: usize) {
    let Operands { input, output, reduction } = operands;
    if algorithm == Algorithm::Halving {
        return run_halving(link, operands, root).await;
    }
    if algorithm == Algorithm::Topology {
        return run_topology(link, operands, root).await;
    }
    if algorithm != Algorithm::Ring {
        return run_binomial(link, reduction, input, (link.rank() == root).then_some(output), root).await;
    }
    let (rank, size) = (link.rank(), link.size());
    let partition = Partition::new(input.len(), L::element_size(reduction), size);
    let block = |rank| partition.part(input, rank);
    if rank != root {
        let memory = link.allocate_temporary(block(rank).len());
        run_pairwise(link, reduction, block, &memory.buffer()).await;
        return link.send(root, &memory.buffer()).await;
    }
    run_pairwise(link, reduction, block, &partition.part(output, rank)).await;
    exchange_with_all(link, |_| None, |from| Some(partition.part(output, from)), || ()).await;
}

async fn run_halving<L: Link>(link: L, operands: &Operands<L::Reduction>, root: usize) {
    let Operands { input, output, reduction } = operands;
    let memory = (link.rank() != root).then(|| link.allocate_temporary(input.len()));
    run_recursive(link, reduction, input, &memory.as_ref().map_or(*output, Temporary::buffer), true, Some(root)).await;
}

/// Reduces in the link's [`Tree`](crate::topology::Tree), as a segment does. Only `root` accesses `output`.
pub(super) async fn run_topology<L: Link>(link: L, operands: &Operands<L::Reduction>, root: usize) {
    let Operands { input, output, reduction } = operands;
    let (rank, tree) = (link.rank(), link.find_tree().expect("only ranks that share memory select this algorithm"));
    // In place, the root's first operation overwrites its input.
    let memory = (rank == root || !tree.children.is_empty()).then(|| link.allocate_temporary(input.len()));
    let partial = memory.as_ref().map_or(*input, Temporary::buffer);
    link.copy(input, &partial);
    for &child in &tree.children {
        receive_reduced(link, child, reduction, &partial, &partial, false).await;
    }
    if let Some(target) = tree.parent.or((rank != root).then_some(root)) {
        link.send(target, &partial).await;
    }
    for (index, &top) in tree.top.iter().enumerate().filter(|_| rank == root) {
        match (index, top == rank) {
            (0, true) => link.copy(&partial, output),
            (0, false) => link.receive_next(top, output).await,
            (_, true) => link.reduce(reduction, output, &partial, output),
            (_, false) => receive_reduced(link, top, reduction, output, output, false).await,
        }
    }
}

/// Binomial-tree reduction. Each step merges adjacent ranges of ranks, so the operands stay in rank order for any
/// `root`. `output` is required at the root; other ranks may pass one as storage for partial results.
#[inline]
pub(super) async fn run_binomial<L: Link>(
    link: L,
    reduction: &L::Reduction,
    input: &Buffer,
    output: Option<&Buffer>,
    root: usize,
) {
    let (rank, size) = (link.rank(), link.size());
    let (mut partial, mut memory) = (*input, None);
    for range_len in iter_powers_of_two_below(size) {
        let (local_start, peer_start) = (rank & !(range_len - 1), (rank ^ range_len) & !(range_len - 1));
        if peer_start >= size {
            continue;
        }
        let root_is_in_peer_range = (peer_start..peer_start + range_len).contains(&root);
        let peer_leader = if root_is_in_peer_range { root } else { peer_start };
        if root_is_in_peer_range || rank != root && peer_start < local_start {
            return link.send(peer_leader, &partial).await;
        }
        let result = output
            .copied()
            .unwrap_or_else(|| memory.get_or_insert_with(|| link.allocate_temporary(input.len())).buffer());
        receive_reduced(link, peer_leader, reduction, &partial, &result, peer_start < local_start).await;
        partial = result;
    }
    output.iter().for_each(|output| link.copy(&partial, output));
}

/// Sends `block(peer)` to each peer, and reduces the blocks for this rank into `result`. `result` may alias
/// `block(rank)`, but no other block. With more than two ranks, the operator must be commutative.
#[inline]
pub(super) async fn run_pairwise<L: Link>(
    link: L,
    reduction: &L::Reduction,
    block: impl Fn(usize) -> Buffer,
    result: &Buffer,
) {
    let (rank, size) = (link.rank(), link.size());
    let mut partial = block(rank);
    if size == 2 {
        let send = link.send(1 - rank, &block(1 - rank));
        receive_reduced(link, 1 - rank, reduction, &partial, result, rank == 1).await;
        return send.await;
    }
    // Receives are posted one at a time, so sends are throttled to limit the unexpected messages at the peers.
    let batch_size = (MAX_BATCH_BYTES / partial.len().max(1)).clamp(1, MAX_OUTSTANDING_PEERS);
    let mut sends = Batch::new(link, batch_size.min(size - 1));
    for first in (1..size).step_by(batch_size) {
        let distances = first..size.min(first + batch_size);
        for to in distances.clone().map(|distance| add_modulo(rank, distance, size)) {
            sends.push(link.send(to, &block(to)));
        }
        for from in distances.map(|distance| subtract_modulo(rank, distance, size)) {
            receive_reduced(link, from, reduction, &partial, result, from < rank).await;
            partial = *result;
        }
        sends.wait_all().await;
    }
    link.copy(&partial, result);
}

#[inline]
pub async fn reduce_scatter<L: Link>(
    link: L,
    algorithm: Algorithm,
    operands: &Operands<L::Reduction>,
    blocks: &Blocks<'_>,
    in_place: bool,
) {
    let Operands { input, output, reduction } = operands;
    if algorithm != Algorithm::Ring {
        let memory = link.allocate_temporary(input.len());
        run_binomial(link, reduction, input, Some(&memory.buffer()), 0).await;
        return scatter_packed(link, &memory.buffer(), |rank| blocks.packed_len(0..rank), output).await;
    }
    // With `MPI_IN_PLACE`, `output` overlaps blocks that have not been sent yet.
    let memory = (in_place && link.rank() != 0).then(|| link.allocate_temporary(output.len()));
    let result = memory.as_ref().map_or(*output, Temporary::buffer);
    run_pairwise(link, reduction, |rank| blocks.get(rank), &result).await;
    link.copy(&result, output);
}
