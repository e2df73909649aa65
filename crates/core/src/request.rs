use std::sync::Arc;

use crate::{Error, GroupId, GroupState, Lease, Ttl};

/// A caller's tenant, and its `GROUPLIMIT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub id: GroupId,
    pub limit: Option<i64>,
}

/// What a caller asks of one semaphore.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub limit: Option<i64>,
    pub ttl: Ttl,
    /// `None` is one permit, or what the owner holds already.
    pub permits: Option<i64>,
    pub group: Option<Arc<Membership>>,
    pub priority: i32,
    pub only_if_new: bool,
    pub slot: bool,
    /// The lease is to end with the connection or the inbox.
    pub binds: bool,
}

impl Request {
    /// For one permit.
    pub fn new(limit: Option<i64>, ttl: Ttl) -> Self {
        Self {
            limit,
            ttl,
            permits: None,
            group: None,
            priority: 0,
            only_if_new: false,
            slot: false,
            binds: false,
        }
    }

    pub fn permits(&self) -> i64 {
        self.permits.unwrap_or(1)
    }

    /// The limit in force for a new lease, unless the request could never be granted.
    pub(crate) fn limit_under(&self, set_limit: Option<i64>) -> Result<i64, Error> {
        self.check_under(set_limit.or(self.limit).ok_or(Error::NoLimit)?)
    }

    /// Whether its group has room beside `held` permits, unless it could never have.
    pub(crate) fn fits_in_group(&self, state: GroupState, held: i64) -> Result<bool, Error> {
        let limit = self.group.as_ref().and_then(|member| state.set_limit.or(member.limit));
        limit.map_or(Ok(true), |limit| Ok(held <= self.check_under(limit)? - self.permits()))
    }

    fn check_under(&self, limit: i64) -> Result<i64, Error> {
        // A limit of 0 is a pause, which callers wait out.
        if limit > 0 && self.permits() > limit {
            return Err(Error::OverLimit { permits: self.permits(), limit });
        }
        Ok(limit)
    }

    /// Whether the request describes the lease that its owner holds.
    pub(crate) fn check_matches(&self, held: &Lease) -> Result<(), Error> {
        let record = &held.record;
        if record.is_revoked {
            Err(Error::HeldButRevoked)
        } else if self.permits.is_some_and(|permits| permits != record.permits) {
            Err(Error::HeldWithOtherPermits { permits: record.permits })
        } else if self.slot && record.slots.is_none() {
            Err(Error::HeldWithoutSlot)
        } else if self
            .group
            .as_ref()
            .is_some_and(|member| record.group.as_ref() != Some(&member.id))
        {
            Err(Error::HeldInOtherGroup)
        } else {
            Ok(())
        }
    }
}
