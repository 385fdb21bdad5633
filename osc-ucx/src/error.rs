//! The errors of one-sided calls. Each variant corresponds to an MPI error class.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Common(#[from] tandem_common_ucx::Error),
    /// The call is not allowed in the window's current epoch.
    #[error("{0}")]
    Epoch(&'static str),
    #[error("the access at target_disp {displacement} is outside the {size} bytes of the window at rank {rank}")]
    Range { rank: usize, displacement: isize, size: usize },
    #[error("an access is outside the memory that rank {rank} has attached to the window")]
    Unattached { rank: usize },
    #[error("{sent} bytes do not fit the {capacity} bytes of the {destination} buffer")]
    Truncated { sent: usize, capacity: usize, destination: &'static str },
    #[error("the {len} bytes at {start:#x} overlap memory that is attached already")]
    Attach { start: usize, len: usize },
    #[error("no memory is attached at {start:#x}")]
    Detach { start: usize },
    #[error("the window is not dynamic")]
    Flavor,
    #[error("the group contains a process that is not in the window's group")]
    Group,
    #[error("cannot allocate the window: {0}")]
    Memory(String),
    #[error("cannot share the window's memory: {0}")]
    Shared(String),
}
