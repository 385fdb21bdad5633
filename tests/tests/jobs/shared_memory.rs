//! Every path of the shared-memory transport, and flow control on both transports.

use tandem_tests::{Job, Outcome, Transport, skip_test};

/// Ranks then measure that they share no cache.
const SEPARATE_CACHES: (&str, &str) = ("shared_cache_latency", "1");
/// Ranks that share no cache then prefer a single copy, whatever they measure.
const SLOW_FRAGMENTS: (&str, &str) = ("fragment_cost_weight", "1000000");

fn create_job<'a>(program: &str, settings: &[(&str, &str)]) -> Job<'a> {
    settings.iter().fold(Job::new(program), |job, (name, value)| job.env(&format!("OMPI_MCA_pml_tandem_{name}"), value))
}

fn count_single_copies(outcome: &Outcome) -> u64 {
    outcome.report().ranks.iter().map(|rank| rank.messages.single_copy).sum()
}

/// Runs the matching and the random program on four ranks, and returns the outcome of each.
fn run_traffic(settings: &[(&str, &str)], transport: Transport) -> [Outcome; 2] {
    ["matching", "random"].map(|program| {
        create_job(program, settings).env("SEED", 7).env("ROUNDS", 150).rank_count(4).transport(transport).run_passing()
    })
}

fn get_max_shared_memory_bytes(outcomes: &[Outcome]) -> u64 {
    let ranks = outcomes.iter().flat_map(|outcome| outcome.report().ranks);
    ranks.map(|rank| rank.other["shared_memory_bytes"].as_u64().unwrap()).max().unwrap()
}

#[test]
fn traffic_passes_through_the_fifo_alone_and_beside_a_fastbox() {
    let [fifo_only, mixed] = ["0", "1"].map(|count| run_traffic(&[("fastboxes", count)], Transport::Default));
    assert!(get_max_shared_memory_bytes(&fifo_only) < get_max_shared_memory_bytes(&mixed), "no fastbox was opened");
}

#[test]
fn traffic_passes_between_separate_caches_with_and_without_single_copy() {
    for (single_copy, is_expected) in [("1", true), ("0", false)] {
        let outcomes = run_traffic(
            &[
                SEPARATE_CACHES,
                ("single_copy", single_copy),
                ("nonblocking_eager_limit", "4k"),
                ("single_copy_chunk", "10001"),
            ],
            Transport::Default,
        );
        assert_eq!(outcomes.iter().map(count_single_copies).sum::<u64>() > 0, is_expected);
    }
}

#[test]
fn traffic_passes_while_receivers_prefer_single_copy() {
    let settings = [SEPARATE_CACHES, SLOW_FRAGMENTS, ("single_copy_chunk", "10001"), ("eager_limit", "16k")];
    let [_, random] = run_traffic(&settings, Transport::Default);
    let reductions = create_job("reductions", &settings).run_passing();
    assert!(count_single_copies(&random) > 0 && count_single_copies(&reductions) > 0);
}

#[test]
fn receiver_selects_the_method_with_the_lower_cost() {
    let [fragments, single_copy] = [("fragment_cost_weight", "0"), SLOW_FRAGMENTS].map(|weight| {
        let job = create_job("flow_control", &[SEPARATE_CACHES, weight]);
        count_single_copies(&job.args(["large_messages_between_aligned_buffers"]).run_passing())
    });
    assert!(fragments == 0 && single_copy > 50, "{fragments} and {single_copy} of 100 messages used single copy");
}

#[test]
fn single_copy_with_4k_aliasing_delivers_every_byte() {
    let job = create_job("flow_control", &[SEPARATE_CACHES, SLOW_FRAGMENTS]);
    assert!(count_single_copies(&job.args(["large_messages_between_aliasing_buffers"]).run_passing()) > 50);
}

#[test]
fn traffic_passes_while_every_receiver_is_above_its_limit() {
    for transport in Transport::BOTH {
        run_traffic(&[("unexpected_limit", "0"), ("unexpected_timeout", "0"), ("min_fragment", "1k")], transport);
    }
}

#[test]
fn thresholds_that_are_not_round_split_no_element() {
    let job = create_job(
        "reductions",
        &[("eager_limit", "10001"), ("nonblocking_eager_limit", "9999"), ("min_fragment", "999")],
    );
    job.rank_count(3).run_passing();
}

#[test]
fn single_copy_continues_through_shared_memory_where_the_kernel_rejects_it() {
    let run_case = |name| create_job("flow_control", &[SEPARATE_CACHES, SLOW_FRAGMENTS]).args([name]).run_passing();
    let forbidden = run_case("single_copy_is_forbidden");
    assert_eq!(count_single_copies(&forbidden), 0);
    assert!(forbidden.report().ranks[0].other["fallbacks"].to_string().contains("single copy is unavailable"));
    let partial = run_case("single_copy_ends_at_a_secret_page");
    assert!(count_single_copies(&partial) > 0);
    if partial.output.contains("memfd_secret is unavailable") {
        skip_test("no copy was partial, since this kernel has no memfd_secret");
    }
}

#[test]
fn slow_receiver_stays_near_the_limit() {
    // The timeout is long, so that a descheduled receiver does not count as a blocked one.
    let job = create_job("flow_control", &[("unexpected_limit", "2 MiB"), ("unexpected_timeout", "5000")]);
    job.args(["slow_receiver_stays_near_the_limit"]).run_passing_on([2]);
}

#[test]
fn programs_that_rely_on_eager_buffering_complete() {
    let cases = ["sends_before_any_receive_do_not_deadlock", "probe_finds_a_message_behind_a_flood"];
    Job::new("flow_control").args(cases).run_passing_on([2]);
}

#[test]
fn large_and_occasional_messages_are_not_starved() {
    Job::new("flow_control").args(["one_test_receives_all_available_fragments"]).run_passing();
    Job::new("flow_control").args(["stream_does_not_starve_a_wildcard_receive"]).rank_count(3).run_passing();
}

#[test]
fn first_message_needs_no_file_descriptor() {
    let report = Job::new("flow_control").args(["first_message_needs_no_file_descriptor"]).run_passing().report();
    assert!(report.ranks.iter().all(|rank| rank.messages.ucp == 0 && rank.endpoints == 0), "{report:?}");
}

#[test]
fn any_list_of_transports_with_shared_memory_enables_it() {
    for transports in ["sysv,self,cma", "posix,self", "sm,self", "^tcp"] {
        let report = Job::new("ring").env("UCX_TLS", transports).run_passing().report();
        assert!(report.ranks.iter().all(|rank| rank.messages.shared_memory > 0), "{transports}: {report:?}");
    }
}

#[test]
fn spawned_job_may_exit_before_its_messages_are_received() {
    Job::new("dynamic").args(["receive_after_child_exits"]).rank_count(1).run_passing();
}

#[test]
fn disconnect_releases_mappings_and_sockets() {
    Job::new("dynamic").args(["disconnect_releases_connections"]).run_passing_on([1]);
}
