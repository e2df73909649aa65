//! The few questions that only the server's own commands can answer.

use std::ffi::{CStr, c_void};
use std::io::{self, ErrorKind};

use redis_module::raw;

use super::{Context, Str, guarded};

/// The reply to a command that ran.
struct Ran(*mut raw::RedisModuleCallReply);

impl Ran {
    /// # Safety
    /// `reply` is what `RedisModule_Call` has just returned.
    unsafe fn check(reply: *mut raw::RedisModuleCallReply) -> io::Result<Self> {
        if reply.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self(reply)) }
    }
}

impl Drop for Ran {
    fn drop(&mut self) {
        // SAFETY: the reply is ours, and is freed once.
        unsafe { api!(RedisModule_FreeCallReply(self.0)) };
    }
}

impl Context {
    /// The commands that this file calls.
    pub const CALLED_COMMANDS: [&CStr; 3] = [c"EXISTS", c"SMOVE", c"ZCOUNT"];

    /// For commands that need arguments: called with none, they fail without running.
    pub fn has_command(&self, command: &CStr) -> bool {
        // SAFETY: the format asks for no arguments.
        let outcome =
            unsafe { Ran::check(api!(RedisModule_Call(self.0, command.as_ptr(), c"".as_ptr()))) };
        !outcome.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Whether the calling client belongs to a user. One that another module made may not.
    pub(super) fn has_user(&self) -> bool {
        // SAFETY: the format asks for no arguments. `C` fails with ENOTSUP without a user, before the
        // server finds that the command is unknown.
        let outcome = unsafe {
            Ran::check(api!(RedisModule_Call(self.0, c"no such command".as_ptr(), c"C".as_ptr())))
        };
        outcome.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Whether a client could read two keys of one slot, neither of which exists. A cluster refuses
    /// that exactly while the slot is on the move, or another node's.
    pub fn may_read(&self, [first, second]: &[Str; 2]) -> bool {
        // SAFETY: the arguments are live, and match the format.
        unsafe {
            Ran::check(api!(RedisModule_Call(
                self.0,
                c"EXISTS".as_ptr(),
                c"ss".as_ptr(),
                first.as_ptr(),
                second.as_ptr()
            )))
        }
        .is_ok()
    }

    /// Like [`Self::may_read`], for a write that does nothing and counts as no keyspace miss. It also
    /// fails on `min-replicas-to-write` and after a disk error, as a client's write would.
    pub fn may_write(&self, [first, second]: &[Str; 2]) -> bool {
        let (first, second) = (first.as_ptr(), second.as_ptr());
        // SAFETY: the arguments are live and match the format, in which `S` and `E` take none. Valkey 9.1
        // crashes if it refuses an `S` call without `E`. The reply is read before it is freed.
        unsafe {
            let (command, format) = (c"SMOVE".as_ptr(), c"SEsss".as_ptr());
            Ran::check(api!(RedisModule_Call(self.0, command, format, first, second, first)))
                .is_ok_and(|reply| {
                    api!(RedisModule_CallReplyType(reply.0)) != raw::REDISMODULE_REPLY_ERROR as i32
                })
        }
    }

    /// Whether some user's rules name a command that starts with this.
    pub fn acl_names_command(&self, prefix: &[u8]) -> bool {
        // SAFETY: the argument matches the format, and the reply's text is read before it is freed.
        unsafe {
            let reply =
                api!(RedisModule_Call(self.0, c"ACL".as_ptr(), c"c".as_ptr(), c"LIST".as_ptr()));
            let (Ok(reply), mut length) = (Ran::check(reply), 0) else { return false };
            let text = api!(RedisModule_CallReplyProto(reply.0, &mut length));
            std::slice::from_raw_parts(text.cast::<u8>(), length).split(|&byte| byte == b' ').any(
                |rule| matches!(rule, [b'+' | b'-', command @ ..] if command.starts_with(prefix)),
            )
        }
    }

    /// A write from a timer during `CLIENT PAUSE`, `FAILOVER` or a shutdown crashes the server.
    pub fn writes_are_paused(&self) -> bool {
        // SAFETY: it takes no arguments.
        unsafe { api!(RedisModule_AvoidReplicaTraffic()) != 0 }
    }

    /// Asks every replica to acknowledge at once, as `WAIT` does.
    pub fn ask_replicas_for_offsets(&self) {
        if !self.writes_are_paused() && !self.is_replica() {
            // SAFETY: the arguments match the format; `A` takes none, and keeps this out of the AOF.
            unsafe {
                api!(RedisModule_Replicate(
                    self.0,
                    c"REPLCONF".as_ptr(),
                    c"Acc".as_ptr(),
                    c"GETACK".as_ptr(),
                    c"*".as_ptr()
                ))
            };
        }
    }

    pub(super) fn call_zcount(&self, key: &Str, from: &str) -> Option<i64> {
        let (key, to) = (key.as_ptr(), c"+inf".as_ptr());
        // SAFETY: the arguments are live and match the format, and the reply is read before it is freed.
        unsafe {
            let reply = api!(RedisModule_Call(
                self.0,
                c"ZCOUNT".as_ptr(),
                c"sbc".as_ptr(),
                key,
                from.as_ptr(),
                from.len(),
                to
            ));
            let reply = Ran::check(reply).ok()?;
            Some(api!(RedisModule_CallReplyInteger(reply.0))).filter(|&count| count >= 0)
        }
    }

    /// Scans the selected database for names with this ending, for as long as `keep_going` says.
    /// Gives `None` if it was cut short.
    pub fn names_ending_in(
        &self,
        ending: &[u8],
        mut keep_going: impl FnMut() -> bool,
    ) -> Option<Vec<Str>> {
        type Search<'a> = (&'a [u8], Vec<Str>);
        unsafe extern "C" fn on_key(
            _: *mut raw::RedisModuleCtx,
            name: *mut raw::RedisModuleString,
            _: *mut raw::RedisModuleKey,
            search: *mut c_void,
        ) {
            // SAFETY: `search` is the pair below, and the scan lends a live name.
            let ((ending, found), name) =
                unsafe { (&mut *search.cast::<Search>(), Str::borrow(&name)) };
            guarded(|| {
                found.extend(name.bytes().ends_with(ending).then(|| Str::new(name.bytes())))
            });
        }
        let mut search: Search = (ending, Vec::new());
        let mut unfinished = true;
        // SAFETY: the pair outlives the scan, and the cursor is destroyed once.
        unsafe {
            let cursor = api!(RedisModule_ScanCursorCreate());
            while unfinished && keep_going() {
                unfinished =
                    api!(RedisModule_Scan(self.0, cursor, Some(on_key), (&raw mut search).cast()))
                        != 0;
            }
            api!(RedisModule_ScanCursorDestroy(cursor));
        }
        (!unfinished).then_some(search.1)
    }
}
