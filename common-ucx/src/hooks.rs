//! The list of tandem's hooks into other libraries, and their shared mechanisms.
//!
//! A hook is any dependence on a library beyond its stable API. Each is listed here, is checked before use, and appears
//! in `tandem info` and `docs/hooks.md`.

mod imports;
pub mod memory_events;
pub(crate) mod read_ahead;
pub(crate) mod tcp;
pub(crate) mod unnamed_segments;

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use self::imports::{replace_exports, replace_imports, replace_imports_everywhere};
use crate::{Error, Result, library};

/// A library, and its oldest and newest tested releases as major and minor version.
#[derive(PartialEq)]
pub struct Target {
    pub name: &'static str,
    oldest: [u32; 2],
    newest: [u32; 2],
}

pub const UCX: Target = Target { name: "UCX", oldest: [1, 12], newest: [1, 22] };
pub const UCC: Target = Target { name: "UCC", oldest: [1, 3], newest: [1, 8] };
pub const OPEN_MPI: Target = Target { name: "Open MPI", oldest: [4, 1], newest: [5, 0] };

impl Target {
    pub fn format_tested_versions(&self) -> String {
        let [oldest, newest] = [self.oldest, self.newest].map(|[major, minor]| format!("{major}.{minor}"));
        if oldest == newest { oldest } else { format!("{oldest} to {newest}") }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    /// The hook is off outside the tested versions. The `hooks` setting overrides that.
    Version,
    /// The hook's own code tests the library at start-up, on every version.
    Probe,
}

pub struct Hook {
    pub name: &'static str,
    pub target: Target,
    pub check: Check,
    pub reason: &'static str,
    /// What happens instead if the check fails.
    pub fallback: &'static str,
    is_enabled: AtomicBool,
}

macro_rules! define_hooks {
    ($($constant:ident $name:literal, $target:ident, $check:ident: $reason:literal, else $fallback:literal;)*) => {
        $(#[doc = $reason] pub static $constant: Hook = Hook {
            name: $name,
            target: $target,
            check: Check::$check,
            reason: $reason,
            fallback: $fallback,
            is_enabled: AtomicBool::new(false),
        };)*

        pub static ALL: &[&Hook] = &[$(&$constant),*];
    };
}

define_hooks! {
    TCP_RESET "tcp-reset", UCX, Version:
        "Finds UCX's sockets from its worker addresses, and resets those to a host that has stopped responding.",
        else "the kernel's timeout replaces `link_timeout`";
    UNNAMED_SEGMENTS "unnamed-segments", UCX, Version:
        "Rebinds libuct's file calls, so that its shared-memory files have no name while it fills them.",
        else "a rank that is killed during start-up may leave a file in /dev/shm";
    READ_AHEAD "read-ahead", UCX, Version:
        "Rebinds libucs's socket calls, to read the likely TCP socket in place of a call of `epoll_wait`.",
        else "a small message over TCP costs one more system call";
    PARAMETER_TABLES "parameter-tables", UCX, Version:
        "Reads the parameter tables of UCX and UCC, which ignore an unknown key or an invalid value.",
        else "the `ucx`, `ucc` and `transports` settings are passed on unchecked";
    REGISTRATION_LOG "registration-log", UCX, Version:
        "Filters UCX's log while tandem tests whether the NIC can pin a buffer.",
        else "UCX logs an error for each buffer that is copied instead";
    CUDA_ERRORS "cuda-errors", UCX, Version:
        "Aborts on the failed CUDA transfers that UCX reports only in its log.",
        else "GPU buffers go to other hosts through host memory";
    UNMAP_EVENTS "unmap-events", UCX, Probe:
        "Forwards Open MPI's notifications of unmapped memory, whose hooks overwrite UCX's.",
        else "the registration cache is disabled";
    MEMORY_TYPE_CACHE "memory-type-cache", UCX, Probe:
        "Tests that UCX's cache of memory types follows CUDA allocations.",
        else "that cache is disabled, and UCX gets only staging buffers";
    UCC_WORKER "ucc-worker", UCC, Version:
        "Rebinds UCC's UCP imports to share tandem's worker, and decodes its tags to detect errors that it discards.",
        else "collectives use tandem's schedules";
    WAIT_FUNCTIONS "wait-functions", OPEN_MPI, Version:
        "Replaces the functions behind `MPI_Wait`, `MPI_Waitall`, `MPI_Waitany`, `MPI_Test` and `MPI_Testall`, to poll tandem before Open MPI's progress loop.",
        else "Open MPI's functions wait";
    PACK_FUNCTIONS "pack-functions", OPEN_MPI, Version:
        "Rebinds `MPI_Pack`, `MPI_Unpack`, `MPI_Sendrecv_replace` and `MPI_Isendrecv_replace`, for which Open MPI has no component, and the commit of a datatype, to avoid two bugs of its pack engine in MPI-IO.",
        else "Open MPI's pack engine is used";
    OBJECT_CLASSES "object-classes", OPEN_MPI, Probe:
        "Adds constructors and destructors to datatypes, windows and communicator creations, which have no callback.",
        else "tandem does not load";
    PML_LIST "pml-list", OPEN_MPI, Probe:
        "Adds tandem to Open MPI's fixed lists of the PML and partitioned components that it considers.",
        else "tandem does not load";
}

