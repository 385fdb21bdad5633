//! The collectives, written once for the blocking and the nonblocking mode.

use std::ops::Range;

use bytemuck::Pod;
use tandem_standalone::{CallMode, Session, Spread, SubmitResult};

use crate::error::with_call_name;
use crate::{Error, Reducer, Result, View, ViewMut, World};

/// Runs a collective to completion, or starts it. `call_name` is for error messages.
pub(crate) trait Submit<'a>: Sized {
    fn submit(
        self,
        call_name: &'static str,
        call: impl FnOnce(&'a World, &'a Session, CallMode) -> SubmitResult,
    ) -> Result<()>;
}

impl<'a> Submit<'a> for &'a World {
    #[inline(always)]
    fn submit(
        self,
        call_name: &'static str,
        call: impl FnOnce(&'a World, &'a Session, CallMode) -> SubmitResult,
    ) -> Result<()> {
        with_call_name(call_name, || call(self, &self.session, CallMode::Blocking)).map(drop)
    }
}

impl<'a, S: Submit<'a>> Collectives<'a> for S {}

/// On a [`World`] each method blocks. On a [`Scope`](crate::Scope) it is nonblocking, and the scope waits for it.
///
/// Every rank calls the collectives in the same order and in the same mode. A buffer with one block per rank is divided
/// into equal blocks. In the `v` variants, `ranges` gives each rank's range of items or datatype elements.
///
/// ```no_run
/// # use tandem_api::{Collectives, Config, Operation, World};
/// # let world = World::join(Config::new(0, 1), |local| Ok(local.to_vec()))?;
/// let (mut residual, mut step) = ([0.5], [0u64]);
/// world.broadcast(&mut step, 0)?;
/// world.scope(|transfers| {
///     transfers.allreduce(Operation::Max, &mut residual)?;
///     while !transfers.progress() {
///         // Compute.
///     }
///     Ok(())
/// })?;
/// # Ok::<(), tandem_api::Error>(())
/// ```
#[expect(private_bounds, reason = "it seals the trait, and hides the internal types in `submit`")]
pub trait Collectives<'a>: Submit<'a> {
    #[inline]
    fn barrier(self) -> Result<()> {
        // SAFETY: a barrier has no buffers.
        self.submit("barrier", |_, session, mode| unsafe { session.barrier(mode) })
    }

    #[inline]
    fn broadcast(self, data: impl Into<ViewMut<'a>>, root: u32) -> Result<()> {
        // SAFETY: the view borrows its memory mutably for `'a`, which outlasts the collective.
        self.submit("broadcast", |world, session, mode| unsafe {
            session.broadcast(mode, data.into().0.to_region(world)?, root)
        })
    }

    /// Only the root uses `receive`.
    fn gather(self, send: impl Into<View<'a>>, receive: impl Into<ViewMut<'a>>, root: u32) -> Result<()> {
        gather_or_scatter(self, "gather", false, send.into(), receive.into().0, None, root)
    }

    /// Only the root uses `receive` and `ranges`.
    fn gatherv(
        self,
        send: impl Into<View<'a>>,
        receive: impl Into<ViewMut<'a>>,
        ranges: &[Range<usize>],
        root: u32,
    ) -> Result<()> {
        gather_or_scatter(self, "gatherv", false, send.into(), receive.into().0, Some(ranges), root)
    }

    /// Only the root uses `send`.
    fn scatter(self, send: impl Into<View<'a>>, receive: impl Into<ViewMut<'a>>, root: u32) -> Result<()> {
        gather_or_scatter(self, "scatter", true, receive.into().0, send.into(), None, root)
    }

    /// Only the root uses `send` and `ranges`.
    fn scatterv(
        self,
        send: impl Into<View<'a>>,
        ranges: &[Range<usize>],
        receive: impl Into<ViewMut<'a>>,
        root: u32,
    ) -> Result<()> {
        gather_or_scatter(self, "scatterv", true, receive.into().0, send.into(), Some(ranges), root)
    }

