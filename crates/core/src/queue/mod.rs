//! Who waits for one semaphore, and whose turn it is.
//!
//! A wait is *registered* at each of its names, but *stands in line* at only one, which holds it up. So it
//! is in nobody's way at the others. Each group has a line, the callers without one counting as a group,
//! and the groups take turns (`groups`).
//!
//! Multi-acquires of the same names and group form a *flow*, in which none overtakes another. Only its
//! first stands in line, so a flow of any length moves to another name in one step.
//!
//! A multi-acquire could be passed for ever, at each of its names while it waits at another. Once that has
//! begun it is *starving*, and has permits *reserved* where it fits. `semaphore/acquire.rs` decides that.

mod groups;
mod listing;
mod pacing;
mod waiter;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use groups::{Group, Groups, Rank, Since};
pub(crate) use waiter::{Flow, Place, Wait, Waiter};

use self::pacing::Pace;
use self::waiter::FlowId;
use crate::ledger::GroupUse;
use crate::name::digest;
use crate::{BATCH, CallId, Error, GroupId, Request, Summary, UnixMs};

/// The calls that wait for one semaphore, at most one per owner.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Every waiter, by a digest of its owner, so that a search among a million follows no pointers.
    by_owner: BTreeMap<(u64, CallId), Arc<Waiter>>,
    ungrouped: Group,
    /// How many stand in the lines.
    standing: usize,
    newest_call: CallId,
    pub turns_given: u64,
    /// Most queues have neither groups nor multi-acquires, and so need none of this.
    more: Option<Box<More>>,
    /// When a limit changes, every waiter is *screened*, a batch at a time: one that can never fit under
    /// the new limit gets an error. These are that limit, and the first waiter that is still to do.
    screened_for: Option<i64>,
    unscreened_from: Option<(u64, CallId)>,
}

#[derive(Debug, Default)]
struct More {
    groups: Groups,
    /// The summary's totals that the groups' states go with. Other totals mean another program's write.
    totals_seen: GroupTotals,
    /// From this group on, the states are yet to be read from the keys again.
    stale_from: Option<Bound<GroupId>>,

    /// The multi-acquires that are registered here, and the flows that stand here.
    multis: BTreeMap<Place, Arc<Waiter>>,
    flows: BTreeMap<FlowId, Flow>,
    reserved: Option<Arc<Waiter>>,
    /// The last multi-acquire that was found to be held up here, and whether it is starving.
    examined: Option<(CallId, bool)>,
    last_grant: Option<LastGrant>,
    pace: Pace,
}

pub(crate) type GroupTotals = (i64, i64, i64);

#[derive(Debug)]
struct LastGrant {
    at_us: i64,
    group: Option<GroupId>,
    rank: Rank,
}

/// How a wait has left a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Left {
    Unnoticed,
    /// Another waiter may fit now.
    MakingWay,
}

/// Whose turn it is.
impl Queue {
    pub fn next(&self) -> Option<&Arc<Waiter>> {
        if self.more.is_none() {
            return self.ungrouped.head();
        }
        self.first_head(|_| true).map(|(_, head)| head)
    }

    /// Of the groups' first waiters that this accepts, the one whose turn it is.
    fn first_head(&self, accepts: impl Fn(&Waiter) -> bool) -> Option<(Rank, &Arc<Waiter>)> {
        let ungrouped = self.ungrouped.head().filter(|head| accepts(head));
        let ungrouped = ungrouped.map(|head| (self.ungrouped.rank_of(head, self.now()), head));
        let grouped =
            self.more.iter().flat_map(|more| more.groups.heads()).find(|it| accepts(it.1));
        ungrouped.into_iter().chain(grouped).min_by_key(|&(rank, _)| rank)
    }

    /// Who would be served before this waiter, if it stood here. Its group has this `usage`.
    pub fn ahead_of(&self, waiter: &Waiter, usage: &GroupUse, now: UnixMs) -> Option<&Arc<Waiter>> {
        let id = waiter.request().group_id();
        let own_head =
            self.group(id).and_then(Group::head).filter(|head| head.place < waiter.place);
        own_head.or_else(|| {
            let (rank, head) = self.first_head(|head| head.request().group_id() != id)?;
            (rank < self.rank_of(waiter, usage, now)).then_some(head)
        })
    }

    fn rank_of(&self, waiter: &Waiter, usage: &GroupUse, now: UnixMs) -> Rank {
        let last_turn = self.group(waiter.request().group_id()).and_then(|group| group.last_turn);
        Rank::of(waiter, usage.used(waiter.request(), now), last_turn)
    }

