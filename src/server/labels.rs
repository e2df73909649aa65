//! The field names of a frequent reply, kept in the protocol's form: sending one then takes under half the work.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use redis_module::raw;

use super::call::Ran;
use super::{Context, Reply};

pub struct Labels<const N: usize> {
    texts: [&'static str; N],
    /// What `ECHO` replied to each. Null before [`Self::prepare`], or if that command was renamed.
    echoes: [AtomicPtr<raw::RedisModuleCallReply>; N],
    /// The server looks at a reply's context when it frees the reply, so they have one that lasts.
    context: AtomicPtr<raw::RedisModuleCtx>,
}

impl<const N: usize> Labels<N> {
    pub const fn new(texts: [&'static str; N]) -> Self {
        let echoes = [const { AtomicPtr::new(ptr::null_mut()) }; N];
        Self { texts, echoes, context: AtomicPtr::new(ptr::null_mut()) }
    }

    /// The unload must call [`Self::free`].
    pub fn prepare(&self, context: &Context) {
        // SAFETY: the given context is live, and the new one until `free`. The arguments match the format.
        unsafe {
            let own = api!(RedisModule_GetDetachedThreadSafeContext(context.0));
            self.context.store(own, Relaxed);
            for (text, echo) in self.texts.iter().zip(&self.echoes) {
                let (command, format) = (c"ECHO".as_ptr(), c"b".as_ptr());
                let reply = api!(RedisModule_Call(own, command, format, text.as_ptr(), text.len()));
                let reply = Ran::adopt(reply).filter(|reply| reply.is_text(text));
                echo.store(reply.map_or(ptr::null_mut(), Ran::into_raw), Relaxed);
            }
        }
    }

    pub fn free(&self) {
        let echoes = self.echoes.iter().map(|echo| echo.swap(ptr::null_mut(), Relaxed));
        // SAFETY: each pointer is ours and is taken out first, and the replies go before their context.
        unsafe {
            echoes.for_each(|echo| drop(Ran::adopt(echo)));
            let own = self.context.swap(ptr::null_mut(), Relaxed);
            if !own.is_null() {
                api!(RedisModule_FreeThreadSafeContext(own));
            }
        }
    }

    /// Like [`Context::reply_map`], with a value for each label.
    pub fn reply_map(&self, context: &Context, values: [Option<&dyn Reply>; N]) {
        context.begin_map(values.iter().flatten().count());
        for ((text, echo), value) in self.texts.iter().zip(&self.echoes).zip(values) {
            let Some(value) = value else { continue };
            match echo.load(Relaxed) {
                echo if echo.is_null() => text.as_bytes().send(context),
                // SAFETY: the context and the reply are live, and the server only copies the reply.
                echo => _ = unsafe { api!(RedisModule_ReplyWithCallReply(context.0, echo)) },
            }
            value.send(context);
        }
    }
}
