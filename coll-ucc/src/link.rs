//! The interface between a schedule and the transport: ranks, transfers, local copies and reductions.

use std::cell::Cell;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll};

use tandem_common_ucx::{
    Buffer, Callback, Channel, CommonModule, Envelope, Error, Group, Outcome, ReduceOnReceive, Reduction, Request,
    Result, Scratch, SendOptions,
};

use crate::Communicator;
use crate::communicator::{FIRST_INDEPENDENT_TAG, Subgroup};
use crate::matcher::{CollectiveMatcher, try_complete_receive};
use crate::stall::HANDLER_ID;
use crate::topology::Tree;

/// A large local copy is split into segments of this size, and the channel is polled before each.
const COPY_SEGMENT_BYTES: usize = 64 << 10;
/// Prevents continuous traffic from starving [`Link::copy_with_progress`].
const MAX_POLLS_PER_SEGMENT: usize = 256;

/// A started send or receive. It must be awaited.
pub trait Transfer: Future<Output = ()> + Unpin + Default {
    /// Whether the transfer is known to have completed.
    fn is_done(&self) -> bool;
}

/// A temporary buffer that a schedule owns.
pub trait Temporary {
    fn buffer(&self) -> Buffer;
}

/// The ranks of a collective, and the operations on one rank's own memory.
pub trait LocalLink: Copy {
    type Temporary: Temporary;
    type Reduction;

    fn rank(self) -> usize;
    fn size(self) -> usize;
    /// Whether all ranks share memory and are not oversubscribed, so that a step has low latency. Equal on all ranks.
    fn has_dedicated_cores(self) -> bool {
        false
    }
    /// Whether the ranks are oversubscribed, so that each step takes context switches. Equal on all ranks.
    fn shares_cpus(self) -> bool {
        false
    }
    /// The tree over the ranks, if they share memory and the link can reduce.
    fn find_tree<'t>(self) -> Option<&'t Tree>
    where
        Self: 't,
    {
        None
    }
    fn reduce(self, reduction: &Self::Reduction, left: &Buffer, right: &Buffer, result: &Buffer);
    fn element_size(reduction: &Self::Reduction) -> usize;
    fn copy(self, source: &Buffer, destination: &Buffer);
    fn allocate_temporary(self, bytes: usize) -> Self::Temporary;
}

/// Schedules are generic over this trait so that tests can simulate 256 ranks in one process.
///
/// Messages between two ranks match in the order in which they were started. An error does not stop a schedule, because
/// its peers would hang. The first error is recorded and becomes the collective's result.
pub trait Link: LocalLink {
    type Transfer: Transfer;
    /// A link to the remote group of an intercommunicator. For an intracommunicator, a link to the same group.
    fn remote(self) -> Self;
    fn send(self, to: usize, buffer: &Buffer) -> Self::Transfer;
    /// Runs `start`, whose sends to one peer may share a network message.
    fn coalesce_sends(self, start: impl FnOnce()) {
        start();
    }
    fn receive(self, from: usize, buffer: &Buffer) -> Self::Transfer;
    /// Like [`Self::receive`], for a caller that awaits the transfer immediately. It may complete without a request.
    fn receive_next(self, from: usize, buffer: &Buffer) -> Self::Transfer {
        self.receive(from, buffer)
    }
    /// Like [`Self::receive_next`], but reduces the data with `operand` into `result` as it arrives. Returns `None` if
    /// the reduction or the layout does not support that.
    fn try_receive_reduced(
        self,
        from: usize,
        reduction: &Self::Reduction,
        operand: &Buffer,
        result: &Buffer,
        incoming_is_left: bool,
    ) -> Option<Self::Transfer>;
    /// Like [`Self::copy`], but first progresses the started transfers, so that their peers complete sooner.
    fn copy_with_progress(self, source: &Buffer, destination: &Buffer) {
        self.copy(source, destination);
    }
    /// Like [`Self::copy`], in a call in which each rank receives such a block from every rank.
    fn copy_own_block(self, source: &Buffer, destination: &Buffer) {
        self.copy(source, destination);
    }
}

/// The state of one running collective.
pub(crate) struct CollectiveState<'c> {
    pub communicator: &'c Communicator,
    pub common_module: &'c CommonModule,
    pub tag: i32,
    pub is_blocking: bool,
    /// The request that a suspended schedule awaits.
    pub awaited_request: Cell<Option<Request>>,
    has_failed: Cell<bool>,
    error: Cell<Option<Box<Error>>>,
}

