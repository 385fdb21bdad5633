//! Barrier.

use std::cell::Cell;

use tandem_common_ucx::Buffer;

use super::{add_modulo, exchange, exchange_with_all, iter_powers_of_two_below, subtract_modulo};
use crate::Algorithm;
use crate::link::Link;

#[inline]
pub async fn barrier<L: Link>(link: L, algorithm: Algorithm) {
    if algorithm == Algorithm::Direct {
        return exchange_with_all(link, |_| Some(Buffer::EMPTY), |_| Some(Buffer::EMPTY), || ()).await;
    }
    disseminate(link, [Buffer::EMPTY; 2], || ()).await;
}

/// Each step doubles the number of ranks that are known to have made the call. `merge` runs after each.
async fn disseminate<L: Link>(link: L, [outgoing, incoming]: [Buffer; 2], merge: impl Fn()) {
    let (rank, size) = (link.rank(), link.size());
    for distance in iter_powers_of_two_below(size) {
        exchange(link, add_modulo(rank, distance, size), &outgoing, subtract_modulo(rank, distance, size), &incoming)
            .await;
        merge();
    }
}

/// A barrier that also computes the logical or of `flag`.
pub async fn is_true_on_any_rank<L: Link>(link: L, flag: bool) -> bool {
    let flags = [Cell::new(u8::from(flag)), Cell::new(0)];
    let buffers = flags.each_ref().map(|flag| Buffer::contiguous(flag.as_ptr(), 1));
    disseminate(link, buffers, || flags[0].update(|flag| flag | flags[1].get())).await;
    flags[0].get() != 0
}
