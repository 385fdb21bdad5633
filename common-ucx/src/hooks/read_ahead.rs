//! Reads the TCP socket that is likely to have the next message, in place of a call of `epoll_wait`.
//!
//! UCX makes both system calls for each message. Its handler does not survive a socket without data, so the read goes to a
//! buffer here. Only then is the socket reported as readable, and UCX's `recv` is served from that buffer.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};

use libc::{EPOLLIN, epoll_event};
use rustc_hash::FxHashMap;

use crate::{Error, Result, library};

/// For a longer message, the extra copy costs about as much as `epoll_wait`.
const BUFFER_BYTES: usize = 16 << 10;
/// A read that finds no data lengthens the poll, so a prediction ends after this many in a row.
const MAX_MISS_COUNT: u32 = 64;
/// The other sockets are polled after at most this many reads that found data.
const MAX_HIT_COUNT: u32 = 8;

/// The entry of a socket in an epoll instance that reports it for as long as it is readable.
#[derive(Clone, Copy)]
struct Registration {
    epoll: c_int,
    user_data: u64,
}

/// A result of `recv` that UCX has not taken.
enum Pending {
    Bytes(Range<usize>),
    Error(c_int),
}

#[derive(Default)]
struct ReadAhead {
    registrations: FxHashMap<c_int, Registration>,
    /// The socket of the latest read. It does not change while a result is pending.
    socket: Option<c_int>,
    pending: Option<Pending>,
    buffer: Vec<u8>,
    /// Zero unless the latest two reads were short, and from `socket`.
    remaining_miss_count: u32,
    hit_count: u32,
}

fn lock_state() -> MutexGuard<'static, ReadAhead> {
    static STATE: LazyLock<Mutex<ReadAhead>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap()
}

/// libucp must be loaded. After an error, UCX polls as it does without the hook.
pub(crate) fn install() -> Result<()> {
    static FAILURE: OnceLock<Option<String>> = OnceLock::new();
    if !super::READ_AHEAD.is_enabled() {
        return Ok(());
    }
    let ucs = library::open("libucs.so.0", None)?;
    // Only the last one reads ahead, so a partial failure is harmless.
    let replacements = [
        ("close", close as *const c_void),
        ("epoll_ctl", epoll_ctl as _),
        ("recv", recv as _),
        ("epoll_wait", epoll_wait as _),
    ];
    // SAFETY: the replacements have the signatures of the originals.
    let replace = || unsafe { super::replace_imports(ucs, &replacements) }.err().map(|cause| cause.to_string());
    FAILURE.get_or_init(replace).as_ref().map_or(Ok(()), |cause| {
        Err(Error::Unsupported(format!("TCP sockets are not read ahead: cannot rebind the imports of libucs: {cause}")))
    })
}

impl ReadAhead {
    fn record_read(&mut self, socket: c_int, len: usize) {
        if self.pending.is_none() {
            let is_repeated = self.socket.replace(socket) == Some(socket);
            self.remaining_miss_count = if is_repeated && len < BUFFER_BYTES { MAX_MISS_COUNT } else { 0 };
        }
    }

    /// Returns `None` at the end of the stream too, which `epoll_wait` keeps reporting.
    fn read_socket(&mut self, socket: c_int) -> Option<Pending> {
        self.buffer.resize(BUFFER_BYTES, 0);
        // SAFETY: the buffer has that size.
        match unsafe { libc::recv(socket, self.buffer.as_mut_ptr().cast(), BUFFER_BYTES, libc::MSG_DONTWAIT) } {
            0 => None,
            len @ 1.. => Some(Pending::Bytes(0..len as usize)),
            _ => {
                let code = io::Error::last_os_error().raw_os_error()?;
                (![libc::EAGAIN, libc::EINTR].contains(&code)).then_some(Pending::Error(code))
            }
        }
    }

