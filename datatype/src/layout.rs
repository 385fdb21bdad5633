//! MPI's datatype constructors (MPI 4.1, section 5.1), for users without an MPI.

use crate::{Builder, Isa, LayoutError, MAX_DEPTH, MAX_LAYOUT_ENTRIES, Plan, error::try_with_capacity};
use LayoutError::{InvalidArgument, Overflow};
use std::{ops::Range, sync::Arc};

/// Which index of an array varies fastest in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The last.
    C,
    /// The first.
    Fortran,
}

/// How one dimension of an array is distributed over processes. `None` is `MPI_DISTRIBUTE_DFLT_DARG`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// `MPI_DISTRIBUTE_NONE`: the dimension has one process.
    Whole,
    /// `MPI_DISTRIBUTE_BLOCK`: one block of this many elements per process; by default the minimum that covers the
    /// dimension.
    Block(Option<usize>),
    /// `MPI_DISTRIBUTE_CYCLIC`: blocks of this many elements, round-robin; by default one.
    Cyclic(Option<usize>),
}

/// A typemap with its bounds. Clones share it.
///
/// Bytes have no alignment, so an extent is never padded: give a C struct its `sizeof` with [`resized`](Self::resized).
#[derive(Clone)]
pub struct Layout {
    content: Arc<Content>,
    size: usize,
    /// `None` for an empty typemap, which does not affect the bounds of a layout that contains it.
    bounds: Option<Bounds>,
    depth: usize,
    /// The number of entries that `emit_entries` adds to a builder.
    entry_count: usize,
}

#[derive(Clone, Copy)]
struct Bounds {
    lower: isize,
    upper: isize,
    /// Set by `resized`. Explicit bounds override the implicit bounds of other members.
    explicit: bool,
}

enum Content {
    Bytes,
    Members(Vec<Member>),
}

/// `count` copies of a layout, `stride` apart.
struct Member {
    offset: isize,
    count: usize,
    stride: isize,
    layout: Layout,
}

fn multiply_checked(count: usize, stride: isize) -> Result<isize, LayoutError> {
    isize::try_from(count).ok().and_then(|count| count.checked_mul(stride)).ok_or(Overflow)
}

/// Checks that arrays, each given as its parameter name and length, have the same length.
fn check_equal_lengths(arrays: &[(&str, usize)]) -> Result<(), LayoutError> {
    let (first_name, expected) = arrays[0];
    match arrays.iter().find(|(_, length)| *length != expected) {
        Some((name, actual)) => Err(InvalidArgument(format!(
            "`{name}` has length {actual}; expected {expected}, the length of `{first_name}`"
        ))),
        None => Ok(()),
    }
}

impl Layout {
    /// A basic type of `len` bytes.
    pub fn bytes(len: usize) -> Result<Self, LayoutError> {
        let upper = multiply_checked(len, 1)?;
        let bounds = (len != 0).then_some(Bounds { lower: 0, upper, explicit: false });
        Ok(Self { content: Arc::new(Content::Bytes), size: len, bounds, depth: 0, entry_count: 1 })
    }

    /// `MPI_Type_contiguous`.
    pub fn contiguous(count: usize, element: &Self) -> Result<Self, LayoutError> {
        element.make_strided(0, count, element.extent())
    }

    /// `MPI_Type_vector`: the stride counts extents.
    pub fn vector(count: usize, block_len: usize, stride: isize, element: &Self) -> Result<Self, LayoutError> {
        Self::hvector(count, block_len, element.scale_by_extent(stride)?, element)
    }

    /// `MPI_Type_create_hvector`: the stride counts bytes.
    pub fn hvector(count: usize, block_len: usize, stride: isize, element: &Self) -> Result<Self, LayoutError> {
        Self::contiguous(block_len, element)?.make_strided(0, count, stride)
    }

    /// `MPI_Type_indexed`: displacements count extents.
    pub fn indexed(block_lens: &[usize], displacements: &[isize], element: &Self) -> Result<Self, LayoutError> {
        check_equal_lengths(&[("block_lens", block_lens.len()), ("displacements", displacements.len())])?;
        Self::from_members(
            block_lens
                .iter()
                .zip(displacements)
                .map(|(&len, &displacement)| Ok(element.make_member(element.scale_by_extent(displacement)?, len))),
        )
    }

    /// `MPI_Type_create_hindexed`: displacements count bytes.
    pub fn hindexed(block_lens: &[usize], displacements: &[isize], element: &Self) -> Result<Self, LayoutError> {
        check_equal_lengths(&[("block_lens", block_lens.len()), ("displacements", displacements.len())])?;
        Self::from_members(
            block_lens
                .iter()
                .zip(displacements)
                .map(|(&len, &displacement)| Ok(element.make_member(displacement, len))),
        )
    }

    /// `MPI_Type_create_indexed_block`: displacements count extents.
    pub fn indexed_block(block_len: usize, displacements: &[isize], element: &Self) -> Result<Self, LayoutError> {
        Self::from_members(
            displacements
                .iter()
                .map(|&displacement| Ok(element.make_member(element.scale_by_extent(displacement)?, block_len))),
        )
    }

