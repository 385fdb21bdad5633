//! Tests of the Rust example, and of the Rust API with one thread per rank.

use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Barrier, LazyLock, Mutex};

use tandem_api::{Collectives, Config, Layout, Operation, Result, Status, World};
use tandem_tests::{VALGRIND, acquire_job_lock, check_installed};

static UCX_LIBRARY_DIRECTORY: LazyLock<PathBuf> =
    LazyLock::new(|| tandem::openmpi::find_or_install_with(&["lib/libucc.so.1"]).unwrap().prefix().join("lib"));

/// Returns each rank's result of `rank_main`, or its error from `World::join`.
fn run_job<T: Send>(rank_count: u32, configure: fn(&mut Config), rank_main: fn(&World) -> Result<T>) -> Vec<Result<T>> {
    let _lock = acquire_job_lock();
    let shared = Arc::new((Mutex::new(vec![Vec::new(); rank_count as usize]), Barrier::new(rank_count as usize)));
    let run = |rank: u32| {
        let mut config = Config::new(rank, rank_count);
        config.library_folder = Some(UCX_LIBRARY_DIRECTORY.clone());
        config.set("interface", "lo")?;
        configure(&mut config);
        let shared = shared.clone();
        let world = World::join(config, move |local| {
            let (blocks, barrier) = &*shared;
            blocks.lock().unwrap()[rank as usize] = local.to_vec();
            barrier.wait();
            let gathered = blocks.lock().unwrap().concat();
            barrier.wait();
            Ok(gathered)
        })?;
        let result = rank_main(&world)?;
        world.leave().map(|()| result)
    };
    std::thread::scope(|threads| {
        let handles: Vec<_> = (0..rank_count).map(|rank| threads.spawn(move || run(rank))).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).collect()
    })
}

/// Runs `rank_main` with all ranks on one host name, then with one host name per rank, which enables UCC.
fn run_on_one_and_many_hosts(rank_count: u32, rank_main: fn(&World) -> Result<()>) {
    [run_job(rank_count, |_| {}, rank_main), run_job(rank_count, set_unique_host, rank_main)]
        .into_iter()
        .flatten()
        .for_each(Result::unwrap);
}

fn set_unique_host(config: &mut Config) {
    config.host = Some(format!("host{}", config.rank));
}

fn get_error_message<T>(result: Result<T>) -> String {
    result.err().expect("the call must fail").to_string()
}

/// Runs the example on the UCX that has UCC. A distribution's UCX on the loader's path would precede one on `PATH`.
fn run_halo_with_ucc(rank_count: u32, settings: &[&str]) -> Result<String, String> {
    run_halo(rank_count, settings, ("LD_LIBRARY_PATH", UCX_LIBRARY_DIRECTORY.display().to_string()))
}

/// Runs the example, and returns its standard error: in `Ok` if it succeeded, and in `Err` otherwise.
fn run_halo(rank_count: u32, settings: &[&str], (variable, value): (&str, String)) -> Result<String, String> {
    let _lock = acquire_job_lock();
    let mut command = Command::new("timeout");
    command.args(["300", env!("CARGO_BIN_EXE_halo"), &rank_count.to_string(), "interface=lo"]);
    let output = command.args(settings).env(variable, value).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    if !output.status.success() {
        return Err(stderr);
    }
    // Older UCX releases also print a warning about an unused parameter to standard output.
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        stdout.lines().any(|line| line == format!("{rank_count} ranks have {} correct rows", rank_count * 300)),
        "{stdout}"
    );
    Ok(stderr)
}

#[test]
fn halo_example_spawns_ranks_and_prints_statistics_once() {
    let path = format!("{}/../bin:{}", UCX_LIBRARY_DIRECTORY.display(), std::env::var("PATH").unwrap_or_default());
    for (rank_count, transports) in [(1, "transports=all"), (3, "transports=all"), (3, "transports=tcp,self")] {
        let stderr = run_halo(rank_count, &[transports, "stats=1"], ("PATH", path.clone())).unwrap();
        assert_eq!(stderr.matches(&format!("statistics of {rank_count} rank(s)")).count(), 1, "{stderr}");
    }
}

