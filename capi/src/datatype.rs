//! The datatypes and reduction operators of a standalone runtime.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ::tandem_datatype::reduce::Scalar;
use ::tandem_datatype::{Layout, LayoutError, Order};
use tandem_standalone::{self as standalone, Error, OPERATIONS, Region, Result, Session};

use crate::checks::{check_array, check_non_null, check_region, check_some};
use crate::runtime::{get_session, tandem_runtime};
use crate::status::{catch_errors, tandem_status};

/// A datatype, compiled on first use. Each constructor corresponds to MPI's of the same name, and takes strides and
/// displacements in bytes. Free its result with `tandem_type_free`. The element types may be freed immediately.
pub struct tandem_datatype;

/// A reduction operator, which any runtime and any thread may use.
pub struct tandem_operator;

#[expect(dead_code, reason = "C passes these as integers, which are checked")]
#[repr(C)]
pub enum tandem_operation {
    TANDEM_SUM,
    TANDEM_PROD,
    TANDEM_MIN,
    TANDEM_MAX,
    TANDEM_LOGICAL_AND,
    TANDEM_LOGICAL_OR,
    TANDEM_LOGICAL_XOR,
    TANDEM_BIT_AND,
    TANDEM_BIT_OR,
    TANDEM_BIT_XOR,
}

#[expect(dead_code, reason = "C passes these as integers, which are checked")]
#[repr(C)]
pub enum tandem_scalar {
    TANDEM_INT8,
    TANDEM_UINT8,
    TANDEM_INT16,
    TANDEM_UINT16,
    TANDEM_INT32,
    TANDEM_UINT32,
    TANDEM_INT64,
    TANDEM_UINT64,
    TANDEM_FLOAT,
    TANDEM_DOUBLE,
    TANDEM_FLOAT_COMPLEX,
    TANDEM_DOUBLE_COMPLEX,
}

const SCALARS: [Scalar; 12] = {
    use Scalar::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64]
};

/// # Safety
/// `datatype` is null or has not been freed.
#[inline(always)]
pub unsafe fn check_datatype<'a>(
    session: &Session,
    datatype: *const tandem_datatype,
    parameter: &str,
) -> Result<&'a standalone::Datatype> {
    // SAFETY: `create_datatype` made the pointer from a `standalone::Datatype`, which has not been freed.
    let datatype: &standalone::Datatype = unsafe { check_non_null(datatype, parameter)?.cast().as_ref() };
    datatype.check_owner(session.common_module()).map(|()| datatype)
}

/// # Safety
/// `datatype` is null or has not been freed.
#[inline(always)]
pub unsafe fn check_buffer<T>(
    session: &Session,
    (base, count, datatype): (*const T, usize, *const tandem_datatype),
    parameter: &str,
) -> Result<Region> {
    let type_parameter = match parameter {
        "send" => "send_type",
        "receive" => "receive_type",
        _ => "datatype",
    };
    // SAFETY: `session` is open, and the caller keeps `datatype` valid while it uses the region.
    check_region(base, count, unsafe { check_datatype(session, datatype, type_parameter)?.compile() }?, parameter)
}

/// # Safety
/// `runtime` is null or open, and `datatype` is null or writable.
unsafe fn create_datatype(
    call_name: &'static str,
    runtime: *const tandem_runtime,
    datatype: *mut *mut tandem_datatype,
    derived: bool,
    layout: impl FnOnce(&Session) -> Result<Result<Layout, LayoutError>>,
) -> tandem_status {
    // SAFETY: the caller guarantees that `runtime` is open and `datatype` is writable, unless they are null.
    catch_errors(call_name, || unsafe {
        let (session, result) = (get_session(runtime)?, check_non_null(datatype, "datatype")?);
        result.write(Arc::into_raw(session.create_datatype(layout(session)??, derived)).cast_mut().cast());
        Ok(())
    })
}

/// A basic type of `size` bytes.
///
/// # Safety
/// `runtime` is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_bytes(
    runtime: *const tandem_runtime,
    size: usize,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime` and a writable `datatype`.
    unsafe { create_datatype("tandem_type_bytes", runtime, datatype, false, |_| Ok(Layout::bytes(size))) }
}

/// `count` blocks of `block_length` elements, `stride` bytes apart.
///
/// # Safety
/// `runtime` is open and `element` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_hvector(
    runtime: *const tandem_runtime,
    count: usize,
    block_length: usize,
    stride: isize,
    element: *const tandem_datatype,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, valid element types and arrays, and a writable `datatype`.
    unsafe {
        create_datatype("tandem_type_hvector", runtime, datatype, true, |session| {
            Ok(Layout::hvector(count, block_length, stride, check_datatype(session, element, "element")?.layout()))
        })
    }
}

/// `count` blocks, each with its own number of elements and displacement.
///
/// # Safety
/// `runtime` is open, `element` is valid, and each array has `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_hindexed(
    runtime: *const tandem_runtime,
    count: usize,
    block_lengths: *const usize,
    displacements: *const isize,
    element: *const tandem_datatype,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, valid element types and arrays, and a writable `datatype`.
    unsafe {
        create_datatype("tandem_type_hindexed", runtime, datatype, true, |session| {
            let (lengths, element) =
                (check_array(block_lengths, count, "block_lengths")?, check_datatype(session, element, "element")?);
            Ok(Layout::hindexed(lengths, check_array(displacements, count, "displacements")?, element.layout()))
        })
    }
}

