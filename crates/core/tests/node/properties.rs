//! Random histories, in which a node must agree with the model at every step.

use proptest::prelude::*;
use redis_semaphore_core::{
    Acquire, CallId, Command, Error, Event, FOREVER, Guard, Key, LeaseRef, Name, Outcome, Reply,
    Settlement, Start, StatusQuery, Store, Token, Ttl, UnixMs,
};
use redis_semaphore_memory::Memory;

use crate::model::{Answer, Grant, Lease, Model};
use crate::server::{
    Server, Shorthands, acquire, brief, lease, name, refresh, release, resize, seeded, usual_start,
};
use crate::steps::{Step, WINDOW_MS, group_id, step, step_with_windows};

const DEFAULT_TTL_MS: i64 = 30;
const DEFAULT_TTL: Ttl = Ttl::Millis(DEFAULT_TTL_MS);

/// The node and the model, side by side. Each acquire has a connection of its own, and the model's
/// call has that number.
struct Pair {
    server: Server,
    name: Name,
    model: Model,
    /// Real tokens, in the order of their grants.
    tokens: Vec<Token>,
    latest_expiry: UnixMs,
    /// Another program, or the clock, has done what the keys' deadlines can't follow.
    was_disturbed: bool,
}

fn answer_of(outcome: Outcome) -> Answer {
    let Reply::Granted(grants) = outcome? else { return Ok(None) };
    let grant = &grants.parts[0];
    Ok(Some(Grant {
        token: grant.token,
        expires_at: grant.expires_at,
        ttl: grant.ttl,
        waited_ms: grants.waited_ms,
        used: grant.used,
        limit: grant.limit,
        slots: grant.slots.as_deref().map(Into::into),
        renewed: grant.renewed,
    }))
}

impl Pair {
    fn new() -> Self {
        // A grace period lasts until a step ends it. In a cluster it trusts no lease without a token, and
        // the model knows nothing of the guard against steps of the clock.
        let mut start = Start { is_cluster: true, unguarded: Some(Guard::Clock), ..usual_start() };
        start.settings.default_ttl_ms = DEFAULT_TTL_MS;
        start.settings.failover_grace_ms = Some(1_000_000_000);
        let (server, mut model) = (Server::with(start), Model::default());
        model.now = server.host.clock.get();
        Self {
            server,
            name: name("s"),
            model,
            tokens: Vec::new(),
            latest_expiry: 0,
            was_disturbed: false,
        }
    }

