//! Process state, site configuration and other Open MPI components that affect tandem.

use tandem_tests::{Cluster, Job, Outcome, Transport};
use tempfile::TempDir;

fn create_job<'a>(case: &str) -> Job<'a> {
    Job::new("environment").args([case])
}

fn get_fallbacks(outcome: &Outcome) -> String {
    outcome.report().ranks[0].other["fallbacks"].to_string()
}

#[test]
fn floating_point_traps_are_not_raised() {
    create_job("floating_point_traps_stay_enabled_and_silent").env("ENABLE_TRAPS", 1).run_passing_on([3]);
}

#[test]
fn one_byte_fortran_integers_are_reduced_as_signed() {
    create_job("one_byte_fortran_integers_are_signed").run_passing_on([2, 3]);
}

#[test]
fn buffered_start_without_space_returns_an_error() {
    create_job("buffered_start_without_space_fails").run_passing();
}

#[test]
fn rendezvous_threshold_of_zero_does_not_leak() {
    create_job("synchronous_sends_do_not_leak").transport(Transport::Tcp).env("UCX_RNDV_THRESH", 0).run_passing();
}

#[test]
fn unexpected_large_payloads_stay_at_the_sender() {
    let Some(cluster) = Cluster::new(2) else { return };
    create_job("unexpected_large_payloads_stay_at_the_sender").on_cluster(&cluster, &[1, 1]).run_passing();
}

#[test]
fn statistics_keep_a_bounded_number_of_shapes_and_all_bytes() {
    const TYPE_COUNT: u64 = 5000;
    let report = create_job("many_distinct_datatypes").env("TYPE_COUNT", TYPE_COUNT).run_passing().report();
    let shapes = report.ranks[0].other["shapes"].as_array().unwrap();
    assert!(shapes.len() <= 520, "{} shapes", shapes.len());
    assert_eq!(shapes.iter().map(|shape| shape["bytes"].as_u64().unwrap()).sum::<u64>(), 8 * TYPE_COUNT);
}

#[test]
fn waits_drive_open_mpi_while_a_window_exists() {
    create_job("waits_drive_open_mpi_while_a_window_exists").env("OMPI_MCA_osc", "sm").run_passing();
}

#[test]
fn one_sided_calls_use_the_interface_setting() {
    let Some(cluster) = Cluster::new(2) else { return };
    // Neither this device nor a BTL connects the hosts, so the job passes only if the setting overrides the variable.
    let job = create_job("passive_target_between_hosts").on_cluster(&cluster, &[1, 1]).env("UCX_NET_DEVICES", "absent");
    job.env("OMPI_MCA_osc", "ucx").options(["--interface", Cluster::DATA_INTERFACE]).run_passing();
}

#[test]
fn variables_with_the_mpi_prefix_override_those_of_ucx() {
    let report =
        create_job("sums_of_every_size").env("UCX_TLS", "all").env("MPI_UCX_TLS", "tcp,self").run_passing().report();
    assert!(report.ranks.iter().all(|rank| rank.messages.shared_memory == 0 && rank.messages.ucp > 0), "{report:?}");
}

#[test]
fn mpi_restarts_many_times() {
    Job::new("session_restart").env("START_COUNT", 12).run_passing();
}

