//! A lane: the part of a communicator's segment in which a sequence of collectives runs, one after the other.
//!
//! A collective is a number of **rounds** that is equal on all ranks. In a round, a rank may publish one payload in its
//! own part of the lane, and any ranks read it. A rank reuses that memory when all ranks have completed the round.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;

use tandem_datatype::CACHE_LINE_BYTES;
use tandem_datatype::prefetch_to_write;
use tandem_shm::{CacheLocality, PollDelay};

/// The ring of payloads has space for this many of the largest size.
const FRAGMENT_COUNT: usize = 4;
/// A payload of up to this size shares the cache line of its stamp.
pub const INLINE_BYTES: usize = 40;
/// While the readers keep up, short payloads rotate through this few buffers. Those then stay in the writer's and the
/// readers' caches, and the writer can fetch the next one in advance.
const HOT_BUFFER_COUNT: usize = 4;

/// Identifies a call, so that a reader detects a peer that has passed another size.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    pub call_bytes: usize,
    pub call_number: u32,
    /// The payload's offset from the start of the lane, or [`Self::FAILED`].
    pub offset: u32,
}

impl Header {
    pub const FAILED: u32 = 0;
}

/// Aligned to two cache lines, since prefetchers fetch them in pairs.
#[repr(C, align(128))]
pub struct Slot {
    /// One more than the round of the slot's content. It is stored last.
    pub stamp: AtomicU64,
    pub header: Cell<Header>,
    inline: Cell<[u8; INLINE_BYTES]>,
}

#[derive(Clone, Copy)]
pub struct LaneSize {
    /// A power of two, and at least 4.
    pub slot_count: usize,
    /// The size of a hot buffer.
    pub hot_bytes: usize,
    /// The largest payload. If it fits in a hot buffer, the lane has no ring and 4 slots.
    pub fragment_bytes: usize,
}

impl LaneSize {
    /// The hot buffers and the reply buffer follow the count of completed rounds and the slots, and the ring follows them. The slots are
    /// adjacent so that small calls touch few pages of each peer.
    #[inline(always)]
    const fn get_hot_offset(self, index: usize) -> usize {
        (1 + self.slot_count) * size_of::<Slot>() + index * (self.hot_bytes + 2 * CACHE_LINE_BYTES)
    }

    pub const fn get_bytes_per_rank(self) -> usize {
        self.get_hot_offset(HOT_BUFFER_COUNT + 1)
            + if self.fragment_bytes > self.hot_bytes { FRAGMENT_COUNT * self.fragment_bytes } else { 0 }
    }
}

/// One rank's view of a lane. Only the call whose turn it is accesses the `Cell` fields.
pub struct Lane {
    start: *mut u8,
    rank_stride: usize,
    own_part: *mut u8,
    /// The offsets of the reply buffers that this rank holds, the latest first, or 0. See [`Self::accept_payload`].
    held_offsets: Cell<[u32; 2]>,
    pub size: LaneSize,
    pub started_call_count: AtomicU64,
    pub finished_call_count: AtomicU64,
    round: Cell<u64>,
    /// The offset of the round's slot from the first.
    slot_offset: Cell<usize>,
    /// All ranks are known to have completed this many rounds.
    pub common_round_count: Cell<u64>,
    /// Whether this rank's latest payload outside a slot was in a reply buffer.
    expects_reply: Cell<bool>,
    /// The stamp of this rank's latest payload.
    pub published_stamp: Cell<u64>,
    /// For rounds in which this rank reads first, and for those in which it publishes first.
    poll_delays: [PollDelay; 2],
    /// Whether the sampled rank shares a cache with this one.
    pub locality: CacheLocality,
    /// That rank's count of completed rounds when this one last read it.
    pub sampled_round_count: Cell<u64>,
    /// Private memory as large as a hot buffer.
    pub temporary: Box<[Cell<u128>]>,
    fragment_index: Cell<usize>,
    used_fragment_bytes: Cell<usize>,
    /// For each fragment, the number of rounds after which it is free.
    fragment_expiry: [Cell<u64>; FRAGMENT_COUNT],
}

// SAFETY: `finished_call_count` passes the lane from one call to the next, with release and acquire ordering.
unsafe impl Sync for Lane {}
// SAFETY: the lane's memory is not specific to a thread.
unsafe impl Send for Lane {}

