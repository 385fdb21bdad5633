//! The profile of a set of ranks. Its size has a bound that depends neither on their number nor on the program.
//!
//! The field names are the JSON keys of a report. Times and counts are sums over the ranks.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tandem_common_ucx::Counters;

/// In a larger job, consecutive ranks share a row.
pub const MAX_RANK_ROW_COUNT: u32 = 256;
pub const MAX_MATRIX_ROW_COUNT: u32 = 64;
/// The entries of each table whose keys come from the program.
const MAX_ENTRY_COUNT: usize = 256;
const MAX_LISTED_RANK_COUNT: usize = 256;
/// The key under which a table sums the entries that it has no space for.
pub const OTHER: &str = "other";
pub const NO_LONG_WAIT: &str = "no long wait";
pub const TCP: &str = "tcp";

/// Combines the values of two disjoint sets of ranks.
pub trait Merge {
    fn merge_from(&mut self, other: Self);
}

impl Merge for u64 {
    fn merge_from(&mut self, other: Self) {
        *self += other;
    }
}

impl Merge for f64 {
    fn merge_from(&mut self, other: Self) {
        *self += other;
    }
}

impl<T: Merge> Merge for Option<T> {
    fn merge_from(&mut self, other: Self) {
        match (self, other) {
            (Some(this), Some(other)) => this.merge_from(other),
            (this @ None, other) => *this = other,
            (Some(_), None) => {}
        }
    }
}

impl<K: Ord, V: Merge> Merge for BTreeMap<K, V> {
    fn merge_from(&mut self, other: Self) {
        other.into_iter().for_each(|(key, value)| merge_entry(self, key, value));
    }
}

pub fn merge_entry<K: Ord, V: Merge>(table: &mut BTreeMap<K, V>, key: K, value: V) {
    match table.entry(key) {
        Entry::Occupied(entry) => entry.into_mut().merge_from(value),
        Entry::Vacant(entry) => _ = entry.insert(value),
    }
}

/// Implements [`Merge`] field by field.
macro_rules! merge_fields {
    ($type:ty: $($field:ident),*) => {
        impl Merge for $type {
            fn merge_from(&mut self, other: Self) {
                $(self.$field.merge_from(other.$field);)*
            }
        }
    };
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
}

merge_fields!(Usage: calls, bytes, seconds);

/// A time of each of several ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub rank_count: u64,
    pub sum: f64,
    pub min: f64,
    pub min_rank: u32,
    pub max: f64,
    pub max_rank: u32,
}

impl Times {
    pub fn new(rank: u32, seconds: f64) -> Self {
        Self { rank_count: 1, sum: seconds, min: seconds, min_rank: rank, max: seconds, max_rank: rank }
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.rank_count as f64
    }
}

