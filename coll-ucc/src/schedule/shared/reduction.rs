//! The barrier, and the reductions with a built-in operation. Each has the operand order of the schedule that it names.

use std::ptr::null_mut;

use tandem_common_ucx::Buffer;

use super::{Part, Piece, Rounds, iter_other_ranks};
use crate::arguments::Operands;
use crate::link::Temporary;
use crate::schedule::Partition;
use crate::shared_link::SharedLink;
use crate::{Algorithm, Blocks};

/// The start of a buffer of a built-in operation, which is contiguous.
#[inline(always)]
fn get_start(buffer: Buffer) -> *mut u8 {
    buffer.base_and_offset().0
}

/// Combines the value so far, which starts at `left` unless that is null, with `right`. Returns the start of the new
/// value: that of `result`, or `right` for the first operand, which is not copied.
#[inline(always)]
fn combine<L: SharedLink>(link: L, reduction: &L::Reduction, left: *mut u8, right: *mut u8, result: Buffer) -> *mut u8 {
    if left.is_null() {
        return right;
    }
    link.reduce(reduction, &Buffer::contiguous(left, result.len()), &Buffer::contiguous(right, result.len()), &result);
    get_start(result)
}

/// Combines the operand at `first`, unless that is null, and the payloads of `sources` from left to right. Returns the
/// start of the value, as [`combine`] does.
#[inline(always)]
fn combine_payloads<L: SharedLink>(
    rounds: Rounds<'_, L>,
    reduction: &L::Reduction,
    first: *mut u8,
    sources: impl Iterator<Item = usize> + Clone,
    result: Buffer,
) -> impl Future<Output = *mut u8> {
    rounds.fold_payloads(
        sources,
        Part::whole(result.len()),
        first,
        #[inline(always)]
        move |value, _, payload| combine(rounds.link, reduction, value, get_start(payload), result),
    )
}

/// Returns a temporary buffer as long as `buffer` if `is_needed`, and otherwise `buffer`, with its owner.
#[inline(always)]
fn substitute_temporary<L: SharedLink>(link: L, is_needed: bool, buffer: Buffer) -> (Buffer, Option<L::Temporary>) {
    let (mut start, mut memory) = (get_start(buffer), None);
    if is_needed {
        start = get_start(memory.insert(link.allocate_temporary(buffer.len())).buffer());
    }
    (Buffer::contiguous(start, buffer.len()), memory)
}

#[inline(always)]
pub fn barrier<L: SharedLink>(rounds: Rounds<'_, L>) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (rank, tree) = (rounds.link.rank(), rounds.link.tree());
        if !tree.children.is_empty() {
            rounds.read_each(tree.children.iter().copied(), Part::whole(0), |_, _| ()).await;
        }
        rounds.publish(0, |_| ()).await;
        if tree.relay.is_none_or(|relay| relay == rank) {
            rounds.read_each(tree.other_top.iter().copied(), Part::whole(0), |_, _| ()).await;
        }
        match tree.relay {
            Some(relay) => forward_result(rounds, relay, Buffer::EMPTY).await,
            None => rounds.end_round(true),
        }
    }
}

/// Ends the round with a second one, in which each relay passes the result to its subtree.
#[inline(always)]
fn forward_result<L: SharedLink>(rounds: Rounds<'_, L>, relay: usize, result: Buffer) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        // The first round is not announced, since that store would delay the result.
        let first_round = rounds.lane.get_round();
        rounds.lane.set_round(first_round + 1);
        let is_relay = relay == rounds.link.rank();
        if !is_relay {
            rounds.read_into(relay, result).await;
        }
        // This comes first so that a relay, whose output is written, never waits for a slot.
        if !rounds.link.has_failed() {
            rounds.lane.common_round_count.set(first_round);
        }
        if is_relay {
            rounds.publish_buffer(result).await;
        }
        rounds.end_round(false);
    }
}

/// A reduce, or an allreduce if `root` is `None`.
#[inline(always)]
pub fn reduce<L: SharedLink>(
    rounds: Rounds<'_, L>,
    order: Algorithm,
    operands: &Operands<L::Reduction>,
    root: Option<usize>,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        match order {
            Algorithm::Ring if !L::IS_ATTEMPT => reduce_in_parts(rounds, operands, root).await,
            _ => reduce_in_tree(rounds, operands, root).await,
        }
    }
}

