//! `libtandem.so`: the C API. It also exports the components of `tandem-openmpi`.

#![allow(non_camel_case_types, reason = "the header uses these names")]

mod callbacks;
mod checks;
mod collectives;
mod datatype;
mod handles;
mod messages;
mod mpi;
mod released;
mod runtime;
mod status;
mod stream;
mod struct_size;
mod table;
mod transfers;
