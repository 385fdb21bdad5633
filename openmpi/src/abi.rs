//! The internal structures and constants of Open MPI that all supported series share. Not every installation ships
//! headers for them, so their sizes are checked at load time.

mod interface;
mod operator;
mod resolver;
mod symbols;

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicUsize};

pub use interface::*;
pub use operator::*;
pub use resolver::*;
pub use symbols::*;

pub const MCA_VERSION: [c_int; 3] = [2, 1, 0];

pub const SUCCESS: c_int = 0;
pub const OPAL_ERR_NOT_AVAILABLE: c_int = -16;
pub const ANY: c_int = -1;
pub const PROC_NULL: c_int = -2;
pub const ROOT: c_int = -4;
pub const UNDEFINED: c_int = -32766;
pub const IN_PLACE: *const u8 = std::ptr::without_provenance(1);

pub type Destructor = Option<unsafe extern "C" fn(*mut Object)>;

/// `opal_class_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Class {
    pub name: *const c_char,
    pub parent: *const Class,
    pub construct: Destructor,
    pub destruct: Destructor,
    pub initialized: c_int,
    pub depth: c_int,
    pub constructors: *const Destructor,
    pub destructors: *const Destructor,
    pub size: usize,
}

/// `opal_object_t`.
#[repr(C)]
pub struct Object {
    pub class: *const Class,
    pub references: AtomicI32,
}

impl Object {
    /// Returns an object with one reference.
    pub fn new(class: *const Class) -> Self {
        Self { class, references: AtomicI32::new(1) }
    }
}

/// `opal_process_name_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct ProcessName {
    pub job: u32,
    pub rank: u32,
}

impl ProcessName {
    /// # Safety
    /// `entry` is an element of [`Group::processes`] of a live group.
    #[inline]
    pub unsafe fn from_group_entry(entry: usize) -> Self {
        if entry & 1 == 0 {
            // SAFETY: the group holds a reference to the process.
            return unsafe { (*std::ptr::with_exposed_provenance::<Process>(entry)).name };
        }
        let (family, local_job) = (entry as u32 & 0xffff_0000, (entry as u32 & 0xffff) >> 1);
        Self { job: family | local_job, rank: (entry >> 32) as u32 }
    }
}

/// The first fields of `ompi_proc_t`.
#[repr(C)]
pub struct Process {
    list_item: [usize; 5],
    pub name: ProcessName,
}

/// The first fields of `ompi_group_t`.
#[repr(C)]
pub struct Group {
    pub object: Object,
    pub size: c_int,
    my_rank: c_int,
    fortran_index: c_int,
    /// Each entry is a pointer to a [`Process`], or with the low bit set an encoded name. Null in a sparse group.
    pub processes: *const AtomicUsize,
    flags: u32,
    /// The group from which a sparse group selects its ranks.
    pub parent: *mut Group,
}

pub const COMM_INTER: u32 = 0x1;
/// `OMPI_COMM_ISFREED | OMPI_COMM_INVALID`.
pub const COMM_UNUSABLE: u32 = 0x30;
/// 40 on x86-64 and 48 on aarch64.
pub const MUTEX_BYTES: usize = size_of::<libc::pthread_mutex_t>();

/// The first field of `ompi_communicator_t`. [`CommunicatorOffsets`] locates the others.
#[repr(C)]
pub struct Communicator {
    object: Object,
}

/// `ompi_comm_cid_context_t`: the state of agreeing on a new communicator's id, or of activating the communicator.
/// The fields are atomic because another thread may be initializing them.
#[repr(C)]
pub struct CidContext {
    object: Object,
    pub new_communicator: AtomicPtr<Communicator>,
    /// Null except for an activation.
    pub activated_handle: AtomicPtr<c_void>,
    pub parent: AtomicPtr<Communicator>,
    bridge: AtomicPtr<Communicator>,
    pub allreduce_function: AtomicPtr<c_void>,
    buffers_and_rest: [AtomicUsize; 8],
}

/// `mca_base_framework_t`.
pub type Framework = c_void;

/// `dt_type_desc_t`.
#[repr(C)]
pub struct Description {
    capacity: usize,
    pub used: usize,
    pub entries: *const Entry,
}

