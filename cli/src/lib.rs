//! The `tandem` command.
//!
//! Cargo makes a package's binaries available only to that package's tests. Other packages build a binary that calls
//! [`main`], and get an Open MPI from [`openmpi::find_or_install`].

mod bench;
mod compare;
mod comparison;
mod demo;
mod info;
mod library;
pub mod openmpi;
mod run;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tandem_cache as cache;

/// Runs MPI programs on tandem: messages and collectives on one shared UCX worker, in stock Open MPI
#[derive(Parser)]
#[command(name = "tandem", version)]
enum CliCommand {
    /// Run an MPI program on tandem
    Run(run::Options),
    /// Time an MPI program on stock Open MPI and on tandem
    ///
    /// This runs the program several times on each stack, 20 times in all by default, in the same directory. It must be
    /// safe to repeat: each run may overwrite or read the files of the one before it.
    Compare(compare::Options),
    /// Time a halo exchange and some collectives on stock Open MPI and on tandem
    Demo,
    /// Run the microbenchmarks on stock Open MPI and on tandem
    Bench(bench::Options),
    /// Show the Open MPI, UCX, UCC and devices that tandem finds, and each setting
    Info {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write the library, its header and the two Open MPI components under a prefix
    Install {
        /// Installation prefix; with Open MPI's prefix, plain mpirun finds the components
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Run one rank of `demo` or `bench`
    #[command(hide = true)]
    Rank(workload::Options),
}

impl CliCommand {
    fn execute(self) -> Result<()> {
        match self {
            Self::Run(options) => run::run(options),
            Self::Compare(options) => compare::run(options),
            Self::Install { prefix } => library::install(&prefix),
            Self::Info { json } => info::run(json),
            Self::Demo => demo::run(),
            Self::Bench(options) => bench::run(options),
            Self::Completions { shell } => {
                // The generators would also complete hidden subcommands.
                let parser = Self::command();
                let visible = parser.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut clap::Command::new("tandem").subcommands(visible),
                    "tandem",
                    &mut script,
                );
                Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
            }
            Self::Rank(options) => workload::run(options),
        }
    }
}

/// Restates an error about an option that this process's subcommand does not have.
fn explain_foreign_option(error: anyhow::Error) -> anyhow::Error {
    let Some(run::MisplacedOption(option)) = error.downcast_ref() else { return error };
    let (parser, subcommand) = (CliCommand::command(), std::env::args_os().nth(1).unwrap_or_default());
    let owners = parser.get_subcommands().filter(|command| {
        !command.is_hide_set() && command.get_arguments().any(|argument| argument.get_long() == Some(option))
    });
    let owners: Vec<_> = owners.map(|command| command.get_name()).collect();
    if owners.iter().any(|&owner| owner == subcommand) {
        return error;
    }
    anyhow::anyhow!(
        "`tandem {}` has no option --{option}; it belongs to `tandem {}`",
        subcommand.display(),
        owners.join("` and `tandem ")
    )
}

/// Runs the command with this process's arguments.
pub fn main() -> ExitCode {
    let command = CliCommand::parse();
    if !matches!(command, CliCommand::Rank(_)) {
        // SAFETY: `SIG_DFL` installs no handler. With it, a closed pipe, as in `tandem info | head`, terminates the
        // process without a panic.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    }
    match command.execute().map_err(explain_foreign_option) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tandem: {error:#}");
            ExitCode::FAILURE
        }
    }
}
