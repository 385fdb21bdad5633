//! A gather or scatter of long blocks. Each leader forwards those of its node in chunks, so that the root has one
//! connection per node and a leader stages only two chunks.

use tandem_common_ucx::Buffer;

use super::Phases;
use crate::Collective;
use crate::communicator::Hierarchy;
use crate::link::{ChannelLink, ChannelTransfer, Link};
use crate::operation::GatherScatter;
use crate::schedule::{Batch, MAX_OUTSTANDING_PEERS};

fn start_transfer<'l>(link: ChannelLink<'l>, is_send: bool, peer: usize, buffer: &Buffer) -> ChannelTransfer<'l> {
    if is_send { link.send(peer, buffer) } else { link.receive(peer, buffer) }
}

impl Phases<'_> {
    pub(super) fn should_relay(&self, call: &GatherScatter<'_>) -> bool {
        let limit = self.state.common_module.settings().coll_leaders_block_limit.0;
        call.size_in_bytes(self.hierarchy.locations.len()) > limit
    }

    fn iter_chunks(&self, block: Buffer) -> impl Iterator<Item = Buffer> {
        let chunk_len = self.get_chunk_bytes();
        (0..block.len()).step_by(chunk_len).map(move |offset| block.slice(offset..block.len().min(offset + chunk_len)))
    }

    pub(super) async fn relay_blocks(&self, call: &GatherScatter<'_>) {
        let Hierarchy { locations, location, rank, .. } = self.hierarchy;
        let (link, block, is_send) = (self.state.link(), call.local_block.unwrap_or_default(), !call.is_scatter);
        if *rank == call.root {
            return self.exchange_with_nodes(call).await;
        } else if location.node == locations[call.root].node {
            return start_transfer(link, is_send, call.root, &block).await;
        }
        let node = self.state.link_within(&self.hierarchy.node);
        if location.local_rank > 0 {
            for chunk in self.iter_chunks(block) {
                start_transfer(node, is_send, 0, &chunk).await;
            }
            return;
        }
        let own_transfer = start_transfer(link, is_send, call.root, &block);
        let memory = [(); 2].map(|()| self.allocate(block.len().min(self.get_chunk_bytes())));
        let (mut sends, mut index) = ([(); 2].map(|()| ChannelTransfer::default()), 0);
        for local_rank in 1..self.hierarchy.node.group().size() {
            let (from, to) =
                if is_send { ((node, local_rank), (link, call.root)) } else { ((link, call.root), (node, local_rank)) };
            for chunk in self.iter_chunks(block) {
                let staged = memory[index].buffer().slice(0..chunk.len());
                std::mem::take(&mut sends[index]).await;
                from.0.receive(from.1, &staged).await;
                (sends[index], index) = (to.0.send(to.1, &staged), 1 - index);
            }
        }
        for transfer in sends.into_iter().chain([own_transfer]) {
            transfer.await;
        }
    }

    /// The root's part. It serves all nodes in turn, so that they work at the same time.
    async fn exchange_with_nodes(&self, call: &GatherScatter<'_>) {
        let Hierarchy { ranks_by_node, node_offsets, location, max_node_size, .. } = self.hierarchy;
        let (link, root_block) = (self.state.link(), call.root_blocks.get(call.root));
        let (mut batch, chunk_len) = (Batch::new(link, MAX_OUTSTANDING_PEERS), self.get_chunk_bytes());
        let mut local_block = call.local_block;
        let mut copy_local_block = || match local_block.take() {
            Some(block) if call.is_scatter => link.copy_with_progress(&root_block, &block),
            Some(block) => link.copy_with_progress(&block, &root_block),
            None => {}
        };
        for local_rank in 0..*max_node_size {
            for offset in (0..root_block.len()).step_by(chunk_len) {
                for (node, &[first, end]) in node_offsets.array_windows().enumerate() {
                    let Some(&owner) = ranks_by_node[first..end].get(local_rank) else { continue };
                    let (owner, block) = (owner as usize, call.root_blocks.get(owner as usize));
                    let (peer, part) = match node == location.node as usize || local_rank == 0 {
                        true if offset > 0 || owner == call.root => continue,
                        true => (owner, block),
                        false => {
                            (ranks_by_node[first] as usize, block.slice(offset..block.len().min(offset + chunk_len)))
                        }
                    };
                    if batch.is_full() {
                        copy_local_block();
                        batch.wait_all().await;
                    }
                    batch.push(start_transfer(link, call.is_scatter, peer, &part));
                }
            }
        }
        copy_local_block();
        batch.wait_all().await;
    }
}
