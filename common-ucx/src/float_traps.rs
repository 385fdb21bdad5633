//! Masks floating-point traps during calls into UCX and UCC, and passes the floating-point mode between threads.
//!
//! UCX's performance model computes with infinities and divides by zero, both when a worker opens and when it first
//! selects a protocol. A program that has enabled traps, as `gfortran -ffpe-trap` does, would get `SIGFPE`.

use std::arch::asm;
use std::ffi::c_int;
use std::mem::MaybeUninit;

/// Storage for `fenv_t`, which has at most 32 bytes on the supported architectures.
type Environment = MaybeUninit<[u64; 4]>;

#[link(name = "m")]
unsafe extern "C" {
    fn feholdexcept(saved: *mut Environment) -> c_int;
    fn fesetenv(saved: *const Environment) -> c_int;
}

/// A thread's control register, which has the rounding mode, the flushing of subnormals and the traps. It is accessed
/// directly, because `fegetexcept` ignores the SSE unit.
#[derive(Clone, Copy, Default)]
pub(crate) struct FloatMode(u64);

/// The bits that select the traps, and their value when all are masked.
const TRAP_BITS: (u64, u64) = cfg_select! {
    target_arch = "x86_64" => { (0x3f << 7, 0x3f << 7) }
    target_arch = "aarch64" => { (0x9f << 8, 0) }
};

impl FloatMode {
    #[inline(always)]
    pub fn read() -> Self {
        cfg_select! {
            target_arch = "x86_64" => {
                let mut mxcsr = 0u32;
                // SAFETY: the instruction writes four bytes, to `mxcsr`.
                unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack, preserves_flags)) };
                Self(mxcsr.into())
            }
            target_arch = "aarch64" => {
                let fpcr: u64;
                // SAFETY: the instruction only reads a register.
                unsafe { asm!("mrs {}, fpcr", out(reg) fpcr, options(nomem, nostack, preserves_flags)) };
                Self(fpcr)
            }
        }
    }

    #[inline(always)]
    fn has_traps(self) -> bool {
        self.0 & TRAP_BITS.0 != TRAP_BITS.1
    }

    /// Makes this thread round as the one that called [`Self::read`].
    pub fn apply_without_traps(self) {
        let value = self.0 & !TRAP_BITS.0 | TRAP_BITS.1;
        // SAFETY: the value is that of a thread's register, with no trap. Reduction kernels run in their caller's mode.
        unsafe {
            cfg_select! {
                target_arch = "x86_64" => { asm!("ldmxcsr [{}]", in(reg) &(value as u32), options(nostack, readonly)) }
                target_arch = "aarch64" => { asm!("msr fpcr, {}", in(reg) value, options(nomem, nostack)) }
            }
        }
    }
}

/// Runs `call` with all floating-point traps masked, and then restores the thread's traps and exception flags.
#[inline(always)]
pub fn with_float_traps_masked<T>(call: impl FnOnce() -> T) -> T {
    let (mut saved, must_mask) = (Environment::uninit(), FloatMode::read().has_traps());
    if must_mask {
        std::hint::cold_path();
        // SAFETY: `saved` is large enough for an `fenv_t`.
        unsafe { feholdexcept(&mut saved) };
    }
    let result = call();
    if must_mask {
        std::hint::cold_path();
        // SAFETY: `feholdexcept` initialized `saved`.
        unsafe { fesetenv(&saved) };
    }
    result
}
