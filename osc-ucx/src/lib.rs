//! One-sided communication (MPI 4.1, chapter 12) on the shared channel. `docs/one-sided.md` describes the paths.
//!
//! An origin that has mapped the target's memory runs an `action` on it directly. Otherwise `origin` writes the action
//! to a batch of commands, and the target's `session` runs it on arrival.

mod access;
mod action;
mod control;
mod creation;
mod epoch;
mod error;
mod memory;
mod origin;
mod protocol;
mod queues;
mod service;
mod session;
mod window;

pub use crate::access::Operation;
pub use crate::action::{Action, FindReduction};
pub use crate::control::LockKind;
pub use crate::creation::{Allgather, Flavor, Osc};
pub use crate::error::{Error, Result};
pub use crate::origin::Completion;
pub use crate::window::Window;
