//! Sends, receives and probes within one communicator's matching context.
//!
//! A `start_*` function returns true if the request is already complete. Otherwise `on_complete`, if given, runs later.

use std::sync::Arc;

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{
    Buffer, Callback, Channel, CommonModule, CopyCompletion, Envelope, Group, Message, Peer, ProbeMode, ReceiveHandler,
    Request, Result, SendOptions,
};

use crate::matching::{HANDLER_ID, Matcher, get_matcher};
use crate::partitioned::{self, Partitioned, PartitionedArguments};
use crate::transfer::{
    SendMode, finish_start, select_host_receive, send_inline_to, start_receive_from, start_send_to,
    try_post_receive_from,
};
use crate::wildcards::{ANY_SOURCE, ANY_TAG, matches};

/// The source and tag that a receive or probe matches. `None` is a wildcard. Tag -1 is reserved.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub source: Option<u32>,
    pub tag: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub source: u32,
    pub tag: i32,
    /// The bytes received, or for a probe the size of the message.
    pub bytes: usize,
}

impl Status {
    /// Returns the status of a completed receive.
    #[inline]
    pub fn from_request(receive: Request) -> Self {
        Self::new(receive.envelope(), receive.message_len().min(receive.buffer_len()))
    }

    #[inline]
    fn new(Envelope { source, tag, .. }: Envelope, bytes: usize) -> Self {
        Self { source, tag, bytes }
    }
}

/// A message that a matched probe has removed from the unexpected queue.
#[must_use = "the sender waits until the message is received"]
pub struct MatchedMessage(Handle<Message>);

impl MatchedMessage {
    pub fn status(&self) -> Status {
        Status::new(self.0.envelope(), self.0.size())
    }
}

pub struct Communicator {
    peers: Arc<Group>,
    context: u64,
    rank: u32,
    /// The jobs of the peers, other than this process's.
    other_jobs: Vec<u32>,
}

impl Communicator {
    pub(crate) fn new(peers: Arc<Group>, context: u64, rank: u32) -> Self {
        let (mut other_jobs, local_job) = (Vec::new(), peers.common_module().name().job());
        for (rank, job) in
            (0..peers.size()).map(|rank| (rank, peers.name(rank).job())).filter(|&(_, job)| job != local_job)
        {
            // Another job may exit before its messages are received, and PMIx never answers a lookup after that.
            peers.fetch_address(rank);
            if !other_jobs.contains(&job) {
                peers.common_module().channel().retain_job(*other_jobs.push_mut(job));
            }
        }
        Self { peers, context, rank, other_jobs }
    }

    #[inline]
    pub fn common_module(&self) -> &CommonModule {
        self.peers.common_module()
    }

