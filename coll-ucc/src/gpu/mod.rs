//! Collectives in a process that has a GPU.
//!
//! Each rank decides alone how its device buffers take part. Large blocks of a collective that only moves data are
//! sent as device messages, for which all ranks run the schedule. Otherwise
//! staging buffers in host memory replace the device buffers, so reductions and UCC see only host memory.

mod link;
mod stage;

use tandem_common_ucx::Result;
use tandem_common_ucx::gpu::{Gpu, Staging};

pub(crate) use self::link::DeviceTransfers;
use crate::calls::run_to_completion;
use crate::communicator::{CALL_ORDER_TAG, SETUP_TAG};
use crate::schedule::barrier;
use crate::{Collective, Communicator, Kind};

impl Communicator {
    /// Runs a blocking collective whose buffers may be in any memory, on this rank or another.
    ///
    /// # Safety
    /// Its buffers and reduction are valid, and its ranks and blocks are valid for this communicator.
    #[inline(never)]
    pub(crate) unsafe fn run_in_any_memory<C: Collective>(&self, mut collective: C) -> Result<()> {
        let needs_schedule =
            self.may_have_device_messages(&collective) && self.has_device_buffer_on_any_rank(&collective)?;
        // SAFETY: the caller guarantees the collective, and it is passed only after its device buffers are replaced.
        let run_on_host = |collective: &C| unsafe {
            if needs_schedule { self.run_schedule(collective) } else { self.run_with_host_buffers(collective) }
        };
        let Some(gpu) = self.common_module().gpu() else { return run_on_host(&collective) };
        let mut staging = Staging::new(gpu);
        let sends_device_messages = C::SUPPORTS_DEVICE_MESSAGES
            && (needs_schedule || collective.as_ucc_call().is_none() || self.never_uses_ucc())
            && self.register_for_device_messages(gpu, &collective, &mut staging);
        if !sends_device_messages {
            collective.stage(&mut staging, self);
        }
        // SAFETY: the caller guarantees that the collective is valid. The schedule gets device buffers only with the
        // device link, and each step of the staging is polled to completion.
        unsafe {
            if staging.is_empty() && self.start_order.is_idle() {
                return run_on_host(&collective);
            }
            self.wait_until_ready(&mut staging);
            if C::SUPPORTS_DEVICE_MESSAGES && sends_device_messages {
                let algorithm = self.select_algorithm(&collective);
                self.record_statistics(&collective, algorithm);
                return self.run_blocking(CALL_ORDER_TAG, |state| {
                    run_to_completion(collective.schedule(&DeviceTransfers::new(gpu, self, state, true), algorithm));
                });
            }
            run_on_host(&collective)?;
            self.wait_for(&mut || staging.poll_store());
        }
        Ok(())
    }

    /// One small reduction, which lets a large call on host buffers keep its faster paths.
    fn has_device_buffer_on_any_rank(&self, collective: &impl Collective) -> Result<bool> {
        let mut has_device_buffer = false;
        if let Some(gpu) = self.common_module().gpu() {
            collective.for_each_buffer(|buffer| has_device_buffer = has_device_buffer || gpu.is_device_buffer(buffer));
        }
        // SAFETY: the schedule has no buffers but its own.
        unsafe {
            self.run_blocking(SETUP_TAG, |state| {
                run_to_completion(barrier::is_true_on_any_rank(state.link(), has_device_buffer))
            })
        }
    }

    fn never_uses_ucc(&self) -> bool {
        self.group().fits_in_shared_memory() && !self.coll().overrides.forces_ucc_for_any()
    }

    /// If `collective` has a device buffer whose messages would be too large to be eager, registers its buffers with
    /// `staging` and returns true. Smaller blocks are faster if they are staged together.
    pub(crate) fn register_for_device_messages<C: Collective>(
        &self,
        gpu: &Gpu,
        collective: &C,
        staging: &mut Staging,
    ) -> bool {
        let size = self.group().size();
        // A large broadcast is split among the other ranks.
        let max_eager_len = self.common_module().settings().device_eager_limit.0
            * if collective.kind() == Kind::Bcast { size - 1 } else { 1 };
        let mut is_large = false;
        collective.for_each_buffer(|buffer| {
            is_large = is_large || buffer.len() > max_eager_len && gpu.is_device_buffer(buffer)
        });
        if is_large {
            collective.for_each_buffer(|buffer| _ = staging.register(buffer));
        }
        is_large
    }

    /// Waits for the selected stream, for the copies into the staging buffers, and for earlier collectives to start.
    ///
    /// # Safety
    /// The buffers in `staging` are valid.
    unsafe fn wait_until_ready(&self, staging: &mut Staging) {
        let ticket = self.start_order.issue_ticket();
        staging.begin();
        // SAFETY: the caller guarantees the buffers, and the step is polled to completion.
        self.wait_for(&mut || unsafe { staging.poll_load() } && self.start_order.is_next(ticket));
        self.start_order.mark_started();
    }

    /// Takes a trait object so that the wait loop is compiled only once.
    fn wait_for(&self, condition: &mut dyn FnMut() -> bool) {
        self.common_module().wait_until(condition);
    }
}
