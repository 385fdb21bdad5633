//! Records one call, and finds out what a long one waits for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::fast::FixedState;
use tandem_common_ucx::get_thread_id;
use tandem_report::profile::{CommunicatorIndex, CommunicatorKey, Operation, OperationIndex, Recorder, ThreadRecorder};

use super::wrapper::Wrapper;
use crate::abi::{self, Communicator, Request, SUCCESS, StartFn};
use crate::communicator::{State, state};
use crate::ompi::ompi;
use crate::request::get_common_request;
use crate::retire::is_pending;
use crate::runtime::is_in_mpi_finalize;
use crate::session::session;

/// The first operation: waits that pass through no table, as in the creation of a communicator.
const OTHER_WAITS: OperationIndex = 0;
const MAX_PROGRAM_LEN: usize = 200;
const MAX_CACHED_CONTEXT_COUNT: usize = 4096;
/// `MPI_MAX_OBJECT_NAME` is 64 unless Open MPI is configured otherwise, and at most this.
const MAX_NAME_LEN: usize = 256;

pub static PROFILER: OnceLock<Profiler> = OnceLock::new();

/// Before glibc 2.39, every access to a thread-local variable of a shared library takes a slow path once another library
/// has been loaded, as in Python. The first thread that calls MPI, which is usually the only one, therefore needs none.
static FIRST_THREAD: OnceLock<(u64, &'static Thread)> = OnceLock::new();

thread_local!(static THREAD: Cell<Option<&'static Thread>> = const { Cell::new(None) });

pub struct Profiler {
    pub recorder: Recorder,
    job: u32,
    /// By thread id, which a new thread reuses after another has exited. That bounds their number.
    threads: Mutex<HashMap<u64, &'static Thread>>,
}

impl Profiler {
    pub fn create() -> Self {
        let process = ompi().process();
        let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        let program = words.join(" ").chars().take(MAX_PROGRAM_LEN).collect();
        let recorder = Recorder::new(program, process.name.rank, process.job_rank_count);
        recorder.add_operation(Operation { name: "other waits, as in MPI_Comm_split".into(), is_synchronizing: false });
        Self { recorder, job: process.name.job, threads: Mutex::default() }
    }
}

#[inline(always)]
pub fn get_profiler() -> &'static Profiler {
    PROFILER.get().expect("the profiler is created before its wrappers are installed")
}

#[derive(Clone, Copy)]
enum Awaited {
    Peer(u32),
    Collective(CommunicatorIndex, OperationIndex),
}

struct Thread {
    recorder: Arc<ThreadRecorder>,
    last_communicator: Cell<Option<(u64, CommunicatorIndex)>>,
    /// Whether the running call has lasted until Open MPI's progress, which takes a few microseconds.
    is_long: Cell<bool>,
    /// The handles of the running call, if it is a wait.
    handles: Cell<*const [*mut Request]>,
    /// What the first pending one of them needed at the latest progress.
    awaited: Cell<Option<Awaited>>,
    indices_by_context: RefCell<HashMap<u64, CommunicatorIndex, FixedState>>,
}

// SAFETY: only the live thread with its id accesses it, and the lock of the map orders successive ones.
unsafe impl Sync for Thread {}

impl Thread {
    #[inline(always)]
    fn get() -> &'static Self {
        match FIRST_THREAD.get() {
            Some(&(id, thread)) if id == get_thread_id() => thread,
            _ => Self::get_other(),
        }
    }

    #[inline(never)]
    fn get_other() -> &'static Self {
        THREAD.get().unwrap_or_else(Self::register)
    }

    #[cold]
    #[inline(never)]
    fn register() -> &'static Self {
        let Profiler { recorder, threads, .. } = get_profiler();
        let create = || {
            let (last_communicator, is_long, awaited, indices_by_context) = Default::default();
            let (recorder, handles) = (recorder.add_thread(), Cell::new(&[] as _));
            &*Box::leak(Box::new(Self { recorder, last_communicator, is_long, handles, awaited, indices_by_context }))
        };
        let thread = *threads.lock().unwrap().entry(get_thread_id()).or_insert_with(create);
        FIRST_THREAD.get_or_init(|| (get_thread_id(), thread));
        THREAD.set(Some(thread));
        thread
    }

    /// # Safety
    /// `communicator` is null, or is live and has been added.
    #[inline(always)]
    unsafe fn find_index(&self, communicator: *mut Communicator) -> CommunicatorIndex {
        if communicator.is_null() {
            return CommunicatorIndex::default();
        }
        // SAFETY: the caller guarantees the communicator.
        let state = unsafe { state(communicator) };
        match self.last_communicator.get() {
            Some((context, index)) if context == state.pml.context() => index,
            _ => self.look_up_index(state),
        }
    }

    /// Adds the `duration` of a call that has ended to what it has waited for, if it was long.
    ///
    /// # Safety
    /// Unless `peer` is negative, `communicator` is live.
    #[cold]
    #[inline(never)]
    unsafe fn attribute_wait(&self, communicator: *mut Communicator, peer: c_int, duration: u64) {
        if self.is_long.take() {
            // SAFETY: the caller guarantees the communicator.
            let peer = (peer >= 0).then(|| unsafe { find_job_rank(communicator, peer) }).flatten();
            match self.awaited.take().or(peer.map(Awaited::Peer)) {
                Some(Awaited::Peer(rank)) => self.recorder.add_peer_wait(rank, duration),
                Some(Awaited::Collective(index, operation)) => {
                    self.recorder.add_collective_wait(index, operation, duration)
                }
                None => {}
            }
        }
    }

    #[inline(never)]
    fn look_up_index(&self, state: &State) -> CommunicatorIndex {
        let (context, mut indices) = (state.pml.context(), self.indices_by_context.borrow_mut());
        let known = indices.get(&context).copied();
        let Some(index) = known.or_else(|| Some(get_profiler().recorder.add_communicator(read_key(state)?))) else {
            return CommunicatorIndex::default();
        };
        if known.is_none() {
            // Contexts of freed communicators would accumulate.
            (indices.len() == MAX_CACHED_CONTEXT_COUNT).then(|| indices.clear());
            indices.insert(context, index);
        }
        self.last_communicator.set(Some((context, index)));
        index
    }
}

