//! A communicator's shared-memory segment, which the `segment` module creates and uses.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use tandem_shm::Mapping;

use crate::Kind;
use crate::lane::Lane;
use crate::topology::Tree;

/// The counts change only in calls that all ranks make in the same order, so they are equal on all ranks.
#[derive(Default)]
pub(crate) struct SegmentState {
    /// The number of blocking collectives until the segment is created or its lanes are reclaimed. 0 means never.
    pub calls_until_setup: AtomicU32,
    pub failure_count: AtomicU32,
    pub segment: OnceLock<Box<Segment>>,
    pub tree: OnceLock<Tree>,
}

pub(crate) struct Segment {
    /// For blocking and nonblocking calls.
    pub main_lane: Lane,
    /// Persistent collectives may start in any order, so each needs a lane.
    pub persistent_lanes: Box<[Lane]>,
    /// A bit for each persistent lane that no rank uses.
    pub free_lanes: AtomicU32,
    /// A bit for each other one that this rank no longer uses.
    pub released_lanes: AtomicU32,
    /// For each [`Kind`], the blocks that are shorter than this are attempted.
    pub attempt_limits: [usize; Kind::ALL.len()],
    /// Peers have their own mappings, so freeing a communicator needs no synchronization.
    pub _memory: (Mapping, Reservation),
}

/// A part of the process's `coll_segment_memory`.
pub(crate) struct Reservation {
    pub total_bytes: Arc<AtomicUsize>,
    pub bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The lane of one nonblocking or persistent collective.
pub(crate) struct LaneLease<'s> {
    pub segment: &'s Segment,
    pub persistent_index: Option<usize>,
}

impl<'s> LaneLease<'s> {
    #[inline(always)]
    pub fn lane(&self) -> &'s Lane {
        self.persistent_index.map_or(&self.segment.main_lane, |index| &self.segment.persistent_lanes[index])
    }
}

impl Drop for LaneLease<'_> {
    #[inline]
    fn drop(&mut self) {
        self.persistent_index.inspect(|index| _ = self.segment.released_lanes.fetch_or(1 << index, Release));
    }
}
