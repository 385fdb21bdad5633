//! Determines, before launch, which hosts mpirun may place ranks on.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use super::MpirunArguments;
use super::parameters::{McaParameters, read_text, split_paths};

const LOCALHOST: &str = "localhost";

/// Host names, with every name of this host replaced by `localhost`.
pub struct JobHosts(BTreeSet<String>);

impl JobHosts {
    /// Uses the first source that names a host: the command line, the batch allocation, or the default hostfile.
    pub fn find(arguments: &MpirunArguments, parameters: &McaParameters, config_directory: &Path) -> Self {
        let mut names = list_argument_hosts(arguments);
        if names.is_empty() {
            names = list_allocation_hosts();
        }
        if names.is_empty() {
            let parameter = parameters.find(&["prte_default_hostfile", "orte_default_hostfile"]);
            names = match arguments.iter_option_values(&["default-hostfile"]).last().or(parameter.map(|it| &*it.value))
            {
                Some(paths) => split_paths(paths).flat_map(read_hostfile).collect(),
                None => ["prte-default-hostfile", "openmpi-default-hostfile"]
                    .iter()
                    .flat_map(|name| read_hostfile(config_directory.join(name)))
                    .collect(),
            };
        }
        let system = rustix::system::uname();
        let local_name = system.nodename().to_string_lossy();
        let strip_domain = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
        let is_local = |name: &str| [LOCALHOST, "127", &strip_domain(&local_name)].contains(&&*strip_domain(name));
        Self(names.into_iter().map(|name| if is_local(&name) { LOCALHOST.to_owned() } else { name }).collect())
    }

    pub fn has_multiple(&self) -> bool {
        // A Slurm range such as `node[1-4]`, or `+e` for all empty nodes, stands for several hosts.
        self.0.len() > 1 || self.0.iter().any(|name| name.contains('[') || name.starts_with("+e"))
    }

    pub fn has_remote(&self) -> bool {
        self.0.iter().any(|name| name != LOCALHOST)
    }
}

fn list_argument_hosts(arguments: &MpirunArguments) -> Vec<String> {
    let entries = arguments.iter_option_values(&["H", "host"]).flat_map(|list| list.split(','));
    let mut names: Vec<_> = entries.filter_map(parse_host).collect();

    // `--map-by rankfile:file=PATH` and `--map-by seq:file=PATH`.
    let qualifiers = arguments.iter_option_values(&["map-by"]).flat_map(|policy| policy.split(':'));
    let mapping_files = qualifiers.filter_map(|qualifier| {
        qualifier.split_once('=').filter(|(key, _)| key.eq_ignore_ascii_case("file")).map(|(_, path)| path)
    });
    let hostfiles = arguments.iter_option_values(&["hostfile", "machinefile", "rankfile"]).chain(mapping_files);
    names.extend(hostfiles.flat_map(split_paths).flat_map(read_hostfile));

    // Each line of an app file is the command line of one application context.
    for path in arguments.iter_option_values(&["app"]) {
        let text = read_text(path);
        let contexts = text.lines().map(|line| MpirunArguments::new(line.split_whitespace().map(Into::into).collect()));
        let contexts = contexts.flatten().filter(|context| context.iter_option_values(&["app"]).next().is_none());
        names.extend(contexts.flat_map(|context| list_argument_hosts(&context)));
    }
    names
}

/// Reads the variables of Slurm, LSF, PBS, Cobalt and Grid Engine.
fn list_allocation_hosts() -> Vec<String> {
    let lists = ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "LSB_HOSTS"].map(|name| env::var(name).unwrap_or_default());
    let hostfiles = ["PBS_NODEFILE", "COBALT_NODEFILE", "PE_HOSTFILE", "LSB_DJOB_HOSTFILE"].map(env::var_os);
    let names = lists.iter().flat_map(|list| list.split([',', ' '])).filter_map(parse_host);
    names.chain(hostfiles.into_iter().flatten().flat_map(read_hostfile)).collect()
}

/// Reads a hostfile (`HOST slots=4`) or a rankfile (`rank 0=HOST slot=1`). mpirun reports an unreadable file.
fn read_hostfile(path: impl AsRef<Path>) -> Vec<String> {
    let text = read_text(path);
    let entries = text.lines().filter_map(|line| match line.split_whitespace().next()? {
        "rank" => line.split_once('=')?.1.split_whitespace().next(),
        entry => Some(entry),
    });
    entries.filter_map(parse_host).collect()
}

/// Returns the host of `[USER@]HOST[:SLOTS]`, or `None` for a comment or an excluded host.
fn parse_host(entry: &str) -> Option<String> {
    let name = entry.split([':', '#']).next()?.rsplit('@').next()?;
    (!name.is_empty() && !entry.starts_with(['^', '!'])).then(|| name.to_owned())
}
