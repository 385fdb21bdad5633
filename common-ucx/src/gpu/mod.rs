//! Connects the `gpu` crate to this crate's buffers and to UCX.
//!
//! The common module has a [`Gpu`] only if the process can have such buffers. The components check that once per call,
//! and everything else is in cold code.

mod detect;
mod ucx;
mod ucx_log;

use std::fmt::Display;
use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use tandem_gpu::{Accelerator, Access, GpuInfo, MemoryKind, Stream};
use tandem_gpu::{Allocation, Client, Driver, Region, host_pages};
pub(crate) use tandem_gpu::{Context, IpcHandle, Memory, Packed};

use self::detect::Detector;
use self::ucx::UcxCudaSupport;
pub(crate) use self::ucx::{FallbackLog, UcxAccess};
use crate::{Buffer, Result, Retained, Threading, Worker};

pub type Staging = tandem_gpu::Staging<Gpu>;
pub(crate) type Packer = tandem_gpu::Packer<Gpu>;
pub(crate) type Unpacker = tandem_gpu::Unpacker<Gpu>;

#[derive(Clone, Copy)]
pub struct Gpu {
    detector: Detector,
    /// `None` if the process has only another vendor's accelerators.
    driver: Option<&'static Driver>,
    stream: Stream,
    /// `None` if UCX has no CUDA transport.
    ucx: Option<UcxCudaSupport>,
    /// Identifies the entry in [`OPEN_GPUS`].
    id: usize,
}

/// One entry per open common module, for callers that have no reference to one.
static OPEN_GPUS: RwLock<Vec<Gpu>> = RwLock::new(Vec::new());
static OPENED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Exits the process. The error cannot be returned, because the device may still be accessing the program's memory and
/// the peer cannot be notified.
#[cold]
pub(crate) fn abort_process(cause: impl Display) -> ! {
    crate::abort::abort_process(format_args!("cannot transfer a GPU buffer: {cause}"))
}

/// Makes a CUDA context current, unless one already is.
pub(crate) fn create_context(node_rank: usize) -> Result<()> {
    Ok(Driver::init()?.create_context(node_rank)?)
}

/// Whether packing the device buffer `buffer` takes few driver calls for its size.
pub(crate) fn is_efficient(buffer: &Buffer) -> bool {
    tandem_gpu::is_efficient(&Gpu::to_region(buffer))
}

/// Whether an earlier query found the first byte of `buffer` in pageable host memory, or it is empty.
fn is_in_cached_host_page(buffer: &Buffer) -> bool {
    Gpu::to_region(buffer).get_first_address().is_none_or(|address| host_pages::contains(address))
}

impl Client for Gpu {
    type Buffer = Buffer;
    type Retained = Option<Retained>;

    fn to_region(buffer: &Buffer) -> Region {
        let (origin, offset) = buffer.base_and_offset();
        match buffer.layout() {
            None => Region::contiguous(origin, buffer.len()),
            // SAFETY: a region is used only during an operation on its buffer, which keeps the datatype alive.
            Some(layout) => unsafe { Region::with_plan(origin, layout.plan(), offset..offset + buffer.len()) },
        }
    }

    fn create_contiguous_buffer(start: *mut u8, len: usize) -> Buffer {
        Buffer::contiguous(start, len)
    }

    fn retain_plan(buffer: &Buffer) -> Option<Retained> {
        buffer.retain(Threading::Multiple)
    }

    fn find_context(&self, buffer: &Buffer) -> Option<&'static Context> {
        Some(self.find_allocation(buffer)?.context)
    }

    fn default_stream(&self) -> Stream {
        self.stream
    }

    fn abort(cause: tandem_gpu::Error) -> ! {
        abort_process(cause)
    }
}

