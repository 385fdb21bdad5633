//! Implements UCP generic datatypes with tandem's pack and unpack kernels.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use ucx1_sys::*;

use crate::list::Handle;
use crate::ucp::GenericDatatype;
use crate::{Buffer, CompiledDatatype, Result, Retained, Threading};

pub(crate) fn make_contiguous_datatype(element_size: usize) -> ucp_datatype_t {
    (element_size as u64) << UCP_DATATYPE_SHIFT | u64::from(UCP_DATATYPE_CONTIG)
}

/// A buffer that UCP sees as a message of `message_len` packed bytes. Received bytes beyond `buffer` are discarded.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct MessageBuffer {
    pub buffer: Buffer,
    pub message_len: usize,
}

/// The pack state of a transfer that an external library started. It keeps the compiled datatype alive.
#[repr(C)]
struct OwnedMessageBuffer {
    message: MessageBuffer,
    _layout: Retained,
}

impl GenericDatatype {
    /// A datatype whose buffer argument is the address of a [`MessageBuffer`], so that a transfer allocates nothing.
    pub fn for_message_buffers(api: &'static Ucp) -> Result<Self> {
        unsafe extern "C" fn start_unpack(_: *mut c_void, message: *mut c_void, _: usize) -> *mut c_void {
            message
        }
        unsafe extern "C" fn start_pack(_: *mut c_void, message: *const c_void, _: usize) -> *mut c_void {
            message.cast_mut()
        }
        unsafe extern "C" fn finish(_: *mut c_void) {}
        Self::create(api, ptr::null_mut(), Some(start_pack), Some(start_unpack), Some(finish))
    }

    /// A datatype whose buffer and count arguments are the user's base address and element count.
    pub fn for_compiled_datatype(api: &'static Ucp, compiled: Handle<CompiledDatatype>) -> Result<Self> {
        unsafe extern "C" fn start_pack(context: *mut c_void, base: *const c_void, count: usize) -> *mut c_void {
            // SAFETY: `context` is the compiled datatype that owns this UCP datatype.
            let compiled = unsafe { Handle::new(NonNull::new_unchecked(context.cast::<CompiledDatatype>())) };
            let message_len = compiled.plan().size().saturating_mul(count);
            let message =
                MessageBuffer { buffer: Buffer::strided(base.cast_mut().cast(), compiled, message_len), message_len };
            let state = OwnedMessageBuffer { message, _layout: Retained::new(compiled, Threading::Multiple) };
            Box::into_raw(Box::new(state)).cast()
        }
        unsafe extern "C" fn start_unpack(context: *mut c_void, base: *mut c_void, count: usize) -> *mut c_void {
            // SAFETY: UCP passes the same `context` to both callbacks.
            unsafe { start_pack(context, base, count) }
        }
        unsafe extern "C" fn finish(state: *mut c_void) {
            // SAFETY: UCP calls this once for each state that `start_pack` boxed.
            drop(unsafe { Box::from_raw(state.cast::<OwnedMessageBuffer>()) });
        }
        Self::create(api, compiled.as_ptr().cast(), Some(start_pack), Some(start_unpack), Some(finish))
    }

    fn create(
        api: &'static Ucp,
        context: *mut c_void,
        start_pack: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void>,
        start_unpack: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void>,
        finish: Option<unsafe extern "C" fn(*mut c_void)>,
    ) -> Result<Self> {
        let (packed_size, pack, unpack) = (Some(packed_size as _), Some(pack as _), Some(unpack as _));
        let operations = ucp_generic_dt_ops_t { start_pack, start_unpack, packed_size, pack, unpack, finish };
        // SAFETY: the callbacks above accept `context`, and every state that they return starts with a `MessageBuffer`.
        unsafe { Self::from_operations(api, &operations, context) }
    }
}

unsafe extern "C" fn packed_size(state: *mut c_void) -> usize {
    // SAFETY: every state starts with a `MessageBuffer`.
    unsafe { (*state.cast::<MessageBuffer>()).message_len }
}

unsafe extern "C" fn pack(state: *mut c_void, offset: usize, packed: *mut c_void, capacity: usize) -> usize {
    // SAFETY: every state starts with a `MessageBuffer` that the sender keeps readable, and `packed` has `capacity`
    // bytes.
    unsafe {
        let buffer = (*state.cast::<MessageBuffer>()).buffer;
        let len = capacity.min(buffer.len().saturating_sub(offset));
        buffer.pack(offset, packed.cast(), len);
        len
    }
}

unsafe extern "C" fn unpack(state: *mut c_void, offset: usize, packed: *const c_void, len: usize) -> ucs_status_t {
    // SAFETY: every state starts with a `MessageBuffer` that the receiver keeps writable, and `packed` has `len` bytes.
    unsafe {
        let buffer = (*state.cast::<MessageBuffer>()).buffer;
        if offset < buffer.len() {
            buffer.unpack(offset, packed.cast(), len.min(buffer.len() - offset));
        }
    }
    UCS_OK
}
