//! The cluster's bus.

use std::ffi::{CString, c_char};
use std::{ptr, slice};

use redis_module::raw;

use super::Context;
use super::handlers::{Event, dispatch};

const MESSAGE_TYPE: u8 = 1;
const NODE_ID_BYTES: usize = raw::REDISMODULE_NODE_ID_LEN as usize;

impl Context {
    /// This can't be undone: the server would use freed memory, whether we ended the subscription or
    /// left it behind. So from here on the module must stay loaded.
    pub fn subscribe_to_messages(&self) {
        // SAFETY: the context is the one of the load.
        unsafe {
            api!(RedisModule_RegisterClusterMessageReceiver(self.0, MESSAGE_TYPE, Some(on_message)))
        };
    }

    /// Sends it to the module on that node, or on all. It may be lost.
    pub fn send_message(&self, node: Option<&str>, payload: &[u8]) {
        let Ok(node) = node.map(CString::new).transpose() else { return };
        if node.as_ref().is_some_and(|node| node.count_bytes() != NODE_ID_BYTES) {
            return;
        }
        let node = node.as_ref().map_or(ptr::null(), |node| node.as_ptr());
        // SAFETY: the id is null or of full length, and the server copies the payload.
        unsafe {
            api!(RedisModule_SendClusterMessage(
                self.0,
                node,
                MESSAGE_TYPE,
                payload.as_ptr().cast(),
                payload.len() as u32
            ))
        };
    }
}

unsafe extern "C" fn on_message(
    context: *mut raw::RedisModuleCtx,
    sender: *const c_char,
    _: u8,
    payload: *const u8,
    length: u32,
) {
    // SAFETY: the server lends an id, which has no terminator, and the payload for this call.
    let (sender, payload) = unsafe {
        (
            slice::from_raw_parts(sender.cast(), NODE_ID_BYTES),
            slice::from_raw_parts(payload, length as usize),
        )
    };
    dispatch(context, Event::Message { sender, payload });
}
