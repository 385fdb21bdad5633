//! Loads libucc at run time, and builds the configuration of its context.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use tandem_common_ucx::environment::Environment;
use tandem_common_ucx::hooks::UCC_WORKER;
use tandem_common_ucx::library::{self, capture_c_output};
use tandem_common_ucx::{CommonModule, Error, Result, Threading};
use ucc_sys::*;

use super::imports;
use super::settings::Settings;

const PREFIX: &str = "TANDEM";

pub(crate) struct Library {
    pub api: &'static Ucc,
    pub raw: ucc_lib_h,
    pub context_config: ucc_context_config_h,
    pub settings: Settings,
}

pub(crate) fn check_status(api: &Ucc, call: &'static str, status: ucc_status_t) -> Result<()> {
    if status == UCC_OK {
        return Ok(());
    }
    // SAFETY: UCC returns a static string for any status.
    let status = unsafe { CStr::from_ptr(api.ucc_status_string(status)) }.to_string_lossy().into_owned();
    Err(Error::Native { call, status })
}

fn load_api(common_module: &CommonModule) -> Result<&'static Ucc> {
    static API: OnceLock<Ucc> = OnceLock::new();
    if let Some(api) = API.get() {
        return Ok(api);
    }
    // SAFETY: the declarations are those of UCC's stable ABI.
    let api = unsafe {
        Ucc::from_library(library::open(library::UCC, common_module.options().library_directory.as_deref())?)
    }
    .map_err(|cause| Error::Load { library: library::UCC, cause: library::describe_error(&cause) })?;
    Ok(API.get_or_init(|| api))
}

/// Returns a line `TANDEM_UCC_KEY=value` for each parameter of the loaded components, with its effective value.
fn print_configuration() -> Result<String> {
    const PRINT_CONFIG: c_int = 1;
    let (ucc, prefix) = (library::open(library::UCC, None)?, format!("{PREFIX}_UCC_\0"));
    // SAFETY: the types are those of `ucc_parser.h`, and `ucc_info -c` makes the same call.
    unsafe {
        let print: unsafe extern "C" fn(*mut c_void, *const c_char, c_int, *mut c_void) =
            library::find_symbol(&ucc, "ucc_config_parser_print_all_opts")?;
        let tables = library::find_symbol(&ucc, "ucc_config_global_list")?;
        Ok(capture_c_output(|stream| print(stream.cast(), prefix.as_ptr().cast(), PRINT_CONFIG, tables)))
    }
}

impl Library {
    pub fn open(common_module: &CommonModule) -> Result<Self> {
        let mut environment = Environment::lock();
        let version = library::get_ucc_version(common_module.options().library_directory.as_deref())?;
        UCC_WORKER.check_version(version, &common_module.options().settings.hooks)?;
        let (api, settings) = (load_api(common_module)?, Settings::read(common_module, version));
        let namespace = format!("{PREFIX}_UCC");
        settings.environment.iter().for_each(|(key, value)| environment.set_variable(&namespace, key, value));
        let prefix = CString::new(PREFIX).expect("PREFIX contains no NUL byte");
        let parameters = ucc_lib_params_t {
            mask: UCC_LIB_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: match common_module.options().threading {
                Threading::Serialized => UCC_THREAD_SINGLE,
                Threading::Multiple => UCC_THREAD_MULTIPLE,
            },
            ..Default::default()
        };
        let mut library = Self { api, raw: ptr::null_mut(), context_config: ptr::null_mut(), settings };
        // SAFETY: `mask` names the field that is set, and `Drop` releases every handle that was created.
        unsafe {
            let mut config = ptr::null_mut();
            // The first call parses `ucc.conf`, whose keys override the prefixed variables unless the environment also
            // has them without the prefix.
            let read = || api.ucc_lib_config_read(prefix.as_ptr(), ptr::null(), &mut config);
            let status = environment.with_variables("UCC", &library.settings.environment, read);
            check_status(api, "ucc_lib_config_read", status)?;
            let status = api.ucc_init_version(
                library::MIN_UCC_VERSION[0],
                library::MIN_UCC_VERSION[1],
                &parameters,
                config,
                &mut library.raw,
            );
            api.ucc_lib_config_release(config);
            check_status(api, "ucc_init", status)?;
            let status = api.ucc_context_config_read(library.raw, ptr::null(), &mut library.context_config);
            check_status(api, "ucc_context_config_read", status)?;
        }
        let (text, namespace) = (print_configuration()?, namespace + "_");
        let parameters = text.lines().filter_map(|line| line.strip_prefix(&namespace)?.split_once('='));
        library.settings.verify(&parameters.collect::<Vec<_>>())?;
        imports::rebind()?;
        library.settings.context.iter().try_for_each(|(key, value)| library.set_context_parameter(key, value))?;
        Ok(library)
    }

    fn set_context_parameter(&self, key: &str, value: &str) -> Result<()> {
        let (component, name) =
            key.strip_prefix("TL_UCP_").map_or((ptr::null(), key), |name| (c"tl/ucp".as_ptr(), name));
        let to_c_string = |text| CString::new(text).map_err(|cause| Error::Setting(cause.to_string()));
        // SAFETY: `context_config` is valid, and UCC copies the strings.
        let status = unsafe {
            self.api.ucc_context_config_modify(
                self.context_config,
                component,
                to_c_string(name)?.as_ptr(),
                to_c_string(value)?.as_ptr(),
            )
        };
        check_status(self.api, "ucc_context_config_modify", status)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: `self` owns both handles, and the context has been destroyed or was never created.
        unsafe {
            if !self.context_config.is_null() {
                self.api.ucc_context_config_release(self.context_config);
            }
            if !self.raw.is_null() {
                self.api.ucc_finalize(self.raw);
            }
        }
    }
}
