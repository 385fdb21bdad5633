//! UCP's callbacks, and the queue in which they leave their events for the channel.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use ucx1_sys::*;

use crate::Result;
use crate::block_pool::{Block, BlockPool};
use crate::envelope::NetworkHeader;
use crate::lock::Lock;
use crate::sync::AtomicBool;
use crate::ucp::check_status;
use crate::worker::Worker;

pub(crate) const ACTIVE_MESSAGE_ID: u32 = 0;

/// Receives an eager message directly from the transport's buffer, and returns false if it has to be queued instead.
type Receiver<'a> = dyn FnMut(&NetworkHeader, &[u8]) -> bool + 'a;

thread_local! {
    /// Set while this thread progresses the worker of these events for the locked channel.
    static RECEIVER: Cell<Option<(*const Events, NonNull<Receiver<'static>>)>> = const { Cell::new(None) };
}

/// An active message that has not been delivered.
pub(crate) struct ActiveMessage {
    pub header: NetworkHeader,
    pub data: Data,
    pub len: usize,
}

pub(crate) enum Data {
    None,
    /// In a buffer that UCP keeps until it is released.
    Retained(*mut c_void),
    /// Copied from a buffer that the transport reuses immediately, as TCP does.
    Copied(Block),
    /// At the sender, behind this descriptor.
    Rendezvous(*mut c_void),
}

pub(crate) enum Event {
    Arrived(ActiveMessage),
    /// A send or a fetch has completed. The pointer is its [`Completion::request`].
    Sent(NonNull<c_void>, ucs_status_t),
    Fetched(NonNull<c_void>, ucs_status_t),
    Failed(ucp_ep_h, ucs_status_t),
}

// SAFETY: the pointers are used only with the channel locked.
unsafe impl Send for Event {}

/// The user data of a UCP operation.
#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub events: *const Events,
    pub request: NonNull<c_void>,
}

/// UCP's callbacks also run inside UCC and external libraries, so unless the channel is polling, they only enqueue.
pub(crate) struct Events {
    is_active: AtomicBool,
    queue: Lock<VecDeque<Event>>,
    /// UCP would copy into a pool of its own, which grows by 128 whole segments at a time.
    copies: BlockPool,
    api: &'static Ucp,
}

impl Events {
    /// The result must outlive the worker's last progress.
    pub fn attach(worker: &Worker, is_active: bool) -> Result<Box<Self>> {
        let (api, queue, copies) = (worker.api(), Lock::new(VecDeque::new()), BlockPool::default());
        let events = Box::new(Self { is_active: AtomicBool::new(is_active), queue, copies, api });
        let handler = ucp_am_handler_param_t {
            field_mask: u64::from(
                UCP_AM_HANDLER_PARAM_FIELD_ID
                    | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | UCP_AM_HANDLER_PARAM_FIELD_CB
                    | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            ),
            id: ACTIVE_MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_arrival),
            arg: events.as_argument(),
        };
        // SAFETY: the worker is live, and the box keeps the argument at its address.
        let status = unsafe { api.ucp_worker_set_am_recv_handler(worker.raw(), &handler) };
        check_status(api, "ucp_worker_set_am_recv_handler", status).map(|()| events)
    }

    /// Progresses `worker`, and offers `receiver` each eager message that arrives meanwhile.
    #[inline(always)]
    pub fn progress(&self, worker: &Worker, receiver: &mut Receiver) -> usize {
        // SAFETY: this only erases the lifetime, and the pointer is cleared before that ends.
        let receiver = unsafe { std::mem::transmute::<NonNull<Receiver>, NonNull<Receiver<'static>>>(receiver.into()) };
        RECEIVER.set(Some((self, receiver)));
        let event_count = worker.progress();
        RECEIVER.set(None);
        event_count
    }

    #[inline(always)]
    pub fn pop(&self) -> Option<Event> {
        self.queue.lock().pop_front()
    }

    fn push(&self, event: Event) {
        self.queue.lock().push_back(event);
    }

    /// # Safety
    /// `data` is from one of these events, its bytes are not used again, and this thread may call the worker.
    pub unsafe fn release(&self, worker: &Worker, data: Data) {
        // SAFETY: the caller's guarantees are those of UCP's call.
        unsafe {
            match data {
                Data::Retained(start) => self.api.ucp_am_data_release(worker.raw(), start),
                Data::Copied(block) => self.copies.put(block),
                Data::None | Data::Rendezvous(_) => {}
            }
        }
    }

    fn as_argument(&self) -> *mut c_void {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// Whether the worker carries traffic, and so is part of every poll.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    pub fn activate(&self) {
        self.is_active.store(true, Relaxed);
    }

    pub fn error_handler(&self) -> ucp_err_handler_t {
        unsafe extern "C" fn on_failure(events: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
            // SAFETY: the argument is the process's events.
            unsafe { &*events.cast::<Events>() }.push(Event::Failed(endpoint, status));
        }
        ucp_err_handler_t { cb: Some(on_failure), arg: self.as_argument() }
    }
}

