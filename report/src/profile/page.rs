//! Renders a profile as one HTML page with no script and no other file. `maud` escapes every value.

use maud::{DOCTYPE, Html, html};

use super::data::{
    MAX_MATRIX_ROW_COUNT, MAX_RANK_ROW_COUNT, Profile, RankTimes, Usage, count_ranks_per_row, sort_by_weight,
};
use super::findings::{describe_state, list_findings};
use super::format::{
    format_bytes, format_rank_count, format_rank_set, format_row, format_seconds, format_size_class, to_percent,
};

const MAX_TABLE_ROW_COUNT: usize = 20;
const MAX_WAIT_ROW_COUNT: usize = 8;
/// The most labels on an axis.
const MAX_LABEL_COUNT: u32 = 16;

pub fn render_page(profile: &Profile) -> String {
    let times = profile.sum_rank_times();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "MPI profile: " (profile.program) }
                style { (Html::from_already_escaped_const(include_str!("page.css"))) }
            }
            body {
                h1 { "MPI profile" }
                p { code { (profile.program) } }
                p.note {
                    (format_rank_count(profile.job_rank_count.into())) ", " (format_seconds(times.total_seconds.max))
                    " from MPI_Init to the end."
                    @for (transport, count) in &profile.messages { " Messages by " (transport) ": " (count) "." }
                }
                h2 { "Findings" }
                @for finding in list_findings(profile) {
                    div.finding { h3 { (finding.title) } p { (finding.evidence) } p.advice { (render_advice(finding.advice)) } }
                }
                (render_states(profile))
                (render_rank_times(profile, &times))
                (render_waits(profile))
                (render_usage(profile, &times))
                (render_matrix(profile))
                (render_datatypes(profile))
                @if profile.sampled_rank_count > 0 {
                    p.note {
                        "On " (format_rank_count(profile.sampled_rank_count)) ", calls were so frequent that the times of "
                        "short ones were sampled. Counts, bytes and long waits are exact."
                    }
                }
            }
        }
    };
    page.into_string()
}

