//! The functions of the CUDA driver that tandem uses, resolved at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::DropGuard;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::error::{Error, Result};

const SONAME: &str = "libcuda.so.1";
/// One of these exists if the kernel has a driver for an NVIDIA GPU, on Linux or under WSL.
const GPU_DRIVER_PATHS: [&str; 3] = ["/dev/nvidiactl", "/proc/driver/nvidia/gpus", "/dev/dxg"];

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const INVALID_VALUE: Status = 1;
pub const INVALID_CONTEXT: Status = 201;
pub const NOT_READY: Status = 600;

pub const MEMORY_DEVICE: c_uint = 2;
pub const MEMORY_UNIFIED: c_uint = 4;

const CAPTURE_MODE_RELAXED: c_int = 2;

/// A context, stream, event, module or function. Any thread may use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);
    pub const LEGACY_STREAM: Self = Self(1);
    pub const PER_THREAD_STREAM: Self = Self(2);
}

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct IpcHandle([u64; 8]);

/// The source or destination of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Pitched {
    origin: [usize; 2],
    memory_type: c_uint,
    host: usize,
    address: *const u8,
    array: usize,
    pitch: usize,
}

impl Pitched {
    pub fn new(address: *const u8, pitch: usize) -> Self {
        Self { origin: [0; 2], memory_type: MEMORY_UNIFIED, host: 0, address, array: 0, pitch }
    }
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub source: Pitched,
    pub destination: Pitched,
    pub width: usize,
    pub height: usize,
}

