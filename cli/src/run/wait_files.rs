//! The files through which ranks print their waits after a signal.
//!
//! Open MPI 5's mpirun discards what ranks write once it has begun to kill them. They therefore append to a file per
//! host in the cache, and the watchdog prints those. A host that does not see the directory uses standard error.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use crate::cache;

/// Dropping it prints the remaining lines and removes the directory.
pub struct WaitFiles {
    directory: TempDir,
    printed_lengths: HashMap<PathBuf, usize>,
}

impl WaitFiles {
    pub fn create() -> Result<Self> {
        let directory = TempDir::with_prefix_in("waits-", cache::ensure_directory()?)?;
        Ok(Self { directory, printed_lengths: HashMap::new() })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn print_new_lines(&mut self) {
        for path in fs::read_dir(self.path()).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let text = fs::read(&path).unwrap_or_default();
            let printed_len = self.printed_lengths.entry(path).or_default();
            let new_text = text.get(*printed_len..).unwrap_or_default();
            *printed_len += new_text.len();
            _ = io::stderr().write_all(new_text);
        }
    }
}

impl Drop for WaitFiles {
    fn drop(&mut self) {
        self.print_new_lines();
    }
}
