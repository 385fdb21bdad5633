//! The wrappers of one-sided calls. They are recorded under the window's communicator.

use std::ffi::c_int;

use super::call::{Mode, count_bytes, record_call};
use super::messages::wrap_calls;
use super::wrapper::wrap;
use crate::abi::{self, CallTypes, Group, Op, OscModule, Request};
use crate::osc::get_communicator;

type Base = *const u8;
type Type = *mut abi::Datatype;
type Window = *mut abi::Window;
type Handle = *mut *mut Request;

pub fn wrap_one_sided<T: CallTypes>(table: &mut OscModule) {
    /// Each row is a call and its request-based variant. The first arguments are those that precede the target.
    macro_rules! wrap_operations {
        ($($index:literal $name:literal $request_index:literal $request_name:literal ($($first:ident: $first_type:ty),*) ($($last:ident: $last_type:ty)?);)*) => {$(
            wrap_calls! { table:
                $index $name <T> ($($first: $first_type,)* rank: c_int, offset: isize, count: T::Count, datatype: Type, $($last: $last_type,)? window: Window)
                    Mode::Blocking, get_communicator(window), |call| call.set_destination(rank, count_bytes(count, datatype));
                $request_index $request_name <T> ($($first: $first_type,)* rank: c_int, offset: isize, count: T::Count, datatype: Type, $($last: $last_type,)? window: Window, handle: Handle)
                    Mode::Blocking, get_communicator(window), |call| call.set_destination(rank, count_bytes(count, datatype));
            }
        )*};
    }
    wrap_operations! {
        4 "MPI_Put" 10 "MPI_Rput" (base: Base, base_count: T::Count, base_type: Type) ();
        5 "MPI_Get" 11 "MPI_Rget" (base: Base, base_count: T::Count, base_type: Type) ();
        6 "MPI_Accumulate" 12 "MPI_Raccumulate" (base: Base, base_count: T::Count, base_type: Type) (op: *mut Op);
        9 "MPI_Get_accumulate" 13 "MPI_Rget_accumulate"
            (base: Base, base_count: T::Count, base_type: Type, result: Base, result_count: T::Count, result_type: Type) (op: *mut Op);
    }
    wrap_calls! { table:
        7 "MPI_Compare_and_swap" (new: Base, expected: Base, result: Base, datatype: Type, rank: c_int, offset: isize, window: Window)
            Mode::Blocking, get_communicator(window), |call| call.set_destination(rank, (*datatype).size);
        8 "MPI_Fetch_and_op" (base: Base, result: Base, datatype: Type, rank: c_int, offset: isize, op: *mut Op, window: Window)
            Mode::Blocking, get_communicator(window), |call| call.set_destination(rank, (*datatype).size);
    }
    /// Each row ends with whether the call is a barrier, and with the rank for which it waits.
    macro_rules! wrap_synchronization {
        ($($index:literal $name:literal ($($argument:ident: $type:ty),*) $is_synchronizing:literal, $peer:expr;)*) => {$(
            wrap!(table[$index], $name, $is_synchronizing, ($($argument: $type,)* window: Window) |wrapper, forward| {
                record_call((wrapper, Mode::Blocking, get_communicator(window)), forward, |call| call.set_peer($peer))
            });
        )*};
    }
    wrap_synchronization! {
        14 "MPI_Win_fence" (assertions: c_int) true, abi::ANY;
        15 "MPI_Win_start" (group: *mut Group, assertions: c_int) false, abi::ANY;
        16 "MPI_Win_complete" () false, abi::ANY;
        17 "MPI_Win_post" (group: *mut Group, assertions: c_int) false, abi::ANY;
        18 "MPI_Win_wait" () false, abi::ANY;
        20 "MPI_Win_lock" (kind: c_int, rank: c_int, assertions: c_int) false, abi::ANY;
        21 "MPI_Win_unlock" (rank: c_int) false, rank;
        22 "MPI_Win_lock_all" (assertions: c_int) false, abi::ANY;
        23 "MPI_Win_unlock_all" () false, abi::ANY;
        24 "MPI_Win_sync" () false, abi::ANY;
        25 "MPI_Win_flush" (rank: c_int) false, rank;
        26 "MPI_Win_flush_all" () false, abi::ANY;
        27 "MPI_Win_flush_local" (rank: c_int) false, rank;
        28 "MPI_Win_flush_local_all" () false, abi::ANY;
    }
    wrap_calls! { table:
        19 "MPI_Win_test" (window: Window, flag: *mut c_int) Mode::Blocking, get_communicator(window), |_| ();
    }
}
