//! What `tandem run` passes to mpirun, and what it rejects.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::user::{CommandAssertions, User, assert_contains_all};

fn get_rank_parameter(command: &mut Command, name: &str) -> String {
    command.args(["-n", "1", "printenv", &format!("OMPI_MCA_{name}")]).assert_success().stdout.trim().to_owned()
}

fn find_unpacked_library(command: &mut Command) -> PathBuf {
    let path = get_rank_parameter(command, "opal_mca_base_component_path");
    PathBuf::from(path.split(':').next().unwrap()).join("mca_pml_tandem.so").canonicalize().unwrap()
}

#[test]
fn arguments_are_passed_unchanged_in_every_application_context() {
    let user = User::new();
    let mut command = user.tandem("run -n 1 printf %s| --help --stats");
    command.args(["a b", "$HOME;*"]).arg(OsStr::from_bytes(b"\xff")).args([":", "-n", "1", "touch", "second"]);
    assert_eq!(command.output().unwrap().stdout, b"--help|--stats|a b|$HOME;*|\xff|");
    assert!(user.path("second").exists());
}

#[test]
fn stdin_and_exit_status_are_forwarded() {
    let user = User::new();
    user.write("input", "7\n");
    let mut command = user.tandem("run -n 1 sh -c");
    command.arg("read status; exit $status").stdin(File::open(user.path("input")).unwrap());
    assert_eq!(command.run_to_completion().code, Some(7));
}

#[test]
fn signals_reach_the_ranks() {
    let user = User::new();
    user.write_script("rank", "trap 'touch signalled; exit' USR1\necho $PPID\nwhile :; do sleep 0.1; done");
    let mut command = user.command("sh");
    command.args(["-c", "echo $$; exec \"$0\" run -n 1 ./rank", crate::user::TANDEM]);
    let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
    let (command_pid, launcher_pid) = (lines.next().unwrap().unwrap(), lines.next().unwrap().unwrap());
    assert_eq!(command_pid, launcher_pid);
    // A rank may print before mpirun is ready to forward signals.
    while !user.path("signalled").exists() && job.try_wait().unwrap().is_none() {
        _ = kill_process(Pid::from_raw(command_pid.parse().unwrap()).unwrap(), Signal::USR1);
        std::thread::sleep(Duration::from_millis(300));
    }
    job.wait().unwrap();
    assert!(user.path("signalled").exists());
}

#[test]
fn options_become_parameters() {
    let user = User::new();
    let mut command = user.tandem("run --ucx A=1 --stats --ucx=B=2 --cuda --interface lo --report r.json -n 1 env");
    let report = format!("pml_tandem_report={}\n", user.path("r.json").display());
    assert_contains_all(
        &command.env("OMPI_MCA_pml_tandem_ucx", "A=0").assert_success().stdout,
        &["_pml=tandem\n", "_ucx=A=0;A=1;B=2\n", "_stats=1\n", "_interface=lo\n", "opal_cuda_support=1\n", &report],
    );
    user.tandem("run -n 1 --stats true").assert_failure(&["--stats", "before mpirun's"]);
    user.tandem("run --report absent/r.json -n 1 true").assert_failure(&["cannot write the report", "absent/r.json"]);
}

#[test]
fn user_parameters_are_preserved() {
    let user = User::new();
    assert_eq!(get_rank_parameter(&mut user.tandem("run"), "osc"), "tandem");
    assert_eq!(get_rank_parameter(&mut user.tandem("run --mca osc sm"), "osc"), "sm");
    assert_eq!(get_rank_parameter(user.tandem("run").env("OMPI_MCA_coll", "^han"), "coll"), "^han");
    let path = "opal_mca_base_component_path";
    let inherited = get_rank_parameter(user.tandem("run").env("OMPI_MCA_mca_base_component_path", "/custom"), path);
    assert!(inherited.ends_with("/lib/openmpi:/custom"), "{inherited}");
    assert_eq!(get_rank_parameter(&mut user.tandem(&format!("run --mca {path} /custom")), path), inherited);
}

#[test]
fn selecting_stock_components_is_rejected() {
    let user = User::new();
    user.tandem("run --mca pml ob1 -n 1 true").assert_failure(&["--mca pml ob1", "plain mpirun"]);
    user.tandem("run -n 1 true : -x OMPI_MCA_pml=ucx -n 1 true").assert_failure(&["pml ucx"]);
    user.tandem("run -n 1 true").env("OMPI_MCA_pml", "ucx").assert_failure(&["OMPI_MCA_pml=ucx"]);
    user.tandem("run --mca coll ^tandem -n 1 true").assert_failure(&["excludes tandem"]);
    user.tandem("run -n 1 true").env("OMPI_MCA_coll", "basic,libnbc").assert_failure(&["excludes tandem"]);
    assert_eq!(get_rank_parameter(user.tandem("run").env("OMPI_MCA_pml", "^ucx"), "pml"), "tandem");
    user.tandem("run --mca pml tandem -n 1 true").assert_success();
}

