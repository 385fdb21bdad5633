//! Replaces Open MPI's wait and test functions with ones that first use only tandem's progress.
//!
//! Most waits for an on-node message complete within a microsecond, much of which Open MPI would spend on its
//! waiter object and on other components' progress. Open MPI's original function handles any call that
//! requires more than freeing or deactivating requests.

use std::ffi::c_int;
use std::sync::OnceLock;

use tandem_common_ucx::CommonModule;

use crate::abi::{self, Request, RequestFunctions, SUCCESS, Status};
use crate::ompi::ompi;
use crate::retire::{CompletionState, StatusOutput, is_pending, needs_original, poll_and_retire, poll_source, retire};
use crate::session::session;

/// A wait checks its other requests once in this many polls.
const POLLS_PER_CHECK: usize = 128;
/// Checking this many requests takes about as long as a poll.
const REQUESTS_PER_POLL: usize = 32;

static ORIGINAL_FUNCTIONS: OnceLock<RequestFunctions> = OnceLock::new();

/// # Safety
/// No other thread is in Open MPI.
pub unsafe fn install() {
    // SAFETY: Open MPI lets a component replace this table.
    let table = unsafe { &mut *ompi().ompi_request_functions };
    ORIGINAL_FUNCTIONS.get_or_init(|| *table);
    (table.wait, table.wait_all, table.wait_any) = (wait, wait_all, wait_any);
    (table.test, table.test_all) = (test, test_all);
}

/// # Safety
/// As for [`install`].
pub unsafe fn restore() {
    // SAFETY: the caller guarantees that no other thread reads the table.
    ORIGINAL_FUNCTIONS.get().into_iter().for_each(|table| unsafe { *ompi().ompi_request_functions = *table });
}

/// Waits until `is_done`, which checks `checked_count` requests, returns true. Returns earlier if Open MPI's function
/// has to continue the wait: for one of `handles`, or so that only one of several waiting threads polls.
///
/// # Safety
/// The requests are live.
#[inline(always)]
unsafe fn poll_until(
    common_module: &CommonModule,
    handles: &[*mut Request],
    checked_count: usize,
    mut is_done: impl FnMut() -> bool,
) {
    let (may_continue, mut poll_count) = (common_module.may_poll_exclusively(), 0);
    common_module.wait_until(|| {
        poll_count += 1 + checked_count / REQUESTS_PER_POLL;
        if poll_count >= POLLS_PER_CHECK + handles.len() {
            poll_count = 0;
            // SAFETY: the caller guarantees the requests.
            let needs_original_wait = |&request: &_| unsafe { needs_original(common_module, request) };
            if common_module.has_concurrent_threads() || handles.iter().any(needs_original_wait) {
                return true;
            }
        }
        is_done() || !may_continue
    });
}

/// Waits for the first of `handles`. Returns false if Open MPI's function has to continue the wait.
///
/// # Safety
/// As for [`poll_and_retire`], and the other requests are live.
#[inline(never)]
unsafe fn wait_for_first(common_module: &CommonModule, handles: &mut [*mut Request], status: StatusOutput) -> bool {
    let request = handles[0];
    // SAFETY: the caller's guarantees are those of these calls.
    unsafe {
        poll_until(common_module, handles, 1, || !is_pending(request));
        !is_pending(request) && retire(common_module, &mut handles[0], status) == CompletionState::Retired
    }
}

/// Waits for the requests in order, and returns the number that are retired. Open MPI's function has to handle the rest.
///
/// # Safety
/// As for [`poll_and_retire`], for each request and status.
#[inline(always)]
unsafe fn wait_in_order(handles: &mut [*mut Request], statuses: StatusOutput) -> usize {
    let common_module = &*session().common_module;
    for index in 0..handles.len() {
        // SAFETY: the caller's guarantees are those of both calls.
        let is_retired = unsafe {
            match poll_and_retire(common_module, &mut handles[index], statuses.skip(index), true) {
                CompletionState::Pending => wait_for_first(common_module, &mut handles[index..], statuses.skip(index)),
                stage => stage == CompletionState::Retired,
            }
        };
        if !is_retired {
            return index;
        }
    }
    handles.len()
}

/// # Safety
/// `handles` has `count` elements. It may be null if that is zero.
#[inline(always)]
unsafe fn make_slice<'a>(count: usize, handles: *mut *mut Request) -> &'a mut [*mut Request] {
    // SAFETY: the caller guarantees the elements.
    if count == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(handles, count) } }
}