pub const ENTRY_LOOP: u16 = 0;
pub const ENTRY_END_LOOP: u16 = 1;
/// `OPAL_DATATYPE_UINT1`.
pub const ENTRY_BYTE: u16 = 9;
/// Entries of this kind and above are blocks of a basic type.
pub const FIRST_BASIC_TYPE_ID: usize = 4;

/// `dt_elem_desc_t`. For a loop, the low 32 bits of `block_len` are its iteration count.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    pub flags: u16,
    pub kind: u16,
    pub count: u32,
    pub block_len: usize,
    /// The stride, if the entry is a block.
    pub extent: isize,
    /// The stride, if the entry is a loop.
    pub displacement: isize,
}

pub const DATATYPE_NO_GAPS: u16 = 0x20;
pub const DATATYPE_COMMITTED: u16 = 0x4;
/// `OPAL_DATATYPE_FLAG_UNAVAILABLE | OPAL_DATATYPE_FLAG_OVERLAP`.
pub const DATATYPE_UNUSABLE: u16 = 0x9;

/// `ompi_datatype_t`.
#[repr(C)]
pub struct Datatype {
    pub object: Object,
    pub flags: u16,
    /// Contains the basic id instead, in a series with only 16 bits of flags.
    high_flags: u16,
    basic_types_used: u32,
    pub size: usize,
    true_bounds: [isize; 2],
    pub lower_bound: isize,
    pub upper_bound: isize,
    counts_and_alignment: [usize; 2],
    pub basic_name: [c_char; 64],
    pub description: Description,
    pub optimized: Description,
    basic_counts: usize,
    pub id: i32,
    pub fortran_index: i32,
    attributes: usize,
    /// The arguments of its constructor. Null for a named type.
    pub arguments: *const c_void,
    packed_description: usize,
    pub pml_data: u64,
    name: [c_char; 64],
}

pub const OP_INTRINSIC: u32 = 0x1;
pub const OP_FORTRAN: u32 = 0x2;
pub const OP_JAVA: u32 = 0x8;
pub const OP_COMMUTES: u32 = 0x40;

/// The first fields of `ompi_op_t`.
#[repr(C)]
pub struct Op {
    pub object: Object,
    name: [c_char; 64],
    pub kind: u32,
    pub flags: u32,
    pub fortran_index: c_int,
    /// The start of a union: a user's function, or a table of functions and then one of their modules.
    pub functions: [*mut c_void; 0],
}

/// `ompi_status_public_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub bytes: usize,
}

pub const REQUEST_PML: c_int = 0;
pub const REQUEST_WIN: c_int = 3;
pub const REQUEST_COLL: c_int = 4;
pub const REQUEST_PART: c_int = 8;
pub const REQUEST_INVALID: c_int = 0;
pub const REQUEST_INACTIVE: c_int = 1;
pub const REQUEST_ACTIVE: c_int = 2;
pub const REQUEST_PENDING: *mut WaitSync = std::ptr::null_mut();
pub const REQUEST_COMPLETED: *mut WaitSync = std::ptr::without_provenance_mut(1);

pub type StartFn = unsafe extern "C" fn(usize, *mut *mut Request) -> c_int;

/// The fields of `opal_free_list_item_t` after its [`Object`]. Only Open MPI's free lists use them.
pub type FreeListItem = [usize; 5];

/// `ompi_request_t`.
#[repr(C)]
pub struct Request {
    pub object: Object,
    pub free_list_item: FreeListItem,
    pub kind: c_int,
    pub status: Status,
    /// `REQUEST_PENDING`, `REQUEST_COMPLETED`, or the object on which a thread waits.
    pub complete: AtomicPtr<WaitSync>,
    pub state: c_int,
    pub persistent: bool,
    pub fortran_index: c_int,
    pub start: Option<StartFn>,
    pub free: unsafe extern "C" fn(*mut *mut Request) -> c_int,
    pub cancel: unsafe extern "C" fn(*mut Request, c_int) -> c_int,
    pub on_complete: Option<unsafe extern "C" fn(*mut Request) -> c_int>,
    pub on_complete_data: *mut c_void,
    pub communicator: *mut Communicator,
}

