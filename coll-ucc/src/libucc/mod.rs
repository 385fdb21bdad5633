//! An unmodified libucc on the shared worker: its configuration, context and teams.

mod bootstrap;
mod context;
mod imports;
mod library;
mod monitor;
mod settings;
mod tags;
mod team;

use tandem_common_ucx::{CommonModule, Group, Result};

pub(crate) use self::context::Context;
pub(crate) use self::library::check_status;
pub(crate) use self::monitor::TeamMonitor;
pub(crate) use self::team::{Team, TeamLease};

/// The ranks that create a context or a team, and an allgather among them that does not use UCC.
pub(crate) trait OutOfBand: 'static {
    fn group(&self) -> &Group;
    fn rank(&self) -> usize;

    /// Gathers the `local` bytes of every rank into `gathered`, in rank order.
    fn allgather_bytes(&self, local: &[u8], gathered: &mut [u8]) -> Result<()>;

    fn common_module(&self) -> &CommonModule {
        self.group().common_module()
    }

    fn allgather_u64(&self, local: u64) -> Result<Vec<u64>> {
        let mut gathered = vec![[0; 8]; self.group().size()];
        self.allgather_bytes(&local.to_le_bytes(), gathered.as_flattened_mut())?;
        Ok(gathered.into_iter().map(u64::from_le_bytes).collect())
    }

    fn is_equal_on_all_ranks(&self, local: u32) -> Result<bool> {
        Ok(self.allgather_u64(local.into())?.iter().all(|&value| value == u64::from(local)))
    }
}
