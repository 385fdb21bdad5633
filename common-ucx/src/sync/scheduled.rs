//! What the crate's own tests build with: the real atomics and map, with `shuttle` free to switch threads
//! around each operation. This explores interleavings, not the reorderings of a weak memory model.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};
use std::ops::Deref;
use std::sync::atomic::{self, Ordering};
use std::time::Duration;

use dashmap::mapref::one::Ref;
use dashmap::try_result::TryResult;

thread_local!(static EXPLORING: Cell<bool> = const { Cell::new(false) });

/// Runs `check` under that many seeded schedules.
pub(crate) fn explore_schedules(schedules: usize, check: impl Fn() + Send + Sync + 'static) {
    let mut config = shuttle::Config::new();
    (config.stack_size, config.failure_persistence) = (1 << 20, shuttle::FailurePersistence::None);
    EXPLORING.set(true);
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, schedules), config).run(check);
    EXPLORING.set(false);
}

/// Runs `work(0)` to `work(count - 1)`, each on a thread of the schedule.
pub(crate) fn run_on_threads(count: usize, work: impl Fn(usize)) {
    struct Shared<T>(T);
    // SAFETY: shuttle's threads take turns on one real thread.
    unsafe impl<T> Sync for Shared<T> {}
    let work = &Shared(work);
    shuttle::thread::scope(|scope| (0..count).for_each(|index| _ = scope.spawn(move || { work }.0(index))));
}

/// Distinguishes shuttle's threads, which share one real thread.
pub fn get_thread_id() -> u64 {
    let task = EXPLORING.get().then(shuttle::current::get_current_task).flatten();
    // SAFETY: `pthread_self` has no precondition.
    task.map_or_else(|| unsafe { libc::pthread_self() }, |task| 16 * (usize::from(task) as u64 + 1))
}

pub(crate) fn switch() {
    if EXPLORING.get() && !std::thread::panicking() {
        shuttle::thread::sleep(Duration::ZERO);
    }
}

/// A switch afterwards shows plain accesses that are on the wrong side of the operation.
fn between_switches<T>(operation: impl FnOnce() -> T) -> T {
    switch();
    let result = operation();
    switch();
    result
}

macro_rules! scheduled {
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pub fn $method(&self, $($argument: $type),*) $(-> $result)? {
            between_switches(|| self.0.$method($($argument),*))
        }
    )*};
}

macro_rules! atomics {
    ($($name:ident $(<$parameter:ident>)?: $value:ty { $($more:tt)* })*) => {$(
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name$(<$parameter>)?(atomic::$name$(<$parameter>)?);

        impl$(<$parameter>)? Deref for $name$(<$parameter>)? {
            type Target = atomic::$name$(<$parameter>)?;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        #[allow(dead_code, reason = "not every type needs every method")]
        impl$(<$parameter>)? $name$(<$parameter>)? {
            pub const fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            scheduled! {
                load(order: Ordering) -> $value;
                store(value: $value, order: Ordering);
                swap(value: $value, order: Ordering) -> $value;
                compare_exchange(old: $value, new: $value, won: Ordering, lost: Ordering) -> Result<$value, $value>;
                try_update(won: Ordering, lost: Ordering, next: impl FnMut($value) -> Option<$value>)
                    -> Result<$value, $value>;
                $($more)*
            }
        }
    )*};
}

atomics! {
    AtomicBool: bool {}
    AtomicU32: u32 { fetch_add(amount: u32, order: Ordering) -> u32; fetch_sub(amount: u32, order: Ordering) -> u32; }
    AtomicU64: u64 { fetch_add(amount: u64, order: Ordering) -> u64; }
    AtomicPtr<T>: *mut T {}
}

impl<T> AtomicPtr<T> {
    /// # Safety
    /// As for [`atomic::AtomicPtr::from_ptr`].
    pub unsafe fn from_ptr<'a>(pointer: *mut *mut T) -> &'a Self {
        // SAFETY: the layouts are the same, and the caller guarantees the pointer.
        unsafe { &*pointer.cast() }
    }
}

/// Waits for a shard's lock by switching, since its holder is on the same real thread.
pub struct DashMap<K, V, S>(dashmap::DashMap<K, V, S>);

impl<K: Eq + Hash + Copy, V, S: BuildHasher + Clone> DashMap<K, V, S> {
    pub fn with_hasher_and_shard_amount(hasher: S, shards: usize) -> Self {
        Self(dashmap::DashMap::with_hasher_and_shard_amount(hasher, shards))
    }

    fn once_unlocked(&self, is_locked: impl Fn() -> bool) -> &dashmap::DashMap<K, V, S> {
        switch();
        while is_locked() {
            switch();
        }
        &self.0
    }

    pub fn get(&self, key: &K) -> Option<Ref<'_, K, V>> {
        self.once_unlocked(|| matches!(self.0.try_get(key), TryResult::Locked)).get(key)
    }

    pub fn entry(&self, key: K) -> dashmap::Entry<'_, K, V> {
        self.once_unlocked(|| self.0.try_entry(key).is_none()).entry(key)
    }

    pub fn remove(&self, key: &K) -> Option<(K, V)> {
        self.once_unlocked(|| self.0.try_entry(*key).is_none()).remove(key)
    }
}

impl<K, V, S> Deref for DashMap<K, V, S> {
    type Target = dashmap::DashMap<K, V, S>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
