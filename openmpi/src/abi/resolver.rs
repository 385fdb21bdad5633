//! Identifies the libmpi of this process, finds its symbols, and checks the sizes of its classes.

use std::ffi::{CStr, c_int};

use libloading::os::unix::{Library, RTLD_NOW};
use tandem_common_ucx::{Error, Result};

use super::{self as abi, Class, SupportedSeries, Symbols};

const SONAME: &str = "libmpi.so.40";

/// Defines a struct with a field for each function and a pointer to each static, and its constructor `resolve`.
macro_rules! define_symbols {
    (
        $(#[$attribute:meta])* $visibility:vis struct $name:ident;
        $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)*
        $(static $data:ident: $type:ty;)*
    ) => {
        #[allow(non_snake_case)]
        $(#[$attribute])*
        $visibility struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $data: *mut $type,)*
        }

        impl $name {
            pub fn resolve(resolver: &$crate::abi::Resolver) -> tandem_common_ucx::Result<Self> {
                // SAFETY: the macro's arguments are the declarations in Open MPI and PMIx.
                unsafe {
                    Ok(Self {
                        $($function: resolver.find_symbol(stringify!($function))?,)*
                        $($data: resolver.find_symbol(stringify!($data))?,)*
                    })
                }
            }
        }
    };
}
pub(crate) use define_symbols;

pub struct Resolver {
    library: Library,
    /// The library's name and version, such as "Open MPI v4.1.4".
    identity: String,
    pub version: [u32; 3],
}

impl Resolver {
    /// Also returns the element of `supported` that the loaded library belongs to.
    pub fn open(supported: &[SupportedSeries]) -> Result<(Self, &SupportedSeries)> {
        let reject = |cause: &str| {
            let names =
                supported.iter().map(|SupportedSeries { number: [major, minor], .. }| format!("{major}.{minor}.x"));
            Error::Unsupported(format!("{cause}; tandem needs Open MPI {}", names.collect::<Vec<_>>().join(" or ")))
        };
        // SAFETY: `RTLD_NOLOAD` opens only a loaded library, so no initializer runs.
        let library = unsafe { Library::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
        let library = library.unwrap_or_else(|_| Library::this());
        let mut resolver = Self { library, identity: String::new(), version: [0; 3] };
        resolver.identity = resolver.query_identity().ok_or_else(|| reject(&format!("{SONAME} is not loaded")))?;
        resolver.version = parse_version(&resolver.identity).unwrap_or_default();
        match supported.iter().find(|series| resolver.version.starts_with(&series.number)) {
            Some(series) => Ok((resolver, series)),
            None => Err(reject(&format!("this is {}", resolver.identity))),
        }
    }

    fn query_identity(&self) -> Option<String> {
        // MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which exceeds Open MPI's.
        let (mut text, mut len) = (vec![0u8; 8192], 0);
        type GetVersion = unsafe extern "C" fn(*mut u8, *mut c_int) -> c_int;
        // SAFETY: the signature is that of `MPI_Get_library_version`, which may be called at any time.
        unsafe { self.find_symbol::<GetVersion>("PMPI_Get_library_version").ok()?(text.as_mut_ptr(), &mut len) };
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().split([',', '\n']).next()?.to_owned())
    }

    /// A C program's copy relocations move data into the executable, so the global scope is searched first.
    /// Python loads libmpi with `RTLD_LOCAL`, so there only its own handle resolves the symbols.
    ///
    /// # Safety
    /// The symbol is a `T`, or for data `T` is a pointer to it.
    pub unsafe fn find_symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller guarantees the type of the symbol. libmpi outlives its components.
        let symbol =
            unsafe { Library::this().get::<T>(name.as_bytes()).or_else(|_| self.library.get(name.as_bytes())) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::Unsupported(format!("{} has no symbol {name}", self.identity)))
    }

    /// Returns the size of `class`, which is a field of resolved symbols. The error recommends `build_options`.
    pub fn check_size(&self, class: *mut Class, expected_sizes: &[usize], build_options: &str) -> Result<usize> {
        // SAFETY: the pointer is to a static of Open MPI.
        let (name, size) = unsafe { (CStr::from_ptr((*class).name).to_string_lossy(), (*class).size) };
        expected_sizes.contains(&size).then_some(size).ok_or_else(|| {
            Error::Unsupported(format!(
                "{} has a {name} of {size} bytes, expected one of {expected_sizes:?}; tandem needs a build \
                 {build_options}",
                self.identity
            ))
        })
    }

    /// Checks the classes that `abi` defines.
    pub fn check_shared_sizes(&self, symbols: &Symbols, build_options: &str) -> Result<()> {
        let classes = [
            (symbols.ompi_datatype_t_class, size_of::<abi::Datatype>()),
            (symbols.ompi_comm_cid_context_t_class, size_of::<abi::CidContext>()),
            (symbols.ompi_win_t_class, size_of::<abi::Window>()),
            (symbols.ompi_request_t_class, size_of::<abi::Request>()),
            (symbols.ompi_message_t_class, size_of::<abi::Message>()),
        ];
        classes.into_iter().try_for_each(|(class, size)| self.check_size(class, &[size], build_options).map(drop))
    }
}

fn parse_version(identity: &str) -> Option<[u32; 3]> {
    let mut fields = identity.strip_prefix("Open MPI v")?.split(|character: char| !character.is_ascii_digit());
    let mut parse_field = || fields.next()?.parse().ok();
    Some([parse_field()?, parse_field()?, parse_field()?])
}

#[cfg(test)]
mod tests {
    use super::parse_version;

    #[test]
    fn version_is_parsed_with_any_suffix() {
        assert_eq!(parse_version("Open MPI v4.1.7rc1"), Some([4, 1, 7]));
        assert_eq!(parse_version("Open MPI v5.0.11"), Some([5, 0, 11]));
        assert_eq!(parse_version("Open MPI v4.10.0a1"), Some([4, 10, 0]));
        assert_eq!([parse_version("Open MPI v5.0"), parse_version("MPICH Version: 4.1.2")], [None, None]);
    }
}
