//! The interface between a segment's algorithms and the process: counters in shared memory, and errors.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use tandem_common_ucx::Error;
use tandem_datatype::prefetch;
use tandem_shm::spin_fence;

use crate::link::{ChannelLink, LocalLink};
use crate::topology::Tree;

/// The number of times that a rank yields before it drives all progress, which takes about as long as a context switch.
const YIELD_COUNT: usize = 16;

/// Returns true if `is_ready` does so after one of a few yields.
pub fn yield_until(mut is_ready: impl FnMut() -> bool) -> bool {
    (0..YIELD_COUNT).inspect(|_| std::thread::yield_now()).any(|_| is_ready())
}

/// A link whose ranks share memory. Whoever creates one guarantees that the buffers passed to it are valid.
pub trait SharedLink: LocalLink {
    /// Whether its collective is polled only once, and repeated on another link if that does not complete it.
    const IS_ATTEMPT: bool = false;

    #[inline(always)]
    fn tree<'t>(self) -> &'t Tree
    where
        Self: 't,
    {
        self.find_tree().expect("ranks that share memory have a tree")
    }

    #[inline(always)]
    fn store_counter(self, counter: &AtomicU64, value: u64) {
        counter.store(value, Release);
    }

    /// The number of times that [`Self::spin_for_counter`] polls again.
    fn get_spin_count(self) -> u32;

    /// Whether a rank that has to wait first yields its CPU a few times, without driving progress.
    fn yields_when_idle(self) -> bool {
        false
    }

    /// Returns true if `counter` soon is at least `value`. The cache lines of `next_counters` are fetched meanwhile.
    #[inline(always)]
    fn spin_for_counter<'c>(
        self,
        counter: &AtomicU64,
        value: u64,
        next_counters: impl Iterator<Item = &'c AtomicU64> + Clone,
    ) -> bool {
        let is_reached = || {
            next_counters.clone().for_each(|counter| prefetch(counter.as_ptr().cast(), 1));
            counter.load(Acquire) >= value
        };
        is_reached()
            || (0..self.get_spin_count()).inspect(|_| spin_fence()).any(|_| is_reached())
            || self.yields_when_idle() && yield_until(is_reached)
    }

    /// Completes when `counter`, which rank `writer` advances, is at least `value`.
    fn watch_counter(self, writer: usize, counter: &AtomicU64, value: u64) -> impl Future<Output = ()>;

    /// The setting that replaces the measured latency of a shared cache.
    fn get_shared_cache_latency(self) -> Option<Duration> {
        None
    }

    fn record_size_mismatch(self, source: usize, sent: usize, expected: usize);
    fn has_failed(self) -> bool;
}

impl SharedLink for ChannelLink<'_> {
    /// A blocking call first polls only its counters, as a small receive polls only its source.
    #[inline(always)]
    fn get_spin_count(self) -> u32 {
        let common_module = self.state.common_module;
        if self.state.is_blocking && common_module.may_poll_exclusively() {
            common_module.settings().spin_count
        } else {
            0
        }
    }

    #[inline(always)]
    fn yields_when_idle(self) -> bool {
        self.state.is_blocking && self.state.common_module.may_yield_exclusively()
    }

    #[inline(always)]
    fn watch_counter(self, writer: usize, counter: &AtomicU64, value: u64) -> impl Future<Output = ()> {
        // SAFETY: the future borrows the counter. One call at a time waits for a peer's counter of a lane, and calls
        // wait for their turn in order.
        unsafe { self.start_watch(writer, counter, value) }
    }

    #[inline(always)]
    fn get_shared_cache_latency(self) -> Option<Duration> {
        self.state.common_module.settings().get_shared_cache_latency()
    }

    fn record_size_mismatch(self, source: usize, sent: usize, expected: usize) {
        self.state.record_error(Error::SizeMismatch { rank: source as u32, sent, expected });
    }

    #[inline(always)]
    fn has_failed(self) -> bool {
        self.state.has_failed()
    }
}
