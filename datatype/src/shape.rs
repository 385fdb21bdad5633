//! The few shapes that every layout is reduced to.
//!
//! A node's offsets are relative to its first packed byte, so equal shapes compare equal at any address. The builder
//! has checked that no size or offset in a tree overflows.

use crate::chunk::{BlockSource, LazyChunkList, RepeatMask};
use crate::kernel::blocks::Block;
use crate::kernel::fields::Pass;
use std::hash::{Hash, Hasher};
use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

/// `count` blocks of `len` bytes, `stride` apart, the first at `offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    pub offset: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

impl Strided {
    pub(crate) fn block(offset: isize, len: usize) -> Self {
        Self { offset, len, count: 1, stride: len as isize }
    }

    #[inline]
    pub fn offsets(self) -> impl Iterator<Item = isize> {
        (0..self.count).map(move |index| add_strides(self.offset, index, self.stride))
    }
}

/// Returns `offset + count * stride`, with wrapping arithmetic.
#[inline(always)]
pub(crate) fn add_strides(offset: isize, count: usize, stride: isize) -> isize {
    offset.wrapping_add((count as isize).wrapping_mul(stride))
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    /// Packed bytes. Only an empty plan's root has none.
    pub size: usize,
    /// The number of contiguous blocks that contain those bytes.
    pub block_count: usize,
    pub shape: Shape,
}

/// The variants are reference-counted, so that equal members of a sequence share one allocation.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    Block,
    Repeat(Arc<Repeat>),
    List(Arc<List>),
    Indexed(Arc<Indexed>),
    Sequence(Arc<Vec<Part>>),
}

/// One child at a constant stride.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Repeat {
    pub count: usize,
    pub stride: isize,
    pub repeat_mask: Option<RepeatMask>,
    pub child: Node,
}

/// One child at each of a list of offsets.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct List {
    pub offsets: Vec<i32>,
    pub child: Node,
    pub chunks: Cache<LazyChunkList>,
}

/// Blocks of any length at any offset.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Indexed {
    pub blocks: Vec<Block>,
    pub chunks: Cache<LazyChunkList>,
    /// For an array of which this is the struct.
    pub passes: Cache<OnceLock<Vec<Pass>>>,
}

/// Data that is derived from a shape on demand, and so does not affect the equality of shapes.
#[derive(Default)]
pub(crate) struct Cache<T>(pub T);

impl<T> PartialEq for Cache<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl<T> Eq for Cache<T> {}

impl<T> Hash for Cache<T> {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// One member of a sequence of different nodes.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Part {
    pub offset: isize,
    pub packed_start: usize,
    pub node: Node,
}

impl Indexed {
    /// The memory offset and the packed range of each block.
    #[inline]
    pub fn iter_blocks(&self) -> impl Iterator<Item = (isize, Range<usize>)> {
        self.blocks
            .iter()
            .scan(0, |start, block| Some((block.offset, std::mem::replace(start, block.packed_end)..block.packed_end)))
    }

    /// The index of the block that contains a packed byte, and where that block starts in the packed bytes.
    #[inline]
    pub fn find_index(&self, packed: usize) -> (usize, usize) {
        if packed < self.blocks[0].packed_end {
            return (0, 0);
        }
        let index = self.blocks.partition_point(|block| block.packed_end <= packed);
        (index, self.blocks[index - 1].packed_end)
    }
}

/// A part of a packed range over equally sized items.
pub(crate) enum Subrange {
    /// Some of the bytes of one item.
    Partial { index: usize, bytes: Range<usize> },
    /// One or more whole items.
    Whole { index: usize, count: usize },
}

/// Splits a packed range over items of `size` bytes into at most a head, a middle and a tail.
#[inline(always)]
pub(crate) fn split_range(size: usize, range: Range<usize>, mut visit: impl FnMut(Subrange)) {
    let (mut index, head_offset) =
        if range.start < size { (0, range.start) } else { (range.start / size, range.start % size) };
    let mut remaining = range.end - range.start;
    if head_offset != 0 {
        let len = remaining.min(size - head_offset);
        visit(Subrange::Partial { index, bytes: head_offset..head_offset + len });
        index += 1;
        remaining -= len;
    }
    if remaining >= size {
        let count = remaining / size;
        visit(Subrange::Whole { index, count });
        index += count;
        remaining %= size;
    }
    if remaining != 0 {
        visit(Subrange::Partial { index, bytes: 0..remaining });
    }
}

/// The parts that overlap a packed range, each with the overlap relative to its own start.
pub(crate) fn find_overlapping_parts(
    parts: &[Part],
    range: Range<usize>,
) -> impl Iterator<Item = (&Part, Range<usize>)> {
    let first = parts.partition_point(|part| part.packed_start <= range.start) - 1;
    parts[first..].iter().take_while(move |part| part.packed_start < range.end).map(move |part| {
        (part, range.start.saturating_sub(part.packed_start)..part.node.size.min(range.end - part.packed_start))
    })
}

