//! An operator paired with its datatype, and a world's cache of the built-in ones.

use std::cell::OnceCell;
use std::sync::Arc;

use tandem_common_ucx::Reduction;
use tandem_standalone::{self as standalone, Operator, Session};

use crate::{Layout, Result};

pub(crate) const NUMBER_TYPE_COUNT: usize = 10;

/// An operator and the datatype of its items.
pub(crate) struct TypedOperator {
    operator: Arc<Operator>,
    datatype: Arc<standalone::Datatype>,
}

impl TypedOperator {
    pub fn new<T>(session: &Session, operator: Arc<Operator>) -> Result<Self> {
        Ok(Self { operator, datatype: session.create_datatype(Layout::bytes(size_of::<T>())?, false) })
    }

    #[inline]
    pub fn to_reduction(&self, session: &Session) -> Result<Reduction> {
        self.datatype.check_owner(session.common_module())?;
        // SAFETY: `session` is borrowed, so it is open. A blocking call borrows `self`, and a nonblocking one
        // retains the operator and the datatype.
        unsafe { self.operator.create_reduction(&self.datatype) }
    }
}

/// The built-in operators that a world has used, indexed by number type and operation.
#[derive(Default)]
pub(crate) struct BuiltinCache(pub [[OnceCell<TypedOperator>; standalone::OPERATIONS.len()]; NUMBER_TYPE_COUNT]);
