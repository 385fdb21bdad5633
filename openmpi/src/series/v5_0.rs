//! Open MPI 5.0, as built with fault tolerance and without debugging.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::Result;

use crate::abi::{
    self, AcceleratorFramework, CallTables, CollFunctions, CommunicatorOffsets, ContextId, DatatypeLayout,
    FunctionPointer, IntCounts, Interface, MUTEX_BYTES, Object, ProcessName, Resolver, Series, SupportedSeries,
    Symbols, define_symbols,
};
use crate::pmix::client::{PmixClient, PmixProcess};
use crate::{coll, osc, pml};

pub const SERIES: SupportedSeries = SupportedSeries { number: [5, 0], bind };

const BUILD_OPTIONS: &str = "with fault tolerance (the default) and without --enable-debug";
/// The sizes before and since 5.0.7. In both, [`CommunicatorTail`] is at the end of the structure.
const COMMUNICATOR_SIZES: [usize; 2] = [328 + MUTEX_BYTES, 344 + MUTEX_BYTES];
/// The sizes before and since 5.0.10, which adds a field at the end.
const COLL_MODULE_SIZES: [usize; 2] = [592, 600];
const COMM_GLOBAL_INDEX: u32 = 0x1_0000;
const PML_SUPPORTS_EXTENDED_CONTEXTS: c_int = 0x2;

/// The first fields of `ompi_communicator_t`.
#[repr(C)]
struct Communicator {
    object: Object,
    subscribers_lock_and_name: [usize; 14 + MUTEX_BYTES / 8],
    context_base: u64,
    context_sub: u64,
    context_block: [u64; 4],
    index: u32,
    rank: c_int,
    flags: u32,
    assertions: u32,
    epoch: u32,
}

/// The last fields of `ompi_communicator_t`.
#[repr(C)]
struct CommunicatorTail {
    local_group: *mut abi::Group,
    remote_group: *mut abi::Group,
    local_comm_to_error_handler: [usize; 6],
    pml_data: *mut c_void,
    /// Belongs to the MTL, and tandem's PML has none.
    mtl_data: u64,
    remaining_fields: [usize; 5],
}

/// The first fields of `opal_process_info_t`.
#[repr(C)]
struct ProcessInfo {
    name: ProcessName,
    pmix_name: PmixProcess,
    native_launch: bool,
    hostname: *const c_char,
    session_directories: [usize; 3],
    node_peer_count: u32,
    local_rank: u16,
    node_and_numa_ranks: [u16; 2],
    binding: [usize; 2],
    pid: c_int,
    job_rank_count: u32,
    applications: [usize; 8],
    is_singleton: bool,
}

/// `mca_pml_base_module_t`.
#[repr(C)]
struct PmlModule {
    setup_functions: abi::PmlSetupFunctions,
    revoke_comm: FunctionPointer,
    message_functions: abi::PmlMessageFunctions,
    limits: abi::PmlLimits,
    flags: c_int,
    get_transports: FunctionPointer,
}

static mut PML_MODULE: PmlModule = PmlModule {
    setup_functions: pml::SETUP_FUNCTIONS,
    revoke_comm: FunctionPointer::EMPTY,
    message_functions: pml::MESSAGE_FUNCTIONS,
    limits: pml::LIMITS,
    flags: PML_SUPPORTS_EXTENDED_CONTEXTS,
    get_transports: FunctionPointer::EMPTY,
};

/// `mca_coll_base_module_t`.
#[repr(C)]
struct CollModule {
    object: Object,
    functions: CollFunctions,
    agree_and_disable: [FunctionPointer; 3],
    reduce_local: FunctionPointer,
    remaining_fields: [FunctionPointer; 2],
}

const _: () = {
    assert!(offset_of!(Communicator, index) == 176 + MUTEX_BYTES && size_of::<CommunicatorTail>() == 120);
    assert!(offset_of!(ProcessInfo, is_singleton) == 408 && size_of::<CollModule>() == 600);
};

define_symbols! {
    struct SeriesSymbols;
    fn mca_bml_base_init(bool, bool) -> c_int;
    fn ompi_osc_base_set_memory_alignment(*mut c_void, *mut usize);
    static opal_accelerator: abi::CheckAddress;
    static opal_accelerator_base_selected_component: abi::Component;
    static opal_process_info: ProcessInfo;
    static opal_progress_yield_when_idle: bool;
    static mca_part_base_part: c_void;
    static ompi_mpi_oversubscribed: bool;
    static ompi_instance_count: AtomicI32;
    static ompi_ftmpi_enabled: bool;
}

