//! Decides whether tandem's PML is available and at what priority, and aborts a job that cannot initialize it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::fmt::Display;
use std::time::Duration;

use tandem_common_ucx::abort::abort_process;
use tandem_common_ucx::settings::{Settings, describe_job_wide_settings};
use tandem_common_ucx::{Error, Result, devices};

use crate::abi::{ProcessName, SUCCESS};
use crate::error::print_message;
use crate::ompi::ompi;
use crate::{disable, lifecycle, parameters, pmix, runtime, session};

const JOB_WIDE_SETTINGS_KEY: &CStr = c"tandem.settings";
/// Exceeds the time that a launcher takes to kill a job.
const KILL_DELAY: Duration = Duration::from_secs(3);

/// Adds tandem to `mca_pml_base_pml`, the PMLs that Open MPI initializes. That list contains only a few stock names, or
/// the unsplit value of the `pml` parameter.
pub extern "C" fn open() -> c_int {
    let chosen = parameters::get_text(c"pml");
    let listed = chosen.split(',').filter(|_| !chosen.starts_with('^'));
    for name in listed.chain(["tandem"]).filter_map(|name| CString::new(name).ok()) {
        // SAFETY: Open MPI has already constructed the array, and frees its strings.
        unsafe { (ompi().opal_pointer_array_add)(ompi().mca_pml_base_pml, libc::strdup(name.as_ptr()).cast()) };
    }
    SUCCESS
}

/// Starts a session and returns its priority, or `None` so that Open MPI selects a stock PML.
pub fn try_init(threads: bool) -> Option<c_int> {
    if disable::is_disabled() {
        log_verbose("is disqualified: the `disable` setting is 1");
        return None;
    }
    let settings = parameters::read().unwrap_or_else(|cause| abort_during_startup(cause));
    let forced = parameters::get_text(c"pml") == "tandem";
    match if forced {
        check_supported().map(|()| "the `pml` parameter selects tandem".to_owned())
    } else {
        check_automatic_selection(&settings)
    } {
        Ok(reason) => log_verbose(format_args!("offers priority {}: {reason}", settings.priority)),
        Err(cause) if forced => abort_during_startup(cause),
        Err(cause) => {
            log_verbose(format_args!("is disqualified: {cause}"));
            return None;
        }
    }
    let (priority, job_wide_settings) = (settings.priority, describe_job_wide_settings(&settings));
    lifecycle::init(settings, threads).unwrap_or_else(|cause| match cause {
        Error::Load { .. } => {
            abort_during_startup(format_args!("{cause}. Install UCX beside Open MPI, or put it on LD_LIBRARY_PATH"))
        }
        _ => abort_during_startup(cause),
    });
    if ompi().process().name.rank == 0 {
        session::session().common_module.worker().unused_settings().iter().for_each(print_message);
        pmix::put(JOB_WIDE_SETTINGS_KEY, None, job_wide_settings.as_bytes())
            .unwrap_or_else(|cause| abort_during_startup(cause));
    }
    Some(priority.into())
}

fn check_supported() -> Result<()> {
    if ompi().interface.series.is_fault_tolerance_enabled() {
        let cause = "fault tolerance (ULFM) is not supported; run without --with-ft, or use --mca pml ob1";
        return Err(Error::Unsupported(cause.into()));
    }
    if parameters::is_monitoring_enabled() {
        let cause = "pml_monitoring_enable is set, but Open MPI's monitoring components do not work on tandem; use \
                     the `stats` or `report` setting, or run on the stock components with pml_tandem_disable=1";
        return Err(Error::Unsupported(cause.into()));
    }
    Ok(())
}

/// Returns the reason for automatic selection, or as an error the reason for disqualification.
fn check_automatic_selection(settings: &Settings) -> Result<String> {
    check_supported()?;
    let selection = devices::decide_selection(
        &devices::discover_resources(ompi().library_directory.as_deref())?.resources,
        settings,
    );
    if selection.volunteers { Ok(selection.reason) } else { Err(Error::Unsupported(selection.reason)) }
}

/// Fails if this rank has another PML than its peers, and aborts the job if its settings differ from rank 0's.
///
/// # Safety
/// The arguments are those that Open MPI passed to `add_procs`.
pub unsafe fn check_peers(processes: *mut c_void, count: usize) -> c_int {
    // SAFETY: the caller guarantees that `processes` and `count` are the arguments of `add_procs`.
    let status = unsafe { (ompi().mca_pml_base_pml_check_selected)(c"tandem".as_ptr(), processes, count) };
    let name = ompi().process().name;
    if status == SUCCESS && name.rank != 0 {
        let local_settings = describe_job_wide_settings(&session::session().common_module.options().settings);
        match pmix::get_bytes(ProcessName { rank: 0, ..name }, JOB_WIDE_SETTINGS_KEY) {
            Ok(root_settings) if root_settings == local_settings.as_bytes() => {}
            Ok(root_settings) => abort_job(format_args!(
                "this rank has {local_settings}, but rank 0 has {}",
                String::from_utf8_lossy(&root_settings)
            )),
            Err(cause) => abort_job(format_args!("rank 0 does not run on tandem ({cause})")),
        }
    }
    if status == SUCCESS {
        session::session()
            .common_module
            .detect_oversubscription(pmix::list_node_ranks().into_iter().map(ProcessName::to_peer));
    }
    status
}

/// As [`abort_job`], while other ranks may still be connecting to the launcher. PMIx 5.0.8's server deadlocks if it
/// kills one of those, so this first waits for every rank's modex data. An aborting rank publishes a placeholder.
fn abort_during_startup(cause: impl Display) -> ! {
    if pmix::put(runtime::MODEX_KEY, None, &[0]).is_ok() {
        pmix::wait_for_job(runtime::MODEX_KEY);
    }
    abort_job(cause)
}

/// Aborts the job with one message, although most errors occur on all ranks and the ranks cannot communicate yet.
/// Rank 0 logs first, then the first rank of each node. The launcher kills the other ranks during their delay.
fn abort_job(cause: impl Display) -> ! {
    let process = ompi().process();
    let delay_factor = u32::from(process.name.rank != 0) + u32::from(process.local_rank != 0);
    std::thread::sleep(KILL_DELAY * delay_factor);
    // SAFETY: the hostname is a C string that Open MPI owns.
    let node = unsafe { CStr::from_ptr(process.hostname) }.to_string_lossy();
    // `PMIx_Abort` often deadlocks mpirun while other ranks are in a fence.
    abort_process(format_args!("rank {} on {node} cannot start: {cause}", process.name.rank))
}

/// Logs `message` if `pml_base_verbose` is positive.
fn log_verbose(message: impl Display) {
    if parameters::is_verbose() {
        print_message(format_args!("rank {} {message}", ompi().process().name.rank));
    }
}
