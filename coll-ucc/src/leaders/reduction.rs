//! The phases of the reductions. Their order depends only on the placement and on the size.

use tandem_common_ucx::{Buffer, Scratch};

use super::Phases;
use crate::communicator::Hierarchy;
use crate::fork::run_concurrently;
use crate::link::CollectiveState;
use crate::operation::{Allgather, Allreduce, Bcast, GatherScatter, Operands, Reduce, ReduceScatter};
use crate::schedule::Partition;
use crate::{Blocks, Communicator};

/// The division of a pass among the first ranks of a node.
#[derive(Clone, Copy)]
struct Chunks {
    partition: Partition,
    column_count: usize,
}

impl Chunks {
    fn get(self, buffer: &Buffer, local_rank: usize) -> Buffer {
        if local_rank < self.column_count { self.partition.part(buffer, local_rank) } else { Buffer::EMPTY }
    }

    fn split(self, node: &Communicator, buffer: Buffer) -> Blocks<'_> {
        Blocks::from_fn(node.common_module(), node.group().size(), |rank| self.get(&buffer, rank))
    }
}

/// One part of a reduction's data.
struct Pass<'p> {
    /// The part of the input, and the buffer for this rank's chunk of the result.
    operands: Operands,
    /// The part of the output, if this rank has one.
    output: Option<Buffer>,
    root: Option<usize>,
    chunks: Chunks,
    _memory: Scratch<'p>,
}

