//! Collectives on the shared channel.
//!
//! Each collective is a value (see [`operation`]) whose schedule is an `async fn`. A blocking call runs the schedule on
//! the stack; a nonblocking or persistent call stores it in a [`Task`]. A communicator within one node also gets a
//! shared-memory segment, and one that spans nodes runs its collectives in phases.

mod arguments;
mod attempt;
mod blocking;
mod blocks;
mod calls;
mod communicator;
mod component;
mod fork;
mod gpu;
mod lane;
mod leaders;
mod libucc;
mod link;
mod matcher;
pub mod operation;
mod route;
mod schedule;
mod segment;
mod selection;
mod sequence;
mod shared_link;
mod stall;
mod statistics;
mod task;
mod topology;
mod ucc;

pub use crate::blocks::Blocks;
pub use crate::communicator::Communicator;
pub use crate::component::Coll;
pub use crate::operation::Collective;
pub use crate::selection::{Algorithm, Kind, check_overrides};
pub use crate::sequence::Sequence;
pub use crate::statistics::PathCount;
pub use crate::task::{CompletionCallback, Task};
