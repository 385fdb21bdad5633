//! The origin's side for one target: writes commands, and stores the replies.

use std::collections::VecDeque;

use tandem_common_ucx::{Buffer, Callback, Channel, RemoteKey, Request, Retained};

use crate::action::Action;
use crate::control::LockKind;
use crate::error::Error;
use crate::protocol::{Command, CommandKind, LAYOUT_SLOT_COUNT, Reply, flags, take_bytes};
use crate::queues::{BATCHES_PER_TURN, Buffers, Inbox, Outbox, get_stream_len};

/// How a request-based operation reports that it is complete at the origin.
#[derive(Clone, Copy)]
pub struct Completion {
    /// It is idle, and reads as delivered. A failed RDMA transfer leaves its error there.
    pub request: Request,
    pub callback: Callback,
    /// Set before the callback if the operation has failed otherwise.
    pub error: *mut Option<Error>,
}

/// The part of a result that has not arrived.
struct PendingResult {
    buffer: Buffer,
    layout: Option<Retained>,
    completion: Option<Completion>,
}

#[derive(Default)]
pub(crate) enum KeyState {
    #[default]
    Unknown,
    /// Also while the request for it is unanswered.
    Unavailable,
    Packed(Vec<u8>),
    Unpacked(RemoteKey),
}

/// What the replies of a target change.
#[derive(Default)]
pub(crate) struct Replies {
    /// In the order of their commands.
    pending_results: VecDeque<PendingResult>,
    /// Results whose layout or callback the next poll passes to the channel.
    finished_results: Vec<PendingResult>,
    pub result_count: u64,
    pub ack_count: u64,
    post_count: u32,
    pub is_rejected: bool,
    pub key: KeyState,
}

pub(crate) struct Origin {
    pub rank: usize,
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub replies: Replies,
    pub requested_ack_count: u64,
    /// Whether a command has been written since the last request for an acknowledgment.
    pub has_new_commands: bool,
    /// If the target's lock is requested or held: the number of the acknowledgment that confirms it.
    pub lock_ack: Option<u64>,
    /// Whether this rank waits for the target's lock in shared memory.
    pub awaits_lock_release: bool,
    /// Whether the target replied at once to the latest flush.
    pub is_responsive: bool,
    /// The RDMA transfers that have been started, and that are known to be complete.
    pub rdma_count: u64,
    pub flushed_rdma_count: u64,
    /// The ids of the layouts in the target's slots, and the number that have been sent.
    layout_ids: Vec<u64>,
    pub sent_layout_count: usize,
    /// Whether it is in its window's list of those that a flush visits, and in the service's list of those to poll.
    pub is_active: bool,
    pub is_busy: bool,
}

/// An operation whose commands are being written.
pub(crate) struct Transfer<'a> {
    pub action: Action<'a>,
    /// The operand, the target with offsets as addresses, and the result.
    pub buffers: [&'a Buffer; 3],
    /// The range of packed bytes that is left. An update may cover less than the target.
    pub range: std::ops::Range<usize>,
    pub completion: Option<Completion>,
}

impl Origin {
    pub fn new(rank: usize, outbox: Outbox) -> Self {
        let (inbox, replies, requested_ack_count, has_new_commands, lock_ack, rdma_count) = Default::default();
        let (flushed_rdma_count, layout_ids, sent_layout_count, is_active, is_busy, is_responsive) = Default::default();
        Self {
            rank,
            outbox,
            inbox,
            replies,
            requested_ack_count,
            has_new_commands,
            lock_ack,
            awaits_lock_release: false,
            rdma_count,
            flushed_rdma_count,
            layout_ids,
            sent_layout_count,
            is_active,
            is_busy,
            is_responsive,
        }
    }

    /// The value of `replies.result_count` when the results of all commands so far have arrived.
    #[inline(always)]
    pub fn count_requested_results(&self) -> u64 {
        self.replies.result_count + self.replies.pending_results.len() as u64
    }

    /// Whether the target may have to execute a batch that has been sent.
    pub fn awaits_target(&self) -> bool {
        self.outbox.has_pending_sends()
            || self.awaits_lock_release
            || self.replies.ack_count < self.requested_ack_count
            || !self.replies.pending_results.is_empty() && self.outbox.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !(self.has_new_commands || self.awaits_target() || self.replies.is_rejected)
            && self.outbox.is_empty()
            && self.rdma_count == self.flushed_rdma_count
    }

