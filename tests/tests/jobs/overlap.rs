//! Transfers and collectives that complete while a rank is outside MPI.

use tandem_tests::{Job, Transport};

fn create_job<'a>(case: &str) -> Job<'a> {
    Job::new("overlap").args([case])
}

#[test]
fn either_rank_completes_a_transfer_alone() {
    for (transport, is_thread_multiple) in
        Transport::BOTH.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)])
    {
        let job = create_job("either_rank_completes_alone").env("THREAD_MULTIPLE", is_thread_multiple);
        let report = job.transport(transport).run_passing().report();
        assert!(report.ranks.iter().all(|rank| rank.progress_thread.transfers > 0), "{report:?}");
    }
    create_job("either_rank_completes_alone").env("OMPI_MCA_pml_tandem_single_copy", 0).run_passing();
}

#[test]
fn single_copy_needs_no_thread() {
    let job = create_job("receiver_reads_alone").args(["sender_writes_alone", "thread_does_not_exist"]);
    let report = job.env("OMPI_MCA_pml_tandem_progress_thread", 0).run_passing().report();
    let [sender, receiver] = &report.ranks[..] else { panic!("{report:?}") };
    assert!(receiver.messages.single_copy >= 2 && receiver.progress_thread.wakeups == 0, "{report:?}");
    // A sender that is descheduled before its wait is read from instead.
    assert!(sender.messages.single_copy_writes == 1 || receiver.messages.single_copy == 3, "{report:?}");
}

#[test]
fn cancelled_send_completes_while_the_receiver_is_outside_mpi() {
    create_job("cancelled_send_completes_alone").run_passing();
}

#[test]
fn collectives_complete_with_the_same_result_while_one_rank_is_outside_mpi() {
    for outcome in create_job("collectives_complete_without_one_rank").run_passing_on([2, 5]) {
        outcome.assert_that(
            outcome.report().ranks.iter().any(|rank| rank.progress_thread.schedule_steps > 0),
            "a progress thread runs a step",
        );
    }
}

#[test]
fn user_operation_never_runs_on_the_progress_thread() {
    create_job("user_operation_waits_for_the_rank").run_passing_on([3]);
}

#[test]
fn thread_blocks_signals_and_sleeps_unless_it_can_help() {
    create_job("thread_sleeps_unless_it_can_help").args(["thread_blocks_signals"]).run_passing();
}
