//! A communicator's UCC team and node hierarchy, which the `ucc` and `leaders` modules create and use.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use tandem_common_ucx::Counter;

use super::Communicator;
use crate::libucc::Team;

/// What the paths across nodes keep for one communicator.
#[derive(Default)]
pub(crate) struct RouteState {
    /// Set once the communicator is known to need neither a team nor a hierarchy.
    pub is_disabled: AtomicBool,
    pub call_count: Counter,
    pub team: OnceLock<Team>,
    pub hierarchy: OnceLock<Option<Box<Hierarchy>>>,
}

#[derive(Clone, Copy)]
pub(crate) struct RankLocation {
    pub node: u32,
    /// The rank within the node. The leader has 0.
    pub local_rank: u32,
}

/// The subcommunicators in which the phases of a collective run.
pub(crate) struct Hierarchy {
    pub node: Communicator,
    /// The ranks that have this rank's index within their nodes, if every node has one.
    pub column: Option<Communicator>,
    /// Indexed by rank.
    pub locations: Box<[RankLocation]>,
    /// The prefix sums of the nodes' rank counts, from 0 to the communicator size.
    pub node_offsets: Box<[usize]>,
    /// The ranks in node order.
    pub ranks_by_node: Box<[u32]>,
    pub min_node_size: usize,
    pub max_node_size: usize,
    /// Whether the ranks of each node are consecutive.
    pub is_in_rank_order: bool,
    pub rank: usize,
    pub location: RankLocation,
}

impl Hierarchy {
    /// The first column, if this rank is in it.
    pub fn get_leaders(&self) -> Option<&Communicator> {
        self.column.as_ref().filter(|_| self.location.local_rank == 0)
    }
}