/// The value of the `hooks` setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// Whether the named hooks are turned off, as opposed to on.
    pub(crate) disables: bool,
    pub(crate) names: Vec<String>,
}

impl Hook {
    /// Returns why the hook is off with this `version` of its library.
    pub fn check_version(&self, [major, minor, _]: [u32; 3], overrides: &Overrides) -> Result<()> {
        let Self { name, target, fallback, .. } = self;
        let is_named = overrides.names.iter().any(|named| named == name);
        let cause = if is_named && overrides.disables {
            "the `hooks` setting excludes it".into()
        } else if is_named || self.check == Check::Probe || (target.oldest..=target.newest).contains(&[major, minor]) {
            return Ok(());
        } else {
            format!("{} is {major}.{minor}, expected {}", target.name, target.format_tested_versions())
        };
        Err(Error::Unsupported(format!("hook `{name}` is off ({cause}), so {fallback}")))
    }

    /// The result of the last [`enable_ucx_hooks`], for a hook into UCX.
    pub(crate) fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }
}

/// Checks every hook into UCX, and returns the reason for each that is off.
pub(crate) fn enable_ucx_hooks(version: [u32; 3], overrides: &Overrides) -> Vec<String> {
    let enable = |hook: &&Hook| {
        let result = hook.check_version(version, overrides);
        hook.is_enabled.store(result.is_ok(), Relaxed);
        result.err().map(|cause| cause.to_string())
    };
    ALL.iter().filter(|hook| hook.target == UCX).filter_map(enable).collect()
}

/// Adds a handler that UCX calls before its earlier ones, for the rest of the process.
///
/// # Safety
/// `handler` is a `ucs_log_func_t`, or a function that ignores those arguments.
pub(crate) unsafe fn push_ucx_log_handler(handler: *const c_void) -> Result<()> {
    let ucp = library::open(library::UCP, None)?;
    // SAFETY: the type is that of `ucs/debug/log_def.h`, and neither library is ever unloaded.
    unsafe { library::find_symbol::<unsafe extern "C" fn(*const c_void)>(&ucp, "ucs_log_push_handler")?(handler) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hook_is_off_outside_its_tested_versions_unless_the_setting_names_it() {
        let is_on = |hook: &Hook, minor, overrides: &Overrides| hook.check_version([1, minor, 9], overrides).is_ok();
        let name_tcp_reset = |disables| Overrides { disables, names: vec!["tcp-reset".into()] };
        let default = Overrides::default();
        assert_eq!([11, 12, 22, 23].map(|minor| is_on(&TCP_RESET, minor, &default)), [false, true, true, false]);
        assert!(is_on(&UNMAP_EVENTS, 23, &default));
        assert!(is_on(&TCP_RESET, 23, &name_tcp_reset(false)) && !is_on(&CUDA_ERRORS, 23, &name_tcp_reset(false)));
        assert!(!is_on(&TCP_RESET, 22, &name_tcp_reset(true)) && is_on(&CUDA_ERRORS, 22, &name_tcp_reset(true)));
        assert_eq!(
            UCC_WORKER.check_version([2, 0, 0], &default).unwrap_err().to_string(),
            "hook `ucc-worker` is off (UCC is 2.0, expected 1.3 to 1.8), so collectives use tandem's schedules"
        );
    }

    #[test]
    fn manual_has_a_row_for_each_hook() {
        let page = include_str!("../../docs/hooks.md");
        for Hook { name, target, reason, fallback, .. } in ALL {
            let versions = target.format_tested_versions();
            let row = format!("| `{name}` | {} {versions} | {reason} | {fallback} |", target.name);
            assert!(page.contains(&row), "docs/hooks.md lacks the row\n{row}");
        }
    }
}
