//! Converts the source and tag of a receive from Open MPI's values, and its status to them.

use std::ffi::c_int;

use tandem_common_ucx::Result;
use tandem_pml_ucx::{Pattern, Status};

use crate::abi;
use crate::error::to_error_code;

#[inline]
pub fn make_pattern(source: c_int, tag: c_int) -> Pattern {
    Pattern { source: (source != abi::ANY).then_some(source as u32), tag: (tag != abi::ANY).then_some(tag) }
}

/// Writes a status, unless `target` is `MPI_STATUS_IGNORE`. Single-completion calls must not change `MPI_ERROR`.
///
/// # Safety
/// `target` is null or writable.
#[inline]
pub unsafe fn write_status(target: *mut abi::Status, Status { source, tag, bytes }: Status) {
    if !target.is_null() {
        // SAFETY: `target` is not null, so the caller guarantees that it is writable.
        unsafe {
            ((*target).source, (*target).tag, (*target).bytes, (*target).cancelled) = (source as c_int, tag, bytes, 0)
        };
    }
}

/// # Safety
/// `status` is null or writable.
#[inline]
pub unsafe fn finish_receive((received_status, result): (Status, Result<()>), status: *mut abi::Status) -> c_int {
    // SAFETY: the caller guarantees that `status` is null or writable.
    unsafe { write_status(status, received_status) };
    to_error_code(result)
}
