//! Threads, Sessions, dynamic processes, Fortran, and the Open MPI features that are built on tandem.

use tandem_tests::{Job, Transport, check_installed, program, select_quick_or_long, skip_test};

#[test]
fn threads() {
    Job::new("threads").run_passing_on(select_quick_or_long(2..=3, 2..=4));
}

#[test]
fn sessions() {
    Job::new("sessions").args(["local_context_ids_differ_between_ranks"]).run_passing_matrix();
    for case in [
        "deep_and_wide_trees_of_duplicates_match_separately",
        "intercommunicator_from_groups",
        "one_session_outlives_another",
        "session_inside_the_world",
        "session_opens_before_the_world_and_closes_after_it",
    ] {
        Job::new("sessions").args([case]).run_passing_on([3]);
    }
}

#[test]
fn mpi_reinitializes_after_its_last_session() {
    Job::new("sessions").args(["mpi_reinitializes_after_its_last_session"]).env("LINGER", 1).run_passing_on([3]);
}

#[test]
fn spawn_connect_and_accept() {
    Job::new("dynamic").run_passing_on(2..=3);
}

#[test]
fn one_rank() {
    Job::new("messages").args(["every_send_mode_and_call_mode_to_a_peer_and_to_self"]).run_passing_on([1]);
    Job::new("random").run_passing_on([1]);
}

#[test]
fn singleton() {
    Job::new("random").singleton().run_passing();
    Job::new("dynamic").singleton().run_passing();
}

/// Open MPI's own component fails these cases.
#[test]
fn partitioned_calls() {
    Job::new("partitioned").run_passing_on([1, 2, 3]);
}

#[test]
fn one_sided_files_and_fork() {
    // On few ranks, the default `fcoll` component writes each rank's data directly and sends no message.
    Job::new("openmpi_features").env("OMPI_MCA_fcoll", "vulcan").run_passing_matrix();
}

#[test]
fn fortran() {
    if check_installed("gfortran") {
        Job::from_executable(program::build_fortran("fortran")).run_passing_matrix();
    }
}

#[test]
fn more_than_2_gib() {
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap();
    let available_kib = meminfo.split_once("MemAvailable:").and_then(|(_, rest)| rest.split_whitespace().next());
    if available_kib.unwrap().parse::<u64>().unwrap() < 10 << 20 {
        return skip_test("it needs 10 GiB of free memory");
    }
    // Page faults make each of these take seconds, so the quick mode sends only a message over TCP.
    let job = Job::new("large");
    job.run_passing();
    job.args(select_quick_or_long(Some("message_of_more_than_2_gib"), None)).transport(Transport::Tcp).run_passing();
}
