//! The PML module: Open MPI's point-to-point calls.
//!
//! Open MPI has checked each call's arguments, and guarantees that its handles and buffers are valid.

mod probe;

use std::ffi::{c_int, c_void};
use std::ptr;

use tandem_common_ucx::{Buffer, CopyCompletion, Datatype, Outcome, Request, Result};
use tandem_pml_ucx::{PersistentTransfer, SendMode, Status, TransferDirection};

use crate::abi::{self, Communicator, FunctionPointer, PmlLimits, PmlMessageFunctions, PmlSetupFunctions, SUCCESS};
use crate::communicator::{self, State, state};
use crate::error::{ERR_BUFFER, log_error, to_error_code};
use crate::lifecycle;
use crate::ompi::ompi;
use crate::request::{OmpiRequest, Payload};
use crate::status::{finish_receive, make_pattern};

pub const SETUP_FUNCTIONS: PmlSetupFunctions = [
    FunctionPointer(add_procs as _),
    FunctionPointer(del_procs as _),
    FunctionPointer(enable as _),
    FunctionPointer(lifecycle::progress as _),
    FunctionPointer(communicator::add as _),
    FunctionPointer(communicator::delete as _),
];

pub const MESSAGE_FUNCTIONS: PmlMessageFunctions = [
    FunctionPointer(irecv_init as _),
    FunctionPointer(irecv as _),
    FunctionPointer(recv as _),
    FunctionPointer(isend_init as _),
    FunctionPointer(isend as _),
    FunctionPointer(send as _),
    FunctionPointer(probe::iprobe as _),
    FunctionPointer(probe::probe as _),
    FunctionPointer(start_any as _),
    FunctionPointer(probe::improbe as _),
    FunctionPointer(probe::mprobe as _),
    FunctionPointer(probe::imrecv as _),
    FunctionPointer(probe::mrecv as _),
    FunctionPointer(dump as _),
];

pub const LIMITS: PmlLimits = PmlLimits { max_context: c_int::MAX as u32, max_tag: c_int::MAX };

unsafe extern "C" fn add_procs(processes: *mut c_void, count: usize) -> c_int {
    // SAFETY: the arguments are those of Open MPI's call. Connections are created on first use.
    unsafe { crate::selection::check_peers(processes, count) }
}

/// Open MPI calls this once, as it finalizes.
extern "C" fn del_procs(_: *mut c_void, _: usize) -> c_int {
    lifecycle::disconnect();
    SUCCESS
}

extern "C" fn enable(_: bool) -> c_int {
    SUCCESS
}

extern "C" fn dump(_: *mut Communicator, _: c_int) -> c_int {
    SUCCESS
}

/// Runs `call` on the communicator's state and the typed buffer.
///
/// # Safety
/// The handles are live.
#[inline(always)]
unsafe fn with_buffer(
    (base, count, datatype): (*const u8, usize, Datatype),
    communicator: *mut Communicator,
    call: impl FnOnce(&State, &Buffer) -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that the communicator and the datatype are live.
    unsafe {
        let state = state(communicator);
        match state.common_module.convertor().buffer(base, count, datatype) {
            Ok(buffer) => call(state, &buffer),
            Err(error) => to_error_code(Err(error)),
        }
    }
}

#[inline]
fn convert_mode(ompi_mode: c_int) -> SendMode {
    if ompi_mode == abi::SEND_SYNCHRONOUS { SendMode::Synchronous } else { SendMode::Standard }
}

/// The payload of a nonpersistent request.
struct Nonpersistent;

impl Payload for Nonpersistent {
    const KIND: c_int = abi::REQUEST_PML;

    unsafe fn cancel(request: *mut OmpiRequest<Self>) {
        // SAFETY: the caller guarantees that the request is live.
        unsafe { cancel(request) }
    }
}

struct Persistent {
    transfer: PersistentTransfer,
    buffered: bool,
}

impl Payload for Persistent {
    const KIND: c_int = abi::REQUEST_PML;
    const START: Option<abi::StartFn> = Some(start);

    unsafe fn cancel(request: *mut OmpiRequest<Self>) {
        // SAFETY: the caller guarantees that the request is live.
        unsafe { cancel(request) }
    }
}

/// # Safety
/// The request is live.
unsafe fn cancel<P: Payload>(request: *mut OmpiRequest<P>) {
    // SAFETY: a request retains its communicator.
    let state = unsafe { state((*request).base.communicator) };
    // SAFETY: the request is live, and was created by `OmpiRequest::new` or `OmpiRequest::init_in`.
    state.pml.cancel(unsafe { OmpiRequest::common(request) });
    // Open MPI's callers expect to find a cancelled receive complete.
    state.common_module.progress();
}

