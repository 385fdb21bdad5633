//! Temporary memory in power-of-two size classes, pooled so that a steady-state loop never allocates.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::lock::Lock;

const MIN_BLOCK_BYTES: usize = 64;
/// Size classes from 64 bytes to 8 MiB. Larger blocks are not pooled.
const SIZE_CLASS_COUNT: usize = 18;
const MAX_POOLED_BYTES_PER_CLASS: usize = 512 << 10;

pub(crate) struct Block {
    start: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a block owns its memory.
unsafe impl Send for Block {}

impl Block {
    fn layout(capacity: usize) -> Layout {
        // The allocator pads over-aligned blocks, which matters for millions of small unexpected messages.
        let alignment = if capacity < 4096 { 16 } else { 64 };
        Layout::from_size_align(capacity, alignment).expect("`capacity` is at most isize::MAX")
    }

    #[cold]
    fn allocate(capacity: usize) -> Self {
        let layout = Self::layout(capacity);
        // SAFETY: `capacity` is at least `MIN_BLOCK_BYTES`, so it is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) });
        Self { start: start.unwrap_or_else(|| alloc::handle_alloc_error(layout)), capacity }
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `allocate` used this layout.
        unsafe { alloc::dealloc(self.start(), Self::layout(self.capacity)) }
    }
}

#[derive(Default)]
pub(crate) struct BlockPool {
    free_lists: Lock<[Vec<Block>; SIZE_CLASS_COUNT]>,
}

impl BlockPool {
    fn get_size_class(bytes: usize) -> usize {
        (usize::BITS - (bytes.saturating_sub(1) / MIN_BLOCK_BYTES).leading_zeros()) as usize
    }

    #[inline]
    pub fn get(&self, bytes: usize) -> Block {
        let class = Self::get_size_class(bytes);
        if class >= SIZE_CLASS_COUNT {
            return Block::allocate(bytes);
        }
        self.free_lists.lock()[class].pop().unwrap_or_else(|| Block::allocate(MIN_BLOCK_BYTES << class))
    }

    #[inline]
    pub fn put(&self, block: Block) {
        let class = Self::get_size_class(block.capacity);
        let max_count = ((MAX_POOLED_BYTES_PER_CLASS / MIN_BLOCK_BYTES) >> class.min(SIZE_CLASS_COUNT)).max(2);
        if let Some(list) = self.free_lists.lock().get_mut(class).filter(|list| list.len() < max_count) {
            list.push(block);
        }
    }
}
