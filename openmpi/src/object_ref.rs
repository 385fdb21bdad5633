//! Reference-counted pointers to Open MPI's objects (`OBJ_RETAIN` and `OBJ_RELEASE`).

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::Object;
use crate::ompi::ompi;

pub struct ObjectRef<T>(*mut T);

// SAFETY: the reference count is updated atomically whenever Open MPI uses threads.
unsafe impl<T> Send for ObjectRef<T> {}
// SAFETY: a shared `ObjectRef` only returns its pointer.
unsafe impl<T> Sync for ObjectRef<T> {}

/// Set when Open MPI has destroyed its objects, regardless of their reference counts.
pub static OBJECTS_DESTROYED: AtomicBool = AtomicBool::new(false);

impl<T> ObjectRef<T> {
    /// # Safety
    /// `object` is live and starts with an [`Object`].
    #[inline]
    pub unsafe fn new(object: *mut T) -> Self {
        // SAFETY: the caller guarantees that `object` is live and starts with an `Object`.
        ompi().add_to_counter(unsafe { &(*object.cast::<Object>()).references }, 1);
        Self(object)
    }

    /// # Safety
    /// The caller owns one reference to `object`, and transfers it to the result.
    #[inline]
    pub unsafe fn from_raw(object: *mut T) -> Self {
        Self(object)
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.0
    }
}

impl<T> Drop for ObjectRef<T> {
    #[inline]
    fn drop(&mut self) {
        let object = self.0.cast::<Object>();
        // SAFETY: this reference keeps the object alive, and the object is destroyed only if it was the last.
        unsafe {
            if !OBJECTS_DESTROYED.load(Relaxed) && ompi().add_to_counter(&(*object).references, -1) == 0 {
                destroy(object);
            }
        }
    }
}

/// # Safety
/// Open MPI allocated `object`, and nothing refers to it.
#[cold]
pub unsafe fn destroy(object: *mut Object) {
    // SAFETY: the destructor array of a class is null-terminated.
    unsafe {
        let mut next = (*(*object).class).destructors;
        while let Some(destructor) = *next {
            destructor(object);
            next = next.add(1);
        }
        libc::free(object.cast());
    }
}