    #[inline(always)]
    fn lock_channel(&self) -> Channel<'_> {
        self.common_module().channel()
    }

    #[inline(always)]
    fn is_host_buffer(&self, buffer: &Buffer) -> bool {
        self.common_module().gpu().is_none_or(|gpu| !gpu.is_device_buffer(buffer))
    }

    /// The peer that `pattern` names, and the envelope that it matches.
    #[inline(always)]
    fn resolve_pattern(&self, pattern: Pattern) -> (Option<Handle<Peer>>, Envelope) {
        (pattern.source.map(|rank| self.peers.peer(rank as usize)), self.make_receive_envelope(pattern))
    }

    #[inline]
    fn make_send_envelope(&self, tag: i32) -> Envelope {
        Envelope { context: self.context, source: self.rank, tag }
    }

    #[inline]
    fn make_receive_envelope(&self, Pattern { source, tag }: Pattern) -> Envelope {
        Envelope { context: self.context, source: source.unwrap_or(ANY_SOURCE), tag: tag.unwrap_or(ANY_TAG) }
    }

    /// Completes a small standard-mode send immediately if possible. Otherwise has no effect and returns false.
    ///
    /// # Safety
    /// `buffer` is readable.
    #[inline(always)]
    pub unsafe fn send_inline(&self, buffer: &Buffer, destination: u32, tag: i32) -> bool {
        let peer = self.peers.peer(destination as usize);
        // SAFETY: the caller guarantees that `buffer` is readable.
        unsafe { send_inline_to(self.common_module(), (peer, (HANDLER_ID, self.make_send_envelope(tag))), buffer) }
    }

    /// # Safety
    /// The caller owns the idle `request`, `buffer` stays readable until it completes, and `on_complete` is valid for
    /// it.
    pub unsafe fn start_send(
        &self,
        request: Request,
        buffer: &Buffer,
        destination: u32,
        tag: i32,
        options: SendOptions,
        on_complete: Option<Callback>,
    ) -> bool {
        let peer = self.peers.peer(destination as usize);
        let key = (HANDLER_ID, self.make_send_envelope(tag));
        // SAFETY: the caller's guarantees are those of this call.
        unsafe { start_send_to(self.common_module(), request, (peer, key), buffer, options, on_complete) }
    }

    /// # Safety
    /// `buffer` is readable.
    #[inline]
    pub unsafe fn send(&self, buffer: &Buffer, destination: u32, tag: i32, mode: SendMode) -> Result<()> {
        // SAFETY: the request is newly allocated, and completes before this function returns.
        unsafe {
            if mode == SendMode::Standard && self.send_inline(buffer, destination, tag) {
                return Ok(());
            }
            self.run_blocking(|request| {
                self.start_send(request, buffer, destination, tag, mode.to_options(false), None)
            })
            .1
        }
    }

    /// Copies the message into `storage` and sends it from there. Calls `release(storage)` when the send completes. A
    /// device buffer is instead copied asynchronously to a staging buffer, and is in use until the returned completion
    /// flag is set.
    ///
    /// # Safety
    /// `buffer` is readable. `storage` has `buffer.len()` bytes until `release` is called, which may be on any thread.
    pub unsafe fn send_buffered(
        &self,
        buffer: &Buffer,
        destination: u32,
        tag: i32,
        storage: *mut u8,
        release: unsafe fn(*mut u8),
    ) -> Option<CopyCompletion> {
        struct BufferedSend {
            common_module: *const CommonModule,
            storage: *mut u8,
            release: unsafe fn(*mut u8),
        }
        unsafe fn on_complete(request: Request) {
            // SAFETY: `send_buffered` wrote a `BufferedSend` to the owner area, and nothing else references `request`.
            unsafe {
                let BufferedSend { common_module, storage, release } = request.owner_area::<BufferedSend>().read();
                release(storage);
                (*common_module).release_request(request);
            }
        }
        let (request, copy) = (self.common_module().get_request(), Buffer::contiguous(storage, buffer.len()));
        // SAFETY: `request` is newly allocated, and the caller guarantees `buffer` and `storage`.
        unsafe {
            request.owner_area::<BufferedSend>().write(BufferedSend {
                common_module: self.common_module(),
                storage,
                release,
            });
            let (mut copy_completion, gpu) =
                (None, self.common_module().gpu().filter(|gpu| gpu.is_device_buffer(buffer)));
            let is_complete = if let Some(gpu) = gpu {
                let (peer, mut channel) = (self.peers.peer(destination as usize), self.lock_channel());
                copy_completion =
                    Some(channel.send_copy(gpu, request, peer, (HANDLER_ID, self.make_send_envelope(tag)), buffer));
                finish_start(self.common_module(), channel, request, Some(on_complete))
            } else {
                buffer.copy_to(&copy);
                self.start_send(request, &copy, destination, tag, SendOptions::default(), Some(on_complete))
            };
            if is_complete {
                on_complete(request);
            }
            copy_completion
        }
    }

    /// # Safety
    /// The caller owns the idle `request`, and `on_complete` is valid for it.
    #[cold]
    pub unsafe fn start_copy_wait(
        &self,
        request: Request,
        copy_completion: CopyCompletion,
        on_complete: Callback,
    ) -> bool {
        let mut channel = self.lock_channel();
        // SAFETY: the caller guarantees that `request` is idle and that `on_complete` is valid for it.
        unsafe {
            channel.complete_when(request, Box::new(move || copy_completion.get()));
            finish_start(self.common_module(), channel, request, Some(on_complete))
        }
    }

    /// # Safety
    /// The caller owns the idle `request`, `buffer` stays writable until it completes, and `on_complete` is valid for
    /// it.
    #[inline(always)]
    pub unsafe fn start_receive(
        &self,
        request: Request,
        buffer: &Buffer,
        pattern: Pattern,
        on_complete: Option<Callback>,
    ) -> bool {
        let (source, envelope) = self.resolve_pattern(pattern);
        // SAFETY: `Pml::attach` attached the matcher, and the caller guarantees the arguments.
        unsafe {
            start_receive_from(
                self.common_module(),
                request,
                (source, (HANDLER_ID, envelope)),
                buffer,
                on_complete,
                true,
            )
        }
    }

    /// Creates a partitioned send to rank `peer`, or a receive from it.
    ///
    /// # Safety
    /// Any thread may call the arguments' `on_complete` on their `owner`, once per started transfer.
    pub unsafe fn create_partitioned(
        &self,
        peer: u32,
        is_send: bool,
        arguments: PartitionedArguments,
    ) -> Arc<Partitioned> {
        let envelope =
            Envelope { context: self.context, source: if is_send { self.rank } else { peer }, tag: arguments.tag };
        // SAFETY: the caller's guarantees are those of this call.
        unsafe {
            Partitioned::new(
                self.peers.common_module().clone(),
                (self.peers.peer(peer as usize), envelope),
                is_send,
                arguments,
            )
        }
    }

    pub fn peer_count(&self) -> usize {
        self.peers.size()
    }

    /// The processes that a rank in a send or receive refers to.
    pub fn peers(&self) -> &Group {
        &self.peers
    }

    pub fn context(&self) -> u64 {
        self.context
    }

    /// The fast path of [`Self::start_receive`]: posts the receive on a request from the free list, and passes that to
    /// `initialize` before it can complete. Has no effect and returns `None` if the general path is required.
    ///
    /// # Safety
    /// `buffer` stays writable until the request completes, and `initialize` makes `on_complete` valid for it.
    #[inline(always)]
    pub unsafe fn try_post_receive(
        &self,
        buffer: &Buffer,
        pattern: Pattern,
        on_complete: Callback,
        initialize: impl FnOnce(Request),
    ) -> Option<()> {
        let source = match pattern.source {
            Some(rank) => Some(self.peers.cached_peer(rank as usize)?),
            None => None,
        };
        let key = (HANDLER_ID, self.make_receive_envelope(pattern));
        // SAFETY: the matcher is attached, and the caller guarantees the arguments.
        unsafe { try_post_receive_from(self.common_module(), (source, key), buffer, Some(on_complete), initialize) }
    }

    /// The status is filled in even if the message was truncated.
    ///
    /// # Safety
    /// `buffer` is writable.
    #[inline]
    pub unsafe fn receive(&self, buffer: &Buffer, pattern: Pattern) -> (Status, Result<()>) {
        // SAFETY: the caller guarantees the buffer.
        unsafe {
            match self.receive_inline(buffer, pattern) {
                Some(status) => (status, Ok(())),
                None => self.receive_general(buffer, pattern),
            }
        }
    }

    /// # Safety
    /// `buffer` is writable.
    #[inline(never)]
    unsafe fn receive_general(&self, buffer: &Buffer, pattern: Pattern) -> (Status, Result<()>) {
        let (source, envelope) = self.resolve_pattern(pattern);
        let unexpected = get_matcher(&mut self.lock_channel()).match_unexpected(envelope);
        // SAFETY: the request is newly allocated, and completes before this function returns.
        unsafe {
            match unexpected {
                Some(message) => self.receive_matched(buffer, MatchedMessage(message)),
                None => self.run_blocking(|request| {
                    let key = (source, (HANDLER_ID, envelope));
                    start_receive_from(self.common_module(), request, key, buffer, None, false)
                }),
            }
        }
    }

    /// Receives a small message directly from the transport, if no queued message or receive comes first.
    ///
    /// # Safety
    /// `buffer` is writable.
    #[inline(always)]
    unsafe fn receive_inline(&self, buffer: &Buffer, pattern: Pattern) -> Option<Status> {
        let (source, pattern) = self.resolve_pattern(pattern);
        self.is_host_buffer(buffer).then_some(())?;
        let is_match = |envelope, len| matches(pattern, envelope) && len <= buffer.len();
        // SAFETY: `Pml::attach` attached the matcher, and `buffer` is writable host memory.
        let (envelope, len) = unsafe {
            self.lock_channel().try_receive_inline::<Matcher>(
                source,
                (HANDLER_ID, pattern),
                is_match,
                buffer,
                None,
                true,
            )
        }?;
        Some(Status::new(envelope, len))
    }

    /// # Safety
    /// As for [`Self::start_receive`].
    pub unsafe fn start_matched_receive(
        &self,
        request: Request,
        buffer: &Buffer,
        MatchedMessage(message): MatchedMessage,
        on_complete: Option<Callback>,
    ) -> bool {
        let mut channel = self.lock_channel();
        // SAFETY: this function owns `message`, and the caller guarantees `request`, `buffer` and `on_complete`.
        unsafe {
            let (receive, buffer) = select_host_receive(&mut channel, request, buffer);
            channel.prepare_receive(receive, None, (HANDLER_ID, message.envelope()), buffer, None);
            channel.accept(receive, message);
            on_complete.inspect(|_| channel.mark_receive_nonblocking(receive));
            finish_start(self.common_module(), channel, request, on_complete)
        }
    }

    /// # Safety
    /// `buffer` is writable.
    pub unsafe fn receive_matched(&self, buffer: &Buffer, message: MatchedMessage) -> (Status, Result<()>) {
        // SAFETY: the message is used once. The request is newly allocated, and completes before this function returns.
        unsafe {
            let status = message.status();
            if self.is_host_buffer(buffer) && self.lock_channel().try_accept_inline(buffer, message.0) {
                return (status, Ok(()));
            }
            self.run_blocking(|request| self.start_matched_receive(request, buffer, message, None))
        }
    }

    /// # Safety
    /// `start` starts the request without a callback.
    #[inline(never)]
    unsafe fn run_blocking(&self, start: impl FnOnce(Request) -> bool) -> (Status, Result<()>) {
        let common_module = self.common_module();
        let request = common_module.get_request();
        start(request);
        common_module.wait(request);
        let outcome = (Status::from_request(request), request.result().map(drop));
        // SAFETY: `request` is complete, and nothing else references it.
        unsafe { common_module.release_request(request) };
        outcome
    }

    /// Returns the status of the message that a receive would match now. It polls only the source, or the likely one.
    #[inline]
    pub fn probe(&self, pattern: Pattern, mode: ProbeMode) -> Option<Status> {
        let ((source, pattern), mut channel) = (self.resolve_pattern(pattern), self.lock_channel());
        let (unexpected, is_match) =
            (get_matcher(&mut channel).find_unexpected(pattern), |envelope| matches(pattern, envelope));
        // SAFETY: `Pml::attach` attached the matcher, and this runs only if that has no match.
        let probe_source = || unsafe { channel.try_probe_inline::<Matcher>((source, HANDLER_ID), is_match, mode) };
        let found = unexpected.map(|message| (message.envelope(), message.size())).or_else(probe_source);
        get_matcher(&mut channel).stall.record_probe(pattern, source, found.is_some());
        found.map(|(envelope, len)| Status::new(envelope, len))
    }

    /// Like [`Self::probe`], but removes the message, so that no other receive can match it.
    pub fn matched_probe(&self, pattern: Pattern, mode: ProbeMode) -> Option<MatchedMessage> {
        let ((source, pattern), mut channel) = (self.resolve_pattern(pattern), self.lock_channel());
        let (unexpected, is_match) =
            (get_matcher(&mut channel).match_unexpected(pattern), |envelope| matches(pattern, envelope));
        // SAFETY: `Pml::attach` attached the matcher.
        let take_from_source = || unsafe {
            channel.try_take_inline::<Matcher>((source, HANDLER_ID), is_match, mode == ProbeMode::Spinning)
        };
        let found = unexpected.or_else(take_from_source);
        get_matcher(&mut channel).stall.record_probe(pattern, source, found.is_some());
        found.map(MatchedMessage)
    }

    /// Cancels a send or receive that has not been matched. Any other request runs to completion.
    pub fn cancel(&self, request: Request) {
        self.lock_channel().cancel(request);
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let mut channel = self.lock_channel();
        if !channel.is_open() {
            return;
        }
        for handler in [HANDLER_ID, partitioned::HANDLER_ID] {
            // SAFETY: `Pml::attach` attached both matchers, and `take_by_context` transfers ownership of the messages.
            unsafe {
                let messages = channel.handler::<Matcher>(handler).take_by_context(self.context);
                messages.into_iter().for_each(|message| channel.discard(message));
            }
        }
        self.other_jobs.iter().for_each(|&job| channel.release_job(job));
    }
}
