use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use redis_module::raw;

use super::events::dispatch;
use super::{Context, Event};

/// The tag of the timer whose callback is running, or `NOT_FIRING`.
static FIRING: AtomicUsize = AtomicUsize::new(NOT_FIRING);
const NOT_FIRING: usize = usize::MAX;

/// A one-shot timer that has not fired. It runs on the wall clock, and blocks `MODULE UNLOAD`.
pub struct Timer {
    id: raw::RedisModuleTimerID,
    tag: usize,
}

impl Timer {
    /// Brings about `Event::Timer(tag)`. The tag stands in for a pointer, so nothing can leak.
    pub fn start(context: &Context, delay_ms: i64, tag: usize) -> Self {
        let data = ptr::without_provenance_mut(tag);
        // SAFETY: the context is live, and the server never reads through `data`.
        let id = unsafe {
            api!(RedisModule_CreateTimer(context.0, delay_ms.max(0), Some(on_timer), data))
        };
        Self { id, tag }
    }

    /// Inside a callback with the same tag it does nothing, as that may be this very timer, which
    /// the server frees afterwards. So a tag may still come up after it was stopped.
    pub fn stop(self, context: &Context) {
        if FIRING.load(Relaxed) != self.tag {
            // SAFETY: the timer is not the one that is firing, and the server ignores an unknown id.
            unsafe { api!(RedisModule_StopTimer(context.0, self.id, ptr::null_mut())) };
        }
    }
}

extern "C" fn on_timer(context: *mut raw::RedisModuleCtx, data: *mut c_void) {
    FIRING.store(data.addr(), Relaxed);
    dispatch(context, Event::Timer(data.addr()));
    FIRING.store(NOT_FIRING, Relaxed);
}
