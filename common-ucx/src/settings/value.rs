//! The types of settings, and their parsers.

use std::ffi::CString;
use std::fmt;
use std::path::PathBuf;

use tandem_gpu::Stream;

use crate::hooks::{self, Check};

pub trait Value: Sized {
    const KIND: &str;

    /// `text` is already trimmed. The error describes the expected format.
    fn parse(text: &str) -> Result<Self, String>;
}

impl Value for bool {
    const KIND: &str = "0 or 1";

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "1" | "true" | "t" | "yes" | "y" | "on" | "enabled" => Ok(true),
            "0" | "false" | "f" | "no" | "n" | "off" | "disabled" | "" => Ok(false),
            _ => Err("expected 0 or 1".into()),
        }
    }
}

macro_rules! impl_integer_values {
    ($($type:ty: $range:literal),*) => {$(
        impl Value for $type {
            const KIND: &str = $range;

            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| format!("expected an integer from {}", Self::KIND))
            }
        }
    )*};
}
impl_integer_values!(u8: "0 to 255", u32: "0 to 4294967295");

impl Value for Stream {
    const KIND: &str = "ready, legacy or per-thread";

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_lowercase().replace(['-', '_', ' '], "").as_str() {
            "ready" | "" => Ok(Self::Ready),
            "legacy" => Ok(Self::Legacy),
            "perthread" => Ok(Self::PerThread),
            _ => Err(format!("expected {}", Self::KIND)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Bytes(pub usize);

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Value for Bytes {
    const KIND: &str = "size, such as 32k";

    fn parse(text: &str) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(|digit: char| !digit.is_ascii_digit()).unwrap_or(text.len()));
        let unit = unit.trim().to_lowercase();
        let is_unit = |prefix: &&str| ["", "b", "ib"].iter().any(|suffix| unit == format!("{prefix}{suffix}"));
        let shift = ["", "k", "m", "g"].iter().position(is_unit).map(|index| 10 * index);
        let bytes = number.parse::<usize>().ok().zip(shift).and_then(|(number, shift)| number.checked_mul(1 << shift));
        let bytes = bytes.filter(|&bytes| bytes <= 2 << 30);
        bytes.map(Self).ok_or_else(|| "expected a whole number with an optional k, m or g, of at most 2g".into())
    }
}

impl Value for String {
    const KIND: &str = "text";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
}

impl Value for Option<PathBuf> {
    const KIND: &str = "file";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Some(text).filter(|path| !path.is_empty()).map(Into::into))
    }
}

impl Value for Vec<String> {
    const KIND: &str = "list";

    fn parse(text: &str) -> Result<Self, String> {
        let names = text.split(|character: char| ",;".contains(character) || character.is_whitespace());
        Ok(names.filter(|name| !name.is_empty()).map(String::from).collect())
    }
}

/// Parameters of UCX or UCC. Keys are upper case, and the last value of a key takes precedence.
impl Value for Vec<(String, String)> {
    const KIND: &str = "KEY=VALUE;...";

    fn parse(text: &str) -> Result<Self, String> {
        let pair = |item: &str| {
            let (key, value) = item.split_once('=').unwrap_or_default();
            let (key, value) = (key.trim().to_uppercase().replace('-', "_"), value.trim());
            let key = key.strip_prefix("UCX_").or(key.strip_prefix("UCC_")).unwrap_or(&key);
            // UCX would interpret other characters as a glob pattern.
            if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
                return Err(format!("`{item}` is not of the form KEY=VALUE"));
            }
            // UCX parses a number up to the first non-digit, so it would silently ignore a second pair.
            let is_pair_start = |word: &str| {
                word.split_once('=').is_some_and(|(key, _)| key.contains('_') && !key.contains([':', '@']))
            };
            if value.split([',', ' ']).skip(1).any(is_pair_start) {
                return Err(format!("`{item}` appears to contain two pairs; put `;` between them"));
            }
            if value.contains('\0') {
                return Err(format!("the value of {key} contains a NUL byte"));
            }
            Ok((key.to_owned(), value.to_owned()))
        };
        text.split([';', '\n']).map(str::trim).filter(|item| !item.is_empty()).map(pair).collect()
    }
}

/// A list of lower-case names. A leading `^` makes it an exclusion list.
#[derive(Clone, Debug, PartialEq)]
pub struct Names {
    pub(crate) excludes: bool,
    pub(crate) names: Vec<String>,
}

impl Names {
    /// A name in the list may be a shell pattern, or `any`.
    pub(crate) fn matches(&self, name: &str) -> bool {
        let matches = |pattern: &str| match (CString::new(pattern), CString::new(name)) {
            // SAFETY: both strings are NUL-terminated.
            (Ok(pattern), Ok(name)) => unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 },
            _ => false,
        };
        self.names.iter().any(|pattern| pattern == "any" || matches(pattern)) != self.excludes
    }
}

impl Value for Names {
    const KIND: &str = "list, or ^list";

    fn parse(text: &str) -> Result<Self, String> {
        let (excludes, list) = text.strip_prefix('^').map_or((false, text), |list| (true, list));
        if list.contains('^') {
            return Err("`^` is allowed only once, before the whole list".into());
        }
        Ok(Self { excludes, names: Value::parse(&list.to_lowercase())? })
    }
}

impl fmt::Display for Names {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.excludes { "^" } else { "" }, self.names.join(","))
    }
}

impl Value for hooks::Overrides {
    const KIND: &str = Names::KIND;

    fn parse(text: &str) -> Result<Self, String> {
        let Names { excludes, names } = Names::parse(&text.replace('_', "-"))?;
        let known: Vec<_> =
            hooks::ALL.iter().filter(|hook| hook.check == Check::Version).map(|hook| hook.name).collect();
        match names.iter().find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(format!("`{name}` is not one of {}", known.join(", "))),
            None => Ok(Self { disables: excludes, names }),
        }
    }
}