/// `ompi_request_fns_t`, up to the last function that tandem replaces.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RequestFunctions {
    pub test: unsafe extern "C" fn(*mut *mut Request, *mut c_int, *mut Status) -> c_int,
    test_any: usize,
    pub test_all: unsafe extern "C" fn(usize, *mut *mut Request, *mut c_int, *mut Status) -> c_int,
    test_some: usize,
    pub wait: unsafe extern "C" fn(*mut *mut Request, *mut Status) -> c_int,
    pub wait_any: unsafe extern "C" fn(usize, *mut *mut Request, *mut c_int, *mut Status) -> c_int,
    pub wait_all: unsafe extern "C" fn(usize, *mut *mut Request, *mut Status) -> c_int,
}

/// All of `ompi_request_fns_t`: the four tests and then the four waits.
pub type RequestFunctionArray = [FunctionPointer; 8];

/// The fields of `ompi_coll_base_nbc_request_t` after its [`Request`]. Open MPI's bindings store references here, and
/// read the first five.
pub type CollectiveFields = [usize; 12];

/// `ompi_wait_sync_t`.
#[repr(C)]
pub struct WaitSync {
    pub count: AtomicI32,
    pub status: AtomicI32,
    pub condition: libc::pthread_cond_t,
    pub lock: libc::pthread_mutex_t,
    list_links: [usize; 2],
    pub signaling: AtomicBool,
}

/// `ompi_message_t`.
#[repr(C)]
pub struct Message {
    pub free_list_item: [usize; 7],
    pub fortran_index: c_int,
    pub communicator: *mut Communicator,
    pub pml_data: *mut c_void,
    pub source: c_int,
    pub bytes: usize,
}

type ComponentCallback = Option<unsafe extern "C" fn() -> c_int>;

/// `mca_base_component_data_t` preceded by `mca_base_component_t`.
#[repr(C)]
pub struct Component {
    pub mca_version: [c_int; 3],
    pub project: [u8; 16],
    pub project_version: [c_int; 3],
    pub framework: [u8; 32],
    pub framework_version: [c_int; 3],
    pub name: [u8; 64],
    pub version: [c_int; 3],
    pub open: ComponentCallback,
    pub close: ComponentCallback,
    pub query: ComponentCallback,
    pub register: ComponentCallback,
    pub flags_and_reserved: [u32; 8],
    pub metadata: [u32; 9],
}

/// `mca_pml_base_component_t`.
#[repr(C)]
pub struct PmlComponent {
    pub(crate) base: Component,
    pub(crate) init: unsafe extern "C" fn(*mut c_int, bool, bool) -> *const c_void,
    pub(crate) finalize: ComponentCallback,
}

/// `mca_part_base_component_t`.
pub type PartComponent = PmlComponent;

/// `mca_part_base_module_t`: the functions for progress, `MPI_Precv_init`, `MPI_Psend_init`, starting, `MPI_Pready` and
/// `MPI_Parrived`.
pub type PartModule = [FunctionPointer; 6];

/// `ompi_osc_base_component_t`.
#[repr(C)]
pub struct OscComponent {
    pub(crate) base: Component,
    pub(crate) init: extern "C" fn(bool, bool) -> c_int,
    /// Has the arguments of `select`, except the last.
    pub(crate) query: extern "C" fn() -> c_int,
    pub(crate) select: SelectWindow,
    pub(crate) finalize: extern "C" fn() -> c_int,
}

/// The arguments are the window, its base, size and displacement unit, the communicator, info, flavor and memory model.
type SelectWindow = unsafe extern "C" fn(
    *mut Window,
    *mut *mut u8,
    usize,
    c_int,
    *mut Communicator,
    *mut c_void,
    c_int,
    *mut c_int,
) -> c_int;

/// `ompi_osc_base_module_t`.
pub type OscModule = [FunctionPointer; 29];

