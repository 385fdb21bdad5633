//! The runtime without Open MPI, on raw addresses. It validates ranks and tags. This crate is internal: the Rust API
//! (`tandem-api`) and the C API (`tandem-capi`) wrap it.

mod bootstrap;
mod collectives;
mod config;
mod datatype;
mod error;
mod messages;
mod operator;
mod request;
mod runtime;
mod session;
mod status;
mod tags;

pub use bootstrap::Exchange;
pub use collectives::{CallMode, RankBlocks, Spread, SubmitResult, receives_result};
pub use config::Config;
pub use datatype::{Datatype, Region};
pub use error::{Error, Result, TransportError, get_transport_cause, make_argument_error};
pub use operator::{OPERATIONS, Operator, UserFunction};
pub use request::Transfer;
pub use session::Session;
pub use status::Status;
pub use tags::{TagRange, reserve_tags};
pub use tandem_common_ucx::Threading;

use tandem_common_ucx::settings::Settings;
use tandem_datatype::Layout;
use tandem_datatype::reduce::{Operation, Scalar};

/// Checks that `rank`, the value of `parameter`, is in a group of `rank_count` ranks.
#[inline]
pub fn check_rank(rank: u32, rank_count: usize, parameter: &str) -> Result<()> {
    #[cold]
    fn make_rank_error(rank: u32, rank_count: usize, parameter: &str) -> Error {
        Error::Argument(format!("`{parameter}` is {rank}; expected a rank below {rank_count}"))
    }
    ((rank as usize) < rank_count).ok_or_else(|| make_rank_error(rank, rank_count, parameter))
}
