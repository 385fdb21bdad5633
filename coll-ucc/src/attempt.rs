//! Completes a small collective on its segment without a task or a request, if its peers are about to arrive.
//!
//! An attempt runs the same rounds as any call, on a link that gives up where that would wait for long or report an
//! error. It has then changed nothing that the call reads, so the caller repeats it on the general path.

use std::cell::Cell;
use std::future::pending;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use tandem_common_ucx::{Buffer, Reduction};
use tandem_datatype::reduce::Scalar;

use crate::communicator::{CALL_ORDER_TAG, Segment};
use crate::lane::Lane;
use crate::link::{LocalLink, Temporary};
use crate::operation::{Barrier, UccCall};
use crate::schedule::shared::Rounds;
use crate::segment::MAIN_LANE;
use crate::selection::CollectiveParams;
use crate::shared_link::SharedLink;
use crate::topology::Tree;
use crate::{Algorithm, Collective, Communicator, Kind, Sequence};

/// A nonblocking call spins for this fraction of `spin_count`, which is about the cost of a suspended task.
const NONBLOCKING_SPIN_DIVISOR: u32 = 8;

impl Communicator {
    /// Returns true if it has completed the blocking `collective`.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn attempt_blocking(&self, collective: &impl Collective) -> bool {
        // The general path counts the calls until a set-up.
        let lane =
            self.find_main_lane(collective).filter(|_| self.segment_state().calls_until_setup.load(Relaxed) == 0);
        let Some(lane) = lane else { return false };
        // SAFETY: the caller guarantees the buffers, and the lane is the collective's.
        let is_complete = unsafe { self.attempt_on_lane(collective, lane, CALL_ORDER_TAG, true) };
        is_complete.then(|| self.progress_at_intervals(lane));
        is_complete
    }

    /// Returns true if it has completed the nonblocking `collective`, which then needs no [`Task`](crate::Task).
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn attempt_nonblocking(&self, collective: &impl Collective, sequence: Sequence) -> bool {
        let lane = self.find_main_lane(collective).filter(|_| matches!(sequence, Sequence::Nonblocking));
        let Some(lane) = lane else { return false };
        let tag = self.peek_next_tag(collective, Sequence::Nonblocking);
        // SAFETY: the caller guarantees the buffers, and the lane is the collective's.
        let is_complete = unsafe { self.attempt_on_lane(collective, lane, tag, false) };
        is_complete.then(|| self.advance_tag(tag));
        is_complete
    }

    /// The least block length for which a call of `kind` does not fit in a hot buffer, or is a device message.
    pub(crate) fn find_attempt_limit(&self, kind: Kind) -> usize {
        let is_supported = |&len: &usize| {
            let has_total_size = matches!(kind, Kind::Allgather | Kind::Allgatherv | Kind::ReduceScatter);
            let bytes = if has_total_size { len * self.group().size() } else { len };
            let params = CollectiveParams { bytes, scalar: Some(Scalar::U8), ..self.get_params(&Barrier, true) };
            // A partitioned reduction writes its output before its last wait.
            let order = kind
                .select_segment_order(&params)
                .filter(|&order| order != Algorithm::Ring || kind == Kind::ReduceScatter);
            order.is_some_and(|order| self.get_payload_len(kind, len, order) <= MAIN_LANE.hot_bytes)
                && len <= self.device_eager_limit.load(Relaxed)
        };
        // A binary search, since the supported lengths are those below some limit.
        let add_bit = |limit: usize, bit: u32| {
            if is_supported(&((limit | 1usize << bit) - 1)) { limit | 1usize << bit } else { limit }
        };
        let is_possible = is_supported(&0) && !self.coll().overrides.forces_any(kind);
        if is_possible { (0..=MAIN_LANE.hot_bytes.ilog2()).rev().fold(0usize, add_bit) } else { 0 }
    }

    /// Returns the segment if `collective` may be attempted on it.
    #[inline(always)]
    fn find_segment_for_attempt(&self, collective: &impl Collective) -> Option<&Segment> {
        let segment = self.segment_state().segment.get().filter(|_| collective.kind().has_uniform_size())?;
        let len = collective.get_max_block_len();
        let is_supported = len < segment.attempt_limits[collective.kind() as usize]
            && (len > 0 || collective.kind() == Kind::Barrier)
            && collective.reduction().is_none_or(|reduction| reduction.builtin.is_some());
        is_supported.then_some(segment)
    }

    /// Returns the main lane if `collective` may be attempted on it.
    #[inline(always)]
    fn find_main_lane(&self, collective: &impl Collective) -> Option<&Lane> {
        let segment = self.find_segment_for_attempt(collective)?;
        if self.depends_on_device(collective) { None } else { Some(&segment.main_lane) }
    }

    /// Returns true if it has completed the persistent `collective`.
    ///
    /// # Safety
    /// As for [`Self::attempt_on_lane`], for a collective of any size.
    #[inline(always)]
    pub(crate) unsafe fn attempt_persistent(&self, collective: &impl Collective, lane: &Lane, tag: i32) -> bool {
        // SAFETY: the caller's guarantees are those of this call.
        self.find_segment_for_attempt(collective).is_some()
            && unsafe { self.attempt_on_lane(collective, lane, tag, false) }
    }

    /// Whether a buffer is in device memory, or an earlier collective still waits for the device.
    #[inline(always)]
    fn depends_on_device(&self, collective: &impl Collective) -> bool {
        let Some(gpu) = self.common_module().gpu() else { return false };
        std::hint::cold_path();
        let mut is_dependent = !self.start_order.is_idle();
        let mut check_buffer = |buffer: Buffer| is_dependent |= gpu.is_device_buffer(&buffer);
        if let Some(operands) = collective.operands() {
            check_buffer(operands.input);
            // An output that is not significant may be a freed device pointer.
            let has_output = match collective.as_ucc_call() {
                Some(UccCall::Reduce(_, root)) => root == self.rank(),
                _ => collective.kind() != Kind::Exscan || self.rank() > 0,
            };
            if has_output {
                check_buffer(operands.output);
            }
        }
        collective.for_each_buffer(|buffer| check_buffer(*buffer));
        is_dependent
    }

    /// # Safety
    /// The buffers of `collective` are valid and in host memory. It runs on `lane`, and fits in a hot buffer.
    #[inline(always)]
    unsafe fn attempt_on_lane(&self, collective: &impl Collective, lane: &Lane, tag: i32, is_blocking: bool) -> bool {
        let (size, has_failed, temporary) = (self.group().size(), Cell::new(false), &*lane.temporary);
        let link = AttemptLink {
            communicator: self,
            rank: self.rank(),
            size,
            is_blocking,
            has_failed: &has_failed,
            temporary,
        };
        // SAFETY: the caller guarantees the buffers and their size, and the lane has a part for each rank.
        let is_complete = unsafe {
            Rounds::attempt(
                link,
                lane,
                collective.size_in_bytes(size),
                #[inline(always)]
                |rounds| {
                    let steps = pin!(collective.run_rounds(rounds, Algorithm::Direct));
                    steps.poll(&mut Context::from_waker(Waker::noop())).is_ready()
                },
            )
        };
        if is_complete {
            self.record_call_and_statistics(collective, tag, Algorithm::Segment);
        }
        is_complete
    }
}

