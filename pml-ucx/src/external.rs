//! The sends and receives of external collective libraries. They match by source and a 64-bit tag, and never match MPI's.

use tandem_common_ucx::gpu::{Access, Gpu};
use tandem_common_ucx::{
    Buffer, CommonModule, Envelope, Error, Group, HandlerId, Reduction, Request, Result, Retained, Scratch,
};

use crate::matching::Matcher;
use crate::transfer::{SendMode, start_receive_from, start_send_to, try_post_receive_from};

pub(crate) const HANDLER_ID: HandlerId = HandlerId::new(3);

/// The operands of a receive that stores `incoming operator operand` instead of the incoming data.
#[derive(Clone, Copy)]
pub struct ReceiveReduction {
    pub reduction: Reduction,
    pub operand: Buffer,
}

/// A message that is reduced after it has arrived.
struct StagedReduction {
    /// The common module outlives the transfer.
    incoming: Scratch<'static>,
    operands: ReceiveReduction,
    result: Buffer,
    _layout: Retained,
}

/// A request's owner area.
struct State {
    common_module: *const CommonModule,
    is_receive: bool,
    /// Boxed so that the common transfer copies little.
    staged: Option<Box<StagedReduction>>,
}

/// A started send or receive, which [`Self::finish`] releases.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct ExternalTransfer(Request);

/// A negative tag could be a wildcard, so the envelope's tag has only 31 of the bits.
#[inline(always)]
fn make_key(source: usize, tag: u64) -> (HandlerId, Envelope) {
    (HANDLER_ID, Envelope { context: tag >> 31, source: source as u32, tag: tag as i32 & i32::MAX })
}

impl ExternalTransfer {
    #[inline(always)]
    fn new(common_module: &CommonModule, is_receive: bool, staged: Option<Box<StagedReduction>>) -> Self {
        Self::from_request(common_module.get_request(), State { common_module, is_receive, staged })
    }

    #[inline(always)]
    fn from_request(request: Request, state: State) -> Self {
        // SAFETY: the request is new, so its owner area is unused.
        unsafe { request.owner_area::<State>().write(state) };
        Self(request)
    }

    /// Starts a send from `rank` of `group`. Returns `None` if it is complete.
    ///
    /// # Safety
    /// A [`Pml`](crate::Pml) is attached, and `buffer` stays readable until the transfer is complete.
    #[inline(always)]
    pub unsafe fn start_send(
        (group, rank): (&Group, usize),
        destination: usize,
        tag: u64,
        buffer: &Buffer,
    ) -> Option<Self> {
        let (common_module, peer, key) = (&**group.common_module(), group.peer(destination), make_key(rank, tag));
        common_module.external_libraries().count_send(buffer.len());
        // SAFETY: the caller guarantees the buffer, and the request is new.
        unsafe {
            (!crate::transfer::send_inline_to(common_module, (peer, key), buffer)).then_some(())?;
            let this = Self::new(common_module, false, None);
            start_send_to(common_module, this.0, (peer, key), buffer, SendMode::Standard.to_options(true), None);
            Some(this)
        }
    }

    /// [`Self::start_receive`] without a reduction, if that only posts the receive. Otherwise has no effect.
    ///
    /// # Safety
    /// As for that function.
    #[inline(always)]
    pub unsafe fn try_post_receive(group: &Group, source: usize, tag: u64, buffer: &Buffer) -> Option<Self> {
        let (common_module, peer) = (&**group.common_module(), Some(group.cached_peer(source)?));
        let initialize = |request| Self::from_request(request, State { common_module, is_receive: true, staged: None });
        // SAFETY: the caller guarantees the buffer.
        unsafe { try_post_receive_from(common_module, (peer, make_key(source, tag)), buffer, None, initialize) }
    }

