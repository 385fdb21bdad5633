//! Ranges of UCP tags for external libraries. UCC uses the tags whose top bit is 0.

use tandem_coll_ucc::operation::Allgather;
use tandem_coll_ucc::{Blocks, Communicator};
use tandem_common_ucx::{self as common, Buffer};

use crate::Result;

const EXTERNAL_TAG_BIT: u64 = 1 << 63;
const RANGE_BITS: u32 = 40;

/// The tags that equal `base` under `mask`.
pub struct TagRange {
    pub base: u64,
    pub mask: u64,
}

/// Collective: reserves a range that no rank of `group` has reserved before, or will reserve again.
pub fn reserve_tags(group: &Communicator) -> Result<TagRange> {
    let external_libraries = group.common_module().external_libraries();
    // An iteration fails only if another thread reserves the same range for another group concurrently.
    loop {
        let range_index = compute_max(group, external_libraries.next_tag_range())?;
        if range_index >= EXTERNAL_TAG_BIT >> RANGE_BITS {
            Err(common::Error::Unsupported(format!("all {} tag ranges are reserved", EXTERNAL_TAG_BIT >> RANGE_BITS)))?;
        }
        if compute_max(group, (!external_libraries.claim_tag_range(range_index)).into())? == 0 {
            return Ok(TagRange { base: EXTERNAL_TAG_BIT | range_index << RANGE_BITS, mask: u64::MAX << RANGE_BITS });
        }
    }
}

/// Returns the maximum over all ranks. Uses an allgather, because a reduction needs a runtime-specific datatype.
fn compute_max(group: &Communicator, local: u64) -> Result<u64> {
    let mut gathered = vec![local; group.group().size()];
    let first = Buffer::contiguous(gathered.as_mut_ptr().cast(), size_of::<u64>());
    let receive = Blocks::Regular { first, stride: first.len() as isize };
    // SAFETY: `gathered` has one block per rank, and outlives the blocking call.
    unsafe { group.run_internal(Allgather { send: None, receive }) }?;
    Ok(gathered.into_iter().fold(local, u64::max))
}
