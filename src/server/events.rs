//! Subscriptions to the server's events.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32,
    Ordering::{Relaxed, SeqCst},
};

use redis_module::raw;

use super::handlers::{Event, HANDLERS, Words, dispatch};
use super::{Context, OK, Str, guarded};

#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Topic {
    Role = raw::REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
    Persistence = raw::REDISMODULE_EVENT_PERSISTENCE,
    Clients = raw::REDISMODULE_EVENT_CLIENT_CHANGE,
    Shutdown = raw::REDISMODULE_EVENT_SHUTDOWN,
    Replicas = raw::REDISMODULE_EVENT_REPLICA_CHANGE,
    Cron = raw::REDISMODULE_EVENT_CRON_LOOP,
    EventLoop = raw::REDISMODULE_EVENT_EVENTLOOP,
    Config = raw::REDISMODULE_EVENT_CONFIG,
    Flushes = raw::REDISMODULE_EVENT_FLUSHDB,
    Swaps = raw::REDISMODULE_EVENT_SWAPDB,
}

/// A bit for each subscribed topic, and one for the writes to keys.
static SUBSCRIBED: AtomicU32 = AtomicU32::new(0);
const KEY_WRITES: u32 = 1 << 31;
static FILTER: AtomicPtr<raw::RedisModuleCommandFilter> = AtomicPtr::new(ptr::null_mut());
static WAKE_PENDING: AtomicBool = AtomicBool::new(false);

impl Context {
    pub fn subscribe(&self, topic: Topic) {
        if SUBSCRIBED.fetch_or(1 << topic as u32, Relaxed) & (1 << topic as u32) == 0 {
            let event = raw::RedisModuleEvent { id: topic as u64, dataver: 1 };
            // SAFETY: the callback reads version 1 of each event's data, and unload ends the subscription.
            unsafe {
                api!(RedisModule_SubscribeToServerEvent(self.0, event, Some(on_server_event)))
            };
        }
    }

    pub fn is_subscribed(&self, topic: Topic) -> bool {
        SUBSCRIBED.load(Relaxed) & (1 << topic as u32) != 0
    }

    /// Only for `Event::WaitOver` and `Event::Timer`, which never come while the server walks its list
    /// of subscribers.
    pub fn unsubscribe_from_event_loop(&self) {
        let bit = 1 << Topic::EventLoop as u32;
        if SUBSCRIBED.fetch_and(!bit, Relaxed) & bit != 0 {
            let event = raw::RedisModuleEvent { id: Topic::EventLoop as u64, dataver: 1 };
            // SAFETY: we are subscribed; otherwise the server would store the null callback and call it.
            unsafe { api!(RedisModule_SubscribeToServerEvent(self.0, event, None)) };
        }
    }

    pub fn subscribe_to_key_losses(&self) {
        // SAFETY: unload ends the subscription.
        unsafe {
            api!(RedisModule_SubscribeToKeyspaceEvents(
                self.0,
                raw::REDISMODULE_NOTIFY_EVICTED | raw::REDISMODULE_NOTIFY_EXPIRED,
                Some(on_key_loss)
            ))
        };
    }

    /// This can't be undone before the unload, and costs each such command a callback.
    pub fn subscribe_to_key_writes(&self) {
        if SUBSCRIBED.fetch_or(KEY_WRITES, Relaxed) & KEY_WRITES == 0 {
            let kinds = raw::REDISMODULE_NOTIFY_GENERIC | raw::REDISMODULE_NOTIFY_ZSET;
            // SAFETY: unload ends the subscription.
            unsafe {
                api!(RedisModule_SubscribeToKeyspaceEvents(self.0, kinds, Some(on_key_write)))
            };
        }
    }

    /// Adds or removes the command filter. Not from within the filter itself.
    pub fn overhear_commands(&self, is_wanted: bool) {
        let filter = FILTER.load(Relaxed);
        if is_wanted && filter.is_null() {
            let flags = raw::REDISMODULE_CMDFILTER_NOSELF as c_int;
            // SAFETY: the callback changes no command, and unload removes it.
            let filter = unsafe {
                api!(RedisModule_RegisterCommandFilter(self.0, Some(on_any_command), flags))
            };
            FILTER.store(filter, Relaxed);
        } else if !is_wanted && !filter.is_null() {
            FILTER.store(ptr::null_mut(), Relaxed);
            // SAFETY: the filter is ours, and is removed once.
            unsafe { api!(RedisModule_UnregisterCommandFilter(self.0, filter)) };
        }
    }
}

/// The library's statics survive an unload where the system keeps it mapped.
pub(super) fn forget_subscriptions() {
    SUBSCRIBED.store(0, Relaxed);
    FILTER.store(ptr::null_mut(), Relaxed);
}

