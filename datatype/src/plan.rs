//! A compiled layout, and the operations on it.

use crate::{
    Isa, RowGroup, Strided,
    chunk::RepeatMask,
    kernel::{Direction, PACK, PointerPair, UNPACK},
    normalize::{PositionedNode, flatten_small},
    shape::{Node, Shape, add_strides},
    walk::{Repetition, Walk, find_tile},
};
use std::{fmt, ops::Range};

/// The upper limit of [`Plan::split_size`].
pub(crate) const MAX_SPLIT_SIZE: usize = 32768;

/// A compiled layout: an unbounded sequence of elements that lie one extent apart.
///
/// An `offset` or `len` counts packed bytes of that sequence, and may fall anywhere within an element. A base address
/// may be null if the layout's offsets are absolute addresses.
pub struct Plan {
    pub(crate) root: Node,
    /// The offset of the first packed byte.
    pub(crate) origin: isize,
    extent: isize,
    /// The maximum count of elements that form one contiguous range.
    max_contiguous_count: usize,
    /// The number of packed bytes that `root` describes, or `usize::MAX` if further elements continue its pattern.
    root_packed_len: usize,
    /// The mask for copying several small elements at once.
    repeat_mask: Option<RepeatMask>,
    split_size: usize,
    bounds: Range<isize>,
    /// The number of entries in the description, which bounds the cost of comparing two plans.
    entry_count: usize,
    isa: Isa,
}

impl Plan {
    pub(crate) fn new(
        (origin, root): PositionedNode,
        bounds: Range<isize>,
        extent: isize,
        entry_count: usize,
        isa: Isa,
    ) -> Self {
        let root = flatten_small(root);
        let is_unbounded = root.size == 0 || root.continues_at(extent);
        let root_packed_len = if is_unbounded { usize::MAX } else { root.size };
        let max_contiguous_count = match (root.is_block(), is_unbounded) {
            (true, true) => usize::MAX,
            (true, false) => 1,
            (false, _) => 0,
        };
        let repeat_mask = if is_unbounded { None } else { RepeatMask::new(&root, extent) };
        let split_size =
            find_tile(Repetition { child: &root, stride: extent, repeat_mask: None }).map_or(1, compute_split_size);
        Self {
            root,
            origin,
            extent,
            max_contiguous_count,
            root_packed_len,
            repeat_mask,
            split_size,
            bounds,
            entry_count,
            isa,
        }
    }

    pub(crate) fn empty(extent: isize, isa: Isa) -> Self {
        Self::new((0, Node::block(0)), 0..0, extent, 0, isa)
    }

    /// The packed bytes of one element.
    #[inline]
    pub fn size(&self) -> usize {
        self.root.size
    }

    /// The number of contiguous blocks in one element.
    #[inline]
    pub fn block_count(&self) -> usize {
        self.root.block_count
    }

    /// The distance from one element to the next. It may be zero or negative.
    #[inline]
    pub fn extent(&self) -> isize {
        self.extent
    }

    /// From the lowest byte of one element to just past its highest; `0..0` if it has none.
    #[inline]
    pub fn true_bounds(&self) -> Range<isize> {
        self.bounds.clone()
    }

    /// The offset of the first byte, if `count` elements form one contiguous range; `Some(0)` if they have no bytes.
    #[inline]
    pub fn contiguous_offset(&self, count: usize) -> Option<isize> {
        (count <= self.max_contiguous_count).then_some(if count == 0 { 0 } else { self.origin })
    }

    /// The preferred split size, from 1 to 32768: fragments are copied fastest if their lengths are multiples of it.
    #[inline]
    pub fn split_size(&self) -> usize {
        self.split_size
    }

    /// The shape and its kernel, as short text for statistics.
    pub fn shape(&self) -> String {
        let mut node = &self.root;
        let mut repeat_mask = self.repeat_mask.as_ref();
        while let Shape::Repeat(repeat) = &node.shape {
            (node, repeat_mask) = (&repeat.child, repeat_mask.or(repeat.repeat_mask.as_ref()));
        }
        let kernel = match (self.isa, repeat_mask) {
            _ if self.split_size > 1 => "tiles",
            (Isa::Avx512, Some(_)) => "masks",
            (Isa::Avx2, Some(RepeatMask { shuffle: Some(_), .. })) => "shuffles",
            _ => "moves",
        };
        format!("{} ({} {kernel})", self.root, self.isa)
    }

