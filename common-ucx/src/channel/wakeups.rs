//! When a rank wakes the progress thread of an on-node peer.

use std::time::{Duration, Instant};

use tandem_shm::Activity;

use super::Channel;
use crate::list::{Handle, List};
use crate::peer::Peer;
use crate::request::Phase;

/// The clock is read once in this many polls of a wait.
const POLLS_PER_CLOCK_READ: u32 = 128;
/// The poll of a test call counts as this many, since the program may compute between two.
const POLLS_PER_TEST: u32 = 16;
/// The time between two searches for absent peers is at least this many times the duration of one.
const CHECK_COST_FACTOR: u32 = 16;
/// A thread that a wake-up did not help is woken again at doubling intervals, up to this.
const MAX_WAKE_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Wakeups {
    weighted_poll_count: u32,
    last_clock_read: Option<Instant>,
    pub is_polled_frequently: bool,
    next_check: Option<Instant>,
}

/// What a peer that this rank waits for has last been seen to do.
#[derive(Default)]
pub(super) struct Absence {
    /// The peer's poll count, and this rank's position in the queue to it.
    snapshot: (u32, u64),
    /// Since when the snapshot is unchanged, and when the peer's thread is woken next.
    times: Option<(Instant, Instant)>,
}

impl Channel<'_> {
    #[inline(always)]
    pub(super) fn count_poll_for_wakeups(&mut self, is_spinning: bool) {
        let count = &mut self.state.wakeups.weighted_poll_count;
        *count += if is_spinning { 1 } else { POLLS_PER_TEST };
        if *count >= POLLS_PER_CLOCK_READ {
            *count = 0;
            self.read_clock();
        }
    }

    #[cold]
    fn read_clock(&mut self) {
        let (now, wakeups) = (Instant::now(), &mut self.state.wakeups);
        let delay = Duration::from_micros(self.process.settings().progress_delay.into());
        wakeups.is_polled_frequently = wakeups.last_clock_read.replace(now).is_some_and(|last| now - last < delay);
        self.wake_absent_peers(now);
    }

    /// Wakes the thread of each on-node peer that a request needs, and that has not polled for `progress_delay`.
    #[cold]
    pub(super) fn wake_absent_peers(&mut self, now: Instant) {
        let (settings, state) = (self.process.settings(), &mut *self.state);
        if !settings.progress_thread || state.wakeups.next_check.is_some_and(|next_check| now < next_check) {
            return;
        }
        let delay = Duration::from_micros(settings.progress_delay.into());
        let mut wake_if = |peer: Handle<Peer>, is_needed: &dyn Fn(&Activity) -> bool| {
            peer.check_activity(|activity| {
                let is_absent = !activity.is_waiting() && is_needed(activity);
                let snapshot = (activity.poll_count.get(), peer.connection.tail());
                let is_due = is_absent && state.links[peer.index].absence.record(snapshot, now, delay);
                is_due.then(|| activity.wake()).is_some()
            });
        };
        for send in state.slow_sends.iter().flat_map(List::iter) {
            // Only a posted receive can match, and none has matched what the peer has consumed.
            send.peer.get().inspect(|&peer| {
                let has_cells = !peer.connection.is_consumed() || send.phase.get() == Phase::Queued;
                wake_if(peer, &|activity| {
                    has_cells && (activity.open_receive_count.get() > 0 || send.awaits_cancel_reply.get())
                });
            });
        }
        state.long_receives.iter().filter_map(|receive| receive.peer.get()).for_each(|peer| wake_if(peer, &|_| true));
        state
            .service
            .service
            .iter()
            .for_each(|service| service.for_each_awaited_peer(&mut |peer| wake_if(peer, &|_| true)));
        let (is_sending, mut has_wildcard) =
            (|activity: &Activity| activity.backlog_count.get() + activity.schedule_count.get() > 0, false);
        let writers = state.watches.iter().filter_map(|watch| watch.requests.first()?.peer.get());
        writers.for_each(|peer| wake_if(peer, &is_sending));
        for handler in state.handlers.iter().flatten() {
            handler.for_each_posted(&mut |receive| match receive.peer.get() {
                Some(peer) => wake_if(peer, &is_sending),
                None => has_wildcard = true,
            });
        }
        if has_wildcard {
            let peers = state.peers.values().map(|peer| super::connect::make_handle(peer));
            peers.for_each(|peer| wake_if(peer, &|activity| activity.backlog_count.get() > 0));
        }
        state.wakeups.next_check = Some(now + (delay / 2).max(now.elapsed() * CHECK_COST_FACTOR));
    }
}

impl Absence {
    /// Returns whether the peer's thread is to be woken now.
    fn record(&mut self, snapshot: (u32, u64), now: Instant, delay: Duration) -> bool {
        match self.times.filter(|_| std::mem::replace(&mut self.snapshot, snapshot) == snapshot) {
            Some((since, next_wake)) if now >= next_wake => {
                self.times = Some((since, now + (now - since).clamp(delay.min(MAX_WAKE_INTERVAL), MAX_WAKE_INTERVAL)));
                return true;
            }
            Some(_) => {}
            None => (self.snapshot, self.times) = (snapshot, Some((now, now + delay / 2))),
        }
        false
    }
}
