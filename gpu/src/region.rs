//! A range of a typed buffer's packed bytes, in host or device memory.

use std::ops::Range;
use std::ptr::NonNull;

use tandem_datatype::{Plan, copy_bytes};

/// Creating or slicing a region accesses none of its bytes.
#[derive(Clone, Copy)]
pub struct Region {
    /// The address from which the plan's offsets count.
    pub(crate) origin: *mut u8,
    /// `None` for contiguous bytes at `origin`.
    plan: Option<NonNull<Plan>>,
    /// The packed offset of the first byte. It is 0 without a plan.
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Region {
    pub fn contiguous(start: *mut u8, len: usize) -> Self {
        Self { origin: start, plan: None, offset: 0, len }
    }

    /// The `packed_range` of an array at `origin` whose elements `plan` describes.
    ///
    /// # Safety
    /// `plan` outlives every use of the result and of its copies.
    pub unsafe fn with_plan(origin: *mut u8, plan: &Plan, packed_range: Range<usize>) -> Self {
        Self { origin, plan: Some(plan.into()), offset: packed_range.start, len: packed_range.len() }
    }

    pub(crate) fn plan(&self) -> Option<&Plan> {
        // SAFETY: the caller of `with_plan` guarantees that the plan outlives this region.
        self.plan.map(|plan| unsafe { plan.as_ref() })
    }

    pub(crate) fn as_contiguous(&self) -> Option<*mut u8> {
        self.plan.is_none().then_some(self.origin)
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len, "range {range:?} exceeds a region of {} bytes", self.len);
        match self.plan {
            None => Self::contiguous(self.origin.wrapping_add(range.start), range.len()),
            Some(_) => Self { offset: self.offset + range.start, len: range.len(), ..*self },
        }
    }

    /// The same layout, with `bytes` added to its origin.
    pub(crate) fn offset_by(&self, bytes: isize) -> Self {
        Self { origin: self.origin.wrapping_offset(bytes), ..*self }
    }

    /// Returns the address of the first packed byte, or `None` if the region is empty. The origin cannot identify the
    /// memory type, as it may be null.
    pub fn get_first_address(&self) -> Option<*mut u8> {
        let mut address = (self.len > 0).then_some(self.origin)?;
        if let Some(plan) = self.plan() {
            plan.for_each_strided(self.offset, 1, |group| address = address.wrapping_offset(group.offset));
        }
        Some(address)
    }

    /// # Safety
    /// The region is readable host memory, and `len` bytes at `packed` are writable host memory.
    pub(crate) unsafe fn pack_on_host(&self, packed: *mut u8) {
        // SAFETY: the caller guarantees both sides.
        unsafe {
            match self.plan() {
                None => copy_bytes(self.origin, packed, self.len),
                Some(plan) => plan.pack(self.origin, self.offset, packed, self.len),
            }
        }
    }

    /// # Safety
    /// The region is writable host memory, and `len` bytes at `packed` are readable host memory.
    pub(crate) unsafe fn unpack_on_host(&self, packed: *const u8) {
        // SAFETY: the caller guarantees both sides.
        unsafe {
            match self.plan() {
                None => copy_bytes(packed, self.origin, self.len),
                Some(plan) => plan.unpack(self.origin, self.offset, packed, self.len),
            }
        }
    }
}
