//! Wraps the entries of Open MPI's function tables to record each call, if the `profile` setting is on.
//!
//! Without it the tables are not changed, so no call pays for the profile.

mod call;
mod collectives;
mod messages;
mod one_sided;
mod requests;
mod wrapper;

use tandem_report::profile::Recorder;

use self::call::PROFILER;
pub use self::call::record_progress;
pub use self::messages::wrap_pack_functions;
use crate::abi::{CallTables, CallTypes};

#[inline(always)]
pub fn get_recorder() -> Option<&'static Recorder> {
    PROFILER.get().map(|profiler| &profiler.recorder)
}

/// Starts the profile, or continues that of an earlier session, and wraps `tables` and the request functions.
///
/// # Safety
/// No other thread is in Open MPI, which has not yet copied the tables. Their counts have the types of `T`.
pub unsafe fn install<T: CallTypes>(tables: &CallTables) {
    PROFILER.get_or_init(call::Profiler::create).recorder.resume_clock();
    let partitioned = &raw mut crate::part::MODULE;
    // SAFETY: the caller guarantees the tables and exclusive access to them.
    unsafe {
        messages::wrap_messages(&mut *tables.pml);
        messages::wrap_partitioned(&mut *partitioned);
        collectives::wrap_collectives::<T>(&mut *tables.coll);
        one_sided::wrap_one_sided::<T>(&mut *tables.osc);
        requests::wrap_requests();
    }
}

/// Restores the request functions, which are Open MPI's own table.
///
/// # Safety
/// No other thread is in Open MPI.
pub unsafe fn uninstall() {
    if get_recorder().is_some() {
        // SAFETY: the caller guarantees exclusive access.
        unsafe { requests::restore_requests() };
    }
}
