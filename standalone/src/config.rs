//! The parameters with which a rank joins a job.

use std::path::PathBuf;
use std::{env, iter};

use tandem_common_ucx::library::{self, UCP};

use crate::{Error, Result, Settings};

/// The parameters of `World::join`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub rank: u32,
    /// The number of ranks in the job.
    pub ranks: u32,
    /// Ranks with the same host name communicate through shared memory. The default is the system's host name.
    pub host: Option<String>,
    /// The directory of `libucp.so.0` and `libucc.so.1`, used unless the process has already loaded them. The default
    /// is the dynamic loader's search path, then the prefix of a `ucx_info` on `PATH`, then the private installation of
    /// `tandem demo`.
    pub library_folder: Option<PathBuf>,
    pub settings: Settings,
}

impl Config {
    pub fn new(rank: u32, ranks: u32) -> Self {
        Self { rank, ranks, host: None, library_folder: None, settings: Settings::default() }
    }

    /// Sets a setting by name. Values of `ucx` and `ucc` accumulate, as those of `--ucx` and `--ucc` do.
    ///
    /// ```
    /// # use tandem_standalone::Config;
    /// let mut config = Config::new(0, 1);
    /// config.set("ucx", "TCP_TX_SEG_SIZE=32k")?.set("ucx", "RNDV_THRESH=64k")?;
    /// assert_eq!(config.settings.ucx.len(), 2);
    /// # Ok::<(), tandem_standalone::Error>(())
    /// ```
    pub fn set(&mut self, name: &str, value: &str) -> Result<&mut Self> {
        let (name, mut updated) = (name.trim().to_lowercase(), self.settings.clone());
        updated.set(&name, value)?;
        match name.as_str() {
            "ucx" => self.settings.ucx.extend(updated.ucx),
            "ucc" => self.settings.ucc.extend(updated.ucc),
            _ => self.settings = updated,
        }
        Ok(self)
    }

    /// Returns the directory from which to load UCX and UCC, or `None` if the dynamic loader finds UCX.
    pub(crate) fn find_libraries(&self) -> Result<Option<PathBuf>> {
        if let Some(directory) = &self.library_folder {
            let missing = || {
                Error::Argument(format!("`library_folder` is {}; expected a directory with {UCP}", directory.display()))
            };
            return directory.join(UCP).exists().then(|| Some(directory.clone())).ok_or_else(missing);
        }
        let Err(cause) = library::open(UCP, None) else { return Ok(None) };
        let path = env::var_os("PATH").unwrap_or_default();
        let bin_directories = env::split_paths(&path).filter(|bin| bin.is_absolute() && bin.join("ucx_info").exists());
        let prefixes = bin_directories
            .map(|bin| bin.join(".."))
            .chain(iter::once_with(tandem_cache::get_private_openmpi_prefix).flatten());
        let found = prefixes.map(|prefix| prefix.join("lib")).find(|directory| directory.join(UCP).exists());
        let hint = "set `library_folder`, add UCX's `ucx_info` to PATH, or run `tandem demo` to install UCX";
        Ok(Some(found.ok_or_else(|| tandem_common_ucx::Error::Unsupported(format!("{cause}; {hint}")))?))
    }
}
