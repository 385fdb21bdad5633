//! A window as one rank sees it, and the waits for its targets.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, fence};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use tandem_common_ucx::{
    Buffer, Channel, CommonModule, Counter, Group, OneSidedCounts, PeerName, PolledWait, Threading,
};
use tandem_shm::Mapping;

use crate::control::Control;
use crate::error::{Error, Result};
use crate::origin::Origin;
use crate::protocol::flags;
use crate::queues::Buffers;
use crate::service::{UnlockedCounts, Wait, WindowState, Windows};

/// A synchronization call that does not wait drives progress once in this many calls.
const CALLS_PER_PROGRESS: u64 = 64;
/// A wake-up of the target's progress thread takes more polls than this.
const RESPONSIVE_POLL_COUNT: u32 = 256;

/// The access epoch that covers all targets, or else one target.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Epoch {
    None,
    /// After a fence, which starts an epoch only if an operation follows.
    Fenced,
    Fence,
    /// For the window: some targets are in a group of `MPI_Win_start`.
    Start,
    SharedLock,
    ExclusiveLock,
    /// A lock with `MPI_MODE_NOCHECK`.
    UncheckedLock,
}

impl Epoch {
    #[inline(always)]
    pub fn is_passive(self) -> bool {
        self as u8 >= Self::SharedLock as u8
    }
}

#[derive(Default)]
pub(crate) struct AtomicEpoch(AtomicU8);

impl AtomicEpoch {
    #[inline(always)]
    pub fn get(&self) -> Epoch {
        // SAFETY: only `set` stores a value, and zero is a variant.
        unsafe { std::mem::transmute(self.0.load(Relaxed)) }
    }

    #[inline(always)]
    pub fn set(&self, epoch: Epoch) {
        self.0.store(epoch as u8, Relaxed);
    }
}

/// One rank's part of a window.
pub(crate) struct Target {
    /// In this process if `is_mapped`, and otherwise in the target's.
    pub base: usize,
    pub size: usize,
    /// Null unless the rank is this one, or its memory is mapped.
    pub control: *const Control,
    pub displacement_unit: u32,
    /// The window's id in the target's process.
    pub id: u32,
    /// Whether this rank accesses the memory with loads and stores.
    pub is_mapped: bool,
    pub is_on_device: bool,
    /// If the control block is in the segment of this rank or of another on its node: its slot there.
    pub control_slot: Option<u8>,
    /// The rank's bit for posts in the control blocks of its node, if one is left. Bit 0 is for a rank's posts to itself.
    pub post_bit: Option<u16>,
    pub epoch: AtomicEpoch,
}

impl Target {
    #[inline(always)]
    pub fn control(&self) -> Option<&Control> {
        // SAFETY: the window keeps the control block alive.
        unsafe { self.control.as_ref() }
    }
}

pub struct Window {
    pub(crate) common_module: Arc<CommonModule>,
    pub(crate) group: Arc<Group>,
    pub(crate) rank: usize,
    pub(crate) id: u32,
    pub(crate) targets: Box<[Target]>,
    pub(crate) is_dynamic: bool,
    /// Whether any target is reached through the channel.
    pub(crate) has_remote_targets: bool,
    pub(crate) spans_nodes: bool,
    pub(crate) epoch: AtomicEpoch,
    /// The number of targets in an epoch of `MPI_Win_lock`.
    pub(crate) lock_count: Counter,
    pub(crate) ranks_by_name: OnceLock<FxHashMap<PeerName, usize>>,
    pub(crate) counts: Arc<UnlockedCounts>,
    pub(crate) call_count: Counter,
    /// What the targets' pointers refer to.
    pub(crate) _storage: (Option<Mapping>, Box<Control>),
}

/// The locked state of one window.
pub(crate) struct Locked<'a, 'c> {
    pub channel: &'a mut Channel<'c>,
    pub state: &'a mut WindowState,
    pub buffers: &'a mut Buffers,
    pub counts: &'a mut OneSidedCounts,
}