    /// # Safety
    /// As for [`Self::start_send`], with a writable `buffer`. The operand has the size of the buffer, and it and the
    /// reduction stay valid until [`Self::finish`]. The common module outlives the transfer.
    #[inline(always)]
    pub unsafe fn start_receive(
        group: &Group,
        source: usize,
        tag: u64,
        buffer: &Buffer,
        operands: Option<ReceiveReduction>,
    ) -> Self {
        let (common_module, peer, key) = (&**group.common_module(), Some(group.peer(source)), make_key(source, tag));
        // SAFETY: the caller guarantees the buffers and the common module's lifetime, and the request is new.
        unsafe {
            let Some(operands @ ReceiveReduction { reduction, operand }) = operands else {
                let this = Self::new(common_module, true, None);
                start_receive_from(common_module, this.0, (peer, key), buffer, None, true);
                return this;
            };
            let is_on_device = |gpu: &Gpu| gpu.is_device_buffer(buffer) || gpu.is_device_buffer(&operand);
            let is_plain = buffer.as_contiguous().is_some() && !common_module.gpu().is_some_and(is_on_device);
            let on_arrival = reduction.reduce_on_receive(&operand, true).filter(|_| is_plain);
            let staged = on_arrival.is_none().then(|| StagedReduction {
                incoming: Scratch::new(&*std::ptr::from_ref(common_module), buffer.len()),
                operands,
                result: *buffer,
                _layout: Retained::new(reduction.element, common_module.threading()),
            });
            let target = staged.as_ref().map_or(*buffer, |staged| staged.incoming.buffer());
            let (this, mut channel) = (Self::new(common_module, true, staged.map(Box::new)), common_module.channel());
            channel.receive::<Matcher>(this.0, peer, key, &target, on_arrival);
            channel.mark_receive_nonblocking(this.0);
            this
        }
    }

    /// # Safety
    /// The transfer has not been finished, and no other thread uses it.
    #[inline(always)]
    unsafe fn get_state<'a>(self) -> (&'a CommonModule, &'a mut State) {
        // SAFETY: `new` wrote the state, and the common module outlives the transfer.
        unsafe { (&*(*self.0.owner_area::<State>()).common_module, &mut *self.0.owner_area::<State>()) }
    }

    /// Drives progress once, or if `is_blocking` until the transfer is complete. Returns whether it is.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    #[inline(always)]
    pub unsafe fn poll(self, is_blocking: bool) -> bool {
        // SAFETY: the caller guarantees the transfer, which only that matcher has posted. It has no callback.
        let (common_module, _) = unsafe { self.get_state() };
        if !self.0.is_complete() {
            // SAFETY: as above.
            unsafe { common_module.channel().try_complete_posted::<Matcher>((self.0, HANDLER_ID), is_blocking) };
        }
        match self.0.is_complete() {
            true => {}
            false if is_blocking => common_module.wait(self.0),
            false => _ = common_module.progress_for_test(),
        }
        self.0.is_complete()
    }

    /// Completes a receive that has not matched. Any other transfer is not affected.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    pub unsafe fn cancel(self) {
        // SAFETY: the caller guarantees the transfer.
        let (common_module, state) = unsafe { self.get_state() };
        if state.is_receive {
            common_module.channel().cancel(self.0);
        }
    }

    /// Waits for the transfer, applies its reduction if that has not been done, and releases it.
    ///
    /// # Safety
    /// The transfer has not been finished, and no other thread uses it.
    #[inline(always)]
    pub unsafe fn finish(self) -> Result<()> {
        // SAFETY: the caller guarantees the transfer, and the caller of `start_receive` its operands.
        unsafe {
            self.poll(true);
            let ((common_module, state), result) = (self.get_state(), self.0.result());
            let (staged, source) = (state.staged.take(), self.0.envelope().source);
            common_module.release_request(self.0);
            match (staged, result?) {
                (Some(staged), len @ 1..) => staged.apply(common_module, source, len),
                _ => Ok(()),
            }
        }
    }
}

impl StagedReduction {
    /// # Safety
    /// `len` bytes have arrived, and the operands are valid.
    #[inline(never)]
    unsafe fn apply(self, common_module: &CommonModule, rank: u32, len: usize) -> Result<()> {
        let ReceiveReduction { reduction, operand } = self.operands;
        if !len.is_multiple_of(reduction.element_size()) {
            return Err(Error::SizeMismatch { rank, sent: len, expected: self.result.len() });
        }
        let buffers = [(operand.slice(0..len), Access::Read), (self.result.slice(0..len), Access::Write)];
        // SAFETY: the caller guarantees the buffers, which all have `len` bytes.
        unsafe {
            Gpu::with_host_buffers(buffers, |[operand, result]| {
                reduction.apply(common_module, &self.incoming.buffer().slice(0..len), &operand, &result)
            })
        }
    }
}
