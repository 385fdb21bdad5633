//! Seeded random traffic between real segments, with receivers that pause long enough to fill queues and pools.

use std::collections::VecDeque;

use tandem_shm::{Config, Connection, Full, Header, MAX_FRAGMENT_BYTES, Outgoing, Segment, Spin};

const RANK_COUNT: usize = 7;

#[test]
fn cells_arrive_in_order_with_their_payloads() {
    let pattern: Vec<u8> = (0..2 * MAX_FRAGMENT_BYTES).map(|index| (index * 7 % 251) as u8).collect();
    let (mut errors, mut fastbox_count) = (Vec::new(), 0);
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let config =
            Config { fastbox_count: seed as usize % 4, fastbox_threshold: 9, max_poll_delay: 128, ..Config::default() };
        let mut segments: Vec<_> =
            (0..RANK_COUNT as u64).map(|name| Segment::create(Config { name, ..config }).unwrap()).collect();
        let keys: Vec<_> = segments.iter().map(|segment| segment.key).collect();
        let mappings: Vec<_> = keys.iter().map(|key| segments[0].map_peer(key).unwrap()).collect();
        let connections = Box::<[[Connection; RANK_COUNT]; RANK_COUNT]>::default();
        // The offset into `pattern` and the length of each unconsumed cell, by sender and receiver.
        let mut in_flight: [[VecDeque<(usize, usize)>; RANK_COUNT]; RANK_COUNT] = Default::default();
        // SAFETY: the mappings and the boxed connections outlive their uses, and each cell is consumed after its last use.
        unsafe {
            for (rank, peer) in (0..RANK_COUNT * RANK_COUNT).map(|index| (index / RANK_COUNT, index % RANK_COUNT)) {
                connections[rank][peer].attach(&segments[rank].local, mappings[peer].as_mut_ptr(), false);
            }
            for step in 0..150_000 {
                let (rank, offset) = (rng.usize(..RANK_COUNT), rng.usize(..MAX_FRAGMENT_BYTES));
                let (peer, local) = ((rank + rng.usize(1..RANK_COUNT)) % RANK_COUNT, &segments[rank].local);
                if step < 60_000 && (step % 10_000 < 4000 || rng.u8(..3) == 0) {
                    let len = rng.usize(..=[40, 3000, MAX_FRAGMENT_BYTES][offset % 3]);
                    let header = Header { words: [offset as u64; 2], bytes: [0; 2] };
                    let cell = Outgoing {
                        header,
                        extension: None,
                        len,
                        has_successor: rng.bool(),
                        is_control: rng.u8(..9) == 0,
                    };
                    if offset % 5 == 0 {
                        connections[rank][peer].begin_long_message(local);
                    }
                    match connections[rank][peer]
                        .try_send(local, cell, |target, _| target.copy_from(&pattern[offset], len))
                    {
                        Ok(()) => in_flight[rank][peer].push_back((offset, len)),
                        Err(error) => errors.push(error),
                    }
                    continue;
                }
                let is_fastbox = connections[rank][peer].has_inbound_fastbox() && rng.bool();
                let spin = rng.bool().then_some(Spin::AllProgress);
                let Some(cell) = (if is_fastbox { connections[rank][peer].peek(spin) } else { local.peek() }) else {
                    continue;
                };
                let sender = if is_fastbox { peer } else { cell.sender() as usize };
                let connection = &connections[rank][sender];
                if cell.opens_fastbox() {
                    connection.accept_fastbox(local, cell);
                    fastbox_count += 1;
                } else {
                    let (offset, len) = in_flight[sender][rank].pop_front().unwrap();
                    assert_eq!(cell.header().words, [offset as u64; 2], "seed {seed}, step {step}");
                    assert!(connection.get_payload(cell) == &pattern[offset..][..len], "seed {seed}, step {step}");
                }
                if is_fastbox { connection.consume(cell) } else { local.consume() }
            }
        }
        assert!(in_flight.as_flattened().iter().all(VecDeque::is_empty), "seed {seed}: a cell was lost");
    }
    assert!(errors.contains(&Full::Pool) && errors.contains(&Full::Queue) && fastbox_count > 0);
}
