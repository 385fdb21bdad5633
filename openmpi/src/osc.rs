//! The osc module: creates and frees Open MPI's windows, and passes on its synchronization calls.
//!
//! Open MPI has checked each call's window, and its rank unless the call is a flush.

mod operations;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::hash::BuildHasher;
use std::ptr;

use foldhash::quality::FixedState;
use tandem_coll_ucc::Blocks;
use tandem_coll_ucc::operation::{Allgather, Barrier};
use tandem_common_ucx::{Buffer, CommonModule};
use tandem_osc_ucx::{Error, Flavor, LockKind, Result, Window};

pub use self::operations::find_reduction;
use crate::abi::{self, CallTypes, Communicator, FunctionPointer, OscModule, SUCCESS};
use crate::communicator::{OmpiGroup, make_window_context, state};
use crate::error::{ERR_RANK, log_error, to_window_error_class};
use crate::object_ref::ObjectRef;
use crate::ompi::ompi;
use crate::{runtime, session, windows};

/// Above that of every stock component.
const PRIORITY: c_int = 150;
/// MPI's hints for a window, and their defaults. `MPI_Win_get_info` reports them, and none is needed for speed.
const HINTS: [(&CStr, &CStr); 5] = [
    (c"no_locks", c"false"),
    (c"accumulate_ordering", c"rar,raw,war,waw"),
    (c"accumulate_ops", c"same_op_no_op"),
    (c"same_size", c"false"),
    (c"same_disp_unit", c"false"),
];

pub fn list_functions<T: CallTypes>() -> OscModule {
    [
        FunctionPointer(shared_query::<T> as _),
        FunctionPointer(attach as _),
        FunctionPointer(detach as _),
        FunctionPointer(free as _),
        FunctionPointer(operations::put::<T, false> as _),
        FunctionPointer(operations::get::<T, false> as _),
        FunctionPointer(operations::accumulate::<T, false> as _),
        FunctionPointer(operations::compare_and_swap as _),
        FunctionPointer(operations::fetch_and_op as _),
        FunctionPointer(operations::get_accumulate::<T, false> as _),
        FunctionPointer(operations::put::<T, true> as _),
        FunctionPointer(operations::get::<T, true> as _),
        FunctionPointer(operations::accumulate::<T, true> as _),
        FunctionPointer(operations::get_accumulate::<T, true> as _),
        FunctionPointer(fence as _),
        FunctionPointer(start as _),
        FunctionPointer(complete as _),
        FunctionPointer(post as _),
        FunctionPointer(wait as _),
        FunctionPointer(test as _),
        FunctionPointer(lock as _),
        FunctionPointer(unlock as _),
        FunctionPointer(lock_all as _),
        FunctionPointer(unlock_all as _),
        FunctionPointer(sync as _),
        FunctionPointer(flush::<false> as _),
        FunctionPointer(flush_all::<false> as _),
        FunctionPointer(flush::<true> as _),
        FunctionPointer(flush_all::<true> as _),
    ]
}

#[repr(C)]
struct Module {
    functions: OscModule,
    common_module: &'static CommonModule,
    window: Window,
    /// A window's barriers are not ordered with the collectives of its communicator.
    barriers: tandem_coll_ucc::Communicator,
    /// Keeps the connections to other jobs open.
    communicator: ObjectRef<Communicator>,
}

impl Module {
    fn run_barrier(&self) -> Result<()> {
        // SAFETY: a barrier has no arguments.
        Ok(unsafe { self.barriers.run_internal(Barrier) }?)
    }
}

/// # Safety
/// `select` has succeeded for `window`, which is not freed while the result is used.
#[inline(always)]
unsafe fn get_module<'a>(window: *mut abi::Window) -> &'a Module {
    // SAFETY: `select` stored the module.
    unsafe { &*(*window).module.cast() }
}

/// # Safety
/// As for [`get_module`].
#[inline(always)]
pub unsafe fn get_communicator(window: *mut abi::Window) -> *mut Communicator {
    // SAFETY: the caller guarantees the window.
    unsafe { get_module(window) }.communicator.get()
}

/// # Safety
/// As for [`get_module`].
#[inline(always)]
unsafe fn call(name: &str, window: *mut abi::Window, run: impl FnOnce(&Module) -> Result<()>) -> c_int {
    // SAFETY: the caller guarantees the window.
    match run(unsafe { get_module(window) }) {
        Ok(()) => SUCCESS,
        Err(error) => to_window_error_class(name, error),
    }
}

