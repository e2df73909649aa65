use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use redis_module::raw;

use super::command::KeyAccess;
use super::{Context, OK, Str};

/// The last caller that was a connection with a user. Ids are never reused, and no command's caller has 0.
static LAST_CONNECTION: AtomicU64 = AtomicU64::new(0);

impl Context {
    /// The first of these keys that the caller may not use, which also goes into `ACL LOG`.
    /// The server itself checks only the keys that stand among a command's arguments.
    pub fn forbidden_key<'a>(&self, keys: [&'a Str; 2], access: KeyAccess) -> Option<&'a Str> {
        // A client without a user is the server's own, and may do anything.
        let name = self.user_name()?;
        // SAFETY: the name is live. The user is checked for null, and freed after its last use.
        unsafe {
            let user = api!(RedisModule_GetModuleUserFromUserName(name.as_ptr()));
            if user.is_null() {
                // Another module made this user, and its permissions can't be read.
                return Some(keys[0]);
            }
            let permissions = access.permissions() as c_int;
            let forbidden = keys.into_iter().find(|key| {
                api!(RedisModule_ACLCheckKeyPermissions(user, key.as_ptr(), permissions)) != OK
            });
            if let Some(key) = forbidden {
                let reason = raw::RedisModuleACLLogEntryReason_REDISMODULE_ACL_LOG_KEY;
                api!(RedisModule_ACLAddLogEntry(self.0, user, key.as_ptr(), reason));
            }
            api!(RedisModule_FreeModuleUser(user));
            forbidden
        }
    }

    /// Whether the caller may still run this command on this key.
    pub fn may_run(&self, command: &[u8], key: &Str) -> bool {
        let Some(name) = self.user_name() else { return true };
        let command = Str::new(command);
        // SAFETY: as in `forbidden_key`, and both words are live.
        unsafe {
            let user = api!(RedisModule_GetModuleUserFromUserName(name.as_ptr()));
            if user.is_null() {
                return false;
            }
            let mut words = [command.as_ptr(), key.as_ptr()];
            let may_run =
                api!(RedisModule_ACLCheckCommandPermissions(user, words.as_mut_ptr(), 2)) == OK;
            api!(RedisModule_FreeModuleUser(user));
            may_run
        }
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
