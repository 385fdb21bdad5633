//! The errors of the common module.

use tandem_datatype::LayoutError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {library}: {cause}")]
    Load { library: &'static str, cause: String },
    #[error("{call} failed: {status}")]
    Native { call: &'static str, status: String },
    #[error("{0}")]
    Setting(String),
    /// One of the runtime's callbacks failed.
    #[error("{0}")]
    Runtime(String),
    #[error(transparent)]
    Gpu(#[from] tandem_gpu::Error),
    #[error("invalid datatype: {0}")]
    Layout(#[from] LayoutError),
    #[error("{count} elements of {size} bytes overflow the address space")]
    TooLarge { count: usize, size: usize },
    #[error("no connection to {peer}: {cause}")]
    Unreachable { peer: String, cause: String },
    #[error(
        "a message of {sent} bytes from rank {rank} with tag {tag} does not fit the receive buffer of {capacity} bytes"
    )]
    Truncated { rank: u32, tag: i32, sent: usize, capacity: usize },
    #[error("a partitioned send of {sent} bytes does not fit the receive buffer of {capacity} bytes")]
    PartitionedTruncated { sent: usize, capacity: usize },
    #[error("collective size mismatch: rank {rank} sent {sent} bytes, expected {expected}")]
    SizeMismatch { rank: u32, sent: usize, expected: usize },
    #[error("{0}")]
    Unsupported(String),
}
