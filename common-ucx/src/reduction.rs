//! Applies a reduction to buffers of any layout: by a vector kernel, or through the runtime.

use tandem_datatype::reduce::{self, Kernel, Operation, Scalar};

use crate::list::Handle;
use crate::process::Process;
use crate::request::ReduceOnReceive;
use crate::{Buffer, CompiledDatatype, Datatype, Operator, Result, Scratch};

/// Elements are staged for the runtime's operator about this many bytes at a time.
const STAGING_BYTES: usize = 16 << 10;

/// An operation and scalar type that tandem reduces itself.
#[derive(Clone, Copy)]
pub struct Builtin {
    pub operation: Operation,
    pub scalar: Scalar,
    pub kernel: Kernel,
}

impl Builtin {
    pub fn new(operation: Operation, scalar: Scalar) -> Option<Self> {
        reduce::find_kernel(operation, scalar).map(|kernel| Self { operation, scalar, kernel })
    }
}

/// An operator on elements of one datatype.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub operator: Operator,
    pub datatype: Datatype,
    pub element: Handle<CompiledDatatype>,
    /// Set only if the datatype is a contiguous array of one scalar type.
    pub builtin: Option<Builtin>,
    pub commutative: bool,
}

impl Reduction {
    #[inline]
    pub fn element_size(&self) -> usize {
        self.element.plan().size()
    }

    /// Describes a receive that reduces with `operand`, if there is a built-in kernel and `operand` is contiguous.
    #[inline]
    pub fn reduce_on_receive(&self, operand: &Buffer, incoming_is_left: bool) -> Option<ReduceOnReceive> {
        Some(ReduceOnReceive { kernel: self.builtin?.kernel, operand: operand.as_contiguous()?, incoming_is_left })
    }

    /// Computes `result = left operator right`. `result` may equal either operand.
    ///
    /// # Safety
    /// The operator and datatype have not been freed. The buffers are valid, contain the same number of whole elements,
    /// and are either packed or in the datatype's layout.
    #[inline(always)]
    pub unsafe fn apply(&self, process: &Process, left: &Buffer, right: &Buffer, result: &Buffer) -> Result<()> {
        // SAFETY: the caller guarantees valid buffers of equal length, and `result` may equal an operand in both paths.
        unsafe {
            match (self.builtin, left.as_contiguous(), right.as_contiguous(), result.as_contiguous()) {
                _ if result.is_empty() => {}
                (Some(builtin), Some(left), Some(right), Some(out)) => (builtin.kernel)(left, right, out, result.len()),
                _ => return self.apply_through_runtime(process, [*left, *right, *result]),
            }
        }
        Ok(())
    }

    /// The runtime's operator expects the datatype's layout, and overwrites its right operand. It often writes an
    /// element's padding too, so it runs on `result` itself only if that has no gaps.
    ///
    /// # Safety
    /// As for [`Self::apply`].
    #[inline(never)]
    unsafe fn apply_through_runtime(self, process: &Process, buffers: [Buffer; 3]) -> Result<()> {
        let [left, right, result] = &buffers;
        let (size, extent) = (self.element_size(), self.element.plan().extent());
        let element_count = result.len() / size;
        let left_base = self.find_base(left, element_count);
        let result_base = self.find_base(result, element_count).filter(|_| result.as_contiguous().is_some());
        let result_base = result_base.filter(|_| result != left || result == right);
        let max_batch_bytes =
            if left_base.is_some() && result_base.is_some() && result == right { 1 << 30 } else { STAGING_BYTES };
        let batch_count =
            if extent == 0 { 1 } else { (max_batch_bytes / size.max(extent.unsigned_abs())).clamp(1, element_count) };
        let [left_staging, result_staging] =
            [left_base, result_base].map(|base| base.is_none().then(|| self.allocate_staging(process, batch_count)));
        for first in (0..element_count).step_by(batch_count) {
            let count = batch_count.min(element_count - first);
            let range = first * size..(first + count) * size;
            let [left_base, right_base] =
                [(left_base, &left_staging), (result_base, &result_staging)].map(|(base, staging)| {
                    let in_place = || base.unwrap_or_default().wrapping_offset(first as isize * extent);
                    staging.as_ref().map_or_else(in_place, |(_, base)| *base)
                });
            let accumulator = self.element.buffer(right_base, count)?;
            // SAFETY: each staging buffer has capacity for `batch_count` elements, and `range` is within the caller's
            // buffers. A copy between equal buffers does nothing.
            unsafe {
                if left_staging.is_some() {
                    left.slice(range.clone()).copy_to(&self.element.buffer(left_base, count)?);
                }
                right.slice(range.clone()).copy_to(&accumulator);
                process.runtime().reduce(self.operator, self.datatype, left_base, right_base, count)?;
                accumulator.copy_to(&result.slice(range));
            }
        }
        Ok(())
    }

    /// The base address of the `count` elements in `buffer`, if they are in the datatype's layout.
    fn find_base(&self, buffer: &Buffer, count: usize) -> Option<*mut u8> {
        let (plan, (base, offset)) = (self.element.plan(), buffer.base_and_offset());
        match buffer.layout() {
            // The operator may read an element's padding, which a packed buffer does not have.
            None if plan.extent() == plan.size() as isize => {
                Some(base.wrapping_offset(-plan.contiguous_offset(count)?))
            }
            Some(layout) if layout == self.element => {
                Some(base.wrapping_offset((offset / plan.size()) as isize * plan.extent()))
            }
            _ => None,
        }
    }

    /// Allocates memory for `count` elements in the datatype's layout, and returns it with the aligned base address.
    fn allocate_staging<'h>(&self, process: &'h Process, count: usize) -> (Scratch<'h>, *mut u8) {
        const ALIGNMENT: usize = 64;
        let (bounds, extent) = (self.element.plan().true_bounds(), self.element.plan().extent());
        let last = extent * (count as isize - 1);
        let padding = extent.abs().min(1 << 20);
        let (low, high) = (bounds.start + last.min(0) - padding, bounds.end + last.max(0) + padding);
        let memory = Scratch::new(process, high.abs_diff(low) + ALIGNMENT);
        let base = memory.start().wrapping_offset(-low);
        (memory, base.wrapping_add(base.addr().wrapping_neg() % ALIGNMENT))
    }
}
