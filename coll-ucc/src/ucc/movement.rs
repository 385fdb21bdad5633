//! Collectives that only move data. UCC transfers bytes, so the convertor packs a noncontiguous block into a staging
//! buffer.
//!
//! Large blocks are pipelined in segments, with one UCC collective per segment. While a segment is in flight, the
//! previous one is unpacked, the next one is packed, and the local block is copied from source to destination.

use std::ops::Range;

use tandem_common_ucx::{Buffer, Error, Scratch};
use ucc_sys::*;

use super::request::{UccRequest, get_in_place_flag, make_buffer_info, make_predefined_datatype};
use crate::operation::{Allgather, Alltoall, Bcast, GatherScatter};

const BYTE_DATATYPE: ucc_datatype_t = make_predefined_datatype(5);
/// A segment is an eighth of its block, limited to `MAX_STAGING_BYTES / block_count`, but at least `MIN_SEGMENT_BYTES`.
const MIN_SEGMENT_BYTES: usize = 256 << 10;
const MAX_STAGING_BYTES: usize = 8 << 20;

/// The division of blocks into segments. It depends only on values that all ranks know.
#[derive(Clone, Copy)]
struct Segmentation {
    len: usize,
    count: usize,
}

impl Segmentation {
    const SINGLE_SEGMENT: Self = Self { len: usize::MAX, count: 1 };

    fn new(max_block_len: usize, block_count: usize) -> Self {
        // A power of two, so that ranks with slightly mismatched sizes still use the same segment length.
        let len = 1 << (max_block_len / 8).min(MAX_STAGING_BYTES / block_count).max(MIN_SEGMENT_BYTES).ilog2();
        Self { len, count: max_block_len.div_ceil(len) }
    }

    fn get_range(self, index: usize, block: &Buffer) -> Range<usize> {
        let bound = |index: usize| index.saturating_mul(self.len).min(block.len());
        bound(index)..bound(index + 1)
    }

    fn slice_block(self, index: usize, block: &Buffer) -> Buffer {
        block.slice(self.get_range(index, block))
    }
}

/// The blocks that a rank sends, or those that it receives.
struct BlockSet<'r> {
    block_count: usize,
    block: &'r dyn Fn(usize) -> Buffer,
    segments: Segmentation,
    /// Whether contiguous blocks are staged too.
    stages_all: bool,
    /// A double buffer, with capacity for two segments of each staged block.
    staging_buffer: Scratch<'r>,
    staging_len: usize,
    /// Each block's count, then each block's displacement.
    table: Scratch<'r>,
}

impl<'r> BlockSet<'r> {
    fn new(
        request: &UccRequest<'r>,
        segments: Segmentation,
        block_count: usize,
        block: &'r dyn Fn(usize) -> Buffer,
        stages_all: bool,
    ) -> Self {
        let stages_all = stages_all || (0..block_count).any(|index| request.is_unregistrable(&block(index)));
        let staged = (0..block_count).map(block).filter(|block| stages_all || block.as_contiguous().is_none());
        let staging_len = staged.map(|block| block.len().min(segments.len)).sum();
        let staging_buffer = Scratch::new(request.common_module, staging_len * segments.count.min(2));
        let table = Scratch::new(request.common_module, 2 * block_count * size_of::<u64>());
        Self { block_count, block, segments, stages_all, staging_buffer, staging_len, table }
    }

    /// Yields segment `index` of each block, and the address of its contiguous bytes for UCC.
    fn iter_segments(&self, index: usize) -> impl Iterator<Item = (Buffer, *mut u8)> {
        let mut next_free = self.staging_buffer.start().wrapping_add(index % 2 * self.staging_len);
        (0..self.block_count).map(move |block| {
            let segment = self.segments.slice_block(index, &(self.block)(block));
            let address = segment.as_contiguous().filter(|_| !self.stages_all).unwrap_or_else(|| {
                let address = next_free;
                next_free = next_free.wrapping_add(segment.len());
                address
            });
            (segment, address)
        })
    }

    /// # Safety
    /// The blocks are readable.
    unsafe fn pack(&self, index: usize) {
        for (segment, address) in self.iter_segments(index) {
            // SAFETY: the caller guarantees readable blocks. `address` is either in `staging_buffer`, which has
            // capacity for the segment, or is the segment itself.
            unsafe { segment.copy_to(&Buffer::contiguous(address, segment.len())) };
        }
    }

