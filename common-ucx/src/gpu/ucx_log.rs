//! Exits the process on the CUDA transfer errors that UCX 1.22 reports only in its log.
//!
//! After a failed copy in one of its pipelines, UCX completes both sides, with wrong data. If it has no protocol for
//! the second half of a rendezvous, it completes neither.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Result, hooks};

type Text = *const c_char;
/// A `va_list`, which every 64-bit Linux passes as a pointer.
type Arguments = *mut c_void;

const LEVEL_ERROR: c_int = 1;
const CONTINUE: c_int = 1;

unsafe extern "C" {
    fn vsnprintf(text: *mut u8, capacity: usize, format: Text, arguments: Arguments) -> c_int;
}

/// Adds the log handler to UCX, unless it has been added before or the hook is off.
pub fn install_handler() -> Result<()> {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !hooks::CUDA_ERRORS.is_enabled() || IS_INSTALLED.swap(true, Relaxed) {
        return Ok(());
    }
    // SAFETY: `on_message` is a `ucs_log_func_t`.
    unsafe { hooks::push_ucx_log_handler(on_message as _) }
}

unsafe extern "C" fn on_message(
    file: Text,
    _line: c_uint,
    _function: Text,
    level: c_int,
    _component: *const c_void,
    format: Text,
    arguments: Arguments,
) -> c_int {
    if level != LEVEL_ERROR {
        return CONTINUE;
    }
    let mut text = [0; 512];
    // SAFETY: UCX passes the name of its source file, and gives each handler its own copy of the argument list.
    let file = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
        CStr::from_ptr(file).to_bytes()
    };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    let operation = text.split_once("| rndv_").filter(|_| file.ends_with(b"proto_reconfig.c"));
    if file.ends_with(b"cuda_copy_ep.c") || operation.is_some_and(|(_, operation)| operation.contains("cuda")) {
        super::abort_process(format_args!("in UCX, {text}"));
    }
    CONTINUE
}
