//! Reduces one level of a description to its simplest shape, in time linear in the description.
//!
//! MPI libraries transform the user's description: Open MPI merges adjacent blocks of an index list and pairs the
//! others into small strided groups. So small groups are expanded here, and regular strides are detected again.

use crate::{
    LayoutError, Strided,
    chunk::RepeatMask,
    error::try_with_capacity,
    kernel::blocks::Block,
    shape::{Cache, Indexed, List, Node, Part, Repeat, Shape, add_strides},
};
use std::{collections::HashSet, ops::Range, sync::Arc};

/// A group of more blocks than this keeps its stride instead of joining a list.
const MAX_LISTED_BLOCKS: usize = 16;
/// Blocks of different lengths are split into equal blocks if that multiplies their count by at most this.
const MAX_SPLIT_FACTOR: usize = 4;
/// A sum of distances and lengths below this limit fits an `i32`.
const MAX_LIST_DISTANCE: usize = 1 << 29;
/// A nested shape within these limits becomes one list, which is faster to copy than its loops.
const MAX_FLATTENED_BLOCKS: usize = 64;
const MAX_FLATTENED_BYTES: usize = 4096;
/// The maximum block count of a struct that is detected although the list begins and ends in the middle of one.
const MAX_ROTATED_BLOCKS: usize = 16;
/// The first members of a sequence are not interned, so that a small type is compiled without hashing.
const MAX_UNSHARED_PARTS: usize = 16;
/// In a long sequence, fewer equal neighbors than this take less memory as separate parts than as a list.
const MIN_MERGED_MEMBERS: usize = 8;

/// A node with the offset of its first packed byte.
pub(crate) type PositionedNode = (isize, Node);

/// A finished repeat among the groups of its level.
pub(crate) struct Nested {
    /// The builder's index of the group that follows it.
    pub next_group_index: usize,
    pub offset: isize,
    pub node: Node,
}

/// Joins the groups and repeats of a level that is not empty. `groups` begins at the builder's index `first_group`.
pub(crate) fn build_level(
    groups: &[Strided],
    first_group: usize,
    mut nested: impl ExactSizeIterator<Item = Nested>,
) -> Result<PositionedNode, LayoutError> {
    // Most levels have one member, which needs no sequence.
    if let ([group], 0) = (groups, nested.len()) {
        return Ok((group.offset, build_repeat(group.count, group.stride, Node::block(group.len))));
    }
    if groups.is_empty()
        && nested.len() == 1
        && let Some(Nested { offset, node, .. }) = nested.next()
    {
        return Ok((offset, node));
    }
    let mut members = Members::default();
    let mut added_count = 0;
    for Nested { next_group_index, offset, node } in nested {
        members.add_groups(&groups[added_count..next_group_index - first_group])?;
        members.add(offset, node)?;
        added_count = next_group_index - first_group;
    }
    members.add_groups(&groups[added_count..])?;
    members.finish()
}

/// `count` copies of `child`, `stride` apart.
pub(crate) fn build_repeat(count: usize, stride: isize, child: Node) -> Node {
    if count == 1 {
        return child;
    }
    let (size, block_count) = (count * child.size, count * child.block_count);
    let continues = child.continues_at(stride);
    let shape = match child.shape {
        Shape::Block if continues => return Node::block(size),
        Shape::Repeat(mut inner) if continues => {
            Arc::make_mut(&mut inner).count *= count;
            Shape::Repeat(inner)
        }
        _ => {
            let child = flatten_small(child);
            Shape::Repeat(Arc::new(Repeat { count, stride, repeat_mask: RepeatMask::new(&child, stride), child }))
        }
    };
    Node { size, block_count, shape }
}

/// Converts a small nested shape to one list of blocks.
pub(crate) fn flatten_small(node: Node) -> Node {
    if node.is_leaf() || node.block_count > MAX_FLATTENED_BLOCKS || node.size > MAX_FLATTENED_BYTES {
        return node;
    }
    let mut blocks = Vec::with_capacity(node.block_count);
    node.for_each_block(|offset, len| blocks.push(Strided::block(offset, len)));
    let len = blocks[0].len;
    let uniform = blocks.iter().map(|block| i32::try_from(block.offset).ok().filter(|_| block.len == len)).collect();
    match uniform {
        Some(offsets) => build_list(offsets, Node::block(len)),
        None => collect_indexed_blocks(&blocks).map_or(node, build_indexed),
    }
}