fn get_original_functions() -> &'static RequestFunctions {
    ORIGINAL_FUNCTIONS.get().expect("`install` saves the original functions")
}

#[inline(never)]
fn wait_in_original(wait: impl FnOnce(&RequestFunctions) -> c_int) -> c_int {
    let _announcement = session().common_module.announce_wait();
    wait(get_original_functions())
}

unsafe extern "C" fn wait(handle: *mut *mut Request, status: *mut Status) -> c_int {
    // SAFETY: Open MPI passes valid handles and output pointers.
    unsafe {
        match wait_in_order(make_slice(1, handle), StatusOutput::single(status)) {
            0 => wait_in_original(|original| (original.wait)(handle, status)),
            _ => SUCCESS,
        }
    }
}

unsafe extern "C" fn wait_all(count: usize, handles: *mut *mut Request, statuses: *mut Status) -> c_int {
    // SAFETY: Open MPI passes valid handles and output pointers.
    unsafe {
        let statuses = StatusOutput::array(statuses);
        match wait_in_order(make_slice(count, handles), statuses) {
            done if done == count => SUCCESS,
            done => wait_in_original(|original| {
                (original.wait_all)(count - done, handles.add(done), statuses.skip(done).target)
            }),
        }
    }
}

unsafe extern "C" fn wait_any(
    count: usize,
    handles: *mut *mut Request,
    index: *mut c_int,
    status: *mut Status,
) -> c_int {
    let (common_module, output) = (&*session().common_module, StatusOutput::single(status));
    // SAFETY: Open MPI passes valid handles and output pointers.
    unsafe {
        let is_active = |&request: &*mut Request| (*request).state != abi::REQUEST_INACTIVE;
        if let Some(first) = make_slice(count, handles).iter().position(is_active) {
            // Messages usually arrive in the order of their receives.
            let (remaining, mut found) = (&mut make_slice(count, handles)[first..], Some(0));
            let mut stage = poll_and_retire(common_module, &mut remaining[0], output, false);
            if stage == CompletionState::Pending {
                poll_until(common_module, remaining, remaining.len(), || {
                    found = remaining.iter().position(|request| !is_pending(*request) && is_active(request));
                    found.is_some()
                });
                stage = found.map_or(stage, |found| retire(common_module, &mut remaining[found], output));
            }
            if let (CompletionState::Retired, Some(found)) = (stage, found) {
                *index = (first + found) as c_int;
                return SUCCESS;
            }
        }
        wait_in_original(|original| (original.wait_any)(count, handles, index, status))
    }
}

unsafe extern "C" fn test(handle: *mut *mut Request, is_complete: *mut c_int, status: *mut Status) -> c_int {
    let (common_module, output) = (&*session().common_module, StatusOutput::single(status));
    // SAFETY: Open MPI passes valid handles and output pointers.
    unsafe {
        let mut stage = poll_and_retire(common_module, &mut *handle, output, false);
        if stage == CompletionState::Pending {
            common_module.progress_for_test();
            if !is_pending(*handle) {
                stage = retire(common_module, &mut *handle, output);
            }
        }
        *is_complete = (stage == CompletionState::Retired).into();
        match stage {
            CompletionState::NeedsOriginal => (get_original_functions().test)(handle, is_complete, status),
            _ => SUCCESS,
        }
    }
}

unsafe extern "C" fn test_all(
    count: usize,
    handles: *mut *mut Request,
    is_complete: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    let (common_module, statuses, mut has_progressed) =
        (&*session().common_module, StatusOutput::array(statuses), false);
    // SAFETY: Open MPI passes valid handles and output pointers.
    unsafe {
        let call_original = move |done| {
            (get_original_functions().test_all)(
                count - done,
                handles.add(done),
                is_complete,
                statuses.skip(done).target,
            )
        };
        for request in (0..count).map(|index| *handles.add(index)).filter(|&request| is_pending(request)) {
            if !poll_source(common_module, request) {
                return call_original(0);
            } else if is_pending(request) && !std::mem::replace(&mut has_progressed, true) {
                common_module.progress_for_test();
            }
            if is_pending(request) {
                *is_complete = 0;
                return SUCCESS;
            }
        }
        *is_complete = 1;
        let is_not_retired = |&index: &usize| {
            retire(common_module, &mut *handles.add(index), statuses.skip(index)) != CompletionState::Retired
        };
        (0..count).find(is_not_retired).map_or(SUCCESS, call_original)
    }
}
