//! Selects the CUDA stream that an operation on a device buffer waits for.

use std::cell::Cell;
use std::mem::DropGuard;

use crate::driver::Handle;

/// The CUDA stream whose earlier work must complete before an operation accesses a device buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// No stream: a buffer is ready when the call is made.
    Ready,
    Legacy,
    /// The default stream of the thread that makes the call.
    PerThread,
    /// The value of a `CUstream` or `cudaStream_t`.
    Given(usize),
}

thread_local! {
    static THREAD_STREAM: Cell<Option<Stream>> = const { Cell::new(None) };
}

impl Stream {
    /// Makes `choice` the stream of the operations that this thread starts from now on, and returns the previous
    /// choice. `None` selects the `stream` setting.
    ///
    /// # Safety
    /// A `Given` stream is live whenever this thread starts an operation, and belongs to its device buffers' context.
    pub unsafe fn choose(choice: Option<Self>) -> Option<Self> {
        THREAD_STREAM.replace(choice)
    }

    /// Makes this the stream of the operations that `work` starts on this thread.
    ///
    /// # Safety
    /// A `Given` stream is live during `work`, and belongs to the context of the device buffers that `work` passes.
    pub unsafe fn orders<T>(self, work: impl FnOnce() -> T) -> T {
        let _restore = DropGuard::new(THREAD_STREAM.replace(Some(self)), |previous| THREAD_STREAM.set(previous));
        work()
    }

    /// Returns the stream to wait for: this thread's choice, or else `self`, which is the setting.
    pub(crate) fn resolve(self) -> Option<Handle> {
        match THREAD_STREAM.get().unwrap_or(self) {
            Self::Ready => None,
            Self::Legacy => Some(Handle::LEGACY_STREAM),
            Self::PerThread => Some(Handle::PER_THREAD_STREAM),
            Self::Given(address) => Some(Handle(address)),
        }
    }
}