    /// # Safety
    /// The blocks are writable.
    unsafe fn unpack(&self, index: usize) {
        for (segment, address) in self.iter_segments(index) {
            // SAFETY: the caller guarantees writable blocks, and `address` is valid as in `pack`.
            unsafe { Buffer::contiguous(address, segment.len()).copy_to(&segment) };
        }
    }

    /// Describes segment `index` of the only block.
    fn describe_single(&self, index: usize) -> ucc_coll_buffer_info_t {
        let (segment, address) = self.iter_segments(index).next().expect("block_count is at least 1");
        make_buffer_info(address, segment.len(), BYTE_DATATYPE)
    }

    /// Describes one segment per block. The result points into `table`, so it is valid until the next call.
    fn describe_segments(&self, segments: impl Iterator<Item = (Buffer, *mut u8)>) -> ucc_coll_buffer_info_v_t {
        let (base, counts) = (self.staging_buffer.start(), self.table.start().cast::<u64>());
        let displacements = counts.wrapping_add(self.block_count);
        for (block, (segment, address)) in segments.take(self.block_count).enumerate() {
            // SAFETY: `table` has both entries for each block. A displacement may wrap, as does UCC's addition to
            // `base`.
            unsafe {
                counts.add(block).write(segment.len() as u64);
                displacements.add(block).write(address.expose_provenance().wrapping_sub(base.addr()) as u64);
            }
        }
        ucc_coll_buffer_info_v_t {
            buffer: base.cast(),
            counts,
            displacements,
            datatype: BYTE_DATATYPE,
            ..Default::default()
        }
    }

    fn describe_all(&self, index: usize) -> ucc_coll_buffer_info_v_t {
        self.describe_segments(self.iter_segments(index))
    }
}

struct Pipeline<'p> {
    request: &'p UccRequest<'p>,
    segments: Segmentation,
    outgoing: Option<&'p BlockSet<'p>>,
    incoming: Option<&'p BlockSet<'p>>,
    /// The source and destination of the local block.
    local_copy: Option<(Buffer, Buffer)>,
}

impl Pipeline<'_> {
    /// Runs the collective that `describe` specifies for each segment. It continues after an error, because the peers
    /// still wait for the remaining segments.
    ///
    /// # Safety
    /// The blocks are valid, and `describe` refers only to them and their staging buffers.
    async unsafe fn run(
        &self,
        coll_type: ucc_coll_type_t,
        root: usize,
        describe: impl Fn(usize, &mut ucc_coll_args_t),
    ) {
        let Self { request, segments, outgoing, incoming, local_copy } = *self;
        let mismatch = local_copy.filter(|(source, target)| source.len() != target.len());
        if let Some((source, target)) = mismatch {
            request.monitor.fail(Error::SizeMismatch {
                rank: request.rank as u32,
                sent: source.len(),
                expected: target.len(),
            });
        }
        // SAFETY: the caller guarantees the blocks and `describe`. The segment in flight uses a different half of each
        // staging buffer than those being packed and unpacked.
        unsafe {
            outgoing.inspect(|blocks| blocks.pack(0));
            let mut was_ok = true;
            for index in 0..segments.count {
                let has_more_segments = index + 1 < segments.count;
                request.monitor.state().has_more_segments = has_more_segments;
                let mut arguments = ucc_coll_args_t { coll_type, root: root as u64, ..Default::default() };
                describe(index, &mut arguments);
                request
                    .perform(arguments, || {
                        outgoing.filter(|_| has_more_segments).inspect(|blocks| blocks.pack(index + 1));
                        incoming.filter(|_| index > 0 && was_ok).inspect(|blocks| blocks.unpack(index - 1));
                        local_copy.inspect(|(source, target)| {
                            segments.slice_block(index, source).copy_to(&segments.slice_block(index, target))
                        });
                    })
                    .await;
                was_ok = request.is_ok();
                if !was_ok && (!request.has_started() || request.monitor.state().follows_sender) {
                    return self.drain(arguments).await;
                }
            }
            incoming.filter(|_| was_ok).inspect(|blocks| blocks.unpack(segments.count - 1));
        }
    }

    /// After an error, receives the root's remaining segments, so that the root does not hang.
    ///
    /// # Safety
    /// `arguments` are those of the segment that failed.
    async unsafe fn drain(&self, arguments: ucc_coll_args_t) {
        let has_remaining_segments = || {
            let state = self.request.monitor.state();
            state.error.is_some() && state.follows_sender && state.sender_has_more_segments && !state.abandoned
        };
        while has_remaining_segments() {
            // SAFETY: the caller guarantees that `arguments` still describe the failed segment's valid memory.
            unsafe { self.request.perform(arguments, || ()) }.await;
        }
    }
}

