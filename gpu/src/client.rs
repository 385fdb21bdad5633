//! The interface to the library that owns the buffers.

use crate::context::Context;
use crate::error::{Error, Result};
use crate::region::Region;
use crate::stream::Stream;

pub trait Client: Copy {
    /// A typed buffer in any memory.
    type Buffer: Copy;
    /// Keeps a buffer's plan alive.
    type Retained;

    fn to_region(buffer: &Self::Buffer) -> Region;

    fn create_contiguous_buffer(start: *mut u8, len: usize) -> Self::Buffer;

    fn retain_plan(buffer: &Self::Buffer) -> Self::Retained;

    /// Returns `None` for a host buffer.
    fn find_context(&self, buffer: &Self::Buffer) -> Option<&'static Context>;

    /// The stream to wait for on a thread that has not chosen one.
    fn default_stream(&self) -> Stream;

    /// Ends the process. The error cannot be returned, because the device may still be accessing the program's memory.
    fn abort(cause: Error) -> !;

    fn unwrap_or_abort<T>(result: Result<T>) -> T {
        result.unwrap_or_else(|cause| Self::abort(cause))
    }
}
