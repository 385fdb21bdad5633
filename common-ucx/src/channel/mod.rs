//! Moves a typed buffer to a peer, and delivers envelopes to a component's receive handler in order.
//!
//! This module has the requests' life cycle and the poll. `transport.rs` is the interface of the three transports, and
//! `deliver.rs` matches what any of them has received.

mod background;
mod bundle;
mod cancel;
mod connect;
mod deliver;
mod device;
mod flow_control;
mod fragments;
mod long_waits;
mod loopback;
mod network;
mod remote_access;
mod service;
mod shared_memory;
mod transport;
mod unexpected;
mod wakeups;
mod watch;

use std::any::Any;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tandem_shm::{LocalActivity, Segment};

pub(crate) use self::background::{BackgroundPoll, Timer};
pub use self::device::CopyCompletion;
pub use self::remote_access::{Registration, RemoteKey};
pub use self::service::{Service, ServicePoll};
pub use self::shared_memory::{ProbeMode, SMALL_MESSAGE_BYTES};
use self::transport::Link;
pub use self::unexpected::Message;
use crate::envelope::{Envelope, HandlerId};
use crate::list::{Handle, List};
use crate::lock::Guard;
use crate::peer::{Peer, TransportKind};
use crate::process::Process;
use crate::request::{Callback, Outcome, Phase, Request, RequestSlot, SendOptions};
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, Counters, MessageCounts, PeerName, ReduceOnReceive};

/// With no traffic on it, the worker is polled once in this many idle polls, since that may cost a system call.
const IDLE_POLLS_PER_WORKER_POLL: u32 = 1 << 13;
const POLLS_PER_CLOCK_READ: u32 = 1 << 10;
const TIMER_PERIOD: Duration = Duration::from_secs(1);
/// One call transfers all available fragments of a large message, but returns while a sender keeps adding to them.
const MAX_ROUNDS_PER_POLL: usize = 64;

/// One component's matching. Called with the channel locked.
pub trait ReceiveHandler: Any {
    /// Removes and returns the posted receive that matches a message with this envelope.
    fn match_posted(&mut self, envelope: Envelope) -> Option<Request> {
        self.find_posted(envelope).inspect(|&receive| self.remove_posted(receive))
    }
    /// The posted receive that [`Self::match_posted`] would return.
    fn find_posted(&mut self, envelope: Envelope) -> Option<Request>;
    /// Keeps a message that no receive matched, until it goes to [`Channel::accept`] or [`Channel::discard`].
    fn enqueue_unexpected(&mut self, message: Handle<Message>);
    /// Removes and returns the oldest unexpected message that a receive with this envelope matches.
    fn match_unexpected(&mut self, pattern: Envelope) -> Option<Handle<Message>>;
    fn enqueue_posted(&mut self, receive: Request);
    /// Whether [`Self::match_unexpected`] would return a message.
    fn has_unexpected(&mut self, pattern: Envelope) -> bool;
    fn for_each_posted(&self, visit: &mut dyn FnMut(Request));
    /// Removes a receive that is posted here.
    fn remove_posted(&mut self, request: Request);
    /// Removes and returns the newest unexpected message that has this envelope and satisfies `is_cancelled`.
    fn remove_unexpected(&mut self, _: Envelope, _is_cancelled: &dyn Fn(&Message) -> bool) -> Option<Handle<Message>> {
        None
    }
    /// A function that the channel calls about once per second while it is polled.
    fn timer(&self) -> Option<fn(&mut Channel)> {
        None
    }
}

