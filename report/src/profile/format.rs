//! Numbers and sets of ranks as the page and the findings show them.

use bytesize::ByteSize;
use tandem_common_ucx::RankList;

use super::data::RankSet;

pub fn format_seconds(seconds: f64) -> String {
    match seconds {
        ..=0.0 => "0".into(),
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

pub fn format_bytes(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// Returns `part / whole` as a percentage, which is 0 if `whole` is.
pub fn to_percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}

pub fn format_size_class(limit: u64) -> String {
    match limit {
        0 => "no data".into(),
        u64::MAX => "above 64 MiB".into(),
        _ => format!("up to {}", format_bytes(limit).replace(".0", "")),
    }
}

pub fn format_rank_count(count: u64) -> String {
    format!("{count} rank{}", if count == 1 { "" } else { "s" })
}

/// Names the row of `ranks_per_row` ranks that starts at `first`.
pub fn format_row(first: u32, ranks_per_row: u32, job_rank_count: u32) -> String {
    match (first + ranks_per_row).min(job_rank_count) - 1 {
        last if last == first => format!("rank {first}"),
        last => format!("ranks {first}-{last}"),
    }
}

pub fn format_rank_set(RankSet { rank_count, lowest_ranks }: &RankSet) -> String {
    let list = RankList(&Vec::from_iter(lowest_ranks.iter().copied())).to_string();
    if *rank_count > lowest_ranks.len() as u64 { format!("{rank_count} ranks, including {list}") } else { list }
}
