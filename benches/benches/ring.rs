//! Builds `ring.c` and runs it on two ranks, through shared memory and over loopback TCP.

use std::path::Path;

use tandem_benches::{SHARED_MEMORY_TRANSPORTS, compile_c_file, find_open_mpi_prefix, run_on_two_ranks};

fn main() {
    if std::env::args().any(|argument| argument == "--bench") {
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ring");
        let flags = [concat!("-I", env!("CARGO_MANIFEST_DIR"), "/../capi/include"), "-lmpi", "-ldl"];
        compile_c_file("ring.c", &program, &[&find_open_mpi_prefix()], &flags);
        for transports in [SHARED_MEMORY_TRANSPORTS, "tcp,self"] {
            run_on_two_ranks(transports, &[program.as_os_str()]);
        }
    }
}
