//! Intrusive queues of requests and messages, which link and unlink in constant time without allocating.

use std::cell::Cell;
use std::ops::Deref;
use std::ptr::NonNull;

use crate::envelope::Envelope;

/// A copyable pointer to an object that its pool never moves.
#[repr(transparent)]
pub struct Handle<T>(NonNull<T>);

// SAFETY: a handle gives only shared access to its target.
unsafe impl<T: Sync> Send for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// `target` is valid and does not move for as long as any copy of the handle is used.
    #[inline]
    pub unsafe fn new(target: NonNull<T>) -> Self {
        Self(target)
    }

    #[inline]
    pub fn as_ptr(self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the caller of `new` guarantees that the target is valid.
        unsafe { self.0.as_ref() }
    }
}

type Link<T> = Cell<Option<Handle<T>>>;

pub struct Links<T> {
    previous: Link<T>,
    next: Link<T>,
}

impl<T> Default for Links<T> {
    fn default() -> Self {
        Self { previous: Cell::new(None), next: Cell::new(None) }
    }
}

/// An object that can be in one list of each `CHAIN` at a time.
pub trait Node<const CHAIN: usize = 0>: Sized {
    fn links(&self) -> &Links<Self>;
}

pub struct List<T, const CHAIN: usize = 0> {
    first: Link<T>,
    last: Link<T>,
}

impl<T, const CHAIN: usize> Default for List<T, CHAIN> {
    fn default() -> Self {
        Self { first: Cell::new(None), last: Cell::new(None) }
    }
}

impl<T: Node<CHAIN>, const CHAIN: usize> List<T, CHAIN> {
    #[inline]
    pub fn first(&self) -> Option<Handle<T>> {
        self.first.get()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first().is_none()
    }

    #[inline]
    pub fn push(&self, node: Handle<T>) {
        let last = self.last.replace(Some(node));
        node.links().previous.set(last);
        node.links().next.set(None);
        last.as_ref().map_or(&self.first, |last| &last.links().next).set(Some(node));
    }

    /// Unlinks `node`, which must be in this list.
    #[inline]
    pub fn remove(&self, node: Handle<T>) {
        let (previous, next) = (node.links().previous.get(), node.links().next.get());
        previous.as_ref().map_or(&self.first, |previous| &previous.links().next).set(next);
        next.as_ref().map_or(&self.last, |next| &next.links().previous).set(previous);
    }

    #[inline]
    pub fn pop(&self) -> Option<Handle<T>> {
        self.first().inspect(|&node| self.remove(node))
    }

    /// Oldest first. The node just yielded may be removed.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Handle<T>> + use<T, CHAIN> {
        std::iter::successors(self.first(), |node| node.links().next.get())
    }
}

pub trait Keyed: Node {
    fn key(&self) -> Envelope;
}

/// Multiplies by the fractional parts of the golden ratio, √2 and √3. Consecutive tags or sources then collide less often
/// than with a random hash, and each collision is a cache miss in a long queue.
#[inline]
fn compute_bucket_index(key: Envelope, bucket_count: usize) -> usize {
    let hash = u64::from(key.tag as u32)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .wrapping_add(u64::from(key.source).wrapping_mul(0x6a09_e667_f3bc_c909))
        .wrapping_add(key.context.wrapping_mul(0xbb67_ae85_84ca_a73b));
    ((u128::from(hash) * bucket_count as u128) >> 64) as usize
}

/// First in, first out among nodes of equal envelope.
///
/// Nodes are usually removed in insertion order, so they are hashed only after a lookup of another than the oldest.
pub struct KeyedQueue<T> {
    buckets: Box<[List<T>]>,
    hashed: usize,
    /// Nodes in insertion order, all newer than those in `buckets`.
    unhashed: List<T>,
}

impl<T: Keyed> Default for KeyedQueue<T> {
    fn default() -> Self {
        Self { buckets: Self::buckets(64), hashed: 0, unhashed: List::default() }
    }
}

