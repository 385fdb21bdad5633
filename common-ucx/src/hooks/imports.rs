//! Makes a library call another function in place of one that it imports.

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::{io, ptr};

use libloading::os::unix::{Library, RTLD_LAZY};
use plthook::{ObjectFile, Symbol};

/// Makes `library` call each replacement instead of the imported function of that name, in this order.
///
/// # Safety
/// Each replacement has the type of its original, and is correct even if the later ones cannot be installed.
pub unsafe fn replace_imports(library: Library, replacements: &[(&str, *const c_void)]) -> Result<(), plthook::Error> {
    // SAFETY: the handle is never closed, and the caller guarantees the types.
    unsafe {
        let imports = ObjectFile::open_by_handle(library.into_raw())?;
        replacements
            .iter()
            .try_for_each(|&(name, function)| imports.replace(name, function).map(|mut old| old.discard()))
    }
}

/// The paths of the loaded objects. That of the program is empty.
fn list_loaded_objects() -> Vec<OsString> {
    unsafe extern "C" fn add_path(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a name, and the argument is the vector below.
        unsafe {
            let path = OsStr::from_bytes(CStr::from_ptr((*info).dlpi_name).to_bytes());
            (*paths.cast::<Vec<OsString>>()).push(path.to_owned());
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback expects this vector.
    unsafe { libc::dl_iterate_phdr(Some(add_path), (&raw mut paths).cast()) };
    paths
}

/// In every loaded object that resolves `marker_name`, rebinds each name that resolves to its old function. Returns the
/// causes of the failures.
///
/// # Safety
/// Each new function has the type of the old one, and stays loaded.
pub unsafe fn replace_imports_everywhere(
    marker_name: &str,
    replacements: &[(String, *const c_void, *const c_void)],
) -> Vec<String> {
    // SAFETY: the address is only compared.
    let resolve = |scope: &Library, name: &str| Some(*unsafe { scope.get::<*const c_void>(name.as_bytes()) }.ok()?);
    let replace = |path: &OsStr| -> Result<(), plthook::Error> {
        // SAFETY: `RTLD_NOLOAD` opens only a loaded object, so no initializer runs.
        let opened =
            unsafe { Library::open(Some(path).filter(|path| !path.is_empty()), RTLD_LAZY | libc::RTLD_NOLOAD) };
        // Only the program and the dependents of the defining library resolve a name in their own scope.
        let Some(library) = opened.ok().filter(|library| resolve(library, marker_name).is_some()) else {
            return Ok(());
        };
        let imports = if path.is_empty() { ObjectFile::open_main_program() } else { ObjectFile::open_file(path) }?;
        // Each search of a large library's relocations takes milliseconds, so one finds all names.
        let find_replacement =
            |symbol: Symbol| replacements.iter().find(|(name, ..)| name.as_bytes() == symbol.name.to_bytes());
        for (name, old, new) in imports.symbols().filter_map(find_replacement).collect::<Vec<_>>() {
            if resolve(&library, name).map(|local| resolve(&Library::this(), name).unwrap_or(local)) == Some(*old) {
                // SAFETY: the caller guarantees the type.
                unsafe { imports.replace(name, *new) }?.discard();
            }
        }
        Ok(())
    };
    let describe = |path: &OsStr, cause| format!("cannot rebind the imports of `{}`: {cause}", path.display());
    list_loaded_objects().iter().filter_map(|path| Some(describe(path, replace(path).err()?))).collect()
}

/// Makes the dynamic linker resolve each name of the function `old` to `new`, for `dlsym` and for objects loaded later.
///
/// # Safety
/// `new` has the type of `old`, and stays loaded. No other thread is resolving these names.
pub unsafe fn replace_exports(old: *const c_void, new: *const c_void) -> io::Result<()> {
    const RTLD_DL_SYMENT: c_int = 1;
    // The symbol table is read-only, which a write through this file ignores.
    let memory = File::options().write(true).open("/proc/self/mem")?;
    loop {
        // SAFETY: a zeroed `Dl_info` is valid, and the loader stores a pointer to a symbol of a loaded object.
        unsafe {
            let (mut info, mut symbol) = (std::mem::zeroed::<libc::Dl_info>(), ptr::null_mut::<libc::Elf64_Sym>());
            let is_found = libc::dladdr1(old, &mut info, (&raw mut symbol).cast(), RTLD_DL_SYMENT) != 0;
            if !is_found || symbol.is_null() || info.dli_saddr.cast_const() != old {
                return Ok(());
            }
            let value = (*symbol).st_value.wrapping_add(new.addr().wrapping_sub(old.addr()) as u64);
            memory.write_all_at(&value.to_ne_bytes(), (&raw const (*symbol).st_value).addr() as u64)?;
        }
    }
}
