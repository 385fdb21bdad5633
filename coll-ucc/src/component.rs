//! The state that all communicators of a process share.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use tandem_common_ucx::{CommonModule, PeerName, Result};

use crate::libucc::Context;
use crate::matcher::CollectiveMatcher;
use crate::selection::Overrides;
use crate::statistics::{PathCount, Statistics};

/// The collective component. It must be attached to the common module before any peer can send.
pub struct Coll {
    pub(crate) common_module: Arc<CommonModule>,
    pub(crate) overrides: Overrides,
    pub(crate) statistics: Statistics,
    pub(crate) ucc: OnceLock<Arc<Context>>,
    pub(crate) job_layout: OnceLock<JobLayout>,
    /// The shared-memory keys of this job's ranks that communicators without the job's layout have fetched.
    pub(crate) fetched_keys: Mutex<FxHashMap<PeerName, Option<NonZeroU64>>>,
    /// This rank's parts of the communicators' segments.
    pub(crate) segment_bytes: Arc<AtomicUsize>,
}

/// What the ranks of a job that spans nodes have exchanged at start-up.
pub(crate) struct JobLayout {
    pub job: u32,
    /// For each rank of the job, the first one on its node.
    pub nodes: Box<[u32]>,
    /// The largest block that no rank sends as a device message.
    pub device_eager_limit: usize,
}

impl JobLayout {
    /// Returns `None` for a process of another job.
    pub fn find_node(&self, name: PeerName) -> Option<u32> {
        (name.job() == self.job).then(|| self.nodes[name.0 as u32 as usize])
    }
}

impl Coll {
    pub fn attach(common_module: Arc<CommonModule>) -> Result<Arc<Self>> {
        let overrides = Overrides::parse(&common_module.options().settings.algorithms)?;
        // SAFETY: the matcher has no thread-local state, and returns each request and message once.
        unsafe { common_module.channel().attach(crate::stall::HANDLER_ID, CollectiveMatcher::default()) };
        Ok(Arc::new(Self {
            common_module,
            overrides,
            statistics: Statistics::default(),
            ucc: OnceLock::new(),
            job_layout: OnceLock::new(),
            fetched_keys: Mutex::default(),
            segment_bytes: Arc::default(),
        }))
    }

    /// Releases the UCC context. Call it before the common module is closed. No collective may be running or start
    /// afterwards.
    pub fn close(&self) {
        self.ucc.get().inspect(|context| context.close());
    }

    /// The accumulated call and byte counts of each collective and algorithm.
    pub fn list_path_counts(&self) -> Vec<PathCount> {
        self.statistics.list_path_counts()
    }
}
