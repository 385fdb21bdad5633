//! Collectives, and the communicators that they run on.

use tandem_tests::{Cluster, Job, Outcome, Transport, select_quick_or_long};

#[test]
fn every_collective_call_mode_and_communicator() {
    for job in Job::new("collectives").run_passing_matrix() {
        let report = job.report();
        for name in ["barrier", "bcast", "gatherv", "alltoallv", "allreduce", "exscan", "neighbor", "intercomm"] {
            job.assert_that(report.ranks.iter().all(|rank| rank.call_count(name) > 0), &format!("tandem runs {name}"));
        }
    }
}

#[test]
fn megabyte_blocks() {
    Job::new("collectives").args(["with_megabyte_blocks"]).run_passing_on(select_quick_or_long(2..=3, 2..=5));
}

#[test]
fn many_ranks() {
    for rank_count in (2..=17).chain([32]).chain(select_quick_or_long(None, Some(64))) {
        let job = Job::new("collectives").args(["short_sweep"]).rank_count(rank_count);
        job.run_passing();
        if select_quick_or_long([5, 6, 8, 13].contains(&rank_count), true) {
            job.transport(Transport::Tcp).run_passing();
        }
    }
}

/// Some algorithms are selected by default only on machines with more cores or hosts than a test has.
#[test]
fn forced_algorithms() {
    for forced in [
        "barrier=doubling,bcast=tree,gather=tree,scatter=tree,allgather=doubling,allgatherv=doubling,alltoall=doubling,\
         reduce=tree,reduce_scatter=tree,allreduce=halving,scan=doubling,exscan=doubling",
        "bcast=ring,allgather=ring,allgatherv=ring,reduce=ring,reduce_scatter=ring,allreduce=ring,scan=chain,exscan=chain",
        "bcast=halving,reduce=halving",
        "barrier=direct,bcast=direct,allgather=direct,allgatherv=direct,allreduce=direct",
    ] {
        let job = Job::new("collectives").args(["on_comm_world", "on_reordered_and_overlapping_groups"]);
        let job = job.env("OMPI_MCA_pml_tandem_algorithms", forced).rank_count(7).run_passing();
        let collectives = &job.report().ranks[0].collectives;
        for (name, path) in forced.split(',').filter_map(|pair| pair.split_once('=')) {
            job.assert_that(
                collectives.iter().any(|entry| entry.name == name && entry.path == path),
                &format!("{name} uses the algorithm {path}"),
            );
        }
    }
}

#[test]
fn thresholds_select_the_algorithm() {
    let list_paths = |job: Job| -> Vec<String> {
        let report = job.args(["short_sweep"]).rank_count(4).run_passing().report();
        let allreduces = report.ranks[0].collectives.iter().filter(|entry| entry.name == "allreduce");
        allreduces.map(|entry| entry.path.clone()).collect()
    };
    assert!(list_paths(Job::new("collectives")).contains(&"direct".into()));
    let names = ["allreduce_pair_limit", "allreduce_direct_limit", "allreduce_doubling_limit", "pipeline_threshold"];
    let job =
        names.iter().fold(Job::new("collectives"), |job, name| job.env(&format!("OMPI_MCA_pml_tandem_coll_{name}"), 0));
    let paths = list_paths(job);
    assert!(paths.contains(&"halving".into()), "{paths:?}");
}

const SMALL_RADIX: (&str, u32) = ("OMPI_MCA_pml_tandem_coll_small_group", 2);
const EARLY_SEGMENT: (&str, u32) = ("OMPI_MCA_pml_tandem_coll_segment_call", 1);

/// The number of calls of the collective `name` on the last rank whose path starts with `path`.
fn count_calls(job: &Outcome, name: &str, path: &str) -> u64 {
    let collectives = job.report().ranks.pop().unwrap().collectives;
    collectives.iter().filter(|entry| entry.name == name && entry.path.starts_with(path)).map(|entry| entry.calls).sum()
}

#[test]
fn segment_life_cycle_and_outstanding_calls() {
    for job in [2, 3, 5].map(|rank_count| Job::new("segment").rank_count(rank_count).run_passing()) {
        for name in "barrier bcast gather scatter allgather allgatherv alltoall reduce allreduce scan".split(' ') {
            job.assert_that(count_calls(&job, name, "segment") > 0, &format!("{name} runs on a segment"));
        }
    }
    let job = Job::new("segment").args(["segment_memory_is_limited", "lanes_of_freed_persistent_calls_are_reused"]);
    let job = job.env("OMPI_MCA_pml_tandem_coll_segment_memory", "2400k").rank_count(3).run_passing();
    assert_eq!((count_calls(&job, "scan", "segment"), count_calls(&job, "scan", "")), (160, 160));
    let job = Job::new("segment").args(["loop_of_collectives_progresses_a_send"]);
    job.env("OMPI_MCA_pml_tandem_progress_thread", 0).rank_count(3).run_passing();
}

/// Oversubscription quadruples the radix, so this tree has two levels unless the machine has 11 cores.
#[test]
fn segment_with_several_tree_levels() {
    let job = Job::new("segment").args(["segment_reduces_in_the_order_of_the_schedules"]);
    let job = job.env(SMALL_RADIX.0, SMALL_RADIX.1).rank_count(11).run_passing();
    job.assert_that(count_calls(&job, "allreduce", "topology") > 0, "the schedule follows the tree");
}

