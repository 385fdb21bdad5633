//! Decides when a waiting rank first polls the cache line in which it expects a reply.
//!
//! A poll takes the cache line from a peer that is about to write its reply there, which doubles the latency. The first
//! poll is therefore delayed by about the time that replies have been taking, counted in spin iterations.

use std::cell::Cell;

use crate::sync::spin_fence;

/// The kind of loop that a poll is part of, and the relative duration of its iterations.
#[derive(Clone, Copy)]
pub enum Spin {
    OneConnection = 1,
    AllProgress = 4,
}

/// A miss adds one iteration to the delay and a hit subtracts this fraction of one, so one first poll in nine misses.
const STEPS_PER_ITERATION: u32 = 8;
/// Traffic counts as bidirectional after this many consecutive messages that arrived in another cell.
const BIDIRECTIONAL_COUNT: u32 = 4;

#[derive(Default)]
pub struct PollDelay {
    pub(crate) max_delay: Cell<u32>,
    steps: Cell<u32>,
    iterations_since_send: Cell<u32>,
    bidirectional_count: Cell<u32>,
    /// One bit for each of the latest replies: whether the first poll found it.
    hits: Cell<u8>,
}

impl PollDelay {
    pub fn new(max_delay: u32) -> Self {
        Self { max_delay: max_delay.min(u16::MAX.into()).into(), ..Self::default() }
    }

    /// Spins for the delay. The caller then polls, and calls [`Self::record_hit`] or [`Self::spin_after_miss`].
    #[inline(always)]
    pub fn wait(&self) {
        if self.steps.get() >= STEPS_PER_ITERATION {
            (0..self.steps.get() / STEPS_PER_ITERATION).for_each(|_| spin_fence());
        }
    }

    #[inline(always)]
    pub fn record_hit(&self) {
        self.steps.update(|steps| steps.saturating_sub(1));
    }

    /// Polls up to `poll_count` times, and adapts the delay. `is_exchange` means that the peer writes at the same time
    /// as this rank, and not in reply to it.
    #[inline(always)]
    pub fn spin_after_miss(&self, poll_count: u32, is_exchange: bool, mut is_ready: impl FnMut() -> bool) -> bool {
        let (steps, max_delay) = (self.steps.get(), self.max_delay.get());
        let miss_count = (1..poll_count + 1).inspect(|_| spin_fence()).find(|_| is_ready());
        match miss_count.unwrap_or(u32::MAX) {
            // A miss makes this rank late for the next exchange, in which the peer then misses. A short delay ends that.
            excess if is_exchange && excess < max_delay => {
                self.steps.set((steps + 2 * STEPS_PER_ITERATION).min(max_delay / 4 * STEPS_PER_ITERATION));
            }
            excess => self.adapt(false, excess),
        }
        miss_count.is_some()
    }

    /// Records a reply that was found `excess` iterations after the delay.
    #[inline(always)]
    fn adapt(&self, is_first: bool, excess: u32) {
        let (steps, max_delay) = (self.steps.get(), self.max_delay.get());
        self.steps.set(match excess {
            _ if self.is_bidirectional() => steps,
            _ if is_first => steps.saturating_sub(1),
            // A much later reply is not worth a longer delay.
            _ if excess < max_delay / 3 && steps / STEPS_PER_ITERATION < max_delay => steps + STEPS_PER_ITERATION,
            _ => steps - steps.div_ceil(8),
        });
    }

    #[inline(always)]
    pub(crate) fn record_send(&self) {
        self.iterations_since_send.set(0);
    }

    #[inline(always)]
    pub(crate) fn record_message(&self, is_reply: bool) {
        self.bidirectional_count.update(|count| if is_reply { 0 } else { BIDIRECTIONAL_COUNT.min(count + 1) });
    }

    #[inline(always)]
    pub(crate) fn is_bidirectional(&self) -> bool {
        self.bidirectional_count.get() == BIDIRECTIONAL_COUNT
    }

    /// Whether a message that the peer sent at the same time as this rank would be arriving now. True at most twice per
    /// send, because repeated prefetches take a payload's lines from the peer between its stores.
    #[inline(always)]
    pub(crate) fn expects_simultaneous_message(&self, spin: Spin) -> bool {
        let (now, second_poll) = (self.iterations_since_send.get(), Spin::AllProgress as u32);
        self.bidirectional_count.get() > 0
            && (now == 0 && matches!(spin, Spin::OneConnection) || now.wrapping_sub(second_poll) < spin as u32)
    }

    /// Calls `peek` if the delay has passed, and adapts the delay. Its argument is true if a reply is likely.
    #[inline(always)]
    pub(crate) fn poll<T>(&self, spin: Spin, peek: impl FnOnce(bool) -> Option<T>) -> Option<T> {
        let (steps, is_bidirectional) = (self.steps.get(), self.is_bidirectional());
        let now = self.iterations_since_send.replace(self.iterations_since_send.get().saturating_add(spin as u32));
        // The iterations of a general wait vary too much, and two ranks that both delay them prolong each other's delay.
        if matches!(spin, Spin::AllProgress) && !is_bidirectional {
            return peek(false);
        }
        // While both ranks send at the same time, no reply is expected in the cell.
        let delay = if is_bidirectional { self.max_delay.get() / 4 } else { steps / STEPS_PER_ITERATION };
        let excess = now.checked_sub(delay)?;
        let is_first = excess < spin as u32;
        let found = peek(is_first && !is_bidirectional && self.hits.get().count_ones() >= u8::BITS / 2)?;
        self.hits.update(|hits| hits << 1 | u8::from(is_first));
        self.adapt(is_first, excess);
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the iteration that finds a reply which arrives at iteration `arrival`, and the number of earlier polls.
    fn run_round_trip(delay: &PollDelay, arrival: u32) -> (u32, u32) {
        let mut poll_count = 0;
        delay.record_send();
        let mut peek = |iteration| {
            poll_count += 1;
            (iteration >= arrival).then_some(iteration)
        };
        let found = (0..).find_map(|iteration| delay.poll(Spin::OneConnection, |_| peek(iteration)));
        (found.unwrap(), poll_count - 1)
    }

    #[test]
    fn delay_follows_the_reply_latency_and_ends_after_slow_replies() {
        let delay = PollDelay::new(128);
        for arrival in [30, 60, 0, 9] {
            let rounds: Vec<_> = (0..700).map(|_| run_round_trip(&delay, arrival)).collect();
            assert!(rounds[600..].iter().all(|&(found, _)| found <= arrival + 1), "{rounds:?}");
            assert!(rounds[600..].iter().filter(|&&(_, miss_count)| miss_count > 0).count() < 20, "{rounds:?}");
        }
        (0..100).for_each(|_| _ = run_round_trip(&delay, 1000));
        assert_eq!(run_round_trip(&delay, 0), (0, 0));
    }
}
