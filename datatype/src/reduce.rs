//! Element-wise reduction kernels, written once and vectorized by the compiler for each instruction set.

use crate::{
    isa::{Isa, compiled_for},
    kernel::CACHE_LINE_BYTES,
};
use std::hint::black_box;
use std::ops::{Add, Mul};
use std::sync::atomic::{Ordering, compiler_fence};

/// The type of the elements that a kernel combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scalar {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
    ComplexF32,
    ComplexF64,
}

impl Scalar {
    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::ComplexF32 => 8,
            Self::ComplexF64 => 16,
        }
    }
}

/// One of MPI's predefined operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    Sum,
    Prod,
    Min,
    Max,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitAnd,
    BitOr,
    BitXor,
}

/// Sets `out[i] = left[i] op right[i]` over `bytes` bytes, a whole number of elements at any alignment.
///
/// `out` is `left`, is `right`, or overlaps neither. Integers wrap. `Min` and `Max` give `right` when the two are
/// equal or unordered. Every instruction set gives the same bits, apart from the payload of a NaN.
pub type Kernel = unsafe fn(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);

/// The fastest kernel for this CPU, or `None` where MPI does not define the operation on the type.
pub fn find_kernel(operation: Operation, scalar: Scalar) -> Option<Kernel> {
    find_kernel_for(operation, scalar, Isa::best())
}

/// As [`kernel`], for one instruction set. Also `None` if the CPU lacks it.
pub fn find_kernel_for(operation: Operation, scalar: Scalar, isa: Isa) -> Option<Kernel> {
    use {Operation as O, Scalar as S};
    if isa > Isa::best() {
        return None;
    }
    // Only ordering depends on the sign, so the other operations share the unsigned kernels.
    macro_rules! unsigned {
        ($op:ty) => {
            match scalar {
                S::I8 | S::U8 => select_kernel::<u8, $op>(isa),
                S::I16 | S::U16 => select_kernel::<u16, $op>(isa),
                S::I32 | S::U32 => select_kernel::<u32, $op>(isa),
                S::I64 | S::U64 => select_kernel::<u64, $op>(isa),
                _ => return None,
            }
        };
    }
    macro_rules! ordered {
        ($op:ty) => {
            match scalar {
                S::I8 => select_kernel::<i8, $op>(isa),
                S::I16 => select_kernel::<i16, $op>(isa),
                S::I32 => select_kernel::<i32, $op>(isa),
                S::I64 => select_kernel::<i64, $op>(isa),
                S::F32 => select_kernel::<f32, $op>(isa),
                S::F64 => select_kernel::<f64, $op>(isa),
                _ => unsigned!($op),
            }
        };
    }
    Some(match (operation, scalar) {
        (O::Sum, S::F32 | S::ComplexF32) => select_kernel::<f32, Sum>(isa),
        (O::Sum, S::F64 | S::ComplexF64) => select_kernel::<f64, Sum>(isa),
        (O::Sum, _) => unsigned!(Sum),
        (O::Prod, S::F32) => select_kernel::<f32, Prod>(isa),
        (O::Prod, S::F64) => select_kernel::<f64, Prod>(isa),
        (O::Prod, S::ComplexF32) => select_kernel::<[f32; 2], ComplexProd<f32>>(isa),
        (O::Prod, S::ComplexF64) => select_kernel::<[f64; 2], ComplexProd<f64>>(isa),
        (O::Prod, _) => unsigned!(Prod),
        (O::Min, _) => ordered!(Min),
        (O::Max, _) => ordered!(Max),
        (O::LogicalAnd, _) => unsigned!(LogicalAnd),
        (O::LogicalOr, _) => unsigned!(LogicalOr),
        (O::LogicalXor, _) => unsigned!(LogicalXor),
        (O::BitAnd, _) => unsigned!(BitAnd),
        (O::BitOr, _) => unsigned!(BitOr),
        (O::BitXor, _) => unsigned!(BitXor),
    })
}

