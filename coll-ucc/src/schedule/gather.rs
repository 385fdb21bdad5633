//! Gather and scatter.

use std::ops::Range;

use tandem_common_ucx::Buffer;

use super::bcast::{get_parent_vrank, get_subtree_size};
use super::{Batch, add_modulo, exchange_with_all, iter_powers_of_two_below, subtract_modulo};
use crate::Algorithm;
use crate::arguments::GatherScatter;
use crate::link::{Link, Temporary};

#[expect(clippy::manual_async_fn, reason = "the attribute of an `async fn` does not inline its body")]
#[inline(always)]
pub fn gather_or_scatter<L: Link>(link: L, algorithm: Algorithm, call: &GatherScatter<'_>) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let GatherScatter { is_scatter, root, .. } = *call;
        if algorithm == Algorithm::Tree {
            return run_binomial(link, call).await;
        }
        if link.rank() != root {
            let local_block = call.local_block.unwrap_or_default();
            return if is_scatter { link.receive_next(root, &local_block) } else { link.send(root, &local_block) }
                .await;
        }
        let copy_local_block = || {
            if let Some(local_block) = &call.local_block {
                copy_with_parent(link, is_scatter, local_block, &call.root_blocks.get(root));
            }
        };
        let get_block = move |rank| Some(call.root_blocks.get(rank));
        exchange_with_all(
            link,
            move |rank| get_block(rank).filter(|_| is_scatter),
            move |rank| get_block(rank).filter(|_| !is_scatter),
            copy_local_block,
        )
        .await;
    }
}

/// Starts a transfer with a parent: a send in a gather, a receive in a scatter. For a child, pass `!scatter`.
#[inline]
fn transfer_with_parent<L: Link>(link: L, is_scatter: bool, peer: usize, buffer: &Buffer) -> L::Transfer {
    if is_scatter { link.receive(peer, buffer) } else { link.send(peer, buffer) }
}

#[inline]
fn copy_with_parent<L: Link>(link: L, is_scatter: bool, child_buffer: &Buffer, parent_buffer: &Buffer) {
    if is_scatter {
        link.copy_with_progress(parent_buffer, child_buffer)
    } else {
        link.copy_with_progress(child_buffer, parent_buffer)
    }
}

/// Binomial-tree gather or scatter of equal blocks. Each rank buffers its subtree's blocks in virtual rank order.
async fn run_binomial<L: Link>(link: L, call: &GatherScatter<'_>) {
    let GatherScatter { is_scatter, root, .. } = *call;
    let size = link.size();
    let vrank = subtract_modulo(link.rank(), root, size);
    let (local_block, subtree) =
        (call.local_block.unwrap_or_else(|| call.root_blocks.get(root)), get_subtree_size(vrank, size));
    let memory = link.allocate_temporary(subtree * local_block.len());
    let subtree_blocks = |first: usize, count: usize| {
        memory.buffer().slice(first * local_block.len()..(first + count) * local_block.len())
    };
    let exchange_with_parent = async || {
        if vrank != 0 {
            return transfer_with_parent(
                link,
                is_scatter,
                add_modulo(root, get_parent_vrank(vrank), size),
                &subtree_blocks(0, subtree),
            )
            .await;
        }
        for index in usize::from(call.local_block.is_none())..size {
            copy_with_parent(
                link,
                is_scatter,
                &subtree_blocks(index, 1),
                &call.root_blocks.get(add_modulo(root, index, size)),
            );
        }
    };
    if is_scatter {
        exchange_with_parent().await;
    }
    let mut batch = Batch::new(link, iter_powers_of_two_below(subtree).count());
    for distance in iter_powers_of_two_below(subtree).rev() {
        let blocks = subtree_blocks(distance, get_subtree_size(vrank + distance, size));
        batch.push(transfer_with_parent(link, !is_scatter, add_modulo(root, vrank + distance, size), &blocks));
    }
    if call.local_block.is_some() {
        copy_with_parent(link, is_scatter, &local_block, &subtree_blocks(0, 1));
    }
    batch.wait_all().await;
    if !is_scatter {
        exchange_with_parent().await;
    }
}

/// Scatters `packed` from rank 0. `offset(rank)` is the byte offset of the block of `rank`, and is known on all ranks.
pub(super) async fn scatter_packed<L: Link>(
    link: L,
    packed: &Buffer,
    offset: impl Fn(usize) -> usize,
    local_block: &Buffer,
) {
    let blocks = |ranks: Range<usize>| packed.slice(offset(ranks.start)..offset(ranks.end));
    scatter_in_place(link, 0, blocks).await;
    link.copy(&blocks(link.rank()..link.rank() + 1), local_block);
}

/// Binomial scatter after which each rank has the blocks of its subtree. `blocks` maps a range of virtual ranks, where
/// `root` is 0, to its buffer.
pub(super) async fn scatter_in_place<L: Link>(link: L, root: usize, blocks: impl Fn(Range<usize>) -> Buffer) {
    let size = link.size();
    let vrank = subtract_modulo(link.rank(), root, size);
    let subtree = |subtree_root: usize| blocks(subtree_root..subtree_root + get_subtree_size(subtree_root, size));
    if vrank != 0 {
        link.receive_next(add_modulo(root, get_parent_vrank(vrank), size), &subtree(vrank)).await;
    }
    let children = || iter_powers_of_two_below(get_subtree_size(vrank, size)).map(|distance| vrank + distance);
    let mut batch = Batch::new(link, children().count());
    children().rev().for_each(|child| batch.push(link.send(add_modulo(root, child, size), &subtree(child))));
    batch.wait_all().await;
}
