//! The synchronization primitives in shared memory. Unit tests replace them with loom's, which model weak memory.

#[cfg(not(test))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(test)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU32, AtomicU64},
};

/// `std::cell::UnsafeCell` with loom's interface.
#[cfg(not(test))]
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(test))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Separates two iterations of a sub-microsecond spin loop. It is several times shorter than `pause`, and keeps
/// speculative loads from fetching cache lines that a peer is about to write.
#[inline(always)]
pub fn spin_fence() {
    cfg_select! {
        // SAFETY: every x86-64 processor supports `lfence`.
        target_arch = "x86_64" => { unsafe { std::arch::x86_64::_mm_lfence() } }
        _ => { std::hint::spin_loop() }
    }
}
