//! The collective algorithms and their shared building blocks.

pub(crate) mod allgather;
pub(crate) mod allreduce;
pub(crate) mod alltoall;
pub(crate) mod barrier;
pub(crate) mod bcast;
pub(crate) mod gather;
pub(crate) mod inter;
#[cfg(test)]
pub(crate) mod model;
pub(crate) mod neighbor;
pub(crate) mod reduce;
#[cfg(test)]
mod scaling;
pub(crate) mod scan;
pub(crate) mod shared;

use std::marker::PhantomData;
use std::ops::Range;

use tandem_common_ucx::{Buffer, SMALL_MESSAGE_BYTES};

use crate::link::{Link, Temporary};

/// Limits the requests of a rank and the unexpected messages at its peers.
pub(crate) const MAX_OUTSTANDING_PEERS: usize = 32;
const MAX_UNPOSTED_PEERS: usize = 8;

/// `(rank + distance) % size`, for a distance of at most `size`.
#[inline]
fn add_modulo(rank: usize, distance: usize, size: usize) -> usize {
    if rank + distance >= size { rank + distance - size } else { rank + distance }
}

#[inline]
fn subtract_modulo(rank: usize, distance: usize, size: usize) -> usize {
    add_modulo(rank, size - distance, size)
}

/// The powers of two that are less than `size`, in ascending order.
#[inline]
fn iter_powers_of_two_below(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().trailing_zeros()).map(|shift| 1 << shift)
}

/// Splits `len` bytes into `part_count` nearly equal parts, at multiples of `unit_size`.
#[derive(Clone, Copy)]
pub(crate) struct Partition {
    unit_size: usize,
    unit_count: usize,
    part_count: usize,
    len: usize,
}

impl Partition {
    pub fn new(len: usize, unit_size: usize, part_count: usize) -> Self {
        Self { unit_size, unit_count: len.div_ceil(unit_size), part_count, len }
    }

    fn range(&self, parts: Range<usize>) -> Range<usize> {
        let (units_per_part, remainder) = (self.unit_count / self.part_count, self.unit_count % self.part_count);
        let start = |part: usize| ((part * units_per_part + part.min(remainder)) * self.unit_size).min(self.len);
        start(parts.start)..start(parts.end)
    }

    pub fn part(&self, buffer: &Buffer, part: usize) -> Buffer {
        buffer.slice(self.range(part..part + 1))
    }
}

/// Started transfers, to be awaited together.
pub(crate) struct Batch<L: Link> {
    /// Storage for an exchange with one peer, which therefore needs no temporary buffer.
    inline: [L::Transfer; 2],
    overflow: Option<L::Temporary>,
    len: usize,
    capacity: usize,
    link: PhantomData<L>,
}

impl<L: Link> Batch<L> {
    #[inline(always)]
    pub fn new(link: L, capacity: usize) -> Self {
        const { assert!(align_of::<L::Transfer>() <= 16) };
        let overflow = (capacity > 2).then(|| link.allocate_temporary(capacity * size_of::<L::Transfer>()));
        Self { inline: Default::default(), overflow, len: 0, capacity, link: PhantomData }
    }

    #[inline(always)]
    fn slot_ptr(&mut self, index: usize) -> *mut L::Transfer {
        assert!(index < self.capacity);
        match self.overflow.as_ref().and_then(|overflow| overflow.buffer().as_contiguous()) {
            Some(start) => start.cast::<L::Transfer>().wrapping_add(index),
            None => &mut self.inline[index],
        }
    }

    pub fn is_full(&self) -> bool {
        self.len == self.capacity
    }

    #[inline(always)]
    pub fn push(&mut self, transfer: L::Transfer) {
        // SAFETY: `slot_ptr` checks the capacity. The slot is unused or has been awaited, so no transfer is
        // overwritten.
        unsafe { self.slot_ptr(self.len).write(transfer) };
        self.len += 1;
    }

    /// Awaits every transfer and empties the batch.
    #[inline]
    pub async fn wait_all(&mut self) {
        for index in 0..std::mem::take(&mut self.len) {
            // SAFETY: `push` initialized every slot below the previous `len`.
            std::mem::take(unsafe { &mut *self.slot_ptr(index) }).await;
        }
    }
}

