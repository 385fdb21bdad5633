//! Collectives that run in an unmodified libucc.

use tandem_tests::{Cluster, Job, Outcome, Transport, program, select_quick_or_long};

const RANK_COUNT: usize = 3;

fn create_tcp_job() -> Job<'static> {
    Job::new("ucc").rank_count(RANK_COUNT).transport(Transport::Tcp)
}

/// Returns the report's `path` values (`ucc` or an algorithm) for the collective `name` on rank 0.
fn get_paths(job: &Outcome, name: &str) -> Vec<String> {
    get_paths_on_rank(0, job, name)
}

fn get_paths_on_rank(rank: usize, job: &Outcome, name: &str) -> Vec<String> {
    let collectives = job.report().ranks.swap_remove(rank).collectives;
    collectives.into_iter().filter(|entry| entry.name == name).map(|entry| entry.path).collect()
}

fn get_fallbacks(job: &Outcome) -> String {
    job.report().ranks[0].other["fallbacks"].to_string()
}

#[test]
fn ucc_logs_the_collectives_on_derived_types() {
    let job = create_tcp_job().env("UCC_COLL_TRACE", "info").run_passing();
    for name in ["Bcast", "Gather", "Allgather", "Alltoall"] {
        assert!(job.output.lines().any(|line| line.contains("UCC_COLL") && line.contains(name)), "{name}");
        assert_eq!(get_paths(&job, &name.to_lowercase()), ["ucc"], "{name}");
    }
}

#[test]
fn a_communicator_gets_a_team_only_when_it_is_used_often() {
    let job = create_tcp_job().args(["on_a_duplicate"]);
    assert_eq!(get_paths(&job.run_passing(), "alltoall"), ["direct"]);
    assert_eq!(get_paths(&job.env("ROUNDS", 10).run_passing(), "alltoall"), ["direct", "ucc"]);
}

#[test]
fn nonblocking_and_persistent_calls_use_ucc() {
    let job = create_tcp_job().args(["nonblocking_sums_equal_blocking_ones", "persistent_calls_start_in_any_order"]);
    let count_calls = |job: &Outcome, name: &str, path: &str| {
        let collectives = job.report().ranks.swap_remove(0).collectives;
        collectives.into_iter().find(|entry| entry.name == name && entry.path == path).map_or(0, |entry| entry.calls)
    };
    let flat = job.run_passing();
    assert_eq!([count_calls(&flat, "allreduce", "ucc"), count_calls(&flat, "bcast", "ucc")], [1200, 20]);
    // With another transport, calls run one at a time, and persistent ones cannot.
    let ordered = job.clone().env("UCC_CL_BASIC_TLS", "self").run_passing();
    assert_eq!([count_calls(&ordered, "allreduce", "ucc"), count_calls(&ordered, "bcast", "ucc")], [1200, 0]);
    let Some(cluster) = Cluster::new(3) else { return };
    let job = Job::new("ucc").args(["nonblocking_sums_equal_blocking_ones", "persistent_calls_start_in_any_order"]);
    let job = job.on_cluster(&cluster, &[2, 1, 2]).run_passing();
    assert_eq!([count_calls(&job, "allreduce", "leaders+ucc"), count_calls(&job, "bcast", "leaders+ucc")], [1200, 20]);
}

#[test]
fn algorithms_setting_overrides_the_default_selection() {
    let job = create_tcp_job().env("OMPI_MCA_pml_tandem_algorithms", "bcast=tree").run_passing();
    assert_eq!(get_paths(&job, "bcast"), ["tree"]);
    let job = Job::new("ucc").rank_count(RANK_COUNT).env("OMPI_MCA_pml_tandem_algorithms", "bcast=ucc").run_passing();
    assert_eq!(get_paths(&job, "bcast"), ["ucc"]);
    assert_eq!(get_paths(&job, "alltoall"), ["direct", "segment"]);
}

