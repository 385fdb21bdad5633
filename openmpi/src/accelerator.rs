//! Open MPI's accelerator framework, which reports whether an address is in device memory.

use std::ffi::{CStr, c_int};

use tandem_common_ucx::gpu::{Accelerator, MemoryKind};

use crate::abi::UNIFIED_MEMORY;
use crate::ompi::ompi;

/// Returns the selected accelerator. Open MPI selects it before opening any PML, and selects `null` if it has no
/// component for this machine or if `opal_cuda_support` is off.
pub fn get_selected() -> Option<Accelerator> {
    match get_component_name() {
        "null" => None,
        "cuda" => Some(Accelerator { is_cuda: true, get_memory_kind: get_cuda_memory_kind }),
        _ => Some(Accelerator { is_cuda: false, get_memory_kind: get_other_memory_kind }),
    }
}

fn get_component_name() -> &'static str {
    let Some(framework) = ompi().interface.accelerator else { return "null" };
    // SAFETY: Open MPI writes this static only during initialization.
    let name = unsafe { &(*framework.selected_component).name };
    CStr::from_bytes_until_nul(name).ok().and_then(|name| name.to_str().ok()).unwrap_or("null")
}

/// Returns the result of `check_addr` and its flags.
fn check_address(address: *const u8) -> (c_int, u64) {
    let (mut device, mut flags) = (0, 0);
    let framework = ompi().interface.accelerator.expect("an accelerator component is selected");
    // SAFETY: the component stays loaded until the common module has closed, and does not dereference `address`.
    (unsafe { (*framework.module)(address, &mut device, &mut flags) }, flags)
}

fn get_cuda_memory_kind(address: *const u8) -> MemoryKind {
    match check_address(address) {
        (0, 0) => MemoryKind::Host,
        (1.., _) => MemoryKind::Cuda,
        _ => MemoryKind::Unknown,
    }
}

/// Another vendor's unified memory is not rejected, because the CPU can access it.
fn get_other_memory_kind(address: *const u8) -> MemoryKind {
    match check_address(address) {
        (1.., flags) if flags & UNIFIED_MEMORY == 0 => MemoryKind::OtherVendor(get_component_name()),
        _ => MemoryKind::Unknown,
    }
}
