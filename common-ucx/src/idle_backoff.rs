//! Lets a long wait sleep while other processes compete for its core.
//!
//! Ranks that share their cores and only spin may be scheduled alternately, and then each message takes a time
//! slice. The scheduler prioritizes a rank that has slept, so it runs at the same time as its peer.

use std::cell::Cell;
use std::time::{Duration, Instant};

const POLLS_PER_CLOCK_CHECK: u32 = 128;
/// Must exceed `SLEEP_TIME` plus the wake-up latency, or two ranks would repeatedly make each other sleep.
const SPIN_TIME: Duration = Duration::from_micros(200);
const SLEEP_TIME: Duration = Duration::from_micros(30);
/// A core counts as shared if other threads used 3/8 of a period of at least this length. A busy process uses half, and
/// a launcher that forwards output up to a quarter.
const SAMPLE_PERIOD: Duration = Duration::from_millis(30);
/// How long a core is assumed to stay shared. A thread that sleeps is not preempted, so it must spin to check again.
const SHARED_STATE_LIFETIME: Duration = Duration::from_secs(1);
/// A loop whose idle polls take longer than this between two clock checks is computing, not waiting.
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// Counts the consecutive idle polls of one wait.
#[derive(Clone, Copy, Default)]
pub(crate) struct IdleBackoff {
    polls: u32,
    /// The first and the latest clock check.
    checks: Option<(Instant, Instant)>,
}

impl IdleBackoff {
    /// Records one poll of a waiting thread, and sleeps if it has been idle for long on a shared core.
    #[inline(always)]
    pub fn record_poll(&mut self, events: usize) {
        self.polls = if events == 0 { self.polls.wrapping_add(1) } else { 0 };
        if events == 0 && self.polls.is_multiple_of(POLLS_PER_CLOCK_CHECK) {
            self.sleep_if_core_is_shared();
        }
    }

    /// [`Self::record_poll`] for a loop in the program or the runtime, which may be doing other work between its polls.
    #[inline]
    pub fn record_outer_poll(events: usize) {
        thread_local!(static STATE: Cell<IdleBackoff> = const { Cell::new(IdleBackoff { polls: 0, checks: None }) });
        // SAFETY: only this thread accesses the value, and `record_poll` does not re-enter.
        STATE.with(|state| unsafe { &mut *state.as_ptr() }.record_poll(events));
    }

    #[cold]
    fn sleep_if_core_is_shared(&mut self) {
        let now = Instant::now();
        let is_continuous =
            |&(_, latest): &(_, Instant)| self.polls != POLLS_PER_CLOCK_CHECK && now - latest < MAX_CHECK_INTERVAL;
        let first = self.checks.filter(is_continuous).map_or(now, |(first, _)| first);
        self.checks = Some((first, now));
        if now - first > SPIN_TIME && is_core_shared(now) {
            std::thread::sleep(SLEEP_TIME);
        }
    }
}

/// A thread's CPU time and context switch counts.
#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    cpu_time: Duration,
    sleep_count: i64,
    preemptions: i64,
}

impl Usage {
    fn read(at: Instant) -> Self {
        // SAFETY: all zeroes is a `rusage`, which the call fills.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        let micros = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
        let cpu_time = Duration::from_micros((micros[0] + micros[1]) as u64);
        Self { at, cpu_time, sleep_count: usage.ru_nvcsw, preemptions: usage.ru_nivcsw }
    }

    /// Ignores periods in which the thread slept, and isolated preemptions such as those by a daemon.
    fn was_starved_since(self, earlier: Self) -> bool {
        self.sleep_count == earlier.sleep_count
            && self.preemptions - earlier.preemptions > 2
            && self.cpu_time.saturating_sub(earlier.cpu_time) < (self.at - earlier.at) * 5 / 8
    }
}

/// Returns this thread's number of involuntary context switches, which includes yields that let another thread run.
pub(crate) fn count_preemptions() -> i64 {
    Usage::read(Instant::now()).preemptions
}

fn is_core_shared(now: Instant) -> bool {
    thread_local!(static LAST: Cell<Option<(Usage, bool)>> = const { Cell::new(None) });
    match LAST.get() {
        Some((usage, shared)) if now - usage.at < if shared { SHARED_STATE_LIFETIME } else { SAMPLE_PERIOD } => shared,
        last => {
            let usage = Usage::read(now);
            let shared = last.is_some_and(|(earlier, _)| usage.was_starved_since(earlier));
            LAST.set(Some((usage, shared)));
            shared
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_lost_to_repeated_preemption_makes_a_core_shared() {
        let earlier = Usage { at: Instant::now(), cpu_time: Duration::ZERO, sleep_count: 0, preemptions: 0 };
        let is_starved = |percent, sleep_count, preemptions| {
            let later = Usage {
                at: earlier.at + SAMPLE_PERIOD,
                cpu_time: SAMPLE_PERIOD * percent / 100,
                sleep_count,
                preemptions,
            };
            later.was_starved_since(earlier)
        };
        assert!(is_starved(50, 0, 5));
        assert!(!is_starved(70, 0, 5) && !is_starved(50, 1, 5) && !is_starved(50, 0, 1));
    }
}
