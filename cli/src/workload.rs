//! The MPI programs behind `demo` and `bench`. Each rank is this command, started with a hidden subcommand.

mod active_pair;
pub mod catalog;
mod collectives;
mod core_latency;
mod data;
mod footprint;
mod layout;
mod messages;
mod mpi;
mod one_sided;
mod shapes;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use catalog::Group;
use core_latency::LatencyProbe;
use data::CheckedBuffer;

/// The prefix of each line on which rank 0 prints a [`CaseResult`].
pub const RESULT_PREFIX: &str = "tandem-result ";
/// A rank that spends this long on one case is killed by `SIGALRM`, so that the comparison can continue.
const CASE_TIMEOUT_SECONDS: u32 = 300;
const SAMPLE_COUNT: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    libmpi: PathBuf,
    group: Group,
    /// The cases to run [default: all]
    cases: Vec<String>,
    #[arg(long)]
    quick: bool,
    #[arg(long)]
    thread_multiple: bool,
    /// Time only the last two ranks
    #[arg(long)]
    active_pair: bool,
    /// An empty file through which the two ranks measure their core latency
    #[arg(long)]
    latency_probe: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CaseResult {
    pub value: Measurement,
    /// The microseconds before and after the case, if they were measured.
    pub core_latencies: Vec<f64>,
}

/// This process's rank in `MPI_COMM_WORLD`, and the target duration of a timing sample.
pub struct Rank {
    index: usize,
    rank_count: usize,
    sample_seconds: f64,
}

/// What a case measured, or `None` if any rank received wrong data.
type Measurement = Option<f64>;

pub fn run(options: Options) -> Result<()> {
    let (index, rank_count) = mpi::init(&options.libmpi, options.thread_multiple || options.group == Group::Threads)?;
    ensure!(rank_count >= 2, "the benchmarks need at least 2 ranks, but the job has {rank_count}");
    if options.active_pair {
        if let Some(index) = active_pair::select_pair(index, rank_count)? {
            run_cases(&options, index, 2)?;
        }
        active_pair::wait_for_job();
    } else {
        run_cases(&options, index, rank_count)?;
    }
    // SAFETY: every case has completed its requests and freed its objects.
    unsafe { mpi::finalize() };
    Ok(())
}

fn run_cases(options: &Options, index: usize, rank_count: usize) -> Result<()> {
    let rank = Rank { index, rank_count, sample_seconds: if options.quick { 0.002 } else { 0.008 } };
    let mut probe = options.latency_probe.as_ref().map(|path| LatencyProbe::open(path, index)).transpose()?;
    let mut measure_latency = || probe.as_mut().map(LatencyProbe::measure_latency);
    for case in catalog::list_cases(options.group, options.quick, &options.cases) {
        // SAFETY: alarm has no preconditions.
        unsafe { libc::alarm(CASE_TIMEOUT_SECONDS) };
        let (initial_latency, value) = (measure_latency(), (case.measure)(&rank));
        let result =
            CaseResult { value, core_latencies: initial_latency.into_iter().chain(measure_latency()).collect() };
        if index == 0 {
            println!("{RESULT_PREFIX}{}", serde_json::to_string(&result)?);
        }
    }
    Ok(())
}

impl Rank {
    /// Returns the seconds per step on the slowest rank, as the median of several samples. `steps(count)` runs `count`
    /// steps.
    fn measure_seconds(&self, mut steps: impl FnMut(usize)) -> f64 {
        let mut sample = |count| {
            mpi::synchronize();
            let start = Instant::now();
            steps(count);
            mpi::reduce_max(start.elapsed().as_secs_f64())
        };
        // Double the step count until two consecutive samples are long enough, so that one stall, such as lazy set-up,
        // does not end the calibration early.
        let mut count = 1;
        while sample(count) < self.sample_seconds / 2.0 || sample(count) < self.sample_seconds / 2.0 {
            count *= 2;
        }
        compute_median((0..SAMPLE_COUNT).map(|_| sample(count) / count as f64).collect())
    }

    /// Measures `step`, which receives into the buffer passed to it, and verifies its first and last result.
    fn measure_and_verify(&self, receive_buffer: &mut CheckedBuffer, mut step: impl FnMut(*mut u8)) -> Measurement {
        step(receive_buffer.buffer.as_mut_ptr());
        let is_first_correct = receive_buffer.verify_and_reset();
        let destination = receive_buffer.buffer.as_mut_ptr();
        let seconds = self.measure_seconds(|count| (0..count).for_each(|_| step(destination)));
        is_true_on_all_ranks(is_first_correct && receive_buffer.verify_and_reset()).then_some(seconds)
    }

    /// Returns this rank plus `distance`, modulo the number of ranks.
    fn get_ring_neighbor(&self, distance: isize) -> usize {
        (self.index as isize + distance).rem_euclid(self.rank_count as isize) as usize
    }
}

fn is_true_on_all_ranks(local_value: bool) -> bool {
    mpi::reduce_max(f64::from(!local_value)) == 0.0
}

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
