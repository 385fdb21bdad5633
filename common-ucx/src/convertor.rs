//! Compiles each of the runtime's datatypes once, and caches the result for all components.

use std::cmp::Reverse;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustc_hash::{FxBuildHasher, FxHashMap};
use ucx1_sys::ucp_datatype_t;

use crate::list::Handle;
use crate::sync::{AtomicPtr, DashMap};
use crate::ucp::GenericDatatype;
use crate::ucp_datatype;
use crate::{
    Buffer, CompiledDatatype, Counter, Datatype, Description, Error, Result, Retained, Runtime, ShapeCount, Threading,
    Worker,
};

/// Bounds the statistics of a program that keeps creating new datatypes.
const MIN_SHAPES_KEPT: usize = 256;
const OTHER_SHAPES: &str = "other";

impl Handle<CompiledDatatype> {
    #[inline(always)]
    fn try_contiguous(self, base: *mut u8, count: usize) -> Option<Buffer> {
        (count < self.contiguous_count_limit).then(|| Buffer::contiguous(base, self.plan().size() * count))
    }

    /// `count` elements at `base`.
    #[inline(always)]
    pub fn buffer(self, base: *const u8, count: usize) -> Result<Buffer> {
        let (base, size) = (base.cast_mut(), self.plan().size());
        if let Some(buffer) = self.try_contiguous(base, count) {
            return Ok(buffer);
        }
        let Some(len) = size.checked_mul(count).filter(|&len| isize::try_from(len).is_ok()) else {
            return Err(Error::TooLarge { count, size });
        };
        Ok(match self.plan().contiguous_offset(count) {
            Some(first) => Buffer::contiguous(base.wrapping_offset(first), len),
            None => Buffer::strided(base, self, len),
        })
    }

    /// The UCP datatype of one element, and the bytes to add to the buffer's address when using it.
    #[inline]
    pub fn ucp_datatype(self, worker: &Worker) -> Result<(ucp_datatype_t, isize)> {
        if let Some(first) = self.plan().contiguous_offset(2).filter(|_| self.plan().size() > 0) {
            return Ok((ucp_datatype::make_contiguous_datatype(self.plan().size()), first));
        }
        Ok((self.generic.get().map_or_else(|| self.create_generic(worker), |generic| Ok(generic.raw()))?, 0))
    }

    /// A thread that loses the race drops the datatype that it created.
    #[cold]
    fn create_generic(self, worker: &Worker) -> Result<ucp_datatype_t> {
        let created = GenericDatatype::for_compiled_datatype(worker.api(), self)?;
        Ok(self.generic.get_or_init(|| created).raw())
    }
}

pub(crate) struct Cache {
    /// Keyed by the address of the runtime's datatype.
    entries: DashMap<usize, Retained, FxBuildHasher>,
    slot_offset: Option<usize>,
    pub translations: Counter,
    pub hits: Counter,
    pub packed_bytes: Counter,
    /// Bytes transferred with freed datatypes, by shape. `None` unless statistics are enabled.
    freed_shape_bytes: Option<Mutex<FxHashMap<String, u64>>>,
}

impl Cache {
    pub fn new(slot_offset: Option<usize>, keep_shapes: bool) -> Self {
        Self {
            entries: DashMap::with_hasher_and_shard_amount(FxBuildHasher, 8),
            slot_offset,
            translations: Counter::default(),
            hits: Counter::default(),
            packed_bytes: Counter::default(),
            freed_shape_bytes: keep_shapes.then(Mutex::default),
        }
    }

    /// # Safety
    /// `datatype` is live for as long as the result is used.
    #[inline]
    unsafe fn slot<'a>(&self, datatype: Datatype) -> Option<&'a AtomicPtr<CompiledDatatype>> {
        // SAFETY: `Runtime::cache_slot_offset` guarantees a pointer field at `offset` in every datatype.
        self.slot_offset.map(|offset| unsafe { AtomicPtr::from_ptr(datatype.0.byte_add(offset).cast()) })
    }

    /// # Safety
    /// As for [`Convertor::convert`].
    #[inline]
    unsafe fn load_slot(&self, datatype: Datatype) -> Option<Handle<CompiledDatatype>> {
        // SAFETY: the datatype is live, and its slot is cleared before the compiled datatype is freed.
        Some(unsafe { Handle::new(NonNull::new(self.slot(datatype)?.load(Acquire))?) })
    }

    /// Threads that race may lose a hit, which is better than a locked instruction on every call.
    #[inline]
    fn count_hit(&self) {
        self.hits.add(1, Threading::Serialized);
    }

    /// # Safety
    /// As for [`Convertor::convert`].
    #[inline(never)]
    unsafe fn look_up(
        &self,
        datatype: Datatype,
        describe: impl FnOnce() -> Result<Description>,
    ) -> Result<Handle<CompiledDatatype>> {
        let key = datatype.0.expose_provenance();
        if let Some(entry) = self.entries.get(&key) {
            self.count_hit();
            return Ok(**entry);
        }
        // The shard stays locked, so threads that use a new datatype concurrently compile it once.
        // SAFETY: the caller guarantees that `datatype` is live.
        Ok(**self
            .entries
            .entry(key)
            .or_try_insert_with(|| describe().map(|description| unsafe { self.create_entry(datatype, description) }))?)
    }

