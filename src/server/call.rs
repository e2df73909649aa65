//! The few questions that only the server's own commands can answer.

use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::slice;

use redis_module::raw;

use super::{Context, Str};

/// The reply to a command that ran.
struct Ran(*mut raw::RedisModuleCallReply);

/// A reply, or a part of one.
#[derive(Clone, Copy)]
struct Part<'a>(*mut raw::RedisModuleCallReply, PhantomData<&'a Ran>);

impl Ran {
    fn whole(&self) -> Part<'_> {
        Part(self.0, PhantomData)
    }
}

impl Drop for Ran {
    fn drop(&mut self) {
        // SAFETY: the reply is ours, and is freed once.
        unsafe { api!(RedisModule_FreeCallReply(self.0)) };
    }
}

impl<'a> Part<'a> {
    fn is_error(self) -> bool {
        // SAFETY: a part lives as long as its reply, and is never null.
        unsafe { api!(RedisModule_CallReplyType(self.0)) == raw::REDISMODULE_REPLY_ERROR as c_int }
    }

    /// Empty for anything but a string or an error.
    fn bytes(self) -> &'a [u8] {
        let mut length = 0;
        // SAFETY: as in `is_error`, and so do its bytes.
        unsafe {
            let start = api!(RedisModule_CallReplyStringPtr(self.0, &mut length));
            if start.is_null() { &[] } else { slice::from_raw_parts(start.cast(), length) }
        }
    }

    /// Negative for anything but a count.
    fn integer(self) -> i64 {
        // SAFETY: as in `is_error`.
        unsafe { api!(RedisModule_CallReplyInteger(self.0)) }
    }

    /// None for anything but an array.
    fn items(self) -> impl Iterator<Item = Self> {
        (0..).map_while(move |index| {
            // SAFETY: as in `is_error`. The server checks the type and the index.
            let item = unsafe { api!(RedisModule_CallReplyArrayElement(self.0, index)) };
            (!item.is_null()).then_some(Self(item, PhantomData))
        })
    }
}

impl Context {
    /// The commands without which this file can't do its work. It does without the others.
    pub const CALLED_COMMANDS: [&CStr; 4] = [c"EXISTS", c"SMOVE", c"ZCOUNT", c"HSCAN"];

    /// `format` is flags that take no argument, and then `v`.
    fn call_as(&self, command: &CStr, format: &CStr, args: &[&Str]) -> io::Result<Ran> {
        let args: smallvec::SmallVec<[_; 4]> = args.iter().map(|arg| arg.as_ptr()).collect();
        // SAFETY: the arguments are live, and match the format. The reply ends within this callback.
        let reply = unsafe {
            api!(RedisModule_Call(
                self.0,
                command.as_ptr(),
                format.as_ptr(),
                args.as_ptr(),
                args.len()
            ))
        };
        if reply.is_null() { Err(io::Error::last_os_error()) } else { Ok(Ran(reply)) }
    }

    fn call(&self, command: &CStr, words: &[&[u8]]) -> Option<Ran> {
        let args: Vec<_> = words.iter().map(|word| Str::new(word)).collect();
        let reply = self.call_as(command, c"v", &args.iter().collect::<Vec<_>>());
        reply.ok().filter(|reply| !reply.whole().is_error())
    }

    fn call_for_text(&self, command: &CStr, words: &[&[u8]]) -> Option<String> {
        Some(String::from_utf8_lossy(self.call(command, words)?.whole().bytes()).into())
    }

