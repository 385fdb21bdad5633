//! Runs a blocking collective on the first path that supports it: the segment, a route across nodes, or its schedule.

use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::Result;

use crate::calls::run_to_completion;
use crate::communicator::CALL_ORDER_TAG;
use crate::link::CollectiveState;
use crate::{Algorithm, Collective, Communicator};

impl Communicator {
    /// Runs a blocking collective to completion.
    ///
    /// # Safety
    /// The buffers and reduction of `collective` are valid, and its ranks and blocks are valid for this communicator.
    #[inline(always)]
    pub unsafe fn run<C: Collective>(&self, collective: C) -> Result<()> {
        // SAFETY: the caller's guarantees are those of these calls.
        unsafe {
            match self.try_run_direct(&collective) {
                Some(result) => result,
                None if self.attempt_blocking(&collective) => Ok(()),
                None => self.run_after_attempt(collective),
            }
        }
    }

    /// Runs a collective whose ranks do not know each other's sizes, and which therefore has no path to select.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn try_run_direct<C: Collective>(&self, collective: &C) -> Option<Result<()>> {
        if collective.kind().has_uniform_size()
            || self.common_module().gpu().is_some()
            || collective.is_empty(self.group().size())
        {
            return None;
        }
        self.record_call_and_statistics(collective, CALL_ORDER_TAG, Algorithm::Direct);
        let run = |state: &CollectiveState| run_to_completion(collective.schedule(state.link(), Algorithm::Direct));
        // SAFETY: the caller guarantees that `collective` is valid. Without a GPU, all buffers are in host memory.
        Some(unsafe { self.run_blocking(CALL_ORDER_TAG, run) })
    }

    /// Like [`Self::run`], for a caller whose [`Self::attempt_blocking`] has returned false.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    pub unsafe fn run_after_attempt<C: Collective>(&self, collective: C) -> Result<()> {
        self.record_call(&collective, CALL_ORDER_TAG);
        self.prepare_segment(&collective)?;
        // SAFETY: the caller guarantees that `collective` is valid. Without a GPU, all buffers are in host memory.
        unsafe {
            match self.common_module().gpu().is_some() || self.may_have_device_messages(&collective) {
                true => self.run_in_any_memory(collective),
                false => self.run_with_host_buffers(&collective),
            }
        }
    }

    /// Like [`Self::run`], for a collective that the statistics must not attribute to the program.
    ///
    /// # Safety
    /// As for [`Self::run`].
    pub unsafe fn run_internal<C: Collective>(&self, collective: C) -> Result<()> {
        self.is_in_internal_call.store(true, Relaxed);
        // SAFETY: the caller's guarantees are those of this call.
        let result = unsafe { self.run(collective) };
        self.is_in_internal_call.store(false, Relaxed);
        result
    }

    /// # Safety
    /// The requirements of [`Self::run`] are met, and every buffer is in host memory.
    #[inline(always)]
    pub(crate) unsafe fn run_with_host_buffers<C: Collective>(&self, collective: &C) -> Result<()> {
        if collective.is_empty(self.group().size()) {
            return Ok(());
        }
        // SAFETY: the caller guarantees that `collective` is valid during this call, and in host memory.
        unsafe {
            let Some((segment, order)) = self.select_segment(collective) else {
                return self.run_without_segment(collective);
            };
            self.record_statistics(collective, Algorithm::Segment);
            self.run_blocking(CALL_ORDER_TAG, |state| self.run_on_segment(state, segment, collective, order))
        }
    }

    /// # Safety
    /// As for [`Self::run_with_host_buffers`].
    #[inline(never)]
    unsafe fn run_without_segment<C: Collective>(&self, collective: &C) -> Result<()> {
        // SAFETY: the caller's guarantees are those of these calls.
        unsafe {
            if self.may_have_route()
                && let Some(result) = self.try_run_across_nodes(collective)
            {
                return result;
            }
            self.run_schedule(collective)
        }
    }

    /// # Safety
    /// As for [`Self::run_with_host_buffers`].
    #[inline(never)]
    unsafe fn try_run_across_nodes<C: Collective>(&self, collective: &C) -> Option<Result<()>> {
        collective.as_ucc_call()?;
        if let Err(error) = self.prepare_ucc_teams() {
            return Some(Err(error));
        }
        let route = self.select_route(collective, None)?;
        // SAFETY: the caller guarantees that `collective` is valid until this returns.
        Some(unsafe { self.run_blocking(CALL_ORDER_TAG, |state| run_to_completion(route.run(state, collective))) })
    }

    /// # Safety
    /// As for [`Self::run_with_host_buffers`].
    #[inline(always)]
    pub(crate) unsafe fn run_schedule<C: Collective>(&self, collective: &C) -> Result<()> {
        let algorithm = self.select_algorithm(collective);
        self.record_statistics(collective, algorithm);
        // SAFETY: the caller guarantees the buffers.
        unsafe {
            self.run_blocking(CALL_ORDER_TAG, |state| run_to_completion(collective.schedule(state.link(), algorithm)))
        }
    }
}