#[test]
fn ucx_and_ucc_parameters_accumulate_and_are_validated() {
    let stderr =
        run_halo_with_ucc(2, &["ucx=TLS=sm,self", "ucx=TCP_TX_SEG_SIZE=32k", "ucc=TL_UCP_ALLREDUCE_KN_RADIX=4"])
            .unwrap();
    assert_eq!(stderr.matches("TCP_TX_SEG_SIZE is unused").count(), 1, "{stderr}");
    for (setting, nearest) in [("ucx=RNDV_TRESH=1k", "RNDV_THRESH"), ("ucc=TL_UCP_KN_RADX=4", "TL_UCP_KN_RADIX")] {
        let stderr = run_halo_with_ucc(2, &[setting, "ucx=ZCOPY_THRESH=1k"]).unwrap_err();
        assert!(stderr.contains(&format!("the nearest is `{nearest}`")), "{stderr}");
    }
}

#[test]
fn invalid_ucc_tuning_fails_every_rank() {
    let stderr = run_halo_with_ucc(3, &["transports=tcp,self", "ucc=TL_UCP_TUNE=allreduce:@nonsense"]).unwrap_err();
    assert!(stderr.contains("UCC rejects TL_UCP_TUNE"), "{stderr}");
}

#[test]
fn world_can_be_dropped_without_leave() {
    for result in run_job(2, set_unique_host, |world| world.send(&[0u8], 9, 0)) {
        assert_eq!(get_error_message(result), "send: `destination` is 9; expected a rank below 2");
    }
}

#[test]
fn collectives_return_expected_values() {
    run_on_one_and_many_hosts(3, |world| {
        let rank = world.rank();
        let (mut value, mut gathered, mut strided) = ([rank + 10], [0u32; 3], [9u32; 6]);
        world.broadcast(&mut value, 2)?;
        assert_eq!(value, [12]);
        world.gather(&[rank + 1], &mut gathered, 1)?;
        assert_eq!(gathered, if rank == 1 { [1, 2, 3] } else { [0; 3] });
        world.scatter(&gathered, &mut value, 1)?;
        assert_eq!(value, [rank + 1]);
        world.alltoall(&[0, 10, 20].map(|to| to + rank), &mut gathered)?;
        assert_eq!(gathered, [0, 1, 2].map(|from| rank * 10 + from));

        let strided_type = world.datatype(Layout::resized(0, 8, &Layout::bytes(4)?)?);
        world.allgather(&[rank], strided_type.view_mut(&mut strided, 1, 3)?)?;
        assert_eq!(strided, [9, 0, 9, 1, 9, 2]);
        assert_eq!(world.counters().translations, 1);
        world.allgather(&[rank + 3], strided_type.view_mut_within((&mut strided).into(), 0, 3)?)?;
        assert_eq!(strided, [3, 0, 4, 1, 5, 2]);

        let (mut sums, mut maximum, mut prefix_product) = (vec![f64::from(rank); 50_000], [-(rank as i16)], [rank + 2]);
        world.allreduce(Operation::Sum, &mut sums)?;
        assert!(sums.iter().all(|&sum| sum == 3.0));
        world.reduce(Operation::Max, &mut maximum, 2)?;
        assert_eq!(maximum, [if rank == 1 { -1 } else { 0 }]);
        world.scan(Operation::Prod, &mut prefix_product)?;
        assert_eq!(prefix_product, [[2, 6, 24][rank as usize]]);
        world.barrier()
    });
}

/// Rank `r` has `r` items. The blocks are in reverse rank order, with a gap after each.
const RANGES: [Range<usize>; 3] = [5..5, 3..4, 0..2];

