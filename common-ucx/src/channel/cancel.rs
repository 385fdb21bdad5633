//! Cancels receives and sends that have not been matched.

use super::transport::Control;
use super::{Channel, Message, PollMode};
use crate::envelope::Kind;
use crate::list::Handle;
use crate::peer::Peer;
use crate::request::{Outcome, Phase, Request};

impl Channel<'_> {
    /// Completes `request` as cancelled if it has not been matched. For a send whose envelope has left, that takes a
    /// reply from the receiver.
    pub fn cancel(&mut self, request: Request) {
        // A probe may have reported a message that is still in the transport, and that the receive has to match.
        if request.phase.get() == Phase::Posted {
            self.poll_shared_memory(PollMode::Single);
        }
        let key = (request.handler.get(), request.envelope());
        match (
            request.phase.get(),
            request.peer.get().filter(|_| request.is_tracked.get() && !request.is_receive.get()),
        ) {
            (Phase::Posted, _) => {
                self.get_handler(key.0).remove_posted(request);
                request.outcome.set(Outcome::Cancelled);
                self.complete_receive(request);
            }
            (Phase::Queued, Some(peer)) if !request.is_header_sent.get() => {
                self.link(peer).pending_sends.remove(request);
                request.outcome.set(Outcome::Cancelled);
                self.complete_send(request);
            }
            (Phase::Streaming, _) => {}
            (_, Some(peer)) if !request.awaits_cancel_reply.replace(true) => {
                self.send_control(peer, Control { key, ..Control::new(Kind::Cancel, request.id, 0) });
            }
            _ => self.cancel_device_request(request),
        }
    }

    pub(super) fn handle_cancel(&mut self, peer: Handle<Peer>, Control { send_id, key, .. }: Control) {
        // An earlier message of the same request may be in the queue too, but it would be matched first.
        let is_cancelled = |message: &Message| message.is_from(peer, send_id);
        let message = self.get_handler(key.0).remove_unexpected(key.1, &is_cancelled);
        // SAFETY: the handler has removed the message.
        let kind = message.map_or(Kind::NotCancelled, |message| unsafe {
            self.discard(message);
            Kind::Cancelled
        });
        self.send_control(peer, Control::new(kind, send_id, 0));
    }
}
