//! Every duration that the rules go by, and the pace of retries.

use std::time::Duration;

use rand::Rng;

const fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

// Waits.

/// The server ends a wait at its timeout. If it stays silent for this much longer, the client does.
pub const TIMEOUT_SLACK: Duration = ms(400);
/// Even a tiny timeout leaves time to replace a connection that died while idle.
pub const SHORTEST_RETRY_WINDOW: Duration = ms(250);
/// How long a try, a release or a refund goes on retrying before its caller is answered. Unless
/// `socket_timeout` says otherwise, it is also the silence that they bear with in any one step.
pub const PATIENCE: Duration = ms(1_000);
/// A grace period this short is a server's check of its own role, and is worth sitting out.
pub const SHORT_GRACE: Duration = ms(2_000);
/// The most that `BLOCK` and `SENIORITY` take. A longer timeout is as good as none.
pub const LONGEST_WAIT: Duration = Duration::from_secs(3650 * 24 * 3600);
/// A rate's grant may lie unseen for this long, or for a sixtieth of its window, before it is taken anew.
pub const RATE_GRANT_KEEPS: Duration = ms(50);

// Leases.

/// How often a lease without a TTL is checked, in case no notice tells of its end.
pub const PERSISTENT_CHECK: Duration = ms(10_000);
/// How long a call that doesn't wait in line goes on retrying.
pub const RETRY_WINDOW: Duration = ms(5_000);
/// How long the client tries to take back a wait whose outcome it doesn't know.
pub const CLEAN_UP_WINDOW: Duration = ms(30_000);
/// A release or a settlement is retried until its lease or window is over, but no longer than this.
pub const LONGEST_RELEASE: Duration = Duration::from_secs(3600);

// Links and inboxes.

/// How long a link may be silent while it owes a reply, before it is closed.
pub const REPLY_TIMEOUT: Duration = ms(5_000);
/// The server gives up on a confirmation after 3 s.
pub const CONFIRMATION_TIMEOUT: Duration = ms(4_000);
/// How long one `SEM.LISTEN` blocks. Its empty reply shows that the link lives.
pub const LISTEN_FOR: Duration = ms(2_000);
/// The longest safe time between two listens. The server closes an inbox that nobody has listened to for
/// 10 s, and the next `SEM.LISTEN` would silently open an empty one.
pub const LONGEST_GAP: Duration = ms(9_500);
/// How long an inbox stays open after the last wait or lease.
pub const LINGER: Duration = Duration::from_secs(300);

// Layouts.

/// How often to check on a primary that may not know that it has been replaced.
pub const LAYOUT_CHECK: Duration = ms(2_000);
/// How long a call waits for a lookup if an older layout is known. The primary may be healthy while the
/// Sentinels are not, and a later retry gets the lookup's result.
pub const LOOKUP_WAIT: Duration = ms(50);

const FIRST_PAUSE: Duration = ms(10);
/// It adds to every outage, since a new primary is found only by trying.
pub const LONGEST_PAUSE: Duration = ms(500);

/// Pauses that double. Jitter keeps clients that failed together from coming back together.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    pub failures: u32,
}

impl Backoff {
    pub fn next_pause(&mut self, longest: Duration, random: &mut impl Rng) -> Duration {
        let ceiling = (FIRST_PAUSE * (1 << self.failures.min(10))).min(longest).min(LONGEST_PAUSE);
        self.failures += 1;
        random.random_range(ceiling / 2..=ceiling)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use rand::SeedableRng;
    use rand::rngs::SmallRng;

    use super::*;

    #[test]
    fn pauses_grow_to_the_cap_and_differ() {
        let (mut backoff, mut random) = (Backoff::default(), SmallRng::seed_from_u64(1));
        let pauses = Vec::from_iter((0..60).map(|_| backoff.next_pause(ms(200), &mut random)));
        assert!(pauses[0] <= FIRST_PAUSE);
        let capped = &pauses[5..];
        assert!(capped.iter().all(|pause| (100..=200).contains(&pause.as_millis())));
        assert!(capped.iter().collect::<HashSet<_>>().len() > 1);
    }
}
