//! The handler of SIGTERM and SIGINT. It prints a prepared notice, waits for the [signal thread](crate::SignalThread),
//! and passes the signal on. It is installed only while there is a notice or such a thread.

mod thread;

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

pub use self::thread::SignalThread;
pub(crate) use self::thread::with_signals_blocked;
use crate::wait_table::{Notice, Trigger};

const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGINT];
/// `mpirun` kills all ranks of a node as soon as one has exited, which may be before the others have printed.
const EXIT_DELAY: Duration = Duration::from_millis(400);

/// The two reasons to install a handler. Each has its own, since the program may install one between them that passes
/// the signal on to its predecessor.
const FOR_THREAD: usize = 0;
const FOR_NOTICE: usize = 1;
const HANDLERS: [extern "C" fn(c_int); 2] = [handle_signal::<FOR_THREAD>, handle_signal::<FOR_NOTICE>];

struct PreparedNotice {
    notice: Notice,
    path: Option<CString>,
    /// A forked child inherits the notice.
    process_id: u32,
}

/// Whoever swaps a notice out owns it.
static NOTICE: AtomicPtr<PreparedNotice> = AtomicPtr::new(null_mut());
/// What each handler has replaced for each signal. It may be reading one at any time, so none is freed.
static PROGRAM_ACTIONS: [[AtomicPtr<libc::sigaction>; 2]; 2] = [const { [const { AtomicPtr::new(null_mut()) }; 2] }; 2];
/// Also serializes the runtimes of a process.
static IS_INSTALLED: Mutex<[bool; 2]> = Mutex::new([false; 2]);

/// Replaces the notice, which goes to `path` if there is one. No notice restores the program's signal actions.
pub(crate) fn set_notice(notice: Option<Notice>, path: Option<&Path>) {
    let (path, process_id) = (path.and_then(|path| CString::new(path.as_os_str().as_bytes()).ok()), std::process::id());
    let notice = notice.map(|notice| Box::into_raw(Box::new(PreparedNotice { notice, path, process_id })));
    let previous = NOTICE.swap(notice.unwrap_or_default(), AcqRel);
    // SAFETY: the pointer is from `Box::into_raw`, and the swap has transferred its ownership.
    drop((!previous.is_null()).then(|| unsafe { Box::from_raw(previous) }));
    set_handlers(FOR_NOTICE, notice.is_some());
}

fn set_handlers(reason: usize, is_installing: bool) {
    let mut is_installed = IS_INSTALLED.lock().unwrap();
    if std::mem::replace(&mut is_installed[reason], is_installing) != is_installing {
        for (signal, saved) in SIGNALS.into_iter().zip(&PROGRAM_ACTIONS[reason]) {
            set_handler(signal, HANDLERS[reason] as libc::sighandler_t, saved, is_installing);
        }
    }
}

/// Leaves alone a signal that is ignored, and a handler that the program has installed over this module's.
fn set_handler(signal: c_int, handler: libc::sighandler_t, saved: &AtomicPtr<libc::sigaction>, is_installing: bool) {
    let kept_handlers = [handler, HANDLERS[FOR_THREAD] as libc::sighandler_t, libc::SIG_IGN];
    // SAFETY: all zeroes is a `sigaction`, a saved one is never freed, and the handler is async-signal-safe.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut current);
        if current.sa_sigaction == handler && !is_installing {
            libc::sigaction(signal, saved.load(Acquire), null_mut());
        } else if is_installing && !kept_handlers.contains(&current.sa_sigaction) {
            let get_identity = |action: &libc::sigaction| (action.sa_sigaction, action.sa_flags);
            if saved.load(Acquire).as_ref().map(get_identity) != Some(get_identity(&current)) {
                saved.store(Box::into_raw(Box::new(current)), Release);
            }
            // The default action makes no system call fail.
            let restart = if current.sa_sigaction == libc::SIG_DFL { libc::SA_RESTART } else { 0 };
            (current.sa_sigaction, current.sa_flags) =
                (handler, current.sa_flags & (libc::SA_RESTART | libc::SA_ONSTACK) | restart);
            libc::sigaction(signal, &current, null_mut());
        }
    }
}

/// The program's action gets the signal when this returns, unless the signal thread is going to send it again.
extern "C" fn handle_signal<const REASON: usize>(signal: c_int) {
    // SAFETY: each call is async-signal-safe, the swap transfers the notice, and an action is saved before this handler
    // is installed.
    unsafe {
        let (saved_errno, start) = (*libc::__errno_location(), Instant::now());
        let program_action = PROGRAM_ACTIONS[REASON][usize::from(signal == SIGNALS[1])].load(Acquire);
        let notice =
            NOTICE.swap(null_mut(), AcqRel).as_mut().filter(|prepared| prepared.process_id == std::process::id());
        let has_notice =
            notice.map(|prepared| prepared.notice.print(Trigger::Signal, prepared.path.as_deref())).is_some();
        if thread::wait_for_record(signal) {
            if has_notice && (*program_action).sa_sigaction == libc::SIG_DFL {
                std::thread::sleep(EXIT_DELAY.saturating_sub(start.elapsed()));
            }
            libc::sigaction(signal, program_action, null_mut());
            libc::raise(signal);
        }
        *libc::__errno_location() = saved_errno;
    }
}
