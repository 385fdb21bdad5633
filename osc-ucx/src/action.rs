//! What an operation does to the target's memory. The origin runs it if it has mapped that, and otherwise the target.

use tandem_common_ucx::{Buffer, Process, Reduction, Scratch};

use crate::control::Control;

/// An accumulate operation releases the target's lock after this many bytes, which also fit the L1 cache.
const SEGMENT_BYTES: usize = 16 << 10;
/// Smaller blocks are packed before they are reduced.
const MIN_DIRECT_BLOCK_BYTES: usize = 128;

/// Returns the reduction that a code names in every process, which is valid while there are windows. It may be called on the progress thread.
pub type FindReduction = fn(code: u16) -> Option<&'static Reduction>;

#[derive(Clone, Copy)]
pub enum Action<'r> {
    Put,
    Get,
    AtomicGet {
        element_size: u16,
    },
    Replace {
        element_size: u16,
    },
    Reduce {
        code: u16,
        reduction: &'r Reduction,
    },
    /// The operand contains the expected value, and then the new one.
    CompareAndSwap,
}

impl Action<'_> {
    /// The multiple of bytes at which an operation may be split.
    #[inline(always)]
    pub(crate) fn get_split_size(self) -> usize {
        let element_size = match self {
            Self::Put | Self::Get | Self::CompareAndSwap => 1,
            Self::AtomicGet { element_size } | Self::Replace { element_size } => element_size.into(),
            Self::Reduce { reduction, .. } => reduction.element_size(),
        };
        if element_size.is_power_of_two() { element_size.max(64) } else { element_size }
    }

    /// The size of the operand for `len` bytes of the target.
    #[inline(always)]
    pub(crate) fn get_operand_len(self, len: usize) -> usize {
        match self {
            Self::Get | Self::AtomicGet { .. } => 0,
            Self::CompareAndSwap => 2 * len,
            _ => len,
        }
    }

    #[inline(always)]
    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::AtomicGet { .. })
    }

    /// Copies the target's previous bytes to `result`, unless that is empty, and then updates them.
    ///
    /// # Safety
    /// The buffers are valid host memory and do not overlap. `operand` has the size that [`Self::get_operand_len`]
    /// returns, and `result` that of `target` or none.
    #[inline(always)]
    pub(crate) unsafe fn run(self, process: &Process, control: &Control, [operand, target, result]: [&Buffer; 3]) {
        // SAFETY: the caller's guarantees are those of these calls.
        unsafe {
            match self {
                Self::Put => operand.copy_to(target),
                Self::Get => target.copy_to(result),
                _ if target.len() <= SEGMENT_BYTES => self.update(process, control, [operand, target, result]),
                _ => self.update_in_segments(process, control, [*operand, *target, *result]),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn update_in_segments(self, process: &Process, control: &Control, buffers: [Buffer; 3]) {
        let (len, segment_len) = (buffers[1].len(), SEGMENT_BYTES - SEGMENT_BYTES % self.get_split_size());
        for start in (0..len).step_by(segment_len) {
            let segments =
                buffers.map(|buffer| buffer.slice(start.min(buffer.len())..(start + segment_len).min(buffer.len())));
            // SAFETY: the segments are equal ranges of the caller's buffers.
            unsafe { self.update(process, control, segments.each_ref()) }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn update(self, process: &Process, control: &Control, [operand, target, result]: [&Buffer; 3]) {
        let len = target.len();
        control.run_atomically(
            #[inline(always)]
            // SAFETY: the caller guarantees the buffers.
            || unsafe {
                if !result.is_empty() {
                    target.copy_to(result);
                }
                match self {
                    Self::Put | Self::Get | Self::AtomicGet { .. } => {}
                    Self::Replace { .. } => operand.copy_to(target),
                    Self::CompareAndSwap => {
                        let get_bytes = |buffer: &Buffer| std::slice::from_raw_parts(buffer.base_and_offset().0, len);
                        if get_bytes(operand) == get_bytes(target) {
                            operand.slice(len..2 * len).copy_to(target);
                        }
                    }
                    Self::Reduce { reduction, .. } => {
                        match (reduction.builtin, operand.as_contiguous(), target.as_contiguous()) {
                            (Some(builtin), Some(left), Some(right)) => (builtin.kernel)(left, right, right, len),
                            _ => reduce_staged(process, reduction, *operand, *target),
                        }
                    }
                }
            },
        );
    }
}

/// # Safety
/// Both buffers are valid, and contain the same number of the reduction's elements.
#[inline(never)]
unsafe fn reduce_staged(process: &Process, reduction: &Reduction, operand: Buffer, target: Buffer) {
    let len = target.len();
    // SAFETY: the caller guarantees the buffers, and each staging buffer has their size.
    unsafe {
        let stage = |buffer: &Buffer| {
            let staging = Scratch::new(process, len);
            buffer.pack(0, staging.start(), len);
            staging
        };
        let Some(builtin) = reduction.builtin else {
            // The runtime's operator needs aligned elements, which a batch of commands does not have.
            let result = reduction.apply(process, &stage(&operand).buffer(), &target, &target);
            return result.expect("`FindReduction` returns only operators that are defined on their type");
        };
        let is_parallel = operand
            .offset_by(target.base_and_offset().0.addr().wrapping_sub(operand.base_and_offset().0.addr()) as isize)
            == target;
        let has_large_blocks = target
            .layout()
            .is_none_or(|layout| layout.plan().size() >= MIN_DIRECT_BLOCK_BYTES * layout.plan().block_count());
        if is_parallel && has_large_blocks {
            let base = operand.base_and_offset().0;
            return for_each_block(&target, |offset, right, len| {
                (builtin.kernel)(base.wrapping_offset(offset), right, right, len)
            });
        }
        let staged_operand = operand.as_contiguous().is_none().then(|| stage(&operand));
        let mut left = staged_operand.as_ref().map_or(operand.base_and_offset().0, Scratch::start);
        if has_large_blocks {
            for_each_block(&target, |_, right, len| {
                (builtin.kernel)(left, right, right, len);
                left = left.add(len);
            });
        } else {
            let right = stage(&target);
            (builtin.kernel)(left, right.start(), right.start(), len);
            target.unpack(0, right.start(), len);
        }
    }
}

/// Visits the offset from the base, the address and the size of each contiguous block, in packed order.
#[inline(always)]
fn for_each_block(buffer: &Buffer, mut visit: impl FnMut(isize, *mut u8, usize)) {
    let (base, start) = buffer.base_and_offset();
    match buffer.layout() {
        None => visit(0, base, buffer.len()),
        Some(layout) => layout.plan().for_each_strided(start, buffer.len(), |group| {
            group.offsets().for_each(|offset| visit(offset, base.wrapping_offset(offset), group.len))
        }),
    }
}
