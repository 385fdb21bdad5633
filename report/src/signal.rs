//! Merges the records of a job that a signal ends, through files, since its ranks can no longer communicate.
//!
//! Each rank writes its record to a directory of its node, and the first one merges them. In a job on several nodes, it
//! repeats that with the node's record in a directory beside the output. Both steps end at a deadline, with the records
//! that have arrived, because the launcher soon sends SIGKILL.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tandem_common_ucx::{Options, SignalThread};

use crate::job::Job;
use crate::message::print_message;
use crate::profile::Merge;
use crate::record::Record;

/// The deadlines of a node and of the job in each round. Open MPI 5's `mpirun` sends SIGKILL 250 ms after SIGTERM, and
/// other launchers after a second or more.
const ROUNDS: [(Duration, Duration); 2] = [
    (Duration::from_millis(100), Duration::from_millis(150)),
    (Duration::from_millis(500), Duration::from_millis(650)),
];
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Starts a thread that writes the report and the profile if SIGTERM or SIGINT arrives, if the settings ask for one.
/// `node_directory` is shared by the ranks of this node, and removed after the job. `get_job` is called only while the
/// result exists.
pub fn start_signal_thread(
    get_job: fn() -> Job<'static>,
    node_directory: Option<PathBuf>,
) -> io::Result<Option<SignalThread>> {
    let job = get_job();
    let settings = job.common_module.settings();
    if job.spawned || settings.report.is_none() && settings.profile.is_none() {
        return Ok(None);
    }
    let write = move |record| {
        let job = get_job();
        if let Err(cause) = merge_and_output(record, job.rank, job.common_module.options(), node_directory.as_deref()) {
            print_message(format_args!("rank {}: cannot record its state after the signal: {cause}", job.rank));
        }
    };
    SignalThread::start(move |signal| Record::read(&get_job(), Some(signal)), write).map(Some)
}

fn merge_and_output(record: Record, rank: u32, options: &Options, node_directory: Option<&Path>) -> io::Result<()> {
    let (start, entry) = (Instant::now(), Entry { name: rank.to_string(), rank_count: 1 });
    let Some(parent) = node_directory else { return merge_job(&entry, record, options, true, start + ROUNDS[1].1) };
    let directory = parent.join(format!("tandem-records.{}.{}", options.name.job(), options.host));
    fs::create_dir_all(&directory)?;
    // Until it is released, the other ranks of the node do not exit, which would make the launcher kill this one.
    let Some(_lock) = entry.submit(&directory, &record)? else { return Ok(()) };
    let entry = Entry { name: options.host.clone(), rank_count: options.node_rank_count };
    for (node_timeout, job_timeout) in ROUNDS {
        let (record, is_complete) = merge_entries(&directory, entry.rank_count, start + node_timeout)?;
        // A late rank merges the node's records again.
        let is_first_entry = File::create_new(directory.join("merged")).is_ok();
        merge_job(&entry, record, options, is_first_entry, start + job_timeout)?;
        if is_complete && entry.rank_count == options.job_rank_count {
            break;
        }
    }
    Ok(())
}

/// Produces the output from the `record` of `entry`, and from those that other nodes submit before `deadline`.
fn merge_job(
    entry: &Entry,
    record: Record,
    options: &Options,
    is_first_entry: bool,
    deadline: Instant,
) -> io::Result<()> {
    let Options { name, settings, job_rank_count, .. } = options;
    let path = settings.report.as_ref().or(settings.profile.as_ref());
    let Some(path) = path.filter(|_| entry.rank_count < *job_rank_count) else {
        record.output(settings, true);
        return Ok(());
    };
    let directory = path.with_added_extension(format!("{}.records", name.job()));
    if is_first_entry {
        fs::create_dir_all(&directory)?;
    }
    let lock = match entry.submit(&directory, &record) {
        // The output has the records of all nodes already.
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        result => result?,
    };
    if lock.is_some() {
        let (record, is_complete) = merge_entries(&directory, *job_rank_count, deadline)?;
        record.output(settings, true);
        // On NFS, this fails while the lock is open.
        is_complete.then(|| fs::remove_dir_all(directory));
    }
    Ok(())
}

/// The file of one rank's or one node's record.
struct Entry {
    name: String,
    rank_count: usize,
}

impl Entry {
    /// Writes the file, and returns the directory's lock. If another rank has that, waits until it has finished and
    /// returns `None`.
    fn submit(&self, directory: &Path, record: &Record) -> io::Result<Option<File>> {
        let lock = File::options().read(true).append(true).create(true).open(directory.join("lock"))?;
        let temporary = directory.join(format!("{}.partial", self.name));
        fs::write(&temporary, record.encode())?;
        fs::rename(&temporary, temporary.with_extension(self.rank_count.to_string()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => lock.lock_shared().map(|()| None),
            // On a file system without locks, every writer merges.
            _ => Ok(Some(lock)),
        }
    }
}

/// Returns the merged records of `directory`, and whether they were those of `expected_rank_count` ranks by `deadline`.
fn merge_entries(directory: &Path, expected_rank_count: usize, deadline: Instant) -> io::Result<(Record, bool)> {
    let (mut record, mut merged_paths, mut rank_count) = (Record::default(), std::collections::HashSet::new(), 0);
    loop {
        let is_last_round = Instant::now() >= deadline;
        for path in fs::read_dir(directory)?.flatten().map(|entry| entry.path()) {
            if let Some(count) = path.extension().and_then(|text| text.to_str()?.parse::<usize>().ok())
                && merged_paths.insert(path.clone())
            {
                record.merge_from(serde_json::from_slice(&fs::read(path)?)?);
                rank_count += count;
            }
        }
        if is_last_round || rank_count >= expected_rank_count {
            return Ok((record, rank_count >= expected_rank_count));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
