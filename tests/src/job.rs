//! Describes a job and converts it to a command line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Cluster, Host, OPEN_MPI, get_output_directory, get_search_path, program};

/// The report's file name in a job's directory.
pub(crate) const REPORT_FILE: &str = "report.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// UCX's default: shared memory within a host.
    Default,
    /// `UCX_TLS=tcp,self`, which exercises the inter-host code paths on one host.
    Tcp,
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Default, Self::Tcp];
}

/// How the job gets its PML.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Launcher {
    /// `tandem run`, which forces tandem.
    Tandem,
    /// `mpirun` with an installed tandem, which must win the automatic selection.
    Installed,
    /// `mpirun` without tandem.
    Stock,
    /// No launcher: the program runs as one rank, with an installed tandem.
    Singleton,
}

/// The description of a job. The default is two ranks and UCX's default transports.
#[derive(Clone)]
pub struct Job<'a> {
    program: PathBuf,
    args: Vec<String>,
    wrapper: Vec<String>,
    options: Vec<String>,
    env: BTreeMap<String, String>,
    /// The host in whose namespaces the launcher runs, or `None` for this machine.
    launch_host: Option<&'a Host>,
    /// The `mpirun` options of a job that spans hosts.
    host_options: Option<Vec<String>>,
    pub(crate) rank_count: usize,
    pub(crate) transport: Transport,
    pub(crate) launcher: Launcher,
}

