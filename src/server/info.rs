//! Reads the server's `INFO`, and adds the module's section to it.

use std::ffi::{CStr, CString, c_int};
use std::marker::PhantomData;

use redis_module::raw;

use super::handlers::{HANDLERS, InfoSection};
use super::{Context, OK, guarded};

/// One section of the server's `INFO`.
pub struct ServerInfo<'a>(*mut raw::RedisModuleServerInfoData, PhantomData<&'a Context>);

impl ServerInfo<'_> {
    pub fn text(&self, field: &str) -> Option<&str> {
        let field = CString::new(field).ok()?;
        // SAFETY: a value is a C string that lives as long as the data.
        unsafe {
            let value = api!(RedisModule_ServerInfoGetFieldC(self.0, field.as_ptr()));
            if value.is_null() { None } else { CStr::from_ptr(value).to_str().ok() }
        }
    }

    pub fn number(&self, field: &str) -> Option<i64> {
        self.text(field)?.parse().ok()
    }
}

impl Drop for ServerInfo<'_> {
    fn drop(&mut self) {
        // SAFETY: the data is ours, and no context tracks it.
        unsafe { api!(RedisModule_FreeServerInfo(std::ptr::null_mut(), self.0)) };
    }
}

impl Context {
    pub fn server_info(&self, section: &CStr) -> ServerInfo<'_> {
        // SAFETY: the context and the name are live.
        ServerInfo(
            unsafe { api!(RedisModule_GetServerInfo(self.0, section.as_ptr())) },
            PhantomData,
        )
    }

    pub fn is_valkey(&self) -> bool {
        self.server_info(c"server").text("server_name") == Some("valkey")
    }

    pub fn register_info(&self) {
        // SAFETY: the server forgets the callback with the module.
        unsafe { api!(RedisModule_RegisterInfoFunc(self.0, Some(on_info))) };
    }
}

unsafe extern "C" fn on_info(info: *mut raw::RedisModuleInfoCtx, _for_crash_report: c_int) {
    guarded(|| {
        // SAFETY: the server lends `info` for this call. An empty name stands for the module's.
        if unsafe { api!(RedisModule_InfoAddSection(info, c"".as_ptr())) } == OK {
            HANDLERS.get().inspect(|handlers| (handlers.report)(&InfoSection(info)));
        }
    });
}

/// Fields of `INFO stats`. Reading `INFO` is one of the few calls that need no context.
pub fn statistics<const N: usize>(fields: [&str; N]) -> [i64; N] {
    let context = Context::new(std::ptr::null_mut());
    let stats = context.server_info(c"stats");
    fields.map(|field| stats.number(field).unwrap_or(0))
}

/// How often these commands have run, by `INFO commandstats`.
pub fn calls_of(commands: &[&CStr]) -> i64 {
    let context = Context::new(std::ptr::null_mut());
    let stats = context.server_info(c"commandstats");
    let calls = |command: &&CStr| -> Option<i64> {
        let line = stats.text(&format!("cmdstat_{}", command.to_string_lossy()))?;
        line.split(',').find_map(|it| it.strip_prefix("calls=")?.parse().ok())
    };
    commands.iter().filter_map(calls).sum()
}

/// Redis 7.0.6 is 0x07_00_06. Valkey gives 7.2.4 or its own, higher one.
pub fn version_number() -> c_int {
    // SAFETY: it takes no arguments.
    unsafe { api!(RedisModule_GetServerVersion()) }
}