    /// Returns the event that replaces a call of `epoll_wait`. A pending result is always reported, since a caller may
    /// take a poll without events to mean that nothing has arrived.
    fn find_event(&mut self, epoll: c_int, timeout_ms: c_int) -> Option<epoll_event> {
        let socket = self.socket?;
        let registration = *self.registrations.get(&socket).filter(|registration| registration.epoll == epoll)?;
        let hit_count = std::mem::take(&mut self.hit_count);
        if self.pending.is_none() {
            (timeout_ms == 0 && hit_count < MAX_HIT_COUNT).then_some(())?;
            self.remaining_miss_count = self.remaining_miss_count.checked_sub(1)?;
            self.pending = Some(self.read_socket(socket)?);
        }
        self.hit_count = hit_count.saturating_add(1);
        Some(epoll_event { events: EPOLLIN as u32, u64: registration.user_data })
    }

    /// Returns up to `max_len` pending bytes of `socket`, or its pending `errno`.
    fn take_pending(&mut self, socket: c_int, max_len: usize, is_peek: bool) -> Option<Result<&[u8], c_int>> {
        let range = match self.pending.take_if(|_| self.socket == Some(socket))? {
            Pending::Bytes(range) => range,
            Pending::Error(code) => return Some(Err(code)),
        };
        let end = range.start + max_len.min(range.len());
        let remaining = if is_peek { range.clone() } else { end..range.end };
        self.pending = (!remaining.is_empty()).then_some(Pending::Bytes(remaining));
        self.record_read(socket, range.end);
        Some(Ok(&self.buffer[range.start..end]))
    }
}

unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    let mut state = lock_state();
    state.registrations.remove(&descriptor);
    if state.socket.take_if(|socket| *socket == descriptor).is_some() {
        state.pending = None;
    }
    drop(state);
    // SAFETY: the argument is libucs's.
    unsafe { libc::close(descriptor) }
}

unsafe extern "C" fn epoll_ctl(epoll: c_int, operation: c_int, socket: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: the arguments are libucs's, and every successful operation but a removal has an event.
    unsafe {
        let status = libc::epoll_ctl(epoll, operation, socket, event);
        if status == 0 {
            let event = (operation != libc::EPOLL_CTL_DEL).then(|| event.read());
            let mask = EPOLLIN | libc::EPOLLET | libc::EPOLLONESHOT;
            match event.filter(|event| event.events as c_int & mask == EPOLLIN) {
                Some(event) => lock_state().registrations.insert(socket, Registration { epoll, user_data: event.u64 }),
                None => lock_state().registrations.remove(&socket),
            };
        }
        status
    }
}

unsafe extern "C" fn recv(socket: c_int, target: *mut c_void, max_len: usize, flags: c_int) -> isize {
    let mut state = lock_state();
    // SAFETY: the arguments are libucs's, so `target` has `max_len` bytes.
    unsafe {
        match state.take_pending(socket, max_len, flags & libc::MSG_PEEK != 0) {
            Some(Ok(bytes)) => {
                tandem_datatype::copy_bytes(bytes.as_ptr(), target.cast(), bytes.len());
                bytes.len() as isize
            }
            Some(Err(code)) => {
                drop(state);
                *libc::__errno_location() = code;
                -1
            }
            None => {
                drop(state);
                let len = libc::recv(socket, target, max_len, flags);
                if len > 0 {
                    lock_state().record_read(socket, len as usize);
                }
                len
            }
        }
    }
}

unsafe extern "C" fn epoll_wait(epoll: c_int, events: *mut epoll_event, capacity: c_int, timeout_ms: c_int) -> c_int {
    let event = (capacity > 0).then(|| lock_state().find_event(epoll, timeout_ms)).flatten();
    // SAFETY: the arguments are libucs's, so `events` has `capacity` elements.
    unsafe {
        let Some(event) = event else { return libc::epoll_wait(epoll, events, capacity, timeout_ms) };
        events.write(event);
    }
    1
}

#[cfg(test)]
mod tests;