    fn allgather(self, send: impl Into<View<'a>>, receive: impl Into<ViewMut<'a>>) -> Result<()> {
        allgather(self, "allgather", send.into(), receive.into(), None)
    }

    fn allgatherv(
        self,
        send: impl Into<View<'a>>,
        receive: impl Into<ViewMut<'a>>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        allgather(self, "allgatherv", send.into(), receive.into(), Some(ranges))
    }

    /// Block `j` of rank `i` becomes block `i` of rank `j`.
    fn alltoall(self, send: impl Into<View<'a>>, receive: impl Into<ViewMut<'a>>) -> Result<()> {
        alltoall(self, "alltoall", (send.into(), None), (receive.into(), None))
    }

    fn alltoallv(
        self,
        send: impl Into<View<'a>>,
        send_ranges: &[Range<usize>],
        receive: impl Into<ViewMut<'a>>,
        receive_ranges: &[Range<usize>],
    ) -> Result<()> {
        alltoall(self, "alltoallv", (send.into(), Some(send_ranges)), (receive.into(), Some(receive_ranges)))
    }

    /// Replaces `data` with the reduction over all ranks.
    #[inline]
    fn allreduce<T: Pod>(self, reducer: impl Reducer<T>, data: &'a mut [T]) -> Result<()> {
        // SAFETY: `data` is mutably borrowed for `'a`, which outlasts the collective.
        unsafe { reduce(self, "allreduce", reducer, data, Spread::All) }
    }

    /// Replaces the root's `data` with the reduction over all ranks.
    #[inline]
    fn reduce<T: Pod>(self, reducer: impl Reducer<T>, data: &'a mut [T], root: u32) -> Result<()> {
        // SAFETY: `data` is mutably borrowed for `'a`, which outlasts the collective.
        unsafe { reduce(self, "reduce", reducer, data, Spread::Root(root)) }
    }

    /// Replaces `data` with the reduction over the ranks up to and including this one.
    fn scan<T: Pod>(self, reducer: impl Reducer<T>, data: &'a mut [T]) -> Result<()> {
        // SAFETY: `data` is mutably borrowed for `'a`, which outlasts the collective.
        unsafe { reduce(self, "scan", reducer, data, Spread::Inclusive) }
    }

    /// Replaces `data` with the reduction over the lower ranks. On rank 0 `data` is unchanged.
    fn exscan<T: Pod>(self, reducer: impl Reducer<T>, data: &'a mut [T]) -> Result<()> {
        // SAFETY: `data` is mutably borrowed for `'a`, which outlasts the collective.
        unsafe { reduce(self, "exscan", reducer, data, Spread::Exclusive) }
    }

    /// `allreduce`, `reduce`, `scan` or `exscan` on memory that a reference cannot point to, such as GPU memory.
    ///
    /// # Safety
    /// `data` is writable, and nothing else accesses it, until the collective completes.
    #[inline(always)]
    unsafe fn reduce_raw<T: Pod>(self, reducer: impl Reducer<T>, data: *mut [T], spread: Spread) -> Result<()> {
        // SAFETY: the caller guarantees exclusive write access to `data` until completion.
        unsafe { reduce(self, "reduce_raw", reducer, data, spread) }
    }

    /// Reduces `send` over all ranks. Rank 0 receives the first `counts[0]` items, rank 1 the next `counts[1]`, and so
    /// on.
    fn reduce_scatter<T: Pod>(
        self,
        reducer: impl Reducer<T>,
        send: &'a [T],
        counts: &[usize],
        receive: &'a mut [T],
    ) -> Result<()> {
        // SAFETY: both slices are borrowed for `'a`, which outlasts the collective.
        unsafe { self.reduce_scatter_raw(reducer, send, counts, receive) }
    }

