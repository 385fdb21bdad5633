//! Call and byte counters for each collective and algorithm.

use serde::{Deserialize, Serialize};
use tandem_common_ucx::{Channel, Counter, Threading};

use crate::{Algorithm, Kind};

#[derive(Clone, Serialize, Deserialize)]
pub struct PathCount {
    pub name: String,
    pub path: String,
    pub calls: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub(crate) struct Statistics([[[Counter; 2]; Algorithm::ALL.len()]; Kind::ALL.len()]);

impl Statistics {
    /// The channel's lock serializes the threads, and usually costs no atomic operation.
    #[inline(always)]
    pub fn record(&self, kind: Kind, algorithm: Algorithm, bytes: usize, _lock: &Channel) {
        let [calls, byte_count] = &self.0[kind as usize][algorithm as usize];
        calls.add(1, Threading::Serialized);
        byte_count.add(bytes as u64, Threading::Serialized);
    }

    pub fn list_path_counts(&self) -> Vec<PathCount> {
        let get_count = |kind: Kind, algorithm: Algorithm| {
            let [calls, bytes] = &self.0[kind as usize][algorithm as usize];
            PathCount {
                name: kind.name().into(),
                path: algorithm.name().into(),
                calls: calls.get(),
                bytes: bytes.get(),
            }
        };
        let counts =
            Kind::ALL.iter().flat_map(|&kind| Algorithm::ALL.iter().map(move |&algorithm| get_count(kind, algorithm)));
        counts.filter(|path| path.calls > 0).collect()
    }
}
