//! The one-way time of a layout between two cores, through a ring of fragments and with no protocol around it.
//!
//! `direct` suits cores with a common cache, and `shared` those without. The benchmark uses the first two CPUs of its
//! affinity mask, so `taskset` selects the pair.

use criterion::{Criterion, criterion_group, criterion_main};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};
use std::{cell::UnsafeCell, hint::spin_loop, sync::Barrier, thread};
use tandem_benches::{Buffer, SIZES, layouts::LAYOUTS};
use tandem_datatype::{Isa, Plan};

const FRAGMENT_COUNT: usize = 8;
const MIN_FRAGMENT_BYTES: usize = 8 << 10;
const MAX_FRAGMENT_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
struct Method {
    pack: unsafe fn(&Plan, *const u8, usize, *mut u8, usize),
    unpack: unsafe fn(&Plan, *mut u8, usize, *const u8, usize),
}

const METHODS: [(&str, Method); 2] = [
    ("direct", Method { pack: Plan::pack, unpack: Plan::unpack }),
    ("shared", Method { pack: Plan::pack_shared, unpack: Plan::unpack_shared }),
];

#[repr(align(128))]
struct Padded<T>(T);

/// A queue of fragments from one thread to the other.
struct Ring {
    produced: Padded<AtomicUsize>,
    consumed: Padded<AtomicUsize>,
    fragments: [Padded<UnsafeCell<[u8; MAX_FRAGMENT_BYTES]>>; FRAGMENT_COUNT],
}

// SAFETY: the two counters give each fragment to one thread at a time.
unsafe impl Sync for Ring {}

impl Ring {
    /// Waits for the other side, then calls `access` with the next fragment to produce or consume.
    fn with_next_fragment(&self, is_producer: bool, access: impl FnOnce(*mut u8)) {
        let (local, remote, lead) = if is_producer {
            (&self.produced, &self.consumed, FRAGMENT_COUNT)
        } else {
            (&self.consumed, &self.produced, 0)
        };
        let index = local.0.load(Acquire);
        while index >= remote.0.load(Acquire) + lead {
            spin_loop();
        }
        access(self.fragments[index % FRAGMENT_COUNT].0.get().cast());
        local.0.store(index + 1, Release);
    }
}

/// Returns the time of `round_trip_count` round trips, divided by two.
fn time_ping_pong(plan: &Plan, method: Method, cpus: [usize; 2], round_trip_count: u64) -> Duration {
    // SAFETY: all zeroes is an empty ring.
    let rings = unsafe { Box::<[Ring; 2]>::new_zeroed().assume_init() };
    let (len, split_size, barrier) = (plan.size(), plan.split_size(), Barrier::new(2));
    let fragment_len = ((len / 8).clamp(MIN_FRAGMENT_BYTES, MAX_FRAGMENT_BYTES) / split_size).max(1) * split_size;
    let run_rank = |rank: usize| {
        let mut mask = CpuSet::new();
        mask.set(cpus[rank]);
        sched_setaffinity(None, &mask).unwrap();
        let mut buffer = Buffer::new(plan.true_bounds().end as usize);
        let mut run_round_trip = || {
            for (sender, ring) in rings.iter().enumerate() {
                for offset in (0..len).step_by(fragment_len) {
                    let (base, len) = (buffer.start(), fragment_len.min(len - offset));
                    // SAFETY: `buffer` spans one element, and the fragment has capacity for `fragment_len` bytes.
                    ring.with_next_fragment(sender == rank, |fragment| unsafe {
                        if sender == rank {
                            (method.pack)(plan, base, offset, fragment, len)
                        } else {
                            (method.unpack)(plan, base, offset, fragment, len)
                        }
                    });
                }
            }
        };
        barrier.wait();
        // Faults in every fragment.
        (0..FRAGMENT_COUNT.div_ceil(len.div_ceil(fragment_len))).for_each(|_| run_round_trip());
        let start = Instant::now();
        (0..round_trip_count).for_each(|_| run_round_trip());
        start.elapsed() / 2
    };
    thread::scope(|scope| {
        scope.spawn(|| run_rank(1));
        scope.spawn(|| run_rank(0)).join().unwrap()
    })
}

fn bench_transfers(criterion: &mut Criterion) {
    let mask = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
    let &cpus =
        cpus.first_chunk().unwrap_or_else(|| panic!("the affinity mask has {} CPU; expected 2 or more", cpus.len()));
    for bytes in SIZES {
        let mut group = criterion.benchmark_group(bytes.to_string());
        for (layout_name, make) in LAYOUTS {
            let plan = make(bytes).unwrap().compile().unwrap();
            for (method_name, method) in METHODS {
                group.bench_function(format!("{layout_name}/{method_name}/{}", Isa::best()), |b| {
                    b.iter_custom(|count| time_ping_pong(&plan, method, cpus, count))
                });
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = tandem_benches::configure_criterion();
    targets = bench_transfers
}
criterion_main!(benches);