/// Replaces the block of `local_rank`, which UCC does not transfer, with an empty one.
fn exclude_local_block(local_rank: usize, block: impl Fn(usize) -> Buffer) -> impl Fn(usize) -> Buffer {
    move |rank| if rank == local_rank { Buffer::EMPTY } else { block(rank) }
}

/// # Safety
/// The buffers of `call` are valid, and its root and block count match the team.
pub(super) async unsafe fn bcast(request: &UccRequest<'_>, call: &Bcast) {
    let (segments, is_sender, block) =
        (Segmentation::new(call.buffer.len(), 1), request.rank == call.root, |_| call.buffer);
    let blocks = BlockSet::new(request, segments, 1, &block, false);
    request.monitor.state().follows_sender = !is_sender;
    let (outgoing, incoming) = (is_sender.then_some(&blocks), (!is_sender).then_some(&blocks));
    // SAFETY: the caller guarantees `call.buffer`, and the arguments refer only to `blocks`.
    unsafe {
        Pipeline { request, segments, outgoing, incoming, local_copy: None }
            .run(UCC_COLL_TYPE_BCAST, call.root, |index, arguments| arguments.src.info = blocks.describe_single(index))
            .await;
    }
}

/// # Safety
/// As for [`bcast`]. The blocks are regular.
pub(super) async unsafe fn gather_scatter(request: &UccRequest<'_>, call: &GatherScatter<'_>) {
    let is_root = request.rank == call.root;
    let block = if is_root { call.root_blocks.get(call.root) } else { call.local_block.unwrap_or_default() };
    let (segments, get_single_block, get_peer_block) = (
        Segmentation::new(block.len(), request.size),
        |_| block,
        exclude_local_block(call.root, |rank| call.root_blocks.get(rank)),
    );
    let blocks = if is_root {
        BlockSet::new(request, segments, request.size, &get_peer_block, false)
    } else {
        BlockSet::new(request, segments, 1, &get_single_block, false)
    };
    request.monitor.state().follows_sender = call.is_scatter && !is_root;
    let is_sender = call.is_scatter == is_root;
    let local_copy = call
        .local_block
        .filter(|_| is_root)
        .map(|buffer| if call.is_scatter { (block, buffer) } else { (buffer, block) });
    let pipeline = Pipeline {
        request,
        segments,
        outgoing: is_sender.then_some(&blocks),
        incoming: (!is_sender).then_some(&blocks),
        local_copy,
    };
    let describe = |index, arguments: &mut ucc_coll_args_t| {
        arguments.flags = get_in_place_flag(is_root);
        match (is_root, is_sender) {
            (true, true) => arguments.src.info_v = blocks.describe_all(index),
            (true, false) => arguments.dst.info_v = blocks.describe_all(index),
            (false, true) => arguments.src.info = blocks.describe_single(index),
            (false, false) => arguments.dst.info = blocks.describe_single(index),
        }
    };
    // SAFETY: the caller guarantees the buffers of `call`, and `describe` refers only to `blocks`.
    unsafe {
        pipeline
            .run(if call.is_scatter { UCC_COLL_TYPE_SCATTERV } else { UCC_COLL_TYPE_GATHERV }, call.root, describe)
            .await
    }
}

