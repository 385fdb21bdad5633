//! Checks a put, get or accumulate operation, and starts it on the fastest path to its target.

use tandem_common_ucx::gpu::{Access, Gpu};
use tandem_common_ucx::{Buffer, Channel, OneSidedCounts, Threading};
use tandem_shm::Direction;

use crate::action::Action;
use crate::control::LockKind;
use crate::error::{Error, Result};
use crate::origin::{Completion, KeyState, Origin, Transfer};
use crate::protocol::flags;
use crate::queues::DEVICE_BATCH_BYTES;
use crate::window::{Awaited, Epoch, Flush, Locked, Target, Window};

/// UCP would queue any number of RDMA transfers.
const MAX_UNFLUSHED_RDMA_COUNT: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Operation<'r> {
    pub action: Action<'r>,
    /// Empty for an action that only reads.
    pub operand: Buffer,
    /// Where the target's previous bytes go.
    pub result: Option<Buffer>,
    pub rank: usize,
    pub displacement: isize,
    /// The target's layout, at address zero.
    pub target: Buffer,
    pub completion: Option<Completion>,
}

#[inline(always)]
fn is_host_buffer(gpu: &Gpu, buffer: Buffer) -> bool {
    buffer.is_empty() || gpu.is_known_host_buffer(&buffer) || !gpu.is_device_buffer(&{ buffer })
}

impl Window {
    /// Starts an operation. Returns false if its completion is reported later.
    ///
    /// # Safety
    /// The operand and the result stay valid until the operation is complete at the origin, and contain whole elements
    /// of the action. The parts of a completion stay valid until its callback, which may run on any of the program's
    /// threads. For [`Action::CompareAndSwap`] all buffers are contiguous, and the operand is in host memory.
    #[inline(always)]
    pub unsafe fn start(&self, operation: Operation) -> Result<bool> {
        let Operation { action, operand, result, rank, displacement, target: layout, completion } = operation;
        let target = &self.targets[rank];
        let epoch = self.enter_epoch(target)?;
        if operand.len() > action.get_operand_len(layout.len()) {
            return Err(Error::Truncated { sent: operand.len(), capacity: layout.len(), destination: "target" });
        }
        let result = match result {
            Some(result) if result.len() < layout.len() => {
                return Err(Error::Truncated { sent: layout.len(), capacity: result.len(), destination: "origin" });
            }
            Some(result) => result.slice(0..layout.len()),
            None => Buffer::EMPTY,
        };
        let len = if result.is_empty() { operand.len() } else { result.len() };
        if len == 0 {
            return Ok(true);
        }
        let (offset, has_overflowed) = displacement.overflowing_mul(target.displacement_unit as isize);
        let range = layout.offset_by(offset).slice(0..len);
        if has_overflowed || !matches!(range.get_bounds(), Some(bounds) if bounds.end <= target.size) {
            return Err(Error::Range { rank, displacement, size: target.size });
        }
        operand.count_bytes();
        result.count_bytes();
        let is_whole = operand.len() == action.get_operand_len(len);
        let is_in_host_memory = match self.common_module.gpu() {
            None => true,
            Some(gpu) => is_host_buffer(gpu, operand) && is_host_buffer(gpu, result),
        };
        // SAFETY: the caller guarantees the buffers, and the range has been checked.
        unsafe {
            match (is_whole && is_in_host_memory, target.is_mapped) {
                (true, true) => {
                    self.run_directly(target, action, [&operand, &range, &result]);
                    Ok(true)
                }
                (true, false) => self.start_indirectly((rank, epoch), action, [operand, range, result], 0, completion),
                (false, _) => self.run_staged((rank, epoch), action, [operand, range, result]).map(|()| true),
            }
        }
    }

    #[inline(always)]
    fn enter_epoch(&self, target: &Target) -> Result<Epoch> {
        match self.epoch.get() {
            Epoch::None | Epoch::Start => Some(target.epoch.get())
                .filter(|&epoch| epoch != Epoch::None)
                .ok_or(Error::Epoch("the target is in no access epoch; expected a fence, start or lock call first")),
            Epoch::Fenced => {
                self.epoch.set(Epoch::Fence);
                Ok(Epoch::Fence)
            }
            epoch => Ok(epoch),
        }
    }

