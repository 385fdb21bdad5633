//! An ordered set of peers, looked up on first use.

use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use crate::list::Handle;
use crate::modex::ModexData;
use crate::oversubscription::Oversubscription;
use crate::{CommonModule, Peer, PeerName};

/// The runtime's own list of a group's members.
pub trait Members: Send + Sync {
    fn count(&self) -> usize;
    fn name(&self, rank: usize) -> PeerName;
}

impl Members for Vec<PeerName> {
    fn count(&self) -> usize {
        self.len()
    }

    fn name(&self, rank: usize) -> PeerName {
        self[rank]
    }
}

pub struct Group {
    common_module: Arc<CommonModule>,
    members: Box<dyn Members>,
    peers: Box<[AtomicPtr<Peer>]>,
    /// `Some(is_oversubscribed)` if the group fits in shared memory.
    placement: OnceLock<Option<bool>>,
}

impl Group {
    pub fn new(common_module: Arc<CommonModule>, members: impl Members + 'static) -> Self {
        // Zeroed pages cost nothing until used, so a large group uses memory only for the peers that it contacts.
        let nulls: Box<[usize]> = vec![0; members.count()].into();
        // SAFETY: a zero `usize` has the layout of a null `AtomicPtr`.
        let peers = unsafe { Box::from_raw(Box::into_raw(nulls) as *mut [AtomicPtr<Peer>]) };
        Self { common_module, members: Box::new(members), peers, placement: OnceLock::new() }
    }

    #[inline]
    pub fn common_module(&self) -> &Arc<CommonModule> {
        &self.common_module
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn name(&self, rank: usize) -> PeerName {
        self.cached_peer(rank).map_or_else(|| self.members.name(rank), |peer| peer.name())
    }

    /// Must not be called with the channel locked.
    #[inline]
    pub fn peer(&self, rank: usize) -> Handle<Peer> {
        self.cached_peer(rank).unwrap_or_else(|| self.look_up(rank))
    }

    /// Looks up the address of `rank` while that is possible. An error is reported by the first transfer.
    pub fn fetch_address(&self, rank: usize) {
        _ = self.peer(rank).modex_data(self.common_module.runtime());
    }

    /// The [`CommonModule::shared_memory_key`] of `rank`. Creates no peer, so it may be called for all ranks of a large job.
    pub fn fetch_shared_memory_key(&self, rank: usize) -> Option<NonZeroU64> {
        let runtime = self.common_module.runtime();
        match self.cached_peer(rank) {
            Some(peer) => peer.modex_data(runtime).ok()?.compute_shared_memory_key(),
            None => ModexData::fetch(runtime, self.name(rank)).ok()?.compute_shared_memory_key(),
        }
    }

    /// The peer, if there is such a rank and it has been looked up.
    #[inline(always)]
    pub fn cached_peer(&self, rank: usize) -> Option<Handle<Peer>> {
        // SAFETY: the common module never moves its peers, and `self` keeps it alive.
        Some(unsafe { Handle::new(NonNull::new(self.peers.get(rank)?.load(Acquire))?) })
    }

    #[cold]
    fn look_up(&self, rank: usize) -> Handle<Peer> {
        let peer = self.common_module.peer(self.name(rank));
        self.peers[rank].store(peer.as_ptr(), Release);
        peer
    }

    /// Whether all members are on this node and have a segment. Every member gets the same answer.
    #[inline]
    pub fn fits_in_shared_memory(&self) -> bool {
        self.placement().is_some()
    }

    /// Whether the group fits in shared memory and its node, or its own set of CPUs, is oversubscribed. Every member agrees.
    #[inline]
    pub fn is_oversubscribed(&self) -> bool {
        self.placement() == Some(true)
    }

    /// The ids of the socket and of the last-level cache to which each member is bound. Every member gets the same
    /// answer. The group must fit in shared memory.
    pub fn list_cpu_domains(&self) -> Vec<[u32; 2]> {
        let get_domains = |peer: Handle<Peer>| {
            peer.modex_data(self.common_module.runtime()).expect("the placement has fetched it").cpus.domains
        };
        match self.has_one_job() {
            true => (0..self.size()).map(|rank| get_domains(self.peer(rank))).collect(),
            false => vec![[u32::MAX; 2]; self.size()],
        }
    }

    /// A process knows the CPUs only of its own job's ranks, so the members of several jobs must ignore them.
    fn has_one_job(&self) -> bool {
        (0..self.size()).all(|rank| self.name(rank).job() == self.name(0).job())
    }

    #[inline]
    fn placement(&self) -> Option<bool> {
        *self.placement.get_or_init(|| self.compute_placement())
    }

    fn compute_placement(&self) -> Option<bool> {
        let (mut allocations, mut is_oversubscribed) = (Vec::new(), false);
        for rank in 0..self.size() {
            // SAFETY: the common module never moves its peers, and `self` keeps it alive.
            let peer = unsafe { &*self.peer(rank).as_ptr() };
            let modex_data = peer.modex_data(self.common_module.runtime()).ok().filter(|modex_data| {
                modex_data.segment.is_some() && modex_data.shares_node_with(self.common_module.local_modex_data())
            })?;
            allocations.push(&modex_data.cpus);
            is_oversubscribed |= modex_data.is_oversubscribed;
        }
        Some(
            is_oversubscribed
                || self.has_one_job() && Oversubscription::from_allocations(&allocations).is_oversubscribed(),
        )
    }
}
