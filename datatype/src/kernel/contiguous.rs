//! Copies contiguous bytes at a speed that does not depend on the alignment of the source and the target.
//!
//! From about 2 KiB, glibc's `memcpy` uses `rep movsb`. On Zen 3 that instruction is up to 25 times slower when the
//! target's page offset is slightly above the source's, as in a copy from an aligned buffer to one from `malloc`.
//! Every bulk copy of payload therefore calls [`copy_bytes`] or `copy_shared` instead of `memcpy`.

use crate::Isa;

/// Shorter copies call `memcpy`, which uses vector moves at these sizes.
const MIN_BULK_BYTES: usize = 1024;

/// Copies `len` bytes. Copies of up to 64 bytes are inlined, for the latency of small messages.
///
/// # Safety
/// `len` bytes are readable at `source` and writable at `target`, and the two ranges do not overlap. The pointers may
/// be null if `len` is zero.
#[inline(always)]
pub unsafe fn copy_bytes(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: each arm accesses exactly `len` bytes at both pointers.
    unsafe {
        if len > 64 {
            return copy_long(source, target, len);
        }
        match len {
            8..=16 => copy_head_and_tail::<8>(source, target, len),
            4..8 => copy_head_and_tail::<4>(source, target, len),
            0 => {}
            1 => copy_head_and_tail::<1>(source, target, len),
            2..4 => copy_head_and_tail::<2>(source, target, len),
            17..=32 => copy_head_and_tail::<16>(source, target, len),
            _ => copy_head_and_tail::<32>(source, target, len),
        }
    }
}

/// As [`copy_bytes`], for one of many copies through the same last-level cache that have `total_len` bytes together.
///
/// # Safety
/// As for [`copy_bytes`].
#[inline(always)]
pub unsafe fn copy_part(source: *const u8, target: *mut u8, len: usize, total_len: usize) {
    // SAFETY: the caller guarantees `len` bytes at both pointers.
    unsafe {
        match total_len {
            #[cfg(target_arch = "x86_64")]
            x86::MIN_NON_TEMPORAL_BYTES.. if len >= MIN_BULK_BYTES => x86::copy_non_temporal(source, target, len),
            _ => copy_bytes(source, target, len),
        }
    }
}

/// Copies the first and the last `WIDTH` of `len` bytes.
///
/// # Safety
/// As for [`copy_bytes`], and `len` is at least `WIDTH`.
#[inline(always)]
pub(super) unsafe fn copy_head_and_tail<const WIDTH: usize>(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: both moves lie within the `len` bytes.
    unsafe {
        target.copy_from_nonoverlapping(source, WIDTH);
        target.add(len - WIDTH).copy_from_nonoverlapping(source.add(len - WIDTH), WIDTH);
    }
}

/// The part of [`copy_bytes`] that is not inlined.
///
/// # Safety
/// As for [`copy_bytes`], and the pointers are not null.
#[inline(never)]
unsafe fn copy_long(source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller guarantees `len` bytes at both pointers, and the CPU supports `Isa::best()`.
    unsafe {
        if len < MIN_BULK_BYTES {
            return target.copy_from_nonoverlapping(source, len);
        }
        copy_bulk(Isa::best(), source, target, len);
    }
}

