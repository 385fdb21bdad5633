//! Counts and times the calls of one rank.
//!
//! Each thread writes only its own counters, without a locked instruction. They are atomic so that the signal thread
//! can read them.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use super::data::{
    CollectiveTimes, MAX_MATRIX_ROW_COUNT, MAX_RANK_ROW_COUNT, OTHER, PeerWaits, Profile, RankTimes, Times, Usage,
    count_ranks_per_row, merge_entry,
};

const MAX_OPERATION_COUNT: usize = 128;
/// Including the entry for all further ones.
const MAX_COMMUNICATOR_COUNT: usize = 64;
/// Zero bytes, up to 16, up to 64 and so on to 64 MiB, and more.
const SIZE_CLASS_COUNT: usize = 14;
const CELLS_PER_COMMUNICATOR: usize = MAX_OPERATION_COUNT * SIZE_CLASS_COUNT;
const NO_CELL: usize = usize::MAX;

/// A thread decides after this many calls whether it samples the next ones.
const CALLS_PER_PERIOD: u64 = 1024;
/// Two reads of the clock take about 50 ns, which is half a percent of this. More frequent calls are sampled.
const MIN_TIMED_CALL_INTERVAL_NS: u64 = 10_000;
/// The distance between two sampled calls is random up to this, so that it has no period in common with the program.
const MAX_SAMPLE_DISTANCE: u64 = 127;
/// The start time of a call that is not being timed.
const UNTIMED: u64 = 0;

#[derive(Clone)]
pub struct Operation {
    pub name: String,
    /// Whether it is a collective in which ranks wait for a late one, unlike a gather, in which only the root does.
    pub is_synchronizing: bool,
}

/// A result of [`Recorder::add_operation`].
pub type OperationIndex = u8;

/// Communicators with equal keys share their counters. Ranks are those of the job.
#[derive(Clone, PartialEq)]
pub struct CommunicatorKey {
    pub name: String,
    pub rank_count: usize,
    pub first_and_last_rank: [u32; 2],
}

/// The default is for the calls that have no communicator, and for those beyond the limit.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct CommunicatorIndex(u8);

/// Returns nanoseconds, and never [`UNTIMED`].
fn read_clock() -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_nanos() as u64 + 1
}

/// The nanoseconds that reading the clock adds to a measurement.
fn measure_clock_cost() -> u64 {
    (0..100).map(|_| read_clock()).map(|start| read_clock() - start).min().unwrap_or_default()
}

fn to_seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 * 1e-9
}

#[inline(always)]
fn get_size_class(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (((bytes - 1) | 15).ilog2() as usize / 2).min(SIZE_CLASS_COUNT - 1) }
}

fn get_size_limit(size_class: usize) -> u64 {
    match size_class {
        0 => 0,
        _ if size_class == SIZE_CLASS_COUNT - 1 => u64::MAX,
        _ => 4 << (2 * size_class),
    }
}

#[inline(always)]
fn get_cell_index(communicator: CommunicatorIndex, operation: OperationIndex, bytes: usize) -> usize {
    usize::from(communicator.0) * CELLS_PER_COMMUNICATOR
        + usize::from(operation) * SIZE_CLASS_COUNT
        + get_size_class(bytes)
}

/// Adds to a counter that only this thread writes.
#[inline(always)]
fn add(counter: &AtomicU64, amount: u64) -> u64 {
    let sum = counter.load(Relaxed).wrapping_add(amount);
    counter.store(sum, Relaxed);
    sum
}

struct Cell {
    call_count: AtomicU64,
    bytes: AtomicU64,
    nanoseconds: AtomicU64,
}

/// The nanoseconds of the calls that were long enough to find out what they waited for.
#[derive(Default)]
struct Waits {
    by_peer: HashMap<u32, u64>,
    by_collective: HashMap<(CommunicatorIndex, OperationIndex), u64>,
}

/// The counters of one thread. Only that thread may call its methods.
pub struct ThreadRecorder {
    /// The cell of the call that is running, since when it is being timed, and for how many calls that time counts.
    current_cell: AtomicUsize,
    call_start: AtomicU64,
    call_weight: AtomicU64,
    is_sampling: AtomicBool,
    calls_until_timed: AtomicU64,
    matrix_shift: u32,
    /// Only the pages of used cells occupy memory.
    cells: Box<[Cell]>,
    clock_cost: u64,
    /// The weighted time of the running call before [`Self::time_remainder`].
    initial_time: AtomicU64,
    timed_call_distance: AtomicU64,
    period_call_count: AtomicU64,
    period_start: AtomicU64,
    last_outside_poll: AtomicU64,
    has_sampled: AtomicBool,
    matrix_row: [AtomicU64; MAX_MATRIX_ROW_COUNT as usize],
    waits: Mutex<Waits>,
}

