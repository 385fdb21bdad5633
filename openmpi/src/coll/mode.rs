//! The three modes of a collective: blocking, nonblocking and persistent.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use tandem_coll_ucc::{Collective, Sequence, Task};

use super::creation;
use crate::abi::{self, CollectiveFields, SUCCESS};
use crate::communicator::State;
use crate::error::to_error_code;
use crate::object_ref::ObjectRef;
use crate::ompi::ompi;
use crate::request::{OmpiRequest, Payload};

pub trait CallMode {
    /// Runs, starts or initializes `collective`, and returns the MPI error code.
    ///
    /// # Safety
    /// The collective's buffers are valid until it completes, and the request handle, if any, is writable.
    unsafe fn submit<C: Collective + 'static>(self, state: &State, collective: C) -> c_int;
}

pub struct Blocking;
pub struct Nonblocking(pub *mut *mut abi::Request, pub Sequence);
pub struct Persistent(pub *mut *mut abi::Request);

/// `collective` stays in registers during `attempt` only if no call receives its address, so it is not dropped on a
/// panic, and `general_path` receives a copy.
#[inline(always)]
fn attempt_or<C>(collective: C, attempt: impl FnOnce(&C) -> bool, general_path: impl FnOnce(C) -> c_int) -> c_int {
    #[inline(never)]
    fn call_out_of_line<C>(collective: C, general_path: impl FnOnce(C) -> c_int) -> c_int {
        general_path(collective)
    }
    let collective = ManuallyDrop::new(collective);
    if !attempt(&collective) {
        return call_out_of_line(ManuallyDrop::into_inner(collective), general_path);
    }
    drop(ManuallyDrop::into_inner(collective));
    SUCCESS
}

impl CallMode for Blocking {
    #[inline(always)]
    unsafe fn submit<C: Collective>(self, state: &State, collective: C) -> c_int {
        // SAFETY: the caller guarantees that the collective's buffers are valid.
        unsafe {
            if let Some(result) = state.coll.try_run_direct(&collective) {
                return to_error_code(result);
            }
            attempt_or(
                collective,
                #[inline(always)]
                |collective| state.coll.attempt_blocking(collective),
                move |collective| to_error_code(state.coll.run_after_attempt(collective)),
            )
        }
    }
}

impl CallMode for Nonblocking {
    #[inline(always)]
    unsafe fn submit<C: Collective + 'static>(self, state: &State, collective: C) -> c_int {
        let Self(handle, sequence) = self;
        // SAFETY: the caller guarantees that the buffers are valid and that `handle` is writable.
        unsafe {
            // Open MPI's predefined request is always complete.
            *handle = ompi().ompi_request_empty;
            attempt_or(
                collective,
                #[inline(always)]
                |collective| state.coll.attempt_nonblocking(collective, sequence),
                move |collective| {
                    if start_task(create_request::<C, false>(state, collective, sequence, handle))
                        && matches!(sequence, Sequence::Independent(_))
                    {
                        creation::record_completed_step();
                    }
                    SUCCESS
                },
            )
        }
    }
}

impl CallMode for Persistent {
    unsafe fn submit<C: Collective + 'static>(self, state: &State, collective: C) -> c_int {
        // SAFETY: the caller guarantees that the buffers are valid and that the handle is writable.
        unsafe { create_request::<C, true>(state, collective, Sequence::Persistent, self.0) };
        SUCCESS
    }
}

#[repr(C)]
struct Scheduled<const PERSISTENT: bool> {
    ompi_fields: CollectiveFields,
    task: Option<Task>,
    /// Open MPI does not retain the operation and datatype of a persistent request, but a user-defined function needs
    /// both.
    _operation: Option<(ObjectRef<abi::Op>, ObjectRef<abi::Datatype>)>,
}

impl<const PERSISTENT: bool> Payload for Scheduled<PERSISTENT> {
    const KIND: c_int = abi::REQUEST_COLL;
    const START: Option<abi::StartFn> = if PERSISTENT { Some(start) } else { None };
}

/// # Safety
/// As for [`CallMode::submit`].
#[inline(always)]
unsafe fn create_request<C: Collective + 'static, const PERSISTENT: bool>(
    state: &State,
    collective: C,
    sequence: Sequence,
    handle: *mut *mut abi::Request,
) -> *mut OmpiRequest<Scheduled<PERSISTENT>> {
    // SAFETY: the request retains the communicator, and drops the task first.
    unsafe {
        let ompi_reduction = collective.reduction().filter(|reduction| reduction.builtin.is_none());
        let _operation = ompi_reduction.map(|reduction| {
            (ObjectRef::new(reduction.operator.0.cast()), ObjectRef::new(reduction.datatype.0.cast()))
        });
        let request = OmpiRequest::new(state, Scheduled { ompi_fields: [0; _], task: None, _operation });
        let task = Task::new(&state.coll, collective, sequence, on_task_complete::<PERSISTENT>, request.cast());
        (&raw mut (*request).payload).cast::<Scheduled<PERSISTENT>>().as_mut().unwrap_unchecked().task = Some(task);
        *handle = request.cast();
        request
    }
}

/// Returns whether the task has completed at once.
///
/// # Safety
/// The request is active, and its task is idle.
#[inline]
unsafe fn start_task<const PERSISTENT: bool>(request: *mut OmpiRequest<Scheduled<PERSISTENT>>) -> bool {
    // SAFETY: MPI requires the buffers to stay valid until the request completes.
    unsafe {
        let Scheduled { task, .. } = &*(*request).payload;
        let is_complete = task.as_ref().is_some_and(|task| task.start());
        if is_complete {
            on_task_complete::<PERSISTENT>(request.cast());
        }
        is_complete
    }
}

/// # Safety
/// `owner` is a request whose task has just completed.
unsafe fn on_task_complete<const PERSISTENT: bool>(owner: *mut ()) {
    let request = owner.cast::<OmpiRequest<Scheduled<PERSISTENT>>>();
    // SAFETY: the caller guarantees that `owner` is a live request of this type whose task has completed.
    unsafe {
        let Scheduled { task, .. } = &*(*request).payload;
        let error = to_error_code(task.as_ref().map_or(Ok(()), |task| task.take_result()));
        OmpiRequest::complete(request, abi::Status { source: abi::ANY, tag: abi::ANY, error, ..Default::default() });
    }
}

unsafe extern "C" fn start(count: usize, handles: *mut *mut abi::Request) -> c_int {
    // SAFETY: the arguments are those of Open MPI's call.
    crate::session::session().common_module.coalesce_sends(|| unsafe { start_each(count, handles) })
}

/// # Safety
/// `handles` has `count` inactive requests whose start function is [`start`].
#[inline(always)]
unsafe fn start_each(count: usize, handles: *mut *mut abi::Request) -> c_int {
    for index in 0..count {
        // SAFETY: the caller guarantees the requests.
        unsafe {
            let request = (*handles.add(index)).cast::<OmpiRequest<Scheduled<true>>>();
            OmpiRequest::activate(request);
            start_task(request);
        }
    }
    SUCCESS
}