/// Copies `len` bytes with the vectors of `isa`.
///
/// # Safety
/// The kernel contract, and `len` is at least one cache line.
#[inline]
pub(super) unsafe fn copy_bulk(isa: Isa, source: *const u8, target: *mut u8, len: usize) {
    // SAFETY: the caller guarantees `len` bytes at both pointers and that the CPU supports `isa`.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => { x86::copy_bulk(isa, source, target, len) }
            // Other architectures have no `rep movsb`, and their `memcpy` is tuned for each CPU model.
            _ => { target.copy_from_nonoverlapping(source, len) }
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod x86 {
    use super::copy_head_and_tail;
    use crate::{
        isa::{Isa, compiled_for},
        kernel::CACHE_LINE_BYTES,
    };
    use std::{arch::x86_64::*, mem::MaybeUninit};

    /// A copy of this size would evict most of a last-level cache, so it uses non-temporal stores.
    pub(super) const MIN_NON_TEMPORAL_BYTES: usize = 16 << 20;

    /// Copies the partial cache lines at both ends of the target, and returns the source, target and length of the
    /// whole lines between them.
    ///
    /// # Safety
    /// The kernel contract, and `len` is at least one cache line.
    #[inline(always)]
    unsafe fn copy_partial_lines(source: *const u8, target: *mut u8, len: usize) -> (*const u8, *mut u8, usize) {
        let head_len = target.addr().wrapping_neg() % CACHE_LINE_BYTES;
        let tail_len = (len - head_len) % CACHE_LINE_BYTES;
        // SAFETY: `head_len` is less than a cache line, so all three ranges lie within the `len` bytes.
        unsafe {
            if head_len | tail_len != 0 {
                copy_head_and_tail::<CACHE_LINE_BYTES>(source, target, len);
            }
            (source.add(head_len), target.add(head_len), len - head_len - tail_len)
        }
    }

    /// # Safety
    /// The kernel contract, and `len` is at least one cache line.
    #[inline]
    pub(super) unsafe fn copy_bulk(isa: Isa, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller guarantees `len` bytes at both pointers and that the CPU supports `isa`.
        unsafe {
            match isa {
                _ if len >= MIN_NON_TEMPORAL_BYTES => copy_non_temporal(source, target, len),
                Isa::Avx512 => copy_avx512(source, target, len),
                Isa::Avx2 => copy_avx2(source, target, len),
                Isa::Portable => copy_sse2(source, target, len),
            }
        }
    }

    /// # Safety
    /// The kernel contract, and `len` is at least one cache line.
    #[inline(never)]
    unsafe fn copy_sse2(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller guarantees `len` bytes at both pointers and that the CPU supports the vector type.
        unsafe { copy_vectors::<__m128i, 4>(source, target, len) }
    }

    compiled_for! { Avx2,
        /// # Safety
        /// The kernel contract, and `len` is at least one cache line.
        unsafe fn copy_avx2(source: *const u8, target: *mut u8, len: usize) {
            // SAFETY: the caller guarantees `len` bytes at both pointers and that the CPU supports the vector type.
            unsafe { copy_vectors::<__m256i, 4>(source, target, len) }
        }
    }

    compiled_for! { Avx512,
        /// # Safety
        /// The kernel contract, and `len` is at least one cache line.
        unsafe fn copy_avx512(source: *const u8, target: *mut u8, len: usize) {
            // SAFETY: the caller guarantees `len` bytes at both pointers and that the CPU supports the vector type.
            unsafe { copy_vectors::<__m512i, 4>(source, target, len) }
        }
    }

    /// # Safety
    /// The kernel contract, and `len` is at least one cache line.
    #[inline(always)]
    unsafe fn copy_vectors<V: Copy, const COUNT: usize>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: `copy_partial_lines` returns whole cache lines of the target, within the `len` bytes.
        unsafe {
            let (source, target, len) = copy_partial_lines(source, target, len);
            copy_lines::<V, COUNT>(source, target, len);
        }
    }

    /// Copies whole cache lines of the target, `COUNT` vectors per iteration.
    ///
    /// # Safety
    /// The kernel contract. `target` and `len` are multiples of the cache line size.
    #[inline(always)]
    unsafe fn copy_lines<V: Copy, const COUNT: usize>(source: *const u8, target: *mut u8, len: usize) {
        // Payload may contain uninitialized padding.
        let (source, target) = (source.cast::<MaybeUninit<V>>(), target.cast::<MaybeUninit<V>>());
        let vector_count = len / size_of::<V>();
        let remainder_start = vector_count - vector_count % COUNT;
        // SAFETY: every index is below `vector_count`, and `target` is aligned for `V`.
        unsafe {
            let load = |first: usize| -> [_; COUNT] {
                std::array::from_fn(|index| source.add(first + index).read_unaligned())
            };
            // The compiler cannot turn a loop of volatile stores into a call of `memcpy`.
            let store = |first: usize, vectors: [_; COUNT]| {
                (0..COUNT).for_each(|index| target.add(first + index).write_volatile(vectors[index]))
            };
            if remainder_start > 0 {
                // Each group is loaded before the previous one is stored, so that no load aliases a recent store.
                let mut vectors = load(0);
                for first in (COUNT..remainder_start).step_by(COUNT) {
                    store(first - COUNT, std::mem::replace(&mut vectors, load(first)));
                }
                store(remainder_start - COUNT, vectors);
            }
            for index in remainder_start..vector_count {
                target.add(index).write_volatile(source.add(index).read_unaligned());
            }
        }
    }

    /// # Safety
    /// The kernel contract, and `len` is at least one cache line.
    #[inline(never)]
    pub(super) unsafe fn copy_non_temporal(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: `copy_partial_lines` returns whole cache lines of the target.
        unsafe {
            let (source, target, len) = copy_partial_lines(source, target, len);
            stream_lines(source, target, len);
        }
    }

    /// Copies whole cache lines of the target with non-temporal stores.
    ///
    /// # Safety
    /// The kernel contract. `len` is a multiple of the cache line size, and so is `target` unless `len` is zero.
    #[inline]
    pub(crate) unsafe fn stream_lines(source: *const u8, target: *mut u8, len: usize) {
        for offset in (0..len / CACHE_LINE_BYTES).map(|line| line * CACHE_LINE_BYTES) {
            // SAFETY: the line is within the `len` bytes, and is aligned in the target.
            unsafe {
                let vectors = source.add(offset).cast::<[__m128i; 4]>().read_unaligned();
                for (index, vector) in vectors.into_iter().enumerate() {
                    _mm_stream_si128(target.add(offset).cast::<__m128i>().add(index), vector);
                }
            }
        }
        // SAFETY: every x86-64 CPU has SSE. The fence orders these stores before the one that publishes the data.
        unsafe { _mm_sfence() };
    }
}
