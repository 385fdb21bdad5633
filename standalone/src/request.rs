//! Nonblocking messages and collectives. Each uses a request from the common free list.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use tandem_coll_ucc::{Collective, Task};
use tandem_common_ucx::{Outcome, Reduction, Request};
use tandem_pml_ucx as pml;

use super::{Datatype, Operator, Session};
use crate::{Result, Status};

/// A nonblocking send, receive or collective.
#[must_use = "only `Session::wait` returns it to the free list"]
#[derive(Clone, Copy)]
pub struct Transfer(pub Request);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TransferKind {
    Send,
    Receive,
    Collective,
}

/// The contents of a request's owner area. A send or receive initializes only `kind`.
struct TransferState {
    kind: TransferKind,
    complete: AtomicBool,
    task: Task,
    /// The caller may free both handles while a reduction still uses them.
    retained_handles: Option<(Arc<Operator>, Arc<Datatype>)>,
}

impl Transfer {
    #[inline]
    fn state(self) -> *mut TransferState {
        self.0.owner_area()
    }

    /// # Safety
    /// [`Session::wait`] has not been called on this transfer.
    #[inline]
    unsafe fn kind(self) -> TransferKind {
        // SAFETY: `Session::acquire_transfer` initialized `kind`, and the request has not been released.
        unsafe { (*self.state()).kind }
    }

    /// # Safety
    /// [`Session::wait`] has not been called on this transfer.
    #[inline]
    pub unsafe fn is_complete(self) -> bool {
        // SAFETY: the request has not been released, and `start_collective` initialized `complete`.
        unsafe {
            if self.kind() == TransferKind::Collective {
                (*self.state()).complete.load(Acquire)
            } else {
                self.0.is_complete()
            }
        }
    }
}

/// # Safety
/// `reduction` comes from [`Operator::create_reduction`], and its operator and datatype still exist.
unsafe fn retain_handles(reduction: &Reduction) -> (Arc<Operator>, Arc<Datatype>) {
    let (operator, datatype) = (reduction.operator.0.cast_const().cast(), reduction.datatype.0.cast_const().cast());
    // SAFETY: both types are created only inside an `Arc`, and the caller guarantees that they still exist.
    unsafe {
        Arc::<Operator>::increment_strong_count(operator);
        Arc::<Datatype>::increment_strong_count(datatype);
        (Arc::from_raw(operator), Arc::from_raw(datatype))
    }
}

impl Session {
    #[inline]
    pub(super) fn acquire_transfer(&self, kind: TransferKind) -> Transfer {
        let transfer = Transfer(self.common_module.get_request());
        // SAFETY: the request was just acquired, so nothing else accesses its owner area.
        unsafe { (&raw mut (*transfer.state()).kind).write(kind) };
        transfer
    }

    /// # Safety
    /// `collective` is valid for this session's group, and its buffers stay valid until [`Self::wait`] returns.
    #[inline(never)]
    pub(super) unsafe fn start_collective(&self, collective: impl Collective + 'static) -> Transfer {
        unsafe fn on_complete(complete: *mut ()) {
            // SAFETY: the request is not released until `Session::wait` has observed this store.
            unsafe { &*complete.cast::<AtomicBool>() }.store(true, Release);
        }
        let transfer = self.acquire_transfer(TransferKind::Collective);
        // SAFETY: the request was just acquired and does not move, the communicator is boxed, and the caller keeps the
        // buffers valid.
        unsafe {
            let (state, complete) = (transfer.state(), &raw mut (*transfer.state()).complete);
            complete.write(AtomicBool::new(false));
            (&raw mut (*state).retained_handles)
                .write(collective.reduction().map(|reduction| retain_handles(reduction)));
            (&raw mut (*state).task).write(Task::new(
                self.collectives(),
                collective,
                tandem_coll_ucc::Sequence::Nonblocking,
                on_complete,
                complete.cast(),
            ));
            if (*state).task.start() {
                on_complete(complete.cast());
            }
        }
        transfer
    }

    /// Completes an unmatched receive with 0 bytes. Has no effect on any other transfer.
    ///
    /// # Safety
    /// `transfer` belongs to this session, and has not been passed to [`Self::wait`].
    pub unsafe fn cancel(&self, transfer: Transfer) {
        // SAFETY: the caller guarantees that the request has not been released.
        if unsafe { transfer.kind() } == TransferKind::Receive {
            self.messages.cancel(transfer.0);
        }
    }

    /// Waits for completion, and returns whether [`Self::cancel`] caused it.
    ///
    /// # Safety
    /// `transfer` belongs to this session, and has not been passed to [`Self::wait`].
    pub unsafe fn was_cancelled(&self, transfer: Transfer) -> bool {
        // SAFETY: the caller guarantees that the request has not been released.
        unsafe {
            self.common_module.wait_until(|| transfer.is_complete());
            transfer.kind() == TransferKind::Receive && transfer.0.outcome() == Outcome::Cancelled
        }
    }

    /// Waits for completion and releases the request. Returns a status for a receive.
    ///
    /// # Safety
    /// `transfer` belongs to this session, and is not used again.
    #[inline]
    pub unsafe fn wait(&self, transfer: Transfer) -> Result<Option<Status>> {
        let Transfer(request) = transfer;
        // SAFETY: the caller gives up the request. For a collective the whole state is initialized, and its task no
        // longer runs after completion, so it can be moved out.
        unsafe {
            if transfer.kind() == TransferKind::Receive {
                pml::try_complete_receive(&mut self.common_module.channel(), request, true);
            }
            self.common_module.wait_until(|| transfer.is_complete());
            let result = match transfer.kind() {
                TransferKind::Send => request.result().map(|_| None),
                TransferKind::Receive => request
                    .result()
                    .map(|bytes| Some(Status { bytes, ..Status::from_pml(pml::Status::from_request(request)) })),
                TransferKind::Collective => transfer.state().read().task.take_result().map(|()| None),
            };
            self.common_module.release_request(request);
            Ok(result?)
        }
    }
}
