//! Resets UCX's TCP connections to unresponsive hosts.
//!
//! Linux retransmits for a quarter of an hour. `TCP_USER_TIMEOUT` shortens that, but also closes the connection to a
//! healthy rank that computes while messages queue for it. The `TCP_INFO` counters distinguish the two cases.

use std::mem::{self, ManuallyDrop};
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

const ESTABLISHED: u8 = 1;
const MIN_RETRY_COUNT: u8 = 3;

fn is_unresponsive(descriptor: RawFd, timeout: Duration) -> bool {
    // SAFETY: the structure is all integers, and the kernel writes at most `len` bytes of it.
    let (info, len) = unsafe {
        let (mut info, mut len) = (mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as libc::socklen_t);
        libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        (info, len as usize)
    };
    // A receiver with a zero window may drop retransmissions, but acknowledges every probe.
    // Linux reports `tcpi_snd_wnd` since 5.4.
    let is_window_open = info.tcpi_snd_wnd > 0 || len <= mem::offset_of!(libc::tcp_info, tcpi_snd_wnd);
    let retry_count = info.tcpi_probes.max(if is_window_open { info.tcpi_retransmits } else { 0 });
    info.tcpi_state == ESTABLISHED
        && retry_count >= MIN_RETRY_COUNT
        && Duration::from_millis(info.tcpi_last_ack_recv.into()) >= timeout
}

/// Returns the TCP connections of this process that have received no ACK for `timeout`.
pub(crate) fn find_unresponsive_connections(timeout: Duration) -> impl Iterator<Item = Connection> {
    let directory = super::TCP_RESET.is_enabled().then_some("/proc/self/fd");
    let entries = directory.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    descriptors.filter(move |&descriptor| is_unresponsive(descriptor, timeout)).map(|descriptor| {
        // SAFETY: `ManuallyDrop` never closes the descriptor; if its owner does, calls on it return an error.
        Connection(ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) }))
    })
}

pub(crate) struct Connection(ManuallyDrop<TcpStream>);

impl Connection {
    /// Whether this connects the local worker to the remote worker's host. UCX does not list its sockets, but a
    /// worker's address contains each IP address and port on which it listens.
    pub fn connects_workers(&self, local_address: &[u8], remote_address: &[u8]) -> bool {
        let (Ok(local), Ok(remote)) = (self.0.local_addr(), self.0.peer_addr()) else { return false };
        let contains = |address: &[u8], bytes: &[u8]| address.windows(bytes.len()).any(|window| window == bytes);
        let is_remote_host = match remote.ip() {
            IpAddr::V4(host) => contains(remote_address, &host.octets()),
            IpAddr::V6(host) => contains(remote_address, &host.octets()),
        };
        is_remote_host
            && (contains(local_address, &local.port().to_be_bytes())
                || contains(remote_address, &remote.port().to_be_bytes()))
    }

    /// Makes UCX fail its outstanding operations. It would treat `shutdown` as an orderly close by the peer.
    pub fn reset(&self) {
        let unspecified_address = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
        // SAFETY: the address has that size. Connecting to it resets a connection.
        unsafe {
            libc::connect(
                self.0.as_raw_fd(),
                &unspecified_address,
                size_of_val(&unspecified_address) as libc::socklen_t,
            )
        };
    }
}
