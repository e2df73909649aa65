//! Parked clients.
//!
//! A client is blocked on a key that never exists, because only then does the server free the
//! handle by itself and redirect the client when its slot moves. Its wait ends in one of two ways:
//! - `Event::ReplyDue`, from the *timeout* callback: for `CLIENT UNBLOCK`, and for our own
//!   [`BlockedClient::unblock`]. Signalling the key instead would visit every waiter.
//! - `Event::WaiterGone`: the connection closed, or the server sent an error of its own.
//!
//! `Event::WaitOver` follows either. No key may be opened or written in any of the three.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use redis_module::raw;
use redis_semaphore_core::Ticket;

use super::command::PANIC_REPLY;
use super::events::dispatch;
use super::{Context, ERR, Event, OK, Str};

/// Shared with the server, which holds one reference as the blocked client's private data.
struct Handle {
    ticket: Ticket,
    /// Null once the server has freed it.
    client: AtomicPtr<raw::RedisModuleBlockedClient>,
}

#[derive(Clone)]
pub struct BlockedClient(Arc<Handle>);

impl BlockedClient {
    /// Blocks the calling client, with no timeout.
    pub fn block(context: &Context, key: &Str, ticket: Ticket) -> Self {
        assert!(context.may_block(), "blocking inside MULTI or a script");
        let handle = Arc::new(Handle { ticket, client: AtomicPtr::default() });
        let data = Arc::into_raw(Arc::clone(&handle)).cast_mut().cast();
        // SAFETY: the client may block, the server retains the key, and `on_free` takes `data` back.
        unsafe {
            let (keys, timeout) = (&mut key.as_ptr(), Some(on_timeout as _));
            let client = api!(RedisModule_BlockClientOnKeys(
                context.0,
                Some(on_key_ready),
                timeout,
                Some(on_free),
                0,
                keys,
                1,
                data
            ));
            api!(RedisModule_SetDisconnectCallback(client, Some(on_disconnect)));
            handle.client.store(client, Relaxed);
        }
        Self(handle)
    }

    /// Brings about `Event::ReplyDue`: inside this call on Redis 7.0 and Valkey, later on others.
    pub fn unblock(&self) {
        let client = self.0.client.load(Relaxed);
        if !client.is_null() {
            // SAFETY: the server has not freed the handle, and ignores one that is unblocked already.
            unsafe { api!(RedisModule_UnblockClient(client, ptr::null_mut())) };
        }
    }
}

/// # Safety
/// The context belongs to a callback for a client that [`BlockedClient::block`] blocked.
unsafe fn ticket_of(context: *mut raw::RedisModuleCtx) -> Ticket {
    // SAFETY: the private data is a `Handle`, and the server's reference lasts until `on_free`.
    unsafe { (*api!(RedisModule_GetBlockedClientPrivateData(context)).cast::<Handle>()).ticket }
}

/// Somebody created the key after all. The client stays blocked.
extern "C" fn on_key_ready(
    _: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    ERR
}

unsafe extern "C" fn on_timeout(
    context: *mut raw::RedisModuleCtx,
    _: *mut *mut raw::RedisModuleString,
    _: c_int,
) -> c_int {
    // SAFETY: this is a blocked client's callback.
    if !dispatch(context, Event::ReplyDue(unsafe { ticket_of(context) })) {
        Context(context).reply_error(PANIC_REPLY);
    }
    OK
}

unsafe extern "C" fn on_disconnect(
    context: *mut raw::RedisModuleCtx,
    _: *mut raw::RedisModuleBlockedClient,
) {
    // SAFETY: this is a blocked client's callback.
    dispatch(context, Event::WaiterGone(unsafe { ticket_of(context) }));
}

unsafe extern "C" fn on_free(context: *mut raw::RedisModuleCtx, data: *mut c_void) {
    // SAFETY: `data` is the reference that `block` gave the server, which returns it once.
    let handle = unsafe { Arc::from_raw(data.cast::<Handle>()) };
    handle.client.store(ptr::null_mut(), Relaxed);
    // SAFETY: it only reads a flag of the live context.
    let client_left = unsafe { api!(RedisModule_BlockedClientDisconnected(context)) } != 0;
    dispatch(context, Event::WaitOver { ticket: handle.ticket, client_left });
}
