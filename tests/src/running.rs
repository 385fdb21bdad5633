//! Starts and monitors a job, and checks its outcome.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::job::{Launcher, REPORT_FILE};
use crate::{Job, Report, Transport, acquire_job_lock, select_quick_or_long};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Files in a job's directory.
pub(crate) const RANKS_LOG: &str = "ranks.log";
const LAUNCHER_LOG: &str = "launcher.log";

/// A job that has started. Dropping it terminates the job.
pub struct RunningJob {
    launcher: Child,
    command_line: String,
    deadline: Instant,
    /// `None` for a job on the stock components.
    expected: Option<ExpectedReport>,
    /// The job's working directory, which also contains its output and its report.
    directory: TempDir,
    _job_lock: Option<File>,
}

#[derive(Clone, Copy)]
pub(crate) struct ExpectedReport {
    rank_count: usize,
    transport: Transport,
}

impl ExpectedReport {
    pub(crate) fn from_job(job: &Job) -> Option<Self> {
        (job.launcher != Launcher::Stock).then_some(Self { rank_count: job.rank_count, transport: job.transport })
    }
}

/// A job that has exited.
pub struct Outcome {
    pub status: ExitStatus,
    /// Standard output and standard error together: the ranks', and then the launcher's.
    pub output: String,
    command_line: String,
    expected: Option<ExpectedReport>,
    report: Option<String>,
}

impl Job<'_> {
    /// Starts the job after acquiring the job lock.
    pub fn start(&self) -> RunningJob {
        RunningJob::start(self, true)
    }

    /// Starts the job without the job lock, which the running job `_other` of this test holds.
    pub fn start_concurrently(&self, _other: &RunningJob) -> RunningJob {
        RunningJob::start(self, false)
    }

    /// Runs the job until it exits with any status. A timeout fails the test.
    pub fn run(&self) -> Outcome {
        self.start().wait()
    }

    /// Runs jobs concurrently. Use it for jobs that mostly wait for timeouts.
    pub fn run_concurrently(jobs: &[Self]) -> Vec<Outcome> {
        let yielding_jobs = jobs.iter().map(|job| job.clone().env("OMPI_MCA_mpi_yield_when_idle", 1));
        let running: Vec<_> =
            yielding_jobs.enumerate().map(|(index, job)| RunningJob::start(&job, index == 0)).collect();
        // The first job holds the job lock, so it is dropped last.
        let mut outcomes: Vec<_> = running.into_iter().rev().map(RunningJob::wait).collect();
        outcomes.reverse();
        outcomes
    }

    /// Runs the job, which must succeed and communicate through tandem.
    pub fn run_passing(&self) -> Outcome {
        self.run().assert_passed()
    }

    /// [`Job::run_passing`] on both transports, for each number of ranks.
    pub fn run_passing_on(&self, rank_counts: impl IntoIterator<Item = usize>) -> Vec<Outcome> {
        let jobs = rank_counts
            .into_iter()
            .flat_map(|count| Transport::BOTH.map(|transport| self.clone().rank_count(count).transport(transport)));
        jobs.map(|job| job.run_passing()).collect()
    }

    /// [`Job::run_passing`] on both transports and on 2, 3 and 4 ranks.
    pub fn run_passing_matrix(&self) -> Vec<Outcome> {
        self.run_passing_on(2..=4)
    }
}

impl RunningJob {
    fn start(job: &Job, is_exclusive: bool) -> Self {
        let job_lock = is_exclusive.then(acquire_job_lock);
        let directory = TempDir::new().expect("cannot create the job directory");
        let output = File::create(directory.path().join(LAUNCHER_LOG)).expect("cannot create the launcher log");
        let command_line = format!("{:?}", job.to_command(None));
        let launcher = job
            .to_command(Some(&directory.path().join(RANKS_LOG)))
            .current_dir(&directory)
            .stdin(Stdio::null())
            .stdout(output.try_clone().expect("cannot duplicate the log descriptor"))
            .stderr(output)
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {command_line}: {error}"));
        let expected = ExpectedReport::from_job(job);
        // Many times the duration of any job, so that only a hang reaches it.
        let deadline = Instant::now() + Duration::from_secs(select_quick_or_long(300, 3600));
        Self { launcher, command_line, deadline, expected, directory, _job_lock: job_lock }
    }

    /// Returns the working directory of the ranks.
    pub fn working_directory(&self) -> &Path {
        self.directory.path()
    }

    /// Returns the job's output so far.
    pub fn output(&self) -> String {
        read_output(self.working_directory())
    }

    /// Waits until the job prints a line that starts with `prefix`, and returns the rest of that line.
    pub fn wait_for_line(&mut self, prefix: &str) -> String {
        loop {
            let has_exited = self.poll().is_some();
            let output = self.output();
            if let Some(rest) =
                output.split_inclusive('\n').find_map(|line| line.strip_prefix(prefix)?.strip_suffix('\n'))
            {
                return rest.trim().to_owned();
            }
            assert!(!has_exited, "{} exited without printing {prefix:?}:\n{output}", self.command_line);
        }
    }

