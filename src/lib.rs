//! A fair, fenced, distributed semaphore as a Redis module.
