//! Runs the segment's algorithms for many ranks in one thread, in a seeded order, on real lanes with real data.
//!
//! It also counts the cache-line transfers on the critical path. A store takes one. A load of another rank's store takes
//! one more, and overlaps only with the loads of the lines that the code polls together with it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use tandem_common_ucx::Buffer;

use super::{Rounds, movement, reduction};
use crate::arguments::{GatherScatter, Operands};
use crate::lane::{Lane, LaneSize};
use crate::link::LocalLink;
use crate::schedule::model::{ModelBuffer, Simulation};
use crate::schedule::{allreduce, barrier, bcast};
use crate::selection::CollectiveParams;
use crate::shared_link::SharedLink;
use crate::topology::Tree;
use crate::{Algorithm, Blocks, Kind};

const LANE_SIZE: LaneSize = LaneSize { slot_count: 8, hot_bytes: 2 << 10, fragment_bytes: 4 << 10 };

struct Rank {
    lane: Lane,
    tree: Tree,
    time: Cell<usize>,
    last_store_time: Cell<usize>,
    /// Since when this rank has been polling each counter that it has not read yet.
    poll_times: RefCell<HashMap<*const AtomicU64, usize>>,
}

struct Node {
    ranks: Vec<Rank>,
    /// When the latest store to each counter became visible.
    store_times: RefCell<HashMap<*const AtomicU64, usize>>,
    event_count: Cell<usize>,
    /// The number of attempts that have failed and that have succeeded, unless none are made.
    attempt_counts: Cell<Option<[usize; 2]>>,
    rng: RefCell<fastrand::Rng>,
}

/// Runs `steps` on each rank of two sockets whose caches have `radix` cores. Returns the transfers on the critical path.
fn run_node(size: usize, radix: usize, seed: u64, steps: impl AsyncFn(NodeLink)) -> usize {
    let (stride, socket_size) = (LANE_SIZE.get_bytes_per_rank(), size.div_ceil(2));
    let memory = tandem_shm::map_private(size * stride).unwrap();
    let domains: Vec<_> =
        (0..size).map(|rank| [rank / socket_size, rank % socket_size / radix].map(|id| id as u32)).collect();
    let create_rank = |rank| Rank {
        // SAFETY: the mapping is zeroed, has a part for each rank, and outlives the node.
        lane: unsafe { Lane::new(memory.as_mut_ptr(), stride, (rank, size), LANE_SIZE, 0) },
        tree: Tree::new(&domains, radix, rank),
        time: Cell::new(0),
        last_store_time: Cell::new(0),
        poll_times: RefCell::default(),
    };
    let (ranks, rng) = ((0..size).map(create_rank).collect(), fastrand::Rng::with_seed(seed).into());
    let node = Node {
        ranks,
        store_times: RefCell::default(),
        event_count: Cell::new(0),
        attempt_counts: Cell::new(None),
        rng,
    };
    let mut running: Vec<_> = (0..size).map(|rank| Box::pin(steps(NodeLink { node: &node, rank }))).collect();
    while !running.is_empty() {
        let event_count = node.event_count.get();
        node.rng.borrow_mut().shuffle(&mut running);
        running.retain_mut(|rank| rank.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert!(running.is_empty() || node.event_count.get() > event_count, "{size} ranks deadlock with seed {seed}");
    }
    node.ranks.iter().map(|rank| rank.time.get()).max().unwrap()
}

#[derive(Clone, Copy)]
struct NodeLink<'n, const IS_ATTEMPT: bool = false> {
    node: &'n Node,
    rank: usize,
}

