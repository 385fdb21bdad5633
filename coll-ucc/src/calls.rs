//! What every path does for a call: assigns its tag, selects its algorithm, and records it.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use tandem_common_ucx::{Channel, Counter, Result, Threading};

use crate::communicator::{CALL_ORDER_TAG, FIRST_INDEPENDENT_TAG, SETUP_TAG};
use crate::link::CollectiveState;
use crate::matcher::CollectiveMatcher;
use crate::selection::CollectiveParams;
use crate::stall::Call;
use crate::{Algorithm, Collective, Communicator, Sequence};

/// Tags start just before their wraparound, so that every job exercises it, not only one that runs for days.
const INITIAL_TAG_OFFSET: u64 = Call::MAX_TAG as u64 - 5;

impl Communicator {
    #[inline(always)]
    pub(crate) fn get_params<C: Collective>(&self, collective: &C, shared_memory: bool) -> CollectiveParams<'_> {
        let reduction = collective.reduction();
        CollectiveParams {
            settings: self.common_module().settings(),
            rank_count: self.group().size(),
            bytes: collective.size_in_bytes(self.group().size()),
            shared_memory,
            oversubscribed: self.group().is_oversubscribed(),
            commutative: reduction.is_none_or(|reduction| reduction.commutative),
            scalar: reduction.and_then(|reduction| Some(reduction.builtin?.scalar)),
        }
    }

    #[inline(always)]
    pub(crate) fn select_algorithm<C: Collective>(&self, collective: &C) -> Algorithm {
        let params = self.get_params(collective, self.group().fits_in_shared_memory());
        collective.kind().select_algorithm(&params, self.coll().overrides.get(collective.kind()))
    }

    /// Whether some rank might send the blocks of `collective` as device messages, which only its schedule can receive.
    /// The result is equal on all ranks. It is false while the communicator has no other path.
    #[inline(always)]
    pub(crate) fn may_have_device_messages<C: Collective>(&self, collective: &C) -> bool {
        C::SUPPORTS_DEVICE_MESSAGES
            && collective.as_ucc_call().is_some()
            && collective.get_max_block_len() > self.device_eager_limit.load(Relaxed)
    }

    /// The largest block that this rank never sends as a device message.
    pub(crate) fn get_local_device_limit(&self) -> usize {
        let common_module = self.common_module();
        if common_module.gpu().is_some() { common_module.settings().device_eager_limit.0 } else { isize::MAX as usize }
    }

    /// Runs the schedule of a collective that sets up a path, without counting it.
    ///
    /// # Safety
    /// As for [`Self::run`], with buffers in host memory.
    #[inline(never)]
    pub(crate) unsafe fn run_for_setup(&self, collective: &impl Collective) -> Result<()> {
        let algorithm = self.select_algorithm(collective);
        // SAFETY: the caller guarantees the buffers.
        unsafe { self.run_blocking(SETUP_TAG, |state| run_to_completion(collective.schedule(state.link(), algorithm))) }
    }

    /// Calls `run` with the state of a blocking collective, and returns the first error that it has recorded.
    ///
    /// # Safety
    /// Every buffer and reduction that `run` passes to a link of the state is valid.
    #[inline(always)]
    pub(crate) unsafe fn run_blocking<T>(&self, tag: i32, run: impl FnOnce(&CollectiveState) -> T) -> Result<T> {
        // SAFETY: the caller guarantees the buffers, and a blocking schedule completes before `run` returns.
        let state = unsafe { CollectiveState::new(self, tag, true) };
        let output = run(&state);
        state.take_result().map(|()| output)
    }

    #[inline(always)]
    pub(crate) fn record_statistics<C: Collective>(&self, collective: &C, algorithm: Algorithm) {
        self.count_call(collective, algorithm, &self.common_module().channel());
    }

    #[inline(always)]
    pub(crate) fn record_call_and_statistics<C: Collective>(&self, collective: &C, tag: i32, algorithm: Algorithm) {
        let (call, mut channel) = (self.describe_call(collective, tag), self.common_module().channel());
        CollectiveMatcher::get(&mut channel).record_call(call);
        self.count_call(collective, algorithm, &channel);
    }

    #[inline(always)]
    fn count_call<C: Collective>(&self, collective: &C, algorithm: Algorithm, channel: &Channel) {
        let bytes = collective.size_in_bytes(self.group().size());
        if !self.is_in_internal_call.load(Relaxed) {
            self.coll().statistics.record(collective.kind(), algorithm, bytes, channel);
        }
    }

    /// Records the call's kind, root and size, so that a mismatch between ranks is detected if it stalls.
    #[inline(always)]
    pub(crate) fn record_call<C: Collective>(&self, collective: &C, tag: i32) {
        let call = self.describe_call(collective, tag);
        CollectiveMatcher::get(&mut self.common_module().channel()).record_call(call);
    }

    /// Also numbers a blocking call.
    #[inline(always)]
    fn describe_call<C: Collective>(&self, collective: &C, tag: i32) -> Call {
        let root = collective.as_ucc_call().map_or(0, |call| call.root() as u32);
        let mut call = Call { context: self.context(), tag, number: tag as u32, kind: 0, root, bytes: 0 };
        if tag < FIRST_INDEPENDENT_TAG
            && collective.kind().has_uniform_size()
            && !collective.is_empty(self.group().size())
        {
            (call.kind, call.bytes) = (collective.kind() as u8 + 1, collective.size_in_bytes(self.group().size()));
            if tag == CALL_ORDER_TAG {
                // Blocking calls on a communicator are serialized. Their numbers lie above the nonblocking tags and
                // below the persistent tags, as `u32`.
                let count = self.blocking_call_count.add(1, Threading::Serialized) as u32;
                call.number = (Call::MAX_TAG as u32 + 1) + count % (1 << 31);
            }
        }
        call
    }

    /// Returns the tag for `collective` without consuming it. Nonblocking tags are positive and persistent tags are
    /// negative, so they cannot collide when a counter wraps around.
    #[inline(always)]
    pub(crate) fn peek_next_tag<C: Collective>(&self, collective: &C, sequence: Sequence) -> i32 {
        let get_tag =
            |call_count: &Counter| 1 + ((INITIAL_TAG_OFFSET + call_count.get()) % Call::MAX_TAG as u64) as i32;
        match sequence {
            Sequence::Independent(number) => FIRST_INDEPENDENT_TAG + (number % (1 << 29)) as i32,
            _ if collective.is_empty(self.group().size()) => CALL_ORDER_TAG,
            Sequence::Persistent => -get_tag(&self.persistent_call_count),
            Sequence::Nonblocking if collective.starts_in_one_step() => CALL_ORDER_TAG,
            Sequence::Nonblocking => get_tag(&self.nonblocking_call_count),
        }
    }

    /// Consumes `tag`, which [`Self::peek_next_tag`] returned. Only one thread at a time starts a communicator's
    /// collectives.
    #[inline]
    pub(crate) fn advance_tag(&self, tag: i32) {
        if tag != CALL_ORDER_TAG && tag < FIRST_INDEPENDENT_TAG {
            let call_count = if tag < 0 { &self.persistent_call_count } else { &self.nonblocking_call_count };
            call_count.add(1, Threading::Serialized);
        }
    }
}

/// Runs a `schedule` whose state is blocking, so that a single poll completes it.
#[inline(always)]
pub(crate) fn run_to_completion<T>(schedule: impl Future<Output = T>) -> T {
    match pin!(schedule).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking schedule returned `Poll::Pending`"),
    }
}
