//! Measures the sockets and the memory, in MiB, that a rank uses.

use std::fs;

use super::messages::{self, Message, PairMember};
use super::mpi::{self, Mode};
use super::{Measurement, Rank, collectives, is_true_on_all_ranks};

const PROCFS_REQUIRED: &str = "/proc/self must be accessible";

/// Returns the maximum of `read_usage` over all ranks, after messages and collectives between all ranks.
fn measure_after_traffic(rank: &Rank, read_usage: fn() -> f64) -> Measurement {
    let is_correct = is_true_on_all_ranks(messages::exchange_with_all_ranks(rank));
    collectives::measure_alltoall(rank, Mode::Blocking, 4096)?;
    collectives::measure_allreduce(rank, Mode::Blocking, 8)?;
    is_correct.then(|| mpi::reduce_max(read_usage()))
}

pub fn count_sockets(rank: &Rank) -> Measurement {
    measure_after_traffic(rank, || {
        let files = fs::read_dir("/proc/self/fd")
            .expect(PROCFS_REQUIRED)
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        files.filter(|target| target.to_string_lossy().starts_with("socket:")).count() as f64
    })
}

fn read_status_mib(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect(PROCFS_REQUIRED);
    let kib = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
    kib.expect(PROCFS_REQUIRED) / 1024.0
}

pub fn measure_resident_memory(rank: &Rank) -> Measurement {
    measure_after_traffic(rank, || read_status_mib("VmRSS:"))
}

/// Returns the peak resident memory of any rank during a ping-pong of `message`, excluding its buffers.
pub fn measure_peak_memory(rank: &Rank, message: &Message) -> Measurement {
    const RESET_PEAK: &str = "5";
    let baseline_mib = read_status_mib("VmRSS:");
    let (member, mut receive_buffer) = PairMember::new(rank, [message; 2]);
    let buffer_mib = read_status_mib("VmRSS:") - baseline_mib;
    fs::write("/proc/self/clear_refs", RESET_PEAK).expect(PROCFS_REQUIRED);
    if let Some(member) = &member {
        // SAFETY: `PairMember::new` sized the receive buffer for this member's message.
        unsafe { member.run_round_trip_from_source(receive_buffer.buffer.as_mut_ptr()) };
    }
    let peak = mpi::reduce_max(read_status_mib("VmHWM:") - buffer_mib);
    is_true_on_all_ranks(receive_buffer.verify_and_reset()).then_some(peak)
}
