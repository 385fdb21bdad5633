//! Delivers messages to a component that executes them on arrival, instead of matching them with receives.

use std::any::Any;

use super::transport::Arrival;
use super::{Channel, Message, SMALL_MESSAGE_BYTES, Timer};
use crate::Counters;
use crate::envelope::{Envelope, Kind};
use crate::list::Handle;
use crate::peer::{Peer, TransportKind};
use crate::process::Process;

/// The receiver of messages to [`HandlerId::SERVICE`](crate::HandlerId::SERVICE). It is called with the channel locked,
/// also on the progress thread, and never sends to its own process.
pub trait Service: Any {
    /// Consumes a message that has arrived whole, or returns false to get it through [`Self::enqueue`].
    fn try_consume(&mut self, process: &Process, sender: Handle<Peer>, envelope: Envelope, bytes: &[u8]) -> bool;
    /// Keeps a message until it goes to [`Channel::accept`] or [`Channel::discard`].
    fn enqueue(&mut self, message: Handle<Message>);
    /// Called after a message has arrived, after [`Channel::request_service_poll`], and while the result `is_busy`.
    fn poll(&mut self, channel: &mut Channel) -> ServicePoll;
    /// Called about once per second while the channel is polled.
    fn check_failures(&mut self, channel: &mut Channel);
    /// Visits the peers whose progress the service is waiting for.
    fn for_each_awaited_peer(&self, visit: &mut dyn FnMut(Handle<Peer>));
    fn count(&self, counters: &mut Counters);
}

#[derive(Default)]
pub struct ServicePoll {
    pub event_count: usize,
    pub is_busy: bool,
    /// Whether a transfer is under way that needs this process again within microseconds.
    pub is_streaming: bool,
}

#[derive(Default)]
pub(super) struct ServiceState {
    pub is_busy: bool,
    /// `None` while it is being called with the channel.
    pub service: Option<Box<dyn Service>>,
    pub network_client_count: usize,
}

impl Channel<'_> {
    /// # Safety
    /// `service` may be used on any thread, and passes on each message that it was given at most once.
    pub unsafe fn attach_service(&mut self, service: impl Service) {
        self.state.service.service = Some(Box::new(service));
    }

    /// # Safety
    /// An `S` is attached as the service.
    #[inline(always)]
    pub unsafe fn with_service<S: Service, T>(&mut self, access: impl FnOnce(&mut S, &mut Self) -> T) -> T {
        let mut service = self.state.service.service.take().expect("the service is not re-entered");
        // SAFETY: the caller guarantees the type.
        let result = access(unsafe { &mut *std::ptr::from_mut(&mut *service).cast() }, self);
        std::mem::forget(self.state.service.service.replace(service));
        result
    }

    #[inline]
    pub fn request_service_poll(&mut self) {
        self.state.service.is_busy = true;
    }

    /// Counts an object to which messages may arrive over the network at any time, so that the progress thread polls.
    pub fn add_network_clients(&mut self, change: isize) {
        self.state.service.network_client_count = self.state.service.network_client_count.strict_add_signed(change);
        if change > 0 {
            self.start_timer(Timer::Slow);
        }
    }

    /// Whether this thread may transfer data to or from `peer` now.
    #[inline]
    pub fn may_contact(&self, peer: Handle<Peer>) -> bool {
        peer.transport.get() == TransportKind::SharedMemory || self.may_use_worker()
    }

    /// The largest message that usually arrives at `peer` whole. It is a lower bound before the first message.
    #[inline]
    pub fn get_whole_message_limit(&self, peer: Handle<Peer>) -> usize {
        let is_remote = peer.transport.get() == TransportKind::Network;
        self.process.worker().eager_limit().filter(|_| is_remote).unwrap_or(0).max(SMALL_MESSAGE_BYTES)
    }

    pub(super) fn deliver_to_service(&mut self, arrival: Arrival, bytes: &[u8]) {
        let (is_whole, process) = (arrival.kind == Kind::Eager && bytes.len() == arrival.len, self.process);
        self.state.service.is_busy = true;
        if !(is_whole && self.get_service().try_consume(process, arrival.sender, arrival.envelope, bytes)) {
            let message = self.create_message(arrival, bytes);
            self.get_service().enqueue(message);
        }
    }

    fn get_service(&mut self) -> &mut dyn Service {
        self.state.service.service.as_deref_mut().expect("a peer sends only to a service that is attached")
    }

    #[inline(never)]
    pub(super) fn poll_service(&mut self) -> ServicePoll {
        let Some(mut service) = self.state.service.service.take() else { return ServicePoll::default() };
        let poll = service.poll(self);
        (self.state.service.service, self.state.service.is_busy) = (Some(service), poll.is_busy);
        poll
    }

    pub(super) fn run_service_timer(&mut self) {
        if let Some(mut service) = self.state.service.service.take() {
            service.check_failures(self);
            self.state.service.service = Some(service);
        }
    }
}
