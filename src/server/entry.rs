//! The two symbols that the server looks up.

use std::ffi::c_int;

use redis_module::raw;

use super::handlers::{HANDLERS, Handlers};
use super::{Context, ERR, OK, Str, api, events, guarded, log, log_panics};

const NEEDS: &str = "it needs Redis 7.0.6 or later, or Valkey 8 or later";
/// Redis 7.0.5 has every call, but checks too late whether the caller of one has a user.
const OLDEST_VERSION: c_int = 0x07_00_06;

/// Valkey moves slots atomically only if every module declares that it copes.
const HANDLES_ATOMIC_SLOT_MIGRATION: c_int = 1 << 5;

/// 1.2.3 is 10203.
fn version() -> c_int {
    env!("CARGO_PKG_VERSION")
        .split(['.', '-'])
        .take(3)
        .fold(0, |sum, part| sum * 100 + part.parse().unwrap_or(0))
}

/// Defines the symbol by which the server loads the module, with these [`Handlers`].
macro_rules! export {
    ($handlers:expr) => {
        /// # Safety
        /// Only the server calls it.
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn RedisModule_OnLoad(
            context: *mut redis_module::raw::RedisModuleCtx,
            argv: *mut *mut redis_module::raw::RedisModuleString,
            argc: std::ffi::c_int,
        ) -> std::ffi::c_int {
            // SAFETY: these are the server's own arguments.
            unsafe { server::on_load(&$handlers, context, argv, argc) }
        }
    };
}
pub(crate) use export;

/// # Safety
/// The arguments are those that the server passed to `RedisModule_OnLoad`.
pub(crate) unsafe fn on_load(
    handlers: &'static Handlers,
    context: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> c_int {
    let api_version = raw::REDISMODULE_APIVER_1 as c_int;
    // SAFETY: this fills in the API's pointers, before anything uses them or allocates. The server
    // lends the arguments for this call.
    let (is_first, args) = unsafe {
        let status =
            raw::Export_RedisModule_Init(context, c"semaphore".as_ptr(), version(), api_version);
        (status == OK, Str::borrow_all(argv, argc))
    };
    let loaded = guarded(|| {
        if !is_first {
            let why = "the module semaphore is loaded already. Is it named twice, by loadmodule, \
                --loadmodule or an image that loads every library in a folder?";
            log(std::ptr::null_mut(), c"warning", &format!("not loaded: {why}"));
            return false;
        }
        let context = Context::new(context);
        let loaded = check_server().and_then(|()| {
            log_panics();
            HANDLERS.get_or_init(|| handlers);
            events::forget_subscriptions();
            declare_options(&context);
            (handlers.load)(&context, args)
        });
        loaded.inspect_err(|why| context.log_warning(&format!("not loaded: {why}"))).is_ok()
    });
    if loaded == Some(true) { OK } else { ERR }
}

fn check_server() -> Result<(), String> {
    if let Some(call) = api::first_missing() {
        return Err(format!("{NEEDS}: this server lacks {call}"));
    }
    if super::version_number() < OLDEST_VERSION { Err(NEEDS.into()) } else { Ok(()) }
}

/// # Safety
/// Only the server calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn RedisModule_OnUnload(context: *mut raw::RedisModuleCtx) -> c_int {
    let context = Context::new(context);
    let unloaded = guarded(|| {
        let outcome = (HANDLERS.get()?.unload)(&context);
        outcome.inspect_err(|why| context.log_warning(&format!("not unloaded: {why}"))).ok()
    });
    if unloaded.flatten().is_some() { OK } else { ERR }
}

fn declare_options(context: &Context) {
    // The module keeps no data of its own, so a replica may load without blocking and slots may move.
    let mut options = (raw::REDISMODULE_OPTION_NO_IMPLICIT_SIGNAL_MODIFIED
        | raw::REDISMODULE_OPTIONS_HANDLE_REPL_ASYNC_LOAD) as c_int;
    if context.is_valkey() {
        // SAFETY: the pointer is checked, and the call takes no arguments.
        options |= unsafe { raw::RedisModule_GetModuleOptionsAll.map_or(0, |known| known()) }
            & HANDLES_ATOMIC_SLOT_MIGRATION;
    }
    // SAFETY: the context is the one of the load.
    unsafe { api!(RedisModule_SetModuleOptions(context.0, options)) };
}