/// Runs 4 ranks through UCC. Ranks 0 and 1 read `first_text` as their `ucc.conf`, and the others `second_text`.
fn run_with_ucc_files(first_text: &str, second_text: &str) -> Outcome {
    let directory = TempDir::new().unwrap();
    for (rank, text) in [first_text, first_text, second_text, second_text].into_iter().enumerate() {
        std::fs::write(directory.path().join(rank.to_string()), text).unwrap();
    }
    let wrapper = ["sh", "-c", r#"UCC_CONFIG_FILE="$0/$PMIX_RANK" exec "$@""#, directory.path().to_str().unwrap()];
    create_job("sums_of_every_size").rank_count(4).transport(Transport::Tcp).wrapper(wrapper).run_passing()
}

#[test]
fn ucc_file_sections_do_not_apply_to_single_ranks() {
    let outcome = run_with_ucc_files("[team_size=4]\nUCC_TL_UCP_ALLREDUCE_KN_RADIX=4\n", "");
    outcome.assert_that(outcome.report().ranks[0].ucc_call_count() > 0, "UCC runs the collectives");
}

#[test]
fn ucc_file_does_not_override_the_parameters_that_tandem_sets() {
    let text = "UCC_CL_BASIC_TLS=^sharp\nUCC_TL_UCP_USE_TUNING=y\nUCC_TL_UCP_ALLREDUCE_KN_RADIX=4\n";
    let outcome = run_with_ucc_files(text, "");
    outcome.assert_that(outcome.report().ranks[0].ucc_call_count() > 0, "UCC runs the collectives");
}

#[test]
fn ranks_with_different_ucc_files_use_the_schedules() {
    let text = "UCC_TL_UCP_ALLREDUCE_SRA_KN_RADIX=4\n";
    let outcome = run_with_ucc_files(text, "UCC_TL_UCP_ALLREDUCE_SRA_KN_RADIX=2\n");
    outcome.assert_that(outcome.report().ranks.iter().all(|rank| rank.ucc_call_count() == 0), "no rank uses UCC");
    outcome.assert_that(get_fallbacks(&outcome).contains("ucc.conf"), "the report gives the reason");
    assert!(run_with_ucc_files(text, text).report().ranks[0].ucc_call_count() > 0);
}

/// The launcher has a slot for each rank, so it reports no oversubscription.
#[test]
fn ranks_that_share_one_cpu_back_off_and_select_algorithms_for_that() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cpus = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let first_cpu = cpus.trim().split([',', '-']).next().unwrap();
    let job = create_job("large_broadcast").options(["--host", "localhost:3"]).rank_count(3);
    let outcome = job.wrapper(["taskset", "--cpu-list", first_cpu]).run_passing();
    outcome.assert_that(get_fallbacks(&outcome).contains("outnumber their CPUs"), "the report gives the reason");
    let collectives = outcome.report().ranks.swap_remove(0).collectives;
    assert_eq!(collectives.iter().find(|collective| collective.name == "bcast").unwrap().path, "direct");
}

#[test]
fn disable_setting_selects_the_stock_components() {
    let job = create_job("sums_of_every_size").singleton().env("OMPI_MCA_pml_base_verbose", 10);
    let uses_tandem = |job: Job| {
        let outcome = job.run();
        outcome.assert_that(outcome.status.success(), "the job succeeds");
        outcome.output.contains("component tandem selected")
    };
    let job = job.env("OMPI_MCA_coll", "tandem");
    assert!(uses_tandem(job.clone()));
    assert!(!uses_tandem(job.clone().env("OMPI_MCA_pml_tandem_disable", " Yes")));
    // Every host has the transport `self`, so tandem is selected automatically.
    let automatic = job
        .env("OMPI_MCA_pml", "")
        .env("OMPI_MCA_pml_tandem_volunteer_transports", "any")
        .env("OMPI_MCA_pml_tandem_volunteer_drivers", "any");
    assert!(uses_tandem(automatic.clone()));
    assert!(!uses_tandem(automatic.env("OMPI_MCA_pml_tandem_disable", 1)));
}

#[test]
fn monitoring_is_rejected_or_runs_on_the_stock_components() {
    let job = create_job("sums_of_every_size").env("OMPI_MCA_pml_monitoring_enable", 1);
    job.run().assert_failed_with(&["pml_monitoring_enable is set", "pml_tandem_disable=1"]);
    let automatic = job
        .singleton()
        .env("OMPI_MCA_pml", "")
        .env("OMPI_MCA_pml_monitoring_enable_output", 1)
        .env("OMPI_MCA_pml_tandem_volunteer_transports", "any")
        .env("OMPI_MCA_pml_tandem_volunteer_drivers", "any")
        .run();
    automatic
        .assert_that(automatic.status.success() && automatic.output.contains("# POINT TO POINT"), "monitoring runs");
}
