//! The one trait through which a runtime, such as Open MPI, plugs in.

use std::ffi::{CStr, c_void};

use tandem_datatype::Plan;

use tandem_gpu::Accelerator;

use crate::{Error, Result};

/// Identifies one process among all that the runtime may ever connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct PeerName(pub u64);

impl PeerName {
    /// The upper half identifies the processes that finalize together.
    pub fn job(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// One of the runtime's datatypes. It is opaque to tandem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Datatype(pub *mut c_void);

/// One of the runtime's reduction operators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Operator(pub *mut c_void);

pub struct Description {
    pub plan: Plan,
    /// Predefined types are cached like the rest, but are not counted as translations.
    pub derived: bool,
}

pub trait Runtime: Send + Sync {
    /// The bytes that [`CommonModule::encode_modex_data`](crate::CommonModule::encode_modex_data) returned in `peer`. Must not drive progress.
    fn get_modex_data(&self, peer: PeerName) -> Result<Vec<u8>>;

    /// Called as soon as an error is detected, since the call that would return it may never complete.
    fn log_error(&self, _error: &Error) {}

    /// Whether this process's program has made its last collective call. Must not drive progress.
    fn is_finalizing(&self) -> bool {
        false
    }

    /// The name of `peer` in error messages.
    fn get_peer_label(&self, peer: PeerName) -> String {
        format!("rank {}", peer.0)
    }

    /// The name of the communicator that has `context`, in messages.
    fn get_communicator_label(&self, context: u64) -> String {
        format!("communicator {context}")
    }

    /// This process's index among the ranks of its node, which selects its GPU.
    fn node_rank(&self) -> usize {
        0
    }

    /// The prefix with which the runtime's own UCP contexts read their configuration. `PREFIX_UCX_*` variables then
    /// override `UCX_*` ones for tandem too, and those contexts get tandem's transports and devices.
    fn ucx_variable_prefix(&self) -> Option<&'static CStr> {
        None
    }

    /// The callbacks that distinguish device memory from host memory. Without them, UCX is queried.
    fn accelerator(&self) -> Option<Accelerator> {
        None
    }

    /// Compiles `datatype`. From then on the runtime calls [`Convertor::evict`](crate::Convertor::evict)
    /// before it reuses the handle.
    ///
    /// # Safety
    /// `datatype` is one of this runtime's live datatypes.
    unsafe fn describe(&self, datatype: Datatype) -> Result<Description>;

    /// The offset of a zeroed pointer inside every datatype, in which the convertor may cache the compiled datatype.
    fn cache_slot_offset(&self) -> Option<usize> {
        None
    }

    /// Computes `right = left operator right` on `count` elements. No lock is held.
    ///
    /// # Safety
    /// The handles are live, and both buffers contain `count` elements in the layout of `datatype`.
    unsafe fn reduce(
        &self,
        operator: Operator,
        datatype: Datatype,
        left: *const u8,
        right: *mut u8,
        count: usize,
    ) -> Result<()>;

    /// Drives the runtime's own work during a wait. It may call [`CommonModule::progress`](crate::CommonModule::progress).
    fn progress(&self) {}
}
