//! The wrappers of collectives. The bytes of a call are those that the rank contributes.
//!
//! Each description reads only the arguments that MPI defines on the calling rank.

use std::ffi::{c_int, c_void};

use super::call::{Call, Mode, count_bytes, record_call};
use super::wrapper::wrap;
use crate::abi::{self, CallTypes, CollFunctions, Communicator, IN_PLACE, IntegerArray, Op, Request};
use crate::communicator::{State, state};

type Base = *const u8;
type Type = *mut abi::Datatype;
type Types = *const Type;

/// Adds `get_bytes(rank)` for each rank that can be a destination.
///
/// # Safety
/// `state` is that of the call's communicator.
#[inline(always)]
unsafe fn add_peer_blocks(call: &mut Call, state: &State, get_bytes: impl Fn(usize) -> usize) {
    // SAFETY: the caller guarantees that the communicator is live.
    (0..state.pml.peer_count()).for_each(|rank| unsafe { call.add_block(rank as c_int, get_bytes(rank)) });
}

/// Adds `get_bytes(index)` for each destination in the topology.
///
/// # Safety
/// As for [`add_peer_blocks`].
#[inline(always)]
unsafe fn add_neighbor_blocks(call: &mut Call, state: &State, get_bytes: impl Fn(usize) -> usize) {
    for (index, rank) in state.neighbors.get().iter().flat_map(|neighbors| &neighbors.destinations).enumerate() {
        // SAFETY: the caller guarantees that the communicator is live.
        rank.inspect(|&rank| unsafe { call.add_block(rank as c_int, get_bytes(index)) });
    }
}

/// # Safety
/// The communicator is live.
unsafe fn is_root(state: &State, root: c_int) -> bool {
    // SAFETY: the caller guarantees the communicator.
    let is_inter = unsafe { crate::ompi::ompi().get_communicator_flags(state.raw) } & abi::COMM_INTER != 0;
    root == if is_inter { abi::ROOT } else { state.coll.rank() as c_int }
}

/// Wraps the three modes of each row. The flag after its name is whether all ranks wait for a late one.
macro_rules! wrap_modes {
    ($table:expr => $($index:literal $name:literal $is_synchronizing:literal ($($argument:ident: $type:ty),*) |$call:pat_param, $state:pat_param| $describe:expr;)*) => {$(
        wrap!($table[0][$index], concat!("MPI_", $name), $is_synchronizing, <T> ($($argument: $type,)* comm: *mut Communicator) |wrapper, forward| {
            record_call((wrapper, Mode::Blocking, comm), forward, |$call| { let $state = state(comm); $describe })
        });
        wrap!($table[1][$index], format!("MPI_I{}", $name.to_lowercase()), $is_synchronizing,
            <T> ($($argument: $type,)* comm: *mut Communicator, handle: *mut *mut Request) |wrapper, forward| {
            record_call((wrapper, Mode::Nonblocking(handle), comm), forward, |$call| { let $state = state(comm); $describe })
        });
        wrap!($table[2][$index], concat!("MPI_Start of MPI_", $name, "_init"), $is_synchronizing,
            <T> ($($argument: $type,)* comm: *mut Communicator, info: *mut c_void, handle: *mut *mut Request) |wrapper, forward| {
            record_call((wrapper, Mode::Persistent(handle), comm), forward, |$call| { let $state = state(comm); $describe })
        });
    )*};
}

