//! `tandem install`, completions and the release archive.

use std::fs;

use crate::user::{CommandAssertions, TANDEM, User, assert_contains_all};

#[test]
fn install_writes_one_library_under_three_names() {
    let user = User::new();
    user.write("site/lib/openmpi/mca_pml_tandem.so", "an older copy");
    for _ in 0..2 {
        user.tandem("install --prefix site").assert_success();
    }
    let resolve = |name: &str| user.path("site").join(name).canonicalize().unwrap();
    assert_eq!(resolve("lib/openmpi/mca_pml_tandem.so"), resolve("lib/libtandem.so"));
    assert_eq!(resolve("lib/openmpi/mca_coll_tandem.so"), resolve("lib/libtandem.so"));
    assert!(fs::read(resolve("lib/libtandem.so")).unwrap().starts_with(b"\x7fELF"));
    assert_contains_all(&fs::read_to_string(resolve("include/tandem.h")).unwrap(), &["TANDEM_H"]);
    assert_contains_all(&fs::read_to_string(resolve("lib/pkgconfig/tandem.pc")).unwrap(), &["-ltandem"]);
}

#[test]
fn unwritable_prefix_is_reported() {
    let user = User::new();
    user.write("file", "");
    user.tandem("install --prefix file").assert_failure(&["cannot write", "file/lib/libtandem.so"]);
}

#[test]
fn bash_completes_subcommands() {
    let user = User::new();
    user.write("completions", &user.tandem("completions bash").assert_success().stdout);
    let script = ". ./completions; COMP_WORDS=(tandem r); COMP_CWORD=1; _tandem tandem r tandem; echo ${COMPREPLY[*]}";
    assert_eq!(user.command("bash").args(["-c", script]).assert_success().stdout, "run\n");
}

#[test]
fn archive_is_relocatable_and_runs_the_demo() {
    let user = User::new();
    let archive =
        user.command(concat!(env!("CARGO_MANIFEST_DIR"), "/archive")).args([TANDEM, "out"]).assert_success().stdout;
    user.write("some where/.keep", "");
    user.command("tar").args(["--strip-components=1", "-C", "some where", "-xf", archive.trim()]).assert_success();
    assert!(user.path("some where/share/zsh/site-functions/_tandem").exists());
    let demo = user.command("some where/bin/tandem").arg("demo").assert_success().stdout;
    assert_contains_all(&demo, &["halo-exchange", "allreduce", "sockets", "ucx+ucc", "UCP workers 1,"]);
    assert!(!demo.contains("WRONG"), "{demo}");
}
