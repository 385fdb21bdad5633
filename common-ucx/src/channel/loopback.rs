//! The transport from a process to itself.

use super::transport::{Arrival, Control, Payload, Remainder, Transport};
use super::{Channel, SMALL_MESSAGE_BYTES};
use crate::envelope::Kind;
use crate::list::Handle;
use crate::peer::Peer;
use crate::request::{Phase, Request};

pub(super) struct Loopback;

impl Transport for Loopback {
    fn start_send(&self, channel: &mut Channel, send: Request, peer: Handle<Peer>) {
        channel.read_probed_message();
        channel.state.sent.to_self += 1;
        let (len, is_synchronous) = (send.message_len(), send.awaits_cts.replace(true));
        // A sender that blocks is also the receiver, so flow control would only delay a small message.
        let is_eager = len <= SMALL_MESSAGE_BYTES
            || len <= channel.process.settings().eager_limit.0 && !channel.state.flow_control.limits_large_messages();
        let kind = if is_eager && !is_synchronous { Kind::Deferred } else { Kind::Rts };
        let arrival = Arrival::eager((send.handler.get(), send.envelope()), peer, len);
        let arrival = Arrival { kind, eager_len: 0, send_id: send.id, remainder: Remainder::LocalSend, ..arrival };
        send.phase.set(Phase::AwaitingReply);
        channel.deliver(&arrival, Payload::cached(&[]), true);
        while let Some(message) = channel.link(peer).deferred.pop() {
            channel.buffer_deferred(message);
        }
    }

    fn resume_send(&self, _: &mut Channel, _: Request, _: Handle<Peer>) {
        unreachable!("the receiver copies a local message itself");
    }

    fn send_control(&self, channel: &mut Channel, peer: Handle<Peer>, control: Control) {
        channel.handle_control(peer, control);
    }
}
