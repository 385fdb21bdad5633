//! Jobs that are killed or run out of a resource. They may fail, but must not hang, crash or leak a segment.

use std::time::{Duration, Instant};

use tandem_tests::{Host, Job, Outcome, RunningJob, Transport, program};

fn create_job<'a>(name: &str) -> Job<'a> {
    Job::new("faults").args([name]).rank_count(3)
}

/// Injects a fault, and checks that the job fails in time and leaks no shared-memory segment.
///
/// The job runs on a separate host, so any segment there is the job's. `inject_fault` receives the rest of the job's
/// "ready" line.
fn check_clean_failure(job: Job, inject_fault: impl Fn(&RunningJob, &str)) -> Outcome {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let host = Host::new("isolated");
    let mut running = host.as_ref().map_or_else(|| job.start(), |host| job.clone().on_host(host).start());
    let ready_text = running.wait_for_line("ready");
    inject_fault(&running, &ready_text);
    let fault_time = Instant::now();
    let outcome = running.wait_with_timeout(TIMEOUT).assert_failed_with(&[]);
    // An mpirun that crashes or deadlocks leaks the segments of `btl/sm`, and exits before its ranks.
    let is_leak = |segment: &str| outcome.status.code().is_some() || !segment.starts_with("sm_segment.");
    while let Some(segments) = host.as_ref().map(Host::list_segments).filter(|segments| segments.lines().any(is_leak)) {
        outcome.assert_that(fault_time.elapsed() < TIMEOUT, &format!("no segment is leaked, but found:\n{segments}"));
    }
    outcome
}

#[test]
fn rank_killed_in_a_message_or_a_collective() {
    for name in ["endless_messages", "endless_collectives"] {
        for transport in Transport::BOTH {
            check_clean_failure(create_job(name).transport(transport), |_, pid| {
                // SAFETY: `kill` accesses no memory. The process is a rank of this job, which never exits by itself.
                unsafe { libc::kill(pid.parse().expect("a process id"), libc::SIGKILL) };
            });
        }
    }
}

#[test]
fn rank_killed_during_start_up() {
    for milliseconds in [0, 40, 120, 300] {
        // Open MPI's own segments are briefly linked in the file system before they are registered for cleanup.
        let job = create_job("endless_collectives").env("OMPI_MCA_btl", "self").env("OMPI_MCA_shmem", "mmap");
        check_clean_failure(job.env("DIE_AFTER_MS", milliseconds), |_, _| ());
    }
}

#[test]
fn deadlocked_launcher_is_killed() {
    let mut job = create_job("abort_while_others_wait")
        .env("LD_PRELOAD", program::build_preload_library("deadlock").display())
        .start();
    job.wait_for_line("ready");
    job.wait_with_timeout(Duration::from_secs(30)).assert_failed_with(&["mpirun has deadlocked"]);
}

#[test]
fn blocked_launcher_is_not_killed_while_a_rank_runs() {
    let job = Job::from_executable("sh").args(["-c", "echo ready; exec sleep 60"]).rank_count(1);
    let mut job = job.env("LD_PRELOAD", program::build_preload_library("launcher_pause").display()).start();
    job.wait_for_line("ready");
    job.send_signal(libc::SIGWINCH);
    job.wait_for_line("resumed");
    assert!(!job.output().contains("deadlocked"), "{}", job.output());
}

/// Runs `command` in the shell that then executes the program as `rank`.
fn create_job_with_prelude<'a>(rank: usize, command: &str) -> Job<'a> {
    let script = format!(r#"if [ "$PMIX_RANK" = {rank} ]; then {command}; fi; exec "$0" "$@""#);
    create_job("default_workload").wrapper(["sh", "-c", &script])
}

#[test]
fn invalid_setting_on_one_rank_aborts_the_job() {
    let (jobs, causes): (Vec<_>, Vec<_>) = [
        (0, "interfce=lo", "rank 0 on"),
        (2, "link_timeout=soon", "`soon`"),
        (1, "algorithms=bcast=pigeon", "pigeon"),
        (1, "ucx=RNDV_THRESH=high", "`high`"),
    ]
    .into_iter()
    .map(|(rank, setting, cause)| {
        (
            create_job_with_prelude(rank, &format!("export OMPI_MCA_pml_tandem_{setting}")).transport(Transport::Tcp),
            cause,
        )
    })
    .unzip();
    for (job, cause) in Job::run_concurrently(&jobs).into_iter().zip(causes) {
        job.assert_failed_with(&[cause]);
    }
}

/// Killing a rank that is connecting to it may deadlock the launcher.
#[test]
fn invalid_setting_aborts_the_job_only_after_every_rank_has_started() {
    let job = create_job_with_prelude(2, "sleep 1; echo started late").env("OMPI_MCA_pml_tandem_interfce", "lo");
    job.run().assert_failed_with(&["started late", "no setting `interfce`"]);
}

#[test]
fn segments_are_never_linked_in_a_directory() {
    let Some(host) = Host::new("isolated") else { return };
    let other_directory = tempfile::tempdir().expect("a temporary directory");
    for directory in ["/dev/shm", other_directory.path().to_str().expect("a UTF-8 path")] {
        // The directory's modification time changes whenever an entry is created or removed.
        let get_modification_time = || host.run_shell(&format!("stat --format=%y {directory}"));
        let before = get_modification_time();
        // Open MPI would otherwise create a POSIX segment of its own.
        let job = create_job_without_btl_sm("segment_after_start_up", &host).env("OMPI_MCA_shmem", "mmap");
        let job = job.env("UCX_POSIX_DIR", directory).env("UCX_TLS", "posix,self");
        let outcome = job.env("OMPI_MCA_pml_tandem_algorithms", "bcast=ucc").run_passing();
        outcome.assert_that(get_modification_time() == before, "no segment is ever linked in the directory");
    }
}

#[test]
fn shared_memory_works_without_proc_links() {
    let outcome = create_job("default_workload").env("UCX_POSIX_USE_PROC_LINK", "n").run_passing();
    let uses_shared_memory = outcome.report().ranks.iter().all(|rank| rank.messages.shared_memory > 0);
    outcome.assert_that(uses_shared_memory, "messages go through shared memory");
}

#[test]
fn sigint_terminates_the_job() {
    check_clean_failure(create_job("endless_collectives"), |job, _| job.send_signal(libc::SIGINT));
}

#[test]
fn mpi_abort_sets_the_exit_code() {
    let job = check_clean_failure(create_job("abort_while_others_wait"), |_, _| ());
    job.assert_that(job.status.code() == Some(42), "the job exits with the code passed to MPI_Abort");
}

/// Disables Open MPI's `btl/sm`, which itself fails when shared memory is limited.
fn create_job_without_btl_sm<'a>(name: &str, host: &'a Host) -> Job<'a> {
    create_job(name).on_host(host).env("OMPI_MCA_btl", "self")
}

