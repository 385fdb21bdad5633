//! Emulates a full node on few cores: all ranks exchange messages, and then two are timed while the others sleep.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::mpi::{self, BYTE, Handle, Mode, to_c_int};

/// Enough for every stack to treat a peer as a frequent one.
const MESSAGES_PER_PEER: usize = 64;
const TESTS_PER_SLEEP: usize = 20;
/// Longer than the sleep of an idle rank, so that each has settled when the timing starts.
const SETTLING_TIME: Duration = Duration::from_millis(200);

/// Leaves the core to other ranks between its tests.
///
/// # Safety
/// Each handle is a valid request.
unsafe fn wait_with_sleep(requests: &mut [Handle], interval: Duration) {
    let mut test = || {
        let mut is_complete = 0;
        // SAFETY: the caller guarantees the requests, and null is `MPI_STATUSES_IGNORE`.
        unsafe { mpi::testall(to_c_int(requests.len()), requests.as_mut_ptr(), &mut is_complete, null_mut()) };
        is_complete != 0
    };
    while !(0..TESTS_PER_SLEEP).any(|_| test()) {
        std::thread::sleep(interval);
    }
}

/// Collective over the job. An idle rank spends the benchmark here.
pub fn wait_for_job() {
    // SAFETY: a nonblocking barrier returns a request.
    unsafe {
        let request = mpi::barrier(Mode::Nonblocking, mpi::get_predefined("comm_world"));
        wait_with_sleep(&mut [request], Duration::from_millis(50));
    }
}

/// Collective over the job. Makes its last two ranks the benchmark's communicator, and returns this rank's index in that.
pub fn select_pair(index: usize, rank_count: usize) -> Result<Option<usize>> {
    let (job, pair_index) = (mpi::get_predefined("comm_world"), (index + 2).checked_sub(rank_count));
    let mut requests = [Handle::default(); 2 * MESSAGES_PER_PEER];
    // The two ranks of the pair are the last peers of each other.
    let distances = (2..rank_count - 1).chain([1, rank_count - 1]);
    // SAFETY: the messages are empty, and each call stores its request or communicator.
    unsafe {
        for distance in distances {
            let [source, destination] =
                [rank_count - distance, distance].map(|step| to_c_int((index + step) % rank_count));
            for [receive, send] in requests.as_chunks_mut().0 {
                mpi::irecv(null_mut(), 0, *BYTE, source, 0, job, receive);
                mpi::isend(null(), 0, *BYTE, destination, 0, job, send);
            }
            wait_with_sleep(&mut requests, Duration::from_micros(200));
        }
        let mut pair = Handle::default();
        mpi::comm_split(job, c_int::from(pair_index.is_some()), 0, &mut pair);
        mpi::restrict_world(pair);
    }
    if let Some(pair_index) = pair_index {
        let (allowed, mut selected) = (sched_getaffinity(None)?, CpuSet::new());
        let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(pair_index);
        selected.set(cpu.context("--node needs two cores")?);
        sched_setaffinity(None, &selected)?;
        std::thread::sleep(SETTLING_TIME);
    }
    Ok(pair_index)
}
