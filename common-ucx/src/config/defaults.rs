//! tandem's defaults for UCX's transports.

use super::Config;
use crate::devices::Resource;

/// The payload of the longest active message that is one TCP segment of UCX.
pub(crate) const TCP_FRAGMENT_BYTES: usize = 256 << 10;
/// A fragment and its headers. UCX makes a system call for each segment, and reassembles a longer message in a buffer
/// of its own. Its 8 KiB default cuts TCP bandwidth to a fifth.
const TCP_SEGMENT_SIZE: &str = "257k";
/// tandem's segments leave UCX's on-node transports nearly idle, yet each would allocate 512 buffers. Its FIFO
/// needs 257, and the pool grows on demand.
const RECEIVE_BUFFER_COUNT: (&str, &str) = ("MM_RX_BUFS_GROW", "288");

impl Config<'_> {
    /// Runs `create_worker` with the defaults for the transports among `resources`, unless the user has set their keys.
    ///
    /// They are set in the environment: `ucp_config_modify` must precede `ucp_init`, which determines the resources,
    /// and UCX warns of a key that is unused.
    pub fn with_transport_defaults<T>(&mut self, resources: &[Resource], create_worker: impl FnOnce() -> T) -> T {
        let is_unset = |prefixes: &[&str], key: &str| {
            !prefixes.iter().any(|prefix| self.is_set_by_user(&format!("{prefix}{key}")))
        };
        let mut defaults = Vec::new();
        // A segment must fit the peer's receive buffer, which is therefore large even if the user has set the other size.
        if resources.iter().any(|resource| resource.transport == "tcp") && is_unset(&["", "TCP_"], "RX_SEG_SIZE") {
            defaults.push(("TCP_RX_SEG_SIZE", TCP_SEGMENT_SIZE));
            defaults.extend(is_unset(&["", "TCP_"], "TX_SEG_SIZE").then_some(("TCP_TX_SEG_SIZE", TCP_SEGMENT_SIZE)));
        }
        if resources.iter().any(Resource::is_shared_memory) && is_unset(&["", "MM_", "POSIX_", "SYSV_"], "RX_BUFS_GROW")
        {
            defaults.push(RECEIVE_BUFFER_COUNT);
        }
        self.environment.with_variables("UCX", &defaults, create_worker)
    }
}
