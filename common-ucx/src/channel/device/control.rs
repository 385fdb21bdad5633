//! The messages with which two ranks of a node pass device fragments through CUDA IPC.
//!
//! A large message within a node starts with an RTS that has no payload. A receiver with a device buffer sends
//! [`ACCEPT_IPC`] before its CTS. The sender then packs fragments into device staging buffers, and the receiver unpacks
//! them through CUDA IPC. The program's own memory is never exported, so no peer's mapping keeps it allocated. Without
//! IPC, the sender streams the fragments through shared memory.

use std::mem;

use crate::channel::Channel;
use crate::envelope::{Envelope, HandlerId};
use crate::gpu::{self, IpcHandle, Packed};
use crate::list::Handle;
use crate::peer::TransportKind;
use crate::{Buffer, Peer};

use super::send::SendState;

/// To the sender: the receive buffer is in device memory.
pub(super) const ACCEPT_IPC: u32 = 0;
/// To the receiver: the next fragment is packed.
pub(super) const FRAGMENT_READY: u32 = 1;
/// To the sender: the oldest fragment is unpacked.
pub(super) const FRAGMENT_DONE: u32 = 2;
/// To the sender: the first fragment cannot be mapped, so the message must go through shared memory.
pub(super) const MAPPING_FAILED: u32 = 3;
/// To the receiver: the layout is irregular or no staging buffer can be exported, so the message follows through shared memory.
pub(super) const DECLINE_IPC: u32 = 4;

/// Contains only integers, so any bytes are a valid value.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct ControlMessage {
    pub kind: u32,
    /// The inner request of the destination process.
    pub request_id: u32,
    /// This field and the next are sent only with [`FRAGMENT_READY`].
    pub len: usize,
    pub handle: IpcHandle,
}

impl Channel<'_> {
    /// Returns false, for a retry, if the connection to `peer` has no free space.
    pub(super) fn try_send_control(&mut self, peer: Handle<Peer>, mut message: ControlMessage) -> bool {
        let len =
            if message.kind == FRAGMENT_READY { size_of_val(&message) } else { mem::offset_of!(ControlMessage, len) };
        let buffer = Buffer::contiguous((&raw mut message).cast(), len);
        // SAFETY: `message` has `len` initialized bytes, and is copied during the call.
        peer.transport.get() == TransportKind::SharedMemory
            && unsafe { self.write_any_single_fragment(peer, HandlerId::DEVICE, Envelope::default(), &buffer) }
    }

    #[inline(never)]
    pub(in crate::channel) fn handle_device_control(&mut self, payload: &[u8]) {
        let mut message = ControlMessage::default();
        // SAFETY: the copy fits in `message`, for which any bytes are valid.
        unsafe { payload.as_ptr().copy_to((&raw mut message).cast(), payload.len().min(size_of_val(&message))) };
        let work = &mut self.state.device;
        if let FRAGMENT_READY | DECLINE_IPC = message.kind {
            // After `MAPPING_FAILED`, fragments that were already announced are ignored.
            let receive = work.receives.get_mut(&message.request_id).filter(|receive| receive.memory.is_none());
            let Some(receive) = receive else { return };
            if message.kind == FRAGMENT_READY {
                match receive.context.map_ipc_handle(&message.handle) {
                    Ok(address) => {
                        receive.unpacker.push_fragment(Packed::new(address), message.len);
                        return;
                    }
                    Err(cause) if receive.unpacker.next_offset() > 0 => gpu::abort_process(cause),
                    Err(cause) => {
                        self.process.record_fallback(format!("GPU messages are received without CUDA IPC: {cause}"))
                    }
                }
                work.peers_without_ipc.extend(receive.inner.peer.get().map(|peer| peer.name));
                receive.pending_replies = (MAPPING_FAILED, 1);
            }
            receive.stage(receive.inner.message_len(), false);
        } else if let Some(send) = work.sends.iter_mut().find(|send| send.inner.id == message.request_id) {
            match (message.kind, &mut send.state) {
                (ACCEPT_IPC, SendState::AwaitingCts { accepts_ipc }) => *accepts_ipc = true,
                (FRAGMENT_DONE, SendState::Ipc { packer, sent_count }) => {
                    packer.release_fragment();
                    *sent_count -= 1;
                }
                // Packs that are still running precede all later uses of their buffers on the same stream.
                (MAPPING_FAILED, state) => *state = SendState::AwaitingCts { accepts_ipc: false },
                _ => {}
            }
        }
    }
}
