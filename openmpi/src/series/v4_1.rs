//! Open MPI 4.1, as built without debugging. It has no Sessions, partitioned calls or accelerator framework.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::{ptr, thread};

use tandem_common_ucx::{Error, Result, Scope};

use crate::abi::{
    self, CallTables, Class, CollFunctions, CommunicatorOffsets, ContextId, DatatypeLayout, FunctionPointer, IntCounts,
    Interface, MUTEX_BYTES, Object, Op, Pmix, ProcessName, ReductionArguments, Resolver, SUCCESS, Series,
    SupportedSeries, Symbols, ValueKind, define_symbols,
};
use crate::{coll, object_ref, osc, parameters, pmix, pml};

pub const SERIES: SupportedSeries = SupportedSeries { number: [4, 1], bind };

const BUILD_OPTIONS: &str = "without --enable-debug";
/// Marks an operation of the C++ bindings.
const OP_CXX: u32 = 0x4;
const ORTE_PROC_SINGLETON: u32 = 0x1;
const OPAL_BYTE_OBJECT: u8 = 20;

/// `ompi_communicator_t`.
#[repr(C)]
struct Communicator {
    object: Object,
    subscribers_lock_and_name: [usize; 21 + MUTEX_BYTES / 8],
    index: u32,
    rank: c_int,
    flags: u32,
    assertions_and_id_block: [u32; 3],
    local_group: *mut abi::Group,
    remote_group: *mut abi::Group,
    local_comm_to_fortran_index: [usize; 5],
    /// Only `pml/ob1` raises PERUSE events.
    peruse_handles: u64,
    error_handler: [usize; 2],
    pml_data: *mut c_void,
    remaining_fields: [usize; 2],
}

/// The first fields of `orte_proc_info_t`.
#[repr(C)]
struct ProcessInfo {
    /// An `opal_proc_t`.
    process: [usize; 9],
    name: ProcessName,
    daemons_and_parent: [usize; 6],
    job_rank_count: u32,
    job_sizes: [u32; 3],
    hostname: *const c_char,
    aliases: usize,
    pid: c_int,
    process_type: u32,
    port_and_restart_count: [u32; 2],
    node_rank: u16,
    local_rank: u16,
    node_peer_count: u32,
}

/// `mca_pml_base_module_t`.
#[repr(C)]
struct PmlModule {
    setup_functions: abi::PmlSetupFunctions,
    message_functions: abi::PmlMessageFunctions,
    ft_event: FunctionPointer,
    limits: abi::PmlLimits,
    flags: c_int,
}

static mut PML_MODULE: PmlModule = PmlModule {
    setup_functions: pml::SETUP_FUNCTIONS,
    message_functions: pml::MESSAGE_FUNCTIONS,
    ft_event: FunctionPointer::EMPTY,
    limits: pml::LIMITS,
    flags: 0,
};

/// `mca_coll_base_module_t`.
#[repr(C)]
struct CollModule {
    object: Object,
    functions: CollFunctions,
    ft_event_and_disable: [FunctionPointer; 2],
    reduce_local: FunctionPointer,
    base_data: FunctionPointer,
}

/// `opal_value_t`.
#[repr(C)]
struct Value {
    list_item: [usize; 5],
    key: *const c_char,
    kind: u8,
    /// For a byte object, its 32-bit length and then its address.
    data: [usize; 10],
}

/// The first fields of `opal_pmix_base_module_t`. Open MPI may embed a PMIx whose own symbols are renamed, and under
/// Slurm's PMI-2 has none.
#[repr(C)]
struct PmixModule {
    legacy_get_to_abort: [usize; 5],
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*mut c_void, c_int) -> c_int,
    fence_nb: usize,
    put: unsafe extern "C" fn(c_int, *mut Value) -> c_int,
    get: unsafe extern "C" fn(*const ProcessName, *const c_char, *mut c_void, *mut *mut Value) -> c_int,
}

const _: () = {
    assert!(size_of::<Communicator>() == 312 + MUTEX_BYTES && offset_of!(Communicator, index) == 184 + MUTEX_BYTES);
    assert!(offset_of!(ProcessInfo, node_peer_count) == 180 && offset_of!(PmixModule, get) == 72);
    assert!(size_of::<PmlModule>() == 184 && size_of::<CollModule>() == 584 && size_of::<Value>() == 136);
};

