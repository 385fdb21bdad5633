//! Output to the user in any runtime: warnings, and the counters and the profile at the end of the job.

mod gather;
mod job;
mod message;
pub mod profile;
mod rank_report;
mod record;
mod signal;
mod summary;

pub use crate::gather::output_counters;
pub use crate::job::Job;
pub use crate::message::{log_error_once, print_message};
pub use crate::signal::start_signal_thread;
