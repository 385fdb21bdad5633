//! Selects the CUDA stream of the calling thread's operations.

use std::ffi::c_void;

use tandem_common_ucx::gpu::Stream;

/// Orders each later operation of this thread on GPU buffers, in any runtime, after the work that is enqueued on
/// `stream` when the operation starts. `stream` is a `cudaStream_t` or `CUstream`; null is the legacy default stream.
///
/// # Safety
/// `stream` belongs to the buffers' CUDA context, and is valid whenever this thread starts such an operation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tandem_set_stream(stream: *mut c_void) {
    // SAFETY: the caller guarantees the context and the lifetime of `stream`.
    unsafe { set_stream(stream) }
}

/// Makes this thread use the `stream` setting again.
#[unsafe(no_mangle)]
pub extern "C" fn tandem_unset_stream() {
    unset_stream();
}

/// The dynamic loader may bind the exported names to another copy of the library, so tables point to these functions.
pub unsafe extern "C" fn set_stream(stream: *mut c_void) {
    // SAFETY: the caller guarantees the context and the lifetime of `stream`, as for `tandem_set_stream`.
    unsafe { Stream::choose(Some(Stream::Given(stream.expose_provenance()))) };
}

pub extern "C" fn unset_stream() {
    // SAFETY: `None` refers to no stream.
    unsafe { Stream::choose(None) };
}
