//! Copies the columns of a matrix in tiles, so that a cache line is fetched once for all the columns that share it.

use super::{Axis, CACHE_LINE_BYTES, Direction, PACK, PointerPair, SAME_LAYOUT, blocks};
use crate::Isa;

/// Rows per strip in the scalar fallback. A large power-of-two stride maps all rows to one L1 cache set, so this must
/// not exceed the associativity.
const STRIP_ROWS: usize = 8;

/// Blocks of this size, such as complex doubles, move faster one by one than in tiles of 32-byte vectors, unless they are few.
const WIDE_BLOCK_BYTES: usize = 16;
const MAX_TILED_WIDE_BLOCKS: usize = 256;

/// Whether adjacent columns, `across` bytes apart, share cache lines, while the blocks of one column, `down` bytes
/// apart, do not.
#[inline]
pub(crate) fn is_transpose(down: isize, across: isize) -> bool {
    across.unsigned_abs() <= CACHE_LINE_BYTES / 2 && down.unsigned_abs() >= CACHE_LINE_BYTES
}

/// Copies a block of `len` bytes at every point of a grid whose inner loop runs `down` a column.
///
/// # Safety
/// The kernel contract.
pub(crate) unsafe fn copy_columns<const DIRECTION: Direction>(
    isa: Isa,
    pointers: PointerPair,
    len: usize,
    down: &Axis,
    across: &Axis,
) {
    // SAFETY: each path visits the points of the same grid.
    unsafe {
        let is_adjacent = across.layout_stride::<DIRECTION>() == len as isize;
        if is_adjacent && DIRECTION == SAME_LAYOUT {
            return blocks::copy_grid(isa, pointers, len * across.count, down, &Axis::ONCE);
        }
        let (stored, loaded) = if DIRECTION == PACK { (down, across) } else { (across, down) };
        if is_adjacent
            && len == WIDE_BLOCK_BYTES
            && isa != Isa::Avx512
            && down.count * across.count > MAX_TILED_WIDE_BLOCKS
        {
            match stored.count {
                8.. => return copy_strips::<8>(pointers, *stored, *loaded),
                4.. => return copy_strips::<4>(pointers, *stored, *loaded),
                _ => {}
            }
        }
        #[cfg(target_arch = "x86_64")]
        if is_adjacent && let Some(kernel) = x86::select_kernel(isa, len, down.count.min(across.count)) {
            return kernel(pointers, down, across, DIRECTION == PACK);
        }
        for (pointers, across) in across.split_strips(pointers, 4 * STRIP_ROWS) {
            for (pointers, down) in down.split_strips(pointers, STRIP_ROWS) {
                blocks::copy_grid(isa, pointers, len, &down, &across);
            }
        }
    }
}

