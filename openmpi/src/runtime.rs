//! Implements the common module's `Runtime` trait with Open MPI.

use std::ffi::{CStr, CString, c_int};
use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tandem_common_ucx::gpu::Accelerator;
use tandem_common_ucx::{CommonModule, Datatype, Description, Error, Operator, PeerName, Result, Runtime, Scope};

use crate::abi::{self, ProcessName};
use crate::datatype::DatatypeCompiler;
use crate::error::log_error;
use crate::object_ref::OBJECTS_DESTROYED;
use crate::ompi::ompi;
use crate::pmix;

pub const MODEX_KEY: &CStr = c"tandem.modex";

/// Whether Open MPI is in `MPI_Finalize`, and past the program's last callbacks.
pub fn is_in_mpi_finalize() -> bool {
    // SAFETY: the pointer is to a static of Open MPI.
    unsafe { &*ompi().ompi_mpi_state }.load(Relaxed) == abi::FINALIZING
}

impl ProcessName {
    pub fn to_peer(self) -> PeerName {
        PeerName(u64::from(self.job) << 32 | u64::from(self.rank))
    }

    fn from_peer(PeerName(name): PeerName) -> Self {
        Self { job: (name >> 32) as u32, rank: name as u32 }
    }
}

/// Returns the key for this job's modex data. With Sessions a process may initialize MPI many
/// times, and PMIx may still have the data of an earlier initialization.
pub fn allocate_modex_key() -> CString {
    static INIT_COUNT: AtomicU32 = AtomicU32::new(0);
    match INIT_COUNT.fetch_add(1, Relaxed) {
        0 => MODEX_KEY.into(),
        init_count => CString::new(format!("tandem.modex.{init_count}")).expect("the key contains no NUL"),
    }
}

/// Publishes the modex data under `key`, and under `MODEX_KEY` for other jobs, which do not know the initialization
/// count.
pub fn publish_modex_data(key: &CStr, common_module: &CommonModule) -> Result<()> {
    let put_modex_data = |key| {
        [Scope::Remote, Scope::Local]
            .into_iter()
            .try_for_each(|scope| pmix::put(key, Some(scope), &common_module.encode_scoped_modex_data(scope)?))
    };
    put_modex_data(MODEX_KEY)?;
    if key == MODEX_KEY {
        return Ok(());
    }
    // Open MPI calls a fence next. A rank that is still disconnecting from PMIx after the previous session would be
    // excluded from that fence, and would then wait in it forever.
    put_modex_data(key)?;
    pmix::wait_for_node(key)
}

pub struct OmpiRuntime {
    pub modex_key: CString,
    pub datatype_compiler: DatatypeCompiler,
}

impl Runtime for OmpiRuntime {
    fn get_modex_data(&self, peer: PeerName) -> Result<Vec<u8>> {
        let name = ProcessName::from_peer(peer);
        let key = if name.job == ompi().process().name.job { &self.modex_key } else { MODEX_KEY };
        pmix::get_bytes(name, key)
            .map_err(|cause| Error::Runtime(format!("the peer published no tandem modex data ({cause})")))
    }

    fn log_error(&self, error: &Error) {
        log_error(error);
    }

    fn is_finalizing(&self) -> bool {
        // A session may outlive the world.
        OBJECTS_DESTROYED.load(Relaxed) || is_in_mpi_finalize() && ompi().interface.series.count_instances() <= 1
    }

    fn get_peer_label(&self, peer: PeerName) -> String {
        let ProcessName { job, rank } = ProcessName::from_peer(peer);
        if job == ompi().process().name.job { format!("rank {rank}") } else { format!("rank {rank} of job {job}") }
    }

    fn get_communicator_label(&self, context: u64) -> String {
        crate::communicator::format_context(context)
    }

    fn node_rank(&self) -> usize {
        ompi().process().local_rank.into()
    }

    fn ucx_variable_prefix(&self) -> Option<&'static CStr> {
        Some(c"MPI")
    }

    fn accelerator(&self) -> Option<Accelerator> {
        crate::accelerator::get_selected()
    }

    unsafe fn describe(&self, datatype: Datatype) -> Result<Description> {
        // SAFETY: the caller guarantees that the datatype is live.
        unsafe { self.datatype_compiler.describe(datatype.0.cast()) }
    }

    fn cache_slot_offset(&self) -> Option<usize> {
        Some(offset_of!(abi::Datatype, pml_data))
    }

    unsafe fn reduce(
        &self,
        op: Operator,
        datatype: Datatype,
        left: *const u8,
        right: *mut u8,
        count: usize,
    ) -> Result<()> {
        let count = c_int::try_from(count)
            .map_err(|_| Error::Unsupported(format!("a reduction has count={count}; expected at most 2^31 - 1")))?;
        // SAFETY: the caller guarantees that the handles are live and that both buffers contain `count` elements.
        unsafe { abi::apply_operator(ompi(), &ompi().interface, op.0.cast(), datatype.0.cast(), left, right, count) }
    }

    fn progress(&self) {
        // SAFETY: any thread that may call MPI may call `opal_progress`.
        unsafe { (ompi().opal_progress)() };
    }
}