impl<'n, const IS_ATTEMPT: bool> NodeLink<'n, IS_ATTEMPT> {
    fn local(self) -> &'n Rank {
        &self.node.ranks[self.rank]
    }

    /// Reads `counter`, unless the rank is delayed. That may happen before any read, while the others run ahead.
    fn is_reached(self, counter: &AtomicU64, value: u64) -> bool {
        if counter.load(Relaxed) < value {
            return false;
        }
        self.node.event_count.update(|count| count + 1);
        if self.node.rng.borrow_mut().usize(..self.rank % 4 + 1) > 0 {
            return false;
        }
        let (Rank { time, poll_times, .. }, counter) = (self.local(), std::ptr::from_ref(counter));
        let poll_time = poll_times.borrow_mut().remove(&counter).unwrap();
        time.update(|time| time.max(poll_time.max(self.node.store_times.borrow()[&counter]) + 1));
        true
    }

    fn cast<const OTHER: bool>(self) -> NodeLink<'n, OTHER> {
        NodeLink { node: self.node, rank: self.rank }
    }
}

impl<const IS_ATTEMPT: bool> LocalLink for NodeLink<'_, IS_ATTEMPT> {
    type Temporary = ModelBuffer;
    /// The sum of `u64` values.
    type Reduction = ();

    fn rank(self) -> usize {
        self.rank
    }

    fn size(self) -> usize {
        self.node.ranks.len()
    }

    fn find_tree<'t>(self) -> Option<&'t Tree>
    where
        Self: 't,
    {
        Some(&self.local().tree)
    }

    fn reduce(self, _: &(), left: &Buffer, right: &Buffer, result: &Buffer) {
        assert_eq!([left.len(), right.len()], [result.len(); 2]);
        let pointers = [left, right, result].map(|buffer| buffer.as_contiguous().unwrap().cast::<u64>());
        for [left, right, result] in (0..result.len() / 8).map(|index| pointers.map(|start| start.wrapping_add(index)))
        {
            // SAFETY: the tests pass valid buffers of aligned elements.
            unsafe { *result = (*left).wrapping_add(*right) };
        }
    }

    fn element_size(_: &()) -> usize {
        size_of::<u64>()
    }

    fn copy(self, source: &Buffer, destination: &Buffer) {
        assert_eq!(source.len(), destination.len());
        // SAFETY: the tests pass valid buffers.
        unsafe { source.copy_to(destination) }
    }

    fn allocate_temporary(self, bytes: usize) -> ModelBuffer {
        ModelBuffer::new(bytes)
    }
}

impl<const IS_ATTEMPT: bool> SharedLink for NodeLink<'_, IS_ATTEMPT> {
    const IS_ATTEMPT: bool = IS_ATTEMPT;

    fn get_spin_count(self) -> u32 {
        0
    }

    fn store_counter(self, counter: &AtomicU64, value: u64) {
        let Rank { time, last_store_time, .. } = self.local();
        counter.store(value, Relaxed);
        last_store_time.update(|last| last.max(time.get()) + 1);
        self.node.store_times.borrow_mut().insert(counter, last_store_time.get());
        self.node.event_count.update(|count| count + 1);
    }

    fn spin_for_counter<'c>(
        self,
        counter: &AtomicU64,
        value: u64,
        next_counters: impl Iterator<Item = &'c AtomicU64> + Clone,
    ) -> bool {
        let Rank { time, poll_times, .. } = self.local();
        for counter in next_counters.map(std::ptr::from_ref).chain([std::ptr::from_ref(counter)]) {
            poll_times.borrow_mut().entry(counter).or_insert(time.get());
        }
        self.is_reached(counter, value)
    }

    fn watch_counter(self, _: usize, counter: &AtomicU64, value: u64) -> impl Future<Output = ()> {
        poll_fn(move |_| if self.is_reached(counter, value) { Poll::Ready(()) } else { Poll::Pending })
    }

    fn record_size_mismatch(self, source: usize, sent: usize, expected: usize) {
        panic!("rank {}: rank {source} sent {sent} bytes; expected {expected}", self.rank);
    }

    fn has_failed(self) -> bool {
        false
    }
}

fn get_value(call: u64, rank: usize, index: usize) -> u64 {
    (call << 48) + ((rank as u64) << 32) + index as u64
}