/// # Safety
/// `request` contains an `OmpiRequest<P>`, and its transfer has completed.
#[inline]
unsafe fn on_transfer_complete<P: Payload>(request: Request) {
    let (this, Status { source, tag, bytes }) = (request.owner_area::<OmpiRequest<P>>(), Status::from_request(request));
    let cancelled = request.outcome() == Outcome::Cancelled;
    // SAFETY: the caller guarantees that the owner area contains an `OmpiRequest<P>` whose transfer has completed.
    unsafe {
        let error = to_error_code(request.result().map(drop));
        let bytes = if cancelled { 0 } else { bytes };
        OmpiRequest::complete(
            this,
            abi::Status { source: source as c_int, tag, error, cancelled: cancelled.into(), bytes },
        );
    }
}

/// Creates a request and passes it to `start`, which returns whether it completed immediately.
///
/// # Safety
/// `handle` is writable, and `start` starts the request with the callback that it is given.
#[inline(always)]
unsafe fn start_nonblocking(
    state: &State,
    handle: *mut *mut abi::Request,
    start: impl FnOnce(Request, tandem_common_ucx::Callback) -> bool,
) -> c_int {
    let request = OmpiRequest::new(state, Nonpersistent);
    // SAFETY: the request is new, and cannot be freed before this function returns.
    unsafe {
        *handle = request.cast();
        if start(OmpiRequest::common(request), on_transfer_complete::<Nonpersistent>) {
            on_transfer_complete::<Nonpersistent>(OmpiRequest::common(request));
        }
    }
    SUCCESS
}

/// # Safety
/// `buffer` is readable, and stays readable until the returned copy, if any, completes.
unsafe fn start_buffered_send(
    state: &State,
    buffer: &Buffer,
    destination: u32,
    tag: c_int,
) -> Result<Option<CopyCompletion>, c_int> {
    unsafe fn release(space: *mut u8) {
        if !space.is_null() {
            // SAFETY: `space` was allocated from the attached buffer.
            unsafe { ompi().interface.series.release_buffered(ompi(), space) };
        }
    }
    // SAFETY: Open MPI returns `len` bytes of the attached buffer, or null.
    unsafe {
        let allocate = || ptr::NonNull::new(ompi().interface.series.allocate_buffered(ompi(), state.raw, buffer.len()));
        // A failed attempt drives progress, which may free space.
        let space = match buffer.is_empty() {
            true => ptr::null_mut(),
            false => match allocate().or_else(allocate) {
                Some(space) => space.as_ptr(),
                None => {
                    log_error(format_args!(
                        "the attached buffer has too little free space for a buffered send of {} bytes",
                        buffer.len()
                    ));
                    return Err(ERR_BUFFER);
                }
            },
        };
        Ok(state.pml.send_buffered(buffer, destination, tag, space, release))
    }
}

unsafe extern "C" fn send(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    destination: u32,
    tag: c_int,
    ompi_mode: c_int,
    communicator: *mut Communicator,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_buffer((base, count, datatype), communicator, |state, buffer| match ompi_mode {
            abi::SEND_BUFFERED => {
                let wait = |copied: CopyCompletion| state.common_module.wait_until(|| copied.get());
                start_buffered_send(state, buffer, destination, tag)
                    .map(|copying| copying.map(wait))
                    .err()
                    .unwrap_or(SUCCESS)
            }
            _ => to_error_code(state.pml.send(buffer, destination, tag, convert_mode(ompi_mode))),
        })
    }
}

unsafe extern "C" fn isend(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    destination: u32,
    tag: c_int,
    ompi_mode: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_buffer((base, count, datatype), communicator, |state, buffer| {
            // Open MPI's predefined request, which is always complete.
            *handle = ompi().ompi_request_empty;
            match convert_mode(ompi_mode) {
                _ if ompi_mode == abi::SEND_BUFFERED => match start_buffered_send(state, buffer, destination, tag) {
                    Ok(Some(copied)) => start_nonblocking(state, handle, |request, on_complete| {
                        state.pml.start_copy_wait(request, copied, on_complete)
                    }),
                    result => result.err().unwrap_or(SUCCESS),
                },
                SendMode::Standard if state.pml.send_inline(buffer, destination, tag) => SUCCESS,
                mode => start_send(state, buffer, destination, tag, mode, handle),
            }
        })
    }
}

/// Starts a send. If it completes immediately, as most do, `handle` is not changed.
///
/// # Safety
/// `buffer` stays readable until the send completes, and `handle` is writable.
#[inline(always)]
unsafe fn start_send(
    state: &State,
    buffer: &Buffer,
    destination: u32,
    tag: c_int,
    mode: SendMode,
    handle: *mut *mut abi::Request,
) -> c_int {
    let request = state.common_module.get_request();
    // SAFETY: the request is not shared, and its callback is set only after Open MPI's fields are initialized.
    unsafe {
        if state.pml.start_send(request, buffer, destination, tag, mode.to_options(true), None)
            && request.outcome() == Outcome::Delivered
        {
            state.common_module.release_request(request);
            return SUCCESS;
        }
        *handle = OmpiRequest::init_in(request, state, Nonpersistent).cast();
        if !state.common_module.channel().set_callback(request, on_transfer_complete::<Nonpersistent>) {
            on_transfer_complete::<Nonpersistent>(request);
        }
    }
    SUCCESS
}

