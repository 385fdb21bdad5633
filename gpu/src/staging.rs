//! Packed staging buffers that replace the device buffers of one operation.
//!
//! Each execution calls [`Staging::begin`] and [`Staging::poll_load`], runs the operation on the staging buffers, and
//! calls [`Staging::poll_store`]. No step blocks: the caller repeats a `poll_` method until it returns true.

use crate::client::Client;
use crate::context::{Context, Event};
use crate::copies::{self, Direction, MAX_SPAN_COPY_BYTES, SpanCopy};
use crate::pool::{Memory, Packed};
use crate::region::Region;

/// How an operation accesses a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Unused,
    Read,
    Write,
    Update,
}

/// A device buffer and the location of its packed copy.
struct StagedBuffer<C: Client> {
    context: &'static Context,
    device: Region,
    packed: Packed,
    access: Access,
    _plan: C::Retained,
}

pub struct Staging<C: Client> {
    client: C,
    buffers: Vec<StagedBuffer<C>>,
    memory: Vec<Memory>,
    contexts: Vec<&'static Context>,
    events: Vec<Event>,
    /// The CPU packs these when the events have completed.
    span_copies: Vec<SpanCopy>,
    is_on_device: bool,
    /// The direction of the copies that were last enqueued in this execution.
    enqueued: Option<Direction>,
}

impl<C: Client> Staging<C> {
    pub fn new(client: &C) -> Self {
        let (buffers, memory, contexts, events, span_copies) = Default::default();
        Self { client: *client, buffers, memory, contexts, events, span_copies, is_on_device: false, enqueued: None }
    }

    /// Whether no device buffer has been registered or replaced.
    pub fn is_empty(&self) -> bool {
        self.contexts.is_empty()
    }

    /// If `buffer` is a device buffer, makes each execution wait for the stream in its context, and returns true.
    pub fn register(&mut self, buffer: &C::Buffer) -> bool {
        self.register_context(buffer).is_some()
    }

