//! Blocking and nonblocking collectives.
//!
//! In a gather, scatter or allgather, the local buffer may be this rank's block of the other buffer. That block is then
//! not copied, as with `MPI_IN_PLACE`.
//!
//! # Safety
//! In every call, send buffers stay readable and receive buffers stay writable until the collective completes. A
//! reduction comes from [`super::Operator::create_reduction`], and its input and output addresses may be equal.

use tandem_coll_ucc::operation::*;
use tandem_coll_ucc::{Blocks, Collective};
use tandem_common_ucx::{Buffer, CommonModule, Error::TooLarge, Reduction};

use super::{Region, Session, Transfer, check_rank};
use crate::{Result, make_argument_error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallMode {
    Blocking,
    Nonblocking,
}

/// Contains a transfer if the mode was [`CallMode::Nonblocking`].
pub type SubmitResult = Result<Option<Transfer>>;

/// One block per rank, from [`Session::create_uniform_blocks`] or [`Session::create_variable_blocks`].
pub struct RankBlocks(Blocks<'static>);

/// The kind of a reduction: which ranks receive a result, and over which ranks it is computed.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Spread {
    /// The given rank receives the reduction over all ranks, as in `MPI_Reduce`.
    Root(u32),
    /// Every rank receives the reduction over all ranks, as in `MPI_Allreduce`.
    All,
    /// Each rank receives the reduction over the ranks up to and including itself, as in `MPI_Scan`.
    Inclusive,
    /// Each rank except rank 0 receives the reduction over the lower ranks, as in `MPI_Exscan`.
    Exclusive,
}

/// Returns whether `rank` receives a result. Not a method, because the Rust API re-exports [`Spread`].
#[inline]
pub fn receives_result(spread: Spread, rank: u32) -> bool {
    match spread {
        Spread::Root(root) => rank == root,
        Spread::All | Spread::Inclusive => true,
        Spread::Exclusive => rank > 0,
    }
}

impl Session {
    /// # Safety
    /// See the module documentation.
    #[inline(always)]
    unsafe fn submit(&self, mode: CallMode, collective: impl Collective + 'static) -> SubmitResult {
        // SAFETY: the caller keeps the buffers valid until completion, and built `collective` for this group.
        unsafe {
            match mode {
                CallMode::Blocking => Ok(self.collectives().run(collective).map(|()| None)?),
                CallMode::Nonblocking => Ok(Some(self.start_collective(collective))),
            }
        }
    }

    #[inline]
    fn check_root(&self, root: u32) -> Result<usize> {
        check_rank(root, self.rank_count(), "root").map(|()| root as usize)
    }

    /// Returns consecutive blocks of equal size, of which `first` is rank 0's.
    #[inline]
    pub fn create_uniform_blocks(&self, first: Region) -> Result<RankBlocks> {
        let (stride, first) = (first.extent().wrapping_mul(first.count as isize), first.buffer()?);
        match first.len().checked_mul(self.rank_count()).map(isize::try_from) {
            Some(Ok(_)) => Ok(RankBlocks(Blocks::Regular { first, stride })),
            _ => Err(TooLarge { count: self.rank_count(), size: first.len() })?,
        }
    }

    /// Returns the blocks that `get_block` gives for each rank.
    ///
    /// # Safety
    /// The result is used only in a collective of this session.
    #[inline]
    pub unsafe fn create_variable_blocks(&self, get_block: impl Fn(usize) -> Region) -> Result<RankBlocks> {
        // SAFETY: the session, which owns the common module, outlives the collective that uses the result.
        let common_module: &'static CommonModule = unsafe { &*std::sync::Arc::as_ptr(&self.common_module) };
        let mut total = 0isize;
        Ok(RankBlocks(Blocks::listed(common_module, self.rank_count(), |rank| {
            let buffer = get_block(rank).buffer()?;
            total = total.checked_add_unsigned(buffer.len()).ok_or(TooLarge { count: rank + 1, size: buffer.len() })?;
            Ok(buffer)
        })?))
    }

    /// Checks that `local` has the size of this rank's block.
    #[inline]
    fn check_local_block(&self, local: &Buffer, RankBlocks(blocks): RankBlocks) -> Result<Blocks<'static>> {
        match (local.len(), blocks.get(self.rank() as usize).len()) {
            (local_size, block_size) if local_size == block_size => Ok(blocks),
            (local_size, block_size) => Err(make_argument_error(format_args!(
                "this rank's blocks in `send` and `receive` differ: {local_size} and {block_size} bytes; \
                 expected equal sizes"
            ))),
        }
    }

    /// # Safety
    /// See the module documentation.
    #[inline]
    pub unsafe fn barrier(&self, mode: CallMode) -> SubmitResult {
        // SAFETY: a barrier has no buffers.
        unsafe { self.submit(mode, Barrier) }
    }

    /// # Safety
    /// See the module documentation.
    #[inline]
    pub unsafe fn broadcast(&self, mode: CallMode, data: Region, root: u32) -> SubmitResult {
        // SAFETY: the caller keeps `data` valid until completion, and `check_root` validates `root`.
        unsafe { self.submit(mode, Bcast { buffer: data.buffer()?, root: self.check_root(root)? }) }
    }

    /// Gathers `local` into the root's blocks, or with `scatter` does the reverse. Only the root calls `get_blocks`, so
    /// every rank passes `is_v_variant` to select the same algorithm.
    ///
    /// # Safety
    /// See the module documentation.
    #[inline]
    pub unsafe fn gather_or_scatter(
        &self,
        mode: CallMode,
        (scatter, is_v_variant): (bool, bool),
        local: Region,
        get_blocks: impl FnOnce() -> Result<RankBlocks>,
        root: u32,
    ) -> SubmitResult {
        let local = local.buffer()?;
        let blocks = if root == self.rank() { self.check_local_block(&local, get_blocks()?)? } else { Blocks::UNUSED };
        // SAFETY: the caller keeps the buffers valid until completion, and the root has one block per rank.
        unsafe {
            self.submit(
                mode,
                GatherScatter {
                    is_scatter: scatter,
                    is_v_variant,
                    local_block: Some(local),
                    root_blocks: blocks,
                    root: self.check_root(root)?,
                },
            )
        }
    }

    /// # Safety
    /// See the module documentation.
    #[inline]
    pub unsafe fn allgather(&self, mode: CallMode, local: Region, blocks: RankBlocks) -> SubmitResult {
        let local = local.buffer()?;
        let receive = self.check_local_block(&local, blocks)?;
        let send = Some(local).filter(|&local| local != receive.get(self.rank() as usize));
        // SAFETY: the caller keeps the buffers valid until completion, and `receive` has one block per rank.
        unsafe { self.submit(mode, Allgather { send, receive }) }
    }

    /// `send` and `receive` are both uniform or both variable, and do not overlap.
    ///
    /// # Safety
    /// See the module documentation.
    #[inline]
    pub unsafe fn alltoall(&self, mode: CallMode, RankBlocks(send): RankBlocks, receive: RankBlocks) -> SubmitResult {
        let receive = self.check_local_block(&send.get(self.rank() as usize), receive)?;
        // SAFETY: the caller keeps the buffers valid until completion, and both have one block per rank.
        unsafe { self.submit(mode, Alltoall { send: Some(send), receive }) }
    }

    /// # Safety
    /// See the module documentation. `input` and `output` point to `count` elements. `output` is ignored on a rank that
    /// receives no result.
    #[inline(always)]
    pub unsafe fn reduce(
        &self,
        mode: CallMode,
        reduction: Reduction,
        (input, output): (*const u8, *mut u8),
        count: usize,
        spread: Spread,
    ) -> SubmitResult {
        let buffer = |base| reduction.element.buffer(base, count);
        let output = if receives_result(spread, self.rank()) { output } else { std::ptr::null_mut() };
        let operands = Operands { input: buffer(input)?, output: buffer(output)?, reduction };
        // SAFETY: the caller keeps both operands and the reduction valid until completion.
        unsafe {
            match spread {
                Spread::Root(root) => self.submit(mode, Reduce { operands, root: self.check_root(root)? }),
                Spread::All => self.submit(mode, Allreduce { operands }),
                Spread::Inclusive => self.submit(mode, Scan { operands }),
                Spread::Exclusive => self.submit(mode, Exscan { operands }),
            }
        }
    }

    /// The input is `counts[0]` elements for rank 0, then those for rank 1, and so on.
    ///
    /// # Safety
    /// See the module documentation. `counts` has one entry per rank, and `output` has the capacity for this rank's
    /// count.
    pub unsafe fn reduce_scatter(
        &self,
        mode: CallMode,
        reduction: Reduction,
        (input, output): (*const u8, *mut u8),
        counts: &[usize],
    ) -> SubmitResult {
        let (element, total) = (reduction.element, counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count)));
        let local_count = counts[self.rank() as usize];
        let operands =
            Operands { input: element.buffer(input, total)?, output: element.buffer(output, local_count)?, reduction };
        let (input_region, next_offset) =
            (Region { base: input, count: total, element: Some(element) }, std::cell::Cell::new(0));
        // SAFETY: the blocks are used only in this collective, and the caller keeps the operands valid.
        unsafe {
            let RankBlocks(blocks) = self.create_variable_blocks(|rank| {
                input_region.slice(next_offset.replace(next_offset.get() + counts[rank]), counts[rank])
            })?;
            self.submit(mode, ReduceScatter { operands, blocks, in_place: input == output })
        }
    }
}
