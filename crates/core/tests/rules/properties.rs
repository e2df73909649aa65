//! Random histories, in which the rules must agree with the model at every step.

use proptest::prelude::*;
use redis_semaphore_core::{Admission, FOREVER, Key, Pause, Reason, Store, Ticket, Token, UnixMs};

use crate::model::{Lease, Model};
use crate::rig::{DEFAULT_TTL, Rig, START, call, seeded};
use crate::steps::{Step, group_id, step};

/// The rules and the model, side by side.
struct Pair {
    rig: Rig,
    model: Model,
    /// Real tokens, in the order of their grants.
    tokens: Vec<Token>,
    latest_expiry: UnixMs,
    /// Another program, or the clock, has done what the keys' deadlines can't follow.
    was_disturbed: bool,
}

impl Pair {
    fn tokens_for(&self, owner: u8, right: Option<bool>) -> (Option<Token>, Option<Token>) {
        match (right, self.model.lease(owner).and_then(|lease| lease.token)) {
            (None, _) => (None, None),
            (Some(true), Some(number)) => (Some(self.tokens[number as usize - 1]), Some(number)),
            _ => (Some(0), Some(0)),
        }
    }

    fn apply(&mut self, step: &Step, ticket: Ticket) {
        let keys_before = self.rig.memory.keys.clone();
        let mut admissions = None;
        match *step {
            Step::Acquire { owner, ref request, blocks, seniority_ms } => {
                let real = self.rig.run(|semaphore| {
                    semaphore.acquire(&[owner], request, seniority_ms, call(ticket), blocks)
                });
                assert!(
                    real.is_ok() || self.rig.memory.keys == keys_before,
                    "an error changed the keys"
                );
                admissions = Some((
                    real,
                    self.model.acquire(owner, request.clone(), seniority_ms, (ticket, blocks)),
                ));
            }
            Step::Refresh { owner, ttl, token } => {
                let (real, number) = self.tokens_for(owner, token);
                let expiry = self.rig.run(|semaphore| semaphore.refresh(&[owner], ttl, real));
                assert_eq!(expiry, self.model.refresh(owner, ttl, number, DEFAULT_TTL));
            }
            Step::Release { owner, token } => {
                let (real, number) = self.tokens_for(owner, token);
                assert_eq!(
                    self.rig.run(|semaphore| semaphore.release(&[owner], real)),
                    self.model.release(owner, number)
                );
            }
            Step::Revoke { owner, token } => {
                let (real, number) = self.tokens_for(owner, token);
                assert_eq!(
                    self.rig.run(|semaphore| semaphore.revoke(&[owner], real)),
                    self.model.revoke(owner, number, DEFAULT_TTL)
                );
            }
            Step::Resize { owner, permits, token } => {
                let (real, number) = self.tokens_for(owner, token);
                assert_eq!(
                    self.rig.run(|semaphore| semaphore.resize(&[owner], permits, real)),
                    self.model.resize(owner, permits, number)
                );
            }
            _ => self.apply_to_all(step),
        }

        let direct = admissions.as_mut().and_then(|(real, _)| match real {
            Ok(Admission::Granted(grant)) => Some(grant),
            _ => None,
        });
        let handed_off =
            self.rig.answers.iter_mut().filter_map(|(_, answer)| answer.as_mut().ok()?.as_mut());
        let mut grants: Vec<_> = handed_off.chain(direct).collect();
        grants.sort_by_key(|grant| grant.token);
        for grant in grants {
            assert!(self.tokens.last() < Some(&grant.token), "tokens must rise");
            assert!(grant.renewed || Some(grant.used) <= grant.limit, "the limit must hold");
            self.tokens.push(grant.token);
            grant.token = self.tokens.len() as Token;
        }
        if let Some((real, expected)) = admissions {
            assert_eq!(real, expected);
        }
        // An operation that only failed asks to be woken at once.
        self.rig.advance(0);
    }

