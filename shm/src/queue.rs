//! A sender's position in a FIFO or fastbox, and its limit on what one receiver may leave unconsumed.

use std::cell::Cell;
use std::sync::atomic::Ordering::Acquire;

use crate::layout::MAX_FRAGMENT_BYTES;
use crate::sync::AtomicU64;

/// One receiver may leave this many times [`MAX_FRAGMENT_BYTES`] unconsumed, so that it cannot exhaust the pool.
const QUOTA_STEPS: usize = 12;

/// Positions only increase. Those of a fastbox continue from the FIFO position at which it was opened.
#[derive(Default)]
pub(crate) struct Producer {
    /// The receiver's cursor in the current queue. Null while the peer is not mapped.
    pub cursor: Cell<*const AtomicU64>,
    /// The position after the last cell that was sent.
    pub tail: Cell<u64>,
    /// The cursor's last known value. Reading the cursor costs a cache miss.
    pub consumed: Cell<u64>,
    charged_bytes: Cell<usize>,
    /// The tail at which `charged_bytes` passed each of the latest multiples of [`MAX_FRAGMENT_BYTES`].
    step_tails: [Cell<u64>; QUOTA_STEPS],
}

impl Producer {
    /// Whether the receiver has consumed every cell before `position`.
    #[inline(always)]
    pub fn has_consumed(&self, position: u64) -> bool {
        position <= self.consumed.get() || position <= self.reload_consumed()
    }

    #[inline(never)]
    pub fn reload_consumed(&self) -> u64 {
        // SAFETY: `Connection` clears the pointer before the mapping goes.
        let loaded = unsafe { self.cursor.get().as_ref() }.map_or(0, |cursor| cursor.load(Acquire));
        // The cursor of a new fastbox is zero until the receiver has accepted it.
        self.consumed.update(|consumed| consumed.max(loaded));
        self.consumed.get()
    }

    /// The step that `bytes` more would enter, if that is a new one.
    #[inline(always)]
    fn find_next_step(&self, bytes: usize) -> Option<&Cell<u64>> {
        let step = (self.charged_bytes.get() + bytes) / MAX_FRAGMENT_BYTES;
        (step != self.charged_bytes.get() / MAX_FRAGMENT_BYTES).then(|| &self.step_tails[step % QUOTA_STEPS])
    }

    #[inline(always)]
    pub fn has_quota(&self, bytes: usize) -> bool {
        self.find_next_step(bytes).is_none_or(|tail| self.has_consumed(tail.get()))
    }

    /// Charges `bytes`, at most [`MAX_FRAGMENT_BYTES`], to the cell that was sent last.
    #[inline(always)]
    pub fn charge(&self, bytes: usize) {
        self.find_next_step(bytes).inspect(|tail| tail.set(self.tail.get()));
        self.charged_bytes.update(|charged| charged + bytes);
    }
}