/// Has the order of `Algorithm::Topology`. The input fits in a fragment.
#[inline(always)]
fn reduce_in_tree<L: SharedLink>(
    rounds: Rounds<'_, L>,
    &Operands { input, output, ref reduction }: &Operands<L::Reduction>,
    root: Option<usize>,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, len) = (rounds.link, input.len());
        // The compiler then omits the code for layouts.
        let (input, output) = (Buffer::contiguous(get_start(input), len), Buffer::contiguous(get_start(output), len));
        let (rank, tree) = (link.rank(), link.tree());
        let index = tree.top_index;
        // In place, the first operation overwrites the input.
        let needs_copy = !tree.children.is_empty() || index > Some(1) && get_start(input) == get_start(output);
        let (partial, _memory) = substitute_temporary(link, needs_copy, input);
        if needs_copy {
            let value =
                combine_payloads(rounds, reduction, get_start(input), tree.children.iter().copied(), partial).await;
            link.copy(&Buffer::contiguous(value, len), &partial);
        }
        if root != Some(rank) || index.is_none() {
            rounds.publish_buffer(partial).await;
        }
        let reads_top = root.or(tree.relay).is_none_or(|reader| reader == rank);
        if reads_top {
            let (first, predecessor) =
                (if index == Some(0) { get_start(partial) } else { null_mut() }, tree.top_predecessor);
            rounds
                .fold_payloads(
                    tree.other_top.iter().copied(),
                    Part::whole(len),
                    first,
                    #[inline(always)]
                    move |value, source, payload| {
                        let value = combine(link, reduction, value, get_start(payload), output);
                        if Some(source) == predecessor {
                            combine(link, reduction, value, get_start(partial), output)
                        } else {
                            value
                        }
                    },
                )
                .await;
        }
        match tree.relay.filter(|_| root.is_none()) {
            Some(relay) => forward_result(rounds, relay, output).await,
            None => rounds.end_round(reads_top),
        }
    }
}

/// A scan or an exscan, in the order of `Algorithm::Chain`. The input fits in a fragment.
#[inline(always)]
pub fn scan<L: SharedLink>(
    rounds: Rounds<'_, L>,
    &Operands { input, output, ref reduction }: &Operands<L::Reduction>,
    is_inclusive: bool,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, rank) = (rounds.link, rounds.link.rank());
        if rank + 1 < link.size() {
            rounds.publish_buffer(input).await;
        }
        let (operand, _memory) = substitute_temporary(link, is_inclusive && input == output && rank > 1, input);
        link.copy(&input, &operand);
        let mut value = combine_payloads(rounds, reduction, null_mut(), 0..rank, output).await;
        if is_inclusive {
            value = combine(link, reduction, value, get_start(operand), output);
        }
        if !value.is_null() {
            link.copy(&Buffer::contiguous(value, input.len()), &output);
        }
        rounds.end_round(rank + 1 == link.size());
    }
}

/// One round in which each rank reduces `piece` of its own block into `result`, directly from its peers' payloads, in
/// the order of `Algorithm::Ring`. `result` may alias that piece.
#[inline(always)]
fn reduce_pieces<L: SharedLink>(
    rounds: Rounds<'_, L>,
    reduction: &L::Reduction,
    piece: Piece,
    block: impl Fn(usize) -> Buffer + Copy,
    result: Buffer,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, rank) = (rounds.link, rounds.link.rank());
        rounds.publish_pieces(piece, block).await;
        let first = get_start(piece.of(&block(rank)));
        rounds
            .fold_payloads(
                iter_other_ranks(link),
                Part::own_piece(piece),
                first,
                #[inline(always)]
                move |partial, source, payload| {
                    let incoming = get_start(payload);
                    let (left, right) = if source < rank { (incoming, partial) } else { (partial, incoming) };
                    combine(link, reduction, left, right, result)
                },
            )
            .await;
        rounds.end_round(true);
    }
}

/// Each rank reduces one part, which the ranks that need the result then read.
async fn reduce_in_parts<L: SharedLink>(
    rounds: Rounds<'_, L>,
    Operands { input, output, reduction }: &Operands<L::Reduction>,
    root: Option<usize>,
) {
    let (link, rank) = (rounds.link, rounds.link.rank());
    let partition = Partition::new(input.len(), L::element_size(reduction), link.size());
    let max_len = partition.range(0..1).len();
    let (piece_len, needs_result) =
        (rounds.lane.get_piece_len(max_len, link.size() - 1), root.is_none_or(|root| root == rank));
    let memory = (!needs_result).then(|| link.allocate_temporary(piece_len));
    for piece in Piece::iter(max_len, piece_len) {
        let get_output = |rank| piece.of(&partition.part(output, rank));
        let result = match &memory {
            Some(memory) => memory.buffer().slice(0..piece.of(&partition.part(input, rank)).len()),
            None => get_output(rank),
        };
        reduce_pieces(rounds, reduction, piece, |rank| partition.part(input, rank), result).await;
        if root != Some(rank) {
            rounds.publish(piece.len, |payload| rounds.write_shared(&result, &payload)).await;
        }
        if needs_result {
            let read = |source, payload| rounds.read_shared(&payload, &get_output(source));
            rounds.read_each(iter_other_ranks(link), Part::whole(piece.len), read).await;
        }
        rounds.end_round(needs_result);
    }
}

#[inline(always)]
pub fn reduce_scatter<L: SharedLink>(
    rounds: Rounds<'_, L>,
    Operands { output, reduction, .. }: &Operands<L::Reduction>,
    blocks: &Blocks<'_>,
    in_place: bool,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (link, max_len) = (rounds.link, blocks.get_max_len());
        // With `MPI_IN_PLACE`, `output` overlaps blocks that have not been published yet.
        let (result, _memory) = substitute_temporary(link, in_place && link.rank() != 0, *output);
        for piece in rounds.iter_pieces(max_len, link.size() - 1) {
            reduce_pieces(rounds, reduction, piece, move |rank| blocks.get(rank), piece.of(&result)).await;
        }
        link.copy(&result, output);
    }
}
