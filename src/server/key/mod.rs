//! Open keys. Each write replicates itself as a plain command, so no caller can forget to.

mod hash;
mod sorted_set;

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::{ptr, slice};

use redis_module::raw;
use redis_semaphore_core::Access;

use super::{Context, Str};

/// Replication drops a command without a word if the server knows it by another name.
pub const REPLICATED_COMMANDS: [&CStr; 8] =
    [c"ZADD", c"ZREM", c"HSET", c"HDEL", c"SET", c"PEXPIREAT", c"PERSIST", c"UNLINK"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyKind {
    Missing,
    String,
    Hash,
    SortedSet,
    Other,
}

/// While a key is open, nothing else may touch it: no second `Key` and no `Context::call_*`.
///
/// The server checks each key's type and access, so a call that doesn't suit them does nothing.
pub struct Key<'a> {
    context: &'a Context,
    name: Str,
    access: Access,
    /// Null for a missing key that was opened to read.
    handle: *mut raw::RedisModuleKey,
    modified: bool,
    known: Known,
    /// It was missing when it was opened, and no deadline has been set since.
    is_new: bool,
}

/// The option with which [`Key::set_string`] is replicated, to be made once.
pub struct KeepTtl(Str);

impl Default for KeepTtl {
    fn default() -> Self {
        Self(Str::new(b"KEEPTTL"))
    }
}

/// What is asked for several times between two writes.
#[derive(Default)]
struct Known {
    kind: Cell<Option<KeyKind>>,
    length: Cell<Option<i64>>,
    lowest_score: Cell<Option<Option<f64>>>,
}

/// A `OnceCell` takes its first read for a rare one, which here it is not.
fn known_or<T: Copy>(known: &Cell<Option<T>>, read: impl FnOnce() -> T) -> T {
    let value = known.get().unwrap_or_else(read);
    known.set(Some(value));
    value
}

impl<'a> Key<'a> {
    #[inline(always)]
    pub fn open(context: &'a Context, name: &Str, access: Access) -> Self {
        let flags = match access {
            Access::Read => raw::REDISMODULE_READ,
            Access::Write => raw::REDISMODULE_READ | raw::REDISMODULE_WRITE,
            // Redis 7.0 knows only NOTOUCH, and keeps no statistics for WRITE.
            Access::Peek => {
                raw::REDISMODULE_WRITE
                    | raw::REDISMODULE_OPEN_KEY_NOTOUCH
                    | raw::REDISMODULE_OPEN_KEY_NOEXPIRE
            }
        };
        // SAFETY: the context and the name outlive the key.
        let handle = unsafe { api!(RedisModule_OpenKey(context.0, name.as_ptr(), flags as c_int)) };
        let mut key = Self {
            context,
            name: name.clone(),
            access,
            handle,
            modified: false,
            known: Known::default(),
            is_new: false,
        };
        key.is_new = key.kind() == KeyKind::Missing;
        key
    }

    pub fn is_modified(&self) -> bool {
        self.modified
    }

    pub fn kind(&self) -> KeyKind {
        known_or(&self.known.kind, || self.read_kind())
    }

    fn read_kind(&self) -> KeyKind {
        // SAFETY: the handle is open or null, which the server reads as a missing key.
        match unsafe { api!(RedisModule_KeyType(self.handle)) } as isize {
            raw::REDISMODULE_KEYTYPE_EMPTY => KeyKind::Missing,
            raw::REDISMODULE_KEYTYPE_STRING => KeyKind::String,
            raw::REDISMODULE_KEYTYPE_HASH => KeyKind::Hash,
            raw::REDISMODULE_KEYTYPE_ZSET => KeyKind::SortedSet,
            _ => KeyKind::Other,
        }
    }

    /// Members, fields or bytes.
    pub fn length(&self) -> i64 {
        // SAFETY: as in `read_kind`.
        known_or(&self.known.length, || unsafe {
            api!(RedisModule_ValueLength(self.handle)) as i64
        })
    }

    fn readable(&self) -> Option<*mut raw::RedisModuleKey> {
        (!self.handle.is_null()).then_some(self.handle)
    }

    /// The handle for a write, which is never null.
    fn writable(&mut self) -> *mut raw::RedisModuleKey {
        assert!(self.access == Access::Write, "a write to a key that was opened to read");
        self.modified = true;
        self.known = Known::default();
        self.handle
    }

