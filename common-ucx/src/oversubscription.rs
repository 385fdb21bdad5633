//! Detects ranks that compete for CPUs, which the launcher's slot counts do not show, and backs off idle polling.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::thread;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::idle_backoff::count_preemptions;

/// The CPUs that one process may use.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CpuAllocation {
    /// The affinity mask, without trailing zero words. It is empty if it is unknown.
    affinity: Vec<u64>,
    quota: Option<Quota>,
    /// The ids of the socket and of the last-level cache that contain the mask. `u32::MAX` if none does.
    pub domains: [u32; 2],
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Quota {
    /// A hash of the cgroup's path.
    cgroup: u64,
    cpu_count: usize,
}

impl CpuAllocation {
    pub fn read() -> Self {
        let Ok(mask) = sched_getaffinity(None) else { return Self::default() };
        let mut affinity = Vec::new();
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)) {
            affinity.resize(cpu / 64 + 1, 0);
            affinity[cpu / 64] |= 1 << (cpu % 64);
        }
        // `available_parallelism` is the minimum of the mask's size and the quota, so a narrow mask hides the quota.
        let mut all_cpus = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all_cpus.set(cpu));
        _ = sched_setaffinity(None, &all_cpus);
        let cpuset_size = sched_getaffinity(None).map_or(0, |cpuset| cpuset.count() as usize);
        let cpu_count = thread::available_parallelism().map_or(usize::MAX, usize::from);
        _ = sched_setaffinity(None, &mask);
        let get_cgroup = || FxBuildHasher.hash_one(std::fs::read("/proc/self/cgroup").unwrap_or_default());
        let quota = (cpu_count < cpuset_size).then(|| Quota { cgroup: get_cgroup(), cpu_count });
        let domains = ["topology/physical_package_id", "cache/index3/id"].map(|file| read_common_id(&mask, file));
        Self { affinity, quota, domains: domains.map(|id| id.unwrap_or(u32::MAX)) }
    }
}

/// The number in `file`, if that is equal for the first and the last CPU of `mask`.
fn read_common_id(mask: &CpuSet, file: &str) -> Option<u32> {
    let read_id =
        |cpu| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok()?.trim().parse().ok();
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    let id = read_id(cpus.next()?)?;
    cpus.next_back().is_none_or(|last| read_id(last) == Some(id)).then_some(id)
}

/// How the ranks of a node compete for CPU time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Oversubscription {
    /// The ranks cannot all run at once within their affinity masks.
    pub exceeds_affinity: bool,
    /// A cgroup has more ranks than its quota has CPUs.
    pub exceeds_quota: bool,
}

impl Oversubscription {
    pub fn from_allocations(ranks: &[&CpuAllocation]) -> Self {
        let masks = ranks.iter().map(|rank| &rank.affinity[..]).filter(|mask| !mask.is_empty());
        let count_sharers = |quota| ranks.iter().filter(|rank| rank.quota == Some(quota)).count();
        Self {
            exceeds_affinity: !can_assign_cpus_greedily(masks.clone()) && has_overfull_cpu_set(masks),
            exceeds_quota: ranks
                .iter()
                .filter_map(|rank| rank.quota)
                .any(|quota| count_sharers(quota) > quota.cpu_count),
        }
    }

    #[inline]
    pub fn is_oversubscribed(self) -> bool {
        self.exceeds_affinity | self.exceeds_quota
    }

    /// Records one poll by a thread that waits, and gives up CPU time if other ranks need it.
    ///
    /// Ranks that outnumber their CPUs need not all be runnable, and a yield costs more than a small message. A thread
    /// therefore yields on every idle poll only while its yields let another thread run. Yielding does not save quota,
    /// so a long wait sleeps there.
    pub fn back_off(self, event_count: usize) {
        /// Idle polls between two checks of whether another thread needs the CPU.
        const POLLS_PER_CHECK: u32 = 256;
        /// Each check that finds no such thread doubles the interval, up to this factor.
        const MAX_CHECK_SHIFT: u32 = 4;
        /// The thread keeps yielding if more than one in this many yields is a context switch.
        const MAX_YIELDS_PER_SWITCH: i64 = 16;
        const POLLS_BEFORE_SLEEP: u32 = 8 * POLLS_PER_CHECK;
        const SLEEP_TIME: Duration = Duration::from_micros(30);
        thread_local! {
            static IDLE_POLLS: Cell<u32> = const { Cell::new(0) };
            static CHECK_SHIFT: Cell<u32> = const { Cell::new(0) };
            /// While the thread is yielding: its yields since the last check, and its preemption count at that check.
            static YIELDING: Cell<Option<(u32, i64)>> = const { Cell::new(None) };
        }
        let idle_polls = if event_count == 0 { IDLE_POLLS.get().wrapping_add(1) } else { 0 };
        IDLE_POLLS.set(idle_polls);
        if idle_polls == 0 {
            return;
        }
        let is_check_due = idle_polls & ((POLLS_PER_CHECK << CHECK_SHIFT.get()) - 1) == 0;
        if self.exceeds_quota && idle_polls.is_multiple_of(POLLS_PER_CHECK) && idle_polls >= POLLS_BEFORE_SLEEP {
            return thread::sleep(SLEEP_TIME);
        }
        let (yield_count, preemptions_before) = match YIELDING.get() {
            Some((yield_count, preemptions)) => (yield_count + 1, preemptions),
            None if self.exceeds_affinity && is_check_due => (1, count_preemptions()),
            None => return,
        };
        thread::yield_now();
        YIELDING.set(if YIELDING.get().is_some() && yield_count < POLLS_PER_CHECK {
            Some((yield_count, preemptions_before))
        } else {
            let preemptions = count_preemptions();
            let is_needed = (preemptions - preemptions_before) * MAX_YIELDS_PER_SWITCH > yield_count.into();
            CHECK_SHIFT.update(|shift| if is_needed { 0 } else { MAX_CHECK_SHIFT.min(shift + 1) });
            is_needed.then_some((0, preemptions))
        });
    }
}

