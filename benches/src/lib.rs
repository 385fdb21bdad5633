//! Microbenchmarks of tandem's components. This library contains their common code.

pub mod layouts;

use criterion::Criterion;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

/// The packed sizes at which layouts are measured.
pub const SIZES: [usize; 3] = [2 << 10, 64 << 10, 1 << 20];

/// Settings for many short benchmarks. The command line overrides them.
pub fn configure_criterion() -> Criterion {
    let (warm_up, measurement) = (Duration::from_millis(50), Duration::from_millis(200));
    Criterion::default().warm_up_time(warm_up).measurement_time(measurement).sample_size(10).nresamples(2000)
}

/// The `tandem` command of this workspace. It is not a dependency, so the other benchmarks do not build it.
pub fn make_tandem_command() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(["run", "--quiet", "--release", "--package", "tandem", "--"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

/// The prefix of the Open MPI that the command uses, which also contains UCX.
pub fn find_open_mpi_prefix() -> PathBuf {
    let output =
        make_tandem_command().args(["info", "--json"]).stderr(Stdio::inherit()).output().expect("cargo starts");
    let info: serde_json::Value = serde_json::from_slice(&output.stdout).expect("`tandem info` prints JSON");
    info["openmpi"]["prefix"].as_str().expect("there is no Open MPI; `tandem demo` installs one").into()
}

pub fn run_checked(command: &mut Command) {
    assert!(command.status().is_ok_and(|status| status.success()), "{command:?} failed");
}

/// Builds a C file of `benches/` against what is installed in `prefixes`.
pub fn compile_c_file(source: &str, output: &Path, prefixes: &[&Path], flags: &[&str]) {
    let mut command = Command::new("cc");
    command.arg("-O2").arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches").join(source)).arg("-o").arg(output);
    for directory in prefixes.iter().map(|prefix| prefix.display()) {
        command.args([
            format!("-I{directory}/include"),
            format!("-L{directory}/lib"),
            format!("-Wl,-rpath,{directory}/lib"),
        ]);
    }
    run_checked(command.args(flags));
}

pub const SHARED_MEMORY_TRANSPORTS: &str = "sm,self";

/// `transports` is a value for `UCX_TLS`.
pub fn run_on_two_ranks(transports: &str, program: &[&OsStr]) {
    // mpirun rejects the root user by default, and containers often have no other.
    let options = "run -n 2 --allow-run-as-root --mca btl self,sm --mca mtl ^ofi";
    run_checked(
        make_tandem_command()
            .env("UCX_TLS", transports)
            .env("UCX_NET_DEVICES", "lo")
            .args(options.split(' '))
            .args(program),
    );
}

/// The page offset of large allocations from glibc's `malloc` and from NumPy.
const MALLOC_PAGE_OFFSET: usize = 16;

/// Initialized bytes that start at `MALLOC_PAGE_OFFSET` in a page.
pub struct Buffer(Vec<Page>);

#[derive(Clone)]
#[repr(C, align(4096))]
struct Page([u8; 4096]);

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self(vec![Page([1; _]); (MALLOC_PAGE_OFFSET + len).div_ceil(size_of::<Page>())])
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast::<u8>().wrapping_add(MALLOC_PAGE_OFFSET)
    }
}
