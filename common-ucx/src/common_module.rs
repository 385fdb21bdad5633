//! The state that all components of a process share, and its progress loop.

use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use tandem_shm::Segment;
use ucx1_sys::ucp_ep_h;

use crate::channel::{BackgroundPoll, Channel, State};
use crate::convertor::Cache;
use crate::events::Events;
use crate::external_libraries::ExternalLibraries;
use crate::gpu::{self, Gpu};
use crate::idle_backoff::IdleBackoff;
use crate::list::Handle;
use crate::lock::Lock;
use crate::modex::ModexData;
use crate::oversubscription::{CpuAllocation, Oversubscription};
use crate::process::Process;
use crate::progress_thread::{ProgressThread, Target};
use crate::sync::AtomicBool;
use crate::ucp::GenericDatatype;
use crate::{
    Convertor, Counter, Counters, Options, Peer, PeerName, Request, Result, Runtime, Scope, Threading, Worker,
    with_float_traps_masked,
};

/// The number of tandem's polls between two calls to the runtime's progress function.
const POLLS_PER_RUNTIME_PROGRESS: u32 = 128;
const TESTS_PER_RUNTIME_PROGRESS: u64 = 16;
/// The number of idle polls after which a thread yields to the other threads of its process.
const POLLS_PER_THREAD_YIELD: u32 = 16;

pub struct CommonModule {
    progress_thread: Mutex<Option<ProgressThread>>,
    state: Lock<State>,
    /// Set if the launcher did not report an oversubscription that the ranks have detected.
    oversubscription: OnceLock<Oversubscription>,
    /// Threads that race may lose a count.
    test_count: Counter,
    cache: Cache,
    external_libraries: ExternalLibraries,
    // Dropped last, since the other fields use its worker.
    process: Process,
}

impl Deref for CommonModule {
    type Target = Process;

    #[inline(always)]
    fn deref(&self) -> &Process {
        &self.process
    }
}

fn create_segment(
    worker: &Worker,
    Options { name, settings, node_rank_count, .. }: &Options,
) -> Result<Segment, String> {
    worker.allows_shared_memory().then_some(()).ok_or("shared memory is left out of UCX_TLS, full or forbidden")?;
    let config = tandem_shm::Config {
        name: name.0,
        fastbox_count: usize::from(settings.fastboxes).min(node_rank_count.saturating_sub(1)),
        fastbox_threshold: settings.fastbox_threshold,
        max_poll_delay: settings.spin_count / 2,
        shared_cache_latency: settings.get_shared_cache_latency(),
    };
    Segment::create(config).map_err(|cause| format!("creating a shared-memory segment failed: {cause}"))
}

impl CommonModule {
    /// Creates the worker. The runtime then publishes [`Self::encode_modex_data`] to every peer.
    ///
    /// # Safety
    /// Under [`Threading::Serialized`], one thread at a time uses the common module and every object created from it.
    /// No [`Handle`] is used after the common module has been closed or dropped.
    pub unsafe fn open(runtime: Box<dyn Runtime>, options: Options) -> Result<Arc<Self>> {
        let mut fallbacks = Vec::new();
        if options.settings.cuda
            && let Err(cause) = gpu::create_context(runtime.node_rank())
        {
            fallbacks.push(format!("no CUDA context was made: {cause}"));
        }
        let worker = with_float_traps_masked(|| Worker::open(&options, &*runtime, &mut fallbacks))?;
        let segment = create_segment(&worker, &options);
        let events = Events::attach(&worker, options.node_rank_count < options.job_rank_count)?;
        let segment = segment.inspect_err(|cause| fallbacks.push(format!("on-node messages use UCP: {cause}"))).ok();
        let gpu = Gpu::detect(options.settings.stream, runtime.accelerator(), &worker, &mut fallbacks)?;
        let modex_data = ModexData {
            host: options.host.clone(),
            node: options.node,
            is_oversubscribed: options.is_oversubscribed,
            has_cuda_support: gpu.is_some_and(|gpu| gpu.has_ucx_support()),
            has_rdma: worker.has_rdma(),
            cpus: CpuAllocation::read(),
            worker_address: with_float_traps_masked(|| worker.query_address(Scope::Local))?,
            segment: segment.as_ref().map(|segment| segment.key),
        };
        let keep_shapes = options.settings.has_output();
        let cache = Cache::new(runtime.cache_slot_offset(), keep_shapes);
        let process = Process {
            multithreaded: AtomicBool::new(options.threading == Threading::Multiple),
            yields_when_idle: AtomicBool::new(options.is_oversubscribed),
            runtime_needs_progress: AtomicBool::new(false),
            gpu,
            activity: segment.as_ref().map(Segment::activity).unwrap_or_default(),
            requests: Default::default(),
            blocks: Default::default(),
            events,
            buffer_datatype: GenericDatatype::for_message_buffers(worker.api())?,
            runtime,
            options,
            modex_data,
            fallbacks: Mutex::new(fallbacks),
            worker,
        };
        let (state, external_libraries) = (Lock::new(State::new(&process, segment)), ExternalLibraries::default());
        let (progress_thread, oversubscription, test_count) = Default::default();
        Ok(Arc::new(Self { progress_thread, state, oversubscription, test_count, cache, external_libraries, process }))
    }

