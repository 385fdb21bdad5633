//! The batches that one rank writes to another, and those that it has received and not yet executed.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{Buffer, Channel, HandlerId, Message, Outcome, Peer, Request, SendOptions};

use crate::protocol::Route;

/// A writer stops while this many of its batches wait for space in the transport.
const MAX_PENDING_SENDS: usize = 2;
const MAX_POOLED_BUFFERS: usize = 8;
/// Each batch to or from device memory costs a synchronous copy.
pub(crate) const DEVICE_BATCH_BYTES: usize = 256 << 10;
/// A writer returns to its poll after this many batches.
pub(crate) const BATCHES_PER_TURN: usize = 16;

/// The size of the next part of a stream on a node. The first ones are short, so that the receiver starts early.
pub(crate) fn get_stream_len(sent_len: usize, remaining_len: usize, split_size: usize) -> usize {
    let len = (sent_len.min(remaining_len) / 4).clamp(8 << 10, 32 << 10);
    len - len % split_size
}

/// The buffers of all batches that are not being written or read.
#[derive(Default)]
pub(crate) struct Buffers {
    free: Vec<Vec<u8>>,
    /// Incomplete sends, each with its outbox's count of them.
    sends: Vec<(Request, Vec<u8>, Rc<Cell<usize>>)>,
}

impl Buffers {
    #[inline(always)]
    fn get(&mut self) -> Vec<u8> {
        self.free.pop().unwrap_or_default()
    }

    #[inline(always)]
    fn put(&mut self, mut bytes: Vec<u8>) {
        if self.free.len() < MAX_POOLED_BUFFERS && (1..=4 * DEVICE_BATCH_BYTES).contains(&bytes.capacity()) {
            bytes.clear();
            self.free.push(bytes);
        }
    }

    /// Releases the completed sends, and returns whether any are left.
    #[inline(always)]
    pub fn release_sends(&mut self, channel: &Channel) -> bool {
        while let Some(index) = self.sends.iter().position(|(request, ..)| request.is_complete()) {
            let (request, bytes, count) = self.sends.swap_remove(index);
            count.update(|count| count - 1);
            self.put(bytes);
            // SAFETY: the request is complete, and only this list referred to it.
            unsafe { channel.process().release_request(request) };
        }
        !self.sends.is_empty()
    }
}

/// The batch that is being written to one peer.
pub(crate) struct Outbox {
    pub peer: Handle<Peer>,
    route: Route,
    bytes: Vec<u8>,
    pub flags: i32,
    /// The size at which the batch is full. One command may exceed it.
    pub limit: usize,
    pending_send_count: Rc<Cell<usize>>,
}

impl Outbox {
    pub fn new(peer: Handle<Peer>, route: Route) -> Self {
        let (bytes, flags, pending_send_count) = Default::default();
        Self { peer, route, bytes, flags, limit: tandem_common_ucx::SMALL_MESSAGE_BYTES, pending_send_count }
    }

    #[inline(always)]
    pub fn has_bytes(&self) -> bool {
        !self.bytes.is_empty()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.has_bytes() && self.flags == 0
    }

    #[inline(always)]
    pub fn get_free_len(&self) -> usize {
        self.limit.saturating_sub(self.bytes.len())
    }

    #[inline(always)]
    pub fn has_pending_sends(&self) -> bool {
        self.pending_send_count.get() > 0
    }

    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.pending_send_count.get() >= MAX_PENDING_SENDS
    }

    #[inline(always)]
    pub fn open(&mut self, buffers: &mut Buffers) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = buffers.get();
        }
        &mut self.bytes
    }

    /// Appends the `len` bytes that `fill` writes.
    ///
    /// # Safety
    /// `fill` writes all bytes of its buffer.
    #[inline(always)]
    pub unsafe fn append(&mut self, len: usize, fill: impl FnOnce(&Buffer)) {
        self.bytes.reserve(len);
        fill(&Buffer::contiguous(self.bytes.spare_capacity_mut().as_mut_ptr().cast(), len));
        // SAFETY: the caller guarantees that the bytes are initialized.
        unsafe { self.bytes.set_len(self.bytes.len() + len) }
    }

    /// Sends a batch of `write_header`'s bytes and a prefix of `payload` without copying it here first, if the peer is on
    /// this node and has space. `write_header` gets the prefix's size, which is also the result.
    ///
    /// # Safety
    /// `payload` is readable host memory.
    pub unsafe fn try_send_directly(
        &mut self,
        (channel, buffers): (&mut Channel, &mut Buffers),
        (payload, max_len): (&Buffer, usize),
        flags: i32,
        write_header: impl FnOnce(&mut Vec<u8>, usize),
    ) -> Option<usize> {
        (self.is_empty() && payload.len() > max_len).then_some(())?;
        write_header(self.open(buffers), max_len);
        let key = (HandlerId::SERVICE, self.route.to_envelope(flags | crate::protocol::flags::HAS_SUCCESSOR));
        // SAFETY: the caller guarantees the payload.
        let is_sent =
            unsafe { channel.send_inline_with_header(self.peer, key, &self.bytes, &payload.slice(0..max_len)) };
        self.bytes.clear();
        is_sent.then_some(max_len)
    }

    /// Sends the batch with these additional flags. A failure of the peer is detected by the waits.
    #[inline(always)]
    pub fn send(&mut self, channel: &mut Channel, buffers: &mut Buffers, flags: i32) {
        let key = (HandlerId::SERVICE, self.route.to_envelope(std::mem::take(&mut self.flags) | flags));
        let mut bytes = std::mem::take(&mut self.bytes);
        // SAFETY: the buffer is that of `bytes`.
        if unsafe { channel.send_inline(self.peer, key, &Buffer::contiguous(bytes.as_mut_ptr(), bytes.len())) } {
            return buffers.put(bytes);
        }
        self.start_send(channel, buffers, key, bytes);
    }

    #[inline(never)]
    fn start_send(
        &mut self,
        channel: &mut Channel,
        buffers: &mut Buffers,
        key: (HandlerId, tandem_common_ucx::Envelope),
        mut bytes: Vec<u8>,
    ) {
        let (request, buffer) = (channel.process().get_request(), Buffer::contiguous(bytes.as_mut_ptr(), bytes.len()));
        // SAFETY: the request is new, and the list keeps the bytes until it is complete.
        unsafe { channel.send(request, self.peer, key, &buffer, SendOptions::default()) };
        self.limit = self.limit.max(channel.get_whole_message_limit(self.peer));
        self.pending_send_count.update(|count| count + 1);
        buffers.sends.push((request, bytes, self.pending_send_count.clone()));
        if buffers.release_sends(channel) {
            channel.request_service_poll();
        }
    }
}

