//! Opens the transport to a peer on first use, detects its failure, and closes it.

use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucx1_sys::*;

use super::loopback::Loopback;
use super::network::Network;
use super::shared_memory::SharedMemory;
use super::transport::{Link, Transport, Unreachable};
use super::{Channel, PollMode};
use crate::hooks::tcp;
use crate::list::Handle;
use crate::modex::ModexData;
use crate::peer::{Peer, TransportKind};
use crate::request::{Outcome, Phase};
use crate::ucp::{check_status, get_status};
use crate::{Error, PeerName, Result, with_float_traps_masked};

/// A peer of another job may have exited, and then never answers a flush.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const TIMER_CALLS_PER_LINK_CHECK: u32 = 4;
/// Enough turns to empty a full FIFO.
const TURNS_BEFORE_FAILURE: usize = 1024;

#[derive(Default)]
pub(super) struct Connections {
    pub endpoint_count: u64,
    has_failed_peer: bool,
    /// Whether some request may be waiting for a peer that has failed.
    has_failed_requests: bool,
    timer_count: u32,
    /// The number of communicators that contain each other job.
    job_references: FxHashMap<u32, usize>,
    /// The peers of disconnected jobs that have not consumed all of this rank's cells yet.
    closing: Vec<Handle<Peer>>,
}

pub(super) fn make_handle(peer: &Peer) -> Handle<Peer> {
    // SAFETY: peers are boxed, and are freed only with the common module.
    unsafe { Handle::new(NonNull::from(peer)) }
}

