//! Forwards Open MPI's notifications of unmapped memory to UCX.
//!
//! `btl/uct`, `btl/ofi`, `btl/smcuda` and `smsc/knem` install Open MPI's memory patcher at any time, and it overwrites
//! UCX's own hooks. So tandem installs the patcher first, and forwards its events for as long as Open MPI runs.

use std::ffi::c_void;
use std::sync::OnceLock;

use tandem_common_ucx::hooks::memory_events::{NotifyUnmap, use_external_unmap_events};
use tandem_common_ucx::{Result, library};

use crate::abi::{MEMORY_RELEASE_SUPPORT, SUCCESS};
use crate::ompi::ompi;

static NOTIFY_UNMAP: OnceLock<NotifyUnmap> = OnceLock::new();

unsafe extern "C" fn forward_unmap(address: *mut c_void, length: usize, _argument: *mut c_void, _from_malloc: bool) {
    if let Some(notify) = NOTIFY_UNMAP.get() {
        // SAFETY: UCX only invalidates its cache entries in the range.
        unsafe { notify(address, length) };
    }
}

/// Without a patcher, as under `--mca memory ^patcher`, this does nothing and UCX installs its own hooks.
pub fn forward_to_ucx() -> Result<()> {
    let ompi = ompi();
    // SAFETY: Open MPI initializes its components on one thread. It accepts a second registration of a callback, and
    // removes all when it finalizes.
    unsafe {
        if (ompi.mca_base_framework_open)(ompi.opal_memory_base_framework, 0) == SUCCESS
            && (ompi.opal_mem_hooks_support_level)() & MEMORY_RELEASE_SUPPORT == MEMORY_RELEASE_SUPPORT
        {
            let notify = use_external_unmap_events(&library::open(library::UCP, ompi.library_directory.as_deref())?)?;
            NOTIFY_UNMAP.get_or_init(|| notify);
            (ompi.opal_mem_hooks_register_release)(forward_unmap, std::ptr::null_mut());
        }
    }
    Ok(())
}
