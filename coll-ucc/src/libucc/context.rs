//! The UCC context, of which a process has one.
//!
//! Every call into UCC that uses the worker holds the channel lock, like every other use of it.

use std::collections::hash_map::Entry;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use tandem_common_ucx::{Channel, CommonModule, Error, Group, PeerName, Result, with_float_traps_masked};
use ucc_sys::*;

use super::OutOfBand;
use super::bootstrap::{Bootstrap, STEP_CREATED, STEP_FAILED};
use super::imports::UccCallScope;
use super::library::{Library, check_status};
use super::monitor::TeamMonitor;
use super::settings::Settings;

/// A team id that the caller provides must be below this limit. UCC stores it in the low bits of its tags.
pub(crate) const TEAM_ID_COUNT: u32 = 1 << 15;

/// The state that the rebound imports use.
pub(crate) struct SharedState {
    pub common_module: Arc<CommonModule>,
    pub rank: u32,
    pub names: Box<[PeerName]>,
    pub teams: Mutex<FxHashMap<u32, (ucc_team_h, Arc<TeamMonitor>)>>,
}

pub(crate) struct Context {
    pub(crate) shared: Box<SharedState>,
    pub(crate) api: &'static Ucc,
    pub(crate) raw: ucc_context_h,
    /// Ids are never reused, because other ranks may still use a communicator that this rank has freed.
    pub(crate) next_team_id: AtomicU32,
    /// Held while a team is created with communication.
    pub(crate) team_creation: Mutex<()>,
    ranks_by_name: OnceLock<FxHashMap<PeerName, u32>>,
    closed: AtomicBool,
    pub(crate) settings: Settings,
    library: Mutex<Option<Library>>,
    _bootstrap: Box<Bootstrap>,
}

// SAFETY: UCC's handles are used only while the channel is locked.
unsafe impl Send for Context {}
// SAFETY: the channel lock serializes all use of UCC's handles.
unsafe impl Sync for Context {}

impl Context {
    /// Succeeds on all ranks or on none.
    pub(crate) fn init(communicator: &dyn OutOfBand) -> Result<Self> {
        // SAFETY: `finish` is called below.
        let bootstrap = unsafe { Bootstrap::new(communicator) };
        communicator.common_module().channel().set_worker_used_unlocked(true);
        let created = Self::create(communicator, &bootstrap);
        communicator.common_module().channel().set_worker_used_unlocked(false);
        let agreed = bootstrap
            .finish(created.as_ref().map_or(STEP_FAILED, |(library, ..)| STEP_CREATED | library.settings.digest));
        let (library, shared, raw) = created?;
        let context = Self {
            shared,
            api: library.api,
            raw,
            next_team_id: AtomicU32::new(1),
            team_creation: Mutex::default(),
            ranks_by_name: OnceLock::new(),
            closed: AtomicBool::new(false),
            settings: library.settings.clone(),
            library: Mutex::new(Some(library)),
            _bootstrap: bootstrap,
        };
        if !agreed {
            context.close();
            return Err(Error::Unsupported(
                "another rank failed to initialize UCC, or has different UCC_CL_BASIC_TLS or UCC_TL_UCP_* values in its environment or ucc.conf"
                    .into(),
            ));
        }
        communicator.common_module().activate_worker();
        Ok(context)
    }

    fn create(
        communicator: &dyn OutOfBand,
        bootstrap: &Bootstrap,
    ) -> Result<(Library, Box<SharedState>, ucc_context_h)> {
        let (group, library) =
            (communicator.group(), with_float_traps_masked(|| Library::open(communicator.common_module()))?);
        let shared = Box::new(SharedState {
            common_module: group.common_module().clone(),
            rank: communicator.rank() as u32,
            names: (0..group.size()).map(|rank| group.name(rank)).collect(),
            teams: Mutex::default(),
        });
        let parameters = ucc_context_params_t {
            mask: UCC_CONTEXT_PARAM_FIELD_OOB.into(),
            oob: bootstrap.describe(communicator),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: `mask` names the field that is set, and `Context` keeps `bootstrap` alive.
        let status = UccCallScope { shared: &shared, channel: None, monitor: None }.run(|| unsafe {
            library.api.ucc_context_create(library.raw, &parameters, library.context_config, &mut raw)
        });
        check_status(library.api, "ucc_context_create", status).map(|()| (library, shared, raw))
    }

    /// Runs `call`, which may call into UCC, with the channel locked.
    pub(crate) fn with_ucc<T>(&self, call: impl FnOnce(&Ucc) -> T) -> T {
        self.with_ucc_for_team(&mut self.shared.common_module.channel(), None, call)
    }

    /// Like [`Self::with_ucc`]. `monitor` is that of the caller's collective, and saves a lookup per message.
    pub(crate) fn with_ucc_for_team<T>(
        &self,
        channel: &mut Channel,
        monitor: Option<&Arc<TeamMonitor>>,
        call: impl FnOnce(&Ucc) -> T,
    ) -> T {
        UccCallScope { shared: &self.shared, channel: Some(channel), monitor }.run(|| call(self.api))
    }

    /// Runs `call`, which may use a [`Bootstrap`] but not the worker, with the channel unlocked.
    pub(crate) fn with_ucc_unlocked<T>(&self, call: impl FnOnce(&Ucc) -> T) -> T {
        // The progress thread would otherwise call into UCC meanwhile.
        self.shared.common_module.channel().set_worker_used_unlocked(true);
        let result = UccCallScope { shared: &self.shared, channel: None, monitor: None }.run(|| call(self.api));
        self.shared.common_module.channel().set_worker_used_unlocked(false);
        result
    }

    /// Returns the context rank of each member of `group`, or `None` if the context is closed or lacks a member.
    pub(crate) fn translate_ranks(&self, group: &Group) -> Option<Box<[u32]>> {
        let ranks_by_name = self.ranks_by_name.get_or_init(|| self.shared.names.iter().copied().zip(0..).collect());
        let members = (0..group.size()).map(|rank| ranks_by_name.get(&group.name(rank)).copied());
        members.collect::<Option<_>>().filter(|_| !self.is_closed())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// An abandoned team is leaked, because UCC and UCP may still reference its incomplete collective.
    pub(crate) fn destroy_team(&self, id: u32) {
        let (team, _monitor) = match self.shared.teams.lock().unwrap().entry(id) {
            Entry::Occupied(entry) if !entry.get().1.is_any_abandoned() => entry.remove(),
            _ => return,
        };
        // SAFETY: `team` was just removed from `teams`, and has no collective in progress.
        self.with_ucc(|api| while unsafe { api.ucc_team_destroy(team) } == UCC_INPROGRESS {});
    }

    /// Destroys the teams and the context, without communication.
    pub fn close(&self) {
        if self.closed.swap(true, Relaxed) {
            return;
        }
        let ids: Vec<_> = self.shared.teams.lock().unwrap().keys().copied().collect();
        ids.into_iter().for_each(|id| self.destroy_team(id));
        let library = self.library.lock().unwrap().take();
        if !self.shared.teams.lock().unwrap().is_empty() {
            return std::mem::forget(library);
        }
        // SAFETY: `closed` guarantees a single call, and all teams have been destroyed.
        self.with_ucc(|api| unsafe { api.ucc_context_destroy(self.raw) });
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.close();
    }
}