impl<'c> CollectiveState<'c> {
    /// # Safety
    /// Every buffer and reduction that is passed to a link of this state stays valid until the schedule completes.
    #[inline]
    pub unsafe fn new(communicator: &'c Communicator, tag: i32, is_blocking: bool) -> Self {
        let (awaited_request, has_failed, error) = Default::default();
        Self {
            communicator,
            common_module: communicator.common_module(),
            tag,
            is_blocking,
            awaited_request,
            has_failed,
            error,
        }
    }

    #[inline]
    pub fn link(&self) -> ChannelLink<'_> {
        self.link_within(self.communicator)
    }

    /// A link among the ranks of the state's communicator, or of one of its subcommunicators.
    #[inline]
    pub fn link_within<'l>(&'l self, communicator: &'l Communicator) -> ChannelLink<'l> {
        ChannelLink { state: self, communicator, group: communicator.group() }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    #[cold]
    pub fn record_error(&self, error: Error) {
        if !self.has_failed.replace(true) {
            self.common_module.runtime().log_error(&error);
            self.error.set(Some(Box::new(error)));
        }
    }

    /// Makes the request that the pending schedule awaits call `resume`, with `owner` in its owner area. Returns false if
    /// that request has completed, so that the schedule must be polled again.
    ///
    /// # Safety
    /// `resume` may be called on any thread in an MPI call, and on the progress thread if `may_run_in_background`. The
    /// state may be gone as soon as the channel is unlocked.
    #[inline]
    pub unsafe fn suspend<T>(this: *const Self, owner: *mut T, resume: Callback, may_run_in_background: bool) -> bool {
        // SAFETY: the schedule owns the request, and the caller guarantees the state and the callback.
        unsafe {
            let request = (*this).awaited_request.take().expect("a schedule waits only for its transfers");
            request.owner_area::<*mut T>().write(owner);
            let mut channel = (*this).common_module.channel();
            match may_run_in_background {
                true => channel.set_schedule_callback(request, resume),
                false => channel.set_callback(request, resume),
            }
        }
    }

    /// Returns the result of the completed schedule and clears the error state.
    #[inline]
    pub fn take_result(&self) -> Result<()> {
        if !self.has_failed.replace(false) {
            return Ok(());
        }
        self.error.take().map_or(Ok(()), |error| Err(*error))
    }
}

/// Returns an error if the completed `request` failed, or if its message and buffer lengths differ.
#[inline]
pub(crate) fn check_transfer(request: Request) -> Result<()> {
    #[cold]
    fn make_error(request: Request) -> Error {
        match request.result() {
            Err(error) if request.outcome() == Outcome::Failed => error,
            _ => Error::SizeMismatch {
                rank: request.envelope().source & Subgroup::RANK_MASK,
                sent: request.message_len(),
                expected: request.buffer_len(),
            },
        }
    }
    let is_exact = request.outcome() == Outcome::Delivered && request.message_len() == request.buffer_len();
    if is_exact { Ok(()) } else { Err(make_error(request)) }
}

/// The envelope of a message between two ranks of the communicator's local group.
#[inline]
pub(crate) fn make_local_envelope(communicator: &Communicator, source: usize, tag: i32) -> Envelope {
    Envelope { context: communicator.context(), source: source as u32 | communicator.subgroup as u32, tag }
}

#[derive(Clone, Copy)]
pub(crate) struct ChannelLink<'r> {
    pub state: &'r CollectiveState<'r>,
    communicator: &'r Communicator,
    group: &'r Group,
}

impl<'r> ChannelLink<'r> {
    #[inline]
    fn envelope(self, source: usize) -> Envelope {
        let local_envelope = make_local_envelope(self.communicator, source, self.state.tag);
        let is_local_group = std::ptr::eq(self.group, self.communicator.group());
        if is_local_group {
            local_envelope
        } else {
            Envelope { source: source as u32 | Subgroup::Remote as u32, ..local_envelope }
        }
    }

