//! May this server grant, and vouch for a lease? Observations go in, and [`Action`]s come out.
//!
//! Three rules keep a permit from having two holders through any single fault:
//! 1. A server that may have forgotten leases grants nothing for a grace period (`grace`).
//! 2. A primary stops within a few seconds of its last proof that it still is one (`mandate`), and the
//!    grace period is that much longer than an ordinary lease.
//! 3. A longer lease is answered only once it can't be forgotten ([`Authority::confirmed_us`]).
//!
//! A grace period of 0 turns all three off.

mod clock;
mod cluster;
mod grace;
mod hearing;
mod mandate;
mod replicas;
mod sentinels;
mod start;
mod succession;
mod weights;

use clock::ClockWatch;
pub use cluster::{Layout, Message, NodeId, Owner, Position};
use grace::Grace;
use mandate::Mandate;
pub use replicas::Replica;
pub use sentinels::{Choice, Hello};
pub use start::LastRun;
pub use succession::Bulletin;
use succession::Succession;
use weights::WeightedNames;

use crate::ledger::LEAST_SLACK_MS;
use crate::{Name, Now, Pause, Reason, Terms, Token, Ttl};

/// How much longer than an ordinary lease the grace period is: the mandate, and a second to spare.
pub const MARGIN_MS: i64 = 5_000;
/// A doubt has no known end. This is when it is worth trying again.
const DOUBT_MS: i64 = 1_000;
/// How long refreshes wait for a doubt to clear. After that they fail at once.
const YOUNG_DOUBT_US: i64 = 3_000_000;
/// How late the server's housekeeping must be to count as a stall.
const STALL_US: i64 = 500_000;
/// How often a grace period is announced on the cluster's bus, which may lose messages.
const ANNOUNCE_EVERY_US: i64 = 250_000;
/// The end of a grace period is worked out anew each time, to the millisecond.
const SAME_END_US: i64 = 5_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Have the replicas acknowledge at once.
    AskReplicas,
    /// Send the replicas a [`Bulletin`] with this time.
    TellReplicas { left_ms: u32 },
    /// On the cluster's bus; without a node, to all.
    Send(Option<NodeId>, Message),
}

/// The Sentinels that may replace this server while it is down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watchers {
    pub choice: Choice,
    pub count: usize,
}

#[derive(Debug, Default)]
pub struct Authority {
    grace_ms: i64,
    is_primary: bool,
    is_cluster: bool,
    grace: Grace,
    mandate: Mandate,
    succession: Succession,
    clock: ClockWatch,
    weighted: WeightedNames,
    /// Tokens from here on were issued in this term, which has seen those semaphores' weights.
    first_token: Token,
    doubt_since_us: Option<i64>,
    /// When the server last ran, and the longest that it sleeps.
    awake_at_us: i64,
    tick_us: i64,
    /// The end of the grace period that the other servers were last told of, and when that was.
    told: Option<(Option<i64>, i64)>,
    actions: Vec<Action>,
}

/// Questions.
impl Authority {
    /// The terms for an operation on this semaphore.
    #[inline(always)]
    pub fn terms(&mut self, name: &Name, default_ttl: Ttl, now: Now) -> Terms {
        let mut pause = self.doubt(now);
        let mut plain_from = None;
        if !self.grace.is_idle() {
            pause = self.grace.for_semaphore(name, self.grace_ms, now).or(pause);
            // In a cluster, leases also arrive with a slot.
            plain_from =
                (!self.is_cluster && !self.weighted.may_contain(name)).then_some(self.first_token);
        }
        Terms { now, pause, default_ttl, ordinary_ms: self.ordinary_ms(), plain_from }
    }

    /// The longest lease that a grace period is sure to outlast.
    pub fn ordinary_ms(&self) -> i64 {
        match self.grace_ms {
            0 => i64::MAX,
            grace_ms if self.mandate.has_witnesses() => grace_ms - MARGIN_MS,
            grace_ms => grace_ms,
        }
    }

