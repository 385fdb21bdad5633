//! Writes messages to shared memory one fragment at a time, so that the receiver unpacks while the sender packs.

use tandem_shm::{Full, INLINE_BYTES, MAX_FRAGMENT_BYTES, Outgoing};

use super::{FRAGMENT_ALIGNMENT, PREFERS_SINGLE_COPY, SINGLE_FRAGMENT, SMALL_MESSAGE_BYTES, encode_header};
use crate::Buffer;
use crate::channel::Channel;
use crate::channel::flow_control::{FULL, PARTLY_FULL};
use crate::channel::transport::{Control, Transport};
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Phase, Request};

/// In a long series of nonblocking sends, one in this many retries the queued ones, so that the receiver is not idle until
/// the sender waits. Each retry reads a cache line that the receiver writes.
const SENDS_PER_RETRY: u64 = 16;

pub(in crate::channel) struct SharedMemory;

impl Transport for SharedMemory {
    fn start_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>) {
        channel.state.sent.shared_memory += 1;
        send.phase.set(Phase::Queued);
        if peer.has_pending_sends.get() && channel.state.sent.shared_memory.is_multiple_of(SENDS_PER_RETRY) {
            channel.write_pending_sends(peer);
        }
        if !peer.has_pending_sends.get() && channel.write_eager_part(send, peer) {
            return channel.update_send_state(send, peer);
        }
        peer.has_pending_sends.set(true);
        channel.link(peer).pending_sends.push(send);
        channel.add_to_backlog(peer);
    }

    fn resume_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>) {
        send.phase.set(Phase::Streaming);
        channel.link(peer).matched_sends.push(send);
        channel.add_to_backlog(peer);
    }

    fn send_control(&self, channel: &mut Channel, peer: Handle<Peer>, control: Control) {
        if !channel.link(peer).pending_controls.is_empty() || !channel.write_control(peer, control) {
            channel.link(peer).pending_controls.push_back(control);
            channel.add_to_backlog(peer);
        }
    }
}

