//! Partitioned sends and receives (MPI 4.1, chapter 4).
//!
//! The two sides match once, through a description that the send transmits when it is created. After that, each send
//! partition is one message to its packed range of the receive buffer, so the two sides may have any partitions and types.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use tandem_common_ucx::list::Handle;
use tandem_common_ucx::{Buffer, CommonModule, Envelope, Error, HandlerId, Peer, Request, Result, Retained};

use crate::matching::get_matcher;
use crate::partitioned_state::{Description, PartitionedState};
use crate::transfer::{SendMode, start_receive_from, start_send_to};

/// A second matcher, since partitioned operations never match ordinary ones.
pub(crate) const HANDLER_ID: HandlerId = HandlerId::new(2);
/// Set in the source of a partition's envelope. That of a description is a rank.
const PARTITION_FLAG: u32 = 1 << 31;

/// Called with no lock held when all partitions are complete, with the number of bytes transferred or the first error.
pub type PartitionedCallback = unsafe fn(owner: *mut (), Result<usize>);

/// The arguments that a partitioned send and receive have in common.
pub struct PartitionedArguments {
    /// All partitions, which have equal sizes.
    pub buffer: Buffer,
    /// At most `i32::MAX`.
    pub partition_count: usize,
    pub tag: i32,
    pub on_complete: PartitionedCallback,
    pub owner: *mut (),
}

pub struct Partitioned {
    common_module: Arc<CommonModule>,
    peer: Handle<Peer>,
    arguments: PartitionedArguments,
    _layout: Option<Retained>,
    state: Arc<PartitionedState>,
    error: Mutex<Option<Error>>,
}

// SAFETY: the peer is used only with the channel locked, and the caller of `new` allows any thread the other pointers.
unsafe impl Send for Partitioned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Partitioned {}

/// The owner area of a request for one partition, or for the description.
struct Step {
    operation: Arc<Partitioned>,
    partition: Option<usize>,
    description: Description,
}

impl Partitioned {
    /// # Safety
    /// As for [`Communicator::create_partitioned`](crate::Communicator::create_partitioned).
    pub(crate) unsafe fn new(
        common_module: Arc<CommonModule>,
        (peer, envelope): (Handle<Peer>, Envelope),
        is_send: bool,
        arguments: PartitionedArguments,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let (_layout, partition_count) =
            (arguments.buffer.retain(common_module.threading()), arguments.partition_count);
        let state = Arc::new(PartitionedState::new(is_send, peer.name(), envelope));
        get_matcher(&mut common_module.channel()).stall.add_partitioned(&state);
        let this = Arc::new(Self { common_module, peer, arguments, _layout, state, error: Mutex::default() });
        let mut description = Description::default();
        if is_send {
            // No id makes a source of all ones, which is the wildcard.
            let id = (NEXT_ID.fetch_add(1, Relaxed) % (PARTITION_FLAG - 1)).into();
            description = Description { id, partition_count, partition_len: this.local_partition_len() };
            this.set_description(description);
        }
        // The receive stays posted even if the operation is freed, so that later operations match in the same order.
        this.start_step(None, description, |step| {
            (
                envelope,
                Buffer::contiguous(
                    step.wrapping_byte_add(std::mem::offset_of!(Step, description)).cast(),
                    size_of::<Description>(),
                ),
            )
        });
        this
    }

    fn local_partition_len(&self) -> usize {
        self.arguments.buffer.len() / self.arguments.partition_count.max(1)
    }

    fn set_description(&self, description: Description) {
        _ = self
            .state
            .description
            .set((description, (0..description.partition_count).map(|_| AtomicBool::new(false)).collect()));
    }

    /// Starts the transfer whose envelope and buffer `describe` returns for the address of its step.
    fn start_step(
        self: &Arc<Self>,
        partition: Option<usize>,
        description: Description,
        describe: impl FnOnce(*mut Step) -> (Envelope, Buffer),
    ) {
        let (common_module, request) = (&*self.common_module, self.common_module.get_request());
        let (envelope, buffer) = describe(request.owner_area());
        let (key, on_complete) = ((HANDLER_ID, envelope), Some(Self::on_step_complete as _));
        // SAFETY: the request is new. Its buffer is in its own step, or else the caller of `start` keeps it valid.
        unsafe {
            request.owner_area::<Step>().write(Step { operation: self.clone(), partition, description });
            let is_complete = match self.state.is_send {
                true => start_send_to(
                    common_module,
                    request,
                    (self.peer, key),
                    &buffer,
                    SendMode::Standard.to_options(true),
                    on_complete,
                ),
                false => start_receive_from(common_module, request, (Some(self.peer), key), &buffer, on_complete, true),
            };
            if is_complete {
                Self::on_step_complete(request);
            }
        }
    }

