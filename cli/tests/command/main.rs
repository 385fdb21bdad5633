//! Tests of the command as a user runs it, on a real Open MPI.

mod bench;
mod cache;
mod compare;
mod diagnostics;
mod hosts;
mod install;
mod run;
mod selection;
mod settings;
mod user;
