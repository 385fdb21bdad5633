//! AVX-512 kernels that copy a 64-byte chunk of several blocks at once. A masked-out byte is not accessed.

use super::{Axis, Direction, PACK, PointerPair, SAME_LAYOUT, blocks::BlockCopier};
use crate::{
    chunk::{CHUNK_BYTES, ChunkList, MaskedChunk, RepeatMask, make_low_mask},
    isa::compiled_for,
};
use std::{arch::x86_64::*, ops::Range};

/// For 1 to `WIDTH` bytes: one move under a mask. The narrowest vector touches the fewest cache lines.
pub(super) struct Masked<const WIDTH: usize>;

impl<const WIDTH: usize> BlockCopier for Masked<WIDTH> {
    #[inline(always)]
    unsafe fn copy_block(pointers: PointerPair, len: usize) {
        let (source, target, mask) = (pointers.source.cast(), pointers.target.cast(), make_low_mask(len));
        // SAFETY: the mask covers the block.
        unsafe {
            match WIDTH {
                16 => _mm_mask_storeu_epi8(target, mask as u16, _mm_maskz_loadu_epi8(mask as u16, source)),
                32 => _mm256_mask_storeu_epi8(target, mask as u32, _mm256_maskz_loadu_epi8(mask as u32, source)),
                _ => copy_chunk::<SAME_LAYOUT>(pointers, mask, mask),
            }
        }
    }
}

/// Copies the layout bytes that `mask` selects. `packed` masks the packed side: at least as many bits, from bit 0.
///
/// # Safety
/// The kernel contract.
#[inline(always)]
unsafe fn copy_chunk<const DIRECTION: Direction>(PointerPair { source, target }: PointerPair, mask: u64, packed: u64) {
    // The instructions that compress to memory or expand from memory are much slower on Zen 4.
    // SAFETY: each side is accessed under its own mask.
    unsafe {
        let (source, target) = (source.cast(), target.cast());
        match DIRECTION {
            SAME_LAYOUT => _mm512_mask_storeu_epi8(target, mask, _mm512_maskz_loadu_epi8(mask, source)),
            PACK => {
                let bytes = _mm512_maskz_loadu_epi8(mask, source);
                _mm512_mask_storeu_epi8(target, packed, _mm512_mask_compress_epi8(bytes, mask, bytes));
            }
            _ => {
                let bytes = _mm512_maskz_loadu_epi8(packed, source);
                _mm512_mask_storeu_epi8(target, mask, _mm512_mask_expand_epi8(bytes, mask, bytes));
            }
        }
    }
}

compiled_for! { Avx512,
    /// Copies `copies.count` children of `size` bytes with one mask for all chunks, in every row.
    ///
    /// # Safety
    /// The kernel contract.
    pub(crate) unsafe fn copy_repeat<const DIRECTION: Direction>(pointers: PointerPair, repeat_mask: &RepeatMask, size: usize, copies: &Axis, rows: &Axis) {
        let (mask, packed) = (repeat_mask.mask, make_low_mask(repeat_mask.copies * size));
        let chunk_loop = Axis { count: copies.count / repeat_mask.copies, step: copies.step.scale(repeat_mask.copies) };
        let last_packed = _bzhi_u64(u64::MAX, (copies.count % repeat_mask.copies * size) as u32);
        let last_mask = _pdep_u64(last_packed, mask);
        for row in rows.iter_pointers(pointers) {
            for position in chunk_loop.iter_pointers(row) {
                // SAFETY: the mask covers whole copies.
                unsafe { copy_chunk::<DIRECTION>(position, mask, packed) };
            }
            if last_mask != 0 {
                // SAFETY: the mask covers the copies that are left.
                unsafe { copy_chunk::<DIRECTION>(row.advance(chunk_loop.step.scale(chunk_loop.count)), last_mask, last_packed) };
            }
        }
    }

    /// Copies whole chunks, in every row. `pointers` address the list's offset 0 and packed byte 0.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline]
    pub(crate) unsafe fn copy_whole_chunks<const DIRECTION: Direction>(pointers: PointerPair, chunks: &[MaskedChunk], rows: &Axis) {
        // The packed side needs no mask if the vector ends before the last chunk: later chunks overwrite the excess.
        let last_start = chunks.last().map_or(0, |last| last.packed_start);
        let is_unmasked = |chunk: &MaskedChunk| (last_start - chunk.packed_start) as usize >= CHUNK_BYTES;
        let (unmasked, masked) = chunks.split_at(chunks.iter().rposition(is_unmasked).map_or(0, |index| index + 1));
        for row in rows.iter_pointers(pointers) {
            let locate = |chunk: &MaskedChunk| row.advance_by::<DIRECTION>(chunk.offset as isize, chunk.packed_start as usize);
            // SAFETY: each mask selects layout bytes, and an unmasked packed vector ends before the last chunk starts.
            unsafe {
                for chunk in unmasked {
                    copy_chunk::<DIRECTION>(locate(chunk), chunk.mask, u64::MAX);
                }
                for chunk in masked {
                    copy_chunk::<DIRECTION>(locate(chunk), chunk.mask, _bzhi_u64(u64::MAX, chunk.mask.count_ones()));
                }
            }
        }
    }

    /// Copies a non-empty packed range of a list. `pointers` address the list's offset 0 and packed byte 0.
    ///
    /// # Safety
    /// The kernel contract.
    pub(crate) unsafe fn copy_chunk_range<const DIRECTION: Direction>(pointers: PointerPair, list: &ChunkList, range: Range<usize>) {
        let copy_partial = |&MaskedChunk { mask, offset, packed_start }: &MaskedChunk| {
            let start = range.start.max(packed_start as usize);
            let packed = make_low_mask(range.end.min((packed_start + mask.count_ones()) as usize) - start);
            let mask = _pdep_u64(packed << (start - packed_start as usize), mask);
            // SAFETY: both masks select only the part of the chunk that is in `range`.
            unsafe { copy_chunk::<DIRECTION>(pointers.advance_by::<DIRECTION>(offset as isize, start), mask, packed) };
        };
        let chunks = &list.chunks[list.find_index(range.start)..=list.find_index(range.end - 1)];
        copy_partial(&chunks[0]);
        if let [_, middle @ .., last] = chunks {
            // SAFETY: the middle chunks lie entirely in `range`.
            unsafe { copy_whole_chunks::<DIRECTION>(pointers, middle, &Axis::ONCE) };
            copy_partial(last);
        }
    }
}
