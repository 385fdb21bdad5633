//! Compiles the programs that jobs run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::SystemTime;

use crate::{OPEN_MPI, get_output_directory};

pub const C_FLAGS: [&str; 6] = ["-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-pthread", "-Wall"];

/// Builds `programs/NAME.c`, unless it is up to date.
pub fn build_c(name: &str) -> PathBuf {
    build_program("cc", &get_source_directory().join(name).with_extension("c"), &C_FLAGS, &["-lmpi", "-lm"])
}

/// Builds `programs/NAME.f90`, unless it is up to date.
pub fn build_fortran(name: &str) -> PathBuf {
    build_program(
        "gfortran",
        &get_source_directory().join(name).with_extension("f90"),
        &["-O1"],
        &["-lmpi_usempif08", "-lmpi_mpifh", "-lmpi"],
    )
}

/// Builds `programs/NAME.c` as a library for `LD_PRELOAD`, unless it is up to date.
pub fn build_preload_library(name: &str) -> PathBuf {
    build_program(
        "cc",
        &get_source_directory().join(name).with_extension("c"),
        &["-shared", "-fPIC", "-O2", "-D_GNU_SOURCE", "-pthread"],
        &["-ldl"],
    )
}

/// Builds the mock CUDA driver, and returns a directory that links the driver's library names to it.
pub fn build_cuda_mock() -> PathBuf {
    let flags = ["-shared", "-fPIC", "-O1", "-g", "-pthread", "-Wl,-soname,libcuda.so.1"];
    let mock = build_program("cc", &get_source_directory().join("cuda_mock.c"), &flags, &[]);
    let directory = mock.with_file_name("cuda");
    std::fs::create_dir_all(&directory).expect("cannot create the output directory");
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        // Fails if an earlier call has created the link.
        _ = std::os::unix::fs::symlink(&mock, directory.join(name));
    }
    directory
}

/// Builds `source` against Open MPI, unless the result is newer than it and the headers in `programs/`.
pub fn build_program(compiler: &str, source: &Path, flags: &[&str], libraries: &[&str]) -> PathBuf {
    static BUILD_LOCK: Mutex<()> = Mutex::new(());
    let _guard = BUILD_LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner());

    // A program's run path names its Open MPI, so each prefix has a separate output directory.
    let directory = get_output_directory().join(OPEN_MPI.to_string_lossy().replace('/', "_"));
    std::fs::create_dir_all(&directory).expect("cannot create the output directory");
    let program = directory.join(source.file_stem().expect("the source path has no file name"));
    let headers = std::fs::read_dir(get_source_directory())
        .expect("cannot list tests/programs")
        .flatten()
        .map(|entry| entry.path());
    let inputs = headers.filter(|file| file.extension() == Some("h".as_ref())).chain([source.to_owned()]);
    if get_modification_time(&program) > inputs.map(|file| get_modification_time(&file)).max().flatten() {
        return program;
    }

    let library_directory = OPEN_MPI.join("lib");
    let temporary_output = program.with_extension(std::process::id().to_string());
    let output = Command::new(compiler)
        .current_dir(&directory)
        .args(flags)
        .args([source, "-o".as_ref(), &temporary_output])
        .args(
            [get_source_directory(), OPEN_MPI.join("include"), library_directory.clone()]
                .map(|directory| format!("-I{}", directory.display())),
        )
        .args([format!("-L{}", library_directory.display()), format!("-Wl,-rpath,{}", library_directory.display())])
        // conda's libraries may need a newer libstdc++ than the system's, which they ship.
        .arg("-Wl,--allow-shlib-undefined")
        .args(libraries)
        .output()
        .unwrap_or_else(|error| panic!("cannot run {compiler}: {error}"));
    assert!(
        output.status.success(),
        "cannot compile {}:\n{}",
        source.display(),
        String::from_utf8_lossy(&output.stderr)
    );
    std::fs::rename(temporary_output, &program).expect("cannot rename the compiled program");
    program
}

fn get_source_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs")
}

fn get_modification_time(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}