define_symbols! {
    #[derive(Clone, Copy)]
    struct OpenMpi4;
    fn opal_info_get(*mut c_void, *const c_char, c_int, *mut u8, *mut c_int) -> c_int;
    fn opal_strerror(c_int) -> *const c_char;
    static opal_pmix: PmixModule;
    static opal_proc_t_class: Class;
    static opal_value_t_class: Class;
    static orte_process_info: ProcessInfo;
    static ompi_mpi_thread_multiple: AtomicBool;
    static ompi_mpi_yield_when_idle: bool;
}

fn bind(resolver: &Resolver, shared: &Symbols) -> Result<Interface> {
    resolver.check_shared_sizes(shared, BUILD_OPTIONS)?;
    resolver.check_size(shared.mca_coll_base_module_t_class, &[size_of::<CollModule>()], BUILD_OPTIONS)?;
    resolver.check_size(shared.ompi_communicator_t_class, &[size_of::<Communicator>()], BUILD_OPTIONS)?;
    let symbols = OpenMpi4::resolve(resolver)?;
    resolver.check_size(symbols.opal_proc_t_class, &[offset_of!(ProcessInfo, name)], BUILD_OPTIONS)?;
    resolver.check_size(symbols.opal_value_t_class, &[size_of::<Value>()], BUILD_OPTIONS)?;
    let coll_module = CollModule {
        object: Object::new(shared.mca_coll_base_module_t_class),
        functions: coll::list_functions::<IntCounts>(),
        ft_event_and_disable: [FunctionPointer::EMPTY; 2],
        reduce_local: FunctionPointer(coll::reduce_local::<IntCounts> as _),
        base_data: FunctionPointer::EMPTY,
    };
    let coll_module = Box::into_raw(Box::new(coll_module));
    Ok(Interface {
        series: Box::new(symbols),
        pmix: Box::new(symbols),
        pml_version: [2, 0, 0],
        coll_version: [2, 0, 0],
        osc_version: [3, 0, 0],
        pml_module: (&raw const PML_MODULE).cast(),
        coll_module: coll_module.cast(),
        // SAFETY: only the addresses of fields of live modules are computed.
        call_tables: unsafe {
            CallTables {
                pml: &raw mut PML_MODULE.message_functions,
                coll: &raw mut (*coll_module).functions,
                osc: Box::into_raw(Box::new(osc::list_functions::<IntCounts>())),
            }
        },
        install_profile: crate::profile::install::<IntCounts>,
        required_coll_component: None,
        part_framework: None,
        accelerator: None,
        // For `REQUEST_COLL` it calls that of `MPI_COMM_WORLD`.
        failed_collective_kind: abi::REQUEST_PML,
        communicator: CommunicatorOffsets {
            pml_data: offset_of!(Communicator, pml_data),
            flags: offset_of!(Communicator, flags),
            rank: offset_of!(Communicator, rank),
            local_group: offset_of!(Communicator, local_group),
            remote_group: offset_of!(Communicator, remote_group),
            unused_field: offset_of!(Communicator, peruse_handles),
        },
        datatype: DatatypeLayout { predefined_flag: 0x200, basic_id_offset: 18 },
        // `opal_uses_threads` is also set at `MPI_THREAD_FUNNELED` and `MPI_THREAD_SERIALIZED`.
        is_thread_multiple: symbols.ompi_mpi_thread_multiple,
        // The progress loop's own flag is set only at the end of `MPI_Init`.
        yields_when_idle: symbols.ompi_mpi_yield_when_idle,
    })
}

impl Series for OpenMpi4 {
    fn get_process_info(&self) -> abi::ProcessInfo {
        // SAFETY: the pointer is to a static of Open MPI, filled in before components open.
        let ProcessInfo { name, hostname, node_peer_count, local_rank, job_rank_count, process_type, .. } =
            *unsafe { &*self.orte_process_info };
        let is_singleton = process_type & ORTE_PROC_SINGLETON != 0;
        abi::ProcessInfo { name, hostname, node_peer_count, local_rank, job_rank_count, is_singleton }
    }

    fn is_oversubscribed(&self) -> bool {
        // SAFETY: Open MPI registers this parameter as a bool.
        unsafe { parameters::get_value(c"mpi_oversubscribe") }.unwrap_or(false)
    }