impl ThreadRecorder {
    #[inline(always)]
    pub fn is_in_call(&self) -> bool {
        self.current_cell.load(Relaxed) != NO_CELL
    }

    #[inline(always)]
    pub fn begin_call(&self, communicator: CommunicatorIndex, operation: OperationIndex) {
        self.current_cell.store(get_cell_index(communicator, operation, 0), Relaxed);
        if add(&self.calls_until_timed, u64::MAX) == 0 {
            self.begin_timed_call();
        }
    }

    /// The call stands for all since the previous timed one.
    #[cold]
    #[inline(never)]
    fn begin_timed_call(&self) {
        let (weight, now) = (self.timed_call_distance.load(Relaxed), read_clock());
        let call_count = add(&self.period_call_count, weight);
        if call_count >= CALLS_PER_PERIOD {
            let is_sampling = now - self.period_start.swap(now, Relaxed) < call_count * MIN_TIMED_CALL_INTERVAL_NS;
            self.period_call_count.store(0, Relaxed);
            self.is_sampling.store(is_sampling, Relaxed);
            self.has_sampled.fetch_or(is_sampling, Relaxed);
        }
        let distance =
            if self.is_sampling.load(Relaxed) { fastrand::Rng::with_seed(now).u64(1..=MAX_SAMPLE_DISTANCE) } else { 1 };
        self.timed_call_distance.store(distance, Relaxed);
        self.calls_until_timed.store(distance, Relaxed);
        self.call_weight.store(weight, Relaxed);
        self.call_start.store(now, Relaxed);
    }

    fn stop_timing(&self) -> u64 {
        let elapsed = (read_clock() - self.call_start.load(Relaxed)).saturating_sub(self.clock_cost);
        self.call_start.store(UNTIMED, Relaxed);
        elapsed * self.call_weight.load(Relaxed)
    }

    /// Times the rest of the running call, whether or not it is a sample, so that no long wait is missed or multiplied.
    pub fn time_remainder(&self) {
        if self.call_start.load(Relaxed) != UNTIMED {
            add(&self.initial_time, self.stop_timing());
        }
        self.call_weight.store(1, Relaxed);
        self.call_start.store(read_clock(), Relaxed);
    }

    /// Counts the call in the size class of `size`, as one that has moved `bytes`. Returns its nanoseconds if it was timed.
    #[inline(always)]
    pub fn end_call(&self, size: usize, bytes: usize) -> Option<u64> {
        let cell = &self.cells[self.current_cell.load(Relaxed) + get_size_class(size)];
        add(&cell.call_count, 1);
        add(&cell.bytes, bytes as u64);
        self.current_cell.store(NO_CELL, Relaxed);
        (self.call_start.load(Relaxed) != UNTIMED).then(|| self.end_timed_call(cell))
    }

    #[cold]
    #[inline(never)]
    fn end_timed_call(&self, cell: &Cell) -> u64 {
        let duration = self.stop_timing() + self.initial_time.load(Relaxed);
        self.initial_time.store(0, Relaxed);
        add(&cell.nanoseconds, duration);
        duration
    }

    /// Counts a call whose time is part of another's.
    #[inline(always)]
    pub fn count_call(&self, communicator: CommunicatorIndex, operation: OperationIndex, bytes: usize) {
        self.add_to_cell(get_cell_index(communicator, operation, bytes), 1, bytes, 0);
    }

    /// Times a wait that has no call of its own, from the polls of its loop.
    pub fn record_outside_poll(&self, operation: OperationIndex) {
        /// With a longer time between two polls, the first was in another call.
        const MAX_POLL_INTERVAL_NS: u64 = 50_000;
        let now = read_clock();
        let interval = now - self.last_outside_poll.swap(now, Relaxed);
        if interval < MAX_POLL_INTERVAL_NS {
            self.add_to_cell(get_cell_index(CommunicatorIndex::default(), operation, 0), 0, 0, interval);
        }
    }

