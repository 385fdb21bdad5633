//! Runs a collective across nodes, in any mode: through node leaders, in UCC, or else with its schedule.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::communicator::Hierarchy;
use crate::libucc::TeamLease;
use crate::link::{CollectiveState, LocalLink};
use crate::shared_link::SharedLink;
use crate::{Algorithm, Collective, Communicator, Sequence, leaders};

/// The paths that a call may take. They are fixed when it is made, so that all ranks agree on them.
pub(crate) struct Route<'c> {
    hierarchy: Option<&'c Hierarchy>,
    /// For the team of the leaders if there is a hierarchy, and otherwise for that of all ranks.
    lease: Option<TeamLease<'c>>,
}

impl Communicator {
    #[inline(always)]
    pub(crate) fn may_have_route(&self) -> bool {
        !self.route_state().is_disabled.load(Relaxed)
    }

    /// Returns `None` if only its schedule can run `collective`. A blocking call has no `sequence`.
    pub(crate) fn select_route(&self, collective: &impl Collective, sequence: Option<Sequence>) -> Option<Route<'_>> {
        let hierarchy = self.select_hierarchy(collective);
        let team = match hierarchy {
            Some(hierarchy) => hierarchy.get_leaders().and_then(|leaders| leaders.route_state().team.get()),
            None => self.route_state().team.get().filter(|_| self.should_use_team(collective)),
        };
        let lease = team.and_then(|team| team.lease(sequence));
        (hierarchy.is_some() || lease.is_some()).then_some(Route { hierarchy, lease })
    }
}

impl Route<'_> {
    /// Runs the collective for which the route was selected, and records its path. The first poll must be in call order.
    pub async fn run(&self, state: &CollectiveState<'_>, collective: &impl Collective) {
        self.wait_for_turn(state).await;
        self.run_in_turn(state, collective).await;
        self.end_turn();
    }

    /// The first poll must be in call order.
    pub async fn wait_for_turn(&self, state: &CollectiveState<'_>) {
        let turn = self.lease.as_ref().and_then(|lease| lease.turn);
        if let Some((counter, value)) = turn.filter(|(counter, value)| counter.load(Acquire) < *value) {
            state.link().watch_counter(state.link().rank(), counter, value).await;
        }
    }

    pub fn end_turn(&self) {
        self.lease.as_ref().and_then(|lease| lease.turn).inspect(|(counter, value)| counter.store(value + 1, Release));
    }

    pub async fn run_in_turn(&self, state: &CollectiveState<'_>, collective: &impl Collective) {
        let (communicator, lease) = (state.communicator, self.lease.as_ref());
        let call = collective.as_ucc_call().expect("only such calls have a route");
        let path = match (self.hierarchy, lease) {
            (Some(hierarchy), _) => match leaders::run(state, hierarchy, lease, call).await {
                true => Algorithm::LeadersUcc,
                false => Algorithm::Leaders,
            },
            // SAFETY: `CollectiveState::new` requires valid buffers, and the lease is for this communicator's team.
            (None, Some(lease)) if unsafe { call.try_run(state, communicator, lease) }.await => Algorithm::Ucc,
            (None, _) => {
                let algorithm = communicator.select_algorithm(collective);
                collective.schedule(state.link(), algorithm).await;
                algorithm
            }
        };
        communicator.record_statistics(collective, path);
    }
}
