//! Point-to-point cases. The pair is the first and the last rank, which are on different hosts in a multi-host job.

use std::ffi::c_int;
use std::hint::black_box;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, Instant};

use super::data::{Buffer, CheckedBuffer};
use super::layout::Layout;
use super::mpi::{self, BYTE, Handle, WORLD, to_c_int};
use super::{Measurement, Rank, compute_median, is_true_on_all_ranks};

const SIGNAL_TAG: c_int = 0;
const DATA_TAG: c_int = 1;
const THREAD_COUNT: usize = 4;

/// `count` elements of a datatype.
pub struct Message {
    pub layout: Layout,
    pub count: usize,
}

impl Message {
    pub fn from_byte_count(count: usize) -> Self {
        Self { layout: Layout::byte(), count }
    }

    /// One element of `layout`.
    pub fn from_layout(layout: Layout) -> Self {
        Self { layout, count: 1 }
    }

    fn span(&self) -> usize {
        self.layout.span(self.count)
    }

    /// Returns the expected contents of a receive buffer for this message after `peer` has sent `sent`.
    pub fn compute_expected(&self, peer: usize, sent: &Self) -> Buffer {
        let packed = sent.layout.pack(sent.count, &Buffer::with_pattern(peer, sent.span()));
        let mut expected = Buffer::poisoned(self.span());
        self.layout.unpack(self.count, &packed, &mut expected);
        expected
    }
}

/// One of the two ranks of the pair.
pub struct PairMember<'a> {
    peer: c_int,
    is_initiator: bool,
    message: &'a Message,
    source: Buffer,
}

