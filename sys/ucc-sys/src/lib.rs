//! Declarations of the UCC calls that tandem binds at run time.
//!
//! `bindings.rs` is written by `sys/regenerate`.

#[allow(clippy::all, clippy::undocumented_unsafe_blocks, nonstandard_style)]
#[rustfmt::skip]
mod bindings;

pub use bindings::*;
