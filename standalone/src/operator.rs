//! Built-in and user-defined reduction operators.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use tandem_common_ucx::{self as common, Builtin, Reduction};

use super::Datatype;
use crate::{Error, Operation, Result, Scalar};

pub const OPERATIONS: [Operation; 10] = {
    use Operation::*;
    [Sum, Prod, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor]
};

/// Computes `right = left op right` on `count` elements in the layout of their datatype.
pub type UserFunction = unsafe extern "C" fn(user: *mut c_void, left: *const c_void, right: *mut c_void, count: usize);

/// A reduction operator. Its address is its handle, so it never leaves its `Arc`.
pub struct Operator(Method);

// SAFETY: the C and Rust APIs require that any thread which drives progress may call a user-defined function.
unsafe impl Send for Operator {}
// SAFETY: as for `Send`, and an operator is immutable.
unsafe impl Sync for Operator {}

enum Method {
    Builtin(Builtin),
    Custom { function: UserFunction, user: *mut c_void, commutative: bool },
}

impl Operator {
    pub fn custom(function: UserFunction, user: *mut c_void, commutative: bool) -> Arc<Self> {
        Arc::new(Self(Method::Custom { function, user, commutative }))
    }

    pub fn builtin(operation: Operation, scalar: Scalar) -> Result<Arc<Self>> {
        let undefined = || Error::Argument(format!("the operation {operation:?} is not defined on {scalar:?}"));
        Builtin::new(operation, scalar).map(|builtin| Arc::new(Self(Method::Builtin(builtin)))).ok_or_else(undefined)
    }

    /// # Safety
    /// As for [`Datatype::translation`]. The result is used only while this operator exists.
    #[inline]
    pub unsafe fn create_reduction(&self, datatype: &Datatype) -> Result<Reduction> {
        // SAFETY: the caller guarantees that the session is open and that `datatype` outlives the result.
        let element = unsafe { datatype.compile() }?;
        let (size, is_contiguous) = (element.plan().size(), element.plan().contiguous_offset(2) == Some(0));
        let (builtin, commutative) = match self.0 {
            Method::Builtin(Builtin { scalar, .. }) if !size.is_multiple_of(scalar.size()) => {
                return Err(Error::Argument(format!(
                    "`datatype` has {size} bytes; expected a multiple of the size of `op`'s scalar, {scalar:?}"
                )));
            }
            Method::Builtin(builtin) => ((is_contiguous && size == builtin.scalar.size()).then_some(builtin), true),
            Method::Custom { commutative, .. } => (None, commutative),
        };
        let operator = common::Operator(ptr::from_ref(self).cast_mut().cast());
        Ok(Reduction { operator, datatype: datatype.handle(), element, builtin, commutative })
    }

    /// # Safety
    /// As for [`common::Runtime::reduce`].
    pub(super) unsafe fn apply(
        &self,
        datatype: &Datatype,
        left: *const u8,
        right: *mut u8,
        count: usize,
    ) -> common::Result<()> {
        const SEGMENT_BYTES: usize = 1024;
        // SAFETY: the caller guarantees `count` elements at `left` and `right`. `SEGMENT_BYTES` is a multiple of every
        // scalar size, and `len` never exceeds it.
        unsafe {
            match self.0 {
                Method::Custom { function, user, .. } => function(user, left.cast(), right.cast(), count),
                Method::Builtin(Builtin { kernel, .. }) => {
                    let element = datatype.compile()?;
                    let (left, right) = (element.buffer(left, count)?, element.buffer(right, count)?);
                    let mut packed = [[0u8; SEGMENT_BYTES]; 2];
                    let [packed_left, packed_right] = packed.each_mut().map(|segment| segment.as_mut_ptr());
                    for offset in (0..right.len()).step_by(SEGMENT_BYTES) {
                        let len = SEGMENT_BYTES.min(right.len() - offset);
                        left.pack(offset, packed_left, len);
                        right.pack(offset, packed_right, len);
                        kernel(packed_left, packed_right, packed_right, len);
                        right.unpack(offset, packed_right, len);
                    }
                }
            }
        }
        Ok(())
    }
}
