//! The ordered exchange of cells with one peer: through its FIFO at first, and through a fastbox once it is active.

use std::cell::Cell;
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use tandem_datatype::{prefetch, prefetch_to_write};

use crate::activity::Activity;
use crate::cell::*;
use crate::layout::{
    FASTBOX_CELLS, FIFO_CELLS, Fastbox, Layout, MAX_FRAGMENT_BYTES, POOL_BYTES, REPLY_BYTES, get_fastbox_offset,
};
use crate::local::LocalSegment;
use crate::locality::CacheLocality;
use crate::poll_delay::{PollDelay, Spin};
use crate::queue::Producer;
use crate::reply::{LOCAL, PREFETCHED_REPLY_BYTES, REMOTE, ReplyBuffers, get_write_location};
use crate::sync::spin_fence;

/// A fastbox's cursor follows inline cells in batches, since a sender that polls it takes its cache line each time.
const CELLS_PER_CURSOR_UPDATE: u64 = (FASTBOX_CELLS as u64).div_ceil(16);
/// A FIFO cell counts as at least this many bytes of the quota, so that one sender fills at most a quarter of a FIFO.
const FIFO_CELL_CHARGE: usize = 32 * MAX_FRAGMENT_BYTES / FIFO_CELLS / if cfg!(test) { 32 } else { 1 };
/// A peer gets a fastbox only if it receives at least this fraction of the rank's FIFO cells. An all-to-all pattern
/// among more ranks therefore leaves the fastboxes to other patterns.
const MIN_TRAFFIC_FRACTION: u64 = 64;
/// One wraparound in this many uses no reply cell, so that no queue cell keeps a stamp until its value repeats.
const WRAPAROUNDS_PER_REFRESH: u64 = 1 << 16;
/// How far ahead a burst prefetches. Stores complete in order, so each miss would otherwise delay the later ones.
const PREFETCHED_CELLS: u64 = 8;
const PREFETCHED_POOL_BYTES: usize = 768;

/// A cell to be sent.
#[derive(Clone, Copy, Default)]
pub struct Outgoing {
    pub header: Header,
    /// More of the caller's protocol. A cell with an extension has no inline payload.
    pub extension: Option<[u64; 3]>,
    /// At most [`MAX_FRAGMENT_BYTES`].
    pub len: usize,
    /// Whether the next fragment of the same message follows immediately.
    pub has_successor: bool,
    /// A control cell uses no reply buffer, so that those show the pattern of the messages.
    pub is_control: bool,
}

/// Why a cell was not sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    /// The peer has to consume earlier cells.
    Queue,
    /// There is no memory for the payload, perhaps because of other peers. An inline cell could be sent.
    Pool,
}

#[derive(Default)]
pub struct Connection {
    producer: Producer,
    /// The position of the next cell in the peer's fastbox.
    head: Cell<u64>,
    replies: ReplyBuffers,
    poll_delay: PollDelay,
    local: Cell<*const Layout>,
    remote: Cell<*const Layout>,
    /// The first position in this rank's fastbox.
    fastbox_start: Cell<u64>,
    locality: CacheLocality,
    /// The recent cells sent to the peer's FIFO, and the rank's total count before the first of them.
    recent_fifo_cells: Cell<(u32, u64)>,
    /// The peer has mapped this rank's segment once it has consumed the cells before this position.
    mapped_tail: Cell<u64>,
    may_exit_first: Cell<bool>,
    /// Whether the pool was empty at the latest [`Self::begin_long_message`].
    was_pool_empty: Cell<bool>,
}

impl Connection {
    /// Starts using the peer's segment at `remote`. If this rank `may_exit_first`, it sends only inline payloads until
    /// the peer has mapped its segment, and opens no fastbox.
    ///
    /// # Safety
    /// `remote` stays mapped until [`Self::try_detach`] succeeds or neither object is used again. Every call gets the
    /// same `local`, and the connection does not move while that is used. The peer has one connection to this rank.
    pub unsafe fn attach(&self, local: &LocalSegment, remote: *mut u8, may_exit_first: bool) {
        self.local.set(local.layout);
        self.poll_delay.max_delay.set(local.config.max_poll_delay.min(u16::MAX.into()));
        self.remote.set(remote.cast_const().cast());
        self.may_exit_first.set(may_exit_first);
        self.mapped_tail.set(if may_exit_first { u64::MAX } else { 0 });
        // SAFETY: the caller guarantees the mapping.
        self.producer.cursor.set(unsafe { &(*self.remote.get()).fifo.consumed.0 });
    }

