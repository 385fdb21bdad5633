//! The tree over the ranks of a node, which follows their caches and sockets.

/// One rank's view of the tree. A reduction combines a rank's input with its children's results from left to right,
/// and then does the same with the results of the top ranks.
#[derive(Debug, Default, PartialEq)]
pub struct Tree {
    pub children: Vec<usize>,
    /// `None` for a top rank.
    pub parent: Option<usize>,
    pub top: Vec<usize>,
    /// This rank's index in `top`, the rank before it there, and `top` without it.
    pub top_index: Option<usize>,
    pub top_predecessor: Option<usize>,
    pub other_top: Vec<usize>,
    /// In a tree of more than two levels, the top rank whose subtree contains this one. It forwards what all ranks read,
    /// which limits the readers of a cache line.
    pub relay: Option<usize>,
    /// Whether all ranks are known to share a cache.
    pub has_one_cache: bool,
}

impl Tree {
    /// `domains` has the ids of each rank's socket and cache. At most `radix` ranks are siblings, and a group of that
    /// size keeps its rank order.
    pub fn new(domains: &[[u32; 2]], radix: usize, rank: usize) -> Self {
        let mut tree = Self { top: (0..domains.len()).collect(), ..Self::default() };
        if domains.len() > radix {
            tree.top.sort_by_key(|&rank| domains[rank]);
        }
        let (mut ancestor, mut level_count) = (rank, 1);
        while tree.top.len() > radix {
            // The ranks of a cache are merged first, then those of a socket, then all.
            let split = |depth: usize| tree.top.chunk_by(move |&a, &b| domains[a][..depth] == domains[b][..depth]);
            let depth = [2, 1].into_iter().find(|&depth| split(depth).count() < tree.top.len()).unwrap_or(0);
            let groups = split(depth).flat_map(|ranks| ranks.chunks(ranks.len().div_ceil(ranks.len().div_ceil(radix))));
            let mut leaders = Vec::new();
            for group in groups {
                leaders.push(group[0]);
                if group[0] == rank {
                    tree.children.extend(&group[1..]);
                } else if group.contains(&ancestor) && group[0] != ancestor {
                    ancestor = group[0];
                    tree.parent.get_or_insert(ancestor);
                }
            }
            (tree.top, level_count) = (leaders, level_count + 1);
        }
        let has_one_cache = domains.iter().all(|&ids| ids == domains[0] && !ids.contains(&u32::MAX));
        tree.top_index = tree.top.iter().position(|&top| top == rank);
        tree.top_predecessor = tree.top_index.and_then(|index| Some(tree.top[index.checked_sub(1)?]));
        tree.other_top = tree.top.iter().copied().filter(|&top| top != rank).collect();
        Self { has_one_cache, relay: (level_count > 2).then_some(ancestor), ..tree }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leaders_cross_a_cache_or_socket() {
        // Two sockets with 8 caches of 6 cores, to which ranks are assigned alternately.
        let domains: Vec<_> = (0..96).map(|rank| [rank % 2, rank / 2 / 6]).collect();
        let trees: Vec<_> = (0..96).map(|rank| Tree::new(&domains, 8, rank)).collect();
        assert_eq!(trees[0].top, [0, 1]);
        let edges = || trees.iter().enumerate().filter_map(|(rank, tree)| Some((rank, tree.parent?)));
        assert!(edges().all(|(rank, parent)| domains[rank][0] == domains[parent][0]));
        assert_eq!(edges().filter(|&(rank, parent)| domains[rank] != domains[parent]).count(), 14);
        assert!((0..96).all(|rank| trees[rank].relay == Some(rank % 2)));
    }

    #[test]
    fn views_of_all_ranks_form_one_tree() {
        for seed in 0..300 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (size, radix, domain_count) = (rng.usize(1..70), rng.usize(2..9), rng.u32(1..40));
            let domains: Vec<_> = (0..size).map(|_| [rng.u32(0..2), rng.u32(0..domain_count)]).collect();
            let trees: Vec<_> = (0..size).map(|rank| Tree::new(&domains, radix, rank)).collect();
            let (mut stack, mut visited) = (trees[0].top.clone(), Vec::new());
            assert!(stack.len() <= radix && stack.iter().all(|&rank| trees[rank].parent.is_none()), "seed {seed}");
            while let Some(rank) = stack.pop() {
                let Tree { children, top, relay, .. } = &trees[rank];
                let is_consistent = |&child: &usize| (trees[child].parent, trees[child].relay) == (Some(rank), *relay);
                assert!(*top == trees[0].top && children.iter().all(is_consistent), "seed {seed}");
                visited.push(rank);
                stack.extend(children);
            }
            visited.sort();
            assert!(visited.into_iter().eq(0..size), "seed {seed}");
        }
    }
}
