//! Measures the time in which a cache line moves between the cores of two ranks, without MPI.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use anyhow::Result;
use memmap2::MmapRaw;

use super::mpi;

const BATCH_COUNT: usize = 5;
const ROUND_TRIP_COUNT: u64 = 100;
/// After this many polls, the peer is assumed to need this core.
const SPIN_COUNT: usize = 1 << 14;

pub struct LatencyProbe {
    mapping: MmapRaw,
    /// The value of the shared counter at which this rank increments it next.
    next_turn: u64,
}

impl LatencyProbe {
    /// Ranks 0 and 1 open the same new file.
    pub fn open(path: &Path, rank: usize) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        file.set_len(size_of::<AtomicU64>() as u64)?;
        Ok(Self { mapping: MmapRaw::map_raw(&file)?, next_turn: rank as u64 })
    }

    /// Collective: returns the one-way latency in microseconds.
    pub fn measure_latency(&mut self) -> f64 {
        // SAFETY: the mapping is page-aligned and large enough, and both ranks access it only atomically.
        let counter = unsafe { AtomicU64::from_ptr(self.mapping.as_mut_ptr().cast()) };
        mpi::synchronize();
        let time_batch = |_| {
            let start = Instant::now();
            for _ in 0..ROUND_TRIP_COUNT {
                while !(0..SPIN_COUNT).any(|_| counter.load(Acquire) == self.next_turn) {
                    std::thread::yield_now();
                }
                counter.store(self.next_turn + 1, Release);
                self.next_turn += 2;
            }
            start.elapsed()
        };
        (0..BATCH_COUNT).map(time_batch).min().unwrap_or_default().as_secs_f64() * 1e6 / (2 * ROUND_TRIP_COUNT) as f64
    }
}
