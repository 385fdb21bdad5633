//! Tests of the C API and its examples, built against an installation of tandem.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tandem_tests::{Job, OPEN_MPI, Report, VALGRIND, check_installed, get_output_directory, program};

const WARNING_FLAGS: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = get_output_directory().join("api");
    run_successfully(Command::new(tandem_tests::get_tandem_path()).args(["install", "--prefix"]).arg(&prefix));
    prefix
});

/// The ring library's object file, checked to include no MPI header and to reference no symbol of tandem, MPI or UCP.
static RING_OBJECT: LazyLock<String> = LazyLock::new(|| {
    let object = compile("ring.o", "examples/ring/ring.c", &["-c", "-MD"], &OPEN_MPI);
    let includes = std::fs::read_to_string(object.with_extension("d")).unwrap();
    assert!(includes.contains("/tandem.h") && !includes.contains("/mpi.h"), "{includes}");
    let undefined_symbols = run_successfully(Command::new("nm").arg("--undefined-only").arg(&object));
    assert!(["tandem", "MPI", "ucp"].iter().all(|name| !undefined_symbols.contains(name)), "{undefined_symbols}");
    object.display().to_string()
});

/// Asserts that `command` succeeds, and returns its standard output.
#[track_caller]
fn run_successfully(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    text
}

/// Builds against the tandem installation, and the headers and libraries under the prefix `dependencies`.
fn compile(name: &str, source: &str, flags: &[&str], dependencies: &Path) -> PathBuf {
    let program = PREFIX.join(name);
    let mut command = Command::new("cc");
    command.args(["-std=c99", "-D_GNU_SOURCE", "-O1", "-g", "-pthread"]).args(WARNING_FLAGS).arg("-o").arg(&program);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(source));
    command.args(["-Wl,--as-needed", "-Wl,--allow-shlib-undefined"]).args(flags).arg("-ltandem");
    command.arg("-I").arg(PREFIX.join("include")).arg("-isystem").arg(dependencies.join("include"));
    for lib in [PREFIX.join("lib"), dependencies.join("lib")] {
        command.arg("-L").arg(&lib).arg(format!("-Wl,-rpath,{}", lib.display()));
    }
    run_successfully(&mut command);
    program
}

fn compile_ring_program(name: &str, definition: &str) -> PathBuf {
    compile(name, "examples/ring/main.c", &[definition, &RING_OBJECT, "-lmpi", "-ldl"], &OPEN_MPI)
}

fn list_shared_libraries(program: &Path) -> String {
    run_successfully(Command::new("ldd").arg(program))
}

/// Returns a command that runs `program` without Open MPI, with a timeout.
fn create_standalone_command(program: &Path) -> Command {
    let mut command = Command::new("timeout");
    command.arg("300").arg(program).env("UCX_NET_DEVICES", "lo");
    // Cargo's value includes its output directory, where a stale libtandem.so would override the installed one.
    command.env_remove("LD_LIBRARY_PATH");
    command
}

#[test]
fn header_compiles_as_c99_and_as_cpp() {
    for (compiler, flags) in [("cc", ["-xc", "-std=c99"]), ("c++", ["-xc++", "-std=c++11"])] {
        if check_installed(compiler) {
            let mut command = Command::new(compiler);
            command.args(flags).args(WARNING_FLAGS).args(["-pedantic", "-fsyntax-only"]);
            run_successfully(command.arg(PREFIX.join("include/tandem.h")));
        }
    }
}

