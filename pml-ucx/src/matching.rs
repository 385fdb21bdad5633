//! MPI message matching. It takes constant time, or logarithmic time for a wildcard with many unexpected messages.

mod stall;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tandem_common_ucx::list::{Handle, KeyedQueue};
use tandem_common_ucx::{Channel, Envelope, HandlerId, Message, ReceiveHandler, Request, RequestSlot};

use self::stall::{StallDetector, check_stall};
use crate::wildcards::{ANY_SOURCE, ANY_TAG, ArrivalQueue, matches};

pub(crate) const HANDLER_ID: HandlerId = HandlerId::new(0);
const MAX_UNRECEIVED_COUNT: usize = 100;

/// A message that no receive matched.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnreceivedMessage {
    pub source: u32,
    pub tag: i32,
    pub bytes: usize,
}

impl UnreceivedMessage {
    fn from_message(message: Handle<Message>) -> Self {
        Self { source: message.envelope().source, tag: message.envelope().tag, bytes: message.size() }
    }
}

#[derive(Default)]
pub(crate) struct Matcher {
    /// Keyed by their pattern, wildcards included.
    posted: KeyedQueue<RequestSlot>,
    posted_wildcard_count: usize,
    next_order: u64,
    unexpected: KeyedQueue<Message>,
    /// By context, so that a wildcard or a free does not depend on the messages of other communicators.
    unexpected_by_arrival: FxHashMap<u64, ArrivalQueue>,
    discarded: Vec<UnreceivedMessage>,
    pub stall: StallDetector,
    /// Whether this is the matcher of [`HANDLER_ID`].
    is_point_to_point: bool,
}

#[inline]
fn has_wildcard(pattern: Envelope) -> bool {
    pattern.source == ANY_SOURCE || pattern.tag == ANY_TAG
}

#[inline(always)]
pub(crate) fn get_matcher<'a>(channel: &'a mut Channel) -> &'a mut Matcher {
    // SAFETY: every caller is a `Pml` or was created by one, and `Pml::attach` registered a `Matcher` under this id.
    unsafe { channel.handler(HANDLER_ID) }
}

impl Matcher {
    pub fn new(id: HandlerId) -> Self {
        Self { is_point_to_point: id == HANDLER_ID, ..Self::default() }
    }

    fn iter_unexpected(&self) -> impl Iterator<Item = Handle<Message>> {
        self.unexpected_by_arrival.values().flat_map(ArrivalQueue::iter)
    }

    /// Returns the oldest unexpected message that `pattern` matches.
    #[inline(always)]
    pub fn find_unexpected(&mut self, pattern: Envelope) -> Option<Handle<Message>> {
        if self.unexpected.is_empty() { None } else { self.look_up_unexpected(pattern) }
    }

    #[inline(never)]
    fn look_up_unexpected(&mut self, pattern: Envelope) -> Option<Handle<Message>> {
        if !has_wildcard(pattern) {
            return self.unexpected.find(pattern);
        }
        self.unexpected_by_arrival.get_mut(&pattern.context)?.find(pattern)
    }

    fn unlink(&mut self, message: Handle<Message>) {
        self.unexpected.remove(message);
        self.unexpected_by_arrival.entry(message.envelope().context).and_modify(|queue| queue.remove(message));
    }

    #[inline(never)]
    fn take_unexpected(&mut self, pattern: Envelope) -> Option<Handle<Message>> {
        self.look_up_unexpected(pattern).inspect(|&message| self.unlink(message))
    }

    /// Removes and returns the unexpected messages of a freed communicator.
    pub fn take_by_context(&mut self, context: u64) -> Vec<Handle<Message>> {
        let messages: Vec<_> =
            self.unexpected_by_arrival.remove(&context).iter().flat_map(ArrivalQueue::iter).collect();
        messages.iter().for_each(|&message| self.unexpected.remove(message));
        let remaining_capacity = MAX_UNRECEIVED_COUNT - self.discarded.len();
        self.discarded.extend(messages.iter().copied().take(remaining_capacity).map(UnreceivedMessage::from_message));
        messages
    }

    pub fn list_unreceived(&self) -> Vec<UnreceivedMessage> {
        let unexpected = self.iter_unexpected().map(UnreceivedMessage::from_message);
        self.discarded.iter().cloned().chain(unexpected).take(MAX_UNRECEIVED_COUNT).collect()
    }

    /// Returns the earliest posted receive among the four patterns that can match `envelope`.
    #[inline(never)]
    fn look_up_posted(&mut self, envelope: Envelope) -> Option<Request> {
        if self.posted_wildcard_count == 0 {
            return self.posted.find(envelope);
        }
        let Envelope { source, tag, .. } = envelope;
        [(source, tag), (ANY_SOURCE, tag), (source, ANY_TAG), (ANY_SOURCE, ANY_TAG)]
            .into_iter()
            .map(|(source, tag)| Envelope { source, tag, ..envelope })
            .filter(|&pattern| matches(pattern, envelope))
            .filter_map(|pattern| self.posted.find(pattern))
            .min_by_key(|receive| receive.order.get())
    }
}

impl ReceiveHandler for Matcher {
    #[inline(always)]
    fn find_posted(&mut self, envelope: Envelope) -> Option<Request> {
        (!self.posted.is_empty()).then_some(())?;
        let oldest = self.posted.oldest().filter(|receive| matches(receive.envelope(), envelope));
        oldest.or_else(|| self.look_up_posted(envelope))
    }

    fn enqueue_unexpected(&mut self, message: Handle<Message>) {
        self.unexpected.push(message);
        // External libraries have no wildcards, and nothing would remove the entries of their contexts.
        if self.is_point_to_point {
            self.unexpected_by_arrival.entry(message.envelope().context).or_default().push(message);
        }
    }

    #[inline(always)]
    fn match_unexpected(&mut self, pattern: Envelope) -> Option<Handle<Message>> {
        if self.unexpected.is_empty() { None } else { self.take_unexpected(pattern) }
    }

    #[inline(always)]
    fn enqueue_posted(&mut self, receive: Request) {
        receive.order.set(self.next_order);
        self.next_order += 1;
        self.posted_wildcard_count += usize::from(has_wildcard(receive.envelope()));
        self.posted.push(receive);
    }

    #[inline(always)]
    fn has_unexpected(&mut self, pattern: Envelope) -> bool {
        self.find_unexpected(pattern).is_some()
    }

    fn remove_unexpected(
        &mut self,
        envelope: Envelope,
        is_cancelled: &dyn Fn(&Message) -> bool,
    ) -> Option<Handle<Message>> {
        self.unexpected
            .find_all(envelope)
            .filter(|message| is_cancelled(message))
            .last()
            .inspect(|&message| self.unlink(message))
    }

    fn timer(&self) -> Option<fn(&mut Channel)> {
        self.is_point_to_point.then_some(check_stall)
    }

    fn for_each_posted(&self, visit: &mut dyn FnMut(Request)) {
        self.posted.iter().for_each(visit);
    }

    #[inline(always)]
    fn remove_posted(&mut self, receive: Request) {
        self.posted_wildcard_count -= usize::from(has_wildcard(receive.envelope()));
        self.posted.remove(receive);
    }
}
