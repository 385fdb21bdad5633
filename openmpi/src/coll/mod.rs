//! The coll module: one object for all communicators, with every collective in its three modes (blocking, nonblocking
//! and persistent).

mod arguments;
pub mod creation;
mod mode;
mod topology;

use std::ffi::{c_int, c_void};

use tandem_coll_ucc::Sequence;
use tandem_common_ucx::Datatype;
use tandem_common_ucx::gpu::{Access, Gpu};

use self::mode::{Blocking, Nonblocking, Persistent};
use crate::abi::{
    self, CallTypes, CollFunctions, Communicator, FunctionPointer, Integer, OPAL_ERR_NOT_AVAILABLE, Object, Op, SUCCESS,
};
use crate::communicator::state;
use crate::error::{to_error_class, to_error_code};
use crate::ompi::ompi;
use crate::session::{self, session};

const PRIORITY: c_int = 100;

type BufferAddress = *const u8;
type DatatypeArray = *const Datatype;

/// Defines the three entry points of each function in `arguments`, as one row per mode. Open MPI creates
/// communicators with those that are marked `internal`, and the named buffer distinguishes its calls from the
/// program's.
macro_rules! define_entry_points {
    ($($name:ident($($argument:ident: $type:ty),*) $(internal $buffer:ident)?;)*) => {{
        $(mod $name {
            use super::*;

            pub unsafe extern "C" fn blocking<T: CallTypes>($($argument: $type,)* communicator: *mut Communicator) -> c_int {
                // SAFETY: Open MPI passes valid handles, buffers and output pointers.
                unsafe { arguments::$name(Blocking, state(communicator), $($argument),*) }.unwrap_or_else(to_error_class)
            }

            pub unsafe extern "C" fn nonblocking<T: CallTypes>(
                $($argument: $type,)* communicator: *mut Communicator, handle: *mut *mut abi::Request
            ) -> c_int {
                // SAFETY: Open MPI passes valid handles, buffers and output pointers, inside an MPI call.
                unsafe {
                    let sequence = [$(creation::select_sequence(communicator, $buffer),)? Sequence::Nonblocking][0];
                    arguments::$name(Nonblocking(handle, sequence), state(communicator), $($argument),*).unwrap_or_else(to_error_class)
                }
            }

            pub unsafe extern "C" fn persistent<T: CallTypes>(
                $($argument: $type,)* communicator: *mut Communicator, _info: *mut c_void, handle: *mut *mut abi::Request
            ) -> c_int {
                // SAFETY: Open MPI passes valid handles, buffers and output pointers.
                unsafe { arguments::$name(Persistent(handle), state(communicator), $($argument),*) }.unwrap_or_else(to_error_class)
            }
        })*
        [[$(FunctionPointer($name::blocking::<T> as _)),*], [$(FunctionPointer($name::nonblocking::<T> as _)),*], [$(FunctionPointer($name::persistent::<T> as _)),*]]
    }};
}

pub fn list_functions<T: CallTypes>() -> CollFunctions {
    CollFunctions {
        enable: FunctionPointer(enable as _),
        collectives: define_entry_points! {
            allgather(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype);
            allgatherv(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_type: Datatype);
            allreduce(send: BufferAddress, receive: BufferAddress, count: T::Count, datatype: Datatype, op: *mut Op) internal send;
            alltoall(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype);
            alltoallv(send: BufferAddress, send_counts: T::Counts, send_displs: T::Displacements, send_type: Datatype, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_type: Datatype);
            alltoallw(send: BufferAddress, send_counts: T::Counts, send_displs: T::Displacements, send_types: DatatypeArray, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_types: DatatypeArray);
            barrier();
            bcast(base: BufferAddress, count: T::Count, datatype: Datatype, root: c_int) internal base;
            exscan(send: BufferAddress, receive: BufferAddress, count: T::Count, datatype: Datatype, op: *mut Op);
            gather(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype, root: c_int);
            gatherv(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_type: Datatype, root: c_int);
            reduce(send: BufferAddress, receive: BufferAddress, count: T::Count, datatype: Datatype, op: *mut Op, root: c_int) internal send;
            reduce_scatter(send: BufferAddress, receive: BufferAddress, receive_counts: T::Counts, datatype: Datatype, op: *mut Op);
            reduce_scatter_block(send: BufferAddress, receive: BufferAddress, count: T::Count, datatype: Datatype, op: *mut Op);
            scan(send: BufferAddress, receive: BufferAddress, count: T::Count, datatype: Datatype, op: *mut Op);
            scatter(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype, root: c_int);
            scatterv(send: BufferAddress, send_counts: T::Counts, send_displs: T::Displacements, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype, root: c_int);
        },
        neighborhood: define_entry_points! {
            neighbor_allgather(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype);
            neighbor_allgatherv(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_type: Datatype);
            neighbor_alltoall(send: BufferAddress, send_count: T::Count, send_type: Datatype, receive: BufferAddress, receive_count: T::Count, receive_type: Datatype);
            neighbor_alltoallv(send: BufferAddress, send_counts: T::Counts, send_displs: T::Displacements, send_type: Datatype, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::Displacements, receive_type: Datatype);
            neighbor_alltoallw(
                send: BufferAddress, send_counts: T::Counts, send_displs: T::NeighborDisplacements, send_types: DatatypeArray, receive: BufferAddress, receive_counts: T::Counts, receive_displs: T::NeighborDisplacements, receive_types: DatatypeArray
            );
        },
    }
}

/// The collectives use the channel of tandem's PML, so they are available only if it is selected.
pub unsafe extern "C" fn init_query(_progress_threads: bool, _threads: bool) -> c_int {
    if session::current().is_some() { SUCCESS } else { OPAL_ERR_NOT_AVAILABLE }
}

pub unsafe extern "C" fn comm_query(_: *mut Communicator, priority: *mut c_int) -> *mut Object {
    let module = ompi().interface.coll_module;
    // SAFETY: Open MPI passes a writable `priority`, and takes ownership of one reference.
    unsafe {
        *priority = PRIORITY;
        ompi().add_to_counter(&(*module).references, 1);
    }
    module
}

unsafe extern "C" fn enable(_: *mut Object, communicator: *mut Communicator) -> c_int {
    if communicator != ompi().ompi_mpi_comm_world {
        return SUCCESS;
    }
    // SAFETY: Open MPI has added `MPI_COMM_WORLD` to tandem's PML.
    let result = unsafe { state(communicator) }.coll.init_ucc();
    // SAFETY: `malloc_trim` has no preconditions. It releases the heap that UCX and UCC used only at startup.
    unsafe { libc::malloc_trim(0) };
    to_error_code(result)
}

pub unsafe extern "C" fn reduce_local<T: CallTypes>(
    left: BufferAddress,
    right: BufferAddress,
    count: T::Count,
    datatype: Datatype,
    op: *mut Op,
) -> c_int {
    let common_module = &*session().common_module;
    // SAFETY: Open MPI passes valid handles, buffers and output pointers.
    to_error_code(unsafe {
        arguments::make_operands(common_module, (left, count.to_usize()), (right, count.to_usize()), datatype, op)
            .and_then(|operands| {
                let buffers = [(operands.input, Access::Read), (operands.output, Access::Update)];
                Gpu::with_host_buffers(buffers, |[left, right]| {
                    operands.reduction.apply(common_module, &left, &right, &right)
                })
            })
    })
}
