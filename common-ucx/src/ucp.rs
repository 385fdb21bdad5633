//! Loads libucp, and wraps its statuses and datatype handles.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::sync::OnceLock;

use ucx1_sys::*;

use crate::{Error, Result, library};

/// The oldest supported release. `ucp_init_version` warns when the requested version is newer than the library.
pub(crate) const MIN_API_VERSION: (u32, u32) = (1, 12);

pub(crate) fn load_api(directory: Option<&Path>) -> Result<&'static Ucp> {
    static API: OnceLock<Ucp> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    let (major, minor) = MIN_API_VERSION;
    let reject = |cause| Error::Load {
        library: library::UCP,
        cause: format!("{cause}; UCX {major}.{minor} or newer is needed"),
    };
    // SAFETY: the declarations are those of UCX's stable ABI.
    let api = unsafe { Ucp::from_library(library::open(library::UCP, directory)?) };
    let api = api.map_err(|cause| reject(library::describe_error(&cause)))?;
    let [actual_major, actual_minor, _] = get_version(&api);
    if (actual_major, actual_minor) < MIN_API_VERSION {
        return Err(reject(format!("it is UCX {actual_major}.{actual_minor}")));
    }
    Ok(API.get_or_init(|| api))
}

pub(crate) fn format_status(api: &Ucp, status: ucs_status_t) -> String {
    // SAFETY: UCX returns a static string for any status.
    unsafe { CStr::from_ptr(api.ucs_status_string(status)) }.to_string_lossy().into_owned()
}

pub(crate) fn check_status(api: &Ucp, call: &'static str, status: ucs_status_t) -> Result<()> {
    if status == UCS_OK { Ok(()) } else { Err(Error::Native { call, status: format_status(api, status) }) }
}

/// Decodes the return value of a nonblocking UCP call: `UCS_INPROGRESS` if that is a request.
#[inline]
pub fn get_status(pointer: ucs_status_ptr_t) -> ucs_status_t {
    let value = pointer.addr() as isize;
    if (isize::from(UCS_ERR_LAST)..=0).contains(&value) { value as ucs_status_t } else { UCS_INPROGRESS }
}

pub(crate) fn get_version(api: &Ucp) -> [u32; 3] {
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: all three are valid to write.
    unsafe { api.ucp_get_version(&mut major, &mut minor, &mut release) };
    [major, minor, release]
}

pub(crate) struct GenericDatatype {
    api: &'static Ucp,
    raw: ucp_datatype_t,
}

impl GenericDatatype {
    /// # Safety
    /// The callbacks of `operations` accept `context`, which outlives the result.
    pub unsafe fn from_operations(
        api: &'static Ucp,
        operations: &ucp_generic_dt_ops_t,
        context: *mut c_void,
    ) -> Result<Self> {
        let mut raw = 0;
        // SAFETY: UCP copies `operations`, and `raw` is a valid output pointer.
        let status = unsafe { api.ucp_dt_create_generic(operations, context, &mut raw) };
        check_status(api, "ucp_dt_create_generic", status).map(|()| Self { api, raw })
    }

    pub fn raw(&self) -> ucp_datatype_t {
        self.raw
    }
}

impl Drop for GenericDatatype {
    fn drop(&mut self) {
        // SAFETY: `from_operations` made `raw`, and every transfer that uses it retains the owner of `self`.
        unsafe { self.api.ucp_dt_destroy(self.raw) }
    }
}
