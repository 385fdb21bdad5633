//! Packs and unpacks a device buffer in fragments, so that the device's copies overlap the transfer.
//!
//! No method blocks. A driver error aborts the process.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Range;

use crate::client::Client;
use crate::context::{Context, Event};
use crate::copies::{self, Direction, MAX_SPAN_COPY_BYTES, SpanCopy};
use crate::error::{Error, Result};
use crate::pool::{Memory, Packed};
use crate::region::Region;

const IPC_FRAGMENT_BYTES: usize = 16 << 20;
/// The driver combines smaller allocations in one block, and an IPC handle would export the whole block.
const MIN_IPC_BUFFER_BYTES: usize = 2 << 20;
/// One buffer is packed while the other is transferred.
const BUFFER_COUNT: usize = 2;

pub struct Fragment {
    /// Packed offsets in the message.
    pub range: Range<usize>,
    pub memory: Memory,
    /// `None` once the fragment is known to be packed.
    event: Option<Event>,
    /// The CPU packs the fragment from this when the event has completed.
    span_copy: Option<SpanCopy>,
}

/// Packs consecutive fragments of a device buffer into at most [`BUFFER_COUNT`] staging buffers.
pub struct Packer<C> {
    context: &'static Context,
    source: Region,
    fragment_len: usize,
    is_on_host: bool,
    next_offset: usize,
    free_buffers: Vec<Memory>,
    fragments: VecDeque<Fragment>,
    client: PhantomData<C>,
}

impl<C: Client> Packer<C> {
    /// Creates a packer whose staging buffers are in host memory. `fragment_len` is not zero.
    pub fn for_host(context: &'static Context, source: C::Buffer, fragment_len: usize) -> Self {
        let source = C::to_region(&source);
        let is_split = source.len > fragment_len && copies::is_worth_splitting(&source, fragment_len);
        let len = if is_split { fragment_len } else { source.len };
        let buffers = (0..count_buffers(&source, len)).map(|_| context.allocate_host(len)).collect();
        Self { is_on_host: true, ..Self::new(context, source, len, buffers) }
    }

    /// Creates a packer whose staging buffers are in device memory and have IPC handles.
    pub fn for_ipc(context: &'static Context, source: C::Buffer) -> Result<Self> {
        let source = C::to_region(&source);
        let len = source.len.min(IPC_FRAGMENT_BYTES);
        let mut buffers: Vec<_> = (0..count_buffers(&source, len))
            .map_while(|_| context.allocate_device(len.max(MIN_IPC_BUFFER_BYTES)))
            .collect();
        if buffers.is_empty() {
            return Err(Error::OutOfDeviceMemory);
        }
        buffers.iter_mut().try_for_each(|memory| context.export_memory(memory))?;
        Ok(Self::new(context, source, len, buffers))
    }

    fn new(context: &'static Context, source: Region, fragment_len: usize, free_buffers: Vec<Memory>) -> Self {
        Self {
            context,
            source,
            fragment_len,
            is_on_host: false,
            next_offset: 0,
            free_buffers,
            fragments: VecDeque::new(),
            client: PhantomData,
        }
    }

    /// Starts packing into every free staging buffer. Returns the unreleased fragment at `index`, if it is packed.
    ///
    /// # Safety
    /// The source buffer is ready, and stays readable until [`Self::is_idle`] returns true.
    pub unsafe fn poll_fragment(&mut self, index: usize) -> Option<&Fragment> {
        while self.next_offset < self.source.len
            && let Some(memory) = self.free_buffers.pop()
        {
            let range = self.next_offset..self.source.len.min(self.next_offset + self.fragment_len);
            let mut capacity = if self.is_on_host { MAX_SPAN_COPY_BYTES } else { 0 };
            let source = self.source.slice(range.clone());
            // SAFETY: the caller guarantees that the source is readable, and `memory` has `fragment_len` bytes.
            let span_copy = C::unwrap_or_abort(unsafe {
                copies::enqueue_pack(self.context, &source, memory.as_packed(), &mut capacity)
            });
            let event = Some(C::unwrap_or_abort(self.context.record_event(self.context.stream)));
            self.next_offset = range.end;
            self.fragments.push_back(Fragment { range, memory, event, span_copy });
        }
        let fragment = self.fragments.get_mut(index)?;
        fragment.event.take_if(|event| C::unwrap_or_abort(event.is_complete()));
        fragment.event.is_none().then_some(())?;
        // SAFETY: the event was recorded after the span copy, which only a fragment in host memory has.
        fragment.span_copy.take().into_iter().for_each(|span_copy| unsafe { span_copy.pack() });
        Some(fragment)
    }

    /// Makes the staging buffer of the oldest fragment available for the next one.
    pub fn release_fragment(&mut self) {
        self.free_buffers.extend(self.fragments.pop_front().map(|fragment| fragment.memory));
    }

    /// Whether every fragment has been packed and released.
    pub fn is_complete(&self) -> bool {
        self.next_offset == self.source.len && self.fragments.is_empty()
    }

    /// Whether the device no longer accesses the source or a staging buffer.
    pub fn is_idle(&self) -> bool {
        self.fragments.iter().flat_map(|fragment| &fragment.event).all(|event| C::unwrap_or_abort(event.is_complete()))
    }
}

fn count_buffers(source: &Region, fragment_len: usize) -> usize {
    source.len.div_ceil(fragment_len.max(1)).min(BUFFER_COUNT)
}

/// Unpacks consecutive fragments into a device buffer.
pub struct Unpacker<C> {
    context: &'static Context,
    destination: Region,
    next_offset: usize,
    /// Fragments that have not been enqueued on the stream.
    pending: VecDeque<(Region, Packed)>,
    events: VecDeque<Event>,
    client: PhantomData<C>,
}

impl<C: Client> Unpacker<C> {
    pub fn new(context: &'static Context, destination: C::Buffer) -> Self {
        let destination = C::to_region(&destination);
        Self {
            context,
            destination,
            next_offset: 0,
            pending: VecDeque::new(),
            events: VecDeque::new(),
            client: PhantomData,
        }
    }

    /// The total length of the fragments that were added.
    pub fn next_offset(&self) -> usize {
        self.next_offset
    }

    /// Adds the next `len` bytes of the message, which are at `packed`.
    pub fn push_fragment(&mut self, packed: Packed, len: usize) {
        let range = self.next_offset..self.next_offset + len;
        self.next_offset = range.end;
        self.pending.push_back((self.destination.slice(range), packed));
    }

    /// Starts unpacking every added fragment. Returns the number of fragments completed since the last call.
    ///
    /// # Safety
    /// The destination is ready and stays writable, and each fragment stays readable, until that fragment completes.
    pub unsafe fn poll(&mut self) -> usize {
        for (destination, packed) in self.pending.drain(..) {
            // SAFETY: the caller guarantees that both stay valid until the event completes.
            C::unwrap_or_abort(unsafe { copies::enqueue(self.context, &destination, packed, Direction::Unpack) });
            self.events.push_back(C::unwrap_or_abort(self.context.record_event(self.context.stream)));
        }
        std::iter::from_fn(|| self.events.pop_front_if(|event| C::unwrap_or_abort(event.is_complete()))).count()
    }

    /// Whether every added fragment has been unpacked.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.events.is_empty()
    }
}
