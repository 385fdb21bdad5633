//! The thread that transfers messages and resumes collectives while the program computes. `docs/overlap.md` describes it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tandem_shm::LocalActivity;

use crate::channel::{BackgroundPoll, Timer};
use crate::lock;
use crate::settings::Settings;
use crate::signal_notice::with_signals_blocked;

/// While a transfer is under way, the thread keeps polling for this long after an event.
const SPIN_TIME: Duration = Duration::from_micros(100);
/// The network is polled at intervals of this fraction of the time since its last event, up to the maximum.
const IDLE_TIME_DIVISOR: u32 = 8;
const RARE_INTERVAL_FACTOR: u32 = 16;
/// A tick only interrupts a rank that is polling, so each such tick doubles the interval, up to this factor.
const MAX_BUSY_FACTOR: u32 = 4;
const MAX_INTERVAL: Duration = Duration::from_millis(20);

/// What the thread drives.
pub(crate) trait Target: Send + 'static {
    /// Fails if one of the program's threads is using the channel. `is_wakeup` is true in the first call after a sleep.
    fn poll(&self, is_wakeup: bool) -> Option<BackgroundPoll>;
    fn slow_down_timer(&self, is_network_idle: bool);
}

/// Dropping it stops the thread.
pub(crate) struct ProgressThread {
    activity: LocalActivity,
    is_stopped: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(target: impl Target, activity: &LocalActivity, settings: &Settings) -> io::Result<Self> {
        let (is_stopped, interval) =
            (Arc::<AtomicBool>::default(), Duration::from_micros(settings.progress_interval.into()));
        let runner = Runner { target, activity: activity.clone(), is_stopped: is_stopped.clone(), interval };
        let handle =
            with_signals_blocked(|| thread::Builder::new().name("tandem-progress".into()).spawn(|| runner.run()))?;
        Ok(Self { activity: activity.clone(), is_stopped, handle: Some(handle) })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.is_stopped.store(true, Release);
        self.activity.wake();
        _ = self.handle.take().map(JoinHandle::join);
    }
}

struct Runner<T> {
    target: T,
    activity: LocalActivity,
    is_stopped: Arc<AtomicBool>,
    interval: Duration,
}

impl<T: Target> Runner<T> {
    fn run(self) {
        // A panic would leave transfers half done.
        let run = std::panic::AssertUnwindSafe(|| self.sleep_and_poll());
        std::panic::catch_unwind(run)
            .unwrap_or_else(|_| crate::abort::abort_process(format_args!("the progress thread failed")));
    }

    fn sleep_and_poll(&self) {
        let (mut seen_count, mut timeout, mut last_network_activity) = (0, None, None::<Instant>);
        let mut busy_factor = 1;
        loop {
            self.activity.sleep(seen_count, timeout);
            let has_timed_out = std::mem::replace(&mut seen_count, self.activity.wake_count()) == seen_count;
            if self.is_stopped.load(Acquire) {
                return;
            }
            lock::become_background_thread();
            let is_idle = self.poll_while_useful(&mut last_network_activity).is_some();
            busy_factor = if is_idle || !has_timed_out { 1 } else { MAX_BUSY_FACTOR.min(2 * busy_factor) };
            let long_interval =
                last_network_activity.map_or(MAX_INTERVAL, |time| MAX_INTERVAL.min(time.elapsed() / IDLE_TIME_DIVISOR));
            // Without the timeout, a loop of short requests would start and stop the timer each time.
            if is_idle && has_timed_out {
                self.target.slow_down_timer(long_interval >= self.interval.min(MAX_INTERVAL));
            }
            timeout = match Timer::read(&self.activity) {
                Timer::Off => None,
                Timer::Rare => Some(long_interval.max(self.interval * RARE_INTERVAL_FACTOR)),
                Timer::Slow => Some(long_interval.max(self.interval)),
                // The peer of a new request is likely to be ready soon.
                Timer::Fast if !has_timed_out => Some(self.interval / 4),
                Timer::Fast => Some(self.interval * busy_factor),
            };
        }
    }

    /// Returns `None` if the rank itself is polling.
    fn poll_while_useful(&self, last_network_activity: &mut Option<Instant>) -> Option<()> {
        let (initial_poll_count, mut is_wakeup, mut last_event) =
            (self.activity.poll_count.get(), true, Instant::now());
        while !self.activity.is_waiting() && self.activity.poll_count.get() == initial_poll_count {
            let (poll, now) = (self.target.poll(std::mem::take(&mut is_wakeup))?, Instant::now());
            if poll.has_network_activity {
                *last_network_activity = Some(now);
            }
            if poll.event_count > 0 {
                last_event = now;
            } else if !poll.is_streaming || now - last_event >= SPIN_TIME {
                return Some(());
            }
        }
        None
    }
}
