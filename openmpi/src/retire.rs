//! What a wait or test does with one request: polls its source, returns its status, and frees or deactivates it.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;

use tandem_common_ucx::{Callback, CommonModule};

use crate::abi::{self, Request, SUCCESS, Status};
use crate::ompi::ompi;
use crate::request::{get_common_request, release_request};

/// The status of a null or inactive request.
const EMPTY_STATUS: Status = Status { source: abi::ANY, tag: abi::ANY, error: SUCCESS, cancelled: 0, bytes: 0 };

#[derive(Clone, Copy, PartialEq)]
pub enum CompletionState {
    /// One of tandem's requests, which its progress completes.
    Pending,
    Retired,
    /// Only Open MPI's function can continue: the request has failed, or belongs to another component.
    NeedsOriginal,
}

/// A status argument, which may be `MPI_STATUS_IGNORE`.
#[derive(Clone, Copy)]
pub struct StatusOutput {
    pub target: *mut Status,
    /// Only calls that complete several requests may change `MPI_ERROR`.
    includes_error: bool,
}

impl StatusOutput {
    pub fn single(target: *mut Status) -> Self {
        Self { target, includes_error: false }
    }

    pub fn array(target: *mut Status) -> Self {
        Self { target, includes_error: true }
    }

    #[inline(always)]
    pub fn skip(self, count: usize) -> Self {
        if self.target.is_null() { self } else { Self { target: self.target.wrapping_add(count), ..self } }
    }

    /// # Safety
    /// `target` is null or writable.
    #[inline(always)]
    unsafe fn write(self, get_status: impl FnOnce() -> Status) {
        // SAFETY: the caller guarantees a target that is not null.
        unsafe {
            if !self.target.is_null() {
                let Status { source, tag, bytes, cancelled, error } = get_status();
                let target = self.target;
                ((*target).source, (*target).tag, (*target).bytes, (*target).cancelled) =
                    (source, tag, bytes, cancelled);
                if self.includes_error {
                    (*target).error = error;
                }
            }
        }
    }
}

/// # Safety
/// The request is live.
#[inline(always)]
pub unsafe fn is_pending(request: *mut Request) -> bool {
    // SAFETY: the caller guarantees the request. A null or inactive one counts as completed.
    unsafe { (*request).complete.load(Acquire) != abi::REQUEST_COMPLETED }
}

/// Whether the request has failed, or is pending in another component.
///
/// # Safety
/// The request is live.
pub unsafe fn needs_original(common_module: &CommonModule, request: *mut Request) -> bool {
    // SAFETY: the caller guarantees the request, and one that is not pending has a status.
    unsafe {
        match is_pending(request) {
            true => get_common_request(request, common_module).is_none(),
            false => (*request).status.error != SUCCESS,
        }
    }
}

/// Completes a receive whose message is the next from its source, and returns the callback that is still to be run.
///
/// # Safety
/// `request` is live, and is the owner of `common`.
#[inline(always)]
unsafe fn try_complete(
    common_module: &CommonModule,
    request: *mut Request,
    common: tandem_common_ucx::Request,
    is_blocking: bool,
) -> Option<Callback> {
    // SAFETY: the caller guarantees the request, and its kind names the component that started it.
    unsafe {
        ((*request).kind == abi::REQUEST_PML).then_some(())?;
        tandem_pml_ucx::try_complete_receive(&mut common_module.try_lock_channel_fast()?, common, is_blocking)
    }
}

/// Polls the source of a pending request once. Returns false if the request belongs to another component.
///
/// # Safety
/// The request is live.
#[inline(never)]
pub unsafe fn poll_source(common_module: &CommonModule, request: *mut Request) -> bool {
    // SAFETY: the caller guarantees the request, and the callback runs with the channel unlocked.
    unsafe {
        let Some(common) = get_common_request(request, common_module) else { return false };
        try_complete(common_module, request, common, false).inspect(|callback| callback(common));
    }
    true
}

/// Retires a request that is complete, or that polling its source completes. If `is_blocking`, that may take a microsecond.
///
/// # Safety
/// The request is live, this thread is the only one that waits for it, and `status` is null or writable.
#[inline(always)]
pub unsafe fn poll_and_retire(
    common_module: &CommonModule,
    handle: &mut *mut Request,
    status: StatusOutput,
    is_blocking: bool,
) -> CompletionState {
    let request = *handle;
    // SAFETY: the caller guarantees the request and the status, and the callback runs with the channel unlocked.
    unsafe {
        if is_pending(request) {
            let Some(common) = get_common_request(request, common_module) else {
                // Open MPI sets a callback on a collective's request if it retains datatypes or an operation for it.
                return if is_blocking && (*request).kind == abi::REQUEST_COLL {
                    CompletionState::Pending
                } else {
                    CompletionState::NeedsOriginal
                };
            };
            let Some(callback) = try_complete(common_module, request, common, is_blocking) else {
                return CompletionState::Pending;
            };
            // The callback would only store what is needed here, and signal a waiter that does not exist.
            if !(*request).persistent
                && (*request).fortran_index == abi::UNDEFINED
                && common.message_len() <= common.buffer_len()
            {
                status.write(|| {
                    let tandem_pml_ucx::Status { source, tag, bytes } = tandem_pml_ucx::Status::from_request(common);
                    Status { source: source as c_int, tag, bytes, ..EMPTY_STATUS }
                });
                *handle = ompi().ompi_request_null;
                release_request(common, common_module);
                return CompletionState::Retired;
            }
            callback(common);
        }
        retire(common_module, handle, status)
    }
}

/// # Safety
/// As for [`poll_and_retire`], and the request is not pending.
#[inline(always)]
pub unsafe fn retire(common_module: &CommonModule, handle: &mut *mut Request, status: StatusOutput) -> CompletionState {
    let (request, ompi) = (*handle, ompi());
    // SAFETY: the caller guarantees the request and the status.
    unsafe {
        if request == ompi.ompi_request_empty {
            status.write(|| (*request).status);
            *handle = ompi.ompi_request_null;
        } else if (*request).state == abi::REQUEST_INACTIVE {
            status.write(|| EMPTY_STATUS);
        } else if get_common_request(request, common_module).is_none() || (*request).status.error != SUCCESS {
            return CompletionState::NeedsOriginal;
        } else {
            status.write(|| (*request).status);
            match (*request).persistent {
                true => (*request).state = abi::REQUEST_INACTIVE,
                false => _ = ((*request).free)(handle),
            }
        }
    }
    CompletionState::Retired
}