    /// `MPI_Type_create_hindexed_block`: displacements count bytes.
    pub fn hindexed_block(block_len: usize, displacements: &[isize], element: &Self) -> Result<Self, LayoutError> {
        Self::from_members(displacements.iter().map(|&displacement| Ok(element.make_member(displacement, block_len))))
    }

    /// `MPI_Type_create_struct`: displacements count bytes.
    pub fn structure(block_lens: &[usize], displacements: &[isize], elements: &[Self]) -> Result<Self, LayoutError> {
        check_equal_lengths(&[
            ("block_lens", block_lens.len()),
            ("displacements", displacements.len()),
            ("elements", elements.len()),
        ])?;
        Self::from_members(
            block_lens
                .iter()
                .zip(displacements)
                .zip(elements)
                .map(|((&len, &displacement), element)| Ok(element.make_member(displacement, len))),
        )
    }

    /// `MPI_Type_create_subarray`.
    pub fn subarray(
        sizes: &[usize],
        subsizes: &[usize],
        starts: &[usize],
        order: Order,
        element: &Self,
    ) -> Result<Self, LayoutError> {
        check_equal_lengths(&[("sizes", sizes.len()), ("subsizes", subsizes.len()), ("starts", starts.len())])?;
        element.build_array(sizes, order, |dimension, row| {
            let (start, count) = (starts[dimension], subsizes[dimension]);
            if start.checked_add(count).is_none_or(|end| end > sizes[dimension]) {
                return Err(InvalidArgument(format!("dimension {dimension} has start {start} and subsize {count}; expected a sum of at most its size, {}", sizes[dimension])));
            }
            row.make_strided(multiply_checked(start, row.extent())?, count, row.extent())
        })
    }

    /// `MPI_Type_create_darray`: the part that process `rank` owns in a row-major grid of `processes`.
    pub fn darray(
        rank: usize,
        sizes: &[usize],
        distributions: &[Distribution],
        processes: &[usize],
        order: Order,
        element: &Self,
    ) -> Result<Self, LayoutError> {
        check_equal_lengths(&[
            ("sizes", sizes.len()),
            ("distributions", distributions.len()),
            ("processes", processes.len()),
        ])?;
        let process_count =
            processes.iter().try_fold(1usize, |product, &count| product.checked_mul(count)).ok_or(Overflow)?;
        if rank >= process_count {
            return Err(InvalidArgument(format!(
                "`rank` is {rank}; expected less than {process_count}, the product of `processes`"
            )));
        }
        element.build_array(sizes, order, |dimension, row| {
            let (size, dimension_processes) = (sizes[dimension], processes[dimension]);
            let coordinate = rank / processes[dimension + 1..].iter().product::<usize>() % dimension_processes;
            let block = match distributions[dimension] {
                Distribution::Whole if dimension_processes > 1 => {
                    Err(format!("`Distribution::Whole` and {dimension_processes} processes; expected 1 process"))
                }
                Distribution::Block(Some(0)) | Distribution::Cyclic(Some(0)) => {
                    Err("block size 0; expected at least 1".into())
                }
                Distribution::Block(Some(block)) if block < size.div_ceil(dimension_processes) => Err(format!(
                    "block size {block}; expected at least {} to cover size {size}",
                    size.div_ceil(dimension_processes)
                )),
                Distribution::Whole | Distribution::Block(None) => Ok(size.div_ceil(dimension_processes)),
                Distribution::Block(Some(block)) => Ok(block),
                Distribution::Cyclic(block) => Ok(block.unwrap_or(1)),
            };
            let block = block.map_err(|cause| InvalidArgument(format!("dimension {dimension} has {cause}")))?;
            let block = block.min(size).max(1);
            let (first, cycle) =
                (coordinate.saturating_mul(block).min(size), dimension_processes.saturating_mul(block).min(size));
            let cycles = (size - first).checked_div(cycle).unwrap_or(0);
            let last = first + cycles * cycle;
            let layout = Self::contiguous(block, row)?;
            let (offset, stride) = (multiply_checked(first, row.extent())?, multiply_checked(cycle, row.extent())?);
            let remainder = row.make_member(multiply_checked(last, row.extent())?, block.min(size - last));
            Self::from_members([Member { offset, count: cycles, stride, layout }, remainder].map(Ok).into_iter())
        })
    }

    /// `MPI_Type_create_resized`.
    pub fn resized(lower_bound: isize, extent: isize, element: &Self) -> Result<Self, LayoutError> {
        let upper = lower_bound.checked_add(extent).ok_or(Overflow)?;
        Ok(Self { bounds: Some(Bounds { lower: lower_bound, upper, explicit: true }), ..element.clone() })
    }

