use std::ffi::c_void;
use std::ptr;

use redis_module::raw;

use super::{Key, KeyKind};
use crate::server::{Str, guarded};

const END_OF_FIELDS: *mut raw::RedisModuleString = ptr::null_mut();
const DELETE_FIELD: *mut raw::RedisModuleString = ptr::without_provenance_mut(1);

impl Key<'_> {
    pub fn field(&self, field: &Str) -> Option<Str> {
        let (key, mut value) = (self.readable()?, ptr::null_mut::<raw::RedisModuleString>());
        // SAFETY: the key is open and the list of fields is ended. The value, if any, is ours to free.
        unsafe {
            api!(RedisModule_HashGet(key, 0, field.as_ptr(), &raw mut value, END_OF_FIELDS));
            Str::adopt(value)
        }
    }

    pub fn set_field(&mut self, field: &Str, value: &Str) {
        let (key, name, field, value) =
            (self.writable(), self.name.as_ptr(), field.as_ptr(), value.as_ptr());
        // SAFETY: the key is open, the list of fields is ended, and the arguments match the format.
        unsafe {
            api!(RedisModule_HashSet(key, 0, field, value, END_OF_FIELDS));
            api!(RedisModule_Replicate(
                self.context.0,
                c"HSET".as_ptr(),
                c"sss".as_ptr(),
                name,
                field,
                value
            ));
        }
    }

    pub fn remove_field(&mut self, field: &Str) {
        let key = self.writable();
        // SAFETY: the key is open, and the list of fields is ended.
        if unsafe { api!(RedisModule_HashSet(key, 0, field.as_ptr(), DELETE_FIELD, END_OF_FIELDS)) }
            > 0
        {
            self.replicate_with(c"HDEL", field);
        }
    }

    /// Sets a field that the hash lacks, and removes it. Nothing changes but the encoding, so nothing replicates.
    pub fn pass_field(&mut self, field: &Str) {
        let (key, field) = (self.writable(), field.as_ptr());
        // SAFETY: the key is open, and each list of fields is ended.
        unsafe {
            api!(RedisModule_HashSet(key, 0, field, field, END_OF_FIELDS));
            api!(RedisModule_HashSet(key, 0, field, DELETE_FIELD, END_OF_FIELDS));
        }
    }

    /// Visits about `count` fields from `cursor` on, and gives the next cursor, or 0 at the end. The
    /// key API's own cursor can't be kept as a number.
    pub fn scan_fields(
        &mut self,
        cursor: u64,
        count: usize,
        visit: impl FnMut(&[u8], &[u8]),
    ) -> u64 {
        self.while_closed(|context, name| context.call_hscan(name, cursor, count, visit))
            .unwrap_or(0)
    }

    /// Visits every field of a hash once, with its value.
    pub fn each_field<F: FnMut(&[u8], &[u8])>(&self, mut visit: F) {
        unsafe extern "C" fn on_field<F: FnMut(&[u8], &[u8])>(
            _: *mut raw::RedisModuleKey,
            field: *mut raw::RedisModuleString,
            value: *mut raw::RedisModuleString,
            visit: *mut c_void,
        ) {
            // SAFETY: `visit` is the closure below, and a hash's scan lends two live strings.
            guarded(|| unsafe {
                (*visit.cast::<F>())(Str::borrow(&field).bytes(), Str::borrow(&value).bytes())
            });
        }
        if self.kind() != KeyKind::Hash {
            return;
        }
        // SAFETY: the key is an open hash that can't change meanwhile, and the closure outlives the scan.
        unsafe {
            let cursor = api!(RedisModule_ScanCursorCreate());
            while api!(RedisModule_ScanKey(
                self.handle,
                cursor,
                Some(on_field::<F>),
                (&raw mut visit).cast()
            )) != 0
            {}
            api!(RedisModule_ScanCursorDestroy(cursor));
        }
    }
}
