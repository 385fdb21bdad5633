//! tandem's resources in one CUDA context: a stream, events, staging memory and IPC mappings.
//!
//! They are never freed, because freeing memory synchronizes the device, and the program may already have destroyed the
//! context. Every client in the process shares them.

use std::ptr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::driver::{Driver, Handle, IpcHandle, NOT_READY, SUCCESS, call};
use crate::error::Result;
use crate::pool::{Memory, Pool};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const HOST_ALLOC_PORTABLE: u32 = 1;
const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
/// `cuCtxGetFlags` may report this flag, which has no effect and is not among those that `cuCtxSetFlags` accepts.
const CONTEXT_MAP_HOST: u32 = 0x08;
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
const POINTER_SYNC_MEMOPS: i32 = 6;
/// Longer than a device-to-device copy of a whole GPU's memory. The wait has a limit because the stream may also
/// contain work that depends on the calling rank.
const EARLIER_COPY_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Context {
    pub(crate) driver: &'static Driver,
    handle: Handle,
    pub(crate) id: u64,
    /// Only work whose input is ready is enqueued here, so a transfer never waits for another transfer's stream.
    pub(crate) stream: Handle,
    /// Whether `SYNC_MEMOPS` is set for the whole context, which needs a driver for CUDA 12.1.
    has_synchronous_copies: bool,
    free_events: Mutex<Vec<Handle>>,
    pinned_pool: Pool,
    device_pool: Pool,
    /// Host memory for the strided copies that the driver rejects within the device.
    pub(crate) bounce_buffer: Mutex<Option<Memory>>,
    /// The local addresses of peers' staging buffers.
    ipc_mappings: Mutex<FxHashMap<IpcHandle, usize>>,
}

impl Context {
    /// Returns the resources of the CUDA context `handle`, and creates them on first use.
    pub(crate) fn get(driver: &'static Driver, handle: Handle) -> Result<&'static Self> {
        static CONTEXTS: Mutex<Vec<&Context>> = Mutex::new(Vec::new());
        let (id, mut contexts) = (driver.get_context_id(handle)?, CONTEXTS.lock().unwrap());
        if let Some(context) = contexts.iter().find(|context| context.id == id) {
            return Ok(context);
        }
        let mut stream = Handle::NULL;
        let has_synchronous_copies = with_current(driver, handle, || {
            // SAFETY: the driver writes one handle.
            unsafe { call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)) }?;
            Ok(set_sync_memops(driver))
        })?;
        let (free_events, pinned_pool, device_pool, bounce_buffer, ipc_mappings) = Default::default();
        let context = Box::leak(Box::new(Self {
            driver,
            handle,
            id,
            stream,
            has_synchronous_copies,
            free_events,
            pinned_pool,
            device_pool,
            bounce_buffer,
            ipc_mappings,
        }));
        contexts.push(context);
        Ok(context)
    }

    /// Returns the resources of this thread's current context, or `None` if it has none or CUDA is not initialized.
    pub fn get_current(driver: &'static Driver) -> Result<Option<&'static Self>> {
        driver.get_current_context().ok().flatten().map(|handle| Self::get(driver, handle)).transpose()
    }

    /// Unique within the process, also after a device reset.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Makes the program's later `cudaMemcpy` calls on the allocation at `address` return only when they are complete.
    pub(crate) fn make_copies_synchronous(&self, address: *const u8) {
        if !self.has_synchronous_copies {
            // SAFETY: the attribute is an unsigned integer. The call fails for `cuMemMap` memory, which lacks it.
            unsafe { (self.driver.cuPointerSetAttribute)(&1, POINTER_SYNC_MEMOPS, address) };
        }
    }

    /// Calls `work` with this context current, and then restores the thread's previous context.
    pub(crate) fn with_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        with_current(self.driver, self.handle, work)
    }

    /// Returns an event that completes when the work that is now in `stream` has completed.
    pub(crate) fn record_event(&'static self, stream: Handle) -> Result<Event> {
        let mut handle = self.free_events.lock().unwrap().pop().unwrap_or_default();
        // SAFETY: no other thread has the event. `stream` is this context's, or `Stream::choose` guarantees it is live.
        self.with_current(|| unsafe {
            if handle == Handle::NULL {
                call!(self.driver, cuEventCreate(&mut handle, EVENT_DISABLE_TIMING))?;
            }
            call!(self.driver, cuEventRecord(handle, stream))
        })?;
        Ok(Event { context: self, handle })
    }

    /// Blocks until the work that is now in this context's stream has completed.
    pub(crate) fn wait_for_stream(&'static self) -> Result<()> {
        let event = self.record_event(self.stream)?;
        while !event.is_complete()? {}
        Ok(())
    }

    /// Fails if an error, such as an illegal access in a kernel, has terminated all work in the context.
    pub(crate) fn check_health(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.with_current(|| match unsafe { (self.driver.cuStreamQuery)(self.stream) } {
            NOT_READY => Ok(()),
            status => self.driver.check_status("cuStreamQuery", status),
        })
    }

    /// Returns `None` if the pool is at its limit or the device is out of memory.
    pub fn allocate_device(&'static self, len: usize) -> Option<Memory> {
        self.device_pool.acquire(len, |address, capacity| {
            // SAFETY: the driver writes one address.
            self.with_current(|| unsafe { call!(self.driver, cuMemAlloc_v2(address, capacity)) })
        })
    }

    /// Returns pinned memory, or pageable memory if the pool is at its limit.
    pub fn allocate_host(&'static self, len: usize) -> Memory {
        let pinned = self.pinned_pool.acquire(len, |address, capacity| {
            // SAFETY: the driver writes one address.
            self.with_current(|| unsafe { call!(self.driver, cuMemHostAlloc(address, capacity, HOST_ALLOC_PORTABLE)) })
        });
        pinned.unwrap_or_else(|| Memory::allocate_pageable(len))
    }

    /// Gives `memory`, from [`Self::allocate_device`], an IPC handle.
    pub(crate) fn export_memory(&self, memory: &mut Memory) -> Result<()> {
        memory.export(|address| {
            let mut handle = IpcHandle::default();
            // SAFETY: the driver validates the address, and writes one handle.
            self.with_current(|| unsafe { call!(self.driver, cuIpcGetMemHandle(&mut handle, address)) })
                .map(|()| handle)
        })
    }

    /// Returns the local address of a peer's staging buffer. Fails if this context's device cannot access the peer's.
    pub fn map_ipc_handle(&self, handle: &IpcHandle) -> Result<*mut u8> {
        let mut mappings = self.ipc_mappings.lock().unwrap();
        if let Some(&address) = mappings.get(handle) {
            return Ok(ptr::with_exposed_provenance_mut(address));
        }
        let mut address = ptr::null_mut();
        // SAFETY: the driver validates the handle, and writes one address.
        self.with_current(|| unsafe {
            call!(self.driver, cuIpcOpenMemHandle_v2(&mut address, *handle, IPC_LAZY_ENABLE_PEER_ACCESS))
        })?;
        mappings.insert(*handle, address.expose_provenance());
        Ok(address)
    }
}

