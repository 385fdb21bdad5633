//! Allreduce. The result is bitwise identical on all ranks: each either evaluates the same expression, or copies a
//! partition that a single rank computed.

use std::ops::Range;

use tandem_common_ucx::Buffer;

use super::reduce::{run_pairwise, run_topology};
use super::{MAX_OUTSTANDING_PEERS, Partition, allgather, bcast, exchange, iter_powers_of_two_below, receive_reduced};
use crate::Algorithm;
use crate::arguments::Operands;
use crate::link::{Link, Temporary, Transfer};

/// A rank reduces at most this many bytes per segment, so that the result is still in its cache when it is sent.
const SEGMENT_BYTES_PER_RANK: usize = 64 << 10;

#[inline]
pub async fn allreduce<L: Link>(link: L, algorithm: Algorithm, operands: &Operands<L::Reduction>) {
    let Operands { input, output, reduction } = operands;
    let (rank, size) = (link.rank(), link.size());
    match algorithm {
        Algorithm::Direct if size > 1 => run_direct(link, operands).await,
        Algorithm::Doubling if size.is_power_of_two() => {
            run_doubling(link, reduction, [input, output], size, move |distance| rank ^ distance).await
        }
        Algorithm::Topology => {
            run_topology(link, operands, 0).await;
            bcast::run_binomial(link, output, 0).await;
        }
        Algorithm::Ring => {
            let partition = Partition::new(input.len(), L::element_size(reduction), size);
            let part = |rank| partition.part(output, rank);
            run_pairwise(link, reduction, |rank| partition.part(input, rank), &part(rank)).await;
            if size <= 8 || size <= MAX_OUTSTANDING_PEERS && link.shares_cpus() {
                allgather::run_direct(link, &part(rank), part).await;
            } else {
                allgather::run_ring(link, rank, size, |vrank| vrank, part).await;
            }
        }
        Algorithm::Halving if link.has_dedicated_cores() => {
            let segment_len = (SEGMENT_BYTES_PER_RANK * size).next_multiple_of(L::element_size(reduction));
            for range in
                (0..input.len()).step_by(segment_len).map(|offset| offset..input.len().min(offset + segment_len))
            {
                run_recursive(link, reduction, &input.slice(range.clone()), &output.slice(range), true, None).await;
            }
        }
        _ => run_recursive(link, reduction, input, output, algorithm == Algorithm::Halving, None).await,
    }
}

/// Every rank gathers all the inputs and reduces them from left to right.
async fn run_direct<L: Link>(link: L, Operands { input, output, reduction }: &Operands<L::Reduction>) {
    let (size, len) = (link.size(), input.len());
    let memory = link.allocate_temporary(size * len);
    let get_operand = |rank: usize| memory.buffer().slice(rank * len..(rank + 1) * len);
    allgather::run_direct(link, input, get_operand).await;
    link.reduce(reduction, &get_operand(0), &get_operand(1), output);
    (2..size).for_each(|rank| link.reduce(reduction, output, &get_operand(rank), output));
}

/// Sends `partial` to rank `to` and reduces it with the message from rank `from`, with the lower rank's data as the
/// left operand. Returns the buffer that contains the result: `output`, or `temporary` if `output` was still being
/// sent.
#[expect(clippy::manual_async_fn, reason = "the attribute of an `async fn` does not inline its body")]
#[inline(always)]
pub(super) fn exchange_reduced<L: Link>(
    link: L,
    to: usize,
    from: usize,
    reduction: &L::Reduction,
    partial: &Buffer,
    output: &Buffer,
    temporary: &mut Option<L::Temporary>,
) -> impl Future<Output = Buffer> {
    #[inline(always)]
    async move {
        let send = link.send(to, partial);
        let result = match partial == output && !send.is_done() {
            true => temporary.get_or_insert_with(|| link.allocate_temporary(output.len())).buffer(),
            false => *output,
        };
        receive_reduced(link, from, reduction, partial, &result, from < link.rank()).await;
        send.await;
        result
    }
}

