//! The receiving side of every transport: matches a message, and moves it into the receive's buffer.

use tandem_shm::Activity;

use super::Channel;
use super::shared_memory::PREFERS_SINGLE_COPY;
use super::transport::{Arrival, Control, Incoming, Payload, Remainder};
use crate::envelope::{Envelope, Kind};
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Phase, Request};
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, ReduceOnReceive};

/// Stores `payload`, which starts at `offset` in its message, and drops the bytes past the end of `buffer`.
///
/// # Safety
/// The buffer is writable, and the reduction's operand is readable.
#[inline(always)]
pub(super) unsafe fn store(buffer: &Buffer, reduction: Option<&ReduceOnReceive>, offset: usize, payload: Payload) {
    let (source, len) = (payload.bytes.as_ptr(), payload.bytes.len().min(buffer.len().saturating_sub(offset)));
    // SAFETY: `len` stays within the payload, the buffer and the operand.
    unsafe {
        match (reduction, buffer.as_contiguous()) {
            _ if len == 0 => {}
            (Some(reduction), Some(result)) => {
                let operand = reduction.operand.add(offset);
                let (left, right) = if reduction.incoming_is_left { (source, operand) } else { (operand, source) };
                (reduction.kernel)(left, right, result.add(offset), len);
            }
            (_, None) if !payload.is_cached => buffer.unpack_shared(offset, source, len),
            _ => buffer.unpack(offset, source, len),
        }
    }
}

/// # Safety
/// `receive` has started and is not complete.
#[inline(always)]
pub(super) unsafe fn store_in_request(receive: Request, offset: usize, payload: Payload) {
    // SAFETY: the receive's owner keeps its buffer and operand valid, and nothing sets these cells during the call.
    unsafe {
        store(
            &(*receive.message_buffer.as_ptr()).buffer,
            (*receive.reduce_on_receive.as_ptr()).as_ref(),
            offset,
            payload,
        )
    }
}

/// The receive's buffer, if the message's bytes can be copied there unchanged.
pub(super) fn get_direct_target(receive: Request) -> Option<*mut u8> {
    receive.buffer().as_contiguous().filter(|_| receive.reduce_on_receive.get().is_none())
}

#[inline(always)]
pub(super) fn set_match(receive: Request, envelope: Envelope, message_len: usize) {
    receive.envelope.set(envelope);
    receive.message_buffer.set(MessageBuffer { message_len, buffer: receive.buffer() });
}

