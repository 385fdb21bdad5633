//! The benchmark cases of each group. The launcher and the ranks list the same cases in the same order.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::collectives::{self, IRREGULAR_COLLECTIVES, MeasureCollective, REGULAR_COLLECTIVES};
use super::messages::{self, MatchQueue, Message, measure_ping_pong};
use super::mpi::Mode;
use super::{Measurement, Rank, footprint, one_sided, shapes};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    /// Contiguous ping-pong
    Latency,
    /// Contiguous messages, 16 outstanding
    Bandwidth,
    /// Small messages, 64 outstanding
    Rate,
    /// Ping-pong with one derived datatype on both ranks
    Datatypes,
    /// Ping-pong between an application's layout and a contiguous buffer
    Applications,
    /// Blocking collectives
    Collectives,
    /// The v, w and neighborhood collectives
    Irregular,
    /// Broadcasts of the layouts of `datatypes`
    Typed,
    /// Nonblocking collectives
    Nonblocking,
    /// Persistent collectives
    Persistent,
    /// One message while its sender or its receiver computes
    Overlap,
    /// Gets and puts with a flush, on allocated and on created windows
    Windows,
    /// `MPI_Pack` and `MPI_Unpack`
    Packing,
    /// Ping-pong with up to 100,000 posted receives or unexpected messages queued
    Matching,
    /// Message rate of four threads
    Threads,
    /// A late receiver, uncached buffers, and buffers written just before the send
    Buffers,
    /// One message of up to 1 GiB (not with --quick)
    Large,
    /// Sockets and resident memory per rank
    Connections,
    /// The cases of `tandem demo`
    Demo,
}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.to_possible_value().expect("no group is skipped").get_name())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Microseconds,
    GigabytesPerSecond,
    MillionsPerSecond,
    Sockets,
    Mebibytes,
}

impl Unit {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Microseconds => "us",
            Self::GigabytesPerSecond => "GB/s",
            Self::MillionsPerSecond => "M/s",
            Self::Sockets => "sockets",
            Self::Mebibytes => "MiB",
        }
    }

    pub fn higher_is_better(self) -> bool {
        matches!(self, Self::GigabytesPerSecond | Self::MillionsPerSecond)
    }

    /// Converts a measurement to this unit. Timed cases measure seconds per operation.
    fn convert(self, measurement: f64, bytes: usize) -> f64 {
        match self {
            Self::Microseconds => measurement * 1e6,
            Self::GigabytesPerSecond => bytes as f64 / measurement / 1e9,
            Self::MillionsPerSecond => 1e-6 / measurement,
            Self::Sockets | Self::Mebibytes => measurement,
        }
    }
}

pub struct Case {
    pub group: Group,
    pub name: &'static str,
    /// The size in bytes, the queue length in the `matching` group, or 0 if the case has no size.
    pub size: usize,
    pub unit: Unit,
    pub(super) measure: Box<dyn Fn(&Rank) -> Measurement>,
}

impl Case {
    pub fn format_size(&self) -> String {
        self.group.format_size(self.size)
    }
}

impl Group {
    pub fn format_size(self, size: usize) -> String {
        match size {
            0 => String::new(),
            _ if self == Self::Matching => size.to_string(),
            _ => {
                let power = size.ilog2() as usize / 10;
                format!("{} {}", size >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
            }
        }
    }
}

struct CaseList {
    group: Group,
    quick: bool,
    cases: Vec<Case>,
}

impl CaseList {
    fn add(
        &mut self,
        name: &'static str,
        unit: Unit,
        sizes: &[usize],
        run: impl Fn(&Rank, usize) -> Measurement + Copy + 'static,
    ) {
        // Quick mode takes every other size, and always the last.
        for (_, &size) in
            sizes.iter().enumerate().filter(|(index, _)| !self.quick || index % 2 == 0 || index + 1 == sizes.len())
        {
            let measure = Box::new(move |rank: &Rank| Some(unit.convert(run(rank, size)?, size)));
            self.cases.push(Case { group: self.group, name, size, unit, measure });
        }
    }

    fn add_timed(
        &mut self,
        name: &'static str,
        sizes: &[usize],
        run: impl Fn(&Rank, usize) -> Measurement + Copy + 'static,
    ) {
        self.add(name, Unit::Microseconds, sizes, run);
    }

