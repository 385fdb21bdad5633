//! Inclusive and exclusive prefix reductions.

use tandem_common_ucx::Buffer;

use super::allreduce::exchange_reduced;
use super::{iter_powers_of_two_below, receive_reduced};
use crate::Algorithm;
use crate::arguments::Operands;
use crate::link::{Link, Temporary};

const CHAIN_SEGMENT_BYTES: usize = 32 << 10;

pub async fn scan<L: Link>(
    link: L,
    algorithm: Algorithm,
    Operands { input, output, reduction }: &Operands<L::Reduction>,
) {
    scan_from(link, algorithm, 0, reduction, input, output).await;
}

/// Shifts each input to the next rank, then runs an inclusive scan on ranks `1..size`. Rank 0's output is not modified.
pub async fn exscan<L: Link>(
    link: L,
    algorithm: Algorithm,
    Operands { input, output, reduction }: &Operands<L::Reduction>,
) {
    let (rank, size) = (link.rank(), link.size());
    let send = if rank + 1 < size { link.send(rank + 1, input) } else { L::Transfer::default() };
    if rank == 0 {
        return send.await;
    }
    let memory = (input == output).then(|| link.allocate_temporary(input.len()));
    let shifted = memory.as_ref().map_or(*output, Temporary::buffer);
    link.receive_next(rank - 1, &shifted).await;
    send.await;
    scan_from(link, algorithm, 1, reduction, &shifted, output).await;
}

/// An inclusive scan on ranks `first_rank..size`.
async fn scan_from<L: Link>(
    link: L,
    algorithm: Algorithm,
    first_rank: usize,
    reduction: &L::Reduction,
    input: &Buffer,
    output: &Buffer,
) {
    let (rank, size) = (link.rank(), link.size());
    if algorithm == Algorithm::Chain {
        return run_chain(link, first_rank, reduction, input, output).await;
    }
    let (mut partial, mut temporary, mut last_send) = (*input, None, L::Transfer::default());
    for distance in iter_powers_of_two_below(size - first_rank) {
        match (rank + distance < size, rank >= first_rank + distance) {
            (true, true) => {
                let (to, from) = (rank + distance, rank - distance);
                partial = exchange_reduced(link, to, from, reduction, &partial, output, &mut temporary).await;
            }
            (false, true) => {
                receive_reduced(link, rank - distance, reduction, &partial, output, true).await;
                partial = *output;
            }
            // `partial` is final, so the copy to `output` can overlap this send.
            (true, false) => std::mem::replace(&mut last_send, link.send(rank + distance, &partial)).await,
            (false, false) => {}
        }
    }
    link.copy(&partial, output);
    last_send.await;
}

async fn run_chain<L: Link>(link: L, first_rank: usize, reduction: &L::Reduction, input: &Buffer, output: &Buffer) {
    let (rank, size, element_size) = (link.rank(), link.size(), L::element_size(reduction));
    let segment_len = (CHAIN_SEGMENT_BYTES / element_size).max(1) * element_size;
    let mut last_send = L::Transfer::default();
    for offset in (0..input.len()).step_by(segment_len) {
        let range = offset..input.len().min(offset + segment_len);
        let (operand, result) = (input.slice(range.clone()), output.slice(range));
        if rank == first_rank {
            link.copy(&operand, &result);
        } else {
            receive_reduced(link, rank - 1, reduction, &operand, &result, true).await;
        }
        if rank + 1 < size {
            std::mem::replace(&mut last_send, link.send(rank + 1, &result)).await;
        }
    }
    last_send.await;
}
