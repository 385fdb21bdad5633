//! The time to compile a description and the size of its plan, which must both stay linear in its length.

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput, criterion_group, criterion_main};
use std::hint::black_box;
use tandem_benches::layouts::LAYOUTS;
use tandem_datatype::{Builder, Plan, Strided};

fn compile(description: &[Strided]) -> Plan {
    let mut builder = Builder::new();
    builder.reserve(description.len());
    for group in black_box(description) {
        builder.add_blocks(group.offset, group.len, group.count, group.stride);
    }
    builder.finish(0).unwrap()
}

fn get_heap_bytes() -> usize {
    // SAFETY: `mallinfo2` has no precondition.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

fn bench_description(group: &mut BenchmarkGroup<WallTime>, name: &str, description: &[Strided]) {
    let mut has_run = false;
    group.bench_function(name, |b| {
        has_run = true;
        b.iter(|| compile(description));
    });
    // The command line may have filtered the benchmark out.
    if has_run {
        let (before, plan) = (get_heap_bytes(), compile(description));
        println!(
            "{:24}plan:   {} KiB\n",
            "",
            (get_heap_bytes().saturating_sub(before) + size_of_val(&plan)).div_ceil(1024)
        );
    }
}

fn bench_compilation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("translation");
    for (name, make) in LAYOUTS {
        let layout = make(8 << 10).unwrap();
        group.bench_function(*name, |b| b.iter(|| layout.compile().unwrap()));
    }
    let long_vector = [Strided { offset: 0, len: 4, count: 1 << 31, stride: 8 }];
    bench_description(&mut group, "vector_of_2^31", &long_vector);

    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1_000, 30_000, 1_000_000] {
        group.throughput(Throughput::Elements(count as u64));
        for (name, max_len) in [("uniform_blocks", 4), ("ragged_blocks", 40)] {
            let block = |index: isize| Strided {
                offset: index * 64 + rng.isize(0..20),
                len: rng.usize(4..=max_len),
                count: 1,
                stride: 0,
            };
            let description: Vec<_> = (0..count).map(block).collect();
            bench_description(&mut group, &format!("{name}/{count}"), &description);
        }
    }
}

criterion_group! {
    name = benches;
    config = tandem_benches::configure_criterion();
    targets = bench_compilation
}
criterion_main!(benches);
