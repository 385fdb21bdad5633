//! What identifies a message, and the kinds of packet that every transport carries.

/// What a receive matches on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Envelope {
    pub context: u64,
    pub source: u32,
    pub tag: i32,
}

/// Selects the component that matches a message. Each component defines its own, which is equal in all processes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct HandlerId(pub(crate) u8);

impl HandlerId {
    pub(crate) const COUNT: usize = 8;
    /// Carries the channel's own messages about device buffers.
    pub(crate) const DEVICE: Self = Self(6);
    /// Carries the messages of the [`Service`](crate::Service).
    pub const SERVICE: Self = Self(7);

    pub const fn new(index: u8) -> Self {
        assert!(index < Self::DEVICE.0);
        Self(index)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The start of a message whose sender expects no reply.
    Eager,
    /// The start of a message whose sender waits for a `Cts`.
    Rts,
    /// The envelope of an eager message that flow control holds back. The receiver may send the `Cts` before a match.
    Deferred,
    /// The next eager bytes of the sender's latest message.
    EagerData,
    /// The next bytes for the receive that a `Cts` named.
    Data,
    /// The sender has copied the next bytes to that receive's buffer itself.
    Written,
    /// The receiver has matched the send, and accepts the rest of its payload.
    Cts,
    /// Asks the receiver to drop the send's message unless it has been matched. The reply is one of the next two.
    Cancel,
    Cancelled,
    NotCancelled,
    /// Allows the sender more eager bytes.
    Credit,
    /// Several `Eager` messages in one active message.
    Bundle,
    /// The start of an `Eager` message over TCP whose other bytes follow as `EagerData`.
    FirstFragment,
}

impl Kind {
    /// Whether `value` is `Eager`, `Rts` or `Deferred`.
    #[inline(always)]
    pub fn is_head(value: u8) -> bool {
        value <= Self::Deferred as u8
    }

    #[inline(always)]
    pub fn from_u8(value: u8) -> Self {
        assert!(value <= Self::FirstFragment as u8, "a peer sends only known kinds of packet");
        // SAFETY: the discriminants are the integers from zero to that of `FirstFragment`.
        unsafe { std::mem::transmute(value) }
    }
}

/// The header of an active message. It has only integers, so any bytes are a valid value.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NetworkHeader {
    pub envelope: Envelope,
    pub sender: u64,
    /// UCP guarantees no order for active messages.
    pub sequence: u32,
    pub send_id: u32,
    /// The receive's id in `Cts` and `Data`, the length of a message that is withheld or split, and otherwise credit.
    pub value: u32,
    pub kind: u8,
    pub handler: HandlerId,
    /// Nonzero if the message used the sender's credit.
    pub is_charged: u8,
    /// Nonzero if the payload follows only after a `Cts`.
    pub is_withheld: u8,
}
