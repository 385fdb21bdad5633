//! Describes each collective to the paths that run it.

use tandem_common_ucx::gpu::Staging;
use tandem_common_ucx::{Buffer, Reduction};

pub use crate::arguments::*;
use crate::link::Link;
use crate::schedule::shared::{Rounds, movement, reduction};
use crate::schedule::{allgather, allreduce, alltoall, barrier, bcast, gather, inter, neighbor, reduce, scan};
use crate::shared_link::SharedLink;
use crate::{Algorithm, Communicator, Kind};

/// A collective whose device buffers can be replaced.
pub trait Stage {
    /// Whether the schedule only moves data, so that it can also run on the device buffers themselves.
    const SUPPORTS_DEVICE_MESSAGES: bool = false;

    /// Passes each buffer to `staging`, with this rank's access to it.
    fn stage(&mut self, staging: &mut Staging, communicator: &Communicator);
}

pub trait Collective: Stage {
    fn kind(&self) -> Kind;

    /// The size that selects the algorithm. It is equal on all ranks for every collective that has several algorithms.
    fn size_in_bytes(&self, rank_count: usize) -> usize;

    /// True only if every rank knows that no data is transferred. Such a call must not change any state: one rank may
    /// pass a count of 0, so that its runtime skips the call, while another passes a nonzero count of an empty
    /// datatype.
    #[inline(always)]
    fn is_empty(&self, rank_count: usize) -> bool {
        self.size_in_bytes(rank_count) == 0
    }

    /// Whether the schedule starts all its transfers before it first waits.
    fn starts_in_one_step(&self) -> bool {
        false
    }

    #[inline(always)]
    fn operands(&self) -> Option<&Operands> {
        None
    }

    #[inline(always)]
    fn reduction(&self) -> Option<&Reduction> {
        self.operands().map(|operands| &operands.reduction)
    }

    /// The arguments for UCC, or `None` if UCC does not support this collective.
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        None
    }

    /// The size of the largest block that a rank sends to a peer. It is equal on all ranks if `as_ucc_call` is `Some`.
    #[inline(always)]
    fn get_max_block_len(&self) -> usize {
        self.size_in_bytes(1)
    }

    /// Calls `visit` on a subset of the buffers that includes every distinct layout.
    fn for_each_buffer(&self, visit: impl FnMut(&Buffer));

    fn schedule<L: Link<Reduction = Reduction>>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()>;

    /// Runs the collective on a segment, with the `order` that [`Kind::select_segment_order`] has returned.
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        _: Rounds<L>,
        _order: Algorithm,
    ) -> impl Future<Output = ()> {
        async { unreachable!("this collective never selects a segment") }
    }
}

/// The arguments of a collective that UCC implements.
#[derive(Clone, Copy)]
pub enum UccCall<'c> {
    Barrier,
    Bcast(&'c Bcast),
    GatherScatter(&'c GatherScatter<'c>),
    Allgather(&'c Allgather<'c>),
    Alltoall(&'c Alltoall<'c>),
    Reduce(&'c Operands, usize),
    Allreduce(&'c Operands),
    ReduceScatter(&'c ReduceScatter<'c>),
}

impl UccCall<'_> {
    /// Returns 0 for a collective that has no root.
    #[inline(always)]
    pub(crate) fn root(self) -> usize {
        match self {
            Self::Bcast(&Bcast { root, .. })
            | Self::GatherScatter(&GatherScatter { root, .. })
            | Self::Reduce(_, root) => root,
            _ => 0,
        }
    }
}

impl Collective for Barrier {
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        Some(UccCall::Barrier)
    }
    #[inline(always)]
    fn kind(&self) -> Kind {
        Kind::Barrier
    }
    #[inline(always)]
    fn size_in_bytes(&self, _: usize) -> usize {
        0
    }
    #[inline(always)]
    fn is_empty(&self, _: usize) -> bool {
        false
    }
    fn for_each_buffer(&self, _: impl FnMut(&Buffer)) {}
    #[inline]
    fn schedule<L: Link>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()> {
        barrier::barrier(link, algorithm)
    }
    #[inline(always)]
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        rounds: Rounds<L>,
        _: Algorithm,
    ) -> impl Future<Output = ()> {
        reduction::barrier(rounds)
    }
}

impl Collective for Bcast {
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        Some(UccCall::Bcast(self))
    }
    #[inline(always)]
    fn kind(&self) -> Kind {
        Kind::Bcast
    }
    #[inline(always)]
    fn size_in_bytes(&self, _: usize) -> usize {
        self.buffer.len()
    }
    #[inline(always)]
    fn for_each_buffer(&self, mut visit: impl FnMut(&Buffer)) {
        visit(&self.buffer);
    }
    #[inline]
    fn schedule<L: Link>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()> {
        bcast::bcast(link, algorithm, &self.buffer, self.root)
    }
    #[inline(always)]
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        rounds: Rounds<L>,
        _: Algorithm,
    ) -> impl Future<Output = ()> {
        movement::bcast(rounds, &self.buffer, self.root)
    }
}

