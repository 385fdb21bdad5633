//! A minimal runtime: it spawns the ranks, and provides an allgather between them.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

const RANK_VARIABLE: &str = "EXAMPLE_RANK";

/// A star topology: rank 0 has a socket to each other rank, and each other rank has one socket, to rank 0.
pub struct StarBootstrap {
    pub rank: u32,
    rank_count: u32,
    sockets: Vec<UnixStream>,
}

impl StarBootstrap {
    /// On rank 0, spawns the other ranks as copies of this program, and also returns those child processes.
    pub fn start(rank_count: u32) -> io::Result<(Self, Vec<Child>)> {
        if let Some(rank) = std::env::var(RANK_VARIABLE).ok().and_then(|rank| rank.parse().ok()) {
            let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
            return Ok((Self { rank, rank_count, sockets: vec![socket] }, Vec::new()));
        }
        let start = |rank: u32| {
            let (local_socket, child_socket) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(std::env::args_os().skip(1))
                .env(RANK_VARIABLE, rank.to_string())
                .stdin(OwnedFd::from(child_socket));
            Ok((local_socket, command.spawn()?))
        };
        let (sockets, children) = (1..rank_count).map(start).collect::<io::Result<_>>()?;
        Ok((Self { rank: 0, rank_count, sockets }, children))
    }

    pub fn allgather(&mut self, local: &[u8]) -> io::Result<Vec<u8>> {
        let mut gathered = local.repeat(self.rank_count as usize);
        if self.rank == 0 {
            let mut blocks = self.sockets.iter_mut().zip(gathered.chunks_mut(local.len()).skip(1));
            blocks.try_for_each(|(socket, block)| socket.read_exact(block))?;
            self.sockets.iter_mut().try_for_each(|socket| socket.write_all(&gathered))?;
        } else {
            self.sockets[0].write_all(local)?;
            self.sockets[0].read_exact(&mut gathered)?;
        }
        Ok(gathered)
    }
}
