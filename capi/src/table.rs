//! The callback table for external collective libraries, and the structs that it uses.

use std::ffi::{c_char, c_uint, c_void};

use ucx1_sys::{ucp_context, ucp_ep, ucp_worker};

use crate::status::tandem_status;

/// The number of bytes in a request that the caller may use. They are aligned to 64 bytes.
pub const TANDEM_REQUEST_BYTES: usize = 384;

/// The group of ranks of a table. The communicator or runtime that the table came from owns it.
pub struct tandem_group;

/// A compiled datatype, shared with the PML and the collectives.
pub struct tandem_layout;

/// A send or receive that a table has started. Null is one that is complete.
pub struct tandem_transfer;

/// The properties of a datatype, from `convert`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tandem_conversion {
    pub struct_size: usize,
    /// `layout` and `ucp_datatype` are valid until the datatype is freed and every `retain` is matched by a `release`.
    pub layout: *const tandem_layout,
    /// The `ucp_datatype_t` of one element.
    pub ucp_datatype: u64,
    /// Add this to a buffer's address when you pass it to UCP with `ucp_datatype`.
    pub ucp_offset: isize,
    /// The packed size of one element, in bytes.
    pub size: usize,
    /// The distance from one element to the next.
    pub extent: isize,
    /// The offset of an element's lowest byte.
    pub true_lower_bound: isize,
    /// The offset just past its highest byte.
    pub true_upper_bound: isize,
    /// Whether consecutive elements form one contiguous range of bytes, which starts at `true_lower_bound`.
    pub contiguous: bool,
}

/// The UCP tags that equal `base` under `mask`. You may set the 40 bits outside the mask. Include `mask` in the tag
/// mask of every receive.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tandem_tags {
    pub struct_size: usize,
    pub base: u64,
    pub mask: u64,
}

/// `count` elements at `base`, starting at byte `offset` of their packed representation.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct tandem_range {
    pub struct_size: usize,
    pub layout: *const tandem_layout,
    pub base: *mut c_void,
    pub count: usize,
    pub offset: usize,
}

/// A progress callback, which returns its number of events. It runs on any thread that drives progress, on one thread
/// at a time, with no lock held. It may use the table. Progress callbacks are not re-entered, so it must not wait for
/// another one.
pub type tandem_progress_fn = Option<unsafe extern "C" fn(argument: *mut c_void) -> c_uint>;