    /// Wakes the ranks that wait for the file `resume` to exist.
    pub fn resume(&self) {
        File::create(self.working_directory().join("resume")).expect("cannot create the file `resume`");
    }

    /// Signals the launcher's process group, as a terminal does.
    pub fn send_signal(&self, signal: i32) {
        // SAFETY: `kill` accesses no memory. The launcher is the group's leader and has not been reaped.
        unsafe { libc::kill(-(self.launcher.id() as i32), signal) };
    }

    /// Waits for the job to exit. A timeout fails the test.
    pub fn wait(mut self) -> Outcome {
        let status = loop {
            if let Some(status) = self.poll() {
                break status;
            }
        };
        Outcome::read(self.expected, status, self.command_line.clone(), self.working_directory())
    }

    /// [`Self::wait`], for a job that must exit within `timeout` from now.
    pub fn wait_with_timeout(mut self, timeout: Duration) -> Outcome {
        self.deadline = Instant::now() + timeout;
        self.wait()
    }

    fn poll(&mut self) -> Option<ExitStatus> {
        let status = self.launcher.try_wait().expect("cannot wait for the launcher");
        if status.is_none() {
            assert!(Instant::now() < self.deadline, "{} timed out:\n{}", self.command_line, self.output());
            std::thread::sleep(POLL_INTERVAL);
        }
        status
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        for signal in [libc::SIGTERM, libc::SIGKILL] {
            let deadline = Instant::now() + Duration::from_secs(5);
            if matches!(self.launcher.try_wait(), Ok(None)) {
                self.send_signal(signal);
            }
            while matches!(self.launcher.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }
}

/// Returns what the job in `directory` has printed: the ranks' output, then the launcher's.
pub(crate) fn read_output(directory: &Path) -> String {
    let logs = [RANKS_LOG, LAUNCHER_LOG].map(|log| std::fs::read(directory.join(log)).unwrap_or_default());
    // mpirun terminates its help messages with a NUL.
    String::from_utf8_lossy(&logs.concat()).replace('\0', "")
}

impl Outcome {
    /// Reads the output and the report of a job that has exited from its `directory`.
    pub(crate) fn read(
        expected: Option<ExpectedReport>,
        status: ExitStatus,
        command_line: String,
        directory: &Path,
    ) -> Self {
        let report = std::fs::read_to_string(directory.join(REPORT_FILE)).ok();
        Self { status, output: read_output(directory), command_line, expected, report }
    }

    /// Fails the test if `condition` is false, printing `expectation` and the job's command line and output.
    #[track_caller]
    pub fn assert_that(&self, condition: bool, expectation: &str) {
        assert!(condition, "expected: {expectation}\n{}\n{}\n{}", self.command_line, self.status, self.output);
    }

    /// Checks that the job succeeded, and that every rank communicated through exactly one tandem worker.
    #[track_caller]
    pub fn assert_passed(self) -> Self {
        self.assert_that(self.status.success(), "the job succeeds");
        let Some(expected) = self.expected else { return self };
        let report = self.report();
        let check_report = |condition, expectation| self.assert_that(condition, &format!("{expectation}\n{report:?}"));
        // A job may spawn more ranks.
        check_report(report.ranks.len() >= expected.rank_count, "the report contains every rank");
        for rank in &report.ranks {
            check_report(rank.workers == 1, "a rank has one worker");
            check_report(rank.has_communicated(), "every rank communicates through tandem");
            check_report(
                expected.transport == Transport::Default || rank.messages.shared_memory == 0,
                "no message uses shared memory",
            );
        }
        self
    }

    /// Checks that the job failed and printed each of `expected_texts`.
    #[track_caller]
    pub fn assert_failed_with(self, expected_texts: &[&str]) -> Self {
        self.assert_that(!self.status.success(), "the job fails");
        for text in expected_texts {
            self.assert_that(self.output.contains(text), &format!("the output contains {text:?}"));
        }
        self
    }

    #[track_caller]
    pub fn report(&self) -> Report {
        self.assert_that(self.report.is_some(), "the job writes a report");
        let text = self.report.as_deref().unwrap_or_default();
        serde_json::from_str(text).unwrap_or_else(|error| panic!("invalid report: {error}\n{text}"))
    }

    /// Returns the number that the job printed on a line `NAME NUMBER`.
    #[track_caller]
    pub fn get_measurement(&self, name: &str) -> f64 {
        let value = self.output.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        self.assert_that(value.is_some(), &format!("the output has a line `{name} NUMBER`"));
        value.unwrap_or_default()
    }
}
