//! The few conclusions from a profile that matter, each with what to do about it.

use serde::Serialize;

use super::data::{MAX_RANK_ROW_COUNT, NO_LONG_WAIT, Profile, RankTimes, TCP, count_ranks_per_row, sort_by_weight};
use super::format::{format_rank_count, format_rank_set, format_seconds, to_percent};

/// A loss of less than this percentage of the run is not a finding.
const MIN_PERCENT: f64 = 10.0;
/// Below this percentage of the run, the speed of MPI hardly matters.
const LOW_MPI_PERCENT: f64 = 20.0;
const MAX_FALLBACK_COUNT: usize = 3;
const MAX_STATE_COUNT: usize = 3;
/// Calls of up to this size, and of at most this mean duration, are bound by latency.
const SMALL_CALL_BYTES: u64 = 1 << 10;
const SHORT_CALL_SECONDS: f64 = 5e-6;

/// What to do about a fallback whose reason has the text.
const FALLBACK_ADVICE: [(&str, &str); 6] = [
    ("outnumber their CPUs", "Run at most one rank per core, or raise the job's CPU quota."),
    ("single copy", "Allow process_vm_readv: set kernel.yama.ptrace_scope to 0, or give the container CAP_SYS_PTRACE."),
    ("use UCP", "Include `sm` in UCX_TLS and in --transports, and check that /dev/shm has free space."),
    (
        "hook `",
        "Use a version of the library that `tandem info` lists as tested, or name the hook in the `hooks` setting.",
    ),
    ("UCC", "Install UCC beside Open MPI, and unset the UCC parameters that the reason names."),
    ("GPU", "Run with --cuda, and use a UCX that is built with CUDA."),
];

#[derive(Serialize)]
pub struct Finding {
    pub title: String,
    pub evidence: String,
    pub advice: &'static str,
}

pub fn list_findings(profile: &Profile) -> Vec<Finding> {
    let times = profile.sum_rank_times();
    let timing_findings = [find_late_rank, find_awaited_rank, find_imbalance, find_small_calls];
    let findings = find_signal(profile, &times).into_iter().chain(find_fallbacks(profile)).chain(find_tcp(profile));
    // In a job that has hung, the times only repeat what its waits say.
    let has_hung = profile.waits.keys().any(|state| state != NO_LONG_WAIT);
    let timing_findings = timing_findings.into_iter().filter_map(|find| find(profile, &times));
    findings.chain(timing_findings.chain([summarize(profile, &times)]).filter(|_| !has_hung)).collect()
}

fn find_signal(profile: &Profile, times: &RankTimes) -> Option<Finding> {
    let states = sort_by_weight(&profile.waits, |ranks| ranks.rank_count as f64);
    let (recorded_count, job_rank_count) = (times.total_seconds.rank_count, profile.job_rank_count);
    let mut evidence = format!("{recorded_count} of {job_rank_count} ranks recorded their state.");
    for (state, ranks) in states.iter().take(MAX_STATE_COUNT) {
        evidence += &format!(" On {}: {}.", format_rank_set(ranks), describe_state(state));
    }
    let advice = match states.first()?.0.as_str() {
        NO_LONG_WAIT if states.len() == 1 => "No rank was stuck in MPI. If this was a time limit, raise it.",
        _ => "Look at the rank that the others wait for: compare its peer, tag and communicator with theirs.",
    };
    Some(Finding { title: "A signal ended the job".into(), evidence, advice })
}

pub fn describe_state(state: &str) -> String {
    if state == NO_LONG_WAIT { "computing, or in a short MPI call".into() } else { format!("waiting {state}") }
}

fn find_fallbacks(profile: &Profile) -> impl Iterator<Item = Finding> {
    let fallbacks = sort_by_weight(&profile.fallbacks, |&&rank_count| rank_count as f64);
    fallbacks.into_iter().take(MAX_FALLBACK_COUNT).map(|(reason, &rank_count)| Finding {
        title: format!("A fast path was not used on {}", format_rank_count(rank_count)),
        evidence: format!("The reason: {reason}."),
        advice: FALLBACK_ADVICE
            .iter()
            .find(|(text, _)| reason.contains(text))
            .map_or("Remove that cause. `tandem info` shows what tandem finds on a host.", |entry| entry.1),
    })
}

fn find_tcp(profile: &Profile) -> Option<Finding> {
    let (count, total_count) = (*profile.messages.get(TCP)?, profile.messages.values().sum::<u64>());
    Some(Finding {
        title: "Messages went over TCP".into(),
        evidence: format!("{count} of {total_count} messages used the network, and UCX has no RDMA transport."),
        advice: "If the hosts have InfiniBand or RoCE, check that `tandem info` lists the device, and that neither \
                 --transports, --interface, UCX_TLS nor UCX_NET_DEVICES excludes it. Otherwise place ranks that \
                 communicate on the same host.",
    })
}

