//! Collective cases. `bytes` is the size of the block that one rank sends to one peer. Rank 0 is the root.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::data::{Buffer, CheckedBuffer};
use super::layout::Layout;
use super::messages::Message;
use super::mpi::{self, BYTE, DOUBLE, Handle, Mode, SUM, WORLD, to_c_int, to_c_ints};
use super::{Measurement, Rank};

pub type MeasureCollective = fn(&Rank, Mode, usize) -> Measurement;

pub const REGULAR_COLLECTIVES: [(&str, MeasureCollective); 9] = [
    ("bcast", |rank, mode, bytes| measure_bcast(rank, mode, &Message::from_byte_count(bytes))),
    ("reduce", measure_reduce),
    ("allreduce", measure_allreduce),
    ("reduce-scatter", measure_reduce_scatter),
    ("scan", measure_scan),
    ("gather", measure_gather),
    ("scatter", measure_scatter),
    ("allgather", measure_allgather),
    ("alltoall", measure_alltoall),
];

pub const IRREGULAR_COLLECTIVES: [(&str, MeasureCollective); 7] = [
    ("gatherv", measure_gatherv),
    ("scatterv", measure_scatterv),
    ("allgatherv", measure_allgatherv),
    ("alltoallv", measure_alltoallv),
    ("alltoallw", measure_alltoallw),
    ("neighbor-allgather", measure_neighbor_allgather),
    ("neighbor-alltoall", measure_neighbor_alltoall),
];

/// Returns the seconds per call. `call` invokes the collective in `mode` on the receive buffer passed to it, which must
/// then contain `expected`.
fn measure_collective(
    rank: &Rank,
    mode: Mode,
    expected: &[u8],
    mut call: impl FnMut(*mut u8) -> Handle,
) -> Measurement {
    let mut receive_buffer = CheckedBuffer::new(Buffer::from_bytes(expected));
    let mut persistent = None;
    // SAFETY: `call` returns a request in the nonblocking and persistent modes, and the receive buffer does not move.
    let measurement = rank.measure_and_verify(&mut receive_buffer, |destination| unsafe {
        match mode {
            Mode::Blocking => _ = call(destination),
            Mode::Nonblocking => mpi::wait(&mut call(destination), null_mut()),
            Mode::Persistent => {
                let request = persistent.get_or_insert_with(|| call(destination));
                mpi::start(request);
                mpi::wait(request, null_mut());
            }
        }
    });
    if let Some(request) = &mut persistent {
        // SAFETY: the request is inactive.
        unsafe { mpi::request_free(request) };
    }
    measurement
}

/// Returns `length` bytes at offset `start` of the data that `sender` sends.
fn get_pattern_range(sender: usize, start: usize, length: usize) -> Vec<u8> {
    Buffer::with_pattern(sender, start + length)[start..].to_vec()
}

fn concat_rank_blocks(rank: &Rank, get_block: impl Fn(usize) -> Vec<u8>) -> Vec<u8> {
    (0..rank.rank_count).map(get_block).collect::<Vec<_>>().concat()
}

fn keep_on_root(rank: &Rank, expected: Vec<u8>) -> Vec<u8> {
    if rank.index == 0 { expected } else { Vec::new() }
}

/// Returns the element-wise sum of the doubles of `senders`. They are small integers, so every summation order gives
/// the same bits.
fn compute_sum(senders: std::ops::Range<usize>, bytes: usize) -> Buffer {
    let weight: usize = senders.map(|sender| sender + 1).sum();
    let sums = (0..bytes / 8).flat_map(|index| ((weight * (index % 251 + 1)) as f64).to_ne_bytes());
    Buffer::from_bytes(&sums.collect::<Vec<_>>())
}

fn create_addends(rank: &Rank, bytes: usize) -> Buffer {
    compute_sum(rank.index..rank.index + 1, bytes)
}

pub fn measure_barrier(rank: &Rank, mode: Mode) -> Measurement {
    // SAFETY: a barrier touches no buffer.
    measure_collective(rank, mode, &[], |_| unsafe { mpi::barrier(mode, *WORLD) })
}

