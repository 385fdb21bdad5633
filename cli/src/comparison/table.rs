//! Prints the results as a table.

use std::io::{self, Write};

use super::{Cell, Results, Row};

/// Formats `value` with three significant digits, or with all integer digits if it has more. Integers get no decimals.
pub fn format_number(value: f64) -> String {
    let decimals = if value.fract() > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

fn format_cell(cell: Cell) -> String {
    match cell {
        Cell::Value(value) => format_number(value),
        Cell::WrongData => "WRONG".to_owned(),
        Cell::Failed => "failed".to_owned(),
    }
}

pub fn format_spread(spread: f64) -> String {
    format!("{:.0}%", 100.0 * spread)
}

fn format_gain(gain: Option<f64>) -> String {
    gain.map_or(String::new(), |gain| format!("{gain:.2}x"))
}

pub fn print_results(results: &Results) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    let mut print_row = |name: &str, size: &str, unit: &str, cells: Vec<String>, [gain, spread, latency]: [&str; 3]| {
        let cells: String = (0..results.stacks.len())
            .map(|column| format!("{:>10}", cells.get(column).map_or("", |cell| cell)))
            .collect();
        let line = format!("{name:<22}{size:>8}  {unit:<7}{cells}{gain:>9}{spread:>8}{latency:>9}");
        writeln!(stdout, "{}", line.trim_end())
    };
    for rows in results.groups() {
        println!();
        let stacks = results.stacks.iter().map(ToString::to_string).collect();
        print_row(&rows[0].case.group.to_string(), "size", "unit", stacks, ["gain", "spread", "core us"])?;
        for row @ Row { case, cells, spread, core_latency, is_mixed } in rows {
            let latency = core_latency.map_or(if *is_mixed { "mixed" } else { "" }.into(), |us| format!("{us:.2}"));
            let cells = cells.iter().map(|&cell| format_cell(cell)).collect();
            print_row(
                &format!("  {}", case.name),
                &case.format_size(),
                case.unit.symbol(),
                cells,
                [&format_gain(row.compute_speedup()), &spread.map(format_spread).unwrap_or_default(), &latency],
            )?;
        }
        let gains: Vec<_> = rows.iter().filter(|row| !row.is_mixed).filter_map(Row::compute_speedup).collect();
        if gains.len() > 2 {
            let mean = (gains.iter().map(|gain| gain.ln()).sum::<f64>() / gains.len() as f64).exp();
            print_row("  geometric mean", "", "", Vec::new(), [&format_gain(Some(mean)), "", ""])?;
        }
    }
    writeln!(
        stdout,
        "\nGain is tandem's speedup over the best stock column. Spread is the widest range of a column's runs.\n\
         A row compares runs at one core-to-core latency (core us); `mixed` had none in common, and is not in the mean."
    )
}