/// # Safety
/// As for [`bcast`].
pub(super) async unsafe fn allgather(request: &UccRequest<'_>, call: &Allgather<'_>) {
    let local_block = call.receive.get(request.rank);
    let segments =
        Segmentation::new(call.receive.representatives().iter().map(Buffer::len).fold(0, usize::max), request.size);
    let local_copy = call.send.map(|send| (send, local_block));
    // The pipeline reports a source of the wrong size as an error.
    let source = call.send.filter(|send| send.len() == local_block.len()).unwrap_or(local_block);
    if is_dense(call, request.size) {
        // SAFETY: the caller guarantees the buffers, `is_dense` implies regular blocks, and `source` has their length.
        return unsafe { run_dense_allgather(request, call, &source, local_copy) }.await;
    }
    let (get_single_block, get_peer_block) =
        (|_| source, exclude_local_block(request.rank, |rank| call.receive.get(rank)));
    let (outgoing, incoming) = (
        BlockSet::new(request, segments, 1, &get_single_block, false),
        BlockSet::new(request, segments, request.size, &get_peer_block, false),
    );
    let describe = |index, arguments: &mut ucc_coll_args_t| {
        let (before, after) =
            (incoming.iter_segments(index).take(request.rank), incoming.iter_segments(index).skip(request.rank + 1));
        arguments.flags = get_in_place_flag(true);
        arguments.dst.info_v = incoming.describe_segments(before.chain(outgoing.iter_segments(index)).chain(after));
    };
    let pipeline = Pipeline { request, segments, outgoing: Some(&outgoing), incoming: Some(&incoming), local_copy };
    // SAFETY: the caller guarantees the buffers of `call`, and `describe` refers only to `outgoing` and `incoming`.
    unsafe { pipeline.run(UCC_COLL_TYPE_ALLGATHERV, 0, describe) }.await
}

/// Whether an allgather is small enough for one staging buffer, which UCC's logarithmic algorithm requires. With two
/// ranks the ring also takes one step, and has less overhead.
pub(super) fn is_dense(call: &Allgather, rank_count: usize) -> bool {
    rank_count > 2 && call.receive.is_regular() && call.receive.packed_len(0..rank_count) <= 32 << 10
}

/// # Safety
/// As for [`bcast`]. The blocks are regular, and as long as `source`.
async unsafe fn run_dense_allgather(
    request: &UccRequest<'_>,
    call: &Allgather<'_>,
    source: &Buffer,
    local_copy: Option<(Buffer, Buffer)>,
) {
    let (staging_buffer, len) = (Scratch::new(request.common_module, source.len() * request.size), source.len());
    let staged = |rank: usize| staging_buffer.buffer().slice(rank * len..(rank + 1) * len);
    // SAFETY: `staging_buffer` has a block for each rank, and the caller guarantees `source` and the buffers of `call`.
    unsafe {
        source.copy_to(&staged(request.rank));
        let pipeline =
            Pipeline { request, segments: Segmentation::SINGLE_SEGMENT, outgoing: None, incoming: None, local_copy };
        pipeline
            .run(UCC_COLL_TYPE_ALLGATHER, 0, |_, arguments| {
                arguments.flags = get_in_place_flag(true);
                arguments.dst.info = make_buffer_info(staging_buffer.start(), len * request.size, BYTE_DATATYPE);
            })
            .await;
        if request.is_ok() {
            (0..request.size)
                .filter(|&rank| rank != request.rank)
                .for_each(|rank| staged(rank).copy_to(&call.receive.get(rank)));
        }
    }
}

/// # Safety
/// As for [`bcast`]. The blocks are regular.
pub(super) async unsafe fn alltoall(request: &UccRequest<'_>, call: &Alltoall<'_>) {
    let local_block = call.receive.get(request.rank);
    let segments = Segmentation::new(local_block.len(), request.size);
    request.monitor.state().sends_only_local_data = true;
    let send = call.send.as_ref().unwrap_or(&call.receive);
    let (sent, received) = (
        exclude_local_block(request.rank, |rank| send.get(rank)),
        exclude_local_block(request.rank, |rank| call.receive.get(rank)),
    );
    let outgoing = BlockSet::new(request, segments, request.size, &sent, call.send.is_none());
    let incoming = BlockSet::new(request, segments, request.size, &received, false);
    let local_copy = Some((send.get(request.rank), local_block));
    let pipeline = Pipeline { request, segments, outgoing: Some(&outgoing), incoming: Some(&incoming), local_copy };
    // SAFETY: the caller guarantees the buffers of `call`, and the arguments refer only to `outgoing` and `incoming`.
    unsafe {
        pipeline
            .run(UCC_COLL_TYPE_ALLTOALLV, 0, |index, arguments| {
                (arguments.src.info_v, arguments.dst.info_v) =
                    (outgoing.describe_all(index), incoming.describe_all(index));
            })
            .await;
    }
}
