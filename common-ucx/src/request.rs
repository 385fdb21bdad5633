//! The state of one transfer, and the free list that all components share.

use std::alloc::{Layout, handle_alloc_error};
use std::cell::{Cell, UnsafeCell};
use std::mem::{MaybeUninit, offset_of};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use memmap2::{Advice, MmapMut};
use tandem_datatype::reduce::Kernel;

use crate::block_pool::Block;
use crate::envelope::{Envelope, HandlerId, NetworkHeader};
use crate::events::Completion;
use crate::list::{Handle, Keyed, Links, Node};
use crate::lock::Lock;
use crate::peer::Peer;
use crate::sync::AtomicBool;
use crate::ucp_datatype::MessageBuffer;
use crate::{Buffer, Error, Result, Retained};

pub type Request = Handle<RequestSlot>;

/// Notifies a request's owner of its completion. Runs inside the common module's progress with no lock held.
pub type Callback = unsafe fn(Request);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Idle,
    /// A receive in its handler's posted queue.
    Posted,
    /// A send in its link's `pending_sends`.
    Queued,
    /// A send in its link's `matched_sends`.
    Streaming,
    /// A send that waits only for the receiver's CTS, or for its reply to a cancellation.
    AwaitingReply,
    /// A matched receive with bytes still to come.
    Receiving,
    /// UCP holds the buffer.
    WithUcp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Delivered,
    Cancelled,
    Failed,
}

/// Makes a receive reduce its data on arrival instead of copying it.
#[derive(Clone, Copy)]
pub struct ReduceOnReceive {
    pub kernel: Kernel,
    /// The second operand. It is contiguous, has the length of the receive buffer, and may be that buffer.
    pub operand: *const u8,
    pub incoming_is_left: bool,
}

#[derive(Clone, Copy, Default)]
pub struct SendOptions {
    /// The send completes only after a receive has matched it.
    pub is_synchronous: bool,
    /// The caller may start other transfers before it waits for this one.
    pub is_nonblocking: bool,
}

/// Storage for the owner's request object, such as Open MPI's, so that the two are one allocation.
#[repr(C, align(64))]
struct OwnerArea(UnsafeCell<MaybeUninit<[u8; RequestSlot::OWNER_BYTES]>>);

/// From posting until completion, the channel's lock protects the fields. Otherwise only the owner accesses them.
#[repr(C)]
pub struct RequestSlot {
    queue_links: Links<Self>,
    /// A receive's match pattern, and after the match the message's envelope.
    pub(crate) envelope: Cell<Envelope>,
    /// The user's buffer, and the size of the whole message.
    pub(crate) message_buffer: Cell<MessageBuffer>,
    pub(crate) complete: AtomicBool,
    pub(crate) phase: Cell<Phase>,
    pub(crate) outcome: Cell<Outcome>,
    pub(crate) handler: Cell<HandlerId>,
    /// Whether the request is in the channel's list of slow sends or of long receives.
    pub(crate) is_tracked: Cell<bool>,
    /// Whether `on_complete` resumes a schedule, and may run on the progress thread.
    pub(crate) resumes_schedule: Cell<bool>,
    pub(crate) peer: Cell<Option<Handle<Peer>>>,
    pub(crate) on_complete: Cell<Option<Callback>>,
    pub(crate) reduce_on_receive: Cell<Option<ReduceOnReceive>>,
    /// The posting order among the receives of one handler. A small receive accesses no later field.
    pub order: Cell<u64>,
    pub(crate) layout: Cell<Option<Retained>>,
    send_links: Links<Self>,
    pub(crate) options: Cell<SendOptions>,
    /// Valid while `is_tracked`.
    pub(crate) is_receive: Cell<bool>,
    pub(crate) is_header_sent: Cell<bool>,
    /// A send has not received its CTS, or a long receive has not sent it.
    pub(crate) awaits_cts: Cell<bool>,
    pub(crate) awaits_cancel_reply: Cell<bool>,
    /// Whether a send that UCP fails can be repeated with a packed payload.
    pub(crate) may_retry_packed: Cell<bool>,
    pub(crate) transferred_bytes: Cell<usize>,
    /// The offset up to which bytes are sent without another CTS.
    pub(crate) eager_bytes: Cell<usize>,
    /// The total number of bytes to transfer.
    pub(crate) transfer_limit: Cell<usize>,
    /// Identifies this request in protocol messages.
    pub(crate) id: u32,
    pub(crate) remote_id: Cell<u32>,
    /// The peer's buffer if its RTS or CTS allows a single copy, or else zero.
    pub(crate) remote_address: Cell<u64>,
    pub(crate) header: Cell<NetworkHeader>,
    pub(crate) completion: Cell<Completion>,
    pub(crate) staging: Cell<Option<Block>>,
    owner: OwnerArea,
}

