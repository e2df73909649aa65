use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::time::Duration;

use crate::{Reply, TIMEOUT};

/// A plain connection that never retries or redirects, and can send without waiting for the reply.
pub struct Connection {
    socket: TcpStream,
    parser: redis::Parser,
}

impl Connection {
    pub fn open(port: u16) -> io::Result<Self> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { socket, parser: redis::Parser::new() })
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.socket.set_read_timeout(Some(timeout)).unwrap();
    }

    /// Runs a command whose arguments are separated by spaces.
    #[track_caller]
    pub fn call(&mut self, line: impl AsRef<str>) -> Reply {
        self.send(line);
        self.receive()
    }

    /// Like [`Self::call`], but an error reply fails the test.
    #[track_caller]
    pub fn ok(&mut self, line: impl AsRef<str>) -> Reply {
        let reply = self.call(&line);
        assert!(reply.code().is_none(), "{}: {reply:?}", line.as_ref());
        reply
    }

    /// Runs a command whose arguments may hold any bytes.
    #[track_caller]
    pub fn call_args(&mut self, args: &[impl AsRef<[u8]>]) -> Reply {
        self.socket.write_all(&pack(args)).unwrap();
        self.receive()
    }

    /// Sends all the commands in one write, then reads their replies.
    #[track_caller]
    pub fn pipeline(&mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Reply> {
        let commands: Vec<_> = lines.into_iter().map(|line| pack_line(line.as_ref())).collect();
        self.socket.write_all(&commands.concat()).unwrap();
        commands.iter().map(|_| self.receive()).collect()
    }

    #[track_caller]
    pub fn send(&mut self, line: impl AsRef<str>) {
        self.try_send(line).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self) -> Reply {
        self.try_receive().unwrap()
    }

    pub fn try_call(&mut self, line: impl AsRef<str>) -> io::Result<Reply> {
        self.try_send(line)?;
        self.try_receive()
    }

    pub fn try_send(&mut self, line: impl AsRef<str>) -> io::Result<()> {
        self.socket.write_all(&pack_line(line.as_ref()))
    }

    pub fn try_receive(&mut self) -> io::Result<Reply> {
        self.parser
            .parse_value(Uninterrupted(&self.socket))
            .map(Reply::from)
            .map_err(io::Error::other)
    }

    /// One field of `INFO everything`.
    #[track_caller]
    pub fn info(&mut self, field: &str) -> String {
        let info = self.ok("INFO everything").text();
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_else(|| panic!("INFO has no {field}")).to_owned()
    }

    #[track_caller]
    pub fn info_int(&mut self, field: &str) -> i64 {
        self.info(field).parse().unwrap()
    }

    /// The server's wall clock, in Unix ms.
    pub fn now_ms(&mut self) -> i64 {
        let time = self.ok("TIME");
        time.list()[0].int() * 1000 + time.list()[1].int() / 1000
    }
}

impl Drop for Connection {
    /// Shuts the socket down, and doesn't just close it. A process that another test is just
    /// starting holds a copy of every socket, and a close would tell the server nothing until that
    /// copy is gone.
    fn drop(&mut self) {
        drop(self.socket.shutdown(Shutdown::Both));
    }
}

/// A read with a timeout is never restarted after a signal, such as that of another test's child
/// ending, and the parser would take that for a failure.
struct Uninterrupted<'a>(&'a TcpStream);

impl Read for Uninterrupted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(self.0, &mut *buffer))?)
    }
}

fn pack_line(line: &str) -> Vec<u8> {
    pack(&line.split_whitespace().collect::<Vec<_>>())
}

fn pack(args: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut command = redis::Cmd::new();
    for arg in args {
        command.arg(arg.as_ref());
    }
    command.get_packed_command()
}
