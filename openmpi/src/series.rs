//! The supported release series of Open MPI. Each module has all that differs from the shared definitions in `abi`.
//!
//! The command's build script reads the supported versions from the modules' file names.

mod v4_1;
mod v5_0;

pub const ALL: &[crate::abi::SupportedSeries] = &[v4_1::SERIES, v5_0::SERIES];
