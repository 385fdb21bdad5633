//! The MPI calls that the workloads make, bound at run time. Open MPI's handles are pointers to named objects.
//!
//! No call returns an error, because MPI's default error handler aborts the job.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

static LIBRARY: OnceLock<Library> = OnceLock::new();
const THREAD_SINGLE: c_int = 0;
const THREAD_MULTIPLE: c_int = 3;

/// A communicator, datatype, operation, info object or request.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(usize);

/// # Safety
/// `T` is the symbol's type.
unsafe fn load_symbol<T: Copy>(name: &str) -> T {
    let library = LIBRARY.get().expect("init loads libmpi");
    // SAFETY: the caller guarantees that `T` is the symbol's type, and the library is never unloaded.
    let find = |name: &str| unsafe { library.get::<T>(name.as_bytes()) };
    // Before MPI 4.0, persistent collectives are an extension.
    *find(name)
        .or_else(|error| find(&name.replace("MPI_", "MPIX_")).map_err(|_| error))
        .unwrap_or_else(|error| panic!("{}", tandem_common_ucx::library::describe_error(&error)))
}

/// Returns the predefined handle whose object is named `ompi_mpi_{name}`.
pub fn get_predefined(name: &str) -> Handle {
    // SAFETY: any symbol's address is a pointer.
    Handle(unsafe { load_symbol::<*const c_void>(&format!("ompi_mpi_{name}")) }.expose_provenance())
}

static RESTRICTED_WORLD: OnceLock<Handle> = OnceLock::new();

/// Makes `communicator` the value of [`WORLD`], which must not have been used.
pub fn restrict_world(communicator: Handle) {
    RESTRICTED_WORLD.get_or_init(|| communicator);
}

/// The communicator of the cases.
pub static WORLD: LazyLock<Handle> = LazyLock::new(|| *RESTRICTED_WORLD.get_or_init(|| get_predefined("comm_world")));
pub static BYTE: LazyLock<Handle> = LazyLock::new(|| get_predefined("byte"));
pub static DOUBLE: LazyLock<Handle> = LazyLock::new(|| get_predefined("double"));
pub static SUM: LazyLock<Handle> = LazyLock::new(|| get_predefined("op_sum"));

macro_rules! call {
    ($name:expr, $($argument:expr => $type:ty),*) => {{
        static FUNCTION: LazyLock<unsafe extern "C" fn($($type),*) -> c_int> =
            // SAFETY: the types are those of the MPI standard.
            LazyLock::new(|| unsafe { load_symbol($name) });
        // SAFETY: the wrapper requires arguments that are valid for this call according to the MPI standard.
        unsafe { FUNCTION($($argument),*) };
    }};
}

macro_rules! functions {
    ($($function:ident = $name:literal($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// The arguments are valid for this call according to the MPI standard.
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $function($($argument: $type),*) {
            call!(concat!("MPI_", $name), $($argument => $type),*)
        }
    )*};
}

/// The three modes of a collective.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Blocking,
    Nonblocking,
    Persistent,
}

macro_rules! collectives {
    ($($function:ident = $name:literal($($argument:ident: $type:ty),*);)*) => {$(
        /// Returns the request, unless `mode` is blocking.
        ///
        /// # Safety
        /// The arguments are valid for this call according to the MPI standard.
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $function(mode: Mode, $($argument: $type,)* comm: Handle) -> Handle {
            let mut request = Handle::default();
            match mode {
                Mode::Blocking => call!(concat!("MPI_", $name), $($argument => $type,)* comm => Handle),
                Mode::Nonblocking => call!(
                    concat!("MPI_I", stringify!($function)),
                    $($argument => $type,)* comm => Handle, &mut request => *mut Handle
                ),
                Mode::Persistent => {
                    let info = get_predefined("info_null");
                    call!(
                        concat!("MPI_", $name, "_init"),
                        $($argument => $type,)* comm => Handle, info => Handle, &mut request => *mut Handle
                    )
                }
            }
            request
        }
    )*};
}

type SendBuffer = *const u8;
type ReceiveBuffer = *mut u8;
type IntArray = *const c_int;
type HandlePointer = *mut Handle;

