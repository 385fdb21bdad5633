//! Finds Open MPI's symbols in the running process, and checks that it is a supported build.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use tandem_common_ucx::Result;

use crate::abi::{self, Interface, Resolver, SupportedSeries, Symbols};

type IsendrecvReplace = unsafe extern "C" fn(
    *const u8,
    c_int,
    *mut abi::Datatype,
    c_int,
    c_int,
    c_int,
    c_int,
    *mut abi::Communicator,
    *mut *mut abi::Request,
) -> c_int;

pub struct Ompi {
    symbols: Symbols,
    /// `PMPI_Isendrecv_replace`, which Open MPI 4.1 lacks.
    pub isendrecv_replace: Option<IsendrecvReplace>,
    pub interface: Interface,
    pub version: [u32; 3],
    /// The directory of libmpi, which is searched first for UCX and UCC.
    pub library_directory: Option<PathBuf>,
}

// SAFETY: the symbols and the interface are immutable, and each dereference of their pointers has its own safety comment.
unsafe impl Sync for Ompi {}
// SAFETY: the pointers are to functions and statics of libmpi, which are valid on every thread.
unsafe impl Send for Ompi {}

impl std::ops::Deref for Ompi {
    type Target = Symbols;

    #[inline]
    fn deref(&self) -> &Symbols {
        &self.symbols
    }
}

static OMPI: OnceLock<Ompi> = OnceLock::new();

#[inline]
pub fn ompi() -> &'static Ompi {
    OMPI.get().expect("`Ompi::bind` runs when the component is registered")
}

impl Ompi {
    pub fn bind(supported: &[SupportedSeries]) -> Result<&'static Self> {
        if let Some(ompi) = OMPI.get() {
            return Ok(ompi);
        }
        let (resolver, series) = Resolver::open(supported)?;
        let symbols = Symbols::resolve(&resolver)?;
        let interface = (series.bind)(&resolver, &symbols)?;
        let library_directory = get_library_directory(symbols.PMPI_Topo_test as *const c_void);
        // SAFETY: the type is that of `mpi.h`.
        let isendrecv_replace = unsafe { resolver.find_symbol("PMPI_Isendrecv_replace") }.ok();
        Ok(OMPI.get_or_init(|| Self {
            symbols,
            isendrecv_replace,
            interface,
            version: resolver.version,
            library_directory,
        }))
    }

    /// Whether several threads may be in Open MPI at once.
    #[inline]
    pub fn uses_threads(&self) -> bool {
        // SAFETY: the pointer is to a static of Open MPI.
        unsafe { &*self.interface.is_thread_multiple }.load(Relaxed)
    }

    /// Whether a thread that waits in Open MPI expects its condition variable to be signaled.
    #[inline]
    pub fn signals_waiters(&self) -> bool {
        // SAFETY: the pointer is to a static of Open MPI.
        unsafe { &*self.opal_uses_threads }.load(Relaxed)
    }

    pub fn is_oversubscribed(&self) -> bool {
        self.interface.series.is_oversubscribed()
    }

    #[inline]
    pub fn is_predefined(&self, datatype: &abi::Datatype) -> bool {
        self.interface.datatype.is_predefined(datatype)
    }

    /// # Safety
    /// `communicator` is live.
    #[inline]
    pub unsafe fn get_communicator_flags(&self, communicator: *mut abi::Communicator) -> u32 {
        // SAFETY: the caller guarantees the communicator, and the series the offset.
        unsafe { *communicator.byte_add(self.interface.communicator.flags).cast() }
    }

    pub fn process(&self) -> abi::ProcessInfo {
        self.interface.series.get_process_info()
    }

    /// Adds `amount` to a counter of Open MPI and returns the sum. It is atomic only with concurrent threads.
    #[inline]
    pub fn add_to_counter(&self, count: &AtomicI32, amount: i32) -> i32 {
        if self.uses_threads() {
            return count.fetch_add(amount, AcqRel) + amount;
        }
        let sum = count.load(Relaxed) + amount;
        count.store(sum, Relaxed);
        sum
    }
}

fn get_library_directory(code: *const c_void) -> Option<PathBuf> {
    // SAFETY: a zeroed `Dl_info` is valid, and on success `dli_fname` is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let file = (libc::dladdr(code, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?;
        Path::new(OsStr::from_bytes(file.to_bytes())).parent().map(Path::to_owned)
    }
}
