//! Open MPI's requests, stored in the owner area of common requests, and its protocol for completing them.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use tandem_common_ucx::{CommonModule, Request};

use crate::abi::{self, SUCCESS, Status, WaitSync};
use crate::communicator::State;
use crate::object_ref::ObjectRef;
use crate::ompi::ompi;

const IDLE: u8 = 0;
const ACTIVE: u8 = 1;
/// The program freed the request while it was active, so its completion releases it.
const FREED_WHILE_ACTIVE: u8 = 2;
/// A thread is signaling completion to Open MPI, and will access the request once more.
const COMPLETING: u8 = 3;

/// The fields and callbacks that are specific to one kind of request.
pub trait Payload: Sized {
    const KIND: c_int;
    /// Set for persistent requests.
    const START: Option<abi::StartFn> = None;

    /// # Safety
    /// The request is live.
    unsafe fn cancel(_request: *mut OmpiRequest<Self>) {}
}

#[repr(C)]
pub struct OmpiRequest<P> {
    pub base: abi::Request,
    pub payload: ManuallyDrop<P>,
    stage: AtomicU8,
    pub common_module: &'static CommonModule,
}

impl<P: Payload> OmpiRequest<P> {
    /// Allocates a request from the free list. A nonpersistent request starts in the active state.
    #[inline(always)]
    pub fn new(state: &State, payload: P) -> *mut Self {
        // SAFETY: the common request was just allocated, so its owner area is unused.
        unsafe { Self::init_in(state.common_module.get_request(), state, payload) }
    }

    /// # Safety
    /// The caller owns `common`, and its owner area is unused.
    #[inline(always)]
    pub unsafe fn init_in(common: Request, state: &State, payload: P) -> *mut Self {
        // SAFETY: the caller guarantees the request, and a state's communicator is live.
        unsafe { Self::init_for_object(common, state.common_module, state.raw, payload) }
    }

    /// # Safety
    /// As for [`Self::init_in`], and `object` is a live communicator, or a window if the kind says so.
    #[inline(always)]
    pub unsafe fn init_for_object(
        common: Request,
        common_module: &'static CommonModule,
        object: *mut abi::Communicator,
        payload: P,
    ) -> *mut Self {
        let this = common.owner_area::<Self>();
        let persistent = P::START.is_some();
        // SAFETY: the caller owns the area. Only Open MPI's free lists would read the fields that stay uninitialized.
        unsafe {
            let request = &raw mut (*this).base;
            (&raw mut (*request).object)
                .write(abi::Object { class: ompi().ompi_request_t_class, references: 1.into() });
            (*request).kind = P::KIND;
            (*request).status = Status::default();
            (*request).complete = if persistent { abi::REQUEST_COMPLETED } else { abi::REQUEST_PENDING }.into();
            (*request).state = if persistent { abi::REQUEST_INACTIVE } else { abi::REQUEST_ACTIVE };
            (*request).persistent = persistent;
            (*request).fortran_index = abi::UNDEFINED;
            (*request).start = P::START;
            (&raw mut (*request).free).write(Self::free);
            (&raw mut (*request).cancel).write(Self::cancel);
            (*request).on_complete = None;
            (*request).on_complete_data = ptr::from_ref(common_module).cast_mut().cast();
            // A pending request retains its communicator or window, whose error handler Open MPI may still call.
            (*request).communicator = ManuallyDrop::new(ObjectRef::new(object)).get();
            (&raw mut (*this).payload).write(ManuallyDrop::new(payload));
            (*this).stage = AtomicU8::new(if persistent { IDLE } else { ACTIVE });
            (&raw mut (*this).common_module).write(common_module);
        }
        this
    }

    /// Returns the common request that contains this one.
    ///
    /// # Safety
    /// `this` came from [`Self::new`].
    #[inline]
    pub unsafe fn common(this: *mut Self) -> Request {
        // SAFETY: the caller guarantees that `this` is the owner area of a common request.
        unsafe { Request::from_owner_area(this) }
    }

    /// Makes a persistent request active.
    ///
    /// # Safety
    /// The request is live, and has completed since it was last started.
    #[inline]
    pub unsafe fn activate(this: *mut Self) {
        // SAFETY: after the stage leaves `COMPLETING`, no other thread accesses the request.
        unsafe {
            while (*this).stage.load(Acquire) == COMPLETING {
                std::thread::yield_now();
            }
            (*this).stage.store(ACTIVE, Relaxed);
            if P::KIND == abi::REQUEST_COLL {
                (*this).base.kind = P::KIND;
            }
            (*this).base.status = Status::default();
            (*this).base.complete.store(abi::REQUEST_PENDING, Relaxed);
            (*this).base.state = abi::REQUEST_ACTIVE;
        }
    }

