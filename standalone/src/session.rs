//! One rank's common module and components, from joining the job until leaving it.

use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use tandem_coll_ucc::Coll;
use tandem_common_ucx::{CommonModule, Group, Options, PeerName, Threading};
use tandem_pml_ucx::Pml;

use super::bootstrap::{Bootstrap, Exchange, Placement};
use super::runtime::{ModexTable, ProgressCallback, StandaloneRuntime};
use crate::{Config, Datatype, Error, Layout, Result};

const CONTEXT_ID: u64 = 0;

pub struct Session {
    pub(super) messages: tandem_pml_ucx::Communicator,
    /// Boxed, because nonblocking collectives keep a pointer to it.
    collectives: Box<tandem_coll_ucc::Communicator>,
    pml: Pml,
    coll: Arc<Coll>,
    pub(super) common_module: Arc<CommonModule>,
    bootstrap: Bootstrap,
}

impl Session {
    /// Collective. Waits call `progress_callback` periodically, so that the caller's runtime can progress too.
    ///
    /// # Safety
    /// Under [`Threading::Serialized`], only one thread at a time uses the session and the objects created from it.
    pub unsafe fn join(
        config: Config,
        exchange: Box<Exchange<'static>>,
        progress_callback: Option<ProgressCallback>,
        threading: Threading,
    ) -> Result<Self> {
        let (rank, rank_count) = (config.rank, config.ranks as usize);
        let (mut bootstrap, modex_table) = (Bootstrap { rank_count, exchange }, ModexTable::default());
        bootstrap.validate_ranks(rank, Ok(()))?;
        let Placement { host, node_rank, node_rank_count, oversubscribed } = bootstrap.find_placement(&config)?;
        bootstrap.check_settings_match(&config.settings)?;
        let opened = config.find_libraries().and_then(|library_directory| {
            let options = Options {
                name: PeerName(rank.into()),
                host,
                node: 0,
                job_rank_count: rank_count,
                node_rank_count,
                is_oversubscribed: oversubscribed,
                threading,
                library_directory,
                settings: config.settings,
            };
            let runtime = StandaloneRuntime { rank, node_rank, modex_table: modex_table.clone(), progress_callback };
            // SAFETY: the caller obeys the thread level, and every object that contains a handle borrows the session.
            let common_module = unsafe { CommonModule::open(Box::new(runtime), options) }?;
            Ok((Pml::attach(common_module.clone()), Coll::attach(common_module.clone())?, common_module))
        });
        let (pml, coll, common_module) = bootstrap.propagate_error(opened)?;
        // Both receive handlers are registered by now, and no rank sends before it has all ranks' modex data.
        _ = modex_table.set(bootstrap.allgatherv(&common_module.encode_modex_data())?);
        common_module.start_progress_thread();
        if rank == 0 {
            common_module.worker().unused_settings().iter().for_each(tandem_report::print_message);
        }
        let world_group =
            Arc::new(Group::new(common_module.clone(), (0..rank_count as u64).map(PeerName).collect::<Vec<_>>()));
        let mut session = Self {
            messages: pml.create_communicator(world_group.clone(), CONTEXT_ID, rank),
            collectives: Box::new(tandem_coll_ucc::Communicator::new(
                coll.clone(),
                world_group,
                None,
                CONTEXT_ID,
                rank as usize,
            )),
            pml,
            coll,
            common_module,
            bootstrap,
        };
        let ucc_result = session.collectives.init_ucc().map_err(Error::from);
        // Peers may still wait for this rank's last messages. None is in flight once the exchange returns.
        run_with_progress_thread(&session.common_module, || session.bootstrap.propagate_error(ucc_result))?;
        Ok(session)
    }

    /// Replaces [`Self::join`] on a rank that cannot build its `Config`, so that the other ranks fail too.
    pub fn fail_join(rank: u32, rank_count: u32, exchange: Box<Exchange<'static>>, cause: Error) -> Error {
        Bootstrap { rank_count: rank_count as usize, exchange }
            .validate_ranks(rank, Err(cause))
            .expect_err("`validate_ranks` fails if its argument is an error")
    }

    #[inline]
    pub fn common_module(&self) -> &CommonModule {
        &self.common_module
    }

    #[inline]
    pub fn collectives(&self) -> &tandem_coll_ucc::Communicator {
        &self.collectives
    }

    #[inline]
    pub fn rank(&self) -> u32 {
        self.collectives.rank() as u32
    }

    #[inline]
    pub fn rank_count(&self) -> usize {
        self.bootstrap.rank_count
    }

    /// Collective: outputs the counters if `stats` or `report` is set, and closes the connections.
    ///
    /// # Safety
    /// No transfer is in flight, and no other thread uses the session or its datatypes.
    pub unsafe fn leave(self) -> Result<()> {
        let rank = self.rank();
        let Self { messages, collectives, pml, coll, common_module, mut bootstrap } = self;
        drop((messages, collectives));
        coll.close();
        let get_peer_name = &|rank| PeerName(u64::from(rank));
        tandem_report::output_counters(&tandem_report::Job {
            common_module: &common_module,
            pml: &pml,
            coll: &coll,
            recorder: None,
            rank,
            get_peer_name,
            spawned: false,
        });
        let mut result = Ok(());
        // SAFETY: the caller excludes other threads. Every cached datatype is live, because `Drop` evicts it, and that
        // eviction is the only later use of the common module.
        unsafe {
            common_module.close(|| {
                if result.is_ok() {
                    result = run_with_progress_thread(&common_module, || bootstrap.barrier());
                }
            });
        }
        result
    }

    /// Creates a datatype. Only a `derived` one increments the `translations` counter.
    pub fn create_datatype(&self, layout: Layout, derived: bool) -> Arc<Datatype> {
        Datatype::new(self.common_module.clone(), layout, derived)
    }
}

/// Runs `blocking_call` while another thread drives progress, because peers may wait for this rank while it blocks in
/// `exchange`. `blocking_call` must not use the common module, so that access to it stays serialized.
fn run_with_progress_thread<T>(common_module: &CommonModule, blocking_call: impl FnOnce() -> T) -> T {
    let stopped = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            while !stopped.load(Relaxed) {
                if common_module.progress() == 0 {
                    thread::yield_now();
                }
            }
        });
        // Also on a panic, since the scope joins the thread before it unwinds.
        let _stop = DropGuard::new(&stopped, |stopped| stopped.store(true, Relaxed));
        blocking_call()
    })
}
