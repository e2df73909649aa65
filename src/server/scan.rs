use std::ffi::c_void;
use std::ptr::NonNull;

use redis_module::raw;

use super::{Context, Str, guarded};

/// A walk over one database's keys, which may change between its steps.
pub struct KeyScan(NonNull<raw::RedisModuleScanCursor>);

// SAFETY: the cursor is used only under the server's global lock, whichever thread holds that.
unsafe impl Send for KeyScan {}

impl KeyScan {
    pub fn new() -> Self {
        // SAFETY: it takes no arguments.
        let cursor = unsafe { api!(RedisModule_ScanCursorCreate()) };
        Self(NonNull::new(cursor).expect("the server aborts when it is out of memory"))
    }

    /// Visits a few names of the selected database, and says whether there are more.
    pub fn step<F: FnMut(&[u8])>(&mut self, context: &Context, mut visit: F) -> bool {
        unsafe extern "C" fn on_key<F: FnMut(&[u8])>(
            _: *mut raw::RedisModuleCtx,
            name: *mut raw::RedisModuleString,
            _: *mut raw::RedisModuleKey,
            visit: *mut c_void,
        ) {
            // SAFETY: `visit` is the closure below, and the scan lends a live name.
            guarded(|| unsafe { (*visit.cast::<F>())(Str::borrow(&name).bytes()) });
        }
        let data = (&raw mut visit).cast();
        // SAFETY: the cursor is live, and the closure outlives the call.
        unsafe { api!(RedisModule_Scan(context.0, self.0.as_ptr(), Some(on_key::<F>), data)) != 0 }
    }
}

impl Drop for KeyScan {
    fn drop(&mut self) {
        // SAFETY: the cursor is ours, and is destroyed once.
        unsafe { api!(RedisModule_ScanCursorDestroy(self.0.as_ptr())) };
    }
}