#[test]
fn v_collectives_do_not_write_gaps() {
    run_on_one_and_many_hosts(3, |world| {
        let rank = world.rank() as usize;
        let (local, mut gathered, mut received) = (vec![rank as u16; rank], [9u16; 6], vec![0u16; rank]);
        world.gatherv(&local, &mut gathered, if rank == 0 { &RANGES } else { &[] }, 0)?;
        assert_eq!(gathered, if rank == 0 { [2, 2, 9, 1, 9, 9] } else { [9; 6] });
        world.scatterv(&gathered, &RANGES, &mut received, 0)?;
        assert_eq!(received, local);

        let (strided_type, mut strided) = (world.datatype(Layout::resized(0, 4, &Layout::bytes(2)?)?), [9u16; 10]);
        world.allgatherv(&local, strided_type.view_mut(&mut strided, 0, 5)?, &RANGES)?;
        assert_eq!(strided, [2, 9, 2, 9, 9, 9, 1, 9, 9, 9]);
        world.alltoallv(&local, &[0..rank, 0..rank, 0..rank], &mut gathered, &RANGES)?;
        assert_eq!(gathered, [2, 2, 9, 1, 9, 9]);
        world.reduce_scatter(Operation::Sum, &[1, 2, rank as u16], &[0, 1, 2], &mut received)?;
        assert_eq!(received, [&[][..], &[3], &[6, 3]][rank]);
        Ok(())
    });
}

#[test]
fn nonblocking_collectives_overlap_and_complete_with_their_scope() {
    run_on_one_and_many_hosts(3, |world| {
        let rank = world.rank();
        let (mut digits, mut exclusive_sum, mut sums) = ([[rank + 1, 10]], [rank + 1], vec![rank; 100_000]);
        let (local, mut gathered, mut start_signal) = ([rank], [9; 3], [0u8]);
        let statuses = world.scope(|transfers| {
            // Rank 1 starts no collective until rank 0 has started all of them, so starting must not block.
            if rank == 1 {
                world.receive(&mut start_signal, 0, 0)?;
            }
            let append = world.function(|[a, scale]: [u32; 2], [b, shift]| [a * shift + b, scale * shift], false)?;
            transfers.allreduce(&append, &mut digits)?;
            drop(append);
            transfers.exscan(Operation::Sum, &mut exclusive_sum)?;
            transfers.allreduce(Operation::Sum, &mut sums)?;
            transfers.allgatherv(&local, &mut gathered, &[2..3, 1..2, 0..1])?;
            transfers.barrier()?;
            if rank == 0 {
                assert!(!transfers.progress());
                world.send(&[1u8], 1, 0)?;
                while !transfers.progress() {}
            }
            Ok(())
        })?;
        assert_eq!((statuses.len(), digits, gathered), (0, [[123, 1000]], [2, 1, 0]));
        assert!(exclusive_sum == [[1, 1, 3][rank as usize]] && sums.iter().all(|&sum| sum == 3));
        Ok(())
    });
}

#[test]
fn ranks_with_different_host_names_use_ucp() {
    for counters in run_job(2, set_unique_host, |world| {
        let (sent, mut received, other) = (vec![world.rank(); 100_000], vec![9; 100_000], 1 - world.rank());
        let statuses = world.scope(|transfers| {
            transfers.receive(&mut received, None, None)?;
            transfers.send(&sent, other, 5)
        })?;
        assert_eq!(statuses[0], Status { source: other, tag: 5, bytes: 400_000 });
        assert_eq!(received, vec![other; 100_000]);
        Ok(world.counters())
    }) {
        let messages = counters.unwrap().messages;
        assert!(messages.ucp > 0 && messages.shared_memory == 0);
    }
}

