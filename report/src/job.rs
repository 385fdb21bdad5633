//! What a runtime passes to this crate.

use std::sync::Arc;

use tandem_coll_ucc::Coll;
use tandem_common_ucx::{CommonModule, PeerName};
use tandem_pml_ucx::Pml;

use crate::profile::Recorder;

/// One rank's components and identity in a job.
pub struct Job<'a> {
    pub common_module: &'a Arc<CommonModule>,
    pub pml: &'a Pml,
    pub coll: &'a Arc<Coll>,
    /// Set if the runtime profiles its calls.
    pub recorder: Option<&'a Recorder>,
    pub rank: u32,
    pub get_peer_name: &'a dyn Fn(u32) -> PeerName,
    /// A spawned job inherits the settings, and must not overwrite its parent's files.
    pub spawned: bool,
}
