//! Parked clients.
//!
//! A client is blocked on a key that never exists, because only then does the server free the
//! handle by itself and redirect the client when its slot moves. Its wait ends in one of two ways:
//! - `Event::ReplyDue`, from the *timeout* callback: for `CLIENT UNBLOCK`, and for our own
//!   [`BlockedClient::unblock`]. Signalling the key instead would visit every waiter.
//! - `Event::WaiterGone`: the connection closed, or the server sent an error of its own.
//!
//! `Event::WaitOver` follows either. No key may be opened or written in any of the three.
//!
//! A client that belongs to no slot is blocked without a key. It sees the same events, but its reply
//! is due from the *reply* callback after our unblocking, and we must unblock it however it ends.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use redis_module::raw;
use redis_semaphore_core::CallId;

use super::command::PANIC_REPLY;
use super::handlers::{Event, dispatch};
use super::{Context, ERR, OK, Str};

/// Shared with the server, which holds one reference until `on_free`.
struct Handle {
    call: CallId,
    has_key: bool,
    /// Null once we have unblocked it, or the server has freed it.
    client: AtomicPtr<raw::RedisModuleBlockedClient>,
    /// Its key in `KEYLESS`.
    address: AtomicUsize,
}

/// The clients without a key, by the server's address for each. Redis 7.0 keeps no data of ours for
/// them until they are unblocked.
static KEYLESS: Mutex<BTreeMap<usize, BlockedClient>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
pub struct BlockedClient(Arc<Handle>);

impl BlockedClient {
    /// Blocks the calling client, with no timeout.
    pub fn block(context: &Context, key: Option<&Str>, call: CallId) -> Self {
        assert!(context.may_block(), "blocking inside MULTI or a script");
        let handle = Self(Arc::new(Handle {
            call,
            has_key: key.is_some(),
            client: AtomicPtr::default(),
            address: AtomicUsize::new(0),
        }));
        let (due, free) = (Some(on_reply_due as _), Some(on_free as _));
        // SAFETY: the client may block, the server retains the key, and `on_free` takes the data back.
        let client = unsafe {
            let client = match key {
                Some(key) => {
                    let (keys, data) = (&mut key.as_ptr(), handle.lend());
                    api!(RedisModule_BlockClientOnKeys(
                        context.0,
                        Some(on_key_ready),
                        due,
                        free,
                        0,
                        keys,
                        1,
                        data
                    ))
                }
                None => api!(RedisModule_BlockClient(context.0, due, due, free, 0)),
            };
            api!(RedisModule_SetDisconnectCallback(client, Some(on_disconnect)));
            client
        };
        handle.0.client.store(client, Relaxed);
        if key.is_none() {
            handle.0.address.store(client.addr(), Relaxed);
            handles().insert(client.addr(), handle.clone());
        }
        handle
    }

    /// Brings about `Event::ReplyDue`: inside this call on Redis 7.0 and Valkey if there is a key,
    /// and otherwise later.
    pub fn unblock(&self) {
        let client = self.0.client.swap(ptr::null_mut(), Relaxed);
        if client.is_null() {
            return;
        }
        let data = if self.0.has_key { ptr::null_mut() } else { self.lend() };
        // SAFETY: the server has not freed the handle. With a key it ignores one that it has unblocked
        // itself, and without one it never does that. `on_free` takes the data back.
        unsafe { api!(RedisModule_UnblockClient(client, data)) };
    }

    fn lend(&self) -> *mut c_void {
        Arc::into_raw(Arc::clone(&self.0)).cast_mut().cast()
    }
}

fn handles() -> MutexGuard<'static, BTreeMap<usize, BlockedClient>> {
    KEYLESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the module how a call ends, and says whether it handled that.
///
/// # Safety
/// The context belongs to a callback for `client`, which [`BlockedClient::block`] blocked.
unsafe fn end(
    context: *mut raw::RedisModuleCtx,
    client: *mut raw::RedisModuleBlockedClient,
    event: fn(CallId) -> Event<'static>,
) -> bool {
    let keyless = handles().get(&client.addr()).cloned();
    let call = match &keyless {
        Some(keyless) => keyless.0.call,
        // SAFETY: with a key the private data is a `Handle`, whose reference lasts until `on_free`.
        None => unsafe {
            (*api!(RedisModule_GetBlockedClientPrivateData(context)).cast::<Handle>()).call
        },
    };
    let is_handled = dispatch(context, event(call));
    keyless.inspect(BlockedClient::unblock);
    is_handled
}

/// Somebody created the key after all. The client stays blocked.
extern "C" fn on_key_ready(
    _: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    ERR
}

unsafe extern "C" fn on_reply_due(
    context: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    // SAFETY: this is a blocked client's callback, whose context knows the client.
    if !unsafe { end(context, api!(RedisModule_GetBlockedClientHandle(context)), Event::ReplyDue) }
    {
        Context::new(context).reply_error(PANIC_REPLY);
    }
    OK
}

unsafe extern "C" fn on_disconnect(
    context: *mut raw::RedisModuleCtx,
    client: *mut raw::RedisModuleBlockedClient,
) {
    // SAFETY: this is a blocked client's callback.
    unsafe { end(context, client, Event::WaiterGone) };
}

unsafe extern "C" fn on_free(context: *mut raw::RedisModuleCtx, data: *mut c_void) {
    // SAFETY: `data` is the reference that `lend` gave the server, which returns it once.
    let handle = unsafe { Arc::from_raw(data.cast::<Handle>()) };
    handle.client.store(ptr::null_mut(), Relaxed);
    if !handle.has_key {
        let mut handles = handles();
        handles.remove(&handle.address.load(Relaxed));
        if handles.is_empty() {
            // An empty map keeps a node, which an unload would leak.
            *handles = BTreeMap::new();
        }
    }
    // SAFETY: it only reads a flag of the live context.
    let client_left = unsafe { api!(RedisModule_BlockedClientDisconnected(context)) } != 0;
    dispatch(context, Event::WaitOver { call: handle.call, client_left });
}
