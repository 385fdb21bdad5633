//! Limits the memory of unexpected messages, without blocking any message that a receive matches.
//!
//! A sender without credit sends only the envelope of an eager message, and waits. Over the network every eager message
//! needs credit. On a node, only those to a receiver that has published that it is above the limit do.

use std::time::{Duration, Instant};

use super::transport::{Arrival, Control, Payload, Remainder};
use super::unexpected::get_memory_cost;
use super::{Channel, Message};
use crate::envelope::Kind;
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Outcome, Request};
use crate::{Buffer, Options};

/// The congestion level above a sixteenth of the limit. On-node senders then send only small messages eagerly.
pub(super) const PARTLY_FULL: u32 = 1;
/// The congestion level above the limit.
pub(super) const FULL: u32 = 2;
/// Enough for several of the largest eager messages, so that a sender can continue while its credit returns.
const MIN_CREDIT_BYTES: usize = 1 << 20;
const MAX_BUFFERING_COUNT: usize = 64;

#[derive(Default)]
pub(super) struct FlowControl {
    /// The credit that one sender can have. Their sum exceeds the limit in a job of many ranks.
    pub max_credit: usize,
    /// One sender's share of the limit.
    pub share_bytes: usize,
    unexpected_bytes: usize,
    level: u32,
    /// The peers that have deferred messages here or are owed credit.
    peers: Vec<Handle<Peer>>,
    /// A deferred message, the internal receive of its payload, and the receive that has matched it since.
    buffering: Vec<(Handle<Message>, Request, Option<Request>)>,
}

impl FlowControl {
    pub fn new(Options { settings, job_rank_count, .. }: &Options) -> Self {
        let share_bytes = settings.unexpected_limit.0 / job_rank_count.max(&2);
        Self { max_credit: share_bytes.max(MIN_CREDIT_BYTES), share_bytes, ..Self::default() }
    }

    pub fn is_busy(&self) -> bool {
        !self.peers.is_empty() || !self.buffering.is_empty()
    }

    pub fn limits_large_messages(&self) -> bool {
        self.level >= PARTLY_FULL
    }
}

