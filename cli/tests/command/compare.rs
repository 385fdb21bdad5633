//! `tandem compare`. These tests check which jobs run and what is shown, not the times.

use std::fs::{self, File};

use crate::user::{CommandAssertions, User, assert_contains_all, assert_contains_once};

#[test]
fn each_stack_runs_the_program_in_turn_with_the_same_input() {
    let user = User::with_probe();
    user.write("input", "text\n");
    user.write_script("rank", "./probe > probe.out && echo $OMPI_MCA_pml $(cat) $(grep -c tandem_ probe.out) >> log");
    let mut command = user.tandem("compare --rounds 3 --against OB1 -n 1 ./rank");
    let table = command.stdin(File::open(user.path("input")).unwrap()).assert_success().stdout;
    assert_contains_all(&table, &["median, s", "spread", "\nob1 ", "\ntandem ", "The speedup over ob1"]);
    let log = fs::read_to_string(user.path("log")).unwrap();
    let runs: Vec<_> = log.lines().map(|line| line.split_once(" text ").unwrap()).collect();
    assert_eq!(runs.iter().map(|run| run.0).collect::<Vec<_>>(), ["ob1", "tandem", "tandem", "ob1", "ob1", "tandem"]);
    assert!(runs.iter().all(|&(pml, variable_count)| (pml == "ob1") == (variable_count == "0")), "{log}");
}

#[test]
fn a_failed_run_is_shown_with_its_output() {
    let user = User::new();
    // mpirun may lose what a rank prints just before it fails.
    user.write_script("rank", "echo output of $OMPI_MCA_pml; if [ $OMPI_MCA_pml = $1 ]; then sleep 1; exit 1; fi");
    let output = user.tandem("compare --rounds 3 --against ob1,ucx -n 1 ./rank ucx").assert_success();
    assert_contains_once(&output.stderr, "the program failed on ucx: exit status: 1");
    assert_contains_once(&output.stderr, "output of ");
    assert_contains_all(&output.stdout, &["ucx            failed", "The speedup over ob1"]);
    user.tandem("compare --against ob1 -n 1 ./rank tandem").assert_failure(&["failed on tandem", "output of tandem"]);
}

#[test]
fn invalid_options_are_rejected_before_launch() {
    let user = User::new();
    user.tandem("compare --mca pml tandem -n 1 touch started").assert_failure(&["--mca pml tandem conflicts"]);
    user.tandem("compare --rounds 2 -n 1 touch started").assert_failure(&["--rounds", "3.."]);
    user.tandem("compare -n 1 --rounds 3 touch started").assert_failure(&["--rounds is tandem's option"]);
    user.tandem("compare --stats -n 1 touch started")
        .assert_failure(&["`tandem compare` has no option --stats; it belongs to `tandem run`"]);
    user.tandem("run --rounds 3 -n 1 touch started")
        .assert_failure(&["`tandem run` has no option --rounds; it belongs to `tandem compare` and `tandem bench`"]);
    assert!(!user.path("started").exists());
    assert_contains_all(&user.tandem("compare --help").assert_success().stdout, &["runs the program several times"]);
}