fn is_in_mpi_init() -> bool {
    // SAFETY: the pointer is to a static of Open MPI.
    unsafe { &*ompi().ompi_mpi_state }.load(Relaxed) == abi::INITIALIZING
}

/// Returns `None` if `MPI_Comm_get_name` would fail.
#[cold]
fn read_key(state: &State) -> Option<CommunicatorKey> {
    let (mut name, mut len, peers) = ([0; MAX_NAME_LEN + 1], 0, state.pml.peers());
    // SAFETY: a state's communicator is live, and `name` is long enough.
    unsafe {
        let is_usable = ompi().get_communicator_flags(state.raw) & abi::COMM_UNUSABLE == 0;
        (is_usable && !is_in_mpi_init() && !state.common_module.runtime().is_finalizing()).then_some(())?;
        (ompi().PMPI_Comm_get_name)(state.raw, name.as_mut_ptr(), &mut len);
    }
    Some(CommunicatorKey {
        name: CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned(),
        rank_count: peers.size(),
        first_and_last_rank: [0, peers.size().checked_sub(1)?].map(|rank| peers.name(rank).0 as u32),
    })
}

/// Returns the rank in this job of `rank` in `communicator`, unless that is a wildcard, invalid or in another job.
///
/// # Safety
/// `communicator` is live and has been added.
#[inline]
unsafe fn find_job_rank(communicator: *mut Communicator, rank: c_int) -> Option<u32> {
    // SAFETY: the caller guarantees the communicator.
    let peers = unsafe { state(communicator) }.pml.peers();
    let name = ((rank as usize) < peers.size()).then(|| peers.name(rank as usize))?;
    (name.job() == get_profiler().job).then_some(name.0 as u32)
}

/// What the call that created a request leaves in it, for the calls that start it or wait for it.
#[derive(Clone, Copy)]
struct Annotation {
    /// The function that [`start`] has replaced.
    start: Option<StartFn>,
    bytes: usize,
    peer: c_int,
    is_send: bool,
    operation: OperationIndex,
}

/// Returns the location of the annotation, if `request` is one of tandem's on a communicator.
///
/// # Safety
/// `request` is live.
#[inline(always)]
unsafe fn find_annotation(request: *mut Request) -> Option<*mut Annotation> {
    const { assert!(size_of::<Annotation>() <= size_of::<abi::FreeListItem>()) };
    // SAFETY: the caller guarantees the request. tandem's are in none of Open MPI's free lists.
    unsafe {
        get_common_request(request, &session().common_module).filter(|_| (*request).kind != abi::REQUEST_WIN)?;
        Some((&raw mut (*request).free_list_item).cast())
    }
}

/// How a call relates to a request, and that request's handle.
#[derive(Clone, Copy)]
pub enum Mode {
    Blocking,
    Nonblocking(*mut *mut Request),
    /// The call is recorded whenever its request is started.
    Persistent(*mut *mut Request),
}

