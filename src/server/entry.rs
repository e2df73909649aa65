//! The two symbols that the server looks up.

use std::ffi::c_int;

use redis_module::raw;

use super::{Context, ERR, OK, Str, events, guarded, log, log_panics};

/// The server's allocator counts the module's memory towards `maxmemory`. It aborts outside a server.
#[cfg(not(test))]
#[global_allocator]
static ALLOCATOR: redis_module::alloc::RedisAlloc = redis_module::alloc::RedisAlloc;

/// Valkey moves slots atomically only if every module declares that it copes.
const HANDLES_ATOMIC_SLOT_MIGRATION: c_int = 1 << 5;

/// 1.2.3 is 10203.
fn version() -> c_int {
    env!("CARGO_PKG_VERSION")
        .split(['.', '-'])
        .take(3)
        .fold(0, |sum, part| sum * 100 + part.parse().unwrap_or(0))
}

/// # Safety
/// Only the server calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn RedisModule_OnLoad(
    context: *mut raw::RedisModuleCtx,
    argv: *mut *mut raw::RedisModuleString,
    argc: c_int,
) -> c_int {
    // SAFETY: this fills in the API's pointers, before anything uses them or allocates. The server
    // lends the arguments for this call.
    let (args, is_supported) = unsafe {
        if raw::Export_RedisModule_Init(
            context,
            c"semaphore".as_ptr(),
            version(),
            raw::REDISMODULE_APIVER_1 as c_int,
        ) != OK
        {
            return ERR;
        }
        (Str::borrow_all(argv, argc), { raw::RedisModule_RegisterNumericConfig }.is_some())
    };
    if !is_supported {
        log(context, c"warning", "not loaded: it needs Redis 7.0 or later, or Valkey 8 or later");
        return ERR;
    }
    let context = Context(context);
    let loaded = guarded(|| {
        log_panics();
        events::forget_subscriptions();
        declare_options(&context);
        crate::lifecycle::load(&context, args)
            .inspect_err(|why| context.log_warning(&format!("not loaded: {why}")))
    });
    if matches!(loaded, Some(Ok(()))) { OK } else { ERR }
}

/// # Safety
/// Only the server calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn RedisModule_OnUnload(context: *mut raw::RedisModuleCtx) -> c_int {
    let context = Context(context);
    let unloaded = guarded(|| {
        crate::lifecycle::unload(&context)
            .inspect_err(|why| context.log_warning(&format!("not unloaded: {why}")))
    });
    if matches!(unloaded, Some(Ok(()))) { OK } else { ERR }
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
