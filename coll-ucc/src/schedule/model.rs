//! Simulates the schedules of many ranks in one thread. It counts steps and bytes, and transfers no data.
//!
//! In one step a rank can send one message and receive one. A send completes only after its receive has started, as in
//! the rendezvous protocol, so a schedule that relies on buffering deadlocks.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tandem_common_ucx::Buffer;

use crate::link::{Link, LocalLink, Temporary, Transfer};

/// The maximum cost over all ranks.
#[derive(Debug)]
pub struct Cost {
    /// The number of steps on the critical path.
    pub steps: usize,
    /// The larger of the bytes sent and the bytes received.
    pub bytes: usize,
}

#[derive(Default)]
struct RankState {
    current_step: Cell<usize>,
    last_send_step: Cell<usize>,
    receive_steps: RefCell<BTreeSet<usize>>,
    bytes_sent: Cell<usize>,
    bytes_received: Cell<usize>,
}

struct Message {
    len: usize,
    started_by_sender: bool,
    arrival_step: Cell<usize>,
    matched: Cell<bool>,
}

/// Keyed by source and destination rank.
type UnmatchedMessages = BTreeMap<(usize, usize), VecDeque<Rc<Message>>>;

pub struct Simulation {
    ranks: Vec<RankState>,
    has_dedicated_cores: bool,
    /// The steps between the one in which a message is sent and the earliest in which it is received.
    read_delay: usize,
    unmatched: RefCell<UnmatchedMessages>,
    runnable: RefCell<Vec<usize>>,
}

impl Simulation {
    /// Panics on a deadlock, a size mismatch or an unmatched transfer.
    pub fn run(size: usize, has_dedicated_cores: bool, schedule: impl AsyncFn(ModelLink)) -> Cost {
        Self::run_with_read_delay(size, has_dedicated_cores, 0, schedule)
    }

    /// Counts cache-line transfers instead: one for the sender to write a message, and one for the receiver to read it.
    pub fn count_line_transfers(size: usize, schedule: impl AsyncFn(ModelLink)) -> usize {
        Self::run_with_read_delay(size, true, 1, schedule).steps
    }

    fn run_with_read_delay(
        size: usize,
        has_dedicated_cores: bool,
        read_delay: usize,
        schedule: impl AsyncFn(ModelLink),
    ) -> Cost {
        let simulation = Self {
            read_delay,
            ranks: (0..size).map(|_| RankState::default()).collect(),
            has_dedicated_cores,
            unmatched: RefCell::default(),
            runnable: RefCell::new((0..size).collect()),
        };
        let mut running: Vec<_> =
            (0..size).map(|rank| Some(Box::pin(schedule(ModelLink { simulation: &simulation, rank })))).collect();
        while let Some(rank) = { simulation.runnable.borrow_mut().pop() } {
            running[rank].take_if(|future| future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready());
        }
        assert!(running.iter().all(Option::is_none), "the schedule deadlocks with {size} ranks");
        assert!(simulation.unmatched.borrow().is_empty(), "a transfer is unmatched with {size} ranks");
        let get_max = |get_value: fn(&RankState) -> usize| simulation.ranks.iter().map(get_value).max().unwrap();
        Cost {
            steps: get_max(|rank| rank.current_step.get()),
            bytes: get_max(|rank| rank.bytes_sent.get().max(rank.bytes_received.get())),
        }
    }

    fn match_message(&self, from: usize, to: usize, len: usize, is_send: bool) -> Rc<Message> {
        let mut unmatched = self.unmatched.borrow_mut();
        let queue = unmatched.entry((from, to)).or_default();
        if queue.front().is_none_or(|first| first.started_by_sender == is_send) {
            let message =
                Message { len, started_by_sender: is_send, arrival_step: Cell::new(0), matched: Cell::new(false) };
            queue.push_back(Rc::new(message));
            return queue[queue.len() - 1].clone();
        }
        let message = queue.pop_front().unwrap();
        if queue.is_empty() {
            unmatched.remove(&(from, to));
        }
        assert_eq!(message.len, len, "size mismatch in a message from rank {from} to rank {to}");
        message.matched.set(true);
        self.runnable.borrow_mut().push(if is_send { to } else { from });
        message
    }
}

