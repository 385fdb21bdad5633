//! Corrects what Open MPI derives from a datatype at its commit, where its own pack engine would misplace data.
//!
//! MPI-IO and `MPI_Isendrecv_replace` use that engine. tandem compiles the original description, which is not changed.

use std::ffi::c_int;

use crate::abi::{self, FIRST_BASIC_TYPE_ID};
use crate::ompi::ompi;

/// Replaces `opal_datatype_commit`.
pub unsafe extern "C" fn commit(datatype: *mut abi::Datatype) -> c_int {
    // SAFETY: the caller may modify the datatype, unless it is committed already. Its entries name basic types.
    unsafe {
        let was_committed = (*datatype).flags & abi::DATATYPE_COMMITTED != 0;
        let status = (ompi().opal_datatype_commit)(datatype);
        let abi::Description { used, entries, .. } = (*datatype).optimized;
        if was_committed || used == 0 || entries == (*datatype).description.entries {
            return status;
        }
        // An empty member of a struct extends its bounds, but leaves this flag set.
        if (*datatype).upper_bound.wrapping_sub((*datatype).lower_bound) != (*datatype).size as isize {
            (*datatype).flags &= !abi::DATATYPE_NO_GAPS;
        }
        let entries = std::slice::from_raw_parts_mut(entries.cast_mut(), used).iter_mut();
        for entry in entries.filter(|entry| entry.count > 1 && usize::from(entry.kind) >= FIRST_BASIC_TYPE_ID) {
            // The engine counts a stride in whole elements.
            let size = (**ompi().opal_datatype_basicDatatypes.add(entry.kind.into())).size;
            if !entry.extent.unsigned_abs().is_multiple_of(size) {
                (entry.kind, entry.block_len) = (abi::ENTRY_BYTE, entry.block_len * size);
            }
        }
        status
    }
}
