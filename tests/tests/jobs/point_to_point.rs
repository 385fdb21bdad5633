//! Point-to-point messages: send modes, matching, requests, datatypes and errors.

use tandem_tests::{Job, Transport, select_quick_or_long};

#[test]
fn messages() {
    Job::new("messages").run_passing_matrix();
}

#[test]
fn fragments_may_exceed_the_tcp_segment_and_the_eager_limit() {
    let job = Job::new("messages").transport(Transport::Tcp).env("OMPI_MCA_pml_tandem_tcp_eager_limit", "32k");
    job.env("UCX_TCP_TX_SEG_SIZE", "8k").run_passing();
}

#[test]
fn matching() {
    Job::new("matching").run_passing_matrix();
}

#[test]
fn wildcard_receive_gets_the_probed_message() {
    Job::new("matching").args(["wildcard_receive_gets_the_probed_message"]).rank_count(3).run_passing();
}

#[test]
fn starting_sends_advances_queued_ones() {
    let job = Job::new("matching").args(["starting_sends_advances_queued_ones"]);
    job.env("OMPI_MCA_pml_tandem_progress_thread", 0).run_passing();
}

#[test]
fn hundred_thousand_posted_and_unexpected() {
    Job::new("matching").args(["hundred_thousand_posted_and_unexpected"]).run_passing_on([2]);
}

#[test]
fn requests() {
    Job::new("requests").run_passing_matrix();
}

#[test]
fn datatypes() {
    Job::new("datatypes").env("ROUNDS", select_quick_or_long(300, 20_000)).run_passing_on([2]);
}

#[test]
fn errors() {
    Job::new("errors").run_passing_matrix();
}

#[test]
fn fatal_truncation_reports_source_tag_and_both_sizes() {
    for transport in Transport::BOTH {
        let job = Job::new("errors").args(["fatal_truncation"]).transport(transport);
        job.run().assert_failed_with(&["rank 1", "8765", "4321", "1234"]);
    }
}

#[test]
fn small_tcp_messages_are_read_ahead() {
    let job = Job::new("read_ahead").transport(Transport::Tcp);
    assert!(job.run_passing().get_measurement("read_ahead_count") > 100.0);
    assert_eq!(
        job.env("OMPI_MCA_pml_tandem_hooks", "^read-ahead").run_passing().get_measurement("read_ahead_count"),
        0.0
    );
}

#[test]
fn network_messages_that_are_ready_together_are_coalesced() {
    let count_coalesced = |case| {
        let job = Job::new("coalescing").args([case]).transport(Transport::Tcp).env("UCX_TCP_SNDBUF", "64k");
        job.env("OMPI_MCA_pml_tandem_progress_thread", 0).run_passing().report().ranks[0].messages.coalesced
    };
    assert!(count_coalesced("startall_mixes_sizes_layouts_and_modes") >= 100);
    assert!(count_coalesced("flood_meets_backpressure") >= 100);
    assert!(count_coalesced("neighbor_has_two_edges") >= 2);
    assert_eq!(count_coalesced("single_send_is_not_delayed"), 0);
}