struct Arguments {
    kind: Kind,
    order: Algorithm,
    operands: Operands<()>,
    send_blocks: Blocks<'static>,
    receive_blocks: Blocks<'static>,
    rooted: GatherScatter<'static>,
    bcast_buffer: Buffer,
}

impl Arguments {
    async fn run_rounds(&self, rounds: Rounds<'_, impl SharedLink<Reduction = ()>>) {
        let Self { kind, order, operands, send_blocks, receive_blocks, rooted, bcast_buffer } = self;
        match kind {
            Kind::Barrier => reduction::barrier(rounds).await,
            Kind::Bcast => movement::bcast(rounds, bcast_buffer, rooted.root).await,
            Kind::Gather | Kind::Scatter => movement::gather_or_scatter(rounds, rooted).await,
            Kind::Allgather => movement::allgather(rounds, Some(&operands.input), receive_blocks).await,
            Kind::Alltoall => movement::alltoall(rounds, send_blocks, receive_blocks).await,
            Kind::ReduceScatter => reduction::reduce_scatter(rounds, operands, send_blocks, false).await,
            _ => reduction::reduce(rounds, *order, operands, (*kind == Kind::Reduce).then_some(rooted.root)).await,
        }
    }
}

/// Runs one collective with blocks of `count` elements, and checks its result.
async fn run_call(link: NodeLink<'_>, kind: Kind, (call, count, root): (u64, usize, usize), order: Algorithm) {
    let (rank, size, len) = (link.rank, link.size(), 8 * count);
    let mut input: Vec<_> = (0..size * count).map(|index| get_value(call, rank, index)).collect();
    let mut output = vec![0u64; size * count];
    let [send, receive] =
        [&mut input, &mut output].map(|data| Buffer::contiguous(data.as_mut_ptr().cast(), size * len));
    let split = |buffer: Buffer| Blocks::Regular { first: buffer.slice(0..len), stride: len as isize };
    let operands = Operands { input: send.slice(0..len), output: receive.slice(0..len), reduction: () };
    let (send_blocks, receive_blocks, is_scatter) = (split(send), split(receive), kind == Kind::Scatter);
    let (local_block, root_blocks) =
        if is_scatter { (Some(operands.output), split(send)) } else { (Some(operands.input), split(receive)) };
    let rooted = GatherScatter { is_scatter, is_v_variant: false, local_block, root_blocks, root };
    let bcast_buffer = if rank == root { operands.input } else { operands.output };
    let operands = if kind == Kind::Allreduce && call % 2 == 1 {
        link.copy(&operands.input, &operands.output);
        Operands { input: operands.output, ..operands }
    } else {
        operands
    };
    let arguments = Arguments { kind, order, operands, send_blocks, receive_blocks, rooted, bcast_buffer };
    let is_complete = link.node.attempt_counts.get().is_some_and(|mut counts| {
        let poll_steps =
            |rounds| pin!(arguments.run_rounds(rounds)).poll(&mut Context::from_waker(Waker::noop())).is_ready();
        // SAFETY: the lane has a part for each rank, the payloads fit in a hot buffer, and no reduction is partitioned.
        let is_complete = size * len <= LANE_SIZE.hot_bytes
            && order != Algorithm::Ring
            && unsafe { Rounds::attempt(link.cast::<true>(), &link.local().lane, len, poll_steps) };
        counts[usize::from(is_complete)] += 1;
        link.node.attempt_counts.set(Some(counts));
        is_complete
    });
    if !is_complete {
        // SAFETY: the lane has a part for each rank of the node.
        unsafe { Rounds::run(link, &link.local().lane, len, |rounds| arguments.run_rounds(rounds)) }.await;
    }
    let sum = |index| (0..size).map(|rank| get_value(call, rank, index)).fold(0, u64::wrapping_add);
    let get_expected = |block: usize, index: usize| match kind {
        Kind::Bcast if block == 0 && rank != root => get_value(call, root, index),
        Kind::Scatter if block == 0 => get_value(call, root, rank * count + index),
        Kind::Gather if rank == root => get_value(call, block, index),
        Kind::Allgather => get_value(call, block, index),
        Kind::Alltoall => get_value(call, block, rank * count + index),
        Kind::ReduceScatter if block == 0 => sum(rank * count + index),
        Kind::Reduce if block == 0 && rank == root => sum(index),
        Kind::Allreduce if block == 0 => sum(index),
        _ => 0,
    };
    let is_correct = (0..output.len()).all(|index| output[index] == get_expected(index / count, index % count));
    assert!(is_correct, "call {call}, {kind:?} of {count} elements with root {root}, on rank {rank} of {size}");
}

