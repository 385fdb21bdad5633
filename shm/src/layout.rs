//! The contents of a rank's segment. All zeroes is its initial state.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use crate::activity::Activity;
use crate::cell::QueueCell;
use crate::sync::{AtomicU32, AtomicU64};

/// Unit tests use the second size, so that a model with a few messages wraps around.
const fn select_size(size: usize, model_size: usize) -> usize {
    if cfg!(test) { model_size } else { size }
}

pub(crate) const FIFO_CELLS: usize = select_size(1024, 2);
pub(crate) const FASTBOX_CELLS: usize = select_size(256, 2);
/// A sender writes fastest to memory that has left the receiver's private caches, so the pool is larger than those.
pub(crate) const POOL_BYTES: usize = select_size(2 << 20, 256);
pub(crate) const REPLY_BYTES: usize = select_size(128 << 10, 256);
pub const SHARED_AREA_BYTES: usize = select_size(16 << 10, 128);
pub const MAX_FRAGMENT_BYTES: usize = select_size(64 << 10, 128);

/// Two cache lines, since prefetchers fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub T);

/// A page of its own, so that accesses to neighbouring data do not make the hardware prefetch it from its writer.
#[derive(Default)]
#[repr(C)]
#[cfg_attr(not(test), repr(align(4096)))]
pub(crate) struct Isolated<T>(pub T);

#[repr(C)]
#[cfg_attr(not(test), repr(align(4096)))]
pub(crate) struct Bytes<const LEN: usize>(UnsafeCell<MaybeUninit<[u8; LEN]>>);

impl<const LEN: usize> Default for Bytes<LEN> {
    fn default() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }
}

/// The receiver's position in a queue, and its cells.
#[repr(C)]
pub(crate) struct Queue<const CELLS: usize> {
    /// Every cell before this position has been consumed.
    pub consumed: Isolated<AtomicU64>,
    pub cells: [QueueCell; CELLS],
}

impl<const CELLS: usize> Default for Queue<CELLS> {
    fn default() -> Self {
        Self { consumed: Isolated::default(), cells: std::array::from_fn(|_| QueueCell::default()) }
    }
}

impl<const CELLS: usize> Queue<CELLS> {
    #[inline(always)]
    pub fn cell(&self, position: u64) -> &QueueCell {
        &self.cells[position as usize % CELLS]
    }
}

/// Values that the owner rarely changes, and that its peers read.
#[derive(Default)]
pub(crate) struct Status {
    /// Defined by the caller's flow control.
    pub congestion: AtomicU32,
    /// Nonzero if the owner polls as many fastboxes as it accepts.
    pub declines_fastboxes: AtomicU32,
    /// The length from which the owner prefers a single copy between separate caches, or zero.
    pub min_single_copy_len: AtomicU32,
    /// The bits of the nanoseconds per byte in which the owner writes fragments for a separate cache.
    pub write_cost: AtomicU32,
}

/// The start of a segment. The owner's fastboxes follow it.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Layout {
    pub status: Padded<Status>,
    pub activity: Padded<Activity>,
    /// For the caller's use.
    pub shared_area: Bytes<SHARED_AREA_BYTES>,
    /// The next position that a sender may reserve in `fifo`.
    pub reserved: Padded<AtomicU64>,
    /// Any rank of the node sends to the owner through this queue.
    pub fifo: Queue<FIFO_CELLS>,
    /// The payloads that the owner sends.
    pub pool: Bytes<POOL_BYTES>,
}

/// A queue from the segment's owner to one peer, and a reply buffer that both write alternately.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Fastbox {
    pub reply_cell: Padded<QueueCell>,
    pub queue: Queue<FASTBOX_CELLS>,
    pub reply_bytes: Bytes<REPLY_BYTES>,
}

/// The offset of fastbox `index` in a segment, which is also the size of a segment with `index` fastboxes.
pub(crate) const fn get_fastbox_offset(index: usize) -> usize {
    size_of::<Layout>() + index * size_of::<Fastbox>()
}

/// The [`SHARED_AREA_BYTES`] that the transport does not use in the segment at `start`. They are aligned to 128 bytes.
pub fn find_shared_area(start: *mut u8) -> *mut u8 {
    start.wrapping_add(std::mem::offset_of!(Layout, shared_area))
}
