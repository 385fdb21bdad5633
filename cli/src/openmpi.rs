//! Finds the Open MPI that jobs run on: the one on `PATH`, or a private one in the user's cache.

mod private;

use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
pub use private::install_mpi;

/// Separated by spaces, such as "4.1.x 5.0.x".
const SUPPORTED_SERIES: &str = env!("TANDEM_OPENMPI_SERIES");

fn format_required_mpi() -> String {
    format!("Open MPI {}", SUPPORTED_SERIES.replace(' ', " or "))
}

fn is_supported(version: &str) -> bool {
    SUPPORTED_SERIES.split(' ').any(|series| version.starts_with(series.trim_end_matches('x')))
}

/// An installation of a supported Open MPI.
#[derive(Clone, Debug)]
pub struct OpenMpi {
    mpirun_path: PathBuf,
    prefix: PathBuf,
    version: String,
    is_private: bool,
}

/// An `mpirun` that tandem cannot use.
#[derive(Debug)]
pub struct UnsupportedMpi {
    pub mpirun_path: PathBuf,
    /// Its implementation and version, such as "Open MPI 3.1.6".
    pub identity: String,
}

impl fmt::Display for UnsupportedMpi {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} is {}, and tandem needs {}",
            self.mpirun_path.display(),
            self.identity,
            format_required_mpi()
        )
    }
}

impl OpenMpi {
    /// The directory that contains `bin/mpirun`.
    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// Whether tandem installed it.
    pub fn is_private(&self) -> bool {
        self.is_private
    }

    /// The path of the `libmpi` that its programs load. On Debian that is not in Open MPI's library directory.
    pub fn query_libmpi_path(&self) -> Result<PathBuf> {
        let output = self.create_ompi_info_command().env("LD_TRACE_LOADED_OBJECTS", "1").output();
        let output = output.with_context(|| format!("cannot run the ompi_info of {}", self.prefix.display()))?.stdout;
        let output = String::from_utf8_lossy(&output);
        let path = output.lines().find_map(|line| line.trim().strip_prefix("libmpi.so.40 => ")?.rsplit_once(" ("));
        Ok(path.with_context(|| format!("the ompi_info of {} loads no libmpi.so.40", self.prefix.display()))?.0.into())
    }

    /// Whether it has `coll/ucc`, and can load it.
    pub fn has_coll_ucc(&self) -> bool {
        let output = self.create_ompi_info_command().arg("--parsable").env_remove("OMPI_MCA_coll").output();
        output.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("mca:coll:ucc:"))
    }

    /// The directory of its parameter files and default hostfile.
    pub fn find_config_directory(&self) -> PathBuf {
        let default = self.prefix.join("etc");
        // ompi_info takes 0.4 s, so run it only for a nonstandard layout, such as a distribution's.
        if default.join("openmpi-mca-params.conf").exists() {
            return default;
        }
        self.query_directory("sysconfdir").unwrap_or(default)
    }

    fn query_directory(&self, name: &str) -> Result<PathBuf> {
        let output = self.create_ompi_info_command().args(["--path", name, "--parsable"]).output();
        let output = output.with_context(|| format!("cannot run the ompi_info of {}", self.prefix.display()))?.stdout;
        let (output, prefix) = (String::from_utf8_lossy(&output), format!("path:{name}:"));
        let directory = output.lines().find_map(|line| line.strip_prefix(&prefix));
        Ok(directory.with_context(|| format!("`ompi_info --path {name}` printed no path"))?.into())
    }

    pub fn is_built_for_cuda(&self) -> bool {
        let output =
            self.create_ompi_info_command().args(["--parsable", "--param", "opal", "all", "--level", "9"]).output();
        output
            .is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("built_with_cuda_support:value:true"))
    }

    pub fn create_ompi_info_command(&self) -> Command {
        Command::new(self.prefix.join("bin/ompi_info"))
    }

    /// A command for its `mpirun`, without arguments.
    pub fn create_mpirun_command(&self) -> Command {
        let mut command = Command::new(&self.mpirun_path);
        if !self.is_private {
            // If `argv[0]` is an absolute path, mpirun uses that prefix on other hosts instead of their `PATH`.
            command.arg0("mpirun");
        } else if std::env::var_os("MPI4PY_LIBMPI").is_none() {
            // PyPI's mpi4py searches only the system's library directories for libmpi.
            command.env("MPI4PY_LIBMPI", self.prefix.join("lib/libmpi.so.40"));
        }
        command
    }
}

