//! The collectives of one node, through a [`Lane`] of their communicator's segment.

// The attribute of an `async fn` does not inline its body, and nested futures cost more than a cache-line transfer.
#![expect(clippy::manual_async_fn)]

#[cfg(test)]
mod model;
pub(crate) mod movement;
pub(crate) mod reduction;

use std::future::pending;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tandem_common_ucx::Buffer;
use tandem_datatype::prefetch;

use super::subtract_modulo;
use crate::lane::{Header, INLINE_BYTES, Lane, Slot};
use crate::shared_link::{SharedLink, yield_until};

/// The number of peers whose slots are fetched at the same time.
const PREFETCH_DISTANCE: usize = 8;
/// A core has no more misses outstanding than this takes.
const MAX_PREFETCHED_BYTES: usize = 2 << 10;

/// A collective whose turn it is on its lane.
#[derive(Clone, Copy)]
pub struct Rounds<'l, L> {
    link: L,
    lane: &'l Lane,
    call_number: u64,
    call_bytes: usize,
}

impl<'l, L: SharedLink> Rounds<'l, L> {
    /// Runs `steps` after the lane's earlier calls. The first poll must be in call order.
    ///
    /// # Safety
    /// `lane` has a part for each rank of `link`.
    #[inline(always)]
    pub unsafe fn run<F: Future<Output = ()>>(
        link: L,
        lane: &'l Lane,
        call_bytes: usize,
        steps: impl FnOnce(Self) -> F,
    ) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let call_number = lane.started_call_count.load(Relaxed);
            lane.started_call_count.store(call_number + 1, Relaxed);
            if lane.finished_call_count.load(Acquire) != call_number {
                link.watch_counter(link.rank(), &lane.finished_call_count, call_number).await;
            }
            steps(Self { link, lane, call_number, call_bytes }).await;
            lane.finished_call_count.store(call_number + 1, Release);
        }
    }

    /// Calls `poll_steps` if the lane is idle. Unless that returns true, the call must be repeated with [`Self::run`].
    ///
    /// # Safety
    /// As for [`Self::run`]. The payloads fit in a hot buffer, and no output is written before the last wait.
    #[inline(always)]
    pub unsafe fn attempt(link: L, lane: &'l Lane, call_bytes: usize, poll_steps: impl FnOnce(Self) -> bool) -> bool {
        let call_number = lane.started_call_count.load(Relaxed);
        if lane.finished_call_count.load(Acquire) != call_number {
            return false;
        }
        let first_round = lane.get_round();
        if !poll_steps(Self { link, lane, call_number, call_bytes }) {
            lane.set_round(first_round);
            return false;
        }
        lane.started_call_count.store(call_number + 1, Relaxed);
        lane.finished_call_count.store(call_number + 1, Release);
        true
    }

    /// Publishes the `len` bytes that `write` stores in its argument, as this rank's payload of the round.
    #[inline(always)]
    fn publish(self, len: usize, write: impl FnOnce(Buffer)) -> impl Future<Output = ()> {
        #[inline(always)]
        async move {
            let Self { link, lane, call_number, call_bytes } = self;
            if L::IS_ATTEMPT {
                if link.has_failed() || lane.find_missing_round_count(len).is_some() {
                    return pending().await;
                }
            } else if lane.has_published() {
                // The call's attempt has done so.
                return;
            } else if let Some(round_count) = lane.find_missing_round_count(len) {
                self.wait_for_all_ranks(round_count).await;
            }
            let (mut offset, payload) = lane.allocate_payload(len);
            if !L::IS_ATTEMPT && link.has_failed() {
                offset = Header::FAILED
            } else {
                write(Buffer::contiguous(payload, len))
            }
            let (slot, stamp) = (lane.get_own_slot(), lane.get_round() + 1);
            slot.header.set(Header { call_bytes, call_number: call_number as u32, offset });
            link.store_counter(&slot.stamp, stamp);
            lane.published_stamp.set(stamp);
            lane.prefetch_next_slot(len);
        }
    }

    fn get_sampled_rank(self) -> usize {
        subtract_modulo(self.link.rank(), self.link.size() / 2, self.link.size())
    }

    /// Whether `len` bytes are copied in the way that is faster between separate caches. A hot buffer is prefetched instead.
    #[inline(always)]
    fn crosses_caches(self, len: usize) -> bool {
        let Self { link, lane, .. } = self;
        if L::IS_ATTEMPT || len <= lane.size.hot_bytes {
            return false;
        }
        !link.tree().has_one_cache || {
            // SAFETY: every rank of the link has a part.
            let counter = unsafe { lane.get_round_count(self.get_sampled_rank()) };
            let reload = || lane.sampled_round_count.replace(counter.load(Relaxed)) != lane.sampled_round_count.get();
            lane.locality.update(len, link.get_shared_cache_latency(), reload);
            !lane.locality.shares_cache()
        }
    }

    /// Packs `source` into the start of `shared`.
    #[inline(always)]
    fn write_shared(self, source: &Buffer, shared: &Buffer) {
        source.count_bytes();
        let (start, len) = (shared.base_and_offset().0, source.len().min(shared.len()));
        // SAFETY: the link's creator guarantees the buffers, and `shared` is a payload of the lane.
        unsafe { if self.crosses_caches(len) { source.pack_shared(0, start, len) } else { source.pack(0, start, len) } }
    }

    /// Fills `destination` from the start of `shared`.
    #[inline(always)]
    fn read_shared(self, shared: &Buffer, destination: &Buffer) {
        destination.count_bytes();
        let (start, len) = (shared.base_and_offset().0, destination.len().min(shared.len()));
        // SAFETY: as in `write_shared`.
        unsafe {
            match destination.as_contiguous().is_none() && self.crosses_caches(len) {
                true => destination.unpack_shared(0, start, len),
                false => destination.unpack(0, start, len),
            }
        }
    }

    async fn wait_for_all_ranks(self, round_count: u64) {
        let (mut min_count, mut ranks) = (self.lane.get_round(), iter_other_ranks(self.link));
        // SAFETY: every rank of the link has a part.
        let get_counter = |rank| unsafe { self.lane.get_round_count(rank) };
        while let Some(rank) = ranks.next() {
            let next_counters = ranks.clone().take(PREFETCH_DISTANCE).map(get_counter);
            if !self.link.spin_for_counter(get_counter(rank), round_count, next_counters) {
                self.link.watch_counter(rank, get_counter(rank), round_count).await;
            }
            let count = get_counter(rank).load(Acquire);
            min_count = min_count.min(count);
            if rank == self.get_sampled_rank() {
                self.lane.sampled_round_count.set(count);
            }
        }
        self.lane.common_round_count.set(min_count);
    }

    /// Passes `part` of the payload of each of `sources` to `read`. Stops at the first error.
    #[inline(always)]
    fn read_each(
        self,
        sources: impl Iterator<Item = usize> + Clone,
        part: Part,
        read: impl Fn(usize, Buffer),
    ) -> impl Future<Output = ()> {
        self.fold_payloads(
            sources,
            part,
            (),
            #[inline(always)]
            move |(), source, payload| read(source, payload),
        )
    }

    /// [`Self::read_each`] with a `state`. It is passed by value since a future that borrows from itself cannot be kept
    /// in registers.
    #[inline(always)]
    fn fold_payloads<S>(
        self,
        mut sources: impl Iterator<Item = usize> + Clone,
        part: Part,
        mut state: S,
        read: impl Fn(S, usize, Buffer) -> S,
    ) -> impl Future<Output = S> {
        #[inline(always)]
        async move {
            if L::IS_ATTEMPT && !self.poll_all(sources.clone(), part) {
                return pending().await;
            }
            while let Some(source) = sources.next() {
                if !L::IS_ATTEMPT {
                    if self.link.has_failed() {
                        break;
                    }
                    let (stamp, value) = (&self.get_slot(source).stamp, self.lane.get_round() + 1);
                    let next_stamps =
                        sources.clone().take(PREFETCH_DISTANCE).map(move |rank| &self.get_slot(rank).stamp);
                    if !self.link.spin_for_counter(stamp, value, next_stamps) {
                        self.link.watch_counter(source, stamp, value).await;
                    }
                    if !self.check_header(source) {
                        break;
                    }
                }
                if part.len > INLINE_BYTES {
                    self.lane.accept_payload(self.get_slot(source).header.get());
                }
                state = read(state, source, self.get_payload(source, part));
            }
            state
        }
    }

    /// Returns true if all `sources` soon publish a payload of this call.
    #[inline(always)]
    fn poll_all(self, sources: impl Iterator<Item = usize> + Clone, part: Part) -> bool {
        let (lane, value) = (self.lane, self.lane.get_round() + 1);
        let (delay, is_exchange) = (lane.get_poll_delay(), lane.has_published());
        if !is_exchange {
            lane.prefetch_next_slot(part.len);
        }
        delay.wait();
        let mut is_hit = true;
        for source in sources.clone() {
            // No branch separates the loads, so that they overlap.
            is_hit &= self.get_slot(source).stamp.load(Acquire) >= value;
        }
        if is_hit {
            delay.record_hit();
        } else {
            let (poll_count, may_yield) = (self.link.get_spin_count(), self.link.yields_when_idle());
            // SAFETY: the sources are ranks of the link.
            if !unsafe { spin_for_sources(lane, sources.clone(), poll_count, may_yield) } {
                return false;
            }
        }
        for source in sources {
            if !self.check_header(source) {
                return false;
            } else if part.len > INLINE_BYTES {
                // Any earlier, this would take the lines from their writer.
                prefetch(self.get_payload(source, part).base_and_offset().0, part.len.min(MAX_PREFETCHED_BYTES));
            }
        }
        !self.link.has_failed()
    }

    #[inline(always)]
    fn get_slot(self, rank: usize) -> &'l Slot {
        // SAFETY: the algorithms pass only ranks of the link, and each has a part.
        unsafe { self.lane.get_slot(rank) }
    }

    #[inline(always)]
    fn get_payload(self, source: usize, Part { len, is_own_piece }: Part) -> Buffer {
        let index = if is_own_piece { subtract_modulo(source, self.link.rank(), self.link.size()) - 1 } else { 0 };
        Buffer::contiguous(self.lane.get_payload(self.get_slot(source).header.get()).wrapping_add(index * len), len)
    }

    /// Returns true if the payload that `source` has published belongs to this call. Otherwise records an error.
    #[inline(always)]
    fn check_header(self, source: usize) -> bool {
        let Header { call_bytes, call_number, offset } = self.get_slot(source).header.get();
        let is_same_call = offset != Header::FAILED && call_number == self.call_number as u32;
        if is_same_call && call_bytes == self.call_bytes {
            return true;
        }
        std::hint::cold_path();
        self.link.record_size_mismatch(source, if is_same_call { call_bytes } else { 0 }, self.call_bytes);
        false
    }

    /// The size that `source` has passed to this call, if it has published this round's payload.
    fn find_call_bytes(self, source: usize) -> Option<usize> {
        let slot = self.get_slot(source);
        let header = (slot.stamp.load(Acquire) == self.lane.get_round() + 1).then(|| slot.header.get())?;
        (header.call_number == self.call_number as u32).then_some(header.call_bytes)
    }

    /// The pieces of `piece_count` blocks that a rank publishes together, of which the largest has `max_len` bytes.
    #[inline(always)]
    fn iter_pieces(self, max_len: usize, piece_count: usize) -> impl Iterator<Item = Piece> {
        Piece::iter(max_len, if L::IS_ATTEMPT { max_len } else { self.lane.get_piece_len(max_len, piece_count) })
    }

    /// `has_heard_from_all` means that what this rank has read depends on a payload of every rank.
    #[inline(always)]
    fn end_round(self, has_heard_from_all: bool) {
        let round = self.lane.get_round();
        self.lane.set_round(round + 1);
        if has_heard_from_all && !self.link.has_failed() {
            self.lane.common_round_count.set(round);
        }
        self.link.store_counter(self.lane.get_own_round_count(), round + 1);
    }

    /// Publishes `piece` of `block(rank)` for each other rank. [`Part::own_piece`] selects it again.
    #[inline(always)]
    fn publish_pieces(self, piece: Piece, block: impl Fn(usize) -> Buffer) -> impl Future<Output = ()> {
        let link = self.link;
        self.publish(
            (link.size() - 1) * piece.len,
            #[inline(always)]
            move |payload| {
                for (index, rank) in iter_other_ranks(link).enumerate() {
                    self.write_shared(&piece.of(&block(rank)), &payload.slice(index * piece.len..payload.len()));
                }
            },
        )
    }
}

