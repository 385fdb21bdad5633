//! Collectives through an unmodified libucc, on the shared worker and endpoints.

mod movement;
mod reduction;
mod request;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::settings::Settings;
use tandem_common_ucx::{Buffer, Group, Result};
use ucc_sys::{UCC_COLL_TYPE_BARRIER, ucc_coll_args_t};

use self::reduction::UccReduction;
use self::request::UccRequest;
use crate::libucc::{Context, OutOfBand, Team, TeamLease};
use crate::link::CollectiveState;
use crate::operation::{Allgather, UccCall};
use crate::{Algorithm, Blocks, Collective, Communicator};

/// Above this rank count, UCC's alltoall has one message in flight at a time, which is efficient only for large blocks.
const MAX_PARALLEL_ALLTOALL_RANK_COUNT: usize = 32;

impl Communicator {
    /// Unless this communicator, which is the whole job, fits in shared memory, exchanges the ranks' nodes and creates the
    /// process's UCC context and this team. If UCC fails on any rank, all use the schedules. Only an invalid setting is an error.
    ///
    /// All ranks must call this before any other thread uses the common module, and must later call
    /// [`Coll::close`](crate::Coll::close).
    pub fn init_ucc(&self) -> Result<()> {
        let coll = self.coll();
        if coll.ucc.get().is_some() || !self.should_use_ucc() {
            return Ok(());
        }
        if !self.group().fits_in_shared_memory() && coll.job_layout.get().is_none() {
            self.gather_job_layout()?;
        }
        match Context::init(self) {
            Ok(context) => {
                coll.ucc.get_or_init(|| Arc::new(context));
                self.create_ucc_teams(true)
            }
            Err(cause) => {
                self.common_module().record_fallback(format!("collectives do not use UCC: {cause}"));
                Ok(())
            }
        }
    }

    fn should_use_ucc(&self) -> bool {
        let group = self.group();
        group.size() > 1
            && self.remote_group().is_none()
            && (!group.fits_in_shared_memory() || self.coll().overrides.forces_ucc_for_any())
    }

    /// Creates the teams of all ranks and of the node leaders.
    fn create_ucc_teams(&self, at_init: bool) -> Result<()> {
        if self.create_ucc_team(at_init)? {
            let leaders = self.get_hierarchy().and_then(|hierarchy| hierarchy.get_leaders());
            leaders.map(|leaders| leaders.create_ucc_team(at_init)).transpose()?;
        }
        Ok(())
    }

    fn create_ucc_team(&self, at_init: bool) -> Result<bool> {
        let team = Team::try_create(self, self.coll().ucc.get(), at_init)?;
        Ok(team.is_some_and(|team| self.route_state().team.set(team).is_ok()))
    }

    /// Counts a blocking collective that UCC implements, and creates the teams if that is due.
    pub(crate) fn prepare_ucc_teams(&self) -> Result<()> {
        let (state, common_module) = (self.route_state(), self.common_module());
        if !self.should_use_ucc() {
            state.is_disabled.store(true, Relaxed);
        } else if state.team.get().is_none()
            && state.call_count.add(1, common_module.threading()) == common_module.settings().coll_ucc_team_call.into()
        {
            self.create_ucc_teams(false)?;
        }
        Ok(())
    }

    /// Whether UCC is the selected path for `collective`, if the communicator has a team.
    pub(crate) fn should_use_team(&self, collective: &impl Collective) -> bool {
        let (overrides, kind, rank_count) = (&self.coll().overrides, collective.kind(), self.group().size());
        let is_faster = |call: UccCall| {
            let (settings, bytes) = (self.common_module().settings(), collective.size_in_bytes(rank_count));
            !self.group().fits_in_shared_memory()
                && !call.is_slower_than(settings, self.select_algorithm(collective), rank_count, bytes)
        };
        let call = collective.as_ucc_call().filter(|_| !collective.is_empty(rank_count));
        call.is_some_and(|call| overrides.forces_ucc(kind) || overrides.get(kind).is_none() && is_faster(call))
    }
}

