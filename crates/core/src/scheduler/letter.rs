use crate::{Answer, Error, Grant, Name, Token};

/// Something to tell a caller about one owner: a parked call's reply, or an inbox's event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    pub name: Name,
    pub owner: Box<[u8]>,
    pub news: News,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// How an acquire ended.
    Answer(Answer),
    /// The reply to a refresh or a release that had to be confirmed first.
    Number(i64),
    Revoked(Option<Token>),
    Ended(Option<Token>),
}

impl Letter {
    pub fn new(name: &Name, owner: &[u8], news: News) -> Self {
        Self { name: name.clone(), owner: owner.into(), news }
    }

    /// Turns an answer into this error. An event stays as it is.
    pub fn fail(&mut self, error: Error) {
        if let News::Answer(_) | News::Number(_) = self.news {
            self.news = News::Answer(Err(error));
        }
    }

    pub fn grant(&self) -> Option<&Grant> {
        match &self.news {
            News::Answer(Ok(grant)) => grant.as_ref(),
            _ => None,
        }
    }
}