unsafe extern "C" fn on_arrival(
    events: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    if header_len != size_of::<NetworkHeader>() {
        return UCS_OK;
    }
    // SAFETY: the argument is the process's events, and UCP guarantees the header and the details.
    let (events, header, flags) =
        unsafe { (&*events.cast::<Events>(), header.cast::<NetworkHeader>().read_unaligned(), (*details).recv_attr) };
    let is_eager = flags & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
    // SAFETY: eager data is valid during this call.
    let payload = if len == 0 || !is_eager { &[] } else { unsafe { std::slice::from_raw_parts(data.cast(), len) } };
    events.activate();
    if let Some((_, mut receiver)) = RECEIVER.get().filter(|&(owner, _)| is_eager && ptr::eq(owner, events))
        // SAFETY: `progress` is waiting for UCP to return, and the receiver does not call UCP.
        && unsafe { receiver.as_mut() }(&header, payload)
    {
        return UCS_OK;
    }
    let data = match len {
        _ if !is_eager => Data::Rendezvous(data),
        0 => Data::None,
        _ if flags & u64::from(UCP_AM_RECV_ATTR_FLAG_DATA) != 0 => Data::Retained(data),
        // SAFETY: the block has `len` bytes.
        _ => Data::Copied(unsafe {
            let block = events.copies.get(len);
            tandem_datatype::copy_bytes(data.cast(), block.start(), len);
            block
        }),
    };
    let status = if matches!(data, Data::Retained(_) | Data::Rendezvous(_)) { UCS_INPROGRESS } else { UCS_OK };
    events.push(Event::Arrived(ActiveMessage { header, data, len }));
    status
}

/// # Safety
/// `user_data` is the [`Completion`] of the completed UCP request `native`.
unsafe fn report_completion(
    native: *mut c_void,
    user_data: *mut c_void,
    make_event: impl FnOnce(NonNull<c_void>) -> Event,
) {
    // SAFETY: the caller guarantees both pointers, and the events outlive the worker.
    unsafe {
        let Completion { events, request } = *user_data.cast();
        (*events).api.ucp_request_free(native);
        (*events).push(make_event(request));
    }
}

pub(crate) unsafe extern "C" fn on_sent(native: *mut c_void, status: ucs_status_t, user_data: *mut c_void) {
    // SAFETY: UCP passes the user data of the operation.
    unsafe { report_completion(native, user_data, |request| Event::Sent(request, status)) }
}

pub(crate) unsafe extern "C" fn on_fetched(
    native: *mut c_void,
    status: ucs_status_t,
    _: usize,
    user_data: *mut c_void,
) {
    // SAFETY: UCP passes the user data of the operation.
    unsafe { report_completion(native, user_data, |request| Event::Fetched(request, status)) }
}
