//! A rank's use of its own segment: it consumes the FIFO, and allocates fragments and fastboxes.

use std::cell::{Cell, UnsafeCell};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use crate::cell::{Location, Received};
use crate::layout::{Layout, get_fastbox_offset};
use crate::pool::Pool;

#[derive(Clone, Copy, Default)]
pub struct Config {
    /// Identifies this rank in the cells that it sends.
    pub name: u64,
    /// The number of peers to which this rank opens a fastbox, and about the number from which it accepts one.
    pub fastbox_count: usize,
    /// The number of recent cells to one peer after which it gets a fastbox.
    pub fastbox_threshold: u32,
    /// The most spin iterations by which the first poll for a reply is delayed.
    pub max_poll_delay: u32,
    /// A peer whose cache lines arrive within this time shares a cache. `None` derives it from the DRAM latency.
    pub shared_cache_latency: Option<Duration>,
}

impl Config {
    /// The size of a segment, and of its leading part that must be allocated before it is used.
    pub fn get_segment_sizes(&self) -> (usize, usize) {
        (get_fastbox_offset(self.fastbox_count), get_fastbox_offset(0))
    }
}

pub struct LocalSegment {
    pub(crate) config: Config,
    pub(crate) layout: *const Layout,
    pub(crate) pool: UnsafeCell<Pool>,
    /// The cells that this rank has sent to any FIFO.
    pub(crate) fifo_send_count: Cell<u64>,
    head: Cell<u64>,
    opened_count: Cell<usize>,
    accepted_count: Cell<usize>,
    allocate: Box<dyn Fn(Range<usize>) -> bool>,
}

impl LocalSegment {
    /// `allocate` backs a range of the segment with memory, and returns false if there is none.
    ///
    /// # Safety
    /// `start` is a new segment of [`Config::get_segment_sizes`], which stays mapped while the result is used.
    pub unsafe fn new(start: *mut u8, config: Config, allocate: impl Fn(Range<usize>) -> bool + 'static) -> Self {
        let (pool, fifo_send_count, head, opened_count, accepted_count) = Default::default();
        let (layout, allocate) = (start.cast_const().cast(), Box::new(allocate));
        Self { config, layout, pool, fifo_send_count, head, opened_count, accepted_count, allocate }
    }

    #[inline(always)]
    fn layout(&self) -> &Layout {
        // SAFETY: the caller of `new` guarantees the mapping.
        unsafe { &*self.layout }
    }

    /// The FIFO's next cell.
    ///
    /// # Safety
    /// The result is not used after the next [`Self::consume`].
    #[inline(always)]
    pub unsafe fn peek(&self) -> Option<Received<'_>> {
        // SAFETY: this rank is the FIFO's only receiver, and the caller limits the use of the result.
        unsafe { self.layout().fifo.cell(self.head.get()).peek(self.head.get(), Location::Queue) }
    }

    /// Frees the FIFO's next cell and its payload.
    ///
    /// # Safety
    /// [`Self::peek`] has returned that cell.
    #[inline(always)]
    pub unsafe fn consume(&self) {
        self.head.update(|head| head + 1);
        self.layout().fifo.consumed.0.store(self.head.get(), Release);
    }

    /// Sets the value that peers read with [`Connection::congestion`](crate::Connection::congestion).
    pub fn set_congestion(&self, level: u32) {
        self.layout().status.0.congestion.store(level, Relaxed);
    }

    /// Sets the value for [`Connection::prefers_single_copy`](crate::Connection::prefers_single_copy).
    pub fn set_min_single_copy_len(&self, len: Option<usize>) {
        let (published, len) = (&self.layout().status.0.min_single_copy_len, len.and_then(|len| len.try_into().ok()));
        // Every sender has this line in its cache.
        if published.load(Relaxed) != len.unwrap_or(0) {
            published.store(len.unwrap_or(0), Relaxed);
        }
    }

    /// Sets the value that peers read with [`Connection::write_cost`](crate::Connection::write_cost), unless it is similar.
    pub fn set_write_cost(&self, cost: f32) {
        let published = &self.layout().status.0.write_cost;
        if (f32::from_bits(published.load(Relaxed)) - cost).abs() > cost / 8.0 {
            published.store(cost.to_bits(), Relaxed);
        }
    }

    /// The bytes of the segment that are backed by memory.
    pub fn allocated_bytes(&self) -> usize {
        get_fastbox_offset(self.opened_count.get())
    }

    /// Returns the index of the next unused fastbox. It stays unused until [`Self::commit_fastbox`].
    pub(crate) fn find_free_fastbox(&self) -> Option<usize> {
        let index = self.opened_count.get();
        let range = get_fastbox_offset(index)..get_fastbox_offset(index + 1);
        (index < self.config.fastbox_count && (self.allocate)(range)).then_some(index)
    }

    pub(crate) fn commit_fastbox(&self) {
        self.opened_count.update(|count| count + 1);
    }

    /// Counts a peer's fastbox, and returns the position after the FIFO's next cell, which is the fastbox's first.
    pub(crate) fn record_accepted_fastbox(&self) -> u64 {
        self.accepted_count.update(|count| count + 1);
        let is_full = self.accepted_count.get() >= self.config.fastbox_count.max(1);
        self.layout().status.0.declines_fastboxes.store(is_full.into(), Relaxed);
        self.head.get() + 1
    }
}
