//! Reads the FIFO and the fastboxes.

use tandem_shm::{LocalSegment, Received, Spin, spin_fence};

use super::{BYTES_PER_TURN, DEVICE_ADDRESS, SINGLE_FRAGMENT, SMALL_MESSAGE_BYTES, decode_key, starts_message};
use crate::channel::deliver::{set_match, store, store_in_request};
use crate::channel::transport::{Arrival, Control, Packed, Payload, Remainder};
use crate::channel::{Channel, Message, PollMode, ReceiveHandler};
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Callback, Phase, Request};
use crate::{Buffer, PeerName, ReduceOnReceive};

const CELLS_PER_TURN: usize = 64;
/// Every other queue and transport is polled after this many receives that polled only their source, so that no stream
/// of messages starves another.
const RECEIVES_PER_SCAN: u8 = u8::MAX;
const SPINNING_POLLS_PER_SCAN: u8 = 8;
/// The start of a probed payload arrives in the cache while the program prepares its receive.
const MAX_PREFETCHED_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum ProbeMode {
    Single,
    /// If the probe fails, the caller polls the channel next.
    BeforePoll,
    /// The probe waits about a microsecond for its source.
    Spinning,
}

/// A queue in which the cells of one peer arrive.
#[derive(Clone, Copy)]
struct Source {
    local: Handle<LocalSegment>,
    /// `None` for the FIFO.
    fastbox_peer: Option<Handle<Peer>>,
}

impl Source {
    /// # Safety
    /// The result is not used after the next [`Self::consume`].
    #[inline(always)]
    unsafe fn peek(&self, spin: Option<Spin>) -> Option<Received<'_>> {
        // SAFETY: a source is created only for an open fastbox, and the caller limits the use of the result.
        unsafe {
            match &self.fastbox_peer {
                Some(peer) => peer.connection.peek(spin),
                None => self.local.peek(),
            }
        }
    }

    /// # Safety
    /// [`Self::peek`] has returned `cell`.
    #[inline(always)]
    unsafe fn consume(&self, cell: Received) {
        // SAFETY: the caller guarantees that the cell is this queue's next.
        unsafe {
            match self.fastbox_peer {
                Some(peer) => {
                    starts_message(cell.header().bytes[0]).then(|| peer.connection.record_message(cell));
                    peer.connection.consume(cell);
                }
                None => self.local.consume(),
            }
        }
    }
}

/// # Safety
/// `sender` sent `cell`, and its transport is shared memory unless the cell is inline.
#[inline(always)]
unsafe fn get_payload<'a>(sender: Handle<Peer>, cell: Received<'a>) -> Payload<'a> {
    // SAFETY: that transport implies an attached connection.
    let bytes = unsafe { sender.connection.get_payload(cell) };
    Payload { bytes, is_cached: cell.is_inline() || cell.shares_cache() }
}

