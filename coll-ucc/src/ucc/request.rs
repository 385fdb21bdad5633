//! The execution of one collective on a UCC team.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_common_ucx::{Buffer, Channel, CommonModule, Error, is_background_thread};
use ucc_sys::*;

use crate::Communicator;
use crate::libucc::{Team, TeamLease, TeamMonitor, check_status};
use crate::link::CollectiveState;
use crate::matcher::CollectiveMatcher;

/// The number of polls between two checks that the team's members are reachable.
const POLLS_PER_CHECK: u32 = 1 << 12;
/// How long an abandoned collective may take to complete. UCP never completes a receive that has received part of a
/// message from a failed peer.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(2);
const WAIT_REPORT_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct UccRequest<'r> {
    team: &'r Team,
    state: &'r CollectiveState<'r>,
    pub monitor: &'r Arc<TeamMonitor>,
    pub common_module: &'r CommonModule,
    pub rank: usize,
    pub size: usize,
    /// Whether UCC has accepted the collective.
    started: Cell<bool>,
}

impl<'r> UccRequest<'r> {
    /// Takes the error of `state`, until [`Self::finish`].
    pub fn new(state: &'r CollectiveState<'r>, communicator: &'r Communicator, lease: &'r TeamLease<'r>) -> Self {
        let (TeamLease { team, monitor, .. }, error) = (lease, state.take_result().err());
        let mut call = monitor.state();
        (call.has_more_segments, call.follows_sender, call.sends_only_local_data, call.error) =
            (false, false, false, error);
        let (common_module, rank) = (state.common_module, communicator.rank());
        Self { team, state, monitor, common_module, rank, size: monitor.members.len(), started: Cell::new(false) }
    }

    /// Whether `buffer` is contiguous but must be staged, because the NIC cannot access it.
    pub fn is_unregistrable(&self, buffer: &Buffer) -> bool {
        /// A smaller message is eager, for which UCP needs no write access, and the check would slow it noticeably.
        const MIN_CHECKED_BYTES: usize = 4 << 10;
        let start = buffer.as_contiguous().filter(|_| buffer.len() >= MIN_CHECKED_BYTES);
        // The channel's lock serializes the calls into UCP.
        start.is_some_and(|start| {
            self.team.context().with_ucc(|_| !self.common_module.worker().can_register(start, buffer.len()))
        })
    }

    pub fn is_team_created_at_init(&self) -> bool {
        self.team.at_init
    }

    pub fn has_consistent_float_allreduce(&self) -> bool {
        self.team.context().settings.has_consistent_float_allreduce
    }

    pub fn has_started(&self) -> bool {
        self.started.get()
    }

    /// Whether UCC has accepted the collective and no error has occurred.
    pub fn is_ok(&self) -> bool {
        self.has_started() && self.monitor.state().error.is_none()
    }

    /// Records any error in the collective's state, and returns whether UCC has accepted the collective.
    pub fn finish(self) -> bool {
        let error = self.monitor.state().error.take();
        error.into_iter().for_each(|error| self.state.record_error(error));
        self.has_started()
    }

