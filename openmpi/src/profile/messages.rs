//! The wrappers of point-to-point, partitioned and pack calls.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::call::{Mode, PROFILER, count_bytes, record_call};
use super::wrapper::{Wrapper, wrap};
use crate::abi::{self, Communicator, FunctionPointer, Message, PartModule, PmlMessageFunctions, Request, Status};
use crate::communicator::get_state_if_added;
use crate::session;

type Base = *const u8;
type Type = *mut abi::Datatype;
type Comm = *mut Communicator;
type Handle = *mut *mut Request;
type Output = *mut c_int;

/// Records a blocking receive or probe, with the source and the size of its message.
///
/// # Safety
/// The communicator is live, `status` is null or writable, and `forward` fills in the status that it is given.
#[inline(always)]
unsafe fn record_with_status(
    (wrapper, communicator, status): (&Wrapper, Comm, *mut Status),
    is_receive: bool,
    forward: impl FnOnce(*mut Status) -> c_int,
) -> c_int {
    let mut local_status = Status::default();
    let status = if status.is_null() { &raw mut local_status } else { status };
    // SAFETY: the caller guarantees the communicator and the status.
    unsafe {
        record_call(
            (wrapper, Mode::Blocking, communicator),
            || forward(status),
            |call| {
                call.set_peer((*status).source);
                call.add_bytes(if is_receive { (*status).bytes } else { 0 });
            },
        )
    }
}

/// Defines wrappers that are one [`record_call`].
macro_rules! wrap_calls {
    ($table:ident: $($index:literal $name:literal $(<$generic:ident>)? ($($argument:ident: $type:ty),*) $mode:expr, $communicator:expr, |$call:pat_param| $describe:expr;)*) => {$(
        wrap!($table[$index], $name, false, $(<$generic>)? ($($argument: $type),*) |wrapper, forward| {
            record_call((wrapper, $mode, $communicator), forward, |$call| $describe)
        });
    )*};
}

pub(super) use wrap_calls;

pub fn wrap_messages(table: &mut PmlMessageFunctions) {
    wrap_calls! { table:
        0 "MPI_Start of MPI_Recv_init" (base: Base, count: isize, datatype: Type, source: c_int, tag: c_int, comm: Comm, handle: Handle)
            Mode::Persistent(handle), comm, |call| { call.set_peer(source); call.add_bytes(count_bytes(count, datatype)) };
        1 "MPI_Irecv" (base: Base, count: isize, datatype: Type, source: c_int, tag: c_int, comm: Comm, handle: Handle)
            Mode::Nonblocking(handle), comm, |call| { call.set_peer(source); call.add_bytes(count_bytes(count, datatype)) };
        3 "MPI_Start of MPI_Send_init" (base: Base, count: isize, datatype: Type, rank: c_int, tag: c_int, mode: c_int, comm: Comm, handle: Handle)
            Mode::Persistent(handle), comm, |call| call.set_destination(rank, count_bytes(count, datatype));
        4 "MPI_Isend" (base: Base, count: isize, datatype: Type, rank: c_int, tag: c_int, mode: c_int, comm: Comm, handle: Handle)
            Mode::Nonblocking(handle), comm, |call| call.set_destination(rank, count_bytes(count, datatype));
        5 "MPI_Send" (base: Base, count: isize, datatype: Type, rank: c_int, tag: c_int, mode: c_int, comm: Comm)
            Mode::Blocking, comm, |call| call.set_destination(rank, count_bytes(count, datatype));
        6 "MPI_Iprobe" (source: c_int, tag: c_int, comm: Comm, found: Output, status: *mut Status)
            Mode::Blocking, comm, |_| ();
        9 "MPI_Improbe" (source: c_int, tag: c_int, comm: Comm, found: Output, message: *mut *mut Message, status: *mut Status)
            Mode::Blocking, comm, |_| ();
        11 "MPI_Imrecv" (base: Base, count: isize, datatype: Type, message: *mut *mut Message, handle: Handle)
            Mode::Nonblocking(handle), (**message).communicator, |call| call.add_bytes(count_bytes(count, datatype));
        12 "MPI_Mrecv" (base: Base, count: isize, datatype: Type, message: *mut *mut Message, status: *mut Status)
            Mode::Blocking, (**message).communicator, |call| call.add_bytes(count_bytes(count, datatype));
    }
    macro_rules! wrap_with_status {
        ($($index:literal $name:literal $is_receive:literal ($($argument:ident: $type:ty),*) $communicator:ident;)*) => {$(
            wrap!(table[$index], $name, false, ($($argument: $type,)* status: *mut Status) |wrapper, _forward| {
                type Original = unsafe extern "C" fn($($type,)* *mut Status) -> c_int;
                let original = std::mem::transmute::<*const (), Original>(wrapper.original());
                record_with_status((wrapper, $communicator, status), $is_receive, |status| original($($argument,)* status))
            });
        )*};
    }
    wrap_with_status! {
        2 "MPI_Recv" true (base: Base, count: isize, datatype: Type, source: c_int, tag: c_int, comm: Comm) comm;
        7 "MPI_Probe" false (source: c_int, tag: c_int, comm: Comm) comm;
        10 "MPI_Mprobe" false (source: c_int, tag: c_int, comm: Comm, message: *mut *mut Message) comm;
    }
}