/// `count` blocks, each with its own type. The extent is not padded: set it to the struct's `sizeof` with
/// `tandem_type_resized`.
///
/// # Safety
/// `runtime` is open, the elements are valid, and each array has `count` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_struct(
    runtime: *const tandem_runtime,
    count: usize,
    block_lengths: *const usize,
    displacements: *const isize,
    elements: *const *mut tandem_datatype,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, valid element types and arrays, and a writable `datatype`.
    unsafe {
        create_datatype("tandem_type_struct", runtime, datatype, true, |session| {
            let layouts = check_array(elements, count, "elements")?
                .iter()
                .map(|&element| Ok(check_datatype(session, element, "elements[i]")?.layout().clone()));
            let (lengths, layouts) =
                (check_array(block_lengths, count, "block_lengths")?, layouts.collect::<Result<Vec<_>>>()?);
            Ok(Layout::structure(lengths, check_array(displacements, count, "displacements")?, &layouts))
        })
    }
}

/// A subarray of a row-major array. `sizes`, `subsizes` and `starts` are in elements.
///
/// # Safety
/// `runtime` is open, `element` is valid, and each array has `dimensions` items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_subarray(
    runtime: *const tandem_runtime,
    dimensions: usize,
    sizes: *const usize,
    subsizes: *const usize,
    starts: *const usize,
    element: *const tandem_datatype,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, valid element types and arrays, and a writable `datatype`.
    unsafe {
        create_datatype("tandem_type_subarray", runtime, datatype, true, |session| {
            let (sizes, subsizes) =
                (check_array(sizes, dimensions, "sizes")?, check_array(subsizes, dimensions, "subsizes")?);
            let (starts, element) =
                (check_array(starts, dimensions, "starts")?, check_datatype(session, element, "element")?);
            Ok(Layout::subarray(sizes, subsizes, starts, Order::C, element.layout()))
        })
    }
}

/// The typemap of `element` with a new lower bound and extent.
///
/// # Safety
/// `runtime` is open and `element` is valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_resized(
    runtime: *const tandem_runtime,
    lower_bound: isize,
    extent: isize,
    element: *const tandem_datatype,
    datatype: *mut *mut tandem_datatype,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, valid element types and arrays, and a writable `datatype`.
    unsafe {
        create_datatype("tandem_type_resized", runtime, datatype, true, |session| {
            Ok(Layout::resized(lower_bound, extent, check_datatype(session, element, "element")?.layout()))
        })
    }
}

/// Frees a datatype, before or after its runtime is closed. Requests that use it are not affected.
///
/// # Safety
/// `datatype` is valid, no call is using it, and it is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_type_free(datatype: *mut tandem_datatype) -> tandem_status {
    // SAFETY: `create_datatype` made the pointer with `Arc::into_raw`, and the caller gives up that reference.
    catch_errors("tandem_type_free", || unsafe {
        check_non_null(datatype, "datatype").map(|raw| drop(Arc::<standalone::Datatype>::from_raw(raw.as_ptr().cast())))
    })
}

/// # Safety
/// `op` is null or writable.
unsafe fn return_operator(op: *mut *mut tandem_operator, operator: Arc<standalone::Operator>) -> Result<()> {
    // SAFETY: the caller guarantees that a non-null `op` is writable.
    check_non_null(op, "op").map(|result| unsafe { result.write(Arc::into_raw(operator).cast_mut().cast()) })
}

fn decode_enum<T: Copy>(variants: &[T], number: c_int, parameter: &str) -> Result<T> {
    let item = usize::try_from(number).ok().and_then(|index| variants.get(index));
    item.copied().ok_or_else(|| {
        Error::Argument(format!(
            "`{parameter}` is {number}; expected a tandem_{parameter}, 0 to {}",
            variants.len() - 1
        ))
    })
}

/// Creates the operator for a `tandem_operation` on a `tandem_scalar`. It is valid for any datatype that consists of
/// that scalar type.
///
/// # Safety
/// You own `*op` until `tandem_operator_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_operator_builtin(
    operation: c_int,
    scalar: c_int,
    op: *mut *mut tandem_operator,
) -> tandem_status {
    catch_errors("tandem_operator_builtin", || {
        let operation = decode_enum(&OPERATIONS, operation, "operation")?;
        // SAFETY: the caller passes a null or writable `op`.
        unsafe {
            return_operator(op, standalone::Operator::builtin(operation, decode_enum(&SCALARS, scalar, "scalar")?)?)
        }
    })
}

/// Creates a user-defined associative operator. `function` computes `right = left op right` on `count` elements in the
/// layout of their datatype. It runs on the calling thread in a blocking reduction, and on any thread that drives
/// progress in a nonblocking one.
///
/// # Safety
/// You own `*op` until `tandem_operator_free`, and `user` stays valid until the operator's last reduction completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_operator_custom(
    function: Option<unsafe extern "C" fn(user: *mut c_void, left: *const c_void, right: *mut c_void, count: usize)>,
    user: *mut c_void,
    commutative: bool,
    op: *mut *mut tandem_operator,
) -> tandem_status {
    // SAFETY: the caller passes a null or writable `op`.
    catch_errors("tandem_operator_custom", || unsafe {
        return_operator(op, standalone::Operator::custom(check_some(function, "function")?, user, commutative))
    })
}

/// Frees an operator. Requests that use it are not affected.
///
/// # Safety
/// `op` is valid, no call is using it, and it is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_operator_free(op: *mut tandem_operator) -> tandem_status {
    catch_errors("tandem_operator_free", || {
        let operator = check_non_null(op, "op")?.cast::<standalone::Operator>();
        // SAFETY: `return_operator` made the pointer with `Arc::into_raw`, and the caller gives up that reference.
        drop(unsafe { Arc::from_raw(operator.as_ptr()) });
        Ok(())
    })
}
