//! The part module: Open MPI's partitioned calls. Open MPI checks none of their arguments but the request.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use tandem_common_ucx::{Datatype, Result};
use tandem_pml_ucx::{Partitioned, PartitionedArguments};

use crate::abi::{self, Communicator, FunctionPointer, OPAL_ERR_NOT_AVAILABLE, PartModule, SUCCESS};
use crate::communicator::get_state_if_added;
use crate::error::{ERR_ARG, ERR_COMM, ERR_COUNT, ERR_RANK, ERR_TAG, ERR_TYPE, log_error, to_error_class};
use crate::ompi::ompi;
use crate::request::{OmpiRequest, Payload};
use crate::session;

/// Open MPI's own component has 1.
const PRIORITY: c_int = 100;

/// It changes only while tandem's PML is initialized.
pub static mut MODULE: PartModule = [
    FunctionPointer::EMPTY,
    FunctionPointer(create::<false> as _),
    FunctionPointer(create::<true> as _),
    FunctionPointer(start as _),
    FunctionPointer(pready as _),
    FunctionPointer(parrived as _),
];

/// Adds tandem to the components that Open MPI initializes, if it is the PML.
pub extern "C" fn open() -> c_int {
    let Some((_, components)) = session::current().and_then(|_| ompi().interface.part_framework) else {
        return OPAL_ERR_NOT_AVAILABLE;
    };
    // SAFETY: Open MPI has already constructed the array, and frees its strings.
    unsafe { (ompi().opal_pointer_array_add)(components, libc::strdup(c"tandem".as_ptr()).cast()) };
    SUCCESS
}

pub unsafe extern "C" fn init(priority: *mut c_int, _: bool, _: bool) -> *const c_void {
    // SAFETY: Open MPI passes a writable `priority`.
    unsafe { *priority = PRIORITY };
    (&raw const MODULE).cast()
}

struct PartitionedPayload {
    /// `None` for `MPI_PROC_NULL`.
    operation: Option<Arc<Partitioned>>,
    peer: c_int,
    tag: c_int,
}

type PartitionedRequest = OmpiRequest<PartitionedPayload>;

impl Payload for PartitionedPayload {
    const KIND: c_int = abi::REQUEST_PART;
    const START: Option<abi::StartFn> = Some(start);
}

#[cold]
fn reject(class: c_int, call: &str, cause: String) -> c_int {
    log_error(format_args!("{call}: {cause}"));
    class
}

unsafe extern "C" fn create<const IS_SEND: bool>(
    base: *const u8,
    partition_count: isize,
    count: isize,
    datatype: Datatype,
    peer: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    _info: *mut c_void,
    handle: *mut *mut abi::Request,
) -> c_int {
    let reject = |class, cause| reject(class, if IS_SEND { "MPI_Psend_init" } else { "MPI_Precv_init" }, cause);
    // SAFETY: a handle that is not null is one of Open MPI's objects, and `handle` is writable.
    unsafe {
        let state = (!communicator.is_null()).then(|| get_state_if_added(communicator)).flatten();
        let Some(state) = state.filter(|state| state.pml.peer_count() > 0) else {
            return reject(ERR_COMM, "comm is not a valid communicator".into());
        };
        let peer_count = state.pml.peer_count();
        let Some(total_count) = partition_count.checked_mul(count).filter(|_| partition_count >= 0 && count >= 0)
        else {
            let class = if partition_count < 0 { ERR_ARG } else { ERR_COUNT };
            return reject(
                class,
                format!(
                    "partitions is {partition_count} and count is {count}; expected neither to be negative, nor their product to overflow"
                ),
            );
        };
        if datatype.0.is_null() || datatype.0 == ompi().ompi_mpi_datatype_null.cast() {
            return reject(ERR_TYPE, "datatype is MPI_DATATYPE_NULL".into());
        } else if peer != abi::PROC_NULL && peer as usize >= peer_count {
            return reject(
                ERR_RANK,
                format!("the rank is {peer}; expected MPI_PROC_NULL, or at least 0 and less than {peer_count}"),
            );
        } else if tag < 0 {
            return reject(ERR_TAG, format!("tag is {tag}; expected at least 0"));
        }
        let buffer = match state.common_module.convertor().buffer(base, total_count as usize, datatype) {
            Ok(buffer) => buffer,
            Err(error) => return to_error_class(error),
        };
        let request = OmpiRequest::new(state, PartitionedPayload { operation: None, peer, tag });
        if peer != abi::PROC_NULL {
            let arguments = PartitionedArguments {
                buffer,
                partition_count: partition_count as usize,
                tag,
                on_complete,
                owner: request.cast(),
            };
            let payload: &mut PartitionedPayload = &mut (*request).payload;
            payload.operation = Some(state.pml.create_partitioned(peer as u32, IS_SEND, arguments));
        }
        *handle = request.cast();
    }
    SUCCESS
}