pub fn wrap_partitioned(table: &mut PartModule) {
    wrap_calls! { table:
        1 "MPI_Start of MPI_Precv_init" (base: Base, parts: isize, count: isize, datatype: Type, source: c_int, tag: c_int, comm: Comm, info: *mut c_void, handle: Handle)
            Mode::Persistent(handle), comm, |call| { call.set_peer(source); call.add_bytes(count_bytes(parts * count, datatype)) };
        2 "MPI_Start of MPI_Psend_init" (base: Base, parts: isize, count: isize, datatype: Type, rank: c_int, tag: c_int, comm: Comm, info: *mut c_void, handle: Handle)
            Mode::Persistent(handle), comm, |call| call.set_destination(rank, count_bytes(parts * count, datatype));
        4 "MPI_Pready" (first: isize, last: isize, request: *mut Request) Mode::Blocking, (*request).communicator, |_| ();
        5 "MPI_Parrived" (first: isize, last: isize, flag: Output, request: *mut Request) Mode::Blocking, (*request).communicator, |_| ();
    }
}

/// Returns `communicator`, or null if it is not one that tandem has.
///
/// # Safety
/// A handle that is not null is one of Open MPI's objects.
unsafe fn check_communicator(communicator: Comm) -> Comm {
    let is_checkable = !communicator.is_null() && session::current().is_some();
    // SAFETY: the caller guarantees the handle.
    is_checkable.then(|| unsafe { get_state_if_added(communicator) }).flatten().map_or(null_mut(), |state| state.raw)
}

/// Returns `MPI_Pack`, `MPI_Unpack` and `MPI_Sendrecv_replace`, with their wrappers if there is a profile.
pub fn wrap_pack_functions(functions: [*const c_void; 3]) -> [*const c_void; 3] {
    if PROFILER.get().is_none() {
        return functions;
    }
    let mut table = functions.map(|function| FunctionPointer(function.cast()));
    wrap_calls! { table:
        0 "MPI_Pack" (base: Base, count: c_int, datatype: Type, packed: Base, len: c_int, position: Output, comm: Comm)
            Mode::Blocking, check_communicator(comm), |call| call.add_bytes(count_bytes(count, datatype));
        1 "MPI_Unpack" (packed: Base, len: c_int, position: Output, base: Base, count: c_int, datatype: Type, comm: Comm)
            Mode::Blocking, check_communicator(comm), |call| call.add_bytes(count_bytes(count, datatype));
        2 "MPI_Sendrecv_replace" (base: Base, count: c_int, datatype: Type, rank: c_int, send_tag: c_int, source: c_int, tag: c_int, comm: Comm, status: *mut Status)
            Mode::Blocking, check_communicator(comm), |call| {
                if rank != abi::PROC_NULL {
                    call.add_block(rank, count_bytes(count, datatype));
                }
                call.set_peer(source)
            };
    }
    table.map(|function| function.0.cast())
}
