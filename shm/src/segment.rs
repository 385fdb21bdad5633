//! The file that contains a rank's queues and fragments, and what its peers need to access it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::activity::LocalActivity;
use crate::file::{FileKey, Mapping, allocate, create_file};
use crate::layout::Layout;
use crate::local::{Config, LocalSegment};
use crate::single_copy::RemoteMemory;

/// What a peer needs to map a segment and to read its owner's memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SegmentKey {
    file: FileKey,
    /// The owner of `/proc/self/fd`, and the user and PID namespaces. If they differ, access may work in one direction only.
    credentials: (u32, [u64; 2]),
    /// A random number, and its address in the owner.
    cookie: (u128, u64),
}

pub struct Segment {
    pub local: LocalSegment,
    pub key: SegmentKey,
    mapping: Arc<Mapping>,
    _cookie: Box<u128>,
    file: Arc<File>,
    /// Closed while a peer's segment is opened, so that this works when the program has used every other descriptor.
    spare_descriptor: Option<File>,
}

impl Segment {
    pub fn create(config: Config) -> io::Result<Self> {
        let (len, initial_len) = config.get_segment_sizes();
        let (file, file_key) = create_file(len).map(|(file, key)| (Arc::new(file), key))?;
        allocate(&file, 0..initial_len)?;
        let mut cookie = [0; 16];
        rustix::rand::getrandom(&mut cookie, rustix::rand::GetRandomFlags::empty())?;
        let cookie = Box::new(u128::from_ne_bytes(cookie));
        let namespaces =
            ["user", "pid"].map(|kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |it| it.ino()));
        let key = SegmentKey {
            file: file_key,
            credentials: (fs::metadata("/proc/self/fd")?.uid(), namespaces),
            cookie: (*cookie, (&raw const *cookie).expose_provenance() as u64),
        };
        let (mapping, shared_file) = (Arc::new(Mapping::map_raw(&*file)?), file.clone());
        // SAFETY: a new memfd is zeroed, and the mapping is dropped after `local`.
        let local = unsafe {
            LocalSegment::new(mapping.as_mut_ptr(), config, move |range| allocate(&shared_file, range).is_ok())
        };
        Ok(Self { local, key, mapping, _cookie: cookie, spare_descriptor: Some(file.try_clone()?), file })
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    pub fn activity(&self) -> LocalActivity {
        // SAFETY: the segment starts with a `Layout`.
        unsafe { LocalActivity::in_mapping(self.mapping.clone(), std::mem::offset_of!(Layout, activity)) }
    }

    pub fn map_peer(&mut self, key: &SegmentKey) -> io::Result<Mapping> {
        if key.credentials != self.key.credentials {
            return Err(io::Error::other("cannot map the segment of a peer that has other credentials"));
        }
        self.spare_descriptor = None;
        let mapping = key.file.map();
        self.spare_descriptor = self.file.try_clone().ok();
        mapping
    }
}

impl SegmentKey {
    /// Fails if Yama or a container forbids access to the owner's memory.
    pub fn open_memory(&self) -> io::Result<RemoteMemory> {
        RemoteMemory::verify(self.file.process_id, self.cookie.1, self.cookie.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_of_another_file_or_process_is_rejected() {
        let config = Config::default();
        let [mut segment, other] = [(); 2].map(|()| Segment::create(config).unwrap());
        let key = segment.key;
        assert!(segment.map_peer(&key).is_ok() && key.open_memory().is_ok());
        let mut other_file = key;
        other_file.file.descriptor = other.key.file.descriptor;
        let error = segment.map_peer(&other_file).unwrap_err();
        assert!(error.to_string().ends_with("it is not the peer's segment"), "{error}");
        let error = SegmentKey { cookie: (other.key.cookie.0, key.cookie.1), ..key }.open_memory().err().unwrap();
        assert!(error.to_string().ends_with("is not the peer"), "{error}");
    }
}
