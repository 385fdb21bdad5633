//! The one path on which tandem terminates a process after an error that it cannot return.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;
use std::{io, ptr, thread};

/// Bounds the flush, since another thread may never release a stream's lock, as one that is blocked in `fgets`.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    fn ftrylockfile(stream: *mut libc::FILE) -> libc::c_int;
}

/// Prints `tandem: {message}` to stderr, flushes the program's C streams and Rust's stdout, and exits with status 1.
///
/// Exit handlers do not run: they might call MPI, or wait for a lock that the caller holds.
#[cold]
pub fn abort_process(message: impl Display) -> ! {
    let line = format!("tandem: {message}\n");
    // SAFETY: `line` is readable. One `write` takes no lock, and is not interleaved with the lines of other ranks.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
    let timer = thread::Builder::new().spawn(|| {
        thread::sleep(FLUSH_TIMEOUT);
        exit_immediately()
    });
    // SAFETY: libc never frees `stdout`. It is flushed first, because a locked stream stops the flush of all.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            libc::fflush(stdout);
        }
    }
    if timer.is_ok() {
        // SAFETY: a null stream selects all output streams.
        unsafe { libc::fflush(ptr::null_mut()) };
        _ = io::stdout().flush();
    }
    exit_immediately()
}

fn exit_immediately() -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(1) }
}