impl Channel<'_> {
    /// Passes a message to the receive that it matches, or else to its handler's unexpected queue. Unless `may_enqueue`,
    /// an unexpected message is left to the caller and the result is false.
    #[inline(always)]
    pub(super) fn deliver(&mut self, arrival: &Arrival, payload: Payload, may_enqueue: bool) -> bool {
        match self.state.handlers[arrival.handler.index()].as_mut().and_then(|it| it.match_posted(arrival.envelope)) {
            Some(receive) => self.start_receive(receive, arrival, payload),
            // A copy, so that the caller's value can stay in registers.
            None if may_enqueue => self.enqueue_unexpected(*arrival, payload.bytes),
            None => return false,
        }
        true
    }

    /// Starts a receive that has matched `arrival`. `payload` has the bytes that have arrived.
    #[inline(always)]
    pub(super) fn start_receive(&mut self, receive: Request, arrival: &Arrival, payload: Payload) {
        let is_complete = arrival.kind == Kind::Eager && payload.bytes.len() == arrival.len;
        if !is_complete || self.state.device.is_busy {
            return self.start_long_receive(receive, *arrival, payload);
        }
        set_match(receive, arrival.envelope, arrival.len);
        // SAFETY: the receive was posted or prepared.
        unsafe { store_in_request(receive, 0, payload) };
        self.complete_receive(receive);
    }

    #[inline(never)]
    fn start_long_receive(&mut self, receive: Request, arrival: Arrival, payload: Payload) {
        let Arrival { sender, len, send_id, remainder, .. } = arrival;
        if self.state.device.is_busy {
            self.route_device_receive(receive, &arrival);
        }
        set_match(receive, arrival.envelope, len);
        let limit = match remainder {
            Remainder::ActiveMessage => len,
            _ => len.min(receive.buffer_len()).max(arrival.eager_len as usize),
        };
        if payload.bytes.len() < arrival.eager_len as usize {
            self.link(sender).incoming = Some(Incoming::Matched(receive));
            // The sender may have failed while the message was unexpected.
            self.monitor_source(sender);
        }
        receive.phase.set(Phase::Receiving);
        receive.is_tracked.set(true);
        receive.is_receive.set(true);
        self.state.long_receives.push(receive);
        receive.peer.set(Some(sender));
        receive.remote_id.set(send_id);
        receive.remote_address.set(if let Remainder::Address(address) = remainder { address.0 } else { 0 });
        receive.awaits_cts.set(arrival.kind != Kind::Eager);
        receive.eager_bytes.set(arrival.eager_len as usize);
        receive.transferred_bytes.set(0);
        receive.transfer_limit.set(limit);
        if let Remainder::LocalSend = remainder {
            let source = self.process.requests.find(send_id).buffer();
            // SAFETY: both requests are incomplete, and the source of a reducing receive is contiguous.
            unsafe {
                match source.as_contiguous().filter(|_| len > 0) {
                    Some(start) => {
                        store_in_request(receive, 0, Payload::cached(std::slice::from_raw_parts(start, len)))
                    }
                    None => source.copy_to(&receive.buffer()),
                }
            }
            receive.transferred_bytes.set(limit);
        }
        if len > self.process.settings().eager_limit.0 && sender.transport.get() == TransportKind::SharedMemory {
            // SAFETY: the transport has been checked.
            unsafe { self.select_receive_method(receive, sender) };
        }
        // A single copy starts after the eager bytes. A sender that is still writing those may be about to wait.
        let address = receive.remote_address.get();
        if address == 0 || address < PREFERS_SINGLE_COPY && sender.check_activity(Activity::is_waiting) {
            self.send_cts(receive, sender);
        }
        match remainder {
            Remainder::Descriptor(descriptor) => self.fetch_from_network(receive, descriptor.0, len),
            _ => self.continue_receive(receive, payload),
        }
    }

    /// Copies the bytes after the eager ones from the sender if that is faster, and tells it to send the rest.
    fn send_cts(&mut self, receive: Request, sender: Handle<Peer>) {
        if !receive.awaits_cts.take() {
            return;
        }
        if receive.remote_address.get() != 0 && receive.transferred_bytes.get() == receive.eager_bytes.get() {
            self.read_from_sender(receive, sender);
        }
        let range = [receive.transferred_bytes.get() as u64, receive.transfer_limit.get() as u64];
        let mut cts = Control { range, ..Control::new(Kind::Cts, receive.remote_id.get(), receive.id) };
        cts.key.1.context = self.select_target_address(receive);
        self.send_control(sender, cts);
        self.monitor_source(sender);
    }

    /// Stores the next eager bytes of the latest message from `sender`.
    pub(super) fn continue_eager_message(&mut self, sender: Handle<Peer>, payload: Payload) {
        match self.link(sender).incoming {
            Some(Incoming::Unexpected(message)) => message.append(payload.bytes),
            Some(Incoming::Matched(receive)) => self.continue_receive(receive, payload),
            None => {}
        }
    }

    /// Stores the next bytes of a matched message.
    pub(super) fn continue_receive(&mut self, receive: Request, payload: Payload) {
        // SAFETY: the receive is incomplete until it has `transfer_limit` bytes.
        unsafe { self.store_fragment(receive, payload) };
        self.count_received_bytes(receive, payload.bytes.len());
    }

    pub(super) fn count_received_bytes(&mut self, receive: Request, len: usize) {
        receive.transferred_bytes.update(|received_len| received_len + len);
        if receive.transferred_bytes.get() == receive.eager_bytes.get()
            && let Some(sender) = receive.peer.get()
        {
            self.send_cts(receive, sender);
        }
        if receive.transferred_bytes.get() >= receive.transfer_limit.get() {
            self.complete_receive(receive);
        }
    }

    /// The request `id` that `peer` has named, unless it has failed since.
    pub(super) fn find_request(&self, peer: Handle<Peer>, id: u32) -> Option<Request> {
        let request = self.process.requests.find(id);
        (!request.is_complete() && request.peer.get() == Some(peer)).then_some(request)
    }

    pub(super) fn handle_control(&mut self, peer: Handle<Peer>, control: Control) {
        let id = match control.kind {
            Kind::Credit => return self.add_credit(peer, control.value),
            Kind::Cancel => return self.handle_cancel(peer, control),
            Kind::Written => control.value,
            _ => control.send_id,
        };
        let Some(request) = self.find_request(peer, id) else { return };
        if control.kind == Kind::Written {
            return self.count_received_bytes(request, control.range[0] as usize);
        }
        if control.kind == Kind::Cts && request.awaits_cts.take() {
            let [copied_len, limit] = control.range.map(|offset| request.message_len().min(offset as usize));
            request.remote_id.set(control.value);
            request.remote_address.set(control.key.1.context);
            request.transferred_bytes.update(|sent_len| sent_len.max(copied_len));
            request.transfer_limit.set(limit);
        } else if control.kind != Kind::Cts && request.awaits_cancel_reply.take() {
            request.outcome.set(if control.kind == Kind::Cancelled {
                crate::Outcome::Cancelled
            } else {
                request.outcome()
            });
        }
        if request.phase.get() == Phase::AwaitingReply {
            self.update_send_state(request, peer);
        }
    }
}
