//! `tandem run`: mpirun, with tandem as the only PML.

mod arguments;
mod hosts;
mod parameters;
mod wait_files;
pub mod watchdog;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::openmpi::{self, OpenMpi};
use crate::{cache, library};
pub use arguments::{MisplacedOption, MpirunArguments};
use hosts::JobHosts;
use parameters::{McaParameter, McaParameters};
use wait_files::WaitFiles;

/// Open MPI's three names for the component search path, in order of precedence.
const COMPONENT_PATH_SYNONYMS: [&str; 3] =
    ["opal_mca_base_component_path", "mca_base_component_path", "mca_component_path"];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    settings: Settings,
    /// Write each rank's counters to FILE, as JSON, when the job ends
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write a profile of the job's MPI calls to FILE, as one HTML page; --report then has the same data
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print the job's counters and code paths when it ends
    #[arg(long)]
    stats: bool,
    /// Passed to mpirun unchanged, such as `-n 2 ./app`
    #[arg(value_name = "MPIRUN_ARGUMENTS", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Short forms of the `pml_tandem_*` parameters.
#[derive(clap::Args, Default)]
pub struct Settings {
    /// UCX transports to use, such as `rc,sm,self` or `^tcp`
    #[arg(long, value_name = "LIST")]
    transports: Option<String>,
    /// Network interfaces to use, such as `ib0` or `lo`
    #[arg(long, value_name = "LIST")]
    interface: Option<String>,
    /// Set a UCX parameter, such as `TCP_TX_SEG_SIZE=32k` (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    ucx: Vec<String>,
    /// Set a UCC parameter, such as `TL_UCP_TUNE=allreduce:@knomial` (repeatable)
    #[arg(long, value_name = "KEY=VALUE")]
    ucc: Vec<String>,
    /// Create a CUDA context on each rank before UCX starts (GPU buffers also work without it)
    #[arg(long)]
    cuda: bool,
}

impl Settings {
    fn apply(&self, openmpi: &OpenMpi, command: &mut Command) {
        for (name, value) in [("pml_tandem_transports", &self.transports), ("pml_tandem_interface", &self.interface)] {
            if let Some(value) = value {
                set_parameter(command, name, value);
            }
        }
        for (name, pairs) in [("pml_tandem_ucx", &self.ucx), ("pml_tandem_ucc", &self.ucc)] {
            if !pairs.is_empty() {
                // The last pair for a key wins, so the options go after the environment's pairs.
                let inherited = env::var(to_variable_name(name)).ok();
                set_parameter(command, name, inherited.iter().chain(pairs).cloned().collect::<Vec<_>>().join(";"));
            }
        }
        if self.cuda {
            set_parameter(command, "pml_tandem_cuda", "1");
            // An Open MPI that was built without CUDA aborts if this parameter is set.
            if openmpi.is_built_for_cuda() {
                set_parameter(command, "opal_cuda_support", "1");
            }
        }
    }
}

fn to_variable_name(parameter: &str) -> String {
    format!("OMPI_MCA_{parameter}")
}

/// Sets an MCA parameter for a job.
pub fn set_parameter(command: &mut Command, parameter: &str, value: impl AsRef<OsStr>) {
    command.env(to_variable_name(parameter), value);
}

/// Replaces this process with mpirun, so that signals, standard input and the exit status need no forwarding.
pub fn run(options: Options) -> Result<()> {
    let arguments = MpirunArguments::new(options.arguments)?;
    let (mut command, hosts) = build_mpirun_command(&openmpi::find()?, &options.settings, arguments)?;
    if hosts.has_remote() && is_default_cache_local()? {
        eprintln!(
            "tandem: {} is on a local disk. If another host cannot find the tandem component, run `tandem info` \
             there once, or set TANDEM_CACHE to a directory that all hosts share. Setting it also suppresses this \
             warning.",
            cache::ensure_directory()?.display()
        );
    }
    ensure!(options.report.is_none() || options.report != options.profile, "--report and --profile name the same file");
    for (name, file) in [("report", options.report), ("profile", options.profile)] {
        if let Some(file) = file {
            let created = std::path::absolute(&file).and_then(|path| File::create(&path).map(|_| path));
            let path = created.with_context(|| format!("cannot write the {name} to {}", file.display()))?;
            set_parameter(&mut command, &format!("pml_tandem_{name}"), path);
        }
    }
    if options.stats {
        set_parameter(&mut command, "pml_tandem_stats", "1");
    }
    // With a read-only cache, the ranks print their waits themselves.
    let wait_files = WaitFiles::create().ok();
    wait_files.iter().for_each(|files| set_parameter(&mut command, "pml_tandem_wait_directory", files.path()));
    // SAFETY: `tandem run` has not spawned a thread.
    unsafe { watchdog::start(wait_files) };
    Err(command.exec()).context("cannot start mpirun")
}

/// Whether the cache is at its default location and on a local file system.
fn is_default_cache_local() -> Result<bool> {
    // ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs.
    const LOCAL_FILE_SYSTEMS: [u32; 6] = [0xEF53, 0x5846_5342, 0x9123_683E, 0x2FC1_2FC1, 0x0102_1994, 0x794C_7630];
    Ok(cache::get_explicit_path().is_none()
        && LOCAL_FILE_SYSTEMS.contains(&(rustix::fs::statfs(cache::ensure_directory()?)?.f_type as u32)))
}