    /// Starts the progress thread, if the settings allow it. The components must be attached.
    pub fn start_progress_thread(self: &Arc<Self>) {
        if self.settings().progress_thread {
            match ProgressThread::start(BackgroundTarget(Arc::as_ptr(self)), &self.activity, self.settings()) {
                Ok(thread) => *self.progress_thread.lock().unwrap() = Some(thread),
                Err(cause) => self.record_fallback(format!("the progress thread did not start: {cause}")),
            }
        }
    }

    /// Whether several of the program's threads have been calling tandem recently.
    pub fn has_concurrent_threads(&self) -> bool {
        self.threading() == Threading::Multiple && !self.state.is_biased_to_caller()
    }

    /// The data that peers need to connect to this process.
    pub fn encode_modex_data(&self) -> Vec<u8> {
        self.modex_data.encode()
    }

    /// As [`Self::encode_modex_data`], but only for peers in `scope`.
    pub fn encode_scoped_modex_data(&self, scope: Scope) -> Result<Vec<u8>> {
        if scope == Scope::Local {
            return Ok(self.encode_modex_data());
        }
        let worker_address = with_float_traps_masked(|| self.worker.query_address(scope))?;
        // The segment stays, because PMIx gives this data to other jobs on the same node too.
        Ok(ModexData { worker_address, cpus: CpuAllocation::default(), ..self.modex_data.clone() }.encode())
    }

    /// Checks whether `node_ranks` outnumber the CPUs that their affinity masks and quotas allow. If so, waits back off.
    pub fn detect_oversubscription(&self, node_ranks: impl Iterator<Item = PeerName>) {
        let all_modex_data: Vec<_> =
            node_ranks.filter_map(|name| ModexData::fetch(self.runtime(), name).ok()).collect();
        let detected = Oversubscription::from_allocations(
            &all_modex_data.iter().map(|modex_data| &modex_data.cpus).collect::<Vec<_>>(),
        );
        if detected.is_oversubscribed() && !self.options.is_oversubscribed {
            _ = self.oversubscription.set(detected);
            self.record_fallback("waits back off: the ranks of this node outnumber their CPUs".into());
        }
    }

    /// Records a poll by a thread that waits, which yields the CPU if that lets other ranks of the node run.
    #[inline]
    fn back_off(&self, event_count: usize) {
        if let Some(oversubscription) = self.oversubscription.get()
            && !self.yields_when_idle.load(Relaxed)
        {
            oversubscription.back_off(event_count);
        }
    }

    /// A key that is equal in all processes that share memory with this one. `None` without a shared-memory segment.
    pub fn shared_memory_key(&self) -> Option<NonZeroU64> {
        self.modex_data.compute_shared_memory_key()
    }