    fn apply_to_all(&mut self, step: &Step) {
        let (rig, model) = (&mut self.rig, &mut self.model);
        match *step {
            Step::SetLimit { limit, only_if_unset } => {
                let allowed = !only_if_unset || model.set_limit.is_none();
                assert_eq!(rig.run(|semaphore| semaphore.set_limit(limit, only_if_unset)), allowed);
                model.change_limit(if allowed { Some(limit) } else { model.set_limit });
            }
            Step::AddToLimit(delta) => assert_eq!(
                rig.run(|semaphore| semaphore.add_to_limit(delta)),
                model.add_to_limit(delta)
            ),
            Step::UnsetLimit => {
                assert_eq!(rig.run(|semaphore| semaphore.unset_limit()), model.set_limit.is_some());
                model.change_limit(None);
            }
            Step::LimitGroup(group, limit) => {
                let id = group_id(group);
                assert_eq!(
                    rig.run(|semaphore| semaphore.limit_group(&id, limit, false)),
                    model.limit_group(&id, limit)
                );
            }
            Step::CleanUp => {
                let lapsed = rig.memory.owner_count() - model.leases.len() as i64;
                assert_eq!(rig.run(|semaphore| semaphore.clean_up()), lapsed);
                assert_eq!(rig.memory.owner_count(), model.leases.len() as i64);
            }
            Step::Reset => assert_eq!(rig.run(|semaphore| semaphore.reset()), model.reset()),
            Step::Wait(ms) => rig.advance(ms),
            Step::ShiftWallClock(ms) => {
                rig.settle();
                rig.now.unix_us += ms * 1000;
                rig.advance(0);
                self.was_disturbed = true;
            }
            Step::Leave(index) if index < model.queue.len() => {
                let waiter = model.queue.remove(index);
                assert!(rig.queue.leave(&[waiter.owner], waiter.ticket).is_some());
                rig.settle();
            }
            Step::Grace(begins) => {
                rig.pause = begins.then_some(Pause { left_ms: 1, reason: Reason::Promotion });
                model.pause = rig.pause;
                rig.settle();
            }
            Step::LuaAcquire { owner, ttl_ms }
                if !rig.memory.keys.owners.contains_key(&vec![owner]) =>
            {
                let expires_at = rig.now.unix_ms() + ttl_ms;
                rig.memory.put_owner(&[owner], expires_at);
                let last_expiry = rig.memory.last_expiry();
                rig.memory.set_deadline(Key::Owners, last_expiry);
                model.leases.push(Lease {
                    owner,
                    expires_at,
                    token: None,
                    permits: 1,
                    slots: Vec::new(),
                    group: None,
                    ttl: None,
                    is_revoked: false,
                });
                self.notice_foreign_write();
            }
            Step::Zrem(owner) => {
                rig.memory.remove_owner(&[owner]);
                model.leases.retain(|lease| lease.owner != owner);
                self.notice_foreign_write();
            }
            Step::DeleteOwners => {
                rig.memory.delete(Key::Owners);
                model.leases.clear();
                self.notice_foreign_write();
            }
            Step::DeleteFencing => rig.memory.delete(Key::Fencing),
            _ => {}
        }
        self.model.now = self.rig.now;
        self.model.serve();
    }

    fn notice_foreign_write(&mut self) {
        assert_eq!(
            self.rig.status().used,
            self.model.used(),
            "a read must be right before any repair"
        );
        self.was_disturbed = true;
        self.rig.settle();
    }