/// Returns an mpirun command whose job either runs on tandem or fails, and the job's hosts.
pub fn build_mpirun_command(
    openmpi: &OpenMpi,
    settings: &Settings,
    mut arguments: MpirunArguments,
) -> Result<(Command, JobHosts)> {
    let config_directory = openmpi.find_config_directory();
    let parameters = McaParameters::load(&arguments, &config_directory);
    let hosts = JobHosts::find(&arguments, &parameters, &config_directory);
    check_not_disabled(&parameters)?;
    let mut command = openmpi.create_mpirun_command();
    for framework in ["pml", "coll"] {
        let inherited = env::var(to_variable_name(framework)).ok().filter(|value| !value.trim().is_empty());
        let mut selections: Vec<_> = arguments
            .iter_parameter_values(framework)
            .map(|value| (format!("--mca {framework} {value}"), value))
            .collect();
        if let (true, Some(value)) = (selections.is_empty(), &inherited) {
            selections.push((format!("{}={value}", to_variable_name(framework)), value.clone()));
        }
        for (source, value) in &selections {
            check_selection(framework, value, source)?;
        }
        if inherited.is_none() || framework == "pml" {
            set_parameter(&mut command, framework, "tandem");
        }
    }
    // Open MPI queries every loaded component for each window, and the stock ones communicate to answer.
    if parameters.find(&["osc"]).is_none() {
        set_parameter(&mut command, "osc", "tandem");
    }
    enable_osc_ucx(&mut command, &parameters, if hosts.has_multiple() { &["tls", "devices"] } else { &["tls"] });
    add_components(&mut command, &mut arguments)?;
    settings.apply(openmpi, &mut command);
    command.args(arguments.into_words());
    Ok((command, hosts))
}

fn check_not_disabled(parameters: &McaParameters) -> Result<()> {
    let Some(McaParameter { name, value, source }) = parameters.find(&["pml_tandem_disable"]) else { return Ok(()) };
    let mut settings = tandem_common_ucx::settings::Settings::default();
    settings.set("disable", value)?;
    ensure!(
        !settings.disable,
        "{name}={value} is set {source}, but `tandem run` always runs the job on tandem. Unset it, or use plain mpirun."
    );
    Ok(())
}

/// Lets `osc/ucx`, if the user selects it, work on any network. By default it accepts only Mellanox devices, and `osc/rdma`
/// then uses the management network, or aborts the job if no BTL connects the hosts. With only `tls`, it has a
/// low priority, but no longer creates and destroys a UCP context for each window to find that it has no transport.
fn enable_osc_ucx(command: &mut Command, parameters: &McaParameters, suffixes: &[&str]) {
    for suffix in suffixes {
        let prefixes = ["opal_common", "opal_opal_common", "osc", "ompi_osc", "pml", "ompi_pml"];
        let synonyms = prefixes.map(|prefix| format!("{prefix}_ucx_{suffix}"));
        match parameters.find(&synonyms) {
            None => set_parameter(command, &synonyms[0], "any"),
            // Only pml/ucx registers this synonym, and the job does not load it.
            Some(parameter) if parameter.name.contains("pml_") => {
                set_parameter(command, &synonyms[0], &parameter.value)
            }
            Some(_) => {}
        }
    }
}

/// Prepends tandem's component directory to the search path that the user or Open MPI has set.
pub fn add_components(command: &mut Command, arguments: &mut MpirunArguments) -> Result<()> {
    let components = library::unpack()?;
    ensure!(
        !components.as_os_str().as_bytes().iter().any(|byte| b":@".contains(byte)),
        "Open MPI cannot load components from {}, because the path contains `:` or `@`; set TANDEM_CACHE to another \
         directory",
        components.display()
    );
    let inherited = COMPONENT_PATH_SYNONYMS.iter().find_map(|name| env::var_os(to_variable_name(name)));
    let from_arguments = COMPONENT_PATH_SYNONYMS
        .iter()
        .find_map(|name| arguments.iter_parameter_values(name).last())
        .map(OsString::from);
    let path = prepend_directory(&components, &from_arguments.or(inherited).unwrap_or_else(|| "SYSTEM_DEFAULT".into()));
    for name in COMPONENT_PATH_SYNONYMS {
        arguments.replace_parameter(name, &path);
        command.env_remove(to_variable_name(name));
    }
    set_parameter(command, COMPONENT_PATH_SYNONYMS[0], path);
    Ok(())
}

fn prepend_directory(first: &Path, rest: &OsStr) -> OsString {
    [first.as_os_str(), ":".as_ref(), rest].into_iter().collect()
}

/// Rejects a value of `pml` or `coll` with which the job would run on the stock components.
fn check_selection(framework: &str, value: &str, source: &str) -> Result<()> {
    let (is_exclusion, list) = value.strip_prefix('^').map_or((false, value), |list| (true, list));
    let includes_tandem = list.split(',').any(|name| name == "tandem") != is_exclusion;
    match framework {
        "pml" if value != "tandem" && !(includes_tandem && is_exclusion && !source.starts_with("--")) => bail!(
            "{source} conflicts with `tandem run`, which makes tandem the only PML. Remove it, or use plain mpirun."
        ),
        "coll" if !includes_tandem => {
            bail!("{source} excludes tandem's collectives. Remove it, make it include tandem, or use plain mpirun.")
        }
        _ => Ok(()),
    }
}
