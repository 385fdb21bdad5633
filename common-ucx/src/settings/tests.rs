use super::*;

fn parse_setting(name: &str, text: &str) -> Settings {
    let mut settings = Settings::default();
    settings.set(name, text).unwrap();
    settings
}

fn get_error_message(name: &str, text: &str) -> String {
    Settings::default().set(name, text).unwrap_err().to_string()
}

#[test]
fn parsing_ignores_case_and_whitespace() {
    assert!(parse_setting("stats", " True\r").stats && !parse_setting("stats", "OFF").stats);
    assert_eq!(parse_setting("transports", "^ TCP, sm ,").transports.to_string(), "^tcp,sm");
    assert_eq!(parse_setting("interface", "ib0 enP1s0;lo").interface, ["ib0", "enP1s0", "lo"]);
    assert_eq!(parse_setting("hooks", "^ TCP_Reset").hooks, parse_setting("hooks", "^tcp-reset").hooks);
    let pairs = parse_setting("ucx", " ucx_tcp_tx_seg_size = 32K ;; rndv-thresh=intra:1k,inter:2k;").ucx;
    let pairs: Vec<_> = pairs.iter().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(pairs, ["TCP_TX_SEG_SIZE=32K", "RNDV_THRESH=intra:1k,inter:2k"]);
}

#[test]
fn errors_name_the_cause() {
    assert!(get_error_message("stat", "1").ends_with("no setting `stat`; the nearest is `stats`"));
    assert!(get_error_message("stats", "2").ends_with("invalid value `2` for `stats`: expected 0 or 1"));
    assert!(get_error_message("hooks", "^tcp").contains("`tcp` is not one of tcp-reset, unnamed-segments"));
    assert!(get_error_message("priority", "-1").contains("0 to 255"));
    assert!(get_error_message("stream", "fast").contains("ready, legacy or per-thread"));
    assert!(get_error_message("transports", "rc,^tcp").contains("before the whole list"));
    assert!(get_error_message("ucx", "RNDV_THRESH").contains("KEY=VALUE"));
    assert!(get_error_message("ucx", "*_SIZE=1").contains("KEY=VALUE"));
    assert!(get_error_message("ucx", "IB_RX_QUEUE_LEN=8192,TCP_TX_SEG_SIZE=32k").contains("put `;` between"));
}

#[test]
fn random_text_is_accepted_or_rejected_without_a_panic() {
    let tokens =
        ["", "=", ";", ",", "^", " ", "\0", "\n", "é", "ß", "UCX_", "a_b", "1", "[", "*", "\\", "999999999999"];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random_below = |limit: usize| rng.usize(..limit);
    for _ in 0..20_000 {
        let text: String = (0..random_below(8)).map(|_| tokens[random_below(tokens.len())]).collect();
        let mut settings = Settings::default();
        if settings.set(TABLE[random_below(TABLE.len())].name, &text).is_ok() {
            assert!(!settings.volunteer_drivers.matches("\0") || settings.volunteer_drivers.excludes, "{text:?}");
            assert!(settings.ucx.iter().all(|(key, value)| key.is_ascii() && !value.contains('\0')), "{text:?}");
        }
        assert!(find_setting(&text).is_err());
    }
}

/// `UPDATE_DOCS=1 cargo test` rewrites the page.
#[test]
fn the_manual_lists_the_table() {
    const TABLE_HEADER: &str = "| Setting | Values | Default | Meaning |\n|---|---|---|---|\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(TABLE_HEADER).unwrap();
    let after = rest.split_once("\n\n").unwrap().1;
    let rows = TABLE.iter().map(|Setting { name, kind, default, help }| {
        let default = if default.is_empty() { String::new() } else { format!("`{default}`") };
        format!("| `{name}` | {kind} | {default} | {help} |\n")
    });
    let expected = format!("{before}{TABLE_HEADER}{}\n{after}", rows.collect::<String>());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &expected).unwrap();
    } else {
        assert!(page == expected, "docs/settings.md is stale; run this test with UPDATE_DOCS=1");
    }
}
