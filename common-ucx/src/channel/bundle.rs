//! Coalesces the small messages that are ready for one network peer at the same time into one active message.
//!
//! A send waits in its link's bundle only inside [`CommonModule::coalesce_sends`](crate::CommonModule::coalesce_sends), or
//! while UCP has not accepted an earlier small send to that peer. It completes with the bundle that carries it.

use ucx1_sys::{UCS_OK, ucs_status_t};

use super::Channel;
use crate::Buffer;
use crate::envelope::{Kind, NetworkHeader};
use crate::list::{Handle, List};
use crate::peer::Peer;
use crate::request::{Phase, Request, RequestSlot, SendOptions};

const HEADER_BYTES: usize = size_of::<NetworkHeader>();

/// The sends to one peer that have not been passed to UCP. In a bundle each is its header and its payload, and the
/// header's `sequence` is the payload's size.
#[derive(Default)]
pub(super) struct Bundle {
    sends: List<RequestSlot>,
    len: usize,
    /// The small send or bundle that UCP has not accepted yet.
    pub blocker: Option<Request>,
}

#[derive(Default)]
pub(super) struct Coalescing {
    scope_count: usize,
    /// The peers whose bundle waits for the end of the scopes.
    peers: Vec<Handle<Peer>>,
}

impl Channel<'_> {
    pub(crate) fn begin_coalescing(&mut self) {
        self.state.coalescing.scope_count += 1;
    }

    pub(crate) fn end_coalescing(&mut self) {
        self.state.coalescing.scope_count -= 1;
        self.flush_bundles();
    }

    /// Also called by each poll, since the caller of that may wait for a send.
    #[inline(always)]
    pub(super) fn flush_bundles(&mut self) {
        while let Some(peer) = self.state.coalescing.peers.pop() {
            self.flush_bundle(peer);
        }
    }

    /// Whether copying `len` bytes costs less than another message.
    #[inline(always)]
    pub(super) fn is_worth_coalescing(&self, len: usize) -> bool {
        let settings = self.process.settings();
        len < if self.process.worker().has_rdma() {
            settings.rdma_coalesce_limit.0
        } else {
            settings.tcp_coalesce_limit.0
        }
    }

    /// Adds an eager send to its peer's bundle, if more sends may join it with no delay.
    #[inline(always)]
    pub(super) fn try_bundle(&mut self, send: Request, peer: Handle<Peer>, header: NetworkHeader) -> bool {
        let is_bundled = (self.state.coalescing.scope_count > 0 || self.link(peer).bundle.blocker.is_some())
            && self.is_worth_coalescing(send.message_len())
            && !self.is_on_device(&send.buffer());
        if is_bundled {
            self.add_to_bundle(send, peer, header);
        }
        is_bundled
    }

    #[inline(never)]
    fn add_to_bundle(&mut self, send: Request, peer: Handle<Peer>, header: NetworkHeader) {
        let len = HEADER_BYTES + send.message_len();
        if self.link(peer).bundle.len + len > self.get_max_bundle_len(peer) {
            self.flush_bundle(peer);
        }
        send.header.set(header);
        send.phase.set(Phase::WithUcp);
        let bundle = &mut self.link(peer).bundle;
        let needs_flush = bundle.sends.is_empty() && bundle.blocker.is_none();
        bundle.sends.push(send);
        bundle.len += len;
        if needs_flush {
            self.state.coalescing.peers.push(peer);
        }
    }

    fn get_max_bundle_len(&self, peer: Handle<Peer>) -> usize {
        self.process.settings().immediate_send_limit.0.min(self.get_whole_message_limit(peer))
    }

    /// Passes the peer's bundle to UCP. Every later packet to the peer must follow this call.
    #[inline(always)]
    pub(super) fn flush_bundle(&mut self, peer: Handle<Peer>) {
        if !self.link(peer).bundle.sends.is_empty() {
            self.transmit_bundle(peer);
        }
    }

    #[inline(never)]
    fn transmit_bundle(&mut self, peer: Handle<Peer>) {
        let bundle = &mut self.link(peer).bundle;
        let (sends, len) = (std::mem::take(&mut bundle.sends), std::mem::take(&mut bundle.len));
        if let Some(only) = sends.first().filter(|first| HEADER_BYTES + first.message_len() == len) {
            return self.transmit(only, peer, only.header.get());
        }
        let (carrier, block) = (self.process.get_request(), self.process.blocks.get(len));
        let mut position = block.start();
        for send in sends.iter() {
            let send_len = send.message_len();
            send.transferred_bytes.set(send_len);
            // SAFETY: the block has the total size of the headers and payloads, and the send is incomplete.
            unsafe {
                let header = NetworkHeader { sequence: send_len as u32, ..send.header.get() };
                position.cast::<NetworkHeader>().write_unaligned(header);
                send.buffer().pack(0, position.add(HEADER_BYTES), send_len);
                position = position.add(HEADER_BYTES + send_len);
            }
            self.state.sent.coalesced += 1;
        }
        self.begin_send(
            carrier,
            peer,
            Default::default(),
            &Buffer::contiguous(block.start(), len),
            SendOptions::default(),
        );
        carrier.staging.set(Some(block));
        // SAFETY: the carrier is new, so its owner area is unused.
        unsafe { carrier.owner_area::<List<RequestSlot>>().write(sends) };
        self.transmit(carrier, peer, NetworkHeader { kind: Kind::Bundle as u8, ..NetworkHeader::default() });
    }

    /// Completes the sends of a bundle that UCP has completed with `status`.
    #[inline(never)]
    pub(super) fn complete_bundle(&mut self, carrier: Request, peer: Handle<Peer>, status: ucs_status_t) {
        self.complete(carrier);
        carrier.staging.take().into_iter().for_each(|block| self.process.blocks.put(block));
        // SAFETY: `transmit_bundle` stored the list, and nothing else refers to the carrier.
        let sends = unsafe {
            let sends = carrier.owner_area::<List<RequestSlot>>().read();
            self.process.release_request(carrier);
            sends
        };
        while let Some(send) = sends.pop() {
            if status == UCS_OK { self.update_send_state(send, peer) } else { self.fail_send(send) }
        }
    }

    /// Delivers the messages of a bundle. It stops at one that is corrupt.
    #[inline(never)]
    pub(super) fn handle_bundle(&mut self, sender: Handle<Peer>, mut bytes: &[u8]) {
        // SAFETY: any bytes are a valid header.
        let read_header = |bytes: &[u8]| unsafe { bytes.as_ptr().cast::<NetworkHeader>().read_unaligned() };
        while let Some(header) = bytes.split_off(..HEADER_BYTES).map(read_header)
            && let Some(payload) = bytes.split_off(..header.sequence as usize)
            && header.kind == Kind::Eager as u8
        {
            self.handle_packet(sender, &header, payload.len(), Ok(payload));
        }
    }
}
