//! The profile of a job's MPI calls: recorded by each rank, merged to a bounded size, and shown as one page.

mod data;
mod findings;
mod format;
mod page;
mod recorder;
#[cfg(test)]
mod tests;

pub(crate) use self::data::{Merge, Profile};
pub(crate) use self::findings::{Finding, list_findings};
pub(crate) use self::page::render_page;
pub use self::recorder::{CommunicatorIndex, CommunicatorKey, Operation, OperationIndex, Recorder, ThreadRecorder};
