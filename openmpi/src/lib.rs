//! tandem's Open MPI components: Open MPI's structures and calling conventions, without any algorithm.
//!
//! Every entry point is `extern "C"`, so a panic aborts with its message and never unwinds into Open MPI.

mod abi;
mod accelerator;
mod class_hook;
mod coll;
mod communicator;
mod component;
mod component_list;
mod datatype;
mod disable;
mod error;
pub mod external;
mod lifecycle;
mod memory_hooks;
mod object_ref;
mod ompi;
mod operator;
mod osc;
mod pack;
mod parameters;
mod part;
mod performance_variables;
mod pmix;
mod pml;
mod profile;
mod repair;
mod request;
mod retire;
mod runtime;
mod selection;
mod series;
mod session;
mod status;
mod wait;
mod windows;