    /// Makes the next batch take the target's lock, unless an earlier one has.
    #[inline(always)]
    pub fn request_lock(&mut self, kind: LockKind) {
        if self.lock_ack.is_none() {
            self.lock_ack = Some(self.requested_ack_count + 1);
            self.outbox.flags |= flags::ACK;
            self.outbox.flags |= if kind == LockKind::Shared { flags::LOCK_SHARED } else { flags::LOCK_EXCLUSIVE };
        }
    }

    #[inline(always)]
    pub fn awaits_lock(&self) -> bool {
        self.lock_ack.is_some_and(|ack| self.replies.ack_count < ack)
    }

    #[inline(always)]
    pub fn send(&mut self, channel: &mut Channel, buffers: &mut Buffers, flags: i32) {
        if (self.outbox.flags | flags) & flags::ACK != 0 {
            (self.requested_ack_count, self.has_new_commands) = (self.requested_ack_count + 1, false);
        }
        self.outbox.send(channel, buffers, flags);
    }

    /// Writes the next commands of `transfer`, and returns whether all are written. Only full batches are sent.
    ///
    /// # Safety
    /// The operand is readable host memory. The result is writable host memory until its replies have arrived.
    #[inline(always)]
    pub unsafe fn write(&mut self, channel: &mut Channel, buffers: &mut Buffers, transfer: &mut Transfer) -> bool {
        let (action, [operand, target, result]) = (transfer.action, transfer.buffers);
        for _ in 0..BATCHES_PER_TURN {
            let std::ops::Range { start, end } = transfer.range;
            let required_len = action.get_operand_len(end - start) + Command::MAX_BYTES;
            if required_len > self.outbox.get_free_len() && self.outbox.has_bytes() {
                // A target that waits for the lock would have to store every further batch.
                if self.outbox.is_backlogged() || self.awaits_lock() && self.outbox.flags & flags::ACK == 0 {
                    return false;
                }
                self.send(channel, buffers, flags::HAS_SUCCESSOR);
            }
            let (kind, code) = match action {
                Action::Put => (CommandKind::Put, 0),
                Action::Get => (CommandKind::Get, 0),
                Action::AtomicGet { element_size } => (CommandKind::AtomicGet, element_size),
                Action::Replace { element_size } => (CommandKind::Replace, element_size),
                Action::Reduce { code, .. } => (CommandKind::Reduce, code),
                Action::CompareAndSwap => (CommandKind::CompareAndSwap, 0),
            };
            let layout_slot = target.layout().map(|layout| self.find_layout_slot(buffers, &layout));
            let (address, has_result) = (target.base_and_offset().0.addr(), !result.is_empty());
            let make_command = |len| Command {
                kind,
                has_result,
                layout_slot,
                code,
                address,
                total_len: target.len(),
                offset: start,
                len,
            };
            if required_len > self.outbox.limit && !has_result && !self.awaits_lock() {
                let payload = (&operand.slice(start..end), get_stream_len(start, end - start, action.get_split_size()));
                let write_header = |bytes: &mut _, len| make_command(len).encode(bytes);
                // SAFETY: the caller guarantees the operand.
                let sent_len = unsafe { self.outbox.try_send_directly((channel, buffers), payload, 0, write_header) };
                if let Some(len) = sent_len {
                    (transfer.range.start, self.has_new_commands) = (start + len, true);
                    continue;
                }
            }
            let max_len = self.outbox.limit - Command::MAX_BYTES;
            let len = if required_len <= self.outbox.limit {
                end - start
            } else {
                max_len - max_len % action.get_split_size()
            };
            make_command(len).encode(self.outbox.open(buffers));
            let operand_len = action.get_operand_len(len);
            // SAFETY: the caller guarantees the operand, of which this is a range.
            unsafe {
                self.outbox.append(operand_len, |payload| {
                    (operand_len > 0).then(|| operand.pack(start, payload.base_and_offset().0, operand_len));
                });
            }
            (transfer.range.start, self.has_new_commands) = (start + len, true);
            if has_result {
                let (buffer, layout) = (result.slice(start..start + len), result.retain(channel.process().threading()));
                let completion = transfer.completion.filter(|_| transfer.range.is_empty());
                self.replies.pending_results.push_back(PendingResult { buffer, layout, completion });
            }
            if transfer.range.is_empty() {
                return true;
            }
        }
        false
    }

