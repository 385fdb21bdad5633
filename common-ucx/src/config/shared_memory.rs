//! Avoids a full `/dev/shm` or denied System V segments.

use std::mem::MaybeUninit;
use std::{env, ptr};

/// The maximum `/dev/shm` use of one rank: UCX's receive buffers, of up to 4 MiB for each of two workers.
const BYTES_PER_RANK: u64 = 8 << 20;

/// The UCX parameters that this host needs, if any.
pub(super) fn list_workarounds(node_rank_count: usize) -> impl Iterator<Item = (&'static str, String)> {
    // Linux does not pin a shared mapping of a disk file, so UCP's registered pools must not follow POSIX_DIR there.
    let directory = (!has_dev_shm_capacity(node_rank_count)).then(|| {
        [("POSIX_DIR", env::temp_dir().display().to_string()), ("ALLOC_PRIO", "md:sysv,thp,mmap,heap".into())]
    });
    let transports = (!is_system_v_allowed()).then(|| ("TLS", "^sysv".to_owned()));
    directory.into_iter().flatten().chain(transports)
}

/// UCX 1.22 crashes if `/dev/shm` fills while it opens a worker. Ranks that start later may find less free space and
/// keep their segments elsewhere; peers still attach those through `/proc`.
fn has_dev_shm_capacity(node_rank_count: usize) -> bool {
    let mut statistics = MaybeUninit::uninit();
    // SAFETY: `statvfs` fills the structure if it succeeds.
    let statistics = unsafe {
        (libc::statvfs(c"/dev/shm".as_ptr(), statistics.as_mut_ptr()) == 0).then(|| statistics.assume_init())
    };
    statistics.is_some_and(|shm| {
        // A tmpfs with no limit reports no blocks.
        let fits = shm.f_blocks == 0 || shm.f_bavail * shm.f_frsize >= BYTES_PER_RANK * node_rank_count as u64;
        fits && shm.f_flag & libc::ST_RDONLY == 0
    })
}

fn is_system_v_allowed() -> bool {
    // SAFETY: the segment is private to this call, and is removed without having been attached.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, 1, 0o600);
        segment >= 0 && libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut()) == 0
    }
}
