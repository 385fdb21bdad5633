//! The table of settings, used for MCA registration, validation, `tandem info` and the manual.

mod value;

use std::path::PathBuf;

use tandem_gpu::Stream;

use crate::{Error, Result, hooks};
pub(crate) use value::Value;
pub use value::{Bytes, Names};

pub struct Setting {
    pub name: &'static str,
    /// A description of the valid values.
    pub kind: &'static str,
    pub default: &'static str,
    pub help: &'static str,
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:literal;)*) => {
        pub const TABLE: &[Setting] = &[$(Setting {
            name: stringify!($name),
            kind: <$type>::KIND,
            default: $default,
            help: concat!($($help),+).trim_ascii(),
        }),*];

        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $help])+ pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: Value::parse($default).expect("a default is valid"),)* }
            }
        }

        impl Settings {
            /// The collective thresholds that differ from their defaults, as `NAME=VALUE`.
            fn list_changed_collective_thresholds(&self) -> Vec<String> {
                let (defaults, mut changed) = (Self::default(), Vec::new());
                $(if stringify!($name).starts_with("coll_") && self.$name != defaults.$name {
                    changed.push(format!("{}={:?}", stringify!($name), self.$name));
                })*
                changed
            }

            fn assign(&mut self, name: &str, text: &str) -> Result<(), String> {
                match name {
                    $(stringify!($name) => self.$name = Value::parse(text)?,)*
                    _ => unreachable!("the name is in the table"),
                }
                Ok(())
            }
        }
    };
}