/// A reduction operation on elements of type `T`.
trait Combine<T>: Copy + Default {
    fn combine(self, left: T, right: T) -> T;

    /// Combines the elements of one cache line. Returning a copy tells the compiler that it may load all operands
    /// before it stores a result, although the output may be one of the inputs.
    ///
    /// # Safety
    /// `CACHE_LINE_BYTES` bytes are readable at `left` and at `right`.
    #[inline(always)]
    unsafe fn combine_line(self, left: *const T, right: *const T) -> [u8; CACHE_LINE_BYTES] {
        // SAFETY: `build_line` passes the indices of the elements in `CACHE_LINE_BYTES` bytes.
        build_line(|index| unsafe { self.combine(left.add(index).read_unaligned(), right.add(index).read_unaligned()) })
    }
}

/// Fills a cache line with `get_element(0)`, `get_element(1)` and so on.
#[inline(always)]
fn build_line<T>(get_element: impl Fn(usize) -> T) -> [u8; CACHE_LINE_BYTES] {
    let mut line = [0; CACHE_LINE_BYTES];
    for index in 0..CACHE_LINE_BYTES / size_of::<T>() {
        // SAFETY: the element at `index` ends within `line`.
        unsafe { line.as_mut_ptr().cast::<T>().add(index).write_unaligned(get_element(index)) };
    }
    line
}

macro_rules! operation {
    ($name:ident: $([$($scalar:ty),*] $combine:expr;)*) => {
        #[derive(Clone, Copy, Default)]
        struct $name;
        $($(impl Combine<$scalar> for $name {
            #[inline(always)]
            fn combine(self, left: $scalar, right: $scalar) -> $scalar {
                let combine: fn($scalar, $scalar) -> $scalar = $combine;
                combine(left, right)
            }
        })*)*
    };
}

/// The complex product, written so that it raises no spurious floating-point exception.
///
/// The compiler assumes that exceptions are ignored. Given `[a * c - b * d, a * d + b * c]`, it may compute both the
/// sum and the difference in every vector lane, and a discarded result can overflow. With `signs` hidden from it,
/// every lane does the same arithmetic.
#[derive(Clone, Copy)]
struct ComplexProd<T> {
    signs: [T; 2],
}

impl<T: From<i8>> Default for ComplexProd<T> {
    #[inline(always)]
    fn default() -> Self {
        Self { signs: black_box([T::from(-1), T::from(1)]) }
    }
}

