//! The function that a wrapper has replaced, and the macro that defines wrappers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU8};

use tandem_report::profile::{Operation, OperationIndex, Recorder};

use crate::abi::FunctionPointer;

/// Written only while Open MPI starts up.
pub struct Wrapper {
    original: AtomicPtr<()>,
    operation: AtomicU8,
}

impl Wrapper {
    pub const fn new() -> Self {
        Self { original: AtomicPtr::new(std::ptr::null_mut()), operation: AtomicU8::new(0) }
    }

    #[inline(always)]
    pub fn original(&self) -> *const () {
        self.original.load(Relaxed)
    }

    #[inline(always)]
    pub fn operation(&self) -> OperationIndex {
        self.operation.load(Relaxed)
    }

    /// Replaces `entry` with `function`, unless an earlier session has.
    pub fn install(&self, recorder: &Recorder, entry: &mut FunctionPointer, function: *const (), operation: Operation) {
        if self.original().is_null() {
            self.operation.store(recorder.add_operation(operation), Relaxed);
        }
        if entry.0 != function {
            self.original.store(std::mem::replace(&mut entry.0, function).cast_mut(), Relaxed);
        }
    }
}

/// Replaces `$entry` with a function that returns `$body`, in which `$wrapper` is its [`Wrapper`] and `$forward` calls
/// the original. The arguments may use `T`, a type of the caller.
macro_rules! wrap {
    (
        $entry:expr, $name:expr, $is_synchronizing:expr,
        $(<$generic:ident>)? ($($argument:ident: $type:ty),*)
        |$wrapper:ident, $forward:ident| $body:expr
    ) => {{
        static WRAPPER: super::wrapper::Wrapper = super::wrapper::Wrapper::new();

        unsafe extern "C" fn call$(<$generic: crate::abi::CallTypes>)?($($argument: $type),*) -> std::ffi::c_int {
            // SAFETY: the original has this signature, and Open MPI passes valid handles, buffers and output pointers.
            unsafe {
                let original = std::mem::transmute::<*const (), unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(
                    WRAPPER.original(),
                );
                let ($wrapper, $forward) = (&WRAPPER, || original($($argument),*));
                $body
            }
        }

        let operation = tandem_report::profile::Operation { name: $name.into(), is_synchronizing: $is_synchronizing };
        WRAPPER.install(&super::call::get_profiler().recorder, &mut $entry, call$(::<$generic>)? as _, operation)
    }};
}

pub(super) use wrap;
