//! The transport between the ranks of a node. `docs/shared-memory.md` describes the protocol.

mod receive;
mod send;
mod single_copy;

use std::ptr::NonNull;

use tandem_shm::{CopyCosts, FragmentCost, Header, LocalSegment, Segment};

pub use self::receive::ProbeMode;
pub(super) use self::send::SharedMemory;
use super::{Channel, PollMode};
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::list::Handle;
use crate::peer::Peer;

/// Messages up to this size are sent in one fragment and without a request, unless flow control defers them.
pub const SMALL_MESSAGE_BYTES: usize = 8 << 10;
/// The kind of a cell that contains a whole eager message, and so needs no extension.
const SINGLE_FRAGMENT: u8 = u8::MAX;
/// The address in the RTS of a message in device memory.
pub(super) const DEVICE_ADDRESS: u64 = u64::MAX;
/// Set in the address of an RTS or a CTS to ask for a single copy.
pub(super) const PREFERS_SINGLE_COPY: u64 = 1 << 63;
/// A reduction on receive needs whole elements in each fragment.
pub(super) const FRAGMENT_ALIGNMENT: usize = 64;
/// The bytes that are read from one peer, or written to it, before the others get a turn.
const BYTES_PER_TURN: usize = 32 << 10;

#[derive(Default)]
pub(super) struct SharedMemoryState {
    pub local: Option<Handle<LocalSegment>>,
    /// The sender of the latest message, and how many consecutive messages it has sent.
    recent_sender: Option<Handle<Peer>>,
    recent_sender_count: u8,
    /// The latest sender, or the source of a later receive.
    polled_peer: Option<Handle<Peer>>,
    /// A probe has just found that peer's fastbox empty. The next probe takes a message from there faster than a poll.
    skips_polled_peer: bool,
    /// The sender of the message that a probe of any source has reported, unless a poll has read its fastbox since.
    probed_peer: Option<Handle<Peer>>,
    /// A scan polls every fastbox, not only that of `polled_peer`.
    polls_until_scan: u8,
    receives_since_scan: u8,
    /// The target of the latest send that allowed single copy, and whether the open ones have several targets.
    last_long_target: Option<Handle<Peer>>,
    has_several_targets: bool,
    /// Whether such a send has started since the latest long message arrived.
    has_new_long_send: bool,
    copy_costs: CopyCosts,
    write_cost: FragmentCost,
    /// Whether a turn ended at `BYTES_PER_TURN`.
    pub has_more_fragments: bool,
    /// The peers that send to this rank through a fastbox.
    pub fastbox_peers: Vec<Handle<Peer>>,
    /// The peers for which cells are pending.
    pub backlogged_peers: Vec<Handle<Peer>>,
    pub segment: Option<Box<Segment>>,
}

impl SharedMemoryState {
    pub fn new(segment: Option<Segment>) -> Self {
        let segment = segment.map(Box::new);
        // SAFETY: the box is dropped together with the handle.
        let local = segment.as_ref().map(|segment| unsafe { Handle::new(NonNull::from(&segment.local)) });
        Self { local, segment, ..Self::default() }
    }
}

impl Channel<'_> {
    #[inline(always)]
    pub(super) fn poll_shared_memory(&mut self, mode: PollMode) -> usize {
        let Some(local) = self.state.shared_memory.local else { return 0 };
        let event_count = self.read_queues(local, mode);
        if self.state.shared_memory.backlogged_peers.is_empty() {
            event_count
        } else {
            event_count + self.write_backlog()
        }
    }
}

#[inline(always)]
fn encode_header(kind: u8, (handler, envelope): (HandlerId, Envelope)) -> Header {
    let words = [envelope.context, u64::from(envelope.source) | u64::from(envelope.tag as u32) << 32];
    Header { words, bytes: [kind, handler.0] }
}

#[inline(always)]
fn decode_key(Header { words: [context, word], bytes }: Header) -> (HandlerId, Envelope) {
    (HandlerId(bytes[1]), Envelope { context, source: word as u32, tag: (word >> 32) as i32 })
}

/// Whether a cell of this kind starts a message.
#[inline(always)]
fn starts_message(kind: u8) -> bool {
    kind == SINGLE_FRAGMENT || Kind::is_head(kind)
}
