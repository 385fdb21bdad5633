//! Compiles memory layouts to plans that pack, unpack and copy them.
//!
//! A [`Layout`] or a [`Builder`] describes a typemap. `normalize` reduces the description to a tree of a few shapes
//! (`shape`), which a [`Plan`] stores. `walk` locates a range of packed bytes in that tree and passes its regular parts
//! to the copy loops in `kernel`.
//!
//! ```
//! use tandem_datatype::Layout;
//!
//! let rgb_of_rgba = Layout::vector(2, 3, 4, &Layout::bytes(1)?)?.compile()?;
//! let mut packed = [0; 6];
//! // SAFETY: the layout lies within the eight bytes, and packs to six.
//! unsafe { rgb_of_rgba.pack(b"rgbaRGBA".as_ptr(), 0, packed.as_mut_ptr(), 6) };
//! assert_eq!(&packed, b"rgbRGB");
//! # Ok::<(), tandem_datatype::LayoutError>(())
//! ```

// Only the x86 kernels use masked chunks.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused))]

mod builder;
mod chunk;
mod encoding;
mod error;
mod isa;
mod kernel;
mod layout;
mod normalize;
mod plan;
pub mod reduce;
mod rows;
mod shape;
mod stage;
mod walk;

pub use builder::Builder;
pub use error::{LayoutError, MAX_DEPTH, MAX_ENTRIES, MAX_LAYOUT_ENTRIES};
pub use isa::Isa;
pub use kernel::CACHE_LINE_BYTES;
pub use kernel::contiguous::{copy_bytes, copy_part};
pub use kernel::prefetch::{prefetch, prefetch_to_write};
pub use kernel::shared::{copy_shared, has_4k_aliasing};
pub use layout::{Distribution, Layout, Order};
pub use plan::Plan;
pub use rows::RowGroup;
pub use shape::Strided;
pub use stage::copy;
