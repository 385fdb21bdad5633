//! What the progress thread does on the channel, and what it leaves to the rank.

use std::time::Instant;

use tandem_shm::Activity;

use super::shared_memory::SMALL_MESSAGE_BYTES;
use super::{Channel, PollMode, State};
use crate::float_traps::FloatMode;
use crate::list::List;
use crate::peer::TransportKind;
use crate::request::{Callback, Request, RequestSlot};
use crate::{ProgressThreadCounts, Retained, lock};

#[derive(Default)]
pub(super) struct Background {
    pub counts: ProgressThreadCounts,
    /// What the thread has left to the rank: callbacks, and reference counts that need not be atomic.
    completed: List<RequestSlot>,
    released_layouts: Vec<Retained>,
    /// That of the latest reduction to be posted.
    float_mode: FloatMode,
    /// While this is nonzero, the worker may be in use without the channel's lock.
    worker_user_count: usize,
    has_new_network_request: bool,
}

/// How often the progress thread polls the network.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Timer {
    Off,
    /// As `Slow`, with longer intervals at first.
    Rare,
    /// At intervals that grow with the time since the last network event.
    Slow,
    /// Every `progress_interval`.
    Fast,
}

impl Timer {
    pub fn read(activity: &Activity) -> Self {
        [Self::Off, Self::Rare, Self::Slow, Self::Fast][activity.timer.get() as usize]
    }
}

/// The result of one poll by the progress thread.
pub(crate) struct BackgroundPoll {
    pub event_count: usize,
    /// Whether a transfer is under way that needs this process again within microseconds.
    pub is_streaming: bool,
    /// Whether the network has had an event, or a request that needs the fast timer, since the last poll.
    pub has_network_activity: bool,
}

