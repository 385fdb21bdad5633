//! Describes the transfers and probes of a rank that keeps polling without starting or completing any.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{Channel, Envelope, Peer, PeerName, ReceiveHandler};

use super::{HANDLER_ID, get_matcher};
use crate::partitioned_state::PartitionedState;
use crate::wildcards::{ANY_SOURCE, ANY_TAG, matches};

/// With a longer time between two checks, the rank has been computing.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(3);
const MAX_SEARCHED_MESSAGE_COUNT: usize = 1000;

#[derive(Default)]
pub(crate) struct StallDetector {
    /// The latest probe that found no message since the last check.
    failed_probe: Option<(Envelope, Option<PeerName>)>,
    /// The numbers of messages sent, receives posted or partitioned transfers started, and transfers incomplete at the last check.
    counts: (u64, u64, usize),
    /// The times of the first and of the last check with these counts.
    checks: Option<(Instant, Instant)>,
    partitioned: Vec<Weak<PartitionedState>>,
}

impl StallDetector {
    pub fn add_partitioned(&mut self, state: &Arc<PartitionedState>) {
        if self.partitioned.len() == self.partitioned.capacity() {
            self.partitioned.retain(|state| state.strong_count() > 0);
            self.partitioned.reserve(self.partitioned.len());
        }
        self.partitioned.push(Arc::downgrade(state));
    }

    fn iter_partitioned(&self) -> impl Iterator<Item = Arc<PartitionedState>> {
        self.partitioned.iter().filter_map(Weak::upgrade)
    }

    #[inline(always)]
    pub fn record_probe(&mut self, pattern: Envelope, source: Option<Handle<Peer>>, has_found: bool) {
        match has_found {
            true => self.checks = None,
            false => self.failed_probe = Some((pattern, source.map(|source| source.name()))),
        }
    }
}

/// The timer of the point-to-point matcher.
pub(super) fn check_stall(channel: &mut Channel) {
    let (now, sent_count) = (Instant::now(), channel.count_sent_messages());
    let (mut incomplete_count, matcher) = (channel.list_sends(HANDLER_ID).count(), get_matcher(channel));
    matcher.for_each_posted(&mut |_| incomplete_count += 1);
    let mut start_count = matcher.next_order;
    for state in matcher.stall.iter_partitioned() {
        start_count += state.start_count.load(Relaxed);
        incomplete_count += state.count_incomplete();
    }
    let (counts, stall) = ((sent_count, start_count, incomplete_count), &mut matcher.stall);
    let is_unchanged = std::mem::replace(&mut stall.counts, counts) == counts;
    let checks = stall.checks.filter(|&(_, last)| is_unchanged && now - last < MAX_CHECK_INTERVAL);
    let probe = stall.failed_probe.take();
    stall.checks = (incomplete_count > 0 || probe.is_some()).then_some((checks.map_or(now, |checks| checks.0), now));
    let Some((first_check, _)) = checks else { return };
    let mut receives = Vec::from_iter(probe);
    matcher.for_each_posted(&mut |receive| receives.push((receive.envelope(), receive.peer().map(|peer| peer.name()))));
    let partitioned: Vec<_> = matcher.stall.iter_partitioned().filter(|state| state.count_incomplete() > 0).collect();
    for (pattern, source) in receives {
        channel.record_wait(now - first_check, |channel| describe_receive(channel, pattern, source));
    }
    let runtime = channel.process().runtime();
    partitioned.iter().for_each(|state| channel.record_wait(now - first_check, |_| state.describe_wait(runtime)));
    for (Envelope { context, tag, .. }, destination) in channel.list_sends(HANDLER_ID).collect::<Vec<_>>() {
        channel.record_wait(now - first_check, |_| {
            let (communicator, peer) = (runtime.get_communicator_label(context), runtime.get_peer_label(destination));
            format!("on {communicator} for {peer} to receive tag {tag}")
        });
    }
}

fn describe_receive(channel: &mut Channel, pattern: Envelope, source: Option<PeerName>) -> String {
    let runtime = channel.process().runtime();
    let tag = if pattern.tag == ANY_TAG { "any tag".into() } else { format!("tag {}", pattern.tag) };
    let peer = source.map_or("any rank".into(), |source| runtime.get_peer_label(source));
    let mut text = format!("on {} for {tag} from {peer}", runtime.get_communicator_label(pattern.context));
    let messages = get_matcher(channel).iter_unexpected().take(MAX_SEARCHED_MESSAGE_COUNT);
    let closest =
        messages.map(|message| (message.envelope(), message.sender().name())).min_by_key(|&(actual, sender)| {
            let is_other_tag = !matches(Envelope { context: actual.context, source: ANY_SOURCE, ..pattern }, actual);
            let differences =
                [source.is_some_and(|source| source != sender), actual.context != pattern.context, is_other_tag];
            (differences.iter().filter(|&&differs| differs).count(), differences, actual.tag.abs_diff(pattern.tag))
        });
    if let Some((actual, sender)) = closest {
        text += &format!("; {} has sent tag {}", runtime.get_peer_label(sender), actual.tag);
        if actual.context != pattern.context {
            text += &format!(" on {}", runtime.get_communicator_label(actual.context));
        }
    }
    text
}
