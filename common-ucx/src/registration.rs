//! Checks whether the NIC can access a host buffer, which UCP's zero-copy protocols assume.
//!
//! UCP registers a rendezvous buffer for writing, even to send from it. That fails for read-only pages, `memfd_secret`
//! pages and shared mappings of disk files, at a point of the protocol from which the transfer cannot be retried.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::Once;

use ucx1_sys::*;

use crate::{Worker, hooks, with_float_traps_masked};

thread_local!(static IS_CHECKING: Cell<bool> = const { Cell::new(false) });

/// A UCX log handler that drops the errors of a check, which are expected. It ignores its C arguments.
extern "C" fn filter_log_line() -> c_int {
    const STOP: c_int = 0;
    const CONTINUE: c_int = 1;
    if IS_CHECKING.get() { STOP } else { CONTINUE }
}

impl Worker {
    /// Whether UCP may be given the `len` bytes of host memory at `start` as a contiguous buffer. A registration stays
    /// in UCX's cache, where the transfer then finds it.
    #[inline]
    pub fn can_register(&self, start: *const u8, len: usize) -> bool {
        // SAFETY: the handle is new.
        !self.has_rdma() || self.register(start, len).map(|handle| unsafe { self.deregister(handle) }).is_some()
    }

    /// # Safety
    /// `handle` is from [`Self::register`], and is not used again.
    pub(crate) unsafe fn deregister(&self, handle: NonNull<ucp_mem>) {
        // SAFETY: the caller guarantees the handle.
        with_float_traps_masked(|| unsafe { self.api().ucp_mem_unmap(self.context(), handle.as_ptr()) });
    }

    #[inline(never)]
    pub(crate) fn register(&self, start: *const u8, len: usize) -> Option<NonNull<ucp_mem>> {
        static LOG_FILTER: Once = Once::new();
        if hooks::REGISTRATION_LOG.is_enabled() {
            // SAFETY: the handler ignores its arguments. Without it, UCX only logs more.
            LOG_FILTER.call_once(|| _ = unsafe { hooks::push_ucx_log_handler(filter_log_line as _) });
        }
        let parameters = ucp_mem_map_params_t {
            field_mask: u64::from(
                UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            ),
            address: start.cast_mut().cast(),
            length: len,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let (api, context, mut handle) = (self.api(), self.context(), ptr::null_mut());
        IS_CHECKING.set(true);
        // SAFETY: the context is live, and thread-safe if the worker is. The kernel validates the range.
        let status = with_float_traps_masked(|| unsafe { api.ucp_mem_map(context, &parameters, &mut handle) });
        IS_CHECKING.set(false);
        NonNull::new(handle).filter(|_| status == UCS_OK)
    }
}