impl Channel<'_> {
    /// Whether this is the progress thread.
    #[inline(always)]
    pub(super) fn is_background(&self) -> bool {
        !self.state.is_uncontended() && lock::is_background_thread()
    }

    /// False on the progress thread if using the worker might need a current CUDA context, or race with another user.
    pub(super) fn may_use_worker(&self) -> bool {
        !self.is_background() || self.state.background.worker_user_count == 0 && !self.ucx_needs_cuda_context()
    }

    /// Keeps the progress thread from the worker, until a call with `is_used` false.
    pub fn set_worker_used_unlocked(&mut self, is_used: bool) {
        let count = &mut self.state.background.worker_user_count;
        *count = if is_used { *count + 1 } else { *count - 1 };
        if self.state.service.network_client_count > 0
            || self.process.events.is_active() && self.count_open_transfers() > 0
        {
            self.start_timer(Timer::Slow);
        }
    }

    #[inline(always)]
    pub(super) fn record_float_mode(&mut self) {
        if !self.is_background() {
            self.state.background.float_mode = FloatMode::read();
        }
    }

    #[inline(always)]
    pub(super) fn release_layout(&mut self, request: Request) {
        self.release_retained(request.layout.take());
    }

    /// Drops a reference to one of the runtime's layouts, whose count the progress thread must not change.
    #[inline(always)]
    pub fn release_retained(&mut self, layout: Option<Retained>) {
        if self.is_background() {
            self.state.background.released_layouts.extend(layout);
        }
    }

    /// [`Self::set_callback`] for a callback that may also run on the progress thread.
    ///
    /// # Safety
    /// As for that function. `callback` retains or releases no layout, and calls the runtime only to name peers and errors.
    #[inline]
    pub unsafe fn set_schedule_callback(&mut self, request: Request, callback: Callback) -> bool {
        // SAFETY: the caller's guarantees include those of this call.
        let is_pending = unsafe { self.set_callback(request, callback) };
        if is_pending {
            request.resumes_schedule.set(true);
            self.state.activity.schedule_count.add(1);
            self.record_float_mode();
            if self.process.events.is_active() {
                self.start_timer(Timer::Fast);
            }
        }
        is_pending
    }

    /// Makes the next progress by one of the program's threads call `callback`.
    ///
    /// # Safety
    /// The caller owns the idle `request`, and the guarantees of [`Self::set_callback`] hold.
    pub unsafe fn defer_callback(&mut self, request: Request, callback: Callback) {
        request.on_complete.set(Some(callback));
        self.state.background.completed.push(request);
        self.state.has_slow_path_work = true;
    }

    /// Lets the progress thread serve a started receive that the caller does not wait for at once.
    #[inline(always)]
    pub fn mark_receive_nonblocking(&mut self, receive: Request) {
        if self.process.events.is_active() {
            self.start_timer_for_receive(receive);
        }
    }

    #[inline(never)]
    fn start_timer_for_receive(&mut self, receive: Request) {
        // The sender of an eager message needs this process only to connect, for credit, or for a synchronous send.
        let is_eager = receive.buffer_len() <= self.process.worker().eager_limit().unwrap_or(SMALL_MESSAGE_BYTES);
        if !receive.is_complete()
            && receive.peer.get().is_none_or(|peer| peer.transport.get() == TransportKind::Network)
        {
            self.start_timer(if is_eager { Timer::Rare } else { Timer::Fast });
        }
    }

    /// No event of the network wakes the thread, since that feature of UCP restricts its choice of transports.
    pub(super) fn start_timer(&mut self, timer: Timer) {
        let State { background, activity, .. } = &mut *self.state;
        background.has_new_network_request |= timer == Timer::Fast;
        if Timer::read(activity) < timer && background.worker_user_count == 0 {
            activity.timer.set(timer as u32);
            activity.wake();
        }
    }

    /// Stops the timer if no request needs it, or else makes it slow if `is_network_idle`. Has no effect if a request is
    /// newer than the thread's last poll.
    pub(crate) fn slow_down_timer(&mut self, is_network_idle: bool) {
        let is_needed = self.count_open_transfers() + self.state.service.network_client_count > 0;
        let limit = match is_needed && self.state.background.worker_user_count == 0 {
            _ if self.state.background.has_new_network_request => return,
            true if is_network_idle => Timer::Slow,
            true => return,
            false => Timer::Off,
        };
        self.state.activity.timer.set(self.state.activity.timer.get().min(limit as u32));
    }

    /// Transfers what is available, on the progress thread. A device's copies, flow control and failures wait for the rank.
    #[cold]
    pub(crate) fn poll_in_background(&mut self) -> BackgroundPoll {
        let uses_network = self.process.events.is_active() && self.may_use_worker();
        let initial_count = self.count_open_transfers();
        self.state.background.float_mode.apply_without_traps();
        let event_count = self.poll_shared_memory(PollMode::Single) + self.poll_watches();
        let network_event_count = if uses_network { self.poll_network() } else { 0 };
        let service_poll = if self.state.service.is_busy { self.poll_service() } else { Default::default() };
        self.wake_absent_peers(Instant::now());
        self.state.has_slow_path_work = true;
        let (open_count, state) = (self.count_open_transfers(), &mut *self.state);
        state.background.counts.transfers += initial_count.saturating_sub(open_count) as u64;
        let is_remote =
            |request: Request| request.peer.get().is_some_and(|peer| peer.transport.get() == TransportKind::Network);
        let needs_copies =
            |receive: Request| is_remote(receive) || super::deliver::get_direct_target(receive).is_none();
        BackgroundPoll {
            event_count: event_count + network_event_count + service_poll.event_count,
            is_streaming: service_poll.is_streaming
                || !state.network_conditions.is_empty()
                || !state.shared_memory.backlogged_peers.is_empty()
                || state.long_receives.first().is_some_and(needs_copies)
                || state.slow_sends.iter().filter_map(List::first).any(is_remote),
            has_network_activity: std::mem::take(&mut state.background.has_new_network_request)
                || network_event_count > 0,
        }
    }

    fn count_open_transfers(&self) -> usize {
        self.state.activity.open_receive_count.get() as usize
            + self.state.slow_send_count
            + self.state.network_conditions.len()
    }

    pub(crate) fn count_wakeup(&mut self) {
        self.state.background.counts.wakeups += 1;
    }

    /// As [`Self::pop_completed`], but leaves to the rank what the progress thread may not run.
    pub(crate) fn pop_schedule_step(&mut self) -> Option<(Request, Callback)> {
        // A step may send to any peer.
        let may_resume = !self.process.events.is_active() || self.may_use_worker();
        while let Some(request) = self.state.completed.first() {
            if request.resumes_schedule.get() && may_resume {
                self.state.background.counts.schedule_steps += 1;
                return self.pop_completed();
            }
            self.state.completed.remove(request);
            self.state.background.completed.push(request);
            self.state.has_slow_path_work = true;
        }
        None
    }

    /// Does what the progress thread has left to the rank, and returns the number of completed requests.
    pub(super) fn take_over_from_thread(&mut self) -> usize {
        let state = &mut *self.state;
        state.background.released_layouts.clear();
        std::iter::from_fn(|| state.background.completed.pop()).map(|request| state.completed.push(request)).count()
    }
}
