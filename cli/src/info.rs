//! `tandem info`: the libraries, devices and settings on this host, and whether tandem would be selected automatically.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use tandem_common_ucx::devices::{self, Resource, Selection};
use tandem_common_ucx::gpu;
use tandem_common_ucx::hooks::{self, Check};
use tandem_common_ucx::settings::{Settings, TABLE};
use tandem_datatype::Isa;

use crate::library;
use crate::openmpi::{self, OpenMpi};
use crate::run::{self, MpirunArguments};

#[derive(Serialize)]
struct Info {
    version: &'static str,
    components: PathBuf,
    openmpi: Dependency,
    ucx: Dependency,
    ucc: Dependency,
    vector_instructions: String,
    devices: Vec<Resource>,
    selection: Selection,
    gpu: gpu::GpuInfo,
    hooks: Vec<Hook>,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
struct Dependency {
    version: Option<String>,
    prefix: Option<PathBuf>,
    supported: bool,
    /// Why the dependency is not supported.
    reason: Option<String>,
}

impl Dependency {
    fn new(version: Option<String>, error: Option<String>) -> Self {
        Self { version, prefix: None, supported: error.is_none(), reason: error }
    }

    fn from_version(version: Result<[u32; 3]>) -> Self {
        match version {
            Ok(parts) => Self::new(Some(parts.map(|part| part.to_string()).join(".")), None),
            Err(cause) => Self::new(None, Some(format!("{cause:#}"))),
        }
    }
}

#[derive(Serialize)]
struct Setting {
    name: &'static str,
    value: String,
    source: String,
}

#[derive(Serialize)]
struct Hook {
    name: &'static str,
    library: &'static str,
    tested_versions: String,
    enabled: bool,
    /// "on", or else the condition or the reason.
    state: String,
    reason: &'static str,
}

impl Hook {
    fn new(hook: &hooks::Hook, dependency: &Dependency, overrides: &hooks::Overrides) -> Self {
        let mut fields = dependency.version.iter().flat_map(|version| version.split(|digit: char| !digit.is_numeric()));
        let version = std::array::from_fn(|_| fields.next().and_then(|field| field.parse().ok()).unwrap_or(0));
        let (enabled, state) = match hook.check_version(version, overrides) {
            _ if !dependency.supported => (false, format!("off: {} is not usable", hook.target.name)),
            Err(cause) => (false, cause.to_string()),
            Ok(()) if hook.check == Check::Probe => (true, "on, and checked at start-up".into()),
            Ok(()) => (true, "on".into()),
        };
        let (library, tested_versions) = (hook.target.name, hook.target.format_tested_versions());
        Self { name: hook.name, library, tested_versions, enabled, state, reason: hook.reason }
    }
}

pub fn run(json: bool) -> Result<()> {
    let info = collect_info()?;
    let mut output = io::stdout().lock();
    if json {
        Ok(writeln!(output, "{}", serde_json::to_string_pretty(&info)?)?)
    } else {
        Ok(print_text(&mut output, &info)?)
    }
}

fn collect_info() -> Result<Info> {
    let components = library::unpack()?;
    let found = openmpi::find();
    let libmpi = found.as_ref().ok().and_then(|openmpi| openmpi.query_libmpi_path().ok());
    let library_directory = libmpi.as_deref().and_then(Path::parent);
    let registered = found.as_ref().map_err(|cause| anyhow!("{cause:#}")).and_then(query_settings);
    let openmpi = Dependency {
        prefix: found.as_ref().ok().map(|openmpi| openmpi.prefix().to_owned()),
        ..Dependency::new(
            found.as_ref().ok().map(|openmpi| openmpi.version().to_owned()),
            registered.as_ref().err().map(|cause| format!("{cause:#}").replace('\n', " ")),
        )
    };
    let settings = registered.unwrap_or_default();
    let mut parsed = Settings::default();
    let validation = settings.iter().try_for_each(|setting| parsed.set(setting.name, &setting.value));

    let (ucx, devices) = match devices::discover_resources(library_directory) {
        Ok(inventory) => (Dependency::from_version(Ok(inventory.version)), inventory.resources),
        Err(cause) => (Dependency::from_version(Err(cause.into())), Vec::new()),
    };
    let reject = |reason: String| Selection { volunteers: false, reason };
    let selection = match validation {
        Err(cause) => reject(cause.to_string()),
        Ok(()) if parsed.disable => reject("pml_tandem_disable is set".into()),
        Ok(()) if !openmpi.supported || !ucx.supported => reject("tandem needs a supported Open MPI and UCX".into()),
        Ok(()) => devices::decide_selection(&devices, &parsed),
    };
    let ucc = Dependency::from_version(
        tandem_common_ucx::library::get_ucc_version(library_directory)
            .context("collectives between hosts use tandem's generic schedules"),
    );
    let check_hook = |hook: &&hooks::Hook| {
        let dependency = match hook.target {
            hooks::UCX => &ucx,
            hooks::UCC => &ucc,
            _ => &openmpi,
        };
        Hook::new(hook, dependency, &parsed.hooks)
    };
    Ok(Info {
        hooks: hooks::ALL.iter().map(check_hook).collect(),
        version: env!("CARGO_PKG_VERSION"),
        components,
        openmpi,
        ucx,
        ucc,
        vector_instructions: Isa::best().to_string(),
        devices,
        selection,
        gpu: gpu::GpuInfo::query(),
        settings,
    })
}

/// Loads the components in `ompi_info`, which also checks Open MPI's ABI, and returns each setting's value and source.
fn query_settings(openmpi: &OpenMpi) -> Result<Vec<Setting>> {
    let mut command = openmpi.create_ompi_info_command();
    run::add_components(&mut command, &mut MpirunArguments::new(Vec::new())?)?;
    // If the user has selected another PML, `ompi_info` would not list tandem's.
    run::set_parameter(&mut command, "pml", "tandem");
    let output = command.args(["--param", "pml", "tandem", "--level", "9", "--parsable"]).output()?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let find_field = |name: &str, field: &str| {
        let prefix = format!("mca:pml:tandem:param:pml_tandem_{name}:{field}:");
        let text = listing.lines().find_map(|line| line.strip_prefix(&prefix))?;
        // `ompi_info` quotes a value that contains a colon.
        Some(text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text).to_owned())
    };
    let settings = TABLE.iter().filter_map(|setting| {
        Some(Setting {
            name: setting.name,
            value: find_field(setting.name, "value")?,
            source: find_field(setting.name, "source")?,
        })
    });
    let settings: Vec<_> = settings.collect();
    ensure!(
        !settings.is_empty(),
        "Open MPI did not load tandem's components. {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(settings)
}

fn print_text(output: &mut impl Write, info: &Info) -> io::Result<()> {
    writeln!(output, "{:<12}{}, unpacked in {}", "tandem", info.version, info.components.display())?;
    for (name, dependency) in [("Open MPI", &info.openmpi), ("UCX", &info.ucx), ("UCC", &info.ucc)] {
        let location = dependency.prefix.as_ref().map_or(String::new(), |prefix| format!(" in {}", prefix.display()));
        let found = dependency.version.as_ref().map_or(String::new(), |version| format!("{version}{location}, "));
        let status = dependency.reason.as_ref().map_or("supported".into(), |reason| format!("not usable: {reason}"));
        writeln!(output, "{name:<12}{found}{status}")?;
    }
    let yes_or_no = |yes| if yes { "yes" } else { "no" };
    writeln!(output, "{:<12}{}", "Vectors", info.vector_instructions)?;
    writeln!(output, "{:<12}{}: {}", "GPU", yes_or_no(info.gpu.enabled), info.gpu.reason)?;
    writeln!(output, "{:<12}{}: {}", "Auto-select", yes_or_no(info.selection.volunteers), info.selection.reason)?;
    writeln!(output, "{:<12}This applies only to plain mpirun and srun; `tandem run` selects tandem or fails.", "")?;

    writeln!(output, "\nTransports and devices")?;
    info.devices.iter().try_for_each(|resource| writeln!(output, "  {resource}"))?;
    writeln!(output, "\nHooks, with the tested versions")?;
    for Hook { name, library, tested_versions, state, .. } in &info.hooks {
        writeln!(output, "  {name:<22}{:<20}{state}", format!("{library} {tested_versions}"))?;
    }
    writeln!(output, "\nSettings (pml_tandem_NAME)")?;
    info.settings
        .iter()
        .try_for_each(|Setting { name, value, source }| writeln!(output, "  {name:<22}{value:<46}  {source}"))
}