/// A `CUmemcpyAttributes` with no hints and no flags.
pub const IN_STREAM_ORDER: [c_uint; 6] = [1, 0, 0, 0, 0, 0];

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)* $(optional fn $optional:ident($($optional_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub(crate) $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> Status>,)*
        }

        impl Driver {
            fn bind(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of `cuda.h` in CUDA 12, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($optional: library.get(stringify!($optional).as_bytes()).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

functions! {
    fn cuInit(c_uint);
    fn cuGetErrorString(Status, *mut *const c_char);
    fn cuDriverGetVersion(*mut c_int);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut c_int, c_int);
    fn cuDeviceGetName(*mut u8, c_int, c_int);
    fn cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    fn cuCtxGetCurrent(*mut Handle);
    fn cuCtxSetCurrent(Handle);
    fn cuCtxGetFlags(*mut c_uint);
    fn cuCtxGetDevice(*mut c_int);
    fn cuCtxPushCurrent_v2(Handle);
    fn cuCtxPopCurrent_v2(*mut Handle);
    fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, *const u8);
    fn cuPointerSetAttribute(*const c_uint, c_int, *const u8);
    fn cuMemGetAddressRange_v2(*mut usize, *mut usize, *const u8);
    fn cuMemAlloc_v2(*mut *mut u8, usize);
    fn cuMemHostAlloc(*mut *mut u8, usize, c_uint);
    fn cuMemcpyAsync(*mut u8, *const u8, usize, Handle);
    fn cuMemcpy2DAsync_v2(*const Copy2d, Handle);
    fn cuStreamCreate(*mut Handle, c_uint);
    fn cuStreamQuery(Handle);
    fn cuStreamIsCapturing(Handle, *mut c_int);
    fn cuEventCreate(*mut Handle, c_uint);
    fn cuEventRecord(Handle, Handle);
    fn cuEventQuery(Handle);
    fn cuThreadExchangeStreamCaptureMode(*mut c_int);
    fn cuIpcGetMemHandle(*mut IpcHandle, *const u8);
    fn cuIpcOpenMemHandle_v2(*mut *mut u8, IpcHandle, c_uint);
    optional fn cuCtxGetId(Handle, *mut u64);
    optional fn cuCtxSetFlags(c_uint);
    optional fn cuMemcpyBatchAsync(
        *const *mut u8, *const *const u8, *const usize, usize, *const [c_uint; 6], *const usize, usize, *mut usize, Handle
    );
}

/// Calls a driver function, and returns a `Result<()>` whose error names the function.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check_status(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Driver {
    /// Returns the driver if the machine may have a GPU.
    pub fn find() -> Option<&'static Self> {
        if GPU_DRIVER_PATHS.iter().any(|path| Path::new(path).exists()) {
            // `cuInit` is not called here, because the program may set CUDA_VISIBLE_DEVICES after MPI_Init.
            return Self::load().ok();
        }
        // SAFETY: `RTLD_NOLOAD` loads nothing, so no initializer runs.
        unsafe { Library::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD) }.ok().and_then(|_| Self::init().ok())
    }

    fn load() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        // The dynamic loader's reason is the error's source.
        let describe = |error: libloading::Error| std::error::Error::source(&error).unwrap_or(&error).to_string();
        // SAFETY: the driver's initializers have no preconditions.
        let library = unsafe { Library::open(Some(SONAME), RTLD_NOW | libc::RTLD_NODELETE) };
        let library = library.map_err(|cause| Error::Load(describe(cause)))?;
        let driver = Self::bind(&library).map_err(|cause| Error::OldDriver(describe(cause)))?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    /// Loads and initializes the driver, which fails if no GPU is visible. Creates no context.
    pub fn init() -> Result<&'static Self> {
        let driver = Self::load()?;
        // SAFETY: `cuInit` may be called any number of times.
        unsafe { call!(driver, cuInit(0)) }.map(|()| driver)
    }

    /// False before `cuInit`, if `cuInit` failed, and after the driver has shut down.
    pub(crate) fn is_initialized(&self) -> bool {
        // SAFETY: the driver writes one integer.
        unsafe { (self.cuDeviceGetCount)(&mut 0) == SUCCESS }
    }

    pub(crate) fn check_status(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver returns a static string, or null for an unknown status.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { call, status: format!("{} ({status})", text.to_string_lossy()) })
    }

    /// Returns the devices that `CUDA_VISIBLE_DEVICES` selects, in its order.
    pub(crate) fn list_devices(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }?;
        (0..count).map(|ordinal| self.get_device(ordinal)).collect()
    }

    pub(crate) fn get_device(&self, ordinal: c_int) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal)) }.map(|()| device)
    }

    pub(crate) fn get_current_context(&self) -> Result<Option<Handle>> {
        let mut context = Handle::NULL;
        // SAFETY: the driver writes one handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut context)) }
            .map(|()| Some(context).filter(|&handle| handle != Handle::NULL))
    }

    /// Returns the device's primary context. Like the CUDA runtime, tandem never releases it.
    pub(crate) fn retain_primary_context(&self, device: c_int) -> Result<Handle> {
        let mut context = Handle::NULL;
        // SAFETY: the driver writes one handle.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut context, device)) }.map(|()| context)
    }

    /// Makes a context current, unless one already is: an active primary context, or else the primary context of device
    /// `node_rank` modulo the device count.
    pub fn create_context(&self, node_rank: usize) -> Result<()> {
        let is_active = |&&device: &&c_int| {
            let mut active = 0;
            // SAFETY: the driver writes two integers.
            unsafe { call!(self, cuDevicePrimaryCtxGetState(device, &mut 0, &mut active)) }.is_ok() && active != 0
        };
        if self.get_current_context()?.is_none() {
            let devices = self.list_devices()?;
            let device = devices.iter().find(is_active).or(devices.iter().cycle().nth(node_rank));
            let context = self.retain_primary_context(*device.ok_or(Error::NoDevice)?)?;
            // SAFETY: the context was just retained.
            unsafe { call!(self, cuCtxSetCurrent(context)) }?;
        }
        Ok(())
    }

    /// Lets this thread allocate memory and query events during a stream capture, until the result is dropped.
    ///
    /// In the default mode, those calls fail and invalidate any capture that the program began in global mode.
    pub fn relax_capture_mode(&self) -> impl Sized {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the driver swaps one integer with the thread's mode.
        let exchange = |mode: &mut c_int| unsafe { (self.cuThreadExchangeStreamCaptureMode)(mode) } == SUCCESS;
        exchange(&mut mode).then(|| DropGuard::new(mode, move |mut previous| _ = exchange(&mut previous)))
    }

    /// Returns an id that changes when the device is reset, which the handle does not.
    pub(crate) fn get_context_id(&self, context: Handle) -> Result<u64> {
        let (get, mut id) = (self.cuCtxGetId.ok_or_else(|| Error::OldDriver("it has no cuCtxGetId".into()))?, 0);
        // SAFETY: the driver checks the handle, and writes one integer.
        self.check_status("cuCtxGetId", unsafe { get(context, &mut id) }).map(|()| id)
    }
}