impl Channel<'_> {
    pub(super) fn has_credit(&mut self, peer: Handle<Peer>, len: usize) -> bool {
        self.link(peer).credit >= get_memory_cost(len)
    }

    pub(super) fn use_credit(&mut self, peer: Handle<Peer>, len: usize) {
        self.link(peer).credit -= get_memory_cost(len);
    }

    pub(super) fn add_credit(&mut self, peer: Handle<Peer>, bytes: u32) {
        self.link(peer).credit = self.state.flow_control.max_credit.min(self.link(peer).credit + bytes as usize);
    }

    /// Returns the credit to send to `peer` now.
    pub(super) fn take_owed_credit(&mut self, peer: Handle<Peer>) -> u32 {
        if self.state.flow_control.level == FULL { 0 } else { std::mem::take(&mut self.link(peer).owed_credit) as u32 }
    }

    /// Records a message of `len` bytes for which `peer` has used credit.
    pub(super) fn record_used_credit(&mut self, peer: Handle<Peer>, len: usize) {
        self.link(peer).owed_credit += get_memory_cost(len);
        if self.link(peer).owed_credit >= self.state.flow_control.max_credit / 2 {
            self.schedule_flow_control(peer);
        }
    }

    pub(super) fn schedule_flow_control(&mut self, peer: Handle<Peer>) {
        if !std::mem::replace(&mut self.link(peer).needs_flow_control, true) {
            self.state.flow_control.peers.push(peer);
            self.state.has_slow_path_work = true;
        }
    }

    pub(super) fn count_unexpected_bytes(&mut self, change: isize) {
        let (state, limit) = (&mut *self.state, self.process.settings().unexpected_limit.0);
        let bytes = state.flow_control.unexpected_bytes.wrapping_add_signed(change);
        let level = u32::from(bytes > limit / 16) + u32::from(bytes > limit);
        state.flow_control.unexpected_bytes = bytes;
        if std::mem::replace(&mut state.flow_control.level, level) != level {
            state.shared_memory.local.inspect(|local| local.set_congestion(level));
        }
    }

    pub(super) fn poll_flow_control(&mut self) -> usize {
        let mut event_count = 0;
        let mut peers = std::mem::take(&mut self.state.flow_control.peers);
        peers.retain(|&peer| {
            event_count += self.unblock_sender(peer);
            let link = self.link(peer);
            link.needs_flow_control = !link.deferred.is_empty();
            link.needs_flow_control
        });
        self.state.flow_control.peers = peers;
        while let Some(index) = self.state.flow_control.buffering.iter().position(|entry| entry.1.is_complete()) {
            let (message, request, receive) = self.state.flow_control.buffering.swap_remove(index);
            self.finish_buffering(message, request);
            // SAFETY: `accept` was called with this message, and postponed its work.
            receive.inspect(|&receive| unsafe { self.accept(receive, message) });
            event_count += 1;
        }
        event_count
    }

    /// Buffers the deferred messages of `peer` and returns its credit, if this process is below the limit or may be
    /// waiting for a later message. Returns the number of messages.
    fn unblock_sender(&mut self, peer: Handle<Peer>) -> usize {
        let timeout = Duration::from_millis(self.process.settings().unexpected_timeout.into());
        let (is_full, link) = (self.state.flow_control.level == FULL, self.link(peer));
        let is_overdue = is_full
            && !link.deferred.is_empty()
            && link.blocked_since.get_or_insert_with(Instant::now).elapsed() >= timeout;
        let mut message_count = 0;
        while (is_overdue || self.state.flow_control.level < FULL)
            && self.state.flow_control.buffering.len() < MAX_BUFFERING_COUNT
            && let Some(message) = self.link(peer).deferred.pop()
        {
            self.buffer_deferred(message);
            message_count += 1;
        }
        let credit = match peer.transport.get() {
            _ if is_full && !is_overdue => 0,
            TransportKind::SharedMemory if is_overdue && message_count > 0 => MIN_CREDIT_BYTES / 4,
            _ => std::mem::take(&mut self.link(peer).owed_credit),
        };
        if credit > 0 {
            self.send_control(peer, Control::new(Kind::Credit, 0, credit as u32));
        }
        message_count
    }

    /// Receives the payload of a deferred message into its storage, which makes it an eager message.
    pub(super) fn buffer_deferred(&mut self, message: Handle<Message>) {
        let (arrival, request) = (message.arrival.get(), self.process.get_request());
        let (eager_len, remainder) = (arrival.len as u32, Remainder::Fragments);
        message.arrival.set(Arrival { kind: Kind::Eager, eager_len, remainder, ..arrival });
        self.allocate_storage(message);
        let buffer = Buffer::contiguous(message.storage_start(), arrival.len);
        // SAFETY: the request is new, and `accept` frees no message that is buffering.
        unsafe { self.prepare_receive(request, None, Default::default(), &buffer, None) };
        self.start_receive(request, &arrival, Payload::cached(&[]));
        if request.is_complete() {
            return self.finish_buffering(message, request);
        }
        message.is_buffering.set(true);
        self.state.flow_control.buffering.push((message, request, None));
    }

    fn finish_buffering(&mut self, message: Handle<Message>, request: Request) {
        message.is_buffering.set(false);
        message.has_failed.set(request.outcome() != Outcome::Delivered);
        message.stored_len.set(message.size() as u32);
        // SAFETY: the internal request is complete, and nothing else refers to it.
        unsafe { self.process.release_request(request) };
    }

    pub(super) fn accept_after_buffering(&mut self, receive: Request, message: Handle<Message>) {
        let entry = self.state.flow_control.buffering.iter_mut().find(|entry| entry.0 == message);
        entry.expect("a buffering message has an entry").2 = Some(receive);
    }
}
