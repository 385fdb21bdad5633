//! The connection to one process, which may be the local one.

use std::cell::Cell;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use tandem_shm::{Activity, Connection};
use ucx1_sys::ucp_ep_h;

use crate::modex::ModexData;
use crate::{Error, PeerName, Result, Runtime};

/// All packets to one peer use the same transport, which keeps them in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TransportKind {
    SharedMemory,
    Network,
    Loopback,
    Unopened,
    Failed,
}

impl TransportKind {
    #[inline(always)]
    pub fn is_connected(self) -> bool {
        !matches!(self, Self::Unopened | Self::Failed)
    }
}

/// The channel's lock protects the connection and the `Cell` fields.
pub struct Peer {
    pub(crate) transport: Cell<TransportKind>,
    /// Whether earlier sends are waiting for space in shared memory.
    pub(crate) has_pending_sends: Cell<bool>,
    pub(crate) connection: Connection,
    pub(crate) name: PeerName,
    /// Selects the channel's other state for this peer.
    pub(crate) index: usize,
    pub(crate) endpoint: Cell<ucp_ep_h>,
    /// The peer's description, and the cause of its failure.
    failure: Mutex<(String, String)>,
    modex_data: OnceLock<ModexData>,
}

impl Peer {
    pub(crate) fn new(name: PeerName, index: usize, modex_data: Option<ModexData>) -> Self {
        let (has_pending_sends, connection, failure) = Default::default();
        let (transport, endpoint) = (Cell::new(TransportKind::Unopened), Cell::new(ptr::null_mut()));
        let modex_data = modex_data.map_or_else(OnceLock::new, OnceLock::from);
        Self { transport, has_pending_sends, connection, name, index, endpoint, failure, modex_data }
    }

    pub fn name(&self) -> PeerName {
        self.name
    }

    /// Whether the peer is on this node and satisfies `predicate`. The channel must be locked.
    pub(crate) fn check_activity(&self, predicate: impl FnOnce(&Activity) -> bool) -> bool {
        // SAFETY: this transport implies an attached connection, and only the locked channel detaches it.
        self.transport.get() == TransportKind::SharedMemory && predicate(unsafe { self.connection.peer_activity() })
    }

    pub(crate) fn modex_data(&self, runtime: &dyn Runtime) -> Result<&ModexData> {
        if let Some(modex_data) = self.modex_data.get() {
            return Ok(modex_data);
        }
        let modex_data = ModexData::fetch(runtime, self.name)?;
        Ok(self.modex_data.get_or_init(|| modex_data))
    }

    pub(crate) fn set_failure(&self, runtime: &dyn Runtime, cause: String) {
        let host = self.modex_data.get().map_or(String::new(), |modex_data| format!(" on host {}", modex_data.host));
        *self.failure.lock().unwrap() = (runtime.get_peer_label(self.name) + &host, cause);
    }

    #[cold]
    pub(crate) fn make_unreachable_error(&self) -> Error {
        let (peer, cause) = self.failure.lock().unwrap().clone();
        Error::Unreachable { peer, cause }
    }
}