    fn compare(&mut self) {
        let (rig, model) = (&mut self.rig, &mut self.model);
        for answers in [&mut rig.answers, &mut model.answers] {
            answers.sort_by_key(|&(ticket, _)| ticket);
        }
        assert_eq!(std::mem::take(&mut rig.answers), std::mem::take(&mut model.answers));
        let order: Vec<_> = rig.queue.iter().map(|waiter| waiter.call.ticket).collect();
        assert_eq!(order.len(), model.queue.len());
        assert!(model.next().is_none_or(|next| next.ticket == order[0]));
        let has_groups = model.queue.iter().any(|waiter| waiter.request.group.is_some());
        for (index, waiter) in model.queue.iter().enumerate() {
            let position = rig.queue.position(&[waiter.owner]).unwrap();
            assert!(order[position - 1] == waiter.ticket && (has_groups || position == index + 1));
        }
        for id in [0, 1, 2].map(group_id) {
            let used = model.used_by(&Some(id.clone()));
            assert_eq!(rig.view().group(&id).used, used);
            let is_idle = model.leases.len() == rig.memory.keys.records.len()
                && used == 0
                && !model.group_limits.contains_key(&id);
            assert!(
                !(is_idle
                    && rig.memory.keys.owners.len() == model.leases.len()
                    && rig.memory.keys.groups.contains_key(&*id))
            );
        }

        let status = rig.status();
        assert_eq!((status.used, status.holders), (model.used(), model.leases.len() as i64));
        assert_eq!(status.limit_is_set, model.set_limit.is_some());
        if model.leases.iter().any(|lease| lease.token.is_some()) || model.leases.is_empty() {
            assert_eq!(
                status.limit,
                model.set_limit.or(model.latest_limit.filter(|_| status.holders > 0))
            );
        }
        for expected in &model.leases {
            let lease = rig.view().lease(&[expected.owner], None).unwrap();
            assert_eq!(
                lease.record.token,
                expected.token.map(|number| self.tokens[number as usize - 1])
            );
            assert_eq!(
                (lease.expires_at, lease.record.permits, lease.record.slots(), &lease.record.group),
                (expected.expires_at, expected.permits, &expected.slots[..], &expected.group)
            );
            assert_eq!(lease.record.is_revoked, expected.is_revoked);
            self.latest_expiry = self.latest_expiry.max(lease.expires_at);
        }
    }

    fn check_deadlines(&self) {
        let memory = &self.rig.memory;
        if let Some(token) = memory.keys.token {
            assert!(
                memory.deadline(Key::Fencing).unwrap() * 1000 > token,
                "the fencing key must outlast its token"
            );
            let details = memory.exists(Key::Details).then(|| memory.deadline(Key::Details));
            assert!(
                memory.deadline(Key::Fencing) >= details.flatten(),
                "the fencing key must outlast the details"
            );
        }
        let last_live = self.model.leases.iter().map(|lease| lease.expires_at).max().unwrap_or(0);
        let latest = (self.latest_expiry + 10_000)
            .min((last_live + 10_000).max(self.rig.now.unix_ms() + 120_000));
        for key in Key::ALL.into_iter().filter(|&key| memory.exists(key)) {
            let may_last = self.was_disturbed
                || last_live == FOREVER
                || self.model.set_limit.is_some()
                || !self.model.group_limits.is_empty();
            assert!(
                may_last || memory.deadline(key).is_some_and(|deadline| deadline <= latest),
                "{key:?} would be litter"
            );
        }
    }
}

fn run(steps: &[Step]) {
    let mut model = Model::default();
    model.now = START;
    let mut pair =
        Pair { rig: Rig::new(), model, tokens: Vec::new(), latest_expiry: 0, was_disturbed: false };
    for (index, step) in steps.iter().enumerate() {
        pair.apply(step, Ticket(index as u64));
        pair.compare();
        pair.check_deadlines();
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_few_owners_agree_with_the_model(steps in proptest::collection::vec(step(7, 5, 0.0), 1..80)) {
        run(&steps);
    }

    #[test]
    fn groups_take_turns_as_in_the_model(steps in proptest::collection::vec(step(12, 5, 0.8), 1..80)) {
        run(&steps);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    /// Past the size at which records are always compared with the owners.
    #[test]
    fn many_owners_agree_with_the_model(steps in proptest::collection::vec(step(90, 50, 0.3), 200..400)) {
        run(&steps);
    }
}
