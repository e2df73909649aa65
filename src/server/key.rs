//! Open keys. Each write replicates itself as a plain command, so no caller can forget to.

use std::ffi::{CStr, c_int, c_void};
use std::ops::ControlFlow;
use std::{ptr, slice};

use redis_module::raw;

use super::{Context, OK, Str, guarded};

/// Replication drops a command without a word if the server knows it by another name.
pub const REPLICATED_COMMANDS: [&CStr; 8] =
    [c"ZADD", c"ZREM", c"HSET", c"HDEL", c"SET", c"PEXPIREAT", c"PERSIST", c"UNLINK"];

const END_OF_FIELDS: *mut raw::RedisModuleString = ptr::null_mut();
const DELETE_FIELD: *mut raw::RedisModuleString = ptr::without_provenance_mut(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    /// Reads that no client asked for: they count as no hit, miss or use of the key.
    Peek,
}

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
/// The server checks each key's type and mode, so a call that doesn't suit them does nothing.
pub struct Key<'a> {
    context: &'a Context,
    name: &'a Str,
    mode: Mode,
    /// Null for a missing key that was opened to read.
    handle: *mut raw::RedisModuleKey,
    modified: bool,
}

impl<'a> Key<'a> {
    pub fn open(context: &'a Context, name: &'a Str, mode: Mode) -> Self {
        let flags = match mode {
            Mode::Read => raw::REDISMODULE_READ,
            Mode::Write => raw::REDISMODULE_READ | raw::REDISMODULE_WRITE,
            // Redis 7.0 knows only NOTOUCH, and keeps no statistics for WRITE.
            Mode::Peek => {
                raw::REDISMODULE_WRITE
                    | raw::REDISMODULE_OPEN_KEY_NOTOUCH
                    | raw::REDISMODULE_OPEN_KEY_NOEXPIRE
            }
        };
        // SAFETY: the context and the name outlive the key.
        let handle = unsafe { api!(RedisModule_OpenKey(context.0, name.as_ptr(), flags as c_int)) };
        Self { context, name, mode, handle, modified: false }
    }

    pub fn is_modified(&self) -> bool {
        self.modified
    }

    pub fn kind(&self) -> KeyKind {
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
        // SAFETY: as in `kind`.
        unsafe { api!(RedisModule_ValueLength(self.handle)) as i64 }
    }

    fn readable(&self) -> Option<*mut raw::RedisModuleKey> {
        (!self.handle.is_null()).then_some(self.handle)
    }

    /// The handle for a write, which is never null.
    fn writable(&mut self) -> *mut raw::RedisModuleKey {
        assert!(self.mode == Mode::Write, "a write to a key that was opened to read");
        self.modified = true;
        self.handle
    }

    pub fn deadline(&self) -> Option<i64> {
        let key = self.readable()?;
        // SAFETY: the key is open.
        Some(unsafe { api!(RedisModule_GetAbsExpire(key)) }).filter(|&deadline| deadline >= 0)
    }

