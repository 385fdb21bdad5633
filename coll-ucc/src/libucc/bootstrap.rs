//! The out-of-band allgather with which UCC creates a context or a team.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use ucc_sys::*;

use super::OutOfBand;

/// The values that ranks compare during a creation. The low bits of `STEP_CREATED` may carry a digest of the rank's
/// parameters. Any other value is the length of an allgather that UCC requests.
pub const STEP_FAILED: u32 = 0;
pub const STEP_CREATED: u32 = 1 << 31;

/// Points to the communicator until creation completes or the ranks diverge.
///
/// Afterwards the allgather fails. UCC then requests only a barrier before closing endpoints, which the common module owns.
pub struct Bootstrap(Cell<Option<NonNull<dyn OutOfBand>>>);

impl Bootstrap {
    /// # Safety
    /// `communicator` stays valid until [`Self::finish`] is called.
    pub unsafe fn new(communicator: &dyn OutOfBand) -> Box<Self> {
        Box::new(Self(Cell::new(Some(communicator.into()))))
    }

    /// The result points to `self`, which must outlive the object that UCC creates with it.
    pub fn describe(&self, communicator: &dyn OutOfBand) -> ucc_oob_coll {
        ucc_oob_coll {
            allgather: Some(Self::allgather),
            req_test: Some(Self::return_ok),
            req_free: Some(Self::return_ok),
            coll_info: ptr::from_ref(self).cast_mut().cast(),
            n_oob_eps: communicator.group().size() as u32,
            oob_ep: communicator.rank() as u32,
        }
    }

    /// Returns whether all ranks have made the same allgathers and pass the same `step`.
    pub fn finish(&self, step: u32) -> bool {
        self.agree_on_step(step);
        self.0.take().is_some()
    }

    /// Returns the communicator if every rank passes the same `step`. A rank that fails thereby unblocks the others.
    fn agree_on_step(&self, step: u32) -> Option<&dyn OutOfBand> {
        // SAFETY: the caller of `new` guarantees the communicator while the pointer is set.
        let communicator = unsafe { self.0.take()?.as_ref() };
        communicator.is_equal_on_all_ranks(step).ok().filter(|&agreed| agreed)?;
        self.0.set(Some(communicator.into()));
        Some(communicator)
    }

    unsafe extern "C" fn allgather(
        send_buffer: *mut c_void,
        receive_buffer: *mut c_void,
        len: usize,
        this: *mut c_void,
        request: *mut *mut c_void,
    ) -> ucc_status_t {
        // SAFETY: `this` is the `Bootstrap` given to UCC, and `receive_buffer` has `len` bytes per rank. `send_buffer`
        // may overlap it, so it is copied first.
        unsafe {
            let Some(communicator) = (*this.cast::<Self>()).agree_on_step(len as u32) else {
                return UCC_ERR_NO_MESSAGE;
            };
            let send_buffer = std::slice::from_raw_parts(send_buffer.cast::<u8>(), len).to_vec();
            let receive_buffer =
                std::slice::from_raw_parts_mut(receive_buffer.cast(), len * communicator.group().size());
            *request = this;
            communicator.allgather_bytes(&send_buffer, receive_buffer).map_or(UCC_ERR_NO_MESSAGE, |()| UCC_OK)
        }
    }

    extern "C" fn return_ok(_: *mut c_void) -> ucc_status_t {
        UCC_OK
    }
}
