//! The classes of collectives that are ordered separately.

/// A class of collectives that all ranks start in the same order. Each class has a separate range of tags.
#[derive(Clone, Copy)]
pub enum Sequence {
    Nonblocking,
    Persistent,
    /// An internal operation of the runtime. Its collectives run one at a time, but are unordered relative to all other
    /// collectives. All ranks pass the same number for the operation.
    Independent(u32),
}
