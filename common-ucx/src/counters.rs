//! The per-process counters behind `stats`, `report` and the MPI_T performance variables.

use serde::{Deserialize, Serialize};

/// A snapshot of one process's counters. The field names are the JSON keys of a report.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    pub workers: u64,
    pub endpoints: u64,
    /// The number of derived datatypes compiled.
    pub translations: u64,
    pub cache_hits: u64,
    /// The number of requests that the free list has allocated.
    pub requests: u64,
    pub shared_memory_bytes: u64,
    pub messages: MessageCounts,
    pub progress_thread: ProgressThreadCounts,
    pub one_sided: OneSidedCounts,
    /// The bytes that the runtime's own pack and unpack calls copied through a plan.
    pub packed_bytes: u64,
    /// What external libraries sent through the callback table.
    pub library_messages: u64,
    pub library_bytes: u64,
    pub shapes: Vec<ShapeCount>,
    /// One entry for each fast path that could not be used, with the reason.
    pub fallbacks: Vec<String>,
}

/// The number of messages sent on each transport, including those of collectives.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageCounts {
    #[serde(rename = "self")]
    pub to_self: u64,
    pub shared_memory: u64,
    pub ucp: u64,
    /// Those of `ucp` that shared an active message with others.
    pub coalesced: u64,
    /// The messages received by a copy from the sender's memory.
    pub single_copy: u64,
    /// The messages whose send was completed by a copy to the receiver's memory.
    pub single_copy_writes: u64,
}

/// The work of the progress thread.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProgressThreadCounts {
    pub wakeups: u64,
    /// The sends and receives that it completed.
    pub transfers: u64,
    pub schedule_steps: u64,
}

/// The one-sided operations that this rank issued, by path.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OneSidedCounts {
    /// On memory that this rank has mapped.
    pub direct: u64,
    /// Executed by the target.
    pub commands: u64,
    pub single_copy: u64,
    pub rdma: u64,
    pub layouts_sent: u64,
}

/// The bytes sent or received with noncontiguous datatypes of one shape.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShapeCount {
    pub shape: String,
    pub bytes: u64,
}

/// Describes a counter that is a single number.
pub struct ScalarCounter {
    pub name: &'static str,
    pub help: &'static str,
    /// Whether it counts events (MPI_T class counter) instead of resources in use (class level).
    pub cumulative: bool,
    pub read: fn(&Counters) -> u64,
}

const fn define_counter(
    name: &'static str,
    help: &'static str,
    cumulative: bool,
    read: fn(&Counters) -> u64,
) -> ScalarCounter {
    ScalarCounter { name, help, cumulative, read }
}

impl ScalarCounter {
    /// The counters that `stats` prints and MPI_T exposes.
    pub const ALL: &[Self] = &[
        define_counter("workers", "UCP workers", false, |counters| counters.workers),
        define_counter("endpoints", "UCP endpoints", false, |counters| counters.endpoints),
        define_counter("requests", "Requests allocated by the free list", false, |counters| counters.requests),
        define_counter("shared_memory_bytes", "Shared memory that this rank owns", false, |counters| {
            counters.shared_memory_bytes
        }),
        define_counter("translations", "Derived datatypes compiled", true, |counters| counters.translations),
        define_counter("cache_hits", "Lookups that found a compiled datatype", true, |counters| counters.cache_hits),
        define_counter("messages_to_self", "Messages that this rank sent to itself", true, |counters| {
            counters.messages.to_self
        }),
        define_counter("messages_by_shared_memory", "Messages sent by shared memory", true, |counters| {
            counters.messages.shared_memory
        }),
        define_counter("messages_by_ucp", "Messages sent through UCP", true, |counters| counters.messages.ucp),
        define_counter("messages_coalesced", "Messages that shared a UCP message", true, |counters| {
            counters.messages.coalesced
        }),
        define_counter("single_copies", "Messages received by a copy from the sender's memory", true, |counters| {
            counters.messages.single_copy
        }),
        define_counter("single_copy_writes", "Sends completed by a copy to the receiver's memory", true, |counters| {
            counters.messages.single_copy_writes
        }),
        define_counter("thread_wakeups", "Wake-ups after which the progress thread polled", true, |counters| {
            counters.progress_thread.wakeups
        }),
        define_counter("thread_transfers", "Sends and receives that the progress thread completed", true, |counters| {
            counters.progress_thread.transfers
        }),
        define_counter("thread_steps", "Steps of collectives that the progress thread ran", true, |counters| {
            counters.progress_thread.schedule_steps
        }),
        define_counter("one_sided_direct", "One-sided operations on mapped memory", true, |counters| {
            counters.one_sided.direct
        }),
        define_counter("one_sided_commands", "One-sided operations sent to their target", true, |counters| {
            counters.one_sided.commands
        }),
        define_counter("one_sided_single_copy", "One-sided operations by single copy", true, |counters| {
            counters.one_sided.single_copy
        }),
        define_counter("one_sided_rdma", "One-sided operations by RDMA", true, |counters| counters.one_sided.rdma),
        define_counter("one_sided_layouts", "Layouts sent to targets", true, |counters| {
            counters.one_sided.layouts_sent
        }),
        define_counter("packed_bytes", "Bytes of `MPI_Pack` and `MPI_Unpack`", true, |counters| counters.packed_bytes),
        define_counter("library_messages", "Messages that external libraries sent", true, |counters| {
            counters.library_messages
        }),
        define_counter("library_bytes", "Bytes that external libraries sent", true, |counters| counters.library_bytes),
    ];
}