/// A call that is running.
pub struct Call {
    /// `None` if the call is not recorded, because it is part of another one or only creates a request.
    thread: Option<&'static Thread>,
    communicator: *mut Communicator,
    bytes: usize,
    peer: c_int,
    is_send: bool,
}

impl Call {
    #[inline(always)]
    fn new(thread: Option<&'static Thread>, communicator: *mut Communicator) -> Self {
        Self { thread, communicator, bytes: 0, peer: abi::ANY, is_send: false }
    }

    /// # Safety
    /// `communicator` is null, or is live and has been added.
    #[inline(always)]
    unsafe fn begin(operation: OperationIndex, communicator: *mut Communicator) -> Option<&'static Thread> {
        let thread = Thread::get();
        // A callback of the program is running, and may free the outer call's requests.
        if thread.recorder.is_in_call() {
            thread.handles.set(&[] as _);
            return None;
        }
        // SAFETY: the caller guarantees the communicator.
        thread.recorder.begin_call(unsafe { thread.find_index(communicator) }, operation);
        Some(thread)
    }

    /// Counts the call in the size class of `size`.
    ///
    /// # Safety
    /// If the call has a peer, its communicator is live.
    #[inline(always)]
    unsafe fn end(&self, size: usize) {
        if let Some(thread) = self.thread
            && let Some(duration) = thread.recorder.end_call(size, self.bytes)
        {
            // SAFETY: the caller guarantees the communicator.
            unsafe { thread.attribute_wait(self.communicator, self.peer, duration) }
        }
    }

    #[inline(always)]
    pub fn add_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// Sets the rank for which a long call has waited.
    #[inline(always)]
    pub fn set_peer(&mut self, rank: c_int) {
        self.peer = rank;
    }

    /// Adds bytes that go to `rank`, which the matrix shows.
    ///
    /// # Safety
    /// The call's communicator is live.
    #[inline(always)]
    pub unsafe fn add_block(&mut self, rank: c_int, bytes: usize) {
        self.bytes += bytes;
        if let Some(thread) = self.thread.filter(|_| bytes > 0)
            // SAFETY: the caller guarantees the communicator.
            && let Some(target) = unsafe { find_job_rank(self.communicator, rank) }
        {
            thread.recorder.add_traffic(target, bytes);
        }
    }

    /// # Safety
    /// As for [`Self::add_block`].
    #[inline(always)]
    pub unsafe fn set_destination(&mut self, rank: c_int, bytes: usize) {
        (self.peer, self.is_send) = (rank, true);
        // SAFETY: the caller guarantees the communicator.
        unsafe { self.add_block(rank, bytes) }
    }
}

/// Returns the bytes of `count` elements. `datatype` is not read unless `count` is positive.
///
/// # Safety
/// It is then live.
#[inline(always)]
pub unsafe fn count_bytes(count: impl abi::Integer, datatype: *mut abi::Datatype) -> usize {
    // SAFETY: the caller guarantees the datatype.
    if count.to_isize() > 0 { count.to_usize().saturating_mul(unsafe { (*datatype).size }) } else { 0 }
}

/// Records the call `forward`. If that succeeds, `describe` adds its bytes and its peer.
///
/// # Safety
/// Unless the mode is persistent, `communicator` is null, or is live and has been added. A successful call stores a
/// request in the mode's handle.
#[inline(always)]
pub unsafe fn record_call(
    (wrapper, mode, communicator): (&Wrapper, Mode, *mut Communicator),
    forward: impl FnOnce() -> c_int,
    describe: impl FnOnce(&mut Call),
) -> c_int {
    let (operation, is_persistent) = (wrapper.operation(), matches!(mode, Mode::Persistent(_)));
    // SAFETY: the caller guarantees the communicator and the request.
    unsafe {
        let mut call = Call::new(if is_persistent { None } else { Call::begin(operation, communicator) }, communicator);
        let result = forward();
        if result == SUCCESS {
            describe(&mut call);
            if let Mode::Nonblocking(handle) | Mode::Persistent(handle) = mode
                && let Some(annotation) = find_annotation(*handle)
            {
                let Call { bytes, peer, is_send, .. } = call;
                let start = if is_persistent { (**handle).start.replace(start) } else { None };
                annotation.write(Annotation { start, bytes, peer, is_send, operation });
            }
        }
        call.end(call.bytes);
        result
    }
}