impl Node {
    pub fn block(size: usize) -> Self {
        Self { size, block_count: 1, shape: Shape::Block }
    }

    pub fn is_block(&self) -> bool {
        matches!(self.shape, Shape::Block)
    }

    /// Whether one kernel call copies any number of copies of this node.
    pub fn is_leaf(&self) -> bool {
        match &self.shape {
            Shape::Block | Shape::Indexed(_) => true,
            Shape::Repeat(repeat) => repeat.child.is_block(),
            Shape::List(list) => list.child.is_block(),
            Shape::Sequence(_) => false,
        }
    }

    /// Whether copies of this node that lie `stride` apart form one longer block or repeat.
    pub fn continues_at(&self, stride: isize) -> bool {
        match &self.shape {
            Shape::Block => stride == self.size as isize,
            Shape::Repeat(repeat) => repeat.stride.checked_mul(repeat.count as isize) == Some(stride),
            _ => false,
        }
    }

    /// Visits the offset and length of every block in packed order.
    pub fn for_each_block(&self, mut visit: impl FnMut(isize, usize)) {
        self.for_each_strided(0, 0..self.size, &mut |group| {
            group.offsets().for_each(|offset| visit(offset, group.len))
        });
    }

    /// Visits a non-empty packed range of the node at `origin`. A block or a repeat may extend past its end.
    pub fn for_each_strided(&self, origin: isize, range: Range<usize>, visit: &mut impl FnMut(Strided)) {
        match &self.shape {
            Shape::Block => visit(Strided::block(origin.wrapping_add_unsigned(range.start), range.len())),
            Shape::Repeat(repeat) => repeat.child.for_each_strided_repeated(repeat.stride, origin, range, visit),
            Shape::List(list) => {
                let get_offset = |index: usize| origin.wrapping_add(list.offsets[index] as isize);
                split_range(list.child.size, range, |subrange| match subrange {
                    Subrange::Partial { index, bytes } => list.child.for_each_strided(get_offset(index), bytes, visit),
                    Subrange::Whole { index, count } => (index..index + count)
                        .for_each(|i| list.child.for_each_strided(get_offset(i), 0..list.child.size, visit)),
                });
            }
            Shape::Indexed(indexed) => {
                let (first, mut start) = indexed.find_index(range.start);
                for block in &indexed.blocks[first..] {
                    let head_offset = range.start.saturating_sub(start);
                    let len = block.packed_end.min(range.end) - start - head_offset;
                    visit(Strided::block(origin.wrapping_add(block.offset + head_offset as isize), len));
                    start = block.packed_end;
                    if start >= range.end {
                        break;
                    }
                }
            }
            Shape::Sequence(parts) => {
                for (part, bytes) in find_overlapping_parts(parts, range) {
                    part.node.for_each_strided(origin.wrapping_add(part.offset), bytes, visit);
                }
            }
        }
    }

    /// As `for_each_strided`, over an unbounded repetition of the node, `stride` apart.
    pub fn for_each_strided_repeated(
        &self,
        stride: isize,
        origin: isize,
        range: Range<usize>,
        visit: &mut impl FnMut(Strided),
    ) {
        split_range(self.size, range, |subrange| match subrange {
            Subrange::Partial { index, bytes } => {
                self.for_each_strided(add_strides(origin, index, stride), bytes, visit)
            }
            Subrange::Whole { index, count } => {
                let copies = Strided { offset: add_strides(origin, index, stride), len: self.size, count, stride };
                if self.is_block() {
                    visit(copies);
                } else {
                    copies.offsets().for_each(|offset| self.for_each_strided(offset, 0..self.size, visit));
                }
            }
        });
    }
}

impl BlockSource for Node {
    fn size(&self) -> usize {
        self.size
    }

    fn block_count(&self) -> usize {
        self.block_count
    }

    fn is_block(&self) -> bool {
        Node::is_block(self)
    }

    fn for_each_block(&self, visit: impl FnMut(isize, usize)) {
        Node::for_each_block(self, visit)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.shape {
            Shape::Block => write!(f, "{} B", self.size),
            Shape::Repeat(repeat) => write!(f, "{} every {} of {}", repeat.count, repeat.stride, repeat.child),
            Shape::List(list) => write!(f, "{} listed of {}", list.offsets.len(), list.child),
            Shape::Indexed(_) => write!(f, "{} B in {} blocks", self.size, self.block_count),
            Shape::Sequence(parts) => write!(f, "{} B in {} parts", self.size, parts.len()),
        }
    }
}
