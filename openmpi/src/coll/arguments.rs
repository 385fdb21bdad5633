//! Converts the arguments of each MPI collective to an operation of `coll-ucc`.
//!
//! Arguments that MPI ignores on a rank may be garbage there, so each is read only where it is significant.
//!
//! # Safety
//! Every function here takes the arguments of one call, which Open MPI guarantees to be valid.

#![allow(clippy::too_many_arguments, reason = "MPI defines these signatures")]

use std::ffi::c_int;

use tandem_coll_ucc::Blocks;
use tandem_coll_ucc::operation::*;
use tandem_common_ucx::{Buffer, CommonModule, Datatype, Result};

use super::mode::CallMode;
use super::{BufferAddress, DatatypeArray, topology};
use crate::abi::{IN_PLACE, Integer, IntegerArray, Op, PROC_NULL, ROOT};
use crate::communicator::State;
use crate::session::session;

/// The arguments that describe the send or receive blocks of a collective.
trait BlockArguments: Copy {
    fn base(self) -> BufferAddress;

    /// # Safety
    /// The arguments are significant on this rank, and describe `rank_count` blocks.
    unsafe fn blocks(self, common_module: &'static CommonModule, rank_count: usize) -> Result<Blocks<'static>>;

    /// # Safety
    /// As for [`Self::blocks`], unless the base is `MPI_IN_PLACE`.
    #[inline(always)]
    unsafe fn blocks_unless_in_place(
        self,
        common_module: &'static CommonModule,
        rank_count: usize,
    ) -> Result<Option<Blocks<'static>>> {
        // SAFETY: the base is not `MPI_IN_PLACE`, so the caller guarantees that the arguments describe the blocks.
        if self.base() == IN_PLACE { Ok(None) } else { unsafe { self.blocks(common_module, rank_count) }.map(Some) }
    }
}

/// One buffer, which is repeated when it is used as the block of every rank.
#[derive(Clone, Copy)]
struct SingleBuffer(BufferAddress, usize, Datatype);
#[derive(Clone, Copy)]
struct UniformBlocks(BufferAddress, usize, Datatype);
/// Counts, and displacements in elements.
#[derive(Clone, Copy)]
struct VariableBlocks<C, D>(BufferAddress, C, D, Datatype);
/// Counts, displacements in bytes, and a datatype for each block.
#[derive(Clone, Copy)]
struct TypedBlocks<C, D>(BufferAddress, C, D, DatatypeArray);

impl SingleBuffer {
    /// # Safety
    /// The datatype is live.
    #[inline(always)]
    unsafe fn buffer(self, common_module: &CommonModule) -> Result<Buffer> {
        // SAFETY: the caller guarantees that the datatype is live.
        unsafe { common_module.convertor().buffer(self.0, self.1, self.2) }
    }

    /// # Safety
    /// The datatype is live, unless the base is `MPI_IN_PLACE`.
    #[inline(always)]
    unsafe fn buffer_unless_in_place(self, common_module: &CommonModule) -> Result<Option<Buffer>> {
        // SAFETY: the base is not `MPI_IN_PLACE`, so the caller guarantees that the datatype is live.
        if self.0 == IN_PLACE { Ok(None) } else { unsafe { self.buffer(common_module) }.map(Some) }
    }
}

impl BlockArguments for SingleBuffer {
    fn base(self) -> BufferAddress {
        self.0
    }

    unsafe fn blocks(self, common_module: &'static CommonModule, _: usize) -> Result<Blocks<'static>> {
        // SAFETY: the arguments are significant on this rank, so the datatype is live.
        unsafe { self.buffer(common_module) }.map(Blocks::repeated)
    }
}

impl BlockArguments for UniformBlocks {
    fn base(self) -> BufferAddress {
        self.0
    }