    /// Whether its group's last grant, or the name's, went to a caller that this waiter would have gone before
    /// had it stood here.
    pub fn has_passed(&self, waiter: &Waiter, usage: &GroupUse, now: UnixMs) -> bool {
        let (id, since_us) = (waiter.request().group_id(), waiter.wait.since_us);
        let in_group = self.group(id).and_then(|group| group.last_granted);
        let at_name = self.more.as_ref().and_then(|more| more.last_grant.as_ref());
        in_group.is_some_and(|(at_us, place)| at_us >= since_us && waiter.place < place)
            || at_name.is_some_and(|last| {
                last.at_us >= since_us
                    && last.group.as_ref() != id
                    && self.rank_of(waiter, usage, now) < last.rank
            })
    }

    /// The request that this waiter must leave room for. A reservation binds only later places, so no
    /// reservations can hold each other up in a circle.
    fn reserved_against(&self, waiter: &Waiter) -> Option<&Request> {
        self.reserved().filter(|reserved| reserved.place < waiter.place).map(|it| it.request())
    }

    pub fn reserved(&self) -> Option<&Arc<Waiter>> {
        self.more.as_ref()?.reserved.as_ref()
    }

    /// Whether anybody stands here, or has permits reserved.
    pub fn is_contested(&self) -> bool {
        self.standing > 0 || self.reserved().is_some()
    }

    pub fn has_multis(&self) -> bool {
        self.more.as_ref().is_some_and(|more| !more.multis.is_empty())
    }

    pub fn has_groups(&self) -> bool {
        self.more.as_ref().is_some_and(|more| !more.groups.by_id.is_empty())
    }

    /// Where a call belongs. A retry at the same priority keeps its owner's place, if that is better.
    pub fn place_for(&self, owner: &[u8], new: Place) -> Place {
        let kept =
            self.find(owner).map(|older| Place { is_newcomer: new.is_newcomer, ..older.place });
        kept.filter(|kept| kept.priority == new.priority).map_or(new, |kept| kept.min(new))
    }

    fn group(&self, id: Option<&GroupId>) -> Option<&Group> {
        match id {
            Some(id) => self.more.as_ref()?.groups.by_id.get(id).map(|group| &**group),
            None => Some(&self.ungrouped),
        }
    }

    fn change_group(&mut self, id: Option<&GroupId>, change: impl FnOnce(&mut Group)) {
        match (id, &mut self.more) {
            (Some(id), Some(more)) => more.groups.change(id, change),
            (Some(_), None) => {}
            (None, _) => {
                change(&mut self.ungrouped);
                self.ungrouped.last_turn.take_if(|_| self.ungrouped.waiters == 0);
            }
        }
    }

    fn now(&self) -> UnixMs {
        self.more.as_ref().map_or(0, |more| more.groups.now)
    }
}

/// How waiters come, move and leave.
impl Queue {
    /// A wait for one name stands in line at once. `usage` is its group's.
    pub fn register(&mut self, waiter: Waiter, usage: GroupUse, now: UnixMs) {
        let waiter = Arc::new(waiter);
        self.newest_call = self.newest_call.max(waiter.call());
        self.by_owner.insert((digest(&**waiter.owner()), waiter.call()), Arc::clone(&waiter));
        let id = waiter.request().group_id();
        if let Some(id) = id {
            let groups = &mut self.more.get_or_insert_default().groups;
            groups.now = now;
            groups.by_id.entry(Arc::clone(id)).or_default();
        }
        self.change_group(id, |group| {
            group.waiters += 1;
            group.usage = usage;
        });
        match waiter.wait.is_multi() {
            true => _ = self.more.get_or_insert_default().multis.insert(waiter.place, waiter),
            false => self.stand(waiter),
        }
    }

    fn stand(&mut self, waiter: Arc<Waiter>) {
        self.standing += 1;
        let id = waiter.request().group_id().cloned();
        self.change_group(id.as_ref(), |group| _ = group.line.insert(waiter.place, waiter));
    }

    /// Says whether it was the first of its line.
    fn step_out(&mut self, place: Place, id: Option<&GroupId>) -> bool {
        let (mut was_first, mut stood) = (false, false);
        self.change_group(id, |group| {
            was_first = group.head().is_some_and(|head| head.place == place);
            stood = group.line.remove(&place).is_some();
        });
        self.standing -= usize::from(stood);
        was_first
    }

