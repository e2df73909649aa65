//! When a semaphore's keys expire: after its last lease, but soon enough to leave no litter.

use crate::{FOREVER, Key, Store, Token, UnixMs};

/// How long keys outlast the latest expiry. Until it is used up, grants leave their deadlines alone.
const SLACK_MS: i64 = 8_000;

/// The least that keys outlast a lease: time for a small step of the clock, and to delete large keys
/// in the background before the server would do it at once.
pub(crate) const LEAST_SLACK_MS: i64 = 1_000;

/// A release brings the deadlines forward only if its lease had more than this left, which still
/// has idle keys gone within two minutes.
const LONG_LEASE_MS: i64 = 100_000;

/// What one operation asks of the keys' deadlines.
#[derive(Default)]
pub(super) struct Deadlines {
    /// The latest expiry that the operation set, or 0.
    needed_until: UnixMs,
    /// When the clock will have passed the token that the operation issued, or 0.
    token_passes_at: UnixMs,
    made_fencing_key: bool,
    /// When the windows run out, and whether the operation put that off.
    windows_until: UnixMs,
    windows_last_longer: bool,
    may_be_too_late: bool,
}

impl Deadlines {
    pub fn extend_to(&mut self, expires_at: UnixMs) {
        self.needed_until = self.needed_until.max(expires_at);
    }

    pub fn token_issued(&mut self, token: Token, made_key: bool) {
        self.token_passes_at = passing_time(token);
        self.made_fencing_key |= made_key;
    }

    pub fn cover_windows(&mut self, until: UnixMs, last_longer: bool) {
        (self.windows_until, self.windows_last_longer) = (until, last_longer);
    }

    pub fn lease_ended(&mut self, left_ms: i64) {
        self.may_be_too_late |= left_ms > LONG_LEASE_MS;
    }

    /// The deadlines may now be too late or missing, so they are to be worked out afresh.
    pub fn refit(&mut self) {
        self.may_be_too_late = true;
    }

    pub fn apply(&self, store: &mut impl Store, now: UnixMs, has_set_limit: bool) {
        let concerns_leases = self.needed_until > 0 || self.may_be_too_late;
        if !concerns_leases && !self.windows_last_longer && self.token_passes_at == 0 {
            return;
        }
        let mut last_expiry = None;
        let mut fit = |store: &mut _, key, current: Option<UnixMs>, needed_until: UnixMs| {
            let windows_until = if key == Key::Owners { 0 } else { self.windows_until };
            let is_enough =
                current.is_some_and(|at| at >= needed_until.max(windows_until) + LEAST_SLACK_MS);
            if is_enough && !self.may_be_too_late {
                return current;
            }
            let last = *last_expiry.get_or_insert_with(|| self.last_expiry(store).max(now));
            fitting_deadline(store, key, last.max(windows_until), current)
        };

        if concerns_leases && store.exists(Key::Owners) {
            let current = store.deadline(Key::Owners);
            let wanted = fit(store, Key::Owners, current, self.needed_until);
            change(store, Key::Owners, current, wanted);
        }

        let mut hash = None;
        if store.exists(Key::Hash) {
            let current = store.deadline(Key::Hash);
            if !has_set_limit {
                hash = fit(store, Key::Hash, current, self.needed_until);
            }
            change(store, Key::Hash, current, hash);
            // The fencing key never goes before the hash, so most operations needn't look at it.
            // In keys that release 0.1.0 wrote it may, which is harmless once the clock has passed its token.
            let stays = hash.is_some() && hash == current && !self.may_be_too_late;
            if stays && !self.made_fencing_key && self.token_passes_at <= now + 1 {
                return;
            }
        }

        if store.exists(Key::Fencing) {
            let current = store.deadline(Key::Fencing);
            // Without a deadline it is the Lua clients', who would restart it at 1.
            if current.is_some() || self.made_fencing_key {
                let needed_until = self.needed_until.max(self.token_passes_at);
                let wanted = fit(store, Key::Fencing, current, needed_until).max(hash);
                change(store, Key::Fencing, current, wanted);
            }
        }
    }

    fn last_expiry(&self, store: &mut impl Store) -> UnixMs {
        if store.owner_count() == 1 && self.needed_until > 0 && !self.may_be_too_late {
            return self.needed_until;
        }
        store.last_expiry().unwrap_or(0)
    }
}

fn change(store: &mut impl Store, key: Key, current: Option<UnixMs>, wanted: Option<UnixMs>) {
    if wanted != current {
        store.set_deadline(key, wanted);
    }
}

/// The deadline that a key needs for this last expiry. It is the current one if that will do.
fn fitting_deadline(
    store: &mut impl Store,
    key: Key,
    last_expiry: UnixMs,
    current: Option<UnixMs>,
) -> Option<UnixMs> {
    let earliest = match key {
        // It keeps a deadline even under a lease that never lapses: having none marks a Lua client's key.
        Key::Fencing => last_expiry.max(store.last_token().unwrap_or(None).map_or(0, passing_time)),
        _ if last_expiry >= FOREVER => return None,
        _ => last_expiry,
    };
    let latest = earliest + SLACK_MS;
    current
        .filter(|deadline| (earliest + LEAST_SLACK_MS..=latest).contains(deadline))
        .or(Some(latest))
}

/// When the clock will have passed this token, so that a lost fencing key can't make it come again.
fn passing_time(token: Token) -> UnixMs {
    token.min(crate::MAX_TOKEN) / 1000 + 1
}
