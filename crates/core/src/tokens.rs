//! Fencing tokens.

use std::cell::Cell;

use crate::{Error, MAX_TOKEN, Now};

pub type Token = i64;

/// Keeps one process's tokens rising when a fencing key is lost or the clock steps back. The
/// semaphores of one transaction share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct TokenFloor(Cell<Token>);

impl TokenFloor {
    /// The token that [`Self::issue`] would give.
    pub fn peek(&self, stored: Option<Token>, now: Now) -> Result<Token, Error> {
        let token = stored.unwrap_or(0).saturating_add(1).max(self.raised(now));
        if token > MAX_TOKEN { Err(Error::BadFencingValue) } else { Ok(token) }
    }

    /// A stored token never lifts the floor, or one bad key would use up every semaphore's tokens.
    pub fn issue(&self, stored: Option<Token>, now: Now) -> Result<Token, Error> {
        let token = self.peek(stored, now)?;
        self.0.set(self.raised(now));
        Ok(token)
    }

    fn raised(&self, now: Now) -> Token {
        (self.0.get() + 1).max(now.unix_us)
    }
}
