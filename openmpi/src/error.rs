//! Converts errors to MPI error codes, and logs their details to stderr.

use std::ffi::c_int;
use std::fmt::Display;

use tandem_common_ucx::{Error, Result};
pub use tandem_report::print_message;

use crate::abi::SUCCESS;
use crate::ompi::ompi;

pub const ERR_BUFFER: c_int = 1;
pub const ERR_COUNT: c_int = 2;
pub const ERR_TYPE: c_int = 3;
pub const ERR_TAG: c_int = 4;
pub const ERR_COMM: c_int = 5;
pub const ERR_RANK: c_int = 6;
const ERR_GROUP: c_int = 9;
pub const ERR_OP: c_int = 10;
pub const ERR_ARG: c_int = 13;
const ERR_TRUNCATE: c_int = 15;
const ERR_OTHER: c_int = 16;
const ERR_BASE: c_int = 24;
const ERR_NO_MEM: c_int = 39;
const ERR_RMA_SYNC: c_int = 47;
const ERR_UNSUPPORTED_OPERATION: c_int = 52;
const ERR_RMA_RANGE: c_int = 68;
const ERR_RMA_ATTACH: c_int = 69;
const ERR_RMA_FLAVOR: c_int = 70;
const ERR_RMA_SHARED: c_int = 71;

#[cold]
pub fn log_error(cause: impl Display) {
    tandem_report::log_error_once(ompi().process().name.rank, cause);
}

#[inline]
pub fn to_error_code(result: Result<()>) -> c_int {
    result.map_or_else(to_error_class, |()| SUCCESS)
}

#[cold]
pub fn to_error_class(error: Error) -> c_int {
    log_error(&error);
    match error {
        Error::Truncated { .. } | Error::PartitionedTruncated { .. } => ERR_TRUNCATE,
        Error::SizeMismatch { sent, expected, .. } if sent > expected => ERR_TRUNCATE,
        Error::SizeMismatch { .. } | Error::TooLarge { .. } => ERR_COUNT,
        Error::Layout(_) => ERR_TYPE,
        Error::Unsupported(_) => ERR_UNSUPPORTED_OPERATION,
        _ => ERR_OTHER,
    }
}

#[cold]
pub fn to_window_error_class(call: &str, error: tandem_osc_ucx::Error) -> c_int {
    use tandem_osc_ucx::Error::*;
    let class = match error {
        Common(error) => return to_error_class(error),
        Epoch(_) => ERR_RMA_SYNC,
        Range { .. } | Unattached { .. } => ERR_RMA_RANGE,
        Truncated { .. } => ERR_TRUNCATE,
        Attach { .. } => ERR_RMA_ATTACH,
        Detach { .. } => ERR_BASE,
        Flavor => ERR_RMA_FLAVOR,
        Group => ERR_GROUP,
        Memory(_) => ERR_NO_MEM,
        Shared(_) => ERR_RMA_SHARED,
    };
    log_error(format_args!("{call}: {error}"));
    class
}
