//! Settings take effect in real jobs, and invalid ones abort the job with one message.

use crate::user::{CommandAssertions, User, assert_contains_all, assert_contains_once, skip_test};

fn assert_rejected_once(options: &str, phrases: &[&str]) {
    let user = User::with_probe();
    let rank_output =
        user.assert_job_aborts(&mut user.tandem(&format!("run {options} -n 3 ./logged ./probe")), phrases);
    assert_contains_once(&rank_output, phrases[0]);
}

#[test]
fn misspelled_setting_error_suggests_the_nearest_name() {
    assert_rejected_once("--mca pml_tandem_interfce lo", &["no setting `interfce`", "nearest is `interface`"]);
    assert_rejected_once("--mca coll_tandem_stats 1", &["start with `pml_tandem_`"]);
    let user = User::with_probe();
    user.write(".openmpi/mca-params.conf", "# pml_tandem_old = 1\npml_tandem_stat = 1\n");
    user.assert_job_aborts(&mut user.tandem("run -n 2 ./logged ./probe"), &["nearest is `stats`"]);
}

#[test]
fn unknown_key_error_suggests_the_nearest_name() {
    assert_rejected_once(
        "--ucx TCP_TX_SEG_SIZ=32k",
        &["no parameter `TCP_TX_SEG_SIZ`", "nearest is `TCP_TX_SEG_SIZE`"],
    );
    assert_rejected_once("--ucx IB_RX_QUEU_LEN=1", &["nearest is `IB_RX_QUEUE_LEN`"]);
    assert_rejected_once("--transports tpc,self", &["no transport `tpc`", "nearest is `tcp`"]);
}

#[test]
fn invalid_value_error_names_the_expected_values() {
    assert_rejected_once("--ucx TCP_TX_SEG_SIZE=big", &["big", "TCP_TX_SEG_SIZE", "memory units"]);
    assert_rejected_once("--ucx IB_RX_QUEUE_LEN=8k", &["`8k`", "unsigned integer"]);
    assert_rejected_once("--ucx MEM_EVENTS=n", &["set UCX_MEM_EVENTS in the environment"]);
    assert_rejected_once(
        "--interface nowhere0",
        &["invalid value `nowhere0` for `interface`", "expected one of", "lo"],
    );
}

#[test]
fn monitoring_is_rejected() {
    assert_rejected_once("--mca pml_monitoring_enable 1", &["pml_monitoring_enable is set", "`stats` or `report`"]);
}

#[test]
fn inconsistent_setting_on_one_rank_aborts_the_job() {
    let user = User::with_probe();
    let mut command = user.tandem("run -n 1 ./probe : -n 1 ./logged env OMPI_MCA_pml_tandem_stats=1 ./probe");
    user.assert_job_aborts(&mut command, &["rank 1 on", "this rank has a report or stats", "rank 0 has no report"]);
    let mut command =
        user.tandem("run -n 1 ./probe : -n 1 ./logged env OMPI_MCA_pml_tandem_coll_split_threshold=1K ./probe");
    user.assert_job_aborts(&mut command, &["rank 1 on", "coll_split_threshold=1024"]);
}

#[test]
fn key_of_an_unused_transport_logs_one_warning() {
    let options = "--transports sm,self --ucx TCP_TX_SEG_SIZE=32k --ucx POSIX_FIFO_SIZE=128 --ucx RNDV_THRESH=1k";
    let user = User::with_probe();
    let stderr =
        user.tandem(&format!("run {options} --ucx ROCM_COPY_D2H_THRESH=1 -n 3 ./probe")).assert_success().stderr;
    assert_contains_once(&stderr, "TCP_TX_SEG_SIZE is unused");
    assert_contains_once(&stderr, "ROCM_COPY_D2H_THRESH is unused");
    assert!(!stderr.contains("POSIX_FIFO_SIZE") && !stderr.contains("RNDV_THRESH"), "{stderr}");
}

/// Checks the effective values in UCX's debug log.
#[test]
fn options_override_ucx_environment_variables() {
    let user = User::with_probe();
    let mut command = user.tandem("run --transports TCP,Self --interface lo --ucx ucx_tcp_tx_seg_size=37K");
    command.args(["--report", "r.json", "-n", "2", "./probe"]).env("UCX_LOG_LEVEL", "debug");
    command.envs([("UCX_TLS", "sm"), ("UCX_NET_DEVICES", "nowhere0"), ("UCX_TCP_TX_SEG_SIZE", "9k")]);
    let log = command.assert_success().stdout;
    assert_contains_all(&log, &["tcp/lo"]);
    assert!(log.contains("TCP_TX_SEG_SIZE=37K"), "{log}");
    let messages = &user.read_json("r.json")["ranks"][0]["messages"];
    assert!(messages["shared_memory"] == 0 && messages["ucp"] != 0, "{messages}");
}

#[test]
fn ucc_keys_are_validated_and_forwarded() {
    let user = User::with_probe();
    let mut valid = user.tandem("run --ucc tl_ucp_allreduce_kn_radix=3 -n 2 ./probe UCC_TL_UCP_ALLREDUCE_KN_RADIX");
    let output = valid.env("UCC_TL_UCP_ALLREDUCE_KN_RADIX", "8").assert_success();
    if user.query_info()["ucc"]["supported"] == false {
        assert_contains_once(&output.stderr, "unused and unchecked");
        return skip_test("UCC is not installed");
    }
    assert_contains_all(&output.stdout, &["RADIX=3"]);
    assert_rejected_once("--ucc TL_UCP_ALLREDUCE_KN_RADX=3", &["nearest is `TL_UCP_ALLREDUCE_KN_RADIX`"]);
    assert_rejected_once("--ucc LOG_LEVEL=loud", &["`loud`", "LOG_LEVEL"]);
}
