//! Creates a communicator's shared-memory segment, and decides which calls use it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use tandem_common_ucx::{Buffer, Result};
use tandem_shm::{FileKey, Mapping, create_file};

use crate::calls::run_to_completion;
use crate::communicator::{LaneLease, Reservation, Segment};
use crate::lane::{Lane, LaneSize};
use crate::libucc::OutOfBand;
use crate::link::{ChannelLink, CollectiveState, LocalLink};
use crate::operation::Bcast;
use crate::schedule::shared::Rounds;
use crate::selection::MAX_TREE_BYTES;
use crate::{Algorithm, Collective, Communicator, Kind, Sequence};

pub(crate) const MAIN_LANE: LaneSize = LaneSize { slot_count: 64, hot_bytes: 8 << 10, fragment_bytes: MAX_TREE_BYTES };
const PERSISTENT_LANE: LaneSize = LaneSize { slot_count: 4, hot_bytes: 2 << 10, fragment_bytes: 2 << 10 };
const PERSISTENT_LANE_COUNT: usize = 16;
/// The lane takes only part of a longer broadcast before its root computes. One reader can copy a message alone.
const MAX_OVERLAPPED_BYTES: usize = 1 << 20;
const CALLS_PER_PROGRESS: u64 = 64;
/// A fragment must have a cache line for each rank.
const MAX_RANK_COUNT: usize = MAIN_LANE.fragment_bytes / 64;

impl Communicator {
    /// Counts a blocking call, and creates the segment or reclaims its persistent lanes if that is due.
    #[inline(always)]
    pub(crate) fn prepare_segment(&self, collective: &impl Collective) -> Result<()> {
        let is_counted = self.segment_state().calls_until_setup.load(Relaxed) != 0
            && collective.kind().has_uniform_size()
            && !collective.is_empty(self.group().size());
        if is_counted { self.count_call_for_setup() } else { Ok(()) }
    }

    #[cold]
    fn count_call_for_setup(&self) -> Result<()> {
        let (state, group) = (self.segment_state(), self.group());
        let call_count = state.calls_until_setup.load(Relaxed) - 1;
        state.calls_until_setup.store(call_count, Relaxed);
        if call_count > 0 || group.size() > MAX_RANK_COUNT || !group.fits_in_shared_memory() {
            return Ok(());
        }
        if let Some(segment) = state.segment.get() {
            let released = self.allgather_u64(segment.released_lanes.load(Acquire).into())?;
            let free_lanes = released.into_iter().fold(u32::MAX, |common, lanes| common & lanes as u32);
            segment.released_lanes.fetch_and(!free_lanes, Relaxed);
            segment.free_lanes.fetch_or(free_lanes, Relaxed);
        } else if let Some(segment) = self.try_create_segment()? {
            _ = state.segment.set(Box::new(segment));
        } else {
            // Other communicators may have been freed by then.
            let factor = 2u32.saturating_pow(state.failure_count.fetch_add(1, Relaxed) + 1);
            state
                .calls_until_setup
                .store(self.common_module().settings().coll_segment_call.saturating_mul(factor), Relaxed);
        }
        Ok(())
    }

    /// Creates a segment on all ranks or on none. It is one file, of which each rank allocates its own part.
    fn try_create_segment(&self) -> Result<Option<Segment>> {
        let (common_module, rank, size) = (self.common_module(), self.rank(), self.group().size());
        let get_lane_offset = |index| MAIN_LANE.get_bytes_per_rank() + index * PERSISTENT_LANE.get_bytes_per_rank();
        let rank_stride = get_lane_offset(PERSISTENT_LANE_COUNT).next_multiple_of(4096);
        // The file must stay open until the peers have mapped it.
        let file = (rank == 0).then(|| create_file(size * rank_stride).ok()).flatten();
        let mut key = file.as_ref().map_or_else(FileKey::default, |(_, key)| *key);
        let buffer = Buffer::contiguous((&raw mut key).cast(), size_of_val(&key));
        // SAFETY: `key` outlives the call, and any bytes are a valid key.
        unsafe { self.run_for_setup(&Bcast { buffer, root: 0 }) }?;
        let memory = self
            .map_segment(&key, rank_stride)
            .inspect_err(|cause| common_module.record_fallback(format!("a communicator has no segment: {cause}")))
            .ok();
        let limits =
            self.allgather_u64(if memory.is_some() { self.get_local_device_limit() as u64 } else { u64::MAX })?;
        let Some(memory) = memory.filter(|_| !limits.contains(&u64::MAX)) else { return Ok(None) };
        self.device_eager_limit.store(limits.into_iter().fold(u64::MAX, u64::min) as usize, Relaxed);
        // SAFETY: the lanes are disjoint in each rank's part of the new file, and the segment keeps that mapped.
        let create_lane = |offset, size| unsafe {
            Lane::new(
                memory.0.as_mut_ptr().add(offset),
                rank_stride,
                (rank, self.group().size()),
                size,
                common_module.settings().spin_count / 2,
            )
        };
        Ok(Some(Segment {
            main_lane: create_lane(0, MAIN_LANE),
            persistent_lanes: (0..PERSISTENT_LANE_COUNT)
                .map(|index| create_lane(get_lane_offset(index), PERSISTENT_LANE))
                .collect(),
            free_lanes: AtomicU32::new((1 << PERSISTENT_LANE_COUNT) - 1),
            released_lanes: AtomicU32::new(0),
            attempt_limits: std::array::from_fn(|index| self.find_attempt_limit(Kind::ALL[index])),
            _memory: memory,
        }))
    }

