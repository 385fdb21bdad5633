//! Temporary memory for one operation.

use std::mem::ManuallyDrop;

use crate::Buffer;
use crate::block_pool::Block;
use crate::process::Process;

/// Uninitialized memory, aligned to 16 bytes, that returns to the process's pool when dropped.
pub struct Scratch<'p> {
    process: &'p Process,
    block: ManuallyDrop<Block>,
    len: usize,
}

impl<'p> Scratch<'p> {
    #[inline]
    pub fn new(process: &'p Process, len: usize) -> Self {
        Self { process, block: ManuallyDrop::new(process.blocks.get(len)), len }
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.block.start()
    }

    #[inline]
    pub fn buffer(&self) -> Buffer {
        Buffer::contiguous(self.start(), self.len)
    }
}

impl Drop for Scratch<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block is not used again.
        self.process.blocks.put(unsafe { ManuallyDrop::take(&mut self.block) });
    }
}
