//! What a runtime specifies when it opens the common module.

use std::path::PathBuf;

use crate::settings::Settings;
use crate::{PeerName, Threading};

pub struct Options {
    pub name: PeerName,
    /// Processes with equal `host` and `node` communicate through shared memory.
    pub host: String,
    pub node: u32,
    pub job_rank_count: usize,
    pub node_rank_count: usize,
    /// The node has more ranks than cores, so a waiting rank yields its core.
    pub is_oversubscribed: bool,
    pub threading: Threading,
    /// The first directory to search for UCX and UCC, if the process has not loaded them.
    pub library_directory: Option<PathBuf>,
    pub settings: Settings,
}
