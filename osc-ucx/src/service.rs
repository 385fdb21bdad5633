//! The state of all windows that the channel's lock protects, and the dispatch of arriving batches.

use std::sync::Arc;

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{
    Channel, Counter, Counters, Envelope, Message, OneSidedCounts, Peer, Process, Request, Service, ServicePoll,
    Threading,
};

use crate::origin::{KeyState, Origin};
use crate::protocol::{Route, flags};
use crate::queues::{Buffers, Outbox};
use crate::session::{Exposure, Session};

/// What a synchronization call waits for from one target.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub rank: usize,
    pub ack_count: u64,
    pub result_count: u64,
    /// A flush of the endpoint, and the number of RDMA transfers that it covers.
    pub rdma_flush: Option<(Request, u64)>,
}

pub(crate) struct WindowState {
    id: u32,
    rank: u32,
    pub exposure: Exposure,
    /// By the other side's rank. An entry is created on first use.
    sessions: Box<[Option<Box<Session>>]>,
    pub origins: Box<[Option<Box<Origin>>]>,
    /// The targets that may have incomplete operations.
    pub active_ranks: Vec<usize>,
    /// Kept so that a call for several targets does not allocate.
    pub spare_waits: Vec<Wait>,
    /// The targets of `MPI_Win_start`.
    pub access_ranks: Vec<usize>,
    /// The number of origins, during an exposure epoch.
    pub exposure_size: Option<usize>,
}

impl WindowState {
    pub fn new(id: u32, (rank, rank_count): (u32, usize), exposure: Exposure) -> Self {
        let (sessions, origins) = ((0..rank_count).map(|_| None).collect(), (0..rank_count).map(|_| None).collect());
        let (active_ranks, spare_waits, access_ranks, exposure_size) = Default::default();
        Self { id, rank, exposure, sessions, origins, active_ranks, spare_waits, access_ranks, exposure_size }
    }

    /// `peer` has `rank` in the window, whose id there is `peer_id`.
    #[inline(always)]
    pub fn get_origin(&mut self, rank: usize, peer: Handle<Peer>, peer_id: u32) -> &mut Origin {
        let route = Route { receiver_id: peer_id, sender_id: self.id, sender_rank: self.rank };
        let origin = self.origins[rank].get_or_insert_with(|| Box::new(Origin::new(rank, Outbox::new(peer, route))));
        if !std::mem::replace(&mut origin.is_active, true) {
            self.active_ranks.push(rank);
        }
        origin
    }

    #[inline(always)]
    pub fn get_session(&mut self, rank: usize, peer: Handle<Peer>, peer_id: u32) -> (&mut Session, &mut Exposure) {
        let route = Route { receiver_id: peer_id, sender_id: self.id, sender_rank: self.rank };
        let session = self.sessions[rank].get_or_insert_with(|| Box::new(Session::new(Outbox::new(peer, route))));
        (session, &mut self.exposure)
    }

    /// Releases what the channel has given the window.
    pub fn close(self, channel: &mut Channel) {
        self.sessions.into_iter().flatten().for_each(|session| session.inbox.discard(channel));
        for origin in self.origins.into_iter().flatten() {
            origin.inbox.discard(channel);
            if let KeyState::Unpacked(key) = origin.replies.key {
                // SAFETY: the window has flushed its transfers.
                unsafe { channel.destroy_key(key) };
            }
        }
        if let Some(Some(registration)) = self.exposure.memory.registration {
            // SAFETY: this channel made the registration.
            unsafe { channel.deregister_memory(registration) };
        }
    }
}

/// The bits of a window's id that are its index. The others differ from those of the index's previous windows.
const INDEX_BITS: u32 = 20;

#[derive(Default)]
pub(crate) struct WindowTable {
    slots: Vec<Option<Box<WindowState>>>,
    /// The next id for each free slot.
    free_ids: Vec<u32>,
}

