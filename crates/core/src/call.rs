use crate::Name;

/// Names one call that waits. Later calls have higher tickets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// A connection or an inbox: where answers go, and what a lease can be bound to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Recipient(u64);

impl Recipient {
    const INBOX: u64 = 1 << 63;

    pub fn connection(id: u64) -> Self {
        Self(id & !Self::INBOX)
    }

    pub(crate) fn inbox(serial: u64) -> Self {
        Self(serial | Self::INBOX)
    }

    pub(crate) fn is_inbox(self) -> bool {
        self.0 & Self::INBOX != 0
    }

    pub(crate) fn connection_id(self) -> Option<u64> {
        (!self.is_inbox()).then_some(self.0)
    }
}

/// An acquire that is willing to wait.
#[derive(Clone, Debug)]
pub struct Call {
    pub ticket: Ticket,
    pub name: Name,
    pub recipient: Recipient,
    /// Its lease is to end with the recipient.
    pub binds: bool,
    /// On the steady clock; `i64::MAX` is never.
    pub times_out_at_us: i64,
}
