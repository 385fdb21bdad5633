//! A [`Link`] whose transfers and copies accept buffers in any memory. Its messages are those of the host link.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll};

use tandem_common_ucx::gpu::Gpu;
use tandem_common_ucx::{Buffer, Error, Reduction, Request, Scratch};

use crate::Communicator;
use crate::link::{CollectiveState, Link, LocalLink, Transfer, check_transfer, make_local_envelope};
use crate::matcher::CollectiveMatcher;
use crate::stall::HANDLER_ID;

/// Starts the transfers of one collective on an intracommunicator.
pub(crate) struct DeviceTransfers<'a> {
    gpu: &'a Gpu,
    communicator: &'a Communicator,
    state: &'a CollectiveState<'a>,
    is_blocking: bool,
    has_failed: Cell<bool>,
}

impl<'a> DeviceTransfers<'a> {
    /// # Safety
    /// Every buffer that is passed to the link is ready, and stays valid until the schedule completes.
    pub unsafe fn new(
        gpu: &'a Gpu,
        communicator: &'a Communicator,
        state: &'a CollectiveState<'a>,
        is_blocking: bool,
    ) -> Self {
        Self { gpu, communicator, state, is_blocking, has_failed: Cell::new(false) }
    }

    fn has_failed(&self) -> bool {
        self.has_failed.get()
    }

    fn record_error(&self, error: Error) {
        self.has_failed.set(true);
        self.state.record_error(error);
    }
}

impl<'a> LocalLink for &'a DeviceTransfers<'a> {
    type Temporary = Scratch<'a>;
    type Reduction = Reduction;

    fn rank(self) -> usize {
        self.communicator.rank()
    }

    fn size(self) -> usize {
        self.communicator.group().size()
    }

    fn has_dedicated_cores(self) -> bool {
        self.state.link().has_dedicated_cores()
    }

    fn reduce(self, _: &Reduction, _: &Buffer, _: &Buffer, _: &Buffer) {
        unreachable!("only schedules that move data run on the device link");
    }

    fn element_size(reduction: &Reduction) -> usize {
        reduction.element_size()
    }

    fn copy(self, source: &Buffer, destination: &Buffer) {
        let (rank, sent, expected) = (self.rank() as u32, source.len(), destination.len());
        if sent != expected {
            return self.record_error(Error::SizeMismatch { rank, sent, expected });
        }
        // SAFETY: `new` requires valid buffers, and a schedule copies between equal or disjoint ones.
        unsafe { self.gpu.copy(source, destination) }
    }

    fn allocate_temporary(self, bytes: usize) -> Scratch<'a> {
        Scratch::new(self.communicator.common_module(), bytes)
    }
}

impl<'a> Link for &'a DeviceTransfers<'a> {
    type Transfer = DeviceTransfer<'a>;

    fn remote(self) -> Self {
        self
    }

    fn send(self, to: usize, buffer: &Buffer) -> Self::Transfer {
        // After an error the data is invalid. An empty message propagates the error.
        let buffer = if self.has_failed() { &Buffer::EMPTY } else { buffer };
        let (common_module, peer) = (self.communicator.common_module(), self.communicator.group().peer(to));
        let (request, envelope) =
            (common_module.get_request(), make_local_envelope(self.communicator, self.rank(), self.state.tag));
        // SAFETY: the request is new, `new` requires a valid buffer, and a schedule never holds the channel's lock.
        unsafe {
            common_module.channel().send_with_gpu(
                self.gpu,
                request,
                peer,
                (HANDLER_ID, envelope),
                buffer,
                // The collective has waited for the stream.
                (Default::default(), false),
            )
        };
        DeviceTransfer(Some((self, request)))
    }

    fn receive(self, from: usize, buffer: &Buffer) -> Self::Transfer {
        let (common_module, peer) = (self.communicator.common_module(), self.communicator.group().peer(from));
        let (request, envelope) =
            (common_module.get_request(), make_local_envelope(self.communicator, from, self.state.tag));
        // SAFETY: the request is new, `new` requires a valid buffer, a schedule never holds the channel's lock, and the
        // component has attached the collective matcher.
        unsafe {
            let mut channel = common_module.channel();
            match channel.create_inner_receive(self.gpu, request, buffer, false) {
                Some(inner) => {
                    CollectiveMatcher::post_receive(&mut channel, inner, peer, envelope, &Buffer::EMPTY, None)
                }
                None => CollectiveMatcher::post_receive(&mut channel, request, peer, envelope, buffer, None),
            }
        }
        DeviceTransfer(Some((self, request)))
    }

    fn try_receive_reduced(self, _: usize, _: &Reduction, _: &Buffer, _: &Buffer, _: bool) -> Option<Self::Transfer> {
        None
    }
}

/// Contains `None` once the transfer has completed.
#[derive(Default)]
pub(crate) struct DeviceTransfer<'a>(Option<(&'a DeviceTransfers<'a>, Request)>);

impl Transfer for DeviceTransfer<'_> {
    fn is_done(&self) -> bool {
        self.0.is_none_or(|(_, request)| request.is_complete())
    }
}

impl Future for DeviceTransfer<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        let Some((transfers, request)) = self.0 else { return Poll::Ready(()) };
        let common_module = transfers.communicator.common_module();
        if transfers.is_blocking {
            common_module.wait(request);
        } else if !request.is_complete() {
            transfers.state.awaited_request.set(Some(request));
            return Poll::Pending;
        }
        check_transfer(request).unwrap_or_else(|error| transfers.record_error(error));
        self.0 = None;
        // SAFETY: the request has completed, and the only reference to it was just cleared.
        unsafe { common_module.release_request(request) };
        Poll::Ready(())
    }
}
