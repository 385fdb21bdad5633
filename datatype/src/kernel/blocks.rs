//! Kernels that copy one block at a time, with a load and store width that is selected once per call.

use super::contiguous::{copy_bulk, copy_head_and_tail};
#[cfg(target_arch = "x86_64")]
use super::masked::Masked;
use super::prefetch::prefetch;
use super::{Axis, CACHE_LINE_BYTES, Direction, PointerPair, UNPACK};
use crate::isa::{Isa, compiled_for};

/// One block of an [`Indexed`] shape. Its packed bytes start at the previous block's `packed_end`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub offset: isize,
    pub packed_end: usize,
}
use std::ops::RangeInclusive;
use std::sync::atomic::{Ordering, compiler_fence};

/// From this length, the unrolled loop of `copy_bulk` repays its call.
const MIN_BULK_BLOCK_BYTES: usize = 2048;
/// This many blocks, each in its own cache line, exceed the L1 cache, and the hardware prefetcher does not run far
/// enough ahead. Software prefetching slows fewer blocks, and those with longer strides.
const MIN_PREFETCH_BLOCKS: usize = 512;
const PREFETCH_STRIDES: RangeInclusive<usize> = CACHE_LINE_BYTES + 1..=2048;
const PREFETCH_DISTANCE_BLOCKS: usize = 64;

