//! Out-of-band communication during start-up and shutdown, through the caller's `exchange` callback.

use std::ffi::CStr;
use std::io;

use bytemuck::Pod;

use tandem_common_ucx::settings::describe_job_wide_settings;

use crate::{Config, Error, Result, Settings, check_rank, make_argument_error};

/// An out-of-band allgather. Every rank passes the same number of bytes, and receives all blocks in rank order.
pub type Exchange<'a> = dyn FnMut(&[u8]) -> io::Result<Vec<u8>> + 'a;

const HOST_NAME_BYTES: usize = 256;
const CORE_MASK_BYTES: usize = size_of::<libc::cpu_set_t>();

pub struct Bootstrap {
    pub rank_count: usize,
    pub exchange: Box<Exchange<'static>>,
}

pub struct Placement {
    pub host: String,
    pub node_rank: usize,
    pub node_rank_count: usize,
    pub oversubscribed: bool,
}

impl Bootstrap {
    fn allgather(&mut self, local: &[u8]) -> Result<Vec<u8>> {
        let gathered = (self.exchange)(local).map_err(|cause| Error::Exchange(cause.to_string()))?;
        if gathered.len() != local.len() * self.rank_count {
            let (actual, block_size, rank_count) = (gathered.len(), local.len(), self.rank_count);
            return Err(Error::Exchange(format!(
                "`exchange` returned {actual} bytes; expected {block_size} for each of {rank_count} ranks"
            )));
        }
        Ok(gathered)
    }

    fn allgather_value<T: Pod>(&mut self, local: T) -> Result<Vec<T>> {
        let gathered = self.allgather(bytemuck::bytes_of(&local))?;
        Ok(gathered.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.allgather(&[0]).map(drop)
    }

    /// The first exchange. Fails on every rank if `arguments` is an error on any, or if a `rank` or a rank count is
    /// inconsistent with the order in which `exchange` returns the blocks.
    pub fn validate_ranks(&mut self, rank: u32, arguments: Result<()>) -> Result<()> {
        let (local, rank_count) = (check_rank(rank, self.rank_count, "rank").and(arguments), self.rank_count as u32);
        if rank_count == 0 {
            return Err(make_argument_error("`ranks` is 0; expected at least 1"));
        }
        let validated = self.allgather_value([rank, rank_count]).and_then(|entries| {
            match (0..rank_count).zip(entries).find(|&(index, entry)| entry != [index, rank_count]) {
                Some((index, [rank, peer_rank_count])) => Err(Error::Exchange(format!(
                    "`exchange` returned rank={rank}, ranks={peer_rank_count} at index {index}; \
                     expected rank={index}, ranks={rank_count}"
                ))),
                None => Ok(()),
            }
        });
        if validated.is_ok() { self.propagate_error(local) } else { local.and(validated) }
    }

    /// Finds the ranks on this host, and whether they outnumber the cores in the union of their affinity masks.
    pub fn find_placement(&mut self, config: &Config) -> Result<Placement> {
        let host = config.host.clone().unwrap_or_else(get_host_name);
        let mut local = host.clone().into_bytes();
        local.resize(HOST_NAME_BYTES, 0);
        local.extend(get_affinity_mask());
        let (mut node_rank, mut node_rank_count, mut cores) = (0, 0, [0; CORE_MASK_BYTES]);
        for (rank, entry) in (0..).zip(self.allgather(&local)?.chunks(local.len())) {
            if entry[..HOST_NAME_BYTES] == local[..HOST_NAME_BYTES] {
                node_rank += usize::from(rank < config.rank);
                node_rank_count += 1;
                cores.iter_mut().zip(&entry[HOST_NAME_BYTES..]).for_each(|(union, remote)| *union |= remote);
            }
        }
        let core_count: u32 = cores.iter().map(|byte| byte.count_ones()).sum();
        Ok(Placement { host, node_rank, node_rank_count, oversubscribed: node_rank_count > core_count as usize })
    }

    /// An allgather in which each rank may pass a different number of bytes.
    pub fn allgatherv(&mut self, local: &[u8]) -> Result<Vec<Vec<u8>>> {
        let lengths = self.allgather_value(local.len())?;
        let (mut padded, max_length) = (local.to_vec(), lengths.iter().copied().max().unwrap_or_default());
        if max_length == 0 {
            return Ok(vec![Vec::new(); self.rank_count]);
        }
        padded.resize(max_length, 0);
        Ok(self.allgather(&padded)?.chunks(max_length).zip(lengths).map(|(bytes, len)| bytes[..len].to_vec()).collect())
    }

    /// Fails on every rank if the ranks differ in a setting whose mismatch would deadlock them.
    pub fn check_settings_match(&mut self, settings: &Settings) -> Result<()> {
        let gathered = self.allgatherv(describe_job_wide_settings(settings).as_bytes())?;
        let Some(rank) = gathered.iter().position(|remote| *remote != gathered[0]) else { return Ok(()) };
        let [remote, first] = [rank, 0].map(|rank| String::from_utf8_lossy(&gathered[rank]));
        Err(Error::Argument(format!("settings mismatch: rank {rank} has {remote}, but rank 0 has {first}")))
    }

    /// Fails on every rank if `result` is an error on any, so that no rank waits for one that has failed.
    pub fn propagate_error<T>(&mut self, result: Result<T>) -> Result<T> {
        let causes = self.allgatherv(result.as_ref().err().map(Error::to_string).unwrap_or_default().as_bytes());
        let (value, causes) = (result?, causes?);
        match causes.iter().position(|cause| !cause.is_empty()) {
            Some(rank) => Err(Error::Peer { rank, cause: String::from_utf8_lossy(&causes[rank]).into_owned() }),
            None => Ok(value),
        }
    }
}

fn get_host_name() -> String {
    let mut name = [0u8; HOST_NAME_BYTES];
    // SAFETY: `gethostname` writes at most `HOST_NAME_BYTES - 1` bytes, so the last byte stays NUL.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), HOST_NAME_BYTES - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// If the machine has more cores than a `cpu_set_t` can represent, the system call fails and every bit stays set.
fn get_affinity_mask() -> [u8; CORE_MASK_BYTES] {
    let mut mask = [u64::MAX; CORE_MASK_BYTES / 8];
    // SAFETY: the array has the size and alignment of a `cpu_set_t`.
    unsafe { libc::sched_getaffinity(0, CORE_MASK_BYTES, mask.as_mut_ptr().cast()) };
    let mut bytes = [0; CORE_MASK_BYTES];
    bytes.copy_from_slice(bytemuck::cast_slice(&mask));
    bytes
}
