//! What the index keeps of one lease. Every lease of our clients has an entry, so an ordinary one is kept small.

use crate::command::Attachments;
use crate::{Details, FOREVER, Lease, Token, UnixMs};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    #[default]
    Ordinary,
    Long,
    /// An older copy of its keys would show a smaller weight, so it counts as long whatever its TTL.
    Grown,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct KeptLease {
    pub token: Option<Token>,
    /// [`FOREVER`] for another program's lease, whose age is not known.
    pub acquired_at: UnixMs,
    pub expires_at: UnixMs,
    pub attachments: Attachments,
    /// Only a long lease is ever journalled or restored, which takes all its details.
    long: Option<Box<(Kind, Details)>>,
}

impl KeptLease {
    pub fn new(Lease { expires_at, details }: Lease, attachments: Attachments, kind: Kind) -> Self {
        Self {
            token: details.token,
            acquired_at: details.acquired_at.unwrap_or(FOREVER),
            expires_at,
            attachments,
            long: (kind != Kind::Ordinary).then(|| Box::new((kind, details))),
        }
    }

    pub fn lasting_until(&self, expires_at: UnixMs) -> Self {
        Self { expires_at, ..self.clone() }
    }

    pub fn kind(&self) -> Kind {
        self.long.as_ref().map_or(Kind::Ordinary, |long| long.0)
    }

    pub fn is_long(&self) -> bool {
        self.long.is_some()
    }

    /// The whole lease, if it is a long one.
    pub fn long_lease(&self) -> Option<Lease> {
        let (_, details) = self.long.as_deref()?;
        Some(Lease { expires_at: self.expires_at, details: details.clone() })
    }

    pub fn is_needed(&self) -> bool {
        self.is_long() || self.attachments.bound_to.is_some() || self.attachments.inbox.is_some()
    }
}
