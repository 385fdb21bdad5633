//! Makes cargo define `OUT_DIR` for this package. The tests store the programs that they compile there.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
