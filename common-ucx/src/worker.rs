//! The process's one UCP context and worker.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use ucx1_sys::*;

use crate::config::Config;
use crate::devices::Resource;
use crate::hooks::{self, memory_events, read_ahead, unnamed_segments};
use crate::ucp::{self, MIN_API_VERSION, check_status};
use crate::{Options, Result, Runtime, Scope, Threading, library, with_float_traps_masked};

/// `UCP_WORKER_ADDRESS_FLAG_NET_ONLY`.
const NET_ONLY_ADDRESS: u32 = 1;

pub struct Worker {
    api: &'static Ucp,
    context: AtomicPtr<ucp_context>,
    raw: AtomicPtr<ucp_worker>,
    unused_settings: Vec<String>,
    has_rdma: bool,
    allows_shared_memory: bool,
    eager_limit: Option<usize>,
}

impl Worker {
    /// Appends to `fallbacks` if a hook or the registration cache cannot be used.
    pub(crate) fn open(options: &Options, runtime: &dyn Runtime, fallbacks: &mut Vec<String>) -> Result<Self> {
        let api = ucp::load_api(options.library_directory.as_deref())?;
        fallbacks.extend(hooks::enable_ucx_hooks(ucp::get_version(api), &options.settings.hooks));
        unnamed_segments::install();
        fallbacks.extend(read_ahead::install().err().map(|cause| cause.to_string()));
        let mut config = Config::read(api, &options.settings, runtime.ucx_variable_prefix())?;
        config.apply_shared_memory_workarounds(options.node_rank_count)?;
        let has_unmap_events = memory_events::verify_unmap_events(&library::open(library::UCP, None)?)?;
        if !has_unmap_events {
            config.disable_registration_cache()?;
        }
        let mut worker = Self {
            api,
            context: AtomicPtr::default(),
            raw: AtomicPtr::default(),
            unused_settings: config.apply_ucc_parameters(options.library_directory.as_deref())?,
            has_rdma: false,
            allows_shared_memory: false,
            eager_limit: None,
        };
        let context = ucp_params_t {
            field_mask: u64::from(
                UCP_PARAM_FIELD_FEATURES
                    | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                    | UCP_PARAM_FIELD_ESTIMATED_NUM_PPN
                    | UCP_PARAM_FIELD_NODE_LOCAL_ID
                    | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            ),
            // The channel needs active messages. UCC asks for all four.
            features: u64::from(UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_TAG | UCP_FEATURE_AMO64),
            estimated_num_eps: options.job_rank_count,
            estimated_num_ppn: options.node_rank_count,
            // UCX distributes a node's ranks over its NICs by this number.
            node_local_id: runtime.node_rank(),
            // `ucp_mem_map` takes only the context's lock, which this enables.
            mt_workers_shared: (options.threading == Threading::Multiple).into(),
            ..Default::default()
        };
        let parameters = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: match options.threading {
                Threading::Serialized => UCS_THREAD_MODE_SERIALIZED,
                Threading::Multiple => UCS_THREAD_MODE_MULTI,
            },
            ..Default::default()
        };
        // SAFETY: each mask names the fields that are set, and `Drop` undoes whatever succeeded.
        unsafe {
            let (major, minor) = MIN_API_VERSION;
            check_status(
                api,
                "ucp_init",
                api.ucp_init_version(major, minor, &context, config.raw, worker.context.get_mut()),
            )?;
            let resources = crate::devices::list_resources(api, worker.context());
            worker.unused_settings.extend(config.list_unused_keys(&resources));
            worker.has_rdma = resources.iter().any(Resource::is_rdma);
            worker.allows_shared_memory = resources.iter().any(Resource::is_shared_memory);
            let create = || api.ucp_worker_create(worker.context(), &parameters, worker.raw.get_mut());
            check_status(api, "ucp_worker_create", config.with_transport_defaults(&resources, create))?;
        }
        if !config.is_set_by_user("RNDV_THRESH") {
            // By default UCP may send up to 16 MiB eagerly, and allocates and copies what exceeds one segment of the transport.
            let settings = &options.settings;
            worker.eager_limit =
                Some(if worker.has_rdma { settings.rdma_eager_limit.0 } else { settings.tcp_eager_limit.0 });
        }
        if worker.has_rdma && !has_unmap_events {
            fallbacks.push("the registration cache is disabled: UCX is not notified of unmapped memory".into());
        }
        Ok(worker)
    }

    /// A warning for each valid UCX or UCC parameter that was set but has no effect here.
    pub fn unused_settings(&self) -> &[String] {
        &self.unused_settings
    }

    #[inline]
    pub fn has_rdma(&self) -> bool {
        self.has_rdma
    }

    /// Whether UCX's list of transports includes shared memory.
    pub(crate) fn allows_shared_memory(&self) -> bool {
        self.allows_shared_memory
    }

    /// The size in bytes up to which a message through UCP is sent eagerly. With `None`, UCX decides.
    #[inline]
    pub(crate) fn eager_limit(&self) -> Option<usize> {
        self.eager_limit
    }

    #[inline]
    pub fn api(&self) -> &'static Ucp {
        self.api
    }

    pub fn context(&self) -> ucp_context_h {
        self.context.load(Relaxed)
    }

    #[inline]
    pub fn raw(&self) -> ucp_worker_h {
        self.raw.load(Relaxed)
    }

    /// Returns the number of events.
    #[inline(always)]
    pub(crate) fn progress(&self) -> usize {
        // SAFETY: only an open channel calls this, and the worker outlives the channel.
        with_float_traps_masked(
            #[inline(always)]
            || unsafe { self.api.ucp_worker_progress(self.raw()) as usize },
        )
    }

    pub(crate) fn query_address(&self, scope: Scope) -> Result<Vec<u8>> {
        let mut attributes = ucp_worker_attr_t {
            field_mask: u64::from(UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS),
            address_flags: if scope == Scope::Remote { NET_ONLY_ADDRESS } else { 0 },
            ..Default::default()
        };
        // SAFETY: the worker is live, and the address is copied before it is released.
        unsafe {
            check_status(self.api, "ucp_worker_query", self.api.ucp_worker_query(self.raw(), &mut attributes))?;
            let address = std::slice::from_raw_parts(attributes.address.cast(), attributes.address_length).to_vec();
            self.api.ucp_worker_release_address(self.raw(), attributes.address);
            Ok(address)
        }
    }

    /// # Safety
    /// Nothing uses the worker or its context afterwards.
    pub(crate) unsafe fn destroy(&self) {
        let (raw, context) = (self.raw.swap(ptr::null_mut(), Relaxed), self.context.swap(ptr::null_mut(), Relaxed));
        // SAFETY: the swaps make this the only release of each.
        unsafe {
            if !raw.is_null() {
                self.api.ucp_worker_destroy(raw);
            }
            if !context.is_null() {
                self.api.ucp_cleanup(context);
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the worker is being dropped, so nothing uses it afterwards.
        unsafe { self.destroy() }
    }
}
