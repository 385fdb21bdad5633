//! The target's side: executes the commands of one origin in order, and writes the replies.

use tandem_common_ucx::abort::abort_process;
use tandem_common_ucx::{Buffer, Channel, Process, Retained, is_background_thread};
use tandem_datatype::Plan;

use crate::action::{Action, FindReduction};
use crate::control::{LockKind, Ticket};
use crate::memory::Memory;
use crate::protocol::{Command, CommandKind, LAYOUT_SLOT_COUNT, Reply, flags, take_bytes};
use crate::queues::{BATCHES_PER_TURN, Buffers, DEVICE_BATCH_BYTES, Inbox, Outbox, get_stream_len};

/// What the sessions of a window share.
pub(crate) struct Exposure {
    pub memory: Memory,
    pub find_reduction: FindReduction,
}

pub(crate) struct Session {
    pub inbox: Inbox,
    pub executor: Executor,
    /// Whether it is in the service's list of those to poll.
    pub is_busy: bool,
}

pub(crate) struct Executor {
    pub outbox: Outbox,
    /// By slot.
    layouts: Vec<Option<Retained>>,
    /// The lock that the origin holds or waits for.
    ticket: Option<Ticket>,
    /// A read that needs several batches of replies, and the number of its bytes that have been written to them.
    long_read: Option<(Action<'static>, Buffer, usize)>,
    /// The latest target that was checked, and the result. A dynamic window may need a pass over all its blocks.
    checked_target: Option<(Buffer, bool)>,
    needs_key: bool,
    pub is_streaming: bool,
}

impl Session {
    pub fn new(outbox: Outbox) -> Self {
        let (layouts, ticket, long_read, checked_target, needs_key, is_streaming) = Default::default();
        let executor = Executor { outbox, layouts, ticket, long_read, checked_target, needs_key, is_streaming };
        Self { inbox: Inbox::default(), executor, is_busy: false }
    }

    #[inline(always)]
    pub fn try_consume(
        &mut self,
        (process, buffers): (&Process, &mut Buffers),
        exposure: &mut Exposure,
        flags: i32,
        bytes: &[u8],
    ) -> bool {
        // The driver is not called from inside a transport.
        !exposure.memory.has_device_memory
            && self.inbox.try_consume(flags, bytes, |flags, bytes| {
                self.executor.execute_batch((process, buffers), exposure, flags, bytes)
            })
    }

    /// Executes the waiting batches and sends the replies, as far as possible. Returns the number of events.
    #[inline(always)]
    pub fn poll(&mut self, channel: &mut Channel, buffers: &mut Buffers, exposure: &mut Exposure) -> usize {
        let (Self { inbox, executor, is_busy }, process) = (self, channel.process());
        if exposure.memory.has_device_memory {
            executor.outbox.limit = executor.outbox.limit.max(DEVICE_BATCH_BYTES);
        }
        if !channel.may_contact(executor.outbox.peer) || exposure.memory.has_device_memory && is_background_thread() {
            return 0;
        }
        let (mut event_count, mut has_ended_read) = (0, false);
        while event_count < BATCHES_PER_TURN {
            if std::mem::take(&mut executor.needs_key)
                && let Some(key) = exposure.memory.get_packed_key(channel)
            {
                Reply::Key(key.len()).encode(executor.outbox.open(buffers));
                executor.outbox.open(buffers).extend(key);
            }
            let has_replies = !executor.outbox.is_empty();
            // The end of a long read shares its batch with the acknowledgment that follows it.
            let may_add_replies = std::mem::take(&mut has_ended_read) && !inbox.is_empty();
            if has_replies && !executor.outbox.is_backlogged() && !may_add_replies {
                executor.outbox.send(channel, buffers, flags::IS_REPLY);
            } else if executor.long_read.is_some() {
                if has_replies {
                    break;
                }
                executor.continue_long_read(channel, buffers, &exposure.memory);
                has_ended_read = executor.long_read.is_none();
            } else if inbox.is_empty()
                || !inbox
                    .advance(channel, |flags, bytes| executor.execute_batch((process, buffers), exposure, flags, bytes))
                    && (has_replies || executor.outbox.is_empty() && executor.long_read.is_none())
            {
                break;
            }
            event_count += 1;
        }
        *is_busy =
            !inbox.is_empty() || !executor.outbox.is_empty() || executor.needs_key || executor.long_read.is_some();
        event_count
    }
}

impl Executor {
    /// Stops at a lock that is not granted, or when the batch of replies is full.
    #[inline(never)]
    fn execute_batch(
        &mut self,
        (process, buffers): (&Process, &mut Buffers),
        exposure: &mut Exposure,
        flags: &mut i32,
        bytes: &mut &[u8],
    ) -> bool {
        let control = exposure.memory.control();
        if self.long_read.is_some() {
            return false;
        }
        self.is_streaming = *flags & flags::HAS_SUCCESSOR != 0;
        if *flags & (flags::LOCK_SHARED | flags::LOCK_EXCLUSIVE) != 0 {
            let kind = if *flags & flags::LOCK_SHARED != 0 { LockKind::Shared } else { LockKind::Exclusive };
            if !control.is_granted(*self.ticket.get_or_insert_with(|| control.request_lock(kind))) {
                return false;
            }
            *flags &= !(flags::LOCK_SHARED | flags::LOCK_EXCLUSIVE);
        }
        while !bytes.is_empty() {
            let mut remaining = *bytes;
            if !self.execute_command((process, buffers), exposure, &mut remaining) {
                self.is_streaming = true;
                return false;
            }
            *bytes = remaining;
            if self.long_read.is_some() {
                self.is_streaming = true;
                return false;
            }
        }
        // A batch of replies carries one acknowledgment.
        if *flags & self.outbox.flags & flags::ACK != 0 {
            return false;
        }
        if let Some(ticket) = self.ticket.take_if(|_| *flags & flags::UNLOCK != 0) {
            control.unlock(ticket.kind);
        }
        if *flags & flags::COMPLETE != 0 {
            control.record_completion();
        }
        self.needs_key |= *flags & flags::SEND_KEY != 0;
        self.outbox.flags |= *flags & flags::ACK;
        true
    }