#[derive(Clone, Copy)]
pub struct ModelLink<'w> {
    simulation: &'w Simulation,
    rank: usize,
}

impl<'w> LocalLink for ModelLink<'w> {
    type Temporary = ModelBuffer;
    /// The size of an element.
    type Reduction = usize;

    fn rank(self) -> usize {
        self.rank
    }

    fn size(self) -> usize {
        self.simulation.ranks.len()
    }

    fn has_dedicated_cores(self) -> bool {
        self.simulation.has_dedicated_cores
    }

    fn reduce(self, _: &usize, _: &Buffer, _: &Buffer, _: &Buffer) {}

    fn element_size(size: &usize) -> usize {
        *size
    }

    fn copy(self, source: &Buffer, destination: &Buffer) {
        assert_eq!(source.len(), destination.len());
    }

    fn allocate_temporary(self, bytes: usize) -> Self::Temporary {
        ModelBuffer::new(bytes)
    }
}

impl<'w> Link for ModelLink<'w> {
    type Transfer = ModelTransfer<'w>;

    fn remote(self) -> Self {
        self
    }

    fn send(self, to: usize, buffer: &Buffer) -> Self::Transfer {
        let (local, message) =
            (&self.simulation.ranks[self.rank], self.simulation.match_message(self.rank, to, buffer.len(), true));
        local.bytes_sent.update(|bytes| bytes + buffer.len());
        local.last_send_step.update(|last| last.max(local.current_step.get()) + 1);
        message.arrival_step.set(local.last_send_step.get() + self.simulation.read_delay);
        ModelTransfer { message: Some(message), receiver: None }
    }

    fn receive(self, from: usize, buffer: &Buffer) -> Self::Transfer {
        let local = &self.simulation.ranks[self.rank];
        local.bytes_received.update(|bytes| bytes + buffer.len());
        ModelTransfer {
            message: Some(self.simulation.match_message(from, self.rank, buffer.len(), false)),
            receiver: Some(local),
        }
    }

    fn try_receive_reduced(
        self,
        from: usize,
        _: &usize,
        _: &Buffer,
        result: &Buffer,
        _: bool,
    ) -> Option<Self::Transfer> {
        Some(self.receive(from, result))
    }
}

/// A real allocation, because a `Batch` stores its transfers in a temporary buffer. Payload pages are never accessed.
pub struct ModelBuffer {
    words: *mut [MaybeUninit<u128>],
    bytes: usize,
}

impl ModelBuffer {
    pub fn new(bytes: usize) -> Self {
        Self { words: Box::into_raw(Box::new_uninit_slice(bytes.div_ceil(16))), bytes }
    }
}

impl Temporary for ModelBuffer {
    fn buffer(&self) -> Buffer {
        Buffer::contiguous(self.words.cast(), self.bytes)
    }
}

impl Drop for ModelBuffer {
    fn drop(&mut self) {
        // SAFETY: `new` obtained `words` from `Box::into_raw`, and it is freed only here.
        drop(unsafe { Box::from_raw(self.words) });
    }
}

#[derive(Default)]
pub struct ModelTransfer<'w> {
    message: Option<Rc<Message>>,
    receiver: Option<&'w RankState>,
}

impl Transfer for ModelTransfer<'_> {
    fn is_done(&self) -> bool {
        self.message.as_ref().is_none_or(|message| message.matched.get())
    }
}

impl Future for ModelTransfer<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        if !self.is_done() {
            return Poll::Pending;
        }
        if let (Some(message), Some(local)) = (self.message.take(), self.receiver) {
            let step = (message.arrival_step.get()..).find(|&step| local.receive_steps.borrow_mut().insert(step));
            local.current_step.update(|current_step| current_step.max(step.unwrap()));
        }
        Poll::Ready(())
    }
}