    /// Completes the request like Open MPI's inline `ompi_request_complete`, or releases it if it was already freed.
    ///
    /// # Safety
    /// The request is active, its operation has completed, and no lock is held.
    #[inline(always)]
    pub unsafe fn complete(this: *mut Self, status: Status) {
        let threads = ompi().uses_threads();
        // SAFETY: until its stage is idle, no other thread releases or restarts the request.
        unsafe {
            (*this).base.status = status;
            if P::KIND == abi::REQUEST_COLL && status.error != SUCCESS {
                std::hint::cold_path();
                (*this).base.kind = ompi().interface.failed_collective_kind;
            }
            // A callback that returns an error has taken ownership of the request.
            let taken_over = (*this).base.on_complete.take().is_some_and(|callback| callback(this.cast()) != SUCCESS);
            let stage = if threads { (*this).stage.swap(COMPLETING, AcqRel) } else { (*this).stage.load(Relaxed) };
            if stage == FREED_WHILE_ACTIVE {
                return Self::release(this);
            }
            if !taken_over {
                let complete = &(*this).base.complete;
                let waiter = if threads {
                    complete.swap(abi::REQUEST_COMPLETED, AcqRel)
                } else {
                    complete.as_ptr().replace(abi::REQUEST_COMPLETED)
                };
                if waiter != abi::REQUEST_PENDING {
                    wake_waiter(waiter, status.error);
                }
            }
            (*this).stage.store(IDLE, Release);
        }
    }

    unsafe extern "C" fn free(handle: *mut *mut abi::Request) -> c_int {
        // SAFETY: Open MPI passes one of this type's requests, and does not use it again.
        unsafe {
            let this = handle.replace(ompi().ompi_request_null).cast::<Self>();
            let index = (*this).base.fortran_index;
            if index != abi::UNDEFINED {
                (ompi().opal_pointer_array_set_item)(ompi().ompi_request_f_to_c_table, index, ptr::null_mut());
            }
            loop {
                match (*this).stage.load(Acquire) {
                    IDLE => break Self::release(this),
                    ACTIVE if (*this).stage.compare_exchange(ACTIVE, FREED_WHILE_ACTIVE, AcqRel, Acquire).is_ok() => {
                        break;
                    }
                    _ => std::thread::yield_now(),
                }
            }
        }
        SUCCESS
    }

    unsafe extern "C" fn cancel(request: *mut abi::Request, _: c_int) -> c_int {
        // SAFETY: Open MPI passes one of this type's requests.
        unsafe { P::cancel(request.cast()) };
        SUCCESS
    }

    /// # Safety
    /// The request has no operation in flight, and is not used again.
    #[inline]
    unsafe fn release(this: *mut Self) {
        // SAFETY: each part is dropped once, and the payload before the communicator that it may borrow.
        unsafe {
            ManuallyDrop::drop(&mut (*this).payload);
            release_request(Self::common(this), (*this).common_module);
        }
    }
}

/// Releases a request whose payload needs no dropping.
///
/// # Safety
/// `request` contains an [`OmpiRequest`] with no operation in flight and no Fortran handle, and is not used again.
#[inline(always)]
pub unsafe fn release_request(request: Request, common_module: &CommonModule) {
    let base = request.owner_area::<abi::Request>();
    // SAFETY: `OmpiRequest::new` retained the communicator.
    unsafe {
        (*base).state = abi::REQUEST_INVALID;
        drop(ObjectRef::from_raw((*base).communicator));
        common_module.release_request(request);
    }
}

/// Returns the common request that contains `request`, if tandem created it and Open MPI has set no callback on it.
///
/// # Safety
/// The request is live.
#[inline]
pub unsafe fn get_common_request(request: *mut abi::Request, common_module: &CommonModule) -> Option<Request> {
    // SAFETY: only `OmpiRequest::new` stores the common module's address in `on_complete_data`.
    unsafe { ptr::eq((*request).on_complete_data.cast(), common_module).then(|| Request::from_owner_area(request)) }
}

/// Notifies a thread in an `MPI_Wait*` call that one more of its requests has completed.
///
/// # Safety
/// `waiter` was just taken from a request. With threads, it lives until `signaling` is cleared.
#[inline]
unsafe fn wake_waiter(waiter: *mut WaitSync, error: c_int) {
    // SAFETY: the caller guarantees that `waiter` is live, and it is not accessed after `signaling` is cleared.
    unsafe {
        if error != SUCCESS {
            (*waiter).status.store(error, Relaxed);
            (*waiter).count.store(0, Release);
        } else if ompi().add_to_counter(&(*waiter).count, -1) != 0 {
            return;
        }
        if ompi().signals_waiters() {
            libc::pthread_mutex_lock(&raw mut (*waiter).lock);
            libc::pthread_cond_signal(&raw mut (*waiter).condition);
            libc::pthread_mutex_unlock(&raw mut (*waiter).lock);
            (*waiter).signaling.store(false, Release);
        }
    }
}