    pub fn deadline(&self) -> Option<i64> {
        let key = self.readable().filter(|_| !self.is_new)?;
        // SAFETY: the key is open.
        Some(unsafe { api!(RedisModule_GetAbsExpire(key)) }).filter(|&deadline| deadline >= 0)
    }

    pub fn set_deadline(&mut self, deadline: Option<i64>) {
        let key = self.writable();
        self.is_new = false;
        // SAFETY: the key is open.
        unsafe {
            api!(RedisModule_SetAbsExpire(
                key,
                deadline.unwrap_or(raw::REDISMODULE_NO_EXPIRE.into())
            ))
        };
        let Some(deadline) = deadline else { return self.replicate(c"PERSIST") };
        let mut digits = itoa::Buffer::new();
        let (digits, name) = (digits.format(deadline), self.name.as_ptr());
        // SAFETY: the arguments are live, and match the format.
        unsafe {
            api!(RedisModule_Replicate(
                self.context.0,
                c"PEXPIREAT".as_ptr(),
                c"sb".as_ptr(),
                name,
                digits.as_ptr(),
                digits.len()
            ))
        };
    }

    /// Deletes the key, and leaves the freeing of a large value to a background thread.
    pub fn unlink(&mut self) {
        let key = self.writable();
        // SAFETY: the key is open, and no range over it is.
        unsafe { api!(RedisModule_UnlinkKey(key)) };
        self.replicate(c"UNLINK");
    }

    pub fn string(&mut self) -> Option<&[u8]> {
        let (key, mut length) = (self.readable()?, 0);
        // SAFETY: the buffer is `length` long, and the borrow of `self` keeps it from changing.
        unsafe {
            let start =
                api!(RedisModule_StringDMA(key, &mut length, raw::REDISMODULE_READ as c_int));
            (!start.is_null()).then(|| slice::from_raw_parts(start.cast(), length))
        }
    }

    /// Overwrites the string in place, which keeps its deadline.
    pub fn set_string(&mut self, value: &[u8], KeepTtl(keep_ttl): &KeepTtl) {
        let must_resize = self.length() != value.len() as i64;
        let (key, name, mut length) = (self.writable(), self.name.as_ptr(), 0);
        // SAFETY: the key is open, the copy is checked to fit the buffer, and the arguments match the format.
        unsafe {
            if must_resize {
                api!(RedisModule_StringTruncate(key, value.len()));
            }
            let start =
                api!(RedisModule_StringDMA(key, &mut length, raw::REDISMODULE_WRITE as c_int));
            assert!(!start.is_null() && length == value.len(), "the key is not a string");
            ptr::copy_nonoverlapping(value.as_ptr(), start.cast(), length);
            api!(RedisModule_Replicate(
                self.context.0,
                c"SET".as_ptr(),
                c"sbs".as_ptr(),
                name,
                value.as_ptr(),
                length,
                keep_ttl.as_ptr()
            ));
        }
    }

    fn replicate(&self, command: &CStr) {
        // SAFETY: the argument is live, and matches the format.
        unsafe {
            api!(RedisModule_Replicate(
                self.context.0,
                command.as_ptr(),
                c"s".as_ptr(),
                self.name.as_ptr()
            ))
        };
    }

    fn replicate_with(&self, command: &CStr, argument: &Str) {
        let name = self.name.as_ptr();
        // SAFETY: the arguments are live, and match the format.
        unsafe {
            api!(RedisModule_Replicate(
                self.context.0,
                command.as_ptr(),
                c"ss".as_ptr(),
                name,
                argument.as_ptr()
            ))
        };
    }

    /// For a command on this key. It may expire the key, which would leave an open handle dangling.
    fn while_closed<T>(&mut self, call: impl FnOnce(&Context, &[u8]) -> T) -> T {
        self.close();
        let result = call(self.context, self.name.bytes());
        let mut reopened = Self::open(self.context, &self.name, self.access);
        std::mem::swap(&mut self.handle, &mut reopened.handle);
        (self.known, self.is_new) = Default::default();
        result
    }

    fn close(&mut self) {
        // SAFETY: the handle is open or null, and is not used again. Load turned off the server's own
        // signal, which would fire `WATCH` for a key that was opened and left as it was.
        unsafe {
            api!(RedisModule_CloseKey(std::mem::replace(&mut self.handle, ptr::null_mut())));
            if self.modified {
                api!(RedisModule_SignalModifiedKey(self.context.0, self.name.as_ptr()));
            }
        }
    }
}

impl Drop for Key<'_> {
    fn drop(&mut self) {
        self.close();
    }
}