#[derive(Default)]
pub(crate) struct State {
    shared_memory: shared_memory::SharedMemoryState,
    handlers: [Option<Box<dyn ReceiveHandler>>; HandlerId::COUNT],
    service: service::ServiceState,
    /// Completed requests whose callbacks have not run.
    completed: List<RequestSlot>,
    activity: LocalActivity,
    /// Set when flow control, a device or a failure may need the next poll.
    has_slow_path_work: bool,
    watches: Vec<watch::Watch>,
    network_conditions: Vec<(Request, std::ptr::NonNull<watch::NetworkCondition<'static>>)>,
    poll_count: u32,
    idle_poll_count: u32,
    sent: MessageCounts,
    peers: FxHashMap<PeerName, Box<Peer>>,
    /// By [`Peer::index`].
    links: Vec<Link>,
    /// The sends of each handler that did not complete immediately and are still incomplete.
    slow_sends: [List<RequestSlot, 1>; HandlerId::COUNT],
    slow_send_count: usize,
    /// The matched receives that did not complete with their first fragment.
    long_receives: List<RequestSlot, 1>,
    background: background::Background,
    coalescing: bundle::Coalescing,
    wakeups: wakeups::Wakeups,
    unexpected: unexpected::MessagePool,
    flow_control: flow_control::FlowControl,
    connections: connect::Connections,
    device: device::DeviceState,
    long_waits: long_waits::LongWaits,
    last_timer: Option<Instant>,
}

// SAFETY: the handles and raw pointers in it, and in its handlers, are used only with the channel locked.
unsafe impl Send for State {}

impl State {
    pub fn new(process: &Process, segment: Option<Segment>) -> Self {
        let flow_control = flow_control::FlowControl::new(process.options());
        Self {
            shared_memory: shared_memory::SharedMemoryState::new(segment),
            flow_control,
            activity: process.activity.clone(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum PollMode {
    Single,
    /// The latest polls followed each other closely, so idle peers are polled less often.
    Frequent,
    /// As `Frequent`, and the caller polls again at once.
    Spinning,
    /// The caller polls this peer's fastbox itself.
    Except(Handle<Peer>),
}

/// The locked channel. No method runs a request's callback, and only closing it waits for a peer.
pub struct Channel<'p> {
    process: &'p Process,
    state: Guard<'p, State>,
}

impl<'p> Channel<'p> {
    #[inline(always)]
    pub(crate) fn new(process: &'p Process, state: Guard<'p, State>) -> Self {
        Self { process, state }
    }

    pub fn process(&self) -> &'p Process {
        self.process
    }

    /// Installs a component's matching, before any peer can send to it.
    ///
    /// # Safety
    /// `handler` may be used on any thread, and returns only requests and messages that it was given, each once.
    pub unsafe fn attach(&mut self, id: HandlerId, handler: impl ReceiveHandler) {
        self.state.handlers[id.index()] = Some(Box::new(handler));
    }

    /// False once the common module is closed, which detaches the handlers.
    pub fn is_open(&self) -> bool {
        !self.process.worker().raw().is_null()
    }

    /// # Safety
    /// An `H` is attached as `id`.
    #[inline(always)]
    pub unsafe fn handler<H: ReceiveHandler>(&mut self, id: HandlerId) -> &mut H {
        let handler = self.state.handlers[id.index()].as_deref_mut();
        debug_assert!(handler.as_deref().is_some_and(|handler| (handler as &dyn Any).is::<H>()));
        // SAFETY: the caller guarantees the type.
        unsafe { &mut *std::ptr::from_mut(handler.unwrap_unchecked()).cast() }
    }

    #[inline(always)]
    fn get_handler(&mut self, id: HandlerId) -> &mut dyn ReceiveHandler {
        self.state.handlers[id.index()].as_deref_mut().expect("a peer sends only to handlers that are attached")
    }

    /// Starts a send.
    ///
    /// # Safety
    /// The caller owns the idle `request`, and does not read it until it is complete. `buffer` is readable until then.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        request: Request,
        peer: Handle<Peer>,
        (handler, envelope): (HandlerId, Envelope),
        buffer: &Buffer,
        options: SendOptions,
    ) {
        self.begin_send(request, peer, (handler, envelope), buffer, options);
        self.open_transport(peer).start_send(self, request, peer);
        if !request.is_complete() {
            self.track_slow_send(request);
            if options.is_nonblocking && peer.transport.get() == TransportKind::Network {
                self.start_timer(Timer::Fast);
            }
        }
    }

    fn track_slow_send(&mut self, send: Request) {
        send.is_tracked.set(true);
        send.is_receive.set(false);
        self.state.slow_send_count += 1;
        self.state.slow_sends[send.handler.get().index()].push(send);
    }

    #[inline(always)]
    fn begin_send(
        &mut self,
        send: Request,
        peer: Handle<Peer>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
        options: SendOptions,
    ) {
        self.begin(send, Some(peer), key, buffer);
        send.options.set(options);
        send.awaits_cts.set(options.is_synchronous);
        send.is_header_sent.set(false);
        send.transferred_bytes.set(0);
        send.transfer_limit.set(0);
    }

    /// The envelope and destination of each incomplete send to `handler`.
    pub fn list_sends(&self, handler: HandlerId) -> impl Iterator<Item = (Envelope, PeerName)> {
        self.state.slow_sends[handler.index()].iter().filter_map(|send| Some((send.envelope(), send.peer()?.name)))
    }

    /// Initializes a receive for `envelope`. The caller then passes it to [`Self::accept`].
    ///
    /// # Safety
    /// The caller owns the idle `request`, and does not read it until it is complete. `buffer` and the operand of
    /// `reduction` stay valid until then.
    #[inline(always)]
    pub unsafe fn prepare_receive(
        &mut self,
        request: Request,
        source: Option<Handle<Peer>>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
        reduction: Option<ReduceOnReceive>,
    ) {
        self.begin(request, source, key, buffer);
        request.reduce_on_receive.set(reduction);
        if reduction.is_some() {
            self.record_float_mode();
        }
        self.state.activity.open_receive_count.add(1);
    }

    /// Starts a receive: it gets the oldest unexpected message that it matches, or else it is posted.
    ///
    /// # Safety
    /// As for [`Self::prepare_receive`], and an `H` is attached as the handler of `key`.
    #[inline(always)]
    pub unsafe fn receive<H: ReceiveHandler>(
        &mut self,
        request: Request,
        source: Option<Handle<Peer>>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
        reduction: Option<ReduceOnReceive>,
    ) {
        // SAFETY: the caller guarantees the arguments and the handler's type, and the handler gives up the message.
        unsafe {
            self.prepare_receive(request, source, key, buffer, reduction);
            match self.handler::<H>(key.0).match_unexpected(key.1) {
                Some(message) => return self.accept(request, message),
                None => self.post::<H>(request, key.0),
            }
        }
        if let Some(source) = source.filter(|source| !source.transport.get().is_connected()) {
            self.monitor_source(source);
        }
    }

    /// # Safety
    /// `receive` is prepared, and an `H` is attached as `handler`.
    #[inline(always)]
    unsafe fn post<H: ReceiveHandler>(&mut self, receive: Request, handler: HandlerId) {
        receive.phase.set(Phase::Posted);
        // SAFETY: the caller guarantees the type.
        unsafe { self.handler::<H>(handler) }.enqueue_posted(receive);
    }

    /// [`Self::receive`] on a request from the free list, if no message is unexpected for it. Otherwise has no effect.
    ///
    /// # Safety
    /// As for [`Self::receive`] and [`Self::set_callback`].
    #[inline(always)]
    pub unsafe fn try_post_receive<H: ReceiveHandler>(
        &mut self,
        source: Option<Handle<Peer>>,
        key: (HandlerId, Envelope),
        buffer: &Buffer,
        on_complete: Option<Callback>,
    ) -> Option<Request> {
        source.is_none_or(|source| source.transport.get().is_connected()).then_some(())?;
        // SAFETY: the request is idle, and the caller guarantees the arguments.
        unsafe {
            (!self.handler::<H>(key.0).has_unexpected(key.1)).then_some(())?;
            let request = self.process.requests.try_get()?;
            self.prepare_receive(request, source, key, buffer, None);
            self.post::<H>(request, key.0);
            request.on_complete.set(on_complete);
            self.mark_receive_nonblocking(request);
            Some(request)
        }
    }

    /// Arranges for `callback` to run when `request` completes. Returns false, and does not, if it is complete.
    ///
    /// # Safety
    /// `callback` is sound to call on this request, from any thread, once the channel is unlocked.
    #[inline(always)]
    pub unsafe fn set_callback(&mut self, request: Request, callback: Callback) -> bool {
        let is_pending = !request.is_complete();
        if is_pending {
            request.on_complete.set(Some(callback));
        }
        is_pending
    }

    /// Runs `start` on a request that nobody waits for, and that returns to the free list when it completes.
    pub fn start_detached(&mut self, start: impl FnOnce(&mut Self, Request)) {
        unsafe fn release(request: Request) {
            // SAFETY: the area was written below, and nothing else refers to the request.
            unsafe { (**request.owner_area::<*const Process>()).release_request(request) }
        }
        let request = self.process.get_request();
        start(self, request);
        // SAFETY: this function owns the request, and the process outlives it.
        unsafe {
            request.owner_area::<*const Process>().write(self.process);
            if !self.set_callback(request, release) {
                release(request);
            }
        }
    }

    #[inline(always)]
    fn begin(&mut self, request: Request, peer: Option<Handle<Peer>>, key: (HandlerId, Envelope), buffer: &Buffer) {
        request.reset();
        request.peer.set(peer);
        request.handler.set(key.0);
        request.envelope.set(key.1);
        request.message_buffer.set(MessageBuffer { buffer: *buffer, message_len: buffer.len() });
        if buffer.layout().is_some() {
            // The counts need not be atomic. A schedule on the progress thread has retained its layouts itself.
            request.layout.set(if self.is_background() { None } else { buffer.retain(self.process.threading()) });
            buffer.count_bytes();
        }
    }

    #[inline(always)]
    fn complete(&mut self, request: Request) {
        request.phase.set(Phase::Idle);
        if request.buffer().layout().is_some() {
            self.release_layout(request);
        }
        if request.on_complete.get().is_some() {
            self.state.completed.push(request);
        }
        request.complete.store(true, Release);
    }

    #[inline(always)]
    fn complete_receive(&mut self, receive: Request) {
        self.state.activity.open_receive_count.add(-1);
        if receive.is_tracked.get() {
            receive.is_tracked.set(false);
            self.state.long_receives.remove(receive);
        }
        self.complete(receive);
    }

    #[inline]
    fn complete_send(&mut self, send: Request) {
        if send.is_tracked.take() {
            self.state.slow_send_count -= 1;
            self.state.slow_sends[send.handler.get().index()].remove(send);
        }
        self.complete(send);
    }

    #[cold]
    fn fail_send(&mut self, send: Request) {
        send.outcome.set(Outcome::Failed);
        send.awaits_cancel_reply.set(false);
        self.complete_send(send);
    }

    /// Starts the next step of a send that is in no queue and has nothing in progress in UCP.
    #[inline]
    fn update_send_state(&mut self, send: Request, peer: Handle<Peer>) {
        let is_waiting = send.awaits_cts.get() || send.awaits_cancel_reply.get();
        if !is_waiting && send.transferred_bytes.get() >= send.transfer_limit.get() {
            self.complete_send(send);
        } else if is_waiting && peer.transport.get() != TransportKind::Failed {
            send.phase.set(Phase::AwaitingReply);
        } else {
            self.open_transport(peer).resume_send(self, send, peer);
        }
    }

    /// Whether the next progress has callbacks to run.
    #[inline]
    pub fn has_pending_callbacks(&self) -> bool {
        !self.state.completed.is_empty()
    }

    /// Removes the oldest completed request that has a callback. The caller must run that with the channel unlocked.
    #[inline(always)]
    pub fn pop_completed(&mut self) -> Option<(Request, Callback)> {
        let request = self.state.completed.pop()?;
        if request.resumes_schedule.take() {
            self.state.activity.schedule_count.add(-1);
        }
        Some((request, request.on_complete.take()?))
    }

    /// Transfers what is available on every transport without waiting, and returns the number of events.
    #[inline]
    pub fn poll(&mut self) -> usize {
        let mut event_count = 0;
        for _ in 0..MAX_ROUNDS_PER_POLL {
            event_count += self.poll_once(false);
            if !std::mem::take(&mut self.state.shared_memory.has_more_fragments) {
                break;
            }
        }
        event_count
    }

    /// Gives each transport one turn. A caller that `is_spinning` polls again at once.
    #[inline]
    pub fn poll_once(&mut self, is_spinning: bool) -> usize {
        if self.is_background() {
            return self.poll_in_background().event_count;
        }
        self.poll_transports(if is_spinning && self.state.is_uncontended() {
            PollMode::Spinning
        } else if self.state.wakeups.is_polled_frequently {
            PollMode::Frequent
        } else {
            PollMode::Single
        })
    }

    /// For a receive that usually polls only `peer`. That may take long between calls, so this also reads the clock.
    #[cold]
    fn poll_other_peers(&mut self, peer: Handle<Peer>) -> usize {
        self.state.poll_count |= POLLS_PER_CLOCK_READ - 1;
        self.poll_transports(PollMode::Except(peer))
    }

    #[inline(never)]
    fn poll_transports(&mut self, mode: PollMode) -> usize {
        let mut event_count = self.poll_shared_memory(mode) + self.poll_watches();
        let state = &mut *self.state;
        state.poll_count = state.poll_count.wrapping_add(1);
        state.activity.poll_count.set(state.poll_count);
        state.idle_poll_count = if event_count == 0 { state.idle_poll_count.wrapping_add(1) } else { 0 };
        if self.process.events.is_active() || (!state.idle_poll_count).is_multiple_of(IDLE_POLLS_PER_WORKER_POLL) {
            event_count += self.poll_network();
        }
        if self.state.service.is_busy {
            event_count += self.poll_service().event_count;
        }
        if self.state.has_slow_path_work || self.state.poll_count.is_multiple_of(POLLS_PER_CLOCK_READ) {
            event_count += self.poll_slow_path_work();
        }
        self.count_poll_for_wakeups(mode == PollMode::Spinning);
        event_count
    }

    #[cold]
    fn poll_slow_path_work(&mut self) -> usize {
        let event_count =
            self.take_over_from_thread() + self.poll_device() + self.poll_flow_control() + self.poll_failures();
        self.state.has_slow_path_work = self.state.device.is_busy || self.state.flow_control.is_busy();
        if self.state.poll_count.is_multiple_of(POLLS_PER_CLOCK_READ)
            && self.state.last_timer.get_or_insert_with(Instant::now).elapsed() >= TIMER_PERIOD
        {
            self.state.last_timer = None;
            self.check_connections();
            let timers = self.state.handlers.each_ref().map(|handler| handler.as_ref()?.timer());
            timers.into_iter().flatten().for_each(|timer| timer(self));
            self.run_service_timer();
            self.publish_waits();
        }
        event_count
    }

    pub(crate) fn count(&self, counters: &mut Counters) {
        counters.endpoints = self.state.connections.endpoint_count;
        self.state.service.service.iter().for_each(|service| service.count(counters));
        counters.messages = self.state.sent;
        counters.progress_thread = self.state.background.counts;
        counters.shared_memory_bytes = self.state.shared_memory.local.map_or(0, |local| local.allocated_bytes()) as u64;
    }
}