    /// Stops using the peer's segment, unless it has a fastbox or the peer has unconsumed cells.
    pub fn try_detach(&self) -> bool {
        let is_idle = self.may_exit_first.get() && self.is_consumed();
        if is_idle {
            self.producer.cursor.set(ptr::null());
            self.remote.set(ptr::null());
        }
        is_idle
    }

    #[inline(always)]
    pub fn has_outbound_fastbox(&self) -> bool {
        !self.replies.get(LOCAL).fastbox.get().is_null()
    }

    #[inline(always)]
    pub fn has_inbound_fastbox(&self) -> bool {
        !self.replies.get(REMOTE).fastbox.get().is_null()
    }

    /// A number that changes with each cell that is sent.
    pub fn tail(&self) -> u64 {
        self.producer.tail.get()
    }

    /// Whether the peer's messages have been arriving while this rank's were in flight.
    #[inline(always)]
    pub fn is_bidirectional(&self) -> bool {
        self.poll_delay.is_bidirectional()
    }

    /// Whether the peer is likely to be waiting for the next cell, as opposed to sending or working through a burst.
    #[inline(always)]
    pub fn is_peer_idle(&self) -> bool {
        !self.is_bidirectional()
            && (!self.has_outbound_fastbox() || self.holds_reply_buffer() || self.was_pool_empty.get())
    }

    /// Prepares for a message of several fragments. Without a reply buffer, that costs a cache miss.
    pub fn begin_long_message(&self, local: &LocalSegment) {
        // SAFETY: `LocalSegment` is not `Sync`, and no reference to the pool outlives one call.
        self.was_pool_empty.set(!self.holds_reply_buffer() && unsafe { &mut *local.pool.get() }.try_rewind());
    }

    #[inline(always)]
    pub fn holds_reply_buffer(&self) -> bool {
        self.replies.find_held().is_some()
    }

    #[inline(always)]
    pub fn shares_cache(&self) -> bool {
        self.locality.shares_cache()
    }

    /// Keeps [`Self::shares_cache`] current. To be called before each message of `len` bytes that depends on it.
    #[inline(always)]
    pub fn update_locality(&self, local: &LocalSegment, len: usize) {
        self.locality.update(len, local.config.shared_cache_latency, || {
            let previous = self.producer.consumed.get();
            _ = self.producer.reload_consumed();
            self.producer.consumed.get() != previous
        });
    }

    /// The value that the peer passed to [`LocalSegment::set_congestion`].
    ///
    /// # Safety
    /// The connection is attached.
    #[inline(always)]
    pub unsafe fn congestion(&self) -> u32 {
        // SAFETY: an attached segment is mapped.
        unsafe { (*self.remote.get()).status.0.congestion.load(Relaxed) }
    }

    /// The value that the peer passed to [`LocalSegment::set_write_cost`].
    ///
    /// # Safety
    /// The connection is attached.
    pub unsafe fn write_cost(&self) -> f32 {
        // SAFETY: an attached segment is mapped.
        f32::from_bits(unsafe { (*self.remote.get()).status.0.write_cost.load(Relaxed) })
    }

    /// Whether the peer expects to receive `len` bytes faster with a single copy than as fragments.
    ///
    /// # Safety
    /// The connection is attached.
    pub unsafe fn prefers_single_copy(&self, len: usize) -> bool {
        // SAFETY: an attached segment is mapped.
        let min_len = unsafe { (*self.remote.get()).status.0.min_single_copy_len.load(Relaxed) };
        !self.shares_cache() && (1..=len).contains(&(min_len as usize))
    }

    /// # Safety
    /// The connection is attached, and stays so while the result is used.
    pub unsafe fn peer_activity(&self) -> &Activity {
        // SAFETY: an attached segment is mapped.
        unsafe { &(*self.remote.get()).activity.0 }
    }

    /// Whether the peer has consumed every cell. That may be reported late for the inline cells of a fastbox.
    pub fn is_consumed(&self) -> bool {
        self.producer.has_consumed(self.producer.tail.get())
    }