impl<'a> PairMember<'a> {
    /// Returns this rank's member and its receive buffer. The first rank uses `pair_messages[0]` and the last uses
    /// `pair_messages[1]`. The ranks between them get `None`.
    pub fn new(rank: &Rank, pair_messages: [&'a Message; 2]) -> (Option<Self>, CheckedBuffer) {
        let peer = rank.rank_count - 1 - rank.index;
        if rank.index != 0 && peer != 0 {
            return (None, CheckedBuffer::new(Buffer::poisoned(0)));
        }
        let is_initiator = rank.index == 0;
        let [message, peer_message] = if is_initiator { pair_messages } else { [pair_messages[1], pair_messages[0]] };
        let receive_buffer = CheckedBuffer::new(message.compute_expected(peer, peer_message));
        (
            Some(Self {
                peer: to_c_int(peer),
                is_initiator,
                message,
                source: Buffer::with_pattern(rank.index, message.span()),
            }),
            receive_buffer,
        )
    }

    fn send(&self, source: &[u8], tag: c_int) {
        let Message { layout, count } = self.message;
        debug_assert_eq!(source.len(), self.source.len());
        // SAFETY: every caller passes `self.source` or a buffer of the same length, which spans the message.
        unsafe { mpi::send(source.as_ptr(), to_c_int(*count), layout.datatype(), self.peer, tag, *WORLD) }
    }

    /// # Safety
    /// `destination` is writable for `self.source.len()` bytes.
    unsafe fn receive(&self, destination: *mut u8, tag: c_int) {
        let Message { layout, count } = self.message;
        // SAFETY: the caller guarantees that `destination` spans the message.
        unsafe { mpi::recv(destination, to_c_int(*count), layout.datatype(), self.peer, tag, *WORLD, null_mut()) }
    }

    /// Sends one message in each direction. The initiator sends first.
    ///
    /// # Safety
    /// `destination` is writable for `self.source.len()` bytes.
    unsafe fn run_round_trip(&self, source: &[u8], destination: *mut u8, tag: c_int) {
        if self.is_initiator {
            self.send(source, tag);
        }
        // SAFETY: the caller guarantees that `destination` spans the message.
        unsafe { self.receive(destination, tag) };
        if !self.is_initiator {
            self.send(source, tag);
        }
    }

    /// Runs a round trip that sends `self.source`.
    ///
    /// # Safety
    /// `destination` is writable for `self.source.len()` bytes.
    pub unsafe fn run_round_trip_from_source(&self, destination: *mut u8) {
        // SAFETY: the caller guarantees that `destination` spans the message.
        unsafe { self.run_round_trip(&self.source, destination, DATA_TAG) }
    }
}

/// Returns the one-way time in seconds.
pub fn measure_ping_pong(rank: &Rank, pair_messages: [&Message; 2]) -> Measurement {
    let (member, mut receive_buffer) = PairMember::new(rank, pair_messages);
    // SAFETY: `PairMember::new` sized the receive buffer for this member's message.
    let step = |destination| member.iter().for_each(|member| unsafe { member.run_round_trip_from_source(destination) });
    Some(rank.measure_and_verify(&mut receive_buffer, step)? / 2.0)
}

/// Returns the one-way time in seconds, including the time to write each message before the send and to read it after
/// the receive.
pub fn measure_rewritten_buffers(rank: &Rank, message: &Message) -> Measurement {
    let (member, mut receive_buffer) = PairMember::new(rank, [message; 2]);
    let mut rewritten = Buffer::poisoned(message.span());
    let step = |destination: *mut u8| {
        let Some(member) = &member else { return };
        rewritten.copy_from_slice(&member.source);
        // SAFETY: `PairMember::new` sized the receive buffer for this member's message.
        unsafe {
            member.run_round_trip(&rewritten, destination, DATA_TAG);
            black_box(rewritten.as_mut_ptr()).copy_from_nonoverlapping(destination, member.source.len());
        }
    };
    Some(rank.measure_and_verify(&mut receive_buffer, step)? / 2.0)
}

/// Returns the one-way time in seconds, cycling through a buffer pool that is larger than the CPU caches.
pub fn measure_cold_buffers(rank: &Rank, message: &Message) -> Measurement {
    const POOL_BYTES: usize = 64 << 20;
    let (member, mut receive_buffer) = PairMember::new(rank, [message; 2]);
    let buffer_count = POOL_BYTES.div_ceil(message.span());
    let allocate_pool = |member: &PairMember| {
        (0..buffer_count).map(|_| (Buffer::from_bytes(&member.source), Buffer::poisoned(message.span()))).collect()
    };
    let mut pool: Vec<_> = member.as_ref().map(allocate_pool).unwrap_or_default();
    let mut iteration_count = 0;
    let seconds = rank.measure_seconds(|count| {
        let Some(member) = &member else { return };
        for iteration in iteration_count..iteration_count + count {
            let (source, destination) = &mut pool[iteration % buffer_count];
            // SAFETY: the pool's buffers are as long as the source.
            unsafe { member.run_round_trip(source, destination.as_mut_ptr(), DATA_TAG) };
        }
        iteration_count += count;
    });
    let is_correct = pool.iter().take(iteration_count).all(|(_, received)| {
        receive_buffer.buffer.copy_from_slice(received);
        receive_buffer.verify_and_reset()
    });
    is_true_on_all_ranks(is_correct).then_some(seconds / 2.0)
}

/// Returns the seconds spent in a receive that is posted 200 µs after its send.
pub fn measure_late_receive(rank: &Rank, message: &Message) -> Measurement {
    const DELAY: Duration = Duration::from_micros(200);
    let (member, mut receive_buffer) = PairMember::new(rank, [message; 2]);
    let mut time_receive = |member: &PairMember| {
        if member.is_initiator {
            mpi::receive_signal(member.peer, SIGNAL_TAG);
            member.send(&member.source, DATA_TAG);
            return 0.0;
        }
        mpi::send_signal(member.peer, SIGNAL_TAG);
        let deadline = Instant::now() + DELAY;
        while Instant::now() < deadline {
            thread::yield_now();
        }
        let start = Instant::now();
        // SAFETY: `PairMember::new` sized the receive buffer for this member's message.
        unsafe { member.receive(receive_buffer.buffer.as_mut_ptr(), DATA_TAG) };
        start.elapsed().as_secs_f64()
    };
    let seconds = member.as_ref().map_or(0.0, |member| compute_median((0..51).map(|_| time_receive(member)).collect()));
    let seconds = mpi::reduce_max(seconds);
    is_true_on_all_ranks(rank.index == 0 || receive_buffer.verify_and_reset()).then_some(seconds)
}

/// Contiguous messages from the first rank to the last that are outstanding at the same time.
struct MessageBatch {
    peer: c_int,
    bytes: usize,
    first_tag: c_int,
    source: Option<Buffer>,
    receive_buffer: CheckedBuffer,
    requests: Vec<Handle>,
}

impl MessageBatch {
    fn new(rank: &Rank, bytes: usize, message_count: usize, first_tag: c_int) -> Self {
        let peer = rank.rank_count - 1 - rank.index;
        Self {
            peer: to_c_int(peer),
            bytes,
            first_tag,
            source: (rank.index == 0).then(|| Buffer::with_pattern(0, bytes * message_count)),
            receive_buffer: CheckedBuffer::new(Buffer::with_pattern(
                0,
                if peer == 0 { bytes * message_count } else { 0 },
            )),
            requests: vec![Handle::default(); if rank.index == 0 || peer == 0 { message_count } else { 0 }],
        }
    }

