//! Describes a packed range as few two-dimensional copies, for a GPU, whose cost is per copy and not per row.

use crate::{
    Strided,
    shape::{Node, Shape, Subrange, add_strides, find_overlapping_parts, split_range},
};
use std::ops::Range;

/// Strided blocks in memory, and their offset and stride in the packed bytes of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowGroup {
    pub blocks: Strided,
    pub packed: usize,
    pub packed_stride: usize,
}

impl RowGroup {
    /// Splits the group into single rows.
    pub fn split_rows(self) -> impl Iterator<Item = Self> {
        self.blocks.offsets().enumerate().map(move |(index, offset)| {
            Self::from_packed_offset(Strided::block(offset, self.blocks.len), self.packed + index * self.packed_stride)
        })
    }

    /// Blocks that are consecutive in the packed bytes, from offset `packed`.
    pub fn from_packed_offset(blocks: Strided, packed: usize) -> Self {
        Self { blocks, packed, packed_stride: blocks.len }
    }
}

impl Node {
    /// Visits a non-empty packed range of the node at `origin`, whose first byte goes to `packed`.
    pub(crate) fn for_each_rows(&self, origin: isize, range: Range<usize>, mut packed: usize, visit: Visit) {
        match &self.shape {
            Shape::Repeat(repeat) => repeat.child.for_each_rows_repeated(repeat.stride, origin, range, packed, visit),
            Shape::Sequence(parts) => {
                for (part, bytes) in find_overlapping_parts(parts, range) {
                    part.node.for_each_rows(origin.wrapping_add(part.offset), bytes.clone(), packed, visit);
                    packed += bytes.len();
                }
            }
            _ => self.for_each_strided(origin, range, &mut |blocks| {
                visit(RowGroup::from_packed_offset(blocks, packed));
                packed += blocks.len * blocks.count;
            }),
        }
    }

    /// As `for_each_rows`, over an unbounded repetition of the node, `stride` apart.
    pub(crate) fn for_each_rows_repeated(
        &self,
        stride: isize,
        origin: isize,
        range: Range<usize>,
        mut packed: usize,
        visit: Visit,
    ) {
        split_range(self.size, range, |subrange| match subrange {
            Subrange::Partial { index, bytes } => {
                self.for_each_rows(add_strides(origin, index, stride), bytes.clone(), packed, visit);
                packed += bytes.len();
            }
            Subrange::Whole { index, count } => {
                self.for_each_rows(add_strides(origin, index, stride), 0..self.size, packed, &mut |rows| {
                    // Use the longer of the two dimensions as the rows, to minimize the number of copies.
                    if count > rows.blocks.count {
                        for RowGroup { blocks, packed, .. } in rows.split_rows() {
                            visit(RowGroup {
                                blocks: Strided { count, stride, ..blocks },
                                packed,
                                packed_stride: self.size,
                            });
                        }
                    } else {
                        for copy in 0..count {
                            let blocks =
                                Strided { offset: add_strides(rows.blocks.offset, copy, stride), ..rows.blocks };
                            visit(RowGroup { blocks, packed: rows.packed + copy * self.size, ..rows });
                        }
                    }
                });
                packed += count * self.size;
            }
        });
    }
}

type Visit<'a> = &'a mut dyn FnMut(RowGroup);
