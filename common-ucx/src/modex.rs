//! The data that a process publishes (the module exchange, or modex) so that its peers can connect to it.

use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use tandem_shm::SegmentKey;

use crate::oversubscription::CpuAllocation;
use crate::{Error, PeerName, Result, Runtime};

/// Starts the modex data of every version. Increase the number with any change to what ranks send each other.
const VERSION: &str = concat!("tandem ", env!("CARGO_PKG_VERSION"), ", protocol 9\0");

/// The peers for which modex data is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Any peer.
    Local,
    /// Only peers on other nodes, which need fewer bytes.
    Remote,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModexData {
    pub host: String,
    /// Distinguishes nodes that have the same host name.
    pub node: u32,
    pub is_oversubscribed: bool,
    /// Its UCX can take part in a transfer from or to CUDA memory.
    pub has_cuda_support: bool,
    pub has_rdma: bool,
    pub cpus: CpuAllocation,
    pub worker_address: Vec<u8>,
    pub segment: Option<SegmentKey>,
}

impl ModexData {
    pub fn encode(&self) -> Vec<u8> {
        [VERSION.as_bytes(), &postcard::to_vec(self).expect("serializing to a vector cannot fail")].concat()
    }

    pub fn fetch(runtime: &dyn Runtime, name: PeerName) -> Result<Self> {
        Self::decode(&runtime.get_modex_data(name)?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let modex_data = bytes.strip_prefix(VERSION.as_bytes()).and_then(|rest| postcard::from_bytes(rest).ok());
        modex_data.ok_or_else(|| {
            let actual = CStr::from_bytes_until_nul(bytes).ok().and_then(|version| version.to_str().ok());
            let actual = actual.filter(|version| version.starts_with("tandem ")).unwrap_or("an unknown version");
            let expected = VERSION.trim_end_matches('\0');
            Error::Runtime(format!("its address is from {actual}; expected {expected}. All ranks need the same build"))
        })
    }

    /// A key that is equal in all processes that share memory with this one. `None` without a segment.
    pub fn compute_shared_memory_key(&self) -> Option<NonZeroU64> {
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((&self.host, self.node));
        NonZeroU64::new(key).filter(|_| self.segment.is_some())
    }

    pub fn shares_node_with(&self, other: &Self) -> bool {
        self.node == other.node && self.host == other.host
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_protocol_version_is_named_in_the_error() {
        let error = ModexData::decode(b"tandem 0.1.0\0\x01a").err().unwrap().to_string();
        assert!(error.starts_with("its address is from tandem 0.1.0; expected tandem 0.1.0, protocol"), "{error}");
    }

    #[test]
    fn corrupt_modex_data_is_rejected_or_allocates_at_most_its_length() {
        let segment = Some(SegmentKey::default());
        let valid = ModexData {
            host: "nœud".into(),
            node: 7,
            is_oversubscribed: true,
            has_cuda_support: true,
            has_rdma: true,
            cpus: CpuAllocation::read(),
            worker_address: vec![200; 150],
            segment,
        }
        .encode();
        assert_eq!(ModexData::decode(&valid).unwrap().encode(), valid);
        assert!((0..valid.len()).all(|len| ModexData::decode(&valid[..len]).is_err()));
        let mut accepted_count = 0;
        for seed in 0..20_000 {
            let (rng, mut bytes) = (&mut fastrand::Rng::with_seed(seed), valid.clone());
            for _ in 0..rng.usize(1..4) {
                // A sequence of 0xff bytes encodes a very large length.
                let (index, byte) = (rng.usize(..bytes.len()), if rng.bool() { 0xff } else { rng.u8(..) });
                bytes.splice(index..index + 1, vec![byte; rng.usize(..10)]);
            }
            let Ok(modex_data) = ModexData::decode(&bytes) else { continue };
            assert!(
                bytes.starts_with(VERSION.as_bytes()) && modex_data.worker_address.capacity() <= bytes.len(),
                "seed {seed}"
            );
            accepted_count += 1;
        }
        assert!((1..20_000).contains(&accepted_count));
    }
}
