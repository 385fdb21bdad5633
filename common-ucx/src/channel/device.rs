//! Tracks the transfers of device buffers.
//!
//! The caller's request, the outer one, is never in the channel's queues. An inner request does the transfer, on a host
//! staging buffer or on contiguous device memory that only UCP accesses.

mod control;
mod receive;
mod send;

use std::mem;

use rustc_hash::{FxHashMap, FxHashSet};
use ucx1_sys::*;

use self::receive::Receive;
pub use self::send::CopyCompletion;
use self::send::Send;
use super::Channel;
use crate::envelope::{Envelope, HandlerId};
use crate::gpu::{self, Gpu, UcxAccess};
use crate::list::Handle;
use crate::peer::TransportKind;
use crate::request::Phase;
use crate::ucp::format_status;
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, Peer, PeerName, Request};

/// UCX never completes a copy on a device that has failed, so the device is checked at this interval.
const POLLS_PER_HEALTH_CHECK: u32 = 1 << 12;

#[derive(Default)]
pub(super) struct DeviceState {
    /// Whether any request may be pending.
    pub is_busy: bool,
    /// In call order.
    sends: Vec<Send>,
    /// The peers for which some send has not started.
    blocked_peers: FxHashSet<PeerName>,
    /// By the id of the inner request.
    receives: FxHashMap<u32, Receive>,
    conditions: Vec<(Request, Box<dyn FnMut() -> bool>)>,
    /// The peers whose staging buffers could not be mapped.
    peers_without_ipc: FxHashSet<PeerName>,
    poll_count: u32,
}

impl Channel<'_> {
    /// Whether UCX's progress may now call the driver in the current context, which only the program's threads have.
    pub(super) fn ucx_needs_cuda_context(&self) -> bool {
        self.state.device.is_busy && self.process.gpu().is_some_and(Gpu::ucx_uses_current_context)
    }

    /// UCX has no protocol between CUDA memory and a peer without CUDA support, and would never complete the transfer.
    fn get_ucx_access(&self, gpu: &Gpu, peer: Handle<Peer>, buffer: &Buffer) -> UcxAccess {
        match peer.modex_data(self.process.runtime()) {
            Ok(modex) if modex.has_cuda_support => {
                gpu.get_ucx_access(self.process, buffer, modex.shares_node_with(self.process.local_modex_data()))
            }
            _ => UcxAccess::None,
        }
    }

    /// Completes `request` as an empty transfer, in the first progress iteration in which `condition` returns true.
    ///
    /// # Safety
    /// `request` is idle and owned by the caller. `condition` is sound to call from any thread with the channel locked.
    #[cold]
    pub unsafe fn complete_when(&mut self, request: Request, condition: Box<dyn FnMut() -> bool>) {
        self.begin_outer(request, Default::default(), &Buffer::EMPTY);
        self.state.device.conditions.push((request, condition));
    }

    fn begin_outer(&mut self, outer: Request, key: (HandlerId, Envelope), buffer: &Buffer) {
        (self.state.device.is_busy, self.state.has_slow_path_work) = (true, true);
        self.begin(outer, None, key, buffer);
    }

    fn complete_outer(&mut self, outer: Request, inner: Request) {
        outer.envelope.set(inner.envelope());
        outer.message_buffer.set(MessageBuffer { message_len: inner.message_len(), ..outer.message_buffer.get() });
        outer.outcome.set(inner.outcome());
        outer.peer.set(inner.peer.get());
        // SAFETY: `inner` has completed, and the only structure that refers to it is being dropped.
        unsafe { self.process.release_request(inner) };
        self.complete(outer);
    }

    /// Marks `peer` as failed after UCP has failed `request`. A remote peer detects a failed link itself, but it cannot
    /// detect a failure that concerns device memory and would wait forever, so that exits the process.
    #[cold]
    pub(super) fn handle_ucp_failure(&mut self, request: Request, peer: Handle<Peer>, status: ucs_status_t) {
        let (process, cause) = (self.process, format_status(self.process.worker().api(), status));
        let is_on_node =
            peer.modex_data(process.runtime()).is_ok_and(|modex| modex.shares_node_with(process.local_modex_data()));
        let may_concern_device = |gpu: &Gpu| is_on_node || gpu.is_device_buffer(&request.buffer());
        if peer.transport.get() != TransportKind::Failed && process.gpu().is_some_and(may_concern_device) {
            let [local, remote] = [process.name(), peer.name].map(|name| process.runtime().get_peer_label(name));
            gpu::abort_process(format_args!("UCX failed on {local}, in a transfer with {remote}: {cause}"));
        }
        self.fail_peer(peer, cause);
    }

    /// Cancels the inner request of `outer`, if that is a device request which has not matched.
    #[cold]
    pub(super) fn cancel_device_request(&mut self, outer: Request) {
        self.state.device.sends.iter_mut().for_each(|send| send.needs_cancel |= send.outer == outer);
        let receive = self.state.device.receives.values().find(|receive| receive.outer == outer);
        if let Some(inner) = receive.map(|receive| receive.inner).filter(|inner| inner.phase.get() == Phase::Posted) {
            self.cancel(inner);
        }
    }

    /// Advances the device requests, and returns the number that completed.
    #[cold]
    pub(super) fn poll_device(&mut self) -> usize {
        if !self.state.device.is_busy {
            return 0;
        }
        let count_pending = |work: &DeviceState| work.sends.len() + work.receives.len() + work.conditions.len();
        let work = &mut self.state.device;
        let initial_count = count_pending(work);
        work.poll_count = work.poll_count.wrapping_add(1);
        if work.poll_count.is_multiple_of(POLLS_PER_HEALTH_CHECK) {
            let sends = work.sends.iter().map(|send| (send.inner, &send.staging));
            let all = sends.chain(work.receives.values().map(|receive| (receive.inner, &receive.staging)));
            all.filter(|(inner, _)| inner.phase.get() == Phase::WithUcp)
                .for_each(|(_, staging)| staging.check_health());
        }
        work.blocked_peers.clear();
        let mut sends = mem::take(&mut self.state.device.sends);
        sends.retain_mut(|send| !self.advance_send(send));
        self.state.device.sends = sends;
        let mut receives = mem::take(&mut self.state.device.receives);
        receives.retain(|_, receive| !self.advance_receive(receive));
        self.state.device.receives = receives;
        let mut conditions = mem::take(&mut self.state.device.conditions);
        conditions.extract_if(.., |(_, condition)| condition()).for_each(|(request, _)| self.complete(request));
        self.state.device.conditions = conditions;
        let pending_count = count_pending(&self.state.device);
        self.state.device.is_busy = pending_count > 0;
        initial_count - pending_count
    }
}

/// Sets the memory type of the `len` bytes at `start` in `parameters`, so that UCP does not look it up.
#[cold]
pub(super) fn set_memory_type(gpu: &Gpu, start: *mut u8, len: usize, parameters: &mut ucp_request_param_t) {
    let is_on_device = gpu.is_device_buffer(&Buffer::contiguous(start, len));
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    parameters.memory_type = if is_on_device { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST };
}
