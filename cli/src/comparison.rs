//! Runs workloads alternately on stock components and on tandem, for `demo` and `bench`.

mod launch;
pub mod samples;
mod stack;
pub mod table;

use std::ffi::OsString;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use crate::openmpi::OpenMpi;
use crate::workload::catalog::{self, Case, Group};
use samples::{CaseSamples, Summary};
pub use stack::Stack;

/// Rounds are added, up to this many, until each case has enough results of every stack at one core latency.
const MAX_EXTRA_ROUNDS: usize = 3;

/// A group and the names of its selected cases. An empty list selects all of them.
pub type Selection = (Group, Vec<String>);

pub struct Plan {
    pub selections: Vec<Selection>,
    /// The stacks to compare tandem with.
    pub stock_stacks: Vec<Stack>,
    pub quick: bool,
    pub rounds: usize,
    pub tcp: bool,
    /// The size of a job in which only two ranks are active.
    pub node_rank_count: Option<u16>,
    pub thread_multiple: bool,
    /// Empty for a job on this host only.
    pub mpirun_arguments: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cell {
    Value(f64),
    WrongData,
    /// The job exited before it reported this case.
    Failed,
}

impl Cell {
    pub fn value(self) -> Option<f64> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

pub struct Row {
    pub case: Case,
    /// One cell per stack. tandem's is last.
    pub cells: Vec<Cell>,
    /// As in [`Summary`].
    pub spread: Option<f64>,
    pub core_latency: Option<f64>,
    /// Whether the stacks' results are from different core latencies.
    pub is_mixed: bool,
}

impl Row {
    /// tandem's speedup over the best stock stack.
    pub fn compute_speedup(&self) -> Option<f64> {
        let (tandem, stock) = self.cells.split_last()?;
        let tandem = tandem.value()?;
        let compute_speedup =
            |stock: f64| if self.case.unit.higher_is_better() { tandem / stock } else { stock / tandem };
        stock.iter().filter_map(|cell| cell.value()).map(compute_speedup).min_by(f64::total_cmp)
    }
}

pub struct Results {
    pub stacks: Vec<Stack>,
    pub rows: Vec<Row>,
    /// The report of each group's last job on tandem.
    pub reports: Vec<(Group, serde_json::Value)>,
}

impl Results {
    pub fn groups(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|row, next| row.case.group == next.case.group)
    }

    pub fn check_data_correctness(&self) -> Result<()> {
        match self.rows.iter().find(|row| row.cells.last() == Some(&Cell::WrongData)) {
            Some(Row { case, .. }) => bail!("wrong data in {}/{} {}", case.group, case.name, case.format_size()),
            None => Ok(()),
        }
    }
}

pub fn create_progress_bar(step_count: usize) -> Result<ProgressBar> {
    Ok(ProgressBar::new(step_count as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>4}  {msg}")?)
        .with_finish(indicatif::ProgressFinish::AndClear))
}

pub fn run(openmpi: &OpenMpi, plan: &Plan) -> Result<Results> {
    let launcher = launch::JobLauncher::new(openmpi, plan)?;
    let stacks = Stack::list_available(openmpi, &plan.stock_stacks);
    let list_cases = |(group, names): &Selection| catalog::list_cases(*group, plan.quick, names);
    let total = plan.selections.iter().map(|selection| list_cases(selection).len()).sum::<usize>();
    let progress = create_progress_bar(total * stacks.len() * plan.rounds)?;

    let mut results = Results { stacks: stacks.clone(), rows: Vec::new(), reports: Vec::new() };
    for selection in &plan.selections {
        let (group, cases) = (selection.0, list_cases(selection));
        if progress.is_hidden() {
            eprintln!("Running {group}");
        }
        let mut samples = vec![CaseSamples(vec![Vec::new(); stacks.len()]); cases.len()];
        let mut report = None;
        let mut stock_ucx_failed = false;
        for round in 0..plan.rounds + if plan.quick { 0 } else { MAX_EXTRA_ROUNDS } {
            if round >= plan.rounds {
                if samples.iter().all(|samples| samples.count_comparable() >= plan.rounds.div_ceil(2)) {
                    break;
                }
                progress.inc_length((cases.len() * stacks.len()) as u64);
            }
            for (column, &stack) in stacks.iter().enumerate() {
                progress.set_message(format!("{group} on {stack}"));
                let mut cells = Vec::new();
                let job = launcher.run(stack, selection, |result| {
                    cells.push(Some(result));
                    progress.inc(1);
                });
                match job {
                    Ok(job_report) => report = job_report,
                    // UCX 1.20 cannot connect over the loopback interface, where connections are counted.
                    Err(error) if stack == Stack::Tandem && !(stock_ucx_failed && group == Group::Connections) => {
                        return Err(error);
                    }
                    Err(error) => {
                        stock_ucx_failed |= stack != Stack::Ob1;
                        progress.suspend(|| eprintln!("tandem: {error:#}"));
                    }
                }
                progress.inc(cases.len().saturating_sub(cells.len()) as u64);
                cells.resize(cases.len(), None);
                samples.iter_mut().zip(cells).for_each(|(row, cell)| row.0[column].push(cell));
            }
        }
        results.reports.extend(report.map(|report| (group, report)));
        for (case, samples) in cases.into_iter().zip(samples) {
            let Summary { cells, spread, core_latency } = samples.summarize();
            results.rows.push(Row { case, cells, spread, core_latency, is_mixed: samples.count_comparable() == 0 });
        }
    }
    Ok(results)
}