settings! {
    /// Whether Open MPI runs the job on its stock components, even where tandem is the chosen PML.
    disable: bool = "0";
    /// The UCX transports to use, as in `UCX_TLS`, such as `rc,sm,self` or `^tcp`.
    transports: Names = "";
    /// The network interfaces to use, such as `ib0`, each with its RDMA device.
    interface: Vec<String> = "";
    /// UCP and transport parameters, such as `TCP_TX_SEG_SIZE=32k`.
    ucx: Vec<(String, String)> = "";
    /// UCC parameters, such as `TL_UCP_ALLREDUCE_KN_RADIX=4`.
    ucc: Vec<(String, String)> = "";
    /// Forces collective algorithms, as in `allreduce=ring,bcast=tree`.
    algorithms: String = "";
    /// The seconds after which an unresponsive TCP peer is unreachable. 0 uses the kernel's timeout.
    link_timeout: u8 = "60";
    /// The seconds after which a rank prints, once, what it is waiting for. 0 disables that.
    wait_warning: u32 = "600";
    /// The directory in which ranks append their waits to a file per host after a signal, instead of printing them.
    wait_directory: Option<PathBuf> = "";
    /// Whether a thread completes transfers and collectives that a peer needs while this rank is outside MPI.
    progress_thread: bool = "1";
    /// The file to which rank 0 writes every rank's counters, as JSON, when the job ends.
    report: Option<PathBuf> = "";
    /// The file to which rank 0 writes a profile of the job's MPI calls, as HTML. `report` then has the same data.
    profile: Option<PathBuf> = "";
    /// Whether rank 0 prints the job's counters when it ends.
    stats: bool = "0";
    /// Whether each rank gets a CUDA context before UCX starts.
    cuda: bool = "0";
    /// The stream whose earlier work an operation on a GPU buffer waits for. With `ready` it waits for none.
    stream: Stream = "ready";
    /// The hooks into other libraries to use even on untested versions, or after `^` to turn off.
    hooks: hooks::Overrides = "";
    /// The priority of tandem in automatic PML selection. Stock `pml/ucx` has 51.
    priority: u8 = "52";
    /// Automatic selection requires one of these UCX transports on a device with one of `volunteer_drivers`.
    volunteer_transports: Names = "rc_verbs,ud_verbs,rc_mlx5,dc_mlx5,ud_mlx5";
    /// The kernel drivers of the devices on which tandem is selected automatically.
    volunteer_drivers: Names = "mlx*";
    /// The memory for unexpected messages above which their payloads stay at the sender.
    unexpected_limit: Bytes = "16m";
    /// The milliseconds of waiting, with no message consumed from a blocked sender, after which it may exceed that limit.
    unexpected_timeout: u32 = "10";
    /// The largest blocking on-node send that completes before its receive is posted. Above 128 KiB, that needs space in shared memory.
    eager_limit: Bytes = "384k";
    /// The bytes of a nonblocking on-node send that are sent in advance, if there is space for them.
    nonblocking_eager_limit: Bytes = "704k";
    /// The size of the first fragments of an on-node message.
    min_fragment: Bytes = "8k";
    /// Whether a rank may copy directly from and to an on-node peer's memory.
    single_copy: bool = "1";
    /// The smallest message for which single copy is used.
    single_copy_threshold: Bytes = "16k";
    /// The bytes of one single copy, after which a rank checks whether its peer has entered a wait.
    single_copy_chunk: Bytes = "256k";
    /// The percentage of the measured cost of fragments that is compared with a single copy's. More favours single copy.
    fragment_cost_weight: u32 = "100";
    /// The number of on-node peers to which a rank opens a fastbox.
    fastboxes: u8 = "32";
    /// The number of recent messages to an on-node peer after which it gets a fastbox.
    fastbox_threshold: u32 = "16";
    /// The nanoseconds within which a line from a core with a shared cache arrives. 0 derives it from the DRAM latency.
    shared_cache_latency: u32 = "0";
    /// The number of times that a small receive polls only its source, before it drives all progress.
    spin_count: u32 = "256";
    /// The microseconds for which a rank waits for an on-node peer that is not polling, before it wakes that peer's thread.
    progress_delay: u32 = "20";
    /// The microseconds between two polls of the network by the progress thread, while requests on it are recent.
    progress_interval: u32 = "500";
    /// The largest message that is sent eagerly over RDMA, unless UCX's `RNDV_THRESH` is set.
    rdma_eager_limit: Bytes = "32k";
    /// The same for a job without RDMA.
    tcp_eager_limit: Bytes = "256k";
    /// The largest nonblocking send that is eager without RDMA, up to the sender's share of `unexpected_limit`.
    tcp_nonblocking_eager_limit: Bytes = "2m";
    /// The largest blocking send that UCX is asked to complete immediately, by copying it instead of registering it.
    immediate_send_limit: Bytes = "32k";
    /// The largest TCP message that is copied behind its header, which costs less than passing the kernel four parts.
    tcp_pack_limit: Bytes = "4k";
    /// The size below which messages that are ready for one peer at the same time are sent as one, over RDMA.
    rdma_coalesce_limit: Bytes = "512";
    /// The same for a job without RDMA.
    tcp_coalesce_limit: Bytes = "16k";
    /// The largest on-node message in GPU memory that is staged in host memory and sent eagerly.
    device_eager_limit: Bytes = "128k";
    /// The size of the fragments in which an on-node message from GPU memory passes through host memory.
    device_fragment: Bytes = "512k";
    /// The same between hosts, where each fragment costs a round trip.
    device_network_fragment: Bytes = "2m";
    /// The most ranks for which a collective uses one step with all peers instead of a tree.
    coll_small_group: u32 = "8";
    /// The largest broadcast that the root of a small group sends to each rank itself.
    coll_bcast_direct_limit: Bytes = "16k";
    /// The size from which a broadcast or reduce splits its data instead of passing all of it through a tree.
    coll_split_threshold: Bytes = "64k";
    /// The bytes per rank from which a broadcast, reduce or scan uses a ring or chain.
    coll_pipeline_threshold: Bytes = "16k";
    /// The largest block of a gather or scatter that uses a tree.
    coll_gather_tree_limit: Bytes = "2k";
    /// The bytes per rank from which an allgather uses a ring.
    coll_allgather_ring_threshold: Bytes = "8k";
    /// The largest block of an alltoall that uses recursive doubling, in a group of over twice `coll_small_group` ranks.
    coll_alltoall_doubling_limit: Bytes = "128";
    /// The bytes per rank from which a reduce-scatter uses a ring.
    coll_reduce_scatter_ring_threshold: Bytes = "1k";
    /// The largest allreduce in which two ranks exchange all their data.
    coll_allreduce_pair_limit: Bytes = "64k";
    /// The largest allreduce in which the ranks of a small group exchange all their data.
    coll_allreduce_direct_limit: Bytes = "2k";
    /// The largest allreduce that uses recursive doubling, and the bytes per rank from which one may use a ring.
    coll_allreduce_doubling_limit: Bytes = "4k";
    /// The largest block of a gather, scatter or alltoall that node leaders combine with others in one message.
    coll_leaders_block_limit: Bytes = "2k";
    /// The size of the chunks in which a collective passes through node leaders, and above which more ranks of a node lead.
    coll_leaders_chunk: Bytes = "256k";
    /// The number of the blocking collective that creates a communicator's shared-memory segment. 0 creates none.
    coll_segment_call: u32 = "16";
    /// The most shared memory that a rank uses for the segments of its communicators.
    coll_segment_memory: Bytes = "8m";
    /// The largest block with one reader that goes through a segment, and the most that a rank reduces in a level of its tree.
    coll_segment_small_limit: Bytes = "16k";
    /// The bytes per rank from which a larger reduction is partitioned through a segment.
    coll_segment_partition_threshold: Bytes = "256";
    /// The largest collective that avoids UCC where UCC has the higher latency.
    coll_ucc_latency_limit: Bytes = "16k";
    /// The number of the blocking collective that creates a communicator's UCC team. 0 creates only the world's.
    coll_ucc_team_call: u32 = "16";
}

