//! The rules of the semaphore.
