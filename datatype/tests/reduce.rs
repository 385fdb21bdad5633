//! Every reduction kernel against the same arithmetic on one element at a time.

use fastrand::Rng;
use std::ffi::c_int;
use tandem_datatype::{
    Isa, Layout,
    reduce::{Operation, Operation::*, Scalar, Scalar::*, find_kernel_for},
};

const OPERATIONS: [Operation; 10] = [Sum, Prod, Min, Max, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor];
const SCALARS: [Scalar; 12] = [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64];

fn reduce_integers(operation: Operation, signed: bool, left: &[u8], right: &[u8]) -> Vec<u8> {
    let [a, b] = [left, right].map(|bytes| {
        let mut wide = [if signed && bytes[bytes.len() - 1] >= 128 { 255 } else { 0 }; 16];
        wide[..bytes.len()].copy_from_slice(bytes);
        i128::from_le_bytes(wide)
    });
    let result = match operation {
        Sum => a + b,
        Prod => a.wrapping_mul(b),
        Min => a.min(b),
        Max => a.max(b),
        LogicalAnd => (a != 0 && b != 0).into(),
        LogicalOr => (a != 0 || b != 0).into(),
        LogicalXor => ((a == 0) != (b == 0)).into(),
        BitAnd => a & b,
        BitOr => a | b,
        BitXor => a ^ b,
        _ => panic!("no reference for {operation:?}"),
    };
    result.to_le_bytes()[..left.len()].to_vec()
}

macro_rules! reduce_floats {
    ($type:ty, $operation:expr, $left:expr, $right:expr) => {{
        let parts = |bytes: &[u8]| -> Vec<$type> {
            bytes.chunks(size_of::<$type>()).map(|part| <$type>::from_le_bytes(part.try_into().unwrap())).collect()
        };
        let result = match ($operation, &parts($left)[..], &parts($right)[..]) {
            (Sum, [a], [b]) => vec![a + b],
            (Prod, [a], [b]) => vec![a * b],
            (Min, [a], [b]) => vec![a.min(*b)],
            (Max, [a], [b]) => vec![a.max(*b)],
            (Sum, [a, b], [c, d]) => vec![a + c, b + d],
            (Prod, [a, b], [c, d]) => vec![a * c - b * d, b * c + a * d],
            _ => return None,
        };
        result.iter().flat_map(|part| part.to_le_bytes()).collect()
    }};
}

fn compute_expected(operation: Operation, scalar: Scalar, left: &[u8], right: &[u8]) -> Option<Vec<u8>> {
    Some(match scalar {
        I8 | I16 | I32 | I64 => reduce_integers(operation, true, left, right),
        U8 | U16 | U32 | U64 => reduce_integers(operation, false, left, right),
        F32 | ComplexF32 => reduce_floats!(f32, operation, left, right),
        F64 | ComplexF64 => reduce_floats!(f64, operation, left, right),
        _ => panic!("no reference for {scalar:?}"),
    })
}

fn random_element(scalar: Scalar, rng: &mut Rng) -> Vec<u8> {
    let size = scalar.size();
    match scalar {
        F32 | ComplexF32 => (0..size / 4).flat_map(|_| (rng.f32() - 0.5).to_le_bytes()).collect(),
        F64 | ComplexF64 => (0..size / 8).flat_map(|_| (rng.f64() - 0.5).to_le_bytes()).collect(),
        _ if rng.u8(..3) == 0 => vec![0; size],
        _ => (0..size).map(|_| rng.u8(..)).collect(),
    }
}

#[test]
fn kernels_match_scalar_arithmetic() {
    let mut rng = Rng::with_seed(0);
    for (operation, scalar) in OPERATIONS.into_iter().flat_map(|operation| SCALARS.map(|scalar| (operation, scalar))) {
        for count in [0, 1, 2, 64, 133] {
            let [left, right] =
                [(); 2].map(|()| (0..count).flat_map(|_| random_element(scalar, &mut rng)).collect::<Vec<_>>());
            let sample = random_element(scalar, &mut rng);
            let defined = compute_expected(operation, scalar, &sample, &sample).is_some();
            for &isa in Isa::available() {
                let context = format!("{operation:?} of {count} {scalar:?} on {isa}");
                let kernel = find_kernel_for(operation, scalar, isa);
                assert_eq!(kernel.is_some(), defined, "{context}");
                let Some(kernel) = kernel else { continue };
                let pairs = left.chunks(scalar.size()).zip(right.chunks(scalar.size()));
                let result: Vec<_> =
                    pairs.flat_map(|(a, b)| compute_expected(operation, scalar, a, b).unwrap()).collect();
                // `left`, `right` and a third array, misaligned by one-byte separators. Each is the output once.
                let bytes = left.len();
                for out in [1, bytes + 2, 2 * bytes + 3] {
                    let mut memory = [&[7], &left[..], &[7], &right, &vec![7; bytes + 64]].concat();
                    let mut expected_memory = memory.clone();
                    expected_memory[out..out + bytes].copy_from_slice(&result);
                    let start = memory.as_mut_ptr();
                    // SAFETY: all three lie in `memory`, and the output is one of the inputs or apart from both.
                    unsafe { kernel(start.add(1), start.add(bytes + 2), start.add(out), bytes) };
                    assert!(memory == expected_memory, "{context}");
                }
            }
        }
    }
}

