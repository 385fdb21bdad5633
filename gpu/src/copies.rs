//! Packs and unpacks a device region with the driver's copies. Nothing outside the typemap is written.

use std::ops::Range;

use tandem_datatype::{RowGroup, Strided};

use crate::context::Context;
use crate::driver::{Copy2d, IN_STREAM_ORDER, Pitched, SUCCESS, call};
use crate::error::Result;
use crate::pool::{Memory, Packed};
use crate::region::Region;

/// PCIe transfers about this many bytes in the time of one driver call.
const BYTES_PER_CALL: usize = 32 << 10;
/// Up to this many driver copies are efficient for a region of any size.
const MAX_EFFICIENT_COPY_COUNT: usize = 8;
/// The limit for the span copies of all buffers of one operation.
pub const MAX_SPAN_COPY_BYTES: usize = 256 << 20;
const COPIES_PER_BATCH: usize = 4096;
const BOUNCE_BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Pack,
    Unpack,
}

/// Visits `region` as two-dimensional copies, whose offsets are relative to its origin.
fn for_each_rows(region: &Region, mut visit: impl FnMut(RowGroup)) {
    let len = region.len;
    match region.plan() {
        None => visit(RowGroup::from_packed_offset(Strided { offset: 0, len, count: 1, stride: 0 }, 0)),
        Some(plan) => plan.for_each_row_group(region.offset, len, visit),
    }
}

/// The pitch of a two-dimensional copy is unsigned, and at least the row length.
fn fits_2d_copy(blocks: Strided) -> bool {
    blocks.count > 1 && blocks.stride >= blocks.len as isize
}

/// Returns the number of driver copies that `region` needs, and the range of offsets that contains its bytes.
fn measure_copies(region: &Region) -> (usize, Range<isize>) {
    let (mut copy_count, mut low, mut high) = (0, isize::MAX, isize::MIN);
    for_each_rows(region, |RowGroup { blocks, .. }| {
        let last = blocks.offset + (blocks.count - 1) as isize * blocks.stride;
        copy_count += if fits_2d_copy(blocks) { 1 } else { blocks.count };
        (low, high) = (low.min(blocks.offset.min(last)), high.max(blocks.offset.max(last) + blocks.len as isize));
    });
    (copy_count, low..high)
}

/// Whether packing `region` takes few driver calls for its size.
pub fn is_efficient(region: &Region) -> bool {
    is_few_copies(measure_copies(region).0, region.len)
}

fn is_few_copies(copy_count: usize, len: usize) -> bool {
    copy_count <= MAX_EFFICIENT_COPY_COUNT + len / BYTES_PER_CALL
}

/// Whether packing `region` in fragments of `fragment_len` bytes costs about as much as packing it whole. In a list that
/// is not sorted by address, each fragment would need a [`SpanCopy`] of the whole list.
pub fn is_worth_splitting(region: &Region, fragment_len: usize) -> bool {
    let (copy_count, span) = measure_copies(region);
    let measure_span = |start| measure_copies(&region.slice(start..region.len.min(start + fragment_len))).1.len();
    is_few_copies(copy_count, region.len)
        || region.len >= 2 * fragment_len
            && (0..region.len).step_by(fragment_len).map(measure_span).sum::<usize>() / 2 <= span.len()
}

/// A host copy of a device region including its gaps. The CPU packs an irregular layout from it.
pub struct SpanCopy {
    memory: Memory,
    host_region: Region,
    packed: *mut u8,
}

impl SpanCopy {
    /// Enqueues the copy, if it is faster than [`enqueue`], lies in one allocation, and fits in `capacity`, which it
    /// then reduces.
    ///
    /// # Safety
    /// `region` stays readable, and the result is not dropped, until the stream has completed the copy.
    unsafe fn start(context: &'static Context, region: &Region, packed: Packed, capacity: &mut usize) -> Option<Self> {
        let (copy_count, span) = measure_copies(region);
        let max_len = copy_count.saturating_mul(BYTES_PER_CALL).min(*capacity);
        if copy_count <= MAX_EFFICIENT_COPY_COUNT || span.len() > max_len {
            return None;
        }
        let (source, mut start, mut len) = (region.origin.wrapping_offset(span.start), 0, 0);
        let Context { driver, stream, .. } = *context;
        // SAFETY: the driver writes two words.
        let query = || unsafe { call!(driver, cuMemGetAddressRange_v2(&mut start, &mut len, source)) };
        context.with_current(query).ok()?;
        if source.addr() + span.len() > start + len {
            return None;
        }
        let memory = context.allocate_host(span.len());
        // SAFETY: both allocations contain the span.
        let copy = || unsafe { call!(driver, cuMemcpyAsync(memory.start(), source, span.len(), stream)) };
        context.with_current(copy).ok()?;
        *capacity -= span.len();
        let host_region = region.offset_by(memory.start().addr().wrapping_sub(source.addr()) as isize);
        Some(Self { memory, host_region, packed: packed.address })
    }

