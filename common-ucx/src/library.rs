//! Loads a shared library at run time.

use std::path::Path;
use std::ptr;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::{Error, Result};

pub const UCP: &str = "libucp.so.0";
pub const UCC: &str = "libucc.so.1";
/// `ucc_init_version` warns when the requested version is newer than the library; tandem needs only this one.
pub const MIN_UCC_VERSION: [u32; 2] = [1, 3];

/// Returns the dynamic loader's reason, which `error` keeps in its source.
pub fn describe_error(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// Opens the library with this soname: the copy that the process already uses, or else the one in `directory`,
/// or else the one on the loader's path.
pub fn open(soname: &'static str, directory: Option<&Path>) -> Result<Library> {
    // SAFETY: these are the UCX and UCC libraries, whose initialisers are sound.
    let open = |path: &Path, flags| unsafe { Library::open(Some(path), RTLD_NOW | libc::RTLD_NODELETE | flags) };
    let candidate_path = directory.map(|directory| directory.join(soname)).filter(|path| path.exists());
    open(soname.as_ref(), libc::RTLD_NOLOAD)
        .or_else(|_| open(candidate_path.as_deref().unwrap_or(soname.as_ref()), 0))
        .map_err(|cause| Error::Load { library: soname, cause: describe_error(&cause) })
}

/// # Safety
/// `T` is the type of the symbol, which `library` or one that it links defines.
pub unsafe fn find_symbol<T: Copy>(library: &Library, name: &str) -> Result<T> {
    // SAFETY: the caller guarantees the type, and these libraries are never unloaded.
    let symbol = unsafe { library.get::<T>(name.as_bytes()) };
    let library = if name.starts_with("ucc_") { UCC } else { UCP };
    symbol.map(|symbol| *symbol).map_err(|cause| Error::Load { library, cause: describe_error(&cause) })
}

/// The version of the libucc that [`open`] finds, unless it is too old.
pub fn get_ucc_version(directory: Option<&Path>) -> Result<[u32; 3]> {
    let library = open(UCC, directory)?;
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: the function type matches the declaration in `ucc.h`.
    unsafe {
        let get: unsafe extern "C" fn(*mut u32, *mut u32, *mut u32) = find_symbol(&library, "ucc_get_version")?;
        get(&mut major, &mut minor, &mut release);
    }
    let cause =
        format!("it is UCC {major}.{minor}, and {}.{} or newer is needed", MIN_UCC_VERSION[0], MIN_UCC_VERSION[1]);
    if [major, minor] < MIN_UCC_VERSION {
        Err(Error::Load { library: UCC, cause })
    } else {
        Ok([major, minor, release])
    }
}

/// Returns the text that `print` writes to its `FILE` argument.
pub fn capture_c_output(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut start, mut length) = (ptr::null_mut(), 0);
    // SAFETY: closing the stream leaves `length` bytes at `start`, which the caller of `open_memstream` must free.
    unsafe {
        let stream = libc::open_memstream(&mut start, &mut length);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        let text = String::from_utf8_lossy(std::slice::from_raw_parts(start.cast(), length)).into_owned();
        libc::free(start.cast());
        text
    }
}