/// # Safety
/// `owner` is an active partitioned request whose transfer has completed, and no lock is held.
unsafe fn on_complete(owner: *mut (), result: Result<usize>) {
    let request = owner.cast::<PartitionedRequest>();
    let (bytes, error) = result.map_or_else(|error| (0, to_error_class(error)), |bytes| (bytes, SUCCESS));
    // SAFETY: the caller guarantees the request.
    unsafe {
        let PartitionedPayload { peer: source, tag, .. } = *(*request).payload;
        let tag = if source == abi::PROC_NULL { abi::ANY } else { tag };
        OmpiRequest::complete(request, abi::Status { source, tag, error, cancelled: 0, bytes });
    }
}

/// # Safety
/// `request` is a live partitioned request, and stays so while the result is used.
unsafe fn get_operation<'a>(request: *mut abi::Request) -> Option<&'a Arc<Partitioned>> {
    // SAFETY: `create` made every partitioned request.
    let payload: &PartitionedPayload = unsafe { &(*request.cast::<PartitionedRequest>()).payload };
    payload.operation.as_ref()
}

unsafe extern "C" fn start(count: usize, handles: *mut *mut abi::Request) -> c_int {
    for index in 0..count {
        // SAFETY: Open MPI passes inactive requests whose start function is this one.
        unsafe {
            let request = *handles.add(index);
            PartitionedRequest::activate(request.cast());
            match get_operation(request) {
                Some(operation) => operation.start(),
                None => on_complete(request.cast(), Ok(0)),
            }
        }
    }
    SUCCESS
}

unsafe extern "C" fn pready(first: isize, last: isize, request: *mut abi::Request) -> c_int {
    // SAFETY: Open MPI has checked the request's kind. Another thread may free it once the last partition is ready.
    let Some(operation) = unsafe { get_operation(request) }.cloned() else { return SUCCESS };
    let result = (first..=last).try_for_each(|partition| operation.mark_ready(partition as usize));
    result.map_or_else(|cause| reject(ERR_ARG, "MPI_Pready", cause), |()| SUCCESS)
}

unsafe extern "C" fn parrived(partition: isize, _: isize, flag: *mut c_int, request: *mut abi::Request) -> c_int {
    // SAFETY: Open MPI has checked the request's kind, and passes a writable `flag`.
    unsafe {
        let operation = get_operation(request).filter(|_| (*request).state != abi::REQUEST_INACTIVE);
        let mut result = operation.map_or(Ok(true), |operation| operation.has_arrived(partition as usize));
        if let (Ok(false), Some(operation)) = (&result, operation) {
            (*request.cast::<PartitionedRequest>()).common_module.progress_for_test();
            result = operation.has_arrived(partition as usize);
        }
        result
            .map(|has_arrived| *flag = has_arrived.into())
            .map_or_else(|cause| reject(ERR_ARG, "MPI_Parrived", cause), |()| SUCCESS)
    }
}
