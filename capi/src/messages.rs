//! Point-to-point messages of a standalone runtime.

use std::ffi::c_void;

use tandem_common_ucx::Request;
use tandem_standalone::{Result, Status, Transfer};

use crate::checks::check_non_null;
use crate::datatype::{check_buffer, tandem_datatype};
use crate::runtime::{get_session, tandem_runtime};
use crate::status::{convert_errors, tandem_status};
use crate::struct_size::CallerStruct;

pub const TANDEM_ANY_SOURCE: u32 = 0xffff_ffff;
pub const TANDEM_ANY_TAG: i32 = -1;

/// A nonblocking send, receive or collective. Only one thread at a time may use it.
pub struct tandem_request;

/// The source, tag and size of a received or probed message.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tandem_envelope {
    pub struct_size: usize,
    pub source: u32,
    pub tag: i32,
    pub bytes: usize,
}

#[inline]
fn wildcard_to_none<T: PartialEq>(wildcard: T, value: T) -> Option<T> {
    (value != wildcard).then_some(value)
}

/// Validates `envelope`, which may be null, and returns a function that writes a status to it.
///
/// # Safety
/// `envelope` is null or stays writable.
#[inline]
unsafe fn check_envelope(envelope: *mut tandem_envelope) -> Result<impl FnOnce(Status)> {
    // SAFETY: the caller keeps a non-null `envelope` writable until the returned function has run.
    unsafe {
        let envelope = (!envelope.is_null()).then(|| CallerStruct::new(envelope, "envelope")).transpose()?;
        Ok(move |Status { source, tag, bytes }| {
            let struct_size = size_of::<tandem_envelope>();
            envelope.inspect(|envelope| envelope.write(tandem_envelope { struct_size, source, tag, bytes }));
        })
    }
}

/// # Safety
/// `request` is null or has not been passed to `tandem_wait`.
#[inline]
unsafe fn get_transfer(request: *mut tandem_request) -> Result<Transfer> {
    // SAFETY: every `tandem_request` pointer comes from a `Request`, and this one has not been released.
    Ok(Transfer(unsafe { Request::new(check_non_null(request, "request")?.cast()) }))
}

/// Returns when `buffer` may be modified. `tag` is not negative. Messages between two ranks are matched in order.
///
/// # Safety
/// The handles are valid and the buffer is readable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_send(
    runtime: *const tandem_runtime,
    buffer: *const c_void,
    count: usize,
    datatype: *const tandem_datatype,
    destination: u32,
    tag: i32,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and a readable `buffer`.
    convert_errors("tandem_send", || unsafe {
        let session = get_session(runtime)?;
        session.send(check_buffer(session, (buffer, count, datatype), "buffer")?, destination, tag)
    })
}

/// Waits for a message. `source` and `tag` may be wildcards, and `envelope` may be null.
///
/// # Safety
/// The handles are valid and the buffer is writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_receive(
    runtime: *const tandem_runtime,
    buffer: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    source: u32,
    tag: i32,
    envelope: *mut tandem_envelope,
) -> tandem_status {
    // SAFETY: the caller passes valid handles, a writable `buffer`, and a null or writable `envelope`.
    convert_errors("tandem_receive", || unsafe {
        let (session, write_envelope) = (get_session(runtime)?, check_envelope(envelope)?);
        let data = check_buffer(session, (buffer, count, datatype), "buffer")?;
        session
            .receive(data, wildcard_to_none(TANDEM_ANY_SOURCE, source), wildcard_to_none(TANDEM_ANY_TAG, tag))
            .map(write_envelope)
    })
}

/// Starts a send. You own `*request` until `tandem_wait`.
///
/// # Safety
/// The handles are valid, and `buffer` is not modified until `tandem_wait` returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_start_send(
    runtime: *const tandem_runtime,
    buffer: *const c_void,
    count: usize,
    datatype: *const tandem_datatype,
    destination: u32,
    tag: i32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and a writable `request`, and keeps `buffer` readable.
    convert_errors("tandem_start_send", || unsafe {
        let (session, result) = (get_session(runtime)?, check_non_null(request, "request")?);
        let Transfer(transfer) =
            session.start_send(check_buffer(session, (buffer, count, datatype), "buffer")?, destination, tag)?;
        result.write(transfer.as_ptr().cast());
        Ok(())
    })
}

