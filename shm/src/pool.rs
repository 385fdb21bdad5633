//! Allocates fragments from the sender's pool, in address order, around those that receivers have not consumed.

use std::collections::VecDeque;
use std::ptr;

use crate::layout::{MAX_FRAGMENT_BYTES, POOL_BYTES};
use crate::queue::Producer;

/// Keeps the fragments for different receivers in different pairs of cache lines.
const ALIGNMENT: usize = 128;
/// Checking a fragment may cost a cache miss, so a search gives up early. The next one continues from there.
const MAX_SKIPS_PER_SEARCH: usize = 8;

/// Adjacent fragments for one receiver. They are free once it has consumed every cell before `tail`.
struct Extent {
    start: u32,
    end: u32,
    producer: *const Producer,
    tail: u64,
}

impl Extent {
    fn is_consumed(&self) -> bool {
        // SAFETY: the caller of `commit` guarantees that the producer outlives the pool's last use.
        unsafe { &*self.producer }.has_consumed(self.tail)
    }
}

pub(crate) struct Pool {
    /// The range `next..free_end` is free.
    next: usize,
    free_end: usize,
    /// In address order, starting at `next` and wrapping around.
    extents: VecDeque<Extent>,
}

impl Default for Pool {
    fn default() -> Self {
        Self { next: 0, free_end: POOL_BYTES, extents: VecDeque::with_capacity(POOL_BYTES / ALIGNMENT) }
    }
}

impl Pool {
    /// Returns the offset of `len` free bytes, which stay free until [`Self::commit`].
    #[inline(always)]
    pub fn find_free(&mut self, len: usize) -> Option<usize> {
        (self.next + len <= self.free_end || self.reclaim(len)).then_some(self.next)
    }

    /// If every fragment has been consumed, returns true and restarts at the first byte, which is likely to be cached.
    pub fn try_rewind(&mut self) -> bool {
        while self.extents.pop_front_if(|extent| extent.is_consumed()).is_some() {}
        if self.extents.is_empty() {
            (self.next, self.free_end) = (0, POOL_BYTES);
        }
        self.extents.is_empty()
    }

    #[inline(never)]
    fn reclaim(&mut self, len: usize) -> bool {
        let mut skip_count = 0;
        loop {
            let ahead = self.extents.front().filter(|extent| extent.start as usize >= self.next);
            self.free_end = ahead.map_or(POOL_BYTES, |extent| extent.start as usize);
            match ahead {
                _ if self.next + len <= self.free_end => return true,
                _ if skip_count == MAX_SKIPS_PER_SEARCH => return false,
                None => self.next = 0,
                Some(extent) if extent.is_consumed() => _ = self.extents.pop_front(),
                Some(extent) => {
                    (self.next, skip_count) = (extent.end as usize, skip_count + 1);
                    self.extents.rotate_left(1);
                }
            }
        }
    }

    /// Allocates the bytes that [`Self::find_free`] has just found, to the cell that `producer` sent last.
    ///
    /// # Safety
    /// `producer` stays at its address for as long as the pool is used.
    #[inline(always)]
    pub unsafe fn commit(&mut self, len: usize, producer: &Producer) {
        let (start, tail) = (self.next as u32, producer.tail.get());
        self.next += len.next_multiple_of(ALIGNMENT);
        let end = self.next as u32;
        match self.extents.back_mut() {
            Some(last)
                if ptr::eq(last.producer, producer)
                    && last.end == start
                    && (end - last.start) as usize <= MAX_FRAGMENT_BYTES =>
            {
                (last.end, last.tail) = (end, tail)
            }
            _ => self.extents.push_back(Extent { start, end, producer, tail }),
        }
    }
}
