//! Finds the ranks of a communicator that share a node, without communication.

use std::num::NonZeroU64;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tandem_common_ucx::{Group, Result};

use crate::Communicator;
use crate::communicator::{Hierarchy, RankLocation, Subgroup};
use crate::component::JobLayout;
use crate::libucc::OutOfBand;

impl Communicator {
    /// Records the node of each rank of the job, which this communicator has in order. The call is collective.
    pub(crate) fn gather_job_layout(&self) -> Result<()> {
        let key = self.common_module().shared_memory_key().map_or(0, NonZeroU64::get);
        let local = [key, self.get_local_device_limit() as u64].map(u64::to_le_bytes);
        let mut gathered = vec![[[0; 8]; 2]; self.group().size()];
        self.allgather_bytes(local.as_flattened(), gathered.as_flattened_mut().as_flattened_mut())?;
        let mut first_ranks = FxHashMap::default();
        let find_first_rank = |(rank, &[key, _]): (usize, &[[u8; 8]; 2])| match u64::from_le_bytes(key) {
            0 => rank as u32,
            key => *first_ranks.entry(key).or_insert(rank as u32),
        };
        let limits = gathered.iter().map(|&[_, limit]| u64::from_le_bytes(limit) as usize);
        let layout = self.coll().job_layout.get_or_init(|| JobLayout {
            job: self.common_module().name().job(),
            nodes: gathered.iter().enumerate().map(find_first_rank).collect(),
            device_eager_limit: limits.fold(usize::MAX, usize::min),
        });
        self.adopt_job_layout(layout);
        Ok(())
    }

    #[inline]
    pub(crate) fn get_hierarchy(&self) -> Option<&Hierarchy> {
        self.route_state().hierarchy.get_or_init(|| self.create_hierarchy().map(Box::new)).as_deref()
    }

    /// An id that the ranks of one node share, or `None` for a rank that shares memory with no other.
    fn find_node_id(&self, rank: usize) -> Option<u64> {
        let (group, name) = (self.group(), self.group().name(rank));
        if let Some(layout) = self.get_job_layout() {
            return layout.find_node(name).map(u64::from);
        }
        let fetch_key = || group.fetch_shared_memory_key(rank);
        // The cache would grow with every job that has been connected.
        let key = match name.job() == self.common_module().name().job() {
            true => *self.coll().fetched_keys.lock().unwrap().entry(name).or_insert_with(fetch_key),
            false => fetch_key(),
        };
        key.map(NonZeroU64::get)
    }

    /// Returns `None` on every rank if there is only one node, or only one rank per node.
    #[cold]
    fn create_hierarchy(&self) -> Option<Hierarchy> {
        let group = self.remote_group().is_none().then(|| self.group())?;
        let (mut nodes, mut node_sizes) = (FxHashMap::default(), Vec::new());
        let assign_location = |rank| {
            let node = *nodes.entry(self.find_node_id(rank).ok_or(rank)).or_insert(node_sizes.len());
            node_sizes.resize(node_sizes.len().max(node + 1), 0);
            node_sizes[node] += 1;
            RankLocation { node: node as u32, local_rank: node_sizes[node] as u32 - 1 }
        };
        let locations: Box<[_]> = (0..group.size()).map(assign_location).collect();
        if node_sizes.len() == 1 || node_sizes.len() == locations.len() {
            return None;
        }
        let (location, min_node_size) = (locations[self.rank()], *node_sizes.iter().min()?);
        let create_subgroup = |mut ranks: Vec<usize>, rank: u32, subgroup| {
            ranks.sort_by_key(|&rank| locations[rank].node);
            let names: Vec<_> = ranks.into_iter().map(|rank| group.name(rank)).collect();
            self.create_subcommunicator(
                Arc::new(Group::new(group.common_module().clone(), names)),
                rank as usize,
                subgroup,
            )
        };
        let list_ranks = |is_member: &dyn Fn(RankLocation) -> bool| -> Vec<_> {
            (0..locations.len()).filter(|&rank| is_member(locations[rank])).collect()
        };
        let node =
            create_subgroup(list_ranks(&|other| other.node == location.node), location.local_rank, Subgroup::Node);
        let column = ((location.local_rank as usize) < min_node_size).then(|| {
            create_subgroup(
                list_ranks(&|other| other.local_rank == location.local_rank),
                location.node,
                Subgroup::Column,
            )
        });
        let end_offsets = node_sizes.iter().scan(0, |end, &size| {
            *end += size;
            Some(*end)
        });
        let mut ranks_by_node: Box<[_]> = (0..locations.len() as u32).collect();
        ranks_by_node.sort_by_key(|&rank| locations[rank as usize].node);
        Some(Hierarchy {
            ranks_by_node,
            node,
            column,
            node_offsets: [0].into_iter().chain(end_offsets).collect(),
            min_node_size,
            max_node_size: *node_sizes.iter().max()?,
            is_in_rank_order: locations.is_sorted_by_key(|location| location.node),
            locations,
            rank: self.rank(),
            location,
        })
    }
}