    /// Whether `len` more bytes can probably be sent now, and leave a quarter of the pool to other messages.
    pub fn has_space(&self, local: &LocalSegment, len: usize) -> bool {
        self.producer.has_quota(len) && (len <= REPLY_BYTES || self.find_fragment(local, len + POOL_BYTES / 4).is_ok())
    }

    /// Sends one cell. `fill` writes the payload. Its second argument is true if the memory is as fast as local memory.
    ///
    /// # Safety
    /// The connection is attached to `local`. `fill` writes only `cell.len` bytes, and uses neither object.
    #[inline(always)]
    pub unsafe fn try_send(
        &self,
        local: &LocalSegment,
        cell: Outgoing,
        fill: impl FnOnce(*mut u8, bool),
    ) -> Result<(), Full> {
        debug_assert!(cell.len <= MAX_FRAGMENT_BYTES);
        // SAFETY: the caller's guarantees are those of both functions.
        unsafe {
            match self.has_outbound_fastbox() {
                true => self.try_send_to_fastbox(local, cell, fill),
                false => self.try_send_to_fifo(local, cell, fill),
            }
        }
    }

    /// Returns the payload's address and its offset in the local segment.
    #[inline(always)]
    fn find_fragment(&self, local: &LocalSegment, len: usize) -> Result<(*mut u8, u32), Full> {
        // SAFETY: `LocalSegment` is not `Sync`, and no reference to the pool outlives one call.
        let offset = offset_of!(Layout, pool) + unsafe { &mut *local.pool.get() }.find_free(len).ok_or(Full::Pool)?;
        Ok((local.layout.wrapping_byte_add(offset).cast_mut().cast(), offset as u32))
    }

