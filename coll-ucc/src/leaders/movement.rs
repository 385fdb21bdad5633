//! The phases of the collectives that only move data. Leaders stage blocks in node order.

use tandem_common_ucx::Buffer;

use super::{Phases, split_evenly};
use crate::communicator::{Hierarchy, RankLocation};
use crate::link::LocalLink;
use crate::operation::{Allgather, Alltoall, Bcast, GatherScatter};
use crate::{Blocks, Collective};

/// More chunks would be too small for the leaders' algorithms to split again.
const MAX_BCAST_CHUNK_COUNT: usize = 8;

impl Phases<'_> {
    /// Copies a staged block, unless an error has left it undefined.
    pub(super) fn copy(&self, source: &Buffer, destination: &Buffer) {
        if !self.state.has_failed() {
            self.state.link().copy(source, destination);
        }
    }

    /// A node distributes one chunk while the next is in the network.
    pub(super) async fn bcast(&self, &Bcast { buffer, root }: &Bcast) {
        let RankLocation { node, local_rank } = self.hierarchy.locations[root];
        let starts_within_node = node == self.hierarchy.location.node && local_rank != 0;
        let chunk_len = buffer.len().div_ceil(buffer.len().div_ceil(self.get_chunk_bytes()).min(MAX_BCAST_CHUNK_COUNT));
        for offset in (0..buffer.len()).step_by(chunk_len) {
            let buffer = buffer.slice(offset..buffer.len().min(offset + chunk_len));
            if starts_within_node {
                self.run_within_node(&Bcast { buffer, root: local_rank as usize }).await;
            }
            self.run_among_leaders(&Bcast { buffer, root: node as usize }).await;
            if !starts_within_node {
                self.run_within_node(&Bcast { buffer, root: 0 }).await;
            }
        }
    }

    /// Gathers each rank's `local_block` into `staging` on its leader, or scatters them from there.
    fn exchange_with_leader(&self, is_scatter: bool, local_block: Buffer, staging: Buffer) -> impl Future<Output = ()> {
        let (local_block, root_blocks) = (Some(local_block), split_evenly(staging, local_block.len()));
        async move {
            self.run_within_node(&GatherScatter { is_scatter, is_v_variant: false, local_block, root_blocks, root: 0 })
                .await;
        }
    }

    pub(super) async fn gather_or_scatter(&self, call: &GatherScatter<'_>) {
        let Hierarchy { node, locations, location, rank, min_node_size, max_node_size, .. } = self.hierarchy;
        let (is_scatter, is_root, root) = (call.is_scatter, *rank == call.root, locations[call.root]);
        let (len, is_leader) = (call.size_in_bytes(locations.len()), location.local_rank == 0);
        let has_all_blocks = is_root || is_leader && location.node == root.node;
        let block_count = if has_all_blocks { locations.len() } else { usize::from(is_leader) * node.group().size() };
        let memory = self.allocate(block_count * len);
        let staging = memory.buffer();
        let root_blocks = if has_all_blocks { self.split_by_node(staging, len) } else { Blocks::UNUSED };
        let node_blocks = if has_all_blocks { root_blocks.get(root.node as usize) } else { staging };
        // In place, the root's own block makes a round trip, and a scatter must not write it.
        let unused_block = self.allocate(len);
        let local_block =
            call.local_block.unwrap_or(if is_scatter { unused_block.buffer() } else { call.root_blocks.get(*rank) });
        let among_leaders = GatherScatter {
            is_scatter,
            is_v_variant: min_node_size != max_node_size,
            local_block: (!has_all_blocks).then_some(node_blocks),
            root_blocks,
            root: root.node as usize,
        };
        let root_rank = if location.node == root.node { root.local_rank as usize } else { 0 };
        let root_and_staged_blocks = || {
            let staged = is_root.then(|| self.iter_staged_blocks(staging, len)).into_iter().flatten();
            staged.map(|(rank, staged)| (rank, call.root_blocks.get(rank), staged))
        };
        if is_scatter {
            root_and_staged_blocks().for_each(|(_, block, staged)| self.copy(&block, &staged));
            self.pass_within_node(root_rank, 0, &staging).await;
            self.run_among_leaders(&among_leaders).await;
        }
        self.exchange_with_leader(is_scatter, local_block, node_blocks).await;
        if !is_scatter {
            self.run_among_leaders(&among_leaders).await;
            self.pass_within_node(0, root_rank, &staging).await;
            root_and_staged_blocks().for_each(|(_, block, staged)| self.copy(&staged, &block));
        }
    }

    pub(super) async fn allgather(&self, call: &Allgather<'_>) {
        let Hierarchy { locations, location, rank, is_in_rank_order, .. } = self.hierarchy;
        let (first, total_len) = (call.receive.get(0), call.size_in_bytes(locations.len()));
        let len = first.len();
        // A receive buffer that is already in node order needs no staging.
        let is_dense = |&start: &*mut u8| call.receive.get(1).as_contiguous() == Some(start.wrapping_add(len));
        let start = first.as_contiguous().filter(|start| *is_in_rank_order && is_dense(start));
        let memory = self.allocate(if start.is_none() { total_len } else { 0 });
        let staging = start.map_or(memory.buffer(), |start| Buffer::contiguous(start, total_len));
        let nodes = self.split_by_node(staging, len);
        let local_block = self.check_len(call.send.unwrap_or_else(|| call.receive.get(*rank)), staging.slice(0..len));
        self.exchange_with_leader(false, local_block, nodes.get(location.node as usize)).await;
        self.run_among_leaders(&Allgather { send: None, receive: nodes }).await;
        self.run_within_node(&Bcast { buffer: staging, root: 0 }).await;
        for (rank, staged) in self.iter_staged_blocks(staging, len).filter(|_| start.is_none()) {
            self.copy(&staged, &call.receive.get(rank));
        }
    }

    /// Returns `block` if it has the length of `substitute`. Otherwise records an error and returns that.
    fn check_len(&self, block: Buffer, substitute: Buffer) -> Buffer {
        if block.len() == substitute.len() {
            return block;
        }
        self.copy(&block, &substitute);
        substitute
    }

    /// A leader gathers a row of blocks from each rank of its node, and exchanges one matrix with each other leader.
    pub(super) async fn alltoall(&self, call: &Alltoall<'_>) {
        let Hierarchy { node, locations, location, node_offsets, .. } = self.hierarchy;
        let (send, len) = (call.send.as_ref().unwrap_or(&call.receive), call.receive.get(0).len());
        let (row_len, row_count) =
            (locations.len() * len, if location.local_rank == 0 { node.group().size() } else { 0 });
        let memory = [row_len, row_count * row_len, row_count * row_len].map(|bytes| self.allocate(bytes));
        let [row, rows, matrices] = memory.each_ref().map(|memory| memory.buffer());
        let slice = |buffer: Buffer, first: usize, count: usize| buffer.slice(first * len..(first + count) * len);
        self.iter_staged_blocks(row, len).for_each(|(rank, staged)| self.copy(&send.get(rank), &staged));
        self.exchange_with_leader(false, row, rows).await;
        if row_count > 0 {
            for (&[first, end], source) in
                node_offsets.array_windows().flat_map(|node| (0..row_count).map(move |source| (node, source)))
            {
                let (count, offset) = (end - first, source * locations.len() + first);
                self.copy(&slice(rows, offset, count), &slice(matrices, first * row_count + source * count, count));
            }
            let [send, receive] = [matrices, rows].map(|buffer| self.split_by_node(buffer, row_count * len));
            self.run_among_leaders(&Alltoall { send: Some(send), receive }).await;
            for (source, target) in
                (0..locations.len()).flat_map(|source| (0..row_count).map(move |target| (source, target)))
            {
                self.copy(
                    &slice(rows, source * row_count + target, 1),
                    &slice(matrices, target * locations.len() + source, 1),
                );
            }
        }
        self.exchange_with_leader(true, row, matrices).await;
        self.iter_staged_blocks(row, len).for_each(|(rank, staged)| self.copy(&staged, &call.receive.get(rank)));
    }
}
