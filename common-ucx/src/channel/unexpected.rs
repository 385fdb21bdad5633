//! Messages that arrived before their receive.

use std::cell::{Cell, UnsafeCell};
use std::ptr::NonNull;

use super::Channel;
use super::deliver::store;
use super::transport::{Arrival, Incoming, Payload};
use crate::Buffer;
use crate::block_pool::Block;
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::list::{Handle, Keyed, Links, Node};
use crate::peer::Peer;
use crate::request::{Outcome, Request};

const MAX_POOLED_MESSAGES: usize = 1024;
/// A payload up to this size is stored in the message itself.
const EMBEDDED_BYTES: usize = 31;

/// An unexpected message. Its handler may keep it in two lists, chains 0 and 1.
pub struct Message {
    links: [Links<Self>; 3],
    /// For the handler's use.
    pub order: Cell<u64>,
    pub(super) arrival: Cell<Arrival>,
    storage: UnsafeCell<Storage>,
    pub(super) stored_len: Cell<u32>,
    pub(super) is_buffering: Cell<bool>,
    /// Its sender failed before the payload was buffered.
    pub(super) has_failed: Cell<bool>,
}

// A flood of small messages must not need more memory than on `pml/ucx`.
const _: () = assert!(size_of::<Message>() <= 152);

enum Storage {
    Embedded([u8; EMBEDDED_BYTES]),
    Allocated(Block),
}

impl<const CHAIN: usize> Node<CHAIN> for Message {
    #[inline]
    fn links(&self) -> &Links<Self> {
        &self.links[CHAIN]
    }
}

impl Keyed for Message {
    #[inline]
    fn key(&self) -> Envelope {
        self.arrival.get().envelope
    }
}

impl Message {
    pub fn envelope(&self) -> Envelope {
        self.key()
    }

    /// The size of the whole message in bytes.
    pub fn size(&self) -> usize {
        self.arrival.get().len
    }

    pub fn sender(&self) -> Handle<Peer> {
        self.arrival.get().sender
    }

    pub(super) fn is_from(&self, peer: Handle<Peer>, send_id: u32) -> bool {
        self.sender() == peer && self.arrival.get().send_id == send_id
    }

    pub(super) fn storage_start(&self) -> *mut u8 {
        // SAFETY: the channel's lock protects the storage, and no reference to it outlives a call.
        match unsafe { &mut *self.storage.get() } {
            Storage::Embedded(bytes) => bytes.as_mut_ptr(),
            Storage::Allocated(block) => block.start(),
        }
    }

    fn stored_bytes(&self) -> &[u8] {
        // SAFETY: that many bytes have been stored, and later ones are only appended.
        unsafe { std::slice::from_raw_parts(self.storage_start(), self.stored_len.get() as usize) }
    }

    pub(super) fn append(&self, bytes: &[u8]) {
        let offset = self.stored_len.replace(self.stored_len.get() + bytes.len() as u32) as usize;
        assert!(
            offset + bytes.len() <= self.arrival.get().eager_len as usize,
            "a peer sends only the bytes that it announced"
        );
        // SAFETY: the storage has `eager_len` bytes.
        unsafe { tandem_datatype::copy_bytes(bytes.as_ptr(), self.storage_start().add(offset), bytes.len()) }
    }
}

#[derive(Default)]
#[expect(clippy::vec_box, reason = "a message must not move while a handler has it")]
pub(super) struct MessagePool(Vec<Box<Message>>);

/// The memory that an unexpected message with `len` stored bytes uses.
pub(super) fn get_memory_cost(len: usize) -> usize {
    size_of::<Message>() + if len <= EMBEDDED_BYTES { 0 } else { len.next_power_of_two() }
}