    /// Completes when `counter`, which rank `writer` advances, is at least `value`.
    ///
    /// # Safety
    /// The counter outlives the transfer, and no incomplete transfer waits for a higher value of it.
    #[inline(never)]
    pub unsafe fn start_watch(self, writer: usize, counter: &AtomicU64, value: u64) -> ChannelTransfer<'r> {
        let common_module = self.state.common_module;
        let (peer, request) = ((writer != self.rank()).then(|| self.group.peer(writer)), common_module.get_request());
        // SAFETY: the request was just acquired, and the caller guarantees the counter.
        unsafe {
            common_module.channel().watch_counter(request, peer, (HANDLER_ID, self.envelope(writer)), (counter, value))
        };
        ChannelTransfer(Some((self.state, request)))
    }

    /// Completes when `condition` returns true, which is called with the channel locked.
    ///
    /// # Safety
    /// Any thread may call `condition`, and the future is polled to completion.
    pub async unsafe fn wait_for_network(self, mut condition: impl FnMut(&mut Channel) -> bool) {
        let common_module = self.state.common_module;
        if self.state.is_blocking {
            return common_module.wait_until(|| condition(&mut common_module.channel()));
        }
        let request = common_module.get_request();
        // SAFETY: the request was just acquired, and `condition` outlives it.
        unsafe {
            common_module
                .channel()
                .watch_network(request, NonNull::from(&mut condition as &mut dyn FnMut(&mut Channel) -> bool))
        };
        ChannelTransfer(Some((self.state, request))).await;
    }

    #[inline(never)]
    fn start_send(self, to: usize, buffer: &Buffer) -> ChannelTransfer<'r> {
        let (peer, envelope, request) =
            (self.group.peer(to), self.envelope(self.rank()), self.state.common_module.get_request());
        // SAFETY: the request was just acquired, and `CollectiveState::new` requires a valid `buffer`.
        unsafe {
            self.state.common_module.channel().send(
                request,
                peer,
                (HANDLER_ID, envelope),
                buffer,
                SendOptions { is_synchronous: false, is_nonblocking: !self.state.is_blocking },
            )
        };
        ChannelTransfer(Some((self.state, request)))
    }

    #[inline(never)]
    fn start_receive(self, from: usize, buffer: &Buffer, combine: Option<&ReduceOnReceive>) -> ChannelTransfer<'r> {
        let (peer, request) = (self.group.peer(from), self.state.common_module.get_request());
        // SAFETY: the request was just acquired, `Coll::attach` attached the matcher, and `CollectiveState::new`
        // requires valid buffers.
        unsafe {
            CollectiveMatcher::post_receive(
                &mut self.state.common_module.channel(),
                request,
                peer,
                self.envelope(from),
                buffer,
                combine.copied(),
            )
        };
        ChannelTransfer(Some((self.state, request)))
    }

    #[inline(always)]
    fn receive_inline_or_start(
        self,
        from: usize,
        buffer: &Buffer,
        combine: Option<&ReduceOnReceive>,
    ) -> ChannelTransfer<'r> {
        let (peer, envelope) = (self.group.peer(from), self.envelope(from));
        // SAFETY: `Coll::attach` attached the matcher, and `CollectiveState::new` requires valid buffers.
        let is_complete = unsafe {
            CollectiveMatcher::try_receive_inline(
                &mut self.state.common_module.channel(),
                peer,
                envelope,
                buffer,
                combine,
                // The creation of a communicator nearly always waits for its nonblocking collectives.
                self.state.is_blocking || self.state.tag >= FIRST_INDEPENDENT_TAG,
            )
        };
        if is_complete { ChannelTransfer(None) } else { self.start_receive(from, buffer, combine) }
    }

    /// Before each segment, polls the channel until it reports no events, at most `max_polls` times.
    #[inline(never)]
    fn copy_in_segments(self, source: &Buffer, destination: &Buffer, max_polls: usize, total_len: usize) {
        for offset in (0..source.len()).step_by(COPY_SEGMENT_BYTES) {
            let range = offset..source.len().min(offset + COPY_SEGMENT_BYTES);
            // SAFETY: `CollectiveState::new` requires valid buffers, and a schedule never holds the channel's lock.
            unsafe {
                (0..max_polls).find(|_| self.state.common_module.channel().poll_once(false) == 0);
                source.slice(range.clone()).copy_part_to(&destination.slice(range), total_len);
            }
        }
    }

    #[inline(always)]
    fn copy_between_polls(self, source: &Buffer, destination: &Buffer, max_polls: usize, block_count: usize) {
        if source.len() != destination.len() {
            self.state.record_error(Error::SizeMismatch {
                rank: self.rank() as u32,
                sent: source.len(),
                expected: destination.len(),
            });
        } else if source.len() <= COPY_SEGMENT_BYTES {
            // SAFETY: `CollectiveState::new` requires valid buffers, and their lengths are equal.
            unsafe { source.copy_to(destination) }
        } else if source != destination {
            self.copy_in_segments(source, destination, max_polls, source.len().saturating_mul(block_count));
        }
    }
}

impl<'r> LocalLink for ChannelLink<'r> {
    type Temporary = Scratch<'r>;
    type Reduction = Reduction;

    #[inline]
    fn rank(self) -> usize {
        self.communicator.rank()
    }

    #[inline]
    fn size(self) -> usize {
        self.group.size()
    }

    #[inline]
    fn has_dedicated_cores(self) -> bool {
        self.group.fits_in_shared_memory() && !self.group.is_oversubscribed()
    }

    #[inline]
    fn shares_cpus(self) -> bool {
        self.group.is_oversubscribed()
    }

    #[inline(always)]
    fn find_tree<'t>(self) -> Option<&'t Tree>
    where
        Self: 't,
    {
        Some(self.communicator.get_tree())
    }