impl Phases<'_> {
    /// A reduce, or an allreduce if `root` is `None`. It runs in passes, in which up to `min_node_size` ranks of each
    /// node lead one chunk each. While one pass is in the network, a node ends the previous one and begins the next.
    pub(super) async fn reduce(&self, operands: &Operands, root: Option<usize>) {
        let (len, element_size) = (operands.input.len(), operands.reduction.element_size());
        let chunk_count = len.div_ceil(self.get_chunk_bytes().max(element_size));
        let column_count = chunk_count.min(self.hierarchy.min_node_size);
        let pass_count = chunk_count.div_ceil(column_count);
        let passes = Partition::new(len, element_size, pass_count);
        let has_output = root.is_none_or(|root| root == self.hierarchy.rank);
        let local_rank = self.hierarchy.location.local_rank as usize;
        let create_pass = |index| {
            let input = passes.part(&operands.input, index);
            let chunks = Chunks { partition: Partition::new(input.len(), element_size, column_count), column_count };
            let output = has_output.then(|| passes.part(&operands.output, index));
            let memory = self.allocate(if has_output { 0 } else { chunks.get(&input, local_rank).len() });
            let partial = output.map_or(memory.buffer(), |output| chunks.get(&output, local_rank));
            Pass { operands: Operands { input, output: partial, ..*operands }, output, root, chunks, _memory: memory }
        };
        let (mut previous, mut next) = (None, Some(create_pass(0)));
        self.begin_pass(next.as_ref()).await;
        let mut indices = 1..pass_count;
        while let Some(current) = std::mem::replace(&mut next, indices.next().map(create_pass)) {
            let (Phases { hierarchy, lease, used_ucc, .. }, may_run_in_background) =
                (*self, operands.reduction.builtin.is_some());
            let in_network = async |state: &CollectiveState| {
                Phases { state, hierarchy, lease, used_ucc }.reduce_across_nodes(&current).await
            };
            if pass_count == 1 {
                in_network(self.state).await;
            } else {
                let within_node = async {
                    self.end_pass(previous.as_ref()).await;
                    self.begin_pass(next.as_ref()).await;
                };
                // SAFETY: the passes have disjoint parts of the valid buffers, and the two phases have different groups.
                unsafe { run_concurrently(self.state, may_run_in_background, in_network, within_node) }.await;
            }
            previous = Some(current);
        }
        self.end_pass(previous.as_ref()).await;
    }

    async fn begin_pass(&self, pass: Option<&Pass<'_>>) {
        let Some(&Pass { operands, chunks, .. }) = pass else { return };
        if chunks.column_count == 1 {
            self.run_within_node(&Reduce { operands, root: 0 }).await;
        } else {
            // In place, the output is this rank's own block, which no schedule sends.
            let blocks = chunks.split(&self.hierarchy.node, operands.input);
            self.run_within_node(&ReduceScatter { operands, blocks, in_place: false }).await;
        }
    }

    async fn reduce_across_nodes(&self, pass: &Pass<'_>) {
        let Hierarchy { column, locations, location, .. } = self.hierarchy;
        let column = column.as_ref().filter(|_| (location.local_rank as usize) < pass.chunks.column_count);
        let operands = Operands { input: pass.operands.output, ..pass.operands };
        match pass.root {
            Some(root) => {
                self.run_across_nodes(column, &Reduce { operands, root: locations[root].node as usize }).await
            }
            None => self.run_across_nodes(column, &Allreduce { operands }).await,
        }
    }

    async fn end_pass(&self, pass: Option<&Pass<'_>>) {
        let Some(&Pass { operands, output, root, chunks, .. }) = pass else { return };
        let Hierarchy { node, locations, location, .. } = self.hierarchy;
        if let Some(root) = root.map(|root| locations[root]) {
            for leader in (0..chunks.column_count).filter(|_| location.node == root.node) {
                let chunk = output.map_or(operands.output, |output| chunks.get(&output, leader));
                self.pass_within_node(leader, root.local_rank as usize, &chunk).await;
            }
        } else if let Some(output) = output {
            match chunks.column_count {
                1 => self.run_within_node(&Bcast { buffer: output, root: 0 }).await,
                _ => self.run_within_node(&Allgather { send: None, receive: chunks.split(node, output) }).await,
            }
        }
    }

    pub(super) async fn reduce_scatter(&self, ReduceScatter { operands, blocks, .. }: &ReduceScatter<'_>) {
        let Hierarchy { node, locations, location, node_offsets, is_in_rank_order, .. } = self.hierarchy;
        let (common_module, is_leader) = (node.common_module(), location.local_rank == 0);
        let sum_memory = self.allocate(if is_leader { operands.input.len() } else { 0 });
        let sum = sum_memory.buffer();
        self.run_within_node(&Reduce { operands: Operands { output: sum, ..*operands }, root: 0 }).await;
        let (mut result_memory, mut root_blocks) = (None, Blocks::UNUSED);
        if is_leader {
            // The byte offset of each rank's block, in node order.
            let mut offsets = vec![0; locations.len() + 1];
            let positions =
                || locations.iter().map(|at| node_offsets[at.node as usize] + at.local_rank as usize).enumerate();
            positions().for_each(|(rank, position)| offsets[position + 1] = blocks.get(rank).len());
            (1..offsets.len()).for_each(|position| offsets[position] += offsets[position - 1]);
            let sorted_memory = (!is_in_rank_order).then(|| self.allocate(sum.len()));
            let (input, mut remaining) = (sorted_memory.as_ref().map_or(sum, |memory| memory.buffer()), sum);
            for (_, position) in positions().filter(|_| !is_in_rank_order) {
                let block = input.slice(offsets[position]..offsets[position + 1]);
                self.copy(&remaining.slice(0..block.len()), &block);
                remaining = remaining.slice(block.len()..remaining.len());
            }
            let get_node_block =
                |node: usize| input.slice(offsets[node_offsets[node]]..offsets[node_offsets[node + 1]]);
            let output = result_memory.insert(self.allocate(get_node_block(location.node as usize).len())).buffer();
            let blocks = Blocks::from_fn(common_module, node_offsets.len() - 1, get_node_block);
            self.run_among_leaders(&ReduceScatter {
                operands: Operands { input, output, ..*operands },
                blocks,
                in_place: false,
            })
            .await;
            let offsets = &offsets[node_offsets[location.node as usize]..];
            let get_block = |rank: usize| output.slice(offsets[rank] - offsets[0]..offsets[rank + 1] - offsets[0]);
            root_blocks = Blocks::from_fn(common_module, node.group().size(), get_block);
        }
        let local_block = Some(operands.output);
        self.run_within_node(&GatherScatter {
            is_scatter: true,
            is_v_variant: true,
            local_block,
            root_blocks,
            root: 0,
        })
        .await;
        drop(result_memory);
    }
}
