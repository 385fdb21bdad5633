//! Nonblocking transfers, which complete before the borrows of their buffers end.

use std::marker::PhantomData;
use tandem_standalone::{CallMode, Session, SubmitResult, Transfer};

use crate::collectives::Submit;
use crate::error::with_call_name;
use crate::{Result, Status, View, ViewMut, World};

/// A set of nonblocking sends, receives and collectives, created by [`World::scope`].
pub struct Scope<'a> {
    world: &'a World,
    transfers: Vec<Transfer>,
    receive_count: usize,
    /// Invariant, so that a view cannot borrow for less than the whole scope.
    memory: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl World {
    /// Calls `start`, then waits for every transfer that it started. Returns the status of each receive, in the order
    /// in which they were started.
    ///
    /// If `start` fails or panics, unmatched receives are cancelled.
    pub fn scope<'a>(&'a self, start: impl FnOnce(&mut Scope<'a>) -> Result<()>) -> Result<Vec<Status>> {
        let mut scope = Scope::new(self);
        start(&mut scope)?;
        let mut statuses = Vec::with_capacity(scope.receive_count);
        scope.wait_all(|status| statuses.push(status)).map(|()| statuses)
    }
}

impl<'a> Scope<'a> {
    /// The result must not be leaked, because `Drop` waits for the transfers.
    #[inline]
    pub(crate) fn new(world: &'a World) -> Self {
        Self { world, transfers: world.transfer_storage.take(), receive_count: 0, memory: PhantomData }
    }

    #[inline]
    pub fn send(&mut self, data: impl Into<View<'a>>, destination: u32, tag: i32) -> Result<()> {
        with_call_name("send", || {
            let data = data.into().to_region(self.world)?;
            // SAFETY: the memory is borrowed for `'a`, and the scope waits for the send before that ends.
            self.transfers.push(unsafe { self.world.session.start_send(data, destination, tag) }?);
            Ok(())
        })
    }

    /// A source or tag of `None` is a wildcard.
    #[inline]
    pub fn receive(
        &mut self,
        data: impl Into<ViewMut<'a>>,
        source: impl Into<Option<u32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<()> {
        with_call_name("receive", || {
            let data = data.into().0.to_region(self.world)?;
            // SAFETY: the memory is mutably borrowed for `'a`, and the scope waits for the receive before that ends.
            self.transfers.push(unsafe { self.world.session.start_receive(data, source.into(), tag.into()) }?);
            self.receive_count += 1;
            Ok(())
        })
    }

    /// Drives progress once without blocking, and returns whether every transfer is complete.
    pub fn progress(&mut self) -> bool {
        self.world.session.common_module().progress();
        // SAFETY: `wait_all` removes each transfer from the list when it waits for it.
        self.transfers.iter().all(|transfer| unsafe { transfer.is_complete() })
    }

    /// Waits for every transfer, even after one has failed.
    #[inline]
    pub(crate) fn wait_all(&mut self, mut on_receive: impl FnMut(Status)) -> Result<()> {
        let mut first_error = None;
        for transfer in self.transfers.drain(..) {
            // SAFETY: the transfer was started on this session, and `drain` removes it from the list.
            match unsafe { self.world.session.wait(transfer) } {
                Ok(status) => status.into_iter().for_each(&mut on_receive),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

impl<'a> Submit<'a> for &mut Scope<'a> {
    fn submit(
        self,
        call_name: &'static str,
        call: impl FnOnce(&'a World, &'a Session, CallMode) -> SubmitResult,
    ) -> Result<()> {
        with_call_name(call_name, || call(self.world, &self.world.session, CallMode::Nonblocking))
            .map(|transfer| self.transfers.extend(transfer))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        // SAFETY: the scope started these transfers on this session, and removes each when it waits for it.
        self.transfers.iter().for_each(|&transfer| unsafe { self.world.session.cancel(transfer) });
        _ = self.wait_all(drop);
        self.world.transfer_storage.set(std::mem::take(&mut self.transfers));
    }
}