impl Channel<'_> {
    /// The peer whose fastbox a receive from `source` polls by itself. For a wildcard, that is the likely next sender.
    #[inline(always)]
    fn select_polled_peer(&mut self, source: Option<Handle<Peer>>) -> Option<Handle<Peer>> {
        let state = &self.state.shared_memory;
        let peer = match source {
            Some(peer) => peer,
            None => {
                std::hint::cold_path();
                state.recent_sender.filter(|_| state.recent_sender_count > 1)?
            }
        };
        let has_fastbox = peer.connection.has_inbound_fastbox() && peer.transport.get() == TransportKind::SharedMemory;
        (has_fastbox && (state.receives_since_scan < RECEIVES_PER_SCAN || self.poll_other_peers(peer) == 0))
            .then_some(peer)
    }

    /// Returns the next cell of `peer`. If `may_spin`, waits about a microsecond for it.
    ///
    /// # Safety
    /// The peer's fastbox is open, and the result is not used after it is consumed.
    #[inline(always)]
    unsafe fn await_cell<'p>(&self, peer: &'p Peer, may_spin: impl FnOnce() -> bool) -> Option<Received<'p>> {
        // SAFETY: the caller's guarantees are those of both calls.
        unsafe {
            // The cells of a burst are in the queue itself.
            if let found @ Some(_) = peer.connection.peek_queue() {
                return found;
            }
            let may_spin = may_spin()
                && self.state.shared_memory.backlogged_peers.is_empty()
                && self.state.is_uncontended()
                && self.process.may_poll_exclusively();
            let mut remaining_count = if may_spin { self.process.settings().spin_count } else { 0 };
            loop {
                spin_fence();
                if let found @ Some(_) = peer.connection.peek(Some(Spin::OneConnection)) {
                    return found;
                }
                remaining_count = remaining_count.checked_sub(1)?;
            }
        }
    }

    /// Offers `receive` the next message from `source`, if that is one fragment for `handler`, and consumes it unless
    /// the result is `None`. If `may_spin`, waits about a microsecond for it.
    #[inline(always)]
    fn poll_source<T>(
        &mut self,
        (source, handler): (Option<Handle<Peer>>, HandlerId),
        may_spin: impl FnOnce() -> bool,
        receive: impl FnOnce(&mut Self, Handle<Peer>, Envelope, Payload) -> Option<T>,
    ) -> Option<T> {
        let peer = self.select_polled_peer(source)?;
        self.state.shared_memory.polled_peer = Some(peer);
        // SAFETY: the peer's fastbox is open, and the cell is consumed last.
        unsafe {
            let cell = self.await_cell(&peer, may_spin)?;
            (cell.header().bytes == [SINGLE_FRAGMENT, handler.0]).then_some(())?;
            let result = receive(self, peer, decode_key(cell.header()).1, get_payload(peer, cell))?;
            peer.connection.record_message(cell);
            peer.connection.consume(cell);
            self.state.shared_memory.receives_since_scan += 1;
            Some(result)
        }
    }

    /// Receives with no request, if the next message from `source` is one fragment whose envelope and size satisfy
    /// `is_match`, and no queued message or receive comes first. Otherwise has no effect.
    /// If `is_blocking`, waits about a microsecond for the message.
    ///
    /// # Safety
    /// An `H` is attached as `handler`. The buffer is writable, and the operand readable.
    #[inline(always)]
    pub unsafe fn try_receive_inline<H: ReceiveHandler>(
        &mut self,
        source: Option<Handle<Peer>>,
        (handler, pattern): (HandlerId, Envelope),
        is_match: impl FnOnce(Envelope, usize) -> bool,
        buffer: &Buffer,
        reduction: Option<&ReduceOnReceive>,
        is_blocking: bool,
    ) -> Option<(Envelope, usize)> {
        // SAFETY: the caller guarantees the type.
        (!unsafe { self.handler::<H>(handler) }.has_unexpected(pattern)).then_some(())?;
        self.poll_source(
            (source, handler),
            || is_blocking,
            #[inline(always)]
            |channel, _, envelope, payload| {
                // SAFETY: the caller guarantees the type.
                let is_unclaimed = unsafe { channel.handler::<H>(handler) }.find_posted(envelope).is_none();
                (is_unclaimed && is_match(envelope, payload.bytes.len())).then_some(())?;
                // SAFETY: the caller guarantees the buffers.
                unsafe { store(buffer, reduction, 0, payload) };
                buffer.count_bytes();
                Some((envelope, payload.bytes.len()))
            },
        )
    }

    /// Returns the envelope and size of the next message from `source`, under the conditions of
    /// [`Self::try_receive_inline`]. It stays in the transport, where a receive finds it faster than in a queue.
    ///
    /// # Safety
    /// An `H` is attached as `handler`, and has no unexpected message that satisfies `is_match`.
    #[inline(always)]
    pub unsafe fn try_probe_inline<H: ReceiveHandler>(
        &mut self,
        (source, handler): (Option<Handle<Peer>>, HandlerId),
        is_match: impl FnOnce(Envelope) -> bool,
        mode: ProbeMode,
    ) -> Option<(Envelope, usize)> {
        let peer = self.select_polled_peer(source)?;
        self.state.shared_memory.polled_peer = Some(peer);
        // SAFETY: the peer's fastbox is open, and the caller guarantees the type.
        unsafe {
            let cell =
                if mode == ProbeMode::Spinning { self.await_cell(&peer, || true) } else { peer.connection.peek(None) };
            self.state.shared_memory.skips_polled_peer = cell.is_none() && mode == ProbeMode::BeforePoll;
            let cell = cell.filter(|cell| cell.header().bytes == [SINGLE_FRAGMENT, handler.0])?;
            let (envelope, payload) = (decode_key(cell.header()).1, get_payload(peer, cell).bytes);
            (is_match(envelope) && self.handler::<H>(handler).find_posted(envelope).is_none()).then_some(())?;
            tandem_datatype::prefetch(payload.as_ptr(), payload.len().min(MAX_PREFETCHED_BYTES));
            if source.is_none() {
                self.state.shared_memory.probed_peer = Some(peer);
            }
            Some((envelope, payload.len()))
        }
    }

    /// Delivers the message that a probe of any source has left in the transport. That must precede every other
    /// delivery, so that a receive from any source gets the same message. Returns the number of cells.
    #[inline(always)]
    pub(in crate::channel) fn read_probed_message(&mut self) -> usize {
        let state = &mut self.state.shared_memory;
        let (Some(_), Some(local)) = (state.probed_peer, state.local) else { return 0 };
        std::hint::cold_path();
        let fastbox_peer = state.probed_peer.take();
        self.read_queue(Source { local, fastbox_peer }, None)
    }

    /// Takes the next message from `source` for [`Self::accept`], under the conditions of [`Self::try_receive_inline`].
    ///
    /// # Safety
    /// An `H` is attached as `handler`, and has no unexpected message that satisfies `is_match`.
    #[inline(always)]
    pub unsafe fn try_take_inline<H: ReceiveHandler>(
        &mut self,
        (source, handler): (Option<Handle<Peer>>, HandlerId),
        is_match: impl FnOnce(Envelope) -> bool,
        is_blocking: bool,
    ) -> Option<Handle<Message>> {
        self.poll_source(
            (source, handler),
            || is_blocking,
            |channel, sender, envelope, Payload { bytes, .. }| {
                // SAFETY: the caller guarantees the type.
                let is_unclaimed = unsafe { channel.handler::<H>(handler) }.find_posted(envelope).is_none();
                (is_unclaimed && is_match(envelope))
                    .then(|| channel.create_message(Arrival::eager((handler, envelope), sender, bytes.len()), bytes))
            },
        )
    }

    /// Completes a posted receive, if the next message from its source is one fragment that matches it. Returns its
    /// callback, which the caller must run after unlocking. If `is_blocking`, waits about a microsecond for the message.
    ///
    /// # Safety
    /// An `H` is attached as `handler`, and only that posts `receive`.
    #[inline(always)]
    pub unsafe fn try_complete_posted<H: ReceiveHandler>(
        &mut self,
        (receive, handler): (Request, HandlerId),
        is_blocking: bool,
    ) -> Option<Callback> {
        (receive.phase.get() == Phase::Posted).then_some(())?;
        self.poll_source(
            (receive.peer.get(), handler),
            || is_blocking && receive.buffer_len() <= SMALL_MESSAGE_BYTES,
            #[inline(always)]
            // SAFETY: the caller guarantees the type, and the receive is posted.
            |channel, _, envelope, payload| unsafe {
                (channel.handler::<H>(handler).find_posted(envelope)? == receive).then_some(())?;
                let callback = receive.on_complete.take().unwrap_or(|_| ());
                channel.handler::<H>(handler).remove_posted(receive);
                set_match(receive, envelope, payload.bytes.len());
                store_in_request(receive, 0, payload);
                channel.complete_receive(receive);
                Some(callback)
            },
        )
    }

    #[inline(always)]
    pub(super) fn read_queues(&mut self, local: Handle<LocalSegment>, mode: PollMode) -> usize {
        let mut cell_count = self.read_probed_message();
        let state = &mut self.state.shared_memory;
        let (last_peer, spin) = match mode {
            PollMode::Except(peer) => (Some(peer), None),
            _ => (state.polled_peer, (mode == PollMode::Spinning).then_some(Spin::AllProgress)),
        };
        let is_scan = state.polls_until_scan == 0 || spin.is_none() && mode != PollMode::Frequent;
        state.polls_until_scan = state.polls_until_scan.wrapping_sub(1);
        let skips_last_peer = std::mem::take(&mut state.skips_polled_peer) || matches!(mode, PollMode::Except(_));
        // The other peers come first, so that their messages reach a wildcard receive.
        cell_count += self.read_queue(Source { local, fastbox_peer: None }, None);
        if is_scan {
            cell_count += self.scan_fastboxes(local, last_peer);
        }
        match last_peer.filter(|&peer| peer.connection.has_inbound_fastbox() && !skips_last_peer) {
            Some(peer) => cell_count + self.read_queue(Source { local, fastbox_peer: Some(peer) }, spin),
            None => cell_count,
        }
    }

    #[inline(never)]
    fn scan_fastboxes(&mut self, local: Handle<LocalSegment>, skipped_peer: Option<Handle<Peer>>) -> usize {
        let mut cell_count = 0;
        for index in 0..self.state.shared_memory.fastbox_peers.len() {
            let fastbox_peer = Some(self.state.shared_memory.fastbox_peers[index]);
            if fastbox_peer != skipped_peer {
                cell_count += self.read_queue(Source { local, fastbox_peer }, None);
            }
        }
        // While several peers are active, every poll is a scan.
        self.state.shared_memory.polls_until_scan = if cell_count > 0 { 0 } else { SPINNING_POLLS_PER_SCAN };
        self.state.shared_memory.receives_since_scan = 0;
        cell_count
    }

    #[inline(always)]
    fn read_queue(&mut self, source: Source, spin: Option<Spin>) -> usize {
        // SAFETY: `read_cells` consumes the cell after its last use.
        unsafe { source.peek(spin).map_or(0, |cell| self.read_cells(source, cell)) }
    }

    /// Once a turn has completed a receive, it leaves unexpected messages in the queue. The caller may be about to post
    /// their receives, and enqueueing them costs a copy.
    ///
    /// # Safety
    /// `first` is the next cell of `source`.
    #[inline(never)]
    unsafe fn read_cells(&mut self, source: Source, first: Received) -> usize {
        let (mut next, mut cell_count, mut len) = (Some(first), 0, 0);
        // The peer may be waiting for the service's reply.
        let was_service_busy = self.state.service.is_busy;
        let initial_receive_count = self.state.activity.open_receive_count.get();
        while let Some(cell) = next {
            let Some(sender) = source.fastbox_peer.or_else(|| self.find_fifo_sender(cell)) else { break };
            let may_enqueue = self.state.activity.open_receive_count.get() >= initial_receive_count;
            // SAFETY: `find_fifo_sender` has attached the connection if the cell needs it. The cell is consumed last.
            unsafe {
                let (payload, key) = (get_payload(sender, cell), decode_key(cell.header()));
                if cell.opens_fastbox() {
                    sender.connection.accept_fastbox(&source.local, cell);
                    self.state.shared_memory.fastbox_peers.push(sender);
                } else if cell.header().bytes[0] == SINGLE_FRAGMENT {
                    if !self.deliver(&Arrival::eager(key, sender, payload.bytes.len()), payload, may_enqueue) {
                        break;
                    }
                } else {
                    source.fastbox_peer.inspect(|peer| peer.connection.prefetch_successor());
                    if !self.handle_cell(sender, cell, payload, may_enqueue) {
                        break;
                    }
                }
                (cell_count, len) = (cell_count + 1, len + payload.bytes.len());
                source.consume(cell);
            }
            let state = &mut *self.state;
            state.shared_memory.polled_peer = Some(sender);
            let is_repeat = state.shared_memory.recent_sender.replace(sender) == Some(sender);
            let count = &mut state.shared_memory.recent_sender_count;
            *count = if is_repeat { count.saturating_add(1) } else { 0 };
            // With nothing left to wait for, polling the next cell would only cost a cache miss.
            if initial_receive_count > 0 && state.activity.open_receive_count.get() == 0 || cell_count == CELLS_PER_TURN
            {
                break;
            } else if len >= BYTES_PER_TURN || state.service.is_busy && !was_service_busy {
                state.shared_memory.has_more_fragments = true;
                break;
            }
            // SAFETY: the previous cell has been consumed.
            next = unsafe { source.peek(None) };
        }
        cell_count
    }

    /// Maps the sender's segment, which it may rely on once the cell has been consumed.
    fn find_fifo_sender(&mut self, cell: Received) -> Option<Handle<Peer>> {
        let name = PeerName(cell.sender());
        let sender =
            self.state.shared_memory.recent_sender.filter(|peer| peer.name == name).unwrap_or_else(|| self.peer(name));
        // Connecting may fall back to the worker.
        (sender.transport.get() == TransportKind::SharedMemory || self.may_use_worker()).then_some(())?;
        self.open_transport(sender);
        let needs_segment = cell.opens_fastbox() || !cell.is_inline() && cell.payload_len() > 0;
        if needs_segment && self.link(sender).mapping.is_none() {
            let label = self.process.runtime().get_peer_label(name);
            crate::abort::abort_process(format_args!(
                "cannot read a message from {label}: its shared memory cannot be mapped"
            ));
        }
        Some(sender)
    }

    /// Handles any cell but a single-fragment message. Returns the result of `deliver` for the start of a message.
    #[inline(never)]
    fn handle_cell(&mut self, sender: Handle<Peer>, cell: Received, payload: Payload, may_enqueue: bool) -> bool {
        let (kind, key, [first, second, ids]) =
            (Kind::from_u8(cell.header().bytes[0]), decode_key(cell.header()), cell.extension());
        let (send_id, value) = (ids as u32, (ids >> 32) as u32);
        match kind {
            Kind::Eager | Kind::Rts | Kind::Deferred => {
                let remainder = match second {
                    0 => Remainder::Fragments,
                    DEVICE_ADDRESS => Remainder::DeviceFragments,
                    address => Remainder::Address(Packed(address)),
                };
                let arrival = Arrival {
                    kind,
                    send_id,
                    eager_len: value,
                    remainder,
                    ..Arrival::eager(key, sender, first as usize)
                };
                return self.deliver(&arrival, payload, may_enqueue);
            }
            Kind::EagerData => self.continue_eager_message(sender, payload),
            Kind::Data => {
                _ = self.find_request(sender, key.1.source).inspect(|&receive| self.continue_receive(receive, payload))
            }
            _ => self.handle_control(sender, Control { kind, send_id, value, range: [first, second], key }),
        }
        true
    }
}
