use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use redis_module::raw;

use super::Context;
use super::handlers::{Event, TimerTag, dispatch};

static LAST_TAG: AtomicUsize = AtomicUsize::new(0);
static LAST_FIRED: AtomicUsize = AtomicUsize::new(0);

/// A one-shot timer on the wall clock. Until it fires or is stopped, it blocks `MODULE UNLOAD`.
pub struct Timer {
    id: raw::RedisModuleTimerID,
    pub tag: TimerTag,
}

impl Timer {
    /// Brings about `Event::Timer`, even if the result is dropped.
    pub fn start(context: &Context, delay_ms: i64) -> Self {
        let tag = LAST_TAG.fetch_add(1, Relaxed) + 1;
        let data = ptr::without_provenance_mut(tag);
        // SAFETY: the context is live, and the server never reads through `data`.
        let id = unsafe {
            api!(RedisModule_CreateTimer(context.0, delay_ms.max(0), Some(on_timer), data))
        };
        Self { id, tag: TimerTag(tag) }
    }

    pub fn stop(self, context: &Context) {
        if self.tag.0 != LAST_FIRED.load(Relaxed) {
            // SAFETY: this is not the running timer, which the server frees itself. It ignores an unknown id.
            unsafe { api!(RedisModule_StopTimer(context.0, self.id, ptr::null_mut())) };
        }
    }
}

extern "C" fn on_timer(context: *mut raw::RedisModuleCtx, data: *mut c_void) {
    LAST_FIRED.store(data.addr(), Relaxed);
    dispatch(context, Event::Timer(TimerTag(data.addr())));
}
