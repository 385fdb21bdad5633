//! The errors and limits of layout compilation.

use crate::Isa;
use std::collections::TryReserveError;

/// The maximum nesting depth of repeats, or of `Layout` constructors.
pub const MAX_DEPTH: usize = 256;
/// The maximum number of entries in a description. An entry is one strided group or one repeat, of any count.
pub const MAX_ENTRIES: usize = 1 << 28;
/// The maximum number of entries that a `Layout` expands to. A child layout counts each time that it is listed.
pub const MAX_LAYOUT_ENTRIES: usize = 1 << 24;

/// A layout that cannot be compiled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    #[error("the layout's size, offsets or extent overflow the address space")]
    Overflow,
    #[error("the layout is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the layout's description has more than {0} entries")]
    TooManyBlocks(usize),
    #[error("the layout's begin_repeat and end_repeat calls are not in pairs")]
    UnbalancedRepeat,
    #[error("out of memory while compiling the layout")]
    OutOfMemory,
    #[error("this CPU does not support the instruction set {0}, or TANDEM_MAX_ISA excludes it")]
    UnsupportedIsa(Isa),
    #[error("invalid layout: {0}")]
    InvalidArgument(String),
}

impl From<TryReserveError> for LayoutError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

/// `Vec::with_capacity` that returns an error instead of aborting, for tables whose size the user controls.
pub(crate) fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>, LayoutError> {
    let mut items = Vec::new();
    items.try_reserve_exact(capacity)?;
    Ok(items)
}
