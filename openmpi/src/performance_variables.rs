//! Exposes the counters through MPI_T, as `pml_tandem_NAME`. Nothing is summed until a tool reads.

use std::ffi::{CString, c_int, c_void};
use std::ptr;

use tandem_common_ucx::ScalarCounter;

use crate::abi::variable::*;
use crate::abi::{Component, ReadVariable, SUCCESS};
use crate::ompi::ompi;
use crate::session::{self, Session};

/// # Safety
/// `value` is valid to write.
unsafe fn store_value(value: *mut u64, read: impl FnOnce(&Session) -> u64) -> c_int {
    // SAFETY: the caller guarantees that `value` is writable.
    unsafe { value.write_unaligned(session::current().map_or(0, read)) };
    SUCCESS
}

/// A callback could identify its variable only through Open MPI's internal layout, so each has its own function.
unsafe extern "C" fn read_counter<const INDEX: usize>(_: *const c_void, value: *mut u64, _: *mut c_void) -> c_int {
    // SAFETY: Open MPI passes storage for the registered type, `unsigned long long`.
    unsafe { store_value(value, |session| (ScalarCounter::ALL[INDEX].read)(&session.common_module.counters())) }
}

unsafe extern "C" fn read_collectives<const BYTES: bool>(_: *const c_void, value: *mut u64, _: *mut c_void) -> c_int {
    let sum = |session: &Session| {
        session.coll.list_path_counts().iter().map(|path| if BYTES { path.bytes } else { path.calls }).sum()
    };
    // SAFETY: Open MPI passes storage for the registered type, `unsigned long long`.
    unsafe { store_value(value, sum) }
}

macro_rules! readers {
    ($($index:literal)*) => { [$(read_counter::<$index>),*] };
}

pub fn register(component: &Component) {
    let readers: [ReadVariable; ScalarCounter::ALL.len()] =
        readers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22);
    for (total, read) in ScalarCounter::ALL.iter().zip(readers) {
        register_variable(
            component,
            total.name,
            total.help,
            if total.cumulative { CLASS_COUNTER } else { CLASS_LEVEL },
            read,
        );
    }
    register_variable(
        component,
        "collective_calls",
        "Collective calls on all paths",
        CLASS_COUNTER,
        read_collectives::<false>,
    );
    register_variable(
        component,
        "collective_bytes",
        "Bytes in collective calls on all paths",
        CLASS_COUNTER,
        read_collectives::<true>,
    );
}

fn register_variable(component: &Component, name: &str, help: &str, class: c_int, read: ReadVariable) {
    let [name, help] = [name, help].map(|text| CString::new(text).expect("names and help texts contain no NUL"));
    // SAFETY: Open MPI copies the strings, and a read-only variable needs no other callback.
    unsafe {
        (ompi().mca_base_component_pvar_register)(
            component,
            name.as_ptr(),
            help.as_ptr(),
            LEVEL_TUNER_BASIC,
            class,
            TYPE_UNSIGNED_LONG_LONG,
            ptr::null_mut(),
            BIND_NO_OBJECT,
            READONLY_AND_CONTINUOUS,
            read,
            ptr::null(),
            ptr::null(),
            ptr::null_mut(),
        )
    };
}
