//! One worker, one endpoint per peer and one translation per datatype.

use tandem_tests::{Cluster, Job, Transport};

#[test]
fn ucx_and_ucc_log_one_worker_and_one_endpoint_per_peer() {
    const RANK_COUNT: usize = 3;
    let job = Job::new("faults").args(["default_workload"]).rank_count(RANK_COUNT).transport(Transport::Tcp);
    let job = job.with_ucx_log().env("UCC_COLL_TRACE", "info").run_passing();
    let count_lines =
        |words: &[&str]| job.output.lines().filter(|line| words.iter().all(|word| line.contains(word))).count();
    assert_eq!(count_lines(&["ucp_context.c", "created ucp context"]), RANK_COUNT);
    assert_eq!(count_lines(&["ucp_worker.c", "destroy worker"]), RANK_COUNT);
    assert!((RANK_COUNT..=RANK_COUNT * RANK_COUNT).contains(&count_lines(&["ucp_ep.c", "created ep"])));
    assert!(count_lines(&["UCC_COLL", "Allreduce"]) > 0);
    assert!(job.report().ranks.iter().all(|rank| rank.endpoints <= RANK_COUNT && rank.ucc_call_count() > 0));
}

#[test]
fn ucx_logs_one_worker_with_windows_between_hosts() {
    let Some(cluster) = Cluster::new(3) else { return };
    let job = Job::new("one_sided")
        .args(["accumulates_are_atomic", "one_operation_may_span_attached_regions"])
        .on_cluster(&cluster, &[2, 1, 1]);
    let job = job.with_ucx_log().run_passing();
    assert_eq!(["created ucp context", "destroy worker"].map(|text| job.output.matches(text).count()), [4, 4]);
    assert!(job.report().ranks.iter().any(|rank| rank.ucc_call_count() > 0));
}

#[test]
fn each_datatype_is_translated_once() {
    let job = Job::new("datatypes").args(["reuse_types"]);
    let [baseline, extended] = [2, 12].map(|type_count| job.clone().env("TYPES", type_count).run_passing_on([3]));
    for (baseline, extended) in baseline.iter().zip(&extended) {
        for (baseline, extended) in baseline.report().ranks.iter().zip(&extended.report().ranks) {
            assert_eq!(extended.translations, baseline.translations + 10);
            assert!(extended.cache_hits > baseline.cache_hits);
        }
    }
}

#[test]
fn endpoints_exist_only_for_the_peers_used() {
    for rank in Job::new("ring").rank_count(12).run_passing().report().ranks {
        assert!(rank.endpoints <= 2, "{rank:?}");
    }
}
