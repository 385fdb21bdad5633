//! UCX's configuration: tandem's settings override the environment, which overrides tandem's defaults.

mod defaults;
mod shared_memory;
mod tables;
mod ucc;

use std::ffi::{CStr, CString, c_uint, c_void};
use std::{env, ptr};

use ucx1_sys::{Ucp, ucp_config_t, ucs_status_t};

pub(crate) use self::defaults::TCP_FRAGMENT_BYTES;
use crate::devices::{self, Resource};
use crate::environment::Environment;
use crate::hooks::PARAMETER_TABLES;
use crate::library::find_symbol;
use crate::settings::{Names, Settings, Value, suggest_name};
use crate::ucp::{self, check_status};
use crate::{Error, Result, library};
use tables::{TableInfo, Tables};

/// UCX's groups of transports, and the transports of modules that load only if their vendor libraries exist.
const TRANSPORTS: &str = "all mm sm shm ib ud ud_v ud_x rc rc_v rc_x dc dc_x gga ugni cuda rocm ze gaudi cma knem \
    xpmem rc_verbs ud_verbs rc_mlx5 dc_mlx5 ud_mlx5 srd cuda_copy cuda_ipc gdr_copy rocm_copy rocm_ipc ze_copy ze_ipc";
/// The prefixes of those modules' keys.
const MODULE_PREFIXES: &str = "IB_ RC_ UD_ DC_ SRD_ RDMA_CM_ CMA_ KNEM_ XPMEM_ UGNI_ CUDA_ GDR_COPY_ ROCM_ ZE_ GAUDI_";

/// Earlier releases of `ucp_config_modify` do not accept transport keys with their documented prefix.
fn supports_prefixed_keys(api: &Ucp) -> bool {
    ucp::get_version(api) >= [1, 17, 0]
}

pub(crate) struct Config<'s> {
    api: &'static Ucp,
    pub raw: *mut ucp_config_t,
    settings: &'s Settings,
    environment: Environment,
    /// See [`Runtime::ucx_variable_prefix`](crate::Runtime::ucx_variable_prefix).
    prefix: Option<&'static CStr>,
    /// The keys that only transports read, each with the tables that have it.
    transport_keys: Vec<(String, Vec<TableInfo>)>,
}

impl<'s> Config<'s> {
    pub fn read(api: &'static Ucp, settings: &'s Settings, prefix: Option<&'static CStr>) -> Result<Self> {
        let (environment, mut raw) = (Environment::lock(), ptr::null_mut());
        // SAFETY: the prefix and the file name are optional.
        let status = unsafe { api.ucp_config_read(prefix.map_or(ptr::null(), CStr::as_ptr), ptr::null(), &mut raw) };
        check_status(api, "ucp_config_read", status)?;
        let mut config = Self { api, raw, settings, environment, prefix, transport_keys: Vec::new() };
        if !settings.interface.is_empty() {
            config
                .modify("NET_DEVICES", &devices::format_net_devices(&settings.interface, devices::SYSFS.as_ref())?)?;
        }
        let needs_tables = !settings.transports.names.is_empty() || !settings.ucx.is_empty();
        let tables = (needs_tables && PARAMETER_TABLES.is_enabled()).then(|| load_ucx_tables(api)).transpose()?;
        if !settings.transports.names.is_empty() {
            tables.iter().try_for_each(|tables| check_transports(&settings.transports, tables))?;
            config.modify("TLS", &settings.transports.to_string())?;
        }
        for (key, value) in &settings.ucx {
            match &tables {
                Some(tables) => config.check_and_set(tables, key, value)?,
                None => config.set_unchecked(key, value)?,
            }
        }
        Ok(config)
    }

    /// Returns `PREFIX_UCX`, with which the runtime's own variables start.
    fn get_runtime_namespace(&self) -> Option<String> {
        self.prefix.map(|prefix| format!("{}_UCX", prefix.to_string_lossy()))
    }

    /// Whether the environment or a setting specifies the UCX parameter `key`.
    pub fn is_set_by_user(&self, key: &str) -> bool {
        let mut namespaces = self.get_runtime_namespace().into_iter().chain(["UCX".into()]);
        namespaces.any(|namespace| env::var_os(format!("{namespace}_{key}")).is_some())
            || self.settings.ucx.iter().any(|(name, _)| name == key)
            || key == "TLS" && !self.settings.transports.names.is_empty()
    }

    /// Sets the parameters needed if `/dev/shm` is full or System V memory is denied, unless the user set them.
    pub fn apply_shared_memory_workarounds(&mut self, node_rank_count: usize) -> Result<()> {
        for (key, value) in shared_memory::list_workarounds(node_rank_count) {
            if self.is_set_by_user(key) {
                continue;
            }
            if key == "POSIX_DIR" { self.set_transport_key(key, &value) } else { self.modify(key, &value) }?;
        }
        Ok(())
    }

    pub fn disable_registration_cache(&mut self) -> Result<()> {
        // Up to UCX 1.15 the InfiniBand memory domain has a second cache.
        if ucp::get_version(self.api) < [1, 16, 0] {
            self.environment.set_variable("UCX", "IB_REG_METHODS", "direct");
        }
        self.modify("RCACHE_ENABLE", "n")
    }