impl Merge for Times {
    fn merge_from(&mut self, other: Self) {
        self.rank_count += other.rank_count;
        self.sum += other.sum;
        if other.min < self.min {
            (self.min, self.min_rank) = (other.min, other.min_rank);
        }
        if other.max > self.max {
            (self.max, self.max_rank) = (other.max, other.max_rank);
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RankTimes {
    pub total_seconds: Times,
    pub mpi_seconds: Times,
    pub other_seconds: Times,
}

merge_fields!(RankTimes: total_seconds, mpi_seconds, other_seconds);

/// The times of a communicator's ranks in one collective, in which the rank that arrives last spends the least.
#[derive(Clone, Serialize, Deserialize)]
pub struct CollectiveTimes {
    pub operation: String,
    pub communicator: String,
    pub seconds: Times,
}

merge_fields!(CollectiveTimes: seconds);

impl CollectiveTimes {
    /// The sum of what each rank has spent more than the latest one.
    pub fn waiting_seconds(&self) -> f64 {
        (self.seconds.sum - self.seconds.min * self.seconds.rank_count as f64).max(0.0)
    }
}

/// The time that other ranks spent in point-to-point calls, waiting for one rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PeerWaits {
    pub seconds: f64,
    pub waiting_rank_count: u64,
}

merge_fields!(PeerWaits: seconds, waiting_rank_count);

#[derive(Clone, Serialize, Deserialize)]
pub struct RankSet {
    pub rank_count: u64,
    pub lowest_ranks: BTreeSet<u32>,
}

impl Merge for RankSet {
    fn merge_from(&mut self, other: Self) {
        self.rank_count += other.rank_count;
        self.lowest_ranks.extend(other.lowest_ranks);
        while self.lowest_ranks.len() > MAX_LISTED_RANK_COUNT {
            self.lowest_ranks.pop_last();
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Profile {
    pub program: String,
    pub job_rank_count: u32,
    /// The ranks that timed some of their calls by sampling.
    pub sampled_rank_count: u64,
    /// By the first rank of each row.
    pub ranks: BTreeMap<u32, RankTimes>,
    /// By name, and by the most bytes of a call in the size class.
    pub operations: BTreeMap<String, BTreeMap<u64, Usage>>,
    /// By name and size.
    pub communicators: BTreeMap<String, Usage>,
    /// The bytes, by the first rank of the row of origins and by that of the column of targets.
    pub matrix: BTreeMap<u32, BTreeMap<u32, u64>>,
    /// The bytes, by shape and kernel.
    pub datatypes: BTreeMap<String, u64>,
    pub collectives: BTreeMap<String, CollectiveTimes>,
    pub awaited_ranks: BTreeMap<u32, PeerWaits>,
    /// The number of messages, by transport.
    pub messages: BTreeMap<String, u64>,
    /// The number of ranks, by reason.
    pub fallbacks: BTreeMap<String, u64>,
    /// The ranks in each state when a signal ended the job.
    pub waits: BTreeMap<String, RankSet>,
}

impl Merge for Profile {
    fn merge_from(&mut self, other: Self) {
        self.sampled_rank_count += other.sampled_rank_count;
        self.ranks.merge_from(other.ranks);
        self.operations.merge_from(other.operations);
        self.communicators.merge_from(other.communicators);
        self.matrix.merge_from(other.matrix);
        self.datatypes.merge_from(other.datatypes);
        self.collectives.merge_from(other.collectives);
        self.awaited_ranks.merge_from(other.awaited_ranks);
        self.messages.merge_from(other.messages);
        self.fallbacks.merge_from(other.fallbacks);
        self.waits.merge_from(other.waits);
        self.truncate_tables();
    }
}

/// Returns the entries of `table` in descending order of `get_weight`.
pub fn sort_by_weight<K, V>(table: impl IntoIterator<Item = (K, V)>, get_weight: impl Fn(&V) -> f64) -> Vec<(K, V)> {
    let mut entries = Vec::from_iter(table);
    entries.sort_by(|a, b| get_weight(&b.1).total_cmp(&get_weight(&a.1)));
    entries
}

/// Removes and returns the lightest half of a table that is full.
fn remove_excess<K: Ord, V>(table: &mut BTreeMap<K, V>, get_weight: impl Fn(&V) -> f64) -> Vec<(K, V)> {
    if table.len() <= MAX_ENTRY_COUNT {
        return Vec::new();
    }
    let mut entries = sort_by_weight(std::mem::take(table), get_weight);
    table.extend(entries.drain(..MAX_ENTRY_COUNT / 2));
    entries
}

fn sum_excess<V: Merge>(table: &mut BTreeMap<String, V>, get_weight: impl Fn(&V) -> f64) {
    remove_excess(table, get_weight).into_iter().for_each(|(_, value)| merge_entry(table, OTHER.into(), value));
}

/// The number of consecutive ranks that share one of at most `max_row_count` rows. It is a power of two.
pub fn count_ranks_per_row(job_rank_count: u32, max_row_count: u32) -> u32 {
    job_rank_count.div_ceil(max_row_count).next_power_of_two()
}

impl Profile {
    pub fn truncate_tables(&mut self) {
        sum_excess(&mut self.communicators, |usage| usage.seconds);
        sum_excess(&mut self.datatypes, |&bytes| bytes as f64);
        sum_excess(&mut self.fallbacks, |&rank_count| rank_count as f64);
        sum_excess(&mut self.waits, |ranks| ranks.rank_count as f64);
        remove_excess(&mut self.collectives, |times| times.seconds.sum);
        remove_excess(&mut self.awaited_ranks, |waits| waits.seconds);
    }

    /// Adds what every job counts to the profile of one rank.
    pub fn add_counters(&mut self, Counters { shapes, messages, fallbacks, .. }: &Counters, has_rdma: bool) {
        let network = if has_rdma { "rdma" } else { TCP };
        let counts = [("self", messages.to_self), ("shared memory", messages.shared_memory), (network, messages.ucp)];
        self.messages.extend(counts.into_iter().filter(|entry| entry.1 > 0).map(|(name, count)| (name.into(), count)));
        self.datatypes.extend(shapes.iter().map(|shape| (shape.shape.clone(), shape.bytes)));
        self.fallbacks.extend(fallbacks.iter().map(|reason| (reason.clone(), 1)));
        self.truncate_tables();
    }

    /// Adds the long waits of `rank` when a signal arrived.
    pub fn add_waits(&mut self, rank: u32, waits: impl Iterator<Item = String>) {
        let create_set = || RankSet { rank_count: 1, lowest_ranks: [rank].into() };
        self.waits.extend(waits.map(|wait| (wait, create_set())));
        if self.waits.is_empty() {
            self.waits.insert(NO_LONG_WAIT.into(), create_set());
        }
    }

    /// The times of all recorded ranks.
    pub fn sum_rank_times(&self) -> RankTimes {
        let mut sum = None;
        self.ranks.values().for_each(|&times| sum.merge_from(Some(times)));
        sum.expect("a profile has a rank")
    }

    /// The usage of each operation, in descending order of time.
    pub fn sum_by_operation(&self) -> Vec<(&String, Usage)> {
        let mut sums = BTreeMap::new();
        for (name, by_size) in &self.operations {
            by_size.values().for_each(|&usage| merge_entry(&mut sums, name, usage));
        }
        sort_by_weight(sums, |usage| usage.seconds)
    }

    pub fn sum_by_size(&self) -> BTreeMap<u64, Usage> {
        let mut sums = BTreeMap::new();
        self.operations.values().for_each(|by_size| sums.merge_from(by_size.clone()));
        sums
    }
}