/// Defines a kernel that is compiled for each instruction set and dispatched on an extra first argument, `isa`. The
/// body sees the discriminant of its instruction set as the constant `ISA`.
macro_rules! for_each_isa {
    ($(#[$doc:meta])* fn $name:ident$(<$direction:ident>)?($($argument:ident: $type:ty),*) $body:block) => {
        $(#[$doc])*
        ///
        /// # Safety
        /// The kernel contract.
        #[inline(always)]
        pub(crate) unsafe fn $name<$(const $direction: Direction)?>(isa: Isa, $($argument: $type),*) {
            #[inline(always)]
            unsafe fn body<const ISA: u8, $(const $direction: Direction)?>($($argument: $type),*) $body
            #[inline(never)]
            unsafe fn portable<$(const $direction: Direction)?>($($argument: $type),*) {
                // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
                unsafe { body::<{ Isa::Portable as u8 }, $($direction)?>($($argument),*) }
            }
            compiled_for!(Avx2, unsafe fn avx2<$(const $direction: Direction)?>($($argument: $type),*) {
                // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
                unsafe { body::<{ Isa::Avx2 as u8 }, $($direction)?>($($argument),*) }
            });
            compiled_for!(Avx512, unsafe fn avx512<$(const $direction: Direction)?>($($argument: $type),*) {
                // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
                unsafe { body::<{ Isa::Avx512 as u8 }, $($direction)?>($($argument),*) }
            });
            // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
            unsafe {
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => avx512::<$($direction)?>($($argument),*),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => avx2::<$($direction)?>($($argument),*),
                    _ => portable::<$($direction)?>($($argument),*),
                }
            }
        }
    };
}

/// Calls `$function` with the `BlockCopier` for blocks of `$len` bytes. The constant `ISA` must be in scope.
macro_rules! with_block_copier {
    ($len:expr, $function:ident::<_ , $parameter:ident>$arguments:tt) => {
        match $len {
            #[cfg(target_arch = "x86_64")]
            3 | 5..8 | 9..16 if ISA == Isa::Avx512 as u8 => $function::<Masked<16>, $parameter>$arguments,
            #[cfg(target_arch = "x86_64")]
            17..32 if ISA == Isa::Avx512 as u8 => $function::<Masked<32>, $parameter>$arguments,
            #[cfg(target_arch = "x86_64")]
            33..64 if ISA == Isa::Avx512 as u8 => $function::<Masked<64>, $parameter>$arguments,
            1 => $function::<FixedWidth<1>, $parameter>$arguments,
            2 => $function::<FixedWidth<2>, $parameter>$arguments,
            3 => $function::<FixedWidth<2, 1>, $parameter>$arguments,
            4 => $function::<FixedWidth<4>, $parameter>$arguments,
            5..8 => $function::<HeadAndTail<4>, $parameter>$arguments,
            8 => $function::<FixedWidth<8>, $parameter>$arguments,
            12 => $function::<FixedWidth<8, 4>, $parameter>$arguments,
            9..16 => $function::<HeadAndTail<8>, $parameter>$arguments,
            16 => $function::<FixedWidth<16>, $parameter>$arguments,
            24 => $function::<FixedWidth<16, 8>, $parameter>$arguments,
            17..32 => $function::<HeadAndTail<16>, $parameter>$arguments,
            32 => $function::<FixedWidth<32>, $parameter>$arguments,
            40 => $function::<FixedWidth<32, 8>, $parameter>$arguments,
            48 => $function::<FixedWidth<32, 16>, $parameter>$arguments,
            33..64 => $function::<HeadAndTail<32>, $parameter>$arguments,
            64 => $function::<FixedWidth<64>, $parameter>$arguments,
            65..=128 => $function::<HeadAndTail<64>, $parameter>$arguments,
            _ => $function::<CacheLineLoop<ISA>, $parameter>$arguments,
        }
    };
}

/// The number of blocks in one iteration of an unrolled loop.
const BATCH_LEN: usize = 4;

/// Copies blocks whose length is in a range that the implementation defines.
pub(super) trait BlockCopier {
    const IS_UNROLLED: bool = true;
    /// The length of every block, if there is only one.
    const FIXED_LEN: Option<usize> = None;

    /// # Safety
    /// The kernel contract, and `len` is in the range of this implementation.
    unsafe fn copy_block(pointers: PointerPair, len: usize);

    /// # Safety
    /// As for [`Self::copy_block`], for each block.
    #[inline(always)]
    unsafe fn copy_batch(blocks: [PointerPair; BATCH_LEN], len: usize) {
        for pointers in blocks {
            // SAFETY: the caller guarantees each block.
            unsafe { Self::copy_block(pointers, len) };
        }
    }

    /// # Safety
    /// As for [`Self::copy_batch`], and the blocks are consecutive at the source.
    #[inline(always)]
    unsafe fn unpack_batch(blocks: [PointerPair; BATCH_LEN], len: usize) {
        // SAFETY: the caller guarantees each block.
        unsafe { Self::copy_batch(blocks, len) }
    }
}

/// For exactly `HEAD + TAIL` bytes: one or two moves that do not overlap.
struct FixedWidth<const HEAD: usize, const TAIL: usize = 0>;
/// For `WIDTH` to `2 * WIDTH` bytes: two moves that may overlap.
struct HeadAndTail<const WIDTH: usize>;
/// For more than a cache line.
struct CacheLineLoop<const ISA: u8>;

impl<const HEAD: usize, const TAIL: usize> BlockCopier for FixedWidth<HEAD, TAIL> {
    const FIXED_LEN: Option<usize> = Some(HEAD + TAIL);

    #[inline(always)]
    unsafe fn copy_block(PointerPair { source, target }: PointerPair, _: usize) {
        // SAFETY: the block has `HEAD + TAIL` bytes.
        unsafe {
            target.copy_from_nonoverlapping(source, HEAD);
            target.add(HEAD).copy_from_nonoverlapping(source.add(HEAD), TAIL);
        }
    }

    /// Blocks of up to 4 bytes are loaded in pairs, because the CPU can start only a few loads and stores per cycle.
    #[inline(always)]
    unsafe fn unpack_batch(blocks: [PointerPair; BATCH_LEN], len: usize) {
        // SAFETY: both loads lie within the `BATCH_LEN * len` consecutive bytes, and each store within its block.
        unsafe {
            if !matches!(HEAD + TAIL, 2..=4) {
                return Self::copy_batch(blocks, len);
            }
            let len = HEAD + TAIL;
            let load = |offset| u64::from_le_bytes(blocks[0].source.add(offset).cast::<[u8; 8]>().read());
            let pairs = [load(0), load(BATCH_LEN * len - 8) >> (64 - 16 * len)];
            for (index, PointerPair { target, .. }) in blocks.into_iter().enumerate() {
                let value = pairs[index / 2] >> (index % 2 * 8 * len);
                target.copy_from_nonoverlapping(value.to_le_bytes().as_ptr(), HEAD);
                target.add(HEAD).copy_from_nonoverlapping((value >> (8 * HEAD)).to_le_bytes().as_ptr(), TAIL);
            }
        }
    }
}

impl<const WIDTH: usize> BlockCopier for HeadAndTail<WIDTH> {
    #[inline(always)]
    unsafe fn copy_block(pointers: PointerPair, len: usize) {
        // SAFETY: both moves lie within the block.
        unsafe { copy_head_and_tail::<WIDTH>(pointers.source, pointers.target, len) }
    }
}

impl<const ISA: u8> BlockCopier for CacheLineLoop<ISA> {
    const IS_UNROLLED: bool = false;

    #[inline(always)]
    unsafe fn copy_block(pointers: PointerPair, len: usize) {
        // SAFETY: every move lies within the block.
        unsafe {
            if len >= MIN_BULK_BLOCK_BYTES {
                return copy_bulk(Isa::ALL[ISA as usize], pointers.source, pointers.target, len);
            }
            FixedWidth::<CACHE_LINE_BYTES>::copy_block(pointers, CACHE_LINE_BYTES);
            // Aligned cache lines of the target, between the first move and the last.
            let mut offset = CACHE_LINE_BYTES - pointers.target.addr() % CACHE_LINE_BYTES;
            while offset + CACHE_LINE_BYTES < len {
                FixedWidth::<CACHE_LINE_BYTES>::copy_block(pointers.advance_bytes(offset), CACHE_LINE_BYTES);
                offset += CACHE_LINE_BYTES;
                // Keeps the compiler from turning the loop into a call of `memcpy`.
                compiler_fence(Ordering::Release);
            }
            FixedWidth::<CACHE_LINE_BYTES>::copy_block(
                pointers.advance_bytes(len - CACHE_LINE_BYTES),
                CACHE_LINE_BYTES,
            );
        }
    }
}

/// Copies one block of any nonzero length.
///
/// # Safety
/// The kernel contract, for the instruction set `ISA`.
#[inline(always)]
unsafe fn copy_any_block<const ISA: u8>(pointers: PointerPair, len: usize) {
    // SAFETY: each arm passes a length in the range of its `BlockCopier`.
    unsafe {
        match len {
            65.. => CacheLineLoop::<ISA>::copy_block(pointers, len),
            #[cfg(target_arch = "x86_64")]
            _ if ISA == Isa::Avx512 as u8 => Masked::<64>::copy_block(pointers, len),
            32.. => HeadAndTail::<32>::copy_block(pointers, len),
            16.. => HeadAndTail::<16>::copy_block(pointers, len),
            8.. => HeadAndTail::<8>::copy_block(pointers, len),
            4.. => HeadAndTail::<4>::copy_block(pointers, len),
            2.. => HeadAndTail::<2>::copy_block(pointers, len),
            _ => FixedWidth::<1>::copy_block(pointers, len),
        }
    }
}

for_each_isa! {
    /// Copies one non-empty block.
    fn copy_single(pointers: PointerPair, len: usize) {
        // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
        unsafe { copy_any_block::<ISA>(pointers, len) }
    }
}

for_each_isa! {
    /// Copies a block of `len` bytes in each iteration of two nested loops.
    fn copy_grid(pointers: PointerPair, len: usize, inner: &Axis, outer: &Axis) {
        // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
        unsafe { with_block_copier!(len, copy_grid_with::<_, ISA>(pointers, len, *inner, *outer)) }
    }
}

/// # Safety
/// The kernel contract.
#[inline(always)]
unsafe fn copy_grid_with<M: BlockCopier, const ISA: u8>(pointers: PointerPair, len: usize, inner: Axis, outer: Axis) {
    let is_source_sparse = inner.step.source.unsigned_abs() > inner.step.target.unsigned_abs();
    let stride = if is_source_sparse { inner.step.source } else { inner.step.target };
    // With AVX-512 (measured on Zen 5), prefetching pays only for long rows of small blocks.
    let needs_prefetch = PREFETCH_STRIDES.contains(&stride.unsigned_abs())
        && if ISA == Isa::Avx512 as u8 {
            len <= 8 && inner.count >= 4 * MIN_PREFETCH_BLOCKS
        } else {
            len <= CACHE_LINE_BYTES
                && inner.count >= PREFETCH_DISTANCE_BLOCKS
                && inner.count * outer.count >= MIN_PREFETCH_BLOCKS
        };
    let prefetch_step = inner.step.scale(PREFETCH_DISTANCE_BLOCKS);
    // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
    unsafe {
        if needs_prefetch {
            copy_rows_with::<M>(
                pointers,
                len,
                inner,
                outer,
                #[inline(always)]
                |blocks| {
                    for block in blocks {
                        let ahead = block.advance(prefetch_step);
                        prefetch(if is_source_sparse { ahead.source } else { ahead.target }, 1);
                    }
                    M::copy_batch(blocks, len)
                },
            );
        } else if let Some(len @ 2..=4) = M::FIXED_LEN
            && inner.step.source == len as isize
        {
            copy_rows_with::<M>(
                pointers,
                len,
                inner,
                outer,
                #[inline(always)]
                |blocks| M::unpack_batch(blocks, len),
            );
        } else {
            copy_rows_with::<M>(
                pointers,
                len,
                inner,
                outer,
                #[inline(always)]
                |blocks| M::copy_batch(blocks, len),
            );
        }
    }
}

/// # Safety
/// The kernel contract.
#[inline(always)]
unsafe fn copy_rows_with<M: BlockCopier>(
    pointers: PointerPair,
    len: usize,
    inner: Axis,
    outer: Axis,
    copy_batch: impl Fn([PointerPair; BATCH_LEN]),
) {
    let batch_count = if M::IS_UNROLLED { inner.count / BATCH_LEN } else { 0 };
    for mut position in outer.iter_pointers(pointers) {
        for _ in 0..batch_count {
            copy_batch(std::array::from_fn(|index| position.advance(inner.step.scale(index))));
            position = position.advance(inner.step.scale(BATCH_LEN));
        }
        for _ in 0..inner.count - batch_count * BATCH_LEN {
            // SAFETY: the addresses of one iteration of the two loops.
            unsafe { M::copy_block(position, len) };
            position = position.advance(inner.step);
        }
    }
}

for_each_isa! {
    /// Copies a block of `len` bytes at each of `offsets`, in every row.
    fn copy_list<DIRECTION>(pointers: PointerPair, len: usize, offsets: &[i32], rows: &Axis) {
        // SAFETY: the same blocks, for which the caller guarantees the kernel contract.
        unsafe { with_block_copier!(len, copy_list_with::<_, DIRECTION>(pointers, len, offsets, *rows)) }
    }
}

/// # Safety
/// The kernel contract.
#[inline(always)]
unsafe fn copy_list_with<M: BlockCopier, const DIRECTION: Direction>(
    pointers: PointerPair,
    len: usize,
    offsets: &[i32],
    rows: Axis,
) {
    let (batches, remainder) = if M::IS_UNROLLED { offsets.as_chunks::<BATCH_LEN>() } else { (&[][..], offsets) };
    for mut position in rows.iter_pointers(pointers) {
        for batch in batches {
            let blocks =
                std::array::from_fn(|index| position.advance_by::<DIRECTION>(batch[index] as isize, index * len));
            // SAFETY: blocks of the list, which are consecutive in the packed bytes.
            unsafe { if DIRECTION == UNPACK { M::unpack_batch(blocks, len) } else { M::copy_batch(blocks, len) } };
            position = position.advance_by::<DIRECTION>(0, BATCH_LEN * len);
        }
        for (index, &offset) in remainder.iter().enumerate() {
            // SAFETY: a block of the list.
            unsafe { M::copy_block(position.advance_by::<DIRECTION>(offset as isize, index * len), len) };
        }
    }
}

for_each_isa! {
    /// Copies the packed range `start..end` of indexed blocks, in every row. `blocks[0]` begins at `start`, and
    /// `pointers` address the list's offset 0 and packed byte 0.
    fn copy_indexed<DIRECTION>(pointers: PointerPair, blocks: &[Block], start: usize, end: usize, rows: &Axis) {
        for row in rows.iter_pointers(pointers) {
            let mut packed = start;
            for block in blocks {
                let len = block.packed_end.min(end) - packed;
                // SAFETY: a block of the list, or the part of it before `end`.
                unsafe { copy_any_block::<ISA>(row.advance_by::<DIRECTION>(block.offset, packed), len) };
                packed = block.packed_end;
                if packed >= end {
                    break;
                }
            }
        }
    }
}
