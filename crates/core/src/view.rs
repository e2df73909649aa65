//! Reading one semaphore. A view never writes, so it leaves lapsed leases out without purging them.

use crate::bounds::CROWD;
use crate::ledger::{HoldUp, Ledger};
use crate::queue::{Queue, Waiter};
use crate::{
    Details, Error, GroupId, GroupStatus, Key, Lease, Now, Owner, Owners, Pause, Status, Store,
    Term, Token, UnixMs, Window,
};

pub(crate) struct View<S>(Ledger<S>);

impl<S: Store> View<S> {
    pub fn open(store: S, now: Now, term: Option<Term>) -> Result<Self, Error> {
        let mut ledger = Ledger::open(store, now)?;
        ledger.term = term;
        Ok(Self(ledger))
    }

    /// The part of a status that the keys hold.
    pub fn status(&mut self) -> Result<Status, Error> {
        let (summary, holders, counted) = (self.0.summary, self.holders(), self.counted(None));
        Ok(Status {
            token: self.0.store.last_token()?,
            limit: summary
                .set_limit
                .or(summary.latest_limit.filter(|_| holders > 0 || counted > 0)),
            limit_is_set: summary.set_limit.is_some(),
            used: self.used(holders).saturating_add(counted),
            holders,
            paused_ms: self.paused_ms(None),
            ..Status::default()
        })
    }

    pub fn group(&mut self, id: &GroupId) -> GroupStatus {
        let (state, holders) = (self.0.store.group(id), self.holders());
        let held = self.live_part(state.used, holders, |details| {
            if details.group.as_ref() == Some(id) { details.permits } else { 0 }
        });
        let counted = self.counted(Some(id));
        let window_limit = self.0.window(Some(id)).and_then(|it| it.limit).filter(|_| counted > 0);
        let limit = state.set_limit.or(state.latest_limit.filter(|_| held > 0)).or(window_limit);
        let paused_ms = self.paused_ms(Some(id));
        GroupStatus { used: held.saturating_add(counted), limit, waiters: None, paused_ms }
    }

    /// In the latest call's window.
    fn counted(&mut self, group: Option<&GroupId>) -> i64 {
        let length_ms = self.0.window(group).map(|window| window.latest_ms);
        self.0.counted(group, length_ms)
    }

    fn paused_ms(&mut self, group: Option<&GroupId>) -> i64 {
        self.0.paused_until(group).map_or(0, |until| until - self.0.now.lapsed_until())
    }

    pub fn has_live_windows(&self) -> bool {
        self.0.summary.windows.until > self.0.now.lapsed_until()
    }

    pub fn stored_window(&mut self, group: Option<&GroupId>) -> Option<Window> {
        self.0.stored_window(group)
    }

    /// A batch of the windows, from `cursor` on, and the next cursor or 0.
    pub fn scan_windows(&mut self, cursor: u64) -> (Vec<(Option<GroupId>, Window)>, u64) {
        let totals = self.0.summary.windows;
        let (groups, next) =
            if totals.count > 1 { self.0.store.scan_windows(cursor) } else { (Vec::new(), 0) };
        let own = self.stored_window(None).filter(|_| cursor == 0).map(|window| (None, window));
        let groups = groups.into_iter().filter_map(|(id, window)| Some((Some(id), window?)));
        (own.into_iter().chain(groups).filter(|(_, it)| it.resets == totals.resets).collect(), next)
    }

    /// What holds up a waiter at this name, whose queue this is.
    pub fn hold_up(
        &mut self,
        queue: &Queue,
        waiter: &Waiter,
        pause: Option<Pause>,
    ) -> Option<HoldUp> {
        let lack = queue.lack_of_room(waiter, &mut self.0).ok().flatten();
        self.0.hold_up_in_line(waiter.request(), lack, pause, !queue.is_station_of(waiter))
    }

    /// The owner's live lease; with `token`, only that very grant.
    pub fn lease(&mut self, owner: &[u8], token: Option<Token>) -> Option<Lease> {
        self.0.lease(owner, token)
    }

    /// At most `most` live leases, soonest expiry first.
    pub fn leases(&mut self, most: usize) -> Vec<(Owner, Lease)> {
        self.read(Owners::Live(self.0.now.lapsed_until()), most)
    }