impl Lane {
    /// # Safety
    /// The part of each rank `r` starts at `start + r * rank_stride`, is aligned to 128 bytes, is initially zero, and
    /// stays valid while the lane is used. Only lanes of the same size access it.
    pub unsafe fn new(
        start: *mut u8,
        rank_stride: usize,
        (rank, rank_count): (usize, usize),
        size: LaneSize,
        max_poll_delay: u32,
    ) -> Self {
        let (started_call_count, finished_call_count, round, common_round_count) = Default::default();
        let (fragment_index, used_fragment_bytes, fragment_expiry) = Default::default();
        Self {
            start,
            rank_stride,
            own_part: start.wrapping_add(rank * rank_stride),
            held_offsets: Cell::new([
                if rank_count == 2 { rank * rank_stride + size.get_hot_offset(HOT_BUFFER_COUNT) } else { 0 } as u32,
                0,
            ]),
            size,
            slot_offset: Cell::new(0),
            started_call_count,
            finished_call_count,
            round,
            common_round_count,
            expects_reply: Cell::new(rank_count == 2),
            published_stamp: Cell::new(0),
            poll_delays: [(); 2].map(|()| PollDelay::new(max_poll_delay)),
            locality: CacheLocality::default(),
            sampled_round_count: Cell::new(0),
            temporary: vec![Cell::new(0); size.hot_bytes.div_ceil(size_of::<u128>())].into(),
            fragment_index,
            used_fragment_bytes,
            fragment_expiry,
        }
    }

    #[inline(always)]
    fn get_address(&self, rank: usize, offset: usize) -> *mut u8 {
        self.start.wrapping_add(rank * self.rank_stride + offset)
    }

    /// The number of rounds that `rank` has completed.
    ///
    /// # Safety
    /// `rank` has a part of the lane.
    #[inline(always)]
    pub unsafe fn get_round_count(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: a part starts with that counter.
        unsafe { &*self.get_address(rank, 0).cast() }
    }

    #[inline(always)]
    pub fn get_own_round_count(&self) -> &AtomicU64 {
        // SAFETY: a part starts with that counter.
        unsafe { &*self.own_part.cast() }
    }

    #[inline(always)]
    pub fn get_round(&self) -> u64 {
        self.round.get()
    }

    #[inline(always)]
    pub fn set_round(&self, round: u64) {
        self.round.set(round);
        self.slot_offset.set(self.get_slot_offset(round));
    }

    /// Consecutive rounds have distant slots, since a prefetcher that followed them would take lines from their writer.
    #[inline(always)]
    fn get_slot_offset(&self, round: u64) -> usize {
        ((round as usize).wrapping_mul(27) & (self.size.slot_count - 1)) * size_of::<Slot>()
    }

    #[inline(always)]
    pub fn get_payload(&self, header: Header) -> *mut u8 {
        self.start.wrapping_add(header.offset as usize)
    }

    /// Records that this rank reads a payload of the round. The only reader of a reply buffer holds it afterwards, and
    /// writes its next payload there, since lines that a core has just read are cheap for it to write. Only the lanes of
    /// two ranks use reply buffers, which would otherwise accumulate at a root.
    #[inline(always)]
    pub fn accept_payload(&self, Header { offset, .. }: Header) {
        let relative_offset = (offset as usize).wrapping_sub(self.size.get_hot_offset(HOT_BUFFER_COUNT));
        if relative_offset == 0 || relative_offset == self.rank_stride {
            self.held_offsets.update(|[latest, _]| [offset, latest]);
        }
    }

    #[inline(always)]
    fn holds_reply_buffer(&self) -> bool {
        self.held_offsets.get()[0] != 0
    }

    /// Whether this round's payload of `len` bytes is in the ring, and not in the slot or a hot buffer.
    #[inline(always)]
    fn needs_ring(&self, len: usize) -> bool {
        len > INLINE_BYTES
            && (len > self.size.hot_bytes
                || !self.holds_reply_buffer()
                    && self.round.get() >= self.common_round_count.get() + HOT_BUFFER_COUNT as u64)
    }

    /// Takes the lines that the next round is likely to write from the caches of their last readers.
    #[inline(always)]
    pub fn prefetch_next_slot(&self, len: usize) {
        let round = self.round.get() + 1;
        prefetch_to_write(self.own_part.wrapping_add(align_of::<Slot>() + self.get_slot_offset(round)), 1);
        if len > INLINE_BYTES && len <= self.size.hot_bytes && !self.expects_reply.get() {
            let offset = self.size.get_hot_offset(round as usize % HOT_BUFFER_COUNT);
            prefetch_to_write(self.own_part.wrapping_add(offset), len);
        }
    }

