//! `halo RANKS [NAME=VALUE...]` spawns its ranks, exchanges the halo of a grid and runs an allreduce. Each NAME=VALUE
//! is a tandem setting.

#![forbid(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;

use tandem_api::{Collectives, Config, Halo, Layout, Operation, World};
use tandem_examples::StarBootstrap;

const USAGE: &str = "usage: halo RANKS [NAME=VALUE...]";
const ROWS: usize = 300;
const COLUMNS: usize = 10;

/// Returns the number of rows, summed over all ranks, whose halo cells are correct.
fn exchange_halo(world: &World) -> tandem_api::Result<usize> {
    let (rank, rank_count) = (world.rank(), world.ranks());
    let (left, right) = ((rank + rank_count - 1) % rank_count, (rank + 1) % rank_count);
    let cell_value = |rank: u32, index: usize| f64::from(rank) * 1e6 + index as f64;

    // The first and last columns become copies of the neighbours' edges.
    let mut grid: Vec<f64> = (0..ROWS * COLUMNS).map(|index| cell_value(rank, index)).collect();
    let column = world.datatype(Layout::vector(ROWS, 1, COLUMNS as isize, &Layout::bytes(size_of::<f64>())?)?);
    let face = |start, peer, tag| Halo { datatype: &column, start, peer, tag };
    let sends = [face(COLUMNS - 2, right, 0), face(1, left, 1)];
    world.exchange(&mut grid, &sends, &[face(0, left, 0), face(COLUMNS - 1, right, 1)])?;

    let is_correct = |&row: &usize| {
        grid[row] == cell_value(left, row + COLUMNS - 2) && grid[row + COLUMNS - 1] == cell_value(right, row + 1)
    };
    let mut correct_rows = [(0..grid.len()).step_by(COLUMNS).filter(is_correct).count() as u64];
    world.allreduce(Operation::Sum, &mut correct_rows)?;
    Ok(correct_rows[0] as usize)
}

fn run() -> Result<bool, Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let rank_count = arguments.next().and_then(|text| text.parse().ok()).ok_or(USAGE)?;
    let (mut bootstrap, children) = StarBootstrap::start(rank_count)?;
    let mut config = Config::new(bootstrap.rank, rank_count);
    for setting in arguments {
        let (name, value) = setting.split_once('=').ok_or(USAGE)?;
        config.set(name, value)?;
    }

    let world = World::join(config, move |local| bootstrap.allgather(local))?;
    let correct_rows = exchange_halo(&world)?;
    if world.rank() == 0 {
        println!("{rank_count} ranks have {correct_rows} correct rows");
    }
    world.leave()?;
    let statuses = children.into_iter().map(|mut child| child.wait()).collect::<Result<Vec<_>, _>>()?;
    Ok(correct_rows == ROWS * rank_count as usize && statuses.iter().all(|status| status.success()))
}

fn main() -> ExitCode {
    let succeeded = run().inspect_err(|cause| eprintln!("halo: {cause}")).unwrap_or(false);
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
