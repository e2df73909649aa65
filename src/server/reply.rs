//! Replies to the calling client.

use std::ffi::{CString, c_long};
use std::fmt::Display;

use redis_semaphore_core::protocol::Output;

use super::Context;

impl Output for &Context {
    fn nil(&mut self) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithNull(self.0)) };
    }

    fn integer(&mut self, number: i64) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithLongLong(self.0, number)) };
    }

    fn text(&mut self, bytes: &[u8]) {
        // SAFETY: the context is live, and the server copies the bytes.
        unsafe {
            api!(RedisModule_ReplyWithStringBuffer(self.0, bytes.as_ptr().cast(), bytes.len()))
        };
    }

    fn waiting(&mut self) {
        // SAFETY: the context is live, and the server copies the word.
        unsafe { api!(RedisModule_ReplyWithSimpleString(self.0, c"WAITING".as_ptr())) };
    }

    fn error(&mut self, error: impl Display) {
        self.reply_error(error);
    }

    fn array(&mut self, length: usize) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithArray(self.0, length as c_long)) };
    }

    fn map(&mut self, entries: usize) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithMap(self.0, entries as c_long)) };
    }
}

impl Context {
    pub fn reply_error(&self, error: impl Display) {
        let line =
            CString::new(error.to_string().replace(char::is_control, " ")).unwrap_or_default();
        // SAFETY: the context is live, and the server copies the line.
        unsafe { api!(RedisModule_ReplyWithError(self.0, line.as_ptr())) };
    }
}
