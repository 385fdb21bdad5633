//! `tandem info`, `--stats` and the performance variables.

use serde_json::json;

use crate::user::{CommandAssertions, OPENMPI, User, assert_contains_all, assert_contains_once};

#[test]
fn info_shows_dependencies_and_the_source_of_each_setting() {
    let user = User::new();
    user.write(".openmpi/mca-params.conf", "pml_tandem_priority = 60\n");
    let mut command = user.tandem("info --json");
    let text = command.env("OMPI_MCA_pml_tandem_ucx", "RNDV_THRESH=intra:1k,inter:2k").assert_success().stdout;
    let info: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!(info["openmpi"]["version"], OPENMPI.version());
    assert!(info["openmpi"]["supported"] == true && info["ucx"]["supported"] == true, "{text}");
    assert!(info["selection"]["volunteers"] == false && info["gpu"]["enabled"] == false, "{text}");
    assert!(info["devices"].as_array().unwrap().contains(&json!({"transport": "tcp", "device": "lo", "driver": null})));

    let setting = |name| info["settings"].as_array().unwrap().iter().find(|setting| setting["name"] == name).unwrap();
    assert_eq!(setting("stats")["source"], "default");
    assert_eq!(
        setting("ucx"),
        &json!({"name": "ucx", "value": "RNDV_THRESH=intra:1k,inter:2k", "source": "environment"})
    );
    assert_eq!(setting("priority")["value"], "60");
    assert_contains_all(setting("priority")["source"].as_str().unwrap(), &["mca-params.conf"]);
    assert_contains_all(
        &user.tandem("info").assert_success().stdout,
        &["Vectors", "Auto-select no: UCX has none", "tcp/lo"],
    );
}

#[test]
fn info_shows_the_disable_setting_as_the_reason() {
    let info = User::new().tandem("info").env("OMPI_MCA_pml_tandem_disable", "1").assert_success().stdout;
    assert_contains_all(&info, &["Auto-select no: pml_tandem_disable is set"]);
}

#[test]
fn info_explains_an_unsupported_mpi() {
    let user = User::new();
    user.write_script("bin/mpirun", "echo 'HYDRA build details:\n  Version: 4.0.2'");
    assert_contains_all(
        &user.tandem("info").assert_success().stdout,
        &["not usable", "is MPICH 4.0.2", "needs Open MPI 4.1.x or 5.0.x"],
    );
}

#[test]
fn stats_show_paths_and_unreceived_messages() {
    let user = User::with_probe();
    let stats = user.tandem("run --stats --transports tcp,self -n 3 ./probe").assert_success().stderr;
    assert_contains_once(&stats, "statistics of 3 rank(s) on 1 host(s)");
    let words = stats.split_whitespace().collect::<Vec<_>>().join(" ");
    let unreceived = "at rank 0: source 2, tag 77, 12 bytes";
    assert_contains_all(
        &words,
        &["workers 3 1", "translations 3 1", "2400 bytes", "allreduce", "on 3 rank(s):", unreceived],
    );
}

#[test]
fn performance_variables_count_the_operations() {
    let values = User::with_probe().tandem("run -n 2 ./probe").assert_success().stdout;
    assert_contains_all(
        &values,
        &["_workers 1\n", "_translations 1\n", "_collective_calls 1\n", "_messages_by_ucp 0\n"],
    );
}

#[test]
fn info_shows_the_state_of_each_hook() {
    let info = User::new().tandem("info").env("OMPI_MCA_pml_tandem_hooks", "^tcp-reset").assert_success().stdout;
    let find_line = |name| info.lines().find(|line| line.trim_start().starts_with(name)).unwrap();
    assert_contains_all(find_line("tcp-reset"), &["UCX 1.12 to 1.22", "is off (the `hooks` setting excludes it)"]);
    assert!(find_line("unnamed-segments").ends_with(" on") && find_line("wait-functions").ends_with(" on"), "{info}");
}
