//! Limits on tandem's memory, sockets, allocations and system calls.

use tandem_tests::{Job, Transport, VALGRIND, check_installed, select_quick_or_long, skip_test};

fn create_job<'a>(name: &str) -> Job<'a> {
    Job::new("resources").args([name])
}

#[test]
fn datatypes_do_not_leak() {
    create_job("datatypes_do_not_leak").env("REPEATS", 1_000_000).run_passing();
}

#[test]
fn communicators_do_not_leak() {
    create_job("communicators_do_not_leak").env("REPEATS", select_quick_or_long(10_000, 100_000)).run_passing_on([2]);
}

#[test]
fn requests_do_not_leak() {
    create_job("requests_do_not_leak").env("REPEATS", select_quick_or_long(2_000_000, 100_000_000)).run_passing();
    create_job("requests_do_not_leak")
        .env("REPEATS", select_quick_or_long(200_000, 10_000_000))
        .transport(Transport::Tcp)
        .run_passing();
    create_job("persistent_and_cancelled_requests_do_not_leak")
        .env("REPEATS", select_quick_or_long(20_000, 500_000))
        .run_passing_on([2]);
}

#[test]
fn large_message_needs_no_full_size_staging_buffer() {
    create_job("large_message_needs_no_full_size_staging_buffer").run_passing_on([2]);
}

#[test]
fn sleeping_peer_blocks_no_other_rank() {
    create_job("sleeping_peer_blocks_no_other_rank").run_passing_on([3]);
}

#[test]
fn flood_uses_no_more_memory_than_on_stock() {
    /// The allowed difference between the pools of tandem and of the stock stack, independent of the message count.
    const TOLERANCE_KIB: f64 = 4096.0;
    for transport in Transport::BOTH {
        for (int_count, message_count) in [(2, 100_000), (250, 50_000), (10_000, 2_000)] {
            let job =
                create_job("flood").transport(transport).env("INT_COUNT", int_count).env("REPEATS", message_count);
            // On the stock stack, the number of queued messages depends on timing unless the receiver polls.
            let stock_kib =
                job.clone().env("POLLING", 1).with_stock_components().run_passing().get_measurement("growth_kib");
            for polling in [0, 1] {
                let tandem = job.clone().env("POLLING", polling).run_passing();
                tandem.assert_that(
                    tandem.get_measurement("growth_kib") <= stock_kib + TOLERANCE_KIB,
                    &format!("memory grows by at most the stock stack's {stock_kib} KiB + {TOLERANCE_KIB} KiB"),
                );
            }
        }
    }
}

#[test]
fn footprint_of_32_ranks_stays_near_stock() {
    for transport in Transport::BOTH {
        let job = create_job("footprint").rank_count(32).transport(transport);
        let (tandem, stock) = (job.run_passing(), job.clone().with_stock_components().run_passing());
        // The resident size includes code. Over TCP tandem loads UCC, so its baseline there is Open MPI's `coll/ucc`.
        let with_ucc = job.with_stock_components().env("OMPI_MCA_coll_ucc_enable", 1);
        let with_ucc =
            (transport == Transport::Tcp).then(|| with_ucc.env("OMPI_MCA_coll_ucc_priority", 100).run_passing());
        for (name, factor, baseline) in [
            ("socket_count", 1.0, &stock),
            ("data_kib", 1.2, &stock),
            ("resident_kib", 1.2, with_ucc.as_ref().unwrap_or(&stock)),
        ] {
            let limit = factor * baseline.get_measurement(name);
            tandem.assert_that(tandem.get_measurement(name) <= limit, &format!("{name} is at most {limit}"));
        }
    }
}

#[test]
fn steady_state_loop_makes_no_allocation_or_system_call() {
    if !cfg!(target_arch = "x86_64") || std::thread::available_parallelism().map_or(1, usize::from) < 2 {
        return skip_test("it needs two x86-64 cores");
    }
    Job::new("steady").env("THREADS", 1).run_passing();
    if Job::new("steady").run_passing().output.contains("cannot trap") {
        skip_test("only allocations were counted, since this kernel cannot trap system calls");
    }
}

#[test]
fn valgrind_finds_no_error_in_tandem() {
    if !check_installed("valgrind") {
        return;
    }
    let job = Job::new("random").wrapper(VALGRIND);
    let outcome = job.env("ROUNDS", select_quick_or_long(30, 1000)).run_passing_on([2]).remove(0);
    let uses_shared_memory = outcome.report().ranks.iter().all(|rank| rank.messages.shared_memory > 0);
    outcome.assert_that(uses_shared_memory, "messages go through shared memory");
}

#[test]
fn memory_scales_with_the_peers_used() {
    /// Ranks of a node read each other's addresses, and Open MPI has its own tables.
    const KIB_PER_IDLE_RANK: f64 = 40.0;
    let (small_rank_count, large_rank_count) = (4, select_quick_or_long(32, 64));
    let [small, large] = [small_rank_count, large_rank_count]
        .map(|rank_count| Job::new("scale").rank_count(rank_count).env("OMPI_MCA_btl", "self").run_passing());
    let limit =
        small.get_measurement("two_peers_data_kib") + KIB_PER_IDLE_RANK * (large_rank_count - small_rank_count) as f64;
    large.assert_that(
        large.get_measurement("two_peers_data_kib") <= limit,
        &format!("a ring uses at most {limit} KiB per rank"),
    );
}

#[test]
fn root_of_an_intercommunicator_reduce_holds_few_inputs() {
    Job::new("resources").args(["intercommunicator_root_holds_few_inputs"]).rank_count(8).run_passing();
}
