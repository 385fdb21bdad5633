//! Reads and writes a peer's memory without its help: by single copy on a node, and by RDMA between hosts.

use std::ptr::{self, NonNull};

use tandem_shm::{Direction, RemoteMemory};
use ucx1_sys::*;

use super::Channel;
use crate::events::on_sent;
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::request::{Request, SendOptions};
use crate::ucp::get_status;
use crate::{Buffer, with_float_traps_masked};

/// Memory of this process that peers may access by RDMA, until [`Channel::deregister_memory`].
pub struct Registration {
    handle: NonNull<ucp_mem>,
    /// What a peer passes to [`Channel::unpack_key`].
    pub packed_key: Vec<u8>,
}

/// Grants access to a peer's [`Registration`], until [`Channel::destroy_key`].
pub struct RemoteKey(NonNull<ucp_rkey>);

impl Channel<'_> {
    /// The memory of `peer`, if it is on this node, allows single copy, and is not waiting in an MPI call on a core of its own.
    pub fn open_absent_peer_memory(&mut self, peer: Handle<Peer>) -> Option<RemoteMemory> {
        peer.check_activity(|activity| !self.process.may_spin() || !activity.is_waiting())
            .then(|| self.open_memory(peer))?
    }

    /// The shared area of the segment of `peer`, which may be this process. It stays mapped while a communicator has the peer.
    pub fn find_shared_area(&mut self, peer: Handle<Peer>) -> Option<*mut u8> {
        self.open_transport(peer);
        let start = match peer.transport.get() {
            TransportKind::Loopback => self.state.shared_memory.segment.as_ref()?.start(),
            _ => self.link(peer).mapping.as_ref()?.as_mut_ptr(),
        };
        Some(tandem_shm::find_shared_area(start))
    }

    /// Whether both this process and `peer` have RDMA devices, and messages between them use the network.
    pub fn has_rdma_link(&mut self, peer: Handle<Peer>) -> bool {
        self.open_transport(peer);
        self.process.worker().has_rdma()
            && peer.transport.get() == TransportKind::Network
            && peer.modex_data(self.process.runtime()).is_ok_and(|modex_data| modex_data.has_rdma)
    }

    /// Fails if the NIC cannot pin the memory.
    ///
    /// # Safety
    /// Peers may read and write the `len` bytes of host memory at `start` until the result is deregistered.
    pub unsafe fn register_memory(&mut self, start: *mut u8, len: usize) -> Option<Registration> {
        let worker = self.process.worker();
        let mut registration = Registration { handle: worker.register(start, len)?, packed_key: Vec::new() };
        let (api, mut key, mut key_len) = (worker.api(), ptr::null_mut(), 0);
        // SAFETY: the handle is live, and the key is copied before it is released.
        unsafe {
            if api.ucp_rkey_pack(worker.context(), registration.handle.as_ptr(), &mut key, &mut key_len) != UCS_OK {
                self.deregister_memory(registration);
                return None;
            }
            registration.packed_key.extend(std::slice::from_raw_parts(key.cast::<u8>(), key_len));
            api.ucp_rkey_buffer_release(key);
        }
        Some(registration)
    }

    /// # Safety
    /// `registration` is from this channel.
    pub unsafe fn deregister_memory(&mut self, registration: Registration) {
        // SAFETY: the caller guarantees the handle's worker, and gives up the handle.
        unsafe { self.process.worker().deregister(registration.handle) }
    }

    /// # Safety
    /// `packed_key` is that of a live [`Registration`] of `peer`.
    pub unsafe fn unpack_key(&mut self, peer: Handle<Peer>, packed_key: &[u8]) -> Option<RemoteKey> {
        let (endpoint, api, mut key) = (self.get_endpoint(peer).ok()?, self.process.worker().api(), ptr::null_mut());
        // SAFETY: the endpoint is open, and the caller guarantees the key.
        let unpack = || unsafe { api.ucp_ep_rkey_unpack(endpoint, packed_key.as_ptr().cast(), &mut key) };
        (with_float_traps_masked(unpack) == UCS_OK).then_some(RemoteKey(NonNull::new(key)?))
    }

    /// # Safety
    /// `key` is from this channel, and no transfer uses it.
    pub unsafe fn destroy_key(&mut self, key: RemoteKey) {
        // SAFETY: the caller guarantees the key.
        unsafe { self.process.worker().api().ucp_rkey_destroy(key.0.as_ptr()) }
    }

    /// Starts a copy between the `len` bytes at `local` and the peer's `address`. A write completes when `local` may be
    /// reused, and is visible at the peer after [`Self::start_remote_flush`].
    ///
    /// # Safety
    /// The caller owns the idle `request`. The NIC can register `local`, which stays valid until the request completes.
    /// `key` is for `peer`, and covers the range at `address`.
    pub unsafe fn start_remote_access(
        &mut self,
        request: Request,
        (peer, key, address): (Handle<Peer>, &RemoteKey, u64),
        direction: Direction,
        local: *mut u8,
        len: usize,
    ) {
        let (local, key) = (local.cast(), key.0.as_ptr());
        // SAFETY: the caller guarantees the request, the key and both ranges.
        self.start_on_endpoint(request, peer, |api, endpoint, parameters| unsafe {
            match direction {
                Direction::Read => api.ucp_get_nbx(endpoint, local, len, address, key, parameters),
                Direction::Write => api.ucp_put_nbx(endpoint, local, len, address, key, parameters),
            }
        });
    }

    /// Completes `request` when the earlier accesses to `peer` are complete at both ends.
    ///
    /// # Safety
    /// The caller owns the idle `request`.
    pub unsafe fn start_remote_flush(&mut self, request: Request, peer: Handle<Peer>) {
        // SAFETY: the endpoint is open.
        self.start_on_endpoint(request, peer, |api, endpoint, parameters| unsafe {
            api.ucp_ep_flush_nbx(endpoint, parameters)
        });
    }

    /// The operation of `start` completes like an empty send.
    fn start_on_endpoint(
        &mut self,
        request: Request,
        peer: Handle<Peer>,
        start: impl FnOnce(&Ucp, ucp_ep_h, &ucp_request_param_t) -> ucs_status_ptr_t,
    ) {
        self.begin_send(request, peer, Default::default(), &Buffer::EMPTY, SendOptions::default());
        request.may_retry_packed.set(false);
        request.header.take();
        let Ok(endpoint) = self.get_endpoint(peer) else { return self.fail_send(request) };
        let mut parameters = self.make_parameters(request, None).2;
        parameters.op_attr_mask &= !UCP_OP_ATTR_FIELD_DATATYPE;
        parameters.cb.send = Some(on_sent);
        let status = get_status(with_float_traps_masked(|| start(self.process.worker().api(), endpoint, &parameters)));
        if status != UCS_INPROGRESS {
            self.handle_send_completion(request, status);
        }
    }
}
