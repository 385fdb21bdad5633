//! Splits a long eager message over TCP into active messages of one segment each.
//!
//! UCP would split it too, but would reassemble it in a buffer of its own before tandem can copy it to the receive.

use ucx1_sys::{UCS_OK, ucs_status_t};

use super::Channel;
use super::transport::{Arrival, Payload};
use crate::Buffer;
use crate::config::TCP_FRAGMENT_BYTES;
use crate::envelope::{Kind, NetworkHeader};
use crate::list::Handle;
use crate::peer::Peer;
use crate::request::{Outcome, Phase, Request, SendOptions};
use crate::ucp_datatype::MessageBuffer;

impl Channel<'_> {
    /// Passes all fragments to UCP, so that no other packet to `peer` comes between them.
    pub(super) fn transmit_fragments(&mut self, send: Request, peer: Handle<Peer>, mut header: NetworkHeader) {
        let (whole, len) = (send.buffer(), send.message_len());
        send.phase.set(Phase::WithUcp);
        (header.kind, header.value) = (Kind::FirstFragment as u8, len as u32);
        for start in (0..len).step_by(TCP_FRAGMENT_BYTES) {
            let (carrier, buffer) =
                (self.process.get_request(), whole.slice(start..len.min(start + TCP_FRAGMENT_BYTES)));
            // `send` has retained the layout and counted its bytes.
            self.begin_send(carrier, peer, Default::default(), &Buffer::EMPTY, SendOptions::default());
            carrier.message_buffer.set(MessageBuffer { buffer, message_len: buffer.len() });
            // SAFETY: the carrier is new, so its owner area is unused.
            unsafe { carrier.owner_area::<Request>().write(send) };
            self.transmit(carrier, peer, header);
            header.kind = Kind::EagerData as u8;
        }
    }

    /// Counts a fragment that UCP has completed with `status`. The last one completes its send.
    pub(super) fn complete_fragment(&mut self, carrier: Request, peer: Handle<Peer>, status: ucs_status_t) {
        let len = carrier.message_len();
        self.complete(carrier);
        // SAFETY: `transmit_fragments` stored the send, and nothing else refers to the carrier.
        let send = unsafe {
            let send = carrier.owner_area::<Request>().read();
            self.process.release_request(carrier);
            send
        };
        if status != UCS_OK {
            send.outcome.set(Outcome::Failed);
        }
        send.transferred_bytes.update(|sent_len| sent_len + len);
        match send.outcome() {
            _ if send.transferred_bytes.get() < send.message_len() => {}
            Outcome::Failed => self.fail_send(send),
            _ => self.update_send_state(send, peer),
        }
    }

    /// Delivers a fragment. One that does not fit its message is dropped, since a panic cannot leave UCP's callback.
    #[inline(never)]
    pub(super) fn handle_fragment(&mut self, sender: Handle<Peer>, header: &NetworkHeader, payload: Payload) {
        let (is_first, len) = (header.kind == Kind::FirstFragment as u8, header.value as usize);
        let expected_len = if is_first { len } else { self.link(sender).missing_fragment_bytes };
        let Some(missing_len) = expected_len.checked_sub(payload.bytes.len()).filter(|_| expected_len > 0) else {
            return;
        };
        if !is_first {
            self.continue_eager_message(sender, payload);
        } else if self.has_handler(header.handler) {
            self.record_used_credit(sender, len);
            let arrival = Arrival::eager((header.handler, header.envelope), sender, len);
            self.deliver(&Arrival { send_id: header.send_id, ..arrival }, payload, true);
        } else {
            return;
        }
        self.link(sender).missing_fragment_bytes = missing_len;
    }
}
