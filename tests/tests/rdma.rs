//! Jobs over verbs, between two hosts of a QEMU guest with a Soft-RoCE device.

use tandem_tests::{Guest, Job};

#[derive(PartialEq)]
enum Pml {
    Forced,
    Automatic,
}

#[derive(PartialEq)]
enum Osc {
    Default,
    WithoutUcx,
}

/// The values of `opal_common_ucx_opal_mem_hooks`.
enum MemoryHooks {
    Ucx = 0,
    Opal = 1,
}

/// Releases registered buffers in every way, and checks that the next transfer uses the new pages.
///
/// The parameters determine which library intercepts `munmap` and similar calls, and whether it notifies UCX.
fn test_invalidation(pml: Pml, osc: Osc, hooks: MemoryHooks) {
    let Some(guest) = Guest::get() else { return };
    let mut job = Job::new("rdma").env("OMPI_MCA_opal_common_ucx_opal_mem_hooks", hooks as u8);
    if pml == Pml::Automatic {
        job = job.with_installed_tandem();
    }
    if osc == Osc::WithoutUcx {
        job = job.env("OMPI_MCA_osc", "^ucx");
    }
    guest.run_passing(&job, &[1, 1]);
}

#[test]
fn invalidation_with_forced_pml_default_osc_and_opal_hooks() {
    test_invalidation(Pml::Forced, Osc::Default, MemoryHooks::Opal);
}

#[test]
fn invalidation_with_forced_pml_default_osc_and_ucx_hooks() {
    test_invalidation(Pml::Forced, Osc::Default, MemoryHooks::Ucx);
}

#[test]
fn invalidation_with_forced_pml_no_osc_ucx_and_opal_hooks() {
    test_invalidation(Pml::Forced, Osc::WithoutUcx, MemoryHooks::Opal);
}

#[test]
fn invalidation_with_forced_pml_no_osc_ucx_and_ucx_hooks() {
    test_invalidation(Pml::Forced, Osc::WithoutUcx, MemoryHooks::Ucx);
}

#[test]
fn invalidation_with_automatic_pml_default_osc_and_opal_hooks() {
    test_invalidation(Pml::Automatic, Osc::Default, MemoryHooks::Opal);
}

#[test]
fn invalidation_with_automatic_pml_default_osc_and_ucx_hooks() {
    test_invalidation(Pml::Automatic, Osc::Default, MemoryHooks::Ucx);
}

#[test]
fn invalidation_with_automatic_pml_no_osc_ucx_and_opal_hooks() {
    test_invalidation(Pml::Automatic, Osc::WithoutUcx, MemoryHooks::Opal);
}

#[test]
fn invalidation_with_automatic_pml_no_osc_ucx_and_ucx_hooks() {
    test_invalidation(Pml::Automatic, Osc::WithoutUcx, MemoryHooks::Ucx);
}

#[test]
fn buffers_with_untouched_read_only_and_unregistrable_pages() {
    let Some(guest) = Guest::get() else { return };
    let cases =
        ["untouched_pages", "read_only_pages", "unregistrable_page_at_sender", "unregistrable_page_at_receiver"];
    guest.run_passing(&Job::new("rdma").args(cases), &[1, 2]);
}

#[test]
fn messages_of_all_sizes_and_modes() {
    let Some(guest) = Guest::get() else { return };
    let outcome = guest.run_passing(&Job::new("messages"), &[1, 1]);
    for rank in outcome.report().ranks {
        outcome.assert_that(rank.messages.ucp > 0 && rank.messages.shared_memory == 0, "messages use only the network");
    }
}

#[test]
fn derived_datatypes() {
    let Some(guest) = Guest::get() else { return };
    guest.run_passing(&Job::new("datatypes").env("ROUNDS", 30), &[1, 1]);
}

#[test]
fn collectives_use_ucc_and_node_leaders() {
    let Some(guest) = Guest::get() else { return };
    let outcome = guest.run_passing(&Job::new("ucc"), &[2, 1]);
    let collectives = &outcome.report().ranks[0].collectives;
    for path in ["ucc", "leaders+ucc"] {
        outcome.assert_that(
            collectives.iter().any(|each| each.path == path),
            &format!("a collective uses the path {path}"),
        );
    }
}

#[test]
fn one_sided_calls_between_hosts() {
    let Some(guest) = Guest::get() else { return };
    for job in [Job::new("rdma").args(["one_sided_calls_use_rdma"]), Job::new("random_epochs").env("ROUNDS", 6)] {
        let outcome = guest.run_passing(&job, &[1, 1]);
        outcome
            .assert_that(outcome.report().ranks.iter().any(|rank| rank.one_sided.rdma > 0), "UCP's put or get is used");
    }
}

#[test]
fn small_dev_shm() {
    let Some(guest) = Guest::get() else { return };
    guest.run_passing_with_shm_size(&Job::new("ucc"), &[2, 1], "4k");
}
