//! Seeded random traffic of messages and collectives.

use tandem_tests::{Job, Transport, select_quick_or_long};

/// The seed is part of the command line that a failure prints.
fn create_job<'a>(variant: u64) -> Job<'a> {
    let seed = std::env::var("TANDEM_TEST_SEED")
        .map_or(0, |text| text.trim().parse().expect("TANDEM_TEST_SEED must be an unsigned integer"));
    Job::new("random").env("SEED", u64::wrapping_add(seed, variant))
}

#[test]
fn one_thread() {
    for rank_count in 2..=4 {
        create_job(rank_count as u64).env("ROUNDS", select_quick_or_long(300, 10_000)).run_passing_on([rank_count]);
    }
}

/// With `TANDEM_TEST_LONG` this is the soak test, which takes 20 minutes in total.
#[test]
fn threads_and_more_ranks_than_cores() {
    let core_count = std::thread::available_parallelism().map_or(2, usize::from);
    for (variant, rank_count) in [(10, 2), (11, (core_count + 1).min(select_quick_or_long(5, 64)))] {
        for transport in Transport::BOTH {
            let job = create_job(variant).rank_count(rank_count).transport(transport).env("THREADS", 3);
            job.env("ROUNDS", 50).env("DURATION", select_quick_or_long(0, 300)).run_passing();
        }
    }
}
