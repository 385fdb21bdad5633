//! `tandem demo`: a short comparison that needs no set-up.

use anyhow::Result;
use serde_json::Value;

use crate::comparison::{self, Plan, Stack, table};
use crate::openmpi;
use crate::workload::catalog::Group;

pub fn run() -> Result<()> {
    let openmpi = openmpi::find_or_install()?;
    println!("Open MPI {} in {}", openmpi.version(), openmpi.prefix().display());
    println!("Times are for 2 ranks on shared memory; connections for 4 ranks on loopback TCP.");
    let plan = Plan {
        selections: vec![(Group::Demo, Vec::new()), (Group::Connections, Vec::new())],
        stock_stacks: vec![Stack::Ob1, Stack::UcxUcc],
        quick: false,
        rounds: 3,
        tcp: false,
        node_rank_count: None,
        thread_multiple: false,
        mpirun_arguments: Vec::new(),
    };
    let results = comparison::run(&openmpi, &plan)?;
    table::print_results(&results)?;
    results.check_data_correctness()?;

    println!("Every rank verified the data that it received. tandem's counters (maximum over all ranks):");
    for (group, report) in &results.reports {
        let find_maximum = |counter: &str| {
            let ranks = report["ranks"].as_array().into_iter().flatten();
            ranks.filter_map(|rank: &Value| rank[counter].as_u64()).max().unwrap_or(0)
        };
        let (workers, endpoints, translations) =
            (find_maximum("workers"), find_maximum("endpoints"), find_maximum("translations"));
        println!("  {group:<12} UCP workers {workers}, endpoints {endpoints}, datatypes translated {translations}");
    }
    let mpicc = if openmpi.is_private() { openmpi.prefix().join("bin/mpicc") } else { "mpicc".into() };
    println!("\nTo run your own program:\n  {} app.c -o app\n  tandem run -n 2 ./app", mpicc.display());
    Ok(())
}
