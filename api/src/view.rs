//! Borrowed memory, as bytes or through a datatype whose bounds have been checked.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use tandem_standalone::{self as standalone, RankBlocks, Region, make_argument_error};

use crate::error::with_call_name;
use crate::{Error, Layout, Result, World};

/// A layout that one [`World`] compiles once, on first use.
#[derive(Clone)]
pub struct Datatype<'w> {
    pub(crate) raw: Arc<standalone::Datatype>,
    pub(crate) world: PhantomData<&'w World>,
}

/// Memory to send. A reference to a slice, array or vector of plain data converts to one.
#[derive(Clone, Copy)]
pub struct View<'a> {
    base: *const u8,
    /// The number of `datatype` elements, or without a datatype the number of items of `item_size` bytes.
    count: usize,
    item_size: usize,
    datatype: Option<&'a standalone::Datatype>,
    memory: PhantomData<&'a [u8]>,
}

/// Memory to receive into. A mutable reference to a slice, array or vector of plain data converts to one.
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl World {
    /// Creates a datatype for sends, receives and collectives of this world.
    pub fn datatype(&self, layout: Layout) -> Datatype<'_> {
        Datatype { raw: self.session.create_datatype(layout, true), world: PhantomData }
    }
}

impl Datatype<'_> {
    pub fn layout(&self) -> &Layout {
        self.raw.layout()
    }

    /// Returns a view of `count` elements whose origin is `data[start]`. Fails if they extend outside `data`.
    #[inline]
    pub fn view<'a, T: Pod>(&'a self, data: &'a [T], start: usize, count: usize) -> Result<View<'a>> {
        with_call_name("view", || self.create_view(data.into(), start.saturating_mul(size_of::<T>()), count))
    }

    /// As [`Self::view`]. A receive does not write the gaps in the datatype.
    #[inline]
    pub fn view_mut<'a, T: Pod>(&'a self, data: &'a mut [T], start: usize, count: usize) -> Result<ViewMut<'a>> {
        with_call_name("view_mut", || {
            self.create_view(ViewMut::from(data).0, start.saturating_mul(size_of::<T>()), count).map(ViewMut)
        })
    }

    /// As [`Self::view`], for memory from [`View::from_raw`]. `origin` counts bytes.
    pub fn view_within<'a>(&'a self, memory: View<'a>, origin: usize, count: usize) -> Result<View<'a>> {
        with_call_name("view_within", || match memory.datatype {
            None => self.create_view(memory, origin, count),
            Some(_) => {
                Err(make_argument_error("`memory` already has a datatype; expected a view of plain bytes or items"))
            }
        })
    }

    /// As [`Self::view_mut`], for memory from [`ViewMut::from_raw`]. `origin` counts bytes.
    pub fn view_mut_within<'a>(&'a self, memory: ViewMut<'a>, origin: usize, count: usize) -> Result<ViewMut<'a>> {
        self.view_within(memory.0, origin, count).map(ViewMut)
    }

    /// Applies this datatype to `bytes`, a view without one, and checks the bounds.
    #[inline(always)]
    pub(crate) fn create_view<'a>(&'a self, bytes: View<'a>, origin: usize, count: usize) -> Result<View<'a>> {
        // SAFETY: `self` borrows the world, so the session is open, and `element` does not outlive this call.
        let element = unsafe { self.raw.compile() }?;
        let plan = element.plan();
        if count > 0 && plan.size() > 0 {
            let (bounds, last_offset) = (plan.true_bounds(), plan.extent() as i128 * (count - 1) as i128);
            let to_offset =
                |bound: isize, last_offset: i128| last_offset.saturating_add(origin as i128 + bound as i128);
            let (low, high, len) = (
                to_offset(bounds.start, last_offset.min(0)),
                to_offset(bounds.end, last_offset.max(0)),
                bytes.size_in_bytes(),
            );
            if low < 0 || high > len as i128 {
                return Err(make_argument_error(format_args!(
                    "{count} elements at origin {origin} span bytes {low}..{high}; expected a range within 0..{len}"
                )));
            }
        }
        Ok(View { base: bytes.base.wrapping_add(origin), count, datatype: Some(&self.raw), ..bytes })
    }
}

