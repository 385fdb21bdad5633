//! What a rank publishes so that a blocked peer can tell whether to do a transfer alone, or to wake its progress thread.
//!
//! All values are hints: a stale one costs time, never correctness.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::thread::futex;

use crate::file::Mapping;

/// A number that one thread at a time changes.
#[derive(Default)]
pub struct Hint(AtomicU32);

impl Hint {
    #[inline(always)]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u32) {
        self.0.store(value, Relaxed);
    }

    #[inline(always)]
    pub fn add(&self, amount: i32) {
        self.set(self.get().wrapping_add_signed(amount));
    }
}

#[derive(Default)]
pub struct Activity {
    is_waiting: Hint,
    /// Changes with each poll by one of the program's threads.
    pub poll_count: Hint,
    /// Receives that have started and not completed.
    pub open_receive_count: Hint,
    /// The peers for which cells are pending.
    pub backlog_count: Hint,
    /// Collective schedules that the progress thread could resume.
    pub schedule_count: Hint,
    /// How often the progress thread polls the network, in the caller's encoding.
    pub timer: Hint,
    /// The futex on which the progress thread sleeps.
    wake_count: AtomicU32,
}

struct Announcement<'a>(&'a Activity);

impl Activity {
    /// Makes [`Self::is_waiting`] true until the result, or that of another thread, is dropped.
    #[inline(always)]
    pub fn announce_wait(&self) -> impl Drop {
        self.is_waiting.set(1);
        Announcement(self)
    }

    /// Whether the rank polls in a call that does not return before a request has completed.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.get() != 0
    }

    pub fn wake_count(&self) -> u32 {
        self.wake_count.load(Acquire)
    }

    pub fn wake(&self) {
        self.wake_count.fetch_add(1, Release);
        _ = futex::wake(&self.wake_count, futex::Flags::empty(), 1);
    }

    /// Returns after `timeout`, when [`Self::wake_count`] differs from `seen_count`, or spuriously.
    pub fn sleep(&self, seen_count: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        _ = futex::wait(&self.wake_count, futex::Flags::empty(), seen_count, timeout.as_ref());
    }
}

impl Drop for Announcement<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_waiting.set(0);
    }
}

/// This rank's activity: in its segment, or in private memory if it has none.
#[derive(Clone)]
pub struct LocalActivity {
    activity: *const Activity,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the target has only atomics, and `_owner` keeps it alive.
unsafe impl Send for LocalActivity {}
// SAFETY: as for `Send`.
unsafe impl Sync for LocalActivity {}

impl LocalActivity {
    /// # Safety
    /// `mapping` has an [`Activity`] at `offset`.
    pub(crate) unsafe fn in_mapping(mapping: Arc<Mapping>, offset: usize) -> Self {
        Self { activity: mapping.as_ptr().wrapping_add(offset).cast(), _owner: mapping }
    }
}

impl Default for LocalActivity {
    fn default() -> Self {
        let owner = Arc::<Activity>::default();
        Self { activity: Arc::as_ptr(&owner), _owner: owner }
    }
}

impl Deref for LocalActivity {
    type Target = Activity;

    #[inline(always)]
    fn deref(&self) -> &Activity {
        // SAFETY: `_owner` keeps the target alive, and all zeroes is a valid value.
        unsafe { &*self.activity }
    }
}
