//! Measures whether a peer's core shares a cache with this one.
//!
//! A virtual machine hides the topology, and ranks may move, so a rank periodically times a load of its peer's
//! counter. A line from a shared cache arrives well before one from DRAM, and a line from a separate cache does not.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::layout::Padded;
use crate::sync::spin_fence;

const BYTES_PER_SAMPLE: usize = 512 << 10;

static DRAM_LATENCY: LazyLock<Duration> = LazyLock::new(|| {
    let line = Box::new(Padded(0u8));
    select_idle_latency([(); _].map(|()| {
        evict_from_caches(&line.0);
        time_load(|| _ = black_box(*black_box(&line.0)))
    }))
});

/// Other processes' traffic can triple the median, and an interrupt between two clock readings makes a sample too short.
fn select_idle_latency(mut samples: [Duration; 63]) -> Duration {
    *samples.select_nth_unstable(2).1
}

fn evict_from_caches(byte: &u8) {
    // SAFETY: the instructions only write back and invalidate the cache line of a valid address.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => { std::arch::asm!("clflush [{}]", "mfence", in(reg) byte) }
            _ => { std::arch::asm!("dc civac, {}", "dsb sy", in(reg) byte) }
        }
    }
}

fn time_load(load: impl FnOnce()) -> Duration {
    let [_, before, start] = [(); 3].map(|()| Instant::now());
    spin_fence();
    load();
    spin_fence();
    start.elapsed().saturating_sub(start - before)
}

#[derive(Default)]
pub struct CacheLocality {
    bytes_until_sample: Cell<usize>,
    /// One bit for each of the latest samples: whether it was slow.
    slow_samples: Cell<u8>,
}

impl CacheLocality {
    #[inline(always)]
    pub fn shares_cache(&self) -> bool {
        self.slow_samples.get().count_ones() <= u8::BITS / 2
    }

    /// Counts a payload of `len` bytes, and takes a sample if one is due. `max_latency` replaces the measured limit.
    /// `reload` reads a counter that the peer advances, and returns whether it has changed since the last read.
    #[inline(always)]
    pub fn update(&self, len: usize, max_latency: Option<Duration>, reload: impl FnOnce() -> bool) {
        match self.bytes_until_sample.get().checked_sub(len) {
            Some(remaining) => self.bytes_until_sample.set(remaining),
            None => self.take_sample(max_latency, reload),
        }
    }

    #[cold]
    fn take_sample(&self, max_latency: Option<Duration>, reload: impl FnOnce() -> bool) {
        let mut has_changed = false;
        let latency = time_load(|| has_changed = reload());
        // An unchanged counter was still in this core's cache.
        if !has_changed {
            return self.bytes_until_sample.set(BYTES_PER_SAMPLE / 16);
        }
        self.record_sample(latency >= max_latency.unwrap_or_else(|| *DRAM_LATENCY * 4 / 5));
    }

    fn record_sample(&self, is_slow: bool) {
        self.slow_samples.update(|samples| samples << 1 | u8::from(is_slow));
        // A sample that contradicts the current state is repeated at once.
        self.bytes_until_sample.set(if is_slow == self.shares_cache() { 0 } else { BYTES_PER_SAMPLE });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_latency_ignores_memory_load_and_interrupts() {
        let mut nanoseconds = [350; _];
        nanoseconds[20..26].copy_from_slice(&[110, 0, 110, 110, 0, 110]);
        assert_eq!(select_idle_latency(nanoseconds.map(Duration::from_nanos)), Duration::from_nanos(110));
    }

    #[test]
    fn state_follows_the_majority_of_samples() {
        let locality = CacheLocality::default();
        let shares_cache_after = |samples: &[bool]| {
            samples.iter().for_each(|&is_slow| locality.record_sample(is_slow));
            locality.shares_cache()
        };
        assert!(shares_cache_after(&[false; 8]) && shares_cache_after(&[true, false, true]));
        assert!(!shares_cache_after(&[true; 8]) && !shares_cache_after(&[false, true, false]));
    }
}
