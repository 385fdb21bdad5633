//! The error type of the Rust and C APIs.

use tandem_common_ucx as common;
use tandem_datatype::LayoutError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is invalid.
    #[error("{0}")]
    Argument(String),
    /// The `exchange` callback failed, or returned inconsistent data.
    #[error("the address exchange failed: {0}")]
    Exchange(String),
    /// Initialization failed on another rank.
    #[error("rank {rank} could not start: {cause}")]
    Peer { rank: usize, cause: String },
    /// The arguments of a layout constructor are invalid.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// A setting, a library, a connection or a transfer failed.
    #[error(transparent)]
    Transport(TransportError),
}

/// An error from the layers below the API. It is opaque so that they can change; `Display` gives the message.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct TransportError(common::Error);

/// Not a method, because the Rust API re-exports [`TransportError`] and must not expose the inner type.
pub fn get_transport_cause(error: &TransportError) -> &common::Error {
    &error.0
}

#[doc(hidden)]
impl From<common::Error> for Error {
    #[inline]
    fn from(cause: common::Error) -> Self {
        Self::Transport(TransportError(cause))
    }
}

/// Creates an [`Error::Argument`]. Not a method, because the Rust API re-exports [`Error`].
#[cold]
pub fn make_argument_error(message: impl ToString) -> Error {
    Error::Argument(message.to_string())
}