    /// A communicator has no epoch, so a message that was never received could match on the next one with its index.
    /// All members have created the same number of communicators with this index and these members, so that count is used.
    unsafe fn get_context_id(&self, communicator: *mut abi::Communicator, hash_members: &dyn Fn() -> u64) -> ContextId {
        static CREATION_COUNTS: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());
        // SAFETY: the caller guarantees the communicator.
        let index = unsafe { (*communicator.cast::<Communicator>()).index };
        let key = hash_members().wrapping_add(index.into());
        let mut counts = CREATION_COUNTS.lock().unwrap();
        ContextId::Index {
            index,
            epoch: *counts.entry(key).and_modify(|count| *count = count.wrapping_add(1)).or_default(),
        }
    }

    /// Open MPI 4.1 does not know this hint. A value that is not a power of two is ignored.
    unsafe fn read_window_alignment(&self, info: *mut c_void) -> usize {
        let (key, mut text, mut is_found) = (c"mpi_minimum_memory_alignment", [0; 32], 0);
        // SAFETY: the caller guarantees `info`, and the length excludes the terminator.
        unsafe { (self.opal_info_get)(info, key.as_ptr(), text.len() as c_int - 1, text.as_mut_ptr(), &mut is_found) };
        let parse = || CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.trim().parse::<usize>().ok();
        parse().filter(|alignment| alignment.is_power_of_two()).unwrap_or(1)
    }

    unsafe fn try_apply_operator(
        &self,
        op: *mut Op,
        (left, right, mut count, mut datatype): ReductionArguments,
    ) -> bool {
        type Intercept = unsafe extern "C" fn(*const u8, *mut u8, *mut c_int, *mut *mut abi::Datatype, *mut c_void);
        // SAFETY: with this flag, the union has the user's function and then the binding's function that calls it.
        unsafe {
            let is_cxx = (*op).flags & OP_CXX != 0;
            if is_cxx {
                let functions = (&raw const (*op).functions).cast::<*mut c_void>();
                (*functions.add(1).cast::<Intercept>())(left, right, &mut count, &mut datatype, *functions);
            }
            is_cxx
        }
    }
}

impl OpenMpi4 {
    fn get_pmix_module(&self) -> &PmixModule {
        // SAFETY: the pointer is to a static of Open MPI, filled in before components open.
        unsafe { &*self.opal_pmix }
    }

    fn check_status(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: Open MPI returns a string for any status.
        let text = unsafe { CStr::from_ptr((self.opal_strerror)(status)) };
        Err(Error::Native { call, status: text.to_string_lossy().into() })
    }
}

impl Pmix for OpenMpi4 {
    fn put(&self, key: &CStr, scope: Option<Scope>, bytes: &[u8]) -> Result<()> {
        let mut value = Value { list_item: [0; _], key: key.as_ptr(), kind: OPAL_BYTE_OBJECT, data: [0; _] };
        value.data[..2].copy_from_slice(&[bytes.len(), bytes.as_ptr().expose_provenance()]);
        // SAFETY: Open MPI copies the key and the bytes, and does not use the list item.
        let status = unsafe { (self.get_pmix_module().put)(pmix::encode_scope(scope).into(), &mut value) };
        self.check_status("opal_pmix.put", status)
    }

    fn get(&self, name: ProcessName, key: &CStr, kind: ValueKind) -> Result<Vec<u8>> {
        let mut value = ptr::null_mut();
        // SAFETY: the list of options may be null, and on success the caller owns the only reference to the value.
        unsafe {
            let status = (self.get_pmix_module().get)(&name, key.as_ptr(), ptr::null_mut(), &mut value);
            self.check_status("opal_pmix.get", status)?;
            let Value { kind: actual_kind, data: [first, second, ..], .. } = *value;
            let stored = (actual_kind.into(), first, (second, first as u32 as usize));
            let result = pmix::copy_value(key, kind, OPAL_BYTE_OBJECT.into(), stored);
            object_ref::destroy(value.cast());
            result
        }
    }

    fn commit(&self) -> Result<()> {
        // SAFETY: the function takes no arguments, and the module is initialized.
        self.check_status("opal_pmix.commit", unsafe { (self.get_pmix_module().commit)() })
    }

    /// Runs the blocking fence on a thread, because the modules for PMI-1 and PMI-2 have no nonblocking one.
    fn fence(&self, wait: &mut dyn FnMut(&dyn Fn() -> bool)) {
        let fence = self.get_pmix_module().fence;
        // SAFETY: a null process list means the whole job.
        if let Ok(thread) = thread::Builder::new().spawn(move || unsafe { fence(ptr::null_mut(), 0) }) {
            wait(&|| thread.is_finished());
            _ = thread.join();
        }
    }
}
