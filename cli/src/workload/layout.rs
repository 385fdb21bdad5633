//! An MPI datatype with an independently computed list of its byte ranges, which is used to verify received data.

use std::ffi::c_int;
use std::ops::Range;

use super::mpi::{self, Handle, to_c_int, to_c_ints};

const ORDER_C: c_int = 0;

/// A datatype whose lower bound is 0.
pub struct Layout {
    datatype: Handle,
    is_derived: bool,
    /// The contiguous byte ranges of one element, in typemap order.
    ranges: Vec<Range<usize>>,
    extent: usize,
}

impl Layout {
    fn from_predefined(name: &str, size: usize) -> Self {
        Self {
            datatype: mpi::get_predefined(name),
            is_derived: false,
            ranges: std::iter::once(0..size).collect(),
            extent: size,
        }
    }

    pub fn byte() -> Self {
        Self::from_predefined("byte", 1)
    }

    pub fn int() -> Self {
        Self::from_predefined("int", 4)
    }

    pub fn float() -> Self {
        Self::from_predefined("float", 4)
    }

    pub fn double() -> Self {
        Self::from_predefined("double", 8)
    }

    pub fn complex() -> Self {
        Self::from_predefined("c_double_complex", 16)
    }

    /// Each block is a layout, a byte offset and a count. `construct` creates the equivalent MPI datatype.
    fn from_blocks<'a>(
        blocks: impl Iterator<Item = (&'a Self, usize, usize)>,
        construct: impl FnOnce(*mut Handle),
    ) -> Self {
        let (mut ranges, mut extent) = (Vec::<Range<usize>>::new(), 0);
        for (element, offset, count) in blocks {
            extent = extent.max(offset + count * element.extent);
            element.for_each_range(offset, count, |range| match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            });
        }
        let mut datatype = Handle::default();
        construct(&mut datatype);
        // SAFETY: `construct` stored a datatype.
        unsafe { mpi::type_commit(&mut datatype) };
        Self { datatype, is_derived: true, ranges, extent }
    }

    fn for_each_range(&self, offset: usize, count: usize, mut visit: impl FnMut(Range<usize>)) {
        if matches!(self.ranges.as_slice(), [range] if *range == (0..self.extent)) {
            return visit(offset..offset + count * self.extent);
        }
        for base in (0..count).map(|index| offset + index * self.extent) {
            self.ranges.iter().for_each(|range| visit(base + range.start..base + range.end));
        }
    }

    pub fn repeated(&self, count: usize) -> Self {
        // SAFETY: the old type is alive.
        let construct = |new| unsafe { mpi::type_contiguous(to_c_int(count), self.datatype, new) };
        Self::from_blocks([(self, 0, count)].into_iter(), construct)
    }

    pub fn vector(&self, count: usize, block: usize, stride: usize) -> Self {
        // SAFETY: the old type is alive.
        let construct =
            |new| unsafe { mpi::type_vector(to_c_int(count), to_c_int(block), to_c_int(stride), self.datatype, new) };
        Self::from_blocks((0..count).map(|index| (self, index * stride * self.extent, block)), construct)
    }

    /// Each block is a start and a length, in elements. The first starts at 0.
    pub fn indexed(&self, blocks: &[(usize, usize)]) -> Self {
        let (starts, lengths): (Vec<_>, Vec<_>) =
            blocks.iter().map(|&(start, length)| (to_c_int(start), to_c_int(length))).unzip();
        let count = to_c_int(blocks.len());
        // SAFETY: the old type is alive, and both arrays contain `count` entries.
        let construct =
            |new| unsafe { mpi::type_indexed(count, lengths.as_ptr(), starts.as_ptr(), self.datatype, new) };
        Self::from_blocks(blocks.iter().map(|&(start, length)| (self, start * self.extent, length)), construct)
    }

    /// Each field is a layout, a byte offset and a count. The first offset must be 0.
    pub fn structure(fields: &[(&Self, usize, usize)], extent: usize) -> Self {
        let types: Vec<_> = fields.iter().map(|field| field.0.datatype).collect();
        let offsets: Vec<_> = fields.iter().map(|field| field.1 as isize).collect();
        let counts = to_c_ints(fields.iter().map(|field| field.2));
        // SAFETY: the old types are alive, and the three arrays have an entry for each field.
        let construct = |new| unsafe {
            mpi::type_struct(to_c_int(fields.len()), counts.as_ptr(), offsets.as_ptr(), types.as_ptr(), new);
        };
        Self::from_blocks(fields.iter().copied(), construct).resized(extent)
    }

    /// A subarray of a three-dimensional array in C order.
    pub fn subarray(&self, sizes: [usize; 3], subsizes: [usize; 3], start: [usize; 3]) -> Self {
        let rows = (start[0]..start[0] + subsizes[0]).flat_map(|plane| {
            let offset = move |row| ((plane * sizes[1] + row) * sizes[2] + start[2]) * self.extent;
            (start[1]..start[1] + subsizes[1]).map(move |row| (self, offset(row), subsizes[2]))
        });
        let [c_sizes, c_subsizes, c_starts] = [sizes, subsizes, start].map(to_c_ints);
        // SAFETY: the old type is alive, and each array has three entries.
        let construct = |new| unsafe {
            mpi::type_subarray(
                3,
                c_sizes.as_ptr(),
                c_subsizes.as_ptr(),
                c_starts.as_ptr(),
                ORDER_C,
                self.datatype,
                new,
            );
        };
        let mut layout = Self::from_blocks(rows, construct);
        layout.extent = sizes.iter().product::<usize>() * self.extent;
        layout
    }

    pub fn resized(&self, extent: usize) -> Self {
        // SAFETY: the old type is alive.
        let construct = |new| unsafe { mpi::type_resized(self.datatype, 0, extent as isize, new) };
        let mut layout = Self::from_blocks([(self, 0, 1)].into_iter(), construct);
        layout.extent = extent;
        layout
    }

    /// The committed datatype, valid while `self` lives.
    pub fn datatype(&self) -> Handle {
        self.datatype
    }

    /// The size of one element in bytes, without gaps.
    pub fn size(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    /// The bytes that a buffer of `count` elements needs.
    pub fn span(&self, count: usize) -> usize {
        let last = self.ranges.iter().map(|range| range.end).max().unwrap_or(0).max(self.extent);
        count.checked_sub(1).map_or(0, |last_index| last_index * self.extent + last)
    }

    pub fn pack(&self, count: usize, buffer: &[u8]) -> Vec<u8> {
        let mut packed = Vec::with_capacity(count * self.size());
        self.for_each_range(0, count, |range| packed.extend_from_slice(&buffer[range]));
        packed
    }

    pub fn unpack(&self, count: usize, mut packed: &[u8], buffer: &mut [u8]) {
        self.for_each_range(0, count, |range| {
            let next = packed.split_off(..range.len()).expect("both layouts have the same size");
            buffer[range].copy_from_slice(next);
        });
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        if self.is_derived {
            // SAFETY: this layout owns the datatype.
            unsafe { mpi::type_free(&mut self.datatype) };
        }
    }
}