#[test]
fn errors_name_the_invalid_argument() {
    run_on_one_and_many_hosts(1, |world| {
        let (negative_stride, mut data) = (world.datatype(Layout::vector(2, 1, -2, &Layout::bytes(1)?)?), [0u8; 4]);
        assert!(negative_stride.view(&data, 2, 1).is_ok());
        assert_eq!(
            get_error_message(negative_stride.view(&data, 1, 1)),
            "view: 1 elements at origin 1 span bytes -1..2; expected a range within 0..4"
        );
        assert_eq!(
            get_error_message(negative_stride.view(&data, 2, 2)),
            "view: 2 elements at origin 2 span bytes 0..6; expected a range within 0..4"
        );
        assert!(negative_stride.view(&data, usize::MAX, usize::MAX).is_err());
        assert_eq!(get_error_message(world.send(&data, 1, 0)), "send: `destination` is 1; expected a rank below 1");
        assert_eq!(get_error_message(world.send(&data, 0, -1)), "send: `tag` is -1; expected 0 or more");
        assert_eq!(
            get_error_message(world.allreduce(Operation::BitOr, &mut [0f32])),
            "allreduce: the operation BitOr is not defined on F32"
        );
        assert_eq!(
            get_error_message(world.allgather(&[0u8], &mut data)),
            "allgather: this rank's blocks in `send` and `receive` differ: 1 and 4 bytes; expected equal sizes"
        );
        assert_eq!(
            get_error_message(world.allgatherv(&[0u8], &mut data, &[])),
            "allgatherv: `ranges` has 0 entries; expected 1, one per rank"
        );
        let out_of_bounds = std::slice::from_ref(&(4..5));
        assert_eq!(
            get_error_message(world.allgatherv(&[0u8], &mut data, out_of_bounds)),
            "allgatherv: `ranges` contains 4..5; expected a range within the 4 items of `receive`"
        );
        assert!(
            get_error_message(world.reduce_scatter(Operation::Sum, &[0u8], &[4], &mut data))
                .ends_with("`send` has 1 items; expected 4, according to `counts`")
        );

        // The scope cancels its receive, which would otherwise match the next message.
        let mut other = [0u8; 8];
        assert!(world.scope(|transfers| transfers.receive(&mut other, 0, 0).and(transfers.send(&data, 7, 0))).is_err());
        world.send(&[0u8; 5], 0, 0)?;
        assert_eq!(world.probe(None, None)?.map(|status| status.bytes), Some(5));
        assert!(get_error_message(world.receive(&mut data, 0, 0)).contains("does not fit"));
        Ok(())
    });
}

#[test]
fn initialization_error_on_one_rank_fails_every_rank() {
    let set_invalid_directory = |config: &mut Config| {
        config.library_folder = Some(UCX_LIBRARY_DIRECTORY.join([".", "absent"][config.rank as usize]))
    };
    let causes: Vec<_> = run_job(2, set_invalid_directory, |_| Ok(())).into_iter().map(get_error_message).collect();
    assert!(causes[1].ends_with("expected a directory with libucp.so.0"), "{causes:?}");
    assert_eq!(causes[0], format!("rank 1 could not start: {}", causes[1]));
}

#[test]
fn rank_count_mismatch_fails_every_rank() {
    let causes: Vec<_> =
        run_job(2, |config| config.ranks += config.rank, |_| Ok(())).into_iter().map(get_error_message).collect();
    assert!(
        causes[0].ends_with("rank=1, ranks=3 at index 1; expected rank=1, ranks=2")
            && causes[1].ends_with("each of 3 ranks"),
        "{causes:?}"
    );
}

#[test]
fn settings_mismatch_fails_every_rank() {
    for result in run_job(2, |config| config.settings.stats = config.rank == 1, |_| Ok(())) {
        assert!(get_error_message(result).starts_with("settings mismatch: rank 1 has a report or stats"));
    }
}

#[test]
fn valgrind_reports_no_error_in_rust_api() {
    if check_installed("valgrind") {
        let mut command = Command::new(VALGRIND[0]);
        command.args(&VALGRIND[1..]).arg(std::env::current_exe().unwrap());
        let output = command.args(["nonblocking_collectives_overlap", "world_can_be_dropped"]).output().unwrap();
        let has_passed = String::from_utf8_lossy(&output.stdout).contains(" 2 passed");
        assert!(output.status.success() && has_passed, "{}", String::from_utf8_lossy(&output.stderr));
    }
}
