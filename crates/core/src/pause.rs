//! Times without grants: grace periods, and the time in which the primary's lease has expired.

use std::fmt;

use crate::Now;

/// Why grants are held back. Its text follows "the grace period after".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Promotion,
    PlannedSwitch,
    Restart,
    UnknownStart,
    DataNotLoaded,
    Eviction,
    SlotMove,
    ClockStep,
    /// The server lacks fresh proof that it is still the primary.
    RoleInDoubt,
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Promotion => "a promotion to primary",
            Self::PlannedSwitch => "a planned switch or a failover from a primary that was in its grace period",
            Self::Restart => "a restart that may have lost leases",
            Self::UnknownStart => {
                "a start with no record of a clean stop (SEM.ENDGRACE ends it if nobody can hold a lease)"
            }
            Self::DataNotLoaded => "a restart that did not load the data that the last stop saved",
            Self::Eviction => "the eviction of a semaphore's key",
            Self::SlotMove => "the move of a slot off a node that was in its grace period",
            Self::ClockStep => "a forward step of the clock",
            Self::RoleInDoubt => {
                "a stall or a loss of contact (it lasts until this server has proof that it is still the primary)"
            }
        })
    }
}

/// What is left of a time without grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pause {
    pub left_ms: i64,
    pub reason: Reason,
}

impl Pause {
    pub(crate) fn of(left_ms: i64, reason: Reason) -> Option<Self> {
        (left_ms > 0).then_some(Self { left_ms, reason })
    }

    pub(crate) fn ends_at_us(self, now: Now) -> i64 {
        now.steady_us + self.left_ms * 1000
    }

    pub(crate) fn longest(pauses: impl IntoIterator<Item = Option<Self>>) -> Option<Self> {
        pauses.into_iter().flatten().max_by_key(|pause| pause.left_ms)
    }
}