#[test]
fn errors_on_a_segment() {
    for rank_count in [2, 3] {
        Job::new("errors").env(EARLY_SEGMENT.0, EARLY_SEGMENT.1).rank_count(rank_count).run_passing();
    }
}

/// The chunks are small, so that reductions have several passes and several leaders per node.
#[test]
fn node_leaders_in_every_call_mode() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("collectives").args(["on_comm_world"]).env("OMPI_MCA_pml_tandem_coll_leaders_chunk", "7k");
    for job in
        [job.clone().on_cluster(&cluster, &[2, 3]), job.options(["--map-by", "node"]).on_cluster(&cluster, &[2, 2])]
    {
        let job = job.run_passing();
        // About a third of the calls are blocking.
        for name in "barrier bcast gather scatter allgather alltoall reduce allreduce reduce_scatter".split(' ') {
            let is_majority = 2 * count_calls(&job, name, "leaders") > count_calls(&job, name, "");
            job.assert_that(is_majority, &format!("most calls of {name} use leaders"));
        }
    }
}

#[test]
fn node_leaders_without_mpi_init_and_across_jobs() {
    let Some(cluster) = Cluster::new(2) else { return };
    let sessions = Job::new("sessions").args(["local_context_ids_differ_between_ranks"]).on_cluster(&cluster, &[2, 2]);
    // With one rank per host, only the merged communicator has leaders.
    let merged = Job::new("dynamic").args(["spawn_twice"]).options(["--map-by", "node"]);
    let merged = merged.on_cluster(&cluster, &[3, 3]).rank_count(2);
    for job in [sessions, merged].map(|job| job.run_passing()) {
        for name in ["barrier", "bcast", "allreduce"] {
            job.assert_that(count_calls(&job, name, "leaders") > 0, &format!("{name} uses leaders"));
        }
    }
}

#[test]
fn calls_that_break_stock_components() {
    Job::new("collective_corners").run_passing_matrix();
}

#[test]
fn collective_mismatch_aborts_the_job_with_an_error() {
    let size_mismatch_job = |rank_count, [kind, blocking, send_count, receive_count]: [u32; 4]| {
        let job = Job::new("errors").args(["sizes_that_select_different_algorithms"]).rank_count(rank_count);
        job.env("KIND", kind)
            .env("BLOCKING", blocking)
            .env("SEND_COUNT", send_count)
            .env("RECEIVE_COUNT", receive_count)
    };
    let create_job = |name| Job::new("errors").args([name]);
    let (jobs, causes): (Vec<_>, Vec<_>) = [
        (size_mismatch_job(3, [0, 0, 2, 200_000]).transport(Transport::Tcp), "passed 8 bytes, rank "),
        (size_mismatch_job(9, [2, 1, 2, 2000]), "passed 8 bytes, rank "),
        (create_job("different_collectives"), "collective mismatch: rank "),
        (create_job("different_roots"), " root mismatch: rank "),
        // Over TCP every rank waits inside UCC.
        (create_job("different_collectives").transport(Transport::Tcp), "collective mismatch: rank "),
        (create_job("different_roots").transport(Transport::Tcp), " root mismatch: rank "),
        (
            create_job("skipped_collective").transport(Transport::Tcp),
            "a collective cannot complete: rank 1 has finalized",
        ),
        (create_job("skipped_collective").env("SENDING", 1), "a collective cannot complete: rank 1 has finalized"),
    ]
    .into_iter()
    .unzip();
    for (job, cause) in Job::run_concurrently(&jobs).into_iter().zip(causes) {
        job.assert_failed_with(&["tandem: rank ", cause]);
    }
}

#[test]
fn slow_rank_logs_one_warning_and_no_mismatch_error() {
    let early_finalize =
        Job::new("errors").args(["finalizing_after_a_completed_collective_is_not_an_error"]).rank_count(3);
    let jobs = [
        Job::new("errors").args(["slow_rank_is_not_a_mismatch"]).rank_count(4).transport(Transport::Tcp),
        early_finalize.clone().transport(Transport::Tcp),
        early_finalize.env("OMPI_MCA_pml_tandem_wait_warning", 2),
    ];
    for (job, expected_count) in Job::run_concurrently(&jobs).into_iter().zip([0, 0, 1]) {
        let warning_count = job.output.matches("rank 0 is still waiting (wait_warning)").count();
        job.assert_passed()
            .assert_that(warning_count == expected_count, &format!("the output has {expected_count} wait warnings"));
    }
}

#[test]
fn collectives_stay_active_across_forty_thousand_others() {
    Job::new("requests")
        .args(["collectives_stay_active_across_forty_thousand_others"])
        .run_passing_on(select_quick_or_long(2..=2, 2..=4));
}

#[test]
fn reductions() {
    Job::new("reductions").run_passing_matrix();
}

#[test]
fn reductions_are_bitwise_identical_in_every_run() {
    let job = Job::new("reductions").args(["bitwise_identical_on_every_rank_and_call"]);
    let get_hashes =
        || job.run_passing_on([5]).iter().map(|run| run.get_measurement("result_hash")).collect::<Vec<_>>();
    assert_eq!(get_hashes(), get_hashes());
}

#[test]
fn communicators() {
    Job::new("communicators").run_passing_matrix();
}

#[test]
fn many_live_communicators() {
    let job = Job::new("communicators").args(["many_live_communicators"]);
    job.env("COMMUNICATORS", select_quick_or_long(10_000, 65_000)).run_passing_on([2]);
}