/// Executes a batch, whose flags it may change. It removes what it has executed from the bytes, and returns whether the
/// batch is complete.
pub(crate) trait Execute: FnMut(&mut i32, &mut &[u8]) -> bool {}
impl<T: FnMut(&mut i32, &mut &[u8]) -> bool> Execute for T {}

/// A batch that is being received, or whose execution has stopped.
struct Batch {
    bytes: Vec<u8>,
    flags: i32,
    executed_len: usize,
    /// The request that is filling `bytes`, and the size of its message.
    receive: Option<(Request, usize)>,
}

/// The batches from one peer that could not be executed on arrival, in order.
#[derive(Default)]
pub(crate) struct Inbox {
    first: Option<Batch>,
    /// They stay unexpected messages, so that flow control limits their memory.
    later: VecDeque<Handle<Message>>,
}

impl Inbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_none() && self.later.is_empty()
    }

    pub fn enqueue(&mut self, message: Handle<Message>) {
        self.later.push_back(message);
    }

    /// Executes a batch from the transport's memory, and keeps what is left of it. Returns false if others precede it.
    #[inline(always)]
    pub fn try_consume(&mut self, mut flags: i32, mut bytes: &[u8], mut execute: impl Execute) -> bool {
        let is_next = self.is_empty();
        if is_next && !execute(&mut flags, &mut bytes) {
            self.first = Some(Batch { bytes: bytes.to_vec(), flags, executed_len: 0, receive: None });
        }
        is_next
    }

    /// Continues the oldest batch, and returns whether that is complete.
    pub fn advance(&mut self, channel: &mut Channel, mut execute: impl Execute) -> bool {
        if self.first.is_none() {
            self.first = self.later.pop_front().map(|message| Self::start_receive(channel, message));
        }
        let Some(batch) = self.first.as_mut() else { return false };
        if let Some((request, len)) = batch.receive {
            if !request.is_complete() {
                return false;
            }
            let is_delivered = request.outcome() == Outcome::Delivered;
            (batch.receive, batch.flags) = (None, if is_delivered { batch.flags } else { 0 });
            // SAFETY: the request has completed, and has written `len` bytes if it succeeded.
            unsafe {
                batch.bytes.set_len(if is_delivered { len } else { 0 });
                channel.process().release_request(request);
            }
        }
        let mut remaining = &batch.bytes[batch.executed_len..];
        let is_complete = execute(&mut batch.flags, &mut remaining);
        batch.executed_len = batch.bytes.len() - remaining.len();
        self.first.take_if(|_| is_complete).is_some()
    }

    fn start_receive(channel: &mut Channel, message: Handle<Message>) -> Batch {
        let (request, envelope, len) = (channel.process().get_request(), message.envelope(), message.size());
        let mut bytes = Vec::with_capacity(len);
        let (key, buffer) = ((HandlerId::SERVICE, envelope), Buffer::contiguous(bytes.as_mut_ptr(), len));
        // SAFETY: the request is new, the batch keeps the bytes until it completes, and the message has left the queue.
        unsafe {
            channel.prepare_receive(request, Some(message.sender()), key, &buffer, None);
            channel.accept(request, message);
        }
        Batch { bytes, flags: envelope.tag, executed_len: 0, receive: Some((request, len)) }
    }

    /// Drops the batches of a window that is being freed. Only an erroneous program or a failed peer leaves any.
    pub fn discard(self, channel: &mut Channel) {
        // SAFETY: the messages have left the queue.
        self.later.into_iter().for_each(|message| unsafe { channel.discard(message) });
        // The channel may still write to this buffer.
        std::mem::forget(self.first.filter(|batch| batch.receive.is_some()));
    }
}
