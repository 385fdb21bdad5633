//! The copy loops (kernels), and the types of their arguments.
//!
//! All kernels have the same safety requirements, called "the kernel contract": the CPU supports the instruction set,
//! the bytes that the arguments describe are readable at the source and writable at the target, and source and target
//! do not overlap. A kernel writes no other byte.

pub(crate) mod blocks;
pub(crate) mod contiguous;
pub(crate) mod fields;
#[cfg(target_arch = "x86_64")]
pub(crate) mod masked;
pub(crate) mod prefetch;
pub(crate) mod shared;
#[cfg(target_arch = "x86_64")]
pub(crate) mod shuffle;
pub(crate) mod transpose;

/// The direction of a copy. It is an integer because a const parameter cannot be an enum.
pub(crate) type Direction = u8;
/// From the layout to packed bytes.
pub(crate) const PACK: Direction = 0;
/// From packed bytes to the layout.
pub(crate) const UNPACK: Direction = 1;
/// From the layout to the same layout at another base address.
pub(crate) const SAME_LAYOUT: Direction = 2;

pub const CACHE_LINE_BYTES: usize = 64;

/// The current source and target addresses of a copy.
#[derive(Clone, Copy)]
pub(crate) struct PointerPair {
    pub source: *const u8,
    pub target: *mut u8,
}

/// A byte distance in the source and the corresponding distance in the target.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub source: isize,
    pub target: isize,
}

/// One loop of a loop nest: its iteration count and the step per iteration.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    pub count: usize,
    pub step: Step,
}

impl PointerPair {
    /// Uses wrapping arithmetic, since offsets may be absolute addresses and a loop steps once past its last block.
    #[inline(always)]
    pub fn advance(self, step: Step) -> Self {
        Self { source: self.source.wrapping_offset(step.source), target: self.target.wrapping_offset(step.target) }
    }

    /// Advances by `memory` bytes in the layout and `packed` bytes in the packed buffer.
    #[inline(always)]
    pub fn advance_by<const DIRECTION: Direction>(self, memory: isize, packed: usize) -> Self {
        self.advance(Step::new::<DIRECTION>(memory, packed))
    }

    /// Advances both pointers by `bytes`, within a contiguous block.
    #[inline(always)]
    pub fn advance_bytes(self, bytes: usize) -> Self {
        self.advance_by::<SAME_LAYOUT>(bytes as isize, bytes)
    }
}

impl Step {
    #[inline(always)]
    pub fn new<const DIRECTION: Direction>(memory: isize, packed: usize) -> Self {
        Self {
            source: if DIRECTION == UNPACK { packed as isize } else { memory },
            target: if DIRECTION == PACK { packed as isize } else { memory },
        }
    }

    #[inline(always)]
    pub fn scale(self, count: usize) -> Self {
        Self { source: self.source.wrapping_mul(count as isize), target: self.target.wrapping_mul(count as isize) }
    }
}

impl Axis {
    pub const ONCE: Self = Self { count: 1, step: Step { source: 0, target: 0 } };

    /// `count` items of `size` packed bytes that lie `stride` apart in the layout.
    #[inline(always)]
    pub fn new<const DIRECTION: Direction>(count: usize, stride: isize, size: usize) -> Self {
        Self { count, step: Step::new::<DIRECTION>(stride, size) }
    }

    /// The step in the layout, as opposed to the packed buffer.
    #[inline(always)]
    pub fn layout_stride<const DIRECTION: Direction>(self) -> isize {
        if DIRECTION == UNPACK { self.step.target } else { self.step.source }
    }

    /// The addresses of each iteration, starting at `first`.
    #[inline(always)]
    pub fn iter_pointers(self, first: PointerPair) -> impl Iterator<Item = PointerPair> {
        (0..self.count).map(move |index| first.advance(self.step.scale(index)))
    }

    /// Splits the loop into loops of at most `max_count` iterations (strip mining), each with its first addresses.
    #[inline(always)]
    pub fn split_strips(self, first: PointerPair, max_count: usize) -> impl Iterator<Item = (PointerPair, Self)> {
        (0..self.count).step_by(max_count).map(move |index| {
            (first.advance(self.step.scale(index)), Self { count: max_count.min(self.count - index), ..self })
        })
    }
}