#[test]
fn pkg_config_flags_build_a_working_program() {
    if !check_installed("pkg-config") {
        return;
    }
    let (source, program) = (concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/halo.c"), PREFIX.join("halo-plain"));
    let mut build = Command::new("sh");
    build.args(["-c", r#"cc "$0" -o "$1" $(pkg-config --cflags --libs tandem)"#, source]).arg(&program);
    run_successfully(build.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")));
    let output =
        run_successfully(create_standalone_command(&program).arg("1").env("LD_LIBRARY_PATH", OPEN_MPI.join("lib")));
    assert_eq!(output, "1 ranks have 300 correct rows\n");
}

#[test]
fn external_library_shares_worker_and_compiled_datatype() {
    for (name, definition, linked) in [("ring-linked", "-DLINK", true), ("ring-dlsym", "-DLINK_NOTHING", false)] {
        let program = compile_ring_program(name, definition);
        assert_eq!(list_shared_libraries(&program).contains("libtandem.so"), linked);
        // One log file per process, because mpirun interleaves the ranks' output in the middle of lines.
        let log_directory = PREFIX.join(format!("{name}-logs"));
        _ = std::fs::remove_dir_all(&log_directory);
        std::fs::create_dir(&log_directory).unwrap();
        let log_file = format!("{}/%p.log", log_directory.display());
        let jobs = Job::from_executable(program)
            .env("UCX_LOG_LEVEL", "debug")
            .env("UCX_LOG_FILE", &log_file)
            .run_passing_on([3]);
        let logs = std::fs::read_dir(log_directory).unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
        let context_counts = logs.map(|log| String::from_utf8_lossy(&log).matches("created ucp context").count());
        let context_counts: Vec<_> = context_counts.filter(|&count| count > 0).collect();
        assert_eq!(context_counts, vec![1; 3 * jobs.len()], "UCX logs one context per rank");
        for job in jobs {
            job.assert_that(
                job.output.contains("3 ranks verified MPI_Send, MPI_Bcast and ring_allgather"),
                "the example completes",
            );
            for rank in job.report().ranks {
                assert!((rank.workers, rank.translations) == (1, 1) && rank.endpoints <= 3, "{rank:?}");
                assert_eq!((rank.library_messages, rank.call_count("allgather")), (12, 0), "{rank:?}");
            }
        }
    }
}

#[test]
fn mpi_table_error_names_the_selected_pml() {
    Job::from_executable(compile_ring_program("ring-stock", "-DLINK"))
        .with_stock_components()
        .run()
        .assert_failed_with(&["PML is ucx, not tandem"]);
}

#[test]
fn every_callback_of_mpi_table_works() {
    let program = compile("table", "tests/programs/table.c", &["-lmpi", "-lucp"], &OPEN_MPI);
    Job::from_executable(&program).run_passing_on([3]);
    Job::from_executable(program).args(["threads"]).run_passing();
}

fn read_and_remove_report(path: &Path) -> Report {
    let text = std::fs::read(path).unwrap();
    std::fs::remove_file(path).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn check_halo_report(path: &Path, ranks: usize, uses_tcp: bool) {
    let report = read_and_remove_report(path);
    assert_eq!(report.ranks.len(), ranks);
    for rank in report.ranks {
        assert!((rank.workers, rank.translations) == (1, 1) && !rank.collectives.is_empty(), "{rank:?}");
        assert_eq!((rank.messages.ucp > 0, rank.messages.shared_memory > 0), (uses_tcp, !uses_tcp && ranks > 1));
        assert_eq!(rank.ucc_call_count(), u64::from(uses_tcp), "UCC runs the allreduce between hosts: {rank:?}");
    }
}

#[test]
fn halo_example_runs_without_mpi() {
    let program = compile("halo", "examples/halo.c", &[], &OPEN_MPI);
    assert!(!list_shared_libraries(&program).contains("libmpi"));
    for (ranks, transports) in [(1, "transports=all"), (4, "transports=all"), (3, " Transports = TCP,self")] {
        let (mut command, report) = (create_standalone_command(&program), PREFIX.join("halo.json"));
        command
            .args([&ranks.to_string(), transports, "ucx=RNDV_THRESH=1k", &format!("report={}", report.display())])
            .env("LD_LIBRARY_PATH", OPEN_MPI.join("lib"));
        assert_eq!(run_successfully(&mut command), format!("{ranks} ranks have {} correct rows\n", ranks * 300));
        check_halo_report(&report, ranks, transports.contains("TCP"));
    }
}

/// A directory for each release, with its `tandem.h` and its `halo.c`, both unmodified.
fn list_released_directories() -> Vec<String> {
    let parent = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/released");
    let paths = std::fs::read_dir(parent).unwrap().map(|entry| entry.unwrap().path());
    let directories: Vec<_> = paths.filter(|path| path.is_dir()).map(|path| path.display().to_string()).collect();
    assert!(!directories.is_empty());
    directories
}

/// Builds `source` with the header in `released_directory` and the current library.
fn compile_with_released_header(name: &str, source: &str, released_directory: &str) -> PathBuf {
    let program = compile(name, source, &["-I", released_directory, "-MD"], &OPEN_MPI);
    let includes = std::fs::read_to_string(program.with_extension("d")).unwrap();
    assert!(includes.contains("/tandem.h") && !includes.contains("include/tandem.h"), "{includes}");
    program
}

#[test]
fn released_halo_example_runs_on_current_library() {
    for directory in list_released_directories() {
        let program = compile_with_released_header("halo-released", &format!("{directory}/halo.c"), &directory);
        let (mut command, report) = (create_standalone_command(&program), PREFIX.join("halo-released.json"));
        command.arg("3").arg(format!("report={}", report.display())).env("LD_LIBRARY_PATH", OPEN_MPI.join("lib"));
        assert_eq!(run_successfully(&mut command), "3 ranks have 900 right rows\n");
        check_halo_report(&report, 3, false);
    }
}

#[test]
fn structs_of_released_headers_are_accepted_and_not_overrun() {
    for directory in list_released_directories() {
        let program =
            compile_with_released_header("struct-sizes", "tests/programs/released/struct_sizes.c", &directory);
        assert_eq!(run_successfully(create_standalone_command(&program).arg(OPEN_MPI.join("lib"))), "passed\n");
    }
}

#[test]
fn standalone_ranks_are_assigned_gpus_round_robin() {
    let mut command = create_standalone_command(&compile("halo-gpu", "examples/halo.c", &[], &OPEN_MPI));
    let directories = std::env::join_paths([program::build_cuda_mock(), OPEN_MPI.join("lib")]).unwrap();
    let output =
        run_successfully(command.args(["2", "cuda=1"]).env("LD_LIBRARY_PATH", directories).env("UCX_MODULES", "^cuda"));
    assert!(
        ["on device 0", "on device 1", "600 correct rows"].iter().all(|expected| output.contains(expected)),
        "{output}"
    );
}

#[test]
fn halo_example_runs_inside_mpich() {
    let mpich = tandem_cache::ensure_directory().unwrap().join("mpich-5.0.2");
    tandem::openmpi::install_mpi("MPICH 5.0.2", &mpich, &["mpich=5.0.2"], "a test needs MPICH").unwrap();
    let program = compile("halo-mpich", "examples/halo.c", &["-DWITH_MPI", "-lmpi"], &mpich);
    assert!(list_shared_libraries(&program).contains("libmpi.so.12"));
    let (mut command, report) = (create_standalone_command(&mpich.join("bin/mpiexec")), PREFIX.join("halo-mpich.json"));
    command.args(["-hosts", "localhost", "-n", "2"]).arg(program).arg(format!("report={}", report.display()));
    command.env("FI_TCP_IFACE", "lo").env("LD_LIBRARY_PATH", mpich.join("lib"));
    assert_eq!(run_successfully(&mut command), "2 ranks have 600 correct rows\n");
    check_halo_report(&report, 2, false);
}

#[test]
fn standalone_calls_work_and_reject_invalid_arguments() {
    let program = compile("standalone", "tests/programs/standalone.c", &[], &OPEN_MPI);
    for transports in ["all", "tcp,self"] {
        let path = PREFIX.join(format!("standalone-{transports}.json"));
        let mut command = create_standalone_command(&program);
        command.arg(OPEN_MPI.join("lib")).arg(format!("report={}", path.display())).env("UCX_TLS", transports);
        assert_eq!(run_successfully(&mut command), "passed\n");
        for rank in read_and_remove_report(&path).ranks {
            assert_eq!(rank.ucc_call_count() > 0, transports != "all", "{rank:?}");
        }
    }
}

#[test]
fn valgrind_reports_no_error_in_c_api() {
    if !check_installed("valgrind") {
        return;
    }
    let table = compile("table-checked", "tests/programs/table.c", &["-lmpi", "-lucp"], &OPEN_MPI);
    Job::from_executable(table).wrapper(VALGRIND).run_passing();
    let standalone = compile("standalone-checked", "tests/programs/standalone.c", &[], &OPEN_MPI);
    let mut command = create_standalone_command(VALGRIND[0].as_ref());
    assert_eq!(run_successfully(command.args(&VALGRIND[1..]).arg(standalone).arg(OPEN_MPI.join("lib"))), "passed\n");
}
