//! Installs the `libtandem.so` that is embedded in the command, with its header and component links.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::cache;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libtandem.so"));
const HEADER: &[u8] = include_bytes!("../../capi/include/tandem.h");
const PKG_CONFIG: &str = concat!(
    "prefix=${pcfiledir}/../..\n",
    "libdir=${prefix}/lib\n",
    "includedir=${prefix}/include\n\n",
    "Name: tandem\n",
    "Description: A shared UCP worker, datatype convertor and collectives\n",
    concat!("Version: ", env!("CARGO_PKG_VERSION"), "\n"),
    "Cflags: -I${includedir}\n",
    "Libs: -L${libdir} -Wl,-rpath,${libdir} -ltandem\n",
);
const LIBRARY_PATH: &str = "lib/libtandem.so";
const COMPONENT_DIRECTORY: &str = "lib/openmpi";

/// `tandem install`.
pub fn install(prefix: &Path) -> Result<()> {
    let prefix = std::path::absolute(prefix).context("invalid --prefix")?;
    write_library(&prefix)?;
    link_components(&prefix)?;
    create_entry(&prefix.join("include/tandem.h"), |path| write_atomically(path, HEADER, 0o644))?;
    create_entry(&prefix.join("lib/pkgconfig/tandem.pc"), |path| write_atomically(path, PKG_CONFIG.as_bytes(), 0o644))?;
    println!(
        "Installed tandem in {}. Unless that is Open MPI's prefix, mpirun needs\n  \
         OMPI_MCA_opal_mca_base_component_path={}:SYSTEM_DEFAULT",
        prefix.display(),
        prefix.join(COMPONENT_DIRECTORY).display()
    );
    Ok(())
}

/// Unpacks the library into the cache, and returns the directory of the components.
pub fn unpack() -> Result<PathBuf> {
    // The name contains a hash of the library, so upgrading the command does not replace a running job's library.
    let prefix = cache::ensure_directory()?.join(concat!("library-", env!("TANDEM_LIBRARY_HASH")));
    // Comparing the content would add 10 ms to every job.
    if !fs::metadata(prefix.join(LIBRARY_PATH)).is_ok_and(|existing| existing.len() == LIBRARY.len() as u64) {
        write_library(&prefix)?;
    }
    link_components(&prefix)?;
    Ok(prefix.join(COMPONENT_DIRECTORY))
}

fn write_library(prefix: &Path) -> Result<()> {
    create_entry(&prefix.join(LIBRARY_PATH), |path| write_atomically(path, LIBRARY, 0o755))
}

fn link_components(prefix: &Path) -> Result<()> {
    // Symbolic links, because two copies of the library would each create a worker.
    for component in ["mca_pml_tandem.so", "mca_coll_tandem.so", "mca_osc_tandem.so", "mca_part_tandem.so"] {
        create_entry(&prefix.join(COMPONENT_DIRECTORY).join(component), |path| {
            create_symlink(path, Path::new("../libtandem.so"))
        })?;
    }
    Ok(())
}

/// Creates the parent directories of `path`, and then calls `create(path)`.
fn create_entry(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o755).create(get_parent(path));
    created.and_then(|()| create(path)).with_context(|| format!("cannot write {}", path.display()))
}

fn get_parent(path: &Path) -> &Path {
    path.parent().expect("the path ends in a file name")
}

/// Never exposes a partial file, and never replaces one that already has `content`: a rank that opened one component
/// before the replacement and the other after it would load the library twice.
fn write_atomically(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let existing = fs::read(path).ok();
    if existing.as_deref() == Some(content) {
        return Ok(());
    }
    let mut file = NamedTempFile::new_in(get_parent(path))?;
    // Linux sizes page-cache folios by the writes that create them, and maps a whole folio into each rank that touches
    // it. Small writes keep resident memory low.
    content.chunks(16 << 10).try_for_each(|chunk| file.write_all(chunk))?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    let persisted = if existing.is_some() { file.persist(path) } else { file.persist_noclobber(path) };
    match persisted {
        Err(failure) if !fs::read(path).is_ok_and(|current| current == content) => Err(failure.error),
        _ => Ok(()),
    }
}

fn create_symlink(path: &Path, target: &Path) -> io::Result<()> {
    match symlink(target, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            if fs::read_link(path).is_ok_and(|existing| existing == target) {
                return Ok(());
            }
            fs::remove_file(path)?;
            symlink(target, path)
        }
        result => result,
    }
}
