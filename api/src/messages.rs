//! Blocking point-to-point calls.

use bytemuck::Pod;

use crate::error::with_call_name;
use crate::{Datatype, Result, Scope, Status, View, ViewMut, World};

/// One face of a halo exchange: one element of `datatype` whose origin is the grid's item `start`.
#[derive(Clone, Copy)]
pub struct Halo<'a> {
    pub datatype: &'a Datatype<'a>,
    pub start: usize,
    pub peer: u32,
    pub tag: i32,
}

impl World {
    /// Returns when `data` may be modified, which may be only after the destination has received it.
    #[inline]
    pub fn send<'a>(&self, data: impl Into<View<'a>>, destination: u32, tag: i32) -> Result<()> {
        with_call_name("send", || {
            // SAFETY: a `View` is readable for its lifetime, and the call blocks.
            unsafe { self.session.send(data.into().to_region(self)?, destination, tag) }
        })
    }

    /// A source or tag of `None` is a wildcard. A message longer than `data` is an error.
    #[inline]
    pub fn receive<'a>(
        &self,
        data: impl Into<ViewMut<'a>>,
        source: impl Into<Option<u32>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Status> {
        with_call_name("receive", || {
            // SAFETY: a `ViewMut` is writable for its lifetime, any bytes are a valid `Pod` value, and the call blocks.
            unsafe { self.session.receive(data.into().0.to_region(self)?, source.into(), tag.into()) }
        })
    }

    /// Returns the status of the message that a receive would match now, if any.
    pub fn probe(&self, source: impl Into<Option<u32>>, tag: impl Into<Option<i32>>) -> Result<Option<Status>> {
        with_call_name("probe", || self.session.probe(source.into(), tag.into()))
    }

    /// Sends and receives parts of one grid concurrently. The parts may interleave, which slice borrows cannot express.
    /// Bytes in which a receive overlaps another part get unspecified values.
    ///
    /// ```no_run
    /// # use tandem_api::{Config, Halo, Layout, World};
    /// # let world = World::join(Config::new(0, 1), |local| Ok(local.to_vec()))?;
    /// # let (left, right) = (0, 0);
    /// let mut grid = [0f32; 6 * 6];
    /// let column = world.datatype(Layout::vector(6, 1, 6, &Layout::bytes(4)?)?);
    /// let face = |start, peer, tag| Halo { datatype: &column, start, peer, tag };
    /// world.exchange(&mut grid, &[face(1, left, 0), face(4, right, 1)], &[face(5, right, 0), face(0, left, 1)])?;
    /// # Ok::<(), tandem_api::Error>(())
    /// ```
    pub fn exchange<'a, T: Pod>(&'a self, grid: &'a mut [T], sends: &[Halo<'a>], receives: &[Halo<'a>]) -> Result<()> {
        with_call_name("exchange", || {
            let ViewMut(bytes) = grid.into();
            let view = |halo: &Halo<'a>| halo.datatype.create_view(bytes, halo.start.saturating_mul(size_of::<T>()), 1);
            let mut transfers = Scope::new(self);
            receives.iter().try_for_each(|halo| transfers.receive(ViewMut(view(halo)?), halo.peer, halo.tag))?;
            sends.iter().try_for_each(|halo| transfers.send(view(halo)?, halo.peer, halo.tag))?;
            transfers.wait_all(drop)
        })
    }
}
