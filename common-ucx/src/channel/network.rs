//! The transport through UCP active messages, whose eager and rendezvous protocols carry the payload.

use std::ffi::c_void;
use std::ptr::NonNull;

use ucx1_sys::*;

use super::Channel;
use super::deliver::{get_direct_target, store_in_request};
use super::transport::{Arrival, Control, Packed, Payload, Remainder, Transport};
use crate::config::TCP_FRAGMENT_BYTES;
use crate::envelope::{HandlerId, Kind, NetworkHeader};
use crate::events::{ACTIVE_MESSAGE_ID, ActiveMessage, Completion, Data, Event, on_fetched, on_sent};
use crate::gpu::Gpu;
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Outcome, Phase, Request, SendOptions};
use crate::ucp::{format_status, get_status};
use crate::ucp_datatype::make_contiguous_datatype;
use crate::{Buffer, PeerName, with_float_traps_masked};

/// Close to the wraparound, so that short jobs exercise it too.
const FIRST_SEQUENCE: u32 = u32::MAX - 99;

pub(super) struct Network;

impl Transport for Network {
    fn start_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>) {
        channel.state.sent.ucp += 1;
        let len = send.message_len();
        // If the user's UCX settings select the protocol, this is an estimate.
        let eager_limit =
            channel.process.worker().eager_limit().unwrap_or(channel.process.settings().tcp_eager_limit.0);
        let is_eager = len <= eager_limit || channel.may_send_ahead(send, peer);
        if is_eager && !channel.has_credit(peer, len) {
            send.phase.set(Phase::AwaitingReply);
            return channel.send_envelope(send, peer, if send.awaits_cts.get() { Kind::Rts } else { Kind::Deferred });
        }
        let mut header = make_first_header(send, if send.awaits_cts.get() { Kind::Rts } else { Kind::Eager });
        is_eager.then(|| channel.use_credit(peer, len));
        header.is_charged = is_eager.into();
        if is_eager && len > eager_limit.max(TCP_FRAGMENT_BYTES) {
            channel.flush_bundle(peer);
            return channel.transmit_fragments(send, peer, header);
        }
        header.value = channel.take_owed_credit(peer);
        if !(is_eager && header.kind == Kind::Eager as u8 && channel.try_bundle(send, peer, header)) {
            channel.flush_bundle(peer);
            channel.transmit(send, peer, header);
        }
    }

    fn resume_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>) {
        let header = NetworkHeader { kind: Kind::Data as u8, value: send.remote_id.get(), ..NetworkHeader::default() };
        channel.transmit(send, peer, header);
    }

    fn send_control(
        &self,
        channel: &mut Channel,
        peer: Handle<Peer>,
        Control { kind, send_id, value, key, .. }: Control,
    ) {
        let (handler, envelope) = key;
        channel.send_header(
            peer,
            NetworkHeader { envelope, send_id, value, kind: kind as u8, handler, ..Default::default() },
        );
    }
}

#[inline(always)]
fn make_first_header(send: Request, kind: Kind) -> NetworkHeader {
    let (envelope, handler) = (send.envelope(), send.handler.get());
    NetworkHeader { envelope, send_id: send.id, kind: kind as u8, handler, ..NetworkHeader::default() }
}

/// Whether handling the packet might call UCP, which must not happen in its callback.
#[inline(always)]
fn may_call_ucp(header: &NetworkHeader, sender: Handle<Peer>) -> bool {
    let is_eager = [Kind::Eager, Kind::Bundle, Kind::EagerData].iter().any(|&kind| header.kind == kind as u8);
    // A receive that waits for more fragments needs an endpoint, to notice the sender's failure.
    !(is_eager || header.kind == Kind::FirstFragment as u8 && sender.transport.get().is_connected())
}

