//! `tandem bench`: runs the microbenchmarks and writes the results as a table, JSON, CSV or SVG.

mod plot;

use std::ffi::OsString;
use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value, json};

use crate::comparison::{self, Cell, Plan, Results, Selection, Stack, table};
use crate::openmpi::{self, OpenMpi};
use crate::workload::catalog::{self, Group};

#[derive(clap::Args)]
pub struct Options {
    /// Use fewer sizes and shorter samples (under a minute in total)
    #[arg(long)]
    quick: bool,
    /// Run only these groups or cases, such as `latency,datatypes/halo`
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    only: Vec<String>,
    /// List the groups and their cases
    #[arg(long)]
    list: bool,
    /// The stock components to compare with
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true, default_value = "ob1,ucx+ucc")]
    against: Vec<Stack>,
    /// Run each stack N times, interleaved, and report the median [default: 3, or 1 with --quick]
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,
    /// Send everything over TCP
    #[arg(long)]
    tcp: bool,
    /// Emulate a full node: start RANKS ranks on this host, and time two while the others sleep
    #[arg(long, value_name = "RANKS", value_parser = clap::value_parser!(u16).range(3..), conflicts_with = "arguments")]
    node: Option<u16>,
    /// Initialize MPI with MPI_THREAD_MULTIPLE
    #[arg(long)]
    thread_multiple: bool,
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write plots of the results as SVG
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Placement arguments for mpirun, such as `-n 2 --host a,b` [default: two ranks on this host]
    #[arg(value_name = "MPIRUN_ARGUMENTS", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: Options) -> Result<()> {
    if options.list {
        print_groups();
        return Ok(());
    }
    let plan = Plan {
        selections: parse_selections(&options.only, options.quick)?,
        stock_stacks: options.against,
        quick: options.quick,
        rounds: options.rounds.map_or(if options.quick { 1 } else { 3 }, NonZeroUsize::get),
        tcp: options.tcp,
        node_rank_count: options.node,
        thread_multiple: options.thread_multiple,
        mpirun_arguments: options.arguments,
    };
    let describe_write_error = |path: &PathBuf| format!("cannot write {}", path.display());
    // Check the output files before the benchmarks run, without truncating earlier results.
    for path in [&options.json, &options.csv, &options.svg].into_iter().flatten() {
        File::options().append(true).create(true).open(path).with_context(|| describe_write_error(path))?;
    }

    let openmpi = openmpi::find_or_install()?;
    let results = comparison::run(&openmpi, &plan)?;
    let outputs: [(_, &dyn Fn() -> Result<String>); 3] = [
        (&options.json, &|| Ok(format!("{:#}\n", to_json(&openmpi, &plan, &results)))),
        (&options.csv, &|| Ok(to_csv(&results))),
        (&options.svg, &|| plot::render_page(&results)),
    ];
    for (path, render) in outputs {
        if let Some(path) = path {
            fs::write(path, render()?).with_context(|| describe_write_error(path))?;
        }
    }
    table::print_results(&results)?;
    results.check_data_correctness()
}

fn list_case_names(group: Group) -> Vec<&'static str> {
    let mut names: Vec<_> = catalog::list_cases(group, false, &[]).iter().map(|case| case.name).collect();
    names.dedup();
    names
}

fn print_groups() {
    for &group in Group::value_variants() {
        let help = group.to_possible_value().and_then(|value| value.get_help().cloned()).unwrap_or_default();
        println!("{group:<14}{help}\n{:14}{}", "", list_case_names(group).join(", "));
    }
}

fn parse_selections(only: &[String], quick: bool) -> Result<Vec<Selection>> {
    let mut selections: Vec<Selection> = Vec::new();
    for entry in only.iter().map(|entry| entry.trim().to_lowercase()).filter(|entry| !entry.is_empty()) {
        let (group, name) = entry.split_once('/').map_or((entry.as_str(), None), |(group, name)| (group, Some(name)));
        let group = Group::from_str(group, true).map_err(|_| {
            let groups: Vec<_> = Group::value_variants().iter().map(Group::to_string).collect();
            anyhow!("--only: no group `{group}`; expected one of {}", groups.join(", "))
        })?;
        let known_names = list_case_names(group);
        let names = name.map_or(known_names.clone(), |name| {
            known_names.iter().copied().filter(|&known_name| known_name == name).collect()
        });
        ensure!(!names.is_empty(), "--only: no case `{entry}`; expected one of {}", known_names.join(", "));
        ensure!(!catalog::list_cases(group, quick, &[]).is_empty(), "{group} does not run with --quick");
        let names = names.into_iter().map(String::from);
        match selections.iter_mut().find(|selection| selection.0 == group) {
            Some(selection) => selection.1.extend(names),
            None => selections.push((group, names.collect())),
        }
    }
    if selections.is_empty() {
        let is_included =
            |group: &&Group| **group != Group::Demo && !catalog::list_cases(**group, quick, &[]).is_empty();
        selections.extend(Group::value_variants().iter().filter(is_included).map(|&group| (group, Vec::new())));
    }
    Ok(selections)
}

fn cell_to_json(cell: Cell) -> Value {
    match cell {
        Cell::Value(value) => value.into(),
        Cell::WrongData => "wrong data".into(),
        Cell::Failed => "failed".into(),
    }
}

fn to_json(openmpi: &OpenMpi, plan: &Plan, results: &Results) -> Value {
    let rows = results.rows.iter().map(|row| {
        let values =
            results.stacks.iter().zip(&row.cells).map(|(stack, &cell)| (stack.to_string(), cell_to_json(cell)));
        json!({
            "group": row.case.group,
            "case": row.case.name,
            "size": row.case.size,
            "unit": row.case.unit.symbol(),
            "values": values.collect::<Map<_, _>>(),
            "gain": row.compute_speedup(),
            "spread": row.spread,
            "core_latency_us": row.core_latency,
        })
    });
    json!({
        "tandem": env!("CARGO_PKG_VERSION"),
        "openmpi": openmpi.version(),
        "mpirun_arguments": plan.mpirun_arguments.iter().map(|entry| entry.to_string_lossy()).collect::<Vec<_>>(),
        "quick": plan.quick,
        "tcp": plan.tcp,
        "node": plan.node_rank_count,
        "thread_multiple": plan.thread_multiple,
        "rounds": plan.rounds,
        "results": rows.collect::<Vec<_>>(),
        "reports": results.reports.iter().map(|(group, report)| (group.to_string(), report.clone())).collect::<Map<_, _>>(),
    })
}

/// No field needs quoting: each is a number or a name from the catalog.
fn to_csv(results: &Results) -> String {
    let mut text = String::from("group,case,size,unit,stack,value\n");
    for row in &results.rows {
        let case = &row.case;
        for (stack, cell) in results.stacks.iter().zip(&row.cells) {
            let value = cell.value().map_or(String::new(), |value| value.to_string());
            text += &format!("{},{},{},{},{stack},{value}\n", case.group, case.name, case.size, case.unit.symbol());
        }
    }
    text
}
