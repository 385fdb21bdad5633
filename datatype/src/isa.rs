//! The instruction sets that kernels are built for.

use std::{env, fmt, sync::LazyLock};

/// Lets a benchmark measure the kernels of an older CPU.
const MAX_ISA_VARIABLE: &str = "TANDEM_MAX_ISA";

/// An instruction set. Each one includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// The baseline of the compilation target, such as SSE2 or NEON.
    Portable,
    /// AVX2 with BMI2.
    Avx2,
    /// AVX-512 with VBMI2: Ice Lake, Zen 4 and later.
    Avx512,
}

impl Isa {
    /// Indexed by discriminant.
    pub(crate) const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The widest instruction set that this CPU supports and that the environment variable `TANDEM_MAX_ISA` allows.
    ///
    /// # Panics
    /// If the variable is set to anything but the name of an instruction set.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| {
            let text = env::var_os(MAX_ISA_VARIABLE).unwrap_or_default();
            detect_isa().min(parse_max_isa(&text.to_string_lossy()).unwrap_or_else(|message| panic!("{message}")))
        });
        *BEST
    }

    /// Every instruction set up to [`Self::best`], narrowest first.
    pub fn available() -> &'static [Self] {
        &Self::ALL[..=Self::best() as usize]
    }
}

/// An empty `text` sets no limit.
fn parse_max_isa(text: &str) -> Result<Isa, String> {
    let name = text.trim().to_lowercase().replace(['-', '_'], "");
    let isa = Isa::ALL.into_iter().rfind(|isa| name.is_empty() || name == isa.to_string());
    isa.ok_or_else(|| format!("invalid value `{text}` for {MAX_ISA_VARIABLE}: expected portable, avx2 or avx512"))
}

fn detect_isa() -> Isa {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("popcnt") {
            let has_avx512 = has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            return if has_avx512 && has!("avx512vbmi") && has!("avx512vbmi2") { Isa::Avx512 } else { Isa::Avx2 };
        }
    }
    Isa::Portable
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

/// Compiles functions with the CPU features that `detect_isa` requires for an instruction set.
macro_rules! compiled_for {
    (Avx2, $($function:item)*) => {$(
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        $function
    )*};
    (Avx512, $($function:item)*) => {$(
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vbmi2")]
        $function
    )*};
}
pub(crate) use compiled_for;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_isa_accepts_common_spellings_and_rejects_other_names() {
        let parsed = ["", " AVX2 ", "avx-512", "Portable"].map(|text| parse_max_isa(text).unwrap());
        assert_eq!(parsed, [Isa::Avx512, Isa::Avx2, Isa::Avx512, Isa::Portable]);
        let expected = "invalid value `sse` for TANDEM_MAX_ISA: expected portable, avx2 or avx512";
        assert_eq!(parse_max_isa("sse").unwrap_err(), expected);
    }
}