/// Runs `operation`, and returns which of the invalid-operation, division-by-zero and overflow flags it raised.
fn get_raised_exceptions(operation: impl FnOnce()) -> c_int {
    #[link(name = "m")]
    unsafe extern "C" {
        safe fn feclearexcept(exceptions: c_int) -> c_int;
        safe fn fetestexcept(exceptions: c_int) -> c_int;
    }
    /// `FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW`.
    const EXCEPTIONS: c_int = if cfg!(target_arch = "x86_64") { 0b1101 } else { 0b0111 };
    feclearexcept(EXCEPTIONS);
    operation();
    fetestexcept(EXCEPTIONS)
}

/// Encodes `values` in the precision of `scalar`. They are in units of the square root of its maximum finite value.
fn encode_floats(scalar: Scalar, values: &[f64]) -> Vec<u8> {
    match scalar {
        F32 | ComplexF32 => {
            values.iter().flat_map(|value| ((value * f64::from(f32::MAX).sqrt()) as f32).to_le_bytes()).collect()
        }
        _ => values.iter().flat_map(|value| (value * f64::MAX.sqrt()).to_le_bytes()).collect(),
    }
}

/// Only an optimized build vectorizes the kernels, so this test is most useful with `--release`.
#[test]
fn kernels_raise_only_the_exceptions_that_their_operands_require() {
    const INFINITY: f64 = f64::INFINITY;
    let (real, complex) = ([F32, F64], [ComplexF32, ComplexF64]);
    // In the units of `encode_floats`, a product above 1 overflows.
    for (operation, scalars, left, right, must_raise) in [
        (Sum, real, &[INFINITY][..], &[INFINITY][..], false),
        (Sum, real, &[INFINITY], &[-INFINITY], true),
        (Sum, complex, &[INFINITY, -INFINITY], &[INFINITY, -INFINITY], false),
        (Prod, real, &[INFINITY], &[0.5], false),
        (Prod, real, &[2.0], &[2.0], true),
        (Min, real, &[INFINITY], &[-INFINITY], false),
        (Max, real, &[INFINITY], &[-INFINITY], false),
        // `a * c + b * d` would overflow, and in the next case `a * d - b * c`.
        (Prod, complex, &[0.95, 0.45], &[0.95, 0.45], false),
        (Prod, complex, &[0.95, -0.45], &[-0.45, -0.95], false),
        // An unused vector lane would multiply zero by infinity.
        (Prod, complex, &[1.0, 1.0], &[INFINITY, 0.5], false),
        (Prod, complex, &[INFINITY, 0.5], &[1.0, 1.0], false),
        (Prod, complex, &[0.5, INFINITY], &[1.0, 1.0], false),
        (Prod, complex, &[1.0, 1.0], &[0.5, INFINITY], false),
    ] {
        for (scalar, &isa) in
            scalars.into_iter().flat_map(|scalar| Isa::available().iter().map(move |isa| (scalar, isa)))
        {
            let kernel = find_kernel_for(operation, scalar, isa).unwrap();
            for count in 1..40 {
                // The bytes after each operand are signaling NaNs in both precisions.
                let padding = 0x7ff0_0001_7f80_0001_u64.to_le_bytes().repeat(8);
                let [left_bytes, right_bytes] =
                    [left, right].map(|values| [encode_floats(scalar, values).repeat(count), padding.clone()].concat());
                let mut output = vec![0; count * scalar.size()];
                // SAFETY: three separate vectors of at least `output.len()` bytes.
                let raised = get_raised_exceptions(|| unsafe {
                    kernel(left_bytes.as_ptr(), right_bytes.as_ptr(), output.as_mut_ptr(), output.len())
                });
                assert_eq!(
                    raised != 0,
                    must_raise,
                    "{operation:?} of {count} {scalar:?} on {isa}: {left:?}, {right:?}"
                );
            }
        }
    }
}

#[test]
fn packing_signaling_nans_raises_no_exception() {
    for (len, signaling_nan) in [(4, &0x7f80_0001_u32.to_le_bytes()[..]), (8, &0x7ff0_0000_0000_0001_u64.to_le_bytes())]
    {
        let column = Layout::vector(32, 1, 32, &Layout::bytes(len).unwrap()).unwrap();
        let transpose = Layout::contiguous(32, &Layout::resized(0, len as isize, &column).unwrap()).unwrap();
        let strided = Layout::vector(512, 1, 2, &Layout::bytes(len).unwrap()).unwrap();
        for layout in [column, transpose, strided] {
            for &isa in Isa::available() {
                let plan = layout.compile_for(isa).unwrap();
                let (mut memory, mut packed) = (signaling_nan.repeat(1024), vec![0; plan.size()]);
                // SAFETY: each layout lies within the 1024 elements of `memory`, and `packed` has its size.
                let raised = get_raised_exceptions(|| unsafe {
                    plan.pack(memory.as_ptr(), 0, packed.as_mut_ptr(), packed.len());
                    plan.unpack(memory.as_mut_ptr(), 0, packed.as_ptr(), packed.len());
                });
                assert_eq!(raised, 0, "{plan:?}");
                assert!(packed == memory[..packed.len()] && memory == signaling_nan.repeat(1024), "{plan:?}");
            }
        }
    }
}
