//! Sends of device buffers, and the sends that are queued behind one to keep the matching order.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::channel::Channel;
use crate::channel::network::Network;
use crate::channel::shared_memory::{DEVICE_ADDRESS, FRAGMENT_ALIGNMENT};
use crate::channel::transport::Transport;
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::gpu::{self, Access, Context, Gpu, Packer, Staging, UcxAccess};
use crate::list::Handle;
use crate::peer::TransportKind;
use crate::request::SendOptions;
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, Peer, Request};

use super::control::{ControlMessage, DECLINE_IPC, FRAGMENT_READY};

/// Becomes true when a send has copied its device buffer, which the program may then modify.
#[derive(Clone, Default)]
pub struct CopyCompletion(Arc<AtomicBool>);

impl CopyCompletion {
    pub fn get(&self) -> bool {
        self.0.load(Acquire)
    }
}

pub(super) enum SendState {
    /// The inner request has not started.
    Queued,
    /// The inner request transfers `Send::buffer` like any other send.
    Started,
    AwaitingCts {
        accepts_ipc: bool,
    },
    /// The receiver has been notified of `sent_count` fragments that it has not unpacked yet.
    Ipc {
        packer: Packer,
        sent_count: usize,
    },
    /// [`DECLINE_IPC`] has to be sent.
    Declining,
    /// Over the network, UCP transfers the oldest fragment for `carrier`.
    Streaming {
        packer: Packer,
        carrier: Option<Request>,
    },
}

pub(super) struct Send {
    pub outer: Request,
    pub inner: Request,
    peer: Handle<Peer>,
    pub staging: Staging,
    buffer: Buffer,
    /// The context of `buffer`, if it is to be sent in fragments.
    fragment_context: Option<&'static Context>,
    pub state: SendState,
    copied: Option<CopyCompletion>,
    /// The program has cancelled `outer`, and `inner` has not been cancelled yet.
    pub needs_cancel: bool,
}