impl Channel<'_> {
    /// Passes `request` to UCP, and returns the address, count and parameters for the contiguous `data`, or else for its
    /// packed message.
    pub(super) fn make_parameters(
        &mut self,
        request: Request,
        data: Option<(*mut u8, usize)>,
    ) -> (*mut c_void, usize, ucp_request_param_t) {
        request.phase.set(Phase::WithUcp);
        request.completion.set(Completion { events: &*self.process.events, request: NonNull::from(&*request).cast() });
        // Contiguous data keeps UCP's zero-copy protocols.
        let (address, count, datatype) = match data {
            Some((start, len)) => (start.cast(), len, make_contiguous_datatype(1)),
            None => (request.message_buffer.as_ptr().cast(), 1, self.process.buffer_datatype.raw()),
        };
        let mut parameters = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_DATATYPE,
            datatype,
            user_data: request.completion.as_ptr().cast(),
            ..Default::default()
        };
        if let (Some(gpu), Some((start, _))) = (self.process.gpu(), data) {
            super::device::set_memory_type(gpu, start, count, &mut parameters);
        }
        (address, count, parameters)
    }

    /// Whether a send above the eager limit is eager too. Without RDMA, a rendezvous needs this process again, which may be
    /// computing by then.
    #[cold]
    fn may_send_ahead(&mut self, send: Request, peer: Handle<Peer>) -> bool {
        let (settings, worker) = (self.process.settings(), self.process.worker());
        // All peers may do this at once, so each uses only its share of the receiver's limit.
        let limit = settings.tcp_nonblocking_eager_limit.0.min(self.state.flow_control.share_bytes);
        send.options.get().is_nonblocking
            && !send.awaits_cts.get()
            && send.message_len() <= limit.min(u32::MAX as usize)
            && !worker.has_rdma()
            && worker.eager_limit().is_some()
            && !self.is_on_device(&send.buffer())
            && self.has_credit(peer, send.message_len())
    }

    /// Announces a message of less than 4 GiB whose payload follows a CTS.
    pub(super) fn send_envelope(&mut self, send: Request, peer: Handle<Peer>, kind: Kind) {
        send.awaits_cts.set(true);
        let value = send.message_len() as u32;
        self.send_header(peer, NetworkHeader { is_withheld: 1, value, ..make_first_header(send, kind) });
    }

    fn send_header(&mut self, peer: Handle<Peer>, header: NetworkHeader) {
        self.start_detached(|channel, request| {
            channel.begin_send(request, peer, Default::default(), &Buffer::EMPTY, SendOptions::default());
            channel.flush_bundle(peer);
            channel.transmit(request, peer, header);
        });
    }

    /// Sends `header` with the whole payload of `send`.
    #[inline(always)]
    pub(super) fn transmit(&mut self, send: Request, peer: Handle<Peer>, header: NetworkHeader) {
        let (worker, len, count) = (self.process.worker(), send.message_len(), &mut self.link(peer).sent_packet_count);
        let sequence = FIRST_SEQUENCE.wrapping_add(std::mem::replace(count, count.wrapping_add(1)));
        send.header.set(NetworkHeader { sender: self.process.name().0, sequence, ..header });
        send.transferred_bytes.set(len);
        let flags = match worker.eager_limit() {
            // The receiver never fetches an empty payload, so a rendezvous descriptor would leak. Nor does it fetch a bundle.
            _ if len == 0 || header.kind == Kind::Bundle as u8 => UCP_AM_SEND_FLAG_EAGER,
            Some(limit) if len > limit && header.is_charged == 0 => UCP_AM_SEND_FLAG_RNDV,
            Some(_) if !self.is_on_device(&send.buffer()) => UCP_AM_SEND_FLAG_EAGER,
            _ => 0,
        };
        let data = send.buffer().as_contiguous().filter(|&start| match worker.has_rdma() {
            true => flags == UCP_AM_SEND_FLAG_EAGER || self.can_register(start, len),
            false => len > self.process.settings().tcp_pack_limit.0 || self.is_on_device(&send.buffer()),
        });
        // An eager send that fails to register its buffer has sent nothing, so it needs no check beforehand.
        send.may_retry_packed.set(worker.has_rdma() && flags == UCP_AM_SEND_FLAG_EAGER && data.is_some());
        self.post_send(send, peer, data, flags);
    }

    /// Whether UCP can transfer the `len` bytes at `start` without a copy by the CPU.
    fn can_register(&self, start: *mut u8, len: usize) -> bool {
        self.is_on_device(&Buffer::contiguous(start, len)) || self.process.worker().can_register(start, len)
    }

    pub(super) fn is_on_device(&self, buffer: &Buffer) -> bool {
        self.process.gpu().is_some_and(|gpu| gpu.is_device_buffer(buffer))
    }

    /// Sends `send.header` with the contiguous payload at `data`, or else with the packed payload.
    #[inline(always)]
    fn post_send(&mut self, send: Request, peer: Handle<Peer>, data: Option<*mut u8>, flags: u32) {
        let (address, count, mut parameters) =
            self.make_parameters(send, data.map(|start| (start, send.message_len())));
        parameters.cb.send = Some(on_sent);
        parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        parameters.flags = flags;
        let worker = self.process.worker();
        if send.options.get().is_nonblocking && worker.has_rdma() {
            // More sends may follow before this one completes, so UCP is to select its protocol for bandwidth.
            parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND;
        } else if send.message_len() <= self.process.settings().immediate_send_limit.0 {
            parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
        }
        let (header, header_len) = (send.header.as_ptr().cast(), size_of::<NetworkHeader>());
        let (api, endpoint) = (worker.api(), peer.endpoint.get());
        // SAFETY: this transport has an open endpoint, and the header and buffer stay valid until the request completes.
        let native = with_float_traps_masked(
            #[inline(always)]
            || unsafe {
                api.ucp_am_send_nbx(endpoint, ACTIVE_MESSAGE_ID, header, header_len, address, count, &parameters)
            },
        );
        match get_status(native) {
            UCS_OK if Kind::is_head(send.header.get().kind) => self.update_send_state(send, peer),
            UCS_INPROGRESS => {
                let kind = Kind::from_u8(send.header.get().kind);
                if kind == Kind::Bundle || kind == Kind::Eager && self.is_worth_coalescing(send.message_len()) {
                    self.link(peer).bundle.blocker = Some(send);
                }
            }
            status => self.handle_send_completion(send, status),
        }
    }

    pub(super) fn handle_send_completion(&mut self, send: Request, status: ucs_status_t) {
        let peer = send.peer.get().expect("a send has a peer");
        let was_blocker = self.link(peer).bundle.blocker.take_if(|blocker| *blocker == send).is_some();
        if status == UCS_ERR_IO_ERROR && send.may_retry_packed.take() && peer.transport.get() == TransportKind::Network
        {
            self.post_send(send, peer, None, UCP_AM_SEND_FLAG_EAGER);
        } else {
            if status != UCS_OK {
                self.handle_ucp_failure(send, peer, status);
            }
            match Kind::from_u8(send.header.get().kind) {
                Kind::Bundle => self.complete_bundle(send, peer, status),
                Kind::FirstFragment | Kind::EagerData => self.complete_fragment(send, peer, status),
                _ if status == UCS_OK => self.update_send_state(send, peer),
                _ => self.fail_send(send),
            }
        }
        if was_blocker {
            self.flush_bundle(peer);
        }
    }

    /// Fetches the next `len` bytes of a matched message.
    pub(super) fn fetch_from_network(&mut self, receive: Request, descriptor: *mut c_void, len: usize) {
        let _relaxed = self.process.gpu().map(Gpu::relax_capture_mode);
        let offset = receive.transferred_bytes.get();
        receive.eager_bytes.set(offset + len);
        let target = get_direct_target(receive).filter(|_| offset + len <= receive.buffer_len());
        let mut data = target.map(|start| start.wrapping_add(offset)).filter(|&start| self.can_register(start, len));
        // The datatype through which UCP unpacks has the whole message, and no reduction.
        if data.is_none() && (len != receive.message_len() || receive.reduce_on_receive.get().is_some()) {
            let staging = self.process.blocks.get(len);
            data = Some(staging.start());
            receive.staging.set(Some(staging));
        }
        let (address, count, mut parameters) = self.make_parameters(receive, data.map(|start| (start, len)));
        parameters.cb.recv_am = Some(on_fetched);
        let worker = self.process.worker();
        // SAFETY: the descriptor is unused, and the buffer stays valid until the request completes.
        let native = with_float_traps_masked(|| unsafe {
            worker.api().ucp_am_recv_data_nbx(worker.raw(), descriptor, address, count, &parameters)
        });
        if get_status(native) != UCS_INPROGRESS {
            self.handle_fetch_completion(receive, get_status(native));
        }
    }

    fn handle_fetch_completion(&mut self, receive: Request, status: ucs_status_t) {
        let offset = receive.transferred_bytes.get();
        let len = receive.eager_bytes.get() - offset;
        if let Some(staging) = receive.staging.take() {
            if status == UCS_OK {
                // SAFETY: UCP has stored `len` bytes there, and the receive is incomplete.
                unsafe {
                    let bytes = std::slice::from_raw_parts(staging.start(), len);
                    store_in_request(receive, offset, Payload::cached(bytes));
                }
            }
            self.process.blocks.put(staging);
        }
        if let Some(peer) = receive.peer.get().filter(|_| status != UCS_OK) {
            self.handle_ucp_failure(receive, peer, status);
            receive.outcome.set(Outcome::Failed);
            return self.complete_receive(receive);
        }
        receive.phase.set(Phase::Receiving);
        self.count_received_bytes(receive, len);
    }

    /// Receives a withheld payload, or its next part. Each further part needs another CTS, which keeps them in order.
    fn handle_data(&mut self, receive: Request, len: usize, payload: Result<&[u8], *mut c_void>) {
        let end = receive.transferred_bytes.get() + len;
        receive.eager_bytes.set(end);
        receive.awaits_cts.set(end < receive.transfer_limit.get());
        match payload {
            Ok(bytes) => self.continue_receive(receive, Payload::cached(bytes)),
            Err(descriptor) => self.fetch_from_network(receive, descriptor, len),
        }
    }

    /// Inlined, since after a system call the processor mispredicts the return from each function above it.
    #[inline(always)]
    pub(super) fn poll_network(&mut self) -> usize {
        let process = self.process;
        self.flush_bundles();
        // UCX's CUDA transports call the driver, which must not disturb a stream capture.
        let _relaxed = process.gpu().filter(|_| self.state.device.is_busy).map(Gpu::relax_capture_mode);
        let mut event_count = process.events.progress(process.worker(), &mut |header, bytes| {
            let sender = self.peer(PeerName(header.sender));
            let is_accepted = !may_call_ucp(header, sender)
                && self.link(sender).out_of_order.is_empty()
                && self.advance_sequence(sender, header);
            is_accepted.then(|| self.handle_packet(sender, header, bytes.len(), Ok(bytes))).is_some()
        });
        while let Some(event) = process.events.pop() {
            self.handle_event(event);
            event_count += 1;
        }
        if !self.state.network_conditions.is_empty() {
            event_count += self.poll_network_conditions();
        }
        event_count
    }

    #[inline(never)]
    fn handle_event(&mut self, event: Event) {
        // SAFETY: `make_parameters` stored the address of a request, which its pool never moves.
        let to_request = |pointer: NonNull<c_void>| unsafe { Request::new(pointer.cast()) };
        match event {
            Event::Arrived(message) => self.handle_in_order(message),
            Event::Sent(send, status) => self.handle_send_completion(to_request(send), status),
            Event::Fetched(receive, status) => self.handle_fetch_completion(to_request(receive), status),
            Event::Failed(endpoint, status) => {
                if let Some(&peer) = self.list_peers().iter().find(|peer| peer.endpoint.get() == endpoint) {
                    self.fail_peer(peer, format_status(self.process.worker().api(), status));
                }
            }
        }
    }

    /// Counts the packet and returns true if it is the next one from `sender`.
    #[inline(always)]
    fn advance_sequence(&mut self, sender: Handle<Peer>, header: &NetworkHeader) -> bool {
        let count = &mut self.link(sender).received_packet_count;
        let is_next = header.sequence == FIRST_SEQUENCE.wrapping_add(*count);
        *count = count.wrapping_add(is_next.into());
        is_next
    }

    fn handle_in_order(&mut self, mut message: ActiveMessage) {
        let sender = self.peer(PeerName(message.header.sender));
        while self.advance_sequence(sender, &message.header) {
            let ActiveMessage { header, data, len } = message;
            // SAFETY: both kinds of buffer have `len` bytes until they are released, and the channel may call the worker.
            unsafe {
                let payload = match &data {
                    Data::None => Ok(&[][..]),
                    Data::Retained(start) => Ok(std::slice::from_raw_parts(start.cast(), len)),
                    Data::Copied(block) => Ok(std::slice::from_raw_parts(block.start(), len)),
                    Data::Rendezvous(descriptor) => Err(*descriptor),
                };
                self.handle_packet(sender, &header, len, payload);
                self.process.events.release(self.process.worker(), data);
            }
            let Some(next) = self.link(sender).out_of_order.remove(&header.sequence.wrapping_add(1)) else { return };
            message = next;
        }
        self.link(sender).out_of_order.insert(message.header.sequence, message);
    }

    #[inline(always)]
    pub(super) fn has_handler(&self, id: HandlerId) -> bool {
        self.state.handlers.get(usize::from(id.0)).is_some_and(Option::is_some)
            || id == HandlerId::SERVICE && self.state.service.service.is_some()
    }

    /// `payload` has the `len` bytes, or else their rendezvous descriptor.
    #[inline(always)]
    pub(super) fn handle_packet(
        &mut self,
        sender: Handle<Peer>,
        header: &NetworkHeader,
        len: usize,
        payload: Result<&[u8], *mut c_void>,
    ) {
        let NetworkHeader { envelope, send_id, value, handler, .. } = *header;
        let (kind, key, bytes) =
            (Kind::from_u8(header.kind), (handler, envelope), Payload::cached(payload.unwrap_or_default()));
        match (kind, payload) {
            (Kind::Eager | Kind::Rts | Kind::Deferred, _) => {
                let mut arrival = Arrival { kind, send_id, ..Arrival::eager(key, sender, len) };
                // A corrupt eager header is dropped, since a panic cannot leave UCP's callback.
                if !self.has_handler(handler) || kind == Kind::Eager && header.is_withheld != 0 {
                    return;
                } else if header.is_withheld != 0 || kind == Kind::Deferred {
                    assert!(len == 0, "a peer sends no payload that it withholds");
                    (arrival.len, arrival.remainder) = (value as usize, Remainder::ActiveMessage);
                    self.schedule_flow_control(sender);
                } else {
                    self.add_credit(sender, value);
                    (header.is_charged != 0).then(|| self.record_used_credit(sender, len));
                }
                if let Err(descriptor) = payload {
                    (arrival.eager_len, arrival.remainder) = (0, Remainder::Descriptor(Packed(descriptor)));
                }
                self.deliver(&arrival, bytes, true);
            }
            (Kind::Bundle, _) => self.handle_bundle(sender, bytes.bytes),
            (Kind::FirstFragment | Kind::EagerData, _) => self.handle_fragment(sender, header, bytes),
            (Kind::Data, _) => {
                if let Some(receive) = self.find_request(sender, value).filter(|it| it.phase.get() == Phase::Receiving)
                {
                    self.handle_data(receive, len, payload);
                }
            }
            _ => self.handle_control(sender, Control { key, ..Control::new(kind, send_id, value) }),
        }
    }
}
