use crate::{Answer, Error, Grant, Name, Token};

/// Something to tell a caller about one owner: a parked call's reply, or an inbox's event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Letter {
    pub name: Name,
    pub owner: Box<[u8]>,
    pub news: News,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    /// How an acquire ended.
    Answer(Answer),
    /// How an acquire of several semaphores was granted.
    Grants(Box<[(Name, Grant)]>),
    /// The reply to a refresh, a resize or a release that had to be confirmed first.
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
        if let News::Answer(_) | News::Grants(_) | News::Number(_) = self.news {
            self.news = News::Answer(Err(error));
        }
    }

    pub fn grants(&self) -> impl Iterator<Item = (&Name, &Grant)> {
        let (one, several) = match &self.news {
            News::Answer(Ok(grant)) => (grant.as_ref(), &[][..]),
            News::Grants(grants) => (None, &**grants),
            _ => (None, &[][..]),
        };
        one.map(|grant| (&self.name, grant))
            .into_iter()
            .chain(several.iter().map(|(name, grant)| (name, grant)))
    }

    pub fn has_grants(&self) -> bool {
        self.grants().next().is_some()
    }
}