/// What a synchronization call does for each of its targets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flush {
    /// Completes the operations at the origin.
    Local,
    /// Completes them at the target too.
    Remote,
    Unlock,
    /// Ends the epoch of `MPI_Win_start`.
    Complete,
}

impl Window {
    /// A number that is equal on all ranks, and different from that of any other live window.
    pub fn get_unique_key(&self) -> (PeerName, u32) {
        (self.group.name(0), self.targets[0].id)
    }

    /// The address, size and displacement unit of the memory of `rank`. The size is zero if this rank cannot map it.
    pub fn query_memory(&self, rank: usize) -> (*mut u8, usize, u32) {
        let Target { base, size, displacement_unit, is_mapped, .. } = self.targets[rank];
        let (base, size) = if is_mapped || rank == self.rank && !self.is_dynamic { (base, size) } else { (0, 0) };
        (std::ptr::with_exposed_provenance_mut(base), size, displacement_unit)
    }

    pub fn rank_count(&self) -> usize {
        self.targets.len()
    }

    /// # Safety
    /// Any rank may access the `len` bytes at `start` until they are detached, or the window is freed.
    pub unsafe fn attach(&self, start: *mut u8, len: usize) -> Result<()> {
        let is_on_device =
            self.common_module.gpu().is_some_and(|gpu| gpu.is_device_buffer(&Buffer::contiguous(start, len)));
        self.with_state(|Locked { state, .. }| {
            let memory = &mut state.exposure.memory;
            memory.regions.as_mut().ok_or(Error::Flavor)?.attach(start.expose_provenance(), len)?;
            memory.has_device_memory |= is_on_device;
            Ok(())
        })
    }

    pub fn detach(&self, start: *const u8) -> Result<()> {
        self.with_state(|locked| {
            locked.state.exposure.memory.regions.as_mut().ok_or(Error::Flavor)?.detach(start.addr())
        })
    }

    #[inline(always)]
    pub(crate) fn with_state<T>(&self, access: impl FnOnce(Locked) -> T) -> T {
        let id = self.id;
        // SAFETY: `Osc::attach` has attached the service.
        unsafe {
            self.common_module.channel().with_service(
                #[inline(always)]
                |Windows { table, buffers, counts, .. }: &mut Windows, channel| {
                    let state = table.get(id).expect("a window has a state");
                    access(Locked { channel, state, buffers, counts })
                },
            )
        }
    }

    /// Calls `access` with this rank's state as an origin for another `rank`.
    #[inline(always)]
    pub(crate) fn with_origin<T>(
        &self,
        rank: usize,
        access: impl FnOnce(&mut Origin, &mut Channel, &mut Buffers, &mut OneSidedCounts) -> T,
    ) -> T {
        let peer = self.group.peer(rank);
        self.with_state(
            #[inline(always)]
            |Locked { channel, state, buffers, counts }| {
                access(state.get_origin(rank, peer, self.targets[rank].id), channel, buffers, counts)
            },
        )
    }

    /// Drives progress until `is_done` returns true, or a rank of the window has failed. `awaited` describes a long wait.
    #[inline(always)]
    pub(crate) fn wait_until(&self, awaited: Awaited, mut is_done: impl FnMut() -> bool) -> Result<()> {
        const POLLS_PER_FAILURE_CHECK: u32 = 1 << 10;
        let (mut poll_count, mut failure, mut wait) = (0u32, None, PolledWait::default());
        self.common_module.wait_until(
            #[inline(always)]
            || {
                poll_count = poll_count.wrapping_add(1);
                if poll_count.is_multiple_of(POLLS_PER_FAILURE_CHECK) {
                    failure = self.find_failure();
                    self.record_wait(&mut wait, awaited);
                }
                is_done() || failure.is_some()
            },
        );
        failure.map_or(Ok(()), Err)
    }

