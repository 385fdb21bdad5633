//! Merges the records of a job that finalizes, in a tree.

use std::sync::Arc;

use tandem_coll_ucc::operation::GatherScatter;
use tandem_coll_ucc::{Blocks, Communicator};
use tandem_common_ucx::{Buffer, Error, Group, Result};

use crate::job::Job;
use crate::message::print_message;
use crate::profile::Merge;
use crate::record::Record;

/// The context id of the lowest level of the tree. No communicator of a runtime uses it, or the few below it.
const CONTEXT_ID: u64 = u64::MAX;
/// A rank receives at most this many records at a time.
const RADIX: usize = 32;

/// Collective: rank 0 produces the output that the settings `stats`, `report` and `profile` ask for.
pub fn output_counters(job: &Job) {
    let settings = job.common_module.settings();
    if settings.stats || settings.has_output() && !job.spawned {
        match gather_records(job) {
            Ok(record) => record.into_iter().for_each(|record| record.output(settings, !job.spawned)),
            Err(cause) => print_message(format_args!("cannot gather the job's counters: {cause}")),
        }
    }
}

/// Collective: returns the record of the job on rank 0, and `None` on other ranks.
fn gather_records(job: &Job) -> Result<Option<Record>> {
    let (rank, rank_count) = (job.rank as usize, job.common_module.options().job_rank_count);
    let mut record = Record::read(job, None);
    for (level, stride) in (0..).map(|level| (level, RADIX.pow(level))).take_while(|&(_, stride)| stride < rank_count) {
        let (root, index) = (rank - rank % (stride * RADIX), rank / stride % RADIX);
        let members = (root..rank_count).step_by(stride).take(RADIX).map(|rank| (job.get_peer_name)(rank as u32));
        let group = Arc::new(Group::new(job.common_module.clone(), members.collect::<Vec<_>>()));
        let root_block_count = if index == 0 { group.size() } else { 0 };
        let communicator = Communicator::new(job.coll.clone(), group, None, CONTEXT_ID - u64::from(level), index);
        let mut json = if index == 0 { Vec::new() } else { record.encode() };
        let mut lengths = vec![vec![0; size_of::<usize>()]; root_block_count];
        gather_bytes(job, &communicator, &mut json.len().to_ne_bytes(), &mut lengths)?;
        let mut json_by_index: Vec<_> =
            lengths.iter().map(|len| vec![0; usize::from_ne_bytes(len[..].try_into().unwrap())]).collect();
        gather_bytes(job, &communicator, &mut json, &mut json_by_index)?;
        if index != 0 {
            return Ok(None);
        }
        for json in &json_by_index[1..] {
            record.merge_from(serde_json::from_slice(json).map_err(|cause| Error::Runtime(cause.to_string()))?);
        }
    }
    Ok(Some(record))
}

/// Gathers `local` into the `blocks` of rank 0 of `communicator`.
fn gather_bytes(job: &Job, communicator: &Communicator, local: &mut [u8], blocks: &mut [Vec<u8>]) -> Result<()> {
    let buffer = |bytes: &mut [u8]| Buffer::contiguous(bytes.as_mut_ptr(), bytes.len());
    let blocks = Blocks::listed(job.common_module, blocks.len(), |rank| Ok(buffer(&mut blocks[rank])))?;
    // SAFETY: the buffers outlive the blocking call, and the root has one block per rank.
    unsafe {
        communicator.run(GatherScatter {
            is_scatter: false,
            is_v_variant: true,
            local_block: Some(buffer(local)),
            root_blocks: blocks,
            root: 0,
        })
    }
}
