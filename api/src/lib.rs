//! Messages and collectives for a runtime that is not Open MPI.
//!
//! The runtime supplies its rank, an out-of-band allgather and the layouts of its datatypes.
//!
//! ```no_run
//! use tandem_api::{Collectives, Config, Layout, Operation, World};
//!
//! // A job of one rank. With more, the exchange returns every rank's bytes in rank order.
//! let mut config = Config::new(0, 1);
//! config.set("ucx", "TCP_TX_SEG_SIZE=32k")?.set("ucx", "RNDV_THRESH=64k")?;
//! let world = World::join(config, |local| Ok(local.to_vec()))?;
//!
//! let column = world.datatype(Layout::vector(3, 1, 3, &Layout::bytes(8)?)?);
//! let (matrix, mut middle) = ([1., 2., 3., 4., 5., 6., 7., 8., 9.], [0f64; 3]);
//! world.scope(|transfers| {
//!     transfers.send(column.view(&matrix, 1, 1)?, 0, 7)?;
//!     transfers.receive(&mut middle, 0, 7)
//! })?;
//! assert_eq!(middle, [2., 5., 8.]);
//!
//! world.allreduce(Operation::Sum, &mut middle)?;
//! world.leave()?;
//! # Ok::<(), tandem_api::Error>(())
//! ```

mod collectives;
mod error;
mod messages;
mod reducer;
mod scope;
mod typed_operator;
mod view;
mod world;

pub use collectives::Collectives;
pub use messages::Halo;
pub use reducer::{Function, Number, Reducer};
pub use scope::Scope;
pub use tandem_common_ucx::Counters;
pub use tandem_common_ucx::gpu::Stream;
pub use tandem_common_ucx::settings::Settings;
pub use tandem_datatype::reduce::{Operation, Scalar};
pub use tandem_datatype::{Distribution, Layout, LayoutError, Order};
pub use tandem_standalone::{Config, Error, Result, Spread, Status, TransportError};
pub use view::{Datatype, View, ViewMut};
pub use world::World;

/// The internal layers are reachable neither by path nor through the supertraits.
///
/// ```compile_fail,E0432
/// use tandem_api::raw;
/// ```
///
/// ```compile_fail,E0624
/// fn leak<'a>(world: impl tandem_api::Collectives<'a>) {
///     world.submit("leak", |_, _, _| Ok(None));
/// }
/// ```
///
/// ```compile_fail,E0624
/// fn leak(reducer: impl tandem_api::Reducer<u8>, world: &tandem_api::World) {
///     reducer.to_reduction(world);
/// }
/// ```
///
/// ```compile_fail,E0616
/// fn leak(error: tandem_api::TransportError) {
///     error.0;
/// }
/// ```
#[cfg(doctest)]
struct InternalsAreUnreachable;
