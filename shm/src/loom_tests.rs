//! Runs connections under every interleaving and reordering that the C++ memory model allows, with queues of two cells.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
use loom::thread::{spawn, yield_now};

use crate::layout::{Fastbox, Layout};
use crate::{Config, Connection, Header, LocalSegment, Outgoing};

#[derive(Default)]
#[repr(C)]
struct Memory(Layout, Fastbox);

#[derive(Default)]
struct Node {
    segments: [Memory; 3],
    /// A loom cell for each payload address, since loom does not observe the bytes themselves.
    payloads: Mutex<HashMap<usize, Arc<Payload>>>,
}

#[derive(Default)]
struct Payload(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and reports unsynchronized accesses.
unsafe impl Sync for Node {}
// SAFETY: as for `Node`.
unsafe impl Sync for Payload {}

struct Rank {
    node: Arc<Node>,
    local: LocalSegment,
    connections: Box<[Connection; 3]>,
}

impl Rank {
    fn new(node: Arc<Node>, rank: usize, fastbox_count: usize) -> Self {
        let get_start = |rank: usize| (&raw const node.segments[rank]).cast_mut().cast();
        let config = Config { name: rank as u64, fastbox_count, fastbox_threshold: 1, ..Config::default() };
        // SAFETY: the rank keeps `node` alive, and its connections are boxed.
        unsafe {
            let (local, connections) =
                (LocalSegment::new(get_start(rank), config, |_| true), Box::<[Connection; 3]>::default());
            (0..3).for_each(|peer| connections[peer].attach(&local, get_start(peer), false));
            Self { node, local, connections }
        }
    }

    fn get_payload(&self, address: *const u8) -> Arc<Payload> {
        self.node.payloads.lock().unwrap().entry(address.addr()).or_default().clone()
    }

    fn send(&self, peer: usize, value: u64) {
        let cell = Outgoing { header: Header { words: [value; 2], bytes: [0; 2] }, len: 100, ..Outgoing::default() };
        // SAFETY: the connection is attached, and loom checks the access to the payload.
        unsafe {
            let fill = |target: *mut u8, _| self.get_payload(target).0.with_mut(|payload| *payload = value);
            while self.connections[peer].try_send(&self.local, cell, fill).is_err() {
                yield_now();
            }
        }
    }

    /// Returns the sender and the value. Only rank `fastbox_peer` opens a fastbox.
    fn receive(&self, fastbox_peer: usize) -> (usize, u64) {
        // SAFETY: each cell is consumed after its last use, and loom checks the access to the payload.
        unsafe {
            loop {
                let has_fastbox = self.connections[fastbox_peer].has_inbound_fastbox();
                let cell = if has_fastbox { self.connections[fastbox_peer].peek(None) } else { self.local.peek() };
                let Some(cell) = cell else {
                    yield_now();
                    continue;
                };
                let sender = if has_fastbox { fastbox_peer } else { cell.sender() as usize };
                let connection = &self.connections[sender];
                if cell.opens_fastbox() {
                    connection.accept_fastbox(&self.local, cell);
                    self.local.consume();
                    continue;
                }
                let value = self.get_payload(connection.get_payload(cell).as_ptr()).0.with(|payload| *payload);
                assert_eq!(cell.header().words, [value; 2]);
                if has_fastbox {
                    connection.consume(cell)
                } else {
                    self.local.consume()
                };
                return (sender, value);
            }
        }
    }
}

fn check_model(rank_count: usize, fastbox_count: usize, run_rank: fn(usize, &Rank)) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 100_000);
    model.check(move || {
        let node = Arc::new(Node::default());
        let run = move |rank| run_rank(rank, &Rank::new(node.clone(), rank, fastbox_count));
        let threads: Vec<_> =
            (1..rank_count).map(|rank| (rank, run.clone())).map(|(rank, run)| spawn(move || run(rank))).collect();
        run(0);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn fifo_delivers_each_cell_of_two_senders_once() {
    check_model(3, 0, |rank, this| match rank {
        0 => {
            let mut received = [this.receive(0), this.receive(0)];
            received.sort();
            assert_eq!(received, [(1, 1), (2, 2)]);
        }
        _ => this.send(0, rank as u64),
    });
}

#[test]
fn fifo_and_fastbox_reuse_cells_and_fragments_only_after_they_are_consumed() {
    fn run_rank(rank: usize, this: &Rank) {
        (0..5).for_each(|value| if rank == 0 { assert_eq!(this.receive(1), (1, value)) } else { this.send(0, value) });
    }
    check_model(2, 0, run_rank);
    check_model(2, 1, run_rank);
}

#[test]
fn reply_buffers_have_one_writer_at_a_time() {
    check_model(2, 1, |rank, this| {
        for value in 0..3 {
            this.send(1 - rank, 2 * value + rank as u64);
            assert_eq!(this.receive(1 - rank), (1 - rank, 2 * value + 1 - rank as u64));
        }
    });
}
