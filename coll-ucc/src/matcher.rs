//! Message matching for collectives. Source and tag always match exactly; there are no wildcards.

use tandem_common_ucx::list::{Handle, KeyedQueue, List};
use tandem_common_ucx::{
    Buffer, Callback, Channel, Envelope, Message, Peer, ReceiveHandler, ReduceOnReceive, Request, RequestSlot,
    SMALL_MESSAGE_BYTES,
};

use crate::stall::{self, Call, HANDLER_ID, Stalls};

pub(crate) struct CollectiveMatcher {
    posted: KeyedQueue<RequestSlot>,
    unexpected: KeyedQueue<Message>,
    queries: List<Message>,
    stalls: Option<Box<Stalls>>,
}

impl CollectiveMatcher {
    #[inline(always)]
    pub fn get<'a>(channel: &'a mut Channel) -> &'a mut Self {
        // SAFETY: only objects that `Coll::attach` has preceded lock the channel, and none does after it is closed.
        unsafe { channel.handler(HANDLER_ID) }
    }

    #[inline(always)]
    pub fn record_call(&mut self, call: Call) {
        self.stalls.iter_mut().for_each(|stalls| stalls.record_call(call));
    }

    /// Receives a small message of exactly the buffer's length without a request, if it is available. Otherwise has no
    /// effect and returns false.
    ///
    /// # Safety
    /// `buffer` is writable, and the reduction's operand is readable.
    #[inline(always)]
    pub unsafe fn try_receive_inline(
        channel: &mut Channel,
        source: Handle<Peer>,
        envelope: Envelope,
        buffer: &Buffer,
        reduction: Option<&ReduceOnReceive>,
        is_blocking: bool,
    ) -> bool {
        let is_match = |actual, len| actual == envelope && len == buffer.len();
        // SAFETY: this handler is attached, as in `get`, and the caller guarantees the buffers.
        buffer.len() <= SMALL_MESSAGE_BYTES
            && unsafe {
                channel.try_receive_inline::<Self>(
                    Some(source),
                    (HANDLER_ID, envelope),
                    is_match,
                    buffer,
                    reduction,
                    is_blocking,
                )
            }
            .is_some()
    }

    /// # Safety
    /// As for [`Channel::prepare_receive`].
    #[inline(always)]
    pub unsafe fn post_receive(
        channel: &mut Channel,
        receive: Request,
        source: Handle<Peer>,
        envelope: Envelope,
        buffer: &Buffer,
        reduction: Option<ReduceOnReceive>,
    ) {
        // SAFETY: this handler is attached, as in `get`, and the caller guarantees the request and the buffers.
        unsafe { channel.receive::<Self>(receive, Some(source), (HANDLER_ID, envelope), buffer, reduction) }
    }

    /// Runs `access` with the stall detector, which may send on the channel.
    pub fn with_stalls(channel: &mut Channel, access: impl FnOnce(&mut Stalls, &mut Channel)) {
        let mut stalls = Self::get(channel).stalls.take().expect("the stall detector is not re-entered");
        access(&mut stalls, channel);
        Self::get(channel).stalls = Some(stalls);
    }

    fn check_stalls(channel: &mut Channel) {
        Self::with_stalls(channel, |stalls, channel| {
            stalls.incomplete.extend(channel.list_sends(HANDLER_ID));
            stalls.incomplete.extend(channel.list_watches(HANDLER_ID));
            let posted = Self::get(channel).posted.iter();
            stalls.incomplete.extend(posted.filter_map(|receive| Some((receive.envelope(), receive.peer()?.name()))));
            while let Some(query) = Self::get(channel).queries.pop() {
                stalls.handle_query(channel, query.envelope(), query.sender());
                // SAFETY: the message has been removed from the only list that it was in.
                unsafe { channel.discard(query) };
            }
            stalls.check(channel);
        });
    }
}

/// [`Channel::try_complete_posted`] for a collective's request.
///
/// # Safety
/// `request` is idle, or a collective on this channel has started it.
#[inline(never)]
pub(crate) unsafe fn try_complete_receive(
    channel: &mut Channel,
    request: Request,
    is_blocking: bool,
) -> Option<Callback> {
    // SAFETY: the matcher is attached, as in `get`, and the caller guarantees the request.
    unsafe { channel.try_complete_posted::<CollectiveMatcher>((request, HANDLER_ID), is_blocking) }
}

impl Default for CollectiveMatcher {
    fn default() -> Self {
        let (posted, unexpected, queries, stalls) = Default::default();
        Self { posted, unexpected, queries, stalls: Some(stalls) }
    }
}

impl ReceiveHandler for CollectiveMatcher {
    #[inline(always)]
    fn find_posted(&mut self, envelope: Envelope) -> Option<Request> {
        self.posted.find(envelope)
    }

    fn enqueue_unexpected(&mut self, message: Handle<Message>) {
        if stall::is_query(message.envelope()) { self.queries.push(message) } else { self.unexpected.push(message) }
    }

    #[inline(always)]
    fn match_unexpected(&mut self, envelope: Envelope) -> Option<Handle<Message>> {
        self.unexpected.take(envelope)
    }

    #[inline(always)]
    fn enqueue_posted(&mut self, receive: Request) {
        self.posted.push(receive);
    }

    #[inline(always)]
    fn has_unexpected(&mut self, envelope: Envelope) -> bool {
        self.unexpected.find(envelope).is_some()
    }

    fn for_each_posted(&self, visit: &mut dyn FnMut(Request)) {
        self.posted.iter().for_each(visit);
    }

    #[inline(always)]
    fn remove_posted(&mut self, receive: Request) {
        self.posted.remove(receive);
    }

    fn timer(&self) -> Option<fn(&mut Channel)> {
        Some(Self::check_stalls)
    }
}