    #[inline]
    pub fn convertor(&self) -> Convertor<'_> {
        Convertor { runtime: &self.runtime, cache: &self.cache }
    }

    pub fn external_libraries(&self) -> &ExternalLibraries {
        &self.external_libraries
    }

    /// Locks the channel. A thread that has it locked already panics or deadlocks, so it must not wait or drive progress.
    #[inline(always)]
    pub fn channel(&self) -> Channel<'_> {
        Channel::new(self, self.state.lock())
    }

    /// Locks the channel if no other thread has used it recently.
    #[inline(always)]
    pub fn try_lock_channel_fast(&self) -> Option<Channel<'_>> {
        Some(Channel::new(self, self.state.try_lock_fast()?))
    }

    pub(crate) fn peer(&self, name: PeerName) -> Handle<Peer> {
        self.channel().peer(name)
    }

    /// Gives the worker to an external library. The progress thread never uses it afterwards.
    pub fn share_worker(&self) {
        // An external library may call this again from a callback of UCP, with the channel locked.
        if !self.external_libraries.has_worker.load(Acquire) {
            self.channel().set_worker_used_unlocked(true);
            self.external_libraries.has_worker.store(true, Release);
        }
        self.activate_worker();
    }

    /// The only endpoint to `peer`, for a library that sends on the worker itself.
    pub fn endpoint(&self, peer: Handle<Peer>) -> Result<ucp_ep_h> {
        self.share_worker();
        self.channel().get_endpoint(peer)
    }

    /// Runs `start`, and sends the small messages that it starts for one peer on another host as one.
    #[inline(always)]
    pub fn coalesce_sends<T>(&self, start: impl FnOnce() -> T) -> T {
        let uses_network = self.events.is_active();
        uses_network.then(|| self.channel().begin_coalescing());
        let result = start();
        uses_network.then(|| self.channel().end_coalescing());
        result
    }

    /// Polls the transports, then runs the callbacks of completed requests. Returns the number of events.
    #[inline]
    pub fn progress(&self) -> usize {
        self.poll_and_run_callbacks(false)
    }

    /// [`Self::progress`] for a loop in the runtime or the program. It backs off while that loop is idle.
    #[inline]
    pub fn progress_in_loop(&self) -> usize {
        let event_count = self.progress();
        self.back_off(event_count);
        if self.may_spin() {
            IdleBackoff::record_outer_poll(event_count);
        }
        event_count
    }

    /// The progress of a call that tests for completion. It includes the runtime's at intervals. Returns false if it
    /// is known to have had no event.
    #[inline]
    pub fn progress_for_test(&self) -> bool {
        if self.may_poll_exclusively()
            && !self.test_count.add(1, Threading::Serialized).is_multiple_of(TESTS_PER_RUNTIME_PROGRESS)
        {
            self.progress_in_loop() > 0
        } else {
            self.runtime.progress();
            true
        }
    }

    /// `spinning` means that the caller polls again immediately.
    #[inline]
    fn poll_and_run_callbacks(&self, spinning: bool) -> usize {
        let Some(state) = self.state.lock_if_uncontended() else { return 0 };
        let mut channel = Channel::new(self, state);
        let mut events = if spinning { channel.poll_once(true) } else { channel.poll() };
        while let Some((request, callback)) = channel.pop_completed() {
            drop(channel);
            events += 1;
            // SAFETY: the owner set this callback for this request, and no lock is held.
            unsafe { callback(request) };
            channel = self.channel();
        }
        drop(channel);
        events + self.external_libraries.progress()
    }

    /// Drives the progress of tandem and of the runtime until `done` returns true.
    #[inline(always)]
    pub fn wait_until(&self, mut done: impl FnMut() -> bool) {
        let (mut poll_count, mut backoff, mut announcement) = (0u32, IdleBackoff::default(), None);
        while !done() {
            announcement.get_or_insert_with(|| self.announce_wait());
            let events = self.poll_and_run_callbacks(self.may_spin());
            if self.may_spin() {
                backoff.record_poll(events);
            }
            // Counted whether or not there were events, so that steady traffic does not starve the runtime.
            poll_count = poll_count.wrapping_add(1);
            if poll_count.is_multiple_of(POLLS_PER_RUNTIME_PROGRESS) || self.runtime_needs_progress.load(Relaxed) {
                self.runtime.progress();
            } else if events == 0 {
                self.pause();
                if poll_count.is_multiple_of(POLLS_PER_THREAD_YIELD) || self.yields_when_idle.load(Relaxed) {
                    self.yield_if_needed(poll_count);
                }
            }
            self.back_off(events);
        }
    }

    #[inline(always)]
    fn pause(&self) {
        // Polling an active worker already takes longer than a pause instruction.
        if !self.events.is_active() {
            std::hint::spin_loop();
        }
    }

    /// A yield gives any busy process on this core a whole time slice, so it needs a rank or thread that benefits.
    #[cold]
    fn yield_if_needed(&self, poll_count: u32) {
        if self.yields_when_idle.load(Relaxed)
            || poll_count > POLLS_PER_RUNTIME_PROGRESS && self.has_concurrent_threads()
        {
            std::thread::yield_now();
        }
    }

    #[inline]
    pub fn wait(&self, request: Request) {
        self.wait_until(|| request.is_complete());
    }

    pub fn counters(&self) -> Counters {
        let mut counters = Counters {
            workers: (!self.worker.raw().is_null()).into(),
            translations: self.cache.translations.get(),
            cache_hits: self.cache.hits.get(),
            library_messages: self.external_libraries.send_count.get(),
            library_bytes: self.external_libraries.sent_bytes.get(),
            packed_bytes: self.cache.packed_bytes.get(),
            requests: self.requests.list().len() as u64,
            shapes: self.cache.count_shapes(),
            fallbacks: self.fallbacks.lock().unwrap().clone(),
            ..Counters::default()
        };
        self.channel().count(&mut counters);
        counters
    }

    /// Closes the endpoints and destroys the worker. `barrier` must return only when every process of the job
    /// has entered it, and drive [`Self::progress`] meanwhile.
    ///
    /// # Safety
    /// No other thread uses the common module, every known datatype is live, and the common module is afterwards only dropped.
    pub unsafe fn close(&self, mut barrier: impl FnMut()) {
        self.progress_thread.lock().unwrap().take();
        self.external_libraries.remove_hooks();
        // Peers may still need this process to progress transfers whose requests were freed.
        barrier();
        // SAFETY: the caller guarantees exclusive use of the common module, and that cached datatypes are live.
        unsafe {
            with_float_traps_masked(|| self.channel().disconnect());
            barrier();
            self.convertor().list_cached().into_iter().for_each(|datatype| self.convertor().evict(datatype));
            self.channel().release();
            self.gpu.iter().for_each(Gpu::close);
            self.worker.destroy();
        }
    }
}

