//! Builds `libtandem.so`, which the command embeds. Stable cargo cannot make a binary depend on a cdylib.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use cargo_metadata::{Message, MetadataCommand};

fn get_variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn main() {
    let metadata = MetadataCommand::new().no_deps().exec().expect("cargo reads the workspace");
    let workspace = metadata.workspace_root.as_std_path();
    // Outside OUT_DIR, so that check, test and release builds share one build of the library.
    let library_path = build_library(workspace, metadata.target_directory.join("library").as_std_path());
    let library = fs::read(&library_path).expect("cargo built the library");
    fs::write(get_variable("OUT_DIR").join("libtandem.so"), &library).expect("OUT_DIR is writable");

    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    println!("cargo::rustc-env=TANDEM_LIBRARY_HASH={:016x}", hasher.finish());
    println!("cargo::rustc-env=TANDEM_OPENMPI_SERIES={}", list_series(workspace).join(" "));
    for input in list_inputs(&library_path.with_extension("d"), workspace) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
}

/// Returns the Open MPI series that the library supports, such as "4.1.x" for the module `v4_1.rs`.
fn list_series(workspace: &Path) -> Vec<String> {
    let modules = fs::read_dir(workspace.join("openmpi/src/series")).expect("the workspace has the series' modules");
    let parse_name = |name: &str| Some(name.strip_prefix('v')?.strip_suffix(".rs")?.replace('_', ".") + ".x");
    let names: BTreeSet<_> = modules.flatten().filter_map(|module| parse_name(module.file_name().to_str()?)).collect();
    names.into_iter().collect()
}

/// Returns the path that cargo reports for the library.
fn build_library(workspace: &Path, target_directory: &Path) -> PathBuf {
    let output = Command::new(get_variable("CARGO"))
        .args(["build", "--locked", "--package", "tandem-capi", "--profile", "plugin"])
        .args(["--message-format", "json-render-diagnostics", "--target"])
        .arg(get_variable("TARGET"))
        .current_dir(workspace)
        .env("CARGO_TARGET_DIR", target_directory)
        .env("CARGO_BUILD_BUILD_DIR", target_directory)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stderr(Stdio::inherit())
        .output()
        .expect("cargo starts");
    assert!(output.status.success(), "libtandem.so did not build");
    let mut files = Message::parse_stream(&*output.stdout).flat_map(|message| match message {
        Ok(Message::CompilerArtifact(artifact)) => artifact.filenames,
        _ => Vec::new(),
    });
    files.find(|file| file.ends_with("libtandem.so")).expect("cargo reports libtandem.so").into()
}

/// Returns the sources that cargo's dependency file lists, and the manifests above them.
fn list_inputs(dependency_file: &Path, workspace: &Path) -> BTreeSet<PathBuf> {
    let rule = fs::read_to_string(dependency_file).expect("cargo wrote a dependency file").replace("\\ ", "\0");
    let mut inputs = BTreeSet::from([workspace.join("Cargo.lock")]);
    for source in rule.split_whitespace().skip(1) {
        let source = PathBuf::from(source.replace('\0', " "));
        let directories = source.ancestors().filter(|directory| directory.starts_with(workspace));
        inputs.extend(directories.map(|directory| directory.join("Cargo.toml")).filter(|manifest| manifest.exists()));
        inputs.insert(source);
    }
    inputs
}
