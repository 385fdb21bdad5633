//! Datatypes, and the memory regions that they describe.

use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{self as common, Buffer, CommonModule, CompiledDatatype, Description};

use crate::{Layout, Result, make_argument_error};

/// A layout that the convertor compiles on first use. Its address is its handle, so it never leaves its `Arc`.
pub struct Datatype {
    /// The convertor stores the compiled datatype here, to avoid a hash lookup.
    cache_slot: AtomicPtr<CompiledDatatype>,
    common_module: Arc<CommonModule>,
    layout: Layout,
    derived: bool,
}

impl Datatype {
    pub(super) const CACHE_SLOT_OFFSET: usize = offset_of!(Self, cache_slot);

    pub(super) fn new(common_module: Arc<CommonModule>, layout: Layout, derived: bool) -> Arc<Self> {
        Arc::new(Self { cache_slot: AtomicPtr::default(), common_module, layout, derived })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    pub fn handle(&self) -> common::Datatype {
        common::Datatype(ptr::from_ref(self).cast_mut().cast())
    }

    pub(super) fn describe(&self) -> common::Result<Description> {
        Ok(Description { plan: self.layout.compile()?, derived: self.derived })
    }

    #[inline]
    pub fn check_owner(&self, common_module: &CommonModule) -> Result<()> {
        ptr::eq(&*self.common_module, common_module)
            .ok_or_else(|| make_argument_error("the datatype or function was created by another runtime"))
    }

    /// # Safety
    /// [`Session::leave`](crate::Session::leave) has not been called, and the result is used only while this datatype exists.
    #[inline(always)]
    pub unsafe fn compile(&self) -> common::Result<Handle<CompiledDatatype>> {
        // SAFETY: `self` is live, and was created for this common module.
        unsafe { self.common_module.convertor().convert(self.handle()) }
    }
}

impl Drop for Datatype {
    fn drop(&mut self) {
        // SAFETY: the handle is valid until `drop` returns, and no other reference to it exists.
        unsafe { self.common_module.convertor().evict(self.handle()) }
    }
}

/// `count` elements at `base`, or `count` bytes if `element` is `None`.
#[derive(Clone, Copy)]
pub struct Region {
    pub base: *const u8,
    pub count: usize,
    pub element: Option<Handle<CompiledDatatype>>,
}

impl Region {
    #[inline(always)]
    pub fn buffer(&self) -> common::Result<Buffer> {
        match self.element {
            Some(element) => element.buffer(self.base, self.count),
            None => Ok(Buffer::contiguous(self.base.cast_mut(), self.count)),
        }
    }

    #[inline]
    pub(super) fn extent(&self) -> isize {
        self.element.map_or(1, |element| element.plan().extent())
    }

    /// Returns the `count` elements that start at index `first`.
    #[inline]
    pub fn slice(self, first: usize, count: usize) -> Self {
        Self { base: self.base.wrapping_offset(self.extent().wrapping_mul(first as isize)), count, ..self }
    }
}
