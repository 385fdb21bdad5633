//! tandem installed for a site, under plain mpirun.

use std::process::Command;

use crate::user::{CommandAssertions, User, assert_contains_all};

const ON_TANDEM: &str = "pml_tandem_workers 1";
/// Makes automatic selection accept the loopback interface, the only device of these jobs, as it would InfiniBand.
const ACCEPT_LOOPBACK: &str = "--mca pml_tandem_volunteer_transports tcp --mca pml_tandem_volunteer_drivers any";

fn install_for_site() -> User {
    let user = User::with_probe();
    user.tandem("install --prefix site").assert_success();
    user
}

fn build_mpirun_command(user: &User, arguments: &str) -> Command {
    build_site_command(user, "mpirun", arguments)
}

fn build_site_command(user: &User, program: &str, arguments: &str) -> Command {
    let mut command = user.command(program);
    let path = format!("{}:SYSTEM_DEFAULT", user.path("site/lib/openmpi").display());
    command.env("OMPI_MCA_opal_mca_base_component_path", path).args(arguments.split_whitespace());
    command
}

#[test]
fn tandem_is_not_selected_on_tcp_and_logs_the_reason_only_if_verbose() {
    let user = install_for_site();
    let quiet = build_mpirun_command(&user, "-n 2 ./probe").assert_success();
    assert!(!quiet.stdout.contains(ON_TANDEM) && !quiet.stderr.contains("tandem"), "{}", quiet.stderr);
    let verbose = build_mpirun_command(&user, "--mca pml_base_verbose 10 -n 2 ./probe").assert_success().stderr;
    assert_contains_all(
        &verbose,
        &["is disqualified: UCX has none of the volunteer_transports", "tcp/lo", "component ob1 selected"],
    );
    let fallback = build_mpirun_command(&user, "--mca pml tandem,ob1 -n 2 ./probe").assert_success().stdout;
    assert!(!fallback.contains(ON_TANDEM), "{fallback}");
}

#[test]
fn explicit_selection_overrides_priority() {
    let arguments = "--mca pml tandem --mca pml_tandem_priority 0 -n 2 ./probe";
    assert_contains_all(&build_mpirun_command(&install_for_site(), arguments).assert_success().stdout, &[ON_TANDEM]);
}

#[test]
fn disable_setting_overrides_explicit_selection() {
    let user = install_for_site();
    let mut command = build_mpirun_command(&user, "-n 2 ./probe");
    command.envs([("OMPI_MCA_pml", "tandem"), ("OMPI_MCA_coll", "tandem"), ("OMPI_MCA_osc", "tandem")]);
    assert_contains_all(&command.assert_success().stdout, &[ON_TANDEM]);
    let disabled = command.env("OMPI_MCA_pml_tandem_disable", "1").assert_success().stdout;
    assert!(!disabled.contains(ON_TANDEM), "{disabled}");
}

#[test]
fn default_priority_is_just_above_stock_ucx() {
    let user = install_for_site();
    // Some packages of Open MPI exclude pml/ucx in their parameter file.
    let with_stock_ucx = format!(
        "{ACCEPT_LOOPBACK} --mca pml ^cm --mca pml_ucx_tls any --mca pml_ucx_devices any --mca pml_base_verbose 10"
    );
    assert_contains_all(
        &build_mpirun_command(&user, &format!("{with_stock_ucx} -n 2 ./probe")).assert_success().stdout,
        &[ON_TANDEM],
    );
    let lower_priority =
        build_mpirun_command(&user, &format!("{with_stock_ucx} --mca pml_tandem_priority 50 -n 2 ./probe"))
            .assert_success();
    assert_contains_all(&lower_priority.stderr, &["offers priority 50: UCX has tcp/lo", "component ucx selected"]);
}

/// Open MPI aborts these ranks. mpirun sometimes crashes or hangs on an abort during `MPI_Init`, with the stock
/// components too, and plain mpirun has no watchdog, so the command has a timeout.
#[test]
fn ranks_with_different_pmls_abort_with_a_message() {
    let user = install_for_site();
    for pmls in [["tandem", "ob1"], ["ob1", "tandem"]] {
        let job = pmls.map(|pml| format!("-n 1 ./logged env OMPI_MCA_pml={pml} ./probe")).join(" : ");
        let mut command = build_site_command(&user, "timeout", &format!("--kill-after=1 20 mpirun {job}"));
        let rank_output = user.assert_job_aborts(&mut command, &["selected pml tandem", "selected pml ob1"]);
        assert!(!rank_output.contains(ON_TANDEM), "{rank_output}");
    }
}
