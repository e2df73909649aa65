use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use redis_module::raw;

use super::command::KeyAccess;
use super::{Context, OK, Str};

/// The last caller that was a connection with a user. Ids are never reused, and no command's caller has 0.
static LAST_CONNECTION: AtomicU64 = AtomicU64::new(0);

/// It lives while `ask_user` asks its question.
#[derive(Clone, Copy)]
struct User(*mut raw::RedisModuleUser);

fn permits(user: User, key: &Str, access: KeyAccess) -> bool {
    // SAFETY: the user and the key are live.
    unsafe {
        api!(RedisModule_ACLCheckKeyPermissions(
            user.0,
            key.as_ptr(),
            access.permissions() as c_int
        )) == OK
    }
}

/// A client without a user is the server's own, and may do anything. The permissions of a user that
/// another module made can't be read.
fn ask_user<T>(
    name: Option<&Str>,
    question: impl FnOnce(User) -> T,
    without_user: T,
    if_unreadable: T,
) -> T {
    let Some(name) = name else { return without_user };
    // SAFETY: the name is live. The user is checked for null, and freed after its last use.
    unsafe {
        let user = api!(RedisModule_GetModuleUserFromUserName(name.as_ptr()));
        if user.is_null() {
            return if_unreadable;
        }
        let answer = question(User(user));
        api!(RedisModule_FreeModuleUser(user));
        answer
    }
}

impl Context {
    /// The first of these keys that the user may not use, which also goes into `ACL LOG`.
    /// The server itself checks only the keys that stand among a command's arguments.
    pub fn forbidden_key<'a>(
        &self,
        user: Option<&Str>,
        keys: &[&'a Str],
        access: KeyAccess,
    ) -> Option<&'a Str> {
        let find = |user: User| {
            let key = *keys.iter().find(|key| !permits(user, key, access))?;
            let reason = raw::RedisModuleACLLogEntryReason_REDISMODULE_ACL_LOG_KEY;
            // SAFETY: the context, the user and the key are live.
            unsafe { api!(RedisModule_ACLAddLogEntry(self.0, user.0, key.as_ptr(), reason)) };
            Some(key)
        };
        ask_user(user, find, None, keys.first().copied())
    }

    /// Whether the user may read all these keys. A refusal is not logged.
    pub fn may_see(&self, user: Option<&Str>, keys: &[&Str]) -> bool {
        ask_user(
            user,
            |user| keys.iter().all(|key| permits(user, key, KeyAccess::Read)),
            true,
            false,
        )
    }

    /// Whether the user may run the command that these words are.
    pub fn may_run(&self, user: Option<&Str>, words: &[&Str]) -> bool {
        let mut words: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
        // SAFETY: the user and the words are live, and their count is right.
        let check = |user: User| unsafe {
            api!(RedisModule_ACLCheckCommandPermissions(
                user.0,
                words.as_mut_ptr(),
                words.len() as c_int
            )) == OK
        };
        ask_user(user, check, true, false)
    }

    pub fn user_name(&self) -> Option<Str> {
        // SAFETY: both names are ours to free. The lookup by id is slower and finds only real
        // connections, but checks for a user. The other call would crash without one, so it is kept
        // for a connection that had one last time, and for a script that `has_user` vouches for.
        unsafe {
            let current = || Str::adopt(api!(RedisModule_GetCurrentUserName(self.0)));
            let id = self.client_id();
            if id == LAST_CONNECTION.load(Relaxed) {
                return current();
            }
            let name = Str::adopt(api!(RedisModule_GetClientUserNameById(self.0, id)));
            name.inspect(|_| LAST_CONNECTION.store(id, Relaxed))
                .or_else(|| self.has_user().then(current)?)
        }
    }
}