#[test]
fn random_sequences_give_correct_results() {
    use Kind::*;
    let attempt_counts = Cell::new([0; 2]);
    for seed in 0..26 {
        let (size, radix) = (2 + seed as usize % 13, 2 + seed as usize % 3);
        let barrier_entry_count = Cell::new(0);
        run_node(size, radix, seed, async |link| {
            let (rng, mut barrier_count) = (&mut fastrand::Rng::with_seed(seed), 0);
            link.node.attempt_counts.update(|counts| counts.or(Some(attempt_counts.get())));
            for sequence in 0..8 {
                let kinds = [Barrier, Bcast, Gather, Scatter, Allgather, Alltoall, Reduce, Allreduce, ReduceScatter];
                let (kind, count, root) =
                    (rng.choice(kinds).unwrap(), rng.choice([1, 5, 6, 256, 300, 700]).unwrap(), rng.usize(..size));
                let order = if count > 300 || rng.bool() { Algorithm::Ring } else { Algorithm::Topology };
                // Repeated calls with one root let ranks run ahead.
                for call in 10 * sequence..10 * sequence + rng.u64(1..8) {
                    barrier_entry_count.update(|count| count + usize::from(kind == Barrier));
                    barrier_count += usize::from(kind == Barrier);
                    run_call(link, kind, (call, count, root), order).await;
                    assert!(barrier_entry_count.get() >= barrier_count * size, "seed {seed}");
                }
            }
            attempt_counts.set(link.node.attempt_counts.get().unwrap());
        });
    }
    assert!(attempt_counts.get().iter().all(|&count| count > 100), "{attempt_counts:?}");
}

/// The figures of `docs/scale.md`, which `--nocapture` prints.
#[test]
fn segment_needs_at_most_half_the_line_transfers_of_the_schedules() {
    for (kind, size) in
        [Kind::Bcast, Kind::Allreduce, Kind::Barrier].into_iter().flat_map(|kind| [8, 64, 256].map(|size| (kind, size)))
    {
        let (settings, root) = (&Default::default(), size / 3);
        let params = CollectiveParams {
            settings,
            rank_count: size,
            bytes: 8,
            shared_memory: true,
            oversubscribed: false,
            commutative: true,
            scalar: None,
        };
        let algorithm = kind.select_algorithm(&params, None);
        let [input, output] = [8, 16].map(|address| Buffer::contiguous(std::ptr::without_provenance_mut(address), 8));
        let for_schedule = Simulation::count_line_transfers(size, async |link| match kind {
            Kind::Bcast => bcast::bcast(link, algorithm, &input, root).await,
            Kind::Barrier => barrier::barrier(link, algorithm).await,
            _ => allreduce::allreduce(link, algorithm, &Operands { input, output, reduction: 8 }).await,
        });
        let for_segment = run_node(size, settings.coll_small_group as usize, 0, async |link| {
            run_call(link, kind, (1, 1, root), Algorithm::Topology).await;
        });
        println!("{kind:?} on {size} ranks: {for_segment} transfers on a segment, {for_schedule} with {algorithm:?}");
        assert!(for_segment >= 2 && 2 * for_segment <= for_schedule, "{kind:?} on {size} ranks");
    }
}
