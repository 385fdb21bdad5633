//! `tandem bench`. These tests check that results are produced and written, not their values.

use std::fs;

use crate::user::{CommandAssertions, User, assert_contains_all};

#[test]
fn results_are_written_as_table_json_csv_and_svg() {
    let user = User::new();
    let mut command = user.tandem("bench --quick --against ob1 --json b.json --csv b.csv --svg b.svg --only");
    let table = command.arg("Datatypes/halo, collectives/barrier").assert_success().stdout;
    assert_contains_all(&table, &["halo", "64 KiB", "barrier", "ob1", "tandem"]);

    let json = user.read_json("b.json");
    let results = json["results"].as_array().unwrap();
    assert_eq!(results.len(), 4);
    for result in results {
        let [stock, tandem] = ["ob1", "tandem"].map(|stack| result["values"][stack].as_f64().unwrap());
        assert!((result["gain"].as_f64().unwrap() * tandem / stock - 1.0).abs() < 1e-9, "{result}");
    }
    assert_eq!(json["reports"]["datatypes"]["ranks"][1]["workers"], 1);

    let csv = fs::read_to_string(user.path("b.csv")).unwrap();
    assert_eq!(csv.lines().count(), 1 + 2 * results.len());
    assert_contains_all(&csv, &["\ndatatypes,halo,2048,us,tandem,"]);
    assert_contains_all(&fs::read_to_string(user.path("b.svg")).unwrap(), &["<polyline", "datatypes: halo", "</svg>"]);
}

#[test]
fn every_kind_of_case_receives_correct_data_on_three_ranks() {
    let user = User::new();
    let only = "rate,applications/lammps,irregular,persistent/scan,matching/posted,threads,buffers/late,windows,packing/halo,\
         typed/column,overlap";
    user.tandem(&format!("bench --quick --against ob1 --json b.json --only {only} -n 3")).assert_success();
    let json = user.read_json("b.json");
    assert_eq!(json["reports"]["irregular"]["ranks"].as_array().unwrap().len(), 3);
    for result in json["results"].as_array().unwrap() {
        assert!(result["values"]["tandem"].as_f64().is_some_and(|value| value > 0.0), "{result}");
    }
}

#[test]
fn a_node_has_one_active_pair_after_traffic_between_all_ranks() {
    let user = User::new();
    user.tandem("bench --quick --against ob1 --json b.json --only rate --node 5 --thread-multiple").assert_success();
    let json = user.read_json("b.json");
    let ranks = json["reports"]["rate"]["ranks"].as_array().unwrap();
    let counts: Vec<_> = ranks.iter().map(|rank| rank["messages"]["shared_memory"].as_u64().unwrap()).collect();
    assert!(counts.len() == 5 && counts[..3].iter().all(|count| (256..300).contains(count)), "{counts:?}");
    assert!(counts[3] > counts[0] + 64, "{counts:?}");
    assert!(json["results"][0]["values"]["tandem"].as_f64().is_some_and(|value| value > 0.0), "{json}");
}

#[test]
fn closed_stdout_pipe_prints_no_error() {
    let (_, writer) = std::io::pipe().unwrap();
    assert_eq!(User::new().tandem("bench --list").stdout(writer).run_to_completion().stderr, "");
}

#[test]
fn invalid_options_are_rejected_before_launch() {
    let user = User::new();
    user.tandem("bench --only latncy").assert_failure(&["no group `latncy`", "latency, bandwidth"]);
    user.tandem("bench --only datatypes/helo").assert_failure(&["no case `datatypes/helo`", "halo"]);
    user.tandem("bench --quick --only large").assert_failure(&["large does not run with --quick"]);
    user.tandem("bench --node 4 -n 2").assert_failure(&["--node", "cannot be used with"]);
    user.tandem("bench --svg absent/b.svg").assert_failure(&["cannot write absent/b.svg"]);
}
