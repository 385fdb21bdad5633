//! The collective state of a communicator, and its ranges of tags.

mod route_state;
mod segment_state;
mod start_order;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tandem_common_ucx::{CommonModule, Counter, Group};

use self::route_state::RouteState;
pub(crate) use self::route_state::{Hierarchy, RankLocation};
use self::segment_state::SegmentState;
pub(crate) use self::segment_state::{LaneLease, Reservation, Segment};
use self::start_order::StartOrder;
use crate::Coll;
use crate::component::JobLayout;
use crate::matcher::CollectiveMatcher;
use crate::selection::get_tree_radix;
use crate::stall::Call;
use crate::topology::Tree;

/// The tag of collectives that start all their messages in call order. Messages between two ranks are not reordered, so
/// these collectives need no sequence number. One would diverge if a runtime skipped an empty call on only some ranks.
pub(crate) const CALL_ORDER_TAG: i32 = 0;
/// The tag of the collectives that set up a segment or a team.
pub(crate) const SETUP_TAG: i32 = Call::MAX_TAG + 1;
pub(crate) const FIRST_INDEPENDENT_TAG: i32 = Call::MAX_TAG + 2;

/// The group whose numbering a message's source rank has. It is stored in that rank's high bits, since all these groups
/// share a context and a call's tag.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Subgroup {
    /// The two groups of an intercommunicator.
    Remote = 0,
    Local = 1 << 30,
    Node = 2 << 30,
    /// The ranks that have one index within their nodes.
    Column = 3 << 30,
}

impl Subgroup {
    pub const RANK_MASK: u32 = Self::Local as u32 - 1;
}

pub struct Communicator {
    coll: Arc<Coll>,
    group: Arc<Group>,
    remote_group: Option<Arc<Group>>,
    context: u64,
    rank: usize,
    pub(crate) subgroup: Subgroup,
    pub(crate) blocking_call_count: Counter,
    pub(crate) nonblocking_call_count: Counter,
    pub(crate) persistent_call_count: Counter,
    /// Set during a collective that tandem makes for itself.
    pub(crate) is_in_internal_call: AtomicBool,
    pub(crate) start_order: StartOrder,
    /// The largest block that no rank sends as a device message, once the ranks have exchanged that.
    pub(crate) device_eager_limit: AtomicUsize,
    /// False if the communicator is older than the job's layout, which its ranks would then adopt in different calls.
    has_job_layout: AtomicBool,
    segment: SegmentState,
    route: RouteState,
}

impl Communicator {
    /// `rank` is this process's index in `group`. `context` is equal on all ranks, and unique among the live
    /// communicators of this process. Does not communicate.
    pub fn new(
        coll: Arc<Coll>,
        group: Arc<Group>,
        remote_group: Option<Arc<Group>>,
        context: u64,
        rank: usize,
    ) -> Self {
        assert!(rank < group.size(), "rank {rank} is out of range for a group of size {}", group.size());
        assert!(
            Arc::ptr_eq(group.common_module(), &coll.common_module),
            "`group` and `coll` belong to different common modules"
        );
        CollectiveMatcher::with_stalls(&mut coll.common_module.channel(), |stalls, _| stalls.evict_calls(context));
        let communicator = Self::with_context(coll, group, remote_group, context, (rank, Subgroup::Local));
        if let Some(layout) = communicator.coll.job_layout.get() {
            communicator.adopt_job_layout(layout);
        }
        communicator
    }

    fn with_context(
        coll: Arc<Coll>,
        group: Arc<Group>,
        remote_group: Option<Arc<Group>>,
        context: u64,
        (rank, subgroup): (usize, Subgroup),
    ) -> Self {
        let (blocking_call_count, nonblocking_call_count, persistent_call_count, start_order, route) =
            Default::default();
        let may_have_segment = remote_group.is_none() && group.size() > 1;
        let setup_call = if may_have_segment { coll.common_module.settings().coll_segment_call } else { 0 };
        Self {
            coll,
            group,
            remote_group,
            context,
            rank,
            subgroup,
            blocking_call_count,
            nonblocking_call_count,
            persistent_call_count,
            is_in_internal_call: AtomicBool::new(false),
            start_order,
            device_eager_limit: AtomicUsize::new(usize::MAX),
            has_job_layout: AtomicBool::new(false),
            segment: SegmentState { calls_until_setup: setup_call.into(), ..SegmentState::default() },
            route,
        }
    }

    pub(crate) fn adopt_job_layout(&self, layout: &JobLayout) {
        let mut nodes = (0..self.group.size()).map(|rank| layout.find_node(self.group.name(rank)));
        // The ranks of another job have another layout, and those of one node need none.
        if self.remote_group.is_none()
            && nodes.clone().all(|node| node.is_some())
            && nodes.any(|node| node != layout.find_node(self.common_module().name()))
        {
            self.has_job_layout.store(true, Relaxed);
            self.device_eager_limit.store(layout.device_eager_limit, Relaxed);
        }
    }

    pub(crate) fn get_job_layout(&self) -> Option<&JobLayout> {
        self.coll.job_layout.get().filter(|_| self.has_job_layout.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn segment_state(&self) -> &SegmentState {
        &self.segment
    }

    /// The group must fit in shared memory.
    #[inline(always)]
    pub(crate) fn get_tree(&self) -> &Tree {
        self.segment.tree.get_or_init(|| {
            let domains = self.group.list_cpu_domains();
            Tree::new(
                &domains,
                get_tree_radix(self.common_module().settings(), self.group.is_oversubscribed()),
                self.rank,
            )
        })
    }

    #[inline]
    pub fn common_module(&self) -> &CommonModule {
        self.group.common_module()
    }

    #[inline]
    pub fn group(&self) -> &Group {
        &self.group
    }

    pub fn shared_group(&self) -> &Arc<Group> {
        &self.group
    }

    pub(crate) fn coll(&self) -> &Arc<Coll> {
        &self.coll
    }

    /// Creates a communicator for `group`, a subset of this communicator's ranks, for the phases of its collectives.
    pub(crate) fn create_subcommunicator(&self, group: Arc<Group>, rank: usize, subgroup: Subgroup) -> Self {
        // The progress thread may run a phase, and must not look up addresses.
        group.fits_in_shared_memory();
        Self::with_context(self.coll.clone(), group, None, self.context, (rank, subgroup))
    }

    pub(crate) fn route_state(&self) -> &RouteState {
        &self.route
    }

    /// The remote group of an intercommunicator.
    #[inline]
    pub fn remote_group(&self) -> Option<&Group> {
        self.remote_group.as_deref()
    }

    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }
}
