//! Builds `floor.c` and runs it on two ranks, through shared memory and over loopback TCP.

use std::path::Path;

use tandem_benches::{SHARED_MEMORY_TRANSPORTS, compile_c_file, find_open_mpi_prefix, run_on_two_ranks};

fn main() {
    if std::env::args().any(|argument| argument == "--bench") {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("floor");
        compile_c_file("floor.c", &program, &[&find_open_mpi_prefix()], &["-lmpi"]);
        run_on_two_ranks(SHARED_MEMORY_TRANSPORTS, &[program.as_os_str()]);
        run_on_two_ranks("tcp,self", &[program.as_os_str(), "tcp".as_ref()]);
    }
}