    /// For commands that need arguments: called with none, they fail without running.
    pub fn has_command(&self, command: &CStr) -> bool {
        !self.call_as(command, c"v", &[]).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Whether the calling client belongs to a user. One that another module made may not.
    pub(super) fn has_user(&self) -> bool {
        // `C` fails with ENOTSUP without a user, before the server finds that the command is unknown.
        self.call_as(c"no such command", c"Cv", &[])
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Whether a client could read two keys of one slot, neither of which exists. A cluster refuses
    /// that exactly while the slot is on the move, or another node's.
    pub fn may_read(&self, [first, second]: &[Str; 2]) -> bool {
        self.call_as(c"EXISTS", c"v", &[first, second]).is_ok()
    }

    /// Like [`Self::may_read`], for a write that does nothing and counts as no keyspace miss. It also
    /// fails on `min-replicas-to-write` and after a disk error, as a client's write would.
    pub fn may_write(&self, [first, second]: &[Str; 2]) -> bool {
        // Valkey 9.1 crashes if it refuses an `S` call without `E`.
        let reply = self.call_as(c"SMOVE", c"SEv", &[first, second, first]);
        reply.is_ok_and(|reply| {
            !reply.whole().is_error() || reply.whole().bytes().starts_with(b"WRONGTYPE")
        })
    }

    /// Whether some user's rules name a command that starts with this.
    pub fn acl_names_command(&self, prefix: &[u8]) -> bool {
        self.call(c"ACL", &[b"LIST"]).is_some_and(|users| {
            let mut rules =
                users.whole().items().flat_map(|user| user.bytes().split(|&byte| byte == b' '));
            rules.any(
                |rule| matches!(rule, [b'+' | b'-', command @ ..] if command.starts_with(prefix)),
            )
        })
    }

    /// Whether it is known that the default user needs no password.
    pub fn default_user_is_open(&self) -> bool {
        self.call(c"ACL", &[b"GETUSER", b"default"]).is_some_and(|user| {
            let flags = user.whole().items().skip_while(|item| item.bytes() != b"flags").nth(1);
            flags.is_some_and(|flags| flags.items().any(|flag| flag.bytes() == b"nopass"))
        })
    }

    /// One of the server's settings. There is none if `CONFIG` was renamed.
    pub fn config(&self, name: &str) -> Option<String> {
        let reply = self.call(c"CONFIG", &[b"GET", name.as_bytes()])?;
        let value = reply.whole().items().nth(1)?;
        Some(String::from_utf8_lossy(value.bytes()).into())
    }

    /// Whether the server is about to close this connection, and drop replies that it has not sent.
    pub fn is_dropping(&self, client_id: u64) -> bool {
        self.client_with_flag(client_id, 'A').is_some_and(|line| !line.contains(" omem=0 "))
    }

    /// Whether this is the connection by which this server follows its primary.
    pub fn is_link_to_primary(&self, client_id: u64) -> bool {
        self.client_with_flag(client_id, 'M').is_some()
    }

    /// That connection's line in `CLIENT LIST`.
    pub fn link_to_primary(&self) -> Option<String> {
        self.call_for_text(c"CLIENT", &[b"LIST", b"TYPE", b"master"])
    }

    /// On a primary, visits each online replica's host, port and offset, and gives the server's own offset.
    pub fn call_role(&self, mut visit: impl FnMut(&str, &str, i64)) -> Option<i64> {
        let reply = self.call_as(c"ROLE", c"v", &[]).ok()?;
        let mut parts = reply.whole().items();
        let own_offset = parts.nth(1)?.integer();
        for replica in parts.next()?.items() {
            let mut fields = replica.items().map(|field| str::from_utf8(field.bytes()).ok());
            visit(fields.next()??, fields.next()??, fields.next()??.parse().ok()?);
        }
        (own_offset >= 0).then_some(own_offset)
    }

    fn client_with_flag(&self, client_id: u64, flag: char) -> Option<String> {
        let line =
            self.call_for_text(c"CLIENT", &[b"LIST", b"ID", client_id.to_string().as_bytes()]);
        let has_flag =
            |field: &str| field.strip_prefix("flags=").is_some_and(|flags| flags.contains(flag));
        line.filter(|line| line.split(' ').any(has_flag))
    }

    /// One line for each connection that has subscribed to anything.
    pub fn subscribers(&self) -> Option<String> {
        self.call_for_text(c"CLIENT", &[b"LIST", b"TYPE", b"pubsub"])
    }

    pub fn count_subscribers_of(&self, channel: &[u8]) -> Option<usize> {
        let reply = self.call(c"PUBSUB", &[b"NUMSUB", channel])?;
        reply.whole().items().nth(1)?.integer().try_into().ok()
    }

    /// Not `CLUSTER SLOTS`, which crashes Valkey before 9.0.1 when a timer calls it.
    pub fn cluster_nodes(&self) -> Option<String> {
        self.call_for_text(c"CLUSTER", &[b"NODES"])
    }

    pub fn cluster_is_down(&self) -> bool {
        self.call_for_text(c"CLUSTER", &[b"INFO"])
            .is_some_and(|info| info.contains("cluster_state:fail"))
    }

    /// A write from a timer during `CLIENT PAUSE`, `FAILOVER` or a shutdown crashes the server.
    pub fn writes_are_paused(&self) -> bool {
        // SAFETY: it takes no arguments.
        unsafe { api!(RedisModule_AvoidReplicaTraffic()) != 0 }
    }

    /// Has the replicas run a command that changes nothing. Writes must not be paused.
    pub fn send_to_replicas(&self, command: &CStr, words: &[&[u8]]) {
        let args: Vec<_> = words.iter().map(|word| Str::new(word)).collect();
        // SAFETY: a `Str` has the layout of the server's pointer, so the arguments match the format.
        // `A` takes none, and keeps this out of the AOF.
        unsafe {
            api!(RedisModule_Replicate(
                self.0,
                command.as_ptr(),
                c"Av".as_ptr(),
                args.as_ptr(),
                args.len()
            ))
        };
    }

    /// The same during a stop. The usual way would then abort the server, whose writes are paused, or wait
    /// for the end of the `SHUTDOWN` command, which never comes.
    pub fn send_last_to_replicas(&self, words: &[&[u8]]) {
        self.call(c"DEBUG", &[&[b"REPLICATE".as_slice()], words].concat());
    }

    pub(super) fn call_zcount(&self, key: &[u8], from: &str) -> Option<i64> {
        let reply = self.call(c"ZCOUNT", &[key, from.as_bytes(), b"+inf"])?;
        Some(reply.whole().integer()).filter(|&count| count >= 0)
    }

    /// Gives the next cursor.
    pub(super) fn call_hscan(
        &self,
        key: &[u8],
        cursor: u64,
        count: usize,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Option<u64> {
        let (cursor, count) = (cursor.to_string(), count.to_string());
        let reply = self.call(c"HSCAN", &[key, cursor.as_bytes(), b"COUNT", count.as_bytes()])?;
        let mut parts = reply.whole().items();
        let (next, mut found) = (parts.next()?, parts.next()?.items());
        while let (Some(field), Some(value)) = (found.next(), found.next()) {
            visit(field.bytes(), value.bytes());
        }
        str::from_utf8(next.bytes()).ok()?.parse().ok()
    }
}
