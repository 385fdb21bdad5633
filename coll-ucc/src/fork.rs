//! Runs two parts of one collective at the same time.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Release;
use std::task::{Context, Waker};

use tandem_common_ucx::Request;

use crate::link::{CollectiveState, LocalLink};
use crate::shared_link::SharedLink;

/// A part that has its own state, and is resumed by the channel like a task.
struct Fork<'s> {
    state: CollectiveState<'s>,
    future: Cell<Option<NonNull<dyn Future<Output = ()> + 's>>>,
    may_run_in_background: bool,
    /// 1 once the future has completed.
    completion_count: AtomicU64,
}

/// Runs `forked` on a state of its own while `work` runs on `state`, which gets the errors of both.
///
/// # Safety
/// The result is polled to completion. `forked` may run on another thread, so the two share nothing that either changes.
/// It passes only valid buffers to its links, and exchanges no message with the same tag, group and peer as `work`.
pub(crate) async unsafe fn run_concurrently(
    state: &CollectiveState<'_>,
    may_run_in_background: bool,
    forked: impl AsyncFnOnce(&CollectiveState),
    work: impl Future<Output = ()>,
) {
    // Only the failed state propagates its error to the peers.
    if state.has_failed() {
        work.await;
        return forked(state).await;
    }
    // SAFETY: the caller guarantees the buffers.
    let forked_state = unsafe { CollectiveState::new(state.communicator, state.tag, false) };
    let fork = Fork { state: forked_state, future: Cell::new(None), may_run_in_background, completion_count: 0.into() };
    let future = pin!(forked(&fork.state));
    // SAFETY: the future stays pinned, and it and `fork` are not dropped before `completion_count` is 1.
    unsafe {
        let future: NonNull<dyn Future<Output = ()> + '_> = NonNull::from(future.get_unchecked_mut());
        fork.future
            .set(Some(std::mem::transmute::<NonNull<dyn Future<Output = ()> + '_>, NonNull<dyn Future<Output = ()>>>(
                future,
            )));
        advance(&raw const fork);
    }
    work.await;
    state.link().watch_counter(state.link().rank(), &fork.completion_count, 1).await;
    fork.state.take_result().unwrap_or_else(|error| state.record_error(error));
}

/// # Safety
/// The future of `fork` is incomplete, and no other thread is running it.
unsafe fn advance(fork: *const Fork) {
    // SAFETY: the future is pinned. `fork` is not accessed after it is suspended or its count is stored.
    unsafe {
        let mut future = (*fork).future.get().expect("the future is set before the first poll");
        while Pin::new_unchecked(future.as_mut()).poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            if CollectiveState::suspend(
                &raw const (*fork).state,
                fork.cast_mut(),
                resume,
                (*fork).may_run_in_background,
            ) {
                return;
            }
        }
        (*fork).completion_count.store(1, Release);
    }
}

/// # Safety
/// [`advance`] suspended a fork on `request`.
unsafe fn resume(request: Request) {
    // SAFETY: `advance` stored the fork in the request, and only this callback resumes it.
    unsafe { advance(request.owner_area::<*const Fork>().read()) }
}
