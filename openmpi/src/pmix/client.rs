//! PMIx's own client API, for the series that link it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use tandem_common_ucx::{Error, Result, Scope};

use super::{copy_value, encode_scope};
use crate::abi::{Pmix, ProcessName, SUCCESS, ValueKind, define_symbols};

const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[repr(C)]
pub struct PmixProcess {
    namespace: [c_char; 256],
    rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
pub struct PmixValue {
    kind: u16,
    /// For a byte object, its address and length.
    data: [usize; 3],
}

type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

define_symbols! {
    pub struct PmixClient;
    fn opal_pmix_convert_jobid(*mut c_char, u32) -> c_int;
    fn PMIx_Put(u8, *const c_char, *mut PmixValue) -> c_int;
    fn PMIx_Init(*mut PmixProcess, *const c_void, usize) -> c_int;
    fn PMIx_Finalize(*const c_void, usize) -> c_int;
    fn PMIx_Commit() -> c_int;
    fn PMIx_Get(*const PmixProcess, *const c_char, *const c_void, usize, *mut *mut PmixValue) -> c_int;
    fn PMIx_Value_destruct(*mut PmixValue);
    fn PMIx_Error_string(c_int) -> *const c_char;
    fn PMIx_Fence_nb(
        *const PmixProcess, usize, *const c_void, usize, unsafe extern "C" fn(c_int, *mut c_void), *mut c_void
    ) -> c_int;
}

impl PmixClient {
    fn check_status(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: PMIx returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.PMIx_Error_string)(status)) };
        Err(Error::Native { call, status: text.to_string_lossy().into() })
    }
}

impl Pmix for PmixClient {
    fn put(&self, key: &CStr, scope: Option<Scope>, bytes: &[u8]) -> Result<()> {
        let mut value = PmixValue { kind: BYTE_OBJECT, data: [bytes.as_ptr().expose_provenance(), bytes.len(), 0] };
        // SAFETY: PMIx copies the bytes.
        self.check_status("PMIx_Put", unsafe { (self.PMIx_Put)(encode_scope(scope), key.as_ptr(), &mut value) })
    }

    fn get(&self, name: ProcessName, key: &CStr, kind: ValueKind) -> Result<Vec<u8>> {
        let mut process = PmixProcess { namespace: [0; 256], rank: name.rank };
        let mut value = ptr::null_mut();
        // SAFETY: the namespace buffer fits any name, and on success the caller owns the value.
        unsafe {
            (self.opal_pmix_convert_jobid)(process.namespace.as_mut_ptr(), name.job);
            self.check_status("PMIx_Get", (self.PMIx_Get)(&process, key.as_ptr(), ptr::null(), 0, &mut value))?;
            let PmixValue { kind: actual_kind, data: [first, second, _] } = *value;
            let result = copy_value(key, kind, BYTE_OBJECT, (actual_kind, first, (first, second)));
            (self.PMIx_Value_destruct)(value);
            libc::free(value.cast());
            result
        }
    }

    fn commit(&self) -> Result<()> {
        // SAFETY: `PMIx_Commit` takes no arguments, and PMIx is initialized.
        self.check_status("PMIx_Commit", unsafe { (self.PMIx_Commit)() })
    }

    fn fence(&self, wait: &mut dyn FnMut(&dyn Fn() -> bool)) {
        unsafe extern "C" fn on_complete(_: c_int, done: *mut c_void) {
            // SAFETY: `fence` waits for this store.
            unsafe { &*done.cast::<AtomicBool>() }.store(true, Release);
        }
        let done = AtomicBool::new(false);
        let argument = ptr::from_ref(&done).cast_mut().cast();
        // SAFETY: an empty process list means the whole job, and `done` outlives the callback.
        if unsafe { (self.PMIx_Fence_nb)(ptr::null(), 0, ptr::null(), 0, on_complete, argument) } == SUCCESS {
            wait(&|| done.load(Acquire));
        }
    }

    /// The server of PMIx 5.0.8 marks a rank as finalized only after it has replied. If the rank disconnects first, the
    /// server counts it as dead, and later fences complete without it. A program that starts another session then hangs.
    fn keep_connection_until_exit(&self) {
        static CONNECTION: OnceLock<(u32, Finalize)> = OnceLock::new();
        extern "C" fn disconnect() {
            // A forked child inherits the exit handler, but not PMIx's thread.
            if let Some((_, finalize)) = CONNECTION.get().filter(|(process_id, _)| *process_id == std::process::id()) {
                // SAFETY: this releases the reference that was acquired below. The arguments are optional.
                unsafe { finalize(ptr::null(), 0) };
            }
        }
        // SAFETY: PMIx is initialized, so the call only counts a reference. Open MPI releases one whenever it finalizes,
        // and acquires none when it finds PMIx initialized.
        if unsafe { (self.PMIx_Init)(ptr::null_mut(), ptr::null(), 0) } == SUCCESS {
            CONNECTION.get_or_init(|| {
                // SAFETY: the library is never unloaded.
                unsafe { libc::atexit(disconnect) };
                (std::process::id(), self.PMIx_Finalize)
            });
        }
    }
}