    #[inline(always)]
    fn add_to_cell(&self, index: usize, call_count: u64, bytes: usize, nanoseconds: u64) {
        let cell = &self.cells[index];
        add(&cell.call_count, call_count);
        add(&cell.bytes, bytes as u64);
        add(&cell.nanoseconds, nanoseconds);
    }

    /// Adds to the matrix. `target` is a rank of the job.
    #[inline(always)]
    pub fn add_traffic(&self, target: u32, bytes: usize) {
        add(&self.matrix_row[(target >> self.matrix_shift) as usize], bytes as u64);
    }

    pub fn add_peer_wait(&self, peer: u32, nanoseconds: u64) {
        *self.waits.lock().unwrap().by_peer.entry(peer).or_default() += nanoseconds;
    }

    /// Records a wait for the nonblocking or persistent collective `operation`.
    pub fn add_collective_wait(&self, communicator: CommunicatorIndex, operation: OperationIndex, nanoseconds: u64) {
        *self.waits.lock().unwrap().by_collective.entry((communicator, operation)).or_default() += nanoseconds;
    }

    /// The cells of the first `communicator_count` communicators that have been used, including by the running call.
    fn read_cells(&self, communicator_count: usize) -> impl Iterator<Item = (usize, Usage)> {
        let (current_cell, call_start) = (self.current_cell.load(Relaxed), self.call_start.load(Relaxed));
        let running_time = if call_start == UNTIMED { 0 } else { read_clock().saturating_sub(call_start) };
        self.cells[..communicator_count * CELLS_PER_COMMUNICATOR].iter().enumerate().filter_map(move |(index, cell)| {
            let is_running = u64::from(index == current_cell);
            let calls = cell.call_count.load(Relaxed) + is_running;
            let seconds = to_seconds(cell.nanoseconds.load(Relaxed) + is_running * running_time);
            (calls > 0 || seconds > 0.0).then(|| (index, Usage { calls, bytes: cell.bytes.load(Relaxed), seconds }))
        })
    }
}

/// The counters of all threads of a rank.
pub struct Recorder {
    program: String,
    rank: u32,
    job_rank_count: u32,
    operations: Mutex<Vec<Operation>>,
    start: AtomicU64,
    /// Zero until the program finalizes.
    end: AtomicU64,
    /// Entry 0 has [`CommunicatorIndex`] 1.
    communicators: Mutex<Vec<CommunicatorKey>>,
    threads: Mutex<Vec<Arc<ThreadRecorder>>>,
}

impl Recorder {
    pub fn new(program: String, rank: u32, job_rank_count: u32) -> Self {
        let (operations, end, communicators, threads) = Default::default();
        Self { program, rank, job_rank_count, operations, start: read_clock().into(), end, communicators, threads }
    }

    /// Excludes the time until now from the rank's total.
    pub fn restart_clock(&self) {
        self.start.store(read_clock(), Relaxed);
    }

    /// Excludes the time since the first such call from the rank's total, until [`Self::resume_clock`].
    pub fn stop_clock(&self) {
        _ = self.end.compare_exchange(0, read_clock(), Relaxed, Relaxed);
    }

    pub fn resume_clock(&self) {
        self.end.store(0, Relaxed);
    }

    /// Operations are numbered from 0 in the order in which they are added.
    pub fn add_operation(&self, operation: Operation) -> OperationIndex {
        let mut operations = self.operations.lock().unwrap();
        assert!(operations.len() < MAX_OPERATION_COUNT);
        operations.push(operation);
        (operations.len() - 1) as OperationIndex
    }

    pub fn add_thread(&self) -> Arc<ThreadRecorder> {
        let thread = Arc::new(ThreadRecorder {
            current_cell: NO_CELL.into(),
            call_start: AtomicU64::default(),
            call_weight: AtomicU64::default(),
            is_sampling: AtomicBool::default(),
            clock_cost: measure_clock_cost(),
            initial_time: AtomicU64::default(),
            matrix_shift: count_ranks_per_row(self.job_rank_count, MAX_MATRIX_ROW_COUNT).ilog2(),
            calls_until_timed: 1.into(),
            timed_call_distance: 1.into(),
            period_call_count: AtomicU64::default(),
            // SAFETY: all zeroes is a cell.
            cells: unsafe { Box::new_zeroed_slice(MAX_COMMUNICATOR_COUNT * CELLS_PER_COMMUNICATOR).assume_init() },
            period_start: read_clock().into(),
            last_outside_poll: AtomicU64::default(),
            has_sampled: AtomicBool::default(),
            matrix_row: [const { AtomicU64::new(0) }; _],
            waits: Mutex::default(),
        });
        self.threads.lock().unwrap().push(thread.clone());
        thread
    }

