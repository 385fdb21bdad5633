//! The per-call overhead of the common module: a convertor cache hit, and a free list get and put.

use criterion::{Criterion, criterion_group, criterion_main};
use std::hint::black_box;
use std::mem::MaybeUninit;
use tandem_api::{Config, Layout};
use tandem_common_ucx::{RequestSlot, Scratch};
use tandem_standalone::{Session, Threading};

const BATCH_LEN: usize = 64;

fn bench_convertor(criterion: &mut Criterion, session: &Session) {
    let mut group = criterion.benchmark_group("convertor");
    let empty: fn(usize) -> usize = |value| value;
    group.bench_function("empty_indirect_call", |b| b.iter(|| black_box(empty)(black_box(0))));
    let column = |rows| Layout::vector(rows, 1, 10, &Layout::bytes(8).unwrap()).unwrap();
    for type_count in [1, 1 << 10] {
        let datatypes: Vec<_> = (2..type_count + 2).map(|rows| session.create_datatype(column(rows), true)).collect();
        let mut next = 0;
        group.bench_function(format!("hit/{type_count}_types"), |b| {
            b.iter(|| {
                next = (next + 1) & (type_count - 1);
                // SAFETY: the datatype belongs to this session and has not been freed.
                unsafe { session.common_module().convertor().convert(black_box(datatypes[next].handle())) }.unwrap()
            })
        });
    }
    let layout = column(100);
    group.bench_function("miss", |b| {
        // SAFETY: the compiled datatype is not dereferenced.
        b.iter(|| unsafe { session.create_datatype(layout.clone(), true).compile() }.is_ok())
    });
}

fn bench_free_lists(criterion: &mut Criterion, name: &str, session: &Session) {
    let (mut group, common_module) = (criterion.benchmark_group(format!("free_lists/{name}")), session.common_module());
    group.bench_function("request", |b| {
        // SAFETY: the request was just acquired and is not used again.
        b.iter(|| unsafe { common_module.release_request(black_box(common_module.get_request())) })
    });
    group.bench_function(format!("{BATCH_LEN}_requests"), |b| {
        b.iter(|| {
            let requests = black_box([(); BATCH_LEN].map(|()| common_module.get_request()));
            // SAFETY: each request was just acquired and is not used again.
            requests.map(|request| unsafe { common_module.release_request(request) })
        })
    });
    group.bench_function("scratch_4KiB", |b| b.iter(|| Scratch::new(common_module, black_box(4096)).start()));
}

/// The same operations on the system allocator, for comparison.
fn bench_allocator(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("free_lists/allocator");
    let request = Box::<RequestSlot>::new_uninit;
    group.bench_function("request", |b| b.iter(request));
    group.bench_function(format!("{BATCH_LEN}_requests"), |b| b.iter(|| [(); BATCH_LEN].map(|()| request())));
    group.bench_function("scratch_4KiB", |b| b.iter(Box::<MaybeUninit<[u8; 4096]>>::new_uninit));
}

fn bench_common_module(criterion: &mut Criterion) {
    let mut config = Config::new(0, 1);
    config.library_folder = Some(tandem_benches::find_open_mpi_prefix().join("lib"));
    config.set("transports", "sm,self").unwrap();
    for (name, threading) in [("one_thread", Threading::Serialized), ("thread_safe", Threading::Multiple)] {
        // SAFETY: only this thread uses the session.
        let session = unsafe { Session::join(config.clone(), Box::new(|local| Ok(local.to_vec())), None, threading) };
        let session = session.unwrap();
        if threading == Threading::Serialized {
            bench_convertor(criterion, &session);
        }
        bench_free_lists(criterion, name, &session);
        // SAFETY: no operation is outstanding.
        unsafe { session.leave() }.unwrap();
    }
    bench_allocator(criterion);
}

criterion_group! {
    name = benches;
    config = tandem_benches::configure_criterion();
    targets = bench_common_module
}
criterion_main!(benches);
