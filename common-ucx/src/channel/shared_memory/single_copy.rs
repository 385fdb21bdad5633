//! Lets one rank copy between the two buffers of a message, where that is faster or the other rank is not waiting.

use std::mem;
use std::time::Instant;

use tandem_datatype::CACHE_LINE_BYTES;
use tandem_datatype::has_4k_aliasing;
use tandem_shm::{Direction, FragmentCost, Full, RemoteMemory};

use super::{BYTES_PER_TURN, PREFERS_SINGLE_COPY};
use crate::channel::Channel;
use crate::channel::deliver::{get_direct_target, store_in_request};
use crate::channel::transport::{Control, Payload};
use crate::envelope::Kind;
use crate::list::Handle;
use crate::peer::Peer;
use crate::request::Request;
use crate::settings::Settings;
use crate::{Buffer, Scratch};

/// The receive's buffer, unless the kernel is to copy to a staging buffer. With 4K aliasing, its `rep movsb` takes
/// several times as long.
fn get_kernel_target(receive: Request) -> Option<*mut u8> {
    get_direct_target(receive).filter(|target| !has_4k_aliasing(receive.remote_address.get() as usize, target.addr()))
}

/// Counts a fragment of `len` bytes of `buffer`, and starts to time a sample of those that a single copy could replace.
#[inline(always)]
fn start_sample(cost: &mut FragmentCost, settings: &Settings, buffer: &Buffer, len: usize) -> Option<Instant> {
    (cost.is_sample_due(len) && settings.single_copy && buffer.as_contiguous().is_some()).then(Instant::now)
}

/// Returns the new average cost.
fn finish_sample(cost: &mut FragmentCost, start_time: Instant, len: usize) -> f32 {
    let time = start_time.elapsed();
    cost.record_sample(RemoteMemory::get_kernel_costs(), len, time)
}

