//! Broadcast.

use tandem_common_ucx::Buffer;

use super::allgather::run_ring;
use super::gather::scatter_in_place;
use super::{Batch, PackedBuffer, Partition, add_modulo, exchange_with_all, iter_powers_of_two_below, subtract_modulo};
use crate::Algorithm;
use crate::link::Link;

#[inline]
pub async fn bcast<L: Link>(link: L, algorithm: Algorithm, buffer: &Buffer, root: usize) {
    let size = link.size();
    match algorithm {
        Algorithm::Direct if link.rank() != root => link.receive_next(root, buffer).await,
        Algorithm::Direct if size == 2 => link.send(1 - root, buffer).await,
        Algorithm::Direct => {
            let packed = PackedBuffer::new(link, buffer, size - 1);
            let outgoing = packed.buffer;
            exchange_with_all(link, move |_| Some(outgoing), |_| None, || ()).await;
        }
        Algorithm::Ring if size > 1 => scatter_ring_allgather(link, buffer, root).await,
        Algorithm::Halving => scatter_doubling_allgather(link, buffer, root).await,
        _ => run_binomial(link, buffer, root).await,
    }
}

pub(super) async fn run_binomial<L: Link>(link: L, buffer: &Buffer, root: usize) {
    let size = link.size();
    let vrank = subtract_modulo(link.rank(), root, size);
    let subtree = get_subtree_size(vrank, size);
    if vrank != 0 {
        link.receive_next(add_modulo(root, get_parent_vrank(vrank), size), buffer).await;
    }
    let child_count = iter_powers_of_two_below(subtree).count();
    let (packed, mut batch) = (PackedBuffer::new(link, buffer, child_count), Batch::new(link, child_count));
    iter_powers_of_two_below(subtree)
        .rev()
        .for_each(|distance| batch.push(link.send(add_modulo(root, vrank + distance, size), &packed.buffer)));
    batch.wait_all().await;
}

/// In a binomial tree rooted at virtual rank 0, the subtree of `vrank` is `vrank..vrank + subtree_size(vrank, size)`.
pub(super) fn get_subtree_size(vrank: usize, size: usize) -> usize {
    if vrank == 0 { size } else { (vrank - get_parent_vrank(vrank)).min(size - vrank) }
}

pub(super) fn get_parent_vrank(vrank: usize) -> usize {
    vrank & (vrank - 1)
}

/// The root scatters one part to each other rank, and those run a ring allgather. No rank sends more than
/// `buffer.len()` bytes.
async fn scatter_ring_allgather<L: Link>(link: L, buffer: &Buffer, root: usize) {
    let size = link.size();
    let partition = Partition::new(buffer.len(), 64, size - 1);
    let vrank_to_rank = |vrank: usize| add_modulo(root, vrank + 1, size);
    if link.rank() == root {
        let get_part = |rank| Some(partition.part(buffer, subtract_modulo(rank, root, size) - 1));
        return exchange_with_all(link, get_part, |_| None, || ()).await;
    }
    let vrank = subtract_modulo(link.rank(), root, size) - 1;
    link.receive_next(root, &partition.part(buffer, vrank)).await;
    run_ring(link, vrank, size - 1, vrank_to_rank, |vrank| partition.part(buffer, vrank)).await;
}

/// A binomial scatter, then an allgather in which each step doubles the range of parts that a rank has.
async fn scatter_doubling_allgather<L: Link>(link: L, buffer: &Buffer, root: usize) {
    let size = link.size();
    let (partition, vrank) = (Partition::new(buffer.len(), 64, size), subtract_modulo(link.rank(), root, size));
    scatter_in_place(link, root, |vranks| buffer.slice(partition.range(vranks))).await;
    let mut batch = Batch::new(link, 4);
    for distance in iter_powers_of_two_below(size) {
        // A range of parts wraps around after the last part, so it consists of up to two slices.
        let get_parts_from = |first: usize| {
            let end = first + distance.min(size - distance);
            let parts = [first..end.min(size), 0..end.saturating_sub(size)].into_iter();
            parts.filter(|parts| !parts.is_empty()).map(|parts| buffer.slice(partition.range(parts)))
        };
        let (to, from) = (subtract_modulo(vrank, distance, size), add_modulo(vrank, distance, size));
        if to != 0 {
            get_parts_from(vrank).for_each(|parts| batch.push(link.send(add_modulo(root, to, size), &parts)));
        }
        if vrank != 0 {
            get_parts_from(from).for_each(|parts| batch.push(link.receive(add_modulo(root, from, size), &parts)));
        }
        batch.wait_all().await;
    }
}
