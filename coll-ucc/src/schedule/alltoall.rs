//! Alltoall, alltoallv and alltoallw.

use tandem_common_ucx::Buffer;

use super::{add_modulo, exchange, exchange_with_all, iter_powers_of_two_below, subtract_modulo};
use crate::link::{Link, Temporary};
use crate::{Algorithm, Blocks};

/// Larger groups skip empty blocks, because a sparse exchange would otherwise connect to every peer. Smaller groups
/// send them, so that a block that is empty on only one side causes an error instead of a hang.
const MAX_RANKS_FOR_EMPTY_BLOCKS: usize = 8;

#[inline]
pub async fn alltoall<L: Link>(link: L, algorithm: Algorithm, send: Option<&Blocks<'_>>, receive: &Blocks<'_>) {
    let (rank, size) = (link.rank(), link.size());
    if algorithm == Algorithm::Doubling {
        return run_bruck(link, send.unwrap_or(receive), receive).await;
    }
    let Some(send) = send else { return exchange_in_place(link, receive).await };
    let get_block = move |blocks: &Blocks, rank| Some(blocks.get(rank)).filter(|block| needs_transfer(block, size));
    let copy_local_block = || link.copy_own_block(&send.get(rank), &receive.get(rank));
    exchange_with_all(link, move |to| get_block(send, to), move |from| get_block(receive, from), copy_local_block)
        .await;
}

#[inline]
fn needs_transfer(block: &Buffer, size: usize) -> bool {
    size <= MAX_RANKS_FOR_EMPTY_BLOCKS || !block.is_empty()
}

/// Swaps blocks with one peer per step, so the temporary buffer contains only one block at a time.
async fn exchange_in_place<L: Link>(link: L, blocks: &Blocks<'_>) {
    let (rank, size) = (link.rank(), link.size());
    for peer in (0..size).map(|step| subtract_modulo(step, rank, size)).filter(|&peer| peer != rank) {
        let block = blocks.get(peer);
        if needs_transfer(&block, size) {
            let memory = link.allocate_temporary(block.len());
            link.copy(&block, &memory.buffer());
            exchange(link, peer, &memory.buffer(), peer, &block).await;
        }
    }
}

/// Bruck's algorithm, for equal blocks: the block for rank `rank + distance` is forwarded once for each set bit of
/// `distance`.
async fn run_bruck<L: Link>(link: L, send: &Blocks<'_>, receive: &Blocks<'_>) {
    let (rank, size, len) = (link.rank(), link.size(), receive.get(0).len());
    let max_forwarded_count = size.div_ceil(2);
    let memory = link.allocate_temporary((size + 2 * max_forwarded_count) * len);
    let blocks = |first: usize, count: usize| memory.buffer().slice(first * len..(first + count) * len);
    let (outgoing, incoming) = (size, size + max_forwarded_count);
    (0..size).for_each(|distance| link.copy(&send.get(add_modulo(rank, distance, size)), &blocks(distance, 1)));
    for bit in iter_powers_of_two_below(size) {
        let forwarded_blocks = || (0..size).filter(|distance| distance & bit != 0).enumerate();
        forwarded_blocks().for_each(|(index, distance)| link.copy(&blocks(distance, 1), &blocks(outgoing + index, 1)));
        let (to, from, count) =
            (add_modulo(rank, bit, size), subtract_modulo(rank, bit, size), forwarded_blocks().count());
        exchange(link, to, &blocks(outgoing, count), from, &blocks(incoming, count)).await;
        forwarded_blocks().for_each(|(index, distance)| link.copy(&blocks(incoming + index, 1), &blocks(distance, 1)));
    }
    (0..size).for_each(|distance| link.copy(&blocks(distance, 1), &receive.get(subtract_modulo(rank, distance, size))));
}
