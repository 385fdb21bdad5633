//! Runs MPI programs on tandem. All modules share one test binary, to save link time.

mod collectives;
mod communicator_creation;
mod environment;
mod faults;
mod gpu;
mod hang;
mod hosts;
mod mpi_features;
mod one_sided;
mod overlap;
mod pack;
mod point_to_point;
mod profile;
mod random;
mod resources;
mod shared_memory;
mod sharing;
mod ucc;
