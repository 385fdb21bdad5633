//! The order in which the collectives of a process with a GPU start.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Starts a communicator's collectives in call order, although some must first wait for the device.
#[derive(Default)]
pub(crate) struct StartOrder {
    issued_count: AtomicU64,
    started_count: AtomicU64,
}

impl StartOrder {
    pub fn issue_ticket(&self) -> u64 {
        self.issued_count.fetch_add(1, AcqRel)
    }

    pub fn is_next(&self, ticket: u64) -> bool {
        self.started_count.load(Acquire) == ticket
    }

    /// Whether every collective that was called has started.
    pub fn is_idle(&self) -> bool {
        self.is_next(self.issued_count.load(Acquire))
    }

    pub fn mark_started(&self) {
        self.started_count.fetch_add(1, AcqRel);
    }
}