fn build_list(offsets: Vec<i32>, child: Node) -> Node {
    let (size, block_count) = (offsets.len() * child.size, offsets.len() * child.block_count);
    Node { size, block_count, shape: Shape::List(Arc::new(List { offsets, child, chunks: Cache::default() })) }
}

fn build_indexed(blocks: Vec<Block>) -> Node {
    let (size, count) = (blocks[blocks.len() - 1].packed_end, blocks.len());
    if count == 1 {
        return Node::block(size);
    }
    Node {
        size,
        block_count: count,
        shape: Shape::Indexed(Arc::new(Indexed { blocks, chunks: Cache::default(), passes: Cache::default() })),
    }
}

/// Collects the members of a sequence. Equal adjacent members are merged into a list.
#[derive(Default)]
struct Members {
    parts: Vec<Part>,
    size: usize,
    /// The last member, which is not in `parts` yet.
    last: Option<PositionedNode>,
    /// The offsets of further copies of `last`, relative to it.
    copies: Vec<i32>,
    /// One instance of each distinct member, for later members to share.
    distinct_nodes: HashSet<Node>,
}

impl Members {
    fn add(&mut self, offset: isize, node: Node) -> Result<(), LayoutError> {
        if let Some((origin, last)) = &self.last
            && let Ok(distance) = i32::try_from(offset - origin)
            && *last == node
        {
            self.copies.try_reserve(2)?;
            self.copies.push(distance);
            return Ok(());
        }
        self.flush()?;
        self.last = Some((offset, node));
        Ok(())
    }

    fn flush(&mut self) -> Result<(), LayoutError> {
        let Some((offset, node)) = self.last.take() else { return Ok(()) };
        let (node, mut copies) = (self.intern(node)?, std::mem::take(&mut self.copies));
        let is_short_list = self.parts.len() >= MAX_UNSHARED_PARTS && copies.len() + 1 < MIN_MERGED_MEMBERS;
        if copies.is_empty() || is_short_list {
            return [0].into_iter().chain(copies).try_for_each(|copy| self.push(offset + copy as isize, node.clone()));
        }
        copies.insert(0, 0);
        let list = self.intern(build_regular_list(copies, node))?;
        self.push(offset, list)
    }

    fn push(&mut self, offset: isize, node: Node) -> Result<(), LayoutError> {
        let packed_start = self.size;
        self.size += node.size;
        self.parts.try_reserve(1)?;
        self.parts.push(Part { offset, packed_start, node });
        Ok(())
    }

    /// Returns a node that equals `node` and shares the allocations of an earlier member, if there is an equal one.
    fn intern(&mut self, node: Node) -> Result<Node, LayoutError> {
        if self.parts.len() < MAX_UNSHARED_PARTS || node.is_block() {
            return Ok(node);
        }
        if let Some(shared) = self.distinct_nodes.get(&node) {
            return Ok(shared.clone());
        }
        self.distinct_nodes.try_reserve(1)?;
        self.distinct_nodes.insert(node.clone());
        Ok(node)
    }

    fn finish(mut self) -> Result<PositionedNode, LayoutError> {
        self.flush()?;
        let origin = self.parts[0].offset;
        if self.parts.len() == 1 {
            return Ok((origin, self.parts.remove(0).node));
        }
        self.parts.shrink_to_fit();
        self.parts.iter_mut().for_each(|part| part.offset -= origin);
        let block_count = self.parts.iter().map(|part| part.node.block_count).sum();
        Ok((origin, Node { size: self.size, block_count, shape: Shape::Sequence(Arc::new(self.parts)) }))
    }

    fn add_groups(&mut self, mut groups: &[Strided]) -> Result<(), LayoutError> {
        while let Some(first) = groups.first() {
            let batch = GroupBatch::from_prefix(groups);
            if batch.groups.len() <= 1 {
                self.add(first.offset, build_repeat(first.count, first.stride, Node::block(first.len)))?;
            } else if batch.size / batch.unit <= batch.block_count * MAX_SPLIT_FACTOR
                && let Some(offsets) =
                    split_into_units(batch.groups.iter().copied(), first.offset, batch.unit, batch.size / batch.unit)
            {
                self.add(first.offset, build_regular_list(offsets, Node::block(batch.unit)))?;
            } else {
                self.add_indexed(first.offset, collect_indexed_blocks(batch.groups)?)?;
            }
            groups = &groups[batch.groups.len().max(1)..];
        }
        Ok(())
    }