/// Starts a receive. You own `*request` until `tandem_wait`.
///
/// # Safety
/// The handles are valid, and `buffer` is not accessed until `tandem_wait` returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_start_receive(
    runtime: *const tandem_runtime,
    buffer: *mut c_void,
    count: usize,
    datatype: *const tandem_datatype,
    source: u32,
    tag: i32,
    request: *mut *mut tandem_request,
) -> tandem_status {
    // SAFETY: the caller passes valid handles and a writable `request`, and keeps `buffer` writable.
    convert_errors("tandem_start_receive", || unsafe {
        let (session, result) = (get_session(runtime)?, check_non_null(request, "request")?);
        let data = check_buffer(session, (buffer, count, datatype), "buffer")?;
        let transfer = session.start_receive(
            data,
            wildcard_to_none(TANDEM_ANY_SOURCE, source),
            wildcard_to_none(TANDEM_ANY_TAG, tag),
        )?;
        result.write(transfer.0.as_ptr().cast());
        Ok(())
    })
}

/// Drives progress once, and sets `*done` if the request is complete. You must still call `tandem_wait`.
///
/// # Safety
/// `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_test(
    runtime: *const tandem_runtime,
    request: *mut tandem_request,
    done: *mut bool,
) -> tandem_status {
    // SAFETY: the caller passes an active `request` of an open `runtime`, and a writable `done`.
    convert_errors("tandem_test", || unsafe {
        let (transfer, result) = (get_transfer(request)?, check_non_null(done, "done")?);
        get_session(runtime)?.common_module().progress();
        result.write(transfer.is_complete());
        Ok(())
    })
}

/// Completes an unmatched receive with 0 bytes. Has no effect on any other request. You must still call `tandem_wait`.
/// `tandem_was_cancelled` distinguishes a cancelled receive from one that matched an empty message.
///
/// # Safety
/// `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_cancel(runtime: *const tandem_runtime, request: *mut tandem_request) -> tandem_status {
    // SAFETY: the caller passes an active `request` of an open `runtime`.
    convert_errors("tandem_cancel", || unsafe {
        get_session(runtime).and_then(|session| get_transfer(request).map(|transfer| session.cancel(transfer)))
    })
}

/// Waits for completion, and sets `*cancelled` if `tandem_cancel` caused it. You must still call `tandem_wait`.
///
/// # Safety
/// `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_was_cancelled(
    runtime: *const tandem_runtime,
    request: *mut tandem_request,
    cancelled: *mut bool,
) -> tandem_status {
    // SAFETY: the caller passes an active `request` of an open `runtime`, and a writable `cancelled`.
    convert_errors("tandem_was_cancelled", || unsafe {
        let (transfer, result) = (get_transfer(request)?, check_non_null(cancelled, "cancelled")?);
        result.write(get_session(runtime)?.was_cancelled(transfer));
        Ok(())
    })
}

/// Waits for a request and frees it, even if the transfer failed. A receive fills `envelope`, which may be null.
///
/// # Safety
/// `request` belongs to `runtime`, and has not been passed to `tandem_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_wait(
    runtime: *const tandem_runtime,
    request: *mut tandem_request,
    envelope: *mut tandem_envelope,
) -> tandem_status {
    // SAFETY: the caller gives up an active `request` of an open `runtime`, and `envelope` is null or writable.
    convert_errors("tandem_wait", || unsafe {
        let write_envelope = check_envelope(envelope)?;
        get_session(runtime)?.wait(get_transfer(request)?).map(|status| _ = status.map(write_envelope))
    })
}

/// Drives progress once, and sets `*found` if a receive would match a message now. `envelope` may be null.
///
/// # Safety
/// `runtime` is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_probe(
    runtime: *const tandem_runtime,
    source: u32,
    tag: i32,
    found: *mut bool,
    envelope: *mut tandem_envelope,
) -> tandem_status {
    // SAFETY: the caller passes an open `runtime`, a writable `found`, and a null or writable `envelope`.
    convert_errors("tandem_probe", || unsafe {
        let (result, write_envelope) = (check_non_null(found, "found")?, check_envelope(envelope)?);
        let status = get_session(runtime)?
            .probe(wildcard_to_none(TANDEM_ANY_SOURCE, source), wildcard_to_none(TANDEM_ANY_TAG, tag))?;
        result.write(status.map(write_envelope).is_some());
        Ok(())
    })
}