unsafe extern "C" fn recv(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_buffer((base, count, datatype), communicator, |state, buffer| {
            finish_receive(state.pml.receive(buffer, make_pattern(source, tag)), status)
        })
    }
}

/// The fast path for contiguous buffers. Separating it from `irecv_general` saves a third of its instructions.
pub unsafe extern "C" fn irecv(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        let (state, on_complete) = (state(communicator), on_transfer_complete::<Nonpersistent>);
        if let Some(buffer) = state.common_module.convertor().try_contiguous_buffer(base, count, datatype)
            && state
                .pml
                .try_post_receive(
                    &buffer,
                    make_pattern(source, tag),
                    on_complete,
                    #[inline(always)]
                    |request| *handle = OmpiRequest::init_in(request, state, Nonpersistent).cast(),
                )
                .is_some()
        {
            return SUCCESS;
        }
        irecv_general(base, count, datatype, source, tag, communicator, handle)
    }
}

#[inline(never)]
unsafe extern "C" fn irecv_general(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_buffer((base, count, datatype), communicator, |state, buffer| {
            start_nonblocking(
                state,
                handle,
                #[inline(always)]
                |request, on_complete| {
                    state.pml.start_receive(request, buffer, make_pattern(source, tag), Some(on_complete))
                },
            )
        })
    }
}

/// # Safety
/// The handles are live, and `handle` is writable.
unsafe fn create_persistent(
    buffer_arguments: (*const u8, usize, Datatype),
    communicator: *mut Communicator,
    direction: TransferDirection,
    buffered: bool,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: the caller guarantees that the handles are live and that `handle` is writable.
    unsafe {
        with_buffer(buffer_arguments, communicator, |state, buffer| {
            *handle = OmpiRequest::new(
                state,
                Persistent { transfer: PersistentTransfer::new(&state.pml, *buffer, direction), buffered },
            )
            .cast();
            SUCCESS
        })
    }
}

unsafe extern "C" fn isend_init(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    destination: u32,
    tag: c_int,
    ompi_mode: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    let direction = TransferDirection::Send { to: destination, tag, mode: convert_mode(ompi_mode) };
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        create_persistent((base, count, datatype), communicator, direction, ompi_mode == abi::SEND_BUFFERED, handle)
    }
}

unsafe extern "C" fn irecv_init(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        create_persistent(
            (base, count, datatype),
            communicator,
            TransferDirection::Receive(make_pattern(source, tag)),
            false,
            handle,
        )
    }
}

/// Starts every request, and returns the first error. The request's status also records it, since `MPI_Startall`
/// ignores the return value.
unsafe extern "C" fn start(count: usize, handles: *mut *mut abi::Request) -> c_int {
    // SAFETY: the arguments are those of Open MPI's call.
    crate::session::session().common_module.coalesce_sends(|| unsafe { start_each(count, handles) })
}

/// # Safety
/// `handles` has `count` inactive requests whose start function is [`start`].
#[inline(always)]
unsafe fn start_each(count: usize, handles: *mut *mut abi::Request) -> c_int {
    let mut first_error = None;
    for index in 0..count {
        // SAFETY: the caller guarantees the requests.
        unsafe {
            let request = (*handles.add(index)).cast::<OmpiRequest<Persistent>>();
            let (state, Persistent { transfer, buffered }) =
                (state((*request).base.communicator), &*(*request).payload);
            let common = OmpiRequest::common(request);
            OmpiRequest::activate(request);
            if let (true, TransferDirection::Send { to: destination, tag, .. }) = (buffered, transfer.direction) {
                match start_buffered_send(state, &transfer.buffer, destination, tag) {
                    Ok(Some(copied)) => {
                        if state.pml.start_copy_wait(common, copied, on_transfer_complete::<Persistent>) {
                            on_transfer_complete::<Persistent>(common);
                        }
                    }
                    result => {
                        let error = result.err();
                        first_error = first_error.or(error);
                        let error = error.unwrap_or(SUCCESS);
                        OmpiRequest::complete(request, abi::Status { error, ..Default::default() });
                    }
                }
            } else if transfer.start(&state.pml, common, Some(on_transfer_complete::<Persistent>)) {
                on_transfer_complete::<Persistent>(common);
            }
        }
    }
    first_error.unwrap_or(SUCCESS)
}

/// Open MPI's own code may pass null entries and other components' requests.
unsafe extern "C" fn start_any(count: usize, handles: *mut *mut abi::Request) -> c_int {
    for index in 0..count {
        // SAFETY: Open MPI passes `count` handles, each null or an inactive request.
        unsafe {
            let handle = handles.add(index);
            if !(*handle).is_null() && (**handle).kind == abi::REQUEST_PML {
                start(1, handle);
            }
        }
    }
    SUCCESS
}
