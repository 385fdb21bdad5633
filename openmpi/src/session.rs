//! The state that exists from the initialization of tandem's PML until Open MPI finalizes.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use tandem_coll_ucc::Coll;
use tandem_common_ucx::CommonModule;
use tandem_osc_ucx::Osc;
use tandem_pml_ucx::Pml;

use crate::operator::Kernels;

pub struct Session {
    pub common_module: Arc<CommonModule>,
    pub pml: Pml,
    pub coll: Arc<Coll>,
    pub osc: Osc,
    pub kernels: Kernels,
}

static CURRENT: AtomicPtr<Session> = AtomicPtr::new(ptr::null_mut());

/// The reference must not be kept past Open MPI's finalization.
#[inline]
pub fn current() -> Option<&'static Session> {
    // SAFETY: only `replace` frees it, whose caller excludes other calls.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

#[inline]
pub fn session() -> &'static Session {
    current().expect("Open MPI calls a PML only between its init and its finalize")
}

/// Makes `session` current, and returns the previous one.
///
/// # Safety
/// No reference to the previous session is used afterwards.
pub unsafe fn replace(session: Option<Session>) -> Option<Box<Session>> {
    let previous = CURRENT.swap(session.map_or(ptr::null_mut(), |session| Box::into_raw(Box::new(session))), AcqRel);
    // SAFETY: an earlier call leaked the box.
    (!previous.is_null()).then(|| unsafe { Box::from_raw(previous) })
}