    pub fn add_communicator(&self, key: CommunicatorKey) -> CommunicatorIndex {
        let mut keys = self.communicators.lock().unwrap();
        if !keys.contains(&key) && keys.len() < MAX_COMMUNICATOR_COUNT - 1 {
            keys.push(key.clone());
        }
        CommunicatorIndex(keys.iter().position(|known| *known == key).map_or(0, |position| position as u8 + 1))
    }

    pub(crate) fn read_profile(&self) -> Profile {
        let Self { rank, job_rank_count, .. } = *self;
        let mut profile = Profile { program: self.program.clone(), job_rank_count, ..Profile::default() };
        let (keys, operations) = (self.communicators.lock().unwrap().clone(), self.operations.lock().unwrap());
        let get_key = |communicator: usize| keys.get(communicator.checked_sub(1)?);
        let (mut mpi_seconds, mut collective_seconds) = (0.0, BTreeMap::new());
        for thread in self.threads.lock().unwrap().iter() {
            for (index, usage) in thread.read_cells(keys.len() + 1) {
                let (communicator, operation) =
                    (index / CELLS_PER_COMMUNICATOR, index / SIZE_CLASS_COUNT % MAX_OPERATION_COUNT);
                let by_size = profile.operations.entry(operations[operation].name.clone()).or_default();
                merge_entry(by_size, get_size_limit(index % SIZE_CLASS_COUNT), usage);
                merge_entry(&mut profile.communicators, get_key(communicator).map_or(OTHER.into(), format_key), usage);
                merge_entry(&mut collective_seconds, (communicator, operation), usage.seconds);
                mpi_seconds += usage.seconds;
            }
            let waits = thread.waits.lock().unwrap();
            for (&(communicator, operation), &time) in &waits.by_collective {
                merge_entry(&mut collective_seconds, (communicator.0.into(), operation.into()), to_seconds(time));
            }
            for (&peer, &time) in waits.by_peer.iter().filter(|&(&peer, _)| peer != rank) {
                let sum =
                    profile.awaited_ranks.entry(peer).or_insert(PeerWaits { seconds: 0.0, waiting_rank_count: 1 });
                sum.seconds += to_seconds(time);
            }
            let (row, shift) = (rank >> thread.matrix_shift << thread.matrix_shift, thread.matrix_shift);
            let columns = (0..).zip(&thread.matrix_row).map(|(column, bytes)| (column << shift, bytes.load(Relaxed)));
            merge_entry(&mut profile.matrix, row, columns.filter(|&(_, bytes)| bytes > 0).collect());
            profile.sampled_rank_count |= u64::from(thread.has_sampled.load(Relaxed));
        }
        for ((communicator, operation), seconds) in collective_seconds {
            let Operation { name, is_synchronizing } = &operations[operation];
            if let Some(key @ CommunicatorKey { first_and_last_rank: [first, last], rank_count: 2.., .. }) =
                get_key(communicator).filter(|_| *is_synchronizing)
            {
                let (communicator, seconds) = (format_key(key), Times::new(rank, seconds));
                let identity = format!("{name} on {communicator} from rank {first} to {last}");
                profile
                    .collectives
                    .insert(identity, CollectiveTimes { operation: name.clone(), communicator, seconds });
            }
        }
        let end = Some(self.end.load(Relaxed)).filter(|&end| end != 0).unwrap_or_else(read_clock);
        let total_seconds = to_seconds(end.saturating_sub(self.start.load(Relaxed)));
        // The calls of several threads may overlap.
        let mpi_seconds = mpi_seconds.min(total_seconds);
        let [total_seconds, mpi_seconds, other_seconds] =
            [total_seconds, mpi_seconds, total_seconds - mpi_seconds].map(|seconds| Times::new(rank, seconds));
        let row = rank - rank % count_ranks_per_row(job_rank_count, MAX_RANK_ROW_COUNT);
        profile.ranks.insert(row, RankTimes { total_seconds, mpi_seconds, other_seconds });
        profile.truncate_tables();
        profile
    }
}

fn format_key(CommunicatorKey { name, rank_count, .. }: &CommunicatorKey) -> String {
    let name = if name.is_empty() { "an unnamed communicator" } else { name };
    format!("{name} of size {rank_count}")
}
