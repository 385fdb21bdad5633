//! Collectives across nodes that have several ranks: phases within each node, and a phase in which each node is one
//! participant. A payload then crosses the network once per node instead of once per rank.

mod hierarchy;
mod movement;
mod reduction;
mod relay;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::{Buffer, Scratch};

use crate::communicator::{Hierarchy, RankLocation};
use crate::libucc::TeamLease;
use crate::link::{CollectiveState, Link, LocalLink};
use crate::operation::{Barrier, Bcast, UccCall};
use crate::{Blocks, Collective, Communicator};

/// A leader stages the alltoall of its node in at most this many times `coll_leaders_chunk`.
const MAX_ALLTOALL_CHUNK_COUNT: usize = 16;

impl Communicator {
    /// Returns the hierarchy if `collective` runs on it. The result is equal on all ranks.
    #[inline]
    pub(crate) fn select_hierarchy(&self, collective: &impl Collective) -> Option<&Hierarchy> {
        if self.group().fits_in_shared_memory() || self.coll().overrides.forces_any(collective.kind()) {
            return None;
        }
        let (call, hierarchy) = (collective.as_ucc_call()?, self.get_hierarchy()?);
        let (settings, rank_count) = (self.common_module().settings(), self.group().size());
        let bytes = collective.size_in_bytes(rank_count);
        let is_selected = match call {
            UccCall::Barrier | UccCall::Bcast(_) | UccCall::GatherScatter(_) => true,
            UccCall::Allgather(call) => call.receive.is_regular(),
            UccCall::Alltoall(_) => {
                bytes <= settings.coll_leaders_block_limit.0
                    && bytes * rank_count * hierarchy.max_node_size / MAX_ALLTOALL_CHUNK_COUNT
                        <= settings.coll_leaders_chunk.0
            }
            UccCall::Reduce(..) | UccCall::Allreduce(_) | UccCall::ReduceScatter(_) => {
                hierarchy.is_in_rank_order || collective.reduction().is_some_and(|reduction| reduction.commutative)
            }
        };
        (is_selected && !collective.is_empty(rank_count)).then_some(hierarchy)
    }
}

/// Runs `call`, for which [`Communicator::select_hierarchy`] has returned `hierarchy`. Returns whether UCC ran a phase.
pub(crate) async fn run(
    state: &CollectiveState<'_>,
    hierarchy: &Hierarchy,
    lease: Option<&TeamLease<'_>>,
    call: UccCall<'_>,
) -> bool {
    let used_ucc = AtomicBool::new(false);
    let phases = Phases { state, hierarchy, lease, used_ucc: &used_ucc };
    match call {
        UccCall::Barrier => phases.barrier().await,
        UccCall::Bcast(call) => phases.bcast(call).await,
        UccCall::GatherScatter(call) if phases.should_relay(call) => phases.relay_blocks(call).await,
        UccCall::GatherScatter(call) => phases.gather_or_scatter(call).await,
        UccCall::Allgather(call) => phases.allgather(call).await,
        UccCall::Alltoall(call) => phases.alltoall(call).await,
        UccCall::Reduce(operands, root) => phases.reduce(operands, Some(root)).await,
        UccCall::Allreduce(operands) => phases.reduce(operands, None).await,
        UccCall::ReduceScatter(call) => phases.reduce_scatter(call).await,
    }
    used_ucc.load(Relaxed)
}

/// One running collective. An error does not stop it: the later phases propagate the error.
#[derive(Clone, Copy)]
struct Phases<'p> {
    state: &'p CollectiveState<'p>,
    hierarchy: &'p Hierarchy,
    /// For the team of the first column.
    lease: Option<&'p TeamLease<'p>>,
    used_ucc: &'p AtomicBool,
}

