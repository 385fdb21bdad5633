//! Which cache directories the command accepts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use crate::user::{CommandAssertions, TANDEM, User, skip_test};

/// `nobody` and `nogroup`.
const OTHER_ID: u32 = 65534;
const RUN: &str = "run -n 1 true";

fn set_mode(user: &User, name: &str, mode: u32) {
    fs::set_permissions(user.path(name), Permissions::from_mode(mode)).unwrap();
}

#[test]
fn cache_under_project_storage_is_accepted_only_if_named_explicitly() {
    for (owner_id, mode, problem) in [(None, 0o2775, "is group-writable"), (Some(OTHER_ID), 0o755, "is owned by uid")] {
        let user = User::new();
        let (project, cache) = (user.path("project"), user.path("project/tandem"));
        fs::create_dir(&project).unwrap();
        if let Err(error) = chown(&project, owner_id, Some(OTHER_ID)) {
            return skip_test(&format!("chown needs root: {error}"));
        }
        set_mode(&user, "project", mode);
        let hint = format!("set TANDEM_CACHE={}", cache.display());
        user.tandem(RUN).env("XDG_CACHE_HOME", &project).assert_failure(&[&format!("project {problem}"), &hint]);
        user.tandem(RUN).env("TANDEM_CACHE", &cache).assert_success();
        user.tandem(RUN).env("TANDEM_CACHE", &project).assert_failure(&[&format!("project {problem}"), "only you"]);
    }
}

#[test]
fn cache_under_a_world_writable_directory_needs_the_sticky_bit() {
    let user = User::new();
    fs::create_dir(user.path("public")).unwrap();
    set_mode(&user, "public", 0o777);
    user.tandem(RUN).env("TANDEM_CACHE", "public/cache").assert_failure(&["public is world-writable", "TANDEM_CACHE"]);
    set_mode(&user, "public", 0o1777);
    user.tandem(RUN).env("TANDEM_CACHE", "public/cache").assert_success();
}

#[test]
fn noexec_mount_is_reported_before_launch() {
    let user = User::new();
    fs::create_dir(user.path(".cache")).unwrap();
    let with_noexec_cache = |program: &str, arguments: &str| {
        let mut command = user.command("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-ec"]);
        command.args([r#"mount -t tmpfs -o noexec tmpfs .cache; exec "$0" "$@""#, program]);
        command.args(arguments.split_whitespace());
        command
    };
    let probe = with_noexec_cache("true", "").run_to_completion();
    if probe.code != Some(0) {
        return skip_test(&format!("cannot mount a tmpfs in a new namespace: {}", probe.stderr));
    }
    for arguments in ["run -n 1 touch started", "info", "demo"] {
        with_noexec_cache(TANDEM, arguments).assert_failure(&[".cache/tandem", "`noexec`", "TANDEM_CACHE"]);
    }
    assert!(!user.path("started").exists());
}
