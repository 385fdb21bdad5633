//! A process beside mpirun, which prints the [waits](super::wait_files) of the ranks and kills an mpirun that has deadlocked.
//!
//! The PMIx 5.0.8 server may lock a mutex that it has freed, if a rank dies while another is connecting or in a fence.
//! mpirun's main thread then blocks forever, although the job has exited.
//!
//! A launcher is killed only once its ranks have exited and it is writing no output, so no running job is aborted.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};

use super::wait_files::WaitFiles;

/// Short enough that the waits are usually printed before mpirun exits.
const POLL_INTERVAL: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const DEADLOCK_SAMPLE_COUNT: usize = 4;

/// Forks a child that monitors this process, which is about to exec mpirun, and exits with it.
///
/// # Safety
/// This process has one thread.
pub unsafe fn start(mut wait_files: Option<WaitFiles>) {
    let launcher = process::getpid();
    // SAFETY: the caller guarantees that this process has one thread, so the child inherits no locked mutex.
    if unsafe { libc::fork() } != 0 {
        // The child removes the directory.
        return std::mem::forget(wait_files);
    }
    // In a separate process group, the child survives Ctrl-C, which also makes mpirun kill ranks.
    _ = process::setpgid(None, None);
    // SAFETY: `SIG_IGN` installs no handler. `SIGTTOU` would stop this background group when it writes to the terminal.
    unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    // SAFETY: all zeroes is a signal set, which is emptied before use.
    let signals = unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        // A batch system signals every process of the job, but this one has yet to print the waits and remove their files.
        [libc::SIGTERM, libc::SIGINT, libc::SIGPIPE]
            .into_iter()
            .for_each(|signal| _ = libc::sigaddset(&mut signals, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        signals
    };
    if process::set_parent_process_death_signal(Some(Signal::TERM)).is_ok() {
        let mut detector = DeadlockDetector { launcher, identical_samples: Vec::new(), last_sample: Instant::now() };
        while process::getppid() == Some(launcher) {
            // SAFETY: both pointers are to live values.
            unsafe { libc::sigtimedwait(&signals, std::ptr::null_mut(), &POLL_INTERVAL) };
            wait_files.iter_mut().for_each(WaitFiles::print_new_lines);
            detector.poll();
        }
    }
    drop(wait_files);
    // SAFETY: `_exit` has no precondition. It skips the exit handlers inherited from the parent.
    unsafe { libc::_exit(0) }
}

struct DeadlockDetector {
    launcher: Pid,
    identical_samples: Vec<Vec<String>>,
    last_sample: Instant,
}

impl DeadlockDetector {
    fn poll(&mut self) {
        if self.last_sample.elapsed() < SAMPLE_INTERVAL {
            return;
        }
        let sample = sample_blocked_threads(self.launcher);
        self.last_sample = Instant::now();
        self.identical_samples.retain(|earlier| Some(earlier) == sample.as_ref());
        self.identical_samples.extend(sample);
        if self.identical_samples.len() == DEADLOCK_SAMPLE_COUNT {
            _ = std::io::stderr().write_all(b"tandem: mpirun has deadlocked, so it is being killed\n");
            _ = process::kill_process(self.launcher, Signal::KILL);
        }
    }
}

/// Returns the context-switch count of each thread that waits on a futex, if the main thread and at least one other do,
/// all other threads are idle, and no rank is running. A healthy mpirun's threads sleep in `poll` or similar calls.
fn sample_blocked_threads(launcher: Pid) -> Option<Vec<String>> {
    let process = PathBuf::from(format!("/proc/{}", launcher.as_raw_nonzero()));
    let is_waiting_in = |thread: &Path, functions: &[&str]| {
        fs::read_to_string(thread.join("wchan")).is_ok_and(|actual| functions.iter().any(|name| actual.contains(name)))
    };
    if !is_waiting_in(&process, &["futex"]) || has_running_rank(launcher) {
        return None;
    }
    let mut blocked = Vec::new();
    for thread in fs::read_dir(process.join("task")).ok()?.flatten().map(|thread| thread.path()) {
        if is_waiting_in(&thread, &["futex"]) {
            blocked.push(read_status_field(&thread, "voluntary_ctxt_switches:")?);
        } else if !is_waiting_in(&thread, &["poll", "select"]) {
            return None;
        }
    }
    (blocked.len() > 1).then_some(blocked)
}

/// Whether `launcher` has a live child that it started as a rank, or whose environment cannot be read.
fn has_running_rank(launcher: Pid) -> bool {
    let launcher_id = launcher.as_raw_nonzero().to_string();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let is_live_child = |process: &PathBuf| {
        read_status_field(process, "PPid:").is_some_and(|parent| parent == launcher_id)
            && read_status_field(process, "State:").is_some_and(|state| !state.starts_with('Z'))
    };
    processes.filter(is_live_child).any(|child| {
        let Ok(variables) = fs::read(child.join("environ")) else { return true };
        variables.split(|&byte| byte == 0).any(|variable| variable.starts_with(b"PMIX_RANK="))
    })
}

fn read_status_field(process: &Path, name: &str) -> Option<String> {
    let status = fs::read(process.join("status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}
