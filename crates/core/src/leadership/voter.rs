//! What a voter's word proves, be it a Sentinel or another primary of the cluster.

use super::timing::{NEVER, NEWS_US};

#[derive(Clone, Copy, Debug)]
pub(super) struct Backing {
    /// At this time or later, the voter still took this server for the primary.
    pub said_at_us: i64,
    /// Since then its word has come on time, and has shown no election.
    pub calm_since_us: i64,
}

/// What a majority of the voters prove. It is [`NEVER`] where they prove nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Majority {
    /// Nobody had been promoted by this time.
    pub proof_us: i64,
    /// The same, and no failover was under way either.
    pub calm_proof_us: i64,
    /// The same by the word of every voter.
    pub unanimous_calm_proof_us: i64,
}

impl Backing {
    pub const NONE: Self = Self { said_at_us: NEVER, calm_since_us: NEVER };

    pub fn proof_us(self) -> i64 {
        (self.said_at_us - NEWS_US).max(NEVER)
    }

    /// A voter that was out of touch may have begun a failover, and backs this server until that is done.
    /// Within the time that news takes, such a failover has either promoted somebody or been given up.
    fn calm_proof_us(self) -> i64 {
        if self.proof_us() - self.calm_since_us >= NEWS_US { self.proof_us() } else { NEVER }
    }
}

impl Majority {
    /// Any two majorities share a voter, so one of those who would allow a promotion is among these.
    pub fn of(backings: &[Backing]) -> Self {
        let reached_by_majority = |time_us: fn(Backing) -> i64| {
            let mut times_us: Vec<_> = backings.iter().copied().map(time_us).collect();
            times_us.sort_unstable_by(|one, other| other.cmp(one));
            times_us.get(backings.len() / 2).copied().unwrap_or(NEVER)
        };
        Self {
            proof_us: reached_by_majority(Backing::proof_us),
            calm_proof_us: reached_by_majority(Backing::calm_proof_us),
            unanimous_calm_proof_us: backings
                .iter()
                .map(|it| it.calm_proof_us())
                .min()
                .unwrap_or(NEVER),
        }
    }
}