/// Identifies the first `mpirun` on `PATH`. Returns `None` if there is none.
pub fn find_on_path() -> Option<Result<OpenMpi, UnsupportedMpi>> {
    let mpirun = which::which("mpirun").ok()?;
    let identity = match Command::new(&mpirun).arg("--version").stdin(Stdio::null()).output() {
        Ok(output) => parse_version_banner(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat())),
        Err(error) => format!("a program that does not start ({error})"),
    };
    Some(match identity.strip_prefix("Open MPI ").filter(|version| is_supported(version)) {
        Some(version) => {
            let real_path = mpirun.canonicalize().unwrap_or_else(|_| mpirun.clone());
            let prefix = real_path.ancestors().nth(2).unwrap_or(Path::new("/")).to_owned();
            Ok(OpenMpi { mpirun_path: mpirun, prefix, version: version.to_owned(), is_private: false })
        }
        None => Err(UnsupportedMpi { mpirun_path: mpirun, identity }),
    })
}

/// Returns the implementation and version in the output of `mpirun --version`.
fn parse_version_banner(banner: &str) -> String {
    let word_after = |marker| banner.split_once(marker)?.1.split_whitespace().next();
    if let Some(version) = word_after("(Open MPI)").or_else(|| word_after("(OpenRTE)")) {
        format!("Open MPI {version}")
    } else if let Some(version) = word_after("Version:").filter(|_| banner.contains("HYDRA")) {
        format!("MPICH {version}")
    } else {
        format!("an unknown launcher that prints {:?}", banner.trim().lines().next().unwrap_or_default())
    }
}

/// Returns the Open MPI for a user's program. The program was built for the MPI on `PATH`, so the private Open MPI is
/// used only if `PATH` has none.
pub fn find() -> Result<OpenMpi> {
    match find_on_path() {
        Some(Ok(openmpi)) => Ok(openmpi),
        Some(Err(other)) => match private::find()? {
            Some(private) => bail!(
                "{other}.\nPut one first on PATH, such as the private one in {}, and build your program with \
                 its mpicc.",
                private.prefix.join("bin").display()
            ),
            None => bail!(
                "{other}.\nPut one first on PATH and build your program with its mpicc. `tandem demo` installs one."
            ),
        },
        None => private::find()?.with_context(|| {
            format!(
                "there is no mpirun on PATH, and tandem needs {}.\nPut one on PATH, or let `tandem demo` install one.",
                format_required_mpi()
            )
        }),
    }
}

/// Returns the Open MPI on `PATH` if it is supported, or else the private one, which is installed on first use.
pub fn find_or_install() -> Result<OpenMpi> {
    find_or_install_with(&[])
}

/// Like [`find_or_install`], but the Open MPI on `PATH` must also have `files` under its prefix.
pub fn find_or_install_with(files: &[&str]) -> Result<OpenMpi> {
    let reason = match find_on_path() {
        Some(Ok(openmpi)) => match files.iter().map(|file| openmpi.prefix.join(file)).find(|file| !file.exists()) {
            Some(file) => format!("the Open MPI on PATH has no {}", file.display()),
            None => return Ok(openmpi),
        },
        Some(Err(other)) => other.to_string(),
        None => "there is no mpirun on PATH".to_owned(),
    };
    private::find_or_install(&reason)
}

#[cfg(test)]
mod tests {
    use super::parse_version_banner;

    #[test]
    fn version_banner_identifies_the_mpi() {
        assert_eq!(parse_version_banner("mpirun (Open MPI) 4.1.4\n\nReport bugs to"), "Open MPI 4.1.4");
        assert_eq!(parse_version_banner("mpirun (OpenRTE) 3.1.6\n"), "Open MPI 3.1.6");
        assert_eq!(
            parse_version_banner("HYDRA build details:\n    Version:      4.0.2\n    Release Date:"),
            "MPICH 4.0.2"
        );
        assert_eq!(parse_version_banner("\nSome MPI 7\nmore"), "an unknown launcher that prints \"Some MPI 7\"");
    }
}
