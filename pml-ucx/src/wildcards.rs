//! Wildcards, and the queue in which they find the oldest unexpected message.
//!
//! The match is usually among the oldest messages, so the search is linear at first. A search that exceeds
//! `MAX_LINEAR_SEARCH_LEN` builds an index for its combination of wildcards, which is kept until the queue is empty.

use std::collections::BTreeMap;

use tandem_common_ucx::list::{Handle, List};
use tandem_common_ucx::{Envelope, Message};

pub(crate) const ANY_SOURCE: u32 = u32::MAX;
pub(crate) const ANY_TAG: i32 = -1;
const MAX_LINEAR_SEARCH_LEN: usize = 32;

/// The runtime's internal messages have negative tags, which `ANY_TAG` must not match.
#[inline(always)]
pub(crate) fn matches(pattern: Envelope, message: Envelope) -> bool {
    pattern.context == message.context
        && (pattern.source == message.source || pattern.source == ANY_SOURCE)
        && (pattern.tag == message.tag || pattern.tag == ANY_TAG && message.tag >= 0)
}

/// Messages keyed by the pattern that matches them with this combination of wildcards, and then by arrival order.
struct Index {
    any_source: bool,
    any_tag: bool,
    messages: BTreeMap<(u64, u32, i32, u64), Handle<Message>>,
}

impl Index {
    fn make_key(&self, message: Handle<Message>) -> (u64, u32, i32, u64) {
        let Envelope { context, source, tag } = message.envelope();
        let source = if self.any_source { ANY_SOURCE } else { source };
        (context, source, if self.any_tag && tag >= 0 { ANY_TAG } else { tag }, message.order.get())
    }

    fn insert(&mut self, message: Handle<Message>) {
        self.messages.insert(self.make_key(message), message);
    }

    fn find(&self, Envelope { context, source, tag }: Envelope) -> Option<Handle<Message>> {
        let mut matching = self.messages.range((context, source, tag, 0)..=(context, source, tag, u64::MAX));
        matching.next().map(|(_, &message)| message)
    }
}

#[derive(Default)]
pub(crate) struct ArrivalQueue {
    oldest_first: List<Message, 1>,
    arrival_count: u64,
    indexes: Vec<Index>,
}

impl ArrivalQueue {
    pub fn iter(&self) -> impl Iterator<Item = Handle<Message>> + use<> {
        self.oldest_first.iter()
    }

    #[inline]
    pub fn push(&mut self, message: Handle<Message>) {
        message.order.set(self.arrival_count);
        self.arrival_count += 1;
        self.oldest_first.push(message);
        self.indexes.iter_mut().for_each(|index| index.insert(message));
    }

    #[inline]
    pub fn remove(&mut self, message: Handle<Message>) {
        self.oldest_first.remove(message);
        self.indexes.retain_mut(|index| {
            index.messages.remove(&index.make_key(message));
            !index.messages.is_empty()
        });
    }

    /// Returns the oldest message that `pattern` matches.
    pub fn find(&mut self, pattern: Envelope) -> Option<Handle<Message>> {
        let (any_source, any_tag) = (pattern.source == ANY_SOURCE, pattern.tag == ANY_TAG);
        if let Some(index) =
            self.indexes.iter().find(|index| (index.any_source, index.any_tag) == (any_source, any_tag))
        {
            return index.find(pattern);
        }
        let mut messages = self.iter();
        let found = messages.by_ref().take(MAX_LINEAR_SEARCH_LEN).find(|message| matches(pattern, message.envelope()));
        if found.is_some() || messages.next().is_none() {
            return found;
        }
        let mut index = Index { any_source, any_tag, messages: BTreeMap::new() };
        index.messages = self.iter().map(|message| (index.make_key(message), message)).collect();
        let found = index.find(pattern);
        self.indexes.push(index);
        found
    }
}
