//! One buffer for each rank of a collective.

use std::ops::Range;
use std::ptr::NonNull;

use tandem_common_ucx::{Buffer, CommonModule, Datatype, Result, Scratch};

pub enum Blocks<'h> {
    /// Equal blocks, `stride` bytes apart in memory.
    Regular { first: Buffer, stride: isize },
    /// Blocks of any size. The caller's count and displacement arrays are copied, because it may free them after a
    /// nonblocking call returns.
    Listed(BlockList<'h>),
}

impl<'h> Blocks<'h> {
    /// A placeholder for send or receive buffers that this rank does not access.
    pub const UNUSED: Self = Self::repeated(Buffer::EMPTY);

    /// The same buffer for every rank.
    pub const fn repeated(buffer: Buffer) -> Self {
        Self::Regular { first: buffer, stride: 0 }
    }

    /// Consecutive blocks of `count` elements.
    ///
    /// # Safety
    /// `datatype` is one of the runtime's live datatypes.
    #[inline(always)]
    pub unsafe fn regular(
        common_module: &CommonModule,
        base: *const u8,
        count: usize,
        datatype: Datatype,
    ) -> Result<Self> {
        // SAFETY: the caller guarantees that `datatype` is live.
        let element = unsafe { common_module.convertor().convert(datatype) }?;
        Ok(Self::Regular {
            first: element.buffer(base, count)?,
            stride: element.plan().extent().wrapping_mul(count as isize),
        })
    }

    /// Collects `get_block(index)` for each index in `0..count`, in ascending order.
    #[inline]
    pub fn listed(
        common_module: &'h CommonModule,
        count: usize,
        get_block: impl FnMut(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        BlockList::new(common_module, count, get_block).map(Self::Listed)
    }

    /// [`Self::listed`] for blocks that cannot be invalid.
    pub(crate) fn from_fn(common_module: &'h CommonModule, count: usize, get_block: impl Fn(usize) -> Buffer) -> Self {
        Self::listed(common_module, count, |index| Ok(get_block(index))).expect("no block is an error")
    }

    #[inline(always)]
    pub(crate) fn get_max_len(&self) -> usize {
        let mut max_len = 0;
        self.for_each_layout(|block| max_len = max_len.max(block.len()));
        max_len
    }

    /// Visits [`Self::representatives`]. Unlike a slice, this lets regular blocks stay in registers.
    #[inline(always)]
    pub(crate) fn for_each_layout(&self, mut visit: impl FnMut(&Buffer)) {
        match self {
            Self::Regular { first, .. } => visit(&{ *first }),
            Self::Listed(list) => list.blocks().iter().for_each(visit),
        }
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> Buffer {
        match self {
            Self::Regular { first, stride } => first.offset_by(stride.wrapping_mul(rank as isize)),
            Self::Listed(list) => list.blocks()[rank],
        }
    }

    #[inline(always)]
    pub fn is_regular(&self) -> bool {
        matches!(self, Self::Regular { .. })
    }

    /// The total packed size of the blocks of `ranks`.
    #[inline(always)]
    pub fn packed_len(&self, ranks: Range<usize>) -> usize {
        match self {
            Self::Regular { first, .. } => first.len() * ranks.len(),
            Self::Listed(list) => list.blocks()[ranks].iter().map(Buffer::len).sum(),
        }
    }

    pub(crate) fn representatives_mut(&mut self) -> &mut [Buffer] {
        match self {
            Self::Regular { first, .. } => std::slice::from_mut(first),
            Self::Listed(list) => list.blocks_mut(),
        }
    }

    /// A subset of the blocks that includes every distinct layout.
    #[inline(always)]
    pub(crate) fn representatives(&self) -> &[Buffer] {
        match self {
            Self::Regular { first, .. } => std::slice::from_ref(first),
            Self::Listed(list) => list.blocks(),
        }
    }
}

/// An array of buffers in pooled memory. It is a single pointer, so that [`Blocks`] can be passed in registers.
pub struct BlockList<'h>(NonNull<BlockListHeader<'h>>);

/// Followed in memory by `count` buffers.
struct BlockListHeader<'h> {
    _memory: Scratch<'h>,
    count: usize,
}

impl<'h> BlockList<'h> {
    #[inline]
    fn new(
        common_module: &'h CommonModule,
        count: usize,
        mut get_block: impl FnMut(usize) -> Result<Buffer>,
    ) -> Result<Self> {
        let memory = Scratch::new(common_module, size_of::<BlockListHeader>() + count * size_of::<Buffer>());
        let header = memory.start().cast::<BlockListHeader>();
        // SAFETY: `memory` is large enough for the header and `count` buffers, and is aligned for both types.
        unsafe {
            for index in 0..count {
                header.add(1).cast::<Buffer>().add(index).write(get_block(index)?);
            }
            header.write(BlockListHeader { _memory: memory, count });
            Ok(Self(NonNull::new_unchecked(header)))
        }
    }

    #[inline(always)]
    fn as_slice_ptr(&self) -> NonNull<[Buffer]> {
        // SAFETY: `new` initialized the header and the `count` buffers that follow it.
        unsafe { NonNull::slice_from_raw_parts(self.0.add(1).cast(), self.0.as_ref().count) }
    }

    #[inline(always)]
    fn blocks(&self) -> &[Buffer] {
        // SAFETY: `self` owns the memory, and is borrowed for the lifetime of the slice.
        unsafe { self.as_slice_ptr().as_ref() }
    }

    fn blocks_mut(&mut self) -> &mut [Buffer] {
        // SAFETY: `self` owns the memory, and is borrowed exclusively for the lifetime of the slice.
        unsafe { self.as_slice_ptr().as_mut() }
    }
}

impl Drop for BlockList<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        unsafe fn release(header: NonNull<BlockListHeader>) {
            // SAFETY: the header is moved out of the memory before its drop returns that memory to the pool.
            drop(unsafe { header.read() });
        }
        // SAFETY: the header is initialized, and is not accessed after `drop`.
        unsafe { release(self.0) }
    }
}
