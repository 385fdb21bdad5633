//! Copies the short fields of an array of structs, several fields per pass, with their offsets in registers.
//!
//! Consecutive stores then go to the same cache line, which is faster than one pass per field.

use super::{Axis, Direction, PACK, PointerPair, UNPACK};
use std::ops::Range;

/// The width of each class of moves. A pass has at most `MAX_MOVES` of each.
const WIDTHS: [usize; 4] = [16, 8, 4, 1];
const MAX_MOVES: usize = 2;
/// A longer field does not fit one pass.
pub(crate) const MAX_FIELD_BYTES: usize = MAX_MOVES * WIDTHS[0] + WIDTHS[1];

type MoveOffsets = [[isize; MAX_MOVES]; WIDTHS.len()];
type Kernel = unsafe fn(PointerPair, source_offsets: &MoveOffsets, target_offsets: &MoveOffsets, rows: &Axis);

/// Expands to nested arrays with one `copy_moves` for each combination of counts.
macro_rules! kernel_table {
    ($a:literal $b:literal $c:literal $d:literal) => { copy_moves::<$a, $b, $c, $d> as Kernel };
    ($($count:literal)*) => { [kernel_table!($($count)* 0), kernel_table!($($count)* 1), kernel_table!($($count)* 2)] };
}

/// The moves that one loop over the structs performs.
#[derive(Default)]
pub(crate) struct Pass {
    counts: [usize; WIDTHS.len()],
    memory_offsets: MoveOffsets,
    packed_offsets: MoveOffsets,
}

impl Pass {
    /// Covers the fields of up to `MAX_FIELD_BYTES` with moves. A field is a memory offset and a packed range.
    pub fn from_fields(fields: impl Iterator<Item = (isize, Range<usize>)>) -> Vec<Self> {
        let mut passes = Vec::<Self>::with_capacity(1);
        for (memory_offset, packed) in fields.filter(|(_, packed)| packed.len() <= MAX_FIELD_BYTES) {
            let (len, mut covered_len) = (packed.len(), 0);
            while covered_len < len {
                // A last move that overlaps the previous one replaces several narrower moves.
                let class = match len - covered_len {
                    9.. if len >= 16 => 0,
                    5.. if len >= 8 => 1,
                    2.. if len >= 4 => 2,
                    _ => 3,
                };
                let pass = match passes.last_mut() {
                    Some(pass) if pass.counts[class] < MAX_MOVES => pass,
                    _ => passes.push_mut(Self::default()),
                };
                let (start, index) = (covered_len.min(len - WIDTHS[class]), pass.counts[class]);
                pass.memory_offsets[class][index] = memory_offset + start as isize;
                pass.packed_offsets[class][index] = (packed.start + start) as isize;
                pass.counts[class] += 1;
                covered_len = start + WIDTHS[class];
            }
        }
        passes
    }

    /// Performs the moves in every row.
    ///
    /// # Safety
    /// The kernel contract.
    #[inline]
    pub unsafe fn copy_rows<const DIRECTION: Direction>(&self, pointers: PointerPair, rows: &Axis) {
        static KERNELS: [[[[Kernel; 3]; 3]; 3]; 3] = kernel_table!();
        let select_offsets = |is_packed| if is_packed { &self.packed_offsets } else { &self.memory_offsets };
        let [a, b, c, d] = self.counts;
        // SAFETY: every move lies within a field, which the caller guarantees in every row.
        unsafe {
            KERNELS[a][b][c][d](pointers, select_offsets(DIRECTION == UNPACK), select_offsets(DIRECTION == PACK), rows)
        }
    }
}

/// Performs the first `A`, `B`, `C` and `D` moves of the four classes, in every row.
///
/// # Safety
/// The kernel contract.
unsafe fn copy_moves<const A: usize, const B: usize, const C: usize, const D: usize>(
    pointers: PointerPair,
    &source_offsets: &MoveOffsets,
    &target_offsets: &MoveOffsets,
    rows: &Axis,
) {
    for PointerPair { source, target } in rows.iter_pointers(pointers) {
        for (class, count) in [A, B, C, D].into_iter().enumerate() {
            for index in 0..count {
                let (source, target) = (
                    source.wrapping_offset(source_offsets[class][index]),
                    target.wrapping_offset(target_offsets[class][index]),
                );
                // SAFETY: the caller guarantees this move in every row.
                unsafe { target.copy_from_nonoverlapping(source, WIDTHS[class]) };
            }
        }
    }
}