    /// [`Self::reduce_scatter`] on memory that a reference cannot point to, such as GPU memory.
    ///
    /// # Safety
    /// Until the collective completes, `send` is readable and unchanged, and `receive` is writable and not otherwise
    /// accessed.
    unsafe fn reduce_scatter_raw<T: Pod>(
        self,
        reducer: impl Reducer<T>,
        send: *const [T],
        counts: &[usize],
        receive: *mut [T],
    ) -> Result<()> {
        self.submit("reduce_scatter", |world, session, mode| {
            world.check_list_length(counts.len(), "counts")?;
            let total = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
            let lengths = [("send", send.len(), total), ("receive", receive.len(), counts[world.rank() as usize])];
            if let Some((parameter, actual, expected)) = lengths.iter().find(|(_, actual, expected)| actual != expected)
            {
                let message = format!("`{parameter}` has {actual} items; expected {expected}, according to `counts`");
                return Err(Error::Argument(message));
            }
            let addresses = (send.cast(), receive.cast());
            // SAFETY: the lengths were checked against `counts`, and the caller keeps both slices valid.
            unsafe { session.reduce_scatter(mode, reducer.to_reduction(world)?, addresses, counts) }
        })
    }
}

type Ranges<'r> = Option<&'r [Range<usize>]>;

/// The view that is written, `local` in a scatter and `blocks` in a gather, must come from a [`ViewMut`].
fn gather_or_scatter<'a>(
    submitter: impl Submit<'a>,
    call_name: &'static str,
    scatter: bool,
    local: View<'a>,
    blocks: View<'a>,
    ranges: Ranges,
    root: u32,
) -> Result<()> {
    // SAFETY: the views borrow their memory for `'a`, which outlasts the collective.
    submitter.submit(call_name, |world, session, mode| unsafe {
        session.gather_or_scatter(
            mode,
            (scatter, ranges.is_some()),
            local.to_region(world)?,
            || blocks.split_into_blocks(world, ranges, (if scatter { "send" } else { "receive" }, "ranges")),
            root,
        )
    })
}

fn allgather<'a>(
    submitter: impl Submit<'a>,
    call_name: &'static str,
    local: View<'a>,
    ViewMut(blocks): ViewMut<'a>,
    ranges: Ranges,
) -> Result<()> {
    // SAFETY: the views borrow their memory for `'a`, which outlasts the collective.
    submitter.submit(call_name, |world, session, mode| unsafe {
        session.allgather(
            mode,
            local.to_region(world)?,
            blocks.split_into_blocks(world, ranges, ("receive", "ranges"))?,
        )
    })
}

fn alltoall<'a>(
    submitter: impl Submit<'a>,
    call_name: &'static str,
    send: (View<'a>, Ranges),
    receive: (ViewMut<'a>, Ranges),
) -> Result<()> {
    // SAFETY: the views borrow their memory for `'a`, which outlasts the collective.
    submitter.submit(call_name, |world, session, mode| unsafe {
        session.alltoall(
            mode,
            send.0.split_into_blocks(world, send.1, ("send", "send_ranges"))?,
            receive.0.0.split_into_blocks(world, receive.1, ("receive", "receive_ranges"))?,
        )
    })
}

/// Reduces `data` in place.
///
/// # Safety
/// `data` is writable, and nothing else accesses it, until the collective completes.
#[inline(always)]
unsafe fn reduce<'a, T: Pod>(
    submitter: impl Submit<'a>,
    call_name: &'static str,
    reducer: impl Reducer<T>,
    data: *mut [T],
    spread: Spread,
) -> Result<()> {
    submitter.submit(call_name, |world, session, mode| {
        let (reduction, base) = (reducer.to_reduction(world)?, data.cast::<u8>());
        // SAFETY: `reduction` is for items of `T`, and `base` points to `data.len()` of them, which are writable.
        unsafe { session.reduce(mode, reduction, (base, base), data.len(), spread) }
    })
}