    /// [`Self::wait_until`] for a condition that only arriving or departing batches change. Returns the number of polls.
    #[inline(always)]
    pub(crate) fn wait_for_batches(&self, awaited: Awaited, mut is_done: impl FnMut() -> bool) -> Result<u32> {
        let (mut checked_count, mut poll_count) = (None, 0u32);
        self.wait_until(
            awaited,
            #[inline(always)]
            || {
                let count = Some(self.counts.service_polls.get());
                poll_count = poll_count.saturating_add(1);
                std::mem::replace(&mut checked_count, count) != count && is_done()
            },
        )?;
        Ok(poll_count)
    }

    #[cold]
    fn record_wait(&self, wait: &mut PolledWait, awaited: Awaited) {
        let get_label = |rank| self.common_module.runtime().get_peer_label(self.group.name(rank));
        self.common_module.channel().record_polled_wait(wait, |_| match awaited {
            Awaited::Post(rank) => format!("in MPI_Win_start for {} to call MPI_Win_post", get_label(rank)),
            Awaited::Completion => "in MPI_Win_wait for its origins to call MPI_Win_complete".into(),
            Awaited::Lock(rank) => format!("for a window's lock on {}", get_label(rank)),
            Awaited::Target(rank) => format!("for a window's lock or operations on {}", get_label(rank)),
        });
    }

    #[cold]
    fn find_failure(&self) -> Option<Error> {
        let names = (0..self.targets.len()).map(|rank| self.group.name(rank));
        self.common_module.channel().find_failure(names).map(Error::Common)
    }

    /// Lets a program poll a window with calls that never wait.
    #[inline(always)]
    pub(crate) fn progress_at_intervals(&self) {
        if self.has_remote_targets || self.call_count.add(1, Threading::Serialized).is_multiple_of(CALLS_PER_PROGRESS) {
            self.progress();
        }
    }

    #[inline(never)]
    fn progress(&self) {
        self.common_module.progress_for_test();
    }

    /// Orders this rank's loads and stores with the operations on its memory.
    #[inline]
    pub fn synchronize_memory(&self) {
        self.progress_at_intervals();
        fence(SeqCst);
    }

    #[inline(never)]
    pub(crate) fn flush_rank(&self, rank: usize, flush: Flush) -> Result<()> {
        self.flush_targets(&mut [make_wait(rank)], flush)
    }

    /// Flushes the ranks that `select` appends to its list.
    pub(crate) fn flush_ranks(
        &self,
        flush: Flush,
        select: impl FnOnce(&mut WindowState, &mut dyn FnMut(usize)),
    ) -> Result<()> {
        let mut waits = self.with_state(|Locked { state, .. }| {
            let mut waits = std::mem::take(&mut state.spare_waits);
            select(state, &mut |rank| waits.push(make_wait(rank)));
            waits
        });
        let result = self.flush_targets(&mut waits, flush);
        waits.clear();
        self.with_state(|locked| locked.state.spare_waits = waits);
        result
    }

    /// Flushes every target that may have incomplete operations.
    pub(crate) fn flush_active_ranks(&self, flush: Flush) -> Result<()> {
        self.flush_ranks(flush, |WindowState { active_ranks, origins, .. }, add| {
            active_ranks.retain(|&rank| {
                let origin = origins[rank].as_mut().expect("an active origin exists");
                origin.is_active = !origin.is_idle();
                origin.is_active.then(|| add(rank)).is_some()
            })
        })
    }

