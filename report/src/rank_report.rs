//! One rank's entry in a report. The field names are the JSON keys.

use serde::{Deserialize, Serialize};
use tandem_coll_ucc::PathCount;
use tandem_common_ucx::Counters;
use tandem_pml_ucx::UnreceivedMessage;

#[derive(Serialize, Deserialize)]
pub struct RankReport {
    pub rank: u32,
    pub host: String,
    #[serde(flatten)]
    pub counters: Counters,
    pub collectives: Vec<PathCount>,
    pub unreceived: Vec<UnreceivedMessage>,
    /// What the rank was waiting for when a signal ended it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<String>,
}