/// All that a collective library needs, so that it does not have to link tandem. The table may be copied, and is not
/// freed.
///
/// It is valid until its communicator is freed or its runtime is closed. Return requests and remove progress callbacks
/// before that. Threads may call concurrently only if `threads` is set. Otherwise calls must be serialized with all
/// other use of tandem, including MPI calls.
///
/// A `datatype` is an `MPI_Datatype` in a table from `tandem_mpi_table`, and a `tandem_datatype *` in one from
/// `tandem_runtime_table`. Likewise an `op` is an `MPI_Op` or a `tandem_operator *`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tandem_table {
    pub struct_size: usize,
    /// The first argument of most callbacks.
    pub group: *const tandem_group,
    pub rank: u32,
    /// The number of ranks in the group.
    pub ranks: u32,
    /// Whether multiple threads may call concurrently.
    pub threads: bool,
    /// As `tandem_last_error`, for these callbacks.
    pub last_error: extern "C" fn() -> *const c_char,

    /// Returns the process's only worker. tandem owns it: do not destroy it or set its active message handlers. Your
    /// UCP callbacks may run under tandem's lock, so they must not call this table or MPI.
    pub worker: unsafe extern "C" fn(group: *const tandem_group, worker: *mut *mut ucp_worker) -> tandem_status,
    /// Returns the only endpoint to `rank`, which is created on first use. tandem owns it: do not close it.
    pub endpoint:
        unsafe extern "C" fn(group: *const tandem_group, rank: u32, endpoint: *mut *mut ucp_ep) -> tandem_status,
    /// Collective, and ordered with the group's other collectives. Every rank receives the same range, which no other
    /// caller in its process ever receives. A process has 2^23 ranges.
    pub reserve_tags: unsafe extern "C" fn(group: *const tandem_group, tags: *mut tandem_tags) -> tandem_status,

    /// Compiles `datatype`, or finds it in the shared cache. Does not retain the layout.
    pub convert: unsafe extern "C" fn(
        group: *const tandem_group,
        datatype: *mut c_void,
        conversion: *mut tandem_conversion,
    ) -> tandem_status,
    /// Keeps `layout` valid even if its datatype is freed.
    pub retain: unsafe extern "C" fn(layout: *const tandem_layout) -> tandem_status,
    /// Undoes one `retain`.
    pub release: unsafe extern "C" fn(layout: *const tandem_layout) -> tandem_status,

    /// Copies `bytes` from `source` to `packed`. Any thread may call `pack`, `unpack` and `copy` at any time.
    pub pack: unsafe extern "C" fn(source: *const tandem_range, packed: *mut c_void, bytes: usize) -> tandem_status,
    /// Copies `bytes` from `packed` to `destination`. Does not write the gaps in the layout.
    pub unpack:
        unsafe extern "C" fn(destination: *const tandem_range, packed: *const c_void, bytes: usize) -> tandem_status,
    /// Copies `bytes` between two ranges that do not overlap.
    pub copy: unsafe extern "C" fn(
        source: *const tandem_range,
        destination: *const tandem_range,
        bytes: usize,
    ) -> tandem_status,
    /// Computes `right = left op right` on `count` elements. A user-defined function runs on the calling thread.
    pub reduce: unsafe extern "C" fn(
        group: *const tandem_group,
        op: *mut c_void,
        datatype: *mut c_void,
        left: *const c_void,
        right: *mut c_void,
        count: usize,
    ) -> tandem_status,

    /// Acquires a request from the common free list: `bytes` of uninitialized memory, at most `TANDEM_REQUEST_BYTES`,
    /// which you own until `return_request`.
    pub take_request:
        unsafe extern "C" fn(group: *const tandem_group, bytes: usize, request: *mut *mut c_void) -> tandem_status,
    /// As `take_request`, for a persistent request. Retains `layout` until the request is returned.
    pub take_persistent_request: unsafe extern "C" fn(
        group: *const tandem_group,
        bytes: usize,
        layout: *const tandem_layout,
        request: *mut *mut c_void,
    ) -> tandem_status,
    /// Releases a request of either kind to the free list.
    pub return_request: unsafe extern "C" fn(group: *const tandem_group, request: *mut c_void) -> tandem_status,

    /// Runs one progress iteration: the worker, tandem, the runtime and every progress callback.
    pub progress: unsafe extern "C" fn(group: *const tandem_group) -> tandem_status,
    /// Drives all progress until `done` returns true. `done` runs on the calling thread. Yields the core if the node is
    /// oversubscribed.
    pub wait: unsafe extern "C" fn(
        group: *const tandem_group,
        done: Option<unsafe extern "C" fn(argument: *mut c_void) -> bool>,
        argument: *mut c_void,
    ) -> tandem_status,
    /// Registers `function` to be called in every progress iteration, also inside MPI's waits. You keep ownership of
    /// `argument`.
    pub add_progress: unsafe extern "C" fn(
        group: *const tandem_group,
        function: tandem_progress_fn,
        argument: *mut c_void,
    ) -> tandem_status,
    /// Unregisters `function`. When this returns, no other thread is running it. The function may remove itself.
    pub remove_progress: unsafe extern "C" fn(
        group: *const tandem_group,
        function: tandem_progress_fn,
        argument: *mut c_void,
    ) -> tandem_status,

    /// As `tandem_set_stream`, for `pack`, `unpack`, `copy` and `reduce`, and for the runtime's or MPI's own calls.
    pub set_stream: unsafe extern "C" fn(stream: *mut c_void),
    /// As `tandem_unset_stream`.
    pub unset_stream: extern "C" fn(),

    /// Returns the context of the worker, for `ucp_mem_map`. tandem owns it.
    pub context: unsafe extern "C" fn(group: *const tandem_group, context: *mut *mut ucp_context) -> tandem_status,

    /// Starts a send of `count` elements on tandem's own transports, which on a node are faster than UCP's. `tag` is in
    /// a range that this group has reserved. Messages with one source and tag match in the order of their calls. The
    /// buffer is in use until the transfer is complete, and the datatype may be freed earlier.
    pub start_send: unsafe extern "C" fn(
        group: *const tandem_group,
        buffer: *const c_void,
        count: usize,
        datatype: *mut c_void,
        destination: u32,
        tag: u64,
        transfer: *mut *mut tandem_transfer,
    ) -> tandem_status,
    /// Starts a receive of at most `count` elements from `start_send`. There are no wildcards.
    pub start_receive: unsafe extern "C" fn(
        group: *const tandem_group,
        buffer: *mut c_void,
        count: usize,
        datatype: *mut c_void,
        source: u32,
        tag: u64,
        transfer: *mut *mut tandem_transfer,
    ) -> tandem_status,
    /// As `start_receive`, but stores `incoming op operand`, where possible as the data arrives. `operand` may be
    /// `buffer`. Both buffers, `op` and `datatype` are in use until `finish_transfer`, which runs a user-defined `op`.
    pub start_reducing_receive: unsafe extern "C" fn(
        group: *const tandem_group,
        op: *mut c_void,
        operand: *const c_void,
        buffer: *mut c_void,
        count: usize,
        datatype: *mut c_void,
        source: u32,
        tag: u64,
        transfer: *mut *mut tandem_transfer,
    ) -> tandem_status,
    /// Drives progress once if the transfer is incomplete. Returns true if `finish_transfer` would not wait.
    pub test_transfer: unsafe extern "C" fn(transfer: *mut tandem_transfer) -> bool,
    /// Completes a receive that has not matched, with its buffer unchanged. Has no effect on any other transfer.
    pub cancel_transfer: unsafe extern "C" fn(transfer: *mut tandem_transfer),
    /// Waits for the transfer, releases it and returns its result. Call it once for each transfer, on one thread.
    pub finish_transfer: unsafe extern "C" fn(transfer: *mut tandem_transfer) -> tandem_status,
}
