//! Completes a request when a counter in memory, which another rank or thread advances, reaches a value, or when
//! a library on the worker has completed an operation.

use std::mem::{take, transmute};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use super::Channel;
use crate::envelope::{Envelope, HandlerId};
use crate::list::{Handle, List};
use crate::request::{Request, RequestSlot};
use crate::{Buffer, Peer, PeerName};

/// The requests that wait for one counter, in ascending order of their values, so that a poll checks only the first.
pub(super) struct Watch {
    counter: *const AtomicU64,
    pub requests: List<RequestSlot>,
}

/// Advances a library's operation on the worker, and returns whether that is complete.
pub type NetworkCondition<'c> = dyn FnMut(&mut Channel) -> bool + 'c;

impl Channel<'_> {
    /// Completes `request` when `condition` returns true. It is called after each poll of the network.
    ///
    /// # Safety
    /// The caller owns the idle `request`. Until that completes, any thread that locks the channel may call `condition`.
    pub unsafe fn watch_network(&mut self, request: Request, condition: NonNull<NetworkCondition>) {
        self.begin(request, None, Default::default(), &Buffer::EMPTY);
        // SAFETY: this only erases the lifetime, which the caller guarantees.
        let condition =
            unsafe { transmute::<NonNull<NetworkCondition>, NonNull<NetworkCondition<'static>>>(condition) };
        self.state.network_conditions.push((request, condition));
    }

    #[inline(never)]
    pub(super) fn poll_network_conditions(&mut self) -> usize {
        let mut conditions = take(&mut self.state.network_conditions);
        // SAFETY: the caller of `watch_network` allows the call while the request is incomplete.
        let completed = conditions.extract_if(.., |(request, condition)| unsafe {
            condition.as_mut()(self).then(|| self.complete(*request)).is_some()
        });
        let event_count = completed.count();
        self.state.network_conditions = conditions;
        event_count
    }

    /// Completes `request` when `counter` is at least `value`. `writer` is the process that advances it, unless that is
    /// this one.
    ///
    /// # Safety
    /// The caller owns the idle `request`, and `counter` stays valid until that completes. No incomplete request waits
    /// for a higher value of the same counter.
    pub unsafe fn watch_counter(
        &mut self,
        request: Request,
        writer: Option<Handle<Peer>>,
        key: (HandlerId, Envelope),
        (counter, value): (&AtomicU64, u64),
    ) {
        // Waking the writer's progress thread needs its segment.
        writer.inspect(|&writer| _ = self.open_transport(writer));
        self.begin(request, writer, key, &Buffer::EMPTY);
        request.order.set(value);
        let watches = &mut self.state.watches;
        match watches.iter().find(|watch| ptr::eq(watch.counter, counter)) {
            Some(watch) => watch.requests.push(request),
            None => watches.push_mut(Watch { counter, requests: List::default() }).requests.push(request),
        }
    }

    /// The envelope and writer of each request of `handler` that waits for another process's counter.
    pub fn list_watches(&self, handler: HandlerId) -> impl Iterator<Item = (Envelope, PeerName)> {
        let requests = self.state.watches.iter().filter_map(|watch| watch.requests.first());
        let requests = requests.filter(move |request| request.handler.get() == handler);
        requests.filter_map(|request| Some((request.envelope(), request.peer()?.name)))
    }

    #[inline(always)]
    pub(super) fn poll_watches(&mut self) -> usize {
        if self.state.watches.is_empty() { 0 } else { self.complete_watches() }
    }

    #[inline(never)]
    fn complete_watches(&mut self) -> usize {
        let mut event_count = 0;
        for index in (0..self.state.watches.len()).rev() {
            let Watch { counter, requests } = &self.state.watches[index];
            // SAFETY: the counter is valid while a request waits for it.
            let is_reached = |request: &Request| unsafe { &**counter }.load(Acquire) >= request.order.get();
            let Some(request) = requests.first().filter(is_reached) else { continue };
            requests.remove(request);
            if requests.is_empty() {
                self.state.watches.swap_remove(index);
            }
            self.complete(request);
            event_count += 1;
        }
        event_count
    }
}
