//! The reductions that UCC is known to compute correctly. For any other, it may report success without reducing.

use tandem_common_ucx::{Buffer, Scratch};
use tandem_datatype::reduce::{Operation, Scalar};
use ucc_sys::*;

use super::request::{UccRequest, get_in_place_flag, make_buffer_info, make_predefined_datatype};
use crate::operation::{Operands, ReduceScatter};
use crate::selection::is_integer;

/// Some of UCC's algorithms use 32-bit counts.
const MAX_BYTES: usize = 1 << 30;

fn to_ucc_datatype(scalar: Scalar) -> Option<ucc_datatype_t> {
    use Scalar::*;
    Some(make_predefined_datatype(match scalar {
        I8 => 0,
        I16 => 1,
        I32 => 2,
        I64 => 3,
        U8 => 5,
        U16 => 6,
        U32 => 7,
        U64 => 8,
        F32 => 11,
        F64 => 12,
        ComplexF32 => 15,
        ComplexF64 => 16,
        _ => return None,
    }))
}

/// UCC puts each rank's local operand first, so the operation must be bitwise commutative. That excludes the
/// floating-point minimum and maximum, because of signed zeros and NaNs, and the complex product.
fn to_ucc_operator(operation: Operation, scalar: Scalar) -> Option<ucc_reduction_op_t> {
    match operation {
        Operation::Sum => Some(UCC_OP_SUM),
        Operation::Prod if !matches!(scalar, Scalar::ComplexF32 | Scalar::ComplexF64) => Some(UCC_OP_PROD),
        _ if !is_integer(scalar) => None,
        Operation::Min => Some(UCC_OP_MIN),
        Operation::Max => Some(UCC_OP_MAX),
        Operation::BitAnd => Some(UCC_OP_BAND),
        Operation::BitOr => Some(UCC_OP_BOR),
        Operation::BitXor => Some(UCC_OP_BXOR),
        _ => None,
    }
}

pub(super) struct UccReduction<'r> {
    request: &'r UccRequest<'r>,
    operands: &'r Operands,
    scalar: Scalar,
    datatype: ucc_datatype_t,
    arguments: ucc_coll_args_t,
}

fn get_address(buffer: &Buffer) -> *mut u8 {
    buffer.as_contiguous().expect("the datatype of a builtin reduction is contiguous")
}

impl<'r> UccReduction<'r> {
    pub fn try_new(request: &'r UccRequest<'r>, operands: &'r Operands) -> Option<Self> {
        let builtin = operands.reduction.builtin?;
        let (scalar, len) = (builtin.scalar, operands.input.len());
        // A team created after initialization would round differently from the schedules that ran the earlier calls.
        if len > MAX_BYTES || !is_integer(scalar) && !request.is_team_created_at_init() {
            return None;
        }
        let mut arguments = ucc_coll_args_t { op: to_ucc_operator(builtin.operation, scalar)?, ..Default::default() };
        let datatype = to_ucc_datatype(scalar)?;
        arguments.src.info = make_buffer_info(get_address(&operands.input), len / scalar.size(), datatype);
        arguments.dst.info = make_buffer_info(get_address(&operands.output), len / scalar.size(), datatype);
        Some(Self { request, operands, scalar, datatype, arguments })
    }

    /// If the NIC cannot access the input, makes the arguments name a copy, which is returned.
    ///
    /// # Safety
    /// The input is readable.
    unsafe fn stage_input(&mut self) -> Option<Scratch<'r>> {
        let input = &self.operands.input;
        let copy =
            self.request.is_unregistrable(input).then(|| Scratch::new(self.request.common_module, input.len()))?;
        // SAFETY: the caller guarantees the input, and the copy has its length.
        unsafe { input.copy_to(&copy.buffer()) };
        self.arguments.src.info.buffer = copy.start().cast();
        Some(copy)
    }

    /// # Safety
    /// The operands are valid for `coll_type`.
    async unsafe fn perform(mut self, coll_type: ucc_coll_type_t, root: usize, has_output: bool) {
        let Operands { input, output, .. } = self.operands;
        let is_in_place = has_output && get_address(input) == get_address(output);
        let flags = get_in_place_flag(is_in_place);
        // SAFETY: `arguments` describe the operands, which the caller guarantees to be valid, or copies of them.
        unsafe {
            let mut input_copy = self.stage_input();
            let output_copy = match is_in_place {
                true => input_copy.take(),
                false => (has_output && self.request.is_unregistrable(output))
                    .then(|| Scratch::new(self.request.common_module, output.len())),
            };
            if let Some(copy) = &output_copy {
                self.arguments.dst.info.buffer = copy.start().cast();
            }
            self.request
                .perform(ucc_coll_args_t { coll_type, root: root as u64, flags, ..self.arguments }, || ())
                .await;
            if let Some(copy) = output_copy.filter(|_| self.request.is_ok()) {
                copy.buffer().copy_to(output);
            }
        }
    }

    /// # Safety
    /// The operands are valid, and `root` is a rank.
    pub async unsafe fn reduce(self, root: usize) {
        let is_root = self.request.rank == root;
        // SAFETY: the caller guarantees a valid input on every rank and a valid output on `root`.
        unsafe { self.perform(UCC_COLL_TYPE_REDUCE, root, is_root) }.await
    }

    /// Does nothing if the ranks would round differently.
    ///
    /// # Safety
    /// The operands are valid.
    pub async unsafe fn allreduce(self) {
        if is_integer(self.scalar) || self.request.has_consistent_float_allreduce() {
            // SAFETY: the caller guarantees a valid input and output on every rank.
            unsafe { self.perform(UCC_COLL_TYPE_ALLREDUCE, 0, true) }.await
        }
    }

    /// # Safety
    /// `call.operands` are those that were passed to `try_new`. They and `call.blocks` are valid.
    pub async unsafe fn reduce_scatter(mut self, call: &ReduceScatter<'_>) {
        let (common_module, size, local_len) =
            (self.request.common_module, self.request.size, call.blocks.get(self.request.rank).len());
        // In place, UCC would store the result in the local rank's block, but MPI requires it at the start of the
        // buffer.
        let is_staged = call.in_place || self.request.is_unregistrable(&self.operands.output);
        let scratch = is_staged.then(|| Scratch::new(common_module, local_len));
        let output = scratch.as_ref().map_or(get_address(&self.operands.output), Scratch::start);
        let counts = Scratch::new(common_module, size * size_of::<u64>());
        self.arguments.coll_type = UCC_COLL_TYPE_REDUCE_SCATTERV;
        self.arguments.dst.info_v = ucc_coll_buffer_info_v_t {
            buffer: output.cast(),
            counts: counts.start().cast(),
            datatype: self.datatype,
            ..Default::default()
        };
        // SAFETY: `counts` has an entry for each rank, `scratch` fits the local block, and the caller guarantees the
        // operands.
        unsafe {
            for rank in 0..size {
                counts.start().cast::<u64>().add(rank).write((call.blocks.get(rank).len() / self.scalar.size()) as u64);
            }
            let _input_copy = self.stage_input();
            self.request.perform(self.arguments, || ()).await;
            if let Some(scratch) = scratch.filter(|_| self.request.is_ok()) {
                scratch.buffer().copy_to(&self.operands.output);
            }
        }
    }
}
