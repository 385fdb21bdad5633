//! Writes memory that a core without a common cache has read and will read again.
//!
//! An ordinary store first fetches its cache line from that core. Both methods here overwrite whole lines instead.

use super::{
    CACHE_LINE_BYTES,
    contiguous::copy_bytes,
    prefetch::{prefetch, prefetch_to_write},
};
use std::{mem::MaybeUninit, sync::LazyLock};

/// Shorter transfers have too few whole cache lines to repay a fence or the start-up of `rep movsb`.
pub(crate) const MIN_SHARED_BYTES: usize = 768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SharedStore {
    /// The architecture has neither method.
    #[cfg_attr(target_arch = "x86_64", allow(dead_code))]
    Ordinary,
    /// `rep movsb`, which leaves the lines in the writer's cache.
    String,
    /// Non-temporal stores, after which the reader loads the lines from memory.
    NonTemporal,
}

impl SharedStore {
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<SharedStore> = LazyLock::new(SharedStore::detect);
        *BEST
    }

    fn detect() -> Self {
        cfg_select! {
            target_arch = "x86_64" => {
                // AMD's `rep movsb` fetches the target's lines on Zen 3, and does not on Zen 5. AVX-512 separates the two.
                let is_amd = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
                if is_amd && !is_x86_feature_detected!("avx512f") { Self::NonTemporal } else { Self::String }
            }
            _ => { Self::Ordinary }
        }
    }

    /// Brings `len` bytes that another core has stored in this way into the cache, with many misses outstanding. An
    /// unpack kernel would overlap only a few.
    ///
    /// # Safety
    /// `len` bytes at `bytes` are readable.
    #[inline]
    pub unsafe fn fetch(self, bytes: *const u8, len: usize) {
        if self == Self::NonTemporal {
            return prefetch(bytes, len);
        }
        // A burst of prefetch instructions for lines in another core's cache gives no speedup on Zen 5.
        for line in 0..len.div_ceil(CACHE_LINE_BYTES) {
            // SAFETY: the offset is less than `len`.
            unsafe { bytes.add(line * CACHE_LINE_BYTES).cast::<MaybeUninit<u8>>().read_volatile() };
        }
    }

    /// # Safety
    /// The kernel contract.
    #[inline(never)]
    unsafe fn copy(self, source: *const u8, target: *mut u8, len: usize) {
        let head_len = len.min(target.addr().wrapping_neg() % CACHE_LINE_BYTES);
        let tail_start = len - (len - head_len) % CACHE_LINE_BYTES;
        // SAFETY: the head, the whole lines and the tail partition the `len` bytes.
        unsafe {
            // The partial lines need ordinary stores, which would delay all later stores while they miss the cache.
            prefetch_to_write(target, head_len);
            prefetch_to_write(target.add(tail_start), len - tail_start);
            self.copy_lines(source.add(head_len), target.add(head_len), tail_start - head_len);
            copy_bytes(source, target, head_len);
            copy_bytes(source.add(tail_start), target.add(tail_start), len - tail_start);
        }
    }

    /// # Safety
    /// The kernel contract. `len` is a multiple of the cache line size, and so is `target` unless `len` is zero.
    #[inline]
    unsafe fn copy_lines(self, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: every arm copies the same `len` bytes.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::String if !has_4k_aliasing(source.addr(), target.addr()) => {
                    std::arch::asm!(
                        "rep movsb",
                        inout("rsi") source => _,
                        inout("rdi") target => _,
                        inout("rcx") len => _,
                        options(nostack, preserves_flags),
                    );
                }
                #[cfg(target_arch = "x86_64")]
                Self::String | Self::NonTemporal => super::contiguous::x86::stream_lines(source, target, len),
                _ => copy_bytes(source, target, len),
            }
        }
    }
}

/// Whether the page offset of `target` exceeds that of `source` by less than a cache line, but not by zero.
///
/// The CPU compares only the low 12 address bits of a load with those of earlier stores (4K aliasing), so it handles
/// such a copy as if the two ranges overlapped.
#[inline]
pub fn has_4k_aliasing(source: usize, target: usize) -> bool {
    cfg!(target_arch = "x86_64") && (1..CACHE_LINE_BYTES).contains(&(target.wrapping_sub(source) % 4096))
}

/// As [`copy_bytes`], for a `target` that a core without a common cache has read and will read again. Between cores
/// that share a cache, [`copy_bytes`] is faster.
///
/// # Safety
/// As for [`copy_bytes`].
#[inline]
pub unsafe fn copy_shared(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller guarantees `len` bytes at both pointers.
    unsafe {
        if len < MIN_SHARED_BYTES {
            copy_bytes(source, target, len)
        } else {
            SharedStore::best().copy(source, target, len)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The integration tests reach only the method that this CPU selects.
    #[test]
    fn every_method_copies_exactly_at_every_line_offset() {
        let mut memory = vec![0u8; 4 * 4096];
        fastrand::Rng::with_seed(0).fill(&mut memory);
        for method in [SharedStore::Ordinary, SharedStore::String, SharedStore::NonTemporal] {
            for (target_start, len) in (8192..8192 + 130).flat_map(|start| [0, 5, 64, 1000].map(|len| (start, len))) {
                let (mut actual, mut expected) = (memory.clone(), memory.clone());
                expected.copy_within(..len, target_start);
                let start = actual.as_mut_ptr();
                // SAFETY: the two ranges are separate parts of `actual`.
                unsafe { method.copy(start, start.add(target_start), len) };
                assert!(actual == expected, "{method:?}: {len} bytes to offset {target_start}");
            }
        }
    }
}
