//! One rank's handle to the job.

use std::cell::Cell;
use std::io;
use std::marker::PhantomData;

use tandem_common_ucx::Threading;
use tandem_standalone::{Session, Transfer};

use crate::typed_operator::BuiltinCache;
use crate::{Config, Counters, Error, Result};

/// One rank's handle to all ranks of a job. It is neither `Send` nor `Sync`.
///
/// Messages between two ranks are matched in order. Tags range from 0 to `i32::MAX`. The collectives are in
/// [`Collectives`](crate::Collectives).
pub struct World {
    pub(crate) builtins: Box<BuiltinCache>,
    pub(crate) session: Session,
    /// An empty vector whose allocation scopes reuse.
    pub(crate) transfer_storage: Cell<Vec<Transfer>>,
    thread: PhantomData<*const ()>,
}

impl World {
    /// Collective. `exchange` is an out-of-band allgather: every rank passes it the same number of bytes, and it
    /// returns all ranks' bytes in rank order. Only this call and [`Self::leave`] use it.
    ///
    /// This call sets environment variables for UCX and UCC, which other threads may read meanwhile.
    pub fn join(config: Config, exchange: impl FnMut(&[u8]) -> io::Result<Vec<u8>> + 'static) -> Result<Self> {
        // SAFETY: `World` and the types that borrow it are neither `Send` nor `Sync`, so only one thread uses the
        // session.
        let session = unsafe { Session::join(config, Box::new(exchange), None, Threading::Serialized) }?;
        Ok(Self { builtins: Box::default(), session, transfer_storage: Cell::default(), thread: PhantomData })
    }

    /// Collective: delivers the messages in flight, and closes the connections. Dropping the world does neither.
    pub fn leave(self) -> Result<()> {
        // SAFETY: transfers and datatypes borrow the world, which this call consumes, so none exists.
        unsafe { self.session.leave() }
    }

    pub fn rank(&self) -> u32 {
        self.session.rank()
    }

    /// Returns the number of ranks.
    pub fn ranks(&self) -> u32 {
        self.session.rank_count() as u32
    }

    pub fn counters(&self) -> Counters {
        self.session.common_module().counters()
    }

    /// Checks that the slice `parameter` has one entry per rank.
    pub(crate) fn check_list_length(&self, len: usize, parameter: &str) -> Result<()> {
        let rank_count = self.session.rank_count();
        if len == rank_count {
            Ok(())
        } else {
            Err(Error::Argument(format!("`{parameter}` has {len} entries; expected {rank_count}, one per rank")))
        }
    }
}
