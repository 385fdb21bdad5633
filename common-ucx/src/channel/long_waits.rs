//! Prints what a rank waits for, after `wait_warning` seconds and when a signal ends it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Channel, TIMER_PERIOD};
use crate::wait_table::{Line, MAX_LINE_COUNT, PolledWait, Trigger, WaitTable, WaitTableLocation};
use crate::{PeerName, signal_notice};

/// A shorter wait is normal, and costs no allocation or system call.
const MIN_DURATION: Duration = Duration::from_millis(1500);
/// Without another timer period in this time, the rank has stopped polling.
const LINE_LIFETIME: Duration = TIMER_PERIOD.saturating_mul(2);

#[derive(Default)]
pub(super) struct LongWaits {
    /// The waits of the current timer period.
    listed: Vec<Line>,
    unlisted_count: usize,
    period_count: u64,
    /// Those of the previous period, if it had any, and when it ended.
    published: Option<(Vec<Line>, Instant)>,
    has_warned: bool,
    table_location: Option<WaitTableLocation>,
    /// Opened by the first long wait.
    table: Option<Arc<WaitTable>>,
}

impl Channel<'_> {
    /// Lets the ranks of this node that are in the same state share a line.
    pub fn share_waits(&mut self, location: WaitTableLocation) {
        self.state.long_waits.table_location = Some(location);
    }

    /// Called by a handler's timer for each of its waits. The description follows the words "has waited 5 seconds".
    pub fn record_wait(&mut self, duration: Duration, describe: impl FnOnce(&mut Self) -> String) {
        self.add_line(duration, None, describe);
    }

    /// As [`Self::record_wait`], but adds the words "for rank 2". Ranks that differ only in `peer` share a line. If the
    /// peer is unknown, it is the local process.
    pub fn record_collective_wait(&mut self, duration: Duration, peer: PeerName, describe: impl FnOnce() -> String) {
        let (name, runtime) = (self.process.name(), self.process.runtime());
        if peer.job() == name.job() {
            self.add_line(duration, (peer != name).then_some(peer.0 as u32), |_| describe());
        } else {
            self.record_wait(duration, |_| format!("{} for {}", describe(), runtime.get_peer_label(peer)));
        }
    }

    /// [`Self::record_wait`] for a wait that no handler knows of. Its loop calls this at least once in 1024 polls.
    pub fn record_polled_wait(&mut self, wait: &mut PolledWait, describe: impl FnOnce(&mut Self) -> String) {
        let period = self.state.long_waits.period_count;
        if wait.recorded_period.replace(period) != Some(period) {
            self.record_wait(wait.start.get_or_insert_with(Instant::now).elapsed(), describe);
        }
    }

    fn add_line(&mut self, duration: Duration, peer: Option<u32>, describe: impl FnOnce(&mut Self) -> String) {
        if duration < MIN_DURATION {
            return;
        }
        // The last line is for the number of unlisted waits.
        if self.state.long_waits.listed.len() < MAX_LINE_COUNT - 1 {
            let text = describe(self);
            self.state.long_waits.listed.push(Line { duration: Some(duration), text, peer });
        } else {
            self.state.long_waits.unlisted_count += 1;
        }
    }

    /// The number of messages that this process has sent.
    pub fn count_sent_messages(&self) -> u64 {
        self.state.sent.to_self + self.state.sent.shared_memory + self.state.sent.ucp
    }

    /// The description of each current long wait, and its peer if it is in a collective.
    pub fn list_long_waits(&self) -> Vec<(String, Option<u32>)> {
        let current = self.state.long_waits.published.iter().filter(|(_, time)| time.elapsed() < LINE_LIFETIME);
        let waits = current.flat_map(|(lines, _)| lines).filter(|line| line.duration.is_some());
        waits.map(|line| (line.text.clone(), line.peer)).collect()
    }

    /// Ends a timer period.
    pub(super) fn publish_waits(&mut self) {
        let (process, waits) = (self.process, &mut self.state.long_waits);
        waits.period_count += 1;
        let mut lines = std::mem::take(&mut waits.listed);
        if waits.published.take().is_none() && lines.is_empty() {
            return;
        }
        if let count @ 1.. = std::mem::take(&mut waits.unlisted_count) {
            lines.push(Line { duration: None, text: format!("{count} more incomplete transfers"), peer: None });
        }
        let timeout = Duration::from_secs(process.settings().wait_warning.into());
        let is_overdue = !timeout.is_zero() && lines.iter().any(|line| line.duration >= Some(timeout));
        waits.published = (!lines.is_empty()).then(|| (lines.clone(), Instant::now()));
        let table = waits.table.get_or_insert_with(|| {
            let shared = waits.table_location.as_ref().and_then(|location| WaitTable::open(location).ok());
            Arc::new(shared.unwrap_or_else(WaitTable::create_private))
        });
        let mut notice = table.publish(process.name().0 as u32, lines, LINE_LIFETIME);
        if is_overdue && !std::mem::replace(&mut waits.has_warned, true) {
            notice.print(Trigger::Warning, None);
        }
        let path = process.settings().wait_directory.as_ref().map(|directory| directory.join(&process.options().host));
        signal_notice::set_notice(waits.published.is_some().then_some(notice), path.as_deref());
    }
}