/// Shows the text between backticks as code.
fn render_advice(text: &str) -> Html {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// A table of the first `max_row_count` rows, in which the first `text_column_count` columns are not numbers.
fn render_table(headers: &[&str], text_column_count: usize, max_row_count: usize, rows: Vec<Html>) -> Html {
    html! {
        @if rows.is_empty() {
            p.note { "None." }
        } @else {
            div.scroll { table {
                tr { @for (index, header) in headers.iter().enumerate() { th.text[index < text_column_count] { (header) } } }
                @for row in rows.iter().take(max_row_count) { tr { (row) } }
            } }
            @if rows.len() > max_row_count {
                p.note { (rows.len() - max_row_count) " more rows are in the file of --report." }
            }
        }
    }
}

fn render_states(profile: &Profile) -> Html {
    let states = sort_by_weight(&profile.waits, |ranks| ranks.rank_count as f64).into_iter();
    let rows =
        states.map(|(state, ranks)| html! { td.text { (format_rank_set(ranks)) } td.text { (describe_state(state)) } });
    html! {
        @if !profile.waits.is_empty() {
            h2 { "State at the signal" }
            (render_table(&["Ranks", "State"], 2, MAX_TABLE_ROW_COUNT, rows.collect()))
        }
    }
}

/// The first rank of each row, and whether it has a label.
fn list_rows(job_rank_count: u32, ranks_per_row: u32) -> impl Iterator<Item = (u32, bool)> {
    let ranks_per_label = count_ranks_per_row(job_rank_count, MAX_LABEL_COUNT);
    (0..job_rank_count).step_by(ranks_per_row as usize).map(move |first| (first, first % ranks_per_label == 0))
}

fn render_rank_times(profile: &Profile, all: &RankTimes) -> Html {
    let ranks_per_row = count_ranks_per_row(profile.job_rank_count, MAX_RANK_ROW_COUNT);
    let get_style = |seconds| format!("height:{:.2}%", to_percent(seconds, all.total_seconds.max));
    let describe = |first, RankTimes { total_seconds, mpi_seconds, .. }: &RankTimes| {
        let [mpi, total] = [mpi_seconds.mean(), total_seconds.mean()].map(format_seconds);
        format!("{}: {mpi} in MPI of {total}", format_row(first, ranks_per_row, profile.job_rank_count))
    };
    html! {
        h2 { "MPI time of each rank" }
        p.note {
            span.key.mpi {} "In MPI" span.key.other {} "Outside MPI. "
            "MPI time ranges from " (format_seconds(all.mpi_seconds.min)) " on rank " (all.mpi_seconds.min_rank)
            " to " (format_seconds(all.mpi_seconds.max)) " on rank " (all.mpi_seconds.max_rank) "."
            @if ranks_per_row > 1 { " Each bar is the mean of " (ranks_per_row) " ranks." }
        }
        div.chart {
            div.axis { span { (format_seconds(all.total_seconds.max)) } span { "0" } }
            @for (first, has_label) in list_rows(profile.job_rank_count, ranks_per_row) {
                @let times = profile.ranks.get(&first);
                div.column title=[times.map(|times| describe(first, times))] data-label=[has_label.then_some(first)] {
                    @if let Some(times) = times {
                        div.other style=(get_style(times.other_seconds.mean())) {}
                        div.mpi style=(get_style(times.mpi_seconds.mean())) {}
                    }
                }
            }
        }
    }
}

fn render_waits(profile: &Profile) -> Html {
    let collectives = sort_by_weight(&profile.collectives, |times| times.waiting_seconds()).into_iter();
    let collective_rows = collectives.map(|entry| entry.1).filter(|times| times.waiting_seconds() > 0.0).map(|times| {
        html! {
            td.text { "rank " (times.seconds.min_rank) } td.text { (times.operation) } td.text { (times.communicator) }
            td { (times.seconds.rank_count - 1) } td { (format_seconds(times.waiting_seconds())) }
        }
    });
    let peer_rows = sort_by_weight(&profile.awaited_ranks, |waits| waits.seconds).into_iter().map(|(rank, waits)| {
        html! { td.text { "rank " (rank) } td { (waits.waiting_rank_count) } td { (format_seconds(waits.seconds)) } }
    });
    html! {
        h2 { "Which rank the others waited for" }
        h3 { "In collectives" }
        p.note { "The latest rank is the one that spent the least time in the call. The others' additional time is waiting." }
        (render_table(
            &["Latest", "Operation", "Communicator", "Waiting ranks", "Their time"], 3, MAX_WAIT_ROW_COUNT, collective_rows.collect()
        ))
        h3 { "In point-to-point calls" }
        (render_table(&["Peer", "Waiting ranks", "Their time"], 1, MAX_WAIT_ROW_COUNT, peer_rows.collect()))
    }
}

fn render_usage(profile: &Profile, times: &RankTimes) -> Html {
    let render = |title: &str, entries: Vec<(String, Usage)>| {
        let rows = entries.iter().map(|(name, usage)| {
            let percent = to_percent(usage.seconds, times.total_seconds.sum);
            html! {
                td.text { (name) } td { (usage.calls) } td { (format_bytes(usage.bytes)) } td { (format_seconds(usage.seconds)) }
                td { (format!("{percent:.1}%")) } td.bar { div.mpi style=(format!("width:{:.1}%", percent.min(100.0))) {} }
            }
        });
        render_table(&[title, "Calls", "Bytes", "Time", "Of the run", ""], 1, MAX_TABLE_ROW_COUNT, rows.collect())
    };
    html! {
        h2 { "Time and bytes by operation" }
        p.note { "These tables are summed over all ranks." }
        (render("Operation", profile.sum_by_operation().into_iter().map(|(name, usage)| (name.clone(), usage)).collect()))
        h2 { "By message size" }
        p.note { "A wait or test has the size of its first request." }
        (render("Bytes of a call", profile.sum_by_size().into_iter().map(|(limit, usage)| (format_size_class(limit), usage)).collect()))
        h2 { "By communicator" }
        (render("Communicator", sort_by_weight(profile.communicators.clone(), |usage| usage.seconds)))
    }
}

fn render_matrix(profile: &Profile) -> Html {
    let rank_count = profile.job_rank_count;
    let ranks_per_row = count_ranks_per_row(rank_count, MAX_MATRIX_ROW_COUNT);
    let cells = || {
        profile.matrix.iter().flat_map(|(&row, cells)| cells.iter().map(move |(&column, &bytes)| (row, column, bytes)))
    };
    // The matrix is a square of this many units, with its labels at negative coordinates.
    const SIDE: f64 = 512.0;
    let cell_side = SIDE / f64::from(rank_count.div_ceil(ranks_per_row));
    let locate = |rank: u32, offset: f64| format!("{:.1}", (f64::from(rank / ranks_per_row) + offset) * cell_side);
    let (width, get_name) = (format!("{cell_side:.1}"), |first| format_row(first, ranks_per_row, rank_count));
    html! {
        h2 { "Communication matrix" }
        @if let Some(max_bytes) = cells().map(|cell| cell.2).max() {
            p.note {
                "Bytes from the rank of a row to the rank of a column, in sends, one-sided calls, and the collectives that "
                "have a block per peer. The darkest cell is " (format_bytes(max_bytes)) "."
                @if ranks_per_row > 1 { " Each row and column has " (ranks_per_row) " ranks." }
            }
            svg.matrix.small[rank_count <= 8] viewBox="-56 -48 576 568" role="img" aria-label="Communication matrix" {
                rect.frame width=(SIDE) height=(SIDE) {}
                @for (first, _) in list_rows(rank_count, ranks_per_row).filter(|row| row.1) {
                    text x="-6" y=(locate(first, 0.5)) text-anchor="end" dominant-baseline="middle" { (first) }
                    text transform=(format!("translate({} -8) rotate({})", locate(first, 0.5), if rank_count > 1000 { -45 } else { 0 }))
                        text-anchor=(if rank_count > 1000 { "start" } else { "middle" }) { (first) }
                }
                @for (row, column, bytes) in cells() {
                    rect x=(locate(column, 0.0)) y=(locate(row, 0.0)) width=(width) height=(width)
                        opacity=(format!("{:.2}", 0.1 + 0.9 * (bytes as f64 / max_bytes as f64).sqrt())) {
                        title { (get_name(row)) " to " (get_name(column)) ": " (format_bytes(bytes)) }
                    }
                }
            }
        } @else {
            p.note { "No call sent data to a particular rank." }
        }
    }
}

fn render_datatypes(profile: &Profile) -> Html {
    let datatypes = sort_by_weight(&profile.datatypes, |&&bytes| bytes as f64).into_iter();
    let rows = datatypes.map(|(shape, &bytes)| html! { td.text { (shape) } td { (format_bytes(bytes)) } });
    html! {
        h2 { "Noncontiguous datatypes" }
        (render_table(&["Shape and kernel", "Bytes"], 1, MAX_TABLE_ROW_COUNT, rows.collect()))
    }
}
