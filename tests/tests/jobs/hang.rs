//! What a job prints when its ranks wait for long.

use std::time::{Duration, Instant};

use tandem_tests::{Cluster, Job, Outcome, RunningJob, Transport};

const WAITS: [&str; 4] = [
    "seconds on MPI_COMM_WORLD for tag 4711 from rank 1; rank 1 has sent tag 4712\n",
    "seconds on communicator 3 for rank 2 to receive tag 5\n",
    "seconds on MPI_COMM_WORLD for tag 5 from any rank; rank 1 has sent tag 5 on communicator 3\n",
    "seconds in MPI_Bcast on MPI_COMM_WORLD for rank 2\n",
];

/// Signals the job, and waits until it has printed `line_count` waits in all, which mpirun may not outlast.
fn interrupt(job: RunningJob, signal: i32, line_count: usize) -> Outcome {
    job.send_signal(signal);
    let deadline = Instant::now() + Duration::from_secs(60);
    while job.output().matches(" waited ").count() < line_count {
        assert!(Instant::now() < deadline, "expected {line_count} waits:\n{}", job.output());
        std::thread::sleep(Duration::from_millis(10));
    }
    job.wait()
}

/// Starts a job that hangs, and returns when it has printed each of `lines` at `wait_warning`, except for the duration.
fn start_until_warned(job: Job, lines: &[(&str, &str)]) -> RunningJob {
    let mut job = job.env("OMPI_MCA_pml_tandem_wait_warning", 4).start();
    for (subject, wait) in lines {
        let rest = job.wait_for_line(&format!("tandem: {subject} waited "));
        assert!(rest.ends_with(&format!(" seconds {wait}")), "expected {subject} waited {wait}:\n{}", job.output());
    }
    job
}

#[test]
fn each_rank_prints_its_wait_at_the_warning_and_at_a_signal() {
    for (transport, signal) in Transport::BOTH.into_iter().zip([libc::SIGINT, libc::SIGTERM]) {
        let job = Job::new("hang").args(["deadlock"]).rank_count(4).transport(transport);
        let mut job = job.env("OMPI_MCA_pml_tandem_wait_warning", 2).start();
        (0..4).for_each(|rank| drop(job.wait_for_line(&format!("tandem: rank {rank} is still waiting"))));
        let outcome = interrupt(job, signal, 8).assert_failed_with(&["the program's handler ran"]);
        for (rank, wait) in WAITS.into_iter().enumerate() {
            let prefix = format!("tandem: rank {rank} has waited ");
            let lines = outcome.output.split_inclusive('\n').filter(|line| line.starts_with(&prefix));
            let matches: Vec<_> = lines.map(|line| line.ends_with(wait)).collect();
            outcome.assert_that(matches == [true; 2], &format!("rank {rank} prints twice: {wait}"));
        }
    }
}

#[test]
fn ranks_in_one_state_share_a_line_and_a_signal_writes_the_report_and_the_profile() {
    const WAIT: &str = "in MPI_Barrier on MPI_COMM_WORLD";
    let directory = tempfile::tempdir().unwrap();
    let page = directory.path().join("profile.html");
    let job = Job::new("hang").args(["one_rank_skips_a_barrier"]).rank_count(6);
    let job = job.env("OMPI_MCA_pml_tandem_profile", page.display());
    let job = start_until_warned(job, &[("ranks 0, 2-5 have", &format!("{WAIT} for rank 1"))]);
    let outcome = interrupt(job, libc::SIGTERM, 2);
    let line_count = outcome.output.matches("tandem: ranks 0, 2-5 have waited").count();
    outcome.assert_that(line_count == 2, "one line at the warning and one at the signal");
    let report = outcome.report();
    assert_eq!((report.signal, report.ranks.len()), (Some(libc::SIGTERM), 6));
    assert_eq!(report.profile["waits"][WAIT]["lowest_ranks"], serde_json::json!([0, 2, 3, 4, 5]));
    assert_eq!(report.profile["operations"]["MPI_Barrier"]["0"]["calls"], 11);
    assert!(std::fs::read_to_string(page).unwrap().contains("On rank 1: computing"));
}

#[test]
fn a_signal_merges_the_records_of_several_hosts() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("hang").args(["deadlock"]).on_cluster(&cluster, &[2, 2]);
    let mut job = job.env("OMPI_MCA_pml_tandem_wait_warning", 2).start();
    (0..4).for_each(|rank| drop(job.wait_for_line(&format!("tandem: rank {rank} is still waiting"))));
    let report = interrupt(job, libc::SIGTERM, 8).report();
    assert_eq!(report.ranks.len(), 4, "{report:?}");
    for (rank, expected) in report.ranks.iter().zip(WAITS) {
        assert_eq!(format!("seconds {}\n", rank.other["waits"][0].as_str().unwrap()), expected);
    }
}

#[test]
fn one_sided_waits_are_described() {
    let waits = [
        ("rank 0 has", "in MPI_Win_start for rank 4 to call MPI_Win_post"),
        ("rank 1 has", "in MPI_Win_wait for its origins to call MPI_Win_complete"),
        ("rank 2 has", "for a window's lock on rank 4"),
    ];
    let mut job = start_until_warned(Job::new("hang").args(["one_sided_deadlock"]).rank_count(5), &waits);
    let fence = job.wait_for_line("tandem: ranks 3-4 have waited ");
    assert!(fence.contains("on a window (MPI_Win_fence or MPI_Win_free)"), "{fence}");
}

#[test]
fn partitioned_waits_are_described() {
    let waits = [
        ("rank 0 has", "on MPI_COMM_WORLD for its own MPI_Pready of partition 2 of tag 7 to rank 1"),
        ("rank 1 has", "on MPI_COMM_WORLD for partition 2 of tag 7 from rank 0"),
        ("rank 2 has", "on MPI_COMM_WORLD for rank 0 to call MPI_Psend_init with tag 7"),
    ];
    start_until_warned(Job::new("hang").args(["partitioned_deadlock"]).rank_count(3), &waits);
}

/// A job with a report has a handler throughout. The program itself checks that tandem installs one.
#[test]
fn signal_action_is_replaced_only_during_a_long_wait() {
    let job = Job::new("hang").args(["signal_action_is_replaced_only_during_a_long_wait"]);
    let outcome = job.wrapper(["env", "-u", "OMPI_MCA_pml_tandem_report"]).run();
    outcome.assert_that(outcome.status.success(), "the job succeeds");
    outcome.assert_that(!outcome.output.contains("has waited"), "no wait is printed");
}