struct OpenMpi5 {
    symbols: SeriesSymbols,
    release: u32,
}

fn bind(resolver: &Resolver, shared: &Symbols) -> Result<Interface> {
    resolver.check_shared_sizes(shared, BUILD_OPTIONS)?;
    resolver.check_size(shared.mca_coll_base_module_t_class, &COLL_MODULE_SIZES, BUILD_OPTIONS)?;
    let tail = resolver.check_size(shared.ompi_communicator_t_class, &COMMUNICATOR_SIZES, BUILD_OPTIONS)?
        - size_of::<CommunicatorTail>();
    let symbols = SeriesSymbols::resolve(resolver)?;
    let coll_module = CollModule {
        object: Object::new(shared.mca_coll_base_module_t_class),
        functions: coll::list_functions::<IntCounts>(),
        agree_and_disable: [FunctionPointer::EMPTY; 3],
        reduce_local: FunctionPointer(coll::reduce_local::<IntCounts> as _),
        remaining_fields: [FunctionPointer::EMPTY; 2],
    };
    let coll_module = Box::into_raw(Box::new(coll_module));
    Ok(Interface {
        pmix: Box::new(PmixClient::resolve(resolver)?),
        pml_version: [2, 1, 0],
        coll_version: [2, 4, 0],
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
        required_coll_component: Some("ftagree"),
        part_framework: Some(([4, 0, 0], symbols.mca_part_base_part)),
        accelerator: Some(AcceleratorFramework {
            module: symbols.opal_accelerator,
            selected_component: symbols.opal_accelerator_base_selected_component,
        }),
        failed_collective_kind: abi::REQUEST_COLL,
        communicator: CommunicatorOffsets {
            pml_data: tail + offset_of!(CommunicatorTail, pml_data),
            flags: offset_of!(Communicator, flags),
            rank: offset_of!(Communicator, rank),
            local_group: tail + offset_of!(CommunicatorTail, local_group),
            remote_group: tail + offset_of!(CommunicatorTail, remote_group),
            unused_field: tail + offset_of!(CommunicatorTail, mtl_data),
        },
        datatype: DatatypeLayout { predefined_flag: 0x200, basic_id_offset: 18 },
        is_thread_multiple: shared.opal_uses_threads,
        yields_when_idle: symbols.opal_progress_yield_when_idle,
        series: Box::new(OpenMpi5 { symbols, release: resolver.version[2] }),
    })
}

impl Series for OpenMpi5 {
    fn get_process_info(&self) -> abi::ProcessInfo {
        // SAFETY: the pointer is to a static of Open MPI, filled in before components open.
        let ProcessInfo { name, hostname, node_peer_count, local_rank, job_rank_count, is_singleton, .. } =
            *unsafe { &*self.symbols.opal_process_info };
        abi::ProcessInfo { name, hostname, node_peer_count, local_rank, job_rank_count, is_singleton }
    }

    fn is_oversubscribed(&self) -> bool {
        // SAFETY: the pointer is to a static of Open MPI.
        unsafe { *self.symbols.ompi_mpi_oversubscribed }
    }

    unsafe fn get_context_id(&self, communicator: *mut abi::Communicator, _: &dyn Fn() -> u64) -> ContextId {
        // SAFETY: the caller guarantees the communicator.
        let Communicator { flags, index, epoch, context_base: base, context_sub: sub, .. } =
            *unsafe { &*communicator.cast() };
        if flags & COMM_GLOBAL_INDEX != 0 {
            ContextId::Index { index, epoch }
        } else {
            ContextId::Extended { base, sub }
        }
    }

    fn count_instances(&self) -> i32 {
        // SAFETY: the pointer is to a static of Open MPI.
        unsafe { &*self.symbols.ompi_instance_count }.load(Relaxed)
    }

    fn is_fault_tolerance_enabled(&self) -> bool {
        // SAFETY: the pointer is to a static of Open MPI.
        unsafe { *self.symbols.ompi_ftmpi_enabled }
    }

    unsafe fn start_stock_transports(&self, progress_threads: bool, threads: bool) {
        // Before 5.0.10 only `pml/ob1` starts them.
        if self.release < 10 {
            // SAFETY: this is when `pml/ob1` calls it, and a second call does nothing.
            unsafe { (self.symbols.mca_bml_base_init)(progress_threads, threads) };
        }
    }

    unsafe fn read_window_alignment(&self, info: *mut c_void) -> usize {
        let mut alignment = 1;
        // SAFETY: the caller guarantees `info`.
        unsafe { (self.symbols.ompi_osc_base_set_memory_alignment)(info, &mut alignment) };
        alignment
    }
}
