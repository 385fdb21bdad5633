//! What a release series of Open MPI must define. `series/` has one implementation for each.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::AtomicBool;

use tandem_common_ucx::{Result, Scope};

use super::{
    CheckAddress, CollFunctions, Communicator, Component, Datatype, Object, Op, OscModule, PmlMessageFunctions,
    ProcessName, Resolver, Symbols,
};

pub struct SupportedSeries {
    /// The major and minor version.
    pub number: [u32; 2],
    /// Resolves the series' own symbols, and checks its layouts.
    pub bind: fn(&Resolver, &Symbols) -> Result<Interface>,
}

/// The values that differ between series. They are fields, so that a fast path reads them without a call.
pub struct Interface {
    pub series: Box<dyn Series>,
    pub pmix: Box<dyn Pmix>,
    pub pml_version: [c_int; 3],
    pub coll_version: [c_int; 3],
    pub osc_version: [c_int; 3],
    /// tandem's `mca_pml_base_module_t`, which is never freed.
    pub pml_module: *const c_void,
    /// tandem's `mca_coll_base_module_t`. Open MPI counts references to it, but the initial one is never released.
    pub coll_module: *mut Object,
    pub call_tables: CallTables,
    /// Wraps the entries of those tables, with this series' types of counts.
    pub install_profile: unsafe fn(&CallTables),
    /// A stock coll component without which Open MPI rejects every communicator.
    pub required_coll_component: Option<&'static str>,
    /// The version of the part framework, and the array of the components that it considers.
    pub part_framework: Option<([c_int; 3], *mut c_void)>,
    pub accelerator: Option<AcceleratorFramework>,
    /// The kind of request for which Open MPI calls the error handler of a collective's communicator.
    pub failed_collective_kind: c_int,
    pub communicator: CommunicatorOffsets,
    pub datatype: DatatypeLayout,
    /// Whether several threads may be in Open MPI at once.
    pub is_thread_multiple: *const AtomicBool,
    /// Has its final value when Open MPI adds the first communicator.
    pub yields_when_idle: *const bool,
}

/// The tables that the program's calls pass through. They change only while tandem's PML is initialized.
pub struct CallTables {
    pub pml: *mut PmlMessageFunctions,
    pub coll: *mut CollFunctions,
    /// Each window gets a copy.
    pub osc: *mut OscModule,
}

/// The byte offsets of fields in `ompi_communicator_t`.
pub struct CommunicatorOffsets {
    pub pml_data: usize,
    pub flags: usize,
    pub rank: usize,
    pub local_group: usize,
    pub remote_group: usize,
    /// A field of 8 bytes that Open MPI does not use after the constructor, if tandem is the PML.
    pub unused_field: usize,
}

#[derive(Clone, Copy)]
pub struct DatatypeLayout {
    /// `OMPI_DATATYPE_FLAG_PREDEFINED`.
    pub predefined_flag: u32,
    /// The byte offset of `opal_datatype_t`'s `id`.
    pub basic_id_offset: usize,
}

impl DatatypeLayout {
    #[inline(always)]
    pub fn is_predefined(&self, datatype: &Datatype) -> bool {
        (u32::from(datatype.flags) | u32::from(datatype.high_flags) << 16) & self.predefined_flag != 0
    }

    #[inline(always)]
    pub fn get_basic_id(&self, datatype: &Datatype) -> usize {
        // SAFETY: the series guarantees that the offset is that of a 16-bit field.
        unsafe { std::ptr::from_ref(datatype).byte_add(self.basic_id_offset).cast::<u16>().read() }.into()
    }
}

#[derive(Clone, Copy)]
pub struct AcceleratorFramework {
    pub module: *const CheckAddress,
    pub selected_component: *const Component,
}

/// What identifies a communicator on all of its ranks.
pub enum ContextId {
    Index {
        index: u32,
        epoch: u32,
    },
    /// With Sessions the index is local.
    Extended {
        base: u64,
        sub: u64,
    },
}

#[derive(Clone, Copy)]
pub struct ProcessInfo {
    pub name: ProcessName,
    pub hostname: *const std::ffi::c_char,
    pub node_peer_count: u32,
    pub local_rank: u16,
    pub job_rank_count: u32,
    pub is_singleton: bool,
}

/// The arguments of a user-defined reduction: both buffers, the count and the datatype.
pub type ReductionArguments = (*const u8, *mut u8, c_int, *mut Datatype);

/// The behavior that differs between series. A default is that of a series without the feature.
pub trait Series {
    fn get_process_info(&self) -> ProcessInfo;

