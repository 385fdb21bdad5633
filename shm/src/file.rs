//! Memory files that only processes of the same user on the same node can map.
//!
//! A file is a memfd, which peers open through `/proc`. It has no name to leave behind, does not count against the
//! size of `/dev/shm`, and is independent of UCX's pools, whose memory a NIC must be able to pin.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

pub use memmap2::MmapRaw as Mapping;
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, fchmod, memfd_create};
use serde::{Deserialize, Serialize};

/// What a peer needs to map a file, for as long as its creator keeps it open.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[repr(C)]
pub struct FileKey {
    pub(crate) process_id: u32,
    pub(crate) descriptor: i32,
    /// The device and inode numbers. After the creator has exited, `process_id` may name an unrelated process.
    file_id: (u64, u64),
}

fn get_file_id(metadata: fs::Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Creates a file of `len` zero bytes, whose pages are allocated on first use.
pub fn create_file(len: usize) -> io::Result<(File, FileKey)> {
    let file = File::from(memfd_create(c"tandem", MemfdFlags::CLOEXEC)?);
    // A memfd starts with mode 0777, and the file contains the program's data.
    fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    file.set_len(len as u64)?;
    let file_id = get_file_id(file.metadata()?);
    let key = FileKey { process_id: std::process::id(), descriptor: file.as_raw_fd(), file_id };
    Ok((file, key))
}

/// With its pages allocated in advance, a lack of memory is an error and not a signal.
pub(crate) fn allocate(file: &File, range: Range<usize>) -> io::Result<()> {
    if !range.is_empty() {
        rustix::io::retry_on_intr(|| fallocate(file, FallocateFlags::empty(), range.start as u64, range.len() as u64))?;
    }
    Ok(())
}

/// Maps `len` zero bytes that no other process can access.
pub fn map_private(len: usize) -> io::Result<Mapping> {
    Ok(memmap2::MmapMut::map_anon(len)?.into())
}

impl FileKey {
    pub fn map(&self) -> io::Result<Mapping> {
        self.map_and_allocate(0..0)
    }

    /// Maps the file, and allocates the pages of `range` on this process's NUMA node.
    pub fn map_and_allocate(&self, range: Range<usize>) -> io::Result<Mapping> {
        let path = format!("/proc/{}/fd/{}", self.process_id, self.descriptor);
        // The file is identified first, since opening an unrelated one, such as a device, may have side effects.
        let mapping = match fs::metadata(&path).map(get_file_id) {
            Ok(id) if id == self.file_id => File::options().read(true).write(true).open(&path).and_then(|file| {
                allocate(&file, range)?;
                Mapping::map_raw(&file)
            }),
            result => result.and(Err(io::Error::other("it is not the peer's segment"))),
        };
        mapping.map_err(|cause| io::Error::new(cause.kind(), format!("cannot map {path}: {cause}")))
    }
}
