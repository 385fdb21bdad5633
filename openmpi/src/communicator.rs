//! tandem's state for each of Open MPI's communicators.

use std::cell::{LazyCell, UnsafeCell};
use std::ffi::c_int;
use std::hash::BuildHasher;
use std::ptr;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};

use foldhash::quality::FixedState;
use tandem_coll_ucc::operation::Neighbors;
use tandem_common_ucx::{CommonModule, Group, Members, PeerName};

use crate::abi::{self, Communicator, CommunicatorOffsets, ContextId, ProcessName, SUCCESS};
use crate::object_ref::ObjectRef;
use crate::ompi::ompi;
use crate::session::session;

/// The creations that use one parent communicator, numbered in the order of the program's calls.
#[derive(Default)]
pub struct Creations {
    pub next_number: u32,
    /// The address and number of each new communicator that has yet to be activated. Activation has its own context.
    pub pending: Vec<(usize, u32)>,
}

pub struct State {
    pub common_module: &'static CommonModule,
    pub pml: tandem_pml_ucx::Communicator,
    pub coll: tandem_coll_ucc::Communicator,
    pub raw: *mut Communicator,
    pub neighbors: OnceLock<Neighbors>,
    /// Accessed only under the lock of `coll::creation`.
    pub creations: UnsafeCell<Creations>,
}

/// # Safety
/// `communicator` is live.
#[inline(always)]
unsafe fn get_field<T>(communicator: *mut Communicator, select: impl FnOnce(&CommunicatorOffsets) -> usize) -> *mut T {
    // SAFETY: the series' offsets are within a communicator, whose size it has checked.
    unsafe { communicator.byte_add(select(&ompi().interface.communicator)).cast() }
}

/// # Safety
/// `communicator` is live.
#[inline(always)]
unsafe fn get_state_field(communicator: *mut Communicator) -> *mut *mut State {
    // SAFETY: the caller guarantees the communicator.
    unsafe { get_field(communicator, |offsets| offsets.pml_data) }
}

/// # Safety
/// `communicator` has been added, and is retained for as long as the result is used.
#[inline]
pub unsafe fn state<'a>(communicator: *mut Communicator) -> &'a State {
    // SAFETY: `add` stored a `State` in `pml_data`.
    unsafe { &**get_state_field(communicator) }
}

/// # Safety
/// `communicator` is retained for as long as the result is used.
#[inline(always)]
pub unsafe fn get_state_if_added<'a>(communicator: *mut Communicator) -> Option<&'a State> {
    // SAFETY: Open MPI zeroes the field, and only `add` fills it.
    unsafe { (*get_state_field(communicator)).as_ref() }
}

/// Returns the address of a number that increases with each communicator that this process constructs.
///
/// # Safety
/// `communicator` is live.
pub unsafe fn get_creation_order(communicator: *mut Communicator) -> *mut u64 {
    // SAFETY: the caller guarantees the communicator.
    unsafe { get_field(communicator, |offsets| offsets.unused_field) }
}

/// Returns the name of the process with `rank` in `group`. `to_parent_rank` translates a rank of a sparse group.
///
/// # Safety
/// `group` is live and has that rank.
unsafe fn get_process_name(
    mut group: *mut abi::Group,
    mut rank: c_int,
    to_parent_rank: impl Fn(*mut abi::Group, c_int) -> c_int,
) -> ProcessName {
    // SAFETY: a group holds references to its parent and its processes.
    unsafe {
        while (*group).processes.is_null() {
            (group, rank) = ((*group).parent, to_parent_rank(group, rank));
        }
        ProcessName::from_group_entry((*(*group).processes.add(rank as usize)).load(Acquire))
    }
}

pub struct OmpiGroup(pub ObjectRef<abi::Group>);

impl Members for OmpiGroup {
    fn count(&self) -> usize {
        // SAFETY: `self` retains the group.
        unsafe { (*self.0.get()).size as usize }
    }

    fn name(&self, rank: usize) -> PeerName {
        assert!(rank < self.count());
        // SAFETY: `self` retains the group and therefore its parents, and `rank` is in range.
        unsafe {
            let to_parent_rank = |group: *mut abi::Group, rank| {
                let mut parent_rank = 0;
                (ompi().ompi_group_translate_ranks)(group, 1, &rank, (*group).parent, &mut parent_rank);
                parent_rank
            };
            get_process_name(self.0.get(), rank as c_int, to_parent_rank).to_peer()
        }
    }
}