impl Collective for GatherScatter<'_> {
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        (!self.is_v_variant).then_some(UccCall::GatherScatter(self))
    }
    #[inline(always)]
    fn kind(&self) -> Kind {
        [[Kind::Gather, Kind::Gatherv], [Kind::Scatter, Kind::Scatterv]][usize::from(self.is_scatter)]
            [usize::from(self.is_v_variant)]
    }
    #[inline(always)]
    fn size_in_bytes(&self, _: usize) -> usize {
        self.local_block.unwrap_or_else(|| self.root_blocks.get(self.root)).len()
    }
    #[inline(always)]
    fn is_empty(&self, rank_count: usize) -> bool {
        !self.is_v_variant && self.size_in_bytes(rank_count) == 0
    }
    #[inline(always)]
    fn for_each_buffer(&self, mut visit: impl FnMut(&Buffer)) {
        self.local_block.inspect(&mut visit);
        self.root_blocks.for_each_layout(visit);
    }
    #[inline]
    fn schedule<L: Link>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()> {
        gather::gather_or_scatter(link, algorithm, self)
    }
    #[inline(always)]
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        rounds: Rounds<L>,
        _: Algorithm,
    ) -> impl Future<Output = ()> {
        movement::gather_or_scatter(rounds, self)
    }
}

impl Collective for Allgather<'_> {
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        Some(UccCall::Allgather(self))
    }
    #[inline(always)]
    fn kind(&self) -> Kind {
        if self.receive.is_regular() { Kind::Allgather } else { Kind::Allgatherv }
    }
    #[inline(always)]
    fn size_in_bytes(&self, rank_count: usize) -> usize {
        self.receive.packed_len(0..rank_count)
    }
    #[inline(always)]
    fn for_each_buffer(&self, mut visit: impl FnMut(&Buffer)) {
        self.send.inspect(&mut visit);
        self.receive.for_each_layout(visit);
    }
    #[inline]
    fn schedule<L: Link>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()> {
        allgather::allgather(link, algorithm, self.send.as_ref(), &self.receive)
    }
    #[inline(always)]
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        rounds: Rounds<L>,
        _: Algorithm,
    ) -> impl Future<Output = ()> {
        movement::allgather(rounds, self.send.as_ref(), &self.receive)
    }
    #[inline(always)]
    fn get_max_block_len(&self) -> usize {
        self.receive.get_max_len()
    }
}

impl Collective for Alltoall<'_> {
    #[inline(always)]
    fn as_ucc_call(&self) -> Option<UccCall<'_>> {
        // UCC skips empty blocks in the v variant, so it would not detect a size mismatch with the peer.
        self.receive.is_regular().then_some(UccCall::Alltoall(self))
    }
    #[inline(always)]
    fn kind(&self) -> Kind {
        if self.receive.is_regular() { Kind::Alltoall } else { Kind::Alltoallv }
    }
    #[inline(always)]
    fn size_in_bytes(&self, rank_count: usize) -> usize {
        self.receive.packed_len(0..if self.receive.is_regular() { 1 } else { rank_count })
    }
    #[inline(always)]
    fn is_empty(&self, rank_count: usize) -> bool {
        self.receive.is_regular() && self.size_in_bytes(rank_count) == 0
    }
    #[inline(always)]
    fn for_each_buffer(&self, mut visit: impl FnMut(&Buffer)) {
        if let Some(send) = &self.send {
            send.for_each_layout(&mut visit);
        }
        self.receive.for_each_layout(visit);
    }
    #[inline]
    fn schedule<L: Link>(&self, link: L, algorithm: Algorithm) -> impl Future<Output = ()> {
        alltoall::alltoall(link, algorithm, self.send.as_ref(), &self.receive)
    }
    #[inline(always)]
    fn run_rounds<L: SharedLink<Reduction = Reduction>>(
        &self,
        rounds: Rounds<L>,
        _: Algorithm,
    ) -> impl Future<Output = ()> {
        movement::alltoall(rounds, self.send.as_ref().unwrap_or(&self.receive), &self.receive)
    }
}

