//! Loads cache lines before they are needed.

use super::CACHE_LINE_BYTES;

/// Prefetches the cache lines of `len` bytes. The address need not be valid.
#[inline]
pub fn prefetch(bytes: *const u8, len: usize) {
    for offset in (0..len).step_by(CACHE_LINE_BYTES) {
        let line = bytes.wrapping_add(offset);
        // SAFETY: a prefetch neither faults nor changes anything.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_prefetch(line.cast(), std::arch::x86_64::_MM_HINT_T0);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// As [`prefetch`], for bytes that this core is about to write.
#[inline]
pub fn prefetch_to_write(bytes: *const u8, len: usize) {
    for line in (0..len).step_by(CACHE_LINE_BYTES).map(|offset| bytes.wrapping_add(offset)) {
        // SAFETY: a prefetch neither faults nor changes anything.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}
