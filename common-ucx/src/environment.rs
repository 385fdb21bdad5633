//! Sets environment variables, the only way to reach some parameters of UCX and UCC.
//!
//! `setenv` may free the array that `getenv` is reading on another thread. So a change builds a new array and stores
//! its address in `environ`, and no array or string that was published is ever freed.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, ptr};

unsafe extern "C" {
    safe static environ: AtomicPtr<AtomicPtr<c_char>>;
}

/// Everything that has been published. It is reused, so that repeating the same changes allocates nothing more.
struct Published {
    strings: Vec<&'static CStr>,
    arrays: Vec<&'static [AtomicPtr<c_char>]>,
}

/// Excludes tandem's other threads from configuring a library, so that they do not see temporary variables.
pub struct Environment(MutexGuard<'static, Published>);

impl Environment {
    pub fn lock() -> Self {
        static PUBLISHED: Mutex<Published> = Mutex::new(Published { strings: Vec::new(), arrays: Vec::new() });
        Self(PUBLISHED.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Sets `NAMESPACE_KEY` to `value`, which contains no NUL byte.
    pub fn set_variable(&mut self, namespace: &str, key: &str, value: &str) {
        self.replace_variable(&format!("{namespace}_{key}"), Some(value.as_ref()));
    }

    /// Runs `operation` with `NAMESPACE_KEY` set for each of `parameters`, and then restores those variables.
    pub fn with_variables<T>(
        &mut self,
        namespace: &str,
        parameters: &[(&str, impl AsRef<str>)],
        operation: impl FnOnce() -> T,
    ) -> T {
        let names = parameters.iter().map(|(key, _)| format!("{namespace}_{key}"));
        let saved: Vec<_> = names.map(|name| (env::var_os(&name), name)).collect();
        parameters.iter().for_each(|(key, value)| self.set_variable(namespace, key, value.as_ref()));
        let result = operation();
        saved.iter().for_each(|(value, name)| self.replace_variable(name, value.as_deref()));
        result
    }

    fn replace_variable(&mut self, name: &str, value: Option<&OsStr>) {
        if env::var_os(name).as_deref() == value {
            return;
        }
        let (prefix, old_array) = (format!("{name}="), environ.load(Acquire));
        // SAFETY: `environ` is null or a null-terminated array of C strings. Only `setenv` and its relatives modify
        // that, and their caller must exclude concurrent readers.
        let mut entries: Vec<_> = unsafe {
            (0..)
                .map_while(|index| old_array.as_ref().map(|_| (*old_array.add(index)).load(Relaxed)))
                .take_while(|entry| !entry.is_null())
                .filter(|&entry| !CStr::from_ptr(entry).to_bytes().starts_with(prefix.as_bytes()))
                .collect()
        };
        entries.extend(value.map(|value| self.intern_string([prefix.as_bytes(), value.as_bytes()].concat())));
        entries.push(ptr::null_mut());
        environ.store(self.intern_array(entries).as_ptr().cast_mut(), Release);
    }

    fn intern_string(&mut self, bytes: Vec<u8>) -> *mut c_char {
        let strings = &mut self.0.strings;
        let index = strings.iter().position(|string| string.to_bytes() == bytes).unwrap_or_else(|| {
            strings.push(Box::leak(CString::new(bytes).expect("a variable contains no NUL byte").into()));
            strings.len() - 1
        });
        strings[index].as_ptr().cast_mut()
    }

    /// Compares the current contents, since `setenv` and `unsetenv` modify a published array in place.
    fn intern_array(&mut self, entries: Vec<*mut c_char>) -> &'static [AtomicPtr<c_char>] {
        let arrays = &mut self.0.arrays;
        let is_equal = |array: &&[AtomicPtr<c_char>]| array.iter().map(|entry| entry.load(Relaxed)).eq(entries.clone());
        arrays.iter().copied().find(is_equal).unwrap_or_else(|| {
            arrays.push(Box::leak(entries.into_iter().map(AtomicPtr::new).collect()));
            arrays[arrays.len() - 1]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn temporary_variables_are_restored_and_repeating_them_allocates_nothing() {
        let mut environment = Environment::lock();
        environment.set_variable("RESTORE_TEST", "OLD", "old");
        let read_both = || ["RESTORE_TEST_OLD", "RESTORE_TEST_NEW"].map(|name| env::var(name).ok());
        let array_counts = [(); 4].map(|()| {
            let values = environment.with_variables("RESTORE_TEST", &[("OLD", "1"), ("NEW", "a=b")], read_both);
            assert_eq!(values, [Some("1".into()), Some("a=b".into())]);
            assert_eq!(read_both(), [Some("old".into()), None]);
            environment.0.arrays.len()
        });
        assert_eq!(array_counts[0], array_counts[3]);
    }

    #[test]
    fn array_that_a_reader_has_loaded_is_not_modified() {
        let mut environment = Environment::lock();
        environment.set_variable("READER_TEST", "KEY", "first");
        let array = environ.load(Acquire);
        let length = env::vars_os().count() + 1;
        // SAFETY: the array has one entry for each variable and a terminator, and is never freed.
        let read_entries = || (0..length).map(|index| unsafe { (*array.add(index)).load(Relaxed) }).collect::<Vec<_>>();
        let expected = read_entries();
        (0..100).for_each(|index| environment.set_variable("READER_TEST", &index.to_string(), "added"));
        environment.set_variable("READER_TEST", "KEY", "second");
        assert_eq!(read_entries(), expected);
        assert_eq!(env::var("READER_TEST_KEY").unwrap(), "second");
    }
}