    /// # Safety
    /// As for [`Self::try_send`], and this rank's fastbox is open.
    #[inline(always)]
    unsafe fn try_send_to_fastbox(
        &self,
        local: &LocalSegment,
        cell: Outgoing,
        fill: impl FnOnce(*mut u8, bool),
    ) -> Result<(), Full> {
        let (producer, replies, position) = (&self.producer, &self.replies, self.producer.tail.get());
        let reused_position = (position + 1).saturating_sub(FASTBOX_CELLS as u64);
        if !producer.has_consumed(reused_position) && reused_position > self.fastbox_start.get() {
            return Err(Full::Queue);
        }
        let is_refresh = position / FASTBOX_CELLS as u64 % WRAPAROUNDS_PER_REFRESH == WRAPAROUNDS_PER_REFRESH - 1;
        let open_index = replies.open_index.get().map(usize::from);
        let reply_index =
            if open_index.is_some() || is_refresh || cell.is_control { open_index } else { replies.find_held() };
        let (start, len) = (replies.written_len.get(), if is_inline(&cell) { 0 } else { cell.len });
        let end = start + len.next_multiple_of(size_of::<QueueCell>().min(64));
        let (mut flags, mut offset, mut payload, mut is_pooled) = (0, 0, ptr::null_mut(), false);
        let mut is_cached = self.shares_cache();
        match reply_index.filter(|_| end <= REPLY_BYTES) {
            _ if len == 0 => {}
            Some(index) => {
                let buffer = replies.get(index);
                (payload, offset) = (buffer.bytes().wrapping_add(start), buffer.offset.get() + start as u32);
                flags |= if index == REMOTE { IN_RECEIVER_SEGMENT } else { 0 };
                is_cached |= buffer.used_len.get() >= end - len / 8;
            }
            None if !producer.has_quota(len) => return Err(Full::Queue),
            None => ((payload, offset), is_pooled) = (self.find_fragment(local, len)?, true),
        }
        if let Some(index) = reply_index {
            let stays_open = cell.has_successor && !is_pooled && end < REPLY_BYTES;
            if stays_open || open_index.is_some() {
                replies.open_index.set(stays_open.then_some(index == REMOTE));
                replies.written_len.set(if stays_open { end } else { 0 });
            }
            if !stays_open {
                flags |= replies.pass(index, if is_pooled { start } else { end });
            }
        }
        self.poll_delay.record_send();
        producer.tail.set(position + 1);
        // SAFETY: this rank holds the reply cell, or the queue cell's previous content has been consumed. `attach`
        // requires that the connection does not move.
        unsafe {
            let queue = &(*replies.get(LOCAL).fastbox.get()).queue;
            let (target, location) = match reply_index.filter(|_| open_index.is_none()) {
                Some(index) => (replies.get(index).cell(), get_write_location(index)),
                None => {
                    prefetch_to_write(ptr::from_ref(queue.cell(position + PREFETCHED_CELLS)).cast(), 1);
                    (queue.cell(position), Location::Queue)
                }
            };
            if is_pooled {
                (*local.pool.get()).commit(len, producer);
                producer.charge(len);
                if len <= PREFETCHED_POOL_BYTES {
                    prefetch_to_write(payload.wrapping_add(PREFETCHED_POOL_BYTES), len);
                }
            }
            target.publish(
                position,
                location,
                #[inline(always)]
                |content| self.write(content, &cell, flags, (payload, offset), is_cached, fill),
            );
            if (1..=PREFETCHED_REPLY_BYTES).contains(&len) && self.is_bidirectional() {
                // The peer's cell has probably been written by now, and its payload can be fetched only after it.
                spin_fence();
                prefetch(replies.get(replies.latest() ^ 1).fastbox.get().cast(), 1);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::try_send`].
    #[inline(always)]
    unsafe fn try_send_to_fifo(
        &self,
        local: &LocalSegment,
        cell: Outgoing,
        fill: impl FnOnce(*mut u8, bool),
    ) -> Result<(), Full> {
        let (len, charge) = (if is_inline(&cell) { 0 } else { cell.len }, cell.len.max(FIFO_CELL_CHARGE));
        // A full FIFO is usually found here, before the payload is written.
        if !self.producer.has_quota(charge) || len > PREFETCHED_REPLY_BYTES && self.find_fifo_position().is_none() {
            return Err(Full::Queue);
        }
        let fragment = match len {
            0 => (ptr::null_mut(), 0),
            _ if !self.producer.has_consumed(self.mapped_tail.get()) => return Err(Full::Pool),
            _ => self.find_fragment(local, len)?,
        };
        // The cell is reserved last, so that a sender that is preempted while it packs delays no other sender.
        let mut content = Content { sender: local.config.name, ..Content::default() };
        // SAFETY: the fragment is free and has `len` bytes, and `attach` requires that the connection does not move.
        unsafe {
            self.write(&mut content, &cell, 0, fragment, self.shares_cache(), fill);
            self.push_to_fifo(&content).ok_or(Full::Queue)?;
            if len > 0 {
                (*local.pool.get()).commit(len, &self.producer);
                prefetch_to_write(fragment.0.wrapping_add(len.next_multiple_of(128)), len.min(PREFETCHED_POOL_BYTES));
            }
        }
        self.producer.charge(charge);
        self.open_fastbox_if_active(local);
        Ok(())
    }

    /// Writes the payload, and then the cell, which the receiver may be polling.
    ///
    /// # Safety
    /// `content` is writable, and so are `cell.len` bytes at `payload` unless the cell is inline.
    #[inline(always)]
    unsafe fn write(
        &self,
        content: *mut Content,
        cell: &Outgoing,
        mut flags: u8,
        (payload, offset): (*mut u8, u32),
        is_cached: bool,
        fill: impl FnOnce(*mut u8, bool),
    ) {
        // SAFETY: the caller guarantees both pointers, and the body has the size of a descriptor.
        unsafe {
            let body = (&raw mut (*content).body).cast::<u8>();
            if is_inline(cell) {
                fill(body, true);
                (*content).inline_len = cell.len as u8;
            } else {
                fill(payload, is_cached);
                let extension = cell.extension.unwrap_or_default();
                body.cast::<Descriptor>().write_unaligned(Descriptor { extension, offset, len: cell.len as u32 });
                flags |= HAS_DESCRIPTOR | if self.shares_cache() { SHARES_CACHE } else { 0 };
            }
            ((*content).words, (*content).bytes, (*content).flags) = (cell.header.words, cell.header.bytes, flags);
        }
    }

    /// The next position in the peer's FIFO, unless that is full.
    #[inline(always)]
    fn find_fifo_position(&self) -> Option<u64> {
        // SAFETY: only `try_send` leads here, and it requires an attached connection.
        let position = unsafe { &(*self.remote.get()).reserved.0 }.load(Relaxed);
        self.producer.has_consumed((position + 1).saturating_sub(FIFO_CELLS as u64)).then_some(position)
    }

    #[inline(never)]
    fn push_to_fifo(&self, content: &Content) -> Option<()> {
        // SAFETY: only `try_send` leads here, and it requires an attached connection.
        let remote = unsafe { &*self.remote.get() };
        let mut position = self.find_fifo_position()?;
        while remote.reserved.0.compare_exchange(position, position + 1, Relaxed, Relaxed).is_err() {
            position = self.find_fifo_position()?;
        }
        // SAFETY: the exchange reserved the cell, whose previous content `find_fifo_position` found consumed.
        unsafe { remote.fifo.cell(position).publish(position, Location::Queue, |target| *target = *content) };
        self.producer.tail.set(position + 1);
        self.mapped_tail.update(|tail| tail.min(position + 1));
        Some(())
    }

    #[inline(never)]
    fn open_fastbox_if_active(&self, local: &LocalSegment) -> Option<()> {
        let (total, threshold) =
            (local.fifo_send_count.replace(local.fifo_send_count.get() + 1), local.config.fastbox_threshold);
        let (count, first) = match self.recent_fifo_cells.get() {
            (count, first) if count > 0 && total - first < MIN_TRAFFIC_FRACTION * u64::from(threshold) => {
                (count + 1, first)
            }
            _ => (1, total),
        };
        self.recent_fifo_cells.set((if count < threshold { count } else { 0 }, first));
        (count >= threshold && !self.may_exit_first.get()).then_some(())?;
        // SAFETY: only `try_send` leads here, and it requires an attached connection.
        (unsafe { &(*self.remote.get()).status.0 }.declines_fastboxes.load(Relaxed) == 0).then_some(())?;
        let index = local.find_free_fastbox()?;
        let mut content = Content { sender: local.config.name, flags: OPENS_FASTBOX, ..Content::default() };
        content.body[..8].copy_from_slice(&(index as u64).to_ne_bytes());
        self.push_to_fifo(&content)?;
        local.commit_fastbox();
        let fastbox = self.set_fastbox(LOCAL, local.layout, index);
        self.replies.get(LOCAL).is_held.set(true);
        self.fastbox_start.set(self.producer.tail.get());
        // SAFETY: the local segment contains `fastbox_count` fastboxes.
        self.producer.cursor.set(unsafe { &(*fastbox).queue.consumed.0 });
        Some(())
    }

    fn set_fastbox(&self, reply_index: usize, segment: *const Layout, index: usize) -> *const Fastbox {
        let (buffer, offset) = (self.replies.get(reply_index), get_fastbox_offset(index));
        buffer.fastbox.set(segment.wrapping_byte_add(offset).cast());
        buffer.offset.set((offset + offset_of!(Fastbox, reply_bytes)) as u32);
        buffer.fastbox.get()
    }

    /// Starts reading the peer's fastbox.
    ///
    /// # Safety
    /// The connection is attached to `local`, whose next FIFO cell is `cell`. The peer sent it, and it opens a fastbox.
    pub unsafe fn accept_fastbox(&self, local: &LocalSegment, cell: Received) {
        let fastbox = self.set_fastbox(REMOTE, self.remote.get(), cell.extension()[0] as usize);
        self.head.set(local.record_accepted_fastbox());
        // SAFETY: the peer names only a fastbox of its segment.
        unsafe { &(*fastbox).queue.consumed.0 }.store(self.head.get(), Release);
    }

    /// # Safety
    /// As for [`Self::peek`].
    #[inline(always)]
    unsafe fn peek_reply_cell(&self, index: usize) -> Option<Received<'_>> {
        let buffer = self.replies.get(index);
        // SAFETY: the fastbox is open. The peer's index for this buffer is the opposite one.
        unsafe {
            if buffer.fastbox.get().is_null() {
                None
            } else {
                buffer.cell().peek(self.head.get(), get_write_location(index ^ 1))
            }
        }
    }

    /// The next cell, if it is in the queue itself, as those of a burst are.
    ///
    /// # Safety
    /// As for [`Self::peek`].
    #[inline(always)]
    pub unsafe fn peek_queue(&self) -> Option<Received<'_>> {
        // SAFETY: the caller guarantees that the peer's fastbox is open, and this rank is its only receiver.
        unsafe {
            (*self.replies.get(REMOTE).fastbox.get()).queue.cell(self.head.get()).peek(self.head.get(), Location::Queue)
        }
    }

    /// The next cell from the peer's fastbox. With `spin`, the caller polls again at once, and a reply may be delayed.
    ///
    /// # Safety
    /// The peer's fastbox is open, and the result is not used after the next [`Self::consume`].
    #[inline(always)]
    pub unsafe fn peek(&self, spin: Option<Spin>) -> Option<Received<'_>> {
        let (latest, other) = (self.replies.latest(), self.replies.latest() ^ 1);
        // SAFETY: the caller's guarantees are those of the three calls.
        unsafe {
            if let Some(spin) = spin
                && self.poll_delay.expects_simultaneous_message(spin)
                && self.replies.get(other).used_len.get() <= PREFETCHED_REPLY_BYTES
            {
                self.replies.get(other).prefetch_payload();
            }
            if let found @ Some(_) = self.peek_reply_cell(other) {
                return found;
            }
            match (self.peek_queue(), spin) {
                (None, None) => self.peek_reply_cell(latest),
                (None, Some(spin)) => self.poll_delay.poll(
                    spin,
                    #[inline(always)]
                    |is_likely| {
                        if is_likely {
                            self.replies.get(latest).prefetch_payload();
                        }
                        self.peek_reply_cell(latest)
                    },
                ),
                (found, _) => found,
            }
        }
    }

    /// Records that the fastbox's next cell, `cell`, starts a message. This detects bidirectional traffic.
    #[inline(always)]
    pub fn record_message(&self, cell: Received) {
        let latest_cell = self.replies.get(self.replies.latest()).fastbox.get();
        self.poll_delay.record_message(ptr::addr_eq(cell.content, latest_cell));
    }

    /// Prefetches the cell after the fastbox's next one, so that it arrives while a long payload is copied.
    ///
    /// # Safety
    /// The peer's fastbox is open.
    #[inline(always)]
    pub unsafe fn prefetch_successor(&self) {
        // SAFETY: an open fastbox stays mapped.
        let queue = unsafe { &(*self.replies.get(REMOTE).fastbox.get()).queue };
        prefetch(ptr::from_ref(queue.cell(self.head.get() + 1)).cast(), 1);
    }

    /// # Safety
    /// The peer sent `cell`, and the connection is attached unless that is inline or has no payload.
    #[inline(always)]
    pub unsafe fn get_payload<'a>(&self, cell: Received<'a>) -> &'a [u8] {
        let start = if cell.is_inline() || cell.payload_len() == 0 {
            cell.content.body.as_ptr()
        } else {
            let segment = if cell.flags & IN_RECEIVER_SEGMENT != 0 { &self.local } else { &self.remote };
            segment.get().wrapping_byte_add(cell.descriptor().offset as usize).cast()
        };
        // SAFETY: the sender wrote these bytes before the stamp, and reuses them only after the cell is consumed.
        unsafe { std::slice::from_raw_parts(start, cell.payload_len()) }
    }

    /// Frees the fastbox's next cell and its payload.
    ///
    /// # Safety
    /// [`Self::peek`] has returned that cell as `cell`.
    #[inline(always)]
    pub unsafe fn consume(&self, cell: Received) {
        let (head, is_inline) = (self.head.get() + 1, cell.is_inline());
        if let Some(buffer) = self.replies.accept(cell.flags) {
            let start = if is_inline { u32::MAX } else { cell.descriptor().offset.wrapping_sub(buffer.offset.get()) };
            // If the last fragment is in the pool, the message has filled the buffer.
            let end = (start as usize + cell.payload_len()).min(REPLY_BYTES);
            buffer.used_len.set(if is_inline || cell.payload_len() == 0 { 0 } else { end });
        }
        self.head.set(head);
        if !is_inline || head.is_multiple_of(CELLS_PER_CURSOR_UPDATE) {
            // SAFETY: the peer's fastbox is open, since it contained the cell.
            unsafe { &(*self.replies.get(REMOTE).fastbox.get()).queue.consumed.0 }.store(head, Release);
        }
    }
}

#[inline(always)]
fn is_inline(cell: &Outgoing) -> bool {
    cell.extension.is_none() && cell.len <= INLINE_BYTES
}
