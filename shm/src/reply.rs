//! The two reply buffers of a pair of ranks, one from the fastbox of each. Only a buffer's holder writes it.
//!
//! A cache line that a core has just read from another core is cheap for it to write. A rank therefore writes its
//! message where it read the last one, and passes the buffer to the peer with it. A rank that holds none uses the queue.

use std::cell::Cell;

use crate::cell::{Location, PASSES_REPLY_BUFFER, QueueCell};
use crate::layout::Fastbox;

/// The indexes of the buffers in this rank's segment and in the peer's.
pub(crate) const LOCAL: usize = 0;
pub(crate) const REMOTE: usize = 1;

/// Up to this size, an expected payload is prefetched together with its cell.
pub(crate) const PREFETCHED_REPLY_BYTES: usize = 2 << 10;

#[derive(Default)]
pub(crate) struct ReplyBuffer {
    pub fastbox: Cell<*const Fastbox>,
    /// The offset of the buffer's bytes in their segment.
    pub offset: Cell<u32>,
    /// The leading bytes that the last message used.
    pub used_len: Cell<usize>,
    pub is_held: Cell<bool>,
}

impl ReplyBuffer {
    /// # Safety
    /// The fastbox is open.
    #[inline(always)]
    pub unsafe fn cell(&self) -> &QueueCell {
        // SAFETY: an open fastbox stays mapped.
        unsafe { &(*self.fastbox.get()).reply_cell.0 }
    }

    /// Prefetches as much as the last message used, if the peer holds the buffer.
    #[inline(always)]
    pub fn prefetch_payload(&self) {
        if !self.is_held.get() {
            tandem_datatype::prefetch(self.bytes(), self.used_len.get().min(PREFETCHED_REPLY_BYTES));
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> *mut u8 {
        self.fastbox.get().wrapping_byte_add(std::mem::offset_of!(Fastbox, reply_bytes)).cast_mut().cast()
    }
}

#[derive(Default)]
pub(crate) struct ReplyBuffers {
    buffers: [ReplyBuffer; 2],
    /// The index of the buffer that was passed last, in either direction.
    latest: Cell<bool>,
    /// The bytes that the unfinished message has written to the latest buffer. Zero between messages.
    pub written_len: Cell<usize>,
    /// The buffer that the unfinished message is written to.
    pub open_index: Cell<Option<bool>>,
}

impl ReplyBuffers {
    #[inline(always)]
    pub fn get(&self, index: usize) -> &ReplyBuffer {
        &self.buffers[index & 1]
    }

    #[inline(always)]
    pub fn latest(&self) -> usize {
        self.latest.get().into()
    }

    /// The index of a buffer that this rank holds, preferably the one that it read last.
    #[inline(always)]
    pub fn find_held(&self) -> Option<usize> {
        let index = self.latest() ^ usize::from(!self.get(self.latest()).is_held.get());
        self.get(index).is_held.get().then_some(index)
    }

    /// Gives buffer `index` to the peer, and returns the flag that tells it so.
    #[inline(always)]
    pub fn pass(&self, index: usize, used_len: usize) -> u8 {
        self.get(index).is_held.set(false);
        self.get(index).used_len.set(used_len);
        self.latest.set(index == REMOTE);
        PASSES_REPLY_BUFFER[LOCAL] << index
    }

    /// Becomes the holder of the buffer that the `flags` of a consumed cell pass, if any, and returns it.
    #[inline(always)]
    pub fn accept(&self, flags: u8) -> Option<&ReplyBuffer> {
        (flags & (PASSES_REPLY_BUFFER[LOCAL] | PASSES_REPLY_BUFFER[REMOTE]) != 0).then(|| {
            // The sender's local buffer is this rank's remote one.
            self.latest.set(flags & PASSES_REPLY_BUFFER[LOCAL] != 0);
            self.get(self.latest()).is_held.set(true);
            self.get(self.latest())
        })
    }
}

/// The stamp's location for a cell in reply buffer `index` that this rank writes.
#[inline(always)]
pub(crate) fn get_write_location(index: usize) -> Location {
    if index == LOCAL { Location::SenderReplyCell } else { Location::ReceiverReplyCell }
}
