//! Starts one send or receive on the channel, for a buffer in any memory.
//!
//! Each function returns true if the request is already complete. Otherwise `on_complete`, if given, runs later.

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{Buffer, Callback, Channel, CommonModule, Envelope, HandlerId, Peer, Request, SendOptions};

use crate::matching::Matcher;

/// Ready sends use `Standard`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendMode {
    Standard,
    Synchronous,
}

impl SendMode {
    #[inline(always)]
    pub fn to_options(self, is_nonblocking: bool) -> SendOptions {
        SendOptions { is_synchronous: self == Self::Synchronous, is_nonblocking }
    }
}

/// # Safety
/// As for [`Channel::set_callback`].
#[inline]
pub(crate) unsafe fn finish_start(
    common_module: &CommonModule,
    mut channel: Channel,
    request: Request,
    on_complete: Option<Callback>,
) -> bool {
    // SAFETY: the caller guarantees the preconditions of `set_callback` for `request` and `callback`.
    let is_complete = on_complete
        .map_or_else(|| request.is_complete(), |callback| !unsafe { channel.set_callback(request, callback) });
    // A send to self also completes the matching request, and programs expect the next `MPI_Test` to report that.
    if channel.has_pending_callbacks() {
        drop(channel);
        common_module.progress();
    }
    is_complete
}

/// Returns the request that is to match a message, and its buffer. For a device buffer, that is an inner request.
///
/// # Safety
/// As for [`start_receive_from`].
#[inline(always)]
pub(crate) unsafe fn select_host_receive<'b>(
    channel: &mut Channel,
    request: Request,
    buffer: &'b Buffer,
) -> (Request, &'b Buffer) {
    let gpu = channel.process().gpu().filter(|gpu| !gpu.is_known_host_buffer(buffer));
    // SAFETY: the caller guarantees the request and the buffer.
    let inner = gpu.and_then(|gpu| unsafe { channel.create_inner_receive(gpu, request, buffer, true) });
    inner.map_or((request, buffer), |inner| (inner, &Buffer::EMPTY))
}

/// # Safety
/// The caller owns the idle `request`, `buffer` stays readable until it completes, and `on_complete` is valid for it.
#[inline(always)]
pub(crate) unsafe fn start_send_to(
    common_module: &CommonModule,
    request: Request,
    (peer, key): (Handle<Peer>, (HandlerId, Envelope)),
    buffer: &Buffer,
    options: SendOptions,
    on_complete: Option<Callback>,
) -> bool {
    let mut channel = common_module.channel();
    // SAFETY: the caller guarantees that `request` is idle, `buffer` outlives the send, and `on_complete` is valid.
    unsafe {
        match common_module.gpu() {
            None => channel.send(request, peer, key, buffer, options),
            Some(gpu) => channel.send_with_gpu(gpu, request, peer, key, buffer, (options, true)),
        }
        finish_start(common_module, channel, request, on_complete)
    }
}

/// # Safety
/// As for [`start_send_to`], with a writable `buffer`, and a `Matcher` is attached as the handler of `key`.
#[inline(always)]
pub(crate) unsafe fn start_receive_from(
    common_module: &CommonModule,
    request: Request,
    (source, key): (Option<Handle<Peer>>, (HandlerId, Envelope)),
    buffer: &Buffer,
    on_complete: Option<Callback>,
    is_nonblocking: bool,
) -> bool {
    let mut channel = common_module.channel();
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let (receive, buffer) = select_host_receive(&mut channel, request, buffer);
        channel.receive::<Matcher>(receive, source, key, buffer, None);
        is_nonblocking.then(|| channel.mark_receive_nonblocking(receive));
        finish_start(common_module, channel, request, on_complete)
    }
}

/// Posts a nonblocking receive on a new request, and passes that to `initialize` before it can complete. Has no effect
/// if the receive needs more than that.
///
/// # Safety
/// As for [`start_receive_from`].
#[inline(always)]
pub(crate) unsafe fn try_post_receive_from<T>(
    common_module: &CommonModule,
    (source, key): (Option<Handle<Peer>>, (HandlerId, Envelope)),
    buffer: &Buffer,
    on_complete: Option<Callback>,
    initialize: impl FnOnce(Request) -> T,
) -> Option<T> {
    common_module.gpu().is_none_or(|gpu| gpu.is_known_host_buffer(buffer)).then_some(())?;
    let mut channel = common_module.try_lock_channel_fast()?;
    // SAFETY: the caller guarantees the arguments.
    Some(initialize(unsafe { channel.try_post_receive::<Matcher>(source, key, buffer, on_complete) }?))
}

/// Completes a small standard-mode send immediately if possible. Otherwise has no effect and returns false.
///
/// # Safety
/// `buffer` is readable.
#[inline(always)]
pub(crate) unsafe fn send_inline_to(
    common_module: &CommonModule,
    (peer, key): (Handle<Peer>, (HandlerId, Envelope)),
    buffer: &Buffer,
) -> bool {
    let mut channel = common_module.channel();
    // SAFETY: the caller guarantees that `buffer` is readable, and it is not accessed after the call.
    !common_module.gpu().is_some_and(|gpu| channel.must_defer(gpu, peer, buffer))
        && unsafe { channel.send_inline(peer, key, buffer) }
}