/// Whether each mask in turn contains a CPU that no earlier one was assigned. This decides the common case in linear
/// time and without allocating, which matters because every new communicator is checked.
fn can_assign_cpus_greedily<'a>(mut masks: impl Iterator<Item = &'a [u64]>) -> bool {
    let mut free_cpus = [u64::MAX; CpuSet::MAX_CPU / 64];
    masks.all(|mask| {
        let candidates = free_cpus.iter_mut().zip(mask).find(|(free, allowed)| **free & **allowed != 0);
        candidates.map(|(free, allowed)| *free ^= (*free & allowed).isolate_lowest_one()).is_some()
    })
}

/// Whether one of the masks, or their union, contains more masks than CPUs. Launchers bind to cores, caches and
/// sockets, whose masks nest, so no other set of CPUs needs a check.
fn has_overfull_cpu_set<'a>(masks: impl Iterator<Item = &'a [u64]>) -> bool {
    let mut rank_counts: FxHashMap<&[u64], usize> = FxHashMap::default();
    let mut union = Vec::new();
    for mask in masks {
        *rank_counts.entry(mask).or_default() += 1;
        union.resize(union.len().max(mask.len()), 0);
        union.iter_mut().zip(mask).for_each(|(all, word)| *all |= word);
    }
    rank_counts.keys().copied().chain([&union[..]]).any(|cpus| {
        let is_subset = |mask: &[u64]| mask.len() <= cpus.len() && mask.iter().zip(cpus).all(|(a, b)| a & !b == 0);
        let rank_count: usize = rank_counts.iter().filter(|(mask, _)| is_subset(mask)).map(|(_, count)| count).sum();
        rank_count > cpus.iter().map(|word| word.count_ones() as usize).sum()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An affinity mask, and optionally a cgroup with its number of CPUs.
    type Rank<'a> = (&'a [u64], Option<(u64, usize)>);

    fn classify(ranks: &[Rank]) -> (bool, bool) {
        let allocations: Vec<_> = ranks
            .iter()
            .map(|&(mask, quota)| CpuAllocation {
                affinity: mask.to_vec(),
                quota: quota.map(|(cgroup, cpu_count)| Quota { cgroup, cpu_count }),
                ..CpuAllocation::default()
            })
            .collect();
        let result = Oversubscription::from_allocations(&allocations.iter().collect::<Vec<_>>());
        (result.exceeds_affinity, result.exceeds_quota)
    }

    #[test]
    fn affinity_is_exceeded_only_if_ranks_outnumber_a_set_of_cpus() {
        let exceeds = |masks: &[&[u64]]| classify(&masks.iter().map(|&mask| (mask, None)).collect::<Vec<_>>()).0;
        assert!(!exceeds(&[&[0b01], &[0b10], &[0, 0b01]]));
        assert!(!exceeds(&[&[0b11], &[0b11]]));
        assert!(!exceeds(&[&[0b11], &[0b01]]));
        assert!(!exceeds(&[&[], &[], &[0b1]]));
        assert!(exceeds(&[&[0b1], &[0b1], &[0b1110]]));
        assert!(exceeds(&[&[0b11], &[0b01], &[0b10]]));
        assert!(exceeds(&[&[0b011], &[0b110], &[0b101], &[0b011]]));
    }

    #[test]
    fn quota_is_exceeded_only_by_the_ranks_of_one_cgroup() {
        assert_eq!(classify(&[(&[0b01], Some((7, 1))), (&[0b10], Some((7, 1)))]), (false, true));
        assert_eq!(classify(&[(&[0b01], Some((7, 1))), (&[0b10], Some((8, 1)))]), (false, false));
        assert_eq!(classify(&[(&[0b01], Some((7, 2))), (&[0b10], Some((7, 2)))]), (false, false));
    }

    #[test]
    fn reading_the_allocation_keeps_the_affinity_mask() {
        let (cpu, mut mask) = (rustix::thread::sched_getcpu(), CpuSet::new());
        mask.set(cpu);
        sched_setaffinity(None, &mask).unwrap();
        assert_eq!(CpuAllocation::read().affinity[cpu / 64..], [1 << (cpu % 64)]);
        assert!(sched_getaffinity(None).unwrap() == mask);
    }
}
