//! Access to Open MPI's objects for the C API, which external libraries call.

use std::ffi::{CStr, c_void};

use tandem_coll_ucc::Communicator;
use tandem_common_ucx::{Datatype, Error, Operator, Reduction, Result};

use crate::ompi::{Ompi, ompi};
use crate::{communicator, series, session};

/// Returns an address in the tandem library that Open MPI selected as its PML, which may be another copy.
pub fn find_selected_library() -> Result<*const c_void> {
    // SAFETY: Open MPI's copy of the selected component is a static, which is zeroed until the selection.
    let (name, init) = unsafe {
        let selected = Ompi::bind(series::ALL)?.mca_pml_base_selected_component;
        (CStr::from_ptr((&raw const (*selected).base.name).cast()), &raw const (*selected).init)
    };
    match name.to_string_lossy().as_ref() {
        // SAFETY: `init` points to a function pointer, which has the size of an address.
        "tandem" => Ok(unsafe { *init.cast() }),
        "" => Err(make_uninitialized_error()),
        other => Err(Error::Unsupported(format!(
            "this job's PML is {other}, not tandem; start it with `tandem run` or `--mca pml tandem`"
        ))),
    }
}

fn make_uninitialized_error() -> Error {
    Error::Unsupported("MPI has not been initialized, or has been finalized".into())
}

/// Returns the collective communicator of an `MPI_Comm`, or `None` for `MPI_COMM_NULL`.
///
/// # Safety
/// `raw` is an `MPI_Comm` that outlives the result.
pub unsafe fn get_communicator<'a>(raw: *mut c_void) -> Result<Option<&'a Communicator>> {
    session::current().ok_or_else(make_uninitialized_error)?;
    // SAFETY: the caller guarantees that the communicator outlives the result.
    Ok(unsafe { communicator::get_state_if_added(raw.cast()) }.map(|state| &state.coll))
}

/// Whether `datatype` is `MPI_DATATYPE_NULL`. Open MPI does not check the arguments of an external library.
#[inline]
pub fn is_null_datatype(datatype: Datatype) -> bool {
    datatype.0 == ompi().ompi_mpi_datatype_null.cast()
}

/// # Safety
/// `operator` and `datatype` are a live `MPI_Op` and `MPI_Datatype`.
pub unsafe fn make_reduction(operator: Operator, datatype: Datatype) -> Result<Reduction> {
    let session = session::current().ok_or_else(make_uninitialized_error)?;
    // SAFETY: the caller guarantees that both handles are live.
    unsafe { session.kernels.make_reduction(&session.common_module, operator.0.cast(), datatype) }
}
