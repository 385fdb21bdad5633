//! The result of a receive or probe.

use tandem_pml_ucx as pml;

/// The envelope and size of a received or probed message.
// A copy of the PML's type, so that the PML can change without changing the Rust API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    /// The number of bytes received, or for a probe the size of the message.
    pub bytes: usize,
}

impl Status {
    #[inline]
    pub(crate) fn from_pml(status: pml::Status) -> Self {
        Self { source: status.source, tag: status.tag, bytes: status.bytes }
    }
}
