//! Checks the simulated step and byte counts of the selected algorithms on up to 256 ranks.

use tandem_common_ucx::Buffer;

use super::model::{Cost, ModelLink, Simulation};
use super::{allgather, allreduce, alltoall, barrier, bcast, gather, reduce, scan};
use crate::Kind::{self, *};
use crate::arguments::{GatherScatter, Operands};
use crate::link::LocalLink;
use crate::selection::CollectiveParams;
use crate::{Algorithm, Blocks};

const ELEMENT_SIZE: usize = 8;
const MIB: usize = 1 << 20;

/// The other collectives have only one algorithm, because no rank knows all their block sizes.
const KINDS: [Kind; 11] =
    [Barrier, Bcast, Gather, Scatter, Allgather, Alltoall, Reduce, Allreduce, ReduceScatter, Scan, Exscan];

/// All small rank counts, then those around each power of two, which are the algorithms' worst cases.
fn list_rank_counts() -> impl Iterator<Item = usize> {
    (2..=20).chain([31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 255, 256])
}

/// Runs one rank's schedule. The largest buffer has `total_len` bytes: one block of `block_len` bytes per rank.
async fn run_rank(
    link: ModelLink<'_>,
    kind: Kind,
    algorithm: Algorithm,
    block_len: usize,
    total_len: usize,
    root: usize,
) {
    let [input, output] =
        [1, 2].map(|area| Buffer::contiguous(std::ptr::without_provenance_mut(area << 40), total_len));
    let blocks = |buffer: Buffer| Blocks::Regular { first: buffer.slice(0..block_len), stride: block_len as isize };
    let operands = Operands { input, output, reduction: ELEMENT_SIZE };
    match kind {
        Barrier => barrier::barrier(link, algorithm).await,
        Bcast => bcast::bcast(link, algorithm, &input, root).await,
        Gather | Scatter => {
            let (local_block, root_blocks) = (Some(input.slice(0..block_len)), blocks(output));
            gather::gather_or_scatter(
                link,
                algorithm,
                &GatherScatter { is_scatter: kind == Scatter, is_v_variant: false, local_block, root_blocks, root },
            )
            .await;
        }
        Allgather => allgather::allgather(link, algorithm, Some(&input.slice(0..block_len)), &blocks(output)).await,
        Alltoall => alltoall::alltoall(link, algorithm, Some(&blocks(input)), &blocks(output)).await,
        Reduce => reduce::reduce(link, algorithm, &operands, root).await,
        Allreduce => allreduce::allreduce(link, algorithm, &operands).await,
        ReduceScatter => {
            let operands = Operands { output: output.slice(0..block_len), ..operands };
            reduce::reduce_scatter(link, algorithm, &operands, &blocks(input), false).await;
        }
        Scan => scan::scan(link, algorithm, &operands).await,
        Exscan => scan::exscan(link, algorithm, &operands).await,
        _ => unreachable!("{kind:?} on {} ranks is not modelled", link.size()),
    }
}

/// Calls `check(cost, algorithm, is_noncommutative)` for each algorithm that can be selected for `block_len`.
/// `is_noncommutative` is true if the algorithm is selected only for noncommutative operators.
fn for_each_selected_algorithm(kind: Kind, rank_count: usize, block_len: usize, check: impl Fn(Cost, Algorithm, bool)) {
    let total_len = block_len * rank_count;
    let bytes = if matches!(kind, Gather | Scatter | Alltoall) { block_len } else { total_len };
    let mut seen = Vec::new();
    for (commutative, shared_memory) in [(true, true), (true, false), (false, true), (false, false)] {
        let commutative = commutative || !matches!(kind, Reduce | Allreduce | ReduceScatter | Scan | Exscan);
        let algorithm = kind.select_algorithm(
            &CollectiveParams {
                settings: &Default::default(),
                rank_count,
                bytes,
                shared_memory,
                oversubscribed: false,
                commutative,
                scalar: None,
            },
            None,
        );
        // On dedicated cores an allreduce is segmented.
        let has_dedicated_cores = shared_memory && kind == Allreduce;
        if !seen.contains(&(algorithm, has_dedicated_cores)) {
            seen.push((algorithm, has_dedicated_cores));
            let cost = Simulation::run(rank_count, has_dedicated_cores, async |link| {
                run_rank(link, kind, algorithm, block_len, total_len, rank_count / 3).await
            });
            check(cost, algorithm, !commutative);
        }
    }
}

