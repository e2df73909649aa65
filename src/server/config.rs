use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use redis_module::raw;

use super::{Context, OK};

/// A number that redis.conf and `CONFIG` know as `semaphore.<name>`.
pub struct Setting {
    pub name: &'static CStr,
    pub default: i64,
    pub range: RangeInclusive<i64>,
    value: AtomicI64,
}

impl Setting {
    pub const fn new(name: &'static CStr, default: i64, range: RangeInclusive<i64>) -> Self {
        Self { name, default, range, value: AtomicI64::new(default) }
    }

    pub fn get(&self) -> i64 {
        self.value.load(Relaxed)
    }
}

impl Context {
    /// Registers each setting with the value that it has unless redis.conf gives another.
    pub fn register_settings(&self, settings: &[(&'static Setting, i64)]) -> Result<(), String> {
        let register = |&(setting, default): &(&'static Setting, i64)| {
            let (min, max) = setting.range.clone().into_inner();
            let (name, data) = (setting.name.as_ptr(), ptr::from_ref(setting).cast_mut().cast());
            // SAFETY: `data` is a static `Setting`, which is what both callbacks take it for.
            unsafe {
                api!(RedisModule_RegisterNumericConfig(
                    self.0,
                    name,
                    default,
                    0,
                    min,
                    max,
                    Some(on_get),
                    Some(on_set),
                    None,
                    data
                )) == OK
            }
        };
        // SAFETY: the context is the one of the load.
        let loaded =
            settings.iter().all(register) && unsafe { api!(RedisModule_LoadConfigs(self.0)) == OK };
        if loaded { Ok(()) } else { Err("a semaphore.* setting is not valid".into()) }
    }
}

unsafe extern "C" fn on_get(_: *const c_char, setting: *mut c_void) -> i64 {
    // SAFETY: see `register_settings`.
    unsafe { &*setting.cast::<Setting>() }.get()
}

unsafe extern "C" fn on_set(
    _: *const c_char,
    value: i64,
    setting: *mut c_void,
    _: *mut *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: see `register_settings`.
    unsafe { &*setting.cast::<Setting>() }.value.store(value, Relaxed);
    OK
}
