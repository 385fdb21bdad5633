//! The private Open MPI: conda-forge's packages, installed in the cache without a conda client.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::OpenMpi;
use crate::cache::{self, PRIVATE_OPENMPI_VERSION as VERSION, get_private_openmpi_prefix};

const LIBRARIES: [&str; 2] = ["ucx=1.22", "ucc=1.8"];
const INSTALLER: &str = "py-rattler==0.30.*";

fn from_prefix(prefix: PathBuf) -> OpenMpi {
    OpenMpi { mpirun_path: prefix.join("bin/mpirun"), prefix, version: VERSION.to_owned(), is_private: true }
}

pub fn find() -> Result<Option<OpenMpi>> {
    Ok(Some(from_prefix(get_private_openmpi_prefix()?)).filter(|openmpi| openmpi.mpirun_path.exists()))
}

/// `reason` explains to the user why the installation is needed.
pub fn find_or_install(reason: &str) -> Result<OpenMpi> {
    let (prefix, openmpi) = (get_private_openmpi_prefix()?, format!("openmpi={VERSION}"));
    install_mpi(&format!("Open MPI {VERSION}"), &prefix, &[&[openmpi.as_str()], &LIBRARIES[..]].concat(), reason)?;
    Ok(from_prefix(prefix))
}

/// Installs conda-forge's `packages`, which include an MPI, in `prefix` in the cache, unless they are already
/// installed.
pub fn install_mpi(title: &str, prefix: &Path, packages: &[&str], reason: &str) -> Result<()> {
    let is_installed = || prefix.join("bin/mpirun").exists();
    if is_installed() {
        return Ok(());
    }
    let cache = cache::ensure_directory()?;
    let _lock = lock_file(&cache.join("openmpi.lock")).context("cannot lock the cache")?;
    if !is_installed() {
        eprintln!("tandem: {reason}.\nInstalling {title} from conda-forge in {}", prefix.display());
        let work_directory = cache.join("openmpi.partial");
        let result = install(&work_directory, prefix, packages);
        remove_directory(&work_directory)?;
        result.with_context(|| format!("cannot install a private {title}"))?;
        eprintln!("Installed. Build your own programs with {}", prefix.join("bin/mpicc").display());
    }
    Ok(())
}

fn lock_file(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            eprintln!("tandem: waiting for another tandem process, which is installing Open MPI");
            file.lock()?;
        }
        result => result?,
    }
    Ok(file)
}

/// Installs under `work_directory` and then renames the result, so that `prefix` is either complete or absent.
fn install(work_directory: &Path, prefix: &Path, packages: &[&str]) -> Result<()> {
    remove_directory(work_directory)?;
    let (venv, staging_prefix) = (work_directory.join("venv"), work_directory.join("prefix"));
    let python = || Command::new(venv.join("bin/python"));
    run_step(
        "[1/3] Creating a Python environment",
        "this needs python3, 3.10 or later, with its venv module (python3-venv on Debian)",
        Command::new("python3").args(["-I", "-m", "venv"]).arg(&venv),
    )?;
    run_step(
        "[2/3] Fetching the installer from PyPI",
        "this needs Python 3.10 or later and network access to PyPI",
        python().args(["-I", "-m", "pip", "install", "--quiet", "--no-cache-dir", "--only-binary=:all:", INSTALLER]),
    )?;
    run_step(
        &format!("[3/3] Fetching {}", packages.join(", ")),
        "this needs network access to conda-forge and 1 GB of disk",
        python()
            .args(["-I", "-c", include_str!("install.py")])
            .args([&work_directory.join("downloads"), &staging_prefix, prefix])
            .args(packages),
    )?;
    remove_directory(prefix)?;
    Ok(fs::rename(staging_prefix, prefix)?)
}

fn run_step(title: &str, requirement: &str, command: &mut Command) -> Result<()> {
    eprintln!("{title}");
    // SAFETY: umask is async-signal-safe and cannot fail.
    unsafe {
        command.pre_exec(|| {
            libc::umask(0o022);
            Ok(())
        })
    };
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status().with_context(|| requirement.to_owned())?;
    ensure!(status.success(), "{requirement}");
    Ok(())
}

fn remove_directory(directory: &Path) -> Result<()> {
    if directory.exists() {
        fs::remove_dir_all(directory).with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    Ok(())
}