pub extern "C" fn init(_: bool, _: bool) -> c_int {
    SUCCESS
}

pub extern "C" fn finalize() -> c_int {
    SUCCESS
}

/// All ranks have the same PML, so they all get the same answer. It ignores its C arguments.
pub extern "C" fn query() -> c_int {
    if session::current().is_some() { PRIORITY } else { -1 }
}

extern "C" fn accept_hint(_: *mut c_void, _key: *const c_char, value: *const c_char) -> *const c_char {
    value
}

pub unsafe extern "C" fn select(
    raw: *mut abi::Window,
    base: *mut *mut u8,
    size: usize,
    displacement_unit: c_int,
    communicator: *mut Communicator,
    info: *mut c_void,
    flavor: c_int,
    model: *mut c_int,
) -> c_int {
    let session = session::session();
    // SAFETY: Open MPI passes live objects and valid output pointers. Only a dynamic window has no `base`.
    unsafe {
        let read_alignment = || ompi().interface.series.read_window_alignment(info);
        let flavor = match flavor {
            abi::FLAVOR_CREATE => Flavor::Created { base: *base, size },
            abi::FLAVOR_ALLOCATE => Flavor::Allocated { size, alignment: read_alignment() },
            abi::FLAVOR_DYNAMIC => Flavor::Dynamic,
            _ => {
                let (mut is_noncontiguous, mut is_found) = (false, 0);
                let key = c"alloc_shared_noncontig".as_ptr();
                (ompi().opal_info_get_bool)(info, key, &mut is_noncontiguous, &mut is_found);
                (ompi().opal_infosubscribe_subscribe)(raw.cast(), key, c"false".as_ptr(), accept_hint);
                Flavor::Shared { size, alignment: read_alignment(), is_noncontiguous }
            }
        };
        let coll = &state(communicator).coll;
        let allgather = |send, first: Buffer| {
            coll.run_internal(Allgather {
                send: Some(send),
                receive: Blocks::Regular { first, stride: first.len() as isize },
            })
        };
        let (group, rank) = (coll.shared_group(), coll.rank());
        let window = match session.osc.create_window((group, rank), flavor, displacement_unit as u32, &allgather) {
            Ok(window) => window,
            Err(error) => return to_window_error_class("creating a window", error),
        };
        if let Flavor::Allocated { .. } | Flavor::Shared { .. } = flavor {
            *base = window.query_memory(rank).0;
        }
        for (key, default) in HINTS {
            (ompi().opal_infosubscribe_subscribe)(raw.cast(), key.as_ptr(), default.as_ptr(), accept_hint);
        }
        let context = make_window_context(FixedState::default().hash_one(window.get_unique_key()));
        let module = Module {
            functions: *ompi().interface.call_tables.osc,
            common_module: &session.common_module,
            window,
            barriers: tandem_coll_ucc::Communicator::new(session.coll.clone(), group.clone(), None, context, rank),
            communicator: ObjectRef::new(communicator),
        };
        ((*raw).module, *model) = (Box::into_raw(Box::new(module)).cast(), abi::MODEL_UNIFIED);
    }
    windows::add_to_stock_count(-1);
    SUCCESS
}

/// Open MPI does not use the window again, whatever the result.
unsafe extern "C" fn free(raw: *mut abi::Window) -> c_int {
    // SAFETY: `select` leaked the module.
    unsafe {
        // `MPI_Finalize` has synchronized the job, and frees the remaining windows in an order that ranks may not share.
        let run_barrier = |module: &Module| if runtime::is_in_mpi_finalize() { Ok(()) } else { module.run_barrier() };
        // An error is only logged, since the handle of a window that failed to be freed would stay in use.
        call("MPI_Win_free", raw, |module| module.window.prepare_to_free(|| run_barrier(module)));
        drop(Box::from_raw(ptr::replace(&raw mut (*raw).module, ptr::null_mut()).cast::<Module>()));
    }
    windows::add_to_stock_count(1);
    SUCCESS
}

unsafe extern "C" fn shared_query<T: CallTypes>(
    raw: *mut abi::Window,
    rank: c_int,
    size: *mut usize,
    displacement_unit: *mut T::DisplacementUnit,
    base: *mut *mut u8,
) -> c_int {
    // SAFETY: Open MPI passes a live window and valid output pointers.
    unsafe {
        let window = &get_module(raw).window;
        let find_first = || (0..window.rank_count()).find(|&rank| window.query_memory(rank).1 > 0).unwrap_or(0);
        let (start, len, unit) = window.query_memory(usize::try_from(rank).unwrap_or_else(|_| find_first()));
        (*base, *size) = (start, len);
        displacement_unit.write((unit as c_int).into());
    }
    SUCCESS
}

