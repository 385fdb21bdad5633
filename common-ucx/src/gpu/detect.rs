//! Gets the memory type of an address from the runtime's accelerator framework, or else from UCX.

use std::ffi::{c_int, c_void};

use tandem_gpu::{Accelerator, MemoryKind, host_pages};
use ucx1_sys::*;

use super::ucx::{CacheLookup, MemoryInfo, load_cache_lookup, query_memory_types};
use crate::library::find_symbol;
use crate::{Error, Result, Worker, library};

/// UCX's memory types that the CPU cannot access and that are not CUDA's.
const OTHER_VENDOR_TYPES: [(ucs_memory_type, &str); 3] =
    [(UCS_MEMORY_TYPE_ROCM, "rocm"), (UCS_MEMORY_TYPE_ZE_DEVICE, "ze"), (UCS_MEMORY_TYPE_GAUDI, "gaudi")];
const UCM_EVENT_VM_UNMAPPED: c_int = 1 << 17;

#[derive(Clone, Copy)]
pub(super) enum Detector {
    Runtime(Accelerator),
    Ucx(UcxDetector),
    /// Neither the runtime nor UCX supports an accelerator.
    None,
}

impl Detector {
    pub fn new(accelerator: Option<Accelerator>, worker: &Worker) -> Result<Self> {
        if let Some(accelerator) = accelerator {
            return Ok(Self::Runtime(accelerator));
        }
        let types = query_memory_types(worker)?;
        let detects_other_vendors = OTHER_VENDOR_TYPES.iter().any(|(kind, _)| types >> kind & 1 != 0);
        if !detects_other_vendors && types >> UCS_MEMORY_TYPE_CUDA & 1 == 0 {
            return Ok(Self::None);
        }
        // SAFETY: `UcxDetector::query` has the function's type in libucp.
        let query = unsafe { find_symbol(&library::open(library::UCP, None)?, "ucp_memory_detect_slowpath") }?;
        let context = worker.context().expose_provenance();
        Ok(Self::Ucx(UcxDetector { context, detects_other_vendors, lookup: load_cache_lookup()?, query }))
    }

    /// Whether there may be device memory even without a CUDA device.
    pub fn detects_other_vendors(&self) -> bool {
        match self {
            Self::Runtime(accelerator) => !accelerator.is_cuda,
            Self::Ucx(ucx) => ucx.detects_other_vendors,
            Self::None => false,
        }
    }

    /// Must be called while the common module is open.
    pub fn get_memory_kind(&self, address: *const u8) -> MemoryKind {
        match self {
            Self::Runtime(accelerator) => (accelerator.get_memory_kind)(address),
            Self::Ucx(ucx) => ucx.get_memory_kind(address),
            Self::None => MemoryKind::Unknown,
        }
    }
}

/// The cache lookup and the query that UCP uses internally. The public `ucp_mem_map` would also register the memory.
#[derive(Clone, Copy)]
pub(super) struct UcxDetector {
    context: usize,
    detects_other_vendors: bool,
    lookup: CacheLookup,
    query: unsafe extern "C" fn(*mut c_void, *const u8, usize, *mut MemoryInfo),
}

impl UcxDetector {
    /// Never returns `Host`, because UCX also reports host memory if its hooks missed an allocation or a query fails.
    fn get_memory_kind(&self, address: *const u8) -> MemoryKind {
        let mut info = MemoryInfo::default();
        // SAFETY: the UCP context lives while the common module is open, and neither call dereferences `address`.
        unsafe {
            match (self.lookup)(address, 1, &mut info) {
                UCS_ERR_NO_ELEM => return MemoryKind::Unknown,
                // The value of `UCS_MEMORY_TYPE_UNKNOWN` differs between releases, but is always greater.
                UCS_OK if info.memory_type <= UCS_MEMORY_TYPE_ROCM_MANAGED => {}
                _ => (self.query)(std::ptr::with_exposed_provenance_mut(self.context), address, 1, &mut info),
            }
        }
        match OTHER_VENDOR_TYPES.iter().find(|(kind, _)| *kind == info.memory_type) {
            Some((_, name)) => MemoryKind::OtherVendor(name),
            None if [UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_CUDA_MANAGED].contains(&info.memory_type) => {
                MemoryKind::Cuda
            }
            None => MemoryKind::Unknown,
        }
    }
}

/// Enables the cache of host pages, if UCX's memory hooks report unmapped ranges, as its registration cache requires.
pub fn enable_host_page_cache() -> Result<()> {
    type Handler = extern "C" fn(c_int, &[usize; 2], *mut c_void);
    type SetHandler = unsafe extern "C" fn(c_int, c_int, Handler, *mut c_void) -> ucs_status_t;
    /// The event is a `ucm_event_t`, whose `vm_unmapped` member is an address and a size.
    extern "C" fn handle_unmap(_event_type: c_int, &[start, size]: &[usize; 2], _argument: *mut c_void) {
        host_pages::evict_range(start, size);
    }
    if host_pages::is_enabled() {
        return Ok(());
    }
    // SAFETY: the types are those of `ucm.h` and `sys/mman.h`, and this library is never unloaded.
    let is_enabled = unsafe {
        let set_handler: SetHandler = find_symbol(&library::open(library::UCP, None)?, "ucm_set_event_handler")?;
        // `free` calls this definition directly, which hooks that only rebind imports do not see.
        let munmap = find_symbol(&library::open("libc.so.6", None)?, "munmap")?;
        set_handler(UCM_EVENT_VM_UNMAPPED, 0, handle_unmap, std::ptr::null_mut()) == UCS_OK
            && host_pages::try_enable(munmap)
    };
    is_enabled.ok_or_else(|| Error::Unsupported("UCX does not report unmapped memory".into()))
}
