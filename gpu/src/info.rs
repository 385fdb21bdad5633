//! Describes this machine's GPUs for `tandem info`.

use std::ffi::CStr;

use serde::Serialize;

use crate::driver::{Driver, call};
use crate::error::{Error, Result};

#[derive(Default, Serialize)]
pub struct GpuInfo {
    pub enabled: bool,
    pub reason: String,
    /// The latest CUDA version that the driver supports.
    pub cuda: Option<String>,
    pub devices: Vec<String>,
}

impl GpuInfo {
    /// Creates no CUDA context.
    pub fn query() -> Self {
        Self::query_driver().unwrap_or_else(|cause| Self { reason: cause.to_string(), ..Self::default() })
    }

    fn query_driver() -> Result<Self> {
        let (driver, mut version) = (Driver::init()?, 0);
        // SAFETY: the driver writes one integer.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        if version < 12000 {
            return Err(Error::OldDriver(format!("it supports CUDA {}", version / 1000)));
        }
        let get_name = |device| {
            let mut name = [0; 256];
            // SAFETY: the driver writes at most 255 bytes.
            unsafe { call!(driver, cuDeviceGetName(name.as_mut_ptr(), 255, device)) }?;
            Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
        };
        let devices = driver.list_devices()?.into_iter().map(get_name).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            enabled: !devices.is_empty(),
            reason: format!("the CUDA driver reports {} GPU(s)", devices.len()),
            cuda: Some(format!("{}.{}", version / 1000, version % 1000 / 10)),
            devices,
        })
    }
}
