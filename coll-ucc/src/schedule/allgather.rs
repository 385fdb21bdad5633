//! Allgather and allgatherv.

use tandem_common_ucx::Buffer;

use super::{PackedBuffer, add_modulo, exchange, exchange_with_all, iter_powers_of_two_below, subtract_modulo};
use crate::link::{Link, Temporary};
use crate::{Algorithm, Blocks};

#[inline]
pub async fn allgather<L: Link>(link: L, algorithm: Algorithm, send: Option<&Buffer>, receive: &Blocks<'_>) {
    let (rank, size) = (link.rank(), link.size());
    let destination = receive.get(rank);
    let local_block = send.unwrap_or(&destination);
    match algorithm {
        Algorithm::Direct => run_direct(link, local_block, |rank| receive.get(rank)).await,
        Algorithm::Ring => {
            link.copy(local_block, &destination);
            run_ring(link, rank, size, |vrank| vrank, |rank| receive.get(rank)).await;
        }
        _ => run_bruck(link, local_block, receive).await,
    }
}

#[inline]
pub(super) async fn run_direct<L: Link>(link: L, local_block: &Buffer, block: impl Fn(usize) -> Buffer) {
    let (rank, size) = (link.rank(), link.size());
    let packed = PackedBuffer::new(link, local_block, size - 1);
    let (outgoing, block) = (packed.buffer, &block);
    exchange_with_all(
        link,
        move |_| Some(outgoing),
        move |from| Some(block(from)),
        || link.copy_own_block(local_block, &block(rank)),
    )
    .await;
}

/// Ring allgather among `size` virtual ranks. Each starts with `block(vrank)`.
pub(super) async fn run_ring<L: Link>(
    link: L,
    vrank: usize,
    size: usize,
    vrank_to_rank: impl Fn(usize) -> usize,
    block: impl Fn(usize) -> Buffer,
) {
    let (next, previous) = (vrank_to_rank(add_modulo(vrank, 1, size)), vrank_to_rank(subtract_modulo(vrank, 1, size)));
    for step in 1..size {
        exchange(
            link,
            next,
            &block(subtract_modulo(vrank, step - 1, size)),
            previous,
            &block(subtract_modulo(vrank, step, size)),
        )
        .await;
    }
}

/// Bruck's algorithm: each step doubles the number of blocks that a rank has. They are packed in cyclic rank order,
/// starting with the local block.
async fn run_bruck<L: Link>(link: L, local_block: &Buffer, receive: &Blocks<'_>) {
    let (rank, size) = (link.rank(), link.size());
    let memory = link.allocate_temporary(receive.packed_len(0..size));
    let gathered = memory.buffer();
    let get_prefix_len = |count: usize| {
        receive.packed_len(rank..size.min(rank + count)) + receive.packed_len(0..(rank + count).saturating_sub(size))
    };
    link.copy(local_block, &gathered.slice(0..get_prefix_len(1)));
    for distance in iter_powers_of_two_below(size) {
        let count = distance.min(size - distance);
        let (outgoing, incoming) =
            (0..get_prefix_len(count), get_prefix_len(distance)..get_prefix_len(distance + count));
        let (to, from) = (subtract_modulo(rank, distance, size), add_modulo(rank, distance, size));
        exchange(link, to, &gathered.slice(outgoing), from, &gathered.slice(incoming)).await;
    }
    let mut offset = 0;
    for block in (0..size).map(|distance| receive.get(add_modulo(rank, distance, size))) {
        link.copy(&gathered.slice(offset..offset + block.len()), &block);
        offset += block.len();
    }
}