    #[inline(always)]
    unsafe fn blocks(self, common_module: &'static CommonModule, _: usize) -> Result<Blocks<'static>> {
        // SAFETY: the arguments are significant on this rank, so the datatype is live.
        unsafe { Blocks::regular(common_module, self.0, self.1, self.2) }
    }
}

impl<C: IntegerArray, D: IntegerArray> BlockArguments for VariableBlocks<C, D> {
    fn base(self) -> BufferAddress {
        self.0
    }

    #[inline(always)]
    unsafe fn blocks(self, common_module: &'static CommonModule, rank_count: usize) -> Result<Blocks<'static>> {
        let Self(base, counts, displacements, datatype) = self;
        // SAFETY: the datatype is live, and the arrays have an entry for each block.
        unsafe {
            let element = common_module.convertor().convert(datatype)?;
            Blocks::listed(common_module, rank_count, |rank| {
                let offset = element.plan().extent().wrapping_mul(displacements.get(rank));
                element.buffer(base.wrapping_offset(offset), counts.get(rank) as usize)
            })
        }
    }
}

impl<C: IntegerArray, D: IntegerArray> BlockArguments for TypedBlocks<C, D> {
    fn base(self) -> BufferAddress {
        self.0
    }

    #[inline]
    unsafe fn blocks(self, common_module: &'static CommonModule, rank_count: usize) -> Result<Blocks<'static>> {
        let Self(base, counts, displacements, datatypes) = self;
        // SAFETY: the arrays have an entry for each block, and the datatype of a block with elements is live.
        Blocks::listed(common_module, rank_count, |rank| unsafe {
            let offset = displacements.get(rank);
            match counts.get(rank) as usize {
                0 => Ok(Buffer::EMPTY),
                count => SingleBuffer(base.wrapping_offset(offset), count, *datatypes.add(rank)).buffer(common_module),
            }
        })
    }
}

/// Returns the size of the remote group, if this is an intercommunicator.
#[inline(always)]
fn get_remote_size(state: &State) -> Option<usize> {
    state.coll.remote_group().map(|group| group.size())
}

fn convert_intercomm_root(root: c_int) -> Root {
    match root {
        ROOT => Root::This,
        PROC_NULL => Root::Other,
        rank => Root::Remote(rank as usize),
    }
}

#[inline(always)]
pub unsafe fn barrier(mode: impl CallMode, state: &State) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        if get_remote_size(state).is_some() {
            submit_intercomm(mode, state, IntercommOp::Barrier)
        } else {
            Ok(mode.submit(state, Barrier))
        }
    }
}

#[inline(never)]
unsafe fn submit_intercomm(mode: impl CallMode, state: &State, collective: IntercommOp<'static>) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe { Ok(mode.submit(state, collective)) }
}

#[cold]
unsafe fn submit_intercomm_rooted(
    mode: impl CallMode,
    state: &State,
    root_sends: bool,
    local_block: SingleBuffer,
    root_blocks: impl BlockArguments,
    root: c_int,
) -> Result<c_int> {
    let (root, rank_count) = (convert_intercomm_root(root), get_remote_size(state).unwrap_or_default());
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        let local_block =
            if let Root::Remote(_) = root { local_block.buffer(state.common_module)? } else { Buffer::EMPTY };
        let root_blocks =
            if root == Root::This { root_blocks.blocks(state.common_module, rank_count)? } else { Blocks::UNUSED };
        submit_intercomm(mode, state, IntercommOp::Rooted { root_sends, root, local_block, root_blocks })
    }
}

#[inline(always)]
pub unsafe fn bcast(
    mode: impl CallMode,
    state: &State,
    base: BufferAddress,
    count: impl Integer,
    datatype: Datatype,
    root: c_int,
) -> Result<c_int> {
    let buffer = SingleBuffer(base, count.to_usize(), datatype);
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        if get_remote_size(state).is_some() {
            return submit_intercomm_rooted(mode, state, true, buffer, buffer, root);
        }
        Ok(mode.submit(state, Bcast { buffer: buffer.buffer(state.common_module)?, root: root as usize }))
    }
}

