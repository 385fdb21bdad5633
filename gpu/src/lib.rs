//! Support for buffers in CUDA device memory, which the CPU must never access: the driver, memory type detection, and
//! packing into staging memory. A user of this crate implements [`Client`].

mod allocation;
mod client;
mod context;
mod copies;
mod driver;
mod error;
pub mod host_pages;
mod info;
mod pipeline;
mod pool;
mod region;
mod staging;
mod stream;

pub use allocation::{Accelerator, Allocation, MemoryKind};
pub use client::Client;
pub use context::Context;
pub use copies::{copy_region, is_efficient};
pub use driver::{Driver, IpcHandle};
pub use error::{Error, Result};
pub use info::GpuInfo;
pub use pipeline::{Fragment, Packer, Unpacker};
pub use pool::{Memory, Packed};
pub use region::Region;
pub use staging::{Access, Staging};
pub use stream::Stream;
