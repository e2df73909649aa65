//! What the server calls in the rest of the module, which is handed in at the load.

use std::sync::OnceLock;

use redis_module::raw;
use redis_semaphore_core::CallId;

use super::{Context, Str, guarded};

pub struct Handlers {
    pub load: fn(&Context, &[Str]) -> Result<(), String>,
    pub unload: fn(&Context) -> Result<(), &'static str>,
    /// Gives `None` if it could not handle the event.
    pub handle: fn(&Context, Event) -> Option<()>,
    /// While it is on, sees each command of every client before it runs, and even before a login.
    pub overhear: fn(&Words),
    pub report: fn(&InfoSection),
    /// Writes to other sorted sets are not reported.
    pub sorted_set_suffix: &'static [u8],
}

pub(super) static HANDLERS: OnceLock<&Handlers> = OnceLock::new();

/// Stands in for a timer's data pointer, so that a timer owns nothing that could leak.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TimerTag(pub(super) usize);

/// Everything that the server tells the module, other than commands.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Timer(TimerTag),
    ReplyDue(CallId),
    WaiterGone(CallId),
    /// `client_left` also covers a wait that the server ended itself.
    WaitOver {
        call: CallId,
        client_left: bool,
    },
    /// The event loop has run this turn's commands and timers.
    BeforeSleep,
    AfterSleep,
    /// The server's housekeeping, `hz` times a second.
    Cron {
        hz: i64,
    },
    Promoted,
    Demoted,
    ReplicaJoined,
    ReplicaLeft,
    /// A save in the main process, which no write can overtake, has begun.
    BlockingSaveStarted,
    SaveEnded {
        succeeded: bool,
    },
    ShuttingDown,
    ConfigChanged,
    Flushed {
        db: Option<i32>,
    },
    DatabasesSwapped,
    Disconnected {
        client_id: u64,
    },
    Evicted(&'a Str),
    Expired(&'a Str),
    /// A client wrote to a sorted set, or deleted, renamed or replaced a key.
    Written(&'a Str),
    /// From the module on another node of the cluster.
    Message {
        sender: &'a [u8],
        payload: &'a [u8],
    },
}

/// Whether the module handled the event.
pub(super) fn dispatch(context: *mut raw::RedisModuleCtx, event: Event) -> bool {
    guarded(|| (HANDLERS.get()?.handle)(&Context::new(context), event)).flatten().is_some()
}

/// A command that is about to run.
pub struct Words(pub(super) *mut raw::RedisModuleCommandFilterCtx);

impl Words {
    pub fn count(&self) -> usize {
        // SAFETY: the words are only lent out during the filter's callback.
        unsafe { api!(RedisModule_CommandFilterArgsCount(self.0)) as usize }
    }

    /// Empty beyond the last.
    pub fn get(&self, index: u8) -> &[u8] {
        // SAFETY: as in `count`. The server checks the index, and nothing changes the word meanwhile.
        unsafe {
            let word = api!(RedisModule_CommandFilterArgGet(self.0, index.into()));
            if word.is_null() { &[] } else { Str::bytes_at(word) }
        }
    }
}

/// The module's section of `INFO`. The server puts `semaphore_` before each field.
pub struct InfoSection(pub(super) *mut raw::RedisModuleInfoCtx);

impl InfoSection {
    pub fn add(&self, field: &std::ffi::CStr, value: i64) {
        // SAFETY: the section is only lent out during the callback, and the server copies the name.
        unsafe { api!(RedisModule_InfoAddFieldLongLong(self.0, field.as_ptr(), value)) };
    }

    pub fn add_text(&self, field: &std::ffi::CStr, value: &std::ffi::CStr) {
        // SAFETY: as in `add`, and it copies the value too.
        unsafe { api!(RedisModule_InfoAddFieldCString(self.0, field.as_ptr(), value.as_ptr())) };
    }
}
