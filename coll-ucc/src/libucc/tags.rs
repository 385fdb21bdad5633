//! Assigns UCC's user tags. UCC's own follow the order in which collectives are posted, which is equal on all ranks only
//! for blocking calls.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use tandem_common_ucx::{Counter, Threading};

use crate::Sequence;

/// Nonblocking calls use the lowest tags in turn, so this many of a team run at the same time.
const NONBLOCKING_TAG_COUNT: usize = 256;
/// Each persistent call keeps one of the others. UCC reserves the highest 8 of its 15 bits.
const TAG_COUNT: u64 = (1 << 15) - 9;

/// A call starts when the counter has this value, and increments it when it ends.
pub type Turn<'t> = (&'t AtomicU64, u64);

#[derive(Default)]
pub struct Tags {
    ordered_call_count: Counter,
    persistent_call_count: Counter,
    /// For each tag of the nonblocking calls, the number of those that have ended.
    turns: OnceLock<Box<[AtomicU64]>>,
}

impl Tags {
    /// Returns the tag and the turn of the next call of `sequence`, or `None` if it must not use UCC. If `is_ordered`,
    /// all calls run one at a time.
    pub fn assign(
        &self,
        sequence: Option<Sequence>,
        supports_tags: bool,
        is_ordered: bool,
    ) -> Option<(Option<u16>, Option<Turn<'_>>)> {
        let take_turn = |tag_count: usize| {
            let number = self.ordered_call_count.add(1, Threading::Serialized) - 1;
            let turns = self.turns.get_or_init(|| (0..tag_count).map(|_| AtomicU64::new(0)).collect());
            let index = (number % tag_count as u64) as usize;
            (index as u16, (&turns[index], number / tag_count as u64))
        };
        match sequence {
            None | Some(Sequence::Nonblocking) if is_ordered => Some((None, Some(take_turn(1).1))),
            None => Some((None, None)),
            _ if is_ordered || !supports_tags => None,
            Some(Sequence::Nonblocking) => {
                Some(take_turn(NONBLOCKING_TAG_COUNT)).map(|(tag, turn)| (Some(tag), Some(turn)))
            }
            Some(Sequence::Persistent) => {
                let tag = NONBLOCKING_TAG_COUNT as u64 + self.persistent_call_count.add(1, Threading::Serialized) - 1;
                (tag < TAG_COUNT).then_some((Some(tag as u16), None))
            }
            Some(Sequence::Independent(_)) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_share_a_tag_have_consecutive_turns_and_persistent_tags_are_unique() {
        let tags = Tags::default();
        let assign = |sequence| tags.assign(Some(sequence), true, false);
        for number in 0..1000 {
            let (tag, turn) = assign(Sequence::Nonblocking).unwrap();
            assert_eq!((tag, turn.unwrap().1), (Some(number as u16 % 256), number / 256));
        }
        let persistent_tags = std::iter::from_fn(|| assign(Sequence::Persistent)?.0);
        assert!(persistent_tags.eq(256..32_759));
        assert!(assign(Sequence::Persistent).is_none() && assign(Sequence::Nonblocking).is_some());
    }
}
