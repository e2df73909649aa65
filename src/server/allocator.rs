//! The server's allocator, which counts the module's memory towards `maxmemory`.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

use redis_module::raw;

/// All that the server promises. Some builds put a size of 8 bytes before each block.
const ALIGNED_TO: usize = 8;

struct ServerAllocator;

#[global_allocator]
static ALLOCATOR: ServerAllocator = ServerAllocator;

// SAFETY: a block is large enough and aligned as its layout asks, and is freed as it was made.
unsafe impl GlobalAlloc for ServerAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let padding = if layout.align() > ALIGNED_TO { layout.align() } else { 0 };
        // SAFETY: the load fills in the pointer before anything allocates, and any thread may call it.
        // With padding, the next aligned address is at least 8 bytes and at most `padding` further on,
        // which leaves room for the block's own address before it and for the value after it.
        unsafe {
            let Some(allocate) = raw::RedisModule_Alloc else { return ptr::null_mut() };
            let block = allocate(layout.size().next_multiple_of(ALIGNED_TO) + padding).cast::<u8>();
            if padding == 0 || block.is_null() {
                return block;
            }
            let aligned = block.add(padding - block.addr() % padding);
            aligned.cast::<*mut u8>().sub(1).write(block);
            aligned
        }
    }

    unsafe fn dealloc(&self, value: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made the value with this layout, and so stored the address if it padded.
        unsafe {
            let is_padded = layout.align() > ALIGNED_TO;
            let block = if is_padded { value.cast::<*mut u8>().sub(1).read() } else { value };
            if let Some(free) = raw::RedisModule_Free {
                free(block.cast());
            }
        }
    }
}
