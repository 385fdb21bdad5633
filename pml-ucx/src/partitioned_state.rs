//! The state of a partitioned operation, which it shares with the description of long waits.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use tandem_common_ucx::{Envelope, PeerName, Runtime};

/// The send's partitions.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Description {
    /// Unique among the partitioned sends of its process.
    pub id: u64,
    pub partition_count: usize,
    pub partition_len: usize,
}

impl Description {
    pub fn get_range(&self, partition: usize) -> Range<usize> {
        partition * self.partition_len..(partition + 1) * self.partition_len
    }
}

pub(crate) struct PartitionedState {
    pub is_send: bool,
    peer: PeerName,
    envelope: Envelope,
    /// With one flag per send partition: whether it is ready, or on the receiving side whether it has arrived.
    pub description: OnceLock<(Description, Box<[AtomicBool]>)>,
    /// Whether the receive was started before its description arrived.
    pub awaits_description: Mutex<bool>,
    /// The incomplete partitions, and one more while they are being started.
    pub pending_count: AtomicUsize,
    pub start_count: AtomicU64,
}

impl PartitionedState {
    pub fn new(is_send: bool, peer: PeerName, envelope: Envelope) -> Self {
        let (description, awaits_description, pending_count, start_count) = Default::default();
        Self { is_send, peer, envelope, description, awaits_description, pending_count, start_count }
    }

    /// The number of messages that a started transfer still needs.
    pub fn count_incomplete(&self) -> usize {
        self.pending_count.load(Acquire) + usize::from(self.awaits_description.try_lock().is_ok_and(|flag| *flag))
    }

    /// Describes what a started transfer waits for.
    pub fn describe_wait(&self, runtime: &dyn Runtime) -> String {
        let (peer, tag) = (runtime.get_peer_label(self.peer), self.envelope.tag);
        let first_missing = self.description.get().map(|(_, flags)| flags.iter().position(|flag| !flag.load(Relaxed)));
        let awaited = match (first_missing, self.is_send) {
            (None, _) => format!("{peer} to call MPI_Psend_init with tag {tag}"),
            (Some(Some(index)), true) => format!("its own MPI_Pready of partition {index} of tag {tag} to {peer}"),
            (Some(None), true) => format!("{peer} to start the partitioned receive of tag {tag}"),
            (Some(index), false) => format!("partition {} of tag {tag} from {peer}", index.unwrap_or_default()),
        };
        format!("on {} for {awaited}", runtime.get_communicator_label(self.envelope.context))
    }
}
