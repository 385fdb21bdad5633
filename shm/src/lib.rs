//! The shared-memory transport between the ranks of a node. `docs/shared-memory.md` describes the protocol.
//!
//! It moves cells, in order, between two processes. Each cell has a header that only the caller interprets, and a payload.

mod activity;
mod cell;
mod connection;
mod copy_costs;
mod file;
mod layout;
mod local;
mod locality;
mod poll_delay;
mod pool;
mod queue;
mod reply;
mod segment;
mod single_copy;
mod sync;

pub use activity::{Activity, LocalActivity};
pub use cell::{Header, INLINE_BYTES, Received};
pub use connection::{Connection, Full, Outgoing};
pub use copy_costs::{CopyCosts, FragmentCost, KernelCosts};
pub use file::{FileKey, Mapping, create_file, map_private};
pub use layout::{MAX_FRAGMENT_BYTES, SHARED_AREA_BYTES, find_shared_area};
pub use local::{Config, LocalSegment};
pub use locality::CacheLocality;
pub use poll_delay::{PollDelay, Spin};
pub use segment::{Segment, SegmentKey};
pub use single_copy::{Direction, RemoteMemory};
pub use sync::spin_fence;

#[cfg(test)]
mod loom_tests;