impl Channel<'_> {
    /// Sends one cell whose payload is the `cell.len` packed bytes of `buffer` from `offset`.
    ///
    /// # Safety
    /// The transport to `peer` is shared memory, and those bytes are readable.
    #[inline(always)]
    unsafe fn write_cell(
        &self,
        peer: Handle<Peer>,
        cell: Outgoing,
        buffer: &Buffer,
        offset: usize,
    ) -> Result<(), Full> {
        // SAFETY: that transport implies a local segment and an attached connection, and `fill` writes `len` bytes.
        unsafe {
            peer.connection.try_send(
                &self.state.shared_memory.local.unwrap_unchecked(),
                cell,
                #[inline(always)]
                |target, is_cached| match is_cached || cell.len <= INLINE_BYTES {
                    true => buffer.pack(offset, target, cell.len),
                    false => buffer.pack_shared(offset, target, cell.len),
                },
            )
        }
    }

    /// Sends a small message immediately, with no request, if it can. Otherwise has no effect and returns false.
    ///
    /// # Safety
    /// `buffer` is readable.
    #[inline(always)]
    pub unsafe fn send_inline(&mut self, peer: Handle<Peer>, key: (HandlerId, Envelope), buffer: &Buffer) -> bool {
        // SAFETY: the transport is checked first, and the caller guarantees the buffer.
        unsafe {
            if !self.can_write_inline(peer) {
                return false;
            }
            match buffer.as_contiguous() {
                // With these known, the most common message needs no call.
                Some(start) if buffer.len() <= INLINE_BYTES && peer.connection.has_outbound_fastbox() => {
                    self.write_single_fragment(peer, key, &Buffer::contiguous(start, buffer.len()))
                }
                _ => buffer.len() <= SMALL_MESSAGE_BYTES && self.write_any_single_fragment(peer, key.0, key.1, buffer),
            }
        }
    }

    /// As [`Self::send_inline`], for one of a series of messages, which consists of `header` and `buffer`.
    ///
    /// # Safety
    /// `buffer` is readable.
    pub unsafe fn send_inline_with_header(
        &mut self,
        peer: Handle<Peer>,
        key: (HandlerId, Envelope),
        header: &[u8],
        buffer: &Buffer,
    ) -> bool {
        let len = header.len() + buffer.len();
        let cell =
            Outgoing { header: encode_header(SINGLE_FRAGMENT, key), len, has_successor: true, ..Outgoing::default() };
        let Some(local) = self.state.shared_memory.local.filter(|_| len <= MAX_FRAGMENT_BYTES) else { return false };
        if !self.can_write_inline(peer) {
            return false;
        }
        self.update_locality(peer, len);
        // SAFETY: the transport has been checked, the caller guarantees the buffer, and `fill` writes `len` bytes.
        let is_sent = unsafe {
            let fill = |target: *mut u8, is_cached| {
                tandem_datatype::copy_bytes(header.as_ptr(), target, header.len());
                let pack = if is_cached { Buffer::pack } else { Buffer::pack_shared };
                pack(buffer, 0, target.add(header.len()), buffer.len());
            };
            peer.connection.try_send(&local, cell, fill).is_ok()
        };
        self.state.sent.shared_memory += u64::from(is_sent);
        is_sent
    }

    #[inline(always)]
    fn can_write_inline(&self, peer: Handle<Peer>) -> bool {
        peer.transport.get() == TransportKind::SharedMemory
            && !peer.has_pending_sends.get()
            // SAFETY: that transport implies an attached connection.
            && unsafe { peer.connection.congestion() } != FULL
    }

    /// # Safety
    /// As for [`Self::write_single_fragment`].
    #[inline(never)]
    pub(in crate::channel) unsafe fn write_any_single_fragment(
        &mut self,
        peer: Handle<Peer>,
        handler: HandlerId,
        envelope: Envelope,
        buffer: &Buffer,
    ) -> bool {
        self.update_locality(peer, buffer.len());
        // SAFETY: the caller's guarantees are those of this call.
        unsafe { self.write_single_fragment(peer, (handler, envelope), buffer) }
    }

    /// # Safety
    /// The transport to `peer` is shared memory, and `buffer` is readable and small.
    #[inline(always)]
    unsafe fn write_single_fragment(
        &mut self,
        peer: Handle<Peer>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
    ) -> bool {
        let cell = Outgoing { header: encode_header(SINGLE_FRAGMENT, key), len: buffer.len(), ..Outgoing::default() };
        // SAFETY: the caller guarantees the transport and the buffer.
        let is_sent = unsafe { self.write_cell(peer, cell, buffer, 0) }.is_ok();
        if is_sent {
            self.state.sent.shared_memory += 1;
            buffer.count_bytes();
        }
        is_sent
    }

    #[inline(always)]
    fn update_locality(&self, peer: Handle<Peer>, len: usize) {
        self.state.shared_memory.local.inspect(|local| peer.connection.update_locality(local, len));
    }

    fn write_control(&mut self, peer: Handle<Peer>, Control { kind, send_id, value, range, key }: Control) -> bool {
        let extension = Some([range[0], range[1], u64::from(send_id) | u64::from(value) << 32]);
        let cell =
            Outgoing { header: encode_header(kind as u8, key), extension, is_control: true, ..Outgoing::default() };
        self.write_part(peer, cell, &Buffer::EMPTY, 0).is_ok()
    }

    /// The instance of [`Self::write_cell`] for everything but single-fragment messages.
    #[inline(never)]
    fn write_part(&mut self, peer: Handle<Peer>, cell: Outgoing, buffer: &Buffer, offset: usize) -> Result<(), Full> {
        assert!(peer.transport.get() == TransportKind::SharedMemory && offset + cell.len <= buffer.len());
        // SAFETY: the transport was just checked, and the buffer is empty or that of an incomplete send.
        self.sample_write((peer, buffer, cell.len), |channel| unsafe { channel.write_cell(peer, cell, buffer, offset) })
    }

    /// Writes the envelope and the eager bytes as far as possible. Returns whether all are written.
    fn write_eager_part(&mut self, send: Request, peer: Handle<Peer>) -> bool {
        if !send.is_header_sent.get() {
            let (len, settings) = (send.message_len(), self.process.settings());
            self.update_locality(peer, len);
            // SAFETY: only sends on this transport come here, so the connection is attached.
            let level = unsafe { peer.connection.congestion() };
            let (is_small, is_allowed) = (len <= SMALL_MESSAGE_BYTES, level < FULL || self.has_credit(peer, len));
            self.state
                .shared_memory
                .local
                .filter(|_| !is_small)
                .inspect(|local| peer.connection.begin_long_message(local));
            // SAFETY: only sends on this transport come here.
            let address = if is_small { None } else { unsafe { self.select_address(send, peer) } };
            let nonblocking_len = len.min(settings.nonblocking_eager_limit.0 / FRAGMENT_ALIGNMENT * FRAGMENT_ALIGNMENT);
            let local = self.state.shared_memory.local;
            let has_space = |len| local.is_some_and(|local| peer.connection.has_space(&local, len));
            let eager_len = match len {
                _ if is_small && is_allowed => len,
                _ if is_small || level >= PARTLY_FULL || address >= Some(PREFERS_SINGLE_COPY) => 0,
                // The receiver gets these bytes at the speed of two pipelined copies, even if this rank then computes.
                _ if send.options.get().is_nonblocking && has_space(nonblocking_len) => nonblocking_len,
                _ if address.is_some() => 0,
                _ if len <= settings.eager_limit.0 && (len <= 2 * MAX_FRAGMENT_BYTES || has_space(len)) => len,
                // These bytes overlap the round trip of the RTS and the CTS.
                _ => MAX_FRAGMENT_BYTES.min(settings.eager_limit.0 / 2 / FRAGMENT_ALIGNMENT * FRAGMENT_ALIGNMENT),
            };
            let kind = match send.awaits_cts.get() {
                false if is_small && !is_allowed => Kind::Deferred,
                false if eager_len == len => Kind::Eager,
                _ => Kind::Rts,
            };
            if !self.write_head(send, peer, kind, eager_len, address.filter(|_| eager_len < len).unwrap_or(0)) {
                return false;
            }
            if level == FULL && is_small && is_allowed {
                self.use_credit(peer, len);
            }
        }
        self.write_fragments(send, peer, Kind::EagerData, send.eager_bytes.get(), usize::MAX)
    }

    /// Writes the first cell of a message, with its first fragment if the pool has space for that.
    pub(in crate::channel) fn write_head(
        &mut self,
        send: Request,
        peer: Handle<Peer>,
        kind: Kind,
        eager_len: usize,
        address: u64,
    ) -> bool {
        let extension = Some([send.message_len() as u64, address, u64::from(send.id) | (eager_len as u64) << 32]);
        let (header, len) = (
            encode_header(kind as u8, (send.handler.get(), send.envelope())),
            self.get_fragment_len(send, peer, eager_len),
        );
        let cell = Outgoing { header, extension, len, has_successor: len < eager_len, is_control: false };
        match self.write_part(peer, cell, &send.buffer(), 0) {
            Ok(()) => send.transferred_bytes.set(len),
            Err(Full::Pool) if self.write_part(peer, Outgoing { len: 0, ..cell }, &Buffer::EMPTY, 0).is_ok() => {}
            Err(_) => return false,
        }
        send.is_header_sent.set(true);
        send.awaits_cts.set(kind != Kind::Eager);
        send.eager_bytes.set(eager_len);
        true
    }

    /// Writes the bytes before offset `end`, but stops after about `max_len`. Returns whether all are written.
    pub(in crate::channel) fn write_fragments(
        &mut self,
        send: Request,
        peer: Handle<Peer>,
        kind: Kind,
        end: usize,
        max_len: usize,
    ) -> bool {
        let (start, buffer) = (send.transferred_bytes.get(), send.buffer());
        let key = (HandlerId::default(), Envelope { source: send.remote_id.get(), ..Envelope::default() });
        while let offset = send.transferred_bytes.get()
            && offset < end
        {
            if offset - start >= max_len {
                self.state.shared_memory.has_more_fragments = true;
                return false;
            }
            let (header, len) = (encode_header(kind as u8, key), self.get_fragment_len(send, peer, end));
            // In a long exchange, each rank writes its next fragment where it has read the last one.
            let has_successor = offset + len < end && !(kind == Kind::Data && peer.connection.is_bidirectional());
            let cell = Outgoing { header, len, has_successor, ..Outgoing::default() };
            match self.write_part(peer, cell, &buffer, offset) {
                Ok(()) => send.transferred_bytes.set(offset + len),
                // Other receivers may keep the pool full indefinitely, so an inline fragment guarantees progress.
                Err(Full::Pool)
                    if self.write_part(peer, Outgoing { len: INLINE_BYTES, ..cell }, &buffer, offset).is_ok() =>
                {
                    send.transferred_bytes.set(offset + INLINE_BYTES);
                    return false;
                }
                Err(_) => return false,
            }
        }
        true
    }

    /// A receiver that waits gets short fragments first, so that it starts early. They grow as the sender gets ahead,
    /// since each costs a cache miss.
    fn get_fragment_len(&self, send: Request, peer: Handle<Peer>, end: usize) -> usize {
        let (offset, min_len) = (send.transferred_bytes.get(), self.process.settings().min_fragment.0);
        let (len, split_size) = match send.buffer().layout() {
            None if peer.connection.is_peer_idle() => (offset / 2, 1),
            None => (MAX_FRAGMENT_BYTES, 1),
            Some(layout) if peer.connection.is_bidirectional() => {
                (send.message_len().min(2 * MAX_FRAGMENT_BYTES) / 4, layout.plan().split_size())
            }
            // The receiver unpacks the last fragment alone, and fragments are cheap through a shared cache.
            Some(layout) if peer.connection.shares_cache() => {
                ((offset / 16).min(MAX_FRAGMENT_BYTES / 4), layout.plan().split_size())
            }
            Some(layout) => ((offset / 4).min(MAX_FRAGMENT_BYTES / 2), layout.plan().split_size()),
        };
        let unit = if split_size == 1 { FRAGMENT_ALIGNMENT } else { split_size };
        let len = ((len.max(min_len).min(MAX_FRAGMENT_BYTES) / unit).max(1) * unit).min(MAX_FRAGMENT_BYTES);
        if end - offset <= (len + len / 2).min(MAX_FRAGMENT_BYTES) { end - offset } else { len }
    }

    fn add_to_backlog(&mut self, peer: Handle<Peer>) {
        if !std::mem::replace(&mut self.link(peer).is_backlogged, true) {
            self.state.shared_memory.backlogged_peers.push(peer);
            self.state.activity.backlog_count.add(1);
        }
    }

    /// Gives each backlogged peer one turn, and returns the number of those for which something was written.
    #[inline(never)]
    pub(super) fn write_backlog(&mut self) -> usize {
        let (mut event_count, mut index) = (0, 0);
        while let Some(&peer) = self.state.shared_memory.backlogged_peers.get(index) {
            let is_connected = peer.transport.get() == TransportKind::SharedMemory;
            event_count += usize::from(is_connected && self.write_pending(peer));
            let link = self.link(peer);
            link.is_backlogged = is_connected
                && (!link.pending_sends.is_empty()
                    || !link.matched_sends.is_empty()
                    || !link.pending_controls.is_empty());
            if link.is_backlogged {
                index += 1;
            } else {
                self.state.shared_memory.backlogged_peers.swap_remove(index);
                self.state.activity.backlog_count.add(-1);
            }
        }
        event_count
    }

    fn write_pending(&mut self, peer: Handle<Peer>) -> bool {
        let tail = peer.connection.tail();
        while let Some(&control) = self.link(peer).pending_controls.front()
            && self.write_control(peer, control)
        {
            self.link(peer).pending_controls.pop_front();
        }
        // Matched sends go first, so that a stream of eager messages cannot starve them.
        if let Some(send) = self.link(peer).matched_sends.first()
            && self.link(peer).pending_controls.is_empty()
            && self.write_matched(send, peer)
        {
            self.link(peer).matched_sends.remove(send);
            self.update_send_state(send, peer);
        }
        self.write_pending_sends(peer);
        peer.connection.tail() != tail
    }

    fn write_pending_sends(&mut self, peer: Handle<Peer>) {
        while let Some(send) = self.link(peer).pending_sends.first()
            && self.write_eager_part(send, peer)
        {
            self.link(peer).pending_sends.remove(send);
            self.update_send_state(send, peer);
        }
        peer.has_pending_sends.set(!self.link(peer).pending_sends.is_empty());
    }
}