    /// # Safety
    /// The stream has completed the copy, and the packed bytes are writable host memory.
    pub unsafe fn pack(self) {
        // SAFETY: `memory` contains every byte of `host_region`.
        unsafe { self.host_region.pack_on_host(self.packed) };
        drop(self.memory);
    }
}

/// Copies between two regions of equal length, and waits for completion. A device region is paired with its context,
/// and at least one region must have one.
///
/// # Safety
/// `source` is readable, `destination` is writable, and they do not overlap.
pub unsafe fn copy_region(
    (source, source_context): (&Region, Option<&'static Context>),
    (destination, destination_context): (&Region, Option<&'static Context>),
) -> Result<()> {
    // SAFETY: each call passes a valid region with its context, and packed bytes that outlive the wait.
    let run = |context, region, packed, direction| unsafe {
        enqueue(context, region, packed, direction).and_then(|()| context.wait_for_stream())
    };
    let context = source_context.or(destination_context).expect("one region is in device memory");
    let is_one_context = source_context.zip(destination_context).is_some_and(|(from, to)| from.id == to.id);
    // An irregular source is packed faster by the CPU, and the driver would stage each block of pageable memory.
    let can_pack = source_context.is_some() && is_efficient(source);
    let can_unpack = is_one_context || source_context.is_none() && is_efficient(destination);
    match (source.as_contiguous().map(Packed::new), destination.as_contiguous().map(Packed::new)) {
        (_, Some(packed)) if can_pack && (is_one_context || destination_context.is_none()) => {
            return run(context, source, packed, Direction::Pack);
        }
        (Some(packed), _) if can_unpack => return run(context, destination, packed, Direction::Unpack),
        _ => {}
    }
    let on_device = (is_one_context && can_pack).then(|| context.allocate_device(source.len)).flatten();
    let memory = on_device.unwrap_or_else(|| context.allocate_host(source.len));
    // SAFETY: `source` is valid. If the CPU packs it, from host memory or from a span copy, `memory` is host memory.
    unsafe {
        if source_context.is_some() {
            let mut capacity = if can_pack { 0 } else { MAX_SPAN_COPY_BYTES };
            let span_copy = enqueue_pack(context, source, memory.as_packed(), &mut capacity)?;
            context.wait_for_stream()?;
            span_copy.into_iter().for_each(|span_copy| span_copy.pack());
        } else {
            source.pack_on_host(memory.start());
        }
    }
    match destination_context {
        Some(context) => run(context, destination, memory.as_packed(), Direction::Unpack)?,
        // SAFETY: `destination` is a valid host region, so `memory` is host memory too.
        None => unsafe { destination.unpack_on_host(memory.start()) },
    }
    Ok(())
}

/// Enqueues, on the context's stream, a copy between the device region `region` and `region.len` bytes at `packed`.
///
/// # Safety
/// Both, and the region's datatype, stay valid until the stream has completed the copy.
pub unsafe fn enqueue(context: &'static Context, region: &Region, packed: Packed, direction: Direction) -> Result<()> {
    let (origin, packed) = (region.origin, packed.address);
    let mut copier = Copier { context, origin, packed, direction, batch: Default::default() };
    // SAFETY: the context is current, and the caller keeps both sides valid.
    context.with_current(|| unsafe {
        let mut result = Ok(());
        for_each_rows(region, |rows| {
            if result.is_ok() {
                result = copier.add_rows(rows);
            }
        });
        result.and_then(|()| copier.flush_batch())
    })
}

/// [`enqueue`] for packing, unless the result is a [`SpanCopy`] within `capacity`.
///
/// # Safety
/// As for [`enqueue`] and [`SpanCopy::start`]. `capacity` is zero unless `packed` is in host memory.
pub unsafe fn enqueue_pack(
    context: &'static Context,
    region: &Region,
    packed: Packed,
    capacity: &mut usize,
) -> Result<Option<SpanCopy>> {
    // SAFETY: the caller's guarantees are those of both calls.
    unsafe {
        match (*capacity > 0).then(|| SpanCopy::start(context, region, packed, capacity)).flatten() {
            None => enqueue(context, region, packed, Direction::Pack).map(|()| None),
            span_copy => Ok(span_copy),
        }
    }
}

/// Enqueues driver copies. Its unsafe methods require that the context is current and both sides stay valid.
struct Copier {
    context: &'static Context,
    origin: *mut u8,
    packed: *mut u8,
    direction: Direction,
    /// The destinations, sources and lengths of one-dimensional copies that have not been enqueued.
    batch: (Vec<*mut u8>, Vec<*const u8>, Vec<usize>),
}

impl Copier {
    /// Returns the destination and the source of the first row, each with its pitch.
    fn get_pointers(&self, RowGroup { blocks, packed, packed_stride }: RowGroup) -> [(*mut u8, usize); 2] {
        let packed = (self.packed.wrapping_add(packed), packed_stride);
        let strided = (self.origin.wrapping_offset(blocks.offset), blocks.stride as usize);
        if self.direction == Direction::Pack { [packed, strided] } else { [strided, packed] }
    }

    /// # Safety
    /// See [`Copier`]. `rows` lies within the region.
    unsafe fn add_rows(&mut self, rows: RowGroup) -> Result<()> {
        let (sides, size) = (self.get_pointers(rows), [rows.blocks.len, rows.blocks.count]);
        // SAFETY: every copy lies within the region and the packed bytes.
        unsafe {
            if fits_2d_copy(rows.blocks) && (self.try_copy_2d(sides, size) || self.try_copy_through_host(sides, size)) {
                return Ok(());
            }
            for row in rows.split_rows() {
                let [(destination, _), (source, _)] = self.get_pointers(row);
                self.batch.extend([(destination, source.cast_const(), row.blocks.len)]);
                if self.batch.0.len() == COPIES_PER_BATCH {
                    self.flush_batch()?;
                }
            }
        }
        Ok(())
    }

    /// The driver rejects a very large pitch, and rows in several allocations.
    ///
    /// # Safety
    /// See [`Copier`]. The destination and the source have `height` rows of `width` bytes.
    unsafe fn try_copy_2d(&self, sides: [(*mut u8, usize); 2], [width, height]: [usize; 2]) -> bool {
        let [destination, source] = sides.map(|(start, pitch)| Pitched::new(start, pitch));
        let Context { driver, stream, .. } = *self.context;
        // SAFETY: the caller guarantees both sides.
        unsafe { (driver.cuMemcpy2DAsync_v2)(&Copy2d { source, destination, width, height }, stream) == SUCCESS }
    }

    /// Within a device, the driver may also reject any pitch that is not from `cuMemAllocPitch`. Two copies per
    /// [`BOUNCE_BUFFER_BYTES`] are then faster than one per row. After a failure, repeating the rows is harmless.
    ///
    /// # Safety
    /// As for [`Self::try_copy_2d`].
    #[cold]
    unsafe fn try_copy_through_host(&self, sides: [(*mut u8, usize); 2], [width, height]: [usize; 2]) -> bool {
        if width >= BYTES_PER_CALL || height <= MAX_EFFICIENT_COPY_COUNT {
            return false;
        }
        // The lock keeps each pair of copies adjacent in the stream, which orders all uses of the buffer.
        let mut memory = self.context.bounce_buffer.lock().unwrap();
        let bounce = (memory.get_or_insert_with(|| self.context.allocate_host(BOUNCE_BUFFER_BYTES)).start(), width);
        let max_height = BOUNCE_BUFFER_BYTES / width;
        (0..height).step_by(max_height).all(|row| {
            let [destination, source] = sides.map(|(start, pitch)| (start.wrapping_add(row * pitch), pitch));
            let size = [width, max_height.min(height - row)];
            // SAFETY: the caller guarantees these rows, and they fit in the bounce buffer.
            unsafe { self.try_copy_2d([bounce, source], size) && self.try_copy_2d([destination, bounce], size) }
        })
    }

    /// # Safety
    /// See [`Copier`].
    unsafe fn flush_batch(&mut self) -> Result<()> {
        let (Context { driver, stream, .. }, (to, from, lens)) = (self.context, std::mem::take(&mut self.batch));
        // SAFETY: the three arrays have equal lengths. If a rejected batch enqueued some copies, repeating them is
        // harmless.
        unsafe {
            let is_enqueued = driver.cuMemcpyBatchAsync.filter(|_| lens.len() > 1).is_some_and(|batch| {
                batch(to.as_ptr(), from.as_ptr(), lens.as_ptr(), lens.len(), &IN_STREAM_ORDER, &0, 1, &mut 0, *stream)
                    == SUCCESS
            });
            if is_enqueued {
                return Ok(());
            }
            (0..lens.len()).try_for_each(|index| self.copy_block(to[index], from[index], lens[index]))
        }
    }

    /// Splits a block that the driver rejects, because it may span adjacent allocations.
    ///
    /// # Safety
    /// See [`Copier`]. Both addresses have `len` bytes.
    unsafe fn copy_block(&self, destination: *mut u8, source: *const u8, len: usize) -> Result<()> {
        // SAFETY: the two halves lie within the block.
        unsafe {
            match call!(self.context.driver, cuMemcpyAsync(destination, source, len, self.context.stream)) {
                Err(_) if len > 1 => {
                    self.copy_block(destination, source, len / 2)?;
                    self.copy_block(destination.wrapping_add(len / 2), source.wrapping_add(len / 2), len - len / 2)
                }
                result => result,
            }
        }
    }
}
