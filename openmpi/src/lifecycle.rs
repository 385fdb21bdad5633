//! Creates the session, drives its progress, and finalizes it.

use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use tandem_coll_ucc::Coll;
use tandem_common_ucx::hooks::{PACK_FUNCTIONS, WAIT_FUNCTIONS};
use tandem_common_ucx::settings::Settings;
use tandem_common_ucx::{CommonModule, Options, Result, SignalThread, Threading, WaitTableLocation};
use tandem_osc_ucx::Osc;
use tandem_pml_ucx::Pml;

use crate::abi::ProcessName;
use crate::coll::creation;
use crate::datatype::{self, DatatypeCompiler};
use crate::object_ref::OBJECTS_DESTROYED;
use crate::ompi::ompi;
use crate::operator::Kernels;
use crate::pmix;
use crate::runtime::{self, OmpiRuntime};
use crate::session::{self, Session, current, session};
use crate::{memory_hooks, osc, pack, profile, wait, windows};

/// It uses the session, so it is stopped first.
static SIGNAL_THREAD: Mutex<Option<SignalThread>> = Mutex::new(None);

pub unsafe extern "C" fn progress() -> c_int {
    let Some(Session { common_module, .. }) = current() else { return 0 };
    profile::get_recorder().into_iter().for_each(profile::record_progress);
    if creation::take_completed_step() { 1 } else { common_module.progress_in_loop() as c_int }
}

/// A directory that the launcher has created for the ranks of this node, and removes after them.
fn get_node_directory() -> Option<PathBuf> {
    std::env::var_os("PMIX_SERVER_TMPDIR").map(PathBuf::from)
}

pub fn init(settings: Settings, threads: bool) -> Result<()> {
    memory_hooks::forward_to_ucx()?;
    let (process, basic_types, modex_key) =
        (ompi().process(), datatype::list_basic_types(), runtime::allocate_modex_key());
    let runtime = OmpiRuntime { modex_key: modex_key.clone(), datatype_compiler: DatatypeCompiler::new(&basic_types) };
    // SAFETY: Open MPI has already set these statics, and programs must respect their thread level.
    let common_module = unsafe {
        let options = Options {
            name: process.name.to_peer(),
            host: CStr::from_ptr(process.hostname).to_string_lossy().into_owned(),
            node: pmix::get_node_id(),
            job_rank_count: process.job_rank_count as usize,
            node_rank_count: process.node_peer_count as usize + 1,
            is_oversubscribed: ompi().is_oversubscribed(),
            threading: if threads || ompi().uses_threads() { Threading::Multiple } else { Threading::Serialized },
            library_directory: ompi().library_directory.clone(),
            settings,
        };
        CommonModule::open(Box::new(runtime), options)?
    };
    runtime::publish_modex_data(&modex_key, &common_module)?;
    let (pml, coll) = (Pml::attach(common_module.clone()), Coll::attach(common_module.clone())?);
    let osc = Osc::attach(common_module.clone(), osc::find_reduction);
    if let Some(directory) = get_node_directory() {
        let (local_rank, node_rank_count) = (process.local_rank.into(), common_module.options().node_rank_count);
        let path = directory.join(format!("tandem-waits.{}.{}", process.name.job, common_module.options().host));
        common_module.channel().share_waits(WaitTableLocation { path, local_rank, node_rank_count });
    }
    common_module.start_progress_thread();
    OBJECTS_DESTROYED.store(false, Relaxed);
    // SAFETY: Open MPI starts up on one thread, and has finalized any previous session.
    unsafe {
        session::replace(Some(Session { common_module, pml, coll, osc, kernels: Kernels::new(&basic_types) }));
        let common_module = &session().common_module;
        match WAIT_FUNCTIONS.check_version(ompi().version, &common_module.options().settings.hooks) {
            Ok(()) => wait::install(),
            Err(cause) => common_module.record_fallback(cause.to_string()),
        }
        if common_module.settings().profile.is_some() {
            (ompi().interface.install_profile)(&ompi().interface.call_tables);
        }
        match tandem_report::start_signal_thread(get_job, get_node_directory()) {
            Ok(thread) => *SIGNAL_THREAD.lock().unwrap() = thread,
            Err(cause) => common_module.record_fallback(format!("a signal will not write the report: {cause}")),
        }
        let pack_check = PACK_FUNCTIONS.check_version(ompi().version, &common_module.options().settings.hooks);
        let pack_fallbacks = pack_check.map_or_else(|cause| vec![cause.to_string()], |()| pack::install());
        pack_fallbacks.into_iter().for_each(|reason| common_module.record_fallback(reason));
        creation::start_tracking();
        windows::start_counting();
    }
    Ok(())
}

fn get_job() -> tandem_report::Job<'static> {
    let Session { common_module, pml, coll, .. } = session();
    tandem_report::Job {
        common_module,
        pml,
        coll,
        recorder: profile::get_recorder(),
        rank: common_module.name().0 as u32,
        get_peer_name: &|rank| ProcessName { rank, ..ompi().process().name }.to_peer(),
        spawned: std::env::var_os("OMPI_PARENT_PORT").is_some(),
    }
}

/// Writes the report and disconnects, collectively over the job. Open MPI has destroyed its communicators.
pub fn disconnect() {
    let Some(session) = current() else { return };
    OBJECTS_DESTROYED.store(true, Relaxed);
    session.coll.close();
    profile::get_recorder().inspect(|recorder| recorder.stop_clock());
    tandem_report::output_counters(&get_job());
    SIGNAL_THREAD.lock().unwrap().take();
    // SAFETY: Open MPI is finalizing on this thread alone. A type that it freed has been evicted from the cache.
    unsafe { session.common_module.close(|| pmix::fence(|| session.common_module.progress())) };
    if !runtime::is_in_mpi_finalize() {
        pmix::keep_connection_until_exit();
    }
    finalize();
}

/// Drops the session, if there is one, without involving any peer.
pub fn finalize() {
    SIGNAL_THREAD.lock().unwrap().take();
    // SAFETY: Open MPI finalizes when no other call is running, and ignores an unregistered callback.
    unsafe {
        if let Some(_session) = session::replace(None) {
            profile::uninstall();
            wait::restore();
            (ompi().opal_progress_unregister)(progress);
        }
    }
}
