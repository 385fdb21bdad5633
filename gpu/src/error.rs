//! The errors of this crate.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load libcuda.so.1: {0}")]
    Load(String),
    #[error("cannot use libcuda.so.1: {0}; expected a driver for CUDA 12 or newer")]
    OldDriver(String),
    #[error("{call} failed: {status}")]
    Driver { call: &'static str, status: String },
    #[error("no GPU is visible")]
    NoDevice,
    #[error("no device staging memory is free")]
    OutOfDeviceMemory,
    #[error("it is in {0} memory, and tandem supports only CUDA memory; copy it to host memory, or run without tandem")]
    OtherVendor(&'static str),
}