/// Sends `outgoing(rank)` to each other rank and receives `incoming(rank)` from it, where those exist. At most
/// [`MAX_OUTSTANDING_PEERS`] peers are outstanding at once. `overlap_work` runs once, after the first transfers have started.
#[expect(clippy::manual_async_fn, reason = "the attribute of an `async fn` does not inline its body")]
#[inline(always)]
fn exchange_with_all<L: Link>(
    link: L,
    outgoing: impl Fn(usize) -> Option<Buffer> + Copy,
    incoming: impl Fn(usize) -> Option<Buffer> + Copy,
    overlap_work: impl FnOnce(),
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (rank, size) = (link.rank(), link.size());
        // From a few ranks that poll, small messages are cheapest to receive one by one, without requests.
        let max_unposted_len =
            (size <= MAX_UNPOSTED_PEERS && link.has_dedicated_cores()).then_some(SMALL_MESSAGE_BYTES);
        let (mut batch, mut overlap_work) =
            (Batch::new(link, 2 * (size - 1).min(MAX_OUTSTANDING_PEERS)), Some(overlap_work));
        let mut first = 1;
        loop {
            let end = size.min(first + MAX_OUTSTANDING_PEERS);
            for distance in first..end {
                let (to, from) = (add_modulo(rank, distance, size), subtract_modulo(rank, distance, size));
                if let Some(block) = outgoing(to) {
                    batch.push(link.send(to, &block));
                }
                if let Some(block) = incoming(from).filter(|block| Some(block.len()) > max_unposted_len) {
                    batch.push(link.receive(from, &block));
                }
            }
            if let Some(work) = overlap_work.take() {
                work();
            }
            for distance in first..end {
                let from = subtract_modulo(rank, distance, size);
                if let Some(block) = incoming(from).filter(|block| Some(block.len()) <= max_unposted_len) {
                    link.receive_next(from, &block).await;
                }
            }
            if batch.len > 0 {
                batch.wait_all().await;
            }
            if end == size {
                return;
            }
            first = end;
        }
    }
}

#[inline]
async fn exchange<L: Link>(link: L, to: usize, outgoing: &Buffer, from: usize, incoming: &Buffer) {
    let send = link.send(to, outgoing);
    link.receive_next(from, incoming).await;
    send.await;
}

/// Receives a message from rank `from` and reduces it with `operand` into `result`. `result` may alias `operand`.
#[inline]
async fn receive_reduced<L: Link>(
    link: L,
    from: usize,
    reduction: &L::Reduction,
    operand: &Buffer,
    result: &Buffer,
    incoming_is_left: bool,
) {
    if let Some(transfer) = link.try_receive_reduced(from, reduction, operand, result, incoming_is_left) {
        return transfer.await;
    }
    // The runtime's operators overwrite their right operand, which would otherwise be copied to `result` first.
    let memory = (incoming_is_left || result == operand).then(|| link.allocate_temporary(result.len()));
    let incoming = memory.as_ref().map_or(*result, Temporary::buffer);
    link.receive_next(from, &incoming).await;
    let (left, right) = if incoming_is_left { (&incoming, operand) } else { (operand, &incoming) };
    link.reduce(reduction, left, right, result);
}

/// A buffer that is sent to several peers. It is packed once if it is noncontiguous.
struct PackedBuffer<L: Link> {
    buffer: Buffer,
    _memory: Option<L::Temporary>,
}

impl<L: Link> PackedBuffer<L> {
    /// A larger packed copy would not fit in the cache, and memory use would grow with the message size.
    const MAX_BYTES: usize = 1 << 20;

    #[inline]
    fn new(link: L, buffer: &Buffer, peer_count: usize) -> Self {
        if peer_count < 2 || buffer.as_contiguous().is_some() || buffer.len() > Self::MAX_BYTES {
            return Self { buffer: *buffer, _memory: None };
        }
        let memory = link.allocate_temporary(buffer.len());
        link.copy(buffer, &memory.buffer());
        Self { buffer: memory.buffer(), _memory: Some(memory) }
    }
}
