//! The lock and the free lists, under many schedules.

use std::cell::{Cell, RefCell};

use super::Lock;
use crate::block_pool::BlockPool;
use crate::request::RequestPool;
use crate::sync::Counter;
use crate::sync::Threading::Multiple;
use crate::sync::scheduled::{explore_schedules, run_on_threads, switch};

#[test]
#[should_panic(expected = "a thread does not take a lock that it has")]
fn locking_twice_panics() {
    let lock = Lock::new(());
    drop(lock.lock());
    let _guards = [lock.lock(), lock.lock()];
}

#[test]
fn real_threads_revoke_the_bias_and_lose_no_update() {
    for _ in 0..200 {
        let lock = Lock::new(0u32);
        let increment = || *lock.lock() += 1;
        (0..10).for_each(|_| increment());
        assert!(lock.try_lock_fast().is_some(), "the lock is not biased");
        std::thread::scope(|scope| [(); 2].map(|()| _ = scope.spawn(|| (0..1000).for_each(|_| increment()))));
        assert_eq!(*lock.lock(), 2010);
    }
}

#[test]
fn lock_and_counter_lose_no_update() {
    explore_schedules(1000, || {
        let (lock, counter) = (Lock::new(0), Counter::default());
        run_on_threads(3, |thread| {
            for _ in 0..5 {
                let guard = if thread == 0 { lock.lock_if_uncontended() } else { Some(lock.lock()) };
                let Some(mut guard) = guard else { continue };
                let before = *guard;
                switch();
                *guard = before + 1;
                drop(guard);
                counter.add(1, Multiple);
            }
        });
        assert_eq!(*lock.lock_if_uncontended().expect("the lock is free"), counter.get());
    });
}

/// Gets and puts items on three threads, checks that none has two owners, and returns their addresses.
fn use_concurrently<T>(get: impl Fn() -> T, address: impl Fn(&T) -> usize, put: impl Fn(T)) -> Vec<usize> {
    let (owned, seen) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
    run_on_threads(3, |_| {
        for _ in 0..3 {
            let item = get();
            assert!(!owned.borrow().contains(&address(&item)), "two threads own one item");
            [&owned, &seen].iter().for_each(|list| list.borrow_mut().push(address(&item)));
            switch();
            owned.borrow_mut().retain(|&each| each != address(&item));
            put(item);
        }
    });
    let mut seen = seen.into_inner();
    seen.sort();
    seen.dedup();
    seen
}

#[test]
fn request_has_one_owner_and_none_is_lost() {
    explore_schedules(1000, || {
        let pool = RequestPool::default();
        // SAFETY: each request goes back once.
        let (get, put) = (|| pool.get(), |request| unsafe { pool.put(request) });
        let seen = use_concurrently(get, |request| request.as_ptr().addr(), put);
        let all = pool.list();
        assert!(seen.len() == all.len() && all.len() <= 3);
        seen.iter().for_each(|_| assert!(seen.contains(&get().as_ptr().addr()), "a request was lost"));
        assert!(all.iter().enumerate().all(|(id, request)| request.id as usize == id));
    });
}

#[test]
fn block_has_one_owner_and_is_large_enough() {
    explore_schedules(1000, || {
        let (pool, call_count) = (BlockPool::default(), Cell::new(0));
        let get = || {
            let bytes = [65, 128, 100, 250][call_count.replace(call_count.get() + 1) % 4];
            let block = pool.get(bytes);
            // SAFETY: the allocator made the block.
            assert!(unsafe { libc::malloc_usable_size(block.start().cast()) } >= bytes);
            block
        };
        use_concurrently(get, |block| block.start().addr(), |block| pool.put(block));
    });
}