    /// Posts this rank's send or receive for every message, with tags `tag_step` apart.
    fn post(&mut self, tag_step: usize) {
        let destination = self.receive_buffer.buffer.as_mut_ptr();
        let (count, peer) = (to_c_int(self.bytes), self.peer);
        for (index, request) in self.requests.iter_mut().enumerate() {
            let (offset, tag) = (index * self.bytes, self.first_tag + to_c_int(index * tag_step));
            // SAFETY: the buffer spans all messages, and every caller calls `complete` before it drops the batch.
            unsafe {
                match &self.source {
                    Some(source) => mpi::isend(source.as_ptr().add(offset), count, *BYTE, peer, tag, *WORLD, request),
                    None => mpi::irecv(destination.add(offset), count, *BYTE, peer, tag, *WORLD, request),
                }
            }
        }
    }

    fn complete(&mut self) {
        // SAFETY: `post` stored the requests.
        unsafe { mpi::wait_all(&mut self.requests) };
    }

    /// Transfers the batch and an acknowledgement, `count` times.
    fn transfer_repeatedly(&mut self, count: usize) {
        for _ in 0..if self.requests.is_empty() { 0 } else { count } {
            self.post(0);
            self.complete();
            match self.source {
                Some(_) => mpi::receive_signal(self.peer, self.first_tag),
                None => mpi::send_signal(self.peer, self.first_tag),
            }
        }
    }
}

/// Returns the seconds per message with `message_count` messages outstanding.
pub fn measure_stream(rank: &Rank, bytes: usize, message_count: usize) -> Measurement {
    let mut batch = MessageBatch::new(rank, bytes, message_count, DATA_TAG);
    let seconds = rank.measure_seconds(|count| batch.transfer_repeatedly(count));
    is_true_on_all_ranks(batch.receive_buffer.verify_and_reset()).then_some(seconds / message_count as f64)
}

/// Returns the seconds until one rank has completed a message, while the other computes between its start and its wait.
pub fn measure_overlap(rank: &Rank, bytes: usize, is_sender_busy: bool) -> Measurement {
    const COMPUTATION: Duration = Duration::from_millis(4);
    const WARM_UP_COUNT: usize = 64;
    const TRIAL_COUNT: usize = 21;
    let mut batch = MessageBatch::new(rank, bytes, 1, DATA_TAG);
    let is_busy = (rank.index == 0) == is_sender_busy;
    let mut time_transfer = |computation| {
        mpi::synchronize();
        let start = Instant::now();
        batch.post(0);
        while is_busy && start.elapsed() < computation {}
        batch.complete();
        if is_busy { 0.0 } else { start.elapsed().as_secs_f64() }
    };
    (0..WARM_UP_COUNT).for_each(|_| _ = time_transfer(Duration::ZERO));
    let seconds = mpi::reduce_max(compute_median((0..TRIAL_COUNT).map(|_| time_transfer(COMPUTATION)).collect()));
    is_true_on_all_ranks(batch.receive_buffer.verify_and_reset()).then_some(seconds)
}

/// Like `measure_stream`, on several threads with one tag each.
pub fn measure_threaded_stream(rank: &Rank, bytes: usize, message_count: usize) -> Measurement {
    // Batches per step, enough to amortize the cost of spawning the threads.
    const BATCH_COUNT: usize = 8;
    let mut batches: Vec<_> =
        (0..THREAD_COUNT).map(|thread| MessageBatch::new(rank, bytes, message_count, to_c_int(thread))).collect();
    let seconds = rank.measure_seconds(|count| {
        thread::scope(|scope| {
            for batch in &mut batches {
                scope.spawn(move || batch.transfer_repeatedly(count * BATCH_COUNT));
            }
        });
    });
    let is_correct = batches.iter_mut().all(|batch| batch.receive_buffer.verify_and_reset());
    is_true_on_all_ranks(is_correct).then_some(seconds / (THREAD_COUNT * BATCH_COUNT * message_count) as f64)
}

#[derive(Clone, Copy, PartialEq)]
pub enum MatchQueue {
    Posted,
    Unexpected,
}

/// Returns the one-way time in seconds of a small message, while `queue` on the last rank has `depth` entries with
/// other tags.
pub fn measure_matching(rank: &Rank, queue: MatchQueue, depth: usize) -> Measurement {
    let mut batch = MessageBatch::new(rank, 8, depth, DATA_TAG + 1);
    let posts_early = (rank.index == 0) == (queue == MatchQueue::Unexpected);
    if posts_early {
        batch.post(1);
    }
    let seconds = measure_ping_pong(rank, [&Message::from_byte_count(8); 2]);
    if !posts_early {
        batch.post(1);
    }
    batch.complete();
    is_true_on_all_ranks(batch.receive_buffer.verify_and_reset()).then_some(seconds?)
}

/// Returns the seconds to exchange the six faces of a cube of doubles with the neighbors in a ring of all ranks.
pub fn measure_halo_exchange(rank: &Rank, side: usize) -> Measurement {
    let create_face = |axis: usize, plane| {
        let (mut subsizes, mut start) = ([side; 3], [1; 3]);
        (subsizes[axis], start[axis]) = (1, plane);
        Layout::double().subarray([side + 2; 3], subsizes, start)
    };
    // Each entry is the face to send, the ghost face to receive, and the direction in the ring.
    let exchanges: Vec<_> = (0..3)
        .flat_map(|axis| {
            [
                (create_face(axis, 1), create_face(axis, side + 1), -1),
                (create_face(axis, side), create_face(axis, 0), 1),
            ]
        })
        .collect();
    let span = exchanges[0].0.span(1);
    let mut expected = Buffer::poisoned(span);
    for (sent, ghost, direction) in &exchanges {
        ghost.unpack(1, &sent.pack(1, &Buffer::with_pattern(rank.get_ring_neighbor(-direction), span)), &mut expected);
    }
    let source = Buffer::with_pattern(rank.index, span);
    let mut requests = [Handle::default(); 12];
    // SAFETY: both buffers span the cube, the ghost faces do not overlap, and the step waits for its requests.
    rank.measure_and_verify(&mut CheckedBuffer::new(expected), |destination| unsafe {
        for (tag, (sent, ghost, direction)) in exchanges.iter().enumerate() {
            let (origin, target) =
                (to_c_int(rank.get_ring_neighbor(-direction)), to_c_int(rank.get_ring_neighbor(*direction)));
            mpi::irecv(destination, 1, ghost.datatype(), origin, to_c_int(tag), *WORLD, &mut requests[tag]);
            mpi::isend(source.as_ptr(), 1, sent.datatype(), target, to_c_int(tag), *WORLD, &mut requests[6 + tag]);
        }
        mpi::wait_all(&mut requests);
    })
}

/// Exchanges 8 bytes with every other rank, and returns whether all received data was correct.
pub fn exchange_with_all_ranks(rank: &Rank) -> bool {
    let source = Buffer::with_pattern(rank.index, 8);
    let mismatches = (1..rank.rank_count as isize).filter(|&distance| {
        let origin = rank.get_ring_neighbor(-distance);
        let mut receive_buffer = CheckedBuffer::new(Buffer::with_pattern(origin, 8));
        let mut request = [Handle::default()];
        // SAFETY: both buffers contain eight bytes and outlive the request.
        unsafe {
            mpi::irecv(
                receive_buffer.buffer.as_mut_ptr(),
                8,
                *BYTE,
                to_c_int(origin),
                DATA_TAG,
                *WORLD,
                &mut request[0],
            );
            mpi::send(source.as_ptr(), 8, *BYTE, to_c_int(rank.get_ring_neighbor(distance)), DATA_TAG, *WORLD);
            mpi::wait_all(&mut request);
        }
        !receive_buffer.verify_and_reset()
    });
    mismatches.count() == 0
}
