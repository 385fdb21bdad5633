//! Receives into device buffers.

use crate::channel::Channel;
use crate::channel::transport::{Arrival, Remainder};
use crate::gpu::{Context, Gpu, Memory, Staging, UcxAccess, Unpacker};
use crate::peer::TransportKind;
use crate::request::Phase;
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, Outcome, Request};

use super::control::{ACCEPT_IPC, ControlMessage, FRAGMENT_DONE};

/// A message that is still arriving in a host staging buffer is unpacked in multiples of this size.
const UNPACK_STEP_BYTES: usize = 512 << 10;

pub(super) struct Receive {
    pub outer: Request,
    pub inner: Request,
    pub context: &'static Context,
    /// Only waits for the selected stream.
    pub staging: Staging,
    pub unpacker: Unpacker,
    /// The staging buffer that the inner request writes. It is allocated when a message has matched.
    pub memory: Option<Memory>,
    /// The sender's request, if the message was accepted for IPC.
    ipc_send_id: Option<u32>,
    /// The kind and number of control messages that are still to be sent.
    pub pending_replies: (u32, usize),
}

impl Receive {
    fn buffer(&self) -> Buffer {
        self.outer.buffer()
    }

    fn set_inner_buffer(&self, buffer: Buffer) {
        self.inner.message_buffer.set(MessageBuffer { buffer, ..self.inner.message_buffer.get() });
    }

    /// Makes the inner request receive a message of `message_len` bytes into a staging buffer.
    pub(super) fn stage(&mut self, message_len: usize, prefers_device: bool) {
        let len = message_len.min(self.buffer().len());
        let on_device = prefers_device.then(|| self.context.allocate_device(len)).flatten();
        let start = self.memory.insert(on_device.unwrap_or_else(|| self.context.allocate_host(len))).start();
        self.set_inner_buffer(Buffer::contiguous(start, len));
    }
}

impl Channel<'_> {
    /// Whether `request` is the inner request of a receive to device memory.
    pub(in crate::channel) fn is_device_receive(&self, request: Request) -> bool {
        self.state.device.is_busy && self.state.device.receives.contains_key(&request.id)
    }

    /// If `buffer` is a device buffer, starts `outer` and returns an inner request, which the caller must start as a
    /// receive with an empty buffer. It writes `buffer` after the selected stream's earlier work, if it `waits_for_stream`.
    ///
    /// # Safety
    /// `outer` is idle and owned by the caller, and `buffer` stays writable until it completes.
    #[inline(never)]
    pub unsafe fn create_inner_receive(
        &mut self,
        gpu: &Gpu,
        outer: Request,
        buffer: &Buffer,
        waits_for_stream: bool,
    ) -> Option<Request> {
        if gpu.is_known_host_buffer(buffer) {
            return None;
        }
        let mut staging = Staging::new(gpu);
        let context = staging.register_context(buffer)?;
        if waits_for_stream {
            staging.begin();
        }
        self.begin_outer(outer, Default::default(), buffer);
        let (inner, unpacker) = (self.process.get_request(), Unpacker::new(context, *buffer));
        let (memory, ipc_send_id, pending_replies) = (None, None, (FRAGMENT_DONE, 0));
        let receive = Receive { outer, inner, context, staging, unpacker, memory, ipc_send_id, pending_replies };
        self.state.device.receives.insert(inner.id, receive);
        Some(inner)
    }

    /// If `inner` belongs to a device receive, selects how the message that it has matched reaches the device.
    #[inline(never)]
    pub(in crate::channel) fn route_device_receive(&mut self, inner: Request, arrival: &Arrival) {
        let (work, Arrival { sender, len, send_id: request_id, remainder, .. }) = (&mut self.state.device, *arrival);
        let Some((gpu, mut receive)) = self.process.gpu().zip(work.receives.remove(&inner.id)) else { return };
        let may_use_ipc =
            matches!(remainder, Remainder::DeviceFragments) && !work.peers_without_ipc.contains(&sender.name);
        let buffer = receive.buffer();
        let access = match remainder {
            Remainder::Descriptor(_) if len <= buffer.len() => self.get_ucx_access(gpu, sender, &buffer),
            _ => UcxAccess::None,
        };
        if may_use_ipc
            && self.try_send_control(sender, ControlMessage { kind: ACCEPT_IPC, request_id, ..Default::default() })
        {
            // The channel reads only this buffer's length, unless IPC fails, which replaces it.
            receive.set_inner_buffer(buffer);
            receive.ipc_send_id = Some(request_id);
        } else if access == UcxAccess::Direct && receive.staging.poll_events() {
            receive.set_inner_buffer(buffer);
        } else {
            receive.stage(len, access != UcxAccess::None);
        }
        self.state.device.receives.insert(inner.id, receive);
    }

    /// Returns true when the receive has completed.
    pub(super) fn advance_receive(&mut self, receive: &mut Receive) -> bool {
        let Receive { outer, inner, .. } = *receive;
        if inner.phase.get() == Phase::Posted {
            return false;
        }
        if let Some(memory) = &receive.memory {
            let arrived_len = match inner.phase.get() {
                Phase::Receiving | Phase::WithUcp => {
                    inner.transferred_bytes.get().min(inner.buffer_len()) / UNPACK_STEP_BYTES * UNPACK_STEP_BYTES
                }
                _ if inner.is_complete() && inner.outcome() == Outcome::Delivered => inner.buffer_len(),
                _ => 0,
            };
            let offset = receive.unpacker.next_offset();
            if arrived_len > offset {
                receive.unpacker.push_fragment(memory.as_packed().skip(offset), arrived_len - offset);
            }
        }
        let is_ipc = receive.ipc_send_id.is_some() && receive.memory.is_none();
        if !receive.unpacker.is_idle() && receive.staging.poll_events() {
            // SAFETY: the selected stream has completed. The owner keeps the buffer valid, and the sender or
            // `receive.memory` each fragment, until the unpacker reports the fragment complete.
            let completed_count = unsafe { receive.unpacker.poll() };
            receive.pending_replies.1 += if is_ipc { completed_count } else { 0 };
        }
        if let Some((sender, request_id)) = inner.peer.get().zip(receive.ipc_send_id) {
            let (kind, count) = &mut receive.pending_replies;
            let reply = ControlMessage { kind: *kind, request_id, ..Default::default() };
            while *count > 0 && self.try_send_control(sender, reply) {
                *count -= 1;
            }
            let has_failed = sender.transport.get() != TransportKind::SharedMemory;
            let has_all = receive.unpacker.next_offset() == inner.transfer_limit.get();
            if is_ipc && receive.unpacker.is_idle() && (has_failed || has_all && *count == 0) {
                inner.outcome.set(if has_all { Outcome::Delivered } else { Outcome::Failed });
                self.complete_receive(inner);
            }
        }
        let is_complete = inner.is_complete() && receive.unpacker.is_idle();
        if is_complete {
            self.complete_outer(outer, inner);
        }
        is_complete
    }
}
