//! The numbering of Open MPI's operations, and the function tables at the end of `ompi_op_t`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{offset_of, transmute};

use tandem_common_ucx::{Error, Result};
use tandem_datatype::reduce::Operation;

use super::{self as abi, Interface, Op, Symbols};

/// In the order of Open MPI's `ompi_op_type`, starting at 1.
pub const OPERATIONS: [Operation; 10] = {
    use Operation::*;
    [Max, Min, Sum, Prod, LogicalAnd, BitAnd, LogicalOr, BitOr, LogicalXor, BitXor]
};

pub const INT8_ID: i32 = 1;

/// The Fortran indices of the two operations that only one-sided calls have.
pub const OP_REPLACE: c_int = 13;
pub const OP_NO_OP: c_int = 14;

/// Returns the predefined reduction with this Fortran index.
#[inline(always)]
pub fn find_operator(symbols: &Symbols, index: usize) -> Option<*mut Op> {
    Some(match index {
        1 => symbols.ompi_mpi_op_max,
        2 => symbols.ompi_mpi_op_min,
        3 => symbols.ompi_mpi_op_sum,
        4 => symbols.ompi_mpi_op_prod,
        5 => symbols.ompi_mpi_op_land,
        6 => symbols.ompi_mpi_op_band,
        7 => symbols.ompi_mpi_op_lor,
        8 => symbols.ompi_mpi_op_bor,
        9 => symbols.ompi_mpi_op_lxor,
        10 => symbols.ompi_mpi_op_bxor,
        11 => symbols.ompi_mpi_op_maxloc,
        12 => symbols.ompi_mpi_op_minloc,
        _ => return None,
    })
}

/// The id of the named datatype whose reductions are those of the predefined `datatype`.
#[inline(always)]
pub fn get_reduction_id(datatype: &abi::Datatype) -> i32 {
    // `MPI_Type_create_f90_integer` describes a 1-byte integer as a duplicate of `MPI_BYTE`.
    if datatype.size == 1 && !datatype.arguments.is_null() { INT8_ID } else { datatype.id }
}

/// Returns the index of the function that applies the predefined `op` to `datatype`, if there is one.
///
/// # Safety
/// Both handles are live.
pub unsafe fn find_intrinsic_index(
    symbols: &Symbols,
    interface: &Interface,
    op: *mut Op,
    datatype: *mut abi::Datatype,
) -> Option<usize> {
    // SAFETY: the map has an entry for each predefined datatype, and the operation one for each of its values.
    unsafe {
        let id = usize::try_from((*datatype).id).ok().filter(|_| interface.datatype.is_predefined(&*datatype))?;
        let index = usize::try_from(*symbols.ompi_op_ddt_map.add(id)).ok()?;
        (!(*(&raw const (*op).functions).cast::<*mut c_void>().add(index)).is_null()).then_some(index)
    }
}

/// Computes `right = left op right`, as Open MPI's inline `ompi_op_reduce` does.
///
/// # Safety
/// The handles are live, and both buffers contain `count` elements.
pub unsafe fn apply_operator(
    symbols: &Symbols,
    interface: &Interface,
    op: *mut Op,
    mut datatype: *mut abi::Datatype,
    left: *const u8,
    right: *mut u8,
    mut count: c_int,
) -> Result<()> {
    type Word = *mut c_void;
    type UserFunction<D> = unsafe extern "C" fn(*const u8, *mut u8, *mut c_int, *mut D);
    type IntrinsicFunction = unsafe extern "C" fn(*const u8, *mut u8, *mut c_int, *mut *mut abi::Datatype, Word);
    type JavaFunction =
        unsafe extern "C" fn(*const u8, *mut u8, *mut c_int, *mut *mut abi::Datatype, c_int, Word, Word);
    // SAFETY: the flags determine which member of the union is in use, and so the function's signature.
    unsafe {
        let word = |index: usize| *(&raw const (*op).functions).cast::<Word>().add(index);
        if (*op).flags & abi::OP_INTRINSIC != 0 {
            // An operation ends in four tables with an entry for each reducible type.
            let type_count = ((*symbols.ompi_op_t_class).size - offset_of!(Op, functions)) / (4 * size_of::<Word>());
            let Some(index) = find_intrinsic_index(symbols, interface, op, datatype) else {
                return Err(Error::Unsupported(format!(
                    "the predefined operation {} is not defined on the datatype {}",
                    get_name(&(*op).name),
                    get_name(&(*datatype).name)
                )));
            };
            transmute::<Word, IntrinsicFunction>(word(index))(
                left,
                right,
                &mut count,
                &mut datatype,
                word(type_count + index),
            );
        } else if (*op).flags & abi::OP_FORTRAN != 0 {
            let mut handle = (*datatype).fortran_index;
            transmute::<Word, UserFunction<c_int>>(word(0))(left, right, &mut count, &mut handle);
        } else if (*op).flags & abi::OP_JAVA != 0 {
            transmute::<Word, JavaFunction>(word(0))(
                left,
                right,
                &mut count,
                &mut datatype,
                word(3) as c_int,
                word(1),
                word(2),
            );
        } else if !interface.series.try_apply_operator(op, (left, right, count, datatype)) {
            transmute::<Word, UserFunction<*mut abi::Datatype>>(word(0))(left, right, &mut count, &mut datatype);
        }
    }
    Ok(())
}

fn get_name(field: &[c_char; 64]) -> String {
    let bytes = field.map(|character| character as u8);
    format!("`{}`", CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy())
}
