//! The user's cache directory. Jobs load code from it, so it must allow execution and other users must not be able
//! to modify it.

use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder, Metadata};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};

pub const PRIVATE_OPENMPI_VERSION: &str = "5.0.11";

const HINT: &str = "set TANDEM_CACHE to a directory that only you can write to";

/// Creates the cache directory if necessary, checks it, and returns its canonical path.
pub fn ensure_directory() -> Result<PathBuf> {
    let explicit_path = get_explicit_path();
    let is_explicit = explicit_path.is_some();
    let path = explicit_path.or_else(get_default_path).with_context(|| format!("no home directory; {HINT}"))?;
    let path = (DirBuilder::new().recursive(true).mode(0o700).create(&path))
        .and_then(|()| path.canonicalize())
        .with_context(|| format!("cannot create {} ({HINT})", path.display()))?;
    check_permissions(&path, is_explicit)?;
    ensure!(
        !is_mounted_noexec(&path).with_context(|| format!("statvfs failed for {}", path.display()))?,
        "the cache directory {} is on a file system that is mounted with `noexec`, so no library can be loaded from \
         it; set TANDEM_CACHE to a directory on another file system",
        path.display()
    );
    Ok(path)
}

/// The installation prefix of the private Open MPI, UCX and UCC.
pub fn get_private_openmpi_prefix() -> Result<PathBuf> {
    Ok(ensure_directory()?.join(format!("openmpi-{PRIVATE_OPENMPI_VERSION}")))
}

/// The value of `TANDEM_CACHE`, unless it is unset or empty.
pub fn get_explicit_path() -> Option<PathBuf> {
    env::var_os("TANDEM_CACHE").filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn get_default_path() -> Option<PathBuf> {
    let xdg_cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(xdg_cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tandem"))
}

/// Whoever can write to an ancestor of `cache` can replace `cache` by renaming it. A user who names the cache
/// (`is_explicit`) trusts the owners and groups of its ancestors, as project storage requires, but not all users.
fn check_permissions(cache: &Path, is_explicit: bool) -> Result<()> {
    // SAFETY: `geteuid` has no precondition.
    let user_id = unsafe { libc::geteuid() };
    // Inside a user namespace, root's files do not have uid 0.
    let root_id = fs::metadata("/")?.uid();
    for directory in cache.ancestors() {
        let metadata = fs::metadata(directory)?;
        let (mode, is_ancestor) = (metadata.mode(), directory != cache);
        // In a sticky directory such as /tmp, other users can add entries but cannot rename this user's.
        let has_write_bit = |bit| mode & bit != 0 && !(is_ancestor && mode & libc::S_ISVTX != 0);
        let is_world_writable = has_write_bit(libc::S_IWOTH);
        let problem = if is_world_writable {
            "is world-writable".to_owned()
        } else if is_ancestor && is_explicit {
            continue;
        } else if ![user_id, root_id, 0].contains(&metadata.uid()) {
            format!("is owned by uid {}", metadata.uid())
        } else if has_write_bit(libc::S_IWGRP) && !has_user_private_group(&metadata) {
            "is group-writable".to_owned()
        } else {
            continue;
        };
        let (directory, cache) = (directory.display(), cache.display());
        let hint = if is_ancestor && !is_world_writable {
            format!("if you trust the owner and group of that directory, set TANDEM_CACHE={cache}")
        } else {
            HINT.to_owned()
        };
        bail!("{directory} {problem}, so another user could replace the code in tandem's cache, {cache}; {hint}");
    }
    Ok(())
}

/// Whether the file's group is its owner's user private group, which many systems combine with a umask of 002.
fn has_user_private_group(metadata: &Metadata) -> bool {
    static LOOKUP_LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOOKUP_LOCK.lock();
    // SAFETY: each record is null or valid until the next lookup, which the lock prevents.
    unsafe {
        let (Some(owner), Some(group)) =
            (libc::getpwuid(metadata.uid()).as_ref(), libc::getgrgid(metadata.gid()).as_ref())
        else {
            return false;
        };
        CStr::from_ptr(owner.pw_name) == CStr::from_ptr(group.gr_name) && (*group.gr_mem).is_null()
    }
}

fn is_mounted_noexec(path: &Path) -> io::Result<bool> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let mut status = MaybeUninit::uninit();
    // SAFETY: `path` is NUL-terminated and `status` is writable.
    if unsafe { libc::statvfs(path.as_ptr(), status.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `statvfs` succeeded, so it initialized `status`.
    Ok(unsafe { status.assume_init() }.f_flag & libc::ST_NOEXEC != 0)
}
