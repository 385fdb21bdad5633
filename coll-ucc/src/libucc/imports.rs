//! Rebinds the UCX functions that UCC's UCP transport imports, because UCC has no API that accepts an existing worker.
//!
//! The replacements apply only to a thread inside a [`UccCallScope`]. Other users of UCC get the original functions.

use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use tandem_common_ucx::{Channel, Error, Result, hooks, library};
use ucx1_sys::*;

use super::context::{SharedState, TEAM_ID_COUNT};
use super::monitor::{TeamMonitor, find_user_tag, get_sender_rank};

const MODULE: &str = "libucc_tl_ucp.so.1";

/// The state of one call from tandem into UCC.
pub(super) struct UccCallScope<'v, 'h> {
    pub shared: &'v SharedState,
    /// `None` while UCC creates an object with communication, none of which is its own.
    pub channel: Option<&'v mut Channel<'h>>,
    /// The monitor of the caller's collective. UCC's progress may also advance others.
    pub monitor: Option<&'v Arc<TeamMonitor>>,
}

thread_local! {
    static CURRENT_SCOPE: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

impl<'v> UccCallScope<'v, '_> {
    pub fn run<T>(mut self, call: impl FnOnce() -> T) -> T {
        let outer = CURRENT_SCOPE.replace((&raw mut self).cast());
        let result = tandem_common_ucx::with_float_traps_masked(call);
        CURRENT_SCOPE.set(outer);
        result
    }

    /// Returns the monitor of the collective that uses `tag`.
    fn find_monitor(&self, tag: ucp_tag_t) -> Cow<'v, Arc<TeamMonitor>> {
        let (id, user_tag) = (tag as u32 % TEAM_ID_COUNT, find_user_tag(tag));
        match self.monitor.filter(|monitor| (monitor.team_id, monitor.user_tag) == (id, user_tag)) {
            Some(monitor) => Cow::Borrowed(monitor),
            None => Cow::Owned(self.shared.teams.lock().unwrap()[&id].1.select(user_tag)),
        }
    }

    fn get_endpoint(&mut self, rank: RankAddress) -> Option<ucp_ep_h> {
        let channel = self.channel.as_mut()?;
        let peer = channel.peer(self.shared.names[rank as usize]);
        channel.get_endpoint(peer).ok()
    }
}

/// The worker address that UCC is given: the rank in the context.
type RankAddress = u32;

macro_rules! define_replacements {
    ($scope:ident; $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        struct Originals {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        $(unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: `UccCallScope::run` keeps the scope alive and unmoved while `CURRENT_SCOPE` points to it, and UCC
            // passes valid arguments for the UCX function of this name.
            unsafe {
                match CURRENT_SCOPE.get().cast::<UccCallScope>().as_mut() {
                    None => (ORIGINALS.wait().$name)($($argument),*),
                    Some($scope) => {
                        _ = &$scope;
                        $body
                    }
                }
            }
        })*

        fn replace_all() -> Result<(), Box<dyn std::error::Error>> {
            let module = library::open(MODULE, None)?;
            // SAFETY: each replacement has the type of its original, and forwards to it unless all were installed.
            unsafe {
                _ = ORIGINALS.set(Originals { $($name: *module.get(stringify!($name).as_bytes())?,)* });
                _ = CANCEL.set(*module.get(b"ucp_request_cancel")?);
                hooks::replace_imports(module, &[$((stringify!($name), $name as *const c_void)),*])?;
            }
            Ok(())
        }
    };
}

static ORIGINALS: OnceLock<Originals> = OnceLock::new();
/// `ucp_request_cancel`.
pub(super) static CANCEL: OnceLock<unsafe extern "C" fn(ucp_worker_h, *mut c_void)> = OnceLock::new();

define_replacements! {
    scope;

    fn ucp_init_version(
        _major: c_uint, _minor: c_uint, _parameters: *const c_void, _config: *const c_void, context: *mut ucp_context_h
    ) -> ucs_status_t {
        *context = scope.shared.common_module.worker().context();
        UCS_OK
    }

    fn ucp_cleanup(_context: ucp_context_h) {}

    fn ucp_worker_create(
        _context: ucp_context_h, _parameters: *const c_void, worker: *mut ucp_worker_h
    ) -> ucs_status_t {
        *worker = scope.shared.common_module.worker().raw();
        UCS_OK
    }

    fn ucp_worker_destroy(_worker: ucp_worker_h) {}

    // tandem's wait loops already poll the worker, and each additional poll may cost a system call.
    fn ucp_worker_progress(_worker: ucp_worker_h) -> c_uint {
        0
    }

    fn ucp_worker_get_address(
        _worker: ucp_worker_h, address: *mut *const RankAddress, len: *mut usize
    ) -> ucs_status_t {
        (*address, *len) = (&scope.shared.rank, size_of::<RankAddress>());
        UCS_OK
    }

    fn ucp_worker_release_address(_worker: ucp_worker_h, _address: *const RankAddress) {}

    fn ucp_ep_create(
        _worker: ucp_worker_h, parameters: *const ucp_ep_params_t, endpoint: *mut ucp_ep_h
    ) -> ucs_status_t {
        let rank = (*parameters).address.cast::<RankAddress>().read_unaligned();
        let Some(shared_endpoint) = scope.get_endpoint(rank) else { return UCS_ERR_UNREACHABLE };
        *endpoint = shared_endpoint;
        UCS_OK
    }

    fn ucp_ep_close_nbx(_endpoint: ucp_ep_h, _parameters: *const c_void) -> ucs_status_ptr_t {
        ptr::null_mut()
    }

    fn ucp_tag_send_nbx(
        endpoint: ucp_ep_h, data: *const c_void, count: usize, tag: ucp_tag_t, parameters: *const ucp_request_param_t
    ) -> ucs_status_ptr_t {
        let common_module = &scope.shared.common_module;
        scope.find_monitor(tag).send(common_module, endpoint, data, count, tag, &*parameters)
    }

    fn ucp_tag_recv_nbx(
        _worker: ucp_worker_h, data: *mut c_void, count: usize, tag: ucp_tag_t, _mask: ucp_tag_t,
        parameters: *const ucp_request_param_t
    ) -> ucs_status_ptr_t {
        let monitor = scope.find_monitor(tag);
        // A rank detects a link failure only if it has an endpoint to the sender.
        scope.get_endpoint(monitor.members[get_sender_rank(tag) as usize]);
        monitor.into_owned().receive(&scope.shared.common_module, data, count, tag, &*parameters)
    }
}

/// Installs the replacements, once per process. UCC must have loaded its modules.
pub(super) fn rebind() -> Result<()> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| replace_all().map_err(|cause| cause.to_string()));
    outcome.clone().map_err(|cause| Error::Load { library: MODULE, cause })
}