    /// Returns the target's slot for `layout`, and defines it there if it is not cached.
    #[inline(never)]
    fn find_layout_slot(&mut self, buffers: &mut Buffers, layout: &tandem_common_ucx::CompiledDatatype) -> u8 {
        if let Some(slot) = self.layout_ids.iter().position(|&id| id == layout.id()) {
            return slot as u8;
        }
        let (slot, mut plan) = (self.sent_layout_count % LAYOUT_SLOT_COUNT, Vec::new());
        self.sent_layout_count += 1;
        self.layout_ids.resize(self.layout_ids.len().max(slot + 1), 0);
        self.layout_ids[slot] = layout.id();
        layout.plan().encode(&mut plan);
        let (kind, layout_slot, len) = (CommandKind::DefineLayout, Some(slot as u8), plan.len());
        Command { kind, has_result: false, layout_slot, code: 0, address: 0, total_len: len, offset: 0, len }
            .encode(self.outbox.open(buffers));
        self.outbox.open(buffers).append(&mut plan);
        slot as u8
    }

    #[inline(always)]
    pub fn try_consume(&mut self, flags: i32, bytes: &[u8]) -> bool {
        self.inbox.try_consume(flags, bytes, |flags, bytes| self.replies.store(self.rank, *flags, bytes))
    }

    #[inline(always)]
    pub fn needs_poll(&self) -> bool {
        !self.inbox.is_empty() || !self.replies.finished_results.is_empty()
    }

    /// Stores the waiting replies and reports the completed operations. Returns the number of events.
    pub fn poll(&mut self, channel: &mut Channel) -> usize {
        let mut event_count = self.replies.finished_results.len();
        while channel.may_contact(self.outbox.peer)
            && self.inbox.advance(channel, |flags, bytes| self.replies.store(self.rank, *flags, bytes))
        {
            event_count += 1;
        }
        for PendingResult { layout, completion, .. } in self.replies.finished_results.drain(..) {
            channel.release_retained(layout);
            // SAFETY: the creator of the completion guarantees its request and callback.
            completion.inspect(|completion| unsafe { channel.defer_callback(completion.request, completion.callback) });
        }
        self.is_busy = self.needs_poll();
        event_count
    }

    /// Completes the pending results with an error, if the target has failed.
    pub fn fail_results(&mut self, channel: &mut Channel) {
        while !self.replies.pending_results.is_empty()
            && let Some(error) = channel.find_failure(std::iter::once(self.outbox.peer.name()))
        {
            self.replies.finish_result(Some(error.into()));
            self.poll(channel);
        }
    }
}

impl Replies {
    #[inline(always)]
    fn store(&mut self, rank: usize, flags: i32, bytes: &mut &[u8]) -> bool {
        while !bytes.is_empty() {
            match Reply::decode(bytes) {
                Reply::Data(len) => {
                    let buffer = &mut self.pending_results.front_mut().expect("a reply has a command").buffer;
                    assert!(len <= buffer.len(), "a reply has at most the bytes of its command");
                    // SAFETY: the caller of `write` keeps the result valid, and the batch has `len` more bytes.
                    unsafe { buffer.unpack(0, take_bytes(bytes, len).as_ptr(), len) };
                    *buffer = buffer.slice(len..buffer.len());
                    if buffer.is_empty() {
                        self.finish_result(None);
                    }
                }
                Reply::Rejected => self.finish_result(Some(Error::Unattached { rank })),
                Reply::Key(len) => self.key = KeyState::Packed(take_bytes(bytes, len).to_vec()),
            }
        }
        self.ack_count += u64::from(flags & flags::ACK != 0);
        self.post_count += u32::from(flags & flags::POST != 0);
        self.is_rejected |= flags & flags::REJECTED != 0;
        true
    }

    /// Consumes one of the target's posts, and returns whether there was one.
    pub fn take_post(&mut self) -> bool {
        self.post_count.checked_sub(1).map(|remaining| self.post_count = remaining).is_some()
    }

    #[inline(always)]
    fn finish_result(&mut self, error: Option<Error>) {
        let result = self.pending_results.pop_front().expect("a reply has a command");
        self.result_count += 1;
        match result.completion {
            // SAFETY: the creator of the completion keeps the error's storage valid until the callback.
            Some(completion) => unsafe { *completion.error = error },
            None => self.is_rejected |= error.is_some(),
        }
        if result.layout.is_some() || result.completion.is_some() {
            self.finished_results.push(result);
        }
    }
}