impl<'p> Phases<'p> {
    /// Only a blocking call uses the node's segment, since several nonblocking ones may reach a phase in any order.
    async fn run_within_node<C: Collective>(&self, collective: &C) {
        let node = &self.hierarchy.node;
        if !(collective.is_empty(node.group().size()) || self.state.is_blocking && self.try_run_on_segment(collective))
        {
            collective.schedule(self.state.link_within(node), node.select_algorithm(collective)).await;
        }
    }

    #[inline(never)]
    fn try_run_on_segment<C: Collective>(&self, collective: &C) -> bool {
        let node = &self.hierarchy.node;
        node.prepare_segment(collective).unwrap_or_else(|error| self.state.record_error(error));
        let selected = node.select_segment(collective);
        selected.inspect(|&(segment, order)| node.run_on_segment(self.state, segment, collective, order)).is_some()
    }

    /// Runs a phase on `column`, unless this rank is not in it.
    async fn run_across_nodes<C: Collective>(&self, column: Option<&Communicator>, collective: &C) {
        let Some(column) = column.filter(|column| !collective.is_empty(column.group().size())) else { return };
        if let Some((lease, call)) = self.lease.filter(|_| column.should_use_team(collective)).zip(collective.as_ucc_call())
            // SAFETY: `CollectiveState::new` requires valid buffers, and a rank with a lease is in the first column.
            && unsafe { call.try_run(self.state, column, lease) }.await
        {
            return self.used_ucc.store(true, Relaxed);
        }
        collective.schedule(self.state.link_within(column), column.select_algorithm(collective)).await;
    }

    fn run_among_leaders<C: Collective>(&self, collective: &C) -> impl Future<Output = ()> {
        self.run_across_nodes(self.hierarchy.get_leaders(), collective)
    }

    async fn barrier(&self) {
        // The final broadcast carries one byte, so that an empty message can propagate a leader's error to its node.
        let release = self.allocate(1);
        self.run_within_node(&Barrier).await;
        self.run_among_leaders(&Barrier).await;
        self.run_within_node(&Bcast { buffer: release.buffer(), root: 0 }).await;
    }

    fn allocate(&self, bytes: usize) -> Scratch<'p> {
        self.state.link().allocate_temporary(bytes)
    }

    fn get_chunk_bytes(&self) -> usize {
        self.hierarchy.node.common_module().settings().coll_leaders_chunk.0.max(1)
    }

    /// Moves `buffer` between two ranks of this node. Other ranks do nothing.
    async fn pass_within_node(&self, from: usize, to: usize, buffer: &Buffer) {
        let link = self.state.link_within(&self.hierarchy.node);
        match (link.rank() == from, link.rank() == to) {
            (true, false) => link.send(to, buffer).await,
            (false, true) => link.receive_next(from, buffer).await,
            _ => {}
        }
    }

    /// Splits `staging`, which has `block_len` bytes for each rank in node order, into a block for each node.
    fn split_by_node(&self, staging: Buffer, block_len: usize) -> Blocks<'p> {
        let Hierarchy { node, node_offsets, max_node_size, min_node_size, .. } = self.hierarchy;
        if min_node_size == max_node_size {
            return split_evenly(staging, max_node_size * block_len);
        }
        let get_block = |node: usize| staging.slice(node_offsets[node] * block_len..node_offsets[node + 1] * block_len);
        Blocks::from_fn(node.common_module(), node_offsets.len() - 1, get_block)
    }

    /// Each rank with its block in `staging`, which has `block_len` bytes for each rank in node order.
    fn iter_staged_blocks(&self, staging: Buffer, block_len: usize) -> impl Iterator<Item = (usize, Buffer)> {
        let get_block = move |&RankLocation { node, local_rank }| {
            let offset = (self.hierarchy.node_offsets[node as usize] + local_rank as usize) * block_len;
            staging.slice(offset..offset + block_len)
        };
        self.hierarchy.locations.iter().map(get_block).enumerate()
    }
}

fn split_evenly(buffer: Buffer, block_len: usize) -> Blocks<'static> {
    Blocks::Regular { first: buffer.slice(0..block_len.min(buffer.len())), stride: block_len as isize }
}
