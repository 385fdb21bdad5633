//! The cache, under many schedules.

use std::cell::{Cell, RefCell};

use tandem_datatype::Layout;

use super::*;
use crate::Threading::Multiple;
use crate::sync::scheduled::{explore_schedules, run_on_threads, switch};

/// A runtime's datatype.
#[derive(Default)]
#[repr(C)]
struct MockDatatype {
    slot: Cell<usize>,
    size: Cell<usize>,
    describe_count: Cell<usize>,
}

impl MockDatatype {
    fn handle(&self) -> Datatype {
        Datatype(ptr::from_ref(self).cast_mut().cast())
    }

    fn retain_from(&self, cache: &Cache) -> Retained {
        let describe = || {
            self.describe_count.update(|count| count + 1);
            switch();
            Ok(Description { plan: Layout::bytes(self.size.get())?.compile()?, derived: true })
        };
        // SAFETY: the datatype is live, and starts with its slot.
        let compiled =
            unsafe { cache.load_slot(self.handle()).map_or_else(|| cache.look_up(self.handle(), describe), Ok) };
        let retained = Retained::new(compiled.unwrap(), Multiple);
        assert_eq!(retained.plan().size(), self.size.get());
        retained
    }
}

fn with_and_without_slots(check: fn(&Cache)) {
    explore_schedules(1000, move || [Some(0), None].into_iter().for_each(|slot| check(&Cache::new(slot, false))));
}

#[test]
fn concurrent_first_uses_compile_a_datatype_once() {
    with_and_without_slots(|cache| {
        let types = [8, 24].map(|size| MockDatatype { size: Cell::new(size), ..Default::default() });
        let kept = RefCell::new(Vec::new());
        run_on_threads(3, |thread| {
            for index in [thread % 2, 1 - thread % 2] {
                let retained = types[index].retain_from(cache);
                kept.borrow_mut().push(retained);
            }
        });
        assert!(types.iter().all(|each| each.describe_count.get() == 1) && cache.translations.get() == 2);
        // The cache has one reference, and each thread another.
        assert!(kept.borrow().iter().all(|retained| retained.references.get() == 4));
    });
}

#[test]
fn reused_handle_is_recompiled_while_the_old_plan_stays_valid() {
    with_and_without_slots(|cache| {
        let datatype = MockDatatype { size: Cell::new(8), ..Default::default() };
        let last = datatype.retain_from(cache);
        let requests = [(); 2].map(|()| Cell::new(Some(datatype.retain_from(cache))));
        run_on_threads(3, |thread| match requests.get(thread) {
            Some(request) => drop(request.take()),
            None => {
                // SAFETY: the datatype is live, and only this thread converts it.
                unsafe { cache.evict(datatype.handle()) };
                datatype.size.set(16);
                datatype.retain_from(cache);
            }
        });
        assert_eq!((last.references.get(), last.plan().size(), datatype.describe_count.get()), (1, 8, 2));
    });
}

#[test]
fn references_from_before_the_thread_level_rose_are_dropped_atomically() {
    with_and_without_slots(|cache| {
        let datatype = MockDatatype { size: Cell::new(8), ..Default::default() };
        let last = datatype.retain_from(cache);
        let requests = [(); 3].map(|()| Cell::new(Some(Retained::new(*last, Threading::Serialized))));
        Retained::enable_atomic_counts();
        run_on_threads(3, |thread| drop(requests[thread].take()));
        assert_eq!(last.references.get(), 2);
    });
}