    /// A batch of the leases that last beyond `after`, from `cursor` on, and the next cursor or 0.
    pub fn scan_leases(&mut self, after: UnixMs, cursor: u64) -> (Vec<(Owner, Lease)>, u64) {
        let store = &mut self.0.store;
        if store.last_expiry().is_none_or(|last| last <= after) {
            return (Vec::new(), 0);
        }
        let (batch, cursor) = store.scan_details(cursor);
        let with_expiry = |(owner, details): (Owner, _)| {
            let expires_at = store.expiry(&owner).filter(|&expires_at| expires_at > after)?;
            Some((owner, Lease { expires_at, details }))
        };
        (batch.into_iter().filter_map(with_expiry).collect(), cursor)
    }

    /// Whether its keys are so large that they must be deleted before they expire. Without our hash the
    /// owners may be an application's own set, which no command has named as a semaphore.
    pub fn is_crowded(&self) -> bool {
        self.0.store.owner_count().max(self.0.summary.windows.count) > CROWD
            && self.0.store.exists(Key::Hash)
    }

    /// Whether a status would have to add up the weights of a crowd, since a crowd is live and another
    /// has lapsed.
    pub fn awaits_purge(&mut self) -> bool {
        let stored = self.0.store.owner_count();
        self.0.summary.has_weights_or_slots()
            && stored > 2 * CROWD
            && (CROWD + 1..stored - CROWD).contains(&self.holders())
    }

    /// Whether only a write can tell how much is in use, since another program removed owners.
    pub fn awaits_repair(&mut self) -> bool {
        self.0.summary.has_weights_or_slots() && !self.0.can_recount() && self.0.may_have_orphans()
    }

    /// When a write would next move this queue. It rests on the keys alone, and so misses no way in which
    /// another program may have changed them.
    pub fn next_move(&mut self, queue: &Queue, may_grant: bool) -> Option<UnixMs> {
        let (summary, next_lapse, now) =
            (self.0.summary, self.0.next_lapse(), self.0.now.unix_ms());
        if next_lapse.is_some_and(|at| at <= now)
            || !queue.agrees_with(&summary)
            || self.awaits_repair()
        {
            return Some(now);
        }
        // An owner that another program removed may have had a weight, or been in a group that waits.
        if self.used(self.0.store.owner_count()) != self.0.used()
            || summary.grouped_permits > 0 && self.0.is_out_of_balance()
            || !queue.knows_ungrouped_use(self.0.ungrouped_used())
        {
            return Some(now);
        }
        let fits_at = queue.next().filter(|_| may_grant).and_then(|next| {
            match queue.lack_of_room(next, &mut self.0) {
                Ok(Some(hold_up)) => hold_up.until,
                _ => Some(now),
            }
        });
        let change = queue.next_change().map(|at| at + self.0.now.lag_ms);
        [next_lapse, fits_at, change].into_iter().flatten().min()
    }

    /// Whether there were owners when the hash was last written, whatever has become of them.
    pub fn remembers_holders(&self) -> bool {
        self.0.store.field_count() > self.0.summary.balance.max(0)
    }

    fn holders(&mut self) -> i64 {
        self.0.store.live_count(self.0.now.lapsed_until())
    }

    fn used(&mut self, holders: i64) -> i64 {
        let extra_permits = self.0.summary.extra_permits;
        holders
            .saturating_add(self.live_part(extra_permits, holders, |details| details.permits - 1))
    }

    /// How much of a stored total the live leases have. It adds up whichever are fewer, they or the lapsed.
    fn live_part(&mut self, total: i64, holders: i64, part_of: impl Fn(&Details) -> i64) -> i64 {
        let now = self.0.now.lapsed_until();
        let sum = |view: &mut Self, which| {
            let leases = view.read(which, usize::MAX);
            leases.iter().fold(0_i64, |sum, (_, lease)| sum.saturating_add(part_of(&lease.details)))
        };
        if total == 0 {
            0
        } else if 2 * holders <= self.0.store.owner_count()
            || (self.0.can_recount() && self.0.may_have_orphans())
        {
            sum(self, Owners::Live(now))
        } else {
            (total - sum(self, Owners::Lapsed(now))).max(0)
        }
    }

    fn read(&mut self, which: Owners, most: usize) -> Vec<(Owner, Lease)> {
        let store = &mut self.0.store;
        let owners = store.owners(which, most).into_iter();
        let with_details = |(owner, expires_at): (Owner, _)| {
            let details = store.details(&owner);
            (owner, Lease { expires_at, details })
        };
        owners.map(with_details).collect()
    }
}
