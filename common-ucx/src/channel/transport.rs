//! The interface between the channel and its transports: loopback, shared memory and the network.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::time::Instant;

use rustc_hash::FxHashMap;
use tandem_shm::{Mapping, RemoteMemory};

use super::{Channel, Message};
use crate::envelope::{Envelope, HandlerId, Kind};
use crate::events::ActiveMessage;
use crate::list::{Handle, List};
use crate::peer::Peer;
use crate::request::{Request, RequestSlot};

/// The sending side. A transport passes what it receives to `deliver`, `continue_receive` and `handle_control`.
pub(super) trait Transport {
    /// Sends the envelope and the eager bytes, and then calls `update_send_state`.
    fn start_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>);
    /// Sends the bytes that a CTS has accepted, and then calls `update_send_state`.
    fn resume_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>);
    fn send_control(&self, channel: &mut Channel, peer: Handle<Peer>, control: Control);
}

/// The transport to a peer that has failed.
pub(super) struct Unreachable;

impl Transport for Unreachable {
    fn start_send(&self, channel: &mut Channel, send: Request, _: Handle<Peer>) {
        channel.fail_send(send);
    }
    fn resume_send(&self, channel: &mut Channel, send: Request, _: Handle<Peer>) {
        channel.fail_send(send);
    }
    fn send_control(&self, _: &mut Channel, _: Handle<Peer>, _: Control) {}
}

/// A packet without a payload.
#[derive(Clone, Copy)]
pub(super) struct Control {
    pub kind: Kind,
    pub send_id: u32,
    /// The receive's id in a `Cts` and a `Written`, and the bytes in a `Credit`.
    pub value: u32,
    /// In a `Cts`, the receiver has copied the bytes before the first offset itself, and accepts those before the second.
    /// In a `Written`, the first is the number of bytes.
    pub range: [u64; 2],
    /// The message that a `Cancel` refers to. In a `Cts`, the context is the address for a single copy, or zero.
    pub key: (HandlerId, Envelope),
}

impl Control {
    pub fn new(kind: Kind, send_id: u32, value: u32) -> Self {
        Self { kind, send_id, value, range: [0, u64::MAX], key: Default::default() }
    }
}

/// The start of a message.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub envelope: Envelope,
    pub sender: Handle<Peer>,
    pub len: usize,
    /// The leading bytes that are sent whether or not a receive has matched.
    pub eager_len: u32,
    pub send_id: u32,
    pub remainder: Remainder,
    pub kind: Kind,
    pub handler: HandlerId,
}

impl Arrival {
    /// A message that arrives in one fragment. Its sender has no request.
    #[inline(always)]
    pub fn eager((handler, envelope): (HandlerId, Envelope), sender: Handle<Peer>, len: usize) -> Self {
        let (eager_len, remainder) = (len as u32, Remainder::Fragments);
        Self { envelope, sender, len, eager_len, send_id: u32::MAX, remainder, kind: Kind::Eager, handler }
    }
}

/// How the receiver gets the bytes after the eager ones.
#[derive(Clone, Copy)]
pub(super) enum Remainder {
    /// The sender writes those that the CTS accepts.
    Fragments,
    /// As `Fragments`, and the sender's buffer is in device memory.
    DeviceFragments,
    /// As `Fragments`, for any that the receiver does not copy from this address in the sender.
    Address(Packed<u64>),
    /// The sender sends all of them after the CTS, in one active message.
    ActiveMessage,
    /// The receiver fetches them with this UCP rendezvous descriptor.
    Descriptor(Packed<*mut c_void>),
    /// The receiver copies them from a send of this process.
    LocalSend,
}

/// Saves the padding in every unexpected message.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Packed<T: Copy>(pub T);

/// Received bytes.
#[derive(Clone, Copy)]
pub(super) struct Payload<'a> {
    pub bytes: &'a [u8],
    /// False if a core with a separate cache has just written them.
    pub is_cached: bool,
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub fn cached(bytes: &'a [u8]) -> Self {
        Self { bytes, is_cached: true }
    }
}

/// The destination of the eager bytes that are arriving from a peer.
#[derive(Clone, Copy)]
pub(super) enum Incoming {
    Unexpected(Handle<Message>),
    Matched(Request),
}

/// The protocol state for one peer that the fast paths do not need.
#[derive(Default)]
pub(super) struct Link {
    /// Sends whose envelope or eager bytes are not yet in shared memory, in the order of their calls.
    pub pending_sends: List<RequestSlot>,
    /// Matched sends with bytes left to write to shared memory.
    pub matched_sends: List<RequestSlot>,
    pub pending_controls: VecDeque<Control>,
    pub is_backlogged: bool,
    pub incoming: Option<Incoming>,
    pub mapping: Option<Mapping>,
    /// `Some(None)` if the peer's memory cannot be read.
    pub memory: Option<Option<RemoteMemory>>,
    pub bundle: super::bundle::Bundle,
    /// The bytes of the peer's latest message over TCP that have not arrived.
    pub missing_fragment_bytes: usize,
    pub sent_packet_count: u32,
    pub received_packet_count: u32,
    /// Active messages that overtook an earlier one, by sequence number.
    pub out_of_order: FxHashMap<u32, ActiveMessage>,
    /// The eager bytes that this process may still send, and those that it has received without returning the credit.
    pub credit: usize,
    pub owed_credit: usize,
    /// Unexpected messages whose payload flow control keeps at the peer.
    pub deferred: List<Message, 2>,
    pub needs_flow_control: bool,
    /// Since when this process has polled with deferred messages, without consuming a message from the peer.
    pub blocked_since: Option<Instant>,
    pub absence: super::wakeups::Absence,
}

impl Channel<'_> {
    #[inline(always)]
    pub(super) fn link(&mut self, peer: Handle<Peer>) -> &mut Link {
        &mut self.state.links[peer.index]
    }

    pub(super) fn send_control(&mut self, peer: Handle<Peer>, control: Control) {
        self.open_transport(peer).send_control(self, peer, control);
    }
}
