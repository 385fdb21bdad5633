//! Accepts a description entry by entry, checks it against the limits, and merges adjacent blocks.

use crate::{
    Isa, LayoutError, MAX_DEPTH, MAX_ENTRIES, Plan, Strided,
    normalize::{self, Nested},
    shape::add_strides,
};

/// Sizes and offsets stay within this, so that the difference of any two fits an `isize`.
const MAX_OFFSET: isize = isize::MAX / 2;
/// Factors up to this value and terms up to its square cannot exceed `MAX_OFFSET`, so a typical group needs no checked
/// arithmetic.
const MAX_UNCHECKED_FACTOR: usize = 1 << (usize::BITS / 2 - 2);
/// A repeat of at most this many blocks is unrolled, so that it can join its neighbors in one list. A list stores
/// every block, so a limit on groups instead would let a short description expand to a large plan.
const MAX_UNROLLED_BLOCKS: usize = 16;

/// The packed size and the bounds of some blocks.
#[derive(Clone, Copy)]
struct Footprint {
    size: isize,
    low: isize,
    high: isize,
}

impl Default for Footprint {
    fn default() -> Self {
        Self { size: 0, low: isize::MAX, high: isize::MIN }
    }
}

impl Footprint {
    #[cold]
    fn add_blocks(self, offset: isize, len: usize, count: usize, stride: isize) -> Option<Self> {
        self.add_copies(
            Self { size: len.try_into().ok()?, low: offset, high: offset.checked_add_unsigned(len)? },
            count,
            stride,
        )
    }

    /// Adds `count` copies of `child`, `stride` apart. Neither `count` nor the body's size is zero.
    fn add_copies(self, child: Self, count: usize, stride: isize) -> Option<Self> {
        let count = isize::try_from(count).ok()?;
        let last_offset = stride.checked_mul(count - 1)?;
        let size = self.size.checked_add(child.size.checked_mul(count)?)?;
        let low = self.low.min(child.low.checked_add(last_offset.min(0))?);
        let high = self.high.max(child.high.checked_add(last_offset.max(0))?);
        (size <= MAX_OFFSET && low >= -MAX_OFFSET && high <= MAX_OFFSET).then_some(Self { size, low, high })
    }
}

/// A repeat between `begin_repeat` and `end_repeat`, with the state of the enclosing level.
struct OpenRepeat {
    count: usize,
    stride: isize,
    outer: Level,
}

/// The innermost open repeat, or the whole element.
#[derive(Clone, Copy, Default)]
struct Level {
    footprint: Footprint,
    first_group: usize,
    first_nested: usize,
    /// Groups before this index are separated from the next group by a repeat, and do not merge with it.
    first_mergeable: usize,
}

/// Compiles a stream of strided blocks and repeats, in packed order, to a [`Plan`].
///
/// The first error is kept for [`finish`](Self::finish).
#[derive(Default)]
pub struct Builder {
    groups: Vec<Strided>,
    nested: Vec<Nested>,
    open_repeats: Vec<OpenRepeat>,
    level: Level,
    entries: usize,
    error: Option<LayoutError>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    /// Compiles an index list of `size` bytes in one pass, which matters for a type that is used once. Returns `None`
    /// if the groups are not such a list or one is empty; the caller then uses a builder. Adjacent blocks are not
    /// merged.
    #[inline]
    pub fn compile_index_list(
        groups: impl ExactSizeIterator<Item = Strided> + Clone,
        size: usize,
        extent: isize,
    ) -> Option<Plan> {
        let (entries, origin) = (groups.len(), groups.clone().next()?.offset);
        if entries > MAX_ENTRIES || origin.unsigned_abs() > MAX_UNCHECKED_FACTOR * MAX_UNCHECKED_FACTOR {
            return None;
        }
        let (root, bounds) = normalize::build_single_list(groups, size)?;
        Some(Plan::new(root, origin + bounds.start..origin + bounds.end, extent, entries, Isa::best()))
    }

    /// Reserves capacity for a description of this many entries.
    pub fn reserve(&mut self, entries: usize) {
        // Only a hint: `push_group` reports allocation failures, and `count_entry` a description that is too long.
        let _ = self.groups.try_reserve(entries.min(MAX_ENTRIES));
    }

    /// Adds `count` blocks of `len` bytes, `stride` apart. Either may be zero.
    #[inline]
    pub fn add_blocks(&mut self, offset: isize, len: usize, count: usize, stride: isize) {
        if len == 0 || count == 0 || !self.count_entry() {
            return;
        }
        let footprint = &mut self.level.footprint;
        if (len | count | stride.unsigned_abs()) <= MAX_UNCHECKED_FACTOR
            && (offset.unsigned_abs() | footprint.size as usize) <= MAX_UNCHECKED_FACTOR * MAX_UNCHECKED_FACTOR
        {
            let last = add_strides(offset, count - 1, stride);
            footprint.size += (len * count) as isize;
            footprint.low = footprint.low.min(offset.min(last));
            footprint.high = footprint.high.max(offset.max(last) + len as isize);
        } else if let Some(sum) = footprint.add_blocks(offset, len, count, stride) {
            *footprint = sum;
        } else {
            return self.record_error(LayoutError::Overflow);
        }
        self.push_group(Strided { offset, len, count, stride });
    }