/// Makes the event loop take another turn without sleeping. Any thread may call it.
pub fn wake_event_loop() {
    extern "C" fn on_wake(_: *mut c_void) {
        WAKE_PENDING.store(false, SeqCst);
    }
    if !WAKE_PENDING.swap(true, SeqCst) {
        // SAFETY: the callback outlives the request, since unload is refused while one is pending.
        unsafe { api!(RedisModule_EventLoopAddOneShot(Some(on_wake), ptr::null_mut())) };
    }
}

pub fn wake_is_pending() -> bool {
    WAKE_PENDING.load(SeqCst)
}

unsafe extern "C" fn on_server_event(
    context: *mut raw::RedisModuleCtx,
    event: raw::RedisModuleEvent,
    kind: u64,
    data: *mut c_void,
) {
    use raw::*;
    let event = match (event.id, kind) {
        (REDISMODULE_EVENT_EVENTLOOP, REDISMODULE_SUBEVENT_EVENTLOOP_BEFORE_SLEEP) => {
            Event::BeforeSleep
        }
        (REDISMODULE_EVENT_EVENTLOOP, REDISMODULE_SUBEVENT_EVENTLOOP_AFTER_SLEEP) => {
            Event::AfterSleep
        }
        (REDISMODULE_EVENT_CRON_LOOP, _) => {
            // SAFETY: this event's data is a cron loop's information.
            Event::Cron { hz: unsafe { (*data.cast::<RedisModuleCronLoopV1>()).hz.into() } }
        }
        (REDISMODULE_EVENT_FLUSHDB, REDISMODULE_SUBEVENT_FLUSHDB_END) => {
            // SAFETY: this event's data is a flush's information.
            let db = unsafe { (*data.cast::<RedisModuleFlushInfoV1>()).dbnum };
            Event::Flushed { db: (db >= 0).then_some(db) }
        }
        (REDISMODULE_EVENT_SWAPDB, _) => Event::DatabasesSwapped,
        (REDISMODULE_EVENT_CLIENT_CHANGE, REDISMODULE_SUBEVENT_CLIENT_CHANGE_DISCONNECTED) => {
            // SAFETY: this event's data is a client's information.
            let client_id = unsafe { (*data.cast::<RedisModuleClientInfoV1>()).id };
            Event::Disconnected { client_id }
        }
        (
            REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
            REDISMODULE_EVENT_REPLROLECHANGED_NOW_MASTER,
        ) => Event::Promoted,
        (
            REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
            REDISMODULE_EVENT_REPLROLECHANGED_NOW_REPLICA,
        ) => Event::Demoted,
        (REDISMODULE_EVENT_REPLICA_CHANGE, REDISMODULE_SUBEVENT_REPLICA_CHANGE_ONLINE) => {
            Event::ReplicaJoined
        }
        (REDISMODULE_EVENT_REPLICA_CHANGE, REDISMODULE_SUBEVENT_REPLICA_CHANGE_OFFLINE) => {
            Event::ReplicaLeft
        }
        (REDISMODULE_EVENT_PERSISTENCE, REDISMODULE_SUBEVENT_PERSISTENCE_SYNC_RDB_START) => {
            Event::BlockingSaveStarted
        }
        (REDISMODULE_EVENT_PERSISTENCE, REDISMODULE_SUBEVENT_PERSISTENCE_ENDED) => {
            Event::SaveEnded { succeeded: true }
        }
        (REDISMODULE_EVENT_PERSISTENCE, REDISMODULE_SUBEVENT_PERSISTENCE_FAILED) => {
            Event::SaveEnded { succeeded: false }
        }
        (REDISMODULE_EVENT_SHUTDOWN, _) => Event::ShuttingDown,
        (REDISMODULE_EVENT_CONFIG, _) => Event::ConfigChanged,
        _ => return,
    };
    dispatch(context, event);
}

unsafe extern "C" fn on_key_loss(
    context: *mut raw::RedisModuleCtx,
    kind: c_int,
    _: *const c_char,
    key: *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: the server lends the key's name for this call.
    let key = unsafe { Str::borrow(&key) };
    let was_evicted = kind & raw::REDISMODULE_NOTIFY_EVICTED != 0;
    dispatch(context, if was_evicted { Event::Evicted(key) } else { Event::Expired(key) });
    OK
}

unsafe extern "C" fn on_key_write(
    context: *mut raw::RedisModuleCtx,
    kind: c_int,
    event: *const c_char,
    key: *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: the server lends the event's name and the key's for this call.
    let (event, key) = unsafe { (CStr::from_ptr(event), Str::borrow(&key)) };
    // Nearly all of these events are about other programs' own data, so they must leave quickly.
    let may_matter = match kind & raw::REDISMODULE_NOTIFY_ZSET {
        0 => event != c"expire",
        _ => {
            HANDLERS.get().is_some_and(|handlers| key.bytes().ends_with(handlers.sorted_set_suffix))
        }
    };
    if may_matter {
        dispatch(context, Event::Written(key));
    }
    OK
}

extern "C" fn on_any_command(words: *mut raw::RedisModuleCommandFilterCtx) {
    guarded(|| HANDLERS.get().map(|handlers| (handlers.overhear)(&Words(words))));
}
