//! The JSON report that `tandem run --report` writes.

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub ranks: Vec<Rank>,
    /// The signal that ended the job.
    pub signal: Option<i32>,
    /// Null without `--profile`.
    #[serde(default)]
    pub profile: serde_json::Value,
}

#[derive(Debug, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub workers: u64,
    pub endpoints: usize,
    /// The number of derived datatypes compiled.
    pub translations: u64,
    pub cache_hits: u64,
    pub messages: Messages,
    pub progress_thread: ProgressThread,
    pub one_sided: OneSided,
    pub library_messages: u64,
    pub packed_bytes: u64,
    pub collectives: Vec<Collective>,
    /// All other fields of the report.
    #[serde(flatten)]
    pub other: serde_json::Map<String, serde_json::Value>,
}

/// The number of messages sent, by transport.
#[derive(Debug, Deserialize)]
pub struct Messages {
    #[serde(rename = "self")]
    pub to_self: u64,
    pub shared_memory: u64,
    pub ucp: u64,
    pub coalesced: u64,
    /// The messages received by a copy from the sender's memory.
    pub single_copy: u64,
    pub single_copy_writes: u64,
}

#[derive(Debug, Deserialize)]
pub struct ProgressThread {
    pub wakeups: u64,
    pub transfers: u64,
    pub schedule_steps: u64,
}

/// The number of one-sided operations issued, by path.
#[derive(Debug, Deserialize)]
pub struct OneSided {
    pub direct: u64,
    pub commands: u64,
    pub single_copy: u64,
    pub rdma: u64,
    pub layouts_sent: u64,
}

#[derive(Debug, Deserialize)]
pub struct Collective {
    pub name: String,
    /// `ucc`, or the name of an algorithm.
    pub path: String,
    pub calls: u64,
    pub bytes: u64,
}

impl Rank {
    /// Returns the number of collective calls that UCC executed.
    pub fn ucc_call_count(&self) -> u64 {
        self.collectives
            .iter()
            .filter(|collective| collective.path.ends_with("ucc"))
            .map(|collective| collective.calls)
            .sum()
    }

    /// Returns the number of calls of the collective `name`, on all paths.
    pub fn call_count(&self, name: &str) -> u64 {
        self.collectives.iter().filter(|collective| collective.name == name).map(|collective| collective.calls).sum()
    }

    pub(crate) fn has_communicated(&self) -> bool {
        let Messages { to_self, shared_memory, ucp, .. } = self.messages;
        to_self + shared_memory + ucp > 0 || self.collectives.iter().any(|collective| collective.calls > 0)
    }
}
