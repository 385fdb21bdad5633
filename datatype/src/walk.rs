//! Locates a packed range in a tree of shapes, and passes each regular part of it to a kernel.
//!
//! `pointers` always address a node's offset 0 and its packed byte 0, even if a range starts later. `rows` is an outer
//! loop that repeats the whole copy. "The kernel contract" is stated in `kernel`.

#[cfg(target_arch = "x86_64")]
use crate::kernel::{PACK, masked, shuffle};
use crate::{
    Isa,
    chunk::{ChunkList, RepeatMask},
    kernel::{
        Axis, CACHE_LINE_BYTES, Direction, PointerPair, blocks,
        fields::{MAX_FIELD_BYTES, Pass},
        transpose,
    },
    shape::{Indexed, Node, Repeat, Shape, Subrange, add_strides, find_overlapping_parts, split_range},
};
use std::ops::Range;

/// Structs are copied in several passes, in batches that span about this many bytes and so stay in the L1 cache.
const BATCH_BYTES: usize = 12288;
/// A smaller batch does not amortize one kernel call per pass.
const MIN_BATCH_STRUCTS: usize = 16;

/// Copies of a child at a constant stride.
#[derive(Clone, Copy)]
pub(crate) struct Repetition<'a> {
    pub child: &'a Node,
    pub stride: isize,
    pub repeat_mask: Option<&'a RepeatMask>,
}

#[derive(Clone, Copy)]
pub(crate) struct Walk<const DIRECTION: Direction>(pub Isa);

impl<const DIRECTION: Direction> Walk<DIRECTION> {
    /// Copies a non-empty packed range of a node. A block or a repeat may extend past its end.
    ///
    /// # Safety
    /// The kernel contract.
    pub unsafe fn copy_range(self, node: &Node, pointers: PointerPair, range: Range<usize>) {
        // SAFETY: each call copies a subrange of the bytes that the caller guarantees.
        unsafe {
            if range == (0..node.size) {
                return self.copy_node(node, pointers, &Axis::ONCE);
            }
            #[cfg(target_arch = "x86_64")]
            if let Some(chunks) = self.get_chunks(node, range.len()) {
                return masked::copy_chunk_range::<DIRECTION>(pointers, chunks, range);
            }
            match &node.shape {
                Shape::Block => blocks::copy_single(self.0, pointers.advance_bytes(range.start), range.len()),
                Shape::Repeat(repeat) => self.copy_repetition_range(repeat.as_repetition(), pointers, range),
                Shape::List(list) => split_range(list.child.size, range, |subrange| match subrange {
                    Subrange::Partial { index, bytes } => {
                        let pointers =
                            pointers.advance_by::<DIRECTION>(list.offsets[index] as isize, index * list.child.size);
                        self.copy_range(&list.child, pointers, bytes);
                    }
                    Subrange::Whole { index, count } => {
                        let pointers = pointers.advance_by::<DIRECTION>(0, index * list.child.size);
                        self.copy_list(&list.child, &list.offsets[index..index + count], pointers, &Axis::ONCE);
                    }
                }),
                Shape::Indexed(indexed) => {
                    let (index, start) = indexed.find_index(range.start);
                    let first = indexed.blocks[index];
                    let head = pointers.advance_by::<DIRECTION>(first.offset, start).advance_bytes(range.start - start);
                    blocks::copy_single(self.0, head, first.packed_end.min(range.end) - range.start);
                    if first.packed_end < range.end {
                        let rest = &indexed.blocks[index + 1..];
                        blocks::copy_indexed::<DIRECTION>(
                            self.0,
                            pointers,
                            rest,
                            first.packed_end,
                            range.end,
                            &Axis::ONCE,
                        );
                    }
                }
                Shape::Sequence(parts) => {
                    for (part, bytes) in find_overlapping_parts(parts, range) {
                        self.copy_range(
                            &part.node,
                            pointers.advance_by::<DIRECTION>(part.offset, part.packed_start),
                            bytes,
                        );
                    }
                }
            }
        }
    }

