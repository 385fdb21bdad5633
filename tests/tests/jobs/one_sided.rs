//! One-sided calls.

use tandem_tests::{Cluster, Job, Transport, select_quick_or_long};

fn create_random_job<'a>(seed: u32) -> Job<'a> {
    Job::new("random_epochs").env("SEED", seed).env("ROUNDS", select_quick_or_long(10, 300))
}

#[test]
fn random_epochs_match_a_model_of_the_memory() {
    for (seed, rank_count) in [(1, 1), (2, 2), (3, 3)] {
        for outcome in create_random_job(seed).run_passing_on([rank_count]) {
            for counts in outcome.report().ranks.iter().map(|rank| &rank.one_sided) {
                let has_commands = counts.commands > 0 && counts.layouts_sent > 0;
                outcome
                    .assert_that(counts.direct > 0 && has_commands == (rank_count > 1), "tandem runs the operations");
            }
        }
    }
    create_random_job(4).env("OMPI_MCA_pml_tandem_progress_thread", 0).run_passing();
}

#[test]
fn calls_are_atomic_ordered_and_checked() {
    for outcome in Job::new("one_sided").run_passing_on([1, 3]) {
        outcome.assert_that(outcome.report().ranks.iter().all(|rank| rank.one_sided.direct > 0), "tandem runs them");
    }
}

#[test]
fn accumulates_of_several_threads_are_atomic() {
    Job::new("one_sided").args(["accumulates_are_atomic"]).env("THREAD_MULTIPLE", 1).run_passing_on([2]);
}

#[test]
fn origins_on_the_node_and_on_another_host_exclude_each_other() {
    let Some(cluster) = Cluster::new(2) else { return };
    let cases =
        ["accumulates_are_atomic", "exclusive_lock_excludes_other_origins", "target_outside_mpi_serves_its_window"];
    let outcome = Job::new("one_sided").args(cases).on_cluster(&cluster, &[2, 1]).run_passing();
    let report = outcome.report();
    let [_, neighbor, remote] = &report.ranks[..] else { panic!("{report:?}") };
    assert!(neighbor.one_sided.direct > 0 && remote.one_sided.direct == 0 && remote.messages.ucp > 0, "{report:?}");
    assert!(report.ranks.iter().all(|rank| rank.workers == 1), "{report:?}");
    create_random_job(5).on_cluster(&cluster, &[2, 1]).run_passing();
}

#[test]
fn origin_copies_alone_while_the_target_is_outside_mpi() {
    let report = Job::new("one_sided").args(["target_outside_mpi_serves_its_window"]).run_passing().report();
    assert!(report.ranks[1].one_sided.single_copy > 0 && report.ranks[0].progress_thread.wakeups > 0, "{report:?}");
}

#[test]
fn layout_is_sent_once_while_it_is_cached() {
    let report = Job::new("one_sided").args(["layout_is_sent_once_while_it_is_cached"]).run_passing().report();
    assert!(report.ranks.iter().all(|rank| rank.one_sided.layouts_sent == 22), "{report:?}");
}

#[test]
fn windows_leak_nothing_and_may_be_left_open() {
    for transport in Transport::BOTH {
        let job = Job::new("one_sided").args(["freed_windows_leak_nothing", "windows_are_left_open"]);
        job.env("ROUNDS", 4000).transport(transport).run_passing();
    }
}