impl Node for RequestSlot {
    #[inline]
    fn links(&self) -> &Links<Self> {
        &self.queue_links
    }
}

impl Node<1> for RequestSlot {
    #[inline]
    fn links(&self) -> &Links<Self> {
        &self.send_links
    }
}

impl Keyed for RequestSlot {
    #[inline]
    fn key(&self) -> Envelope {
        self.envelope.get()
    }
}

impl RequestSlot {
    pub const OWNER_BYTES: usize = 448;

    fn new(id: u32) -> Self {
        Self {
            queue_links: Links::default(),
            envelope: Cell::default(),
            message_buffer: Cell::default(),
            complete: AtomicBool::new(true),
            phase: Cell::new(Phase::Idle),
            outcome: Cell::new(Outcome::Delivered),
            handler: Cell::default(),
            is_header_sent: Cell::new(false),
            awaits_cts: Cell::new(false),
            is_tracked: Cell::new(false),
            is_receive: Cell::new(false),
            resumes_schedule: Cell::new(false),
            send_links: Links::default(),
            options: Cell::default(),
            awaits_cancel_reply: Cell::new(false),
            may_retry_packed: Cell::new(false),
            peer: Cell::new(None),
            on_complete: Cell::new(None),
            reduce_on_receive: Cell::new(None),
            layout: Cell::new(None),
            order: Cell::new(0),
            transferred_bytes: Cell::new(0),
            eager_bytes: Cell::new(0),
            transfer_limit: Cell::new(0),
            id,
            remote_id: Cell::new(0),
            remote_address: Cell::new(0),
            header: Cell::default(),
            completion: Cell::new(Completion { events: std::ptr::null(), request: NonNull::dangling() }),
            staging: Cell::new(None),
            owner: OwnerArea(UnsafeCell::new(MaybeUninit::uninit())),
        }
    }

    #[inline]
    pub fn is_complete(&self) -> bool {
        self.complete.load(Acquire)
    }

    #[inline]
    pub(crate) fn reset(&self) {
        self.complete.store(false, Relaxed);
        self.outcome.set(Outcome::Delivered);
    }

    /// Makes an idle request read as an empty transfer that succeeded.
    #[inline]
    pub fn mark_delivered(&self) {
        self.outcome.set(Outcome::Delivered);
        self.message_buffer.set(MessageBuffer::default());
    }

    #[inline]
    pub fn outcome(&self) -> Outcome {
        self.outcome.get()
    }

    /// The envelope of the message that a completed receive matched.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        self.envelope.get()
    }

    /// The size of the message, which may exceed the size of the buffer.
    #[inline]
    pub fn message_len(&self) -> usize {
        self.message_buffer.get().message_len
    }

    #[inline(always)]
    pub(crate) fn buffer(&self) -> Buffer {
        self.message_buffer.get().buffer
    }

    /// The destination of a send, or the source of a receive without a wildcard.
    pub fn peer(&self) -> Option<Handle<Peer>> {
        self.peer.get()
    }

    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.message_buffer.get().buffer.len()
    }

    /// Returns the number of bytes that a completed request transferred, or its error.
    #[inline]
    pub fn result(&self) -> Result<usize> {
        let (sent, capacity) = (self.message_len(), self.buffer_len());
        match self.outcome() {
            Outcome::Delivered if sent <= capacity => Ok(sent),
            Outcome::Cancelled => Ok(0),
            _ => Err(self.error()),
        }
    }

    #[cold]
    fn error(&self) -> Error {
        let Envelope { source: rank, tag, .. } = self.envelope();
        match self.peer.get() {
            Some(peer) if self.outcome() == Outcome::Failed => peer.make_unreachable_error(),
            _ => Error::Truncated { rank, tag, sent: self.message_len(), capacity: self.buffer_len() },
        }
    }
}

