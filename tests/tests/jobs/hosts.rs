//! Jobs on several hosts, and faults of the network between them.

use std::time::Duration;

use tandem_tests::{Cluster, Job, check_installed};

#[test]
fn one_rank_per_host() {
    let Some(cluster) = Cluster::new(3) else { return };
    for job in [Job::new("random"), Job::new("collectives").args(["short_sweep"])] {
        let job = job.on_cluster(&cluster, &[1, 1, 1]).run_passing();
        for rank in job.report().ranks {
            job.assert_that(rank.messages.shared_memory == 0 && rank.messages.ucp > 0, "hosts share no memory");
        }
    }
}

/// With a core per rank, waits spin instead of yielding.
#[test]
fn spinning_ranks_on_two_hosts() {
    let Some(cluster) = Cluster::new(2) else { return };
    for job in [Job::new("random"), Job::new("matching"), Job::new("collectives").args(["short_sweep"])] {
        job.on_cluster(&cluster, &[1, 1]).run_passing();
    }
}

#[test]
fn several_ranks_per_host() {
    let Some(cluster) = Cluster::new(3) else { return };
    let job = Job::new("random").on_cluster(&cluster, &[2, 2]).run_passing();
    for rank in job.report().ranks {
        job.assert_that(
            rank.messages.shared_memory > 0 && rank.messages.ucp > 0,
            "one job uses both shared memory and UCP",
        );
    }
    for program in ["matching", "collective_corners", "reductions", "communicators", "errors"] {
        Job::new(program).on_cluster(&cluster, &[2, 1]).run_passing();
    }
    Job::new("collectives").args(["short_sweep"]).on_cluster(&cluster, &[3, 1, 2]).run_passing();
    Job::new("random").env("THREADS", 2).env("ROUNDS", 40).on_cluster(&cluster, &[1, 2]).run_passing();
}

#[test]
fn ucc_runs_collectives_between_hosts() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("faults").args(["default_workload"]).on_cluster(&cluster, &[2, 2]).run_passing();
    job.assert_that(
        job.report().ranks.iter().any(|rank| rank.ucc_call_count() > 0),
        "UCC runs at least one collective",
    );
}

#[test]
fn ranks_mapped_round_robin_to_hosts() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("collectives").args(["short_sweep", "on_reordered_and_overlapping_groups"]);
    job.options(["--map-by", "node"]).on_cluster(&cluster, &[3, 2]).run_passing();
}

#[test]
fn packet_loss_and_delay_change_no_result() {
    if !["nft", "vde_switch", "wirefilter"].into_iter().all(check_installed) {
        return;
    }
    let Some(mut cluster) = Cluster::new(2) else { return };
    cluster.add_packet_loss(0, 1);
    cluster.add_delay(1, 2);
    Job::new("random").env("ROUNDS", 20).on_cluster(&cluster, &[2, 1]).run_passing();
}

#[test]
fn failed_link_is_an_error_that_names_the_peer_and_its_host() {
    const LINK_TIMEOUT: u64 = 5;
    /// The detection time that the manual guarantees.
    const DETECTION_TIMEOUT: Duration = Duration::from_secs(LINK_TIMEOUT + 40);
    let Some(clusters) = [(); 3].map(|()| Cluster::new(2)).into_iter().collect::<Option<Vec<_>>>() else { return };
    // The jobs run concurrently, since they mostly wait for timers.
    let mut jobs = Vec::new();
    for (cluster, case) in clusters.iter().zip(["endless_messages", "endless_collectives", "endless_receive"]) {
        let job = Job::new("faults")
            .args([case])
            .env("OMPI_MCA_pml_tandem_link_timeout", LINK_TIMEOUT)
            .on_cluster(cluster, &[1, 1]);
        let mut running = jobs.first().map_or_else(|| job.start(), |first| job.start_concurrently(first));
        running.wait_for_line("ready");
        cluster.disconnect_host(1);
        jobs.push(running);
    }
    let deadline = std::time::Instant::now() + DETECTION_TIMEOUT;
    for job in jobs.into_iter().rev() {
        let job = job
            .wait_with_timeout(deadline.saturating_duration_since(std::time::Instant::now()))
            .assert_failed_with(&[]);
        let names_peer = |rank| job.output.contains(&format!("rank {rank} on host host{rank}"));
        job.assert_that(names_peer(0) || names_peer(1), "the error names the peer and its host");
        job.assert_that(!job.output.contains("FAILED"), "no call succeeds with wrong data");
    }
}

#[test]
fn rank_that_computes_while_messages_queue_is_not_reported_unreachable() {
    let Some(cluster) = Cluster::new(2) else { return };
    let job = Job::new("faults").args(["receiver_sleeps_outside_mpi"]).env("OMPI_MCA_pml_tandem_link_timeout", 1);
    job.on_cluster(&cluster, &[1, 1]).run_passing();
}
