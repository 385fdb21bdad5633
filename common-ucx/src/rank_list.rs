//! Formats a set of ranks without allocating, so that a signal handler can use it.

use std::fmt::{self, Display, Formatter};

const MAX_RANGE_COUNT: usize = 12;

/// Displays sorted, distinct ranks as `rank 3` or `ranks 0-2, 5`.
#[derive(Clone, Copy)]
pub struct RankList<'a>(pub &'a [u32]);

impl RankList<'_> {
    /// Returns the form of a verb that agrees with the list.
    pub fn select_verb<'v>(self, singular: &'v str, plural: &'v str) -> &'v str {
        if self.0.len() == 1 { singular } else { plural }
    }
}

impl Display for RankList<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (mut separator, mut ranges) = (self.select_verb("rank ", "ranks "), self.0.chunk_by(|a, b| a + 1 == *b));
        for range in ranges.by_ref().take(MAX_RANGE_COUNT) {
            write!(out, "{}{}", std::mem::replace(&mut separator, ", "), range[0])?;
            if let [_, .., last] = range {
                write!(out, "-{last}")?;
            }
        }
        match ranges.map(<[u32]>::len).sum() {
            0 => Ok(()),
            omitted_count => write!(out, " and {omitted_count} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_ranks_form_a_range_and_a_long_list_is_truncated() {
        assert_eq!(RankList(&[3]).to_string(), "rank 3");
        assert_eq!(RankList(&[0, 1, 2, 5, 7, 8]).to_string(), "ranks 0-2, 5, 7-8");
        let even_ranks: Vec<_> = (0..1000).step_by(2).collect();
        assert!(RankList(&even_ranks).to_string().ends_with(", 20, 22 and 488 more"));
    }
}
