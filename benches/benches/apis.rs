//! Compares a convertor cache hit through `tandem_table` with an empty indirect call, and the same sends through MPI,
//! the C API and the Rust API. The variants are interleaved in the same two processes, since the variation between two
//! jobs exceeds the differences between the APIs.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::time::Instant;
use std::{env, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use tandem_api::{Collectives, Config, Datatype, Layout, Result, World};
use tandem_benches::{Buffer, SHARED_MEMORY_TRANSPORTS, compile_c_file, run_checked, run_on_two_ranks};

const SAMPLE_COUNT: usize = 101;
/// As in `apis.c`.
const ROW_LEN: usize = 4;
const BATCH_LEN: usize = 64;

type PingPong = unsafe extern "C" fn(*mut f64, usize, bool, c_int, usize);
type Stream = unsafe extern "C" fn(*mut f64, usize);

/// Builds `apis.c` against an installed copy, and starts this program as two ranks that load it.
fn launch_ranks() {
    let (open_mpi, prefix) =
        (tandem_benches::find_open_mpi_prefix(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("apis"));
    run_checked(
        tandem_benches::make_tandem_command()
            .args(["install", "--prefix"])
            .arg(&prefix)
            .stdout(std::process::Stdio::null()),
    );
    let library_path = prefix.join("apis.so");
    compile_c_file("apis.c", &library_path, &[&prefix, &open_mpi], &["-shared", "-fPIC", "-ltandem", "-lmpi"]);
    run_on_two_ranks(
        SHARED_MEMORY_TRANSPORTS,
        &[env::current_exe().unwrap().as_os_str(), "--rank".as_ref(), library_path.as_os_str()],
    );
}

/// The median nanoseconds per unit of work for each of `N` variants, which run interleaved.
fn time_variants<const N: usize>(units: usize, mut run: impl FnMut(usize)) -> [f64; N] {
    let mut samples = [(); N].map(|()| Vec::new());
    for variant in (0..SAMPLE_COUNT).flat_map(|sample| (0..N).map(move |variant| (variant + sample) % N)) {
        let start = Instant::now();
        run(variant);
        samples[variant].push(start.elapsed().as_secs_f64() * 1e9 / units as f64);
    }
    samples.map(|mut durations| *durations.select_nth_unstable_by(SAMPLE_COUNT / 2, f64::total_cmp).1)
}

fn run_ping_pong(
    world: &World,
    data: &mut [f64],
    count: usize,
    row: Option<&Datatype>,
    peer: u32,
    iteration_count: usize,
) -> Result<()> {
    let send = |data: &[f64]| match row {
        Some(row) => world.send(row.view(data, 0, count)?, peer, 0),
        None => world.send(&data[..count], peer, 0),
    };
    for _ in 0..iteration_count {
        if world.rank() <= peer {
            send(data)?;
        }
        match row {
            Some(row) => world.receive(row.view_mut(data, 0, count)?, peer, 0)?,
            None => world.receive(&mut data[..count], peer, 0)?,
        };
        if world.rank() > peer {
            send(data)?;
        }
    }
    Ok(())
}

fn run_stream(world: &World, data: &mut [f64], iteration_count: usize) -> Result<()> {
    for _ in 0..iteration_count {
        world.scope(|transfers| {
            data[..BATCH_LEN].chunks_mut(1).try_for_each(|one| match world.rank() {
                0 => transfers.send(&*one, 1, 0),
                _ => transfers.receive(one, 0, 0),
            })
        })?;
        world.barrier()?;
    }
    Ok(())
}

/// # Safety
/// `library_path` is a library built from `apis.c`.
unsafe fn run_benchmarks(library_path: &str) -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: the function types match `apis.c`, and `data` is large enough for every case.
    unsafe {
        let library = Box::leak(Box::new(Library::open(Some(library_path), RTLD_NOW | RTLD_GLOBAL)?));
        let rank = library.get::<unsafe extern "C" fn() -> c_int>(b"initialize")?() as u32;
        let allgather =
            *library.get::<unsafe extern "C" fn(*mut c_void, *const u8, *mut u8, usize) -> c_int>(b"allgather")?;
        let world = World::join(Config::new(rank, 2), move |local| {
            let mut all = local.repeat(2);
            allgather(ptr::null_mut(), local.as_ptr(), all.as_mut_ptr(), local.len());
            Ok(all)
        })?;

        let call = library.get::<unsafe extern "C" fn(bool, usize)>(b"call_convert")?;
        let [empty, hit] = time_variants(100_000, |variant| call(variant == 0, 100_000));
        if rank == 0 {
            println!("cache hit {hit:.2} ns, empty indirect call {empty:.2} ns: {:.1} times\n", hit / empty);
            println!("{:<24}{:>10}{:>10}{:>10}{:>9}{:>10}", "ns per message", "MPI", "C", "Rust", "C/MPI", "Rust/MPI");
        }
        let print_row = |name: &str, [mpi, c, rust]: [f64; 3]| {
            if rank == 0 {
                println!("{name:<24}{mpi:>10.1}{c:>10.1}{rust:>10.1}{:>9.2}{:>10.2}", c / mpi, rust / mpi);
            }
        };

        let mut buffer = Buffer::new(size_of::<f64>() << 17);
        let data = std::slice::from_raw_parts_mut(buffer.start().cast::<f64>(), 1 << 17);
        let row = world.datatype(Layout::resized(0, (ROW_LEN * size_of::<f64>()) as isize, &Layout::bytes(8)?)?);
        let ping_pongs = [*library.get::<PingPong>(b"mpi_ping_pong")?, *library.get(b"c_ping_pong")?];
        for (name, count, strided, peer) in [
            ("8 B to self", 1, false, rank),
            ("8 B", 1, false, 1 - rank),
            ("2 KiB", 256, false, 1 - rank),
            ("2 KiB strided", 256, true, 1 - rank),
            ("64 KiB", 1 << 13, false, 1 - rank),
            ("64 KiB strided", 1 << 13, true, 1 - rank),
            ("1 MiB", 1 << 17, false, 1 - rank),
        ] {
            let iteration_count = 2_000_000 / (count + 500) / 8 + 10;
            let run = |variant| match ping_pongs.get(variant) {
                Some::<&PingPong>(c_function) => {
                    c_function(data.as_mut_ptr(), count, strided, peer as c_int, iteration_count)
                }
                None => run_ping_pong(&world, data, count, strided.then_some(&row), peer, iteration_count).unwrap(),
            };
            print_row(name, time_variants(if peer == rank { iteration_count } else { 2 * iteration_count }, run));
        }
        let streams = [*library.get::<Stream>(b"mpi_stream")?, *library.get(b"c_stream")?];
        let run = |variant| match streams.get(variant) {
            Some::<&Stream>(c_function) => c_function(data.as_mut_ptr(), 100),
            None => run_stream(&world, data, 100).unwrap(),
        };
        print_row(&format!("8 B, {BATCH_LEN} at once"), time_variants(100 * BATCH_LEN, run));

        drop(row);
        world.leave()?;
        library.get::<unsafe extern "C" fn()>(b"finalize")?();
    }
    Ok(())
}

fn main() {
    match env::args().collect::<Vec<_>>().as_slice() {
        // SAFETY: `launch_ranks` built `library_path` from `apis.c`.
        [_, flag, library_path] if flag == "--rank" => unsafe { run_benchmarks(library_path) }.unwrap(),
        arguments if arguments.iter().any(|argument| argument == "--bench") => launch_ranks(),
        _ => {}
    }
}
