//! Converts the opaque handles that the callbacks of a table receive.

use tandem_coll_ucc::Communicator;
use tandem_common_ucx::{CommonModule, Datatype, Operator, Reduction};
use tandem_standalone::Result;

use crate::checks::check_non_null;
use crate::table::tandem_group;

/// Interprets datatype and operator handles, which differ between Open MPI and the standalone runtime.
pub trait RuntimeHandles {
    /// # Safety
    /// `operator` and `datatype` are valid handles of this runtime, and `datatype` has passed [`Self::check_datatype`].
    unsafe fn create_reduction(
        common_module: &CommonModule,
        operator: Operator,
        datatype: Datatype,
    ) -> Result<Reduction>;

    /// # Safety
    /// `datatype` is a valid handle of this runtime.
    unsafe fn check_datatype(common_module: &CommonModule, datatype: Datatype) -> Result<()>;
}

/// # Safety
/// `group` is null or from a valid table.
#[inline]
pub unsafe fn get_communicator<'a>(group: *const tandem_group) -> Result<&'a Communicator> {
    // SAFETY: `create_table` made `group` from a communicator, which outlives the table.
    Ok(unsafe { check_non_null(group, "group")?.cast().as_ref() })
}