pub fn measure_bcast(rank: &Rank, mode: Mode, message: &Message) -> Measurement {
    let Message { layout, count } = message;
    let mut source = Buffer::with_pattern(0, layout.span(*count));
    let expected = if rank.index == 0 { Buffer::poisoned(0) } else { message.compute_expected(0, message) };
    // SAFETY: the root's send buffer and the others' receive buffers span the message.
    measure_collective(rank, mode, &expected, |destination| unsafe {
        mpi::bcast(
            mode,
            if rank.index == 0 { source.as_mut_ptr() } else { destination },
            to_c_int(*count),
            layout.datatype(),
            0,
            *WORLD,
        )
    })
}

fn measure_reduce(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, expected) =
        (create_addends(rank, bytes), keep_on_root(rank, compute_sum(0..rank.rank_count, bytes).to_vec()));
    // SAFETY: the send buffer and the root's receive buffer contain `bytes`.
    measure_collective(rank, mode, &expected, |destination| unsafe {
        mpi::reduce(mode, source.as_ptr(), destination, to_c_int(bytes / 8), *DOUBLE, *SUM, 0, *WORLD)
    })
}

pub fn measure_allreduce(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let source = create_addends(rank, bytes);
    // SAFETY: both buffers contain `bytes`.
    measure_collective(rank, mode, &compute_sum(0..rank.rank_count, bytes), |destination| unsafe {
        mpi::allreduce(mode, source.as_ptr(), destination, to_c_int(bytes / 8), *DOUBLE, *SUM, *WORLD)
    })
}

fn measure_reduce_scatter(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, sums) =
        (create_addends(rank, rank.rank_count * bytes), compute_sum(0..rank.rank_count, rank.rank_count * bytes));
    // SAFETY: the send buffer contains a block for each rank, and the receive buffer one.
    measure_collective(rank, mode, &sums[rank.index * bytes..][..bytes], |destination| unsafe {
        mpi::reduce_scatter_block(mode, source.as_ptr(), destination, to_c_int(bytes / 8), *DOUBLE, *SUM, *WORLD)
    })
}

fn measure_scan(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let source = create_addends(rank, bytes);
    // SAFETY: both buffers contain `bytes`.
    measure_collective(rank, mode, &compute_sum(0..rank.index + 1, bytes), |destination| unsafe {
        mpi::scan(mode, source.as_ptr(), destination, to_c_int(bytes / 8), *DOUBLE, *SUM, *WORLD)
    })
}

fn measure_gather(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(rank.index, bytes), to_c_int(bytes));
    // SAFETY: the send buffer contains one block, and the root's receive buffer one for each rank.
    measure_collective(
        rank,
        mode,
        &keep_on_root(rank, concat_rank_blocks(rank, |sender| get_pattern_range(sender, 0, bytes))),
        |destination| unsafe { mpi::gather(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, 0, *WORLD) },
    )
}

fn measure_scatter(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(0, rank.rank_count * bytes), to_c_int(bytes));
    // SAFETY: the send buffer contains a block for each rank, and the receive buffer one.
    measure_collective(rank, mode, &get_pattern_range(0, rank.index * bytes, bytes), |destination| unsafe {
        mpi::scatter(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, 0, *WORLD)
    })
}

fn measure_allgather(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(rank.index, bytes), to_c_int(bytes));
    // SAFETY: the send buffer contains one block, and the receive buffer one for each rank.
    measure_collective(
        rank,
        mode,
        &concat_rank_blocks(rank, |sender| get_pattern_range(sender, 0, bytes)),
        |destination| unsafe { mpi::allgather(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, *WORLD) },
    )
}

pub fn measure_alltoall(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(rank.index, rank.rank_count * bytes), to_c_int(bytes));
    // SAFETY: both buffers contain a block for each rank.
    measure_collective(
        rank,
        mode,
        &concat_rank_blocks(rank, |sender| get_pattern_range(sender, rank.index * bytes, bytes)),
        |destination| unsafe { mpi::alltoall(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, *WORLD) },
    )
}