/// The common module stops the thread before it is closed or dropped.
struct BackgroundTarget(*const CommonModule);

// SAFETY: the thread uses only the locked channel, and callbacks that `set_schedule_callback` allows on it.
unsafe impl Send for BackgroundTarget {}

impl BackgroundTarget {
    fn try_lock_channel(&self) -> Option<Channel<'_>> {
        // SAFETY: the common module outlives the thread.
        let common_module = unsafe { &*self.0 };
        Some(Channel::new(common_module, common_module.state.lock_if_idle()?))
    }
}

impl Target for BackgroundTarget {
    fn poll(&self, is_wakeup: bool) -> Option<BackgroundPoll> {
        let mut channel = self.try_lock_channel()?;
        is_wakeup.then(|| channel.count_wakeup());
        let mut poll = channel.poll_in_background();
        while let Some((request, callback)) = channel.pop_schedule_step() {
            drop(channel);
            poll.event_count += 1;
            // SAFETY: the owner set this callback for this request and allowed this thread, and no lock is held.
            unsafe { callback(request) };
            channel = self.try_lock_channel()?;
        }
        Some(poll)
    }

    fn slow_down_timer(&self, is_network_idle: bool) {
        if let Some(mut channel) = self.try_lock_channel() {
            channel.slow_down_timer(is_network_idle);
        }
    }
}

impl Drop for CommonModule {
    fn drop(&mut self) {
        self.progress_thread.lock().unwrap().take();
        // SAFETY: `&mut self` is the only reference to the common module.
        unsafe {
            self.channel().release();
            self.gpu.iter().for_each(Gpu::close);
            // Cancelling pending operations runs callbacks, which need the requests and the events.
            self.worker.destroy();
        }
    }
}