    /// What follows, until the matching [`end_repeat`](Self::end_repeat), occurs `count` times, `stride` apart.
    /// Offsets inside are those of the first repetition.
    pub fn begin_repeat(&mut self, count: usize, stride: isize) {
        if self.open_repeats.len() == MAX_DEPTH {
            self.record_error(LayoutError::TooDeep);
        }
        if !self.count_entry() {
            return;
        }
        self.open_repeats.push(OpenRepeat { count, stride, outer: self.level });
        let first_group = self.groups.len();
        let first_mergeable = if count == 1 { self.level.first_mergeable } else { first_group };
        self.level =
            Level { footprint: Footprint::default(), first_group, first_nested: self.nested.len(), first_mergeable };
    }

    pub fn end_repeat(&mut self) {
        if self.error.is_none()
            && let Err(error) = self.close_repeat()
        {
            self.record_error(error);
        }
    }

    /// Compiles for this CPU. Elements lie `extent` apart.
    pub fn finish(self, extent: isize) -> Result<Plan, LayoutError> {
        self.finish_for(extent, Isa::best())
    }

    /// As [`finish`](Self::finish), with the kernels of one instruction set.
    pub fn finish_for(mut self, extent: isize, isa: Isa) -> Result<Plan, LayoutError> {
        if let Some(error) = self.error {
            return Err(error);
        }
        if !self.open_repeats.is_empty() {
            return Err(LayoutError::UnbalancedRepeat);
        }
        if isa > Isa::best() {
            return Err(LayoutError::UnsupportedIsa(isa));
        }
        let Footprint { size, low, high } = self.level.footprint;
        if size == 0 {
            return Ok(Plan::empty(extent, isa));
        }
        let root = normalize::build_level(&self.groups, 0, self.nested.drain(..))?;
        Ok(Plan::new(root, low..high, extent, self.entries, isa))
    }

    #[inline]
    fn count_entry(&mut self) -> bool {
        if self.entries == MAX_ENTRIES {
            self.record_error(LayoutError::TooManyBlocks(MAX_ENTRIES));
            return false;
        }
        self.entries += 1;
        true
    }

    #[cold]
    fn record_error(&mut self, error: LayoutError) {
        self.error.get_or_insert(error);
        // Makes `count_entry` reject all further entries.
        self.entries = MAX_ENTRIES;
    }

    /// Appends a group that the level's footprint already includes. A contiguous range always becomes one block.
    #[inline]
    fn push_group(&mut self, mut group: Strided) {
        // A single branch, since `count == 1` is unpredictable.
        if (group.stride ^ group.len as isize) | isize::from(group.count == 1) == 0 {
            group = Strided::block(group.offset, group.len * group.count);
        }
        if let Some(last) = self.groups[self.level.first_mergeable..].last_mut()
            && last.offset + last.len as isize == group.offset
            && last.count | group.count == 1
        {
            last.len += group.len;
        } else if self.groups.try_reserve(1).is_ok() {
            self.groups.push(group);
        } else {
            self.record_error(LayoutError::OutOfMemory);
        }
    }

    fn close_repeat(&mut self) -> Result<(), LayoutError> {
        let OpenRepeat { count, stride, outer } = self.open_repeats.pop().ok_or(LayoutError::UnbalancedRepeat)?;
        let Level { footprint, first_group, first_nested, first_mergeable } = std::mem::replace(&mut self.level, outer);
        if count == 0 || footprint.size == 0 {
            self.groups.truncate(first_group);
            self.nested.truncate(first_nested);
            return Ok(());
        }
        self.level.footprint = outer.footprint.add_copies(footprint, count, stride).ok_or(LayoutError::Overflow)?;
        if count == 1 {
            self.level.first_mergeable = first_mergeable;
            return Ok(());
        }
        let is_flat = self.nested.len() == first_nested;
        match self.groups[first_group..] {
            [only] if is_flat && only.count == 1 => {
                self.groups.pop();
                self.push_group(Strided { count, stride, ..only });
            }
            ref child if is_flat && is_unrollable(child, count) => {
                let child = self.groups.split_off(first_group);
                for index in 0..count {
                    for &group in &child {
                        self.push_group(Strided { offset: add_strides(group.offset, index, stride), ..group });
                    }
                }
            }
            ref child => {
                let (offset, child) = normalize::build_level(child, first_group, self.nested.drain(first_nested..))?;
                self.groups.truncate(first_group);
                self.level.first_mergeable = first_group;
                self.nested.try_reserve(1)?;
                self.nested.push(Nested {
                    next_group_index: first_group,
                    offset,
                    node: normalize::build_repeat(count, stride, child),
                });
            }
        }
        Ok(())
    }
}

/// Whether `count` repetitions of `groups` have at most `MAX_UNROLLED_BLOCKS` blocks.
fn is_unrollable(groups: &[Strided], count: usize) -> bool {
    let max_blocks = MAX_UNROLLED_BLOCKS / count;
    groups.len() <= max_blocks && groups.iter().map(|group| group.count).sum::<usize>() <= max_blocks
}
