//! A lock that costs no atomic read-modify-write while only one thread uses it.
//!
//! The lock becomes biased to a thread that takes it many times in a row. That thread only sets a flag of its own.
//! Another thread revokes the bias with `membarrier`, which orders the first one's accesses too.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use crate::sync::{AtomicBool, AtomicU32, AtomicU64, get_thread_id};

/// The number of threads to which a lock can ever be biased. A slot's index fits in the low bits of a thread id.
const SLOT_COUNT: usize = 8;
/// The consecutive acquisitions that bias a lock. Each revocation doubles this, which bounds their share of the time.
const INITIAL_BIAS_THRESHOLD: u32 = if cfg!(test) { 1 } else { 64 };
const MAX_BIAS_THRESHOLD: u32 = 1 << 22;

static HAS_MEMBARRIER: LazyLock<bool> =
    LazyLock::new(|| membarrier_query().contains_command(MembarrierCommand::PrivateExpedited));

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// No lock becomes biased to this thread, and one that it takes returns to its previous thread at once.
pub(crate) fn become_background_thread() {
    if !IS_BACKGROUND.replace(true) {
        // This takes milliseconds, for which no lock must be held.
        _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    }
}

/// Whether this is the progress thread.
#[inline(never)]
pub fn is_background_thread() -> bool {
    IS_BACKGROUND.get()
}

/// Threads that post operations have priority over threads that poll.
pub(crate) struct Lock<T> {
    /// The id of the thread to which the lock is biased plus its slot's index, or zero.
    bias: AtomicU64,
    is_locked: AtomicBool,
    /// Whether the thread of each slot has the lock through its bias.
    is_active: [AtomicBool; SLOT_COUNT],
    waiter_count: AtomicU32,
    value: UnsafeCell<T>,
    /// Protected by `is_locked`.
    history: UnsafeCell<History>,
}

#[derive(Default)]
struct History {
    slot_threads: [u64; SLOT_COUNT],
    last_thread: u64,
    repeat_count: u32,
    revocation_count: u32,
}

// SAFETY: the lock makes access to `value` and `history` exclusive.
unsafe impl<T: Send> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// Cleared to unlock.
    flag: &'a AtomicBool,
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        let (bias, is_locked, is_active, waiter_count, history) = Default::default();
        Self { bias, is_locked, is_active, waiter_count, value: UnsafeCell::new(value), history }
    }

    /// If this thread has the lock already, this panics or deadlocks.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock_fast().unwrap_or_else(|| self.lock_slowly())
    }

    /// As [`Self::lock`], but fails if another thread has the lock without a bias, or waits for it.
    #[inline(always)]
    pub fn lock_if_uncontended(&self) -> Option<Guard<'_, T>> {
        self.try_lock_fast().or_else(|| {
            let is_free = self.waiter_count.load(Relaxed) == 0 && !self.is_locked.load(Relaxed);
            (is_free && !self.is_locked.swap(true, Acquire)).then(|| self.update_bias())
        })
    }

    /// As [`Self::lock_if_uncontended`], but also fails if a thread seems to have the lock through its bias.
    pub fn lock_if_idle(&self) -> Option<Guard<'_, T>> {
        self.is_active.iter().all(|flag| !flag.load(Relaxed)).then(|| self.lock_if_uncontended())?
    }

    /// Whether no other thread has used the lock recently.
    pub fn is_biased_to_caller(&self) -> bool {
        self.bias.load(Relaxed).wrapping_sub(get_thread_id()) < SLOT_COUNT as u64
    }

    /// Takes the lock if that needs no atomic read-modify-write.
    #[inline(always)]
    pub fn try_lock_fast(&self) -> Option<Guard<'_, T>> {
        let bias = self.bias.load(Relaxed);
        let flag = self.is_active.get(bias.wrapping_sub(get_thread_id()) as usize)?;
        assert!(!flag.load(Relaxed), "a thread does not take a lock that it has");
        flag.store(true, Relaxed);
        // The revoking thread's `membarrier` makes this a full fence.
        compiler_fence(SeqCst);
        let guard = Guard { lock: self, flag };
        (self.bias.load(Acquire) == bias).then_some(guard)
    }

    #[cold]
    fn lock_slowly(&self) -> Guard<'_, T> {
        if self.is_locked.swap(true, Acquire) {
            self.waiter_count.fetch_add(1, Relaxed);
            spin_until(|| !self.is_locked.load(Relaxed) && !self.is_locked.swap(true, Acquire));
            self.waiter_count.fetch_sub(1, Relaxed);
        }
        self.update_bias()
    }

    /// Revokes another thread's bias, or grants one to this thread, which has just set `is_locked`.
    #[inline(never)]
    fn update_bias(&self) -> Guard<'_, T> {
        // SAFETY: this thread has set `is_locked`.
        let (history, thread, bias) = (unsafe { &mut *self.history.get() }, get_thread_id(), self.bias.load(Relaxed));
        let guard = Guard { lock: self, flag: &self.is_locked };
        if bias != 0 {
            self.bias.store(0, Relaxed);
            // Registering takes milliseconds, so a program whose calls all come from one thread never does.
            membarrier(MembarrierCommand::RegisterPrivateExpedited)
                .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited))
                .expect("the kernel has reported that it supports `membarrier`");
            spin_until(|| !self.is_active[bias as usize % SLOT_COUNT].load(Acquire));
        }
        if is_background_thread() {
            return guard;
        }
        history.revocation_count +=
            u32::from(bias != 0 && INITIAL_BIAS_THRESHOLD << history.revocation_count < MAX_BIAS_THRESHOLD);
        let is_repeat = std::mem::replace(&mut history.last_thread, thread) == thread;
        history.repeat_count = if is_repeat { history.repeat_count.saturating_add(1) } else { 0 };
        if history.repeat_count >= INITIAL_BIAS_THRESHOLD << history.revocation_count
            && *HAS_MEMBARRIER
            && let Some(slot) = history.slot_threads.iter().position(|&owner| owner == thread || owner == 0)
        {
            history.slot_threads[slot] = thread;
            self.is_active[slot].store(true, Relaxed);
            self.bias.store(thread + slot as u64, Relaxed);
            return Guard { lock: self, flag: &self.is_active[slot] };
        }
        guard
    }
}

fn spin_until(mut is_done: impl FnMut() -> bool) {
    for spin_count in (1u32..).take_while(|_| !is_done()) {
        // The thread that has the lock may have been descheduled.
        if spin_count.is_multiple_of(32) { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
}

impl<T> Guard<'_, T> {
    /// Whether no other thread has used the lock recently, so that keeping it for a microsecond delays none.
    #[inline(always)]
    pub fn is_uncontended(&self) -> bool {
        !std::ptr::eq(self.flag, &self.lock.is_locked)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Release);
    }
}

#[cfg(test)]
mod tests;