    #[inline(always)]
    fn reduce(self, reduction: &Reduction, left: &Buffer, right: &Buffer, result: &Buffer) {
        // A user-defined operator must not be called on the undefined data of a failed receive.
        if !self.state.has_failed.get() {
            // SAFETY: `CollectiveState::new` requires valid buffers and a valid reduction.
            unsafe { reduction.apply(self.state.common_module, left, right, result) }
                .unwrap_or_else(|error| self.state.record_error(error));
        }
    }

    #[inline]
    fn element_size(reduction: &Reduction) -> usize {
        reduction.element_size()
    }

    #[inline(always)]
    fn copy(self, source: &Buffer, destination: &Buffer) {
        self.copy_between_polls(source, destination, 1, 1);
    }

    #[inline]
    fn allocate_temporary(self, bytes: usize) -> Scratch<'r> {
        Scratch::new(self.state.common_module, bytes)
    }
}

impl<'r> Link for ChannelLink<'r> {
    type Transfer = ChannelTransfer<'r>;

    #[inline(always)]
    fn coalesce_sends(self, start: impl FnOnce()) {
        self.state.common_module.coalesce_sends(start);
    }

    #[inline]
    fn remote(self) -> Self {
        Self { group: self.communicator.remote_group().unwrap_or(self.group), ..self }
    }

    #[inline(always)]
    fn send(self, to: usize, buffer: &Buffer) -> Self::Transfer {
        // After an error the local data is invalid. An empty message propagates the error as a size mismatch.
        let buffer = if self.state.has_failed.get() { &Buffer::EMPTY } else { buffer };
        let (peer, envelope) = (self.group.peer(to), self.envelope(self.rank()));
        // SAFETY: `CollectiveState::new` requires a valid `buffer`.
        match unsafe { self.state.common_module.channel().send_inline(peer, (HANDLER_ID, envelope), buffer) } {
            true => ChannelTransfer(None),
            false => self.start_send(to, buffer),
        }
    }

    #[inline]
    fn receive(self, from: usize, buffer: &Buffer) -> Self::Transfer {
        self.start_receive(from, buffer, None)
    }

    #[inline(always)]
    fn receive_next(self, from: usize, buffer: &Buffer) -> Self::Transfer {
        self.receive_inline_or_start(from, buffer, None)
    }

    #[inline]
    fn try_receive_reduced(
        self,
        from: usize,
        reduction: &Reduction,
        operand: &Buffer,
        result: &Buffer,
        incoming_is_left: bool,
    ) -> Option<Self::Transfer> {
        let combine = reduction.reduce_on_receive(operand, incoming_is_left)?;
        result.as_contiguous().map(|_| self.receive_inline_or_start(from, result, Some(&combine)))
    }

    #[inline(always)]
    fn copy_with_progress(self, source: &Buffer, destination: &Buffer) {
        self.copy_between_polls(source, destination, MAX_POLLS_PER_SEGMENT, 1);
    }

    #[inline(always)]
    fn copy_own_block(self, source: &Buffer, destination: &Buffer) {
        let node_rank_count = self.state.common_module.options().node_rank_count.min(self.size());
        self.copy_between_polls(source, destination, 1, node_rank_count * self.size());
    }
}

impl Temporary for Scratch<'_> {
    #[inline]
    fn buffer(&self) -> Buffer {
        Scratch::buffer(self)
    }
}

/// Contains `None` once the transfer has completed.
#[derive(Default)]
pub(crate) struct ChannelTransfer<'r>(Option<(&'r CollectiveState<'r>, Request)>);

impl Transfer for ChannelTransfer<'_> {
    #[inline]
    fn is_done(&self) -> bool {
        self.0.is_none_or(|(_, request)| request.is_complete())
    }
}

impl Future for ChannelTransfer<'_> {
    type Output = ();

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        self.0.map_or(Poll::Ready(()), |(state, request)| self.poll_request(state, request))
    }
}

impl ChannelTransfer<'_> {
    #[inline(never)]
    fn poll_request(&mut self, state: &CollectiveState, request: Request) -> Poll<()> {
        if state.is_blocking {
            if !request.is_complete() {
                // SAFETY: this schedule has started the request, without a callback.
                unsafe { try_complete_receive(&mut state.common_module.channel(), request, true) };
                state.common_module.wait(request);
            }
        } else if !request.is_complete() {
            state.awaited_request.set(Some(request));
            return Poll::Pending;
        }
        check_transfer(request).unwrap_or_else(|error| state.record_error(error));
        self.0 = None;
        // SAFETY: the request has completed, and the only reference to it was just cleared.
        unsafe { state.common_module.release_request(request) };
        Poll::Ready(())
    }
}