macro_rules! impl_reduction_collective {
    ($name:ty, $kind:expr, |$this:ident, $link:ident, $algorithm:ident| $schedule:expr, |$rounds:ident, $order:pat_param| $run_rounds:expr $(, $for_ucc:expr)?) => {
        impl Collective for $name {
            $(#[inline(always)]
            fn as_ucc_call(&self) -> Option<UccCall<'_>> {
                let $this = self;
                Some($for_ucc)
            })?
            #[inline(always)]
            fn kind(&self) -> Kind {
                $kind
            }
            #[inline(always)]
            fn size_in_bytes(&self, _: usize) -> usize {
                self.operands.input.len()
            }
            #[inline(always)]
            fn operands(&self) -> Option<&Operands> {
                Some(&self.operands)
            }
            #[inline(always)]
            fn run_rounds<L: SharedLink<Reduction = Reduction>>(
                &self,
                $rounds: Rounds<L>,
                $order: Algorithm,
            ) -> impl Future<Output = ()> {
                let $this = self;
                $run_rounds
            }
            #[inline(always)]
            fn get_max_block_len(&self) -> usize {
                match self.as_ucc_call() {
                    Some(UccCall::ReduceScatter(call)) => call.blocks.get_max_len(),
                    _ => self.operands.input.len(),
                }
            }
            // The buffers have the layout of the reduction's element, which is retained separately.
            fn for_each_buffer(&self, _: impl FnMut(&Buffer)) {}
            #[inline]
            fn schedule<L: Link<Reduction = Reduction>>(
                &self,
                $link: L,
                $algorithm: Algorithm,
            ) -> impl Future<Output = ()> {
                let $this = self;
                $schedule
            }
        }
    };
}

impl_reduction_collective!(
    Reduce,
    Kind::Reduce,
    |this, link, algorithm| reduce::reduce(link, algorithm, &this.operands, this.root),
    |rounds, order| reduction::reduce(rounds, order, &this.operands, Some(this.root)),
    UccCall::Reduce(&this.operands, this.root)
);

impl_reduction_collective!(
    Allreduce,
    Kind::Allreduce,
    |this, link, algorithm| allreduce::allreduce(link, algorithm, &this.operands),
    |rounds, order| reduction::reduce(rounds, order, &this.operands, None),
    UccCall::Allreduce(&this.operands)
);

impl_reduction_collective!(
    ReduceScatter<'_>,
    Kind::ReduceScatter,
    |this, link, algorithm| reduce::reduce_scatter(link, algorithm, &this.operands, &this.blocks, this.in_place),
    |rounds, _| reduction::reduce_scatter(rounds, &this.operands, &this.blocks, this.in_place),
    UccCall::ReduceScatter(this)
);

impl_reduction_collective!(
    Scan,
    Kind::Scan,
    |this, link, algorithm| scan::scan(link, algorithm, &this.operands),
    |rounds, _| reduction::scan(rounds, &this.operands, true)
);

impl_reduction_collective!(
    Exscan,
    Kind::Exscan,
    |this, link, algorithm| scan::exscan(link, algorithm, &this.operands),
    |rounds, _| reduction::scan(rounds, &this.operands, false)
);

impl Collective for Neighbor<'_> {
    #[inline(always)]
    fn kind(&self) -> Kind {
        Kind::Neighbor
    }
    #[inline(always)]
    fn size_in_bytes(&self, _: usize) -> usize {
        self.send.packed_len(0..self.neighbors.destinations.len())
    }
    #[inline(always)]
    fn is_empty(&self, _: usize) -> bool {
        false
    }
    fn starts_in_one_step(&self) -> bool {
        true
    }
    fn for_each_buffer(&self, visit: impl FnMut(&Buffer)) {
        self.send.representatives().iter().chain(self.receive.representatives()).for_each(visit);
    }
    #[inline]
    fn schedule<L: Link>(&self, link: L, _: Algorithm) -> impl Future<Output = ()> {
        neighbor::exchange(link, self)
    }
}

impl Collective for IntercommOp<'_> {
    fn kind(&self) -> Kind {
        Kind::Intercomm
    }

    fn size_in_bytes(&self, _: usize) -> usize {
        let mut bytes = self.operands().map_or(0, |operands| operands.input.len());
        self.for_each_buffer(|buffer| bytes += buffer.len());
        bytes
    }

    fn is_empty(&self, rank_count: usize) -> bool {
        matches!(self, Self::Allreduce { .. } | Self::ReduceScatter { .. }) && self.size_in_bytes(rank_count) == 0
    }

    // The other ranks of the root's group may pass any counts, so a runtime may skip a rooted call on only some of
    // them.
    fn starts_in_one_step(&self) -> bool {
        matches!(self, Self::Rooted { .. } | Self::Exchange { .. } | Self::Reduce { .. })
    }

    fn operands(&self) -> Option<&Operands> {
        match self {
            Self::Reduce { operands, .. } | Self::Allreduce { operands } | Self::ReduceScatter { operands, .. } => {
                Some(operands)
            }
            _ => None,
        }
    }

    fn for_each_buffer(&self, visit: impl FnMut(&Buffer)) {
        match self {
            Self::Rooted { local_block, root_blocks, .. } => {
                [local_block].into_iter().chain(root_blocks.representatives()).for_each(visit)
            }
            Self::Exchange { send, receive } => {
                send.representatives().iter().chain(receive.representatives()).for_each(visit)
            }
            _ => {}
        }
    }

    fn schedule<L: Link<Reduction = Reduction>>(&self, link: L, _: Algorithm) -> impl Future<Output = ()> {
        inter::run(link, self)
    }
}