    pub fn set_deadline(&mut self, deadline: Option<i64>) {
        let key = self.writable();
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
    pub fn set_string(&mut self, value: &[u8]) {
        let (key, name, mut length) = (self.writable(), self.name.as_ptr(), 0);
        // SAFETY: the key is open, the copy is checked to fit the buffer, and the arguments match the format.
        unsafe {
            if self.length() != value.len() as i64 {
                api!(RedisModule_StringTruncate(key, value.len()));
            }
            let start =
                api!(RedisModule_StringDMA(key, &mut length, raw::REDISMODULE_WRITE as c_int));
            assert!(!start.is_null() && length == value.len(), "the key is not a string");
            ptr::copy_nonoverlapping(value.as_ptr(), start.cast(), length);
            let keep_ttl = c"KEEPTTL".as_ptr();
            api!(RedisModule_Replicate(
                self.context.0,
                c"SET".as_ptr(),
                c"sbc".as_ptr(),
                name,
                value.as_ptr(),
                length,
                keep_ttl
            ));
        }
    }

    pub fn field(&self, field: &Str) -> Option<Str> {
        let (key, mut value) = (self.readable()?, ptr::null_mut::<raw::RedisModuleString>());
        // SAFETY: the key is open and the list of fields is ended. The value, if any, is ours to free.
        unsafe {
            api!(RedisModule_HashGet(key, 0, field.as_ptr(), &raw mut value, END_OF_FIELDS));
            Str::adopt(value)
        }
    }

    pub fn set_field(&mut self, field: &Str, value: &Str) {
        let (key, name, field, value) =
            (self.writable(), self.name.as_ptr(), field.as_ptr(), value.as_ptr());
        // SAFETY: the key is open, the list of fields is ended, and the arguments match the format.
        unsafe {
            api!(RedisModule_HashSet(key, 0, field, value, END_OF_FIELDS));
            api!(RedisModule_Replicate(
                self.context.0,
                c"HSET".as_ptr(),
                c"sss".as_ptr(),
                name,
                field,
                value
            ));
        }
    }

    pub fn remove_field(&mut self, field: &Str) {
        let key = self.writable();
        // SAFETY: the key is open, and the list of fields is ended.
        if unsafe { api!(RedisModule_HashSet(key, 0, field.as_ptr(), DELETE_FIELD, END_OF_FIELDS)) }
            > 0
        {
            self.replicate_with(c"HDEL", field);
        }
    }

    /// Visits every field of a hash once, with its value.
    pub fn each_field<F: FnMut(&[u8], &[u8])>(&self, mut visit: F) {
        unsafe extern "C" fn on_field<F: FnMut(&[u8], &[u8])>(
            _: *mut raw::RedisModuleKey,
            field: *mut raw::RedisModuleString,
            value: *mut raw::RedisModuleString,
            visit: *mut c_void,
        ) {
            // SAFETY: `visit` is the closure below, and a hash's scan lends two live strings.
            guarded(|| unsafe {
                (*visit.cast::<F>())(Str::borrow(&field).bytes(), Str::borrow(&value).bytes())
            });
        }
        if self.kind() != KeyKind::Hash {
            return;
        }
        // SAFETY: the key is an open hash that can't change meanwhile, and the closure outlives the scan.
        unsafe {
            let cursor = api!(RedisModule_ScanCursorCreate());
            while api!(RedisModule_ScanKey(
                self.handle,
                cursor,
                Some(on_field::<F>),
                (&raw mut visit).cast()
            )) != 0
            {}
            api!(RedisModule_ScanCursorDestroy(cursor));
        }
    }

    pub fn score(&self, member: &Str) -> Option<f64> {
        let (key, mut score) = (self.readable()?, 0.0);
        // SAFETY: the key is open, and the member is live.
        (unsafe { api!(RedisModule_ZsetScore(key, member.as_ptr(), &mut score)) } == OK)
            .then_some(score)
    }

    pub fn add_member(&mut self, member: &Str, score: i64) {
        let key = self.writable();
        // SAFETY: the key is open, and the member is live.
        unsafe { api!(RedisModule_ZsetAdd(key, score as f64, member.as_ptr(), ptr::null_mut())) };
        self.replicate_score(member, score);
    }

    /// By an increment, where that is exact: Redis 8.8 counts every add as a new member in `INFO keysizes`.
    pub fn change_score(&mut self, member: &Str, score: i64) {
        let target = score as f64;
        let Some(old) = self.score(member).filter(|old| old + (target - old) == target) else {
            return self.add_member(member, score);
        };
        let key = self.writable();
        // SAFETY: the key is open, the member is live, and both results may be left out.
        unsafe {
            api!(RedisModule_ZsetIncrby(
                key,
                target - old,
                member.as_ptr(),
                ptr::null_mut(),
                ptr::null_mut()
            ))
        };
        self.replicate_score(member, score);
    }

    fn replicate_score(&self, member: &Str, score: i64) {
        let mut digits = itoa::Buffer::new();
        let (name, digits, member) = (self.name.as_ptr(), digits.format(score), member.as_ptr());
        // SAFETY: the arguments are live, and match the format.
        unsafe {
            api!(RedisModule_Replicate(
                self.context.0,
                c"ZADD".as_ptr(),
                c"sbs".as_ptr(),
                name,
                digits.as_ptr(),
                digits.len(),
                member
            ))
        };
    }

    pub fn remove_member(&mut self, member: &Str) {
        let key = self.writable();
        // SAFETY: the key is open, and no range over it is.
        unsafe { api!(RedisModule_ZsetRem(key, member.as_ptr(), ptr::null_mut())) };
        self.replicate_with(c"ZREM", member);
    }

    /// Visits, in rising order, the members that score more than `above` and no more than `up_to`.
    /// Without `above` it starts at the first.
    pub fn each_member(
        &self,
        above: Option<f64>,
        up_to: f64,
        mut visit: impl FnMut(&[u8], f64) -> ControlFlow<()>,
    ) {
        let Some(key) = self.readable() else { return };
        let (lowest, exclusive) = (above.unwrap_or(f64::NEG_INFINITY), above.is_some().into());
        // SAFETY: the key is open, and the shared borrow keeps it from changing during the range.
        unsafe {
            if api!(RedisModule_ZsetFirstInScoreRange(key, lowest, up_to, exclusive, 0)) != OK {
                return;
            }
            while let Some((member, score)) = self.current_member() {
                if visit(member.bytes(), score).is_break()
                    || api!(RedisModule_ZsetRangeNext(key)) == 0
                {
                    break;
                }
            }
            api!(RedisModule_ZsetRangeStop(key));
        }
    }

    pub fn lowest_score(&self) -> Option<f64> {
        let mut lowest = None;
        self.each_member(None, f64::INFINITY, |_, score| {
            lowest = Some(score);
            ControlFlow::Break(())
        });
        lowest
    }

    pub fn highest_score(&self) -> Option<f64> {
        let key = self.readable()?;
        // SAFETY: as in `each_member`.
        unsafe {
            if api!(RedisModule_ZsetLastInScoreRange(key, f64::NEG_INFINITY, f64::INFINITY, 0, 0))
                != OK
            {
                return None;
            }
            let highest = self.current_member().map(|(_, score)| score);
            api!(RedisModule_ZsetRangeStop(key));
            highest
        }
    }

    /// # Safety
    /// A range over this key is open.
    unsafe fn current_member(&self) -> Option<(Str, f64)> {
        let mut score = 0.0;
        // SAFETY: the range is open, and the member, if any, is ours to free.
        let member = unsafe {
            Str::adopt(api!(RedisModule_ZsetRangeCurrentElement(self.handle, &mut score)))
        };
        member.map(|member| (member, score))
    }

    /// `ZCOUNT` above a score, in O(log n). The key API has no such call.
    pub fn count_above(&mut self, score: i64) -> Option<i64> {
        let (context, name, mode) = (self.context, self.name, self.mode);
        // The command may expire the key, which would leave an open handle dangling.
        self.close();
        let count = context.call_zcount(name, &format!("({score}"));
        let mut reopened = Self::open(context, name, mode);
        std::mem::swap(&mut self.handle, &mut reopened.handle);
        count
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
