//! Registers tandem's settings as MCA parameters.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::{env, fs, ptr};

use tandem_common_ucx::settings::{self, Settings, TABLE};
use tandem_common_ucx::{Error, Result};

use crate::abi::variable::*;
use crate::abi::{Component, SUCCESS};
use crate::ompi::ompi;

/// Open MPI stores each parameter's string value here.
static VALUES: [AtomicPtr<c_char>; TABLE.len()] = [const { AtomicPtr::new(ptr::null_mut()) }; TABLE.len()];

pub fn register(component: &Component) {
    for (setting, value) in TABLE.iter().zip(&VALUES) {
        let [name, help, default] =
            [setting.name, setting.help, setting.default].map(|text| CString::new(text).unwrap());
        value.store(default.as_ptr().cast_mut(), Relaxed);
        // SAFETY: Open MPI copies the strings, and replaces the default in the static with its own copy.
        unsafe {
            let (name, help, storage) = (name.as_ptr(), help.as_ptr(), value.as_ptr().cast());
            let register = ompi().mca_base_component_var_register;
            register(
                component,
                name,
                help,
                TYPE_STRING,
                ptr::null_mut(),
                0,
                0,
                LEVEL_USER_BASIC,
                SCOPE_READONLY,
                storage,
            );
        }
    }
}

fn get_setting_text(name: &str) -> String {
    let index = TABLE.iter().position(|setting| setting.name == name);
    // SAFETY: Open MPI keeps a registered string until the component closes.
    index.and_then(|index| unsafe { copy_c_string(VALUES[index].load(Relaxed)) }).unwrap_or_default()
}

pub fn read() -> Result<Settings> {
    reject_unknown_names()?;
    settings::parse_settings(get_setting_text)
}

/// Returns the default settings with only the setting `name` read, so that an error in another does not matter.
pub fn read_one(name: &str) -> Result<Settings> {
    let mut settings = Settings::default();
    settings.set(name, &get_setting_text(name)).map(|()| settings)
}

/// Open MPI ignores a parameter that is not registered, so a misspelled name would silently have no effect.
fn reject_unknown_names() -> Result<()> {
    let variables = env::vars_os().filter_map(|(name, _)| Some(name.to_str()?.strip_prefix("OMPI_MCA_")?.to_owned()));
    let mut names: Vec<_> = variables.collect();
    // All ranks use the same files, so only rank 0 reads them.
    if ompi().process().name.rank == 0 {
        for file in get_text(c"mca_base_param_files").split(',') {
            let text = String::from_utf8_lossy_owned(fs::read(file).unwrap_or_default());
            names.extend(text.lines().filter_map(|line| Some(line.split_once('=')?.0.trim().to_owned())));
        }
    }
    for name in &names {
        let name = name.strip_prefix("ompi_").unwrap_or(name);
        if let Some(name) = name.strip_prefix("pml_tandem_") {
            settings::find_setting(name)?;
        } else if name.starts_with("coll_tandem_") || name.starts_with("tandem_") {
            return Err(Error::Setting(format!(
                "`{name}` is not a setting; the names of settings start with `pml_tandem_`"
            )));
        }
    }
    Ok(())
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn copy_c_string(pointer: *const c_char) -> Option<String> {
    // SAFETY: `pointer` is not null, so the caller guarantees that it is a C string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

fn find_index(name: &CStr) -> Option<c_int> {
    let mut index = 0;
    // SAFETY: the name is a C string, and Open MPI writes one integer.
    (unsafe { (ompi().mca_base_var_find_by_name)(name.as_ptr(), &mut index) } == SUCCESS).then_some(index)
}

/// # Safety
/// Open MPI stores this parameter as a `T`.
pub unsafe fn get_value<T: Copy>(name: &CStr) -> Option<T> {
    let mut storage = ptr::null::<c_void>();
    // SAFETY: the source and its file are optional results, and the storage is read only if there is any.
    unsafe {
        let status = (ompi().mca_base_var_get_value)(find_index(name)?, &mut storage, ptr::null_mut(), ptr::null_mut());
        storage.cast::<T>().as_ref().filter(|_| status == SUCCESS).copied()
    }
}

/// Open MPI's own string parameters that tandem uses.
const TEXT_PARAMETERS: [&CStr; 4] = [c"pml", c"coll", c"osc", c"mca_base_param_files"];

pub fn get_text(name: &CStr) -> String {
    assert!(TEXT_PARAMETERS.contains(&name));
    // SAFETY: Open MPI registers these parameters as strings.
    unsafe { get_value(name).and_then(|pointer| copy_c_string(pointer)) }.unwrap_or_default()
}

pub fn set_text(name: &CStr, value: &str) {
    assert!(TEXT_PARAMETERS.contains(&name));
    let value = CString::new(value).expect("the value of a parameter has no NUL");
    if let Some(index) = find_index(name) {
        let (start, len) = (value.as_ptr().cast(), value.as_bytes_with_nul().len());
        // SAFETY: the parameter is a string, and Open MPI copies the value.
        unsafe { (ompi().mca_base_var_set_value)(index, start, len, SOURCE_SET, ptr::null()) };
    }
}

/// Whether `pml_monitoring_enable` is set, which enables Open MPI's monitoring components.
pub fn is_monitoring_enabled() -> bool {
    const NAME: &CStr = c"pml_monitoring_enable";
    static VALUE: AtomicI32 = AtomicI32::new(0);
    // SAFETY: the parameter is an int, and the static outlives its registration.
    unsafe {
        // `pml/monitoring` registers it only if the `pml` parameter admits that component.
        if get_value::<c_int>(NAME).is_none() {
            let [project, framework, component, name] = [c"ompi", c"pml", c"monitoring", c"enable"].map(CStr::as_ptr);
            let (register, storage) = (ompi().mca_base_var_register, VALUE.as_ptr().cast());
            register(
                project,
                framework,
                component,
                name,
                ptr::null(),
                TYPE_INT,
                ptr::null_mut(),
                0,
                0,
                LEVEL_USER_BASIC,
                SCOPE_READONLY,
                storage,
            );
        }
        get_value::<c_int>(NAME).is_some_and(|mode| mode != 0)
    }
}

pub fn is_verbose() -> bool {
    // SAFETY: a framework's verbosity is an int.
    unsafe { get_value::<c_int>(c"pml_base_verbose") }.is_some_and(|level| level > 0)
}