    fn add_collectives(&mut self, mode: Mode, table: &[(&'static str, MeasureCollective)]) {
        for &(name, collective) in table {
            self.add_timed(name, &[16, 512, 16 * KIB, 128 * KIB, MIB], move |rank, bytes| {
                collective(rank, mode, bytes)
            });
        }
    }

    fn add_barrier(&mut self, mode: Mode) {
        self.add_timed("barrier", &[0], move |rank, _| collectives::measure_barrier(rank, mode));
    }
}

/// Returns the cases of `group` that are in `names`, or all of them if `names` is empty.
pub fn list_cases(group: Group, quick: bool, names: &[String]) -> Vec<Case> {
    const LAYOUT_BYTES: [usize; 5] = [2 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB];
    let mut list = CaseList { group, quick, cases: Vec::new() };
    match group {
        Group::Latency => {
            let sizes = [8, 64, 512, 4 * KIB, 32 * KIB, 256 * KIB, 2 * MIB];
            list.add_timed("contiguous", &sizes, |rank, bytes| {
                measure_ping_pong(rank, [&Message::from_byte_count(bytes); 2])
            });
        }
        Group::Bandwidth => {
            let sizes = [KIB, 8 * KIB, 64 * KIB, 256 * KIB, MIB];
            list.add("contiguous", Unit::GigabytesPerSecond, &sizes, |rank, bytes| {
                messages::measure_stream(rank, bytes, 16)
            });
        }
        Group::Rate => {
            list.add("contiguous", Unit::MillionsPerSecond, &[8, 64, 512], |rank, bytes| {
                messages::measure_stream(rank, bytes, 64)
            });
        }
        Group::Datatypes => {
            for (name, shape) in shapes::FAMILIES {
                list.add_timed(name, &LAYOUT_BYTES, move |rank, bytes| {
                    measure_ping_pong(rank, [&Message::from_layout(shape(bytes)); 2])
                });
            }
        }
        Group::Applications => {
            for (name, shape) in shapes::APPLICATIONS {
                list.add_timed(name, &LAYOUT_BYTES, move |rank, bytes| {
                    let layout = shape(bytes);
                    measure_ping_pong(rank, [&Message::from_byte_count(layout.size()), &Message::from_layout(layout)])
                });
            }
        }
        Group::Collectives => {
            list.add_barrier(Mode::Blocking);
            list.add_collectives(Mode::Blocking, &REGULAR_COLLECTIVES);
        }
        Group::Irregular => list.add_collectives(Mode::Blocking, &IRREGULAR_COLLECTIVES),
        Group::Typed => {
            for (name, shape) in shapes::FAMILIES {
                list.add_timed(name, &[2 * KIB, 64 * KIB, MIB], move |rank, bytes| {
                    collectives::measure_bcast(rank, Mode::Blocking, &Message::from_layout(shape(bytes)))
                });
            }
        }
        Group::Overlap => {
            for (name, is_sender_busy) in [("busy-sender", true), ("busy-receiver", false)] {
                list.add_timed(name, &[32 * KIB, 512 * KIB, 4 * MIB], move |rank, bytes| {
                    messages::measure_overlap(rank, bytes, is_sender_busy)
                });
            }
        }
        Group::Nonblocking | Group::Persistent => {
            let mode = if group == Group::Persistent { Mode::Persistent } else { Mode::Nonblocking };
            list.add_barrier(mode);
            list.add_collectives(mode, &REGULAR_COLLECTIVES);
            list.add_collectives(mode, &IRREGULAR_COLLECTIVES);
        }
        Group::Matching => {
            for (name, queue) in [("posted", MatchQueue::Posted), ("unexpected", MatchQueue::Unexpected)] {
                // The stock components take seconds to build and drain the longest queue.
                let depths = &[10, 100, 1000, 10_000, 100_000][..if quick { 4 } else { 5 }];
                list.add_timed(name, depths, move |rank, depth| messages::measure_matching(rank, queue, depth));
            }
        }
        Group::Threads => list.add("contiguous", Unit::MillionsPerSecond, &[8, KIB, 64 * KIB], |rank, bytes| {
            messages::measure_threaded_stream(rank, bytes, 32)
        }),
        Group::Windows => add_window_cases(&mut list),
        Group::Packing => {
            for (name, shape) in shapes::FAMILIES {
                list.add_timed(name, &[2 * KIB, 64 * KIB, MIB], move |rank, bytes| {
                    one_sided::measure_packing(rank, &Message::from_layout(shape(bytes)))
                });
            }
        }
        Group::Buffers => add_buffer_cases(&mut list),
        Group::Large if quick => {}
        Group::Large => {
            let sizes = [MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB, 1024 * MIB];
            list.add("contiguous", Unit::GigabytesPerSecond, &sizes, |rank, bytes| {
                messages::measure_stream(rank, bytes, 1)
            });
            list.add("rows", Unit::GigabytesPerSecond, &sizes[..5], |rank, bytes| {
                measure_ping_pong(rank, [&Message::from_layout(shapes::rows(bytes)); 2])
            });
            list.add("rows-memory", Unit::Mebibytes, &[MIB, 16 * MIB, 256 * MIB], |rank, bytes| {
                footprint::measure_peak_memory(rank, &Message::from_layout(shapes::rows(bytes)))
            });
        }
        Group::Connections => {
            list.add("sockets", Unit::Sockets, &[0], |rank, _| footprint::count_sockets(rank));
            list.add("memory", Unit::Mebibytes, &[0], |rank, _| footprint::measure_resident_memory(rank));
        }
        Group::Demo => add_demo_cases(&mut list),
    }
    list.cases.retain(|case| names.is_empty() || names.iter().any(|name| name == case.name));
    list.cases
}

fn add_window_cases(list: &mut CaseList) {
    let flavors =
        [(true, ["get", "put-get", "particles"]), (false, ["created-get", "created-put-get", "created-particles"])];
    for (is_allocated, [get, put_and_get, particles]) in flavors {
        for (name, includes_put) in [(get, false), (put_and_get, true)] {
            list.add_timed(name, &[8, 4 * KIB, MIB], move |rank, bytes| {
                one_sided::measure_access(rank, &Message::from_byte_count(bytes), is_allocated, includes_put)
            });
        }
        list.add_timed(particles, &[2 * KIB, 64 * KIB], move |rank, bytes| {
            one_sided::measure_access(rank, &Message::from_layout(shapes::particles(bytes)), is_allocated, true)
        });
    }
}

fn add_buffer_cases(list: &mut CaseList) {
    type MeasureFn = fn(&Rank, &Message) -> Measurement;
    let patterns: [(_, _, MeasureFn); 3] = [
        ("late", "late-particles", messages::measure_late_receive),
        ("cold", "cold-particles", messages::measure_cold_buffers),
        ("fresh", "fresh-particles", messages::measure_rewritten_buffers),
    ];
    for (contiguous, derived, measure) in patterns {
        let sizes = [4 * KIB, 64 * KIB, MIB];
        list.add_timed(contiguous, &sizes, move |rank, bytes| measure(rank, &Message::from_byte_count(bytes)));
        list.add_timed(derived, &sizes, move |rank, bytes| {
            measure(rank, &Message::from_layout(shapes::particles(bytes)))
        });
    }
}

fn add_demo_cases(list: &mut CaseList) {
    list.add_timed("halo-exchange", &[32 * KIB], |rank, face| {
        messages::measure_halo_exchange(rank, (face / 8).isqrt())
    });
    list.add_timed("particles", &[64 * KIB], |rank, bytes| {
        measure_ping_pong(rank, [&Message::from_layout(shapes::particles(bytes)); 2])
    });
    list.add_barrier(Mode::Blocking);
    list.add_timed("allreduce", &[8, MIB], |rank, bytes| collectives::measure_allreduce(rank, Mode::Blocking, bytes));
    list.add_timed("bcast-column", &[64 * KIB], |rank, bytes| {
        collectives::measure_bcast(rank, Mode::Blocking, &Message::from_layout(shapes::column(bytes)))
    });
    list.add_timed("fft-transpose", &[64 * KIB], |rank, bytes| {
        collectives::measure_alltoallw(rank, Mode::Blocking, bytes)
    });
}