impl ViewMut<'_> {
    /// Creates a view of memory that a reference cannot point to, such as GPU memory.
    ///
    /// # Safety
    /// `data` is writable, and nothing else accesses it, for the view's lifetime.
    pub unsafe fn from_raw<T: Pod>(data: *mut [T]) -> Self {
        Self(View::from_parts(data.cast::<T>(), data.len()))
    }
}

impl View<'_> {
    /// Creates a view of memory that a reference cannot point to, such as GPU memory.
    ///
    /// # Safety
    /// `data` is readable for the view's lifetime. Only GPU work that the operation is ordered after may modify it.
    pub unsafe fn from_raw<T: Pod>(data: *const [T]) -> Self {
        Self::from_parts(data.cast::<T>(), data.len())
    }

    #[inline]
    fn from_parts<T>(base: *const T, count: usize) -> Self {
        Self { base: base.cast(), count, item_size: size_of::<T>(), datatype: None, memory: PhantomData }
    }

    #[inline]
    fn size_in_bytes(self) -> usize {
        self.count * self.item_size
    }

    #[inline(always)]
    pub(crate) fn to_region(self, world: &World) -> Result<Region> {
        let Self { base, count, datatype, .. } = self;
        let Some(datatype) = datatype else { return Ok(Region { base, count: self.size_in_bytes(), element: None }) };
        datatype.check_owner(world.session.common_module())?;
        // SAFETY: the view borrows the datatype, and a transfer that outlives the view retains the compiled datatype.
        Ok(Region { base, count, element: Some(unsafe { datatype.compile() }?) })
    }

    /// Splits the view into one block per rank: `ranges`, or equal blocks. The parameter names are for error messages.
    ///
    /// # Safety
    /// The result is used only in a collective of `world`.
    pub(crate) unsafe fn split_into_blocks(
        self,
        world: &World,
        ranges: Option<&[Range<usize>]>,
        (parameter, ranges_parameter): (&str, &str),
    ) -> Result<RankBlocks> {
        let (region, count, rank_count) = (self.to_region(world)?, self.count, world.session.rank_count());
        let (units_per_item, unit) = if self.datatype.is_some() { (1, "elements") } else { (self.item_size, "items") };
        let Some(ranges) = ranges else {
            if !count.is_multiple_of(rank_count) {
                return Err(Error::Argument(format!(
                    "`{parameter}` has {count} {unit}; expected a multiple of the rank count, {rank_count}"
                )));
            }
            return world.session.create_uniform_blocks(region.slice(0, count / rank_count * units_per_item));
        };
        world.check_list_length(ranges.len(), ranges_parameter)?;
        if let Some(range) = ranges.iter().find(|range| range.start > range.end || range.end > count) {
            return Err(Error::Argument(format!(
                "`{ranges_parameter}` contains {range:?}; expected a range within the {count} {unit} of `{parameter}`"
            )));
        }
        // SAFETY: the caller uses the blocks only in a collective of `world`.
        unsafe {
            world.session.create_variable_blocks(|rank| {
                region.slice(ranges[rank].start * units_per_item, ranges[rank].len() * units_per_item)
            })
        }
    }
}

macro_rules! conversions {
    ($([$($parameter:tt)*] $container:ty),*) => {$(
        impl<'a, T: Pod, $($parameter)*> From<&'a $container> for View<'a> {
            #[inline]
            fn from(data: &'a $container) -> Self {
                Self::from_parts(data.as_ptr(), data.len())
            }
        }

        impl<'a, T: Pod, $($parameter)*> From<&'a mut $container> for ViewMut<'a> {
            #[inline]
            fn from(data: &'a mut $container) -> Self {
                let count = data.len();
                Self(View::from_parts(data.as_mut_ptr(), count))
            }
        }
    )*};
}
conversions!([] [T], [] Vec<T>, [const N: usize] [T; N]);