    /// Adds indexed blocks, as a repeated struct if they are periodic.
    fn add_indexed(&mut self, origin: isize, blocks: Vec<Block>) -> Result<(), LayoutError> {
        let count = blocks.len();
        let start = |index: usize| index.checked_sub(1).map_or(0, |before| blocks[before].packed_end);
        let get_block = |index: usize| (blocks[index].offset, blocks[index].packed_end - start(index));
        // If a struct's last field was merged with the next struct's first, only the interior blocks are periodic.
        let find_interior_period = || {
            let fits =
                |&period: &usize| count_periodic_blocks(count - 2, period, |index| get_block(index + 1)) == count - 2;
            (1..=MAX_ROTATED_BLOCKS.min(count / 8)).find(fits).map(|period| (1, period, (count - 2) / period))
        };
        let Some((first, period, copies)) =
            find_period(count, get_block).map(|p| (0, p, count / p)).or_else(find_interior_period)
        else {
            return self.add(origin, build_indexed(blocks));
        };
        let end = first + period * copies;
        let stride = blocks[first + period].offset - blocks[first].offset;
        for (range, copies) in [(0..first, 1), (first..first + period, copies), (end..count, 1)] {
            if let Some(head) = blocks[range.clone()].first() {
                let mut child = try_with_capacity(range.len())?;
                child.extend(blocks[range.clone()].iter().map(|block| Block {
                    offset: block.offset - head.offset,
                    packed_end: block.packed_end - start(range.start),
                }));
                self.add(origin + head.offset, build_repeat(copies, stride, build_indexed(child)))?;
            }
        }
        Ok(())
    }
}

/// Consecutive small groups, which are merged into one list.
struct GroupBatch<'a> {
    groups: &'a [Strided],
    block_count: usize,
    size: usize,
    /// The greatest common divisor of the lengths.
    unit: usize,
    /// Whether every byte's offset from the first fits an `i32`.
    fits_i32: bool,
}

impl<'a> GroupBatch<'a> {
    fn from_prefix(groups: &'a [Strided]) -> Self {
        let Strided { offset: origin, len: unit, .. } = groups[0];
        let mut batch = Self { groups, block_count: 0, size: 0, unit, fits_i32: true };
        for (index, group) in groups.iter().enumerate() {
            let span = (group.count - 1) * group.stride.unsigned_abs();
            let fits_i32 = ((group.offset.abs_diff(origin) / 2) | span | group.len) < MAX_LIST_DISTANCE;
            // Arrays joined at `MPI_BOTTOM` may lie far apart, so each gets a separate list.
            if group.count > MAX_LISTED_BLOCKS || (!fits_i32 && batch.fits_i32 && index > MAX_LISTED_BLOCKS) {
                batch.groups = &groups[..index];
                break;
            }
            batch.fits_i32 &= fits_i32;
            batch.block_count += group.count;
            batch.size += group.count * group.len;
            if !batch.unit.is_power_of_two() || group.len & (batch.unit - 1) != 0 {
                batch.unit = greatest_common_divisor(group.len, batch.unit);
            }
        }
        batch
    }
}

/// Splits the groups into blocks of `unit` bytes, and returns their offsets from `origin`. Returns `None` if a group
/// has too many blocks, an offset exceeds `MAX_LIST_DISTANCE`, a length is not a multiple of `unit`, or there are more
/// than `max_count` blocks.
#[inline]
fn split_into_units(
    groups: impl Iterator<Item = Strided>,
    origin: isize,
    unit: usize,
    max_count: usize,
) -> Option<Vec<i32>> {
    const BATCH_LEN: usize = 4;
    let mut offsets = try_with_capacity::<i32>(max_count + BATCH_LEN).ok()?;
    let (start, mut filled) = (offsets.as_mut_ptr(), 0);
    // `count` is small and unpredictable, so this always writes `BATCH_LEN` offsets and keeps `count` of them.
    let mut append_offsets = |first: i32, count: usize, step: i32| {
        let (mut batch, end) = ([0, 1, 2, 3].map(|index| first.wrapping_add(step.wrapping_mul(index))), filled + count);
        if end > max_count {
            return None;
        }
        loop {
            // SAFETY: `filled` is at most `max_count`, and the capacity is `max_count + BATCH_LEN`.
            unsafe { start.add(filled).cast::<[i32; BATCH_LEN]>().write(batch) };
            filled = end.min(filled + BATCH_LEN);
            if filled == end {
                return Some(());
            }
            batch = batch.map(|offset| offset.wrapping_add(step.wrapping_mul(BATCH_LEN as i32)));
        }
    };
    let shift = unit.is_power_of_two().then(|| unit.trailing_zeros());
    for Strided { offset, len, count, stride } in groups {
        let (first, units) = (offset.wrapping_sub(origin), shift.map_or_else(|| len / unit, |shift| len >> shift));
        let stride = std::hint::select_unpredictable(count == 1, unit as isize, stride);
        let distance_bits =
            (first.unsigned_abs() / 2) | stride.unsigned_abs().saturating_mul(MAX_LISTED_BLOCKS) | len.wrapping_sub(1);
        if distance_bits >= MAX_LIST_DISTANCE || count.wrapping_sub(1) >= MAX_LISTED_BLOCKS || units * unit != len {
            return None;
        }
        if (units - 1) * (count - 1) == 0 {
            append_offsets(first as i32, units * count, stride as i32)?;
        } else {
            (0..count)
                .try_for_each(|block| append_offsets(add_strides(first, block, stride) as i32, units, unit as i32))?;
        }
    }
    // SAFETY: `append_offsets` initialized the first `filled` elements.
    unsafe { offsets.set_len(filled) };
    Some(offsets)
}