#[inline(always)]
unsafe fn submit_gather_scatter(
    mode: impl CallMode,
    state: &State,
    (scatter, is_v_variant): (bool, bool),
    local_block: SingleBuffer,
    root_blocks: impl BlockArguments,
    root: c_int,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        if get_remote_size(state).is_some() {
            return submit_intercomm_rooted(mode, state, scatter, local_block, root_blocks, root);
        }
        let (root, rank_count) = (root as usize, state.coll.group().size());
        let root_blocks = if root == state.coll.rank() {
            root_blocks.blocks(state.common_module, rank_count)?
        } else {
            Blocks::UNUSED
        };
        Ok(mode.submit(
            state,
            GatherScatter {
                is_scatter: scatter,
                is_v_variant,
                local_block: local_block.buffer_unless_in_place(state.common_module)?,
                root_blocks,
                root,
            },
        ))
    }
}

#[cold]
unsafe fn submit_intercomm_exchange(
    mode: impl CallMode,
    state: &State,
    send: impl BlockArguments,
    receive: impl BlockArguments,
    rank_count: usize,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        submit_intercomm(
            mode,
            state,
            IntercommOp::Exchange {
                send: send.blocks(state.common_module, rank_count)?,
                receive: receive.blocks(state.common_module, rank_count)?,
            },
        )
    }
}

#[inline(always)]
unsafe fn submit_allgather(
    mode: impl CallMode,
    state: &State,
    send: SingleBuffer,
    receive: impl BlockArguments,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        if let Some(rank_count) = get_remote_size(state) {
            return submit_intercomm_exchange(mode, state, send, receive, rank_count);
        }
        let receive = receive.blocks(state.common_module, state.coll.group().size())?;
        Ok(mode.submit(state, Allgather { send: send.buffer_unless_in_place(state.common_module)?, receive }))
    }
}

#[inline(always)]
unsafe fn submit_alltoall(
    mode: impl CallMode,
    state: &State,
    send: impl BlockArguments,
    receive: impl BlockArguments,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        if let Some(rank_count) = get_remote_size(state) {
            return submit_intercomm_exchange(mode, state, send, receive, rank_count);
        }
        let (common_module, rank_count) = (state.common_module, state.coll.group().size());
        Ok(mode.submit(
            state,
            Alltoall {
                send: send.blocks_unless_in_place(common_module, rank_count)?,
                receive: receive.blocks(common_module, rank_count)?,
            },
        ))
    }
}

#[inline(always)]
unsafe fn submit_neighbor(
    mode: impl CallMode,
    state: &'static State,
    send: impl BlockArguments,
    receive: impl BlockArguments,
) -> Result<c_int> {
    // SAFETY: the call's arguments are valid, and a request retains the communicator, which owns the neighbor lists.
    unsafe {
        let neighbors = state.neighbors.get_or_init(|| topology::get_neighbors(state.raw, state.coll.rank() as c_int));
        let send = send.blocks(state.common_module, neighbors.destinations.len())?;
        Ok(mode.submit(
            state,
            Neighbor { neighbors, send, receive: receive.blocks(state.common_module, neighbors.sources.len())? },
        ))
    }
}

/// Defines the collectives without a reduction. Each groups its send and receive arguments for a shared function.
macro_rules! define_data_movement {
    ($($name:ident($($argument:ident: $type:ty),*) => $submit:ident($($passed:expr),*);)*) => {$(
        #[inline(always)]
        pub unsafe fn $name(mode: impl CallMode, state: &'static State, $($argument: $type),*) -> Result<c_int> {
            // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
            unsafe { $submit(mode, state, $($passed),*) }
        }
    )*};
}

