//! The counters of a whole job as text, for the `stats` setting.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use tandem_common_ucx::ScalarCounter;

use crate::rank_report::RankReport;

/// Without a limit, a section could have one line per rank.
const MAX_SECTION_LINES: usize = 40;

pub struct Summary<'a>(pub &'a [RankReport]);

impl Display for Summary<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let ranks = self.0;
        let hosts: BTreeSet<_> = ranks.iter().map(|rank| &rank.host).collect();
        write!(out, "statistics of {} rank(s) on {} host(s)", ranks.len(), hosts.len())?;

        let counters = ScalarCounter::ALL.iter().map(|counter| {
            let values = || ranks.iter().map(|rank| (counter.read)(&rank.counters));
            format!("{:<26}{:>14}{:>16}", counter.name, values().sum::<u64>(), values().max().unwrap_or(0))
        });
        write_section(
            out,
            &format!("{:<28}{:>14}{:>16}", "counters", "all ranks", "max per rank"),
            counters.collect(),
        )?;

        let shapes = ranks.iter().flat_map(|rank| &rank.counters.shapes).map(|shape| (&shape.shape, [shape.bytes]));
        let shapes = sum_by_key(shapes).into_iter().map(|(shape, [bytes])| format!("{bytes:>14} bytes  {shape}"));
        write_section(out, "datatypes, by shape and kernel", shapes.collect())?;

        let paths = ranks.iter().flat_map(|rank| &rank.collectives);
        let paths = sum_by_key(paths.map(|path| ((&path.name, &path.path), [path.calls, path.bytes])));
        let paths = paths
            .into_iter()
            .map(|((name, path), [calls, bytes])| format!("{name:<22}{path:<22}{calls:>10} calls{bytes:>16} bytes"));
        write_section(out, "collectives, by path and summed over ranks", paths.collect())?;

        let fallbacks = sum_by_key(ranks.iter().flat_map(|rank| &rank.counters.fallbacks).map(|reason| (reason, [1])));
        let fallbacks = fallbacks.into_iter().map(|(reason, [ranks])| format!("on {ranks} rank(s): {reason}"));
        write_section(out, "fallbacks", fallbacks.collect())?;

        let unreceived = ranks.iter().flat_map(|rank| {
            rank.unreceived.iter().map(|message| {
                let (source, tag, bytes) = (message.source, message.tag, message.bytes);
                format!("at rank {}: source {source}, tag {tag}, {bytes} bytes", rank.rank)
            })
        });
        write_section(out, "messages never received", unreceived.collect())
    }
}

/// Sums the values of equal keys, and sorts the sums in descending order.
fn sum_by_key<K: Ord, const N: usize>(entries: impl Iterator<Item = (K, [u64; N])>) -> Vec<(K, [u64; N])> {
    let mut sums = BTreeMap::new();
    for (key, values) in entries {
        sums.entry(key).or_insert([0; N]).iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|&(_, values)| std::cmp::Reverse(values));
    sums
}

fn write_section(out: &mut Formatter<'_>, title: &str, lines: Vec<String>) -> fmt::Result {
    write!(out, "\n  {title}{}", if lines.is_empty() { ": none" } else { "" })?;
    lines.iter().take(MAX_SECTION_LINES).try_for_each(|line| write!(out, "\n    {line}"))?;
    match lines.len().checked_sub(MAX_SECTION_LINES) {
        Some(omitted_count @ 1..) => write!(out, "\n    and {omitted_count} more; the `report` file lists all"),
        _ => Ok(()),
    }
}
