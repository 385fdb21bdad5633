//! Gives each communicator creation its own sequence of collectives.
//!
//! Open MPI agrees on a new communicator's id with nonblocking collectives on the parent, which it starts from its
//! progress loop. Their order relative to the program's calls, and to other creations, therefore differs between ranks.
//! Their buffers are fields of an `ompi_comm_cid_context_t`, by which this module recognizes them.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tandem_coll_ucc::Sequence;

use crate::abi::{CidContext, Communicator, Object};
use crate::communicator::Creations;
use crate::ompi::ompi;
use crate::{class_hook, communicator, session};

struct LiveContext {
    context: *const CidContext,
    /// Assigned at the first collective of this or a later creation.
    number: Option<u32>,
}

struct Tracker {
    contexts: Vec<LiveContext>,
    communicator_count: u64,
}

static HAS_LIVE_CONTEXTS: AtomicBool = AtomicBool::new(false);
static HAS_COMPLETED_STEP: AtomicBool = AtomicBool::new(false);

/// Records that a creation's collective has completed inside the call that started it.
pub fn record_completed_step() {
    HAS_COMPLETED_STEP.store(true, Relaxed);
}

/// Returns true once after [`record_completed_step`]. Open MPI starts the next step in its next progress call, where a
/// poll before that would only take the peer's next message from the transport before its receive is posted.
#[inline(always)]
pub fn take_completed_step() -> bool {
    HAS_COMPLETED_STEP.load(Relaxed) && HAS_COMPLETED_STEP.swap(false, Relaxed)
}

/// Calls `update` with exclusive access to the tracker and to the `Creations` of every communicator.
///
/// # Safety
/// The thread is inside an MPI call, and `update` does not re-enter this function.
#[inline(always)]
unsafe fn with_tracker<R>(update: impl FnOnce(&mut Tracker) -> R) -> R {
    static LOCK: Mutex<()> = Mutex::new(());
    static mut TRACKER: Tracker = Tracker { contexts: Vec::new(), communicator_count: 0 };
    // One creation gets here about ten times, so it locks only if it must.
    let (_guard, tracker) = (ompi().uses_threads().then(|| LOCK.lock().unwrap()), &raw mut TRACKER);
    // SAFETY: either the lock is held, or the thread level allows only one thread inside MPI.
    update(unsafe { &mut *tracker })
}

/// # Safety
/// No other thread is in Open MPI.
pub unsafe fn start_tracking() {
    // SAFETY: the classes are Open MPI's, and the caller guarantees exclusive access.
    unsafe {
        class_hook::add_callbacks(ompi().ompi_communicator_t_class, Some(record_creation_order), None);
        class_hook::add_callbacks(ompi().ompi_comm_cid_context_t_class, Some(add_context), Some(remove_context));
    }
}

/// Open MPI constructs a communicator inside the program's call, and its context possibly later.
unsafe extern "C" fn record_creation_order(new_communicator: *mut Object) {
    if session::current().is_some() {
        // SAFETY: this thread is constructing the communicator, inside an MPI call.
        unsafe {
            with_tracker(|tracker| {
                tracker.communicator_count += 1;
                *communicator::get_creation_order(new_communicator.cast()) = tracker.communicator_count;
            })
        }
    }
}

unsafe extern "C" fn add_context(context: *mut Object) {
    // SAFETY: Open MPI constructs a context inside an MPI call.
    unsafe {
        with_tracker(|Tracker { contexts, .. }| {
            contexts.push(LiveContext { context: context.cast(), number: None });
            HAS_LIVE_CONTEXTS.store(true, Relaxed);
        })
    }
}

unsafe extern "C" fn remove_context(context: *mut Object) {
    // SAFETY: Open MPI destroys a context inside an MPI call.
    unsafe {
        with_tracker(|Tracker { contexts, .. }| {
            contexts.retain(|live| live.context != context.cast_const().cast());
            HAS_LIVE_CONTEXTS.store(!contexts.is_empty(), Relaxed);
        })
    }
}

/// Returns the sequence of a nonblocking collective on `communicator` whose first buffer is `buffer`.
///
/// # Safety
/// The thread is inside an MPI call.
#[inline(always)]
pub unsafe fn select_sequence(communicator: *mut Communicator, buffer: *const u8) -> Sequence {
    // SAFETY: the caller is inside an MPI call.
    let number = HAS_LIVE_CONTEXTS.load(Relaxed).then(|| unsafe { find_creation(communicator, buffer) }).flatten();
    number.map_or(Sequence::Nonblocking, Sequence::Independent)
}

/// # Safety
/// The thread is inside an MPI call.
#[inline(never)]
unsafe fn find_creation(communicator: *mut Communicator, buffer: *const u8) -> Option<u32> {
    let contains_buffer =
        |live: &LiveContext| buffer.addr().wrapping_sub(live.context.addr()) < size_of::<CidContext>();
    // SAFETY: a context leaves the tracker before it is freed, and its communicators outlive it. `with_tracker` gives
    // exclusive access to `creations`.
    unsafe {
        with_tracker(|Tracker { contexts, .. }| {
            let index = contexts.iter().position(contains_buffer)?;
            let parent = (*contexts[index].context).parent.load(Relaxed);
            if contexts[index].number.is_none() {
                assign_numbers(contexts, index, &mut *communicator::state(parent).creations.get());
            }
            // For an intercommunicator the collectives run on its local communicator, which has creations of its own.
            contexts[index].number.map(|number| number << 1 | u32::from(parent != communicator))
        })
    }
}

/// Numbers the context at `index`, after those of earlier calls that have not started a collective yet.
///
/// # Safety
/// The contexts are live, and `creations` belongs to the parent of the one at `index`.
unsafe fn assign_numbers(contexts: &mut [LiveContext], index: usize, creations: &mut Creations) {
    // SAFETY: the caller guarantees that it is live.
    let current = unsafe { &*contexts[index].context };
    let get_child = |context: &CidContext| context.new_communicator.load(Relaxed);
    let find_pending = |creations: &Creations, child: *mut Communicator| {
        creations.pending.iter().position(|&(address, _)| address == child.addr())
    };
    if let Some(position) = find_pending(creations, get_child(current)) {
        contexts[index].number = Some(creations.pending.swap_remove(position).1);
        return;
    }
    while contexts[index].number.is_none() {
        let earliest_sibling = contexts
            .iter_mut()
            .filter(|live| live.number.is_none())
            // SAFETY: the caller guarantees that it is live.
            .map(|live| (unsafe { &*live.context }, &mut live.number))
            .filter(|(context, _)| {
                // Another allreduce function, as for `MPI_Comm_create_group`, may involve only some of the parent's ranks.
                context.parent.load(Relaxed) == current.parent.load(Relaxed)
                    && context.allreduce_function.load(Relaxed) == current.allreduce_function.load(Relaxed)
                    && !get_child(context).is_null()
                    && find_pending(creations, get_child(context)).is_none()
            })
            // SAFETY: a context's new communicator outlives it.
            .min_by_key(|(context, _)| unsafe { *communicator::get_creation_order(get_child(context)) });
        let Some((context, number)) = earliest_sibling else { return };
        *number = Some(creations.next_number);
        if context.activated_handle.load(Relaxed).is_null() {
            creations.pending.push((get_child(context).addr(), creations.next_number));
        }
        creations.next_number = creations.next_number.wrapping_add(1);
    }
}