/// Compiles unvalidated groups of `size` bytes in total to one list of equal blocks, if possible. Also returns the
/// bounds, relative to the first block.
#[inline]
pub(crate) fn build_single_list(
    groups: impl ExactSizeIterator<Item = Strided> + Clone,
    size: usize,
) -> Option<(PositionedNode, Range<isize>)> {
    let origin = groups.clone().next()?.offset;
    let unit = groups.clone().take(MAX_LISTED_BLOCKS).fold(0, |unit, group| greatest_common_divisor(unit, group.len));
    let units = size.checked_div(unit).filter(|&units| units <= groups.len() * MAX_SPLIT_FACTOR)?;
    let offsets = split_into_units(groups, origin, unit, units)?;
    let (low, high) = offsets.iter().fold((0, 0), |(low, high), &offset| (offset.min(low), offset.max(high)));
    Some(((origin, build_regular_list(offsets, Node::block(unit))), low as isize..high as isize + unit as isize))
}

fn greatest_common_divisor(mut a: usize, mut b: usize) -> usize {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

fn collect_indexed_blocks(groups: &[Strided]) -> Result<Vec<Block>, LayoutError> {
    let mut blocks = try_with_capacity(groups.iter().map(|group| group.count).sum())?;
    let mut packed_end = 0;
    for group in groups {
        blocks.extend(group.offsets().map(|offset| {
            packed_end += group.len;
            Block { offset: offset - groups[0].offset, packed_end }
        }));
    }
    Ok(blocks)
}

/// `child` at each offset, as nested repeats as far as the offsets are regular.
fn build_regular_list(mut offsets: Vec<i32>, child: Node) -> Node {
    let count = offsets.len();
    if count == 1 {
        return child;
    }
    let Some(period) = find_period(count, |index| (offsets[index] as isize, 0)) else {
        return build_list(offsets, flatten_small(child));
    };
    let stride = offsets[period] as isize;
    offsets.truncate(period);
    offsets.shrink_to_fit();
    build_repeat(count / period, stride, build_regular_list(offsets, child))
}

/// Returns a period that divides `count`, such that the blocks are two or more copies of a pattern of that length at a
/// constant stride. `get_block` returns a block's offset and length.
fn find_period(count: usize, get_block: impl Fn(usize) -> (isize, usize) + Copy) -> Option<usize> {
    let small = (1..=count.isqrt()).filter(|&divisor| count.is_multiple_of(divisor));
    let divisors = small.clone().chain(small.rev().map(|divisor| count / divisor));
    // Without a limit, an almost periodic list would cost one pass for every divisor.
    let mut budget = 4 * count;
    for period in divisors.take_while(|&period| period < count) {
        let matched = count_periodic_blocks(count, period, get_block);
        if matched == count {
            return Some(period);
        }
        budget = budget.checked_sub(matched - period)?;
    }
    None
}

/// The number of leading blocks, out of `count`, that repeat the first `period` blocks at a constant stride.
fn count_periodic_blocks(count: usize, period: usize, get_block: impl Fn(usize) -> (isize, usize)) -> usize {
    let stride = get_block(period).0 - get_block(0).0;
    let differs = |&index: &usize| {
        let ((offset, len), (earlier, earlier_len)) = (get_block(index), get_block(index - period));
        offset - earlier != stride || len != earlier_len
    };
    (period..count).find(differs).unwrap_or(count)
}
