//! Determines the memory type of an address, and the CUDA context of device memory.

use std::ffi::{c_int, c_uint};

use crate::context::Context;
use crate::driver::{Driver, Handle, INVALID_CONTEXT, INVALID_VALUE, MEMORY_DEVICE, SUCCESS, call};
use crate::error::{Error, Result};
use crate::host_pages;

/// The `CUpointer_attribute` values `CONTEXT`, `MEMORY_TYPE`, `IS_MANAGED` and `DEVICE_ORDINAL`.
const POINTER_ATTRIBUTES: [c_int; 4] = [1, 2, 8, 9];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemoryKind {
    Host,
    Cuda,
    /// Device memory of the accelerator with this name.
    OtherVendor(&'static str),
    /// Host or CUDA memory. Only the CUDA driver can determine which.
    Unknown,
}

/// A runtime's framework for one vendor's accelerators. Any thread may call it while the common module is open.
#[derive(Clone, Copy)]
pub struct Accelerator {
    pub is_cuda: bool,
    pub get_memory_kind: fn(*const u8) -> MemoryKind,
}

/// The driver's description of device or managed memory.
pub struct Allocation {
    pub context: &'static Context,
    /// Whether it comes from `cuMemAlloc`, as opposed to managed, pool or `cuMemMap` memory.
    pub is_from_mem_alloc: bool,
}

impl Allocation {
    /// Returns `None` if `address` is in host memory, and fails for another vendor's device memory. `get_memory_kind`
    /// is called for an address that the driver does not report as device memory.
    pub fn find(
        driver: Option<&'static Driver>,
        address: *const u8,
        get_memory_kind: impl FnOnce(*const u8) -> MemoryKind,
    ) -> Result<Option<Self>> {
        if host_pages::contains(address) {
            return Ok(None);
        }
        let attributes = driver.map(|driver| PointerAttributes::query(driver, address)).transpose()?;
        let PointerAttributes { context, memory_type, is_managed, ordinal } = attributes.unwrap_or_default();
        if memory_type != MEMORY_DEVICE && is_managed == 0 {
            match get_memory_kind(address) {
                MemoryKind::OtherVendor(name) => return Err(Error::OtherVendor(name)),
                // The driver reports some pool and `cuMemMap` memory as host memory although only a device maps it.
                MemoryKind::Cuda if memory_type != 0 => {}
                _ => {
                    if memory_type == 0 {
                        host_pages::insert(address);
                    }
                    return Ok(None);
                }
            }
        }
        let Some(driver) = driver else { return Ok(None) };
        let has_context = context != Handle::NULL;
        let context = Context::get(driver, if has_context { context } else { select_context(driver, ordinal)? })?;
        context.make_copies_synchronous(address);
        Ok(Some(Self { context, is_from_mem_alloc: memory_type == MEMORY_DEVICE && has_context && is_managed == 0 }))
    }
}

/// All zeros for an address that the driver does not know.
#[derive(Default)]
struct PointerAttributes {
    context: Handle,
    memory_type: c_uint,
    is_managed: c_uint,
    ordinal: c_int,
}

impl PointerAttributes {
    fn query(driver: &Driver, address: *const u8) -> Result<Self> {
        let mut result = Self::default();
        let values = [
            (&raw mut result.context).cast(),
            (&raw mut result.memory_type).cast(),
            (&raw mut result.is_managed).cast(),
            (&raw mut result.ordinal).cast(),
        ];
        // SAFETY: each value has its attribute's type, and the driver does not dereference `address`.
        match unsafe { (driver.cuPointerGetAttributes)(4, POINTER_ATTRIBUTES.as_ptr(), values.as_ptr(), address) } {
            // Some drivers return one of these errors for an unknown address.
            SUCCESS | INVALID_VALUE | INVALID_CONTEXT => {}
            _ if !driver.is_initialized() => {}
            status => driver.check_status("cuPointerGetAttributes", status)?,
        }
        Ok(result)
    }
}

/// Returns a context on device `ordinal`, for pool and `cuMemMap` memory, which belongs to no context.
fn select_context(driver: &Driver, ordinal: c_int) -> Result<Handle> {
    let (device, mut current_device) = (driver.get_device(ordinal)?, 0);
    if let Some(current) = driver.get_current_context()? {
        // SAFETY: the driver writes one integer.
        unsafe { call!(driver, cuCtxGetDevice(&mut current_device)) }?;
        if current_device == device {
            return Ok(current);
        }
    }
    driver.retain_primary_context(device)
}
