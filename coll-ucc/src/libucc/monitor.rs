//! Monitors a team's messages, because UCC does not check lengths and discards the errors that UCP reports.
//!
//! As in a schedule, an error does not stop the algorithm, because the peers would hang. The error is hidden from UCC
//! and becomes the collective's result, and later sends are empty so that the peers detect it too.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;
use tandem_common_ucx::{CommonModule, Error, Scratch, get_status};
use ucx1_sys::*;

use super::imports::CANCEL;

/// Set in the tags of every segment but the last. UCC reserves this bit for user-provided tags, but sets the next.
const MORE_SEGMENTS_BIT: ucp_tag_t = 1 << 61;
/// The low bits of a UCC tag are 24 bits of sender rank followed by 16 bits of team id.
const SENDER_SHIFT: u32 = 16;
const SENDER_MASK: u32 = (1 << 24) - 1;
const USER_TAG_BIT: ucp_tag_t = 1 << 62;
/// The 15 bits of a collective's tag follow those of the sender and 6 bits of scope.
const COLLECTIVE_TAG_SHIFT: u32 = 46;

fn get_element_size(parameters: &ucp_request_param_t) -> usize {
    let has_datatype = parameters.op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE != 0;
    if has_datatype { (parameters.datatype >> UCP_DATATYPE_SHIFT) as usize } else { 1 }
}

/// Returns the team rank of the sender of `tag`.
pub(crate) fn get_sender_rank(tag: ucp_tag_t) -> u32 {
    (tag >> SENDER_SHIFT) as u32 & SENDER_MASK
}

/// Returns the tag that tandem has given to the collective that uses `tag`, if any.
pub(crate) fn find_user_tag(tag: ucp_tag_t) -> Option<u16> {
    (tag & USER_TAG_BIT != 0).then_some((tag >> COLLECTIVE_TAG_SHIFT) as u16 & 0x7fff)
}

/// Serves one collective at a time: a team's blocking ones, or those with one user tag.
pub(crate) struct TeamMonitor {
    pub team_id: u32,
    pub user_tag: Option<u16>,
    /// The monitors of the team's user tags. Only that of the blocking collectives has any.
    tagged: Mutex<FxHashMap<u16, Arc<TeamMonitor>>>,
    /// The context rank of each member. UCC reads this array throughout the team's lifetime.
    pub members: Arc<[u32]>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Whether another segment follows the current one.
    pub has_more_segments: bool,
    /// Whether the last received message had `MORE_SEGMENTS_BIT` set.
    pub sender_has_more_segments: bool,
    /// Whether a size mismatch sets `has_more_segments` to the sender's value.
    pub follows_sender: bool,
    /// Whether this rank forwards no received data, so that its sends remain correct after an error.
    pub sends_only_local_data: bool,
    pub error: Option<Error>,
    /// Whether a member is unreachable, after which the team transfers no more data.
    pub abandoned: bool,
    /// The UCP request address and the sender's team rank for each pending receive.
    receives: Vec<(usize, u32)>,
}

/// The callback data of a posted receive. It is stored in the allocation that `_memory` owns.
struct PostedReceive<'h> {
    monitor: Arc<TeamMonitor>,
    expected_len: usize,
    callback: ucp_tag_recv_nbx_callback_t,
    user_data: *mut c_void,
    _memory: Scratch<'h>,
}

impl TeamMonitor {
    pub fn new(team_id: u32, user_tag: Option<u16>, members: Arc<[u32]>) -> Self {
        Self { team_id, user_tag, tagged: Mutex::default(), members, state: Mutex::default() }
    }

    /// Returns the monitor of `user_tag` in this monitor's team, or this one.
    pub fn select(self: &Arc<Self>, user_tag: Option<u16>) -> Arc<Self> {
        let Some(tag) = user_tag else { return self.clone() };
        let create = || Arc::new(Self::new(self.team_id, user_tag, self.members.clone()));
        self.tagged.lock().unwrap().entry(tag).or_insert_with(create).clone()
    }

    /// Discards the monitor of `tag`, unless UCC may still use it.
    pub fn release(&self, tag: u16) {
        if let Entry::Occupied(entry) = self.tagged.lock().unwrap().entry(tag)
            && !entry.get().state().abandoned
        {
            entry.remove();
        }
    }

