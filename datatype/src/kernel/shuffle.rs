//! The AVX2 kernel that packs closely spaced blocks. Unpacking has no such kernel: its stores would cover the gaps.

use super::{Axis, PointerPair};
use crate::{chunk::Shuffle, isa::compiled_for};
use std::arch::x86_64::*;

compiled_for! { Avx2,
    /// Packs a prefix of `copies` in every row, and returns its count. The caller must pack the remaining few, whose
    /// packed bytes this may overwrite.
    ///
    /// # Safety
    /// The kernel contract.
    pub(crate) unsafe fn pack(pointers: PointerPair, shuffle: &Shuffle, copies: &Axis, rows: &Axis) -> usize {
        let Some(surplus_count) = copies.count.checked_sub(shuffle.min_remaining) else { return 0 };
        let vector_loop = Axis { count: surplus_count / shuffle.copies + 1, step: copies.step.scale(shuffle.copies) };
        // SAFETY: `min_remaining` copies remain in each iteration, so the loads end within the last of them and the
        // store within their packed bytes. The gaps between them are shorter than a page.
        unsafe {
            // An index with its top bit set selects zero.
            let indices = _mm_loadu_si128(shuffle.indices.as_ptr().cast());
            let (low_indices, high_indices) =
                (_mm_add_epi8(indices, _mm_set1_epi8(0x70)), _mm_sub_epi8(indices, _mm_set1_epi8(16)));
            for row in rows.iter_pointers(pointers) {
                for PointerPair { source, target } in vector_loop.iter_pointers(row) {
                    let low = _mm_shuffle_epi8(_mm_loadu_si128(source.cast()), low_indices);
                    let high = _mm_shuffle_epi8(_mm_loadu_si128(source.wrapping_add(16).cast()), high_indices);
                    _mm_storeu_si128(target.cast(), _mm_or_si128(low, high));
                }
            }
        }
        vector_loop.count * shuffle.copies
    }
}
