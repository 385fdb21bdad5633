//! The tables in which UCX and UCC declare their parameters.
//!
//! `ucp_config_modify` accepts any value for a transport's key, and an invalid one is later silently ignored.
//! So keys and values are validated here first, with the parser that both libraries use (`ucs/config/parser.h`).

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;

use libloading::os::unix::Library;
use ucx1_sys::{UCS_ERR_INVALID_PARAM, UCS_ERR_NO_ELEM, UCS_OK, ucs_status_t};

use crate::library::{capture_c_output, find_symbol};
use crate::settings::suggest_name;
use crate::{Error, Result};

const PRINT_CONFIG_AND_DOC: c_int = 0b101;

#[repr(C)]
struct Link {
    previous: *const Link,
    next: *const Link,
}

/// The start of `ucs_config_global_list_entry_t`.
#[repr(C)]
struct Entry {
    name: *const c_char,
    prefix: *const c_char,
    fields: *const *const c_char,
    size: usize,
    link: Link,
}

type CStringPointer = *const c_char;
type Fields = *const *const c_char;

enum Setter {
    /// Takes the table's prefix, the key and the value.
    Prefixed(unsafe extern "C" fn(*mut c_void, Fields, CStringPointer, CStringPointer, CStringPointer) -> ucs_status_t),
    /// Takes the key without the table's prefix, and the value.
    Unprefixed(unsafe extern "C" fn(*mut c_void, Fields, CStringPointer, CStringPointer) -> ucs_status_t),
}

pub struct Tables {
    /// "UCX" or "UCC".
    library_name: &'static str,
    entries: Vec<&'static Entry>,
    syntaxes: OnceCell<BTreeMap<String, String>>,
    set_defaults: unsafe extern "C" fn(*mut c_void, Fields) -> ucs_status_t,
    set_value: Setter,
    release: unsafe extern "C" fn(*mut c_void, Fields),
    /// The last argument is a filter, which older releases do not read.
    print: unsafe extern "C" fn(
        *mut libc::FILE,
        CStringPointer,
        *const c_void,
        Fields,
        CStringPointer,
        CStringPointer,
        c_int,
        CStringPointer,
    ),
    push_log_handler: unsafe extern "C" fn(extern "C" fn() -> c_int),
    pop_log_handler: unsafe extern "C" fn(),
}

/// A table that has a key.
pub struct TableInfo {
    /// Such as "tcp transport" or "IB memory domain".
    pub name: String,
    pub prefix: String,
}

fn copy_c_string(pointer: CStringPointer) -> String {
    // SAFETY: an entry's strings are null or static.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned() }
}

/// UCX parses a unitless number only up to the first non-digit, so `8k` would be 8 and `1,000` would be 1.
fn is_parsed_partially(syntax: &str, value: &str) -> bool {
    let is_word = value.bytes().all(|byte| byte.is_ascii_alphabetic());
    let is_valid_number = match syntax.split(':').next().unwrap_or_default() {
        "unsigned integer" => value.parse::<u32>().is_ok(),
        "unsigned long" => value.parse::<u64>().is_ok(),
        "integer" => value.parse::<i32>().is_ok() || value.starts_with("0x"),
        "floating point number" => value.parse::<f64>().is_ok(),
        _ => true,
    };
    !is_word && !is_valid_number
}

/// A log handler that discards the message. The C calling convention allows it to ignore its arguments.
extern "C" fn discard_log_message() -> c_int {
    0
}

impl Tables {
    /// # Safety
    /// `list` names the library's list of tables, to which no other thread is adding. Its modules are loaded.
    /// `has_prefixed_keys` is whether this release of UCX knows keys with their table's prefix.
    pub unsafe fn from_library(
        library: &Library,
        library_name: &'static str,
        list: &str,
        has_prefixed_keys: bool,
    ) -> Result<Self> {
        const SET: &str = "ucs_config_parser_set_value";
        // SAFETY: the types are those of UCX's headers, and each link of the list lies in a static entry.
        unsafe {
            let head: *const Link = find_symbol(library, list)?;
            let links = std::iter::successors(Some((*head).next), |&link| Some((*link).next));
            let entries = links
                .take_while(|&link| link != head)
                .map(|link| &*link.byte_sub(std::mem::offset_of!(Entry, link)).cast::<Entry>())
                .filter(|entry| !entry.fields.is_null() && !(*entry.fields).is_null());
            Ok(Self {
                library_name,
                entries: entries.collect(),
                syntaxes: OnceCell::new(),
                set_defaults: find_symbol(library, "ucs_config_parser_set_default_values")?,
                set_value: if has_prefixed_keys {
                    Setter::Prefixed(find_symbol(library, SET)?)
                } else {
                    Setter::Unprefixed(find_symbol(library, SET)?)
                },
                release: find_symbol(library, "ucs_config_parser_release_opts")?,
                print: find_symbol(library, "ucs_config_parser_print_opts")?,
                push_log_handler: find_symbol(library, "ucs_log_push_handler")?,
                pop_log_handler: find_symbol(library, "ucs_log_pop_handler")?,
            })
        }
    }