impl Settings {
    /// `None` if the limit is to be measured.
    #[inline]
    pub fn get_shared_cache_latency(&self) -> Option<std::time::Duration> {
        (self.shared_cache_latency > 0).then(|| std::time::Duration::from_nanos(self.shared_cache_latency.into()))
    }

    /// Whether the job's counters are gathered when it ends.
    pub fn has_output(&self) -> bool {
        self.stats || self.report.is_some() || self.profile.is_some()
    }

    /// Sets one setting from text, as a user would type it.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let name = find_setting(name)?.name;
        let text = text.trim();
        self.assign(name, text).map_err(|cause| Error::Setting(format!("invalid value `{text}` for `{name}`: {cause}")))
    }
}

/// Parses the text that `get_text` returns for each name in [`TABLE`].
pub fn parse_settings(get_text: impl Fn(&str) -> String) -> Result<Settings> {
    let mut settings = Settings::default();
    TABLE.iter().try_for_each(|setting| settings.set(setting.name, &get_text(setting.name)))?;
    Ok(settings)
}

/// Describes the settings that must be equal on all ranks, because a mismatch would deadlock.
pub fn describe_job_wide_settings(settings: &Settings) -> String {
    let report_article = if settings.has_output() { "a" } else { "no" };
    let thresholds =
        settings.list_changed_collective_thresholds().iter().map(|pair| format!(", {pair}")).collect::<String>();
    format!("{report_article} report or stats{thresholds}, and algorithms `{}`", settings.algorithms)
}

/// The setting with this name. The error suggests the nearest one.
pub fn find_setting(name: &str) -> Result<&'static Setting> {
    TABLE.iter().find(|setting| setting.name == name).ok_or_else(|| {
        let suggestion = suggest_name(name, TABLE.iter().map(|setting| setting.name));
        Error::Setting(format!("tandem has no setting `{name}`{suggestion}"))
    })
}

/// Returns an error message suffix that suggests the `known` name most similar to `name`.
pub fn suggest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    // Truncated, because the edit distance takes time proportional to the product of the lengths.
    let name: String = name.to_lowercase().chars().take(100).collect();
    let nearest = known.into_iter().min_by_key(|known| {
        let known = known.to_lowercase();
        // A name that only lacks its prefix counts as edit distance 1.
        let distance = strsim::osa_distance(&name, &known);
        (if known.ends_with(&format!("_{name}")) { distance.min(1) } else { distance }, distance)
    });
    nearest.map_or(String::new(), |nearest| format!("; the nearest is `{nearest}`"))
}

#[cfg(test)]
mod tests;
