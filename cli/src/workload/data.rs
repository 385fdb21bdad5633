//! The send and receive buffers of the workloads, and verification of received data.

use std::ops::{Deref, DerefMut};

const PAGE_SIZE: usize = 4096;
/// Where glibc's `malloc`, and therefore NumPy, starts a large allocation within a page.
const PAGE_OFFSET: usize = 16;
/// The value of each byte of a receive buffer that no message has written.
pub const POISON: u8 = 0xEE;

/// Bytes that start at [`PAGE_OFFSET`] in a page, so that all stacks are measured with the same realistic alignment.
pub struct Buffer {
    storage: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub fn poisoned(length: usize) -> Self {
        let mut storage = vec![POISON; length + PAGE_SIZE + PAGE_OFFSET];
        let start = storage.as_ptr().align_offset(PAGE_SIZE) + PAGE_OFFSET;
        storage.truncate(start + length);
        Self { storage, start }
    }

    /// The data that rank `sender` sends. Any rank can compute it, and a shorter pattern is a prefix of a longer one.
    pub fn with_pattern(sender: usize, length: usize) -> Self {
        let mut buffer = Self::poisoned(length);
        for (index, word) in buffer.chunks_mut(8).enumerate() {
            word.copy_from_slice(&hash_index((sender << 40 | index) as u64).to_le_bytes()[..word.len()]);
        }
        buffer
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut buffer = Self::poisoned(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..]
    }
}

/// A receive buffer and its expected contents after an operation, including the gaps of the datatype.
pub struct CheckedBuffer {
    pub buffer: Buffer,
    expected: Buffer,
}

impl CheckedBuffer {
    pub fn new(expected: Buffer) -> Self {
        Self { buffer: Buffer::poisoned(expected.len()), expected }
    }

    /// Returns whether the buffer has the expected contents, and poisons it for the next operation.
    pub fn verify_and_reset(&mut self) -> bool {
        let is_correct = *self.buffer == *self.expected;
        self.buffer.fill(POISON);
        is_correct
    }
}

pub fn hash_index(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (product ^ product >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_have_the_alignment_of_large_malloc_allocations() {
        for length in [0, 1, 4096, 1 << 20] {
            let buffer = Buffer::poisoned(length);
            assert_eq!((buffer.as_ptr().addr() % 4096, buffer.len()), (16, length));
        }
    }

    #[test]
    fn verification_accepts_only_the_expected_data_and_resets_the_buffer() {
        let mut receive_buffer = CheckedBuffer::new(Buffer::with_pattern(1, 100));
        receive_buffer.buffer.copy_from_slice(&Buffer::with_pattern(2, 100));
        assert!(!receive_buffer.verify_and_reset());
        receive_buffer.buffer.copy_from_slice(&Buffer::with_pattern(1, 200)[..100]);
        assert!(receive_buffer.verify_and_reset());
        assert!(!receive_buffer.verify_and_reset());
    }
}