/// Recursive doubling among `rank_count` ranks, a power of two. `get_peer` returns the rank at a distance.
#[expect(clippy::manual_async_fn, reason = "the attribute of an `async fn` does not inline its body")]
#[inline(always)]
fn run_doubling<L: Link>(
    link: L,
    reduction: &L::Reduction,
    [input, output]: [&Buffer; 2],
    rank_count: usize,
    get_peer: impl Fn(usize) -> usize,
) -> impl Future<Output = ()> {
    #[inline(always)]
    async move {
        let (mut partial, mut temporary) = (*input, None);
        for peer in iter_powers_of_two_below(rank_count).map(get_peer) {
            partial = exchange_reduced(link, peer, peer, reduction, &partial, output, &mut temporary).await;
        }
        if partial != *output {
            link.copy(&partial, output);
        }
    }
}

/// Recursive doubling, or recursive halving and doubling if `use_halving` is set, among a power-of-two number of
/// virtual ranks. The first `2 * pair_count` ranks form pairs whose odd rank represents both, which keeps the operands
/// in rank order. With a `root`, only that rank receives the complete result.
pub(super) async fn run_recursive<L: Link>(
    link: L,
    reduction: &L::Reduction,
    input: &Buffer,
    output: &Buffer,
    use_halving: bool,
    root: Option<usize>,
) {
    let (rank, size) = (link.rank(), link.size());
    let vrank_count = 1 << size.ilog2();
    let pair_count = size - vrank_count;
    let is_paired = rank < 2 * pair_count;
    let needs_result = |rank| root.is_none_or(|root| root == rank);
    if is_paired && rank % 2 == 0 {
        link.send(rank + 1, input).await;
        if needs_result(rank) {
            link.receive_next(rank + 1, output).await;
        }
        return;
    }
    let mut partial = *input;
    if is_paired {
        receive_reduced(link, rank - 1, reduction, input, output, true).await;
        partial = *output;
    }
    let rank_to_vrank = |rank: usize| if rank < 2 * pair_count { rank / 2 } else { rank - pair_count };
    let vrank = rank_to_vrank(rank);
    let get_peer = |distance: usize| (vrank ^ distance) + (vrank ^ distance).saturating_add(1).min(pair_count);
    if use_halving && vrank_count > 1 {
        let element_size = L::element_size(reduction);
        // The byte ranges that this rank and its peer reduce in the step with `distance`.
        let get_halves = |distance: usize| {
            iter_powers_of_two_below(2 * distance).fold(
                (0..input.len(), 0..0),
                |(range, _): (Range<usize>, Range<usize>), bit| {
                    let middle = range.start + Partition::new(range.len(), element_size, 2).range(0..1).end;
                    let (low, high) = (range.start..middle, middle..range.end);
                    if vrank & bit == 0 { (low, high) } else { (high, low) }
                },
            )
        };
        for distance in iter_powers_of_two_below(vrank_count) {
            let ((local_half, peer_half), peer) = (get_halves(distance), get_peer(distance));
            let send = link.send(peer, &partial.slice(peer_half));
            receive_reduced(
                link,
                peer,
                reduction,
                &partial.slice(local_half.clone()),
                &output.slice(local_half),
                peer < rank,
            )
            .await;
            send.await;
            partial = *output;
        }
        for distance in iter_powers_of_two_below(vrank_count).rev() {
            let ((local_half, peer_half), peer) = (get_halves(distance), get_peer(distance));
            match root.map(|root| (vrank ^ rank_to_vrank(root)) & distance) {
                None => exchange(link, peer, &output.slice(local_half), peer, &output.slice(peer_half)).await,
                Some(0) => link.receive_next(peer, &output.slice(peer_half)).await,
                Some(_) => return link.send(peer, &output.slice(local_half)).await,
            }
        }
    } else {
        run_doubling(link, reduction, [&partial, output], vrank_count, get_peer).await;
    }
    if is_paired && needs_result(rank - 1) {
        link.send(rank - 1, output).await;
    }
}
