//! The locks and epoch counters of one rank's part of a window. They are in shared memory if the window is.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// Each kind is its increment of a lock's counters.
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub enum LockKind {
    Exclusive = 1,
    Shared = 1 << 32,
}

/// A position in the queue for the lock.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub kind: LockKind,
    earlier_requests: u64,
}

/// What the rest of a cache line holds.
pub(crate) const POST_BIT_COUNT: u16 = 320;

#[derive(Default)]
#[repr(align(64))]
struct CacheLine<T>(T);

#[derive(Default)]
struct SynchronizationCounters {
    /// The requests and the releases of `MPI_Win_lock`, which is granted in the order of the requests.
    lock_requests: AtomicU64,
    lock_releases: AtomicU64,
    /// One bit for each target that has called `MPI_Win_post` for this rank. It cannot do so again before this rank starts.
    posts: [AtomicU64; POST_BIT_COUNT as usize / 64],
    /// The origins that have called `MPI_Win_complete` in this rank's exposure epoch.
    completed_count: AtomicUsize,
}

/// All zeroes is the unlocked state.
#[derive(Default)]
pub(crate) struct Control {
    counters: CacheLine<SynchronizationCounters>,
    /// Makes accumulate operations atomic. Its holder waits for nothing.
    is_updating: CacheLine<AtomicBool>,
}

const _: () = assert!(size_of::<Control>() * u128::BITS as usize <= tandem_shm::SHARED_AREA_BYTES);

impl Control {
    /// The control block in one of the 128 slots of a segment's shared area.
    pub fn find_in_area(area: *mut u8, slot: u8) -> *const Self {
        area.cast::<Self>().wrapping_add(slot.into())
    }

    /// The slot's previous window may have been freed before the command that unlocks it arrived.
    pub fn reset(&self) {
        let SynchronizationCounters { lock_requests, lock_releases, posts, completed_count } = &self.counters.0;
        [lock_requests, lock_releases].into_iter().chain(posts).for_each(|word| word.store(0, Relaxed));
        completed_count.store(0, Relaxed);
    }

    #[inline]
    pub fn request_lock(&self, kind: LockKind) -> Ticket {
        Ticket { kind, earlier_requests: self.counters.0.lock_requests.fetch_add(kind as u64, Relaxed) }
    }

    /// A shared lock waits only for the earlier exclusive ones, which the low half counts.
    #[inline]
    pub fn is_granted(&self, Ticket { kind, earlier_requests }: Ticket) -> bool {
        let releases = self.counters.0.lock_releases.load(Acquire);
        releases == earlier_requests || kind == LockKind::Shared && releases as u32 == earlier_requests as u32
    }

    #[inline]
    pub fn unlock(&self, kind: LockKind) {
        self.counters.0.lock_releases.fetch_add(kind as u64, Release);
    }

    fn locate_post(&self, post_bit: u16) -> (&AtomicU64, u64) {
        (&self.counters.0.posts[usize::from(post_bit / 64)], 1 << (post_bit % 64))
    }

    pub fn record_post(&self, post_bit: u16) {
        let (word, bit) = self.locate_post(post_bit);
        word.fetch_or(bit, Release);
    }

    /// Consumes the post of the target with `post_bit`, and returns whether there was one.
    #[inline]
    pub fn take_post(&self, post_bit: u16) -> bool {
        let (word, bit) = self.locate_post(post_bit);
        word.load(Relaxed) & bit != 0 && word.fetch_and(!bit, Acquire) & bit != 0
    }

    pub fn record_completion(&self) {
        self.counters.0.completed_count.fetch_add(1, Release);
    }

    /// Consumes the completions of `origin_count` origins, and returns whether there were that many.
    #[inline]
    pub fn take_completions(&self, origin_count: usize) -> bool {
        self.counters.0.completed_count.try_update(Acquire, Relaxed, |count| count.checked_sub(origin_count)).is_ok()
    }

    #[inline(always)]
    pub fn run_atomically(&self, update: impl FnOnce()) {
        if self.is_updating.0.swap(true, Acquire) {
            self.acquire_contended();
        }
        update();
        self.is_updating.0.store(false, Release);
    }

    #[cold]
    fn acquire_contended(&self) {
        let is_taken = |_: &u32| self.is_updating.0.load(Relaxed) || self.is_updating.0.swap(true, Acquire);
        for spin_count in (1..=u32::MAX).cycle().take_while(is_taken) {
            // The holder may have been descheduled.
            if spin_count.is_multiple_of(256) { std::thread::yield_now() } else { std::hint::spin_loop() }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::LockKind::{Exclusive, Shared};
    use super::*;

    #[test]
    fn each_post_is_taken_once_and_only_for_its_target() {
        let (control, posted) = (Control::default(), [0, 63, 64, 256, POST_BIT_COUNT - 1]);
        posted.into_iter().for_each(|post_bit| control.record_post(post_bit));
        let take_all = || (0..POST_BIT_COUNT).filter(|&post_bit| control.take_post(post_bit)).collect::<Vec<_>>();
        assert_eq!([take_all(), take_all()], [posted.to_vec(), Vec::new()]);
    }

    #[test]
    fn locks_are_granted_in_order_while_the_counters_wrap() {
        for start in [0, u64::from(u32::MAX), u64::MAX] {
            let counters = SynchronizationCounters {
                lock_requests: start.into(),
                lock_releases: start.into(),
                ..SynchronizationCounters::default()
            };
            let control = Control { counters: CacheLine(counters), ..Control::default() };
            let tickets = [Shared, Shared, Exclusive, Shared, Exclusive].map(|kind| control.request_lock(kind));
            let granted_counts = [0, 1, 2, 3, 4].map(|first| {
                let count = tickets[first..].iter().filter(|&&ticket| control.is_granted(ticket)).count();
                assert!(control.is_granted(tickets[first]));
                control.unlock(tickets[first].kind);
                count
            });
            assert_eq!(granted_counts, [2, 1, 1, 1, 1]);
        }
    }
}