    /// Whether the launcher has placed more ranks on this node than it has slots.
    fn is_oversubscribed(&self) -> bool;

    /// Called once for each communicator. `hash_members` returns a hash of the set of its processes.
    ///
    /// # Safety
    /// `communicator` is live, and has been given its id.
    unsafe fn get_context_id(&self, communicator: *mut Communicator, hash_members: &dyn Fn() -> u64) -> ContextId;

    /// The number of Sessions that are open. The world counts as one.
    fn count_instances(&self) -> i32 {
        1
    }

    fn is_fault_tolerance_enabled(&self) -> bool {
        false
    }

    /// Starts the BTLs for `osc/rdma`, where Open MPI leaves that to the PML.
    ///
    /// # Safety
    /// Open MPI is initializing the PML, and passed these arguments.
    unsafe fn start_stock_transports(&self, _progress_threads: bool, _threads: bool) {}

    /// Returns the alignment that `info` requests for a window's memory.
    ///
    /// # Safety
    /// `info` is live.
    unsafe fn read_window_alignment(&self, info: *mut c_void) -> usize;

    /// Calls a user-defined operation whose calling convention only this series has. Returns false for any other.
    ///
    /// # Safety
    /// The handles are live, and both buffers contain that many elements.
    unsafe fn try_apply_operator(&self, _op: *mut Op, _arguments: ReductionArguments) -> bool {
        false
    }

    /// Returns `len` bytes of the buffer that is attached for buffered sends, or null.
    ///
    /// # Safety
    /// The communicator is live.
    unsafe fn allocate_buffered(&self, symbols: &Symbols, _communicator: *mut Communicator, len: usize) -> *mut u8 {
        // SAFETY: the function accepts any length.
        unsafe { (symbols.mca_pml_base_bsend_request_alloc_buf)(len) }
    }

    /// # Safety
    /// `space` came from [`Self::allocate_buffered`], and is not used again.
    unsafe fn release_buffered(&self, symbols: &Symbols, space: *mut u8) {
        // SAFETY: the caller guarantees `space`.
        unsafe { (symbols.mca_pml_base_bsend_request_free)(space) };
    }
}

#[derive(Clone, Copy, Debug)]
pub enum ValueKind {
    Bytes,
    Text,
    /// 32 bits, in native byte order.
    Integer,
}

/// The launcher's key-value store.
pub trait Pmix {
    /// Without a `scope`, all ranks can read the value.
    fn put(&self, key: &CStr, scope: Option<Scope>, bytes: &[u8]) -> Result<()>;

    fn get(&self, name: ProcessName, key: &CStr, kind: ValueKind) -> Result<Vec<u8>>;

    fn commit(&self) -> Result<()>;

    /// Calls `wait`, whose argument returns whether all ranks of the job have called this function. Skips it on an error.
    fn fence(&self, wait: &mut dyn FnMut(&dyn Fn() -> bool));

    /// Called when Open MPI finalizes although the process may initialize it again.
    fn keep_connection_until_exit(&self) {}
}

/// The types of the integer arguments that Open MPI passes to coll and osc modules.
pub trait CallTypes: 'static {
    type Count: Integer;
    type Counts: IntegerArray;
    type Displacements: IntegerArray;
    /// Those of `MPI_Neighbor_alltoallw`.
    type NeighborDisplacements: IntegerArray;
    type DisplacementUnit: From<c_int>;
}

/// Every count is an `int`, as before MPI 4.0.
pub struct IntCounts;

impl CallTypes for IntCounts {
    type Count = c_int;
    type Counts = *const c_int;
    type Displacements = *const c_int;
    type NeighborDisplacements = *const isize;
    type DisplacementUnit = c_int;
}

pub trait Integer: Copy {
    fn to_isize(self) -> isize;

    #[inline(always)]
    fn to_usize(self) -> usize {
        self.to_isize() as usize
    }
}

impl Integer for c_int {
    #[inline(always)]
    fn to_isize(self) -> isize {
        self as isize
    }
}

impl Integer for isize {
    #[inline(always)]
    fn to_isize(self) -> isize {
        self
    }
}

pub trait IntegerArray: Copy {
    /// # Safety
    /// The array has an element at `index`.
    unsafe fn get(self, index: usize) -> isize;
}

impl<T: Integer> IntegerArray for *const T {
    #[inline(always)]
    unsafe fn get(self, index: usize) -> isize {
        // SAFETY: the caller guarantees the element.
        unsafe { *self.add(index) }.to_isize()
    }
}