define_data_movement! {
    gather(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype, root: c_int)
        => submit_gather_scatter((false, false), SingleBuffer(send, send_count.to_usize(), send_type), UniformBlocks(receive, receive_count.to_usize(), receive_type), root);
    gatherv(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_type: Datatype, root: c_int)
        => submit_gather_scatter((false, true), SingleBuffer(send, send_count.to_usize(), send_type), VariableBlocks(receive, receive_counts, receive_displs, receive_type), root);
    scatter(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype, root: c_int)
        => submit_gather_scatter((true, false), SingleBuffer(receive, receive_count.to_usize(), receive_type), UniformBlocks(send, send_count.to_usize(), send_type), root);
    scatterv(send: BufferAddress, send_counts: impl IntegerArray, send_displs: impl IntegerArray, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype, root: c_int)
        => submit_gather_scatter((true, true), SingleBuffer(receive, receive_count.to_usize(), receive_type), VariableBlocks(send, send_counts, send_displs, send_type), root);
    allgather(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype)
        => submit_allgather(SingleBuffer(send, send_count.to_usize(), send_type), UniformBlocks(receive, receive_count.to_usize(), receive_type));
    allgatherv(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_type: Datatype)
        => submit_allgather(SingleBuffer(send, send_count.to_usize(), send_type), VariableBlocks(receive, receive_counts, receive_displs, receive_type));
    alltoall(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype)
        => submit_alltoall(UniformBlocks(send, send_count.to_usize(), send_type), UniformBlocks(receive, receive_count.to_usize(), receive_type));
    alltoallv(send: BufferAddress, send_counts: impl IntegerArray, send_displs: impl IntegerArray, send_type: Datatype, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_type: Datatype)
        => submit_alltoall(VariableBlocks(send, send_counts, send_displs, send_type), VariableBlocks(receive, receive_counts, receive_displs, receive_type));
    alltoallw(send: BufferAddress, send_counts: impl IntegerArray, send_displs: impl IntegerArray, send_types: DatatypeArray, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_types: DatatypeArray)
        => submit_alltoall(TypedBlocks(send, send_counts, send_displs, send_types), TypedBlocks(receive, receive_counts, receive_displs, receive_types));
    neighbor_allgather(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype)
        => submit_neighbor(SingleBuffer(send, send_count.to_usize(), send_type), UniformBlocks(receive, receive_count.to_usize(), receive_type));
    neighbor_allgatherv(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_type: Datatype)
        => submit_neighbor(SingleBuffer(send, send_count.to_usize(), send_type), VariableBlocks(receive, receive_counts, receive_displs, receive_type));
    neighbor_alltoall(send: BufferAddress, send_count: impl Integer, send_type: Datatype, receive: BufferAddress, receive_count: impl Integer, receive_type: Datatype)
        => submit_neighbor(UniformBlocks(send, send_count.to_usize(), send_type), UniformBlocks(receive, receive_count.to_usize(), receive_type));
    neighbor_alltoallv(send: BufferAddress, send_counts: impl IntegerArray, send_displs: impl IntegerArray, send_type: Datatype, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_type: Datatype)
        => submit_neighbor(VariableBlocks(send, send_counts, send_displs, send_type), VariableBlocks(receive, receive_counts, receive_displs, receive_type));
    neighbor_alltoallw(send: BufferAddress, send_counts: impl IntegerArray, send_displs: impl IntegerArray, send_types: DatatypeArray, receive: BufferAddress, receive_counts: impl IntegerArray, receive_displs: impl IntegerArray, receive_types: DatatypeArray)
        => submit_neighbor(TypedBlocks(send, send_counts, send_displs, send_types), TypedBlocks(receive, receive_counts, receive_displs, receive_types));
}