    /// Executes the first command of `bytes`, and returns whether it is complete.
    #[inline(always)]
    fn execute_command(
        &mut self,
        (process, buffers): (&Process, &mut Buffers),
        exposure: &Exposure,
        bytes: &mut &[u8],
    ) -> bool {
        let command = Command::decode(bytes);
        let action = match command.kind {
            CommandKind::Put => Action::Put,
            CommandKind::Get => Action::Get,
            CommandKind::AtomicGet => Action::AtomicGet { element_size: command.code },
            CommandKind::Replace => Action::Replace { element_size: command.code },
            CommandKind::CompareAndSwap => Action::CompareAndSwap,
            CommandKind::Reduce => {
                let reduction = (exposure.find_reduction)(command.code).expect("the origin has checked the reduction");
                Action::Reduce { code: command.code, reduction }
            }
            CommandKind::DefineLayout => {
                self.define_layout(&command, take_bytes(bytes, command.len));
                return true;
            }
        };
        let operand = take_bytes(bytes, action.get_operand_len(command.len));
        let operand = Buffer::contiguous(operand.as_ptr().cast_mut(), operand.len());
        let Some(target) = self.find_target(&command, &exposure.memory) else {
            match command.has_result {
                true => Reply::Rejected.encode(self.outbox.open(buffers)),
                false => self.outbox.flags |= flags::REJECTED,
            }
            return true;
        };
        let (target, result_len) = (
            target.slice(command.offset..command.offset + command.len),
            if command.has_result { command.len } else { 0 },
        );
        if command.has_result {
            match action {
                _ if result_len + Reply::BYTES <= self.outbox.get_free_len() => {}
                _ if self.outbox.has_bytes() => return false,
                Action::Get => self.long_read = Some((Action::Get, target, 0)),
                Action::AtomicGet { element_size } => {
                    self.long_read = Some((Action::AtomicGet { element_size }, target, 0))
                }
                _ => {}
            }
            if self.long_read.is_some() {
                return true;
            }
            Reply::Data(result_len).encode(self.outbox.open(buffers));
        }
        // SAFETY: the window contains the target, and the action fills a result of its size.
        unsafe {
            self.outbox.append(
                result_len,
                #[inline(always)]
                |result| exposure.memory.run(process, action, [&operand, &target, result]),
            );
        }
        true
    }

    /// Writes the next batch of the long read, to an outbox that is empty.
    #[inline(never)]
    fn continue_long_read(&mut self, channel: &mut Channel, buffers: &mut Buffers, memory: &Memory) {
        let Some((action, target, start)) = self.long_read.take() else { return };
        let (remaining, process) = (target.slice(start..target.len()), channel.process());
        let source = (&memory.locate(&remaining), get_stream_len(start, remaining.len(), action.get_split_size()));
        let write_header = |bytes: &mut _, len| Reply::Data(len).encode(bytes);
        // SAFETY: the window contains the target, and the action fills a result of its size.
        let len = unsafe {
            let is_plain = matches!(action, Action::Get) && !memory.has_device_memory;
            let sent_len = is_plain
                .then(|| self.outbox.try_send_directly((channel, buffers), source, flags::IS_REPLY, write_header));
            sent_len.flatten().unwrap_or_else(|| {
                let max_len = self.outbox.limit - Reply::BYTES;
                let len = remaining.len().min(max_len - max_len % action.get_split_size());
                write_header(self.outbox.open(buffers), len);
                self.outbox.append(len, |result| {
                    memory.run(process, action, [&Buffer::EMPTY, &remaining.slice(0..len), result])
                });
                len
            })
        };
        self.long_read = (len < remaining.len()).then_some((action, target, start + len));
    }

    #[inline(never)]
    fn define_layout(&mut self, command: &Command, encoded_plan: &[u8]) {
        let plan = Plan::decode(encoded_plan).unwrap_or_else(|cause| {
            abort_process(format_args!("cannot compile the target datatype of a one-sided call: {cause}"))
        });
        self.layouts.resize_with(LAYOUT_SLOT_COUNT, || None);
        self.layouts[usize::from(command.layout_slot.unwrap_or_default())] = Some(Retained::from_plan(plan));
        self.checked_target = None;
    }

    /// The target of the command's whole operation, if the window contains all of it.
    #[inline(always)]
    fn find_target(&mut self, command: &Command, memory: &Memory) -> Option<Buffer> {
        let base = std::ptr::with_exposed_provenance_mut(command.address);
        let Some(slot) = command.layout_slot else {
            return Some(Buffer::contiguous(base, command.total_len)).filter(|target| memory.contains(target));
        };
        let layout = self.layouts[usize::from(slot)].as_ref().expect("the origin has defined the layout");
        let target = layout.buffer(base, command.total_len.div_ceil(layout.plan().size())).ok()?;
        let (target, is_start) = (target.slice(0..command.total_len), command.offset == 0);
        self.checked_target.take_if(|(checked, _)| is_start || *checked != target);
        self.checked_target.get_or_insert_with(|| (target, memory.contains(&target))).1.then_some(target)
    }
}
