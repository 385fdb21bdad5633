//! `tandem compare`: times the user's program on the stock stacks and on tandem.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use crate::comparison::samples::{compute_spread, find_range};
use crate::comparison::table::{format_number, format_spread};
use crate::comparison::{Stack, create_progress_bar};
use crate::openmpi;
use crate::run::{MpirunArguments, watchdog};
use crate::workload::compute_median;

const MAX_SHOWN_OUTPUT_BYTES: u64 = 16 << 10;

#[derive(clap::Args)]
pub struct Options {
    /// The stock components to compare with
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true, default_value = "ob1,ucx,ucx+ucc")]
    against: Vec<Stack>,
    /// Run the program N times on each stack; at least 3, to tell a difference from noise
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(3..))]
    rounds: u16,
    /// Passed to mpirun unchanged, such as `-n 2 ./app`
    #[arg(value_name = "MPIRUN_ARGUMENTS", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// The wall-clock seconds of each run on a stack. They are empty if a run failed.
struct StackTimes {
    stack: Stack,
    seconds: Vec<f64>,
}

pub fn run(options: Options) -> Result<()> {
    if let Some(value) = MpirunArguments::new(options.arguments.clone())?.iter_parameter_values("pml").next() {
        bail!("--mca pml {value} conflicts with `tandem compare`, which selects each PML in turn. Use --against.");
    }
    let (openmpi, input) = (openmpi::find()?, open_input()?);
    let mut jobs = Vec::new();
    for stack in Stack::list_available(&openmpi, &options.against) {
        let mut command = stack.build_command(&openmpi, options.arguments.clone())?;
        // SAFETY: this process has one thread, so its forked child may call any function.
        unsafe {
            command.pre_exec(|| {
                watchdog::start(None);
                Ok(())
            })
        };
        jobs.push((StackTimes { stack, seconds: Vec::new() }, command));
    }
    let (stack_count, round_count) = (jobs.len(), usize::from(options.rounds));
    let progress = create_progress_bar(stack_count * round_count)?;
    for round in 0..round_count {
        // A different stack is first in each round, since a run may benefit from the one before it.
        for index in 0..stack_count {
            let (StackTimes { stack, seconds }, command) = &mut jobs[(round + index) % stack_count];
            if seconds.len() == round {
                progress.set_message(format!("run {} of {round_count} on {stack}", round + 1));
                match time_job(command, input.as_ref()).with_context(|| format!("the program failed on {stack}")) {
                    Ok(elapsed) => seconds.push(elapsed),
                    Err(error) if *stack == Stack::Tandem => return Err(error),
                    Err(error) => {
                        seconds.clear();
                        progress.suspend(|| eprintln!("tandem: {error:#}"));
                    }
                }
            }
            progress.inc(1);
        }
    }
    drop(progress);
    let times: Vec<_> = jobs.into_iter().map(|job| job.0).collect();
    print_times(&times)?;
    let (tandem, stock) = times.split_last().expect("tandem is the last stack");
    Ok(writeln!(io::stdout(), "\n{}", describe_difference(tandem, stock)?)?)
}

/// Returns standard input if it is a file, which each run then reads from its start.
fn open_input() -> Result<Option<File>> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let file_type = input.metadata()?.file_type();
    if file_type.is_fifo() {
        eprintln!("tandem: standard input is a pipe, so the program gets none. To repeat an input, use `< FILE`.");
    }
    Ok(file_type.is_file().then_some(input))
}

/// Returns the seconds that the job took, or an error with the end of its output.
fn time_job(command: &mut Command, input: Option<&File>) -> Result<f64> {
    let mut output = tempfile::tempfile().context("cannot create a file for the program's output")?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    if let Some(mut input) = input {
        input.rewind()?;
        command.stdin(input.try_clone()?);
    }
    let start = Instant::now();
    let status = command.status().context("cannot start mpirun")?;
    let (seconds, mut bytes) = (start.elapsed().as_secs_f64(), Vec::new());
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(MAX_SHOWN_OUTPUT_BYTES)))?;
    output.read_to_end(&mut bytes)?;
    ensure!(status.success(), "{status}. Its output ends with:\n{}", String::from_utf8_lossy(&bytes).trim_end());
    Ok(seconds)
}

fn print_times(times: &[StackTimes]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{:<10}{:>11}{:>11}{:>11}{:>9}", "stack", "median, s", "fastest", "slowest", "spread")?;
    for StackTimes { stack, seconds } in times {
        if seconds.is_empty() {
            writeln!(stdout, "{stack:<10}{:>11}", "failed")?;
            continue;
        }
        let ((fastest, slowest), spread) = (find_range(seconds), format_spread(compute_spread(seconds)));
        let [median, fastest, slowest] = [compute_median(seconds.clone()), fastest, slowest].map(format_number);
        writeln!(stdout, "{stack:<10}{median:>11}{fastest:>11}{slowest:>11}{spread:>9}")?;
    }
    Ok(())
}

fn describe_difference(tandem: &StackTimes, stock: &[StackTimes]) -> Result<String> {
    let get_median = |times: &StackTimes| compute_median(times.seconds.clone());
    let best = stock.iter().filter(|times| !times.seconds.is_empty());
    let best = best.min_by(|a, b| get_median(a).total_cmp(&get_median(b)));
    let best = best.context("the program failed on every stock stack, so there is no time to compare with")?;
    let (tandem_range, best_range) = (find_range(&tandem.seconds), find_range(&best.seconds));
    let conclusion = match (tandem_range.1 < best_range.0, tandem_range.0 > best_range.1) {
        (true, _) => "tandem was faster in every run.",
        (_, true) => "tandem was slower in every run.",
        _ => "The difference is within the noise: their ranges overlap.",
    };
    let speedup = get_median(best) / get_median(tandem);
    Ok(format!("The speedup over {}, the fastest stock stack, is {speedup:.2}. {conclusion}", best.stack))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(tandem: &[f64], ob1: &[f64], ucx: &[f64]) -> String {
        let make_times = |stack, seconds: &[f64]| StackTimes { stack, seconds: seconds.to_vec() };
        let stock = [make_times(Stack::Ob1, ob1), make_times(Stack::Ucx, ucx)];
        describe_difference(&make_times(Stack::Tandem, tandem), &stock).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn a_difference_is_noise_if_the_ranges_overlap() {
        let (slow, fast) = ([9.0, 8.0, 10.0], [4.0, 3.0, 5.0]);
        for (actual, expected) in [
            (describe(&[2.0, 1.0, 2.9], &slow, &fast), "over ucx, the fastest stock stack, is 2.00. tandem was faster"),
            (describe(&[2.0, 1.0, 3.0], &fast, &slow), "over ob1, the fastest stock stack, is 2.00. The difference is"),
            (describe(&[8.0, 5.1, 8.0], &[], &fast), "over ucx, the fastest stock stack, is 0.50. tandem was slower"),
            (describe(&fast, &[], &[]), "failed on every stock stack"),
        ] {
            assert!(actual.contains(expected), "{actual}");
        }
    }
}