#[inline(always)]
pub unsafe fn make_operands(
    common_module: &CommonModule,
    (send, input_count): (BufferAddress, usize),
    (receive, output_count): (BufferAddress, usize),
    datatype: Datatype,
    op: *mut Op,
) -> Result<Operands> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    let reduction = unsafe { session().kernels.make_reduction(common_module, op, datatype) }?;
    let input = reduction.element.buffer(if send == IN_PLACE { receive } else { send }, input_count)?;
    Ok(Operands { input, output: reduction.element.buffer(receive, output_count)?, reduction })
}

/// Defines the reductions whose input and output have the same count.
macro_rules! define_reductions {
    ($($name:ident($($root:ident)?) => |$mode:ident, $state:ident, $operands:ident| $submit:expr;)*) => {$(
        #[inline(always)]
        pub unsafe fn $name(
            $mode: impl CallMode, $state: &State, send: BufferAddress, receive: BufferAddress, count: impl Integer, datatype: Datatype, op: *mut Op,
            $($root: c_int)?
        ) -> Result<c_int> {
            // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
            unsafe {
                let $operands = make_operands($state.common_module, (send, count.to_usize()), (receive, count.to_usize()), datatype, op)?;
                $submit
            }
        }
    )*};
}

define_reductions! {
    reduce(root) => |mode, state, operands| match get_remote_size(state) {
        Some(_) => submit_intercomm(mode, state, IntercommOp::Reduce { operands, root: convert_intercomm_root(root) }),
        None => Ok(mode.submit(state, Reduce { operands, root: root as usize })),
    };
    allreduce() => |mode, state, operands| match get_remote_size(state) {
        Some(_) => submit_intercomm(mode, state, IntercommOp::Allreduce { operands }),
        None => Ok(mode.submit(state, Allreduce { operands })),
    };
    scan() => |mode, state, operands| Ok(mode.submit(state, Scan { operands }));
    exscan() => |mode, state, operands| Ok(mode.submit(state, Exscan { operands }));
}

#[inline(always)]
unsafe fn submit_reduce_scatter(
    mode: impl CallMode,
    state: &State,
    operands: Operands,
    blocks: Blocks<'static>,
    send: BufferAddress,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        match get_remote_size(state) {
            Some(_) => submit_intercomm(mode, state, IntercommOp::ReduceScatter { operands, blocks }),
            None => Ok(mode.submit(state, ReduceScatter { operands, blocks, in_place: send == IN_PLACE })),
        }
    }
}

#[inline(always)]
pub unsafe fn reduce_scatter_block(
    mode: impl CallMode,
    state: &State,
    send: BufferAddress,
    receive: BufferAddress,
    count: impl Integer,
    datatype: Datatype,
    op: *mut Op,
) -> Result<c_int> {
    let (block_count, rank_count) = (count.to_usize(), state.coll.group().size());
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        let operands =
            make_operands(state.common_module, (send, rank_count * block_count), (receive, block_count), datatype, op)?;
        let blocks =
            Blocks::regular(state.common_module, if send == IN_PLACE { receive } else { send }, block_count, datatype)?;
        submit_reduce_scatter(mode, state, operands, blocks, send)
    }
}

#[inline(always)]
pub unsafe fn reduce_scatter(
    mode: impl CallMode,
    state: &State,
    send: BufferAddress,
    receive: BufferAddress,
    counts: impl IntegerArray,
    datatype: Datatype,
    op: *mut Op,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that the call's handles and buffers are valid where they are significant.
    unsafe {
        let (rank_count, get_count) = (state.coll.group().size(), |rank| counts.get(rank) as usize);
        let (total, local_count) = ((0..rank_count).map(get_count).sum(), get_count(state.coll.rank()));
        let operands = make_operands(state.common_module, (send, total), (receive, local_count), datatype, op)?;
        let mut end = 0;
        let blocks = Blocks::listed(state.common_module, rank_count, |rank| {
            let start = end;
            end += get_count(rank) * operands.reduction.element_size();
            Ok(operands.input.slice(start..end))
        })?;
        submit_reduce_scatter(mode, state, operands, blocks, send)
    }
}
