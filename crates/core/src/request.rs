use crate::{Error, Lease, Ttl};

/// What a caller asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub limit: Option<i64>,
    pub ttl: Ttl,
    /// `None` is one permit, or what the owner holds already.
    pub permits: Option<i64>,
    pub priority: i32,
    pub only_if_new: bool,
    pub slot: bool,
}

impl Request {
    pub fn permits(&self) -> i64 {
        self.permits.unwrap_or(1)
    }

    /// The limit in force for a new lease, unless the request could never be granted.
    pub(crate) fn limit_under(&self, set_limit: Option<i64>) -> Result<i64, Error> {
        let limit = set_limit.or(self.limit).ok_or(Error::NoLimit)?;
        // A limit of 0 is a pause, which callers wait out.
        if limit > 0 && self.permits() > limit {
            return Err(Error::OverLimit { permits: self.permits(), limit });
        }
        Ok(limit)
    }

    /// Whether the request describes the lease that its owner holds.
    pub(crate) fn check_matches(&self, held: &Lease) -> Result<(), Error> {
        if held.record.is_revoked {
            Err(Error::HeldButRevoked)
        } else if self.permits.is_some_and(|permits| permits != held.record.permits) {
            Err(Error::HeldWithOtherPermits { permits: held.record.permits })
        } else if self.slot && held.record.slot.is_none() {
            Err(Error::HeldWithoutSlot)
        } else {
            Ok(())
        }
    }
}