#[test]
fn disable_setting_stops_the_command_before_launch() {
    let user = User::new();
    let mut command = user.tandem("run -n 1 touch started");
    command.env("OMPI_MCA_pml_tandem_disable", "Y").assert_failure(&["pml_tandem_disable=Y is set in the environment"]);
    user.tandem("run --mca pml_tandem_disable 1 -n 1 touch started")
        .assert_failure(&["on the command line", "plain mpirun"]);
    user.write(".openmpi/mca-params.conf", "pml_tandem_disable = 1\n");
    user.tandem("run -n 1 touch started").assert_failure(&[".openmpi/mca-params.conf"]);
    assert!(!user.path("started").exists());
    command.env("OMPI_MCA_pml_tandem_disable", "0").assert_success();
    assert!(user.path("started").exists());
}

#[test]
fn unsupported_mpi_is_reported_and_not_replaced() {
    let user = User::new();
    user.write_script("bin/mpirun", "echo 'mpirun (Open MPI) 4.0.7'");
    user.tandem("run -n 1 true").assert_failure(&[
        "bin/mpirun is Open MPI 4.0.7",
        "needs Open MPI 4.1.x or 5.0.x",
        "tandem demo",
    ]);
    user.write_script(".cache/tandem/openmpi-5.0.11/bin/mpirun", "echo private");
    user.tandem("run -n 1 true").assert_failure(&["Open MPI 4.0.7", "openmpi-5.0.11/bin"]);
    assert_eq!(user.tandem("run -n 1 true").env("PATH", user.path("empty")).assert_success().stdout, "private\n");
}

#[test]
fn missing_mpi_error_says_how_to_install_one() {
    let user = User::new();
    user.tandem("run -n 1 true").env("PATH", user.path("empty")).assert_failure(&["no mpirun on PATH", "tandem demo"]);
    user.tandem("demo").env("PATH", user.path("empty")).assert_failure(&["cannot install", "python3"]);
    assert!(!user.path(".cache/tandem/openmpi.partial").exists());
}

#[test]
fn remote_hosts_cause_a_local_cache_warning_unless_tandem_cache_is_set() {
    let user = User::new();
    user.write_script("bin/mpirun", "echo 'mpirun (Open MPI) 5.0.11'");
    assert_contains_all(&user.tandem("run --host a,b true").assert_success().stderr, &["local disk", "TANDEM_CACHE"]);
    assert_eq!(user.tandem("run --host localhost:2 true").assert_success().stderr, "");
    assert_eq!(user.tandem("run --host=localhost true").assert_success().stderr, "");
    assert_eq!(user.tandem("run --host a,b true").env("TANDEM_CACHE", "chosen").assert_success().stderr, "");
}

#[test]
fn concurrent_first_runs_unpack_one_library() {
    let user = User::new();
    user.write_script(
        "bin/mpirun",
        "echo 'mpirun (Open MPI) 5.0.11'; stat -Lc %i ~/.cache/tandem/*/lib/openmpi/* 2>&1; :",
    );
    let runs: Vec<_> = (0..8).map(|_| user.tandem("run x").stdout(Stdio::piped()).spawn().unwrap()).collect();
    let mut outputs: Vec<_> = runs.into_iter().map(|run| run.wait_with_output().unwrap()).collect();
    outputs.dedup();
    let [output] = &outputs[..] else { panic!("{outputs:?}") };
    let inodes: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().skip(1).collect();
    assert!(output.status.success() && inodes == [inodes[0]; 4], "{output:?}");
}

#[test]
fn corrupt_library_is_unpacked_again() {
    let user = User::new();
    let library = find_unpacked_library(&mut user.tandem("run"));
    let original = fs::read(&library).unwrap();
    fs::write(&library, &original[..100]).unwrap();
    assert!(fs::read(find_unpacked_library(&mut user.tandem("run"))).unwrap() == original);
}

#[test]
fn only_the_owner_can_modify_the_library() {
    let user = User::new();
    let mut with_zero_umask = user.command("sh");
    with_zero_umask.args(["-c", "umask 0; exec \"$0\" run \"$@\"", crate::user::TANDEM]);
    let library = find_unpacked_library(&mut with_zero_umask);
    for path in library.ancestors().take(5) {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o022, 0, "{}", path.display());
    }
    fs::set_permissions(user.path(".cache"), Permissions::from_mode(0o777)).unwrap();
    user.tandem("run -n 1 true").assert_failure(&[".cache is world-writable", "TANDEM_CACHE"]);
}

#[test]
fn mpi4py_libmpi_is_set_for_the_private_openmpi() {
    let user = User::new();
    user.write_script(".cache/tandem/openmpi-5.0.11/bin/mpirun", "echo $MPI4PY_LIBMPI");
    let mut command = user.tandem("run -n 1 true");
    assert_contains_all(
        &command.env("PATH", user.path("empty")).assert_success().stdout,
        &["openmpi-5.0.11/lib/libmpi.so.40"],
    );
    assert_eq!(command.env("MPI4PY_LIBMPI", "chosen").assert_success().stdout, "chosen\n");
}
