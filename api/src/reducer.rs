//! The operators of the safe reductions: built-in operations and user-defined functions.

use std::ffi::c_void;
use std::marker::PhantomData;

use bytemuck::Pod;
use tandem_common_ucx::Reduction;
use tandem_standalone::{Operator, make_argument_error};

use crate::typed_operator::{NUMBER_TYPE_COUNT, TypedOperator};
use crate::{Operation, Result, Scalar, World};

/// A type that has reduction kernels.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Number: Pod + CacheIndex {
    const SCALAR: Scalar;
}

pub(crate) trait CacheIndex {
    /// The row of this type in the cache of built-in operators.
    const INDEX: usize;
}

macro_rules! numbers {
    ($($index:literal: $type:ty => $scalar:ident),*) => {
        $(
            impl CacheIndex for $type {
                const INDEX: usize = $index;
            }
            impl Number for $type {
                const SCALAR: Scalar = Scalar::$scalar;
            }
        )*
        const _: () = assert!([$($index),*].len() == NUMBER_TYPE_COUNT);
    };
}
numbers!(
    0: i8 => I8, 1: u8 => U8, 2: i16 => I16, 3: u16 => U16, 4: i32 => I32, 5: u32 => U32, 6: i64 => I64, 7: u64 => U64,
    8: f32 => F32, 9: f64 => F64
);

/// An [`Operation`] on a [`Number`], or a reference to a [`Function`]. The trait is sealed:
///
/// ```compile_fail,E0277
/// # use tandem_api::{Operation, Reducer};
/// struct Byte(u8);
/// impl Reducer<Byte> for Operation {}
/// ```
#[expect(private_bounds, reason = "it seals the trait, and hides the internal type that `to_reduction` returns")]
pub trait Reducer<T>: ToReduction<T> {}

/// Generic over `T`, because otherwise another crate could implement `Reducer<ItsType>` for [`Operation`].
pub(crate) trait ToReduction<T> {
    fn to_reduction(self, world: &World) -> Result<Reduction>;
}

impl<T: Number> Reducer<T> for Operation {}

impl<T: Number> ToReduction<T> for Operation {
    #[inline]
    fn to_reduction(self, world: &World) -> Result<Reduction> {
        let cached = &world.builtins.0[T::INDEX][self as usize];
        if let Some(operator) = cached.get() {
            return operator.to_reduction(&world.session);
        }
        let operator = TypedOperator::new::<T>(&world.session, Operator::builtin(self, T::SCALAR)?)?;
        cached.get_or_init(|| operator).to_reduction(&world.session)
    }
}

/// A user-defined reduction of `T`, from [`World::function`].
pub struct Function<'w, T>(TypedOperator, PhantomData<(&'w World, T)>);

impl World {
    /// `combine(left, right)` must be associative. Unless it is `commutative`, `left` comes from the lower ranks.
    /// A panic in it aborts the process.
    pub fn function<T: Pod>(&self, combine: fn(T, T) -> T, commutative: bool) -> Result<Function<'_, T>> {
        unsafe extern "C" fn apply<T: Pod>(user: *mut c_void, left: *const c_void, right: *mut c_void, count: usize) {
            // SAFETY: `user` is `combine`, and `left` and `right` each point to `count` items of `T`, which is `Pod`.
            unsafe {
                let combine: fn(T, T) -> T = std::mem::transmute(user);
                for index in 0..count {
                    let (left, right) = (left.cast::<T>().add(index), right.cast::<T>().add(index));
                    right.write_unaligned(combine(left.read_unaligned(), right.read_unaligned()));
                }
            }
        }
        if size_of::<T>() == 0 {
            return Err(make_argument_error("function: the size of `T` is 0; expected at least 1 byte"));
        }
        let operator = Operator::custom(apply::<T>, combine as *mut c_void, commutative);
        Ok(Function(TypedOperator::new::<T>(&self.session, operator)?, PhantomData))
    }
}

impl<T> Reducer<T> for &Function<'_, T> {}

impl<T> ToReduction<T> for &Function<'_, T> {
    fn to_reduction(self, world: &World) -> Result<Reduction> {
        self.0.to_reduction(&world.session)
    }
}
