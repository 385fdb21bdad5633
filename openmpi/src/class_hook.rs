//! Observes the construction and destruction of Open MPI's objects, for which it has no callback.

use std::ptr;

use crate::abi::{Class, Destructor, Object};
use crate::ompi::ompi;

pub type Callback = unsafe extern "C" fn(*mut Object);

/// Returns the functions of a class's null-terminated array, except `callback`.
///
/// # Safety
/// `array` is the constructor or destructor array of an initialized class.
pub unsafe fn list_functions(array: *const Destructor, callback: Option<Callback>) -> impl Iterator<Item = Destructor> {
    // SAFETY: the iteration stops at the terminator.
    let functions = (0..).map_while(move |index| unsafe { *array.add(index) });
    functions.filter(move |&function| !callback.is_some_and(|excluded| ptr::fn_addr_eq(function, excluded))).map(Some)
}

/// Runs `on_construct` after the constructors of each new object of `class`, and `on_destruct` before its destructors.
/// Open MPI rebuilds the class, without the callbacks, when it is initialized again.
///
/// # Safety
/// `class` is one of Open MPI's classes, and no other thread is in Open MPI.
pub unsafe fn add_callbacks(class: *mut Class, on_construct: Option<Callback>, on_destruct: Option<Callback>) {
    // SAFETY: initializing the class builds both arrays. Open MPI frees those through a list of its own, and the
    // replacements are leaked, since objects may outlive the session.
    unsafe {
        (ompi().opal_class_initialize)(class);
        let constructors = list_functions((*class).constructors, on_construct).chain(on_construct.map(Some));
        let destructors = on_destruct.map(Some).into_iter().chain(list_functions((*class).destructors, on_destruct));
        (*class).constructors = constructors.chain([None]).collect::<Vec<_>>().leak().as_ptr();
        (*class).destructors = destructors.chain([None]).collect::<Vec<_>>().leak().as_ptr();
    }
}