impl Channel<'_> {
    /// Whether a send of `buffer` to `peer` must use [`Self::send_with_gpu`].
    #[inline(never)]
    pub fn must_defer(&self, gpu: &Gpu, peer: Handle<Peer>, buffer: &Buffer) -> bool {
        self.state.device.blocked_peers.contains(&peer.name) || gpu.is_device_buffer(buffer)
    }

    /// [`Self::send`] for a buffer in any memory. It starts after the earlier work on the selected stream, if it
    /// `waits_for_stream`.
    ///
    /// # Safety
    /// `outer` is idle and owned by the caller, and `buffer` stays readable until it completes.
    #[cold]
    pub unsafe fn send_with_gpu(
        &mut self,
        gpu: &Gpu,
        outer: Request,
        peer: Handle<Peer>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
        (options, waits_for_stream): (SendOptions, bool),
    ) {
        if !self.must_defer(gpu, peer, buffer) {
            // SAFETY: `buffer` is in host memory, and the caller guarantees that it and the request are valid.
            return unsafe { self.send(outer, peer, key, buffer, options) };
        }
        self.begin_outer(outer, key, buffer);
        outer.options.set(options);
        self.defer_send(gpu, outer, peer, waits_for_stream, None);
    }

    /// Starts a standard send of a copy of the device buffer `buffer`.
    ///
    /// # Safety
    /// `outer` is idle and owned by the caller, and `buffer` stays readable until the result becomes true.
    #[cold]
    pub unsafe fn send_copy(
        &mut self,
        gpu: &Gpu,
        outer: Request,
        peer: Handle<Peer>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
    ) -> CopyCompletion {
        let copied = CopyCompletion::default();
        self.begin_outer(outer, key, buffer);
        outer.options.take();
        self.defer_send(gpu, outer, peer, true, Some(copied.clone()));
        copied
    }

    fn defer_send(
        &mut self,
        gpu: &Gpu,
        outer: Request,
        peer: Handle<Peer>,
        waits_for_stream: bool,
        copied: Option<CopyCompletion>,
    ) {
        let (mut buffer, mut staging, mut fragment_context) = (outer.buffer(), Staging::new(gpu), None);
        if let Some(context) = staging.register_context(&buffer) {
            self.open_transport(peer);
            match peer.transport.get() {
                TransportKind::SharedMemory
                    if buffer.len() > self.process.settings().device_eager_limit.0 && copied.is_none() =>
                {
                    fragment_context = Some(context);
                }
                TransportKind::Network => match self.get_ucx_access(gpu, peer, &buffer) {
                    UcxAccess::Direct if copied.is_none() => {}
                    access
                        if (self.get_device_fragment_len(peer) + 1..=u32::MAX as usize).contains(&buffer.len())
                            && copied.is_none()
                            && (access == UcxAccess::None || !gpu::is_efficient(&buffer)) =>
                    {
                        fragment_context = Some(context);
                    }
                    UcxAccess::None => staging.replace(&mut buffer, Access::Read),
                    _ => staging.replace_on_device(context, &mut buffer),
                },
                _ => staging.replace(&mut buffer, Access::Read),
            }
        }
        if waits_for_stream {
            staging.begin();
        }
        let (inner, state) = (self.process.get_request(), SendState::Queued);
        let mut send =
            Send { outer, inner, peer, staging, buffer, fragment_context, state, copied, needs_cancel: false };
        if !self.advance_send(&mut send) {
            self.state.device.sends.push(send);
        }
    }

    /// The size of a fragment in host memory.
    fn get_device_fragment_len(&self, peer: Handle<Peer>) -> usize {
        let (settings, is_remote) = (self.process.settings(), peer.transport.get() == TransportKind::Network);
        let len = if is_remote { settings.device_network_fragment.0 } else { settings.device_fragment.0 };
        len.clamp(1, u32::MAX as usize).next_multiple_of(FRAGMENT_ALIGNMENT)
    }

    /// Returns true when the send has completed.
    pub(super) fn advance_send(&mut self, send: &mut Send) -> bool {
        let Send { outer, inner, peer, .. } = *send;
        if let SendState::Queued = send.state {
            // SAFETY: the owner keeps the buffer valid until `outer` completes, and `send` is polled until then.
            let is_loaded = unsafe { send.staging.poll_load() };
            if let Some(copied) = send.copied.take_if(|_| is_loaded) {
                copied.0.store(true, Release);
            }
            if !is_loaded || self.state.device.blocked_peers.contains(&peer.name) || !self.try_start_send(send) {
                self.state.device.blocked_peers.insert(peer.name);
                return false;
            }
        }
        if mem::take(&mut send.needs_cancel) && !inner.is_complete() {
            self.cancel(inner);
        }
        if let Some(context) =
            send.fragment_context.filter(|_| !inner.is_complete() && !matches!(send.state, SendState::Started))
        {
            self.advance_fragments(send, context);
        }
        let is_complete = inner.is_complete();
        if is_complete {
            self.complete_outer(outer, inner);
        }
        is_complete
    }

    /// Returns false, for a retry, if the connection has no free space for the RTS.
    fn try_start_send(&mut self, send: &mut Send) -> bool {
        let Send { outer, inner, peer, buffer, .. } = *send;
        let (key, options) = ((outer.handler.get(), outer.envelope()), outer.options.get());
        if send.fragment_context.is_none() || !peer.transport.get().is_connected() {
            let _relaxed = self.process.gpu().map(Gpu::relax_capture_mode);
            // SAFETY: `inner` is idle. The buffer is in host memory, unless UCP transfers it or the peer has failed.
            unsafe { self.send(inner, peer, key, &buffer, options) };
            send.state = SendState::Started;
            return true;
        }
        // The inner request has no layout, because its buffer is later replaced with packed fragments.
        self.begin_send(inner, peer, key, &Buffer::contiguous(std::ptr::null_mut(), buffer.len()), options);
        if peer.transport.get() == TransportKind::Network {
            self.send_envelope(inner, peer, Kind::Rts);
            self.state.sent.ucp += 1;
        } else if !peer.has_pending_sends.get() && self.write_head(inner, peer, Kind::Rts, 0, DEVICE_ADDRESS) {
            self.state.sent.shared_memory += 1;
        } else {
            return false;
        }
        self.track_slow_send(inner);
        send.state = SendState::AwaitingCts { accepts_ipc: false };
        true
    }

    /// Advances a send whose RTS has been sent, and completes its inner request after the last fragment.
    fn advance_fragments(&mut self, send: &mut Send, context: &'static Context) {
        let Send { inner, peer, buffer, .. } = *send;
        if let SendState::Streaming { packer, carrier: carrier @ Some(_) } = &mut send.state {
            let Some(carrier) = carrier.take_if(|carrier| carrier.is_complete()) else { return };
            // SAFETY: the carrier has completed, and only this state referred to it.
            unsafe { self.process.release_request(carrier) };
            packer.release_fragment();
        }
        if !peer.transport.get().is_connected() {
            match &send.state {
                SendState::Ipc { packer, .. } | SendState::Streaming { packer, .. } if !packer.is_idle() => {}
                _ => self.fail_send(inner),
            }
            return;
        }
        if inner.awaits_cts.get() || inner.awaits_cancel_reply.get() {
            return;
        }
        let fragment_len = self.get_device_fragment_len(peer);
        let source = buffer.slice(0..inner.transfer_limit.get());
        let control = ControlMessage { request_id: inner.remote_id.get(), ..Default::default() };
        let start_streaming =
            || SendState::Streaming { packer: Packer::for_host(context, source, fragment_len), carrier: None };
        if let SendState::AwaitingCts { accepts_ipc } = send.state {
            send.state = match (accepts_ipc && gpu::is_efficient(&source)).then(|| Packer::for_ipc(context, source)) {
                None if accepts_ipc => SendState::Declining,
                None => start_streaming(),
                Some(Ok(packer)) => SendState::Ipc { packer, sent_count: 0 },
                Some(Err(cause)) => {
                    self.process.record_fallback(format!("a GPU message was sent without CUDA IPC: {cause}"));
                    SendState::Declining
                }
            };
        }
        if let SendState::Declining = send.state
            && self.try_send_control(peer, ControlMessage { kind: DECLINE_IPC, ..control })
        {
            send.state = start_streaming();
        }
        let packer = match &mut send.state {
            SendState::Ipc { packer, sent_count } => {
                // SAFETY: the selected stream has completed, and the buffer is valid until the packer is complete.
                while let Some(fragment) = unsafe { packer.poll_fragment(*sent_count) }
                    && let (len, Some(handle)) = (fragment.range.len(), fragment.memory.ipc_handle())
                    && self.try_send_control(peer, ControlMessage { kind: FRAGMENT_READY, len, handle, ..control })
                {
                    *sent_count += 1;
                }
                packer
            }
            SendState::Streaming { packer, carrier } if peer.transport.get() == TransportKind::Network => {
                // SAFETY: the selected stream has completed, and the buffer is valid until the packer is complete.
                *carrier = unsafe { packer.poll_fragment(0) }.map(|fragment| {
                    inner.awaits_cts.set(fragment.range.end < buffer.len());
                    let (carrier, part) =
                        (self.process.get_request(), Buffer::contiguous(fragment.memory.start(), fragment.range.len()));
                    self.begin_send(carrier, peer, Default::default(), &part, SendOptions::default());
                    carrier.remote_id.set(inner.remote_id.get());
                    Network.resume_send(self, carrier, peer);
                    carrier
                });
                packer
            }
            SendState::Streaming { packer, .. } => {
                // SAFETY: the selected stream has completed, and the buffer is valid until the packer is complete.
                while let Some(fragment) = unsafe { packer.poll_fragment(0) } {
                    // `write_fragments` indexes the buffer by message offset, and reads only within the fragment's range.
                    let (range, total) = (fragment.range.clone(), buffer.len());
                    let buffer = Buffer::contiguous(fragment.memory.start().wrapping_sub(range.start), total);
                    inner.message_buffer.set(MessageBuffer { buffer, message_len: total });
                    if !self.write_fragments(inner, peer, Kind::Data, range.end, usize::MAX) {
                        return;
                    }
                    packer.release_fragment();
                }
                packer
            }
            _ => return,
        };
        if packer.is_complete() {
            self.complete_send(inner);
        }
    }
}