impl Channel<'_> {
    #[inline]
    pub fn peer(&mut self, name: PeerName) -> Handle<Peer> {
        let state = &mut *self.state;
        make_handle(state.peers.entry(name).or_insert_with(|| {
            state.links.push(Link::default());
            let modex_data = (name == self.process.name()).then(|| self.process.local_modex_data().clone());
            Box::new(Peer::new(name, state.links.len() - 1, modex_data))
        }))
    }

    pub(super) fn list_peers(&self) -> Vec<Handle<Peer>> {
        self.state.peers.values().map(|peer| make_handle(peer)).collect()
    }

    #[inline(always)]
    pub(super) fn open_transport(&mut self, peer: Handle<Peer>) -> &'static dyn Transport {
        if peer.transport.get() == TransportKind::Unopened {
            self.connect(peer).unwrap_or_else(|cause| self.fail_peer(peer, cause.to_string()));
        }
        match peer.transport.get() {
            TransportKind::SharedMemory => &SharedMemory,
            TransportKind::Network => &Network,
            TransportKind::Loopback => &Loopback,
            TransportKind::Failed | TransportKind::Unopened => &Unreachable,
        }
    }

    /// Makes a receive from `source` fail if that has failed or does so later, even if this rank never sends to it.
    #[inline(never)]
    pub(super) fn monitor_source(&mut self, source: Handle<Peer>) {
        self.open_transport(source);
        if source.transport.get() == TransportKind::Failed {
            (self.state.connections.has_failed_requests, self.state.has_slow_path_work) = (true, true);
        }
    }

    #[cold]
    fn connect(&mut self, peer: Handle<Peer>) -> Result<()> {
        let process = self.process;
        if peer.name == process.name() {
            peer.transport.set(TransportKind::Loopback);
            return Ok(());
        }
        let (modex_data, is_other_job) = (peer.modex_data(process.runtime())?, peer.name.job() != process.name().job());
        let key = modex_data.segment.filter(|_| modex_data.shares_node_with(process.local_modex_data()));
        if let (Some(key), Some(segment)) = (key, &mut self.state.shared_memory.segment) {
            match segment.map_peer(&key) {
                Ok(mapping) => {
                    // SAFETY: the link keeps the mapping until it is detached or the channel closes, and the peer is boxed.
                    unsafe { peer.connection.attach(&segment.local, mapping.as_mut_ptr(), is_other_job) };
                    self.link(peer).mapping = Some(mapping);
                    peer.transport.set(TransportKind::SharedMemory);
                    return Ok(());
                }
                Err(cause) if is_other_job && cause.kind() == std::io::ErrorKind::NotFound => {
                    return Err(Error::Runtime("it has exited".into()));
                }
                Err(cause) => process.record_fallback(format!("messages to an on-node peer use UCP: {cause}")),
            }
        }
        self.get_endpoint(peer)?;
        process.events.activate();
        self.link(peer).credit = self.state.flow_control.max_credit;
        peer.transport.set(TransportKind::Network);
        Ok(())
    }

    pub fn get_endpoint(&mut self, peer: Handle<Peer>) -> Result<ucp_ep_h> {
        if peer.transport.get() == TransportKind::Failed {
            return Err(peer.make_unreachable_error());
        }
        if peer.endpoint.get().is_null() {
            let (modex_data, worker) = (peer.modex_data(self.process.runtime())?, self.process.worker());
            let mut parameters = ucp_ep_params_t {
                field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.into(),
                address: modex_data.worker_address.as_ptr().cast(),
                ..Default::default()
            };
            if !modex_data.shares_node_with(self.process.local_modex_data()) {
                parameters.field_mask |= u64::from(UCP_EP_PARAM_FIELD_ERR_HANDLER);
                parameters.err_handler = self.process.events.error_handler();
                // Only TCP needs this mode to report a failed link. RDMA transports time out by themselves, and the
                // mode would disable their GPU pipelines. UCP requires both ends to select the same mode.
                if !(modex_data.has_rdma && worker.has_rdma()) {
                    parameters.field_mask |= u64::from(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
                    parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
                }
            }
            let mut endpoint = ptr::null_mut();
            // SAFETY: the worker is live, and the address is one that UCP packed.
            let status = with_float_traps_masked(|| unsafe {
                worker.api().ucp_ep_create(worker.raw(), &parameters, &mut endpoint)
            });
            check_status(worker.api(), "ucp_ep_create", status)?;
            peer.endpoint.set(endpoint);
            self.state.connections.endpoint_count += 1;
        }
        Ok(peer.endpoint.get())
    }

    /// Why one of these peers cannot be reached, once that is known.
    pub fn find_failure(&self, names: impl Iterator<Item = PeerName>) -> Option<Error> {
        self.state.connections.has_failed_peer.then_some(())?;
        let mut peers = names.filter_map(|name| self.state.peers.get(&name));
        peers.find(|peer| peer.transport.get() == TransportKind::Failed).map(|peer| peer.make_unreachable_error())
    }

    /// Makes the next poll fail the requests that wait for `peer`. UCP itself fails those that it has.
    #[cold]
    pub(super) fn fail_peer(&mut self, peer: Handle<Peer>, cause: String) {
        if peer.transport.replace(TransportKind::Failed) != TransportKind::Failed {
            peer.set_failure(self.process.runtime(), cause);
            self.link(peer).pending_controls.clear();
            self.state.connections.has_failed_peer = true;
            self.monitor_source(peer);
        }
    }

    pub(super) fn poll_failures(&mut self) -> usize {
        if !self.state.connections.has_failed_requests {
            return 0;
        }
        // A message that has arrived is delivered, even if its sender has exited.
        (0..TURNS_BEFORE_FAILURE).find(|_| self.poll_shared_memory(PollMode::Single) + self.poll_network() == 0);
        self.state.connections.has_failed_requests = false;
        // A complete request may belong to another thread.
        let requests = self.process.requests.list().into_iter().filter(|it| !it.is_complete());
        for request in requests {
            let Some(peer) = request.peer.get().filter(|peer| peer.transport.get() == TransportKind::Failed) else {
                continue;
            };
            match request.phase.get() {
                Phase::Idle | Phase::WithUcp => continue,
                Phase::Queued => self.link(peer).pending_sends.remove(request),
                Phase::Streaming => self.link(peer).matched_sends.remove(request),
                Phase::Posted => self.get_handler(request.handler.get()).remove_posted(request),
                Phase::Receiving => self.link(peer).incoming = None,
                Phase::AwaitingReply => {}
            }
            if let Phase::Posted | Phase::Receiving = request.phase.get() {
                request.outcome.set(Outcome::Failed);
                self.complete_receive(request);
            } else {
                self.fail_send(request);
            }
        }
        1
    }

    /// Runs once per timer period, whatever traffic there is.
    pub(super) fn check_connections(&mut self) {
        self.close_idle_connections();
        // The first active message from a peer makes every poll include the worker.
        self.poll_network();
        let (process, local, seconds) =
            (self.process, self.process.local_modex_data(), self.process.settings().link_timeout);
        let timer_count = &mut self.state.connections.timer_count;
        *timer_count = (*timer_count + 1) % TIMER_CALLS_PER_LINK_CHECK;
        if *timer_count != 0 || seconds == 0 || !process.events.is_active() {
            return;
        }
        for connection in tcp::find_unresponsive_connections(Duration::from_secs(seconds.into())) {
            let is_remote_end = |remote: &ModexData| {
                !remote.shares_node_with(local)
                    && connection.connects_workers(&local.worker_address, &remote.worker_address)
            };
            for peer in self.list_peers() {
                if !peer.endpoint.get().is_null() && peer.modex_data(process.runtime()).is_ok_and(is_remote_end) {
                    self.fail_peer(peer, format!("its host has not responded for {seconds} seconds (link_timeout)"));
                    // UCX 1.13 may fail an assertion after the reset, before any request reports the error.
                    process.runtime().log_error(&peer.make_unreachable_error());
                    connection.reset();
                }
            }
        }
    }

    /// Counts a communicator that contains processes of another `job`.
    pub fn retain_job(&mut self, job: u32) {
        *self.state.connections.job_references.entry(job).or_default() += 1;
        self.state.connections.closing.retain(|peer| peer.name.job() != job);
    }

    /// Releases the endpoints and mappings for `job` after its last communicator. A later message opens them again.
    pub fn release_job(&mut self, job: u32) {
        let count = self.state.connections.job_references.remove(&job).expect("the job was retained") - 1;
        if count > 0 {
            self.state.connections.job_references.insert(job, count);
        } else {
            let peers = self.list_peers().into_iter().filter(|peer| peer.name.job() == job);
            self.state.connections.closing.extend(peers);
        }
        self.close_idle_connections();
    }

    fn close_idle_connections(&mut self) {
        let mut closing = std::mem::take(&mut self.state.connections.closing);
        closing.retain(|&peer| {
            let link = self.link(peer);
            if link.is_backlogged || link.mapping.is_some() && !peer.connection.try_detach() {
                return true;
            }
            (link.mapping, link.memory) = (None, None);
            // SAFETY: UCP completes the close in the background.
            self.close_endpoint(peer)
                .inspect(|&request| unsafe { self.process.worker().api().ucp_request_free(request) });
            peer.transport.set(TransportKind::Unopened);
            false
        });
        self.state.connections.closing = closing;
    }

    /// Returns UCP's request, if the close is in progress.
    fn close_endpoint(&mut self, peer: Handle<Peer>) -> Option<ucs_status_ptr_t> {
        self.flush_bundle(peer);
        let endpoint = NonNull::new(peer.endpoint.replace(ptr::null_mut()))?;
        let flags = if peer.transport.get() == TransportKind::Failed { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        let parameters = ucp_request_param_t { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags, ..Default::default() };
        // SAFETY: the endpoint is open, and is not used again.
        let request = with_float_traps_masked(|| unsafe {
            self.process.worker().api().ucp_ep_close_nbx(endpoint.as_ptr(), &parameters)
        });
        (get_status(request) == UCS_INPROGRESS).then_some(request)
    }

    /// Unmaps the peers' segments, then flushes and closes the endpoints.
    pub(crate) fn disconnect(&mut self) {
        let (api, peers) = (self.process.worker().api(), self.list_peers());
        let requests: Vec<_> = peers.iter().filter_map(|&peer| self.close_endpoint(peer)).collect();
        self.close_shared_memory();
        // Peers that are closing need this worker's replies too.
        self.process.events.activate();
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        for request in requests {
            // SAFETY: the request is valid until it is freed.
            unsafe {
                while api.ucp_request_check_status(request) == UCS_INPROGRESS && Instant::now() < deadline {
                    if self.poll_network() == 0 {
                        std::thread::yield_now();
                    }
                }
                api.ucp_request_free(request);
            }
        }
    }

    fn close_shared_memory(&mut self) {
        self.state.shared_memory = Default::default();
        self.state.connections.closing.clear();
        for peer in self.list_peers() {
            peer.transport.set(TransportKind::Failed);
            self.link(peer).mapping = None;
        }
    }

    /// Drops everything that must not outlive the worker.
    pub(crate) fn release(&mut self) {
        self.close_shared_memory();
        self.state.handlers = Default::default();
        self.state.service = Default::default();
        self.publish_waits();
    }
}