    fn start_partition(self: &Arc<Self>, description: Description, partition: usize) {
        let sender = if self.state.is_send { self.common_module.name() } else { self.peer.name() };
        let envelope =
            Envelope { context: sender.0, source: description.id as u32 | PARTITION_FLAG, tag: partition as i32 };
        // A receive buffer that is too short truncates the messages past its end.
        let (Range { start, end }, buffer) = (description.get_range(partition), self.arguments.buffer);
        self.start_step(Some(partition), description, |_| {
            (envelope, buffer.slice(start.min(buffer.len())..end.min(buffer.len())))
        });
    }

    /// # Safety
    /// `start_step` started `request`, which has completed.
    unsafe fn on_step_complete(request: Request) {
        // SAFETY: the owner area contains the step, and nothing else refers to the request.
        let (Step { operation: this, partition, description }, result) = unsafe {
            let (step, result) = (request.owner_area::<Step>().read(), request.result());
            step.operation.common_module.release_request(request);
            (step, result)
        };
        if let Err(error) = result {
            this.error.lock().unwrap().get_or_insert(this.restate_truncation(error, description));
        }
        match (partition, this.state.description.get()) {
            (Some(partition), Some((_, flags))) => {
                flags[partition].store(true, Release);
                this.count_completion();
            }
            (None, None) => {
                let mut awaits_description = this.state.awaits_description.lock().unwrap();
                this.set_description(description);
                if std::mem::take(&mut *awaits_description) {
                    drop(awaits_description);
                    this.start_partitions();
                }
            }
            _ => {}
        }
    }

    fn restate_truncation(
        &self,
        error: Error,
        Description { partition_count, partition_len, .. }: Description,
    ) -> Error {
        match error {
            Error::Truncated { .. } => Error::PartitionedTruncated {
                sent: partition_count * partition_len,
                capacity: self.arguments.buffer.len(),
            },
            error => error,
        }
    }

    fn count_completion(&self) {
        if self.state.pending_count.fetch_sub(1, AcqRel) == 1 {
            let len = self
                .state
                .description
                .get()
                .map_or(0, |(description, _)| description.partition_count * description.partition_len);
            let result = self.error.lock().unwrap().take().map_or(Ok(len), Err);
            // SAFETY: the caller of `new` allows this call, and no lock is held.
            unsafe { (self.arguments.on_complete)(self.arguments.owner, result) }
        }
    }

    /// Starts one transfer of all partitions. Its completion may be reported before this returns.
    ///
    /// # Safety
    /// The previous transfer has completed, and the buffer stays valid until this one has.
    pub unsafe fn start(self: &Arc<Self>) {
        self.state.start_count.store(self.state.start_count.load(Relaxed) + 1, Relaxed);
        let mut awaits_description = self.state.awaits_description.lock().unwrap();
        *awaits_description = self.state.description.get().is_none();
        if !*awaits_description {
            drop(awaits_description);
            self.start_partitions();
        }
    }

    fn start_partitions(self: &Arc<Self>) {
        // The owner may drop its reference as soon as the last partition completes.
        let this = self.clone();
        let (description, flags) = this.state.description.get().expect("the description has arrived");
        flags.iter().for_each(|flag| flag.store(false, Relaxed));
        this.state.pending_count.store(flags.len() + 1, Release);
        (0..flags.len())
            .filter(|_| !this.state.is_send)
            .for_each(|partition| this.start_partition(*description, partition));
        this.count_completion();
    }

    /// Sends a partition of a started send. Fails if it is out of range, or is ready already.
    pub fn mark_ready(self: &Arc<Self>, partition: usize) -> Result<(), String> {
        let (description, flags) =
            self.state.description.get().filter(|_| self.state.is_send).ok_or("the request is not a send")?;
        self.check_partition(partition)?;
        if self.state.pending_count.load(Acquire) == 0 || flags[partition].swap(true, AcqRel) {
            return Err(format!("partition {partition} is ready already, or the request is not started"));
        }
        self.clone().start_partition(*description, partition);
        Ok(())
    }

    /// Whether a partition of a started receive is complete. Does not drive progress.
    pub fn has_arrived(&self, partition: usize) -> Result<bool, String> {
        (!self.state.is_send).then_some(()).ok_or("the request is not a receive")?;
        self.check_partition(partition)?;
        let (Some((description, flags)), len) = (self.state.description.get(), self.local_partition_len()) else {
            return Ok(false);
        };
        // Empty partitions overlap as they would if the two buffers had one size.
        let (len, send_len) = match (len, description.partition_len) {
            (0, _) | (_, 0) => (flags.len(), self.arguments.partition_count),
            lens => lens,
        };
        let overlapping = partition * len / send_len..((partition + 1) * len).div_ceil(send_len);
        Ok(flags.iter().take(overlapping.end).skip(overlapping.start).all(|flag| flag.load(Acquire)))
    }

    fn check_partition(&self, partition: usize) -> Result<(), String> {
        let count = self.arguments.partition_count;
        (partition < count)
            .then_some(())
            .ok_or_else(|| format!("partition is {}; expected at least 0 and less than {count}", partition as isize))
    }
}