    /// Visits a packed range as groups of strided blocks, in packed order.
    pub fn for_each_strided(&self, offset: usize, len: usize, mut visit: impl FnMut(Strided)) {
        let range = offset..offset + len;
        if len == 0 {
        } else if range.end <= self.root_packed_len {
            self.root.for_each_strided(self.origin, range, &mut visit);
        } else {
            self.root.for_each_strided_repeated(self.extent, self.origin, range, &mut visit);
        }
    }

    /// Visits a packed range as a small number of two-dimensional copies, in no particular order.
    pub fn for_each_row_group(&self, offset: usize, len: usize, mut visit: impl FnMut(RowGroup)) {
        let range = offset..offset + len;
        if len == 0 {
        } else if range.end <= self.root_packed_len {
            self.root.for_each_rows(self.origin, range, 0, &mut visit);
        } else {
            self.root.for_each_rows_repeated(self.extent, self.origin, range, 0, &mut visit);
        }
    }

    /// Gathers `len` packed bytes, from `offset` on, out of the elements at `base` into `packed[..len]`.
    ///
    /// # Safety
    /// The layout's bytes in the range are readable, `packed[..len]` is writable, and the two do not overlap. `len` is
    /// zero if the size is.
    #[inline]
    pub unsafe fn pack(&self, base: *const u8, offset: usize, packed: *mut u8, len: usize) {
        let pointers = PointerPair { source: base.wrapping_offset(self.origin), target: packed.wrapping_sub(offset) };
        // SAFETY: the caller guarantees the range's bytes at `base` and `len` bytes at `packed`.
        unsafe { self.copy_range::<PACK>(pointers, offset, len) }
    }

    /// Scatters `packed[..len]` to the packed bytes from `offset` on of the elements at `base`. Gaps are not written.
    ///
    /// # Safety
    /// The layout's bytes in the range are writable, `packed[..len]` is readable, and the two do not overlap. `len` is
    /// zero if the size is.
    #[inline]
    pub unsafe fn unpack(&self, base: *mut u8, offset: usize, packed: *const u8, len: usize) {
        let pointers = PointerPair { source: packed.wrapping_sub(offset), target: base.wrapping_offset(self.origin) };
        // SAFETY: the caller guarantees the range's bytes at `base` and `len` bytes at `packed`.
        unsafe { self.copy_range::<UNPACK>(pointers, offset, len) }
    }

    /// # Safety
    /// The kernel contract, for the range. `pointers` address the first packed byte of the first element.
    #[inline]
    pub(crate) unsafe fn copy_range<const DIRECTION: Direction>(
        &self,
        pointers: PointerPair,
        offset: usize,
        len: usize,
    ) {
        if len == 0 {
            return;
        }
        let (walk, range) = (Walk::<DIRECTION>(self.isa), offset..offset + len);
        // SAFETY: the caller guarantees the range's bytes, and the builder checked that the CPU supports `self.isa`.
        unsafe {
            if range.end <= self.root_packed_len {
                walk.copy_range(&self.root, pointers, range);
            } else {
                let elements =
                    Repetition { child: &self.root, stride: self.extent, repeat_mask: self.repeat_mask.as_ref() };
                walk.copy_repetition_range(elements, pointers, range);
            }
        }
    }

    /// The memory offset of a non-empty packed range, if the range is contiguous in memory.
    #[inline]
    pub(crate) fn find_contiguous_offset(&self, offset: usize, len: usize) -> Option<isize> {
        (self.root.is_block() && offset + len <= self.root_packed_len)
            .then_some(self.origin.wrapping_add_unsigned(offset))
    }

    /// Returns the memory offset of the first packed byte of the element that contains packed byte `offset`, and the
    /// index of that byte within the element.
    pub(crate) fn locate_element(&self, offset: usize) -> (isize, usize) {
        if offset < self.size() {
            return (self.origin, offset);
        }
        (add_strides(self.origin, offset / self.size(), self.extent), offset % self.size())
    }

    /// Whether both plans have the same shape. It is false if comparing them would cost more than copying `len` bytes.
    pub(crate) fn has_same_shape(&self, other: &Self, len: usize) -> bool {
        std::ptr::eq(self, other)
            || (self.extent == other.extent && self.entry_count <= len / 8 && self.root == other.root)
    }
}

/// The bytes in the largest power-of-two count of columns, up to one tile, that fits `MAX_SPLIT_SIZE`.
fn compute_split_size((column_bytes, tile_columns): (usize, usize)) -> usize {
    let column_count = tile_columns.min(MAX_SPLIT_SIZE / column_bytes);
    if column_count < 2 { 1 } else { column_bytes << column_count.ilog2() }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}, extent {}", self.shape(), self.origin, self.extent)
    }
}