impl Channel<'_> {
    pub(in crate::channel) fn open_memory(&mut self, peer: Handle<Peer>) -> Option<RemoteMemory> {
        let process = self.process;
        process.settings().single_copy.then_some(())?;
        *self.link(peer).memory.get_or_insert_with(|| {
            let memory = peer.modex_data(process.runtime()).ok()?.segment?.open_memory();
            memory.inspect_err(|cause| process.record_fallback(format!("single copy is unavailable: {cause}"))).ok()
        })
    }

    /// Accepts or declines the single copy that the sender of a matched receive prefers, and tells all senders what this
    /// rank prefers for its next messages.
    ///
    /// # Safety
    /// The transport to `sender` is shared memory.
    pub(in crate::channel) unsafe fn select_receive_method(&mut self, receive: Request, sender: Handle<Peer>) {
        let is_possible = receive.buffer().as_contiguous().is_some() && !self.is_background();
        let (has_open_sends, state) = (self.state.slow_send_count > 0, &mut self.state.shared_memory);
        let is_exchange =
            mem::take(&mut state.has_new_long_send) && sender.connection.is_bidirectional() || has_open_sends;
        // SAFETY: that transport implies an attached connection.
        let write_cost = unsafe { sender.connection.write_cost() };
        let weight = self.process.settings().fragment_cost_weight as f32 / 100.0;
        state.copy_costs.set_pipeline_cost(write_cost, is_exchange, weight);
        let len = receive.message_len();
        let is_allowed = is_possible && state.copy_costs.begin_message(len, Instant::now());
        let min_len = state.copy_costs.find_min_single_copy_len(RemoteMemory::get_kernel_costs).filter(|_| is_possible);
        state.local.inspect(|local| local.set_min_single_copy_len(min_len));
        // A staging buffer adds a copy, which pays only if fragments are slow.
        let is_useful = get_kernel_target(receive).is_some() || min_len.is_some_and(|min_len| min_len <= len);
        if !(is_allowed && is_useful) {
            receive.remote_address.update(|address| address & !PREFERS_SINGLE_COPY);
        }
    }

    /// Stores the next fragment of a matched message, and times a sample of those that a single copy could replace.
    ///
    /// # Safety
    /// As for [`store_in_request`].
    #[inline]
    pub(in crate::channel) unsafe fn store_fragment(&mut self, receive: Request, payload: Payload) {
        let (cost, len) = (&mut self.state.shared_memory.copy_costs.read, payload.bytes.len());
        let start_time =
            if payload.is_cached { None } else { start_sample(cost, self.process.settings(), &receive.buffer(), len) };
        // SAFETY: the caller's guarantees are those of this call.
        unsafe { store_in_request(receive, receive.transferred_bytes.get(), payload) };
        if let Some(start_time) = start_time {
            finish_sample(cost, start_time, len);
        }
    }

    /// Calls `write` for a fragment of `len` bytes of `buffer`, and times a sample of those that a single copy could replace.
    #[inline(always)]
    pub(super) fn sample_write(
        &mut self,
        (peer, buffer, len): (Handle<Peer>, &Buffer, usize),
        write: impl FnOnce(&Self) -> Result<(), Full>,
    ) -> Result<(), Full> {
        let (cost, is_cached) = (&mut self.state.shared_memory.write_cost, peer.connection.shares_cache());
        let start_time = if is_cached { None } else { start_sample(cost, self.process.settings(), buffer, len) };
        write(self)?;
        if let Some(start_time) = start_time {
            let cost = finish_sample(&mut self.state.shared_memory.write_cost, start_time, len);
            self.state.shared_memory.local.inspect(|local| local.set_write_cost(cost));
        }
        Ok(())
    }

    /// The address for the RTS of `send`. A nonblocking send has one in case this rank leaves MPI.
    ///
    /// # Safety
    /// The transport to `peer` is shared memory.
    pub(super) unsafe fn select_address(&mut self, send: Request, peer: Handle<Peer>) -> Option<u64> {
        let (settings, len) = (self.process.settings(), send.message_len());
        let start = send.buffer().as_contiguous().filter(|_| len >= settings.single_copy_threshold.0)?;
        let (has_open_sends, state) = (self.state.slow_send_count > 0, &mut self.state.shared_memory);
        state.has_new_long_send = true;
        let previous_target = state.last_long_target.replace(peer);
        // The first send of a burst assumes that this burst is like the previous one.
        let had_several_targets = state.has_several_targets;
        state.has_several_targets = has_open_sends && (state.has_several_targets || previous_target != Some(peer));
        let is_nonblocking = send.options.get().is_nonblocking;
        // Such a send completes even if its receiver computes.
        let is_sent_ahead =
            is_nonblocking && len <= settings.nonblocking_eager_limit.0 && !peer.connection.is_bidirectional();
        // A rank writes fragments for one target at a time, so the copies of the other targets would not overlap its own.
        let has_several_targets = had_several_targets || state.has_several_targets;
        let is_preferred = len > settings.eager_limit.0
            // SAFETY: that transport implies an attached connection.
            && (has_several_targets || !is_sent_ahead && unsafe { peer.connection.prefers_single_copy(len) });
        ((is_preferred || is_nonblocking) && self.open_memory(peer).is_some()).then_some(())?;
        Some(start.expose_provenance() as u64 | if is_preferred { PREFERS_SINGLE_COPY } else { 0 })
    }

    /// Copies the next bytes of a matched message from its sender. Unless that is preferred, this stops when the
    /// sender is waiting, and so can write fragments.
    pub(in crate::channel) fn read_from_sender(&mut self, receive: Request, sender: Handle<Peer>) {
        let (target, address, end) =
            (get_kernel_target(receive), receive.remote_address.get(), receive.transfer_limit.get());
        let (is_preferred, start_time) = (address >= PREFERS_SINGLE_COPY, Instant::now());
        let max_len = if is_preferred && target.is_some() {
            end
        } else {
            self.process.settings().single_copy_chunk.0.max(1).next_multiple_of(CACHE_LINE_BYTES)
        };
        let mut offset = receive.transferred_bytes.get();
        while offset < end
            && sender.check_activity(|activity| is_preferred || !activity.is_waiting())
            && let Some(memory) = self.open_memory(sender)
        {
            let (len, source) = (max_len.min(end - offset), (address & !PREFERS_SINGLE_COPY) + offset as u64);
            // SAFETY: the receive is incomplete, and its limit exceeds its buffer only if that is within the eager bytes.
            let copied_len = unsafe {
                match target {
                    Some(target) => memory.copy(Direction::Read, source, target.add(offset), len),
                    None => {
                        let staging = Scratch::new(self.process, len + CACHE_LINE_BYTES);
                        let is_aliased = has_4k_aliasing(source as usize, staging.start().addr());
                        let start = staging.start().add(if is_aliased { CACHE_LINE_BYTES } else { 0 });
                        let is_whole = memory.copy(Direction::Read, source, start, len) == len;
                        let bytes = std::slice::from_raw_parts(start, if is_whole { len } else { 0 });
                        store_in_request(receive, offset, Payload::cached(bytes));
                        bytes.len()
                    }
                }
            };
            if copied_len == 0 {
                break;
            }
            offset += copied_len;
        }
        let copied_len = offset - receive.transferred_bytes.replace(offset);
        self.state.sent.single_copy += u64::from(copied_len > 0);
        // The speed of a local copy is no reference while the ranks that share a CPU evict each other's data.
        if is_preferred && copied_len > 0 && (self.process.may_spin() || !self.state.shared_memory.has_several_targets)
        {
            let time = start_time.elapsed();
            let costs = &mut self.state.shared_memory.copy_costs;
            costs.record_single_copy(RemoteMemory::get_kernel_costs(), copied_len, start_time, time);
        }
    }

    /// Writes the next bytes of a matched send, and returns whether all are written. It uses single copy if the receiver
    /// has asked for that or is not consuming fragments.
    pub(super) fn write_matched(&mut self, send: Request, peer: Handle<Peer>) -> bool {
        let offset = send.transferred_bytes.get();
        if send.remote_address.get() >= PREFERS_SINGLE_COPY
            && let Some(is_complete) = self.write_to_receiver(send, peer)
        {
            return is_complete;
        }
        self.write_fragments(send, peer, Kind::Data, send.transfer_limit.get(), BYTES_PER_TURN)
            || send.transferred_bytes.get() == offset && self.write_to_receiver(send, peer) == Some(true)
    }

    /// The address for the CTS of `receive`, or zero if the sender has to write fragments.
    pub(in crate::channel) fn select_target_address(&self, receive: Request) -> u64 {
        // Only eager bytes may exceed the buffer, and a device receive's buffer is not final.
        let is_valid = receive.transfer_limit.get() <= receive.buffer_len() && !self.is_device_receive(receive);
        let flag = if self.is_background() { PREFERS_SINGLE_COPY } else { 0 };
        get_direct_target(receive).filter(|_| is_valid).map_or(0, |start| start.expose_provenance() as u64 | flag)
    }

    /// Copies the next bytes of a matched send to the receive's buffer, unless the receiver is waiting. Returns whether
    /// all are written.
    fn write_to_receiver(&mut self, send: Request, peer: Handle<Peer>) -> Option<bool> {
        let (offset, address) = (send.transferred_bytes.get(), send.remote_address.get() & !PREFERS_SINGLE_COPY);
        let (source, remaining_len) = (send.buffer().as_contiguous()?, send.transfer_limit.get() - offset);
        let len = remaining_len.min(self.process.settings().single_copy_chunk.0.max(1));
        // SAFETY: the CTS has accepted these bytes at `address`, and the
        // receive is incomplete until it is told of them.
        unsafe {
            (address != 0 && peer.check_activity(|activity| !activity.is_waiting())).then_some(())?;
            if self.open_memory(peer)?.copy(Direction::Write, address + offset as u64, source.add(offset), len) < len {
                send.remote_address.set(0);
                return None;
            }
        }
        send.transferred_bytes.set(offset + len);
        self.state.sent.single_copy_writes += u64::from(len == remaining_len);
        let written = Control::new(Kind::Written, 0, send.remote_id.get());
        self.send_control(peer, Control { range: [len as u64, 0], ..written });
        Some(len == remaining_len)
    }
}
