//! Probes, and the receives of messages that a probe has matched.

use std::ffi::c_int;
use std::ptr;

use tandem_common_ucx::{Buffer, Datatype, ProbeMode, Request};
use tandem_pml_ucx::{MatchedMessage, Status};

use super::{start_nonblocking, with_buffer};
use crate::abi::{self, Communicator, SUCCESS};
use crate::communicator::{State, state};
use crate::object_ref::ObjectRef;
use crate::ompi::ompi;
use crate::status::{finish_receive, make_pattern, write_status};

/// Calls `probe_once` until it finds a message. If `found` is not null, calls it only before one progress iteration, and
/// after that if it had an event.
///
/// # Safety
/// `found` is null or writable.
unsafe fn poll_for_message<T>(
    state: &State,
    found: *mut c_int,
    mut probe_once: impl FnMut(ProbeMode) -> Option<T>,
) -> Option<T> {
    let mut result = probe_once(if found.is_null() { ProbeMode::Spinning } else { ProbeMode::BeforePoll });
    if found.is_null() {
        state.common_module.wait_until(|| {
            result = result.take().or_else(|| probe_once(ProbeMode::BeforePoll));
            result.is_some()
        });
        return result;
    }
    if result.is_none() && state.common_module.progress_for_test() {
        result = probe_once(ProbeMode::Single);
    }
    // SAFETY: `found` is not null, so the caller guarantees that it is writable.
    unsafe { *found = result.is_some().into() };
    result
}

pub unsafe extern "C" fn iprobe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    found: *mut c_int,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        let state = state(communicator);
        if let Some(message) = poll_for_message(state, found, |mode| state.pml.probe(make_pattern(source, tag), mode)) {
            write_status(status, message);
        }
    }
    SUCCESS
}

pub unsafe extern "C" fn probe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe { iprobe(source, tag, communicator, ptr::null_mut(), status) }
}

/// The object behind an `MPI_Message` handle. It is in the owner area of a common request.
#[repr(C)]
struct ProbedMessage {
    base: abi::Message,
    message: MatchedMessage,
    communicator: ObjectRef<Communicator>,
}

pub unsafe extern "C" fn improbe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    found: *mut c_int,
    handle: *mut *mut abi::Message,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        let state = state(communicator);
        *handle = ompi().ompi_message_null;
        if let Some(message) =
            poll_for_message(state, found, |mode| state.pml.matched_probe(make_pattern(source, tag), mode))
        {
            let Status { source, bytes, .. } = message.status();
            write_status(status, message.status());
            let base = abi::Message {
                free_list_item: [0; 7],
                fortran_index: abi::UNDEFINED,
                communicator,
                pml_data: ptr::null_mut(),
                source: source as c_int,
                bytes,
            };
            let probed = state.common_module.get_request().owner_area::<ProbedMessage>();
            probed.write(ProbedMessage { base, message, communicator: ObjectRef::new(communicator) });
            *handle = probed.cast();
        }
    }
    SUCCESS
}

pub unsafe extern "C" fn mprobe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    handle: *mut *mut abi::Message,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe { improbe(source, tag, communicator, ptr::null_mut(), handle, status) }
}

/// Consumes an `MPI_Message`, and runs `call` on it.
///
/// # Safety
/// `improbe` created the handle, and the datatype is live.
unsafe fn with_probed(
    buffer_arguments: (*const u8, usize, Datatype),
    handle: *mut *mut abi::Message,
    call: impl FnOnce(&State, &Buffer, MatchedMessage) -> c_int,
) -> c_int {
    // SAFETY: the object came from `improbe`. The communicator is retained until its state is no longer used.
    unsafe {
        let _communicator = ObjectRef::new((**handle).communicator);
        with_buffer(buffer_arguments, (**handle).communicator, |state, buffer| {
            let area = handle.replace(ompi().ompi_message_null).cast::<ProbedMessage>();
            let probed = area.read();
            state.common_module.release_request(Request::from_owner_area(area));
            if probed.base.fortran_index != abi::UNDEFINED {
                (ompi().opal_pointer_array_set_item)(
                    ompi().ompi_message_f_to_c_table,
                    probed.base.fortran_index,
                    ptr::null_mut(),
                );
            }
            call(state, buffer, probed.message)
        })
    }
}

pub unsafe extern "C" fn mrecv(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    message: *mut *mut abi::Message,
    status: *mut abi::Status,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_probed((base, count, datatype), message, |state, buffer, message| {
            finish_receive(state.pml.receive_matched(buffer, message), status)
        })
    }
}

pub unsafe extern "C" fn imrecv(
    base: *const u8,
    count: usize,
    datatype: Datatype,
    message: *mut *mut abi::Message,
    handle: *mut *mut abi::Request,
) -> c_int {
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    unsafe {
        with_probed((base, count, datatype), message, |state, buffer, message| {
            start_nonblocking(state, handle, |request, on_complete| {
                state.pml.start_matched_receive(request, buffer, message, Some(on_complete))
            })
        })
    }
}