    /// Each step is started for all targets before the first is waited for. Other threads may add operations meanwhile.
    #[inline(always)]
    fn flush_targets(&self, waits: &mut [Wait], flush: Flush) -> Result<()> {
        if self.spans_nodes {
            self.flush_rdma(waits)?;
        }
        let (mut has_sent, mut has_waited) = (false, false);
        for wait in &mut *waits {
            self.with_origin(
                wait.rank,
                #[inline(always)]
                |origin, channel, buffers, _| {
                    let ack = if origin.has_new_commands { flags::ACK } else { 0 };
                    let flags = match flush {
                        Flush::Local => 0,
                        Flush::Remote => ack,
                        Flush::Unlock => ack | origin.lock_ack.take().map_or(0, |_| flags::UNLOCK),
                        // Only the target of a dynamic window can find an error.
                        Flush::Complete => flags::COMPLETE | if self.is_dynamic { ack } else { 0 },
                    };
                    wait.result_count = origin.count_requested_results();
                    let has_results = wait.result_count > origin.replies.result_count;
                    if flags != 0 || !origin.outbox.is_empty() && (has_results || flush != Flush::Local) {
                        origin.send(channel, buffers, flags);
                        has_sent = true;
                    }
                    origin.has_new_commands &= flush != Flush::Complete;
                    wait.ack_count = if flush == Flush::Local { 0 } else { origin.requested_ack_count };
                },
            );
        }
        let mut result = Ok(());
        for &Wait { rank, ack_count, result_count, .. } in &*waits {
            let mut was_responsive = false;
            let poll_count = self.wait_for_batches(Awaited::Target(rank), || {
                self.with_origin(rank, |origin, _, _, _| {
                    was_responsive = origin.is_responsive;
                    // Nothing confirms the last batch of an epoch, which must not wait for this rank's next call.
                    let is_done = origin.replies.ack_count >= ack_count
                        && origin.replies.result_count >= result_count
                        && !(matches!(flush, Flush::Unlock | Flush::Complete) && origin.outbox.has_pending_sends());
                    if is_done && std::mem::take(&mut origin.replies.is_rejected) {
                        result = Err(Error::Unattached { rank });
                    }
                    is_done
                })
            })?;
            has_waited |= poll_count > 1;
            let is_responsive = poll_count < RESPONSIVE_POLL_COUNT;
            if poll_count > 1 && is_responsive != was_responsive {
                self.with_origin(rank, |origin, _, _, _| origin.is_responsive = is_responsive);
            }
        }
        if !has_sent && !has_waited {
            self.progress();
        }
        result
    }

    #[inline(never)]
    fn flush_rdma(&self, waits: &mut [Wait]) -> Result<()> {
        for wait in &mut *waits {
            wait.rdma_flush = self.with_origin(wait.rank, |origin, channel, _, _| {
                let request =
                    (origin.flushed_rdma_count < origin.rdma_count).then(|| channel.process().get_request())?;
                // SAFETY: the request is new.
                unsafe { channel.start_remote_flush(request, origin.outbox.peer) };
                Some((request, origin.rdma_count))
            });
        }
        let mut result = Ok(());
        for (rank, (request, count)) in waits.iter().filter_map(|wait| Some((wait.rank, wait.rdma_flush?))) {
            self.common_module.wait(request);
            result = result.and(request.result().map(drop));
            // SAFETY: the request is complete, and nothing else refers to it.
            unsafe { self.common_module.release_request(request) };
            self.with_origin(rank, |origin, _, _, _| origin.flushed_rdma_count = origin.flushed_rdma_count.max(count));
        }
        Ok(result?)
    }
}

/// What a wait needs, and from which rank of the window.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Post(usize),
    Completion,
    Lock(usize),
    /// Replies or space, which a lock on the target may delay.
    Target(usize),
}

fn make_wait(rank: usize) -> Wait {
    Wait { rank, ack_count: 0, result_count: 0, rdma_flush: None }
}

impl Drop for Window {
    fn drop(&mut self) {
        let (mut channel, id) = (self.common_module.channel(), self.id);
        if channel.is_open() {
            channel.add_network_clients(-isize::from(self.spans_nodes));
            // SAFETY: `Osc::attach` has attached the service, which stays until the channel is closed.
            let state = unsafe {
                channel
                    .with_service(|windows: &mut Windows, _| windows.remove(id, self.targets[self.rank].control_slot))
            };
            state.close(&mut channel);
        }
    }
}