    /// The place of the first in this waiter's flow, if that stands here.
    pub fn head_of_flow(&self, waiter: &Waiter) -> Option<Place> {
        self.more.as_ref()?.flows.get(&FlowId::of(waiter))?.keys().next().copied()
    }

    /// Takes this waiter's flow out of the line, if it stands here.
    pub fn take_flow(&mut self, waiter: &Waiter) -> Option<Flow> {
        let flow = self.more.as_mut()?.flows.remove(&FlowId::of(waiter))?;
        self.step_out(*flow.keys().next()?, waiter.request().group_id());
        Some(flow)
    }

    /// Has a flow stand here. Its waits must be registered.
    pub fn put_flow(&mut self, flow: Flow) {
        let Some(head) = flow.values().next().and_then(|wait| self.get(wait)).cloned() else {
            return;
        };
        self.more.get_or_insert_default().flows.insert(FlowId::of(&head), flow);
        self.stand(head);
    }

    pub fn get(&self, wait: &Wait) -> Option<&Arc<Waiter>> {
        self.by_owner.get(&(digest(&*wait.owner), wait.call))
    }

    pub fn find(&self, owner: &[u8]) -> Option<&Arc<Waiter>> {
        let digest = (!self.is_empty()).then(|| digest(owner))?;
        let alike = self.by_owner.range((digest, CallId(0))..=(digest, CallId(u64::MAX)));
        alike.map(|(_, waiter)| waiter).find(|waiter| **waiter.owner() == *owner)
    }

    /// Takes this wait out, if it is there.
    pub fn leave(&mut self, wait: &Wait) -> Option<Left> {
        let waiter = self.by_owner.remove(&(digest(&*wait.owner), wait.call))?;
        let (place, id) = (waiter.place, waiter.request().group_id());
        let mut makes_way = self.step_out(place, id);
        if self.reserved().is_some_and(|reserved| reserved.call() == wait.call) {
            self.replace_reserved(None);
            makes_way = true;
        }
        if let Some(more) = self.more.as_mut().filter(|_| wait.is_multi()) {
            more.multis.remove(&place);
            more.examined.take_if(|&mut (call, _)| call == wait.call);
            if let Some(mut flow) = self.take_flow(&waiter) {
                flow.remove(&place);
                self.put_flow(self.without_the_departed(flow));
            }
        }
        self.change_group(id, |group| {
            group.waiters -= 1;
            makes_way |= group.waiters == 0 && group.demand.is_some();
        });
        Some(if makes_way { Left::MakingWay } else { Left::Unnoticed })
    }

    /// A wait that another of its names has ended leaves this queue a moment later.
    fn without_the_departed(&self, mut flow: Flow) -> Flow {
        while let Some(first) = flow.first_entry().filter(|first| self.get(first.get()).is_none()) {
            first.remove();
        }
        flow
    }

    /// Takes out some wait: the first, if there is a line.
    pub fn pop(&mut self) -> Option<Arc<Wait>> {
        let wait = Arc::clone(&self.next().or(self.by_owner.values().next())?.wait);
        self.leave(&wait);
        Some(wait)
    }

    /// This caller is about to be granted, so its group goes behind the others that have as much. Its
    /// `usage` is needed only where there are multi-acquires that it may pass.
    pub fn give_turn(&mut self, waiter: &Waiter, usage: Option<(GroupUse, UnixMs)>, now_us: i64) {
        if waiter.holds {
            return;
        }
        let id = waiter.request().group_id();
        if let Some((usage, now)) = usage {
            let rank = self.rank_of(waiter, &usage, now);
            let last = LastGrant { at_us: now_us, group: id.cloned(), rank };
            self.more.get_or_insert_default().last_grant = Some(last);
        }
        self.turns_given += 1;
        let turn = Since::turn(now_us, self.turns_given);
        self.change_group(id, |group| {
            group.last_turn = Some(turn);
            group.last_granted = Some((now_us, waiter.place));
        });
    }

    /// Reserves this waiter's permits, unless an earlier place has the one reservation, or cancels them.
    pub fn set_reserved(&mut self, waiter: &Arc<Waiter>, is_wanted: bool) {
        let is_own = self.reserved().is_some_and(|reserved| reserved.call() == waiter.call());
        let may_have_it = self.reserved().is_none_or(|other| waiter.place < other.place);
        match is_wanted {
            true if may_have_it => self.replace_reserved(Some(Arc::clone(waiter))),
            false if is_own => self.replace_reserved(None),
            _ => {}
        }
    }

