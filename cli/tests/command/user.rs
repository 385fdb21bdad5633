//! A test user with a temporary home directory and cache, and assertions on commands.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Instant;

use tandem::openmpi::{self, OpenMpi};
use tempfile::TempDir;

pub const TANDEM: &str = env!("CARGO_BIN_EXE_tandem");
/// Never a distribution's package, which shares its prefix with other programs and may lack the headers.
pub static OPENMPI: LazyLock<OpenMpi> =
    LazyLock::new(|| openmpi::find_or_install_with(&["include/mpi.h", "lib/libmpi.so"]).expect("an Open MPI"));
/// Much longer than any command takes, so that only a hang reaches it.
const TIMEOUT_SECONDS: u64 = 300;

pub struct User {
    home: TempDir,
}

pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl User {
    pub fn new() -> Self {
        Self { home: tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap() }
    }

    /// Also compiles `probe.c`, and writes the wrapper script `logged` for [`Self::assert_job_aborts`].
    pub fn with_probe() -> Self {
        let user = Self::new();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/probe.c");
        user.command("mpicc").env("OMPI_CC", "cc").args([source, "-o", "probe"]).assert_success();
        user.write_script("logged", r#"exec "$@" >>ranks.log 2>&1"#);
        user
    }

    pub fn query_info(&self) -> serde_json::Value {
        serde_json::from_str(&self.tandem("info --json").assert_success().stdout).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// A command for `program`, with Open MPI on `PATH` after the user's `bin`. Its traffic stays on this host.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let (user_bin, openmpi_bin) = (self.path("bin"), OPENMPI.prefix().join("bin"));
        let mut command = Command::new("/usr/bin/timeout");
        command.args(["--kill-after=5", &TIMEOUT_SECONDS.to_string()]).arg(program.as_ref());
        command.current_dir(self.home.path()).env_clear().stdin(Stdio::null());
        command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
        command
            .env("HOME", self.home.path())
            .env("PATH", format!("{}:{}:/usr/bin:/bin", user_bin.display(), openmpi_bin.display()));
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_mtl", "^ofi"),
            ("UCX_NET_DEVICES", "lo"),
        ]);
        command
    }

    /// A `tandem` command with whitespace-separated `arguments`.
    pub fn tandem(&self, arguments: &str) -> Command {
        let mut command = self.command(TANDEM);
        command.args(arguments.split_whitespace());
        command
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// Writes a shell script. A child process creates it, because a file that is open for writing in this process, or
    /// in another thread's forked child, fails to execute with `ETXTBSY`.
    pub fn write_script(&self, name: &str, body: &str) {
        self.write("script", &format!("#!/bin/sh\n{body}\n"));
        self.command("install").args(["-D", "script", name]).assert_success();
    }

    /// Runs a job whose ranks start as `./logged PROGRAM` and abort in `MPI_Init`, and returns their output. mpirun may
    /// then crash or deadlock (docs/limits.md), so any nonzero status is accepted.
    #[track_caller]
    pub fn assert_job_aborts(&self, command: &mut Command, phrases: &[&str]) -> String {
        self.write("ranks.log", "");
        let output = command.run_to_completion();
        let rank_output = fs::read_to_string(self.path("ranks.log")).unwrap();
        assert_ne!(output.code, Some(0), "{rank_output}");
        assert_contains_all(&format!("{rank_output}{}", output.stderr), phrases);
        rank_output
    }

    pub fn read_json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }
}

pub trait CommandAssertions {
    fn run_to_completion(&mut self) -> CommandOutput;

    #[track_caller]
    fn assert_success(&mut self) -> CommandOutput {
        let output = self.run_to_completion();
        assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
        output
    }

    /// Asserts an error status and that stderr contains each of `phrases`.
    #[track_caller]
    fn assert_failure(&mut self, phrases: &[&str]) -> CommandOutput {
        let output = self.run_to_completion();
        assert!(matches!(output.code, Some(1 | 2)), "{:?}: {}{}", output.code, output.stdout, output.stderr);
        assert_contains_all(&output.stderr, phrases);
        output
    }
}

impl CommandAssertions for Command {
    fn run_to_completion(&mut self) -> CommandOutput {
        let start = Instant::now();
        let output = self.output().unwrap();
        assert!(start.elapsed().as_secs() < TIMEOUT_SECONDS, "{self:?} timed out: {output:?}");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        CommandOutput { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

/// Reports that a prerequisite of the calling test is missing. In CI, that is a failure.
#[track_caller]
pub fn skip_test(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "a prerequisite is missing in CI: {reason}");
    // The test harness captures `eprintln!`, but not direct writes.
    let message = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("test"));
    std::io::stderr().write_all(message.as_bytes()).unwrap();
}

#[track_caller]
pub fn assert_contains_all(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "expected {phrase:?} in:\n{text}");
    }
}

#[track_caller]
pub fn assert_contains_once(text: &str, phrase: &str) {
    assert_eq!(text.matches(phrase).count(), 1, "expected {phrase:?} exactly once in:\n{text}");
}
