//! Notifications of unmapped memory, on which UCX's registration cache depends.
//!
//! Without them the cache keeps the registration of a freed buffer, and the NIC transfers the old pages.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libloading::os::unix::Library;
use ucx1_sys::{UCS_OK, ucs_status_t};

use crate::Result;
use crate::library::find_symbol;

/// `UCM_EVENT_VM_UNMAPPED`.
const VM_UNMAPPED: c_int = 1 << 17;

/// `ucm_vm_munmap`, which takes the address and the length of a range that is about to be unmapped.
pub type NotifyUnmap = unsafe extern "C" fn(*mut c_void, usize);

/// Tells UCX that the runtime intercepts unmapping, and returns the function that the runtime must call for each range.
pub fn use_external_unmap_events(ucp: &Library) -> Result<NotifyUnmap> {
    // SAFETY: the types are those of `ucm.h`.
    unsafe {
        let notify = find_symbol(ucp, "ucm_vm_munmap")?;
        find_symbol::<unsafe extern "C" fn(c_int)>(ucp, "ucm_set_external_event")?(VM_UNMAPPED);
        Ok(notify)
    }
}

#[derive(Default)]
struct Probe {
    address: AtomicUsize,
    is_notified: AtomicBool,
}

/// `range` is the address and the length of the event.
unsafe extern "C" fn handle_unmap(_event: c_int, range: *const [usize; 2], probe: *mut c_void) {
    // SAFETY: UCX passes the event's range, and the probe outlives the handler's registration.
    let ([address, _], probe) = unsafe { (*range, &*probe.cast::<Probe>()) };
    probe.is_notified.fetch_or(address == probe.address.load(Relaxed), Relaxed);
}

/// Releases a page with `madvise` and with `munmap`, and returns whether UCX was notified of both.
///
/// UCX tests only the hooks that it installs itself, and only once. Another library may have overwritten those since,
/// or have declared the events external without delivering them.
pub(crate) fn verify_unmap_events(ucp: &Library) -> Result<bool> {
    type Handler = unsafe extern "C" fn(c_int, *const [usize; 2], *mut c_void);
    let probe = Probe::default();
    let argument = ptr::from_ref(&probe).cast_mut().cast();
    // SAFETY: the types are those of `ucm.h`. The page is private to this function, and the handler is removed before
    // `probe` is dropped.
    unsafe {
        let add: unsafe extern "C" fn(c_int, c_int, Handler, *mut c_void) -> ucs_status_t =
            find_symbol(ucp, "ucm_set_event_handler")?;
        let remove: unsafe extern "C" fn(c_int, Handler, *mut c_void) = find_symbol(ucp, "ucm_unset_event_handler")?;
        if add(VM_UNMAPPED, 0, handle_unmap, argument) != UCS_OK {
            return Ok(false);
        }
        let page = libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        probe.address.store(page.addr(), Relaxed);
        let is_reported = |status: c_int| probe.is_notified.swap(false, Relaxed) && status == 0;
        let is_verified = is_reported(libc::madvise(page, 1, libc::MADV_DONTNEED)) & is_reported(libc::munmap(page, 1));
        remove(VM_UNMAPPED, handle_unmap, argument);
        Ok(is_verified)
    }
}