    /// Set while this server may have been replaced as primary, and so can vouch for no lease.
    pub fn doubt(&mut self, now: Now) -> Option<Pause> {
        if !self.mandate.has_run_out(now) || self.grace_ms == 0 {
            self.doubt_since_us = None;
            return None;
        }
        self.doubt_since_us.get_or_insert(now.steady_us);
        Pause::of(DOUBT_MS, Reason::Doubt)
    }

    /// Whether the doubt began so lately that proof may well be on its way, as after a slow command.
    pub fn doubt_is_young(&self, now: Now) -> bool {
        self.doubt_since_us.is_some_and(|since_us| now.steady_us - since_us < YOUNG_DOUBT_US)
    }

    /// The longest grace period that any semaphore is in.
    pub fn longest_grace(&self, now: Now) -> Option<Pause> {
        self.grace.longest(self.grace_ms, now)
    }

    /// The same, or else a doubt.
    pub fn longest_pause(&mut self, now: Now) -> Option<Pause> {
        self.longest_grace(now).or(self.doubt(now))
    }

    /// What was written before this time is on every replica that could be promoted.
    pub fn confirmed_us(&mut self, now: Now) -> i64 {
        match self.doubt(now) {
            Some(_) => i64::MIN,
            None if self.grace_ms == 0 => i64::MAX,
            None => self.mandate.confirmed_us(now),
        }
    }

    pub fn has_replicas(&self) -> bool {
        !self.mandate.replicas.is_empty()
    }

    pub fn layout(&self) -> &Layout {
        &self.mandate.peers.layout
    }

    /// Whether slots that come to this node may bring a grace period, so that its layout must be fresh.
    pub fn awaits_slots(&self) -> bool {
        self.grace.awaits_slots()
    }

    /// What a restart must be told of.
    pub fn watchers(&self) -> Option<Watchers> {
        let sentinels = &self.mandate.sentinels;
        let choice = sentinels.trusted.clone().filter(|_| self.is_primary)?;
        Some(Watchers { choice, count: sentinels.count() })
    }

    /// The same moment, with the lag that leases are owed.
    pub fn with_lag(&self, now: Now) -> Now {
        Now { lag_ms: self.clock.lag_ms(), ..now }
    }

    pub fn clock_has_stepped(&self, now: Now) -> bool {
        self.clock.has_stepped(now)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}

/// What happens to this server.
impl Authority {
    pub fn new(grace_ms: i64, is_primary: bool, is_cluster: bool, now: Now) -> Self {
        let mut authority =
            Self { grace_ms, is_primary, is_cluster, first_token: now.unix_us, ..Self::default() };
        authority.clock.take_step(now);
        authority
    }

    pub fn set_grace_ms(&mut self, grace_ms: i64) {
        self.grace_ms = grace_ms;
    }

    /// The server has come up as a primary. Its grace period, if it needs one, runs from `since_us`.
    pub fn started(
        &mut self,
        reason: Option<Reason>,
        since_us: i64,
        watchers: Option<Watchers>,
        now: Now,
    ) {
        self.grace.end_for_server();
        if let Some(reason) = reason {
            self.grace.begin(reason, since_us);
        }
        if let Some(Watchers { choice, count }) = watchers {
            self.mandate.sentinels.expect(choice, count, now);
            self.mandate.suspect(now);
        }
    }

    /// `inherited` is how much of its old primary's stream it has.
    pub fn promoted(&mut self, inherited: Position, now: Now) {
        self.change_role(true, now);
        self.grace.begin(Reason::Promotion, now.steady_us);
        self.succession.promoted(inherited);
        self.accept_proof(now);
    }

    /// `at` is the end of its own stream.
    pub fn demoted(&mut self, at: Position, now: Now) {
        if self.is_primary && self.is_cluster {
            let left_ms = self.left_ms(now);
            self.actions.push(Action::Send(None, Message::StoodDown { at, left_ms }));
        }
        self.change_role(false, now);
        (self.grace, self.succession) = Default::default();
    }

    fn change_role(&mut self, is_primary: bool, now: Now) {
        (self.is_primary, self.first_token, self.told) = (is_primary, now.unix_us, None);
        self.mandate.change_role(is_primary, now);
    }