/// Adjacent blocks whose lengths alternate between `bytes` and `bytes / 2`.
struct VariableBlocks {
    counts: Vec<c_int>,
    displacements: Vec<c_int>,
    total: usize,
}

impl VariableBlocks {
    /// The block for `peer` is long if `peer + phase` is even.
    fn new(rank: &Rank, bytes: usize, phase: usize) -> Self {
        let lengths: Vec<_> = (0..rank.rank_count).map(|peer| bytes >> ((peer + phase) % 2)).collect();
        let displacements = lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)));
        Self { displacements: to_c_ints(displacements), total: lengths.iter().sum(), counts: to_c_ints(lengths) }
    }

    fn get_length(&self, peer: usize) -> usize {
        self.counts[peer] as usize
    }

    fn get_block(&self, sender: usize, peer: usize) -> Vec<u8> {
        get_pattern_range(sender, self.displacements[peer] as usize, self.get_length(peer))
    }
}

fn measure_gatherv(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, blocks) = (Buffer::with_pattern(rank.index, bytes), VariableBlocks::new(rank, bytes, 0));
    let (count, counts, displacements) =
        (blocks.counts[rank.index], blocks.counts.as_ptr(), blocks.displacements.as_ptr());
    // SAFETY: no block is longer than the send buffer, and the root's receive buffer contains them all.
    measure_collective(
        rank,
        mode,
        &keep_on_root(rank, concat_rank_blocks(rank, |sender| get_pattern_range(sender, 0, blocks.get_length(sender)))),
        |destination| unsafe {
            mpi::gatherv(mode, source.as_ptr(), count, *BYTE, destination, counts, displacements, *BYTE, 0, *WORLD)
        },
    )
}

fn measure_scatterv(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let blocks = VariableBlocks::new(rank, bytes, 0);
    let (source, counts, displacements) =
        (Buffer::with_pattern(0, blocks.total), blocks.counts.as_ptr(), blocks.displacements.as_ptr());
    // SAFETY: the send buffer contains all blocks, and the receive buffer this rank's.
    measure_collective(rank, mode, &blocks.get_block(0, rank.index), |destination| unsafe {
        mpi::scatterv(
            mode,
            source.as_ptr(),
            counts,
            displacements,
            *BYTE,
            destination,
            blocks.counts[rank.index],
            *BYTE,
            0,
            *WORLD,
        )
    })
}

fn measure_allgatherv(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, blocks) = (Buffer::with_pattern(rank.index, bytes), VariableBlocks::new(rank, bytes, 0));
    let (count, counts, displacements) =
        (blocks.counts[rank.index], blocks.counts.as_ptr(), blocks.displacements.as_ptr());
    // SAFETY: no block is longer than the send buffer, and the receive buffer contains them all.
    measure_collective(
        rank,
        mode,
        &concat_rank_blocks(rank, |sender| get_pattern_range(sender, 0, blocks.get_length(sender))),
        |destination| unsafe {
            mpi::allgatherv(mode, source.as_ptr(), count, *BYTE, destination, counts, displacements, *BYTE, *WORLD)
        },
    )
}

fn measure_alltoallv(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let blocks = VariableBlocks::new(rank, bytes, rank.index);
    let (source, counts, displacements) =
        (Buffer::with_pattern(rank.index, blocks.total), blocks.counts.as_ptr(), blocks.displacements.as_ptr());
    let expected =
        concat_rank_blocks(rank, |sender| VariableBlocks::new(rank, bytes, sender).get_block(sender, rank.index));
    // SAFETY: two ranks exchange blocks of equal length, so the same counts and displacements describe both buffers.
    measure_collective(rank, mode, &expected, |destination| unsafe {
        mpi::alltoallv(
            mode,
            source.as_ptr(),
            counts,
            displacements,
            *BYTE,
            destination,
            counts,
            displacements,
            *BYTE,
            *WORLD,
        )
    })
}