    /// Copies a non-empty packed range of an unbounded repetition.
    ///
    /// # Safety
    /// The kernel contract.
    pub unsafe fn copy_repetition_range(self, copies: Repetition, pointers: PointerPair, range: Range<usize>) {
        let size = copies.child.size;
        let locate = |index| pointers.advance_by::<DIRECTION>(add_strides(0, index, copies.stride), index * size);
        // SAFETY: each call copies a subrange of the bytes that the caller guarantees.
        split_range(size, range, |subrange| unsafe {
            match subrange {
                Subrange::Partial { index, bytes } => self.copy_range(copies.child, locate(index), bytes),
                Subrange::Whole { index, count } => self.copy_repetition(copies, count, locate(index), &Axis::ONCE),
            }
        });
    }

    /// Copies the whole of a node, in every row.
    ///
    /// # Safety
    /// The kernel contract.
    pub unsafe fn copy_node(self, node: &Node, pointers: PointerPair, rows: &Axis) {
        // SAFETY: each path copies exactly the bytes that the caller guarantees.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if let Some(list) = self.get_chunks(node, node.size * rows.count) {
                return masked::copy_whole_chunks::<DIRECTION>(pointers, &list.chunks, rows);
            }
            match &node.shape {
                Shape::Block => blocks::copy_grid(self.0, pointers, node.size, rows, &Axis::ONCE),
                Shape::Repeat(repeat) => self.copy_repetition(repeat.as_repetition(), repeat.count, pointers, rows),
                Shape::List(list) => self.copy_list(&list.child, &list.offsets, pointers, rows),
                Shape::Indexed(indexed) => self.copy_indexed(indexed, node.size, pointers, rows),
                Shape::Sequence(parts) => {
                    for row in rows.iter_pointers(pointers) {
                        for part in parts.iter() {
                            self.copy_node(
                                &part.node,
                                row.advance_by::<DIRECTION>(part.offset, part.packed_start),
                                &Axis::ONCE,
                            );
                        }
                    }
                }
            }
        }
    }

    /// Copies `count` whole children of a repetition, in every row.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline]
    unsafe fn copy_repetition(
        self,
        Repetition { child, stride, repeat_mask }: Repetition,
        count: usize,
        mut pointers: PointerPair,
        rows: &Axis,
    ) {
        let mut copies = Axis::new::<DIRECTION>(count, stride, child.size);
        // SAFETY: each path copies the bytes that the caller guarantees, and the CPU supports `self.0`.
        unsafe {
            match (self.0, repeat_mask) {
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512, Some(repeat_mask)) => {
                    return masked::copy_repeat::<DIRECTION>(pointers, repeat_mask, child.size, &copies, rows);
                }
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2, Some(RepeatMask { shuffle: Some(table), .. })) if DIRECTION == PACK => {
                    let packed_count = shuffle::pack(pointers, table, &copies, rows);
                    pointers = pointers.advance(copies.step.scale(packed_count));
                    copies.count -= packed_count;
                }
                _ => {}
            }
            if !child.is_block() {
                rows.iter_pointers(pointers).for_each(|row| self.copy_node(child, row, &copies));
            } else if rows.count > 1 && transpose::is_transpose(stride, rows.layout_stride::<DIRECTION>()) {
                transpose::copy_columns::<DIRECTION>(self.0, pointers, child.size, &copies, rows);
            } else if count < 4 && rows.count >= MIN_BATCH_STRUCTS && child.size < 32 {
                // The overhead of such a short inner loop exceeds its copies, so the loops are interchanged.
                for (pointers, batch) in rows.split_strips(pointers, 2 * MIN_BATCH_STRUCTS) {
                    blocks::copy_grid(self.0, pointers, child.size, &batch, &copies);
                }
            } else {
                blocks::copy_grid(self.0, pointers, child.size, &copies, rows);
            }
        }
    }

    /// Copies a whole child at each offset, in every row.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline]
    unsafe fn copy_list(self, child: &Node, offsets: &[i32], pointers: PointerPair, rows: &Axis) {
        // SAFETY: each path copies exactly the bytes that the caller guarantees.
        unsafe {
            if child.is_block() {
                return blocks::copy_list::<DIRECTION>(self.0, pointers, child.size, offsets, rows);
            }
            for row in rows.iter_pointers(pointers) {
                for (index, &offset) in offsets.iter().enumerate() {
                    self.copy_node(
                        child,
                        row.advance_by::<DIRECTION>(offset as isize, index * child.size),
                        &Axis::ONCE,
                    );
                }
            }
        }
    }

    /// Copies all indexed blocks, in every row.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline]
    unsafe fn copy_indexed(self, indexed: &Indexed, size: usize, pointers: PointerPair, rows: &Axis) {
        let span = rows.layout_stride::<DIRECTION>().unsigned_abs().max(size);
        // SAFETY: each path copies exactly the bytes that the caller guarantees.
        unsafe {
            if rows.count < MIN_BATCH_STRUCTS || span > BATCH_BYTES / MIN_BATCH_STRUCTS {
                blocks::copy_indexed::<DIRECTION>(self.0, pointers, &indexed.blocks, 0, size, rows);
            } else {
                self.copy_structs(indexed, pointers, rows, BATCH_BYTES / span);
            }
        }
    }

    /// Copies many short rows a few fields at a time, which avoids a branch on each block's length.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline(never)]
    unsafe fn copy_structs(self, fields: &Indexed, pointers: PointerPair, rows: &Axis, batch_len: usize) {
        let passes = fields.passes.0.get_or_init(|| Pass::from_fields(fields.iter_blocks()));
        for (pointers, batch) in rows.split_strips(pointers, batch_len) {
            // SAFETY: the passes cover the short fields of the batch's rows, and the loop covers the others.
            unsafe {
                passes.iter().for_each(|pass| pass.copy_rows::<DIRECTION>(pointers, &batch));
                for (offset, packed) in fields.iter_blocks().filter(|(_, packed)| packed.len() > MAX_FIELD_BYTES) {
                    let pointers = pointers.advance_by::<DIRECTION>(offset, packed.start);
                    blocks::copy_grid(self.0, pointers, packed.len(), &batch, &Axis::ONCE);
                }
            }
        }
    }

    /// Returns the masked chunks of a list if they are faster than one copy per block. `bytes` is the size of this
    /// copy.
    #[inline]
    fn get_chunks(self, node: &Node, bytes: usize) -> Option<&ChunkList> {
        match &node.shape {
            _ if self.0 != Isa::Avx512 => None,
            Shape::List(list) if list.child.is_block() => list.chunks.0.get(node, bytes, node.block_count / 2),
            Shape::Indexed(indexed) => indexed.chunks.0.get(node, bytes, node.block_count),
            _ => None,
        }
    }
}

impl Repeat {
    fn as_repetition(&self) -> Repetition<'_> {
        Repetition { child: &self.child, stride: self.stride, repeat_mask: self.repeat_mask.as_ref() }
    }
}

/// If `copies` or a nested repeat are the columns of a matrix, returns the packed size of one column and the number of
/// columns in two cache lines.
///
/// At a stride of 4096, unpacking takes 1.5 times as long with one cache line per row as with two.
pub(crate) fn find_tile(copies: Repetition) -> Option<(usize, usize)> {
    let Shape::Repeat(column) = &copies.child.shape else { return None };
    if column.child.is_block() && copies.stride != 0 && transpose::is_transpose(column.stride, copies.stride) {
        return Some((copies.child.size, 2 * CACHE_LINE_BYTES / copies.stride.unsigned_abs()));
    }
    find_tile(column.as_repetition())
}
