//! Pack, unpack, copy and reduction kernels on one core, compared with `memcpy`.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use std::hint::black_box;
use tandem_benches::{Buffer, SIZES, layouts::LAYOUTS};
use tandem_datatype::{
    Isa, copy, copy_bytes,
    reduce::{Operation, Scalar, find_kernel_for},
};

fn bench_layouts(criterion: &mut Criterion) {
    for bytes in SIZES {
        let mut group = criterion.benchmark_group(bytes.to_string());
        let mut buffers = [bytes; 2].map(Buffer::new);
        let [source, target] = buffers.each_mut().map(Buffer::start);
        group.throughput(Throughput::Bytes(bytes as u64));
        // The second source is page-aligned, like a shared-memory segment.
        for (name, source) in [("same_offset", source), ("aligned_source", source.map_addr(|address| address & !4095))]
        {
            // SAFETY: the buffers are separate, and each has `bytes` from its start and from the start of its first page.
            unsafe {
                let run_memcpy = || black_box(target).copy_from_nonoverlapping(source, black_box(bytes));
                group.bench_function(format!("memcpy/{name}"), |b| b.iter(run_memcpy));
                let run_copy_bytes = || copy_bytes(source, black_box(target), black_box(bytes));
                group.bench_function(format!("copy_bytes/{name}"), |b| b.iter(run_copy_bytes));
            }
        }
        for (name, make) in LAYOUTS {
            let layout = make(bytes).unwrap();
            for &isa in Isa::available() {
                let plan = layout.compile_for(isa).unwrap();
                let (len, span) = (plan.size(), plan.true_bounds().end as usize);
                let mut buffers = [span, span, len].map(Buffer::new);
                let [memory, other, packed] = buffers.each_mut().map(Buffer::start);
                let mut measure = |operation: &str, run: &dyn Fn()| {
                    group.throughput(Throughput::Bytes(len as u64));
                    group.bench_function(format!("{name}/{operation}/{isa}"), |b| b.iter(run));
                };
                // SAFETY: `memory` and `other` each span one element, and `packed` has its packed size.
                unsafe {
                    measure("pack", &|| plan.pack(memory, 0, packed, len));
                    measure("unpack", &|| plan.unpack(memory, 0, packed, len));
                    measure("copy", &|| copy(&plan, memory, 0, &plan, other, 0, len));
                }
            }
        }
    }
}

fn bench_reductions(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reduce");
    for (operation, scalar) in
        [(Operation::Sum, Scalar::F64), (Operation::Max, Scalar::I32), (Operation::BitOr, Scalar::U8)]
    {
        for bytes in [scalar.size()].into_iter().chain(SIZES) {
            let mut buffers = [bytes; 3].map(Buffer::new);
            let [left, right, out] = buffers.each_mut().map(Buffer::start);
            group.throughput(Throughput::Bytes(bytes as u64));
            for &isa in Isa::available() {
                let kernel = find_kernel_for(operation, scalar, isa).unwrap();
                // SAFETY: three separate buffers of `bytes`.
                let run = || unsafe { kernel(left, right, out, black_box(bytes)) };
                group.bench_function(format!("{operation:?}/{scalar:?}/{bytes}/{isa}"), |b| b.iter(run));
            }
        }
    }
}

criterion_group! {
    name = benches;
    config = tandem_benches::configure_criterion();
    targets = bench_layouts, bench_reductions
}
criterion_main!(benches);
