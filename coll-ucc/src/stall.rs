//! Finds the cause of a collective that never completes.
//!
//! Ranks that pass different sizes or roots to a collective, or skip one, wait for messages that never arrive. Each
//! process therefore records its latest calls, and one that has waited for seconds sends a query about its call to the
//! peers that it waits for. A peer that made the call differently aborts the job. One that is finalizing replies so, and
//! the waiting rank aborts it. Any other wait may be correct, and causes only a warning.

use std::time::{Duration, Instant};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tandem_common_ucx::abort::abort_process;
use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{Buffer, Channel, Envelope, HandlerId, Peer, PeerName, Process, SendOptions};

use crate::Kind;

pub(crate) const HANDLER_ID: HandlerId = HandlerId::new(1);

const RECORDED_CALL_COUNT: usize = 64;
/// Reserved in advance, so that a check during a steady-state loop allocates nothing.
const RESERVED_WAIT_COUNT: usize = 100;
/// Later queries follow at doubling intervals, so few accumulate at a peer that computes for hours.
const FIRST_QUERY_DELAY: Duration = Duration::from_secs(3);
/// Everything that a peer sent precedes its finalize notification, but UCP may have used other lanes for some of it.
const FINALIZE_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// A wait that has not been recorded for this long has completed, or its rank has been computing.
const WAIT_EXPIRY: Duration = Duration::from_secs(5);
/// A wait that has been recorded within this time is described as incomplete.
const MAX_RECORD_INTERVAL: Duration = Duration::from_secs(1);
/// A prime below 2^24. A query has space only for the remainder of a size and a root.
const MODULUS: u64 = 16_777_213;
/// Any factor distinguishes roots. A large one keeps a small difference in the root from cancelling one in the size.
const ROOT_FACTOR: u64 = 10_368_889;
/// The tag of a finalize notification. It is that of a query of kind 63, which no call has.
const FINALIZE_TAG: i32 = i32::MIN + (63 << 24);

/// One collective call, as all its ranks should have made it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Call {
    pub context: u64,
    /// The tag of its messages, no further from zero than [`Self::MAX_TAG`].
    pub tag: i32,
    /// Distinguishes it from the other recent calls of its context.
    pub number: u32,
    /// One more than its [`Kind`], or 0 for a call that ranks do not compare.
    pub kind: u8,
    pub root: u32,
    pub bytes: usize,
}

impl Call {
    pub const MAX_TAG: i32 = (1 << 30) - 1;

    fn to_query(self) -> Envelope {
        let remainder = (self.bytes as u64 % MODULUS + u64::from(self.root) * ROOT_FACTOR) % MODULUS;
        let digest = i32::from(self.kind) << 24 | remainder as i32;
        Envelope { context: self.context, source: self.number, tag: i32::MIN + digest }
    }
}

pub(crate) fn is_query(envelope: Envelope) -> bool {
    envelope.tag < -Call::MAX_TAG
}

pub(crate) struct Stalls {
    calls: [Call; RECORDED_CALL_COUNT],
    call_count: usize,
    /// The envelope and peer of each incomplete transfer, for the next [`Self::check`].
    pub incomplete: Vec<(Envelope, PeerName)>,
    /// By the call's context, tag and serial number, and the peer.
    waits: FxHashMap<(u64, i32, Option<usize>, PeerName), Wait>,
}

struct Wait {
    /// As in [`Call`].
    kind: u8,
    start: Instant,
    last_recorded: Instant,
    next_query: Duration,
    peer_finalized: Option<Instant>,
}

impl Default for Stalls {
    fn default() -> Self {
        Self {
            calls: [Call::default(); RECORDED_CALL_COUNT],
            call_count: 0,
            incomplete: Vec::with_capacity(RESERVED_WAIT_COUNT),
            waits: FxHashMap::with_capacity_and_hasher(RESERVED_WAIT_COUNT, FxBuildHasher),
        }
    }
}

impl Stalls {
    #[inline(always)]
    pub fn record_call(&mut self, call: Call) {
        self.calls[self.call_count % RECORDED_CALL_COUNT] = call;
        self.call_count += 1;
    }

    /// Discards the calls of an earlier communicator that had the same `context`.
    pub fn evict_calls(&mut self, context: u64) {
        self.calls.iter_mut().filter(|call| call.context == context).for_each(|call| call.kind = 0);
        self.waits.retain(|&(waiting_context, ..), _| waiting_context != context);
    }

    /// The latest recorded call that satisfies `predicate`, and its serial number.
    fn find_call(&self, predicate: impl Fn(&Call) -> bool) -> Option<(usize, Call)> {
        let serials = (self.call_count.saturating_sub(RECORDED_CALL_COUNT)..self.call_count).rev();
        serials.map(|serial| (serial, self.calls[serial % RECORDED_CALL_COUNT])).find(|(_, call)| predicate(call))
    }

