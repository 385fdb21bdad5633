//! Replaces the device buffers of each collective with staging buffers in host memory.

use tandem_common_ucx::Buffer;
use tandem_common_ucx::gpu::Access::{self, Read, Unused, Update, Write};
use tandem_common_ucx::gpu::Staging;

use crate::operation::*;
use crate::{Blocks, Communicator};

impl Communicator {
    /// The number of ranks for which a send or receive buffer has a block.
    fn peer_count(&self) -> usize {
        self.remote_group().unwrap_or(self.group()).size()
    }
}

fn stage_blocks(blocks: &mut Blocks, staging: &mut Staging, count: usize, access: impl Fn(usize) -> Access) {
    let count = if matches!(blocks, Blocks::Regular { stride: 0, .. }) { count.min(1) } else { count };
    if !blocks.is_regular() {
        let listed = blocks.representatives_mut().iter_mut().enumerate();
        return listed.for_each(|(index, block)| staging.replace(block, access(index)));
    }
    let host = staging.replace_blocks((0..count).map(|index| (blocks.get(index), access(index))));
    if let (Some(host), Blocks::Regular { first, stride }) = (host, blocks) {
        *first = host.slice(0..first.len());
        *stride = if *stride == 0 { 0 } else { first.len() as isize };
    }
}

impl Operands {
    fn stage(&mut self, staging: &mut Staging, reads: bool, writes: bool) {
        let (read, write) = (if reads { Read } else { Unused }, if writes { Write } else { Unused });
        let first_byte = |buffer: &Buffer| buffer.slice(0..buffer.len().min(1));
        if first_byte(&self.input) == first_byte(&self.output) {
            staging.replace_in_place((&mut self.input, read), (&mut self.output, write));
        } else {
            staging.replace(&mut self.input, read);
            staging.replace(&mut self.output, write);
        }
    }

    /// Stages a reduce-scatter, whose blocks are consecutive ranges of the input.
    fn stage_reduce_scatter(&mut self, blocks: &mut Blocks, staging: &mut Staging) {
        let original_input = self.input;
        self.stage(staging, true, true);
        if self.input == original_input {
            return;
        }
        let mut end = 0;
        for block in blocks.representatives_mut() {
            *block = self.input.slice(end..end + block.len());
            end += block.len();
        }
        if let Blocks::Regular { stride, .. } = blocks {
            *stride = end as isize;
        }
    }
}

macro_rules! impl_stage {
    ($($name:ty => |$this:pat_param, $staging:pat_param, $communicator:pat_param| $body:expr;)*) => {$(
        impl Stage for $name {
            fn stage(&mut self, $staging: &mut Staging, $communicator: &Communicator) {
                let $this = self;
                $body
            }
        }
    )*};
}

impl_stage! {
    Barrier => |_, _, _| ();
    Reduce => |this, staging, communicator| this.operands.stage(staging, true, communicator.rank() == this.root);
    Allreduce => |this, staging, _| this.operands.stage(staging, true, true);
    ReduceScatter<'_> => |this, staging, _| this.operands.stage_reduce_scatter(&mut this.blocks, staging);
    Scan => |this, staging, _| this.operands.stage(staging, true, true);
    Exscan => |this, staging, communicator| this.operands.stage(staging, true, communicator.rank() > 0);
}

impl Stage for Bcast {
    const SUPPORTS_DEVICE_MESSAGES: bool = true;

    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator) {
        staging.replace(&mut self.buffer, if communicator.rank() == self.root { Read } else { Write });
    }
}

impl Stage for GatherScatter<'_> {
    const SUPPORTS_DEVICE_MESSAGES: bool = true;

    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator) {
        let (local_access, blocks_access) = if self.is_scatter { (Write, Read) } else { (Read, Write) };
        let in_place = self.local_block.is_none().then_some(self.root);
        self.local_block.iter_mut().for_each(|buffer| staging.replace(buffer, local_access));
        stage_blocks(&mut self.root_blocks, staging, communicator.peer_count(), |rank| {
            if in_place == Some(rank) { Read } else { blocks_access }
        });
    }
}

impl Stage for Allgather<'_> {
    const SUPPORTS_DEVICE_MESSAGES: bool = true;

    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator) {
        let in_place = self.send.is_none().then_some(communicator.rank());
        self.send.iter_mut().for_each(|buffer| staging.replace(buffer, Read));
        let access = |rank| if in_place == Some(rank) { Read } else { Write };
        stage_blocks(&mut self.receive, staging, communicator.peer_count(), access);
    }
}

impl Stage for Alltoall<'_> {
    const SUPPORTS_DEVICE_MESSAGES: bool = true;

    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator) {
        let access = if self.send.is_none() { Update } else { Write };
        self.send.iter_mut().for_each(|blocks| stage_blocks(blocks, staging, communicator.peer_count(), |_| Read));
        stage_blocks(&mut self.receive, staging, communicator.peer_count(), |_| access);
    }
}

impl Stage for Neighbor<'_> {
    fn stage(&mut self, staging: &mut Staging, _: &Communicator) {
        let Neighbors { sources, destinations, .. } = self.neighbors;
        stage_blocks(&mut self.send, staging, destinations.len(), |_| Read);
        stage_blocks(&mut self.receive, staging, sources.len(), |index| sources[index].map_or(Unused, |_| Write));
    }
}

impl Stage for IntercommOp<'_> {
    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator) {
        match self {
            Self::Barrier => {}
            Self::Rooted { root_sends, local_block, root_blocks, .. } => {
                staging.replace(local_block, if *root_sends { Write } else { Read });
                stage_blocks(
                    root_blocks,
                    staging,
                    communicator.peer_count(),
                    |_| if *root_sends { Read } else { Write },
                );
            }
            Self::Exchange { send, receive } => {
                stage_blocks(send, staging, communicator.peer_count(), |_| Read);
                stage_blocks(receive, staging, communicator.peer_count(), |_| Write);
            }
            Self::Reduce { operands, root } => {
                operands.stage(staging, matches!(root, Root::Remote(_)), *root == Root::This);
            }
            Self::Allreduce { operands } => operands.stage(staging, true, true),
            Self::ReduceScatter { operands, blocks } => operands.stage_reduce_scatter(blocks, staging),
        }
    }
}
