//! The few PMIx calls that start-up and shutdown need.

pub mod client;

use std::ffi::CStr;
use std::ptr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tandem_common_ucx::{Error, Result, Scope};

use crate::abi::{Pmix, ProcessName, ValueKind};
use crate::ompi::ompi;

const LOCAL_SCOPE: u8 = 1;
const REMOTE_SCOPE: u8 = 2;
const GLOBAL_SCOPE: u8 = 3;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const RANK_WILDCARD: u32 = u32::MAX - 1;

fn get_client() -> &'static dyn Pmix {
    &*ompi().interface.pmix
}

pub fn encode_scope(scope: Option<Scope>) -> u8 {
    match scope {
        Some(Scope::Local) => LOCAL_SCOPE,
        Some(Scope::Remote) => REMOTE_SCOPE,
        None => GLOBAL_SCOPE,
    }
}

/// Copies a value from its type code, the first word of its union, and its address and length if it is a byte object.
///
/// # Safety
/// The value is live, and `byte_object_code` is the type code of a byte object.
pub unsafe fn copy_value(
    key: &CStr,
    expected_kind: ValueKind,
    byte_object_code: u16,
    (code, first_word, (start, len)): (u16, usize, (usize, usize)),
) -> Result<Vec<u8>> {
    // SAFETY: the type code determines the member of the union.
    unsafe {
        match (expected_kind, code) {
            (ValueKind::Bytes, _) if code == byte_object_code => {
                Ok(std::slice::from_raw_parts(ptr::with_exposed_provenance(start), len).to_vec())
            }
            (ValueKind::Text, STRING) => Ok(CStr::from_ptr(ptr::with_exposed_provenance(first_word)).to_bytes().into()),
            (ValueKind::Integer, UINT32) => Ok((first_word as u32).to_ne_bytes().into()),
            _ => Err(Error::Runtime(format!("PMIx returned type {code} for {key:?}; expected {expected_kind:?}"))),
        }
    }
}

/// Stores `bytes` under `key`. Open MPI commits and exchanges the values after it has selected a PML. Without a
/// `scope`, all ranks can read it.
pub fn put(key: &CStr, scope: Option<Scope>, bytes: &[u8]) -> Result<()> {
    get_client().put(key, scope, bytes)
}

pub fn get_bytes(name: ProcessName, key: &CStr) -> Result<Vec<u8>> {
    get_client().get(name, key, ValueKind::Bytes)
}

/// Returns the launcher's id for this node.
pub fn get_node_id() -> u32 {
    let process = ompi().process();
    let query = || get_client().get(process.name, c"pmix.nodeid", ValueKind::Integer).ok()?.try_into().ok();
    if process.is_singleton { 0 } else { query().map_or(0, u32::from_ne_bytes) }
}

/// Returns the ranks of this job on this node, or none for a singleton.
pub fn list_node_ranks() -> Vec<ProcessName> {
    let job = ompi().process().name.job;
    if ompi().process().is_singleton {
        return Vec::new();
    }
    let ranks = get_client().get(ProcessName { job, rank: RANK_WILDCARD }, c"pmix.lpeers", ValueKind::Text);
    String::from_utf8_lossy_owned(ranks.unwrap_or_default())
        .split(',')
        .filter_map(|rank| Some(ProcessName { job, rank: rank.parse().ok()? }))
        .collect()
}

/// Keeps the connection to the PMIx server open until the process exits, although Open MPI is finalizing.
pub fn keep_connection_until_exit() {
    if !ompi().process().is_singleton {
        get_client().keep_connection_until_exit();
    }
}

/// Commits the stored values, and waits until a timeout for every rank of this node to publish `key`.
pub fn wait_for_node(key: &CStr) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let start = Instant::now();
    if ompi().process().is_singleton {
        return Ok(());
    }
    get_client().commit()?;
    for name in list_node_ranks() {
        while get_bytes(name, key).is_err() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}

/// Commits the stored values, and waits until a timeout for every rank of the job to publish `key`.
pub fn wait_for_job(key: &'static CStr) {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let (job, (done, waiter)) = (ompi().process().name.job, mpsc::channel());
    if ompi().process().is_singleton || get_client().commit().is_err() {
        return;
    }
    // `PMIx_Get` may block forever on a rank that never starts, so it runs on another thread.
    _ = std::thread::Builder::new().spawn(move || {
        for rank in 0..ompi().process().job_rank_count {
            while get_bytes(ProcessName { job, rank }, key).is_err() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        done.send(())
    });
    _ = waiter.recv_timeout(TIMEOUT);
}

/// Waits until all ranks of the job have called this function. Polls `progress`, which returns its event count.
pub fn fence(mut progress: impl FnMut() -> usize) {
    if ompi().process().is_singleton {
        return;
    }
    get_client().fence(&mut |is_done| {
        while !is_done() {
            if progress() == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    });
}