pub fn wrap_collectives<T: CallTypes>(table: &mut CollFunctions) {
    wrap_modes! { table.collectives =>
        0 "Allgather" true (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type)
            |call, _| call.add_bytes(if send == IN_PLACE { count_bytes(count, datatype) } else { count_bytes(send_count, send_type) });
        1 "Allgatherv" true (send: Base, send_count: T::Count, send_type: Type, receive: Base, counts: T::Counts, displs: T::Displacements, datatype: Type)
            |call, state| call.add_bytes(match send {
                IN_PLACE => count_bytes(counts.get(state.coll.rank()), datatype),
                _ => count_bytes(send_count, send_type),
            });
        2 "Allreduce" true (send: Base, receive: Base, count: T::Count, datatype: Type, op: *mut Op)
            |call, _| call.add_bytes(count_bytes(count, datatype));
        3 "Alltoall" true (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type)
            |call, state| add_peer_blocks(call, state, |_| match send {
                IN_PLACE => count_bytes(count, datatype),
                _ => count_bytes(send_count, send_type),
            });
        4 "Alltoallv" true (send: Base, send_counts: T::Counts, send_displs: T::Displacements, send_type: Type, receive: Base, counts: T::Counts, displs: T::Displacements, datatype: Type)
            |call, state| add_peer_blocks(call, state, |rank| match send {
                IN_PLACE => count_bytes(counts.get(rank), datatype),
                _ => count_bytes(send_counts.get(rank), send_type),
            });
        5 "Alltoallw" true (send: Base, send_counts: T::Counts, send_displs: T::Displacements, send_types: Types, receive: Base, counts: T::Counts, displs: T::Displacements, types: Types)
            |call, state| add_peer_blocks(call, state, |rank| match send {
                IN_PLACE => count_bytes(counts.get(rank), *types.add(rank)),
                _ => count_bytes(send_counts.get(rank), *send_types.add(rank)),
            });
        6 "Barrier" true () |_, _| ();
        7 "Bcast" true (base: Base, count: T::Count, datatype: Type, root: c_int)
            |call, _| if root != abi::PROC_NULL { call.add_bytes(count_bytes(count, datatype)) };
        8 "Exscan" false (send: Base, receive: Base, count: T::Count, datatype: Type, op: *mut Op)
            |call, _| call.add_bytes(count_bytes(count, datatype));
        9 "Gather" false (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type, root: c_int)
            |call, _| if root >= 0 {
                call.add_block(root, if send == IN_PLACE { count_bytes(count, datatype) } else { count_bytes(send_count, send_type) })
            };
        10 "Gatherv" false (send: Base, send_count: T::Count, send_type: Type, receive: Base, counts: T::Counts, displs: T::Displacements, datatype: Type, root: c_int)
            |call, _| if root >= 0 {
                call.add_block(root, match send {
                    IN_PLACE => count_bytes(counts.get(root as usize), datatype),
                    _ => count_bytes(send_count, send_type),
                })
            };
        11 "Reduce" false (send: Base, receive: Base, count: T::Count, datatype: Type, op: *mut Op, root: c_int)
            |call, _| if root >= 0 { call.add_bytes(count_bytes(count, datatype)) };
        12 "Reduce_scatter" true (send: Base, receive: Base, counts: T::Counts, datatype: Type, op: *mut Op)
            |call, state| (0..state.coll.shared_group().size()).for_each(|rank| call.add_bytes(count_bytes(counts.get(rank), datatype)));
        13 "Reduce_scatter_block" true (send: Base, receive: Base, count: T::Count, datatype: Type, op: *mut Op)
            |call, state| call.add_bytes(state.coll.shared_group().size() * count_bytes(count, datatype));
        14 "Scan" false (send: Base, receive: Base, count: T::Count, datatype: Type, op: *mut Op)
            |call, _| call.add_bytes(count_bytes(count, datatype));
        15 "Scatter" true (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type, root: c_int)
            |call, state| if is_root(state, root) { add_peer_blocks(call, state, |_| count_bytes(send_count, send_type)) };
        16 "Scatterv" true (send: Base, counts: T::Counts, displs: T::Displacements, send_type: Type, receive: Base, count: T::Count, datatype: Type, root: c_int)
            |call, state| if is_root(state, root) { add_peer_blocks(call, state, |rank| count_bytes(counts.get(rank), send_type)) };
    }
    wrap_modes! { table.neighborhood =>
        0 "Neighbor_allgather" false (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type)
            |call, state| add_neighbor_blocks(call, state, |_| count_bytes(send_count, send_type));
        1 "Neighbor_allgatherv" false (send: Base, send_count: T::Count, send_type: Type, receive: Base, counts: T::Counts, displs: T::Displacements, datatype: Type)
            |call, state| add_neighbor_blocks(call, state, |_| count_bytes(send_count, send_type));
        2 "Neighbor_alltoall" false (send: Base, send_count: T::Count, send_type: Type, receive: Base, count: T::Count, datatype: Type)
            |call, state| add_neighbor_blocks(call, state, |_| count_bytes(send_count, send_type));
        3 "Neighbor_alltoallv" false (send: Base, send_counts: T::Counts, send_displs: T::Displacements, send_type: Type, receive: Base, counts: T::Counts, displs: T::Displacements, datatype: Type)
            |call, state| add_neighbor_blocks(call, state, |index| count_bytes(send_counts.get(index), send_type));
        4 "Neighbor_alltoallw" false (send: Base, send_counts: T::Counts, send_displs: T::NeighborDisplacements, send_types: Types, receive: Base, counts: T::Counts, displs: T::NeighborDisplacements, types: Types)
            |call, state| add_neighbor_blocks(call, state, |index| count_bytes(send_counts.get(index), *send_types.add(index)));
    }
}