    /// # Safety
    /// As for [`Action::run`], with offsets in the mapped memory of `target` as the addresses of `range`.
    #[inline(always)]
    unsafe fn run_directly(&self, target: &Target, action: Action, [operand, range, result]: [&Buffer; 3]) {
        self.counts.direct_operations.add(1, Threading::Serialized);
        // SAFETY: a mapped target has a control block, and the caller guarantees the buffers.
        unsafe {
            action.run(&self.common_module, &*target.control, [operand, &range.offset_by(target.base as isize), result])
        }
    }

    /// Completes an operation that has a device buffer at the origin, or that fetches more than it updates.
    ///
    /// # Safety
    /// As for [`Self::start`], and the window contains `range`.
    #[cold]
    unsafe fn run_staged(
        &self,
        key: (usize, Epoch),
        action: Action,
        [operand, range, result]: [Buffer; 3],
    ) -> Result<()> {
        let (target, element_size) = (&self.targets[key.0], action.get_split_size() as u16);
        let updated_len =
            if operand.len() == action.get_operand_len(range.len()) { range.len() } else { operand.len() };
        let parts = [(action, 0..updated_len), (Action::AtomicGet { element_size }, updated_len..range.len())];
        let result_access = if self.is_dynamic { Access::Update } else { Access::Write };
        // SAFETY: the caller guarantees the buffers, and the flush completes the operation before they are restored.
        unsafe {
            Gpu::with_host_buffers([(operand, Access::Read), (result, result_access)], |[operand, result]| {
                for (action, part) in parts.into_iter().filter(|(_, part)| !part.is_empty()) {
                    let clip =
                        |buffer: Buffer, start| if buffer.is_empty() { buffer } else { buffer.slice(start..part.end) };
                    if target.is_mapped {
                        self.run_directly(
                            target,
                            action,
                            [&operand, &clip(range, part.start), &clip(result, part.start)],
                        );
                    } else {
                        self.start_indirectly(
                            key,
                            action,
                            [operand, clip(range, 0), clip(result, 0)],
                            part.start,
                            None,
                        )?;
                    }
                }
                if target.control().is_some() { Ok(()) } else { self.flush_rank(key.0, Flush::Local) }
            })
        }
    }

    /// Starts an operation from the packed offset `start` on, for a target that is not mapped.
    ///
    /// # Safety
    /// As for [`Self::start`]. The buffers are in host memory, and have the sizes that [`Action::run`] expects.
    #[inline(never)]
    unsafe fn start_indirectly(
        &self,
        (rank, epoch): (usize, Epoch),
        action: Action,
        buffers: [Buffer; 3],
        start: usize,
        completion: Option<Completion>,
    ) -> Result<bool> {
        let ([operand, range, result], target) = (&buffers, &self.targets[rank]);
        if rank == self.rank {
            return self.with_state(|Locked { state, .. }| {
                let memory = Some(&state.exposure.memory).filter(|memory| memory.contains(range));
                let [range, result] = [range, result].map(|buffer| buffer.slice(start.min(buffer.len())..buffer.len()));
                self.counts.direct_operations.add(1, Threading::Serialized);
                // SAFETY: the caller guarantees the buffers, and the range has just been checked.
                unsafe {
                    memory.ok_or(Error::Unattached { rank })?.run(
                        &self.common_module,
                        action,
                        [operand, &range, &result],
                    )
                };
                Ok(true)
            });
        }
        let mut transfer = Transfer { action, buffers: buffers.each_ref(), range: start..range.len(), completion };
        let (mut is_first_attempt, mut is_complete, mut needs_flush) = (true, result.is_empty(), false);
        self.wait_until(
            Awaited::Target(rank),
            #[inline(always)]
            || {
                self.with_origin(
                    rank,
                    #[inline(always)]
                    |origin, channel, batch_buffers, counts| {
                        if self.epoch.get() == Epoch::SharedLock {
                            origin.request_lock(LockKind::Shared);
                        }
                        if std::mem::take(&mut is_first_attempt) {
                            // SAFETY: the caller guarantees the transfer.
                            let outcome =
                                unsafe { self.try_bypass_target(origin, channel, counts, (epoch, &transfer)) };
                            if let Some(is_done) = outcome {
                                is_complete = is_done;
                                needs_flush = origin.rdma_count - origin.flushed_rdma_count >= MAX_UNFLUSHED_RDMA_COUNT;
                                return true;
                            }
                            counts.commands += 1;
                            if target.is_on_device {
                                origin.outbox.limit = origin.outbox.limit.max(DEVICE_BATCH_BYTES);
                            }
                        }
                        let initial_layout_count = origin.sent_layout_count;
                        // SAFETY: the caller guarantees the buffers.
                        let is_written = unsafe { origin.write(channel, batch_buffers, &mut transfer) };
                        counts.layouts_sent += (origin.sent_layout_count - initial_layout_count) as u64;
                        // A request completes without a flush, and a large read proceeds while the program computes.
                        if is_written && !is_complete && (completion.is_some() || result.len() >= origin.outbox.limit) {
                            origin.send(channel, batch_buffers, 0);
                        }
                        is_written
                    },
                )
            },
        )?;
        // An error stays with the endpoint, where the program's next flush finds it.
        needs_flush.then(|| self.flush_rank(rank, Flush::Local));
        Ok(is_complete)
    }

