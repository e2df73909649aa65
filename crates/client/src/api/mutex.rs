use std::time::Duration;

use super::call::Call;
use super::permit::Permit;
use super::semaphore::Semaphore;
use crate::error::Result;

/// A semaphore for one holder at a time. It is not reentrant: a second lock waits for the first.
///
/// A set limit above 1 would let others in, so a lock then fails with
/// [`Error::NotExclusive`](crate::Error::NotExclusive), as does any request that includes the mutex.
#[derive(Clone, Debug)]
#[must_use]
pub struct Mutex(Semaphore);

impl Mutex {
    pub(crate) fn new(semaphore: Semaphore) -> Self {
        Self(semaphore.into_mutex())
    }

    /// See [`Semaphore::ttl`].
    pub fn ttl(self, ttl: Duration) -> Self {
        Self(self.0.ttl(ttl))
    }

    /// The semaphore behind it, for its status and for more options.
    pub fn semaphore(&self) -> &Semaphore {
        &self.0
    }

    /// Waits for the lock.
    pub fn lock(&self) -> Call<Result<Permit>> {
        self.0.acquire()
    }

    /// Takes the lock if it is free.
    pub fn try_lock(&self) -> Call<Result<Option<Permit>>> {
        self.lock_timeout(Duration::ZERO)
    }

    /// Waits for the lock, up to `timeout`.
    pub fn lock_timeout(&self, timeout: Duration) -> Call<Result<Option<Permit>>> {
        self.0.acquire_timeout(timeout)
    }
}

impl AsRef<Semaphore> for Mutex {
    fn as_ref(&self) -> &Semaphore {
        &self.0
    }
}
