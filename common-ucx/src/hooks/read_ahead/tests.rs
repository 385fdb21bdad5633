//! Calls the replacements as UCX does, on real sockets.

use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use super::*;

/// The replacements have one state per process.
static TEST_LOCK: Mutex<()> = Mutex::new(());

struct Epoll(OwnedFd);

struct Connection {
    socket: c_int,
    writer: UnixStream,
}

impl Epoll {
    /// Also discards the state of the previous test.
    fn new() -> Self {
        *lock_state() = ReadAhead::default();
        // SAFETY: the descriptor is new.
        Self(unsafe { OwnedFd::from_raw_fd(libc::epoll_create1(libc::EPOLL_CLOEXEC)) })
    }

    fn control(&self, operation: c_int, socket: c_int, user_data: u64) {
        let mut event = epoll_event { events: EPOLLIN as u32, u64: user_data };
        // SAFETY: the event is valid.
        assert_eq!(unsafe { epoll_ctl(self.0.as_raw_fd(), operation, socket, &mut event) }, 0);
    }

    fn connect(&self, user_data: u64) -> Connection {
        let (reader, writer) = UnixStream::pair().unwrap();
        reader.set_nonblocking(true).unwrap();
        self.control(libc::EPOLL_CTL_ADD, reader.as_raw_fd(), user_data);
        Connection { socket: reader.into_raw_fd(), writer }
    }

    /// Returns the user data of the readable sockets.
    fn poll(&self) -> Vec<u64> {
        let mut events = [epoll_event { events: 0, u64: 0 }; 4];
        // SAFETY: the array has that many elements.
        let count = unsafe { epoll_wait(self.0.as_raw_fd(), events.as_mut_ptr(), events.len() as c_int, 0) };
        events[..count as usize].iter().map(|event| event.u64).collect()
    }
}

impl Connection {
    fn send(&self, bytes: &[u8]) {
        (&self.writer).write_all(bytes).unwrap();
    }

    fn receive(&self, max_len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; max_len];
        // SAFETY: the vector has that size.
        let len = unsafe { recv(self.socket, bytes.as_mut_ptr().cast(), max_len, libc::MSG_NOSIGNAL) };
        bytes.truncate(len.try_into().map_err(|_| io::Error::last_os_error())?);
        Ok(bytes)
    }

    fn start_prediction(&self) {
        self.send(b"ab");
        assert_eq!([self.receive(1).unwrap(), self.receive(1).unwrap()], [b"a", b"b"]);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection owns the descriptor.
        unsafe { close(self.socket) };
    }
}

#[test]
fn poll_has_events_exactly_while_bytes_are_unread_and_they_stay_in_order() {
    let (_lock, epoll, mut rng) = (TEST_LOCK.lock(), Epoll::new(), fastrand::Rng::with_seed(1));
    let mut streams = [0, 1].map(|index| (epoll.connect(index), VecDeque::new()));
    let mut read_ahead_count = 0;
    for _ in 0..20_000 {
        let index = usize::from(rng.usize(..8) == 0);
        let (connection, unread) = &mut streams[index];
        match rng.usize(..100) {
            // The new socket usually has the old one's descriptor.
            0 => streams[index] = (epoll.connect(index as u64), VecDeque::new()),
            1..5 => {
                epoll.control(libc::EPOLL_CTL_DEL, connection.socket, 0);
                assert!(!epoll.poll().contains(&(index as u64)));
                epoll.control(libc::EPOLL_CTL_ADD, connection.socket, index as u64);
            }
            5..30 if unread.len() < BUFFER_BYTES => {
                let mut bytes = vec![0; if rng.usize(..20) == 0 { 2 * BUFFER_BYTES } else { rng.usize(1..100) }];
                rng.fill(&mut bytes);
                connection.send(&bytes);
                unread.extend(bytes);
            }
            _ => {
                let events = epoll.poll();
                assert_eq!(events.is_empty(), streams.iter().all(|(_, unread)| unread.is_empty()));
                read_ahead_count += usize::from(lock_state().pending.is_some());
                for index in events {
                    let (connection, unread) = &mut streams[index as usize];
                    let bytes = connection.receive(1 << rng.usize(4..18)).unwrap();
                    assert!(!bytes.is_empty() && unread.drain(..bytes.len()).eq(bytes));
                }
            }
        }
    }
    assert!(read_ahead_count > 1000, "{read_ahead_count}");
}

#[test]
fn busy_socket_starves_no_other() {
    let (_lock, epoll) = (TEST_LOCK.lock(), Epoll::new());
    let [busy, other] = [0, 1].map(|index| epoll.connect(index));
    busy.start_prediction();
    other.send(b"x");
    let poll_count = (0..100).position(|_| {
        busy.send(b"y");
        let events = epoll.poll();
        busy.receive(8).unwrap();
        events.contains(&1)
    });
    assert!(poll_count.is_some_and(|count| (1..=MAX_HIT_COUNT as usize).contains(&count)), "{poll_count:?}");
}

#[test]
fn partly_read_bytes_are_reported_by_every_poll() {
    let (_lock, epoll) = (TEST_LOCK.lock(), Epoll::new());
    let connection = epoll.connect(7);
    connection.start_prediction();
    connection.send(&[5; 100]);
    for _ in 0..100 {
        assert_eq!((epoll.poll(), connection.receive(1).unwrap()), (vec![7], vec![5]));
    }
}

#[test]
fn reset_reaches_the_next_read() {
    let (_lock, epoll) = (TEST_LOCK.lock(), Epoll::new());
    let mut connection = epoll.connect(7);
    connection.start_prediction();
    // Closing a socket that has unread bytes resets its connection.
    // SAFETY: the buffer has one byte.
    assert_eq!(unsafe { libc::send(connection.socket, b"z".as_ptr().cast(), 1, 0) }, 1);
    connection.writer = UnixStream::pair().unwrap().0;
    assert_eq!(epoll.poll(), [7]);
    assert!(lock_state().pending.is_some());
    assert_eq!(connection.receive(8).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}
