//! The detection of Open MPI's release series, and a quick set of jobs for Open MPI 4.1.

use std::path::Path;
use std::process::Command;

use tandem_tests::{Cluster, Job, Transport, get_tandem_path, is_openmpi_4, program};

fn create_job_with_version(version: &str) -> Job<'static> {
    let preload = format!("LD_PRELOAD={}", program::build_preload_library("other_release").display());
    Job::new("ring").rank_count(1).wrapper(["env".into(), preload, format!("LIBRARY_VERSION={version}")])
}

#[test]
fn unsupported_series_is_rejected_with_its_version() {
    for version in ["4.0.7", "4.10.1", "6.0.0"] {
        let expected = format!("this is Open MPI v{version}; tandem needs Open MPI 4.1.x or 5.0.x");
        create_job_with_version(version).run().assert_failed_with(&[&expected]);
    }
}

#[test]
fn layout_of_another_series_is_rejected_with_the_version() {
    let version = if is_openmpi_4() { "5.0.99" } else { "4.1.99" };
    let expected = format!("Open MPI v{version} has a mca_coll_base_module_t of");
    create_job_with_version(version).run().assert_failed_with(&[&expected, "tandem needs a build"]);
}

/// One job of each kind. The other test binaries have the full matrices.
mod openmpi_4 {
    use super::*;

    fn create_job(name: &str) -> Job<'static> {
        assert!(is_openmpi_4(), "TANDEM_TEST_OPENMPI must be the prefix of an Open MPI 4.1");
        Job::new(name)
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn messages() {
        for name in ["messages", "matching", "requests", "errors", "threads"] {
            create_job(name).run_passing();
        }
        create_job("random").rank_count(3).transport(Transport::Tcp).run_passing();
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn collectives() {
        create_job("collectives").args(["short_sweep"]).rank_count(3).run_passing();
        for name in ["reductions", "communicator_creation"] {
            create_job(name).run_passing();
        }
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn one_sided_calls() {
        for transport in Transport::BOTH {
            create_job("one_sided").transport(transport).run_passing();
        }
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn packing() {
        let outcome = create_job("pack").run_passing();
        assert_eq!(outcome.report().ranks[0].packed_bytes as f64, outcome.get_measurement("packed_bytes"));
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn singleton() {
        create_job("random").singleton().run_passing();
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn two_hosts() {
        let Some(cluster) = Cluster::new(2) else { return };
        let outcome = create_job("random").on_cluster(&cluster, &[2, 2]).run_passing();
        for rank in outcome.report().ranks {
            outcome.assert_that(rank.messages.shared_memory > 0 && rank.messages.ucp > 0, "both transports are used");
        }
    }

    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn operation_of_the_cxx_bindings() {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/cxx_operator.cpp");
        let program = program::build_program("c++", &source, &["-w"], &["-lmpi_cxx", "-lmpi"]);
        let outcome = Job::from_executable(program).run_passing();
        assert_eq!(outcome.output.matches("products 6 25\n").count(), 2, "{}", outcome.output);
    }

    /// Uses the `mpirun` on `PATH`, as a user's command does.
    #[test]
    #[ignore = "needs Open MPI 4.1"]
    fn demo() {
        let _lock = tandem_tests::acquire_job_lock();
        let output = Command::new("timeout").arg("300").arg(get_tandem_path()).arg("demo").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.starts_with("Open MPI 4.1."), "{output:?}");
        assert!(text.contains("UCP workers 1,") && !text.contains("ucx+ucc"), "{text}");
    }
}
