//! A range of a typed buffer's packed bytes. All payload is passed to the channel in this representation.

use std::ops::Range;
use std::ptr;

use tandem_datatype::copy_bytes;

use crate::list::Handle;
use crate::{CompiledDatatype, Retained, Threading};

/// Creating or slicing a buffer accesses no memory. The caller of a copy method guarantees that the address is valid.
#[derive(Clone, Copy, PartialEq)]
pub struct Buffer {
    base: *mut u8,
    /// `None` for contiguous bytes at `base`.
    layout: Option<Handle<CompiledDatatype>>,
    offset: usize,
    len: usize,
}

impl Default for Buffer {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Buffer {
    pub const EMPTY: Self = Self::contiguous(ptr::null_mut(), 0);

    #[inline]
    pub const fn contiguous(start: *mut u8, len: usize) -> Self {
        Self { base: start, layout: None, offset: 0, len }
    }

    #[inline]
    pub(crate) fn strided(base: *mut u8, layout: Handle<CompiledDatatype>, len: usize) -> Self {
        Self { base, layout: Some(layout), offset: 0, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address of the first byte, if the data is contiguous.
    #[inline]
    pub fn as_contiguous(&self) -> Option<*mut u8> {
        self.layout.is_none().then_some(self.base)
    }

    /// The given range of the packed bytes.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        let len = range.end - range.start;
        match self.layout {
            None => Self::contiguous(self.base.wrapping_add(range.start), len),
            Some(_) => Self { offset: self.offset + range.start, len, ..*self },
        }
    }

    /// The same layout, with `bytes` added to its base address.
    #[inline]
    pub fn offset_by(&self, bytes: isize) -> Self {
        Self { base: self.base.wrapping_offset(bytes), ..*self }
    }

    /// Keeps the layout alive even if the runtime frees its datatype.
    #[inline]
    pub fn retain(&self, threading: Threading) -> Option<Retained> {
        self.layout.map(|layout| Retained::new(layout, threading))
    }

    /// The layout's base address, and the packed offset at which this range starts.
    #[inline]
    pub fn base_and_offset(&self) -> (*mut u8, usize) {
        (self.base, self.offset)
    }

    #[inline]
    pub fn layout(&self) -> Option<Handle<CompiledDatatype>> {
        self.layout
    }

    /// The addresses from the lowest to past the highest byte of the elements up to this range's end, unless they
    /// overflow. The buffer must not be empty.
    #[inline(always)]
    pub fn get_bounds(&self) -> Option<Range<usize>> {
        let base = self.base.addr();
        let Some(layout) = self.layout else { return Some(base..base.checked_add(self.len)?) };
        let (plan, bounds) = (layout.plan(), layout.plan().true_bounds());
        let last = plan.extent().checked_mul(((self.offset + self.len - 1) / plan.size()) as isize)?;
        let (low, high) = (bounds.start.checked_add(last.min(0))?, bounds.end.checked_add(last.max(0))?);
        let start = base.wrapping_add_signed(low);
        Some(start..start.checked_add(high.abs_diff(low))?)
    }

    /// Adds the buffer's bytes to the statistics of its layout. Threads that race may lose a count.
    #[inline(always)]
    pub fn count_bytes(&self) {
        if let Some(layout) = self.layout {
            layout.bytes_moved.add(self.len as u64, Threading::Serialized);
        }
    }

    /// # Safety
    /// The buffer is readable, `offset + len` is at most its length, and `len` bytes at `packed` are writable.
    #[inline(always)]
    pub unsafe fn pack(&self, offset: usize, packed: *mut u8, len: usize) {
        // SAFETY: the caller guarantees `len` readable bytes from `offset`, and `len` writable bytes at `packed`.
        unsafe {
            match self.layout {
                None => copy_bytes(self.base.wrapping_add(offset), packed, len),
                Some(layout) => layout.plan().pack(self.base, self.offset + offset, packed, len),
            }
        }
    }

    /// # Safety
    /// The buffer is writable, `offset + len` is at most its length, and `len` bytes at `packed` are readable.
    #[inline(always)]
    pub unsafe fn unpack(&self, offset: usize, packed: *const u8, len: usize) {
        // SAFETY: the caller guarantees `len` writable bytes from `offset`, and `len` readable bytes at `packed`.
        unsafe {
            match self.layout {
                None => copy_bytes(packed, self.base.wrapping_add(offset), len),
                Some(layout) => layout.plan().unpack(self.base, self.offset + offset, packed, len),
            }
        }
    }

    /// As [`Self::pack`], into memory that another core reads.
    ///
    /// # Safety
    /// As for [`Self::pack`].
    #[inline]
    pub unsafe fn pack_shared(&self, offset: usize, packed: *mut u8, len: usize) {
        // SAFETY: the caller guarantees `len` readable bytes from `offset`, and `len` writable bytes at `packed`.
        unsafe {
            match self.layout {
                _ if len == 0 => {}
                None => tandem_datatype::copy_shared(self.base.add(offset), packed, len),
                Some(layout) => layout.plan().pack_shared(self.base, self.offset + offset, packed, len),
            }
        }
    }

    /// As [`Self::unpack`], from memory that another core or a device has just written.
    ///
    /// # Safety
    /// As for [`Self::unpack`].
    #[inline]
    pub unsafe fn unpack_shared(&self, offset: usize, packed: *const u8, len: usize) {
        // SAFETY: the caller guarantees `len` writable bytes from `offset`, and `len` readable bytes at `packed`.
        unsafe {
            match self.layout {
                None => self.unpack(offset, packed, len),
                Some(layout) => layout.plan().unpack_shared(self.base, self.offset + offset, packed, len),
            }
        }
    }

    /// Copies `min(self.len(), target.len())` bytes from this layout to that of `target`.
    ///
    /// # Safety
    /// This buffer is readable and `target` is writable. They are equal or do not overlap.
    #[inline(always)]
    pub unsafe fn copy_to(&self, target: &Self) {
        // SAFETY: the caller's guarantees are those of this call.
        unsafe { self.copy_part_to(target, 0) }
    }

    /// As [`Self::copy_to`], for one of many copies through the same cache that have `total_len` bytes together.
    ///
    /// # Safety
    /// As for [`Self::copy_to`].
    #[inline(always)]
    pub unsafe fn copy_part_to(&self, target: &Self, total_len: usize) {
        // SAFETY: the caller guarantees valid buffers that are equal or disjoint, and equal ones are skipped.
        unsafe {
            match (self.as_contiguous(), target.as_contiguous()) {
                (Some(source), Some(destination)) if source == destination => {}
                (Some(source), Some(destination)) => {
                    tandem_datatype::copy_part(source, destination, self.len.min(target.len), total_len)
                }
                _ => self.copy_with_layout(*target),
            }
        }
    }

    /// # Safety
    /// As for [`Self::copy_to`].
    #[inline(never)]
    unsafe fn copy_with_layout(self, target: Self) {
        let len = self.len.min(target.len);
        // SAFETY: the caller guarantees valid buffers that are equal or disjoint, and equal ones are skipped.
        unsafe {
            match (self.layout, target.layout) {
                _ if self == target => {}
                (None, _) => target.unpack(0, self.base, len),
                (_, None) => self.pack(0, target.base, len),
                (Some(source), Some(destination)) => tandem_datatype::copy(
                    source.plan(),
                    self.base,
                    self.offset,
                    destination.plan(),
                    target.base,
                    target.offset,
                    len,
                ),
            }
        }
    }
}
