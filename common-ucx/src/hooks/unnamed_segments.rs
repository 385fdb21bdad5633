//! Creates UCX's POSIX shared-memory files with `O_TMPFILE`, so that a killed rank does not leak them.
//!
//! UCX creates a file, spends milliseconds filling it, and only then unlinks it. A rank that is killed
//! in between, as all are when one fails, would leak megabytes. So the file is created unnamed, and is linked
//! only if UCX closes the file without having unlinked it, which means that peers will open it by name.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Once;

use libc::mode_t;

use crate::library;

const PREFIX: &[u8] = b"/ucx_shm_posix_";

thread_local! {
    /// The segment that UCX is creating on this thread: its descriptor and the path that UCX requested.
    static UNNAMED: RefCell<Option<(c_int, CString)>> = const { RefCell::new(None) };
}

/// Errors are ignored, since UCX works without the hook. libucp must be loaded.
pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    // Each function follows those that it depends on, so a partial failure is harmless.
    let replacements = [
        ("close", close as *const c_void),
        ("shm_unlink", shm_unlink as _),
        ("shm_open", shm_open as _),
        ("unlink", unlink as _),
        ("open", open as _),
    ];
    if super::UNNAMED_SEGMENTS.is_enabled()
        && let Ok(uct) = library::open("libuct.so.0", None)
    {
        // SAFETY: the replacements have the signatures of the originals.
        INSTALLED.call_once(|| _ = unsafe { super::replace_imports(uct, &replacements) });
    }
}

/// Creates an unnamed file for `directory` + `name`, if that is a new segment and `O_TMPFILE` is supported.
fn create_unnamed_file(directory: &[u8], name: &CStr, flags: c_int, mode: mode_t) -> Option<c_int> {
    let path = [directory, (flags & libc::O_EXCL != 0).then_some(name.to_bytes())?].concat();
    let slash = path.iter().rposition(|&byte| byte == b'/').filter(|&index| path[index..].starts_with(PREFIX))?;
    let (directory, path) = (CString::new(&path[..=slash]).ok()?, CString::new(path).ok()?);
    let created = UNNAMED.try_with(|unnamed| {
        // SAFETY: `directory` is NUL-terminated.
        let descriptor =
            unsafe { libc::open(directory.as_ptr(), libc::O_TMPFILE | libc::O_RDWR | libc::O_CLOEXEC, mode) };
        unnamed.replace((descriptor >= 0).then_some((descriptor, path)));
        (descriptor >= 0).then_some(descriptor)
    });
    created.ok()?
}

fn take_if(predicate: impl FnOnce(c_int, &[u8]) -> bool) -> Option<CString> {
    let taken = UNNAMED
        .try_with(|unnamed| unnamed.borrow_mut().take_if(|(descriptor, path)| predicate(*descriptor, path.as_bytes())));
    Some(taken.ok()??.1)
}

fn cancel_link(name: &CStr) -> bool {
    take_if(|_, path| path.ends_with(name.to_bytes())).is_some()
}

unsafe extern "C" fn shm_open(name: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: UCX passes a NUL-terminated string, as the libc function requires.
    unsafe {
        create_unnamed_file(b"/dev/shm", CStr::from_ptr(name), flags, mode)
            .unwrap_or_else(|| libc::shm_open(name, flags, mode))
    }
}

/// Linux passes the optional mode as it does a fixed argument, and ignores it where the caller gave none.
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int {
    // SAFETY: UCX passes a NUL-terminated string, as the libc function requires.
    unsafe {
        create_unnamed_file(b"", CStr::from_ptr(path), flags, mode).unwrap_or_else(|| libc::open(path, flags, mode))
    }
}

unsafe extern "C" fn shm_unlink(name: *const c_char) -> c_int {
    // SAFETY: UCX passes a NUL-terminated string, as the libc function requires.
    unsafe { if cancel_link(CStr::from_ptr(name)) { 0 } else { libc::shm_unlink(name) } }
}

unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    // SAFETY: UCX passes a NUL-terminated string, as the libc function requires.
    unsafe { if cancel_link(CStr::from_ptr(path)) { 0 } else { libc::unlink(path) } }
}

unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    if let Some(path) = take_if(|unnamed, _| unnamed == descriptor) {
        let (source, current_directory) = (format!("/proc/self/fd/{descriptor}\0"), libc::AT_FDCWD);
        // SAFETY: both paths are NUL-terminated.
        unsafe {
            libc::linkat(
                current_directory,
                source.as_ptr().cast(),
                current_directory,
                path.as_ptr(),
                libc::AT_SYMLINK_FOLLOW,
            )
        };
    }
    // SAFETY: UCX owns `descriptor` and is closing it.
    unsafe { libc::close(descriptor) }
}