#[test]
fn steps_grow_logarithmically_for_small_payloads() {
    for (kind, rank_count) in
        KINDS.into_iter().flat_map(|kind| list_rank_counts().map(move |rank_count| (kind, rank_count)))
    {
        let level_count = rank_count.next_power_of_two().ilog2() as usize;
        // In a small group, one message to each peer is faster than several dependent steps.
        let max_steps = (2 * level_count).max(if rank_count <= 16 { rank_count - 1 } else { 0 });
        for_each_selected_algorithm(kind, rank_count, ELEMENT_SIZE, |cost, algorithm, _| {
            assert!(cost.steps <= max_steps, "{kind:?} with {algorithm:?} on {rank_count} ranks: {cost:?}");
        });
    }
}

#[test]
fn bytes_stay_near_the_minimum_for_large_payloads() {
    for (kind, rank_count) in
        KINDS[1..].iter().flat_map(|&kind| list_rank_counts().map(move |rank_count| (kind, rank_count)))
    {
        for total in [MIB, 8 * MIB] {
            // Each rank adds one segment of latency to a chain, so large groups select it only for larger payloads.
            if matches!(kind, Scan | Exscan) && total == MIB && rank_count > 64 {
                continue;
            }
            let block_len = (total / rank_count).next_multiple_of(ELEMENT_SIZE);
            let (total_len, peer_bytes) = (block_len * rank_count, block_len * (rank_count - 1));
            let min_bytes = match kind {
                Bcast | Reduce | Scan | Exscan => total_len,
                Allreduce => 2 * peer_bytes,
                _ => peer_bytes,
            };
            for_each_selected_algorithm(kind, rank_count, block_len, |cost, algorithm, is_noncommutative| {
                let factor = match (kind, algorithm) {
                    (ReduceScatter, _) if is_noncommutative => 2.0 * rank_count.next_power_of_two().ilog2() as f64,
                    // The root reduces its block and then gathers the other blocks.
                    (Reduce, Algorithm::Ring) => 2.0,
                    (Reduce, _) => 3.0,
                    (Bcast, Algorithm::Halving) | (Exscan, _) => 2.0,
                    (Allreduce, Algorithm::Halving) if !rank_count.is_power_of_two() => 1.6,
                    _ => 1.0,
                };
                assert!(
                    cost.bytes as f64 <= 1.02 * factor * min_bytes as f64,
                    "{kind:?} with {algorithm:?} on {rank_count} ranks: expected at most {factor} * {min_bytes} bytes, actual {cost:?}"
                );
            });
        }
    }
}

#[test]
fn every_algorithm_completes_for_any_rank_count_and_root() {
    for (kind, rank_count) in KINDS.into_iter().flat_map(|kind| (1..=13).map(move |rank_count| (kind, rank_count))) {
        for &algorithm in kind.algorithms() {
            for (root, block_len) in (0..rank_count).zip([ELEMENT_SIZE, 5000].into_iter().cycle()) {
                let cost = Simulation::run(rank_count, root % 4 < 2, async |link| {
                    run_rank(link, kind, algorithm, block_len, block_len * rank_count, root).await
                });
                assert!(
                    cost.steps >= rank_count.ilog2() as usize,
                    "{kind:?} with {algorithm:?} on {rank_count} ranks: {cost:?}"
                );
            }
        }
    }
}
