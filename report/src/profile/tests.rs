use super::data::{Times, Usage};
use super::*;

const ALLREDUCE: OperationIndex = 0;
const SEND: OperationIndex = 1;

fn create_recorder(program: &str, rank: u32, rank_count: u32) -> Recorder {
    let recorder = Recorder::new(program.into(), rank, rank_count);
    for (name, is_synchronizing) in [("MPI_Allreduce", true), ("MPI_Send", false)] {
        recorder.add_operation(Operation { name: name.into(), is_synchronizing });
    }
    recorder
}

fn create_key(name: &str, rank_count: usize) -> CommunicatorKey {
    CommunicatorKey { name: name.into(), rank_count, first_and_last_rank: [0, rank_count as u32 - 1] }
}

/// Returns the profile of ranks that run for 10 s, and spend the given seconds in an allreduce and waiting for a peer.
fn merge_ranks(rank_seconds: &[(f64, Option<(u32, f64)>)]) -> Profile {
    let mut merged = None;
    for (rank, &(allreduce_seconds, peer_wait)) in (0..).zip(rank_seconds) {
        let recorder = create_recorder("app", rank, rank_seconds.len() as u32);
        let (thread, world) =
            (recorder.add_thread(), recorder.add_communicator(create_key("world", rank_seconds.len())));
        thread.add_collective_wait(world, ALLREDUCE, (allreduce_seconds * 1e9) as u64);
        peer_wait.inspect(|&(peer, seconds)| thread.add_peer_wait(peer, (seconds * 1e9) as u64));
        let (mut profile, mpi_seconds) = (recorder.read_profile(), allreduce_seconds + peer_wait.unwrap_or_default().1);
        let times = profile.ranks.get_mut(&rank).unwrap();
        [times.total_seconds, times.mpi_seconds, times.other_seconds] =
            [10.0, mpi_seconds, 10.0 - mpi_seconds].map(|seconds| Times::new(rank, seconds));
        merged.merge_from(Some(profile));
    }
    merged.unwrap()
}

fn list_titles(profile: &Profile) -> Vec<String> {
    list_findings(profile).into_iter().map(|finding| finding.title).collect()
}

#[test]
fn findings_name_a_late_rank_and_no_rank_of_a_balanced_job() {
    let late = merge_ranks(&[(4.0, None), (0.1, None), (4.3, None)]);
    assert_eq!(
        list_titles(&late),
        ["Rank 1 is late for MPI_Allreduce", "The load is imbalanced", "MPI takes 28% of the time"]
    );
    let chain = merge_ranks(&[(0.0, Some((1, 6.1))), (0.0, Some((2, 5.0))), (0.0, None)]);
    assert_eq!(list_titles(&chain)[0], "Rank 2 is late for point-to-point messages");
    let balanced = merge_ranks(&[(4.0, Some((1, 2.0))), (4.4, Some((0, 2.0)))]);
    assert_eq!(list_titles(&balanced), ["MPI takes 62% of the time"]);
}

#[test]
fn a_call_is_counted_in_the_smallest_size_class_that_contains_it() {
    let recorder = create_recorder("app", 0, 1);
    let thread = recorder.add_thread();
    for bytes in [0, 1, 16, 17, 64, 65, 64 << 20, (64 << 20) + 1, 1 << 40] {
        thread.count_call(CommunicatorIndex::default(), SEND, bytes);
    }
    let counts: Vec<_> =
        recorder.read_profile().sum_by_size().iter().map(|(&limit, usage)| (limit, usage.calls)).collect();
    assert_eq!(counts, [(0, 1), (16, 2), (64, 2), (256, 1), (64 << 20, 1), (u64::MAX, 2)]);
}

/// A sleep lasts at least as long as requested, at any speed of the machine.
#[test]
fn a_long_wait_among_sampled_calls_is_never_missed() {
    let recorder = create_recorder("app", 0, 1);
    let (thread, wait) = (recorder.add_thread(), std::time::Duration::from_millis(2));
    for _ in 0..64 {
        for _ in 0..4096 {
            thread.begin_call(CommunicatorIndex::default(), SEND);
            thread.end_call(0, 0);
        }
        thread.begin_call(CommunicatorIndex::default(), ALLREDUCE);
        thread.time_remainder();
        std::thread::sleep(wait);
        let duration = u128::from(thread.end_call(0, 0).unwrap());
        assert!(duration >= wait.as_nanos() * 99 / 100);
    }
    let profile = recorder.read_profile();
    assert_eq!((profile.sampled_rank_count, profile.operations["MPI_Send"][&0].calls), (1, 64 * 4096));
}

#[test]
fn names_from_the_program_are_escaped() {
    const NAME: &str = "</title><script>alert(\"&\")</script>";
    let recorder = create_recorder(NAME, 0, 2);
    recorder.add_thread().count_call(recorder.add_communicator(create_key(NAME, 2)), ALLREDUCE, 8);
    let mut profile = recorder.read_profile();
    profile.add_waits(0, [NAME.into()].into_iter());
    profile.fallbacks.insert(NAME.into(), 1);
    profile.datatypes.insert(NAME.into(), 1);
    let page = render_page(&profile);
    assert!(!page.contains("<script"), "{page}");
    assert_eq!(page.matches("&lt;/title&gt;&lt;script&gt;alert(&quot;&amp;&quot;)").count(), 7, "{page}");
}

/// Every rank has its own communicator, datatype, fallback and wait, and the matrix is dense.
#[test]
fn record_and_page_are_bounded_at_100000_ranks() {
    const RANK_COUNT: u32 = 100_000;
    // Each simulated rank stands for this many, which changes no table's size.
    const STRIDE: usize = 25;
    let mut merged = None;
    for rank in (0..RANK_COUNT).step_by(STRIDE) {
        let (recorder, name) = (create_recorder("app", rank, RANK_COUNT), format!("{rank:064}"));
        let (thread, communicator) = (recorder.add_thread(), recorder.add_communicator(create_key(&name, 100)));
        thread.count_call(communicator, ALLREDUCE, 8);
        thread.add_peer_wait(rank + 1, rank.into());
        (0..RANK_COUNT).step_by(2048).for_each(|target| thread.add_traffic(target, 1 << 40));
        let mut profile = recorder.read_profile();
        profile.add_waits(rank, [name.clone(), "in a barrier".into()].into_iter());
        profile.datatypes.insert(name.clone(), 3);
        profile.fallbacks.insert(name, 1);
        merged.merge_from(Some(profile));
    }
    let (merged, recorded_count) = (merged.unwrap(), u64::from(RANK_COUNT) / STRIDE as u64);
    let (json, page) = (serde_json::to_vec(&merged).unwrap(), render_page(&merged));
    assert!(json.len() < 400_000 && page.len() < 600_000, "{} and {} bytes", json.len(), page.len());
    assert_eq!(merged.sum_rank_times().total_seconds.rank_count, recorded_count);
    assert_eq!(merged.communicators.values().map(|usage: &Usage| usage.calls).sum::<u64>(), recorded_count);
    assert_eq!(merged.datatypes.values().sum::<u64>(), 3 * recorded_count);
    assert_eq!(merged.waits["in a barrier"].rank_count, recorded_count);
    assert!(merged.awaited_ranks.contains_key(&(RANK_COUNT - STRIDE as u32 + 1)));
    assert!(page.contains("ranks 98304-99999 to ranks 0-2047"));
}