/// Opens Open MPI's default BTLs, as a user's job does, but keeps all network traffic on the loopback interface.
///
/// PRRTE rejects `prte_if_include=lo`. A job on one host has a single daemon, which has no peer to send to.
const LOCAL_ENV: [(&str, &str); 7] = [
    ("UCX_NET_DEVICES", "lo"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    // btl/ofi and btl/usnic have no interface parameter, so libfabric itself is restricted.
    ("FI_PROVIDER", "tcp"),
    ("FI_TCP_IFACE", "lo"),
    ("OMPI_MCA_mtl", "^ofi"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

fn to_strings(values: impl IntoIterator<Item = impl ToString>) -> impl Iterator<Item = String> {
    values.into_iter().map(|value| value.to_string())
}

impl<'a> Job<'a> {
    /// Creates a job that runs `programs/NAME.c`.
    pub fn new(name: &str) -> Self {
        Self::from_executable(program::build_c(name))
    }

    /// Creates a job that runs any executable.
    pub fn from_executable(program: impl Into<PathBuf>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            wrapper: Vec::new(),
            options: Vec::new(),
            env: LOCAL_ENV.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            launch_host: None,
            host_options: None,
            rank_count: 2,
            transport: Transport::Default,
            launcher: Launcher::Tandem,
        }
    }

    pub fn rank_count(self, rank_count: usize) -> Self {
        Self { rank_count, ..self }
    }

    pub fn transport(mut self, transport: Transport) -> Self {
        match transport {
            Transport::Default => self.env.remove("UCX_TLS"),
            Transport::Tcp => self.env.insert("UCX_TLS".into(), "tcp,self".into()),
        };
        Self { transport, ..self }
    }

    /// Adds arguments for the program.
    pub fn args(mut self, args: impl IntoIterator<Item = impl ToString>) -> Self {
        self.args.extend(to_strings(args));
        self
    }

    /// Adds options for `tandem run` or `mpirun`.
    pub fn options(mut self, options: impl IntoIterator<Item = impl ToString>) -> Self {
        self.options.extend(to_strings(options));
        self
    }

    /// Runs each rank under a command such as `valgrind`.
    pub fn wrapper(mut self, command: impl IntoIterator<Item = impl ToString>) -> Self {
        self.wrapper.extend(to_strings(command));
        self
    }

    /// Makes UCX log at debug level. With block buffering, one rank's output would split a line of another's.
    pub fn with_ucx_log(self) -> Self {
        self.env("UCX_LOG_LEVEL", "debug").wrapper(["stdbuf", "--output=L"])
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.into(), value.to_string());
        self
    }

    /// Runs on Open MPI's own `pml/ucx` instead, to get a baseline measurement.
    pub fn with_stock_components(self) -> Self {
        Self { launcher: Launcher::Stock, ..self }
            .env("OMPI_MCA_pml", "ucx")
            .env("OMPI_MCA_pml_ucx_tls", "any")
            .env("OMPI_MCA_pml_ucx_devices", "any")
    }

    /// Runs the whole job, launcher included, in the namespaces of `host`.
    pub fn on_host(self, host: &'a Host) -> Self {
        Self { launch_host: Some(host), ..self }
    }

    /// Runs `rank_counts[i]` consecutive ranks on the cluster's host `i`.
    pub fn on_cluster(self, cluster: &'a Cluster, rank_counts: &[usize]) -> Self {
        self.on_host(cluster.launcher())
            .on_hosts(rank_counts.iter().sum(), cluster.get_launch_options(rank_counts))
            .env("UCX_NET_DEVICES", Cluster::DATA_INTERFACE)
            .env("FI_TCP_IFACE", Cluster::DATA_INTERFACE)
            .env("OMPI_MCA_btl_tcp_if_include", Cluster::DATA_INTERFACE)
    }

    pub(crate) fn on_hosts(self, rank_count: usize, host_options: Vec<String>) -> Self {
        Self { host_options: Some(host_options), rank_count, ..self }
    }

    /// Starts the program as one rank with no launcher, on an installed copy of tandem.
    pub fn singleton(self) -> Self {
        Self { launcher: Launcher::Singleton, rank_count: 1, ..self.with_installed_tandem() }
            .env("OMPI_MCA_pml", "tandem")
            .env("PRTE_ALLOW_RUN_AS_ROOT", 1)
            .env("PRTE_ALLOW_RUN_AS_ROOT_CONFIRM", 1)
            .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
            .env("OMPI_MCA_rmaps_base_oversubscribe", 1)
    }

    /// Installs tandem and starts the job with plain `mpirun`, so that Open MPI selects the PML by priority.
    pub fn with_installed_tandem(self) -> Self {
        let prefix = get_output_directory().join("installed");
        let status = Command::new(crate::get_tandem_path())
            .args(["install", "--prefix"])
            .arg(&prefix)
            .output()
            .expect("cannot run tandem install")
            .status;
        assert!(status.success(), "tandem install: {status}");
        Self { launcher: Launcher::Installed, ..self }
            .env("OMPI_MCA_opal_mca_base_component_path", format!("{}/lib/openmpi:SYSTEM_DEFAULT", prefix.display()))
            .env("OMPI_MCA_pml_tandem_report", REPORT_FILE)
    }

    /// Creates the launch command. With `log`, the ranks write to that file instead of through mpirun, which may
    /// reorder or lose the last output of a failing rank.
    pub(crate) fn to_command(&self, log: Option<&Path>) -> Command {
        let mut command = self.create_command(&match self.launcher {
            Launcher::Tandem => crate::get_tandem_path(),
            Launcher::Installed | Launcher::Stock => {
                // Debian's package keeps its programs outside the prefix of its headers and libraries.
                Some(OPEN_MPI.join("bin/mpirun")).filter(|path| path.exists()).unwrap_or_else(|| "mpirun".into())
            }
            Launcher::Singleton => self.program.clone(),
        });
        if self.launcher == Launcher::Singleton {
            command.args(&self.args);
            return command;
        }
        if self.launcher == Launcher::Tandem {
            command.args(["run", "--report", REPORT_FILE]);
        }
        command.args(&self.options).args(["-n", &self.rank_count.to_string()]);
        if let Some(host_options) = &self.host_options {
            command.args(host_options);
            command.args(self.env.keys().flat_map(|name| ["-x", name]));
            command.args(["--bind-to", "none"]);
            // The hosts share this machine's cores, so no host can detect the oversubscription.
            if self.rank_count > std::thread::available_parallelism().map_or(1, usize::from) {
                command.args(["--mca", "mpi_yield_when_idle", "1"]);
            }
        } else {
            // With binding, all concurrent jobs on this machine would share its first cores.
            command.args(["--map-by", ":oversubscribe", "--bind-to", "none"]);
        }
        if let Some(log) = log {
            command.args(["sh", "-c", r#"exec "$@" >>"$0" 2>&1"#]).arg(log);
        }
        command.args(&self.wrapper).arg(&self.program).args(&self.args);
        command
    }

    fn create_command(&self, program: &Path) -> Command {
        let mut command = self.launch_host.map_or_else(|| Command::new(program), |host| host.create_command(program));
        command.envs(&self.env).env("PATH", get_search_path());
        command
    }
}