    /// As [`Self::register`], but returns the context.
    pub fn register_context(&mut self, buffer: &C::Buffer) -> Option<&'static Context> {
        let context = self.client.find_context(buffer)?;
        if !self.contexts.iter().any(|known| known.id == context.id) {
            self.contexts.push(context);
        }
        Some(context)
    }

    /// If `buffer` is a device buffer, replaces it with a staging buffer in host memory.
    pub fn replace(&mut self, buffer: &mut C::Buffer, access: Access) {
        // An unused argument may be a freed device pointer, which a query would cache as host memory.
        if access != Access::Unused
            && let Some(host) = self.replace_blocks([(*buffer, access)].into_iter())
        {
            *buffer = host;
        }
    }

    /// If the `blocks` of one array are in device memory, returns a host buffer that contains them consecutively.
    pub fn replace_blocks(&mut self, blocks: impl Iterator<Item = (C::Buffer, Access)> + Clone) -> Option<C::Buffer> {
        let context = self.register_context(&blocks.clone().next()?.0)?;
        let packed =
            self.keep_memory(context.allocate_host(blocks.clone().map(|(block, _)| C::to_region(&block).len).sum()));
        let mut len = 0;
        for (block, access) in blocks {
            len += self.add_buffer(context, &block, packed.skip(len), access);
        }
        Some(C::create_contiguous_buffer(packed.address, len))
    }

    /// Replaces an input and an output that start at the same address with staging buffers that also do.
    pub fn replace_in_place(
        &mut self,
        (input, read): (&mut C::Buffer, Access),
        (output, write): (&mut C::Buffer, Access),
    ) {
        let Some(context) = self.register_context(input) else { return };
        let packed = self.keep_memory(context.allocate_host(C::to_region(input).len.max(C::to_region(output).len)));
        for (buffer, access) in [(input, read), (output, write)] {
            *buffer = C::create_contiguous_buffer(packed.address, self.add_buffer(context, buffer, packed, access));
        }
    }

    /// Replaces `buffer`, the only buffer of a send, with a staging buffer on the same device. Uses host memory if
    /// packing on the device would be inefficient or no device memory is free.
    pub fn replace_on_device(&mut self, context: &'static Context, buffer: &mut C::Buffer) {
        let region = C::to_region(buffer);
        let memory = copies::is_efficient(&region).then(|| context.allocate_device(region.len)).flatten();
        let Some(memory) = memory else { return self.replace(buffer, Access::Read) };
        let packed = self.keep_memory(memory);
        self.is_on_device = true;
        *buffer = C::create_contiguous_buffer(packed.address, self.add_buffer(context, buffer, packed, Access::Read));
    }

    fn keep_memory(&mut self, memory: Memory) -> Packed {
        self.memory.push_mut(memory).as_packed()
    }

    /// Returns the length of `buffer`. Merges it with the previous one if both are adjacent, so that they need one copy.
    fn add_buffer(&mut self, context: &'static Context, buffer: &C::Buffer, packed: Packed, access: Access) -> usize {
        let device = C::to_region(buffer);
        if let Some(last) = self.buffers.last_mut()
            && let (Some(start), Some(next)) = (last.device.as_contiguous(), device.as_contiguous())
            && (last.access, last.context.id) == (access, context.id)
            && [start, last.packed.address].map(|first| first.wrapping_add(last.device.len)) == [next, packed.address]
        {
            last.device = Region::contiguous(start, last.device.len + device.len);
        } else {
            self.buffers.push(StagedBuffer { context, device, packed, access, _plan: C::retain_plan(buffer) });
        }
        device.len
    }

    /// Starts an execution: records an event on the selected stream. Call it on the thread that called the operation.
    pub fn begin(&mut self) {
        self.enqueued = None;
        if let Some(stream) = self.client.default_stream().resolve() {
            self.events =
                self.contexts.iter().map(|context| C::unwrap_or_abort(context.record_event(stream))).collect();
        }
    }

    /// Whether all events that were recorded so far have completed.
    pub fn poll_events(&mut self) -> bool {
        self.events.retain(|event| !C::unwrap_or_abort(event.is_complete()));
        self.events.is_empty()
    }

    /// Aborts the process if the device has failed.
    pub fn check_health(&self) {
        self.contexts.iter().for_each(|context| C::unwrap_or_abort(context.check_health()));
    }

    /// Waits for the selected stream, then packs each device buffer that is read into its staging buffer.
    ///
    /// # Safety
    /// The device buffers are valid, and the call is repeated until it returns true.
    pub unsafe fn poll_load(&mut self) -> bool {
        // SAFETY: the caller keeps the buffers valid until the copies have completed.
        unsafe { self.poll_copies(Direction::Pack, Access::Read) }
    }

    /// Unpacks each staging buffer that is written into its device buffer.
    ///
    /// # Safety
    /// The device buffers are valid, and the call is repeated until it returns true.
    pub unsafe fn poll_store(&mut self) -> bool {
        // SAFETY: the caller keeps the buffers valid until the copies have completed.
        unsafe { self.poll_copies(Direction::Unpack, Access::Write) }
    }

    /// # Safety
    /// The device buffers are valid, and the call is repeated until it returns true.
    unsafe fn poll_copies(&mut self, direction: Direction, access: Access) -> bool {
        if self.enqueued != Some(direction) {
            if !self.poll_events() {
                return false;
            }
            self.enqueued = Some(direction);
            let (mut has_copies, mut capacity) = (false, if self.is_on_device { 0 } else { MAX_SPAN_COPY_BYTES });
            let buffers = self.buffers.iter().filter(|buffer| [access, Access::Update].contains(&buffer.access));
            for &StagedBuffer { context, ref device, packed, .. } in buffers.filter(|it| it.device.len > 0) {
                has_copies = true;
                // SAFETY: the staging buffer has `device.len` bytes, and the caller waits for the events below.
                unsafe {
                    self.span_copies.extend(C::unwrap_or_abort(match direction {
                        Direction::Pack => copies::enqueue_pack(context, device, packed, &mut capacity),
                        Direction::Unpack => copies::enqueue(context, device, packed, direction).map(|()| None),
                    }));
                }
            }
            let contexts = self.contexts.iter().filter(|_| has_copies);
            self.events = contexts.map(|context| C::unwrap_or_abort(context.record_event(context.stream))).collect();
        }
        let is_complete = self.poll_events();
        if is_complete {
            // SAFETY: the events were recorded after the span copies, whose staging buffers are in host memory.
            self.span_copies.drain(..).for_each(|span_copy| unsafe { span_copy.pack() });
        }
        is_complete
    }
}
