//! Warnings and errors on standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

/// Prints to standard error with a single write, so that the output of different ranks does not interleave.
pub fn print_message(message: impl Display) {
    _ = std::io::stderr().write_all(format!("tandem: {message}\n").as_bytes());
}

/// Prints an error of `rank`, unless this process has already printed the same message.
pub fn log_error_once(rank: u32, cause: impl Display) {
    /// Bounds the output of a program that handles errors and continues.
    const MAX_MESSAGES: usize = 20;
    static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let (mut logged, cause) = (LOGGED.lock().unwrap(), cause.to_string());
    if logged.len() < MAX_MESSAGES && !logged.contains(&cause) {
        print_message(format_args!("rank {rank}: {cause}"));
        logged.push(cause);
    }
}
