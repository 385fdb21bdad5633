//! Implements the common module's [`Runtime`] callbacks with the exchanged modex data and this crate's handles.

use std::sync::{Arc, OnceLock};

use tandem_common_ucx::{self as common, Description, PeerName, Runtime};

use super::{Datatype, Operator};

/// Each rank's modex data, which contains its worker address. Set once, by the address exchange.
pub type ModexTable = Arc<OnceLock<Vec<Vec<u8>>>>;
pub type ProgressCallback = Box<dyn Fn() + Send + Sync>;

pub struct StandaloneRuntime {
    pub rank: u32,
    pub node_rank: usize,
    pub modex_table: ModexTable,
    pub progress_callback: Option<ProgressCallback>,
}

impl Runtime for StandaloneRuntime {
    fn get_modex_data(&self, PeerName(rank): PeerName) -> common::Result<Vec<u8>> {
        let modex_data = self.modex_table.get().and_then(|modex_table| modex_table.get(rank as usize));
        modex_data
            .cloned()
            .ok_or_else(|| common::Error::Runtime(format!("the address exchange gave no modex data for rank {rank}")))
    }

    fn node_rank(&self) -> usize {
        self.node_rank
    }

    fn log_error(&self, error: &common::Error) {
        tandem_report::log_error_once(self.rank, error);
    }

    unsafe fn describe(&self, datatype: common::Datatype) -> common::Result<Description> {
        // SAFETY: every datatype handle of this runtime comes from `Datatype::handle`.
        unsafe { &*datatype.0.cast::<Datatype>() }.describe()
    }

    fn cache_slot_offset(&self) -> Option<usize> {
        Some(Datatype::CACHE_SLOT_OFFSET)
    }

    unsafe fn reduce(
        &self,
        operator: common::Operator,
        datatype: common::Datatype,
        left: *const u8,
        right: *mut u8,
        count: usize,
    ) -> common::Result<()> {
        // SAFETY: both handles come from `Operator::create_reduction`, and the caller guarantees `count` elements at
        // `left` and `right`.
        unsafe { (*operator.0.cast::<Operator>()).apply(&*datatype.0.cast(), left, right, count) }
    }

    fn progress(&self) {
        self.progress_callback.iter().for_each(|progress_callback| progress_callback());
    }
}
