//! Counts the windows of stock components. While there is one, a peer's call may need Open MPI's progress here.

use std::sync::Mutex;

use crate::abi::Object;
use crate::ompi::ompi;
use crate::{class_hook, session};

static WINDOW_COUNT: Mutex<usize> = Mutex::new(0);

/// # Safety
/// No other thread is in Open MPI.
pub unsafe fn start_counting() {
    *WINDOW_COUNT.lock().unwrap() = 0;
    // SAFETY: the class is Open MPI's, and the caller guarantees exclusive access.
    unsafe { class_hook::add_callbacks(ompi().ompi_win_t_class, Some(add_to_count::<1>), Some(add_to_count::<-1>)) };
}

extern "C" fn add_to_count<const CHANGE: isize>(window: *mut Object) {
    if window != ompi().ompi_mpi_win_null {
        add_to_stock_count(CHANGE);
    }
}

/// Every window is counted from its construction to its destruction, so tandem subtracts its own in between.
pub fn add_to_stock_count(change: isize) {
    if let Some(session) = session::current() {
        let mut count = WINDOW_COUNT.lock().unwrap();
        *count = count.saturating_add_signed(change);
        session.common_module.set_runtime_needs_progress(*count > 0);
    }
}