/// Without `SYNC_MEMOPS`, a `cudaMemcpy` from pageable memory or within the device may return before it is complete,
/// and tandem's stream would not wait for it. Sets the flag on the current context, returns whether that succeeded, and
/// waits for the copies that the program has already started.
fn set_sync_memops(driver: &Driver) -> bool {
    let (mut flags, start) = (0, Instant::now());
    // SAFETY: each call writes at most one integer, and the legacy stream always exists.
    unsafe {
        let is_set = (driver.cuCtxGetFlags)(&mut flags) == SUCCESS
            && driver.cuCtxSetFlags.is_some_and(|set| set(flags & !CONTEXT_MAP_HOST | CONTEXT_SYNC_MEMOPS) == SUCCESS);
        // While a blocking stream is being captured, a query of the legacy stream would invalidate the capture.
        while (driver.cuStreamIsCapturing)(Handle::LEGACY_STREAM, &mut 0) == SUCCESS
            && (driver.cuStreamQuery)(Handle::LEGACY_STREAM) == NOT_READY
            && start.elapsed() < EARLIER_COPY_TIMEOUT
        {}
        is_set
    }
}

fn with_current<T>(driver: &Driver, context: Handle, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _relaxed = driver.relax_capture_mode();
    // SAFETY: the driver validates the handle, and the pop undoes the push.
    unsafe {
        call!(driver, cuCtxPushCurrent_v2(context))?;
        let (result, mut popped) = (work(), Handle::NULL);
        call!(driver, cuCtxPopCurrent_v2(&mut popped)).and(result)
    }
}

pub struct Event {
    context: &'static Context,
    handle: Handle,
}

impl Event {
    pub fn is_complete(&self) -> Result<bool> {
        let driver = self.context.driver;
        let _relaxed = driver.relax_capture_mode();
        // SAFETY: events are never destroyed.
        match unsafe { (driver.cuEventQuery)(self.handle) } {
            NOT_READY => Ok(false),
            status => driver.check_status("cuEventQuery", status).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.context.free_events.lock().unwrap().push(self.handle);
    }
}