/// Returns true if all `sources` publish the lane's round within `poll_count` polls, or a few yields.
///
/// # Safety
/// Each source has a part of the lane.
#[inline(never)]
unsafe fn spin_for_sources(
    lane: &Lane,
    mut sources: impl Iterator<Item = usize> + Clone,
    poll_count: u32,
    may_yield: bool,
) -> bool {
    // SAFETY: the caller guarantees the sources.
    let is_ready = |source| unsafe { lane.get_slot(source) }.stamp.load(Acquire) > lane.get_round();
    let are_all_ready = || {
        loop {
            // The loads of one window overlap.
            let (mut window_len, mut is_window_ready) = (0, true);
            for source in sources.clone().take(PREFETCH_DISTANCE) {
                (window_len, is_window_ready) = (window_len + 1, is_window_ready & is_ready(source));
            }
            if !is_window_ready || window_len < PREFETCH_DISTANCE {
                return is_window_ready;
            }
            sources.nth(window_len - 1);
        }
    };
    if may_yield {
        yield_until(are_all_ready)
    } else {
        lane.get_poll_delay().spin_after_miss(poll_count, lane.has_published(), are_all_ready)
    }
}

/// The other ranks in descending cyclic order, so that ranks start to read at different peers.
#[inline(always)]
fn iter_other_ranks(link: impl SharedLink) -> impl Iterator<Item = usize> + Clone {
    let (rank, size) = (link.rank(), link.size());
    (1..size).map(move |distance| subtract_modulo(rank, distance, size))
}

/// The bytes of a peer's payload that this rank reads.
#[derive(Clone, Copy)]
struct Part {
    len: usize,
    is_own_piece: bool,
}

impl Part {
    #[inline(always)]
    fn whole(len: usize) -> Self {
        Self { len, is_own_piece: false }
    }

    #[inline(always)]
    fn own_piece(piece: Piece) -> Self {
        Self { len: piece.len, is_own_piece: true }
    }
}

/// The bytes of each block that one round moves.
#[derive(Clone, Copy)]
struct Piece {
    offset: usize,
    len: usize,
}

impl Piece {
    /// Covers `max_len` bytes with pieces of `len` bytes.
    #[inline(always)]
    fn iter(max_len: usize, len: usize) -> impl Iterator<Item = Self> {
        let mut offset = 0;
        std::iter::from_fn(move || {
            let piece = (offset < max_len).then(|| Self { offset, len: len.min(max_len - offset) });
            offset += len;
            piece
        })
    }

    #[inline(always)]
    fn of(self, block: &Buffer) -> Buffer {
        block.slice(self.offset.min(block.len())..block.len().min(self.offset + self.len))
    }
}
