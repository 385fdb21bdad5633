//! Describes closely spaced blocks as masked chunks: 64 bytes of memory and a mask of the bytes in the layout.
//!
//! AVX-512 copies a chunk with one load, one shuffle and one store, for any number of blocks.

use std::sync::{
    OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The blocks of a layout, in packed order.
pub(crate) trait BlockSource {
    fn size(&self) -> usize;
    fn block_count(&self) -> usize;
    fn is_block(&self) -> bool;
    /// Calls `visit` with the offset and the length of each block.
    fn for_each_block(&self, visit: impl FnMut(isize, usize));
}

pub(crate) const CHUNK_BYTES: usize = 64;

/// A mask of the lowest `count` bits, for 1 to 64.
#[inline(always)]
pub(crate) fn make_low_mask(count: usize) -> u64 {
    u64::MAX >> (CHUNK_BYTES - count)
}

/// The mask of every chunk of a repeat whose child has ascending offsets and fits in one chunk.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct RepeatMask {
    /// Selects the bytes of `copies` copies of the child.
    pub mask: u64,
    pub copies: usize,
    /// The AVX2 equivalent, if it is faster than one copy per block.
    pub shuffle: Option<Shuffle>,
}

/// Selects up to 16 packed bytes from 32 bytes of memory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shuffle {
    /// The memory offset of each packed byte.
    pub indices: [u8; 16],
    pub copies: usize,
    /// The number of copies that must remain for a full-width load and store to stay within them.
    pub min_remaining: usize,
}

impl RepeatMask {
    /// With fewer blocks in a chunk, one copy per block is faster.
    const MIN_BLOCKS: usize = 3;

    pub fn new(child: &impl BlockSource, stride: isize) -> Option<Self> {
        if child.size() > CHUNK_BYTES {
            return None;
        }
        let (mut child_mask, mut span, mut fits) = (0, 0, true);
        child.for_each_block(|offset, len| {
            fits &= offset >= span as isize && offset as usize + len <= CHUNK_BYTES;
            if fits {
                child_mask |= make_low_mask(len) << offset;
                span = offset as usize + len;
            }
        });
        if !fits {
            return None;
        }
        // Copies that interleave or descend cannot share a chunk.
        let step = usize::try_from(stride).ok().filter(|&step| step >= span);
        let copies = step.map_or(1, |step| (CHUNK_BYTES - span) / step + 1);
        if copies * child.block_count() < Self::MIN_BLOCKS && child.is_block() {
            return None;
        }
        let mask = (0..copies).fold(0, |mask, copy| mask | child_mask << (copy * step.unwrap_or(0)));
        Some(Self { mask, copies, shuffle: step.and_then(|step| Shuffle::new(child, mask, span, step)) })
    }
}

impl Shuffle {
    fn new(child: &impl BlockSource, mut mask: u64, span: usize, step: usize) -> Option<Self> {
        let free_bytes = 32usize.checked_sub(span)?;
        let copies = (free_bytes / step + 1).min(16 / child.size());
        // With a step of at most 32, the load cannot touch a page that lies entirely in a gap.
        if copies * child.block_count() < RepeatMask::MIN_BLOCKS || step > 32 {
            return None;
        }
        let indices = std::array::from_fn(|_| {
            let index = mask.trailing_zeros() as u8;
            mask &= mask.wrapping_sub(1);
            index
        });
        Some(Self {
            indices,
            copies,
            min_remaining: (free_bytes.div_ceil(step) + 1).max(16usize.div_ceil(child.size())),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct MaskedChunk {
    pub mask: u64,
    pub offset: i32,
    pub packed_start: u32,
}

/// An irregular list as chunks, in packed order.
pub(crate) struct ChunkList {
    pub chunks: Vec<MaskedChunk>,
    /// For every `SEEK_INTERVAL` packed bytes, the index of the chunk that contains the first.
    seek_table: Vec<u32>,
}

impl ChunkList {
    const SEEK_INTERVAL: usize = 256;

    /// Returns `None` if the node needs more than `max_count` chunks, or an offset needs more than 32 bits.
    fn new(node: &impl BlockSource, max_count: usize) -> Option<Self> {
        if node.size() > max_count.saturating_mul(CHUNK_BYTES).min(u32::MAX as usize) {
            return None;
        }
        let (mut chunks, mut seek_table) = (Vec::<MaskedChunk>::new(), Vec::new());
        chunks.try_reserve_exact(max_count).ok()?;
        seek_table.try_reserve_exact(node.size().div_ceil(Self::SEEK_INTERVAL)).ok()?;
        let (mut packed, mut end, mut fits) = (0, 0, true);
        node.for_each_block(|mut offset, mut len| {
            while fits && len != 0 {
                let fits_in = |last: &MaskedChunk| {
                    offset >= end
                        && offset + len.min(CHUNK_BYTES) as isize <= last.offset as isize + CHUNK_BYTES as isize
                };
                if !chunks.last().is_some_and(fits_in) {
                    match i32::try_from(offset) {
                        Ok(offset) if chunks.len() < max_count => {
                            chunks.push(MaskedChunk { mask: 0, offset, packed_start: packed as u32 });
                        }
                        _ => return fits = false,
                    }
                }
                let (index, covered_len) = (chunks.len() - 1, len.min(CHUNK_BYTES));
                chunks[index].mask |= make_low_mask(covered_len) << (offset - chunks[index].offset as isize);
                (offset, len, packed) = (offset + covered_len as isize, len - covered_len, packed + covered_len);
                end = offset;
                if seek_table.len() * Self::SEEK_INTERVAL < packed {
                    seek_table.push(index as u32);
                }
            }
        });
        chunks.shrink_to_fit();
        fits.then_some(Self { chunks, seek_table })
    }

    /// The index of the chunk that contains a packed byte.
    #[inline]
    pub fn find_index(&self, packed: usize) -> usize {
        let first_index = self.seek_table[packed / Self::SEEK_INTERVAL] as usize;
        first_index
            + self.chunks[first_index + 1..].iter().take_while(|chunk| chunk.packed_start as usize <= packed).count()
    }
}

/// A [`ChunkList`] that is built once its list has been copied often enough to amortize the cost.
#[derive(Default)]
pub(crate) struct LazyChunkList {
    copied_bytes: AtomicUsize,
    chunks: OnceLock<Option<ChunkList>>,
}

impl LazyChunkList {
    /// The number of passes over the list before the chunks are built.
    const WARMUP_PASSES: usize = 4;

    /// Returns the chunks of `node`, if at most `max_count` cover it. `bytes` is the size of this copy.
    #[inline]
    pub fn get(&self, node: &impl BlockSource, bytes: usize, max_count: usize) -> Option<&ChunkList> {
        match self.chunks.get() {
            Some(chunks) => chunks.as_ref(),
            None => self.record_use(node, bytes, max_count),
        }
    }

    #[cold]
    fn record_use(&self, node: &impl BlockSource, bytes: usize, max_count: usize) -> Option<&ChunkList> {
        if (self.copied_bytes.fetch_add(bytes, Relaxed) + bytes) / Self::WARMUP_PASSES <= node.size() {
            return None;
        }
        self.chunks.get_or_init(|| ChunkList::new(node, max_count)).as_ref()
    }
}
