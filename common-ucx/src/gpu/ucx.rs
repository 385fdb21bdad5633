//! Determines which CUDA memory can be passed to UCP.
//!
//! UCP trusts a caller that declares host memory, but looks up any other address in its memory type cache, which hooks
//! on the driver's allocators fill. The hooks need libcudart. Without it, UCX 1.22 keeps an empty cache, treats device
//! memory as host memory, and crashes.

use std::ffi::c_char;
use std::sync::Mutex;

use tandem_gpu::Context;
use ucx1_sys::*;

use crate::devices::list_resources;
use crate::library::find_symbol;
use crate::ucp::check_status;
use crate::{Error, Result, Worker, library};

/// From this version UCX selects the CUDA context of each buffer.
const MIN_VERSION_FOR_ANY_CONTEXT: [u32; 2] = [1, 19];

/// A `ucs_memory_info_t`, padded because later UCX versions may add fields.
#[derive(Default)]
#[repr(C)]
pub struct MemoryInfo {
    pub memory_type: ucs_memory_type,
    padding: [u64; 15],
}

pub type CacheLookup = unsafe extern "C" fn(*const u8, usize, *mut MemoryInfo) -> ucs_status_t;

pub fn load_cache_lookup() -> Result<CacheLookup> {
    // SAFETY: `CacheLookup` is the function's type in libucs.
    unsafe { find_symbol(&library::open(library::UCP, None)?, "ucs_memtype_cache_lookup") }
}

/// Returns a mask with one bit for each memory type that UCX supports.
pub fn query_memory_types(worker: &Worker) -> Result<u64> {
    let (api, field_mask) = (worker.api(), UCP_ATTR_FIELD_MEMORY_TYPES.into());
    let mut attributes = ucp_context_attr_t { field_mask, ..Default::default() };
    // SAFETY: the worker keeps its context alive.
    check_status(api, "ucp_context_query", unsafe { api.ucp_context_query(worker.context(), &mut attributes) })?;
    Ok(attributes.memory_types)
}

/// Collects the reasons why a fast path could not be used.
pub trait FallbackLog {
    fn record_fallback(&self, reason: String);
}

/// Which device memory UCP may be given for a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UcxAccess {
    None,
    /// Only tandem's staging buffers, which are never freed.
    Staged,
    /// Also the program's buffer.
    Direct,
}

#[derive(Clone, Copy)]
pub struct UcxCudaSupport {
    api: &'static Ucp,
    pub supports_any_context: bool,
    /// Whether UCX has its `cuda_ipc` transport.
    pub has_ipc: bool,
    /// The id of the context that was current when UCX was initialized.
    initial_context: Option<u64>,
}

impl UcxCudaSupport {
    /// Returns `None` if UCX has no CUDA transport, or its errors could not be detected.
    pub fn query(worker: &Worker, current_context: Option<&Context>) -> Result<Option<Self>> {
        if query_memory_types(worker)? >> UCS_MEMORY_TYPE_CUDA & 1 == 0 || !crate::hooks::CUDA_ERRORS.is_enabled() {
            return Ok(None);
        }
        super::ucx_log::install_handler()?;
        let [mut major, mut minor, mut release] = [0; 3];
        // SAFETY: UCX writes three integers, and a lookup does not dereference the address.
        unsafe {
            worker.api().ucp_get_version(&mut major, &mut minor, &mut release);
            // The first lookup installs the hooks.
            load_cache_lookup()?(std::ptr::null(), 1, &mut MemoryInfo::default());
        }
        let supports_any_context = [major, minor] >= MIN_VERSION_FOR_ANY_CONTEXT;
        // SAFETY: the worker keeps its context alive.
        let resources = unsafe { list_resources(worker.api(), worker.context()) };
        Ok(Some(Self {
            api: worker.api(),
            supports_any_context,
            has_ipc: resources.iter().any(|resource| resource.transport == "cuda_ipc"),
            initial_context: current_context.map(|context| context.id()),
        }))
    }

    /// Returns the access for memory in `context`, and records the reason for a restriction in `log`.
    pub fn get_access(&self, log: &impl FallbackLog, context: &'static Context) -> UcxAccess {
        /// The test cannot be repeated, because a failure disables the cache.
        static HAS_WORKING_HOOKS: Mutex<Option<bool>> = Mutex::new(None);
        let mut has_working_hooks = HAS_WORKING_HOOKS.lock().unwrap();
        let result = match *has_working_hooks {
            _ if !self.supports_any_context && self.initial_context != Some(context.id()) => Err(Error::Unsupported(
                "UCX before 1.19 supports only the CUDA context that was current in MPI_Init".into(),
            )),
            Some(known) => Ok(known),
            None => test_hooks(self.api, context).inspect(|&result| *has_working_hooks = Some(result)),
        };
        match result {
            Ok(true) => UcxAccess::Direct,
            // Without its hooks, UCX would also keep the registration of memory that the program frees.
            Ok(false) => {
                log.record_fallback(
                    "UCX gets copies of GPU buffers: its CUDA hooks, which need libcudart, are off".into(),
                );
                UcxAccess::Staged
            }
            Err(cause) => {
                log.record_fallback(format!("GPU buffers are not passed to UCX: {cause}"));
                UcxAccess::None
            }
        }
    }
}

/// If UCX's memory type cache misses a device allocation, disables the cache and returns false.
fn test_hooks(api: &Ucp, context: &'static Context) -> Result<bool> {
    type SetOption = unsafe extern "C" fn(*const c_char, *const c_char) -> ucs_status_t;
    let memory = context.allocate_device(1).ok_or(tandem_gpu::Error::OutOfDeviceMemory)?;
    // SAFETY: `SetOption` is the function's type in libucs, and a lookup does not dereference the address.
    unsafe {
        if load_cache_lookup()?(memory.start(), 1, &mut MemoryInfo::default()) != UCS_ERR_NO_ELEM {
            return Ok(true);
        }
        let set_option: SetOption = find_symbol(&library::open(library::UCP, None)?, "ucs_global_opts_set_value")?;
        check_status(api, "ucs_global_opts_set_value", set_option(c"MEMTYPE_CACHE".as_ptr(), c"n".as_ptr()))
            .map(|()| false)
    }
}