impl Gpu {
    /// Returns `None` if the process cannot have device buffers. Call it after UCX has been initialized, and
    /// [`Self::close`] before UCX is finalized.
    pub(crate) fn detect(
        stream: Stream,
        accelerator: Option<Accelerator>,
        worker: &Worker,
        fallbacks: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let (driver, detector) = (Driver::find(), Detector::new(accelerator, worker)?);
        if driver.is_none() && !detector.detects_other_vendors() {
            return Ok(None);
        }
        if let Err(cause) = detect::enable_host_page_cache() {
            fallbacks.push(format!("the memory type of every host buffer is queried: {cause}"));
        }
        let ucx = driver.map_or(Ok(None), |driver| {
            // Registering the context now sets `SYNC_MEMOPS` before the program's first copy.
            UcxCudaSupport::query(worker, Context::get_current(driver)?)
        });
        let ucx = ucx.unwrap_or_else(|cause| {
            fallbacks.push(format!("GPU buffers are not passed to UCX: {cause}"));
            None
        });
        let gpu = Self { detector, driver, stream, ucx, id: OPENED_COUNT.fetch_add(1, Relaxed) };
        OPEN_GPUS.write().unwrap().push(gpu);
        Ok(Some(gpu))
    }

    /// Removes the entry that [`Self::detect`] registered, if it is still there.
    pub(crate) fn close(&self) {
        OPEN_GPUS.write().unwrap().retain(|gpu| gpu.id != self.id);
    }

    /// Whether the first byte of `buffer` is in device or managed memory.
    #[inline(never)]
    pub fn is_device_buffer(&self, buffer: &Buffer) -> bool {
        !self.is_known_host_buffer(buffer) && self.find_allocation(buffer).is_some()
    }

    /// Whether `buffer` is contiguous and an earlier query found its first page in host memory. Makes no call.
    #[inline(always)]
    pub fn is_known_host_buffer(&self, buffer: &Buffer) -> bool {
        buffer.as_contiguous().is_some_and(|start| host_pages::contains(start))
    }

    /// Calls `work` with each device buffer replaced by a staging buffer in host memory. Blocks on the device, and
    /// drives no progress.
    ///
    /// # Safety
    /// Each buffer is valid for its access.
    #[inline]
    pub unsafe fn with_host_buffers<const N: usize, T>(
        buffers: [(Buffer, Access); N],
        work: impl FnOnce([Buffer; N]) -> T,
    ) -> T {
        match OPENED_COUNT.load(Relaxed) {
            0 => work(buffers.map(|(buffer, _)| buffer)),
            // SAFETY: the caller guarantees that each buffer is valid for its access.
            _ => unsafe { Self::run_staged(buffers, work) },
        }
    }

    /// # Safety
    /// Each buffer is valid for its access.
    #[cold]
    unsafe fn run_staged<const N: usize, T>(buffers: [(Buffer, Access); N], work: impl FnOnce([Buffer; N]) -> T) -> T {
        let open_gpus = OPEN_GPUS.read().unwrap();
        let Some(mut staging) = open_gpus.first().map(Staging::new) else {
            drop(open_gpus);
            return work(buffers.map(|(buffer, _)| buffer));
        };
        let host_buffers = buffers.map(|(mut buffer, access)| {
            staging.replace(&mut buffer, access);
            buffer
        });
        drop(open_gpus);
        staging.begin();
        // SAFETY: the caller guarantees that the buffers are valid, and both steps are polled to completion.
        unsafe {
            while !staging.poll_load() {}
            let result = work(host_buffers);
            while !staging.poll_store() {}
            result
        }
    }

    /// Copies between two buffers of equal length, in any memory, after the work of the selected stream. Blocks on the
    /// device, and drives no progress.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    #[inline(always)]
    pub unsafe fn copy_after_stream(source: Buffer, destination: Buffer) {
        // SAFETY: the caller's guarantees are those of both calls.
        unsafe {
            match OPENED_COUNT.load(Relaxed) {
                0 => source.copy_to(&destination),
                _ => Self::wait_and_copy(source, destination),
            }
        }
    }

