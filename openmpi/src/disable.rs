//! The `disable` setting, where the `pml`, `coll` or `osc` parameter names tandem and so excludes the stock components.

use std::ffi::CStr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::Framework;
use crate::{component_list, parameters};

/// Open MPI deregisters tandem's parameters when it unloads the PML component, which precedes loading the coll
/// component.
static IS_DISABLED: AtomicBool = AtomicBool::new(false);

/// Reads the setting, which has just been registered.
pub fn read_setting() {
    IS_DISABLED.store(parameters::read_one("disable").is_ok_and(|settings| settings.disable), Relaxed);
}

pub fn is_disabled() -> bool {
    IS_DISABLED.load(Relaxed)
}

/// If tandem is disabled, loads the components that the parameter `name` excluded, and changes it to `^tandem`.
///
/// # Safety
/// `framework` has that name, and Open MPI is registering its components.
pub unsafe fn load_stock_components(framework: *mut Framework, name: &CStr) {
    if is_disabled()
        && let Some(list) = component_list::find_explicit_list(name)
    {
        // SAFETY: the caller guarantees the framework, and only the listed components are loaded.
        unsafe { component_list::load_components(framework, name, &format!("^{list}"), "^tandem") };
    }
}