/// Returns a number that all ranks of the communicator share, and that no other live communicator of this process has.
///
/// Open MPI reuses an index at once, and its epoch can repeat too, since that is the maximum of the members' own
/// counts. With the hash of `members`, a late message from a freed communicator's peer is not attributed to a new
/// communicator that the peer is not in.
///
/// # Safety
/// Open MPI is adding `communicator`.
unsafe fn compute_context<'g>(communicator: *mut Communicator, members: impl Iterator<Item = &'g Group>) -> u64 {
    // A sum, because the two sides of an intercommunicator list its groups in opposite orders.
    let names = members.flat_map(|group| (0..group.size()).map(|rank| group.name(rank)));
    let hash = LazyCell::new(|| names.map(|name| FixedState::default().hash_one(name)).fold(0, u64::wrapping_add));
    // SAFETY: Open MPI has assigned the id.
    match unsafe { ompi().interface.series.get_context_id(communicator, &|| *hash) } {
        ContextId::Index { index, epoch } => u64::from(epoch.wrapping_add(*hash as u32)) << 31 | u64::from(index),
        // PMIx counts the base in 32 bits, and Open MPI uses 32 bits of `sub`.
        ContextId::Extended { base, sub } => 1 << 63 | base << 32 | u64::from(sub as u32),
    }
}

/// The top byte of the context of a window's barriers. PMIx counts its ids from 0 or from 2^32, so none has it.
const WINDOW_CONTEXT_PREFIX: u64 = 0xc0;

pub fn make_window_context(hash: u64) -> u64 {
    WINDOW_CONTEXT_PREFIX << 56 | hash >> 8
}

/// Names the communicator for which [`compute_context`] returned `context`, or a window.
pub fn format_context(context: u64) -> String {
    match (context >> 63, context as u32 & u32::MAX >> 1) {
        _ if context >> 56 == WINDOW_CONTEXT_PREFIX => "a window (MPI_Win_fence or MPI_Win_free)".into(),
        (0, 0) => "MPI_COMM_WORLD".into(),
        (0, 1) => "MPI_COMM_SELF".into(),
        (0, index) => format!("communicator {index}"),
        _ => format!("communicator {:#x}", context & u64::MAX >> 1),
    }
}

pub unsafe extern "C" fn add(raw: *mut Communicator) -> c_int {
    let session = session();
    // Open MPI sets these after the PML's `init`, and a later session may raise the thread level.
    if ompi().uses_threads() {
        session.common_module.enable_threads();
    }
    // SAFETY: Open MPI is creating this communicator, and has set its groups and context.
    unsafe {
        session.common_module.set_yield_when_idle(*ompi().interface.yields_when_idle);
        let group = |group| Arc::new(Group::new(session.common_module.clone(), OmpiGroup(ObjectRef::new(group))));
        let local = group(*get_field(raw, |offsets| offsets.local_group));
        let is_inter = ompi().get_communicator_flags(raw) & abi::COMM_INTER != 0;
        let remote = is_inter.then(|| group(*get_field(raw, |offsets| offsets.remote_group)));
        let members = remote.as_deref().into_iter().chain([&*local]);
        let context = compute_context(raw, members);
        let rank: u32 = *get_field(raw, |offsets| offsets.rank);
        let state = State {
            common_module: &session.common_module,
            pml: session.pml.create_communicator(remote.clone().unwrap_or_else(|| local.clone()), context, rank),
            coll: tandem_coll_ucc::Communicator::new(session.coll.clone(), local, remote, context, rank as usize),
            raw,
            neighbors: OnceLock::new(),
            creations: UnsafeCell::default(),
        };
        *get_state_field(raw) = Box::into_raw(Box::new(state));
    }
    SUCCESS
}

pub unsafe extern "C" fn delete(raw: *mut Communicator) -> c_int {
    // SAFETY: Open MPI is destroying it, so no request retains it. Its state, if any, came from `add`.
    unsafe {
        let state = ptr::replace(get_state_field(raw), ptr::null_mut());
        if !state.is_null() {
            drop(Box::from_raw(state));
        }
    }
    SUCCESS
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn name_in_a_sparse_group_is_read_from_its_dense_ancestor() {
        let entries: Vec<_> = (0..8).map(|rank| AtomicUsize::new((100 + rank) << 32 | 0x5_0003)).collect();
        // SAFETY: all zeroes is a sparse group with no parent.
        let [mut dense, mut odd_ranks, mut reversed] = unsafe { std::mem::zeroed::<[abi::Group; 3]>() };
        dense.processes = entries.as_ptr();
        odd_ranks.parent = &raw mut dense;
        reversed.parent = &raw mut odd_ranks;
        let (odd_ranks, reversed) = (reversed.parent, &raw mut reversed);
        let to_parent_rank = |group, rank| if group == odd_ranks { 2 * rank + 1 } else { 3 - rank };
        // SAFETY: the three groups are live, and `reversed` has four ranks.
        let names = [0, 1, 2, 3].map(|rank| unsafe { get_process_name(reversed, rank, to_parent_rank) });
        assert_eq!(names.map(|name| (name.job, name.rank)), [107, 105, 103, 101].map(|rank| (0x5_0001, rank)));
    }
}
