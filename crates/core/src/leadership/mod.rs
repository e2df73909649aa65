//! May this server grant, and vouch for a lease? Observations go in, and [`Outgoing`]s come out.
//!
//! Three rules keep a permit from having two holders through any single fault:
//! 1. A server that may have forgotten leases grants nothing for a grace period (`grace`).
//! 2. A primary stops within a few seconds of its last proof that it still is one (`primary_lease`), and the
//!    grace period is that much longer than an ordinary lease.
//! 3. A longer lease is answered only once it can't be forgotten ([`Leadership::confirmed_us`]).
//!
//! A grace period of 0 turns all three off.

mod clock;
mod cluster;
mod grace;
mod handover;
mod primary_lease;
mod replicas;
mod sentinels;
mod weights;

use clock::ClockWatch;
pub use cluster::{Layout, Message, NodeId, Position, SlotOwner};
use grace::Grace;
pub use handover::GraceNotice;
use handover::Handover;
use primary_lease::PrimaryLease;
pub use replicas::Replica;
pub use sentinels::{Hello, SentinelConfig};
use weights::WeightedNames;

use crate::ledger::LEAST_SLACK_MS;
use crate::{Name, Now, Pause, Reason, Token};

/// How much longer than an ordinary lease the grace period is: the primary lease, and a second to spare.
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
pub enum Outgoing {
    /// Have the replicas acknowledge at once.
    AskReplicas,
    /// Send the replicas a [`GraceNotice`] with this time.
    TellReplicas { left_ms: u32 },
    /// On the cluster's bus; without a node, to all.
    Send(Option<NodeId>, Message),
}

/// The Sentinels that may replace this server while it is down.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownSentinels {
    pub config: SentinelConfig,
    pub count: usize,
}

#[derive(Debug, Default)]
pub struct Leadership {
    grace_ms: i64,
    is_primary: bool,
    is_cluster: bool,
    grace: Grace,
    lease: PrimaryLease,
    handover: Handover,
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
    outgoing: Vec<Outgoing>,
}

/// Questions.
impl Leadership {
    /// Why this semaphore may not be granted now, if it may not.
    #[inline(always)]
    pub fn pause(&mut self, name: &Name, now: Now) -> Option<Pause> {
        let doubt = self.doubt(now);
        if self.grace.is_idle() {
            return doubt;
        }
        self.grace.for_semaphore(name, self.grace_ms, now).or(doubt)
    }

    /// During a grace period: the token from which on this semaphore is known to have had neither weights
    /// nor slots. In a cluster that is never known, since leases also arrive with a slot.
    pub fn plain_from(&self, name: &Name) -> Option<Token> {
        (!self.grace.is_idle() && !self.is_cluster && !self.weighted.may_contain(name))
            .then_some(self.first_token)
    }

    /// The longest lease that a grace period is sure to outlast.
    pub fn ordinary_ms(&self) -> i64 {
        match self.grace_ms {
            0 => i64::MAX,
            grace_ms if self.lease.has_voters() => grace_ms - MARGIN_MS,
            grace_ms => grace_ms,
        }
    }

    /// Set while this server may have been replaced as primary, and so can vouch for no lease.
    pub fn doubt(&mut self, now: Now) -> Option<Pause> {
        if !self.lease.has_expired(now) || self.grace_ms == 0 {
            self.doubt_since_us = None;
            return None;
        }
        self.doubt_since_us.get_or_insert(now.steady_us);
        Pause::of(DOUBT_MS, Reason::RoleInDoubt)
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
            None => self.lease.confirmed_us(now),
        }
    }

    pub fn has_replicas(&self) -> bool {
        !self.lease.replicas.is_empty()
    }

    pub fn layout(&self) -> &Layout {
        &self.lease.peers.layout
    }

    /// Whether slots that come to this node may bring a grace period, so that its layout must be fresh.
    pub fn awaits_slots(&self) -> bool {
        self.grace.awaits_slots()
    }

    /// What a restart must be told of.
    pub fn known_sentinels(&self) -> Option<KnownSentinels> {
        let sentinels = &self.lease.sentinels;
        let config = sentinels.trusted.clone().filter(|_| self.is_primary)?;
        Some(KnownSentinels { config, count: sentinels.count() })
    }

    /// The same moment, with the lag that leases are owed.
    pub fn with_lag(&self, now: Now) -> Now {
        Now { lag_ms: self.clock.lag_ms(), ..now }
    }

    pub fn clock_has_stepped(&self, now: Now) -> bool {
        self.clock.has_stepped(now)
    }

    pub fn take_outgoing(&mut self) -> Vec<Outgoing> {
        std::mem::take(&mut self.outgoing)
    }
}

