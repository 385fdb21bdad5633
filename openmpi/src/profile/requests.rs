//! The wrappers of the waits and tests.

use std::ffi::c_int;
use std::sync::Mutex;

use super::call::record_completion;
use super::wrapper::wrap;
use crate::abi::{FunctionPointer, Request, RequestFunctionArray, Status};
use crate::ompi::ompi;

type Handles = *mut *mut Request;
type Output = *mut c_int;

static ORIGINAL_FUNCTIONS: Mutex<Option<[usize; 8]>> = Mutex::new(None);

/// # Safety
/// No other thread is in Open MPI.
unsafe fn get_table<'a>() -> &'a mut RequestFunctionArray {
    // SAFETY: Open MPI lets a component replace this table, and the caller guarantees exclusive access.
    unsafe { &mut *ompi().ompi_request_functions.cast() }
}

/// # Safety
/// As for [`get_table`].
pub unsafe fn wrap_requests() {
    // SAFETY: the caller guarantees exclusive access.
    let table = unsafe { get_table() };
    *ORIGINAL_FUNCTIONS.lock().unwrap() = Some(table.map(|function| function.0.expose_provenance()));
    macro_rules! wrap_all {
        ($($index:literal $name:literal $is_wait:literal ($($argument:ident: $type:ty),*) $count:expr, $handles:ident;)*) => {$(
            wrap!(table[$index], $name, false, ($($argument: $type),*) |wrapper, forward| {
                record_completion((wrapper, $count, $handles), $is_wait, forward)
            });
        )*};
    }
    wrap_all! {
        0 "MPI_Test" false (handle: Handles, flag: Output, status: *mut Status) 1, handle;
        1 "MPI_Testany" false (count: usize, handles: Handles, index: Output, flag: Output, status: *mut Status) count, handles;
        2 "MPI_Testall" false (count: usize, handles: Handles, flag: Output, statuses: *mut Status) count, handles;
        3 "MPI_Testsome" false (count: usize, handles: Handles, done: Output, indices: Output, statuses: *mut Status) count, handles;
        4 "MPI_Wait" true (handle: Handles, status: *mut Status) 1, handle;
        5 "MPI_Waitany" true (count: usize, handles: Handles, index: Output, status: *mut Status) count, handles;
        6 "MPI_Waitall" true (count: usize, handles: Handles, statuses: *mut Status) count, handles;
        7 "MPI_Waitsome" true (count: usize, handles: Handles, done: Output, indices: Output, statuses: *mut Status) count, handles;
    }
}

/// # Safety
/// As for [`get_table`].
pub unsafe fn restore_requests() {
    if let Some(addresses) = ORIGINAL_FUNCTIONS.lock().unwrap().take() {
        // SAFETY: the caller guarantees exclusive access.
        *unsafe { get_table() } = addresses.map(|address| FunctionPointer(std::ptr::with_exposed_provenance(address)));
    }
}
