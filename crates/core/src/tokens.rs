use crate::{Error, MAX_TOKEN, Now};

pub type Token = i64;

/// Keeps one process's tokens rising when a fencing key is lost or the clock steps back.
#[derive(Debug, Default)]
pub struct TokenFloor(Token);

impl TokenFloor {
    /// The token that [`Self::issue`] would give.
    pub(crate) fn peek(&self, stored: Option<Token>, now: Now) -> Result<Token, Error> {
        let token = stored.unwrap_or(0).saturating_add(1).max(self.raised(now));
        if token > MAX_TOKEN { Err(Error::BadFencingValue) } else { Ok(token) }
    }

    /// A stored token never lifts the floor, or one bad key would use up every semaphore's tokens.
    pub(crate) fn issue(&mut self, stored: Option<Token>, now: Now) -> Result<Token, Error> {
        let token = self.peek(stored, now)?;
        self.0 = self.raised(now);
        Ok(token)
    }

    fn raised(&self, now: Now) -> Token {
        (self.0 + 1).max(now.unix_us)
    }
}