    /// Room in its group is reserved too.
    fn replace_reserved(&mut self, new: Option<Arc<Waiter>>) {
        let more = self.more.get_or_insert_default();
        if let Some(old) = std::mem::replace(&mut more.reserved, new.clone()) {
            self.change_group(old.request().group_id(), |group| group.reserved = None);
        }
        if let Some(new) = &new {
            self.change_group(new.request().group_id(), |group| {
                group.reserved = Some(Arc::clone(new))
            });
        }
    }

    pub fn examined(&self) -> Option<(CallId, bool)> {
        self.more.as_ref()?.examined
    }

    pub fn set_examined(&mut self, examined: Option<(CallId, bool)>) {
        if let Some(more) = &mut self.more {
            more.examined = examined;
        }
    }
}

/// Keeping up with the keys and the time, where limits and groups change.
impl Queue {
    /// Whether the screening and the groups' states are up to date with this summary.
    pub fn agrees_with(&self, summary: &Summary) -> bool {
        let groups_agree = self.more.as_deref().is_none_or(|more| {
            more.groups.by_id.is_empty()
                || more.stale_from.is_none() && more.totals_seen == summary.group_totals()
        });
        self.screened_for == summary.set_limit && self.unscreened_from.is_none() && groups_agree
    }

    /// Whether the callers without a group are ranked by this use, where they take turns with groups.
    pub fn knows_ungrouped_use(&self, used: i64) -> bool {
        !self.has_groups() || self.ungrouped.waiters == 0 || self.ungrouped.usage.state.used == used
    }

    /// Has every waiter screened again.
    pub fn restart_screening(&mut self) {
        self.unscreened_from = self.by_owner.keys().next().copied();
    }

    /// Screens the next batch, and takes out those who can never fit.
    pub fn screen(&mut self, set_limit: Option<i64>) -> Vec<(Arc<Wait>, Error)> {
        if std::mem::replace(&mut self.screened_for, set_limit) != set_limit {
            self.restart_screening();
        }
        let mut hopeless = Vec::new();
        let Some(from) = self.unscreened_from else { return hopeless };
        let mut rest = self.by_owner.range(from..);
        for (_, waiter) in rest.by_ref().take(BATCH).filter(|(_, waiter)| !waiter.holds) {
            let request = waiter.request();
            let group_limit =
                self.group(request.group_id()).and_then(|it| it.usage.state.set_limit);
            if let Err(error) =
                request.limit_under(set_limit).and(request.group_limit_under(group_limit))
            {
                hopeless.push((Arc::clone(&waiter.wait), error));
            }
        }
        self.unscreened_from = rest.next().map(|(&key, _)| key);
        for (wait, _) in &hopeless {
            self.leave(wait);
        }
        hopeless
    }

    pub fn has_group(&self, id: &GroupId) -> bool {
        self.group(Some(id)).is_some()
    }

    pub fn update_group(&mut self, id: Option<&GroupId>, usage: GroupUse) {
        self.change_group(id, |group| group.usage = usage);
    }

    /// Remembers the totals that the groups' states now go with.
    pub fn remember_totals(&mut self, summary: &Summary) {
        if let Some(more) = &mut self.more {
            more.totals_seen = summary.group_totals();
        }
    }

    /// Has every group's state read again, if another program has changed the totals.
    pub fn compare_totals(&mut self, summary: &Summary) {
        if self.more.as_ref().is_some_and(|more| more.totals_seen != summary.group_totals()) {
            self.mark_groups_stale();
        }
    }

    pub fn mark_groups_stale(&mut self) {
        if let Some(more) = &mut self.more {
            more.stale_from = Some(Bound::Unbounded);
        }
    }

    /// When a group's rank next changes by itself.
    pub fn next_change(&self) -> Option<UnixMs> {
        self.more.as_ref()?.groups.next_change()
    }

    /// Brings a batch of the groups up to date, and says whether none is left.
    pub fn catch_up(&mut self, now: UnixMs, mut read: impl FnMut(&GroupId) -> GroupUse) -> bool {
        let Some(more) = &mut self.more else { return true };
        more.groups.now = now;
        for _ in 0..BATCH {
            if let Some(id) =
                more.stale_from.take().and_then(|from| more.groups.after(from.as_ref()))
            {
                let usage = read(&id);
                more.groups.change(&id, |group| group.usage = usage);
                more.stale_from = Some(Bound::Excluded(id));
            } else if !more.groups.follow_time() {
                return true;
            }
        }
        false
    }
}