    /// The packed bytes of one element.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn lower_bound(&self) -> isize {
        self.bounds_range().start
    }

    pub fn extent(&self) -> isize {
        self.bounds_range().end - self.bounds_range().start
    }

    /// Compiles for this CPU.
    pub fn compile(&self) -> Result<Plan, LayoutError> {
        self.compile_for(Isa::best())
    }

    /// Compiles with the kernels of one instruction set.
    pub fn compile_for(&self, isa: Isa) -> Result<Plan, LayoutError> {
        let mut builder = Builder::new();
        builder.reserve(self.entry_count);
        self.emit_entries(0, &mut builder)?;
        builder.finish_for(self.extent(), isa)
    }

    fn emit_entries(&self, origin: isize, builder: &mut Builder) -> Result<(), LayoutError> {
        let Content::Members(members) = &*self.content else {
            builder.add_blocks(origin, self.size, 1, 0);
            return Ok(());
        };
        for Member { offset, count, stride, layout } in members {
            let origin = origin.checked_add(*offset).ok_or(Overflow)?;
            if layout.depth == 0 {
                builder.add_blocks(origin, layout.size, *count, *stride);
            } else {
                builder.begin_repeat(*count, *stride);
                layout.emit_entries(origin, builder)?;
                builder.end_repeat();
            }
        }
        Ok(())
    }

    fn bounds_range(&self) -> Range<isize> {
        self.bounds.map_or(0..0, |bounds| bounds.lower..bounds.upper)
    }

    fn scale_by_extent(&self, count: isize) -> Result<isize, LayoutError> {
        count.checked_mul(self.extent()).ok_or(Overflow)
    }

    fn make_member(&self, offset: isize, count: usize) -> Member {
        Member { offset, count, stride: self.extent(), layout: self.clone() }
    }

    fn make_strided(&self, offset: isize, count: usize, stride: isize) -> Result<Self, LayoutError> {
        Self::from_members(std::iter::once(Ok(Member { stride, ..self.make_member(offset, count) })))
    }

    /// Builds an array type from its fastest dimension outward. `select` returns the selected rows of one dimension.
    fn build_array(
        &self,
        sizes: &[usize],
        order: Order,
        select: impl Fn(usize, &Self) -> Result<Self, LayoutError>,
    ) -> Result<Self, LayoutError> {
        if sizes.is_empty() {
            return Err(InvalidArgument("`sizes` is empty; expected at least one dimension".into()));
        }
        (0..sizes.len()).try_fold(self.clone(), |row, step| {
            let dimension = if order == Order::C { sizes.len() - 1 - step } else { step };
            Self::resized(0, multiply_checked(sizes[dimension], row.extent())?, &select(dimension, &row)?)
        })
    }

    fn from_members(
        candidates: impl ExactSizeIterator<Item = Result<Member, LayoutError>>,
    ) -> Result<Self, LayoutError> {
        let too_many = LayoutError::TooManyBlocks(MAX_LAYOUT_ENTRIES);
        if candidates.len() > MAX_LAYOUT_ENTRIES {
            return Err(too_many);
        }
        let mut members = try_with_capacity(candidates.len())?;
        let (mut size, mut bounds, mut depth, mut entry_count) = (0isize, None::<Bounds>, 1, 0);
        for member in candidates {
            let member = member?;
            let Some(member_bounds) = member.compute_bounds()? else { continue };
            bounds = Some(bounds.map_or(member_bounds, |bounds| bounds.union(member_bounds)));
            let layout = &member.layout;
            if layout.size == 0 {
                continue;
            }
            size = size.checked_add(multiply_checked(member.count, layout.size as isize)?).ok_or(Overflow)?;
            depth = depth.max(layout.depth + 1);
            entry_count += layout.entry_count + usize::from(layout.depth != 0);
            if entry_count > MAX_LAYOUT_ENTRIES {
                return Err(too_many);
            }
            members.push(member);
        }
        if depth > MAX_DEPTH {
            return Err(LayoutError::TooDeep);
        }
        if bounds.is_some_and(|bounds| bounds.upper.checked_sub(bounds.lower).is_none()) {
            return Err(Overflow);
        }
        Ok(Self { content: Arc::new(Content::Members(members)), size: size as usize, bounds, depth, entry_count })
    }
}

impl Member {
    fn compute_bounds(&self) -> Result<Option<Bounds>, LayoutError> {
        let Some(element_bounds) = self.layout.bounds.filter(|_| self.count != 0) else { return Ok(None) };
        let last_offset = multiply_checked(self.count - 1, self.stride)?;
        let shift_bound = |bound: isize, distance| {
            bound.checked_add(self.offset).and_then(|displacement| displacement.checked_add(distance)).ok_or(Overflow)
        };
        Ok(Some(Bounds {
            lower: shift_bound(element_bounds.lower, last_offset.min(0))?,
            upper: shift_bound(element_bounds.upper, last_offset.max(0))?,
            ..element_bounds
        }))
    }
}

impl Bounds {
    fn union(self, other: Self) -> Self {
        match (self.explicit, other.explicit) {
            (true, false) => self,
            (false, true) => other,
            _ => Self { lower: self.lower.min(other.lower), upper: self.upper.max(other.upper), ..self },
        }
    }
}