impl Channel<'_> {
    #[inline(never)]
    pub(super) fn enqueue_unexpected(&mut self, arrival: Arrival, bytes: &[u8]) {
        if arrival.handler == HandlerId::DEVICE {
            return self.handle_device_control(bytes);
        } else if arrival.handler == HandlerId::SERVICE {
            return self.deliver_to_service(arrival, bytes);
        }
        let message = self.create_message(arrival, bytes);
        self.get_handler(arrival.handler).enqueue_unexpected(message);
    }

    #[inline(always)]
    pub(super) fn create_message(&mut self, arrival: Arrival, bytes: &[u8]) -> Handle<Message> {
        let (links, order, stored_len, is_buffering, has_failed) = Default::default();
        let storage = UnsafeCell::new(Storage::Embedded([0; _]));
        let message =
            Message { links, order, arrival: Cell::new(arrival), storage, stored_len, is_buffering, has_failed };
        let message = match self.state.unexpected.0.pop() {
            Some(mut pooled) => {
                *pooled = message;
                pooled
            }
            None => Box::new(message),
        };
        // SAFETY: the box stays leaked until `free_message`.
        let message = unsafe { Handle::new(NonNull::from(Box::leak(message))) };
        if arrival.kind == Kind::Deferred {
            self.link(arrival.sender).deferred.push(message);
            self.schedule_flow_control(arrival.sender);
        } else {
            self.allocate_storage(message);
            message.append(bytes);
        }
        if bytes.len() < arrival.eager_len as usize {
            self.link(arrival.sender).incoming = Some(Incoming::Unexpected(message));
        }
        message
    }

    /// Gives `message` storage for its eager bytes, and counts it for flow control.
    pub(super) fn allocate_storage(&mut self, message: Handle<Message>) {
        let len = message.arrival.get().eager_len as usize;
        if len > EMBEDDED_BYTES {
            // SAFETY: the channel's lock protects the storage, which is still unused.
            unsafe { *message.storage.get() = Storage::Allocated(self.process.blocks.get(len)) };
        }
        self.count_unexpected_bytes(get_memory_cost(len) as isize);
    }

    /// Passes an unexpected message to a prepared receive.
    ///
    /// # Safety
    /// The handler has removed `message`, which is not used again.
    #[inline(never)]
    pub unsafe fn accept(&mut self, receive: Request, message: Handle<Message>) {
        let arrival = message.arrival.get();
        if message.is_buffering.get() {
            return self.accept_after_buffering(receive, message);
        } else if arrival.kind == Kind::Deferred {
            self.link(arrival.sender).deferred.remove(message);
        }
        if message.has_failed.get() {
            receive.peer.set(Some(arrival.sender));
            receive.outcome.set(Outcome::Failed);
            self.complete_receive(receive);
        } else {
            self.start_receive(receive, &arrival, Payload::cached(message.stored_bytes()));
        }
        // SAFETY: the caller gives up the message.
        unsafe { self.free_message(message) }
    }

    /// [`Self::accept`] with no request, if the whole message is here and fits. Otherwise has no effect and returns false.
    ///
    /// # Safety
    /// As for that function if the result is true, and `buffer` is writable host memory.
    #[inline(always)]
    pub unsafe fn try_accept_inline(&mut self, buffer: &Buffer, message: Handle<Message>) -> bool {
        let is_whole = message.arrival.get().kind == Kind::Eager
            && message.stored_bytes().len() == message.size()
            && !(message.is_buffering.get() || message.has_failed.get());
        let is_accepted = is_whole && message.size() <= buffer.len();
        if is_accepted {
            buffer.count_bytes();
            // SAFETY: the caller guarantees the buffer, and gives up the message.
            unsafe {
                store(buffer, None, 0, Payload::cached(message.stored_bytes()));
                self.free_message(message);
            }
        }
        is_accepted
    }

    /// # Safety
    /// Nothing refers to `message` any more.
    #[inline(always)]
    unsafe fn free_message(&mut self, message: Handle<Message>) {
        let Arrival { sender, kind, eager_len, .. } = message.arrival.get();
        self.link(sender).blocked_since = None;
        if kind != Kind::Deferred {
            self.count_unexpected_bytes(-(get_memory_cost(eager_len as usize) as isize));
        }
        // SAFETY: `create_message` leaked this box.
        let mut message = unsafe { Box::from_raw(message.as_ptr()) };
        if let Storage::Allocated(block) = std::mem::replace(message.storage.get_mut(), Storage::Embedded([0; _])) {
            self.process.blocks.put(block);
        }
        if self.state.unexpected.0.len() < MAX_POOLED_MESSAGES {
            self.state.unexpected.0.push(message);
        }
    }

    /// Drops an unexpected message that no receive can match any more, and lets its sender complete.
    ///
    /// # Safety
    /// As for [`Self::accept`].
    pub unsafe fn discard(&mut self, message: Handle<Message>) {
        // SAFETY: the request is new, an empty buffer is valid, and the caller gives up the message.
        self.start_detached(|channel, request| unsafe {
            channel.prepare_receive(request, None, Default::default(), &Buffer::EMPTY, None);
            channel.accept(request, message);
        });
    }
}
