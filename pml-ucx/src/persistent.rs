//! Persistent sends and receives, whose arguments are resolved once and started many times.

use tandem_common_ucx::{Buffer, Callback, Request, Retained};

use crate::{Communicator, Pattern, SendMode};

#[derive(Clone, Copy)]
pub enum TransferDirection {
    Send { to: u32, tag: i32, mode: SendMode },
    Receive(Pattern),
}

pub struct PersistentTransfer {
    pub buffer: Buffer,
    pub direction: TransferDirection,
    _layout: Option<Retained>,
}

impl PersistentTransfer {
    /// Retains the buffer's layout, so that the runtime may free the datatype afterwards.
    pub fn new(communicator: &Communicator, buffer: Buffer, direction: TransferDirection) -> Self {
        Self { buffer, direction, _layout: buffer.retain(communicator.common_module().threading()) }
    }

    /// Returns true if the request is already complete. Otherwise `on_complete` runs later.
    ///
    /// # Safety
    /// The caller owns the idle `request`, `self.buffer` stays valid until it completes, and `on_complete` is valid for
    /// it.
    #[inline]
    pub unsafe fn start(&self, communicator: &Communicator, request: Request, on_complete: Option<Callback>) -> bool {
        // SAFETY: the caller guarantees that `request` is idle, `self.buffer` outlives it, and `on_complete` is valid.
        unsafe {
            match self.direction {
                TransferDirection::Send { to, tag, mode: SendMode::Standard }
                    if communicator.send_inline(&self.buffer, to, tag) =>
                {
                    request.mark_delivered();
                    true
                }
                TransferDirection::Send { to, tag, mode } => {
                    communicator.start_send(request, &self.buffer, to, tag, mode.to_options(true), on_complete)
                }
                TransferDirection::Receive(pattern) => {
                    communicator.start_receive(request, &self.buffer, pattern, on_complete)
                }
            }
        }
    }
}