    pub fn check(&mut self, channel: &mut Channel) {
        self.waits.retain(|_, wait| wait.last_recorded.elapsed() < WAIT_EXPIRY);
        while let Some((envelope, peer)) = self.incomplete.pop() {
            if !is_query(envelope) {
                self.record_wait(channel, envelope.context, envelope.tag, peer);
            }
        }
        let process = channel.process();
        for (&(context, _, _, peer), wait) in &self.waits {
            if wait.last_recorded.elapsed() < MAX_RECORD_INTERVAL {
                channel.record_collective_wait(wait.start.elapsed(), peer, || {
                    let name = if wait.kind == 0 { "a collective".into() } else { get_call_name(wait.kind) };
                    format!("in {name} on {}", process.runtime().get_communicator_label(context))
                });
            }
        }
    }

    /// Records that a collective waits for `peer`, which is the local process if it is unknown. A collective whose
    /// transfers are not the channel's calls this itself, at least once per second.
    #[cold]
    pub fn record_wait(&mut self, channel: &mut Channel, context: u64, tag: i32, peer: PeerName) {
        let process = channel.process();
        // Its peers may be finalizing too, and still take part in the shutdown's collectives.
        if process.runtime().is_finalizing() {
            return;
        }
        // The set-up within a blocking call has its own tag.
        let (tag, now) = (if tag > Call::MAX_TAG { 0 } else { tag }, Instant::now());
        let (serial, call) = self.find_call(|call| (call.context, call.tag) == (context, tag)).unzip();
        let new_wait = Wait {
            kind: call.unwrap_or_default().kind,
            start: now,
            last_recorded: now,
            next_query: FIRST_QUERY_DELAY,
            peer_finalized: None,
        };
        let wait = self.waits.entry((context, tag, serial, peer)).or_insert(new_wait);
        let elapsed = now - wait.start;
        wait.last_recorded = now;
        if elapsed >= wait.next_query && peer != process.name() {
            wait.next_query = 2 * elapsed;
            let peer = channel.peer(peer);
            send_query(channel, peer, call.unwrap_or_default().to_query());
        }
        if wait.peer_finalized.is_some_and(|time| now - time >= FINALIZE_GRACE_PERIOD) {
            let peer = process.runtime().get_peer_label(peer);
            abort(process, &format!("a collective cannot complete: {peer} has finalized without calling it"));
        }
    }

    #[cold]
    pub fn handle_query(&mut self, channel: &mut Channel, query: Envelope, sender: Handle<Peer>) {
        let (process, kind) = (channel.process(), ((query.tag - i32::MIN) >> 24) as u8);
        if query.tag == FINALIZE_TAG {
            for (_, wait) in self.waits.iter_mut().filter(|((.., peer), _)| *peer == sender.name()) {
                wait.peer_finalized.get_or_insert_with(Instant::now);
            }
            return;
        }
        if process.runtime().is_finalizing() {
            send_query(channel, sender, Envelope { context: 0, source: 0, tag: FINALIZE_TAG });
        }
        let is_same_call = |call: &Call| (call.context, call.number) == (query.context, query.source) && call.kind != 0;
        let Some((_, call)) = self.find_call(is_same_call).filter(|(_, call)| kind != 0 && call.to_query() != query)
        else {
            return;
        };
        let [local, remote] = [process.name(), sender.name()].map(|name| process.runtime().get_peer_label(name));
        let (name, is_remote_root) =
            (get_call_name(call.kind), |&root: &u32| Call { root, ..call }.to_query() == query);
        let cause = match (0..process.options().job_rank_count as u32).find(is_remote_root) {
            _ if kind != call.kind => {
                format!("collective mismatch: {local} called {name}, {remote} called {}", get_call_name(kind))
            }
            Some(root) => {
                format!("{name} root mismatch: {local} passed root {}, {remote} passed root {root}", call.root)
            }
            None => {
                format!("{name} size mismatch: {local} passed {} bytes, {remote} passed a different size", call.bytes)
            }
        };
        abort(process, &cause);
    }
}

fn send_query(channel: &mut Channel, peer: Handle<Peer>, query: Envelope) {
    // SAFETY: the request is new, and an empty buffer is valid.
    channel.start_detached(|channel, request| unsafe {
        channel.send(request, peer, (HANDLER_ID, query), &Buffer::EMPTY, SendOptions::default());
    });
}

fn get_call_name(kind: u8) -> String {
    let name = Kind::ALL.get(usize::from(kind) - 1).map_or("unknown", |kind| kind.name());
    format!("MPI_{}{}", name[..1].to_uppercase(), &name[1..])
}

/// No call can return this error: the local one may have completed long ago, and the peer's never will.
fn abort(process: &Process, cause: &str) -> ! {
    abort_process(format_args!("{}: {cause}", process.runtime().get_peer_label(process.name())))
}