#[test]
fn ucc_init_failure_or_tuning_on_one_rank_makes_all_ranks_use_schedules() {
    for variable in ["UCC_TL_UCP_NPOLLS=never", "UCC_TL_UCP_TUNE=bcast:@dbt", "UCC_CL_BASIC_TLS=ucp,self"] {
        let script = format!(r#"[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export {variable}; exec "$@""#);
        for rank in create_tcp_job().wrapper(["sh", "-c", &script, "sh"]).run_passing().report().ranks {
            assert_eq!(rank.ucc_call_count(), 0);
            assert!(rank.other["fallbacks"].to_string().contains("UCC"), "{rank:?}");
        }
    }
}

/// The UCC instance of `coll/ucc` calls the same rebound imports, and must get a separate worker.
#[test]
fn stock_coll_ucc_coexists_with_tandem() {
    let job = create_tcp_job().args(["from_every_root"]).env("OMPI_MCA_coll_ucc_enable", 1).with_ucx_log();
    let job = job.env("OMPI_MCA_coll", "tandem,ucc,ftagree").env("OMPI_MCA_coll_ucc_priority", 10).run_passing();
    assert_eq!(job.output.matches("created ucp context").count(), 2 * RANK_COUNT);
    assert_eq!(get_paths(&job, "bcast"), ["ucc"]);
}

#[test]
fn teams_do_not_leak_and_team_id_exhaustion_falls_back() {
    let repeat_count = select_quick_or_long(2_000, 40_000);
    let job = Job::new("resources").args(["teams_do_not_leak"]).env("REPEATS", repeat_count).transport(Transport::Tcp);
    let job = job.env("OMPI_MCA_pml_tandem_algorithms", "barrier=ucc").run_passing();
    assert!(job.report().ranks[0].ucc_call_count() >= repeat_count.min(32_000));
    assert_eq!(get_fallbacks(&job).contains("team ids are exhausted"), repeat_count > 32_768);
}

#[test]
fn user_tuning_is_merged_with_tandem_tuning() {
    let tuning = "gatherv:0#allgatherv:@knomial#allreduce:@sra_knomial#bcast:@sag_knomial";
    for job in [
        create_tcp_job().env("UCC_TL_UCP_TUNE", tuning),
        create_tcp_job().options(["--ucc", &format!("tl_ucp_tune={tuning}")]),
    ] {
        let job = job.run_passing();
        assert_eq!(get_paths(&job, "gather"), ["direct"]);
        assert_eq!(get_paths(&job, "allgather"), ["ucc"]);
        assert_eq!(get_paths(&job, "bcast"), ["ucc"]);
        job.assert_that(
            get_fallbacks(&job).contains("`allgatherv:@knomial` is ignored"),
            "the report names the ignored term",
        );
    }
}

/// No transport for a switch is available, so this checks what one needs: its name in UCC's list, and an out-of-band
/// allgather for each team, through which UCC then exchanges the members' ranks.
#[test]
fn other_ucc_transports_are_enabled_beside_the_shared_worker() {
    let job = create_tcp_job().args(["on_a_duplicate", "from_every_root"]).env("ROUNDS", 10).with_ucx_log();
    let job = job.env("UCC_CL_BASIC_TLS", "self").env("UCC_LOG_LEVEL", "debug").run_passing();
    assert_eq!(job.output.matches("created ucp context").count(), RANK_COUNT);
    job.assert_that(job.output.contains("TL_SELF"), "UCC opens the transport");
    assert!(get_paths(&job, "alltoall").contains(&"ucc".into()) && !get_fallbacks(&job).contains("UCC"));
}

#[test]
fn unparsable_tuning_is_rejected_or_disables_ucc() {
    let job = create_tcp_job().options(["--ucc", "TL_UCP_TUNE=allreduce:@fastest"]);
    job.run().assert_failed_with(&["UCC rejects TL_UCP_TUNE=allreduce:@fastest"]);
    let job = create_tcp_job().env("UCC_TL_UCP_TUNE", "allreduce:@fastest").run_passing();
    job.assert_that(
        get_fallbacks(&job).contains("UCC rejects") && job.report().ranks[0].ucc_call_count() == 0,
        "tandem falls back to its schedules",
    );
}

#[test]
fn reductions_stay_bitwise_identical_with_a_user_radix() {
    let job = Job::new("reductions")
        .args(["bitwise_identical_on_every_rank_and_call"])
        .rank_count(4)
        .transport(Transport::Tcp);
    let job = job.options(["--ucc", "TL_UCP_ALLREDUCE_KN_RADIX=4"]).run_passing();
    job.assert_that(get_fallbacks(&job).contains("radix"), "the report states why UCC does not sum floats");
}

#[test]
fn without_libucc_schedules_run_everything() {
    let preload_library = program::build_preload_library("no_libucc");
    let job = create_tcp_job().wrapper(["env", &format!("LD_PRELOAD={}", preload_library.display())]).run_passing();
    job.assert_that(get_fallbacks(&job).contains("cannot load libucc.so.1"), "the report gives the reason");
    assert_eq!(get_paths(&job, "bcast"), ["tree", "ring"]);
}

#[test]
fn reductions_that_ucc_computes_incorrectly_use_schedules() {
    let run_with_ucc_forced =
        |job: Job<'static>| job.env("OMPI_MCA_pml_tandem_algorithms", "allreduce=ucc,reduce=ucc").run_passing();
    let cases = [
        "minloc_and_maxloc",
        "bitwise_operation_on_floats_is_rejected_or_correct",
        "user_operation_receives_its_layout_in_rank_order_and_may_call_mpi",
    ];
    let jobs = [Job::new("reductions").args(cases), Job::new("ucc").args(["wide_integers_and_half_floats"])];
    for job in jobs.map(|job| run_with_ucc_forced(job.rank_count(RANK_COUNT).transport(Transport::Tcp))) {
        assert_eq!(get_paths(&job, "barrier"), ["ucc"]);
        let paths = [get_paths(&job, "allreduce"), get_paths(&job, "reduce")].concat();
        assert!(!paths.is_empty() && !paths.contains(&"ucc".into()), "{paths:?}");
    }
}

#[test]
fn size_mismatch_is_an_error_and_leaves_the_team_usable() {
    let job = create_tcp_job().args(["sizes_differ", "alltoallv_block_that_is_not_expected"]).run_passing();
    assert_eq!(get_paths(&job, "gather"), ["ucc"]);
}

#[test]
fn enough_ranks_for_the_algorithms_that_split_the_data() {
    let job = create_tcp_job().rank_count(5).args(["from_every_root", "derived_types"]).run_passing();
    assert_eq!(get_paths(&job, "reduce"), ["ucc"]);
}

#[test]
fn small_calls_on_two_ranks_use_schedules() {
    let job = create_tcp_job().rank_count(2).args(["from_every_root", "derived_types", "sizes_differ"]).run_passing();
    for (name, schedule) in [("gather", "direct"), ("alltoall", "direct"), ("allreduce", "doubling")] {
        assert_eq!(get_paths(&job, name), [schedule, "ucc"], "{name}");
    }
    assert_eq!([get_paths(&job, "barrier"), get_paths(&job, "bcast")], [["direct"], ["ucc"]]);
}

#[test]
fn only_node_leaders_call_ucc() {
    let Some(cluster) = Cluster::new(3) else { return };
    let job = Job::new("ucc").args(["from_every_root", "derived_types"]).on_cluster(&cluster, &[3, 1, 2]).run_passing();
    for name in ["barrier", "bcast", "reduce", "allreduce"] {
        let paths = [0, 1, 3, 4, 5].map(|rank| get_paths_on_rank(rank, &job, name).join(" "));
        assert_eq!(paths, ["leaders+ucc", "leaders", "leaders+ucc", "leaders+ucc", "leaders"], "{name}");
    }
    assert_eq!(get_paths(&job, "allgather"), ["leaders+ucc"]);
    assert_eq!(get_paths(&job, "alltoall"), ["ucc", "leaders"]);
    let cases = ["from_every_root", "derived_types", "sizes_differ"];
    Job::new("ucc").args(cases).options(["--map-by", "node"]).on_cluster(&cluster, &[2, 2]).run_passing();
}

#[test]
fn floating_point_sums_use_leaders_from_the_first_call_of_a_communicator() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("ucc").args(["floating_point_sums_on_a_duplicate_use_leaders"]).options(["--map-by", "node"]);
    let job = job.on_cluster(&cluster, &[2, 2]);
    for job in [job.clone(), job.env("OMPI_MCA_pml_tandem_hooks", "^ucc-worker")] {
        let collectives = job.run_passing().report().ranks.swap_remove(0).collectives;
        let on_leaders = collectives.iter().find(|entry| entry.name == "allreduce" && entry.path == "leaders");
        // Open MPI makes three of the calls to create the duplicate.
        assert_eq!(on_leaders.map(|entry| entry.calls), Some(43), "{collectives:?}");
    }
}

#[test]
fn node_leader_reductions_are_bitwise_identical_on_every_rank_call_and_run() {
    let Some(cluster) = Cluster::new(3) else { return };
    let job =
        Job::new("reductions").args(["bitwise_identical_on_every_rank_and_call"]).on_cluster(&cluster, &[2, 1, 2]);
    let (first, second) = (job.run_passing(), job.run_passing());
    assert_eq!(first.get_measurement("result_hash"), second.get_measurement("result_hash"));
    assert!(get_paths(&first, "allreduce").contains(&"leaders+ucc".into()));
}

#[test]
fn job_runs_with_every_optional_hook_off() {
    let names =
        "tcp-reset,unnamed-segments,read-ahead,parameter-tables,registration-log,cuda-errors,ucc-worker,wait-functions";
    let job = create_tcp_job().env("OMPI_MCA_pml_tandem_hooks", format!("^{names}"));
    let job = job.options(["--transports", "tcp,self", "--ucx", "TCP_TX_SEG_SIZE=32k"]).run_passing();
    assert_eq!(get_paths(&job, "bcast"), ["tree", "ring"]);
    for name in names.split(',') {
        job.assert_that(get_fallbacks(&job).contains(&format!("hook `{name}` is off")), "the report names each hook");
    }
}
