//! The data of `--profile`, which the report also has. `report/` tests the page and the limits.

use serde_json::{Value, json};
use tandem_tests::Job;

fn run_profiled(job: Job) -> Value {
    job.options(["--profile", "profile.html"]).run_passing().report().profile
}

/// 33 ranks need two levels of the tree that merges the records.
#[test]
fn calls_and_bytes_are_counted_by_operation_size_communicator_and_peer() {
    for rank_count in [3, 33] {
        let profile = run_profiled(Job::new("profile").args(["known_traffic"]).rank_count(rank_count));
        let expected_usages = [
            ("MPI_Send", 4096, 1, 4000),
            ("MPI_Start of MPI_Send_init", 64, 3, 120),
            ("MPI_Waitall", 64, 3, 0),
            ("MPI_Recv", 16, 1, 8),
            ("MPI_Gather", 64, 1, 20),
            ("MPI_Put", 1024, 1, 400),
            ("MPI_Win_fence", 0, 2, 0),
        ];
        for (name, size_class, calls, bytes) in expected_usages {
            let usage = &profile["operations"][name][size_class.to_string()];
            assert_eq!([&usage["calls"], &usage["bytes"]], [calls * rank_count, bytes * rank_count], "{name}");
        }
        let named = &profile["communicators"][format!("<script>alert(1)</script> of size {rank_count}")];
        assert_eq!(named["calls"], 3 * rank_count);
        assert_eq!(profile["ranks"].as_object().unwrap().len(), rank_count);
        assert_eq!(Vec::from_iter(profile["datatypes"].as_object().unwrap().values()), [&json!(4000 * rank_count)]);
        for (row, column) in (0..rank_count).flat_map(|row| (0..rank_count).map(move |column| (row, column))) {
            let parts = [
                (true, 4),
                (column == 0, 20),
                (column == (row + 1) % rank_count, 528),
                (row == (column + 1) % rank_count, 4000),
            ];
            let expected: u64 = parts.iter().filter(|part| part.0).map(|part| part.1).sum();
            assert_eq!(profile["matrix"][row.to_string()][column.to_string()], expected, "{row} to {column}");
        }
    }
}

#[test]
fn the_late_rank_is_named() {
    for (case, title) in [
        ("late_for_allreduce", "Rank 1 is late for MPI_Allreduce"),
        ("late_for_nonblocking_allreduce", "Rank 1 is late for MPI_Iallreduce"),
        ("late_for_messages", "Rank 1 is late for point-to-point messages"),
    ] {
        let profile = run_profiled(Job::new("profile").args([case]).rank_count(3));
        assert!(profile["findings"].as_array().unwrap().iter().any(|finding| finding["title"] == title), "{profile:#}");
    }
}

/// These programs check their own results, in nearly every call that has a wrapper.
#[test]
fn wrapped_calls_give_the_same_results() {
    for (job, operations) in [
        (Job::new("collectives").args(["short_sweep"]), ["MPI_Ialltoallw", "MPI_Scatterv"]),
        (Job::new("requests"), ["MPI_Waitsome", "MPI_Testany"]),
        (Job::new("messages"), ["MPI_Isend", "MPI_Start of MPI_Send_init"]),
        (Job::new("one_sided"), ["MPI_Fetch_and_op", "MPI_Win_flush"]),
        (Job::new("pack"), ["MPI_Unpack", "MPI_Sendrecv_replace"]),
    ] {
        let profile = run_profiled(job);
        operations.iter().for_each(|name| assert!(profile["operations"][name].is_object(), "{name} is missing"));
    }
}