fn find_late_rank(profile: &Profile, times: &RankTimes) -> Option<Finding> {
    let (_, collective) = *sort_by_weight(&profile.collectives, |times| times.waiting_seconds()).first()?;
    let (seconds, operation) = (collective.seconds, &collective.operation);
    let mean_wait = collective.waiting_seconds() / (seconds.rank_count - 1).max(1) as f64;
    let percent = to_percent(mean_wait, times.total_seconds.mean());
    (percent >= MIN_PERCENT).then(|| Finding {
        title: format!("Rank {} is late for {operation}", seconds.min_rank),
        evidence: format!(
            "On {}, it spent {} in that call, and the other ranks {} more on average, which is {percent:.0}% of the run.",
            collective.communicator,
            format_seconds(seconds.min),
            format_seconds(mean_wait)
        ),
        advice: "Move work or I/O that precedes the call from that rank to others, and check that it has its own core. \
                 A faster network or collective would not shorten this wait.",
    })
}

fn find_awaited_rank(profile: &Profile, times: &RankTimes) -> Option<Finding> {
    let ranks_per_row = count_ranks_per_row(profile.job_rank_count, MAX_RANK_ROW_COUNT);
    sort_by_weight(&profile.awaited_ranks, |waits| waits.seconds).into_iter().find_map(|(&rank, waits)| {
        let mean_wait = waits.seconds / waits.waiting_rank_count as f64;
        let percent = to_percent(mean_wait, times.total_seconds.mean());
        // A rank that is in MPI as long as its peers only passes a delay on, or shares the time of a transfer.
        let own_seconds = profile.ranks.get(&(rank - rank % ranks_per_row))?.mpi_seconds.min;
        (percent >= MIN_PERCENT && mean_wait >= 2.0 * own_seconds).then(|| Finding {
            title: format!("Rank {rank} is late for point-to-point messages"),
            evidence: format!(
                "{} waited for it, {} on average, which is {percent:.0}% of the run.",
                format_rank_count(waits.waiting_rank_count),
                format_seconds(mean_wait)
            ),
            advice: "Let that rank send and receive earlier, give it less work, or let its peers compute between a \
                     nonblocking call and its wait.",
        })
    })
}

fn find_imbalance(_: &Profile, RankTimes { total_seconds, other_seconds, .. }: &RankTimes) -> Option<Finding> {
    let percent = to_percent(other_seconds.max - other_seconds.mean(), total_seconds.max);
    (percent >= MIN_PERCENT).then(|| Finding {
        title: "The load is imbalanced".into(),
        evidence: format!(
            "Rank {} spent {} outside MPI, and the average rank {}. With equal loads, the run could be up to \
             {percent:.0}% shorter.",
            other_seconds.max_rank,
            format_seconds(other_seconds.max),
            format_seconds(other_seconds.mean())
        ),
        advice: "Partition the work more evenly, or enable the program's load balancing.",
    })
}

fn find_small_calls(profile: &Profile, times: &RankTimes) -> Option<Finding> {
    let by_size = profile.sum_by_size();
    let small = || by_size.range(1..=SMALL_CALL_BYTES).map(|entry| entry.1);
    let (seconds, calls) =
        (small().map(|usage| usage.seconds).sum::<f64>(), small().map(|usage| usage.calls).sum::<u64>());
    let (percent, mean) = (to_percent(seconds, times.total_seconds.sum), seconds / calls as f64);
    (percent >= 2.0 * MIN_PERCENT && mean <= SHORT_CALL_SECONDS).then(|| Finding {
        title: "Small messages are bound by latency".into(),
        evidence: format!(
            "{calls} calls of up to 1 KiB took {} each, and {percent:.0}% of the run.",
            format_seconds(mean)
        ),
        advice: "Combine messages to one peer, and reductions that are independent, into fewer calls.",
    })
}

fn summarize(profile: &Profile, times: &RankTimes) -> Finding {
    let percent = to_percent(times.mpi_seconds.sum, times.total_seconds.sum);
    let title = format!("MPI takes {percent:.0}% of the time");
    match profile.sum_by_operation().first().filter(|_| percent >= LOW_MPI_PERCENT) {
        Some((name, usage)) => Finding {
            title,
            evidence: format!(
                "The largest part is {name}, with {:.0}%.",
                to_percent(usage.seconds, times.total_seconds.sum)
            ),
            advice: "Start with that call. `tandem compare` shows whether another MPI stack is faster for this program.",
        },
        None => Finding {
            title,
            evidence: format!("If it took none, the program would run {:.2} times as fast.", 100.0 / (100.0 - percent)),
            advice: "A faster MPI gains little here. Profile the computation instead.",
        },
    }
}