unsafe extern "C" fn attach(raw: *mut abi::Window, base: *mut u8, size: usize) -> c_int {
    // SAFETY: Open MPI passes a live window, and the program exposes the memory.
    unsafe { call("MPI_Win_attach", raw, |module| module.window.attach(base, size)) }
}

/// Defines a function that returns the result of `$body` for the module of its last argument.
macro_rules! window_calls {
    ($($name:ident $label:literal ($($argument:ident: $type:ty),*) |$module:ident| $body:expr;)*) => {$(
        unsafe extern "C" fn $name($($argument: $type,)* raw: *mut abi::Window) -> c_int {
            // SAFETY: Open MPI passes a live window, and a live group where there is one.
            unsafe { call($label, raw, |$module| $body) }
        }
    )*};
}

fn is_unchecked(assertions: c_int) -> bool {
    assertions & abi::MODE_NOCHECK != 0
}

window_calls! {
    fence "MPI_Win_fence" (assertions: c_int) |module| {
        module.window.fence(assertions & abi::MODE_NOSUCCEED == 0, || module.run_barrier())
    };
    start "MPI_Win_start" (group: *mut abi::Group, assertions: c_int) |module| {
        module.window.start_access(&OmpiGroup(ObjectRef::new(group)), is_unchecked(assertions))
    };
    post "MPI_Win_post" (group: *mut abi::Group, assertions: c_int) |module| {
        module.window.post(&OmpiGroup(ObjectRef::new(group)), is_unchecked(assertions))
    };
    complete "MPI_Win_complete" () |module| module.window.complete();
    wait "MPI_Win_wait" () |module| module.window.end_exposure(true).map(drop);
    lock "MPI_Win_lock" (kind: c_int, rank: c_int, assertions: c_int) |module| {
        let kind = if kind == abi::LOCK_EXCLUSIVE { LockKind::Exclusive } else { LockKind::Shared };
        module.window.lock(rank as usize, (!is_unchecked(assertions)).then_some(kind))
    };
    unlock "MPI_Win_unlock" (rank: c_int) |module| module.window.unlock(rank as usize);
    lock_all "MPI_Win_lock_all" (assertions: c_int) |module| module.window.lock_all(is_unchecked(assertions));
    unlock_all "MPI_Win_unlock_all" () |module| module.window.unlock_all();
    sync "MPI_Win_sync" () |module| {
        module.window.synchronize_memory();
        Ok::<_, Error>(())
    };
}

unsafe extern "C" fn detach(raw: *mut abi::Window, base: *const u8) -> c_int {
    // SAFETY: Open MPI passes a live window.
    unsafe { call("MPI_Win_detach", raw, |module| module.window.detach(base)) }
}

unsafe extern "C" fn test(raw: *mut abi::Window, flag: *mut c_int) -> c_int {
    // SAFETY: Open MPI passes a live window and a writable `flag`.
    unsafe {
        call("MPI_Win_test", raw, |module| module.window.end_exposure(false).map(|is_done| *flag = is_done.into()))
    }
}

unsafe extern "C" fn flush<const IS_LOCAL: bool>(rank: c_int, raw: *mut abi::Window) -> c_int {
    let name = if IS_LOCAL { "MPI_Win_flush_local" } else { "MPI_Win_flush" };
    // SAFETY: Open MPI passes a live window.
    unsafe {
        match get_module(raw).window.rank_count() {
            count if (rank as usize) < count => call(name, raw, |module| module.window.flush(rank as usize, IS_LOCAL)),
            _ if rank == abi::PROC_NULL => SUCCESS,
            count => reject_rank(name, rank, count),
        }
    }
}

#[cold]
fn reject_rank(name: &str, rank: c_int, count: usize) -> c_int {
    log_error(format_args!("{name}: rank is {rank}; expected at least 0 and less than {count}"));
    ERR_RANK
}

unsafe extern "C" fn flush_all<const IS_LOCAL: bool>(raw: *mut abi::Window) -> c_int {
    let name = if IS_LOCAL { "MPI_Win_flush_local_all" } else { "MPI_Win_flush_all" };
    // SAFETY: Open MPI passes a live window.
    unsafe { call(name, raw, |module| module.window.flush_all(IS_LOCAL)) }
}