/// What happens to this server.
impl Leadership {
    pub fn new(grace_ms: i64, is_primary: bool, is_cluster: bool, now: Now) -> Self {
        let mut leadership =
            Self { grace_ms, is_primary, is_cluster, first_token: now.unix_us, ..Self::default() };
        leadership.clock.take_step(now);
        leadership
    }

    pub fn set_grace_ms(&mut self, grace_ms: i64) {
        self.grace_ms = grace_ms;
    }

    /// The server has come up as a primary. Its grace period, if it needs one, runs from `since_us`.
    pub fn started(
        &mut self,
        reason: Option<Reason>,
        since_us: i64,
        known_sentinels: Option<KnownSentinels>,
        now: Now,
    ) {
        self.grace.end_for_server();
        if let Some(reason) = reason {
            self.grace.begin(reason, since_us);
        }
        if let Some(KnownSentinels { config, count }) = known_sentinels {
            self.lease.sentinels.expect(config, count, now);
            self.lease.suspect(now);
        }
    }

    /// `inherited` is how much of its old primary's stream it has.
    pub fn promoted(&mut self, inherited: Position, now: Now) {
        self.change_role(true, now);
        self.grace.begin(Reason::Promotion, now.steady_us);
        self.handover.promoted(inherited);
        self.accept_proof(now);
    }

    /// `at` is the end of its own stream.
    pub fn demoted(&mut self, at: Position, now: Now) {
        if self.is_primary && self.is_cluster {
            let left_ms = self.left_ms(now);
            self.outgoing.push(Outgoing::Send(None, Message::StoodDown { at, left_ms }));
        }
        self.change_role(false, now);
        (self.grace, self.handover) = Default::default();
    }

    fn change_role(&mut self, is_primary: bool, now: Now) {
        (self.is_primary, self.first_token, self.told) = (is_primary, now.unix_us, None);
        self.lease.change_role(is_primary, now);
    }

    fn accept_proof(&mut self, now: Now) {
        let Some(ends_at_us) = self.handover.take_proof() else { return };
        self.lease.expect_second_failover(now);
        if self.grace.reason() == Some(Reason::Promotion) {
            self.grace.end_for_server();
            if ends_at_us > now.steady_us {
                self.grace.begin(Reason::PlannedSwitch, ends_at_us - self.grace_ms * 1000);
            }
        }
    }

    /// `SEM.ENDGRACE`. Says whether there was anything to end.
    pub fn end_grace(&mut self, now: Now) -> bool {
        let was_paused = self.longest_pause(now).is_some();
        if self.doubt(now).is_some() {
            self.lease.settle(now);
        }
        self.grace = Grace::default();
        was_paused
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        self.grace.begin_for(name, self.grace_ms, now);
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
            self.lease.discard_proof(now);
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
                self.lease.discard_proof(now);
            }
        }
        Some(step_ms)
    }

    /// Housekeeping, at least every second and after anything that may start or end a grace period.
    pub fn tick(&mut self, now: Now) {
        self.grace.forget_ended(self.grace_ms, now);
        self.clock.tick(self.grace_ms, now);
        self.lease.recompute(now);
        if !self.is_primary {
            return;
        }
        self.announce(now);
        if self.grace_ms == 0 {
            return;
        }
        if self.lease.must_ask_replicas(now) {
            self.outgoing.push(Outgoing::AskReplicas);
        }
        let replicas = &self.lease.replicas;
        let is_urgent = replicas.any_is_unacknowledged() || self.lease.has_expired(now);
        for node in self.lease.peers.take_due(is_urgent, replicas.any_is_out_of_sync(), now) {
            self.outgoing
                .push(Outgoing::Send(Some(node), Message::Question { asked_us: now.steady_us }));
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
            self.outgoing.extend(self.has_replicas().then_some(Outgoing::TellReplicas { left_ms }));
        } else if left_ms > 0 || !is_first {
            let slots = self.layout().own_slots().to_vec();
            self.outgoing.push(Outgoing::Send(None, Message::Grace { left_ms, slots }));
        }
    }

    fn left_ms(&self, now: Now) -> u32 {
        self.longest_grace(now).map_or(0, |pause| pause.left_ms.try_into().unwrap_or(u32::MAX))
    }
}

