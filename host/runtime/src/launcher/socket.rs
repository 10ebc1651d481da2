//! A local socket that only this user can use, and that leaves no file behind: it has a random
//! name in Linux's abstract namespace, and both ends check who is at the other.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

/// Dropping it fails the connections that it has not accepted, so that none waits for ever.
pub(super) struct Listener {
    address: String,
    socket: UnixListener,
}

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let address = format!("tpusim-{:016x}", RandomState::new().hash_one(std::process::id()));
        Ok(Self {
            socket: UnixListener::bind_addr(&SocketAddr::from_abstract_name(&address)?)?,
            address,
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// The next connection from this user; `None` once it is closed and none is waiting.
    pub fn accept(&self) -> io::Result<Option<UnixStream>> {
        let is_foreign = |stream: &UnixStream| check_owner(stream).is_err();
        match self.socket.incoming().find(|stream| !stream.as_ref().is_ok_and(is_foreign)) {
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => Ok(None),
            accepted => accepted.transpose(),
        }
    }

    pub fn close(&self) {
        // Shutting down a listening socket cannot fail, and it wakes a blocked `accept`.
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read);
    }
}

pub(super) fn connect(address: &str) -> io::Result<UnixStream> {
    let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(address)?)?;
    check_owner(&stream).map(|()| stream)
}

fn check_owner(stream: &UnixStream) -> io::Result<()> {
    match rustix::net::sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user")),
    }
}

pub(super) fn peer_process(stream: &UnixStream) -> Option<rustix::process::Pid> {
    Some(rustix::net::sockopt::socket_peercred(stream).ok()?.pid)
}
