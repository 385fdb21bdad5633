//! Collectives between the two groups of an intercommunicator.

use tandem_common_ucx::{Buffer, Reduction};

use super::gather::scatter_packed;
use super::{Batch, bcast, exchange, reduce};
use crate::arguments::{IntercommOp, Operands, Root};
use crate::link::{Link, Temporary};
use crate::schedule::barrier::barrier;
use crate::{Algorithm, Blocks};

pub async fn run<L: Link<Reduction = Reduction>>(link: L, operation: &IntercommOp<'_>) {
    let remote = link.remote();
    match operation {
        IntercommOp::Barrier => {
            barrier(link, Algorithm::Doubling).await;
            if link.rank() == 0 {
                exchange(remote, 0, &Buffer::EMPTY, 0, &Buffer::EMPTY).await;
            }
            bcast::run_binomial(link, &Buffer::EMPTY, 0).await;
        }
        IntercommOp::Rooted { root: Root::Other, .. } | IntercommOp::Reduce { root: Root::Other, .. } => {}
        IntercommOp::Rooted { root: Root::Remote(_), local_block, .. } if local_block.is_empty() => {}
        IntercommOp::Rooted { root: Root::Remote(root), root_sends: true, local_block, .. } => {
            remote.receive(*root, local_block).await
        }
        IntercommOp::Rooted { root: Root::Remote(root), local_block, .. } => remote.send(*root, local_block).await,
        IntercommOp::Rooted { root_sends: true, root_blocks, .. } => {
            exchange_blocks(remote, root_blocks, &Blocks::UNUSED).await
        }
        IntercommOp::Rooted { root_blocks, .. } => exchange_blocks(remote, &Blocks::UNUSED, root_blocks).await,
        IntercommOp::Exchange { send, receive } => exchange_blocks(remote, send, receive).await,
        IntercommOp::Reduce { operands, root: Root::Remote(_) } if operands.input.is_empty() => {}
        IntercommOp::Reduce { operands, root: Root::Remote(root) } => remote.send(*root, &operands.input).await,
        IntercommOp::Reduce { operands, .. } => reduce_at_root(remote, operands).await,
        IntercommOp::Allreduce { operands } => {
            exchange_reductions(link, operands, &operands.output).await;
            bcast::run_binomial(link, &operands.output, 0).await;
        }
        IntercommOp::ReduceScatter { operands, blocks } => {
            let result = link.allocate_temporary(operands.input.len());
            exchange_reductions(link, operands, &result.buffer()).await;
            scatter_packed(link, &result.buffer(), |rank| blocks.packed_len(0..rank), &operands.output).await;
        }
    }
}

/// Sends and receives every block that is not empty.
async fn exchange_blocks<L: Link>(remote: L, send: &Blocks<'_>, receive: &Blocks<'_>) {
    let mut batch = Batch::new(remote, 2 * remote.size());
    for rank in 0..remote.size() {
        let (outgoing, incoming) = (send.get(rank), receive.get(rank));
        if !outgoing.is_empty() {
            batch.push(remote.send(rank, &outgoing));
        }
        if !incoming.is_empty() {
            batch.push(remote.receive(rank, &incoming));
        }
    }
    batch.wait_all().await;
}

/// Reduces the inputs in rank order, and holds only a few at a time.
async fn reduce_at_root<L: Link>(remote: L, Operands { output, reduction, .. }: &Operands<L::Reduction>) {
    const BUFFERED_BYTES: usize = 1 << 20;
    let Some(buffered_count) = BUFFERED_BYTES.checked_div(output.len()) else { return };
    let buffered_count = buffered_count.max(2).min(remote.size());
    let memory = remote.allocate_temporary(buffered_count * output.len());
    let inputs = Blocks::Regular { first: memory.buffer().slice(0..output.len()), stride: output.len() as isize };
    for first in (0..remote.size()).step_by(buffered_count) {
        let ranks = first..remote.size().min(first + buffered_count);
        let mut batch = Batch::new(remote, ranks.len());
        ranks.clone().for_each(|rank| batch.push(remote.receive(rank, &inputs.get(rank - first))));
        batch.wait_all().await;
        for rank in ranks {
            let input = inputs.get(rank - first);
            if rank == 0 { remote.copy(&input, output) } else { remote.reduce(reduction, output, &input, output) }
        }
    }
}

/// Stores the reduction of the remote group's inputs in `remote_result` on rank 0.
async fn exchange_reductions<L: Link>(link: L, operands: &Operands<L::Reduction>, remote_result: &Buffer) {
    let memory = link.allocate_temporary(operands.input.len());
    reduce::run_binomial(link, &operands.reduction, &operands.input, Some(&memory.buffer()), 0).await;
    if link.rank() == 0 {
        exchange(link.remote(), 0, &memory.buffer(), 0, remote_result).await;
    }
}
