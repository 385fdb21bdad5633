//! Copies that are staged in the L1 cache: between different layouts, and to or from another core.

use crate::{
    Plan,
    kernel::{
        CACHE_LINE_BYTES, PointerPair, SAME_LAYOUT,
        shared::{MIN_SHARED_BYTES, SharedStore, copy_shared},
    },
    plan::MAX_SPLIT_SIZE,
};
use std::{cell::Cell, mem::MaybeUninit};

/// A segment of this many packed bytes fits the L1 cache together with the layout's cache lines.
const SEGMENT_BYTES: usize = 16384;
/// The largest staging buffer on the stack. A user-level thread may have only 32 KiB, and this needs no stack probes.
const STACK_STAGING_BYTES: usize = 3584;

/// Capacity for `BYTES` bytes at any offset in the first cache line.
#[repr(C, align(64))]
struct StagingBuffer<const BYTES: usize>([u8; BYTES], [u8; CACHE_LINE_BYTES]);

/// Calls `operation` with a `StagingBuffer` for `len` bytes, which is at most `MAX_SPLIT_SIZE`.
#[inline(always)]
fn with_staging_buffer(len: usize, operation: impl FnOnce(*mut u8)) {
    // On the heap, because static thread-local storage is taken from each thread's stack.
    thread_local!(static CACHED: Cell<Option<Box<MaybeUninit<StagingBuffer<MAX_SPLIT_SIZE>>>>> = const { Cell::new(None) });
    let mut stack_buffer = MaybeUninit::<StagingBuffer<STACK_STAGING_BYTES>>::uninit();
    // `try_with` fails in a destructor that runs after that of `CACHED`, such as an `atexit` handler.
    let mut heap_buffer =
        (len > STACK_STAGING_BYTES).then(|| CACHED.try_with(Cell::take).ok().flatten().unwrap_or_else(Box::new_uninit));
    operation(heap_buffer.as_mut().map_or(stack_buffer.as_mut_ptr().cast(), |buffer| buffer.as_mut_ptr().cast()));
    if heap_buffer.is_some() {
        _ = CACHED.try_with(|cached| cached.set(heap_buffer));
    }
}

/// The largest multiple of `split_size` up to `max_len`, or `split_size` if there is none.
fn compute_segment_len(max_len: usize, split_size: usize) -> usize {
    if split_size == 1 { max_len } else { (max_len / split_size).max(1) * split_size }
}

/// Calls `visit` with the start and the length of each segment of `len` bytes.
#[inline(always)]
fn for_each_segment(len: usize, segment_len: usize, mut visit: impl FnMut(usize, usize)) {
    let mut start = 0;
    while start < len {
        visit(start, segment_len.min(len - start));
        start += segment_len;
    }
}

/// Copies between any two layouts.
///
/// # Safety
/// As [`copy`].
#[inline(never)]
unsafe fn copy_staged(
    (source_plan, source, source_offset): (&Plan, *const u8, usize),
    (target_plan, target, target_offset): (&Plan, *mut u8, usize),
    len: usize,
) {
    let segment_len = compute_segment_len(SEGMENT_BYTES, source_plan.split_size().max(target_plan.split_size()));
    with_staging_buffer(segment_len.min(len), |staging| {
        // SAFETY: each segment is within the caller's ranges and fits the staging buffer.
        for_each_segment(len, segment_len, |start, len| unsafe {
            source_plan.pack(source, source_offset + start, staging, len);
            target_plan.unpack(target, target_offset + start, staging, len);
        })
    });
}

/// Copies `len` packed bytes from one layout to another.
///
/// The copy is direct if either is contiguous or both have the same shape. Otherwise it is staged on the stack.
///
/// # Safety
/// The source's bytes in its range are readable, the target's in its range are writable, and the two do not overlap.
/// `len` is zero if either size is.
pub unsafe fn copy(
    source_plan: &Plan,
    source: *const u8,
    source_offset: usize,
    target_plan: &Plan,
    target: *mut u8,
    target_offset: usize,
    len: usize,
) {
    if len == 0 {
        return;
    }
    // SAFETY: each path reads the source's range and writes the target's.
    unsafe {
        if let Some(memory_offset) = target_plan.find_contiguous_offset(target_offset, len) {
            return source_plan.pack(source, source_offset, target.wrapping_offset(memory_offset), len);
        }
        if let Some(memory_offset) = source_plan.find_contiguous_offset(source_offset, len) {
            return target_plan.unpack(target, target_offset, source.wrapping_offset(memory_offset), len);
        }
        let ((source_element, start), (target_element, target_start)) =
            (source_plan.locate_element(source_offset), target_plan.locate_element(target_offset));
        if start == target_start && source_plan.has_same_shape(target_plan, len) {
            let pointers = PointerPair {
                source: source.wrapping_offset(source_element),
                target: target.wrapping_offset(target_element),
            };
            return source_plan.copy_range::<SAME_LAYOUT>(pointers, start, len);
        }
        copy_staged((source_plan, source, source_offset), (target_plan, target, target_offset), len);
    }
}

impl Plan {
    /// As [`pack`](Self::pack), for a `packed` that a core without a common cache has read and will read again. Between
    /// cores that share a cache, `pack` is faster.
    ///
    /// # Safety
    /// As [`pack`](Self::pack).
    #[inline]
    pub unsafe fn pack_shared(&self, base: *const u8, offset: usize, packed: *mut u8, len: usize) {
        // SAFETY: every path packs the range that the caller guarantees.
        unsafe {
            if let Some(memory_offset) = self.find_contiguous_offset(offset, len) {
                copy_shared(base.wrapping_offset(memory_offset), packed, len);
            } else if len < MIN_SHARED_BYTES {
                self.pack(base, offset, packed, len);
            } else {
                self.pack_staged(base, offset, packed, len);
            }
        }
    }

    /// # Safety
    /// As [`pack`](Self::pack).
    #[inline(never)]
    unsafe fn pack_staged(&self, base: *const u8, offset: usize, packed: *mut u8, len: usize) {
        let segment_len = compute_segment_len(MAX_SPLIT_SIZE, self.split_size());
        with_staging_buffer(segment_len.min(len), |staging| {
            // SAFETY: each segment is within the caller's range, and fits the staging buffer at any line offset.
            for_each_segment(len, segment_len, |start, len| unsafe {
                let staging = staging.add((packed.addr() + start) % CACHE_LINE_BYTES);
                self.pack(base, offset + start, staging, len);
                copy_shared(staging, packed.add(start), len);
            })
        });
    }

    /// As [`unpack`](Self::unpack), for a `packed` that a core without a common cache has just written.
    ///
    /// # Safety
    /// As [`unpack`](Self::unpack).
    #[inline]
    pub unsafe fn unpack_shared(&self, base: *mut u8, offset: usize, packed: *const u8, len: usize) {
        // SAFETY: each segment is within the range that the caller guarantees.
        unsafe {
            if len < MIN_SHARED_BYTES || self.find_contiguous_offset(offset, len).is_some() {
                return self.unpack(base, offset, packed, len);
            }
            for_each_segment(len, compute_segment_len(SEGMENT_BYTES, self.split_size()), |start, len| {
                SharedStore::best().fetch(packed.add(start), len);
                self.unpack(base, offset + start, packed.add(start), len);
            });
        }
    }
}