    pub fn is_any_abandoned(&self) -> bool {
        self.state().abandoned || self.tagged.lock().unwrap().values().any(|monitor| monitor.state().abandoned)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns the context ranks from which receives are pending.
    pub fn list_pending_senders(&self) -> Vec<u32> {
        self.state().receives.iter().map(|&(_, sender)| self.members[sender as usize]).collect()
    }

    pub fn fail(&self, error: Error) {
        self.state().error.get_or_insert(error);
    }

    /// Cancels the pending receives, so that the running algorithm completes without its peers.
    ///
    /// # Safety
    /// The channel is locked.
    pub unsafe fn abandon(&self, common_module: &CommonModule, error: Error) {
        self.fail(error);
        self.state().abandoned = true;
        let receives = std::mem::take(&mut self.state().receives);
        for (request, _) in receives {
            // SAFETY: `request` is pending, because completion removes it from `receives`.
            unsafe { CANCEL.wait()(common_module.worker().raw(), ptr::with_exposed_provenance_mut(request)) };
        }
    }

    /// # Safety
    /// As for `ucp_tag_send_nbx`.
    pub unsafe fn send(
        &self,
        common_module: &CommonModule,
        endpoint: ucp_ep_h,
        data: *const c_void,
        count: usize,
        tag: ucp_tag_t,
        parameters: &ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        let state = self.state();
        let count = if state.error.is_some() && !state.sends_only_local_data { 0 } else { count };
        let tag = if state.has_more_segments { tag | MORE_SEGMENTS_BIT } else { tag };
        if state.abandoned {
            return ptr::null_mut();
        }
        drop(state);
        let mut parameters = *parameters;
        if count * get_element_size(&parameters) <= common_module.settings().immediate_send_limit.0 {
            parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
        }
        // SAFETY: the caller guarantees valid arguments, and `count` is at most the caller's value.
        let request = unsafe { common_module.worker().api().ucp_tag_send_nbx(endpoint, data, count, tag, &parameters) };
        if get_status(request) >= UCS_OK {
            return request;
        }
        // Given this error, UCC would skip the rest of its algorithm and report success.
        self.state().abandoned = true;
        ptr::null_mut()
    }

    /// # Safety
    /// As for `ucp_tag_recv_nbx`, with a contiguous datatype and a callback. The common module outlives the receive.
    pub unsafe fn receive(
        self: Arc<Self>,
        common_module: &CommonModule,
        data: *mut c_void,
        count: usize,
        tag: ucp_tag_t,
        parameters: &ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        if self.state().abandoned {
            return ptr::null_mut();
        }
        let expected_len = count * get_element_size(parameters);
        let memory = Scratch::new(common_module, size_of::<PostedReceive>());
        let posted = memory.start().cast::<PostedReceive>();
        let mut wrapped_parameters = *parameters;
        // UCP reports the length of a truncated message only to the callback.
        wrapped_parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_USER_DATA;
        (wrapped_parameters.cb.recv, wrapped_parameters.user_data) = (Some(on_received as _), posted.cast());
        let (worker, user_data) = (common_module.worker(), parameters.user_data);
        // SAFETY: `memory` fits a `PostedReceive`. The callback consumes it, or it is dropped here if UCP returns an
        // error.
        unsafe {
            posted.write(PostedReceive {
                monitor: self.clone(),
                expected_len,
                callback: parameters.cb.recv,
                user_data,
                _memory: memory,
            });
            self.state().receives.push((PLACEHOLDER_REQUEST, get_sender_rank(tag)));
            let request =
                worker.api().ucp_tag_recv_nbx(worker.raw(), data, count, tag, !MORE_SEGMENTS_BIT, &wrapped_parameters);
            let has_failed = get_status(request) < UCS_OK;
            if has_failed {
                drop(posted.read());
            }
            let receives = &mut self.state().receives;
            if receives.pop_if(|last| last.0 == PLACEHOLDER_REQUEST).is_some() && !has_failed {
                receives.push((request.expose_provenance(), get_sender_rank(tag)));
            }
            request
        }
    }
}

/// The entry in `receives` for a request whose address UCP has not yet returned.
const PLACEHOLDER_REQUEST: usize = 0;

impl State {
    fn record_completion(
        &mut self,
        request: usize,
        status: ucs_status_t,
        message: &ucp_tag_recv_info_t,
        expected_len: usize,
    ) {
        let find_index = |address| self.receives.iter().position(|entry| entry.0 == address);
        if let Some(index) = find_index(request).or_else(|| find_index(PLACEHOLDER_REQUEST)) {
            self.receives.remove(index);
        }
        if status != UCS_OK && status != UCS_ERR_MESSAGE_TRUNCATED {
            self.error.get_or_insert(Error::Native { call: "ucp_tag_recv_nbx", status: format!("status {status}") });
            self.sender_has_more_segments = false;
            return;
        }
        self.sender_has_more_segments = message.sender_tag & MORE_SEGMENTS_BIT != 0;
        if message.length != expected_len || self.sender_has_more_segments != self.has_more_segments {
            // If the segment lengths are equal, the rank that has more segments has at least one more byte.
            let extra_bytes =
                |has_more_segments: bool| usize::from(has_more_segments && message.length == expected_len);
            self.error.get_or_insert(Error::SizeMismatch {
                rank: get_sender_rank(message.sender_tag),
                sent: message.length + extra_bytes(self.sender_has_more_segments),
                expected: expected_len + extra_bytes(self.has_more_segments),
            });
            if self.follows_sender {
                self.has_more_segments = self.sender_has_more_segments;
            }
        }
    }
}

unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    message: *const ucp_tag_recv_info_t,
    receive: *mut c_void,
) {
    // SAFETY: UCP calls this once, with the `PostedReceive` that `TeamMonitor::receive` passed as user data.
    unsafe {
        let PostedReceive { monitor, expected_len, callback, user_data, _memory } =
            receive.cast::<PostedReceive>().read();
        monitor.state().record_completion(request.addr(), status, &*message, expected_len);
        if let Some(callback) = callback {
            callback(request, UCS_OK, message, user_data);
        }
    }
}