pub const FLAVOR_CREATE: c_int = 1;
pub const FLAVOR_ALLOCATE: c_int = 2;
pub const FLAVOR_DYNAMIC: c_int = 3;
pub const MODEL_UNIFIED: c_int = 0;
pub const MODE_NOCHECK: c_int = 1;
pub const MODE_NOSUCCEED: c_int = 16;
pub const LOCK_EXCLUSIVE: c_int = 1;

/// `ompi_win_t`.
#[repr(C)]
pub struct Window {
    object: Object,
    subscribers_to_error_handler: [usize; 27 + MUTEX_BYTES / 8],
    pub module: *mut OscModule,
    accumulate_order: i32,
}

/// `mca_coll_base_component_t`.
#[repr(C)]
pub struct CollComponent {
    pub(crate) base: Component,
    pub(crate) init_query: unsafe extern "C" fn(bool, bool) -> c_int,
    pub(crate) comm_query: unsafe extern "C" fn(*mut Communicator, *mut c_int) -> *mut Object,
}

/// A function of any signature in one of Open MPI's tables.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct FunctionPointer(pub *const ());

// SAFETY: the pointer is null or a function address, and is never written through.
unsafe impl Sync for FunctionPointer {}

impl FunctionPointer {
    pub const EMPTY: Self = Self(std::ptr::null());
}

pub const SEND_SYNCHRONOUS: c_int = 0;
pub const SEND_BUFFERED: c_int = 2;

/// The functions of `mca_pml_base_module_t` from `pml_add_procs` to `pml_del_comm`.
pub type PmlSetupFunctions = [FunctionPointer; 6];
/// Those from `pml_irecv_init` to `pml_dump`.
pub type PmlMessageFunctions = [FunctionPointer; 14];

#[repr(C)]
pub struct PmlLimits {
    pub max_context: u32,
    pub max_tag: c_int,
}

/// The first functions of `mca_coll_base_module_t`.
#[repr(C)]
pub struct CollFunctions {
    pub enable: FunctionPointer,
    /// Blocking, nonblocking and persistent.
    pub collectives: [[FunctionPointer; 17]; 3],
    pub neighborhood: [[FunctionPointer; 5]; 3],
}

/// `check_addr`, the first member of `opal_accelerator`. It returns 1 for device memory, 0 for host
/// memory, and a negative value on error.
pub type CheckAddress = unsafe extern "C" fn(*const u8, *mut c_int, *mut u64) -> c_int;

pub const UNIFIED_MEMORY: u64 = 1;

/// The value of `ompi_mpi_state` during `MPI_Init`.
pub const INITIALIZING: i32 = 1;
/// The value of `ompi_mpi_state` while `MPI_Finalize` waits for the job, after the program's last callbacks.
pub const FINALIZING: i32 = 4;
/// `OPAL_MEMORY_FREE_SUPPORT | OPAL_MEMORY_MUNMAP_SUPPORT`.
pub const MEMORY_RELEASE_SUPPORT: i32 = 0x3;

/// The constants of `mca_base_var.h` and `mca_base_pvar.h`.
pub mod variable {
    use std::ffi::c_int;

    pub const TYPE_STRING: c_int = 5;
    pub const LEVEL_USER_BASIC: c_int = 0;
    pub const SCOPE_READONLY: c_int = 1;
    pub const SOURCE_SET: c_int = 4;
    pub const TYPE_INT: c_int = 0;
    pub const LEVEL_TUNER_BASIC: c_int = 3;
    pub const CLASS_LEVEL: c_int = 1;
    pub const CLASS_COUNTER: c_int = 6;
    pub const TYPE_UNSIGNED_LONG_LONG: c_int = 3;
    pub const BIND_NO_OBJECT: c_int = 0;
    pub const READONLY_AND_CONTINUOUS: c_int = 0x180;
}

/// `mca_base_get_value_fn_t`. The arguments are the variable, the output address and the bound object.
pub type ReadVariable = unsafe extern "C" fn(*const c_void, *mut u64, *mut c_void) -> c_int;

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Datatype>() == 304 && size_of::<Entry>() == 32 && offset_of!(Op, functions) == 96);
    assert!(size_of::<Request>() == 160 && size_of::<Message>() == 96);
    assert!(offset_of!(PmlComponent, init) == 264);
};