    fn keys(&self) -> Memory<'_> {
        self.server.host.keys(&self.name)
    }

    /// The lease as the node is asked for it, and the token as the model knows it.
    fn lease(&self, owner: u8, right_token: Option<bool>) -> (LeaseRef, Option<Token>) {
        let (token, number) = match (right_token, self.model.lease(owner).and_then(|it| it.token)) {
            (None, _) => (None, None),
            (Some(true), Some(number)) => (Some(self.tokens[number as usize - 1]), Some(number)),
            _ => (Some(0), Some(0)),
        };
        (LeaseRef { token, ..lease(&self.name, [owner]) }, number)
    }

    #[track_caller]
    fn expect(&mut self, command: Command, expected: Result<Option<i64>, Error>) {
        let expected = expected.map(|number| number.map_or(Reply::Nil, Reply::Integer));
        assert_eq!(self.server.call(&command), expected);
    }

    fn apply_command(&mut self, step: &Step, call: CallId) {
        let (name, model) = (self.name.clone(), &mut self.model);
        match *step {
            Step::Acquire { owner, ref request, blocks, seniority_ms } => {
                if let Err(error) =
                    model.acquire(owner, request.clone(), seniority_ms, (call, blocks))
                {
                    model.answers.push((call, Err(error)));
                }
                let (before, block_ms) = (self.keys().keys.clone(), blocks.then_some(0));
                let acquire =
                    Acquire { block_ms, seniority_ms, ..acquire(&name, [owner], request) };
                if let Some(outcome) = self.server.command(call.0, &Command::Acquire(acquire)) {
                    assert!(
                        outcome.is_ok() || self.keys().keys == before,
                        "an error changed the keys"
                    );
                    self.server.replies.push((call.0, outcome));
                }
            }
            Step::Refresh { owner, ttl, token } => {
                let (lease, number) = self.lease(owner, token);
                let expiry = self.model.refresh(owner, ttl, number, DEFAULT_TTL);
                let shown = expiry.map(|at| if at == FOREVER { -1 } else { at });
                self.expect(refresh(lease, ttl), Ok(shown));
            }
            Step::Release { owner, token } => {
                let (lease, number) = self.lease(owner, token);
                let ended = self.model.release(owner, number);
                self.expect(release(lease), Ok(Some(ended.into())));
            }
            Step::Revoke { owner, token } => {
                let (lease, number) = self.lease(owner, token);
                let was_live = self.model.revoke(owner, number, DEFAULT_TTL);
                self.expect(Command::Revoke(lease), Ok(Some(was_live.into())));
            }
            Step::Resize { owner, permits, token } => {
                let (lease, number) = self.lease(owner, token);
                let held = self.model.resize(owner, permits, number);
                self.expect(resize(lease, permits), held);
            }
            Step::SetLimit { limit, only_if_unset } => {
                let is_done = !only_if_unset || model.set_limit.is_none();
                model.change_limit(if is_done { Some(limit) } else { model.set_limit });
                let command = Command::SetLimit { name, group: None, limit, only_if_unset };
                self.expect(command, Ok(Some(is_done.into())));
            }
            Step::AddToLimit(delta) => {
                let limit = model.add_to_limit(delta);
                self.expect(Command::IncrLimit { name, delta }, limit.map(Some));
            }
            Step::UnsetLimit => {
                let was_set = model.set_limit.is_some();
                model.change_limit(None);
                self.expect(Command::UnsetLimit { name, group: None }, Ok(Some(was_set.into())));
            }
            Step::LimitGroup(group, limit) => {
                let (was_set, group) =
                    (model.limit_group(&group_id(group), limit), Some(group_id(group)));
                let command = match limit {
                    Some(limit) => Command::SetLimit { name, group, limit, only_if_unset: false },
                    None => Command::UnsetLimit { name, group },
                };
                self.expect(command, Ok(Some((was_set || limit.is_some()).into())));
            }
            Step::Settle(back, delta) => {
                let granted =
                    model.calls.iter().enumerate().filter(|(_, call)| call.token.is_some());
                let Some((index, call)) = granted.rev().nth(back) else { return };
                let (token, delta) =
                    (self.tokens[call.token.unwrap() as usize - 1], delta.max(-call.permits));
                let settlement = Settlement {
                    name,
                    token,
                    delta,
                    group: call.group.clone(),
                    window_ms: Some(WINDOW_MS),
                };
                let used = model.settle(index, delta);
                self.expect(Command::Settle(settlement), Ok(Some(used)));
            }
            Step::Pause(group, length_ms) => {
                let group = group.map(group_id);
                let left_ms = model.pause(group.clone(), length_ms);
                self.expect(Command::Pause { name, group, length_ms }, Ok(Some(left_ms)));
            }
            Step::CleanUp => {
                let live = model.leases.len() as i64;
                let lapsed = self.keys().owner_count() - live;
                self.expect(Command::Cleanup(name), Ok(Some(lapsed)));
                assert_eq!(self.keys().owner_count(), live);
            }
            Step::Reset => {
                let ended = model.reset();
                self.expect(Command::Reset(name), Ok(Some(ended)));
            }
            _ => self.apply_happening(step),
        }
    }

    fn apply_happening(&mut self, step: &Step) {
        let (server, model) = (&mut self.server, &mut self.model);
        match *step {
            Step::Wait(ms) => server.host.pass(ms * 1000),
            Step::ShiftWallClock(ms) => {
                self.write_nothing();
                self.server.host.step_wall_clock(ms * 1000);
                self.write_nothing();
                self.was_disturbed = true;
            }
            Step::Leave(index) if index < model.queue.len() => {
                server.disconnect(model.queue.remove(index).call.0);
            }
            Step::Grace(true) => server.event(Event::Promoted { in_transaction: false }),
            Step::Grace(false) => drop(server.call(&Command::EndGrace)),
            Step::LuaAcquire { owner, ttl_ms }
                if server.host.keys(&self.name).expiry(&[owner]).is_none() =>
            {
                let expires_at = model.now.unix_ms() + ttl_ms;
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
                self.meddle(|keys| {
                    keys.put_owner(&[owner], expires_at);
                    let last_expiry = keys.last_expiry();
                    keys.set_deadline(Key::Owners, last_expiry);
                });
            }
            Step::Zrem(owner) => {
                model.leases.retain(|lease| lease.owner != owner);
                self.meddle(|keys| keys.remove_owner(&[owner]));
            }
            Step::DeleteOwners => {
                model.leases.clear();
                self.meddle(|keys| keys.delete(Key::Owners));
            }
            Step::DeleteFencing => self.keys().delete(Key::Fencing),
            _ => {}
        }
        self.model.now = self.server.host.clock.get();
        self.model.pause = self.server.info().pause;
        self.model.serve();
    }

    fn meddle(&mut self, change: impl FnOnce(&mut Memory)) {
        self.server.meddle(&self.name, change);
        let used = self.server.status(&self.name).used;
        assert_eq!(used, self.model.used(), "a read must be right before any repair");
        self.model.serve();
        self.server.event(Event::KeyChanged(&self.name));
        self.server.settle();
        assert_eq!(
            self.server.blocked.len(),
            self.model.queue.len(),
            "the event must wake the queue"
        );
        // Among many holders, an addition and a removal with no command between them may cancel out.
        self.write_nothing();
        self.was_disturbed = true;
    }

    fn write_nothing(&mut self) {
        self.expect(release(lease(&self.name, "nobody")), Ok(Some(0)));
    }

    fn compare_answers(&mut self) {
        let replies = self.server.replies.drain(..);
        let mut answers: Vec<_> =
            replies.map(|(call, outcome)| (CallId(call), answer_of(outcome))).collect();
        let mut grants: Vec<_> =
            answers.iter_mut().filter_map(|(_, it)| it.as_mut().ok()?.as_mut()).collect();
        grants.sort_by_key(|grant| grant.token);
        for grant in grants {
            assert!(self.tokens.last() < Some(&grant.token), "tokens must rise");
            assert!(grant.renewed || Some(grant.used) <= grant.limit, "the limit must hold");
            self.tokens.push(grant.token);
            grant.token = self.tokens.len() as Token;
        }
        for answers in [&mut answers, &mut self.model.answers] {
            answers.sort_by_key(|&(call, _)| call);
        }
        assert_eq!(answers, std::mem::take(&mut self.model.answers));
    }

    fn compare_state(&mut self) {
        let (server, model, name) = (&mut self.server, &self.model, &self.name);
        let status = server.status(name);
        let order: Vec<_> =
            status.queue.iter().flatten().map(|it| it.connection.unwrap()).collect();
        assert_eq!(order.len(), model.queue.len());
        assert!(model.next().is_none_or(|next| next.call.0 == order[0]));
        let has_groups = model.queue.iter().any(|waiter| waiter.request.group.is_some());
        for (index, waiter) in model.queue.iter().enumerate() {
            let own =
                server.query(StatusQuery { owner: Some([waiter.owner].into()), ..brief(name) });
            let position = own.owner.unwrap().position.unwrap() as usize;
            assert!(order[position - 1] == waiter.call.0 && (has_groups || position == index + 1));
        }
        for id in [0, 1, 2].map(group_id) {
            let used = model.used_by(&Some(id.clone()));
            assert_eq!(server.group(name, &id).used, used);
            let keys = &server.host.keys(name).keys;
            let is_purged = [keys.details.len(), keys.owners.len()] == [model.leases.len(); 2];
            let is_idle =
                model.held_by(&Some(id.clone())) == 0 && !model.group_limits.contains_key(&id);
            assert!(
                !(is_purged && is_idle && keys.groups.contains_key(&*id)),
                "a group left litter"
            );
        }

        assert_eq!((status.used, status.holders), (model.used(), model.leases.len() as i64));
        assert_eq!(status.limit_is_set, model.set_limit.is_some());
        let has_own_lease = model.leases.iter().any(|lease| lease.token.is_some());
        if has_own_lease
            || model.leases.is_empty() && model.calls.iter().all(|it| it.token.is_some())
        {
            assert_eq!(
                status.limit,
                model.set_limit.or(model.latest_limit.filter(|_| status.used > 0))
            );
        }
        for expected in &model.leases {
            let (_, lease) =
                status.leases.iter().flatten().find(|it| *it.0 == [expected.owner]).unwrap();
            let details = &lease.details;
            assert_eq!(
                details.token,
                expected.token.map(|number| self.tokens[number as usize - 1])
            );
            assert_eq!(
                (
                    lease.expires_at,
                    details.permits,
                    details.slots(),
                    &details.group,
                    details.is_revoked
                ),
                (
                    expected.expires_at,
                    expected.permits,
                    &expected.slots[..],
                    &expected.group,
                    expected.is_revoked
                )
            );
            self.latest_expiry = self.latest_expiry.max(lease.expires_at);
        }
    }

    fn check_deadlines(&self) {
        let keys = self.keys();
        if let Some(token) = keys.keys.token {
            let deadline = keys.deadline(Key::Fencing);
            assert!(deadline.unwrap() * 1000 > token, "the fencing key must outlast its token");
            assert!(deadline >= keys.deadline(Key::Hash), "the fencing key must outlast the hash");
        }
        let last_live = self.model.leases.iter().map(|lease| lease.expires_at).max().unwrap_or(0);
        let pauses = self.model.paused_until.values().copied();
        let windows_end =
            self.model.calls.iter().map(|call| call.at + WINDOW_MS).chain(pauses).max();
        let latest = (self.latest_expiry.max(windows_end.unwrap_or(0)) + 10_000)
            .min((last_live + 10_000).max(self.model.now.unix_ms() + 120_000));
        let may_last = self.was_disturbed
            || last_live == FOREVER
            || self.model.set_limit.is_some()
            || !self.model.group_limits.is_empty();
        for key in Key::ALL.into_iter().filter(|&key| keys.exists(key) && !may_last) {
            assert!(keys.deadline(key).is_some_and(|at| at <= latest), "{key:?} would be litter");
        }
    }
}

fn run(steps: &[Step]) {
    let mut pair = Pair::new();
    for (index, step) in steps.iter().enumerate() {
        pair.apply_command(step, CallId(index as u64));
        pair.server.settle();
        pair.compare_answers();
        pair.compare_state();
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

    #[test]
    fn a_window_agrees_with_the_model(steps in proptest::collection::vec(step_with_windows(7, 5, 0.0), 1..80)) {
        run(&steps);
    }

    #[test]
    fn groups_share_a_window_as_in_the_model(steps in proptest::collection::vec(step_with_windows(12, 8, 0.8), 1..80)) {
        run(&steps);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    /// Past the size at which the details are always compared with the owners.
    #[test]
    fn many_owners_agree_with_the_model(steps in proptest::collection::vec(step(90, 50, 0.3), 200..400)) {
        run(&steps);
    }
}