    /// Runs one UCC collective to completion, and calls `overlap_work` after posting it. The monitor records any error.
    ///
    /// # Safety
    /// `arguments` describe valid memory, and their root and counts match the team.
    pub async unsafe fn perform(&self, mut arguments: ucc_coll_args_t, overlap_work: impl FnOnce()) {
        let (context, monitor) = (self.team.context(), Some(self.monitor));
        if context.is_closed() || self.monitor.state().abandoned {
            self.started.set(true);
            return self.monitor.fail(self.get_failure_cause(&self.common_module.channel()));
        }
        arguments.mask |= u64::from(UCC_COLL_ARGS_FIELD_FLAGS);
        arguments.flags |= u64::from(UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
        if let Some(tag) = self.monitor.user_tag {
            (arguments.mask, arguments.tag) = (arguments.mask | u64::from(UCC_COLL_ARGS_FIELD_TAG), tag);
        }
        let mut request = ptr::null_mut();
        // SAFETY: the caller guarantees `arguments`, and `request` is valid until it is finalized.
        unsafe {
            let mut status = context.with_ucc_for_team(&mut self.common_module.channel(), monitor, |api| {
                match api.ucc_collective_init(&mut arguments, &mut request, self.team.raw) {
                    UCC_OK => {
                        Some(api.ucc_collective_post(request)).filter(|&status| status < 0).unwrap_or((*request).status)
                    }
                    error_status => {
                        request = ptr::null_mut();
                        error_status
                    }
                }
            });
            if request.is_null() && status == UCC_ERR_NOT_SUPPORTED && !self.has_started() {
                return;
            }
            self.started.set(true);
            overlap_work();
            let is_pending = status > UCC_OK;
            let (mut poll_count, mut abandoned_at, mut reported_at) = (0u32, None, None);
            let poll = |channel: &mut Channel| {
                poll_count = poll_count.wrapping_add(1);
                // Failures and stalls wait for the rank, as they do in a schedule.
                if poll_count.is_multiple_of(POLLS_PER_CHECK) && !is_background_thread() {
                    if self.abandon_if_failed(channel)
                        && abandoned_at.get_or_insert_with(Instant::now).elapsed() > ABANDON_TIMEOUT
                    {
                        status = UCC_ERR_TIMED_OUT;
                    }
                    self.monitor.state().error.iter().for_each(|error| self.common_module.runtime().log_error(error));
                    if status > UCC_OK && reported_at.get_or_insert_with(Instant::now).elapsed() > WAIT_REPORT_INTERVAL
                    {
                        reported_at = Some(Instant::now());
                        self.report_wait(channel);
                    }
                }
                if status > UCC_OK {
                    status = context.with_ucc_for_team(channel, monitor, |api| {
                        api.ucc_context_progress(context.raw);
                        (*request).status
                    });
                }
                status <= UCC_OK
            };
            if is_pending {
                self.state.link().wait_for_network(poll).await;
            }
            let channel = &mut self.common_module.channel();
            if let Err(error) = check_status(context.api, "a UCC collective", status) {
                // Sends may still be in flight and point to the request, so it is leaked.
                channel.poll_once(false);
                let error = self.find_unreachable_member(channel).unwrap_or(error);
                return self.abandon(channel, error);
            }
            // UCC may report success for an algorithm that it aborted while receives are still posted.
            if !self.abandon_if_failed(channel) {
                context.with_ucc_for_team(channel, monitor, |api| api.ucc_collective_finalize(request));
            }
        }
    }

    /// Reports the pending receives to stall detection, which cannot see UCC's transfers.
    fn report_wait(&self, channel: &mut Channel) {
        let (names, context) = (&self.team.context().shared.names, self.state.communicator.context());
        let pending_senders = self.monitor.list_pending_senders();
        let peers = pending_senders.iter().map(|&member| names[member as usize]);
        let peers = peers.chain(pending_senders.is_empty().then(|| self.common_module.name()));
        CollectiveMatcher::with_stalls(channel, |stalls, channel| {
            peers.for_each(|peer| stalls.record_wait(channel, context, self.state.tag, peer))
        });
    }

    fn abandon_if_failed(&self, channel: &mut Channel) -> bool {
        let abandoned = self.monitor.state().abandoned;
        let has_failed = abandoned || self.find_unreachable_member(channel).is_some();
        if has_failed {
            // This finds the peer that has made a send fail.
            channel.poll_once(false);
            let error = self.get_failure_cause(channel);
            self.abandon(channel, error);
        }
        has_failed
    }

    fn get_failure_cause(&self, channel: &Channel) -> Error {
        self.find_unreachable_member(channel)
            .unwrap_or(Error::Unsupported("this communicator's UCC team has failed".into()))
    }

    fn find_unreachable_member(&self, channel: &Channel) -> Option<Error> {
        let names = &self.team.context().shared.names;
        channel.find_failure(self.monitor.members.iter().map(|&member| names[member as usize]))
    }

    fn abandon(&self, channel: &mut Channel, error: Error) {
        // SAFETY: the channel is locked.
        self.team
            .context()
            .with_ucc_for_team(channel, None, |_| unsafe { self.monitor.abandon(self.common_module, error) });
    }
}

/// `UCC_PREDEFINED_DT`, a macro that the bindings lack.
pub(super) const fn make_predefined_datatype(id: u64) -> ucc_datatype_t {
    id << 3
}

pub(super) fn make_buffer_info(start: *mut u8, count: usize, datatype: ucc_datatype_t) -> ucc_coll_buffer_info_t {
    ucc_coll_buffer_info_t { buffer: start.cast(), count: count as u64, datatype, mem_type: UCC_MEMORY_TYPE_HOST }
}

pub(super) fn get_in_place_flag(condition: bool) -> u64 {
    if condition { UCC_COLL_ARGS_FLAG_IN_PLACE.into() } else { 0 }
}
