//! Adds the name of the failed method to error messages.

use crate::{Error, Result};

/// Runs `body`, and prefixes the message of an [`Error::Argument`] with `call_name`.
#[inline(always)]
pub fn with_call_name<T>(call_name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    #[cold]
    fn add_prefix(call_name: &str, error: Error) -> Error {
        match error {
            Error::Argument(message) => Error::Argument(format!("{call_name}: {message}")),
            other => other,
        }
    }
    body().map_err(|error| add_prefix(call_name, error))
}