    fn map_segment(&self, key: &FileKey, bytes: usize) -> Result<(Mapping, Reservation), String> {
        let reservation = Reservation { total_bytes: self.coll().segment_bytes.clone(), bytes };
        let limit = self.common_module().settings().coll_segment_memory.0;
        if reservation.total_bytes.fetch_add(bytes, Relaxed) + bytes > limit {
            return Err(format!("the segments would exceed coll_segment_memory ({limit} bytes)"));
        }
        let mapping = key.map_and_allocate(self.rank() * bytes..(self.rank() + 1) * bytes);
        Ok((mapping.map_err(|cause| cause.to_string())?, reservation))
    }

    /// Returns the segment if `collective` runs on it, and the schedule whose operand order it then has.
    #[inline(always)]
    pub(crate) fn select_segment<C: Collective>(&self, collective: &C) -> Option<(&Segment, Algorithm)> {
        let (segment, kind) = (self.segment_state().segment.get()?, collective.kind());
        let order = kind.select_segment_order(&self.get_params(collective, true))?;
        (!self.coll().overrides.forces_any(kind)).then_some((segment, order))
    }

    /// Runs a blocking collective, or a phase of one, with the result of [`Self::select_segment`].
    #[inline(never)]
    pub(crate) fn run_on_segment<C: Collective>(
        &self,
        state: &CollectiveState,
        segment: &Segment,
        collective: &C,
        order: Algorithm,
    ) {
        // SAFETY: the segment is this communicator's.
        run_to_completion(unsafe { run_on_lane(state.link_within(self), &segment.main_lane, collective, order) });
        self.progress_at_intervals(&segment.main_lane);
    }

    /// A call whose peers are ready never waits, yet another rank may depend on this one's progress.
    #[inline(always)]
    pub(crate) fn progress_at_intervals(&self, lane: &Lane) {
        if lane.started_call_count.load(Relaxed).is_multiple_of(CALLS_PER_PROGRESS) {
            self.common_module().progress_for_test();
        }
    }

    /// [`Self::select_segment`] for a nonblocking or persistent collective.
    #[inline(always)]
    pub(crate) fn lease_lane<C: Collective>(
        &self,
        collective: &C,
        sequence: Sequence,
    ) -> Option<(LaneLease<'_>, Algorithm)> {
        let (segment, order) = self.select_segment(collective).filter(|_| !collective.is_empty(self.group().size()))?;
        let persistent_index = match sequence {
            _ if self.group().size() == 2 && collective.get_max_block_len() > MAX_OVERLAPPED_BYTES => return None,
            Sequence::Nonblocking => None,
            Sequence::Persistent => Some(
                (self.get_payload_len(collective.kind(), collective.get_max_block_len(), order)
                    <= PERSISTENT_LANE.hot_bytes)
                    .then(|| self.take_persistent_lane(segment))??,
            ),
            Sequence::Independent(_) => return None,
        };
        Some((LaneLease { segment, persistent_index }, order))
    }

    /// The longest payload of a call whose largest block has `len` bytes, if that needs no pieces.
    #[inline(always)]
    pub(crate) fn get_payload_len(&self, kind: Kind, len: usize, order: Algorithm) -> usize {
        let is_split = order == Algorithm::Ring || matches!(kind, Kind::Scatter | Kind::Alltoall);
        len * if is_split { self.group().size() - 1 } else { 1 }
    }

    fn take_persistent_lane(&self, segment: &Segment) -> Option<usize> {
        let (free_lanes, calls_until_setup) =
            (segment.free_lanes.load(Relaxed), &self.segment_state().calls_until_setup);
        let remaining = free_lanes & free_lanes.wrapping_sub(1);
        segment.free_lanes.store(remaining, Relaxed);
        if remaining == 0 && calls_until_setup.load(Relaxed) == 0 {
            calls_until_setup.store(self.common_module().settings().coll_segment_call, Relaxed);
        }
        (free_lanes != 0).then(|| free_lanes.trailing_zeros() as usize)
    }
}

/// # Safety
/// `lane` belongs to the communicator of `link`, and `order` is the result of [`Communicator::select_segment`].
#[inline(always)]
pub(crate) unsafe fn run_on_lane<C: Collective>(
    link: ChannelLink,
    lane: &Lane,
    collective: &C,
    order: Algorithm,
) -> impl Future<Output = ()> {
    let call_bytes = collective.size_in_bytes(link.size());
    // SAFETY: the communicator's segment has a part for each of its ranks.
    unsafe { Rounds::run(link, lane, call_bytes, move |rounds| collective.run_rounds(rounds, order)) }
}
