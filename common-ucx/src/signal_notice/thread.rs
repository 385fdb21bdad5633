//! A thread that records a rank's state after SIGTERM or SIGINT, which needs locks and memory that a handler cannot use.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicU32};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::thread::futex;

use super::{FOR_THREAD, set_handlers};

/// After this time, the handler assumes that its own thread has a lock that the signal thread needs.
const READ_TIMEOUT: Duration = Duration::from_millis(25);
/// A launcher sends SIGKILL about a second after SIGTERM, or sooner.
const WRITE_TIMEOUT: Duration = Duration::from_millis(900);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// There is no thread, or it has finished.
const INACTIVE: u32 = 0;
const IDLE: u32 = 1;
const READING: u32 = 2;
/// The handler has returned before the state was read, so the thread sends the signal again.
const DEFERRED: u32 = 3;
const WRITING: u32 = 4;

static STAGE: AtomicU32 = AtomicU32::new(INACTIVE);
static SIGNAL: AtomicI32 = AtomicI32::new(0);
/// A forked child has no such thread.
static PROCESS_ID: AtomicU32 = AtomicU32::new(0);

/// A process has at most one. Dropping it restores the program's signal actions.
pub struct SignalThread(Option<JoinHandle<()>>);

impl SignalThread {
    /// At the first signal, the thread passes its number to `read`, which may take tandem's locks, and passes the result
    /// to `write`, which may not.
    pub fn start<T>(
        read: impl FnOnce(c_int) -> T + Send + 'static,
        write: impl FnOnce(T) + Send + 'static,
    ) -> io::Result<Self> {
        let run = move || {
            while STAGE.load(Acquire) == IDLE {
                _ = futex::wait(&STAGE, futex::Flags::PRIVATE, IDLE, None);
            }
            if STAGE.load(Acquire) != INACTIVE {
                let signal = SIGNAL.load(Acquire);
                let record = read(signal);
                if STAGE.swap(WRITING, AcqRel) == DEFERRED {
                    // SAFETY: `kill` accesses no memory.
                    unsafe { libc::kill(libc::getpid(), signal) };
                }
                write(record);
                STAGE.store(INACTIVE, Release);
            }
        };
        PROCESS_ID.store(std::process::id(), Release);
        STAGE.store(IDLE, Release);
        let handle = with_signals_blocked(|| thread::Builder::new().name("tandem-signal".into()).spawn(run));
        let this = Self(Some(handle.inspect_err(|_| STAGE.store(INACTIVE, Release))?));
        set_handlers(FOR_THREAD, true);
        Ok(this)
    }
}

impl Drop for SignalThread {
    fn drop(&mut self) {
        set_handlers(FOR_THREAD, false);
        leave_idle_stage(INACTIVE);
        _ = self.0.take().map(JoinHandle::join);
    }
}

/// A thread that `call` starts inherits the mask.
pub(crate) fn with_signals_blocked<T>(call: impl FnOnce() -> T) -> T {
    let (mut all, mut saved) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), saved.as_mut_ptr());
        let result = call();
        libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), std::ptr::null_mut());
        result
    }
}

fn leave_idle_stage(next: u32) {
    if STAGE.compare_exchange(IDLE, next, AcqRel, Acquire).is_ok() {
        _ = futex::wake(&STAGE, futex::Flags::PRIVATE, 1);
    }
}

fn wait_during_stage(stage: u32, timeout: Duration) {
    let start = Instant::now();
    while STAGE.load(Acquire) == stage && start.elapsed() < timeout {
        thread::sleep(POLL_INTERVAL);
    }
}

/// The handler's part. Returns false if the thread is going to send the signal again.
pub(super) fn wait_for_record(signal: c_int) -> bool {
    if PROCESS_ID.load(Acquire) != std::process::id() {
        return true;
    }
    SIGNAL.store(signal, Release);
    leave_idle_stage(READING);
    wait_during_stage(READING, READ_TIMEOUT);
    let is_deferred = STAGE.compare_exchange(READING, DEFERRED, AcqRel, Acquire).is_ok();
    if !is_deferred {
        wait_during_stage(WRITING, WRITE_TIMEOUT);
    }
    !is_deferred
}
