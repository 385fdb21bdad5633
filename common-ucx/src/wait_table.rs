//! A table in which the ranks of a node publish their long waits, so that those in the same state share a line.
//!
//! The first rank that prints a line does so for all that have published it. No rank waits for another to act, since
//! the launcher may kill them all as soon as one has exited.

use std::ffi::CStr;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use memmap2::{MmapMut, MmapRaw};
use rustc_hash::FxBuildHasher;
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate};

use crate::RankList;

pub(crate) const MAX_LINE_COUNT: usize = 5;
/// Bounds what [`Notice::print`] adds to the text of a line.
const MAX_ADDED_BYTES: usize = 1024;
/// One signal reaches all ranks of a node within this time.
const SIGNAL_INTERVAL: Duration = Duration::from_secs(3);
const NO_PEER: u32 = u32::MAX;

/// The file that the ranks of a node share, and this rank's entry in it.
pub struct WaitTableLocation {
    pub path: PathBuf,
    pub local_rank: usize,
    pub node_rank_count: usize,
}

/// The state of `Channel::record_polled_wait` for one wait.
#[derive(Default)]
pub struct PolledWait {
    pub(crate) start: Option<Instant>,
    pub(crate) recorded_period: Option<u64>,
}

/// One line of a rank's state.
#[derive(Clone)]
pub(crate) struct Line {
    /// How long the rank has waited, if the line describes a wait.
    pub duration: Option<Duration>,
    /// Ranks with equal texts share the line.
    pub text: String,
    /// The rank that a collective waits for. A shared line names those that are not in the same state themselves.
    pub peer: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) enum Trigger {
    Warning,
    Signal,
}

/// A published [`Line`]. The times are those of [`read_clock`].
#[repr(C)]
struct Slot {
    text_hash: AtomicU64,
    rank: AtomicU32,
    peer: AtomicU32,
    start: AtomicU64,
    expiry: AtomicU64,
    /// When it was last printed for each [`Trigger`], or zero.
    print_times: [AtomicU64; 2],
}

/// Nanoseconds on a clock that the processes of a node share.
fn read_clock() -> u64 {
    // With its `time` feature, rustix reads the vDSO, which valgrind has unmapped.
    let mut time = libc::timespec::default();
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub(crate) struct WaitTable {
    memory: MmapRaw,
    /// Locked while a rank selects its lines. `None` if the table is private.
    file: Option<File>,
    local_rank: usize,
}

impl WaitTable {
    const BYTES_PER_RANK: usize = MAX_LINE_COUNT * size_of::<Slot>();

    pub fn open(&WaitTableLocation { ref path, local_rank, node_rank_count }: &WaitTableLocation) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
        // On a full disk, a store to a sparse file would raise SIGBUS.
        let len = node_rank_count.max(local_rank + 1) * Self::BYTES_PER_RANK;
        fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
        Ok(Self { memory: MmapRaw::map_raw(&file)?, file: Some(file), local_rank })
    }

    pub fn create_private() -> Self {
        let memory = MmapMut::map_anon(Self::BYTES_PER_RANK).expect("one page can be mapped").into();
        Self { memory, file: None, local_rank: 0 }
    }

    fn slots(&self) -> &[Slot] {
        // SAFETY: the mapping is aligned to a page, any bytes are a valid slot, and all accesses are atomic.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / size_of::<Slot>()) }
    }

    /// Replaces the lines of `rank`, which are valid for `lifetime`.
    pub fn publish(self: &Arc<Self>, rank: u32, lines: Vec<Line>, lifetime: Duration) -> Notice {
        let now = read_clock();
        for (index, slot) in self.slots()[self.local_rank * MAX_LINE_COUNT..][..MAX_LINE_COUNT].iter().enumerate() {
            let Some(line) = lines.get(index) else {
                slot.expiry.store(0, Relaxed);
                continue;
            };
            slot.text_hash.store(FxBuildHasher.hash_one(&line.text), Relaxed);
            slot.rank.store(rank, Relaxed);
            slot.peer.store(line.peer.unwrap_or(NO_PEER), Relaxed);
            slot.start.store(now.saturating_sub(line.duration.unwrap_or_default().as_nanos() as u64), Relaxed);
            slot.expiry.store(now + lifetime.as_nanos() as u64, Release);
        }
        let output = Vec::with_capacity(lines.iter().map(|line| line.text.len() + MAX_ADDED_BYTES).sum());
        let [ranks, peers, all_ranks] = [(); _].map(|()| Vec::with_capacity(self.slots().len()));
        Notice { table: self.clone(), lines, output, ranks, peers, all_ranks }
    }
}

/// A rank's published lines, with the memory that formatting them needs.
pub(crate) struct Notice {
    table: Arc<WaitTable>,
    lines: Vec<Line>,
    output: Vec<u8>,
    ranks: Vec<u32>,
    peers: Vec<u32>,
    all_ranks: Vec<u32>,
}

