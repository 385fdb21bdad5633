//! Loads stock components that a framework's parameter excludes because it names tandem.

use std::ffi::CStr;

use crate::abi::Framework;
use crate::ompi::ompi;
use crate::parameters;

/// Returns the value of the parameter `name`, if it is a list that includes tandem.
pub fn find_explicit_list(name: &CStr) -> Option<String> {
    Some(parameters::get_text(name)).filter(|list| !list.starts_with('^') && contains_component(list, "tandem"))
}

pub fn contains_component(list: &str, component: &str) -> bool {
    list.split(',').any(|listed| listed == component)
}

/// Loads the components that `additions` selects, and then sets the parameter `name` to `selection`.
///
/// Open MPI registers the loaded components again, and during that [`find_explicit_list`] returns `None`.
///
/// # Safety
/// `framework` has that name, and Open MPI is registering its components. `additions` selects none that is loaded.
pub unsafe fn load_components(framework: *mut Framework, name: &CStr, additions: &str, selection: &str) {
    parameters::set_text(name, additions);
    // SAFETY: this only appends to the list over which Open MPI is iterating.
    unsafe { (ompi().mca_base_framework_components_register)(framework, 0) };
    parameters::set_text(name, selection);
}