    /// # Safety
    /// As for [`Convertor::convert`].
    unsafe fn create_entry(&self, datatype: Datatype, description: Description) -> Retained {
        self.translations.add(description.derived.into(), Threading::Multiple);
        let entry = Retained::from_plan(description.plan);
        // SAFETY: the datatype is live.
        if let Some(slot) = unsafe { self.slot(datatype) } {
            slot.store(entry.as_ptr(), Release);
        }
        entry
    }

    /// # Safety
    /// As for [`Convertor::evict`].
    unsafe fn evict(&self, datatype: Datatype) {
        let Some((_, entry)) = self.entries.remove(&datatype.0.addr()) else { return };
        // SAFETY: the datatype is live.
        if let Some(slot) = unsafe { self.slot(datatype) } {
            slot.store(ptr::null_mut(), Release);
        }
        if let Some(freed_shape_bytes) = &self.freed_shape_bytes {
            let totals = &mut *freed_shape_bytes.lock().unwrap();
            add_shape_bytes(totals, &entry);
            if totals.len() > 2 * MIN_SHAPES_KEPT {
                merge_smallest_shapes(totals);
            }
        }
    }

    pub fn count_shapes(&self) -> Vec<ShapeCount> {
        let mut totals = self
            .freed_shape_bytes
            .as_ref()
            .map(|freed_shape_bytes| freed_shape_bytes.lock().unwrap().clone())
            .unwrap_or_default();
        self.entries.iter().for_each(|entry| add_shape_bytes(&mut totals, &entry));
        let mut shapes: Vec<_> = totals.into_iter().map(|(shape, bytes)| ShapeCount { shape, bytes }).collect();
        shapes.sort_by(|a, b| (b.bytes, &a.shape).cmp(&(a.bytes, &b.shape)));
        shapes
    }
}

fn add_shape_bytes(totals: &mut FxHashMap<String, u64>, compiled: &CompiledDatatype) {
    if compiled.bytes_moved.get() > 0 {
        *totals.entry(compiled.plan().shape()).or_default() += compiled.bytes_moved.get();
    }
}

/// Keeps the shapes with the most bytes, and adds the bytes of the rest to [`OTHER_SHAPES`].
fn merge_smallest_shapes(totals: &mut FxHashMap<String, u64>) {
    let mut shapes: Vec<_> = totals.drain().collect();
    shapes.sort_unstable_by_key(|&(_, bytes)| Reverse(bytes));
    let other_bytes: u64 = shapes.drain(MIN_SHAPES_KEPT..).map(|(_, bytes)| bytes).sum();
    totals.extend(shapes);
    *totals.entry(OTHER_SHAPES.into()).or_default() += other_bytes;
}

/// Maps an opaque datatype handle to its compiled layout.
#[derive(Clone, Copy)]
pub struct Convertor<'h> {
    /// A thin reference, so that only a cache miss loads the vtable.
    #[expect(clippy::borrowed_box)]
    pub(crate) runtime: &'h Box<dyn Runtime>,
    pub(crate) cache: &'h Cache,
}

impl Convertor<'_> {
    /// Returns the compiled form of `datatype`. Unless retained, it is valid until the runtime frees `datatype`.
    ///
    /// # Safety
    /// `datatype` is one of the runtime's live datatypes.
    #[inline]
    pub unsafe fn convert(self, datatype: Datatype) -> Result<Handle<CompiledDatatype>> {
        // SAFETY: the caller guarantees that `datatype` is live.
        unsafe {
            match self.cache.load_slot(datatype).inspect(|_| self.cache.count_hit()) {
                Some(compiled) => Ok(compiled),
                None => self.cache.look_up(datatype, move || self.runtime.describe(datatype)),
            }
        }
    }

    /// `count` elements of `datatype` at `base`.
    ///
    /// # Safety
    /// As for [`Self::convert`].
    #[inline]
    pub unsafe fn buffer(self, base: *const u8, count: usize, datatype: Datatype) -> Result<Buffer> {
        // SAFETY: the caller guarantees that `datatype` is live.
        unsafe { self.convert(datatype) }?.buffer(base, count)
    }

    /// As [`Self::buffer`], but only for a cached, contiguous datatype.
    ///
    /// # Safety
    /// As for [`Self::convert`].
    #[inline(always)]
    pub unsafe fn try_contiguous_buffer(self, base: *const u8, count: usize, datatype: Datatype) -> Option<Buffer> {
        // SAFETY: the caller guarantees that `datatype` is live.
        let buffer = unsafe { self.cache.load_slot(datatype) }?.try_contiguous(base.cast_mut(), count)?;
        self.cache.count_hit();
        Some(buffer)
    }

    /// Counts a pack or unpack call of the runtime. Threads that race may lose a count.
    #[inline]
    pub fn count_packing(self, buffer: &Buffer) {
        self.cache.packed_bytes.add(buffer.len() as u64, Threading::Serialized);
        buffer.count_bytes();
    }

    /// Drops the entry of a datatype that the runtime is freeing.
    ///
    /// # Safety
    /// `datatype` is still live, and no other thread is converting it.
    pub unsafe fn evict(self, datatype: Datatype) {
        // SAFETY: the caller guarantees that `datatype` is live.
        unsafe { self.cache.evict(datatype) }
    }

    /// The datatypes that have an entry.
    pub fn list_cached(self) -> Vec<Datatype> {
        self.cache.entries.iter().map(|entry| Datatype(ptr::with_exposed_provenance_mut(*entry.key()))).collect()
    }
}

#[cfg(test)]
mod tests;
