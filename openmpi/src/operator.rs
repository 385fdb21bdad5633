//! Maps Open MPI's operations to tandem's reduction kernels.

use std::sync::OnceLock;

use tandem_common_ucx::{Builtin, CommonModule, Datatype, Operator, Reduction, Result};
use tandem_datatype::reduce::Scalar;

use crate::abi::{self, DatatypeLayout, INT8_ID, OPERATIONS, Op};
use crate::ompi::ompi;

fn parse_scalar(basic_name: &str) -> Option<Scalar> {
    Some(match basic_name.strip_prefix("OPAL_")? {
        "INT1" => Scalar::I8,
        "INT2" => Scalar::I16,
        "INT4" => Scalar::I32,
        "INT8" | "LONG" => Scalar::I64,
        "UINT1" | "BOOL" => Scalar::U8,
        "UINT2" => Scalar::U16,
        "UINT4" => Scalar::U32,
        "UINT8" | "UNSIGNED_LONG" => Scalar::U64,
        "FLOAT4" => Scalar::F32,
        "FLOAT8" => Scalar::F64,
        "FLOAT_COMPLEX" => Scalar::ComplexF32,
        "DOUBLE_COMPLEX" => Scalar::ComplexF64,
        _ => return None,
    })
}

/// 16 operations on each of 64 predefined datatypes.
const CODE_COUNT: usize = 16 * 64;

type KernelRow = [Option<Builtin>; OPERATIONS.len()];

/// The reduction kernels, indexed by type and operation.
pub struct Kernels {
    by_basic_type: Vec<KernelRow>,
    datatype_layout: DatatypeLayout,
    /// The id of `MPI_Offset`, which is signed although Open MPI describes it as unsigned.
    offset_id: i32,
    for_offsets: KernelRow,
    for_signed_bytes: KernelRow,
    /// The reductions of one-sided calls, by their code.
    pub by_code: Box<[OnceLock<Option<Box<Reduction>>>]>,
}

impl Kernels {
    pub fn new(basic_types: &[(String, usize)]) -> Self {
        let row = |scalar: Option<Scalar>| OPERATIONS.map(|operation| Builtin::new(operation, scalar?));
        let by_basic_type = basic_types.iter().map(|(name, _)| row(parse_scalar(name))).collect();
        let by_code = (0..CODE_COUNT).map(|_| OnceLock::new()).collect();
        // SAFETY: the pointer is to a static of Open MPI.
        let (offset_id, datatype_layout) = (unsafe { (*ompi().ompi_mpi_offset).id }, ompi().interface.datatype);
        Self {
            by_basic_type,
            by_code,
            datatype_layout,
            offset_id,
            for_offsets: row(Some(Scalar::I64)),
            for_signed_bytes: row(Some(Scalar::I8)),
        }
    }

    /// # Safety
    /// Both handles are live.
    #[inline(always)]
    pub unsafe fn make_reduction(
        &self,
        common_module: &CommonModule,
        op: *mut Op,
        datatype: Datatype,
    ) -> Result<Reduction> {
        let raw = datatype.0.cast::<abi::Datatype>();
        // SAFETY: the caller guarantees that `op` and `datatype` are live.
        unsafe {
            let element = common_module.convertor().convert(datatype)?;
            let predefined = (*op).flags & abi::OP_INTRINSIC != 0 && self.datatype_layout.is_predefined(&*raw);
            let row = match abi::get_reduction_id(&*raw) {
                id if id == self.offset_id => Some(&self.for_offsets),
                INT8_ID => Some(&self.for_signed_bytes),
                _ => self.by_basic_type.get(self.datatype_layout.get_basic_id(&*raw)),
            };
            let builtin = row.filter(|_| predefined).and_then(|row| *row.get(((*op).kind as usize).wrapping_sub(1))?);
            Ok(Reduction {
                operator: Operator(op.cast()),
                datatype,
                element,
                builtin: builtin.filter(|builtin| builtin.scalar.size() == (*raw).size),
                commutative: (*op).flags & abi::OP_COMMUTES != 0,
            })
        }
    }
}
