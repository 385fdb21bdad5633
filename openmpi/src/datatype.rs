//! Compiles Open MPI's description of a datatype, and evicts the result when the datatype is freed.

use std::ffi::CStr;

use tandem_common_ucx::{Datatype, Description, Error, Result};
use tandem_datatype::{Builder, Plan, Strided};

use crate::abi::{self, Class, Destructor, Entry, FIRST_BASIC_TYPE_ID, Object};
use crate::ompi::ompi;
use crate::{class_hook, session};

/// Up to this many entries, a `Builder` is fast enough, so the one-pass path is not tried.
const MAX_SHORT_LIST_ENTRIES: usize = 32;

/// The names and sizes of Open MPI's basic types, indexed by id. New releases append to the list.
pub fn list_basic_types() -> Vec<(String, usize)> {
    let mut types = vec![(String::new(), 0); FIRST_BASIC_TYPE_ID];
    loop {
        // SAFETY: the table ends with the entry `OPAL_UNAVAILABLE`, at which the loop returns.
        let (name, size) = unsafe {
            let basic = *ompi().opal_datatype_basicDatatypes.add(types.len());
            (CStr::from_ptr((&raw const (*basic).basic_name).cast()).to_string_lossy().into_owned(), (*basic).size)
        };
        if name == "OPAL_UNAVAILABLE" {
            return types;
        }
        types.push((name, size));
    }
}

pub struct DatatypeCompiler {
    basic_sizes: Vec<usize>,
    /// Open MPI's datatype class with `evict_datatype` as an extra destructor. Assigning this class to a compiled
    /// datatype costs one store, whereas an MPI attribute would allocate a hash table.
    evicting_class: &'static Class,
}

// SAFETY: the only pointers are in the class, which is leaked and never modified.
unsafe impl Send for DatatypeCompiler {}
// SAFETY: the class is never modified, so threads only read it.
unsafe impl Sync for DatatypeCompiler {}

unsafe extern "C" fn evict_datatype(datatype: *mut Object) {
    if let Some(session) = session::current() {
        // SAFETY: this is the first destructor, so the datatype is still intact, and its reference count is zero.
        unsafe { session.common_module.convertor().evict(Datatype(datatype.cast())) };
    }
}

impl DatatypeCompiler {
    pub fn new(basic_types: &[(String, usize)]) -> Self {
        let class = ompi().ompi_datatype_t_class;
        // SAFETY: the destructor array of an initialized class is null-terminated.
        let evicting_class = unsafe {
            (ompi().opal_class_initialize)(class);
            let ompi_destructors = class_hook::list_functions((*class).destructors, None);
            let destructors: Vec<Destructor> =
                [Some(evict_datatype as _)].into_iter().chain(ompi_destructors).chain([None]).collect();
            // Leaked, since Open MPI may free a datatype after the session is finalized.
            Box::leak(Box::new(Class { destructors: destructors.leak().as_ptr(), ..*class }))
        };
        Self { basic_sizes: basic_types.iter().map(|&(_, size)| size).collect(), evicting_class }
    }

    /// # Safety
    /// `datatype` points to a datatype that has not been freed.
    pub unsafe fn describe(&self, datatype: *mut abi::Datatype) -> Result<Description> {
        // SAFETY: a valid datatype has `used` entries, and only its final `OBJ_RELEASE` reads its class.
        unsafe {
            let abi::Description { used, entries, .. } = (*datatype).description;
            let entries = if (*datatype).size == 0 { &[] } else { std::slice::from_raw_parts(entries, used) };
            let extent = (*datatype).upper_bound.wrapping_sub((*datatype).lower_bound);
            let plan = compile_index_list(entries, &self.basic_sizes, (*datatype).size, extent)
                .map_or_else(|| compile_entries(entries, &self.basic_sizes, extent), Ok)?;
            if plan.size() != (*datatype).size {
                return Err(Error::Runtime(format!(
                    "Open MPI's description of a datatype covers {} bytes; expected the datatype's size, {}",
                    plan.size(),
                    (*datatype).size
                )));
            }
            if (*datatype).object.class == ompi().ompi_datatype_t_class {
                (*datatype).object.class = self.evicting_class;
            }
            Ok(Description { plan, derived: !ompi().is_predefined(&*datatype) })
        }
    }
}

/// Compiles a long list of one basic type in one pass. Open MPI has already merged its adjacent blocks.
fn compile_index_list(entries: &[Entry], basic_sizes: &[usize], size: usize, extent: isize) -> Option<Plan> {
    let kind = entries.get(MAX_SHORT_LIST_ENTRIES)?.kind;
    let basic_size = *basic_sizes.get(usize::from(kind))?;
    let group = |entry: &Entry| Strided {
        offset: entry.displacement,
        len: if entry.kind == kind && entry.block_len < 1 << 30 { entry.block_len * basic_size } else { 0 },
        count: entry.count as usize,
        stride: entry.extent,
    };
    Builder::compile_index_list(entries.iter().map(group), size, extent)
}

/// Compiles the description that the type constructors built. Open MPI's optimized description obscures the shapes.
fn compile_entries(entries: &[Entry], basic_sizes: &[usize], extent: isize) -> Result<Plan> {
    let mut builder = Builder::new();
    builder.reserve(entries.len());
    for entry in entries {
        match (entry.kind, basic_sizes.get(usize::from(entry.kind))) {
            (abi::ENTRY_LOOP, _) => builder.begin_repeat(entry.block_len as u32 as usize, entry.displacement),
            (abi::ENTRY_END_LOOP, _) => builder.end_repeat(),
            (_, Some(&size)) => {
                builder.add_blocks(
                    entry.displacement,
                    entry.block_len.saturating_mul(size),
                    entry.count as usize,
                    entry.extent,
                );
            }
            (kind, None) => {
                return Err(Error::Unsupported(format!("a datatype contains the unknown basic type id {kind}")));
            }
        }
    }
    Ok(builder.finish(extent)?)
}

#[cfg(test)]
mod tests;
