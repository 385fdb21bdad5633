//! The `ucc` setting.

use std::ffi::c_void;
use std::path::Path;
use std::ptr;

use libloading::os::unix::Library;

use super::{Config, Tables, find_symbol, supports_prefixed_keys};
use crate::hooks::{PARAMETER_TABLES, UCC_WORKER};
use crate::{Result, library};

impl Config<'_> {
    /// Checks UCC's parameters and puts them in the environment, the only way to reach its components' keys.
    /// Returns a warning for each unused parameter.
    pub fn apply_ucc_parameters(&mut self, directory: Option<&Path>) -> Result<Vec<String>> {
        let (api, pairs) = (self.api, &self.settings.ucc);
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        let format_warning =
            |key: &str, cause: &str| format!("the UCC parameter {key} is unused and unchecked, since {cause}");
        let usable =
            library::get_ucc_version(directory).map_err(|cause| format!("tandem {cause}")).and_then(|version| {
                UCC_WORKER.check_version(version, &self.settings.hooks).map_err(|cause| cause.to_string())
            });
        if let Err(cause) = usable {
            return Ok(pairs.iter().map(|(key, _)| format_warning(key, &cause)).collect());
        }
        if !PARAMETER_TABLES.is_enabled() {
            pairs.iter().for_each(|(key, value)| self.environment.set_variable("UCC", key, value));
            return Ok(Vec::new());
        }
        let library = library::open(library::UCC, directory)?;
        // SAFETY: only loading UCC's components adds to the list.
        let tables =
            || unsafe { Tables::from_library(&library, "UCC", "ucc_config_global_list", supports_prefixed_keys(api)) };
        // UCC reads its global keys as it loads its components, so those go first.
        for (key, value) in pairs {
            if !tables()?.find_tables(key, value)?.is_empty() {
                self.environment.set_variable("UCC", key, value);
            }
        }
        load_ucc_components(&library)?;
        let tables = tables()?;
        let mut warnings = Vec::new();
        for (key, value) in pairs {
            let component = key.match_indices('_').nth(1).map(|(index, _)| &key[..=index]);
            if !tables.find_tables(key, value)?.is_empty() {
                self.environment.set_variable("UCC", key, value);
            } else if HARDWARE_COMPONENT_PREFIXES.split(' ').any(|name| Some(name) == component)
                && !tables.list_tables().any(|table| Some(table.prefix.as_str()) == component)
            {
                warnings.push(format_warning(key, "its component is not loaded"));
            } else {
                return Err(tables.make_unknown_key_error(key));
            }
        }
        Ok(warnings)
    }
}

/// The prefixes of UCC's components that load only if their vendor libraries are installed.
const HARDWARE_COMPONENT_PREFIXES: &str =
    "TL_CUDA_ TL_NCCL_ TL_RCCL_ TL_SHARP_ TL_MLX5_ MC_CUDA_ MC_ROCM_ EC_CUDA_ EC_ROCM_";

fn load_ucc_components(library: &Library) -> Result<()> {
    type Read = unsafe extern "C" fn(*const c_void, *const c_void, *mut *mut c_void) -> i32;
    let mut config = ptr::null_mut();
    // SAFETY: the types are those of `ucc.h`. Reading a configuration loads every component, once.
    unsafe {
        if find_symbol::<Read>(library, "ucc_lib_config_read")?(ptr::null(), ptr::null(), &mut config) == 0 {
            find_symbol::<unsafe extern "C" fn(*mut c_void)>(library, "ucc_lib_config_release")?(config);
        }
    }
    Ok(())
}
