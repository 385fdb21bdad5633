//! Runs real MPI jobs through `tandem run` and checks that tandem handled their communication.
//!
//! ```no_run
//! use tandem_tests::{Job, Transport};
//!
//! let job = Job::new("messages").rank_count(3).transport(Transport::Tcp).run_passing();
//! assert!(job.report().ranks.iter().all(|rank| rank.messages.ucp > 0));
//! ```
//!
//! Every function here panics on failure, with the job's output in the message.

mod guest;
mod hosts;
mod job;
pub mod program;
mod report;
mod running;

use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::sync::LazyLock;

pub use guest::Guest;
pub use hosts::{Cluster, Host};
pub use job::{Job, Transport};
pub use report::{Collective, Messages, Rank, Report};
pub use running::{Outcome, RunningJob};

/// The prefix of the Open MPI that jobs run on, installed on first use if `PATH` has none with the required files.
pub static OPEN_MPI: LazyLock<PathBuf> = LazyLock::new(|| {
    // A distribution's package may install its headers elsewhere or lack UCC.
    let files = ["include/mpi.h", "include/ucp/api/ucp.h", "lib/libmpi.so", "lib/libucc.so.1"];
    let find_prefix =
        || tandem::openmpi::find_or_install_with(&files).expect("cannot find or install Open MPI").prefix().to_owned();
    std::env::var_os("TANDEM_TEST_OPENMPI").map_or_else(find_prefix, PathBuf::from)
});

/// Whether [`OPEN_MPI`] is of the 4.1 series, whose launcher has other parameters.
pub fn is_openmpi_4() -> bool {
    let header = std::fs::read_to_string(OPEN_MPI.join("include/mpi.h")).expect("cannot read Open MPI's mpi.h");
    header.contains("#define OMPI_MAJOR_VERSION 4")
}

/// A command prefix that makes a program fail on any memory error, except the known ones of tandem's dependencies.
pub const VALGRIND: [&str; 6] = [
    "valgrind",
    "--quiet",
    "--error-exitcode=9",
    "--num-callers=30",
    "--fair-sched=yes",
    concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/valgrind.supp"),
];

/// Returns the path of this build's `tandem` command. Available only in the integration tests of this package.
pub fn get_tandem_path() -> PathBuf {
    std::env::var_os("CARGO_BIN_EXE_tandem-under-test")
        .expect("CARGO_BIN_EXE_tandem-under-test is not set; run this test with cargo")
        .into()
}

/// Returns `PATH` with the tests' Open MPI first.
fn get_search_path() -> OsString {
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let directories = [OPEN_MPI.join("bin")].into_iter().chain(std::env::split_paths(&inherited));
    std::env::join_paths(directories).expect("Open MPI's prefix contains a colon")
}

/// Returns the directory for the tests' build outputs, which persists between runs.
pub fn get_output_directory() -> PathBuf {
    env!("OUT_DIR").into()
}

/// Acquires the lock that serializes jobs across test threads and processes. Dropping the file releases it.
///
/// Ranks busy-poll, so concurrent jobs slow each other. Ranks that are threads of a test also modify the process
/// environment, which other tests read.
pub fn acquire_job_lock() -> File {
    let lock = File::create(get_output_directory().join("job.lock")).expect("cannot create the job lock file");
    lock.lock().expect("cannot acquire the job lock");
    lock
}

/// Returns `long` when `TANDEM_TEST_LONG` is set to anything but 0, and `quick` otherwise.
pub fn select_quick_or_long<T>(quick: T, long: T) -> T {
    match std::env::var("TANDEM_TEST_LONG").as_deref() {
        Err(_) | Ok("" | "0") => quick,
        Ok(_) => long,
    }
}

/// Reports that the current test is skipped because a prerequisite is missing. Fails the test if `CI` is set.
#[track_caller]
pub fn skip_test(reason: &str) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "a test cannot be skipped when the variable CI is set: {reason}");
    // Unlike `eprintln!`, a direct write bypasses the capture that hides a passing test's output.
    let thread = std::thread::current();
    writeln!(std::io::stderr(), "skipped {}: {reason}", thread.name().unwrap_or("a test"))
        .expect("cannot write to stderr");
}

/// Returns whether `tool` is on `PATH`. If it is not, calls [`skip_test`].
#[track_caller]
pub fn check_installed(tool: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).any(|directory| directory.join(tool).is_file());
    if !found {
        skip_test(&format!("{tool} is not installed"));
    }
    found
}
