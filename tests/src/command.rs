//! A copy of the `tandem` command, because cargo builds only a package's own binaries for its tests.

fn main() -> std::process::ExitCode {
    tandem::main()
}
