//! `abort_process`, in a child process that runs this executable again.

use std::ffi::CString;
use std::process::Command;
use std::{env, fs, thread};

use tandem_common_ucx::abort::abort_process;

const LOG_PATH_VARIABLE: &str = "ABORT_TEST_LOG";

unsafe extern "C" {
    fn flockfile(stream: *mut libc::FILE);
}

extern "C" fn print_from_exit_handler() {
    eprintln!("exit handler");
}

/// Buffers text in stdout and in the file `log_path`, and aborts while another thread holds the lock of a third stream.
fn abort_with_buffered_output(log_path: String) -> ! {
    let (locked_sender, locked_receiver) = std::sync::mpsc::channel();
    thread::spawn(move || {
        // SAFETY: `tmpfile` returns an open stream. The byte makes the flush need its lock.
        unsafe {
            let stream = libc::tmpfile();
            libc::fputc(0, stream);
            flockfile(stream);
        }
        locked_sender.send(()).unwrap();
        loop {
            thread::park();
        }
    });
    locked_receiver.recv().unwrap();
    // SAFETY: the strings are NUL-terminated, and the test's directory is writable.
    unsafe {
        libc::atexit(print_from_exit_handler);
        libc::printf(c"buffered in stdout".as_ptr());
        libc::fputs(
            c"buffered in a file".as_ptr(),
            libc::fopen(CString::new(log_path).unwrap().as_ptr(), c"w".as_ptr()),
        );
    }
    abort_process(format_args!("error {}", 7))
}

#[test]
fn abort_flushes_output_and_skips_exit_handlers_despite_a_locked_stream() {
    if let Ok(log_path) = env::var(LOG_PATH_VARIABLE) {
        abort_with_buffered_output(log_path);
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .arg("--no-capture")
        .env(LOG_PATH_VARIABLE, log.path())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "tandem: error 7\n");
    assert!(output.stdout.ends_with(b"buffered in stdout"), "{output:?}");
    assert_eq!(fs::read_to_string(log.path()).unwrap(), "buffered in a file");
}
