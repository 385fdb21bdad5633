//! Checks that the committed header equals the one that cbindgen generates.

use std::path::Path;

#[test]
fn committed_header_matches_generated_header() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(package.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(package.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let header = package.join("include/tandem.h");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert!(std::fs::read(header).unwrap() == generated, "run `UPDATE_DOCS=1 cargo test -p tandem-capi`");
}