    /// Starts a contiguous put or get that does not involve the target's process, if that is possible and faster.
    /// Returns whether it is complete at the origin.
    ///
    /// # Safety
    /// As for [`Self::start_indirectly`].
    #[inline(always)]
    unsafe fn try_bypass_target(
        &self,
        origin: &mut Origin,
        channel: &mut Channel,
        counts: &mut OneSidedCounts,
        (epoch, transfer): (Epoch, &Transfer),
    ) -> Option<bool> {
        let ([operand, range, result], target) = (transfer.buffers, &self.targets[origin.rank]);
        let (direction, local) = match transfer.action {
            _ if self.is_dynamic || target.is_on_device => return None,
            Action::Put => (Direction::Write, operand.as_contiguous()?),
            Action::Get => (Direction::Read, result.as_contiguous()?),
            _ => return None,
        };
        let (address, len) = ((target.base + range.as_contiguous()?.addr()) as u64, range.len());
        let peer = origin.outbox.peer;
        if let KeyState::Unknown | KeyState::Packed(_) = origin.replies.key {
            update_key(origin, channel);
        }
        (!origin.awaits_lock()).then_some(())?;
        // SAFETY: the range is within the window, the epoch allows the access, and the caller guarantees `local`.
        unsafe {
            let KeyState::Unpacked(key) = &origin.replies.key else {
                // A target that waits in MPI responds faster than a system call, as does one that is about to. Finding out
                // costs a cache miss.
                let is_urgent = epoch.is_passive() && !origin.is_responsive && !origin.outbox.has_bytes()
                    || len >= origin.outbox.limit;
                let memory = is_urgent.then(|| channel.open_absent_peer_memory(peer))??;
                let is_copied = memory.copy(direction, address, local, len) == len;
                counts.single_copy += u64::from(is_copied);
                return is_copied.then_some(true);
            };
            channel.process().worker().can_register(local, len).then_some(())?;
            (origin.rdma_count, counts.rdma) = (origin.rdma_count + 1, counts.rdma + 1);
            let start = |channel: &mut Channel, request| {
                channel.start_remote_access(request, (peer, key, address), direction, local, len)
            };
            let Some(Completion { request, callback, .. }) = transfer.completion else {
                channel.start_detached(start);
                return Some(true);
            };
            start(channel, request);
            Some(!channel.set_callback(request, callback))
        }
    }
}

/// Asks the target for its RDMA key with the next batch, or unpacks the key that has arrived.
#[cold]
fn update_key(origin: &mut Origin, channel: &mut Channel) {
    let peer = origin.outbox.peer;
    match std::mem::replace(&mut origin.replies.key, KeyState::Unavailable) {
        KeyState::Packed(packed_key) => {
            // SAFETY: the target keeps its registration until every rank has entered the call that frees the window.
            origin.replies.key =
                unsafe { channel.unpack_key(peer, &packed_key) }.map_or(KeyState::Unavailable, KeyState::Unpacked);
        }
        _ if channel.has_rdma_link(peer) => origin.outbox.flags |= flags::SEND_KEY,
        _ => {}
    }
}
