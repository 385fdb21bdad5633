//! A queue entry of one cache line. It contains a short payload, or the location of a longer one.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::sync::{AtomicU32, UnsafeCell};

/// The longest payload that a cell contains, if it has no extension.
pub const INLINE_BYTES: usize = 32;

/// The body is a [`Descriptor`], not the payload itself.
pub(crate) const HAS_DESCRIPTOR: u8 = 1;
/// The payload is in the receiver's segment, not in the sender's.
pub(crate) const IN_RECEIVER_SEGMENT: u8 = 2;
/// The receiver becomes the holder of the reply buffer in the sender's, or in the receiver's, segment.
pub(crate) const PASSES_REPLY_BUFFER: [u8; 2] = [4, 8];
/// The sender's later cells are in the fastbox whose index is the first extension word.
pub(crate) const OPENS_FASTBOX: u8 = 16;
/// The sender has measured that the two ranks share a cache.
pub(crate) const SHARES_CACHE: u8 = 32;

/// The part of a cell that belongs to the caller's protocol.
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub words: [u64; 2],
    pub bytes: [u8; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Descriptor {
    pub extension: [u64; 3],
    /// The payload's offset in its segment.
    pub offset: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(crate) struct Content {
    pub words: [u64; 2],
    /// The inline payload, or a [`Descriptor`].
    pub body: [u8; INLINE_BYTES],
    pub sender: u64,
    pub bytes: [u8; 2],
    pub inline_len: u8,
    pub flags: u8,
}

/// All zeroes is a cell that was never written.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct QueueCell {
    content: UnsafeCell<Content>,
    /// Stored last. It identifies the position that the content is for.
    stamp: AtomicU32,
}

const _: () = assert!(cfg!(test) || size_of::<QueueCell>() == 64);

/// Where a cell is. A reply cell has two writers, whose stamps must differ.
#[derive(Clone, Copy)]
pub(crate) enum Location {
    SenderReplyCell = 1,
    ReceiverReplyCell = 2,
    Queue = 3,
}

#[inline(always)]
fn make_stamp(position: u64, location: Location) -> u32 {
    (position as u32) << 2 | location as u32
}

impl QueueCell {
    /// # Safety
    /// The caller has reserved the cell, and its receiver has consumed the previous content.
    #[inline(always)]
    pub unsafe fn publish(&self, position: u64, location: Location, write: impl FnOnce(*mut Content)) {
        self.content.with_mut(write);
        self.stamp.store(make_stamp(position, location), Release);
    }

    /// Returns the content if it has been published for `position`.
    ///
    /// # Safety
    /// The caller is the receiver, and does not use the result after it has consumed the cell.
    #[inline(always)]
    pub unsafe fn peek(&self, position: u64, location: Location) -> Option<Received<'_>> {
        if self.stamp.load(Acquire) != make_stamp(position, location) {
            return None;
        }
        // SAFETY: the stamp orders the sender's writes before this, and it writes no more until the cell is consumed.
        let content = self.content.with(|content| unsafe { &*content });
        Some(Received { content, flags: content.flags })
    }
}

/// A cell that has arrived and has not been consumed.
#[derive(Clone, Copy)]
pub struct Received<'a> {
    pub(crate) content: &'a Content,
    /// A copy, so that the compiler can specialize the code that follows a test of it.
    pub(crate) flags: u8,
}

impl Received<'_> {
    #[inline(always)]
    pub fn header(self) -> Header {
        Header { words: self.content.words, bytes: self.content.bytes }
    }

    #[inline(always)]
    pub fn sender(self) -> u64 {
        self.content.sender
    }

    #[inline(always)]
    pub(crate) fn descriptor(self) -> Descriptor {
        // SAFETY: the body has the size of a descriptor, for which any bytes are valid.
        unsafe { self.content.body.as_ptr().cast::<Descriptor>().read_unaligned() }
    }

    /// The sender's [`Outgoing::extension`](crate::Outgoing::extension), if it passed one.
    #[inline(always)]
    pub fn extension(self) -> [u64; 3] {
        self.descriptor().extension
    }

    #[inline(always)]
    pub fn is_inline(self) -> bool {
        self.flags & HAS_DESCRIPTOR == 0
    }

    #[inline(always)]
    pub fn payload_len(self) -> usize {
        if self.is_inline() { self.content.inline_len.into() } else { self.descriptor().len as usize }
    }

    /// Whether the payload's cache lines arrive fast enough to be read in any order.
    #[inline(always)]
    pub fn shares_cache(self) -> bool {
        self.flags & SHARES_CACHE != 0
    }

    /// Whether the cell is for [`Connection::accept_fastbox`](crate::Connection::accept_fastbox), not for the caller.
    #[inline(always)]
    pub fn opens_fastbox(self) -> bool {
        self.flags & OPENS_FASTBOX != 0
    }
}