const DISABLE_SYSTEM_V: &str = "echo 0 > /proc/sys/kernel/shmmni";

#[test]
fn small_or_forbidden_shared_memory() {
    for (rank_count, mount_options, system_v_command) in
        [(16, "size=64m", ""), (3, "size=3m", ""), (3, "size=4k", ""), (3, "ro", ""), (3, "ro", DISABLE_SYSTEM_V)]
    {
        let Some(host) = Host::new("container") else { return };
        host.run_shell(&format!("mount -t tmpfs -o {mount_options} tmpfs /dev/shm; {system_v_command}"));
        create_job_without_btl_sm("default_workload", &host).rank_count(rank_count).run_passing();
    }
}

#[test]
fn shared_memory_that_fills_up_during_the_job() {
    let Some(host) = Host::new("container") else { return };
    host.run_shell("mount -o remount,size=64m /dev/shm");
    let mut job = create_job_without_btl_sm("pause_midway", &host).start();
    job.wait_for_line("ready");
    host.run_shell(&format!("! cat /dev/zero > /dev/shm/filler; {DISABLE_SYSTEM_V}"));
    job.resume();
    job.wait().assert_passed();
}

#[test]
fn other_users_cannot_read_the_payload() {
    // Inspecting a mapping requires the same privilege as creating a host.
    if let Some(host) = Host::new("isolated") {
        create_job("payload_is_private").on_host(&host).run_passing();
    }
}

#[test]
fn two_concurrent_jobs_with_an_empty_cache() {
    let cache = tempfile::tempdir().expect("a temporary directory");
    let job = create_job("pause_midway").rank_count(2).env("TANDEM_CACHE", cache.path().display());
    let mut first = job.start();
    let mut second = job.start_concurrently(&first);
    for job in [&mut first, &mut second] {
        job.wait_for_line("ready");
    }
    first.resume();
    second.resume();
    second.wait().assert_passed();
    first.wait().assert_passed();
}

/// Checks that the job either passes, or fails with one of `causes` in its output and without a crash.
fn check_passes_or_names_cause(job: Outcome, causes: &[&str]) {
    if job.status.success() {
        job.assert_passed();
        return;
    }
    // The program prints the create_job name, which could itself match a cause.
    let output = job.output.lines().filter(|line| !line.starts_with("case ")).collect::<String>().to_lowercase();
    job.assert_that(causes.iter().any(|cause| output.contains(cause)), &format!("the job names one of {causes:?}"));
    job.assert_that(
        !["segmentation fault", "bus error", "failed on rank"].iter().any(|marker| output.contains(marker)),
        "the job neither crashes nor fails a check",
    );
}

#[test]
fn too_few_descriptors() {
    for transport in Transport::BOTH {
        for free_descriptor_count in [0, 1, 3] {
            let job =
                create_job("descriptor_exhaustion").transport(transport).env("FREE_DESCRIPTORS", free_descriptor_count);
            check_passes_or_names_cause(job.run(), &["descriptor", "open files"]);
        }
    }
}

#[test]
fn failed_allocation() {
    for transport in Transport::BOTH {
        let job = create_job("memory_exhaustion").rank_count(2).transport(transport).run().assert_failed_with(&[]);
        check_passes_or_names_cause(job, &["memory", "out of resource"]);
    }
}

#[test]
fn a_panic_aborts_at_the_entry_point() {
    for name in ["send_to_invalid_rank", "bcast_from_invalid_root"] {
        let job = create_job(name).env("OMPI_MCA_mpi_param_check", 0).run();
        // Rust prints the second message only when a panic reaches an `extern "C"` function.
        job.assert_failed_with(&["panicked at", "panic in a function that cannot unwind", "Signal: Aborted"]);
    }
}

#[test]
fn fault_tolerance_is_rejected() {
    create_job("default_workload")
        .options(["--with-ft", "ulfm"])
        .run()
        .assert_failed_with(&["tandem", "fault tolerance"]);
}