impl<T: Keyed> KeyedQueue<T> {
    fn buckets(count: usize) -> Box<[List<T>]> {
        (0..count).map(|_| List::default()).collect()
    }

    #[inline]
    fn bucket(&self, key: Envelope) -> &List<T> {
        &self.buckets[compute_bucket_index(key, self.buckets.len())]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.hashed == 0 && self.unhashed.is_empty()
    }

    #[inline]
    pub fn push(&mut self, node: Handle<T>) {
        self.unhashed.push(node);
    }

    /// The oldest node, unless a lookup has hashed it.
    #[inline(always)]
    pub fn oldest(&self) -> Option<Handle<T>> {
        self.unhashed.first().filter(|_| self.hashed == 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = Handle<T>> {
        self.buckets.iter().take_while(|_| self.hashed > 0).chain([&self.unhashed]).flat_map(List::iter)
    }

    /// The nodes with this `key`, oldest first.
    pub fn find_all(&mut self, key: Envelope) -> impl Iterator<Item = Handle<T>> + use<T> {
        self.hash_all();
        self.bucket(key).iter().filter(move |node| node.key() == key)
    }

    #[inline(always)]
    pub fn find(&mut self, key: Envelope) -> Option<Handle<T>> {
        match self.unhashed.first() {
            first if self.hashed == 0 && first.is_none_or(|first| first.key() == key) => first,
            _ => self.find_by_hash(key),
        }
    }

    #[inline(never)]
    fn find_by_hash(&mut self, key: Envelope) -> Option<Handle<T>> {
        self.find_all(key).next()
    }

    /// Unlinks `node`, which must be in this queue.
    #[inline(always)]
    pub fn remove(&mut self, node: Handle<T>) {
        if self.hashed == 0 { self.unhashed.remove(node) } else { self.remove_hashed(node) }
    }

    #[inline(never)]
    fn remove_hashed(&mut self, node: Handle<T>) {
        self.hash_all();
        self.bucket(node.key()).remove(node);
        self.hashed -= 1;
    }

    #[inline]
    pub fn take(&mut self, key: Envelope) -> Option<Handle<T>> {
        self.find(key).inspect(|&node| self.remove(node))
    }

    fn hash_all(&mut self) {
        while let Some(node) = self.unhashed.pop() {
            if self.hashed == self.buckets.len() {
                let old = std::mem::replace(&mut self.buckets, Self::buckets(2 * self.hashed));
                old.iter().flat_map(List::iter).for_each(|node| self.bucket(node.key()).push(node));
            }
            self.bucket(node.key()).push(node);
            self.hashed += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_envelopes_spread_over_the_buckets() {
        const KEY_COUNT: u32 = 1 << 14;
        let get_mean_chain_len = |make_key: &dyn Fn(u32) -> (u64, u32, u32)| {
            let mut chain_lens = vec![0; KEY_COUNT as usize];
            for (context, source, tag) in (0..KEY_COUNT).map(make_key) {
                chain_lens[compute_bucket_index(Envelope { context, source, tag: tag as i32 }, KEY_COUNT as usize)] +=
                    1;
            }
            f64::from(chain_lens.iter().map(|len| len * len).sum::<u32>()) / f64::from(KEY_COUNT)
        };
        // A random hash gives 2.
        assert!(get_mean_chain_len(&|index| (7, 1, index)) < 1.5);
        assert!(get_mean_chain_len(&|index| (7, index, 1)) < 1.5);
        for shift in 0..14 {
            let split = |index: u32| (index >> shift, index % (1 << shift));
            let chain_lens = [
                get_mean_chain_len(&|index| (7, 1, index << shift)),
                get_mean_chain_len(&|index| (7, split(index).0, split(index).1)),
                get_mean_chain_len(&|index| (u64::from(split(index).0) << 32, 1, split(index).1)),
            ];
            assert!(chain_lens.iter().all(|&len| len < 6.0), "shift {shift}: {chain_lens:?}");
        }
    }
}