    fn accept_proof(&mut self, now: Now) {
        let Some(ends_at_us) = self.succession.take_proof() else { return };
        self.mandate.expect_second_failover(now);
        if self.grace.reason() == Some(Reason::Promotion) {
            self.grace.end_for_server();
            if ends_at_us > now.steady_us {
                self.grace.begin(Reason::Handover, ends_at_us - self.grace_ms * 1000);
            }
        }
    }

    /// `SEM.ENDGRACE`. Says whether there was anything to end.
    pub fn end_grace(&mut self, now: Now) -> bool {
        let was_paused = self.longest_pause(now).is_some();
        if self.doubt(now).is_some() {
            self.mandate.settle(now);
        }
        self.grace = Grace::default();
        was_paused
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        self.grace.begin_for(name, now);
    }

    pub fn saw_weights_or_slots(&mut self, name: &Name) {
        self.weighted.add(name);
    }

    pub fn set_tick_us(&mut self, tick_us: i64) {
        self.tick_us = tick_us;
    }

    /// The server is running. This comes before all else, and says whether it was stalled until now.
    pub fn wake(&mut self, now: Now) -> bool {
        let slept_us = now.steady_us - std::mem::replace(&mut self.awake_at_us, now.steady_us);
        let was_stalled = slept_us > self.tick_us + STALL_US;
        if was_stalled {
            self.mandate.discard_proof(now);
        }
        was_stalled
    }

    /// Takes note of a step of the wall clock, and gives its size. After a small one the keys are still
    /// there, so their leases can simply last that much longer.
    pub fn follow_clock(&mut self, now: Now) -> Option<i64> {
        let step_ms = self.clock.take_step(now)?;
        if self.grace_ms == 0 {
            self.clock.forget_lag();
        } else if self.clock.lag_ms() > LEAST_SLACK_MS {
            self.clock.forget_lag();
            if self.is_primary {
                self.grace.begin(Reason::ClockStep, now.steady_us);
                // The machine may have been suspended, which the steady clock doesn't count.
                self.mandate.discard_proof(now);
            }
        }
        Some(step_ms)
    }

    /// Housekeeping, at least every second and after anything that may start or end a grace period.
    pub fn tick(&mut self, now: Now) {
        self.grace.forget_ended(self.grace_ms, now);
        self.clock.tick(self.grace_ms, now);
        self.mandate.weigh(now);
        if !self.is_primary {
            return;
        }
        self.announce(now);
        if self.grace_ms == 0 {
            return;
        }
        if self.mandate.must_ask_replicas(now) {
            self.actions.push(Action::AskReplicas);
        }
        let replicas = &self.mandate.replicas;
        let is_urgent = replicas.any_owes() || self.mandate.has_run_out(now);
        for node in self.mandate.peers.take_due(is_urgent, replicas.any_is_excused(), now) {
            self.actions
                .push(Action::Send(Some(node), Message::Question { asked_us: now.steady_us }));
        }
    }

    /// Tells of the grace period whoever may have to serve the rest of it.
    fn announce(&mut self, now: Now) {
        let left_ms = self.left_ms(now);
        let end_us = (left_ms > 0).then_some(now.steady_us + i64::from(left_ms) * 1000);
        let is_known = self.told.is_some_and(|(told_end_us, told_at_us)| {
            let told_end_us = told_end_us.unwrap_or(0).max(now.steady_us);
            let must_repeat =
                self.is_cluster && left_ms > 0 && now.steady_us - told_at_us >= ANNOUNCE_EVERY_US;
            (end_us.unwrap_or(now.steady_us) - told_end_us).abs() <= SAME_END_US && !must_repeat
        });
        if is_known {
            return;
        }
        let is_first = self.told.replace((end_us, now.steady_us)).is_none();
        if !self.is_cluster {
            self.actions.extend(self.has_replicas().then_some(Action::TellReplicas { left_ms }));
        } else if left_ms > 0 || !is_first {
            let slots = self.layout().own_slots().to_vec();
            self.actions.push(Action::Send(None, Message::Grace { left_ms, slots }));
        }
    }

    fn left_ms(&self, now: Now) -> u32 {
        self.longest_grace(now).map_or(0, |pause| pause.left_ms.try_into().unwrap_or(u32::MAX))
    }
}
