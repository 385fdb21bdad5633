//! A communicator's UCC team.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::{Error, Result};
use ucc_sys::*;

use super::bootstrap::{Bootstrap, STEP_CREATED, STEP_FAILED};
use super::context::TEAM_ID_COUNT;
use super::library::check_status;
use super::monitor::TeamMonitor;
use super::tags::{Tags, Turn};
use super::{Context, OutOfBand};
use crate::Sequence;

pub(crate) struct Team {
    context: Arc<Context>,
    pub raw: ucc_team_h,
    pub monitor: Arc<TeamMonitor>,
    /// Whether the team was created at initialization, before the communicator's first collective.
    pub at_init: bool,
    pub(super) tags: Tags,
    /// UCC keeps its address.
    bootstrap: Option<Box<Bootstrap>>,
}

// SAFETY: `raw` is used only while the channel is locked.
unsafe impl Send for Team {}
// SAFETY: the channel lock serializes all use of `raw`.
unsafe impl Sync for Team {}

impl Team {
    /// Creates a team on all ranks or on none.
    pub fn try_create(
        communicator: &dyn OutOfBand,
        context: Option<&Arc<Context>>,
        at_init: bool,
    ) -> Result<Option<Self>> {
        let context_and_members =
            context.and_then(|context| Some((context, context.translate_ranks(communicator.group())?)));
        let min_id = context_and_members.as_ref().map_or(u32::MAX, |(context, _)| context.next_team_id.load(Relaxed));
        let id = communicator
            .allgather_u64(min_id.into())?
            .into_iter()
            .fold(min_id, |id, peer_min_id| id.max(peer_min_id as u32));
        let Some((context, members)) = context_and_members.filter(|_| id != u32::MAX) else { return Ok(None) };
        // SAFETY: `finish` is called below.
        let bootstrap = unsafe { Bootstrap::new(communicator) };
        let team = if id >= TEAM_ID_COUNT {
            Err(Error::Unsupported(format!("all {TEAM_ID_COUNT} UCC team ids are exhausted")))
        } else if context.next_team_id.fetch_max(id + 1, Relaxed) > id {
            Err(Error::Unsupported(format!("another thread allocated team id {id} concurrently")))
        } else {
            Self::create(communicator, context, &bootstrap, id, members, at_init)
        };
        let agreed = bootstrap.finish(if team.is_ok() { STEP_CREATED } else { STEP_FAILED });
        match team {
            Ok(mut team) => {
                team.bootstrap = Some(bootstrap);
                Ok(agreed.then_some(team))
            }
            Err(cause @ Error::Setting(_)) if at_init => Err(cause),
            Err(cause) => {
                communicator.common_module().record_fallback(format!("a communicator does not use UCC: {cause}"));
                Ok(None)
            }
        }
    }

    /// Given an id and a rank map, UCC creates a team of its UCP transport without communication, and so under one
    /// acquisition of the channel lock. Other transports need `bootstrap`. In neither case do two creations overlap.
    fn create(
        communicator: &dyn OutOfBand,
        context: &Arc<Context>,
        bootstrap: &Bootstrap,
        id: u32,
        members: Box<[u32]>,
        at_init: bool,
    ) -> Result<Self> {
        let is_local = !context.settings.has_other_transports();
        let members = Arc::<[u32]>::from(members);
        let array = ucc_ep_map_array { map: members.as_ptr().cast_mut().cast(), elem_size: size_of::<u32>() };
        let parameters = ucc_team_params_t {
            mask: u64::from(UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_ID)
                | u64::from(if is_local { UCC_TEAM_PARAM_FIELD_EP_MAP } else { UCC_TEAM_PARAM_FIELD_OOB }),
            oob: bootstrap.describe(communicator),
            ep: communicator.rank() as u64,
            ep_range: UCC_COLLECTIVE_EP_RANGE_CONTIG,
            ep_map: ucc_ep_map_t {
                type_: UCC_EP_MAP_ARRAY,
                ep_num: members.len() as u64,
                __bindgen_anon_1: ucc_ep_map_t__bindgen_ty_1 { array },
            },
            id: id.into(),
            ..Default::default()
        };
        let (mut raw, mut contexts) = (ptr::null_mut(), context.raw);
        // SAFETY: the context is open, `mask` names the fields that are set, and the monitor keeps `members` alive.
        let create_team = |api: &Ucc| unsafe {
            check_status(
                api,
                "ucc_team_create_post",
                api.ucc_team_create_post(&mut contexts, 1, &parameters, &mut raw),
            )?;
            loop {
                match api.ucc_team_create_test(raw) {
                    UCC_INPROGRESS => {}
                    status => return check_status(api, "ucc_team_create_test", status),
                }
            }
        };
        if is_local {
            context.with_ucc(create_team)?;
        } else {
            // Waiting for the lock could deadlock, since ranks may reach two creations in different orders.
            let _lock = context
                .team_creation
                .try_lock()
                .map_err(|_| Error::Unsupported("another thread is creating a team".into()))?;
            context.with_ucc_unlocked(create_team)?;
        }
        let monitor = Arc::new(TeamMonitor::new(id, None, members));
        context.shared.teams.lock().unwrap().insert(id, (raw, monitor.clone()));
        let team = Self { context: context.clone(), raw, monitor, at_init, bootstrap: None, tags: Tags::default() };
        if team.has_sentinel_collective() {
            Err(context.settings.make_tuning_error(communicator.common_module()))
        } else {
            Ok(team)
        }
    }

    /// Whether the team still supports the collective that tandem's tuning string disables.
    fn has_sentinel_collective(&self) -> bool {
        let mut arguments = ucc_coll_args_t { coll_type: UCC_COLL_TYPE_FANIN, ..Default::default() };
        let mut request = ptr::null_mut();
        // SAFETY: a fan-in has no buffers, and the request is finalized without being posted.
        self.context().with_ucc(|api| unsafe {
            api.ucc_collective_init(&mut arguments, &mut request, self.raw) == UCC_OK
                && api.ucc_collective_finalize(request) == UCC_OK
        })
    }

    /// Returns `None`, on all ranks, if a call of `sequence` cannot use the team. A blocking call has no sequence. All ranks
    /// must call this for the same collectives, in the order of each sequence.
    pub fn lease(&self, sequence: Option<Sequence>) -> Option<TeamLease<'_>> {
        let settings = &self.context.settings;
        // A transport for a switch ignores tags, and needs its collectives in one order.
        let (tag, turn) = self.tags.assign(sequence, settings.supports_user_tags, settings.has_other_transports())?;
        let is_persistent = matches!(sequence, Some(Sequence::Persistent));
        Some(TeamLease { team: self, monitor: self.monitor.select(tag), turn, is_persistent })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }
}

/// One collective's use of a team.
pub(crate) struct TeamLease<'t> {
    pub team: &'t Team,
    pub monitor: Arc<TeamMonitor>,
    pub turn: Option<Turn<'t>>,
    is_persistent: bool,
}

impl Drop for TeamLease<'_> {
    fn drop(&mut self) {
        self.monitor.user_tag.filter(|_| self.is_persistent).inspect(|&tag| self.team.monitor.release(tag));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.context().destroy_team(self.monitor.team_id);
    }
}
