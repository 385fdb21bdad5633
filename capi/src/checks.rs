//! Validation of the pointers, strings and arrays that C callers pass.

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

use tandem_common_ucx::CompiledDatatype;
use tandem_common_ucx::list::Handle;
use tandem_standalone::{Error, Region, Result};

/// Linux maps nothing below this address.
const FIRST_PAGE_END: isize = 4096;

#[cold]
fn make_null_pointer_error(parameter: &str) -> Error {
    Error::Argument(format!("`{parameter}` is a null pointer"))
}

#[inline]
pub fn check_non_null<T>(pointer: *const T, parameter: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| make_null_pointer_error(parameter))
}

#[inline]
pub fn check_some<F>(function: Option<F>, parameter: &str) -> Result<F> {
    function.ok_or_else(|| make_null_pointer_error(parameter))
}

/// # Safety
/// `first` is null or points to `len` items that stay valid for `'a`.
pub unsafe fn check_array<'a, T>(first: *const T, len: usize, parameter: &str) -> Result<&'a [T]> {
    let max_len = isize::MAX as usize / size_of::<T>();
    if len > max_len {
        return Err(Error::Argument(format!("`{parameter}` has {len} items; expected at most {max_len}")));
    }
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller guarantees `len` items at a non-null `first`, and their size was checked above.
    Ok(unsafe { NonNull::slice_from_raw_parts(check_non_null(first, parameter)?, len).as_ref() })
}

/// # Safety
/// `text` is null or a NUL-terminated string that stays valid for `'a`.
pub unsafe fn read_optional_c_string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: `text` is not null, so the caller guarantees a NUL-terminated string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// A null `base` is valid if there are no bytes, or if the layout contains absolute addresses, as with `MPI_BOTTOM`.
#[inline(always)]
pub fn check_region<T>(
    base: *const T,
    count: usize,
    element: Handle<CompiledDatatype>,
    parameter: &str,
) -> Result<Region> {
    let plan = element.plan();
    if base.is_null() && count > 0 && plan.size() > 0 && plan.true_bounds().start < FIRST_PAGE_END {
        return Err(make_null_pointer_error(parameter));
    }
    Ok(Region { base: base.cast(), count, element: Some(element) })
}