/// It owns nothing, so that an attempt needs no destructor, which would keep its variables out of registers.
#[derive(Clone, Copy)]
struct AttemptLink<'a> {
    communicator: &'a Communicator,
    rank: usize,
    size: usize,
    is_blocking: bool,
    has_failed: &'a Cell<bool>,
    /// For the one temporary buffer of a call.
    temporary: &'a [Cell<u128>],
}

impl Temporary for Buffer {
    #[inline(always)]
    fn buffer(&self) -> Buffer {
        *self
    }
}

impl LocalLink for AttemptLink<'_> {
    type Temporary = Buffer;
    type Reduction = Reduction;

    #[inline(always)]
    fn rank(self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn size(self) -> usize {
        self.size
    }

    #[inline(always)]
    fn find_tree<'t>(self) -> Option<&'t Tree>
    where
        Self: 't,
    {
        Some(self.communicator.get_tree())
    }

    #[inline(always)]
    fn reduce(self, reduction: &Reduction, left: &Buffer, right: &Buffer, result: &Buffer) {
        let get_start = |buffer: &Buffer| buffer.base_and_offset().0;
        let kernel = reduction.builtin.expect("a segment runs only built-in operations").kernel;
        if !result.is_empty() {
            // SAFETY: `attempt_on_lane` requires valid buffers, and those of a built-in operation are contiguous.
            unsafe { kernel(get_start(left), get_start(right), get_start(result), result.len()) }
        }
    }

    #[inline(always)]
    fn element_size(reduction: &Reduction) -> usize {
        reduction.element_size()
    }

    #[inline(always)]
    fn copy(self, source: &Buffer, destination: &Buffer) {
        // SAFETY: `attempt_on_lane` requires valid buffers.
        unsafe { source.copy_to(destination) }
    }

    #[inline(always)]
    fn allocate_temporary(self, bytes: usize) -> Buffer {
        assert!(bytes <= size_of_val(self.temporary));
        Buffer::contiguous(self.temporary.as_ptr().cast_mut().cast(), bytes)
    }
}

impl SharedLink for AttemptLink<'_> {
    const IS_ATTEMPT: bool = true;

    #[inline(always)]
    fn get_spin_count(self) -> u32 {
        let common_module = self.communicator.common_module();
        match common_module.may_poll_exclusively() {
            true if self.is_blocking => common_module.settings().spin_count,
            true => common_module.settings().spin_count / NONBLOCKING_SPIN_DIVISOR,
            false => 0,
        }
    }

    #[inline(always)]
    fn yields_when_idle(self) -> bool {
        self.is_blocking && self.communicator.common_module().may_yield_exclusively()
    }

    fn watch_counter(self, _: usize, _: &AtomicU64, _: u64) -> impl Future<Output = ()> {
        pending()
    }

    /// The repeated call reports the error.
    #[inline(always)]
    fn record_size_mismatch(self, _: usize, _: usize, _: usize) {
        self.has_failed.set(true);
    }

    #[inline(always)]
    fn has_failed(self) -> bool {
        self.has_failed.get()
    }
}
