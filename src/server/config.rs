use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use redis_module::raw;

use super::{Context, OK};

/// What redis.conf and `CONFIG` know as `semaphore.<name>`.
pub struct Setting {
    pub name: &'static CStr,
    pub default: i64,
    pub takes: Takes,
    value: AtomicI64,
}

pub enum Takes {
    Milliseconds(RangeInclusive<i64>),
    /// The value is the word's index.
    OneOf(&'static [&'static CStr]),
}

impl Setting {
    pub const fn new(name: &'static CStr, default: i64, takes: Takes) -> Self {
        Self { name, default, takes, value: AtomicI64::new(default) }
    }

    pub fn get(&self) -> i64 {
        self.value.load(Relaxed)
    }
}

impl Context {
    /// Registers each setting with the value that it has unless redis.conf gives another.
    pub fn register_settings(&self, settings: &[(&'static Setting, i64)]) -> Result<(), String> {
        let are_registered = settings.iter().all(|&(setting, default)| self.add(setting, default));
        // SAFETY: the context is the one of the load.
        let loaded = are_registered && unsafe { api!(RedisModule_LoadConfigs(self.0)) == OK };
        if loaded { Ok(()) } else { Err("a semaphore.* setting is not valid".into()) }
    }

    fn add(&self, setting: &'static Setting, default: i64) -> bool {
        let (name, data) = (setting.name.as_ptr(), ptr::from_ref(setting).cast_mut().cast());
        let status = match &setting.takes {
            // SAFETY: `data` is a static `Setting`, which is what the callbacks take it for.
            Takes::Milliseconds(range) => unsafe {
                api!(RedisModule_RegisterNumericConfig(
                    self.0,
                    name,
                    default,
                    0,
                    *range.start(),
                    *range.end(),
                    Some(on_get),
                    Some(on_set),
                    None,
                    data
                ))
            },
            Takes::OneOf(words) => {
                let mut texts: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
                let values: Vec<c_int> = (0..).take(words.len()).collect();
                // SAFETY: the same, and the server copies both arrays, which have this length.
                unsafe {
                    api!(RedisModule_RegisterEnumConfig(
                        self.0,
                        name,
                        default as c_int,
                        0,
                        texts.as_mut_ptr(),
                        values.as_ptr(),
                        words.len() as c_int,
                        Some(on_get_word),
                        Some(on_set::<c_int>),
                        None,
                        data
                    ))
                }
            }
        };
        status == OK
    }
}

unsafe extern "C" fn on_get(_: *const c_char, setting: *mut c_void) -> i64 {
    // SAFETY: see `Context::add`.
    unsafe { &*setting.cast::<Setting>() }.get()
}

unsafe extern "C" fn on_get_word(name: *const c_char, setting: *mut c_void) -> c_int {
    // SAFETY: the arguments are those of the same kind of callback.
    unsafe { on_get(name, setting) as c_int }
}

unsafe extern "C" fn on_set<T: Into<i64>>(
    _: *const c_char,
    value: T,
    setting: *mut c_void,
    _: *mut *mut raw::RedisModuleString,
) -> c_int {
    // SAFETY: see `Context::add`.
    unsafe { &*setting.cast::<Setting>() }.value.store(value.into(), Relaxed);
    OK
}
