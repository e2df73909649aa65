use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::slice;

use redis_module::raw;

/// An immutable string in the server's own form. It may hold any bytes.
#[repr(transparent)]
pub struct Str(NonNull<raw::RedisModuleString>);

// SAFETY: the string is used only under the server's global lock, whichever thread holds that.
unsafe impl Send for Str {}
// SAFETY: as for `Send`.
unsafe impl Sync for Str {}

impl Str {
    pub fn new(bytes: &[u8]) -> Self {
        // SAFETY: the server copies the bytes. Made without a context, the string is ours to free.
        unsafe {
            Self::adopt(api!(RedisModule_CreateString(
                ptr::null_mut(),
                bytes.as_ptr().cast(),
                bytes.len()
            )))
        }
        .expect("the server aborts when it is out of memory")
    }

    pub fn joined(first: &[u8], second: &[u8]) -> Self {
        let mut bytes = smallvec::SmallVec::<[u8; 128]>::from_slice(first);
        bytes.extend_from_slice(second);
        Self::new(&bytes)
    }

    /// # Safety
    /// The pointer is null, or a reference to a string that the caller owns and gives up.
    pub(super) unsafe fn adopt(string: *mut raw::RedisModuleString) -> Option<Self> {
        NonNull::new(string).map(Self)
    }

    /// # Safety
    /// The strings are not null, and outlive the result.
    pub(super) unsafe fn borrow_all<'a>(
        strings: *const *mut raw::RedisModuleString,
        count: c_int,
    ) -> &'a [Self] {
        if count <= 0 {
            return &[];
        }
        // SAFETY: `Str` has the layout of the pointer, and a borrowed one is never dropped.
        unsafe { slice::from_raw_parts(strings.cast(), count as usize) }
    }

    /// # Safety
    /// The string is not null.
    pub(super) unsafe fn borrow(string: &*mut raw::RedisModuleString) -> &Self {
        // SAFETY: it is an array of one, and the result lives no longer than the pointer's variable.
        unsafe { &Self::borrow_all(string, 1)[0] }
    }

    pub(super) fn as_ptr(&self) -> *mut raw::RedisModuleString {
        self.0.as_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: we hold a reference to the string.
        unsafe { Self::bytes_at(self.as_ptr()) }
    }

    /// # Safety
    /// The string is not null, and outlives the result.
    pub(super) unsafe fn bytes_at<'a>(string: *const raw::RedisModuleString) -> &'a [u8] {
        let mut length = 0;
        // SAFETY: the buffer is `length` long, and lives unchanged for as long as the string.
        unsafe {
            let start = api!(RedisModule_StringPtrLen(string, &mut length));
            slice::from_raw_parts(start.cast(), length)
        }
    }
}

impl AsRef<[u8]> for Str {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl Clone for Str {
    fn clone(&self) -> Self {
        // SAFETY: the server gives us one more reference to the live string.
        unsafe { Self::adopt(api!(RedisModule_HoldString(ptr::null_mut(), self.as_ptr()))) }
            .expect("holding a string never fails")
    }
}

impl Drop for Str {
    fn drop(&mut self) {
        // SAFETY: we own one reference. No context tracks it, since we never turn on automatic memory.
        unsafe { api!(RedisModule_FreeString(ptr::null_mut(), self.as_ptr())) };
    }
}