impl OutOfBand for Communicator {
    fn group(&self) -> &Group {
        self.group()
    }

    fn rank(&self) -> usize {
        self.rank()
    }

    fn allgather_bytes(&self, local: &[u8], gathered: &mut [u8]) -> Result<()> {
        assert_eq!(gathered.len(), local.len() * self.group().size());
        let first = Buffer::contiguous(gathered.as_mut_ptr(), local.len());
        let allgather = Allgather {
            send: Some(Buffer::contiguous(local.as_ptr().cast_mut(), local.len())),
            receive: Blocks::Regular { first, stride: local.len() as isize },
        };
        // SAFETY: both slices are borrowed for the call, and `gathered` has a block for each rank.
        unsafe { self.run_for_setup(&allgather) }
    }
}

impl UccCall<'_> {
    /// Whether UCC is slower than `schedule`. Small blocks on many ranks need a logarithmic step count, but UCC's v
    /// variants take one step per rank. With two ranks both send the same messages, and UCC adds up to 10% to the
    /// latency of a small v variant or reduction.
    fn is_slower_than(self, settings: &Settings, schedule: Algorithm, rank_count: usize, bytes: usize) -> bool {
        let is_linear = match self {
            Self::Bcast(_) => false,
            _ if rank_count == 2 => return bytes <= settings.coll_ucc_latency_limit.0,
            Self::Barrier | Self::Reduce(..) | Self::Allreduce(_) => false,
            Self::Alltoall(_) if rank_count > MAX_PARALLEL_ALLTOALL_RANK_COUNT => {
                return bytes <= settings.coll_ucc_latency_limit.0;
            }
            Self::GatherScatter(_) | Self::Alltoall(_) => true,
            Self::Allgather(allgather) => !movement::is_dense(allgather, rank_count),
            // UCC's ring serializes its steps, so it is slower than a tree even at small rank counts.
            Self::ReduceScatter(_) => return schedule == Algorithm::Tree,
        };
        is_linear
            && rank_count > settings.coll_small_group as usize
            && matches!(schedule, Algorithm::Tree | Algorithm::Doubling)
    }

    /// Runs the collective and returns true, unless it is a reduction that UCC does not support or the user has disabled
    /// it in UCC. An earlier error of `state` is propagated to the peers.
    ///
    /// # Safety
    /// As for [`Communicator::run`]. `lease` is for the team of `communicator`, and the result is polled to completion.
    pub(crate) async unsafe fn try_run(
        self,
        state: &CollectiveState<'_>,
        communicator: &Communicator,
        lease: &TeamLease<'_>,
    ) -> bool {
        let request = UccRequest::new(state, communicator, lease);
        // SAFETY: the caller guarantees valid buffers for this team. `as_ucc_call` returns only regular blocks for a
        // gather, scatter or alltoall.
        unsafe {
            match self {
                Self::Barrier => {
                    request
                        .perform(ucc_coll_args_t { coll_type: UCC_COLL_TYPE_BARRIER, ..Default::default() }, || ())
                        .await;
                }
                Self::Bcast(bcast) => movement::bcast(&request, bcast).await,
                Self::GatherScatter(call) => movement::gather_scatter(&request, call).await,
                Self::Allgather(allgather) => movement::allgather(&request, allgather).await,
                Self::Alltoall(alltoall) => movement::alltoall(&request, alltoall).await,
                Self::Reduce(operands, root) => {
                    if let Some(reduction) = UccReduction::try_new(&request, operands) {
                        reduction.reduce(root).await;
                    }
                }
                Self::Allreduce(operands) => {
                    if let Some(reduction) = UccReduction::try_new(&request, operands) {
                        reduction.allreduce().await;
                    }
                }
                Self::ReduceScatter(call) => {
                    if let Some(reduction) = UccReduction::try_new(&request, &call.operands) {
                        reduction.reduce_scatter(call).await;
                    }
                }
            }
        }
        request.finish()
    }
}
