//! Everything that the server tells the module, other than commands.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use redis_module::raw;
use redis_semaphore_core::Ticket;

use super::{Context, OK, Str, TimerTag, guarded};

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Timer(TimerTag),
    ReplyDue(Ticket),
    WaiterGone(Ticket),
    /// `client_left` also covers a wait that the server ended itself.
    WaitOver {
        ticket: Ticket,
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
    Disconnected {
        client_id: u64,
    },
    Evicted(&'a Str),
}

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
}

/// A bit for each subscribed topic.
static SUBSCRIBED: AtomicU32 = AtomicU32::new(0);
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

    /// Only for `Event::WaitOver`, which never comes while the server walks its list of subscribers.
    pub fn unsubscribe_from_event_loop(&self) {
        let bit = 1 << Topic::EventLoop as u32;
        if SUBSCRIBED.fetch_and(!bit, Relaxed) & bit != 0 {
            let event = raw::RedisModuleEvent { id: Topic::EventLoop as u64, dataver: 1 };
            // SAFETY: we are subscribed; otherwise the server would store the null callback and call it.
            unsafe { api!(RedisModule_SubscribeToServerEvent(self.0, event, None)) };
        }
    }

    pub fn subscribe_to_evictions(&self) {
        // SAFETY: unload ends the subscription.
        unsafe {
            api!(RedisModule_SubscribeToKeyspaceEvents(
                self.0,
                raw::REDISMODULE_NOTIFY_EVICTED,
                Some(on_eviction)
            ))
        };
    }
}

/// The library's statics survive an unload where the system keeps it mapped.
pub(super) fn forget_subscriptions() {
    SUBSCRIBED.store(0, Relaxed);
}

/// Makes the event loop take another turn without sleeping.
pub fn wake_event_loop() {
    extern "C" fn on_wake(_: *mut c_void) {
        WAKE_PENDING.store(false, Relaxed);
    }
    if !WAKE_PENDING.swap(true, Relaxed) {
        // SAFETY: the callback outlives the request, since unload is refused while one is pending.
        unsafe { api!(RedisModule_EventLoopAddOneShot(Some(on_wake), ptr::null_mut())) };
    }
}

pub fn wake_is_pending() -> bool {
    WAKE_PENDING.load(Relaxed)
}

/// Whether the module handled the event.
pub(super) fn dispatch(context: *mut raw::RedisModuleCtx, event: Event) -> bool {
    guarded(|| crate::lifecycle::handle(&Context(context), event)).flatten().is_some()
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

unsafe extern "C" fn on_eviction(
    context: *mut raw::RedisModuleCtx,
    _: c_int,
    _: *const c_char,
    key: *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: the server lends the key's name for this call.
    dispatch(context, Event::Evicted(unsafe { Str::borrow(&key) }));
    OK
}
