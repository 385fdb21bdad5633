//! Lets a nonblocking or persistent call of long blocks take its usual path in a job with a GPU, if its ranks find that
//! none of them sends device messages.

use std::pin::Pin;

use crate::communicator::LaneLease;
use crate::link::{CollectiveState, LocalLink};
use crate::route::Route;
use crate::schedule::barrier::is_true_on_any_rank;
use crate::schedule::shared::Rounds;
use crate::{Algorithm, Collective, Communicator, Sequence};

/// Every rank reserves the path when it makes the call, since the ranks agree on its use only later.
pub(super) enum HostPath<'c> {
    Lane(LaneLease<'c>, Algorithm),
    Route(Route<'c>),
    Schedule,
}

impl<'c> HostPath<'c> {
    pub fn select(communicator: &'c Communicator, collective: &impl Collective, sequence: Sequence) -> Self {
        match communicator.lease_lane(collective, sequence) {
            Some((lease, order)) => Self::Lane(lease, order),
            None => communicator.select_route(collective, Some(sequence)).map_or(Self::Schedule, Self::Route),
        }
    }

    /// Runs `collective` on this path, or else its `schedule`, and records which. The first poll must be in call order.
    pub async fn run(
        &self,
        state: &CollectiveState<'_>,
        collective: &impl Collective,
        sends_device_messages: bool,
        schedule: Pin<&mut dyn Future<Output = ()>>,
    ) {
        let (communicator, link) = (state.communicator, state.link());
        let run_schedule = async {
            schedule.await;
            communicator.record_statistics(collective, communicator.select_algorithm(collective));
        };
        let needs_schedule = is_true_on_any_rank(link, sends_device_messages);
        match self {
            Self::Schedule => run_schedule.await,
            Self::Route(route) => {
                route.wait_for_turn(state).await;
                if needs_schedule.await {
                    run_schedule.await
                } else {
                    route.run_in_turn(state, collective).await
                }
                route.end_turn();
            }
            Self::Lane(lease, order) => {
                let steps = async |rounds| {
                    if needs_schedule.await {
                        return run_schedule.await;
                    }
                    collective.run_rounds(rounds, *order).await;
                    communicator.record_statistics(collective, Algorithm::Segment);
                };
                // SAFETY: the lane is the communicator's, so it has a part for each rank.
                unsafe { Rounds::run(link, lease.lane(), collective.size_in_bytes(link.size()), steps) }.await;
            }
        }
    }
}
