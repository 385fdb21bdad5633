//! The progress hooks and tag ranges of external libraries that share the worker.

use std::ffi::{c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};

use crate::sync::{AtomicBool, AtomicU64, Counter, Threading};

/// A function that every progress iteration calls. It returns its number of events.
#[derive(Clone, Copy)]
pub struct ProgressHook {
    pub function: unsafe extern "C" fn(*mut c_void) -> c_uint,
    pub argument: *mut c_void,
}

// SAFETY: the caller of `add_hook` guarantees that any thread may call the hook.
unsafe impl Send for ProgressHook {}

impl PartialEq for ProgressHook {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.function, other.function) && self.argument == other.argument
    }
}

#[derive(Default)]
struct Hooks {
    registered: Vec<ProgressHook>,
    running: Option<(ThreadId, ProgressHook)>,
}

#[derive(Default)]
pub struct ExternalLibraries {
    pub(crate) has_worker: AtomicBool,
    has_hooks: AtomicBool,
    hooks: Mutex<Hooks>,
    next_tag_range: AtomicU64,
    pub(crate) send_count: Counter,
    pub(crate) sent_bytes: Counter,
}

impl ExternalLibraries {
    /// Returns false if the hook is already registered.
    ///
    /// # Safety
    /// Until it is removed, any thread that drives progress may call the hook.
    pub unsafe fn add_hook(&self, hook: ProgressHook) -> bool {
        let registered = &mut self.hooks.lock().unwrap().registered;
        let is_new = !registered.contains(&hook);
        registered.extend(is_new.then_some(hook));
        self.has_hooks.store(true, Relaxed);
        is_new
    }

    /// Returns false if the hook is not registered. Otherwise waits until no other thread is running it.
    pub fn remove_hook(&self, hook: ProgressHook) -> bool {
        let mut hooks = self.hooks.lock().unwrap();
        let Some(index) = hooks.registered.iter().position(|&registered| registered == hook) else { return false };
        hooks.registered.remove(index);
        self.has_hooks.store(!hooks.registered.is_empty(), Relaxed);
        while hooks.running.is_some_and(|(thread_id, running)| running == hook && thread_id != thread::current().id()) {
            drop(hooks);
            thread::yield_now();
            hooks = self.hooks.lock().unwrap();
        }
        true
    }

    /// Threads that race may lose a count.
    #[inline]
    pub fn count_send(&self, len: usize) {
        self.send_count.add(1, Threading::Serialized);
        self.sent_bytes.add(len as u64, Threading::Serialized);
    }

    pub fn remove_hooks(&self) {
        self.hooks.lock().unwrap().registered.clear();
    }

    #[inline]
    pub(crate) fn progress(&self) -> usize {
        if self.has_hooks.load(Relaxed) { self.run_hooks() } else { 0 }
    }

    /// One hook runs at a time, so a hook may drive progress without being re-entered.
    #[cold]
    fn run_hooks(&self) -> usize {
        let (mut hooks, mut events, mut index) = (self.hooks.lock().unwrap(), 0, 0);
        while let (None, Some(&hook)) = (hooks.running, hooks.registered.get(index)) {
            hooks.running = Some((thread::current().id(), hook));
            drop(hooks);
            // SAFETY: the caller of `add_hook` allows this call, and `remove_hook` waits for it.
            events += unsafe { (hook.function)(hook.argument) } as usize;
            hooks = self.hooks.lock().unwrap();
            hooks.running = None;
            index += 1;
        }
        events
    }

    /// The number of the first range of tags above all that this process has claimed.
    pub fn next_tag_range(&self) -> u64 {
        self.next_tag_range.load(Relaxed)
    }

    /// Reserves `range` permanently. Returns false if this process may already have assigned it.
    pub fn claim_tag_range(&self, range: u64) -> bool {
        self.next_tag_range.fetch_max(range + 1, Relaxed) <= range
    }
}