/// The transpose of a parallel FFT: redistributes an array from a split along one axis to a split along another.
pub fn measure_alltoallw(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let element_count = (bytes / 16).max(1);
    let side = 1 << (element_count.ilog2() / 3);
    let subsizes = [element_count / side / side, side, side];
    let create_slab = |axis: usize, peer: usize| {
        let (mut sizes, mut start) = (subsizes, [0; 3]);
        (sizes[axis], start[axis]) = (rank.rank_count * subsizes[axis], peer * subsizes[axis]);
        Layout::complex().subarray(sizes, subsizes, start)
    };
    let [sent, received] =
        [2, 1].map(|axis| (0..rank.rank_count).map(|peer| create_slab(axis, peer)).collect::<Vec<_>>());
    let span = sent[0].span(1);
    let mut expected = Buffer::poisoned(span);
    for (sender, layout) in received.iter().enumerate() {
        layout.unpack(1, &sent[rank.index].pack(1, &Buffer::with_pattern(sender, span)), &mut expected);
    }
    let [sent, received] = [&sent, &received].map(|layouts| layouts.iter().map(Layout::datatype).collect::<Vec<_>>());
    let (source, ones, zeros) =
        (Buffer::with_pattern(rank.index, span), vec![1; rank.rank_count], vec![0; rank.rank_count]);
    let (counts, displacements) = (ones.as_ptr(), zeros.as_ptr());
    // SAFETY: both buffers contain the whole array, and each list has an entry for each rank.
    measure_collective(rank, mode, &expected, |destination| unsafe {
        mpi::alltoallw(
            mode,
            source.as_ptr(),
            counts,
            displacements,
            sent.as_ptr(),
            destination,
            counts,
            displacements,
            received.as_ptr(),
            *WORLD,
        )
    })
}

/// Runs `measure` on a one-dimensional, non-periodic Cartesian communicator. `get_block(sender, side)` returns the
/// block expected from the lower (0) or upper (1) neighbor.
fn measure_on_line_topology(
    rank: &Rank,
    bytes: usize,
    get_block: impl Fn(usize, usize) -> Vec<u8>,
    measure: impl FnOnce(&[u8], Handle) -> Measurement,
) -> Measurement {
    let neighbors = [rank.index.checked_sub(1), Some(rank.index + 1).filter(|&next_rank| next_rank < rank.rank_count)];
    let block =
        |side: usize| neighbors[side].map_or(Buffer::poisoned(bytes).to_vec(), |sender| get_block(sender, side));
    let mut cartesian_comm = Handle::default();
    // SAFETY: there is one axis, with one size and one flag.
    unsafe { mpi::cart_create(*WORLD, 1, &to_c_int(rank.rank_count), &0, 0, &mut cartesian_comm) };
    let measurement = measure(&[block(0), block(1)].concat(), cartesian_comm);
    // SAFETY: no operation is pending on the communicator.
    unsafe { mpi::comm_free(&mut cartesian_comm) };
    measurement
}

fn measure_neighbor_allgather(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(rank.index, bytes), to_c_int(bytes));
    // SAFETY: the send buffer contains one block, and the receive buffer one for each side.
    let call = |destination, cartesian_comm| unsafe {
        mpi::neighbor_allgather(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, cartesian_comm)
    };
    let get_expected_block = |sender, _| get_pattern_range(sender, 0, bytes);
    measure_on_line_topology(rank, bytes, get_expected_block, |expected, cartesian_comm| {
        measure_collective(rank, mode, expected, |destination| call(destination, cartesian_comm))
    })
}

fn measure_neighbor_alltoall(rank: &Rank, mode: Mode, bytes: usize) -> Measurement {
    let (source, count) = (Buffer::with_pattern(rank.index, 2 * bytes), to_c_int(bytes));
    // SAFETY: both buffers contain a block for each side.
    let call = |destination, cartesian_comm| unsafe {
        mpi::neighbor_alltoall(mode, source.as_ptr(), count, *BYTE, destination, count, *BYTE, cartesian_comm)
    };
    let get_expected_block = |sender, side| get_pattern_range(sender, (1 - side) * bytes, bytes);
    measure_on_line_topology(rank, bytes, get_expected_block, |expected, cartesian_comm| {
        measure_collective(rank, mode, expected, |destination| call(destination, cartesian_comm))
    })
}