    /// Calls `callback` on a scratch copy of a table's values. UCX's logging is suppressed, since every rank would log.
    fn with_defaults<T>(&self, entry: &Entry, callback: impl FnOnce(*mut c_void) -> T) -> Option<T> {
        let mut storage = vec![0u128; entry.size / 16 + 1];
        let values = storage.as_mut_ptr().cast();
        // SAFETY: the storage has the size that the table asks for, and is released only if it was filled.
        unsafe {
            (self.push_log_handler)(discard_log_message);
            let result = ((self.set_defaults)(values, entry.fields) == UCS_OK).then(|| {
                let result = callback(values);
                (self.release)(values, entry.fields);
                result
            });
            (self.pop_log_handler)();
            result
        }
    }

    pub fn list_tables(&self) -> impl Iterator<Item = TableInfo> {
        self.entries
            .iter()
            .map(|entry| TableInfo { name: copy_c_string(entry.name), prefix: copy_c_string(entry.prefix) })
    }

    /// The tables that have `key`; none, if it is unknown. Fails if one of them rejects `value`.
    pub fn find_tables(&self, key: &str, value: &str) -> Result<Vec<TableInfo>> {
        let syntax = self.get_syntaxes().get(key);
        if syntax.is_none() && matches!(self.set_value, Setter::Unprefixed(_)) {
            return Ok(Vec::new());
        }
        let statuses = self.entries.iter().map(|entry| self.try_value(entry, key, value));
        let found: Vec<_> = statuses.zip(self.list_tables()).filter(|(status, _)| *status != UCS_ERR_NO_ELEM).collect();
        if found.iter().any(|(status, _)| *status != UCS_OK)
            || syntax.is_some_and(|syntax| is_parsed_partially(syntax, value))
        {
            let expected = syntax.map_or(String::new(), |syntax| format!(": expected {syntax}"));
            return Err(Error::Setting(format!(
                "invalid value `{value}` for the {} parameter {key}{expected}",
                self.library_name
            )));
        }
        Ok(found.into_iter().map(|(_, table)| table).collect())
    }

    fn try_value(&self, entry: &Entry, key: &str, value: &str) -> ucs_status_t {
        let attempt = |key: &str| {
            let (Ok(key), Ok(value)) = (CString::new(key), CString::new(value)) else { return UCS_ERR_INVALID_PARAM };
            // SAFETY: the values are this table's, and the strings are terminated.
            let set = |values| unsafe {
                match self.set_value {
                    Setter::Prefixed(set) => set(values, entry.fields, entry.prefix, key.as_ptr(), value.as_ptr()),
                    Setter::Unprefixed(set) => set(values, entry.fields, key.as_ptr(), value.as_ptr()),
                }
            };
            self.with_defaults(entry, set).unwrap_or(UCS_ERR_NO_ELEM)
        };
        match (&self.set_value, key.strip_prefix(&copy_c_string(entry.prefix))) {
            (Setter::Unprefixed(_), Some(unprefixed_key)) if unprefixed_key != key => match attempt(unprefixed_key) {
                // An inherited key uses the prefix of its parent table.
                UCS_ERR_NO_ELEM => {
                    let keys_with_suffix =
                        self.get_syntaxes().keys().filter(|known| known.ends_with(&format!("_{unprefixed_key}")));
                    let mut statuses = keys_with_suffix.map(|known| attempt(known));
                    statuses.find(|&status| status != UCS_ERR_NO_ELEM).unwrap_or(UCS_ERR_NO_ELEM)
                }
                status => status,
            },
            _ => attempt(key),
        }
    }

    pub fn make_unknown_key_error(&self, key: &str) -> Error {
        let suggestion = suggest_name(key, self.get_syntaxes().keys().map(String::as_str));
        Error::Setting(format!("{} has no parameter `{key}`{suggestion}", self.library_name))
    }

    /// Every key, with a description of its values. The fields' own layout differs between releases.
    pub fn get_syntaxes(&self) -> &BTreeMap<String, String> {
        self.syntaxes.get_or_init(|| self.read_syntaxes())
    }

    fn read_syntaxes(&self) -> BTreeMap<String, String> {
        let mut syntaxes = BTreeMap::new();
        for entry in &self.entries {
            let print = |values: *mut c_void| {
                // SAFETY: the values are this table's, and the stream is open.
                capture_c_output(|stream| unsafe {
                    let (title, key_prefix) = (c"".as_ptr(), c"KEY_".as_ptr());
                    (self.print)(
                        stream,
                        title,
                        values,
                        entry.fields,
                        entry.prefix,
                        key_prefix,
                        PRINT_CONFIG_AND_DOC,
                        null(),
                    );
                })
            };
            let mut syntax = "";
            for line in self.with_defaults(entry, print).unwrap_or_default().lines() {
                let keys = match line.strip_prefix("# ").and_then(|comment| comment.split_once(':')) {
                    Some(("syntax", description)) => {
                        syntax = description.trim();
                        continue;
                    }
                    Some(("inherits", keys)) => keys,
                    _ => line.split('=').next().filter(|_| !line.starts_with('#')).unwrap_or_default(),
                };
                let keys = keys.split(',').filter_map(|key| key.trim().strip_prefix("KEY_"));
                syntaxes.extend(keys.map(|key| (key.to_owned(), syntax.to_owned())));
            }
        }
        syntaxes
    }
}