/// What it hears of other servers.
impl Leadership {
    /// The replicas that are online, and how far this server's own stream has come.
    pub fn on_replicas(&mut self, own_offset: i64, online: &[Replica], now: Now) {
        if self.is_primary {
            self.lease.replicas.look(own_offset, online, now);
            self.lease.recompute(now);
        }
    }

    /// A replica has connected, or a notice could not be sent.
    pub fn must_tell_replicas(&mut self) {
        self.told.take_if(|_| !self.is_cluster);
    }

    /// Answers wait for writes that have taken the stream as far as `own_offset`.
    pub fn must_confirm(&mut self, own_offset: i64, now: Now) {
        self.lease.replicas.mark_write(own_offset, now);
        self.lease.replicas.ask(now);
        self.outgoing.push(Outgoing::AskReplicas);
    }

    pub fn on_hello(&mut self, hello: Hello, now: Now) {
        if !self.is_cluster {
            self.lease.on_hello(hello, self.is_primary, now);
            self.lease.recompute(now);
        }
    }

    pub fn on_sentinel_connected(&mut self) {
        self.lease.sentinels.discard_backing();
    }

    /// `REPLICAOF NO ONE`, which Sentinel sends to its choice even if that is the primary already.
    pub fn on_replicaof_no_one(&mut self, now: Now) {
        self.lease.sentinels.chosen_at_us = Some(now.steady_us);
    }

    pub fn on_grace_notice(&mut self, notice: GraceNotice, now: Now) {
        self.handover.on_grace_notice(notice, now);
    }

    /// `PSYNC ... FAILOVER`, with which a primary that has stopped at this point has us promoted.
    pub fn on_failover_request(&mut self, at: Position) {
        self.handover.on_failover_request(at);
    }

    /// Says whether this node has gained slots.
    pub fn on_layout(&mut self, layout: Layout) -> bool {
        let before = self.layout().0.iter().find(|owner| owner.is_me);
        let is_new = |slot| !before.is_some_and(|before| before.owns(slot));
        let has_gained = layout.own_slots() != self.layout().own_slots()
            && layout.own_slots().iter().cloned().flatten().any(is_new);
        if has_gained {
            self.told = self.told.map(|(end_us, _)| (end_us, i64::MIN / 4));
        }
        self.grace.follow_own_slots(layout.own_slots());
        self.lease.peers.see(layout);
        has_gained
    }

    pub fn receive(&mut self, sender: &str, message: Message, now: Now) {
        match message {
            Message::Question { asked_us } => {
                let agrees = self.layout().owner(sender).is_some_and(|owner| !owner.is_failing);
                self.outgoing.push(Outgoing::Send(
                    Some(sender.into()),
                    Message::Answer { asked_us, agrees },
                ));
            }
            Message::Answer { asked_us, agrees } => {
                self.lease
                    .peers
                    .hear(sender, Some(asked_us).filter(|&at_us| agrees && at_us <= now.steady_us));
                self.lease.recompute(now);
            }
            Message::Grace { left_ms, slots } => {
                // A replaced primary that restarts still takes the slots for its own, for a moment.
                if let Some(owner) = self.lease.peers.layout.owner(sender) {
                    let owned = slots.into_iter().flatten().filter(|&slot| owner.owns(slot));
                    self.grace.announce(owned, left_ms.into(), now);
                }
            }
            Message::StoodDown { at, left_ms } => {
                self.handover.on_stood_down(at, left_ms, now);
                self.accept_proof(now);
            }
        }
    }
}