/// Writes `COUNT` blocks at a time that are consecutive along `stored`. The last strip overlaps the previous one.
///
/// # Safety
/// The kernel contract, for a grid of [`WIDE_BLOCK_BYTES`] blocks that has at least `COUNT` along `stored`.
#[inline(never)]
unsafe fn copy_strips<const COUNT: usize>(pointers: PointerPair, stored: Axis, loaded: Axis) {
    for first in (0..stored.count).step_by(COUNT) {
        for strip in loaded.iter_pointers(pointers.advance(stored.step.scale(first.min(stored.count - COUNT)))) {
            for index in 0..COUNT {
                let source = strip.advance(stored.step.scale(index)).source;
                // SAFETY: the block is in the grid, and the target's step along `stored` is the block size.
                unsafe {
                    strip.target.add(index * WIDE_BLOCK_BYTES).copy_from_nonoverlapping(source, WIDE_BLOCK_BYTES)
                };
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Axis, Isa, PointerPair};
    use crate::isa::compiled_for;
    use std::arch::x86_64::*;

    /// The bytes of each row that one pass over all rows copies.
    const BAND_BYTES: usize = 256;

    type Kernel = unsafe fn(pointers: PointerPair, down: &Axis, across: &Axis, is_packing: bool);

    /// The widest kernel for adjacent columns of `len`-byte blocks whose tile has at most `side` rows and columns.
    pub(super) fn select_kernel(isa: Isa, len: usize, side: usize) -> Option<Kernel> {
        Some(match (isa, len, side) {
            (Isa::Avx512, 4, 16..) => avx512::<16>,
            (Isa::Avx512, 8, 8..) => avx512::<8>,
            (Isa::Avx512, 16, 4..) => avx512::<4>,
            (Isa::Portable, ..) => return None,
            (_, 4, 8..) => avx2::<8>,
            (_, 8, 4..) => avx2::<4>,
            (_, 16, 2..) => avx2::<2>,
            _ => return None,
        })
    }

    compiled_for! { Avx2,
        /// # Safety
        /// The kernel contract.
        unsafe fn avx2<const SIDE: usize>(pointers: PointerPair, down: &Axis, across: &Axis, is_packing: bool) {
            // SAFETY: the caller guarantees the instruction set and that the arguments are valid.
            unsafe { copy_tiles::<__m256i, SIDE>(pointers, *down, *across, is_packing) }
        }
    }
    compiled_for! { Avx512,
        /// # Safety
        /// The kernel contract.
        unsafe fn avx512<const SIDE: usize>(pointers: PointerPair, down: &Axis, across: &Axis, is_packing: bool) {
            // SAFETY: the caller guarantees the instruction set and that the arguments are valid.
            unsafe { copy_tiles::<__m512i, SIDE>(pointers, *down, *across, is_packing) }
        }
    }

    trait Vector: Copy {
        /// Interleaves two vectors of `SIDE` elements: first their low halves, then their high halves.
        ///
        /// # Safety
        /// The CPU supports the vector type.
        unsafe fn zip<const SIDE: usize>(self, other: Self) -> [Self; 2];
    }

    impl Vector for __m256i {
        #[inline(always)]
        unsafe fn zip<const SIDE: usize>(self, other: Self) -> [Self; 2] {
            // SAFETY: the caller guarantees the instruction set and that the arguments are valid.
            unsafe {
                let (low, high) = match SIDE {
                    8 => (_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other)),
                    4 => (_mm256_unpacklo_epi64(self, other), _mm256_unpackhi_epi64(self, other)),
                    _ => (self, other),
                };
                [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
            }
        }
    }

    impl Vector for __m512i {
        #[inline(always)]
        unsafe fn zip<const SIDE: usize>(self, other: Self) -> [Self; 2] {
            let words = 16 / SIDE;
            let low: [u32; 16] = std::array::from_fn(|word| {
                let element = word / words;
                (element % 2 * 16 + element / 2 * words + word % words) as u32
            });
            // SAFETY: the caller guarantees AVX-512, and `low` has 64 bytes.
            unsafe {
                let low = _mm512_loadu_si512(low.as_ptr().cast());
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                [_mm512_permutex2var_epi32(self, low, other), _mm512_permutex2var_epi32(self, high, other)]
            }
        }
    }

    /// Covers the grid with square tiles. The last tile in each dimension overlaps the previous one.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline(always)]
    unsafe fn copy_tiles<V: Vector, const SIDE: usize>(
        pointers: PointerPair,
        down: Axis,
        across: Axis,
        is_packing: bool,
    ) {
        // A vector is part of a row in the layout, and part of a column in the packed buffer.
        let (loads, stores) = if is_packing { (down, across) } else { (across, down) };
        let band = BAND_BYTES / size_of::<V>() * SIDE;
        for first in (0..across.count).step_by(band) {
            for row in (0..down.count).step_by(SIDE) {
                let pointers = pointers.advance(down.step.scale(row.min(down.count - SIDE)));
                for column in (first..across.count.min(first + band)).step_by(SIDE) {
                    let corner = pointers.advance(across.step.scale(column.min(across.count - SIDE)));
                    // SAFETY: the tile lies within the grid.
                    unsafe { copy_tile::<V, SIDE>(corner, loads.step.source, stores.step.target) };
                }
            }
        }
    }

    /// # Safety
    /// The kernel contract.
    #[inline(always)]
    unsafe fn copy_tile<V: Vector, const SIDE: usize>(corner: PointerPair, source_step: isize, target_step: isize) {
        // SAFETY: the caller guarantees `SIDE` valid vectors at both pointers, at the given steps.
        unsafe {
            let mut vectors: [V; SIDE] = std::array::from_fn(|index| {
                corner.source.wrapping_offset(index as isize * source_step).cast::<V>().read_unaligned()
            });
            for _ in 0..SIDE.ilog2() {
                let before = vectors;
                for index in 0..SIDE / 2 {
                    [vectors[2 * index], vectors[2 * index + 1]] = before[index].zip::<SIDE>(before[index + SIDE / 2]);
                }
            }
            for (index, vector) in vectors.into_iter().enumerate() {
                corner.target.wrapping_offset(index as isize * target_step).cast::<V>().write_unaligned(vector);
            }
        }
    }
}
