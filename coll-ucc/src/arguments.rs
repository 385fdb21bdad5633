//! The arguments of each collective. A buffer that is `None` means `MPI_IN_PLACE`.

use tandem_common_ucx::{Buffer, Reduction};

use crate::Blocks;

pub struct Barrier;

pub struct Bcast {
    pub buffer: Buffer,
    pub root: usize,
}

/// A gather, or a scatter if `is_scatter` is set.
pub struct GatherScatter<'h> {
    pub is_scatter: bool,
    /// Whether this is `MPI_Gatherv` or `MPI_Scatterv`, in which only the root knows all block sizes.
    pub is_v_variant: bool,
    pub local_block: Option<Buffer>,
    /// The block of each rank. Significant only at the root.
    pub root_blocks: Blocks<'h>,
    pub root: usize,
}

pub struct Allgather<'h> {
    pub send: Option<Buffer>,
    pub receive: Blocks<'h>,
}

/// `MPI_Alltoallv` and `MPI_Alltoallw` use [`Blocks::Listed`].
pub struct Alltoall<'h> {
    pub send: Option<Blocks<'h>>,
    pub receive: Blocks<'h>,
}

/// The buffers of a reduction. In place, `input` and `output` start at the same address.
#[derive(Clone, Copy)]
pub struct Operands<R = Reduction> {
    pub input: Buffer,
    pub output: Buffer,
    pub reduction: R,
}

/// `operands.output` is significant only at the root.
pub struct Reduce {
    pub operands: Operands,
    pub root: usize,
}

pub struct Allreduce {
    pub operands: Operands,
}

pub struct ReduceScatter<'h> {
    pub operands: Operands,
    /// The input, split into one block per rank.
    pub blocks: Blocks<'h>,
    pub in_place: bool,
}

pub struct Scan {
    pub operands: Operands,
}

pub struct Exscan {
    pub operands: Operands,
}

/// Any neighborhood collective. Block `i` is sent to, or received from, neighbor `i`.
pub struct Neighbor<'h> {
    pub neighbors: &'h Neighbors,
    pub send: Blocks<'h>,
    pub receive: Blocks<'h>,
}

/// A rank's neighbors in a topology. `None` is `MPI_PROC_NULL`, whose block is not accessed.
pub struct Neighbors {
    pub sources: Vec<Option<usize>>,
    pub destinations: Vec<Option<usize>>,
    /// Whether the lists contain the lower and then the upper neighbor of each dimension.
    pub cartesian: bool,
}

/// The `root` argument of a rooted collective. `This` is `MPI_ROOT`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    This,
    /// `MPI_PROC_NULL`: another rank of the local group is the root, so this rank does not participate.
    Other,
    Remote(usize),
}

pub enum IntercommOp<'h> {
    Barrier,
    /// A broadcast or scatter if `root_sends` is set, otherwise a gather. The root uses `root_blocks`, and each rank of
    /// the other group uses `local_block`.
    Rooted {
        root_sends: bool,
        root: Root,
        local_block: Buffer,
        root_blocks: Blocks<'h>,
    },
    /// Allgather and alltoall, with a block for each remote rank.
    Exchange {
        send: Blocks<'h>,
        receive: Blocks<'h>,
    },
    Reduce {
        operands: Operands,
        root: Root,
    },
    Allreduce {
        operands: Operands,
    },
    /// `blocks` gives the size of the result on each rank of the local group.
    ReduceScatter {
        operands: Operands,
        blocks: Blocks<'h>,
    },
}
