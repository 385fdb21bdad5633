//! Synchronization primitives that use no atomic read-modify-write in a single-threaded program.

use std::sync::atomic::Ordering::Relaxed;
#[cfg(not(test))]
pub(crate) use {
    dashmap::DashMap,
    std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64},
};

#[cfg(test)]
pub use self::scheduled::get_thread_id;
#[cfg(test)]
pub(crate) use self::scheduled::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, DashMap};

/// The thread pointer, which is unique among live threads and a multiple of 16. It is cheaper than a thread-local
/// variable in a shared library.
#[cfg(not(test))]
#[inline(always)]
pub fn get_thread_id() -> u64 {
    let pointer;
    // SAFETY: both instructions only read the thread pointer, as the platform's TLS ABI defines it.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => { std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(pure, nomem, nostack)) }
            _ => { std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, nomem, nostack)) }
        }
    }
    pointer
}

/// Whether several threads may be inside tandem at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threading {
    /// The caller guarantees that one thread at a time calls tandem.
    Serialized,
    Multiple,
}

/// A counter that uses a locked instruction only under [`Threading::Multiple`].
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    /// Adds `amount`, wrapping, and returns the sum.
    #[inline]
    pub fn add(&self, amount: u64, threading: Threading) -> u64 {
        if threading == Threading::Multiple {
            return self.0.fetch_add(amount, std::sync::atomic::Ordering::AcqRel).wrapping_add(amount);
        }
        let sum = self.0.load(Relaxed).wrapping_add(amount);
        self.0.store(sum, Relaxed);
        sum
    }

    #[inline]
    pub(crate) fn decrement(&self, threading: Threading) -> u64 {
        self.add(u64::MAX, threading)
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[cfg(test)]
pub(crate) mod scheduled;
