//! Open MPI's own collectives, with which it creates communicators, and the ids that it assigns.

use tandem_tests::Job;

#[test]
fn creation_overlaps_other_collectives() {
    Job::new("communicator_creation").run_passing_matrix();
}

#[test]
fn slow_collective_on_a_reused_id_is_no_mismatch() {
    Job::new("communicator_creation").args(["slow_collective_on_a_reused_id"]).rank_count(4).run_passing();
}
