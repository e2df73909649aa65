//! Sockets that a forked child doesn't keep.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::select_ok;
use rustix::io::Errno;
use socket2::{SockAddr, SockRef, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream, lookup_host};

use super::fork;

/// Keeps a firewall from forgetting an idle connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));

pub struct Socket<S: AsRawFd> {
    /// None only while it is being dropped.
    stream: Option<S>,
}

/// Looks the name up each time, and takes the first of its addresses to answer.
pub async fn tcp(host: &str, port: u16) -> io::Result<Socket<TcpStream>> {
    let connect = |address| async move {
        let mut socket =
            Socket::open(&SockAddr::from(address), |new| TcpStream::from_std(new.into()))?;
        let stream = socket.stream();
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(()), Err)?;
        stream.set_nodelay(true)?;
        SockRef::from(&*stream).set_tcp_keepalive(&KEEPALIVE)?;
        Ok::<_, io::Error>(socket)
    };
    let attempts = Vec::from_iter(lookup_host((host, port)).await?.map(connect).map(Box::pin));
    if attempts.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    Ok(select_ok(attempts).await?.0)
}

pub fn unix(path: &Path) -> io::Result<Socket<UnixStream>> {
    Socket::open(&SockAddr::unix(path)?, |new| UnixStream::from_std(new.into()))
}

impl<S: AsRawFd + Unpin> Socket<S> {
    /// Only begins to connect.
    fn open(to: &SockAddr, wrap: fn(socket2::Socket) -> io::Result<S>) -> io::Result<Self> {
        let mut process_state = fork::process_state();
        let socket = socket2::Socket::new(to.domain(), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(to) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => {
                let stream = wrap(socket)?;
                process_state.sockets.insert(stream.as_raw_fd());
                Ok(Self { stream: Some(stream) })
            }
        }
    }

    fn stream(&mut self) -> Pin<&mut S> {
        Pin::new(self.stream.as_mut().expect("it is not being dropped"))
    }
}

impl<S: AsRawFd> Drop for Socket<S> {
    fn drop(&mut self) {
        let mut process_state = fork::process_state();
        if let Some(stream) = self.stream.take() {
            process_state.sockets.remove(&stream.as_raw_fd());
        }
    }
}

impl<S: AsRawFd + AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(context, buffer)
    }
}

impl<S: AsRawFd + AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}
