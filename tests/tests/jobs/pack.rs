//! `MPI_Pack`, `MPI_Unpack` and `MPI_Sendrecv_replace`.

use tandem_tests::{Job, check_installed, program};

#[test]
fn random_layouts_are_packed_by_their_plans() {
    for outcome in Job::new("pack").run_passing_on([1, 3]) {
        assert_eq!(outcome.report().ranks[0].packed_bytes as f64, outcome.get_measurement("packed_bytes"));
    }
}

#[test]
fn profiling_tool_sees_the_calls() {
    let wrapper = ["env".into(), format!("LD_PRELOAD={}", program::build_preload_library("pack_profiler").display())];
    let job = Job::new("pack").args(["packed_bytes_are_the_typemap_in_order"]).env("ROUNDS", 20).wrapper(wrapper);
    let outcome = job.rank_count(1).run_passing();
    assert_eq!(outcome.get_measurement("profiled_call_count"), 20.0);
    assert_eq!(outcome.report().ranks[0].packed_bytes as f64, outcome.get_measurement("packed_bytes"));
}

#[test]
fn function_that_is_resolved_after_init_uses_the_plan() {
    let report = Job::new("pack").args(["function_is_resolved_after_init"]).run_passing().report();
    assert_eq!(report.ranks[0].packed_bytes, 8);
}

#[test]
fn both_fortran_modules_use_the_plan() {
    if check_installed("gfortran") {
        let report = Job::from_executable(program::build_fortran("pack_fortran")).run_passing().report();
        assert!(report.ranks.iter().all(|rank| rank.packed_bytes == 2 * 2 * 4000), "{report:?}");
    }
}
