//! The resources of this process that the channel and the components use: worker, runtime, settings and free lists.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use tandem_shm::LocalActivity;

use crate::block_pool::BlockPool;
use crate::events::Events;
use crate::gpu::{self, Gpu};
use crate::modex::ModexData;
use crate::request::{Request, RequestPool};
use crate::settings::Settings;
use crate::sync::{AtomicBool, Threading};
use crate::ucp::GenericDatatype;
use crate::{Options, PeerName, Retained, Runtime, Worker};

pub struct Process {
    pub(crate) multithreaded: AtomicBool,
    pub(crate) yields_when_idle: AtomicBool,
    pub(crate) runtime_needs_progress: AtomicBool,
    pub(crate) gpu: Option<Gpu>,
    pub(crate) activity: LocalActivity,
    pub(crate) requests: RequestPool,
    pub(crate) blocks: BlockPool,
    pub(crate) events: Box<Events>,
    pub(crate) buffer_datatype: GenericDatatype,
    pub(crate) runtime: Box<dyn Runtime>,
    pub(crate) options: Options,
    pub(crate) modex_data: ModexData,
    pub(crate) fallbacks: Mutex<Vec<String>>,
    // Dropped last, since the other fields use it.
    pub(crate) worker: Worker,
}

impl Process {
    pub(crate) fn local_modex_data(&self) -> &ModexData {
        &self.modex_data
    }

    #[inline]
    pub fn name(&self) -> PeerName {
        self.options.name
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    #[inline(always)]
    pub fn settings(&self) -> &Settings {
        &self.options.settings
    }

    #[inline]
    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    #[inline]
    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    /// `None` if every buffer of this process is in host memory.
    #[inline]
    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    #[inline]
    pub fn threading(&self) -> Threading {
        if self.multithreaded.load(Relaxed) { Threading::Multiple } else { Threading::Serialized }
    }

    /// Makes counters atomic, for a runtime whose thread level rises after start-up. The worker keeps its mode, so
    /// from then on it may be called only with the channel locked, unless it was opened as multithreaded.
    pub fn enable_threads(&self) {
        Retained::enable_atomic_counts();
        self.multithreaded.store(true, Relaxed);
    }

    pub fn set_yield_when_idle(&self, yields_when_idle: bool) {
        self.yields_when_idle.store(yields_when_idle, Relaxed);
    }

    /// Whether a short spin keeps no other rank from running.
    #[inline]
    pub(crate) fn may_spin(&self) -> bool {
        !self.yields_when_idle.load(Relaxed)
    }

    /// While this is set, every iteration of a wait drives the runtime's progress, on which peers may depend.
    pub fn set_runtime_needs_progress(&self, needs_progress: bool) {
        self.runtime_needs_progress.store(needs_progress, Relaxed);
    }

    /// Whether a wait may poll only tandem's own transports for a short time.
    #[inline]
    pub fn may_poll_exclusively(&self) -> bool {
        self.may_spin() && !self.runtime_needs_progress.load(Relaxed)
    }

    /// As [`Self::may_poll_exclusively`], for a rank that shares its CPU and so yields between polls.
    #[inline]
    pub fn may_yield_exclusively(&self) -> bool {
        !self.may_spin() && !self.runtime_needs_progress.load(Relaxed)
    }

    /// Makes every progress iteration poll the worker, since another library has traffic on it.
    pub fn activate_worker(&self) {
        self.events.activate();
    }

    #[inline]
    pub fn get_request(&self) -> Request {
        self.requests.get()
    }

    /// # Safety
    /// `request` came from [`Self::get_request`], is not in flight, and is not used again.
    #[inline]
    pub unsafe fn release_request(&self, request: Request) {
        // SAFETY: the caller's guarantees are those of this call.
        unsafe { self.requests.put(request) }
    }

    /// Tells the peers on this node, until the result is dropped, that this process keeps polling.
    #[inline(always)]
    pub fn announce_wait(&self) -> impl Drop {
        self.activity.announce_wait()
    }

    /// Records, once, why a fast path could not be used.
    pub fn record_fallback(&self, reason: String) {
        let mut fallbacks = self.fallbacks.lock().unwrap();
        if !fallbacks.contains(&reason) {
            fallbacks.push(reason);
        }
    }
}

impl gpu::FallbackLog for Process {
    fn record_fallback(&self, reason: String) {
        self.record_fallback(reason);
    }
}