fn sort_distinct(ranks: &mut Vec<u32>) -> RankList<'_> {
    ranks.sort_unstable();
    ranks.dedup();
    RankList(ranks)
}

impl Notice {
    /// Appends the lines that no other rank has printed for `trigger` to `path`, or to standard error if that cannot be
    /// opened. It is async-signal-safe.
    pub fn print(&mut self, trigger: Trigger, path: Option<&CStr>) {
        if let text @ [_, ..] = self.format(trigger) {
            let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
            let file = path.and_then(|path| rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR).ok());
            _ = rustix::io::write(file.as_ref().map_or(rustix::stdio::stderr(), AsFd::as_fd), text);
        }
    }

    fn format(&mut self, trigger: Trigger) -> &[u8] {
        let Self { table, lines, output, ranks, peers, all_ranks } = self;
        output.clear();
        all_ranks.clear();
        // Without the lock, a line may be split between two ranks.
        _ = table.file.as_ref().map(File::lock);
        let now = read_clock();
        let is_unprinted = |slot: &Slot| match (slot.print_times[trigger as usize].load(Relaxed), trigger) {
            (time, Trigger::Signal) => now.saturating_sub(time) > SIGNAL_INTERVAL.as_nanos() as u64,
            (time, Trigger::Warning) => time == 0,
        };
        for line in &*lines {
            let (text_hash, mut latest_start) = (FxBuildHasher.hash_one(&line.text), 0);
            ranks.clear();
            peers.clear();
            for slot in table.slots() {
                if now < slot.expiry.load(Acquire) && slot.text_hash.load(Relaxed) == text_hash && is_unprinted(slot) {
                    slot.print_times[trigger as usize].store(now, Relaxed);
                    latest_start = latest_start.max(slot.start.load(Relaxed));
                    ranks.push(slot.rank.load(Relaxed));
                    peers.extend(Some(slot.peer.load(Relaxed)).filter(|&peer| peer != NO_PEER));
                }
            }
            let subject = sort_distinct(ranks);
            if subject.0.is_empty() {
                continue;
            }
            all_ranks.extend(subject.0);
            _ = write!(output, "tandem: {subject} {} ", subject.select_verb("has", "have"));
            if line.duration.is_some() {
                let duration = Duration::from_nanos(now.saturating_sub(latest_start));
                _ = write!(output, "waited {} seconds ", (duration + Duration::from_millis(500)).as_secs());
            }
            let has_peers = !peers.is_empty();
            peers.retain(|peer| subject.0.binary_search(peer).is_err());
            _ = match sort_distinct(peers) {
                RankList([]) => writeln!(output, "{}{}", line.text, if has_peers { " for each other" } else { "" }),
                peers => writeln!(output, "{} for {peers}", line.text),
            };
        }
        _ = table.file.as_ref().map(File::unlock);
        if let (Trigger::Warning, subject @ RankList([_, ..])) = (trigger, sort_distinct(all_ranks)) {
            _ = writeln!(output, "tandem: {subject} {} still waiting (wait_warning)", subject.select_verb("is", "are"));
        }
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_lines_are_printed_once_with_the_peers_that_are_in_another_state() {
        let directory = tempfile::tempdir().unwrap();
        let publish = |rank: u32, text: &str, peer, lifetime| {
            let location = WaitTableLocation {
                path: directory.path().join("waits"),
                local_rank: rank as usize,
                node_rank_count: 6,
            };
            let line = Line { duration: Some(Duration::from_secs(20 + u64::from(rank))), text: text.into(), peer };
            Arc::new(WaitTable::open(&location).unwrap()).publish(rank, vec![line], Duration::from_secs(lifetime))
        };
        let mut notices = [
            publish(0, "in a barrier", Some(1), 600),
            publish(1, "in a barrier", Some(2), 600),
            publish(2, "for tag 7", None, 600),
            publish(3, "in a barrier", Some(5), 600),
            publish(4, "in a barrier", Some(0), 0),
        ];
        // The last digit of a duration depends on the speed of the test.
        let mut format = |rank: usize, trigger| {
            let text = String::from_utf8(notices[rank].format(trigger).to_vec()).unwrap();
            text.split_once(" seconds").map(|(start, end)| format!("{}x{end}", &start[..start.len() - 1]))
        };
        let merged = "tandem: ranks 0-1, 3 have waited 2x in a barrier for ranks 2, 5\n";
        assert_eq!(format(1, Trigger::Signal).unwrap(), merged);
        assert_eq!(format(0, Trigger::Signal), None);
        assert_eq!(format(2, Trigger::Signal).unwrap(), "tandem: rank 2 has waited 2x for tag 7\n");
        let warning = format!("{merged}tandem: ranks 0-1, 3 are still waiting (wait_warning)\n");
        assert_eq!(format(3, Trigger::Warning).unwrap(), warning);
    }
}
