//! Discovers UCX's devices and decides whether tandem is selected automatically on them.

mod interfaces;

use std::fmt;
use std::path::Path;
use std::ptr;

use serde::Serialize;
use ucx1_sys::{UCP_FEATURE_AM, UCP_PARAM_FIELD_FEATURES, Ucp, ucp_context_h, ucp_params_t};

use crate::Result;
use crate::library::capture_c_output;
use crate::settings::Settings;
use crate::ucp::{self, MIN_API_VERSION};
pub(crate) use interfaces::format_net_devices;

pub(crate) const SYSFS: &str = "/sys/class";

/// One transport on one device.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Resource {
    pub transport: String,
    pub device: String,
    /// The kernel driver of an RDMA device.
    pub driver: Option<String>,
}

impl Resource {
    fn has_transport_among(&self, families: &[&str]) -> bool {
        families.contains(&self.transport.split('_').next().unwrap_or_default())
    }

    pub(crate) fn is_rdma(&self) -> bool {
        self.has_transport_among(&["rc", "ud", "dc", "gga", "srd", "ugni"])
    }

    pub(crate) fn is_shared_memory(&self) -> bool {
        self.has_transport_among(&["posix", "sysv", "xpmem"])
    }

    /// Whether this is a GPU whose memory `pml/ucx` can transfer and tandem cannot.
    fn is_unsupported_gpu(&self) -> bool {
        self.has_transport_among(&["rocm", "ze", "gaudi"])
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.transport, self.device)?;
        self.driver.iter().try_for_each(|driver| write!(formatter, " ({driver})"))
    }
}

/// The UCX version and resources on this host.
pub struct Inventory {
    pub version: [u32; 3],
    pub resources: Vec<Resource>,
}

/// Queries UCX through a temporary context, configured from the environment. See [`crate::library::open`]
/// for `directory`.
pub fn discover_resources(directory: Option<&Path>) -> Result<Inventory> {
    let api = ucp::load_api(directory)?;
    let (field_mask, features) = (UCP_PARAM_FIELD_FEATURES.into(), UCP_FEATURE_AM.into());
    let (parameters, mut context) = (ucp_params_t { field_mask, features, ..Default::default() }, ptr::null_mut());
    // SAFETY: the mask names the field that is set, no configuration means the environment's, and we own the context.
    unsafe {
        let status = crate::with_float_traps_masked(|| {
            api.ucp_init_version(MIN_API_VERSION.0, MIN_API_VERSION.1, &parameters, ptr::null(), &mut context)
        });
        ucp::check_status(api, "ucp_init", status)?;
        let resources = list_resources(api, context);
        api.ucp_cleanup(context);
        Ok(Inventory { version: ucp::get_version(api), resources })
    }
}

/// # Safety
/// `context` is live.
pub(crate) unsafe fn list_resources(api: &Ucp, context: ucp_context_h) -> Vec<Resource> {
    // SAFETY: the caller guarantees that `context` is live, and `stream` is open during the closure.
    parse_resources(
        &capture_c_output(|stream| unsafe { api.ucp_context_print_info(context, stream.cast()) }),
        SYSFS.as_ref(),
    )
}

/// Reads the output of `ucp_context_print_info`, which is the only list that UCP gives.
fn parse_resources(context_info: &str, sysfs: &Path) -> Vec<Resource> {
    let resource = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        // Other flags mark a resource that serves only to set up connections.
        let ["#", "resource", .., "flags", "--", name] = words[..] else { return None };
        let (transport, device) = name.split_once('/')?;
        let link = sysfs.join("infiniband").join(device.split(':').next()?).join("device/driver");
        let driver = link.read_link().ok().and_then(|target| Some(target.file_name()?.to_str()?.to_owned()));
        Some(Resource { transport: transport.to_owned(), device: device.to_owned(), driver })
    };
    context_info.lines().filter_map(resource).collect()
}

#[derive(Debug, Serialize)]
pub struct Selection {
    pub volunteers: bool,
    pub reason: String,
}

/// Whether tandem is selected automatically when the user has not specified a PML.
///
/// The transport alone is insufficient: usNIC, EFA and Omni-Path also provide verbs, but other PMLs are faster on them.
pub fn decide_selection(resources: &[Resource], settings: &Settings) -> Selection {
    if let Some(gpu) = resources.iter().find(|resource| resource.is_unsupported_gpu()) {
        return Selection { volunteers: false, reason: format!("UCX has {gpu}, and tandem supports only CUDA GPUs") };
    }
    let (transports, drivers) = (&settings.volunteer_transports, &settings.volunteer_drivers);
    let candidates: Vec<_> = resources.iter().filter(|resource| transports.matches(&resource.transport)).collect();
    let supported =
        candidates.iter().copied().find(|resource| drivers.matches(resource.driver.as_deref().unwrap_or_default()));
    let list = |resources: Vec<&Resource>| resources.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let reason = match supported {
        Some(resource) => format!("UCX has {resource}"),
        None if candidates.is_empty() => format!(
            "UCX has none of the volunteer_transports ({transports}), only {}",
            list(resources.iter().collect())
        ),
        None => format!("none of the volunteer_drivers ({drivers}) drives {}", list(candidates)),
    };
    Selection { volunteers: supported.is_some(), reason }
}

#[cfg(test)]
mod tests;
