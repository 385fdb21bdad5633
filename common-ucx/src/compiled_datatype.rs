//! A compiled datatype and its reference count.

use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use tandem_datatype::Plan;

use crate::list::Handle;
use crate::ucp::GenericDatatype;
use crate::{Counter, Threading};

/// A static, because a reference may outlive its cache entry, so the references cannot be enumerated.
static WAS_THREAD_LEVEL_RAISED: AtomicBool = AtomicBool::new(false);

/// A compiled datatype. It lives until the runtime has freed the datatype and every [`Retained`] is gone.
pub struct CompiledDatatype {
    plan: Plan,
    id: u64,
    /// A buffer of fewer elements is contiguous from its base address, and its size fits in `isize`.
    pub(crate) contiguous_count_limit: usize,
    pub(crate) references: Counter,
    pub(crate) bytes_moved: Counter,
    pub(crate) generic: OnceLock<GenericDatatype>,
}

impl CompiledDatatype {
    #[inline]
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// A number that no other compiled datatype of this process has or will have.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }
}

/// One counted reference to a [`CompiledDatatype`].
pub struct Retained {
    compiled: Handle<CompiledDatatype>,
    threading: Threading,
}

// SAFETY: a shared reference reaches only the immutable plan and atomic counters.
unsafe impl Sync for Retained {}

impl Retained {
    /// Takes ownership of `plan`, and returns the first reference to it.
    pub fn from_plan(plan: Plan) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let is_contiguous = plan.contiguous_offset(usize::MAX) == Some(0);
        let compiled = Box::new(CompiledDatatype {
            contiguous_count_limit: if is_contiguous { isize::MAX as usize / plan.size().max(1) } else { 0 },
            plan,
            id: NEXT_ID.fetch_add(1, Relaxed),
            references: Counter::new(1),
            bytes_moved: Counter::default(),
            generic: OnceLock::new(),
        });
        // SAFETY: the box lasts until its count, now 1, reaches zero.
        unsafe { Self::adopt(Handle::new(Box::into_non_null(compiled))) }
    }

    /// Makes the references that were created under [`Threading::Serialized`] safe to drop on concurrent threads.
    pub(crate) fn enable_atomic_counts() {
        WAS_THREAD_LEVEL_RAISED.store(true, Relaxed);
    }

    #[inline]
    fn get_current_threading(&self) -> Threading {
        if WAS_THREAD_LEVEL_RAISED.load(Relaxed) { Threading::Multiple } else { self.threading }
    }

    #[inline]
    pub fn new(compiled: Handle<CompiledDatatype>, threading: Threading) -> Self {
        compiled.references.add(1, threading);
        Self { compiled, threading }
    }

    /// # Safety
    /// The caller transfers ownership of a reference that it created and did not drop.
    pub unsafe fn adopt(compiled: Handle<CompiledDatatype>) -> Self {
        Self { compiled, threading: Threading::Multiple }
    }
}

impl Deref for Retained {
    type Target = Handle<CompiledDatatype>;

    fn deref(&self) -> &Handle<CompiledDatatype> {
        &self.compiled
    }
}

impl Drop for Retained {
    #[inline]
    fn drop(&mut self) {
        if self.compiled.references.decrement(self.get_current_threading()) == 0 {
            // SAFETY: `from_plan` leaked this box, and this was the last reference.
            drop(unsafe { Box::from_raw(self.compiled.as_ptr()) });
        }
    }
}
