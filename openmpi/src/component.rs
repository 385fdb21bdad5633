//! The structures that Open MPI looks up when it loads the library.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::abi::{
    self, CollComponent, Component, OPAL_ERR_NOT_AVAILABLE, OscComponent, PartComponent, PmlComponent, SUCCESS,
};
use crate::error::print_message;
use crate::ompi::{Ompi, ompi};
use crate::{
    coll, component_list, disable, lifecycle, osc, parameters, part, performance_variables, selection, series,
};

const fn pad_with_nul<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [0; N];
    field.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    field
}

const fn parse_version_field(text: &str) -> c_int {
    let Ok(number) = c_int::from_str_radix(text, 10) else { panic!("a version field is not an integer") };
    number
}

/// The versions of Open MPI and of the framework are set at registration, when the series is known.
const fn make_component(framework: &str) -> Component {
    Component {
        mca_version: abi::MCA_VERSION,
        project: pad_with_nul("ompi"),
        project_version: [0; 3],
        framework: pad_with_nul(framework),
        framework_version: [0; 3],
        name: pad_with_nul("tandem"),
        version: [
            parse_version_field(env!("CARGO_PKG_VERSION_MAJOR")),
            parse_version_field(env!("CARGO_PKG_VERSION_MINOR")),
            parse_version_field(env!("CARGO_PKG_VERSION_PATCH")),
        ],
        open: None,
        close: None,
        query: None,
        register: None,
        flags_and_reserved: [0; 8],
        metadata: [0; 9],
    }
}

#[unsafe(no_mangle)]
static mut mca_pml_tandem_component: PmlComponent = PmlComponent {
    base: Component { register: Some(register_pml), open: Some(selection::open), ..make_component("pml") },
    init,
    finalize: Some(finalize),
};

#[unsafe(no_mangle)]
static mut mca_coll_tandem_component: CollComponent = CollComponent {
    base: Component { register: Some(register_coll), ..make_component("coll") },
    init_query: coll::init_query,
    comm_query: coll::comm_query,
};

#[unsafe(no_mangle)]
static mut mca_osc_tandem_component: OscComponent = OscComponent {
    base: Component { register: Some(register_osc), ..make_component("osc") },
    init: osc::init,
    query: osc::query,
    select: osc::select,
    finalize: osc::finalize,
};

#[unsafe(no_mangle)]
static mut mca_part_tandem_component: PartComponent = PartComponent {
    base: Component { register: Some(register_part), open: Some(part::open), ..make_component("part") },
    init: part::init,
    finalize: None,
};

/// Sets the versions that Open MPI checks after it has registered `component`.
///
/// # Safety
/// Open MPI is registering `component`, which it does on one thread.
unsafe fn set_versions(component: *mut Component, framework_version: [c_int; 3]) {
    let [major, minor, _] = ompi().version.map(|field| field as c_int);
    // SAFETY: the caller guarantees exclusive access.
    unsafe { ((*component).project_version, (*component).framework_version) = ([major, minor, 0], framework_version) };
}

/// Only this component reports an unsupported Open MPI, so that the message appears once.
unsafe extern "C" fn register_pml() -> c_int {
    let Ok(ompi) = Ompi::bind(series::ALL).inspect_err(|cause| print_message(cause)) else {
        return OPAL_ERR_NOT_AVAILABLE;
    };
    // SAFETY: Open MPI calls this function while it registers the framework's components.
    unsafe {
        let component = &raw mut mca_pml_tandem_component.base;
        set_versions(component, ompi.interface.pml_version);
        parameters::register(&*component);
        performance_variables::register(&*component);
        disable::read_setting();
        disable::load_stock_components(ompi.ompi_pml_base_framework, c"pml");
    }
    SUCCESS
}

unsafe extern "C" fn register_coll() -> c_int {
    let Ok(ompi) = Ompi::bind(series::ALL) else { return OPAL_ERR_NOT_AVAILABLE };
    // SAFETY: Open MPI calls this function while it registers the framework's components, and has loaded only those
    // that are listed.
    unsafe {
        set_versions(&raw mut mca_coll_tandem_component.base, ompi.interface.coll_version);
        disable::load_stock_components(ompi.ompi_coll_base_framework, c"coll");
        if let Some(required) = ompi.interface.required_coll_component
            && let Some(list) = component_list::find_explicit_list(c"coll")
            && !component_list::contains_component(&list, required)
        {
            component_list::load_components(
                ompi.ompi_coll_base_framework,
                c"coll",
                required,
                &format!("{list},{required}"),
            );
        }
    }
    SUCCESS
}

unsafe extern "C" fn register_osc() -> c_int {
    let Ok(ompi) = Ompi::bind(series::ALL) else { return OPAL_ERR_NOT_AVAILABLE };
    // SAFETY: Open MPI calls this function while it registers the framework's components.
    unsafe {
        set_versions(&raw mut mca_osc_tandem_component.base, ompi.interface.osc_version);
        disable::load_stock_components(ompi.ompi_osc_base_framework, c"osc");
    }
    SUCCESS
}

unsafe extern "C" fn register_part() -> c_int {
    let framework = Ompi::bind(series::ALL).ok().and_then(|ompi| ompi.interface.part_framework);
    let Some((version, _)) = framework else { return OPAL_ERR_NOT_AVAILABLE };
    // SAFETY: Open MPI calls this function while it registers the framework's components.
    unsafe { set_versions(&raw mut mca_part_tandem_component.base, version) };
    SUCCESS
}

unsafe extern "C" fn init(priority: *mut c_int, progress_threads: bool, threads: bool) -> *const c_void {
    let Some(tandem_priority) = selection::try_init(threads) else { return ptr::null() };
    // SAFETY: the arguments are those of Open MPI's call.
    unsafe { ompi().interface.series.start_stock_transports(progress_threads, threads) };
    // SAFETY: Open MPI passes a writable `priority`.
    unsafe { *priority = tandem_priority };
    ompi().interface.pml_module
}

/// Also runs when Open MPI has selected another PML.
unsafe extern "C" fn finalize() -> c_int {
    lifecycle::finalize();
    SUCCESS
}
