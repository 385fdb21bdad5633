//! Selects the algorithm of a collective from parameters that are equal on all ranks.

use tandem_common_ucx::settings::{Bytes, Settings};
use tandem_common_ucx::{Error, Result};
use tandem_datatype::reduce::Scalar;

/// The largest reduction in a segment's tree, whatever the settings are.
pub(crate) const MAX_TREE_BYTES: usize = 128 << 10;

/// The most siblings in the tree of a node. Ranks that share CPUs need a context switch for each of its levels.
#[inline(always)]
pub(crate) fn get_tree_radix(settings: &Settings, oversubscribed: bool) -> usize {
    (settings.coll_small_group as usize).max(2) * if oversubscribed { 4 } else { 1 }
}

pub(crate) fn is_integer(scalar: Scalar) -> bool {
    !matches!(scalar, Scalar::F32 | Scalar::F64 | Scalar::ComplexF32 | Scalar::ComplexF64)
}

macro_rules! named_enum {
    ($(#[$attribute:meta])* $enum:ident { $($(#[$doc:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $enum { $($(#[$doc])* $variant,)* }

        impl $enum {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

named_enum!(Kind {
    Barrier "barrier",
    Bcast "bcast",
    Gather "gather",
    Gatherv "gatherv",
    Scatter "scatter",
    Scatterv "scatterv",
    Allgather "allgather",
    Allgatherv "allgatherv",
    Alltoall "alltoall",
    Alltoallv "alltoallv",
    Reduce "reduce",
    Allreduce "allreduce",
    ReduceScatter "reduce_scatter",
    Scan "scan",
    Exscan "exscan",
    Neighbor "neighbor",
    Intercomm "intercomm",
});

named_enum!(Algorithm {
    /// Each rank communicates directly with all its sources and destinations, in one step.
    Direct "direct",
    Tree "tree",
    /// Recursive doubling: a logarithmic number of steps, at distances 1, 2, 4 and so on.
    Doubling "doubling",
    /// Recursive halving, then recursive doubling: each rank reduces one partition of the data.
    Halving "halving",
    /// Bandwidth-optimal: the data is split into one block per rank, and each block is transferred a minimal number of
    /// times.
    Ring "ring",
    /// A pipeline that forwards segments from each rank to the next.
    Chain "chain",
    /// A reduction along the tree of caches and sockets, which has the operand order of a segment.
    Topology "topology",
    /// Through the communicator's shared-memory segment.
    Segment "segment",
    Ucc "ucc",
    /// Hierarchical: within each node, and among the node leaders.
    Leaders "leaders",
    /// Like `Leaders`, as counted on a node leader that ran the inter-node phase in UCC.
    LeadersUcc "leaders+ucc",
});

/// The inputs of algorithm selection.
#[derive(Clone, Copy)]
pub(crate) struct CollectiveParams<'s> {
    pub settings: &'s Settings,
    pub rank_count: usize,
    /// The size of one block for a gather, scatter or alltoall; otherwise the total size.
    pub bytes: usize,
    pub shared_memory: bool,
    pub oversubscribed: bool,
    pub commutative: bool,
    /// The type of a reduction with a built-in operation.
    pub scalar: Option<Scalar>,
}

impl CollectiveParams<'_> {
    fn has_many_ranks(&self) -> bool {
        self.rank_count > self.settings.coll_small_group as usize
    }

    /// Whether the group is so small that one step with all peers is faster than several steps.
    fn is_small_group(&self) -> bool {
        self.rank_count <= 2 || self.shared_memory && !self.has_many_ranks()
    }

    /// The root of a tree transfers the entire payload once per level. Distributing that load does not help if the
    /// ranks are oversubscribed.
    fn is_too_large_for_tree(&self) -> bool {
        self.has_many_ranks() && self.bytes >= self.settings.coll_split_threshold.0 && !self.oversubscribed
    }

    /// Whether splitting the payload into one block per rank gives blocks of at least `bytes`.
    fn has_blocks_of_at_least(&self, Bytes(bytes): Bytes) -> bool {
        self.bytes >= self.rank_count * bytes
    }
}

impl Kind {
    fn is_supported_by_ucc(self) -> bool {
        use Kind::*;
        !matches!(self, Gatherv | Scatterv | Alltoallv | Scan | Exscan | Neighbor | Intercomm)
    }

    /// The algorithms that are implemented for this collective. The first supports every call.
    pub fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::*;
        match self {
            Self::Barrier => &[Doubling, Direct],
            Self::Bcast => &[Tree, Direct, Halving, Ring],
            Self::Gather | Self::Scatter => &[Direct, Tree],
            Self::Allgather | Self::Allgatherv => &[Doubling, Direct, Ring],
            Self::Alltoall => &[Direct, Doubling],
            Self::Reduce => &[Tree, Halving, Ring],
            Self::ReduceScatter => &[Tree, Ring],
            Self::Allreduce => &[Doubling, Direct, Halving, Ring],
            Self::Scan | Self::Exscan => &[Doubling, Chain],
            Self::Gatherv | Self::Scatterv | Self::Alltoallv | Self::Neighbor | Self::Intercomm => &[Direct],
        }
    }

    /// Whether all ranks compute the same size for a call.
    #[inline]
    pub(crate) fn has_uniform_size(self) -> bool {
        !matches!(self, Self::Gatherv | Self::Scatterv | Self::Alltoallv | Self::Neighbor | Self::Intercomm)
    }

    /// Returns `None` unless a segment runs this call. For a reduction, the result is a schedule with the same order.
    #[inline(always)]
    pub(crate) fn select_segment_order(self, params: &CollectiveParams) -> Option<Algorithm> {
        use Algorithm::*;
        let CollectiveParams { settings, rank_count, bytes, .. } = *params;
        let (limit, radix) = (settings.coll_segment_small_limit.0, get_tree_radix(settings, params.oversubscribed));
        let fits_tree = bytes * (rank_count.min(radix) - 1) <= limit.min(MAX_TREE_BYTES);
        match self {
            // A root does not hear from the others, so it could not notice that a wrong size took them to another path.
            Self::Barrier | Self::Bcast => Some(Direct),
            // Messages need as few copies for a block with one reader, and their pools are larger.
            _ if rank_count == 2 && bytes > limit => None,
            Self::Allgather | Self::Allgatherv => Some(Direct),
            Self::Gather | Self::Scatter | Self::Alltoall => (bytes <= limit).then_some(Direct),
            _ if params.scalar.is_none() => None,
            // Ranks that share CPUs gain nothing from distributing the root's work.
            Self::Reduce if params.oversubscribed => (bytes <= MAX_TREE_BYTES).then_some(Topology),
            Self::Allreduce if params.is_small_group() && fits_tree => Some(Direct),
            Self::Reduce | Self::Allreduce if fits_tree => Some(Topology),
            Self::Scan | Self::Exscan if rank_count <= radix && fits_tree => Some(Chain),
            Self::ReduceScatter if rank_count <= radix => Some(Ring),
            Self::Reduce | Self::Allreduce | Self::ReduceScatter => {
                params.has_blocks_of_at_least(settings.coll_segment_partition_threshold).then_some(Ring)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn select_default(self, params: &CollectiveParams) -> Algorithm {
        use Algorithm::*;
        let CollectiveParams { settings, rank_count, bytes, .. } = *params;
        // A segment is created lazily, which must not change the rounding.
        if rank_count > 2
            && params.shared_memory
            && params.scalar.is_some_and(|scalar| !is_integer(scalar))
            && let Some(order) = self.select_segment_order(params)
        {
            return order;
        }
        match self {
            Self::Barrier if params.is_small_group() => Direct,
            Self::Bcast
                if params.is_small_group()
                    && (bytes <= settings.coll_bcast_direct_limit.0 || rank_count == 2 || params.oversubscribed) =>
            {
                Direct
            }
            Self::Bcast if params.has_blocks_of_at_least(settings.coll_pipeline_threshold) => Ring,
            Self::Bcast if params.is_too_large_for_tree() => Halving,
            Self::Gather | Self::Scatter if params.has_many_ranks() && bytes <= settings.coll_gather_tree_limit.0 => {
                Tree
            }
            Self::Allgather | Self::Allgatherv if params.is_small_group() => Direct,
            Self::Allgather | Self::Allgatherv
                if params.has_blocks_of_at_least(settings.coll_allgather_ring_threshold) =>
            {
                Ring
            }
            Self::Alltoall
                if rank_count > 2 * settings.coll_small_group as usize
                    && bytes <= settings.coll_alltoall_doubling_limit.0 =>
            {
                Doubling
            }
            Self::Reduce
                if rank_count > 2
                    && params.commutative
                    && !params.oversubscribed
                    && params.has_blocks_of_at_least(settings.coll_pipeline_threshold) =>
            {
                Ring
            }
            Self::Reduce if params.is_too_large_for_tree() => Halving,
            Self::ReduceScatter
                if params.is_small_group()
                    || params.has_blocks_of_at_least(settings.coll_reduce_scatter_ring_threshold) =>
            {
                Ring
            }
            Self::Allreduce if rank_count == 2 && bytes <= settings.coll_allreduce_pair_limit.0 => Doubling,
            Self::Allreduce if params.is_small_group() && bytes <= settings.coll_allreduce_direct_limit.0 => Direct,
            Self::Allreduce
                if params.commutative
                    && !rank_count.is_power_of_two()
                    && params.has_blocks_of_at_least(settings.coll_allreduce_doubling_limit) =>
            {
                Ring
            }
            Self::Allreduce if bytes > settings.coll_allreduce_doubling_limit.0 => Halving,
            Self::Scan | Self::Exscan
                if rank_count > 2 && params.has_blocks_of_at_least(settings.coll_pipeline_threshold) =>
            {
                Chain
            }
            _ => self.algorithms()[0],
        }
    }

    #[inline(always)]
    pub(crate) fn select_algorithm(self, params: &CollectiveParams, forced: Option<Algorithm>) -> Algorithm {
        match forced.unwrap_or_else(|| self.select_default(params)) {
            // A ring starts the reduction of each block at a different rank, so it needs a commutative operator.
            Algorithm::Ring if !params.commutative && params.rank_count > 2 => self.algorithms()[0],
            algorithm => algorithm,
        }
    }
}

/// The algorithm that the `algorithms` setting forces for each collective.
#[derive(Default)]
pub(crate) struct Overrides([Option<Algorithm>; Kind::ALL.len()]);

/// Validates the value of the `algorithms` setting.
pub fn check_overrides(text: &str) -> Result<()> {
    Overrides::parse(text).map(drop)
}

fn parse_name<T: Copy>(description: &str, text: &str, choices: &[T], name: fn(T) -> &'static str) -> Result<T> {
    choices.iter().copied().find(|&choice| name(choice).eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
        let names: Vec<_> = choices.iter().copied().map(name).collect();
        Error::Setting(format!(
            "invalid value `{}` in `algorithms`: expected {description} ({})",
            text.trim(),
            names.join(", ")
        ))
    })
}

impl Overrides {
    pub fn parse(text: &str) -> Result<Self> {
        let mut overrides = Self::default();
        for item in text.split([',', ';']).filter(|item| !item.trim().is_empty()) {
            let Some((kind, algorithm)) = item.split_once(['=', ':']) else {
                return Err(Error::Setting(format!(
                    "invalid value `{item}` in `algorithms`: expected COLLECTIVE=ALGORITHM"
                )));
            };
            let kind = parse_name("a collective", kind, Kind::ALL, Kind::name)?;
            let description = format!("an algorithm of {}", kind.name());
            let choices = [kind.algorithms(), kind.is_supported_by_ucc().then_some(Algorithm::Ucc).as_slice()].concat();
            overrides.0[kind as usize] = Some(parse_name(&description, algorithm, &choices, Algorithm::name)?);
        }
        Ok(overrides)
    }

    pub fn forces_ucc_for_any(&self) -> bool {
        self.0.contains(&Some(Algorithm::Ucc))
    }

    pub fn forces_ucc(&self, kind: Kind) -> bool {
        self.0[kind as usize] == Some(Algorithm::Ucc)
    }

    #[inline(always)]
    pub fn forces_any(&self, kind: Kind) -> bool {
        self.0[kind as usize].is_some()
    }

    /// The algorithm that is forced for `kind`, unless it is UCC.
    #[inline]
    pub fn get(&self, kind: Kind) -> Option<Algorithm> {
        self.0[kind as usize].filter(|&algorithm| algorithm != Algorithm::Ucc)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overrides_ignore_case_and_whitespace() {
        let overrides = Overrides::parse(" Allreduce = RING, bcast:tree,").unwrap();
        assert_eq!(overrides.get(Kind::Allreduce), Some(Algorithm::Ring));
        assert_eq!(overrides.get(Kind::Bcast), Some(Algorithm::Tree));
        assert_eq!(overrides.get(Kind::Barrier), None);
    }

    #[test]
    fn invalid_override_error_lists_valid_algorithms() {
        let message = check_overrides("barrier=ring").unwrap_err().to_string();
        assert!(
            message.ends_with(
                "invalid value `ring` in `algorithms`: expected an algorithm of barrier (doubling, direct, ucc)"
            ),
            "{message}"
        );
    }
}