impl<T: Copy + From<i8> + Add<Output = T> + Mul<Output = T>> Combine<[T; 2]> for ComplexProd<T> {
    /// `black_box` keeps the arithmetic scalar. An unused vector lane could multiply zero by infinity.
    #[inline(always)]
    fn combine(self, [a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
        [black_box(a * c + b * d * self.signs[0]), black_box(a * d + b * c)]
    }

    #[inline(always)]
    unsafe fn combine_line(self, left: *const [T; 2], right: *const [T; 2]) -> [u8; CACHE_LINE_BYTES] {
        // SAFETY: an index differs from one of `build_line` only in its lowest bit, so it is in the same complex number.
        let load = |operand: *const [T; 2], index: usize| unsafe { operand.cast::<T>().add(index).read_unaligned() };
        build_line(|index| {
            let (real, imaginary) = (load(left, index & !1), load(left, index | 1));
            real * load(right, index) + imaginary * load(right, index ^ 1) * self.signs[index % 2]
        })
    }
}

operation!(Sum: [u8, u16, u32, u64] |a, b| a.wrapping_add(b); [f32, f64] |a, b| a + b;);
operation!(Prod:
    [u8, u16, u32, u64] |a, b| a.wrapping_mul(b);
    [f32, f64] |a, b| a * b;
);
operation!(Min: [i8, u8, i16, u16, i32, u32, i64, u64, f32, f64] |a, b| if a < b { a } else { b };);
operation!(Max: [i8, u8, i16, u16, i32, u32, i64, u64, f32, f64] |a, b| if a > b { a } else { b };);
operation!(LogicalAnd: [u8, u16, u32, u64] |a, b| ((a != 0) & (b != 0)).into(););
operation!(LogicalOr: [u8, u16, u32, u64] |a, b| (a | b != 0).into(););
operation!(LogicalXor: [u8, u16, u32, u64] |a, b| ((a != 0) ^ (b != 0)).into(););
operation!(BitAnd: [u8, u16, u32, u64] |a, b| a & b;);
operation!(BitOr: [u8, u16, u32, u64] |a, b| a | b;);
operation!(BitXor: [u8, u16, u32, u64] |a, b| a ^ b;);

fn select_kernel<T: Copy, C: Combine<T>>(isa: Isa) -> Kernel {
    compiled_for! { Avx2,
        /// # Safety
        /// As [`Kernel`], on a CPU with the instruction set.
        unsafe fn avx2<T: Copy, C: Combine<T>>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
            // SAFETY: the caller guarantees `bytes` valid bytes at all three pointers.
            unsafe { reduce::<T, C>(left, right, out, bytes) }
        }
    }
    compiled_for! { Avx512,
        /// # Safety
        /// As [`Kernel`], on a CPU with the instruction set.
        unsafe fn avx512<T: Copy, C: Combine<T>>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
            // SAFETY: the caller guarantees `bytes` valid bytes at all three pointers.
            unsafe { reduce::<T, C>(left, right, out, bytes) }
        }
    }
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => avx512::<T, C>,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => avx2::<T, C>,
        _ => reduce::<T, C>,
    }
}

/// # Safety
/// A cache line of elements from `index` on is valid at all three pointers.
#[inline(always)]
unsafe fn reduce_line<T>(operation: impl Combine<T>, [left, right]: [*const T; 2], out: *mut T, index: usize) {
    // SAFETY: the caller guarantees the elements.
    unsafe {
        out.add(index).cast::<[u8; CACHE_LINE_BYTES]>().write(operation.combine_line(left.add(index), right.add(index)))
    };
    // Without this the compiler may vectorize across lines instead, with gathers that are 30 times slower.
    compiler_fence(Ordering::Release);
}

/// # Safety
/// As [`Kernel`].
#[inline(always)]
unsafe fn reduce<T: Copy, C: Combine<T>>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
    /// An operand is often in another core's cache, and the hardware prefetcher keeps too few loads outstanding.
    const PREFETCH_DISTANCE_BYTES: usize = 2048;
    /// For a short operand, the prefetches cost more than they gain.
    const MAX_UNPREFETCHED_BYTES: usize = 8 << 10;
    let (left, right, out) = (left.cast::<T>(), right.cast::<T>(), out.cast::<T>());
    let (count, lane_count) = (bytes / size_of::<T>(), CACHE_LINE_BYTES / size_of::<T>());
    // SAFETY: every index is below `count`, and `lane_count` elements fill a cache line.
    unsafe {
        let operation = C::default();
        let combine_single =
            |index| operation.combine(left.add(index).read_unaligned(), right.add(index).read_unaligned());
        if count == 1 {
            return out.write_unaligned(combine_single(0));
        }
        let mut index = 0;
        let prefetched_count =
            if bytes > MAX_UNPREFETCHED_BYTES { (bytes - PREFETCH_DISTANCE_BYTES) / size_of::<T>() } else { 0 };
        while index < prefetched_count {
            [left, right]
                .into_iter()
                .for_each(|operand| crate::prefetch(operand.add(index).byte_add(PREFETCH_DISTANCE_BYTES).cast(), 1));
            reduce_line(operation, [left, right], out, index);
            index += lane_count;
        }
        while count - index >= lane_count {
            reduce_line(operation, [left, right], out, index);
            index += lane_count;
        }
        for lane in 0..count % lane_count {
            out.add(index + lane).write_unaligned(combine_single(index + lane));
        }
    }
}