impl WindowTable {
    /// Returns the window's id.
    pub fn insert(&mut self, create: impl FnOnce(u32) -> WindowState) -> u32 {
        let id = self.free_ids.pop().unwrap_or_else(|| {
            assert!(self.slots.len() < 1 << INDEX_BITS, "a process has at most 2^20 windows");
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.slots[get_index(id)] = Some(Box::new(create(id)));
        id
    }

    #[inline(always)]
    pub fn get(&mut self, id: u32) -> Option<&mut WindowState> {
        self.slots.get_mut(get_index(id))?.as_deref_mut().filter(|window| window.id == id)
    }

    fn remove(&mut self, id: u32) -> Box<WindowState> {
        self.free_ids.push(id.wrapping_add(1 << INDEX_BITS));
        self.slots[get_index(id)].take().expect("a window has a state")
    }
}

#[inline(always)]
fn get_index(id: u32) -> usize {
    id as usize % (1 << INDEX_BITS)
}

/// What a window accesses without the channel's lock.
#[derive(Default)]
pub(crate) struct UnlockedCounts {
    pub direct_operations: Counter,
    /// Until this changes, no origin or session has made progress.
    pub service_polls: Counter,
}

#[derive(Default)]
pub(crate) struct Windows {
    pub table: WindowTable,
    pub buffers: Buffers,
    /// The sessions and origins to poll: the window's id, the other rank, and whether it is an origin.
    busy: Vec<(u32, usize, bool)>,
    /// Messages for a window that has been freed.
    orphans: Vec<Handle<Message>>,
    pub counts: OneSidedCounts,
    pub unlocked: Arc<UnlockedCounts>,
    /// The slots of the segment's shared area that contain the control block of a window.
    used_control_slots: u128,
    is_streaming: bool,
}

impl Windows {
    pub fn allocate_control_slot(&mut self) -> Option<u8> {
        let slot = self.used_control_slots.trailing_ones();
        self.used_control_slots |= 1u128.checked_shl(slot)?;
        Some(slot as u8)
    }

    pub fn remove(&mut self, id: u32, control_slot: Option<u8>) -> Box<WindowState> {
        self.used_control_slots &= !control_slot.map_or(0, |slot| 1 << slot);
        self.table.remove(id)
    }

    /// Passes a batch to its origin or session, and schedules that for a poll if it needs one.
    #[inline(always)]
    fn dispatch(
        &mut self,
        (sender, envelope): (Handle<Peer>, Envelope),
        to_origin: impl FnOnce(&mut Origin) -> bool,
        to_session: impl FnOnce(&mut Session, &mut Exposure, &mut Buffers) -> bool,
    ) -> bool {
        let (Route { receiver_id, sender_id, sender_rank }, is_reply) =
            (Route::from_envelope(envelope), envelope.tag & flags::IS_REPLY != 0);
        let (Some(window), rank) = (self.table.get(receiver_id), sender_rank as usize) else { return false };
        let (is_consumed, needs_poll, is_busy) = if is_reply {
            let origin = window.get_origin(rank, sender, sender_id);
            (to_origin(origin), origin.needs_poll(), &mut origin.is_busy)
        } else {
            let (session, exposure) = window.get_session(rank, sender, sender_id);
            (to_session(session, exposure, &mut self.buffers), true, &mut session.is_busy)
        };
        if needs_poll && !std::mem::replace(is_busy, true) {
            self.busy.push((receiver_id, rank, is_reply));
        }
        is_consumed
    }
}

impl Service for Windows {
    fn try_consume(&mut self, process: &Process, sender: Handle<Peer>, envelope: Envelope, bytes: &[u8]) -> bool {
        self.dispatch(
            (sender, envelope),
            |origin| origin.try_consume(envelope.tag, bytes),
            |session, exposure, buffers| session.try_consume((process, buffers), exposure, envelope.tag, bytes),
        )
    }

    fn enqueue(&mut self, message: Handle<Message>) {
        let enqueue = |inbox: &mut crate::queues::Inbox| {
            inbox.enqueue(message);
            true
        };
        let key = (message.sender(), message.envelope());
        if !self.dispatch(key, |origin| enqueue(&mut origin.inbox), |session, _, _| enqueue(&mut session.inbox)) {
            self.orphans.push(message);
        }
    }

    fn poll(&mut self, channel: &mut Channel) -> ServicePoll {
        let mut event_count = 0;
        self.unlocked.service_polls.add(1, Threading::Serialized);
        self.buffers.release_sends(channel);
        self.busy.retain(|&(id, rank, is_origin)| {
            let Some(window) = self.table.get(id) else { return false };
            if is_origin {
                let origin = window.origins[rank].as_mut().expect("a busy origin exists");
                event_count += origin.poll(channel);
                return origin.is_busy;
            }
            let session = window.sessions[rank].as_mut().expect("a busy session exists");
            event_count += session.poll(channel, &mut self.buffers, &mut window.exposure);
            self.is_streaming = session.executor.is_streaming;
            session.is_busy
        });
        // While a stream is under way, the progress thread has to learn of it in every poll.
        let is_streaming = self.is_streaming;
        let is_busy = self.buffers.release_sends(channel) || !self.busy.is_empty() || is_streaming;
        ServicePoll { event_count, is_busy, is_streaming }
    }

    fn check_failures(&mut self, channel: &mut Channel) {
        // SAFETY: the messages have left the list.
        self.orphans.drain(..).for_each(|message| unsafe { channel.discard(message) });
        self.is_streaming = false;
        for window in self.table.slots.iter_mut().flatten() {
            for rank in &window.active_ranks {
                window.origins[*rank].as_mut().expect("an active origin exists").fail_results(channel);
            }
        }
    }

    fn for_each_awaited_peer(&self, visit: &mut dyn FnMut(Handle<Peer>)) {
        let origins = self
            .table
            .slots
            .iter()
            .flatten()
            .flat_map(|window| window.active_ranks.iter().flat_map(|&rank| &window.origins[rank]));
        origins.filter(|origin| origin.awaits_target()).for_each(|origin| visit(origin.outbox.peer));
    }

    fn count(&self, counters: &mut Counters) {
        counters.one_sided = self.counts;
        counters.one_sided.direct = self.unlocked.direct_operations.get();
    }
}