    #[inline(always)]
    pub fn has_published(&self) -> bool {
        self.published_stamp.get() == self.round.get() + 1
    }

    #[inline(always)]
    pub fn get_poll_delay(&self) -> &PollDelay {
        &self.poll_delays[usize::from(self.has_published())]
    }

    /// # Safety
    /// `rank` has a part of the lane.
    #[inline(always)]
    pub unsafe fn get_slot(&self, rank: usize) -> &Slot {
        // SAFETY: the offset is that of one of the part's slots, and all zeroes is a valid slot.
        unsafe { &*self.get_address(rank, align_of::<Slot>() + self.slot_offset.get()).cast() }
    }

    #[inline(always)]
    pub fn get_own_slot(&self) -> &Slot {
        // SAFETY: as in `get_slot`.
        unsafe { &*self.own_part.add(align_of::<Slot>() + self.slot_offset.get()).cast() }
    }

    /// Whether a payload of `len` bytes needs the next fragment.
    #[inline(always)]
    fn starts_fragment(&self, len: usize) -> bool {
        self.needs_ring(len) && self.used_fragment_bytes.get() + len > self.size.fragment_bytes
    }

    /// The number of rounds that all ranks must complete before this rank can publish `len` bytes, unless that is known.
    #[inline(always)]
    pub fn find_missing_round_count(&self, len: usize) -> Option<u64> {
        let (round, common_count, slot_count) =
            (self.round.get(), self.common_round_count.get(), self.size.slot_count as u64);
        // Half of the slots are reclaimed at once, so that a rank that is far ahead seldom reads the others' counts.
        let for_slot = if round < common_count + slot_count { 0 } else { round + 1 - slot_count / 2 };
        let next_fragment = &self.fragment_expiry[(self.fragment_index.get() + 1) % FRAGMENT_COUNT];
        let required_count = for_slot.max(if self.starts_fragment(len) { next_fragment.get() } else { 0 });
        (required_count > common_count).then_some(required_count)
    }

    /// Returns the offset and the address of this round's payload, which has at most `size.fragment_bytes`.
    #[inline(always)]
    pub fn allocate_payload(&self, len: usize) -> (u32, *mut u8) {
        let own_offset = self.own_part.addr() - self.start.addr();
        let offset = if len <= INLINE_BYTES {
            own_offset + align_of::<Slot>() + self.slot_offset.get() + std::mem::offset_of!(Slot, inline)
        } else {
            self.expects_reply.set(self.holds_reply_buffer());
            match self.held_offsets.get() {
                _ if self.needs_ring(len) => own_offset + self.allocate_in_ring(len),
                [0, _] => own_offset + self.size.get_hot_offset(self.round.get() as usize % HOT_BUFFER_COUNT),
                [latest, other] => {
                    self.held_offsets.set([other, 0]);
                    latest as usize
                }
            }
        };
        (offset as u32, self.start.wrapping_add(offset))
    }

    #[inline(never)]
    fn allocate_in_ring(&self, len: usize) -> usize {
        assert!(len <= self.size.fragment_bytes && self.size.fragment_bytes > self.size.hot_bytes);
        if self.starts_fragment(len) {
            self.fragment_index.update(|index| (index + 1) % FRAGMENT_COUNT);
            self.used_fragment_bytes.set(0);
        }
        let (index, used_bytes) = (self.fragment_index.get(), self.used_fragment_bytes.get());
        self.used_fragment_bytes.set(used_bytes + len.next_multiple_of(2 * CACHE_LINE_BYTES));
        self.fragment_expiry[index].set(self.round.get() + 1);
        self.size.get_hot_offset(HOT_BUFFER_COUNT + 1) + index * self.size.fragment_bytes + used_bytes
    }

    /// The bytes that one round moves of each of `piece_count` blocks, of which the largest has `max_len` bytes.
    #[inline(always)]
    pub fn get_piece_len(&self, max_len: usize, piece_count: usize) -> usize {
        match max_len * piece_count <= self.size.fragment_bytes {
            true => max_len,
            false => self.size.fragment_bytes / piece_count / CACHE_LINE_BYTES * CACHE_LINE_BYTES,
        }
    }
}