impl Request {
    /// The owner's storage in this request. It still contains the previous owner's data.
    #[inline]
    pub fn owner_area<T>(self) -> *mut T {
        const { assert!(size_of::<T>() <= RequestSlot::OWNER_BYTES && align_of::<T>() <= align_of::<OwnerArea>()) };
        self.as_ptr().wrapping_byte_add(offset_of!(RequestSlot, owner)).cast()
    }

    /// # Safety
    /// `area` came from [`Self::owner_area`], and the common module is open.
    #[inline]
    pub unsafe fn from_owner_area<T>(area: *mut T) -> Self {
        // SAFETY: the area lies in a slot, which the pool never moves.
        unsafe { Self::new(NonNull::new_unchecked(area.byte_sub(offset_of!(RequestSlot, owner)).cast())) }
    }
}

#[derive(Default)]
struct Requests {
    /// Every allocated request, by id.
    all: Vec<Request>,
    free: Vec<Request>,
    /// Each slab is as large as all earlier ones together. Its pages are touched only as requests are allocated.
    slabs: Vec<MmapMut>,
    /// The slots of the last slab that have not been allocated.
    unused_slots: Range<*mut RequestSlot>,
}

// SAFETY: a request has one owner at a time, and the pool accesses none.
unsafe impl Send for Requests {}

impl Requests {
    #[cold]
    fn allocate(&mut self) -> Request {
        let id = u32::try_from(self.all.len()).expect("2^32 requests do not fit in memory");
        if self.unused_slots.is_empty() {
            self.add_slab();
        }
        let slot = self.unused_slots.start;
        // SAFETY: the slot is unused and in a slab, which is unmapped only with the pool.
        unsafe {
            self.unused_slots.start = slot.add(1);
            slot.write(RequestSlot::new(id));
            *self.all.push_mut(Handle::new(NonNull::new_unchecked(slot)))
        }
    }

    fn add_slab(&mut self) {
        const MIN_SLOT_COUNT: usize = 256;
        let layout = Layout::array::<RequestSlot>(self.all.len().max(MIN_SLOT_COUNT)).expect("ids have 32 bits");
        let mut slab = MmapMut::map_anon(layout.size()).unwrap_or_else(|_| handle_alloc_error(layout));
        // With thousands of requests, each access would miss the TLB.
        _ = slab.advise(Advice::HugePage);
        let Range { start, end } = slab.as_mut_ptr_range();
        self.unused_slots = start.cast()..end.cast();
        self.slabs.push(slab);
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        // SAFETY: `allocate` initialized each slot, and handles do not outlive the common module.
        self.all.iter().for_each(|request| unsafe { request.as_ptr().drop_in_place() });
    }
}

#[derive(Default)]
pub(crate) struct RequestPool(Lock<Requests>);

impl RequestPool {
    #[inline(always)]
    pub fn get(&self) -> Request {
        let requests = &mut *self.0.lock();
        requests.free.pop().unwrap_or_else(|| requests.allocate())
    }

    /// Fails instead of allocating a request or waiting for the lock.
    #[inline(always)]
    pub fn try_get(&self) -> Option<Request> {
        self.0.try_lock_fast()?.free.pop()
    }

    /// # Safety
    /// `request` is from this pool, complete and not used again.
    #[inline(always)]
    pub unsafe fn put(&self, request: Request) {
        self.0.lock().free.push(request);
    }

    /// The request that a peer has named.
    #[inline]
    pub fn find(&self, id: u32) -> Request {
        *self.0.lock().all.get(id as usize).expect("a peer names only requests that were announced to it")
    }

    pub fn list(&self) -> Vec<Request> {
        self.0.lock().all.clone()
    }
}