functions! {
    init_thread = "Init_thread"(argc: *mut c_int, argv: *mut c_void, required: c_int, provided: *mut c_int);
    finalize = "Finalize"();
    comm_rank = "Comm_rank"(comm: Handle, rank: *mut c_int);
    comm_size = "Comm_size"(comm: Handle, size: *mut c_int);
    comm_split = "Comm_split"(comm: Handle, color: c_int, key: c_int, new: HandlePointer);
    comm_free = "Comm_free"(comm: HandlePointer);
    cart_create = "Cart_create"(
        comm: Handle, dimension_count: c_int, sizes: IntArray, periodic: IntArray, reorder: c_int, new: HandlePointer
    );
    send = "Send"(source: SendBuffer, count: c_int, datatype: Handle, peer: c_int, tag: c_int, comm: Handle);
    recv = "Recv"(
        destination: ReceiveBuffer, count: c_int, datatype: Handle, peer: c_int, tag: c_int, comm: Handle,
        status: *mut c_void
    );
    isend = "Isend"(
        source: SendBuffer, count: c_int, datatype: Handle, peer: c_int, tag: c_int, comm: Handle,
        request: HandlePointer
    );
    irecv = "Irecv"(
        destination: ReceiveBuffer, count: c_int, datatype: Handle, peer: c_int, tag: c_int, comm: Handle,
        request: HandlePointer
    );
    start = "Start"(request: HandlePointer);
    wait = "Wait"(request: HandlePointer, status: *mut c_void);
    waitall = "Waitall"(count: c_int, requests: HandlePointer, statuses: *mut c_void);
    testall = "Testall"(count: c_int, requests: HandlePointer, flag: *mut c_int, statuses: *mut c_void);
    request_free = "Request_free"(request: HandlePointer);
    pack = "Pack"(
        source: SendBuffer, count: c_int, datatype: Handle, packed: ReceiveBuffer, packed_len: c_int,
        position: *mut c_int, comm: Handle
    );
    unpack = "Unpack"(
        packed: SendBuffer, packed_len: c_int, position: *mut c_int, destination: ReceiveBuffer, count: c_int,
        datatype: Handle, comm: Handle
    );
    win_create = "Win_create"(
        base: ReceiveBuffer, size: isize, unit: c_int, info: Handle, comm: Handle, window: HandlePointer
    );
    win_allocate = "Win_allocate"(
        size: isize, unit: c_int, info: Handle, comm: Handle, base: *mut ReceiveBuffer, window: HandlePointer
    );
    win_free = "Win_free"(window: HandlePointer);
    win_lock_all = "Win_lock_all"(assertions: c_int, window: Handle);
    win_unlock_all = "Win_unlock_all"(window: Handle);
    win_flush = "Win_flush"(target: c_int, window: Handle);
    put = "Put"(
        source: SendBuffer, count: c_int, datatype: Handle, target: c_int, displacement: isize, target_count: c_int,
        target_type: Handle, window: Handle
    );
    get = "Get"(
        destination: ReceiveBuffer, count: c_int, datatype: Handle, target: c_int, displacement: isize,
        target_count: c_int, target_type: Handle, window: Handle
    );
    type_contiguous = "Type_contiguous"(count: c_int, old_type: Handle, new: HandlePointer);
    type_vector = "Type_vector"(count: c_int, block: c_int, stride: c_int, old_type: Handle, new: HandlePointer);
    type_indexed = "Type_indexed"(
        count: c_int, blocks: IntArray, starts: IntArray, old_type: Handle, new: HandlePointer
    );
    type_struct = "Type_create_struct"(
        count: c_int, blocks: IntArray, offsets: *const isize, old_type: *const Handle, new: HandlePointer
    );
    type_subarray = "Type_create_subarray"(
        dimension_count: c_int, sizes: IntArray, subsizes: IntArray, start: IntArray, order: c_int, old_type: Handle,
        new: HandlePointer
    );
    type_resized = "Type_create_resized"(old_type: Handle, lower_bound: isize, extent: isize, new: HandlePointer);
    type_commit = "Type_commit"(datatype: HandlePointer);
    type_free = "Type_free"(datatype: HandlePointer);
}

