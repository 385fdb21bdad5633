//! Converts errors and panics to a status code and a thread-local message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tandem_common_ucx::Error as Transport;
use tandem_standalone::{Error, Result, get_transport_cause};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum tandem_status {
    TANDEM_OK = 0,
    /// An invalid argument, such as a null pointer, a wrong size, an unknown rank or an invalid setting.
    TANDEM_ERROR_ARGUMENT = 1,
    /// A datatype is invalid or exceeds a limit.
    TANDEM_ERROR_LAYOUT = 2,
    /// tandem is not the selected PML, UCX is missing, or the call is not supported in this configuration.
    TANDEM_ERROR_UNAVAILABLE = 3,
    /// A message is larger than its receive buffer, or the ranks of a collective passed different sizes.
    TANDEM_ERROR_TRUNCATED = 4,
    /// UCX, a peer or the address exchange failed.
    TANDEM_ERROR_COMMUNICATION = 5,
    /// A bug in tandem. During a transfer a bug aborts the process instead, because your buffers may still be in use.
    TANDEM_ERROR_INTERNAL = 6,
}
use tandem_status::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the message of this thread's last failed call. tandem owns the string, which is valid until the thread's
/// next failed call. Any thread may call this function.
#[unsafe(no_mangle)]
pub extern "C" fn tandem_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cold]
pub fn set_last_error(status: tandem_status, message: &str) -> tandem_status {
    _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

#[cold]
fn record_error(call_name: &str, error: Error) -> tandem_status {
    let status = match &error {
        Error::Argument(_) => TANDEM_ERROR_ARGUMENT,
        Error::Layout(_) => TANDEM_ERROR_LAYOUT,
        Error::Transport(transport) => match get_transport_cause(transport) {
            Transport::Setting(_) | Transport::TooLarge { .. } => TANDEM_ERROR_ARGUMENT,
            Transport::Layout(_) => TANDEM_ERROR_LAYOUT,
            Transport::Load { .. } | Transport::Unsupported(_) => TANDEM_ERROR_UNAVAILABLE,
            Transport::Truncated { .. } | Transport::SizeMismatch { .. } => TANDEM_ERROR_TRUNCATED,
            _ => TANDEM_ERROR_COMMUNICATION,
        },
        _ => TANDEM_ERROR_COMMUNICATION,
    };
    set_last_error(status, &format!("{call_name}: {error}"))
}

/// Runs a call that may leave transfers in flight. A panic aborts at the enclosing `extern "C"` function.
#[inline(always)]
pub fn convert_errors(call_name: &'static str, call: impl FnOnce() -> Result<()>) -> tandem_status {
    call().map_or_else(|error| record_error(call_name, error), |()| TANDEM_OK)
}

/// Runs any other call. A panic becomes `TANDEM_ERROR_INTERNAL`.
#[inline(always)]
pub fn catch_errors(call_name: &'static str, call: impl FnOnce() -> Result<()>) -> tandem_status {
    catch_unwind(AssertUnwindSafe(|| convert_errors(call_name, call))).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        set_last_error(
            TANDEM_ERROR_INTERNAL,
            &format!("{call_name}: internal error in tandem: {}", cause.unwrap_or_default()),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_becomes_internal_error_with_its_message() {
        assert!(catch_errors("tandem_test", || panic!("out of {}", 1 + 1)) == TANDEM_ERROR_INTERNAL);
        // SAFETY: `tandem_last_error` returns a NUL-terminated string.
        let message = unsafe { std::ffi::CStr::from_ptr(tandem_last_error()) };
        assert_eq!(message, c"tandem_test: internal error in tandem: out of 2");
    }
}