    /// # Safety
    /// As for [`Self::copy`].
    #[inline(never)]
    unsafe fn wait_and_copy(source: Buffer, destination: Buffer) {
        let buffers = [source, destination];
        let mut contexts = [None; 2];
        if !buffers.iter().all(is_in_cached_host_page)
            && let Some(mut staging) = OPEN_GPUS.read().unwrap().first().map(|gpu| {
                let mut staging = Staging::new(gpu);
                contexts = buffers.map(|buffer| staging.register_context(&buffer));
                staging
            })
        {
            staging.begin();
            while !staging.poll_events() {}
        }
        // SAFETY: the caller guarantees the buffers, and each is paired with its context.
        unsafe { Self::copy_in_contexts([&source, &destination], contexts) }
    }

    /// Copies between two buffers of equal length, in any memory. Blocks on the device, and drives no progress.
    ///
    /// # Safety
    /// `source` is readable, `destination` is writable, and they are equal or do not overlap.
    pub unsafe fn copy(&self, source: &Buffer, destination: &Buffer) {
        let buffers = [source, destination];
        // SAFETY: the caller guarantees the buffers, and each is paired with its context.
        unsafe { Self::copy_in_contexts(buffers, buffers.map(|buffer| self.find_context(buffer))) }
    }

    /// # Safety
    /// As for [`Self::copy`]. `contexts` has the context of each device buffer.
    unsafe fn copy_in_contexts([source, destination]: [&Buffer; 2], contexts: [Option<&'static Context>; 2]) {
        // SAFETY: the caller guarantees valid buffers that are equal or disjoint.
        unsafe {
            match contexts {
                _ if source == destination => {}
                [None, None] => source.copy_to(destination),
                [from, to] => Self::unwrap_or_abort(tandem_gpu::copy_region(
                    (&Self::to_region(source), from),
                    (&Self::to_region(destination), to),
                )),
            }
        }
    }

    /// Returns staging memory for the packed bytes of `buffer` on its device, if it is a device buffer and some is free.
    pub fn allocate_on_same_device(&self, buffer: &Buffer) -> Option<Memory> {
        self.find_context(buffer)?.allocate_device(buffer.len())
    }

    /// Whether UCX has a CUDA transport.
    pub(crate) fn has_ucx_support(&self) -> bool {
        self.ucx.is_some()
    }

    /// Whether UCX copies device memory in the calling thread's context, and not in the buffer's.
    pub(crate) fn ucx_uses_current_context(&self) -> bool {
        self.ucx.is_some_and(|ucx| !ucx.supports_any_context)
    }

    /// Returns how UCP may access the device buffer `buffer` in a transfer with a peer that `is_on_node` or not, and
    /// records the reason for a restriction in `log`.
    pub(crate) fn get_ucx_access(&self, log: &impl FallbackLog, buffer: &Buffer, is_on_node: bool) -> UcxAccess {
        let Some((ucx, allocation)) = self.ucx.zip(self.find_allocation(buffer)) else { return UcxAccess::None };
        match ucx.get_access(log, allocation.context) {
            UcxAccess::Direct if !allocation.is_from_mem_alloc || buffer.as_contiguous().is_none() => UcxAccess::Staged,
            // The peer's UCX would cache an IPC mapping, which keeps the memory allocated after the program frees it.
            UcxAccess::Direct if is_on_node && ucx.has_ipc => UcxAccess::Staged,
            access => access,
        }
    }

    /// Lets this thread call UCX's CUDA transports during a stream capture, until the result is dropped.
    pub(crate) fn relax_capture_mode(&self) -> impl Sized {
        self.driver.map(Driver::relax_capture_mode)
    }

    /// Returns `None` for a host buffer. Exits the process for another vendor's device memory.
    fn find_allocation(&self, buffer: &Buffer) -> Option<Allocation> {
        let address = Self::to_region(buffer).get_first_address()?;
        Self::unwrap_or_abort(Allocation::find(self.driver, address, |address| self.detector.get_memory_kind(address)))
    }
}