/// Starts persistent requests. Each is counted under the operation that created it, and the first gets the time.
unsafe extern "C" fn start(count: usize, handles: *mut *mut Request) -> c_int {
    // SAFETY: Open MPI passes at least one request, and each has this start function.
    unsafe {
        let requests = std::slice::from_raw_parts_mut(handles, count);
        let (first, communicator) = (read_annotation(requests[0]), (*requests[0]).communicator);
        let mut call = Call::new(Call::begin(first.operation, communicator), communicator);
        let result = match first.start {
            Some(start) if count == 1 => start(1, handles),
            _ => start_several(requests, call.thread),
        };
        if first.is_send {
            call.add_block(first.peer, first.bytes)
        } else {
            call.add_bytes(first.bytes)
        }
        call.end(first.bytes);
        result
    }
}

/// Starts `requests` with their original functions, and counts all but the first.
///
/// # Safety
/// As for [`read_annotation`], and each is inactive.
#[inline(never)]
unsafe fn start_several(requests: &mut [*mut Request], thread: Option<&'static Thread>) -> c_int {
    let mut result = SUCCESS;
    // SAFETY: the caller guarantees the requests, and each retains its communicator.
    unsafe {
        let get_address = |request: &_| read_annotation(*request).start.map(|start| start as usize);
        for group in requests.chunk_by_mut(|a, b| get_address(a) == get_address(b)) {
            let start = read_annotation(group[0]).start;
            let group_result = start.map_or(SUCCESS, |start| start(group.len(), group.as_mut_ptr()));
            result = if result == SUCCESS { group_result } else { result };
        }
        let Some(thread) = thread else { return result };
        for &request in &requests[1..] {
            let (Annotation { bytes, peer, is_send, operation, .. }, communicator) =
                (read_annotation(request), (*request).communicator);
            if is_send {
                Call::new(Some(thread), communicator).add_block(peer, bytes);
            }
            thread.recorder.count_call(thread.find_index(communicator), operation, bytes);
        }
    }
    result
}

/// # Safety
/// `request` is live, and has [`start`] as its start function.
#[inline(always)]
unsafe fn read_annotation(request: *mut Request) -> Annotation {
    // SAFETY: `record_call` annotated the request when it set that function.
    unsafe { *(&raw const (*request).free_list_item).cast() }
}

/// Records a wait or a test, under the communicator and the size of its first active request.
///
/// # Safety
/// `handles` has `count` elements, which are live requests until `forward` returns.
#[inline(always)]
pub unsafe fn record_completion(
    (wrapper, count, handles): (&Wrapper, usize, *mut *mut Request),
    is_wait: bool,
    forward: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees the requests, and each retains its communicator.
    unsafe {
        let mut active =
            (0..count).map(|index| *handles.add(index)).filter(|&request| (*request).state != abi::REQUEST_INACTIVE);
        let first = active.find_map(|request| Some(((*find_annotation(request)?).bytes, (*request).communicator)));
        let (size, communicator) = first.unwrap_or((0, ptr::null_mut()));
        let thread = Call::begin(wrapper.operation(), communicator);
        let waiting_thread = thread.filter(|_| is_wait && count > 0);
        waiting_thread.inspect(|thread| thread.handles.set(ptr::slice_from_raw_parts(handles, count)));
        let result = forward();
        waiting_thread.inspect(|thread| thread.handles.set(&[] as _));
        Call::new(thread, ptr::null_mut()).end(size);
        result
    }
}

/// Called by Open MPI's progress loop, which every wait reaches within microseconds.
#[cold]
pub fn record_progress(recorder: &Recorder) {
    let thread = Thread::get();
    if thread.recorder.is_in_call() {
        if !thread.is_long.replace(true) {
            thread.recorder.time_remainder();
        }
        // SAFETY: the handles are those of this thread's wait, and an annotated request retains its communicator.
        unsafe {
            let mut pending = (*thread.handles.get()).iter().copied().filter(|&request| is_pending(request));
            if let Some(request) = pending.next()
                && let Some(annotation) = find_annotation(request)
            {
                let (Annotation { peer, operation, .. }, communicator) = (*annotation, (*request).communicator);
                thread.awaited.set(match (*request).kind {
                    abi::REQUEST_COLL => Some(Awaited::Collective(thread.find_index(communicator), operation)),
                    _ => find_job_rank(communicator, peer).map(Awaited::Peer),
                });
            }
        }
    } else if is_in_mpi_init() {
        recorder.restart_clock();
    } else if is_in_mpi_finalize() {
        recorder.stop_clock();
    } else {
        thread.recorder.record_outside_poll(OTHER_WAITS);
    }
}
