//! All the unsafe code: thin, safe wrappers over the server's module API.
//!
//! Three facts carry most of the safety arguments here:
//! - The server calls the module only while it holds its global lock, so nothing in this folder
//!   runs concurrently with anything else in it. The one exception is the [`Worker`]s' threads, which
//!   only allocate and wake the event loop: the server allows both from any thread.
//! - A [`Context`] is made only from the pointer that the server passed to the running callback,
//!   and is only ever lent out, so it cannot outlive that callback. [`statistics`] says why it
//!   may do without.
//! - Every callback runs inside [`guarded`], so no panic unwinds into C.

#![allow(unsafe_code)]

#[macro_use]
mod api;

mod acl;
mod allocator;
mod blocking;
mod call;
mod cluster;
mod command;
mod config;
mod entry;
mod events;
mod handlers;
mod info;
mod key;
mod reply;
mod scan;
mod string;
mod timer;
mod worker;

use std::cell::OnceCell;
use std::ffi::{CStr, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use redis_module::{ContextFlags, raw};

pub use blocking::BlockedClient;
pub use command::{Argument, Command, KeyAccess, Spec};
pub use config::{Setting, Takes};
pub(crate) use entry::{export, on_load};
pub use events::{Topic, wake_event_loop, wake_is_pending};
pub use handlers::{Event, Handlers, InfoSection, TimerTag, Words};
pub use info::{calls_of, statistics, version_number};
pub use key::{KeepTtl, Key, KeyKind, REPLICATED_COMMANDS};
pub use scan::KeyScan;
pub use string::Str;
pub use timer::Timer;
pub use worker::Worker;

const OK: c_int = raw::REDISMODULE_OK as c_int;
const ERR: c_int = raw::REDISMODULE_ERR as c_int;

/// The server's side of one callback.
pub struct Context(*mut raw::RedisModuleCtx, OnceCell<ContextFlags>);

impl Context {
    fn new(context: *mut raw::RedisModuleCtx) -> Self {
        Self(context, OnceCell::new())
    }

    /// Costly to read, and those that we use don't change during a callback.
    fn flags(&self) -> &ContextFlags {
        // SAFETY: the context is live.
        let read = || unsafe { api!(RedisModule_GetContextFlags(self.0)) };
        self.1.get_or_init(|| ContextFlags::from_bits_truncate(read()))
    }

    pub fn is_replica(&self) -> bool {
        self.flags().contains(ContextFlags::SLAVE)
    }

    pub fn follows_its_primary(&self) -> bool {
        self.flags().contains(ContextFlags::REPLICA_IS_ONLINE)
    }

    /// Whether it is a replica that has no connection to its primary, not even one for a handshake.
    pub fn dials_its_primary(&self) -> bool {
        self.flags().contains(ContextFlags::REPLICA_IS_CONNECTING)
    }

    pub fn is_cluster(&self) -> bool {
        self.flags().contains(ContextFlags::CLUSTER)
    }

    pub fn is_script(&self) -> bool {
        self.flags().contains(ContextFlags::LUA)
    }

    pub fn is_in_transaction(&self) -> bool {
        self.flags().contains(ContextFlags::MULTI)
    }

    pub fn client_name(&self, client_id: u64) -> Option<Str> {
        // SAFETY: the context is live, the server checks the id, and the name is ours to free.
        unsafe { Str::adopt(api!(RedisModule_GetClientNameById(self.0, client_id))) }
    }

    /// False inside `MULTI` and scripts, where blocking would leak the handle.
    pub fn may_block(&self) -> bool {
        !self
            .flags()
            .intersects(ContextFlags::MULTI | ContextFlags::LUA | ContextFlags::DENY_BLOCKING)
    }

    pub fn client_id(&self) -> u64 {
        // SAFETY: the context is live, and one without a client gives 0.
        unsafe { api!(RedisModule_GetClientId(self.0)) }
    }

    pub fn db(&self) -> i32 {
        // SAFETY: the context is live. Only `Event::WaitOver` may lack a client, and it has no keys to open.
        unsafe { api!(RedisModule_GetSelectedDb(self.0)) }
    }

    /// For timers and server events: in a command it would switch the caller's database.
    pub fn select_db(&self, db: i32) -> bool {
        // SAFETY: as in `db`; the server checks the range.
        unsafe { api!(RedisModule_SelectDb(self.0, db)) == OK }
    }

    /// Publishes a keyspace event of class `d`.
    pub fn notify(&self, event: &CStr, key: &Str) {
        // SAFETY: the context and both strings are live, and the server keeps neither.
        unsafe {
            api!(RedisModule_NotifyKeyspaceEvent(
                self.0,
                raw::REDISMODULE_NOTIFY_MODULE,
                event.as_ptr(),
                key.as_ptr()
            ))
        };
    }

    pub fn log_notice(&self, message: &str) {
        log(self.0, c"notice", message);
    }

    pub fn log_warning(&self, message: &str) {
        log(self.0, c"warning", message);
    }
}

/// The share of `maxmemory` that is in use, or 0 if there is no such limit.
pub fn used_memory_ratio() -> f32 {
    // SAFETY: it takes no arguments.
    unsafe { api!(RedisModule_GetUsedMemoryRatio()) }
}

fn log(context: *mut raw::RedisModuleCtx, level: &CStr, message: &str) {
    let length = message.len().min(1024) as c_int;
    // SAFETY: the context is live or null, and the format reads `length` bytes of the message as data.
    unsafe {
        api!(RedisModule_Log(context, level.as_ptr(), c"%.*s".as_ptr(), length, message.as_ptr()))
    };
}

/// Runs a callback's body. A panic, which the hook has logged by then, gives `None`.
fn guarded<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}

fn log_panics() {
    std::panic::set_hook(Box::new(|panic| {
        log(
            ptr::null_mut(),
            c"warning",
            &format!("semaphore {panic}").replace(char::is_control, " "),
        );
    }));
}
