//! The messages between an origin and a target: a batch of commands, or a batch of replies.
//!
//! The envelope's context has the window's id at the receiver and at the sender, its source is the sender's rank in the
//! window, and its tag has the [`flags`].

use tandem_common_ucx::Envelope;

pub(crate) mod flags {
    pub const IS_REPLY: i32 = 1;
    /// The target takes this lock before the batch's commands.
    pub const LOCK_SHARED: i32 = 1 << 1;
    pub const LOCK_EXCLUSIVE: i32 = 1 << 2;
    /// The target does these after the commands.
    pub const UNLOCK: i32 = 1 << 3;
    pub const COMPLETE: i32 = 1 << 4;
    pub const SEND_KEY: i32 = 1 << 5;
    /// In a batch of commands, asks for an acknowledgment. In a batch of replies, is one.
    pub const ACK: i32 = 1 << 6;
    /// The target has called `MPI_Win_post`.
    pub const POST: i32 = 1 << 7;
    /// The target has rejected a command that has no result.
    pub const REJECTED: i32 = 1 << 8;
    /// The next batch is being written.
    pub const HAS_SUCCESSOR: i32 = 1 << 9;
}

/// The number of layouts that a target caches for one origin and window. The origin selects the slot.
pub(crate) const LAYOUT_SLOT_COUNT: usize = 16;

/// Identifies one direction between two ranks of a window.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub receiver_id: u32,
    pub sender_id: u32,
    pub sender_rank: u32,
}

impl Route {
    #[inline(always)]
    pub fn to_envelope(self, flags: i32) -> Envelope {
        let context = u64::from(self.receiver_id) | u64::from(self.sender_id) << 32;
        Envelope { context, source: self.sender_rank, tag: flags }
    }

    #[inline(always)]
    pub fn from_envelope(Envelope { context, source, .. }: Envelope) -> Self {
        Self { receiver_id: context as u32, sender_id: (context >> 32) as u32, sender_rank: source }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CommandKind {
    Put,
    Get,
    AtomicGet,
    Replace,
    Reduce,
    CompareAndSwap,
    /// The payload is an encoded plan.
    DefineLayout,
}

/// A header, which the command's operand follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Command {
    pub kind: CommandKind,
    pub has_result: bool,
    pub layout_slot: Option<u8>,
    /// The code of a reduction, or else an element size.
    pub code: u16,
    /// The offset of the layout's base in the window.
    pub address: usize,
    /// The packed bytes of the whole operation, and the range of them that this command covers.
    pub total_len: usize,
    pub offset: usize,
    pub len: usize,
}

const HAS_RESULT: u8 = 1 << 6;
/// The header has two more words, since the command is a part of an operation, or very large.
const IS_EXTENDED: u8 = 1 << 7;
const NO_LAYOUT: u8 = u8::MAX;
/// The length of an extended command that ends with its operation.
const REMAINING_LEN: u32 = u32::MAX;

impl Command {
    pub const MAX_BYTES: usize = 32;

    /// `len` is less than `u32::MAX`, unless the command ends its operation.
    #[inline(always)]
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let is_extended = self.len != self.total_len || self.len >= REMAINING_LEN as usize;
        let kind =
            self.kind as u8 | if self.has_result { HAS_RESULT } else { 0 } | (u8::from(is_extended) * IS_EXTENDED);
        let len = self.len.min(REMAINING_LEN as usize) as u64;
        let slot = self.layout_slot.unwrap_or(NO_LAYOUT);
        let first = u64::from(kind) | u64::from(slot) << 8 | u64::from(self.code) << 16 | len << 32;
        bytes.extend_from_slice([first, self.address as u64].map(u64::to_ne_bytes).as_flattened());
        if is_extended {
            bytes.extend_from_slice([self.total_len, self.offset].map(usize::to_ne_bytes).as_flattened());
        }
    }

    /// Removes a header from the start of `bytes`.
    #[inline(always)]
    pub fn decode(bytes: &mut &[u8]) -> Self {
        use CommandKind::*;
        let (first, address) = (take_word(bytes), take_word(bytes) as usize);
        let (kind, slot, len) = (first as u8, (first >> 8) as u8, (first >> 32) as usize);
        let (total_len, offset) =
            if kind & IS_EXTENDED == 0 { (len, 0) } else { (take_word(bytes) as usize, take_word(bytes) as usize) };
        let len = if len == REMAINING_LEN as usize { total_len - offset } else { len };
        assert!(offset <= total_len && len <= total_len - offset, "a command is within its operation");
        Self {
            kind: [Put, Get, AtomicGet, Replace, Reduce, CompareAndSwap, DefineLayout][usize::from(kind % HAS_RESULT)],
            has_result: kind & HAS_RESULT != 0,
            layout_slot: (slot != NO_LAYOUT).then_some(slot),
            code: (first >> 16) as u16,
            address,
            total_len,
            offset,
            len,
        }
    }
}

/// A header, which its number of bytes follows.
#[derive(Clone, Copy)]
pub(crate) enum Reply {
    /// The next bytes of the oldest incomplete result.
    Data(usize),
    /// The command of the oldest incomplete result is outside the window.
    Rejected,
    /// What the origin needs to access the window by RDMA.
    Key(usize),
}

impl Reply {
    pub const BYTES: usize = 8;

    #[inline(always)]
    pub fn encode(self, bytes: &mut Vec<u8>) {
        let word = match self {
            Self::Data(len) => len << 2,
            Self::Rejected => 1,
            Self::Key(len) => len << 2 | 2,
        };
        bytes.extend_from_slice(&word.to_ne_bytes());
    }

    /// Removes a header from the start of `bytes`.
    #[inline(always)]
    pub fn decode(bytes: &mut &[u8]) -> Self {
        let word = take_word(bytes) as usize;
        match word & 3 {
            0 => Self::Data(word >> 2),
            1 => Self::Rejected,
            _ => Self::Key(word >> 2),
        }
    }
}

#[inline(always)]
pub(crate) fn take_bytes<'b>(bytes: &mut &'b [u8], len: usize) -> &'b [u8] {
    bytes.split_off(..len).expect("a batch contains what its headers announce")
}

#[inline(always)]
fn take_word(bytes: &mut &[u8]) -> u64 {
    u64::from_ne_bytes(take_bytes(bytes, 8).as_chunks().0[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_of_any_size_is_decoded_unchanged() {
        for (total_len, offset, len) in [(8, 0, 8), (1 << 40, 1 << 33, 100), (1 << 40, 64, (1 << 40) - 64)] {
            let (kind, layout_slot, address) = (CommandKind::AtomicGet, Some(15), usize::MAX - 7);
            let command =
                Command { kind, has_result: true, layout_slot, code: 0xfedc, address, total_len, offset, len };
            let mut bytes = Vec::new();
            command.encode(&mut bytes);
            let mut remaining = &bytes[..];
            assert_eq!((Command::decode(&mut remaining), remaining.len()), (command, 0));
        }
    }
}
