//! Point-to-point messages on the shared channel: matching, send modes, probes, and persistent and partitioned requests.

mod communicator;
mod external;
mod matching;
mod partitioned;
mod partitioned_state;
mod persistent;
mod transfer;
mod wildcards;

use std::sync::Arc;

use tandem_common_ucx::{Callback, Channel, CommonModule, Group, Request};

pub use crate::communicator::{Communicator, MatchedMessage, Pattern, Status};
pub use crate::external::{ExternalTransfer, ReceiveReduction};
pub use crate::matching::UnreceivedMessage;
use crate::matching::{HANDLER_ID, Matcher, get_matcher};
pub use crate::partitioned::{Partitioned, PartitionedArguments, PartitionedCallback};
pub use crate::persistent::{PersistentTransfer, TransferDirection};
pub use crate::transfer::SendMode;

/// The point-to-point component. It must be attached to a common module once, before any peer can send.
pub struct Pml {
    common_module: Arc<CommonModule>,
}

impl Pml {
    pub fn attach(common_module: Arc<CommonModule>) -> Self {
        for handler in [HANDLER_ID, partitioned::HANDLER_ID, external::HANDLER_ID] {
            // SAFETY: the matcher has no thread-local state, and returns each request and message once.
            unsafe { common_module.channel().attach(handler, Matcher::new(handler)) };
        }
        Self { common_module }
    }

    /// Creates a communicator in which this process sends as `rank` to the members of `peers`. `context` is the same on
    /// all its ranks, and unique among the live communicators of this process.
    pub fn create_communicator(&self, peers: Arc<Group>, context: u64, rank: u32) -> Communicator {
        assert!(
            Arc::ptr_eq(peers.common_module(), &self.common_module),
            "`peers` belongs to a different common module"
        );
        Communicator::new(peers, context, rank)
    }

    /// Lists the messages that arrived but were never received, up to a fixed count.
    pub fn list_unreceived(&self) -> Vec<UnreceivedMessage> {
        get_matcher(&mut self.common_module.channel()).list_unreceived()
    }
}

/// [`Channel::try_complete_posted`] for a point-to-point request.
///
/// # Safety
/// A [`Communicator`] on this channel has started `request`.
#[inline(always)]
pub unsafe fn try_complete_receive(channel: &mut Channel, request: Request, is_blocking: bool) -> Option<Callback> {
    // SAFETY: `Pml::attach` attached the matcher, and the caller guarantees the request.
    unsafe { channel.try_complete_posted::<Matcher>((request, HANDLER_ID), is_blocking) }
}