collectives! {
    barrier = "Barrier"();
    bcast = "Bcast"(buffer: ReceiveBuffer, count: c_int, datatype: Handle, root: c_int);
    reduce = "Reduce"(
        source: SendBuffer, destination: ReceiveBuffer, count: c_int, datatype: Handle, op: Handle, root: c_int
    );
    allreduce = "Allreduce"(source: SendBuffer, destination: ReceiveBuffer, count: c_int, datatype: Handle, op: Handle);
    reduce_scatter_block = "Reduce_scatter_block"(
        source: SendBuffer, destination: ReceiveBuffer, count: c_int, datatype: Handle, op: Handle
    );
    scan = "Scan"(source: SendBuffer, destination: ReceiveBuffer, count: c_int, datatype: Handle, op: Handle);
    gather = "Gather"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle, root: c_int
    );
    scatter = "Scatter"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle, root: c_int
    );
    allgather = "Allgather"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle
    );
    alltoall = "Alltoall"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle
    );
    gatherv = "Gatherv"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: IntArray,
        receive_offsets: IntArray, receive_type: Handle, root: c_int
    );
    scatterv = "Scatterv"(
        source: SendBuffer, send_count: IntArray, send_offsets: IntArray, send_type: Handle,
        destination: ReceiveBuffer, receive_count: c_int, receive_type: Handle, root: c_int
    );
    allgatherv = "Allgatherv"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: IntArray,
        receive_offsets: IntArray, receive_type: Handle
    );
    alltoallv = "Alltoallv"(
        source: SendBuffer, send_count: IntArray, send_offsets: IntArray, send_type: Handle,
        destination: ReceiveBuffer, receive_count: IntArray, receive_offsets: IntArray, receive_type: Handle
    );
    alltoallw = "Alltoallw"(
        source: SendBuffer, send_count: IntArray, send_offsets: IntArray, send_type: *const Handle,
        destination: ReceiveBuffer, receive_count: IntArray, receive_offsets: IntArray, receive_type: *const Handle
    );
    neighbor_allgather = "Neighbor_allgather"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle
    );
    neighbor_alltoall = "Neighbor_alltoall"(
        source: SendBuffer, send_count: c_int, send_type: Handle, destination: ReceiveBuffer, receive_count: c_int,
        receive_type: Handle
    );
}

/// Loads and initializes MPI. Returns this process's rank and the number of ranks.
pub fn init(libmpi: &Path, is_multithreaded: bool) -> Result<(usize, usize)> {
    // SAFETY: libmpi's initializers have no preconditions. `RTLD_GLOBAL` lets its components resolve its symbols.
    let library = unsafe { Library::open(Some(libmpi), RTLD_NOW | RTLD_GLOBAL) }.context("cannot load Open MPI")?;
    LIBRARY.get_or_init(|| library);
    let required = if is_multithreaded { THREAD_MULTIPLE } else { THREAD_SINGLE };
    let (mut provided, mut rank, mut rank_count) = (0, 0, 0);
    // SAFETY: MPI accepts null for `argc` and `argv`, and the output pointers refer to local variables.
    unsafe {
        init_thread(null_mut(), null_mut(), required, &mut provided);
        comm_rank(get_predefined("comm_world"), &mut rank);
        comm_size(get_predefined("comm_world"), &mut rank_count);
    }
    ensure!(
        provided >= required,
        "MPI_Init_thread provided thread level {provided}; expected {required} (MPI_THREAD_MULTIPLE)"
    );
    Ok((rank as usize, rank_count as usize))
}

pub fn synchronize() {
    // SAFETY: a barrier touches no buffer.
    unsafe { barrier(Mode::Blocking, *WORLD) };
}

/// Returns the maximum of `value` over all ranks.
pub fn reduce_max(value: f64) -> f64 {
    let mut result = 0.0;
    let (source, destination) = ((&raw const value).cast(), (&raw mut result).cast());
    // SAFETY: each buffer is one double.
    unsafe { allreduce(Mode::Blocking, source, destination, 1, *DOUBLE, get_predefined("op_max"), *WORLD) };
    result
}

/// Sends an empty message.
pub fn send_signal(peer: c_int, tag: c_int) {
    // SAFETY: no bytes are read.
    unsafe { send(null(), 0, *BYTE, peer, tag, *WORLD) }
}

/// Receives an empty message.
pub fn receive_signal(peer: c_int, tag: c_int) {
    // SAFETY: no bytes are written, and a null status is MPI_STATUS_IGNORE.
    unsafe { recv(null_mut(), 0, *BYTE, peer, tag, *WORLD, null_mut()) }
}

/// # Safety
/// Each handle is a valid request.
pub unsafe fn wait_all(requests: &mut [Handle]) {
    // SAFETY: the caller guarantees that the handles are valid requests, and null is `MPI_STATUSES_IGNORE`.
    unsafe { waitall(to_c_int(requests.len()), requests.as_mut_ptr(), null_mut()) }
}

pub fn to_c_int(value: usize) -> c_int {
    value.try_into().expect("the workloads' counts fit an int")
}

pub fn to_c_ints(values: impl IntoIterator<Item = usize>) -> Vec<c_int> {
    values.into_iter().map(to_c_int).collect()
}
