use std::ffi::{CStr, CString, c_long};
use std::fmt::Display;

use super::Context;

/// A value that can be sent to the calling client.
pub trait Reply {
    fn send(&self, context: &Context);
}

impl Reply for i64 {
    fn send(&self, context: &Context) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithLongLong(context.0, *self)) };
    }
}

impl Reply for bool {
    fn send(&self, context: &Context) {
        i64::from(*self).send(context);
    }
}

impl Reply for [u8] {
    fn send(&self, context: &Context) {
        // SAFETY: the context is live, and the server copies the bytes.
        unsafe {
            api!(RedisModule_ReplyWithStringBuffer(context.0, self.as_ptr().cast(), self.len()))
        };
    }
}

impl<T: Reply> Reply for Option<T> {
    fn send(&self, context: &Context) {
        match self {
            Some(value) => value.send(context),
            // SAFETY: the context is live.
            None => _ = unsafe { api!(RedisModule_ReplyWithNull(context.0)) },
        }
    }
}

impl<T: Reply + ?Sized> Reply for &T {
    fn send(&self, context: &Context) {
        (**self).send(context);
    }
}

impl<T: Reply> Reply for [T] {
    fn send(&self, context: &Context) {
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithArray(context.0, self.len() as c_long)) };
        self.iter().for_each(|item| item.send(context));
    }
}

impl Context {
    /// Sends a map, or in RESP2 a flat array, in this order. An entry that is `None` is left out.
    pub fn reply_map(&self, entries: &[(&str, Option<&dyn Reply>)]) {
        let present = || entries.iter().filter_map(|&(field, value)| Some((field, value?)));
        // SAFETY: the context is live.
        unsafe { api!(RedisModule_ReplyWithMap(self.0, present().count() as c_long)) };
        for (field, value) in present() {
            field.as_bytes().send(self);
            value.send(self);
        }
    }

    pub fn reply_status(&self, status: &CStr) {
        // SAFETY: the context is live, and the server copies the word.
        unsafe { api!(RedisModule_ReplyWithSimpleString(self.0, status.as_ptr())) };
    }

    pub fn reply_error(&self, error: impl Display) {
        let line =
            CString::new(error.to_string().replace(char::is_control, " ")).unwrap_or_default();
        // SAFETY: the context is live, and the server copies the line.
        unsafe { api!(RedisModule_ReplyWithError(self.0, line.as_ptr())) };
    }
}