    fn check_and_set(&mut self, tables: &Tables, key: &str, value: &str) -> Result<()> {
        let matching_tables = tables.find_tables(key, value)?;
        if key == "TLS" {
            check_transports(&Names::parse(value).map_err(Error::Setting)?, tables)?;
        }
        if matching_tables.is_empty() {
            let module = MODULE_PREFIXES.split(' ').find(|prefix| key.starts_with(prefix));
            if module.is_none_or(|prefix| tables.get_syntaxes().keys().any(|known| known.starts_with(prefix))) {
                return Err(tables.make_unknown_key_error(key));
            }
        } else if matching_tables.iter().all(|table| table.name == "UCM" || table.name.contains("read-only")) {
            return Err(Error::Setting(format!("UCX reads {key} as it loads; set UCX_{key} in the environment")));
        } else if matching_tables.iter().any(|table| table.prefix.is_empty()) {
            return self.modify(key, value);
        } else {
            self.set_transport_key(key, value)?;
        }
        self.transport_keys.retain(|(previous_key, _)| previous_key != key);
        self.transport_keys.push((key.to_owned(), matching_tables));
        Ok(())
    }

    /// Sets a key that may belong to UCP or to a transport.
    fn set_unchecked(&mut self, key: &str, value: &str) -> Result<()> {
        if !supports_prefixed_keys(self.api) {
            self.environment.set_variable("UCX", key, value);
        }
        self.modify(key, value)
    }

    fn set_transport_key(&mut self, key: &str, value: &str) -> Result<()> {
        if supports_prefixed_keys(self.api) {
            return self.modify(key, value);
        }
        self.environment.set_variable("UCX", key, value);
        Ok(())
    }

    fn modify(&mut self, key: &str, value: &str) -> Result<()> {
        let make_error = |cause: &dyn std::fmt::Display| Error::Setting(format!("UCX rejected {key}={value}: {cause}"));
        let text = |text| CString::new(text).map_err(|cause| make_error(&cause));
        // SAFETY: the configuration is live, and UCP copies the strings.
        let status = unsafe { self.api.ucp_config_modify(self.raw, text(key)?.as_ptr(), text(value)?.as_ptr()) };
        check_status(self.api, "ucp_config_modify", status).map_err(|cause| make_error(&cause))?;
        // The runtime's other UCP contexts, such as that of `osc/ucx`, must use the same network.
        if let ("TLS" | "NET_DEVICES", Some(namespace)) = (key, self.get_runtime_namespace()) {
            self.environment.set_variable(&namespace, key, value);
            // UCX warns of a variable that no configuration has read.
            let (prefix, mut unused) = (self.prefix.map_or(ptr::null(), CStr::as_ptr), ptr::null_mut());
            // SAFETY: the file name is optional, and the new configuration is released once.
            unsafe {
                check_status(self.api, "ucp_config_read", self.api.ucp_config_read(prefix, ptr::null(), &mut unused))?;
                self.api.ucp_config_release(unused);
            }
        }
        Ok(())
    }

    /// Returns a warning for each key whose transports are not among those that `resources` lists.
    pub fn list_unused_keys(&self, resources: &[Resource]) -> Vec<String> {
        let unused = self.transport_keys.iter().filter(|(_, matching_tables)| {
            !matching_tables.iter().any(|table| resources.iter().any(|resource| is_table_for_resource(table, resource)))
        });
        let format_warning = |(key, matching_tables): &(String, Vec<TableInfo>)| match matching_tables.is_empty() {
            true => format!("the UCX parameter {key} is unused and unchecked, since its module is not loaded"),
            false => format!("the UCX parameter {key} is unused, since no transport that reads it is open"),
        };
        unused.map(format_warning).collect()
    }
}

impl Drop for Config<'_> {
    fn drop(&mut self) {
        // SAFETY: `raw` came from `ucp_config_read` and is released only here.
        unsafe { self.api.ucp_config_release(self.raw) }
    }
}

/// Whether a table configures this resource's transport, or the memory domain or connection manager under it.
fn is_table_for_resource(table: &TableInfo, resource: &Resource) -> bool {
    let prefix = table.prefix.trim_end_matches('_').to_lowercase();
    match prefix.as_str() {
        "ib" | "rdma_cm" => resource.is_rdma(),
        _ => resource.transport.starts_with(prefix.trim_end_matches("_cm")),
    }
}

fn load_ucx_tables(api: &Ucp) -> Result<Tables> {
    type Query = unsafe extern "C" fn(*mut *mut c_void, *mut c_uint) -> ucs_status_t;
    let library = library::open(library::UCP, None)?;
    let (mut components, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the types are those of `uct.h`. The query loads every module, once, so the list no longer grows.
    unsafe {
        let query: Query = find_symbol(&library, "uct_query_components")?;
        check_status(api, "uct_query_components", query(&mut components, &mut count))?;
        find_symbol::<unsafe extern "C" fn(*mut c_void)>(&library, "uct_release_component_list")?(components);
        Tables::from_library(&library, "UCX", "ucs_config_global_list", supports_prefixed_keys(api))
    }
}

/// UCX only warns of an unknown transport, and then runs on the others.
fn check_transports(transports: &Names, tables: &Tables) -> Result<()> {
    let loaded: Vec<_> =
        tables.list_tables().filter_map(|table| Some(table.name.strip_suffix(" transport")?.to_owned())).collect();
    let known: Vec<_> = loaded.iter().map(String::as_str).chain(TRANSPORTS.split(' ')).collect();
    // In UCX, `\name` disables alias expansion, and `name:aux` restricts a transport to connection setup.
    let mut names = transports.names.iter().map(|name| name.trim_start_matches('\\').trim_end_matches(":aux"));
    match names.find(|name| !known.contains(name)) {
        Some(name) => Err(Error::Setting(format!("UCX has no transport `{name}`{}", suggest_name(name, known)))),
        None => Ok(()),
    }
}
