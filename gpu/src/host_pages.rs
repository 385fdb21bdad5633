//! A cache of pages that are known to be host memory, so that a host buffer costs no driver query.
//!
//! Device memory occupies address ranges that the driver reserves with `mmap`. A mapped host page can therefore become
//! a device address only after it has been unmapped, whenever the program starts CUDA. The client reports each unmapped
//! range to [`evict_range`].

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The smallest page size on any supported system.
const PAGE_BYTES: usize = 4096;
const SLOT_COUNT: usize = 4096;

/// A direct-mapped table of page numbers. An empty slot contains page 0, which is never device memory.
static SLOTS: [AtomicUsize; SLOT_COUNT] = [const { AtomicUsize::new(0) }; SLOT_COUNT];
static IS_ENABLED: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn contains(address: *const u8) -> bool {
    let page = address.addr() / PAGE_BYTES;
    SLOTS[page % SLOT_COUNT].load(Relaxed) == page
}

/// Records that `address` is in pageable host memory. Memory that the driver allocated must not be inserted, because
/// the driver can reuse its addresses without unmapping them.
pub(crate) fn insert(address: *const u8) {
    if IS_ENABLED.load(Relaxed) {
        let page = address.addr() / PAGE_BYTES;
        SLOTS[page % SLOT_COUNT].store(page, Relaxed);
    }
}

pub fn evict_range(start: usize, size: usize) {
    let pages = start / PAGE_BYTES..start.saturating_add(size).div_ceil(PAGE_BYTES);
    for slot in pages.clone().take(SLOT_COUNT).map(|page| &SLOTS[page % SLOT_COUNT]) {
        if pages.contains(&slot.load(Relaxed)) {
            slot.store(0, Relaxed);
        }
    }
}

pub fn is_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// Enables the cache and returns true, if a call to `munmap` reaches [`evict_range`]. Otherwise the cache stays empty.
///
/// # Safety
/// `munmap` is the C library's function.
pub unsafe fn try_enable(munmap: unsafe extern "C" fn(*mut c_void, usize) -> c_int) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel selects an unused address for the mapping.
    let address = unsafe { libc::mmap(ptr::null_mut(), PAGE_BYTES, libc::PROT_NONE, flags, -1, 0) };
    let page = address.addr() / PAGE_BYTES;
    let slot = &SLOTS[page % SLOT_COUNT];
    slot.store(page, Relaxed);
    // SAFETY: nothing refers to the page that was just mapped.
    unsafe { munmap(address, PAGE_BYTES) };
    let is_reported = slot.swap(0, Relaxed) != page;
    IS_ENABLED.store(is_reported, Relaxed);
    is_reported
}
