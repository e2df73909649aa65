//! May this server grant, and vouch for a lease? Observations go in, and [`Outgoing`]s come out.
//!
//! The invariant: **a lease that any server has answered is known to the server that grants next, or has
//! ended before that one grants.** Four rules keep it through any single fault; docs/internals/safety.md argues why.
//! 1. A server that may have missed a term, or lost leases, grants nothing for a grace period (`grace`).
//! 2. A primary stops soon after the last moment for which it can prove that it had no successor
//!    (`primary_lease`). The grace period is that much longer than an ordinary lease.
//! 3. A longer lease is answered only once it can't be forgotten ([`Leadership::confirmed_us`]).
//! 4. A successor that provably has all that its predecessor wrote needs no grace period (`handover`). Nor
//!    does one that has all that its predecessor answered, since that confirmed every lease (`confirm_all`).
//!
//! A grace period of 0 turns them all off, unless every lease is confirmed.

mod clock;
mod cluster;
mod confirm_all;
mod grace;
mod handover;
mod hearing;
mod primary_lease;
mod replicas;
mod sentinels;
mod standby;
mod term;
mod timing;
mod voter;
mod weights;

use clock::ClockWatch;
pub use cluster::{Layout, Message, NodeId, Position, SlotOwner};
use confirm_all::ConfirmAll;
use grace::Grace;
use handover::Handover;
pub use handover::PrimaryNotice;
use primary_lease::PrimaryLease;
pub use primary_lease::{Awaited, LeaseReport};
pub use replicas::{AddressDigest, Replica};
pub use sentinels::{Hello, KnownSentinels, SentinelConfig, SentinelConnections};
use serde::{Deserialize, Serialize};
pub use standby::Link;
use standby::Standby;
pub use timing::MARGIN_MS;
use timing::{JITTER_US, NEWS_US};
use weights::WeightedNames;

use crate::ledger::LEAST_SLACK_MS;
use crate::{HOLD_US, Name, Now, Pause, Reason, Term, Token, UnixMs};

/// A doubt has no known end. This is when it is worth trying again.
const DOUBT_MS: i64 = 1_000;
/// How late the server's housekeeping must be to count as a stall.
const STALL_US: i64 = 500_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// Have the replicas acknowledge at once.
    AskReplicas,
    /// Send the replicas a [`Leadership::notice`].
    TellReplicas,
    /// On the cluster's bus; without a node, to all.
    Send(Option<NodeId>, Message),
}

/// What a restart must know of the servers that may replace this one while it is down. The journal
/// stores it, so the order of its fields is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownServers {
    pub sentinels: KnownSentinels,
    pub replicas: usize,
    /// The replicas that a clean stop has allowed to take over without a grace period, and until when.
    pub successors: Option<(Vec<Box<str>>, UnixMs)>,
}

/// What this server knows of its own promotion, until it has heard the Sentinels' news of it.
#[derive(Debug)]
struct Promotion {
    /// It came by `FAILOVER`, which Sentinel answers with a failover of its own.
    is_by_failover: bool,
    /// A server whose lease has held ever since can have missed no other term.
    lease_has_held: bool,
}

/// The primary that this server has replaced, for as long as that one may still be getting proof. That lasts
/// beyond a moment only if the promotion was forced, and a partition keeps the news from the voters.
#[derive(Clone, Copy, Debug)]
struct Predecessor {
    replaced_at_us: i64,
    grace_ms: i64,
}

/// What the other servers were last told.
#[derive(Debug)]
struct Told {
    at_us: i64,
    left_ms: i64,
    grace_ms: i64,
    replicas: usize,
    standbys: Vec<AddressDigest>,
}

#[derive(Debug, Default)]
pub struct Leadership {
    grace_ms: i64,
    is_primary: bool,
    is_cluster: bool,
    grace: Grace,
    lease: PrimaryLease,
    handover: Handover,
    confirm_all: ConfirmAll,
    standby: Standby,
    promotion: Option<Promotion>,
    predecessor: Option<Predecessor>,
    /// Whether it had proof when it last took writes. A stop may take longer than a proof lasts.
    served_with_proof: bool,
    clock: ClockWatch,
    weighted: WeightedNames,
    /// Tokens from here on were issued in this term, which has seen those semaphores' weights.
    first_token: Token,
    term: Term,
    doubt_since_us: Option<i64>,
    /// When the server last ran, and the longest that it sleeps.
    awake_at_us: i64,
    tick_us: i64,
    /// When the successors' proof expires, on the wall clock, which a restart can read.
    successors_until: UnixMs,
    has_looked_for_voters: bool,
    told: Option<Told>,
    outgoing: Vec<Outgoing>,
}

/// Questions.
impl Leadership {
    /// Why this semaphore may not be granted now, if it may not.
    #[inline(always)]
    pub fn pause(&mut self, name: &Name, now: Now) -> Option<Pause> {
        let doubt = self.doubt(now);
        if self.grace.is_idle() || self.grace_ms == 0 {
            return doubt;
        }
        self.grace.for_semaphore(name, now).or(doubt)
    }

    /// During a grace period: the token from which on this semaphore is known to have had neither weights
    /// nor slots. In a cluster that is never known, since leases also arrive with a slot.
    pub fn plain_from(&self, name: &Name) -> Option<Token> {
        (!self.grace.is_idle() && !self.is_cluster && !self.weighted.may_contain(name))
            .then_some(self.first_token)
    }

    fn is_turned_off(&self) -> bool {
        self.grace_ms == 0 && !self.confirms_all()
    }

    /// The longest lease that needs no confirmation, since a grace period is sure to outlast it.
    pub fn ordinary_ms(&self) -> i64 {
        match self.grace_ms {
            _ if self.confirms_all() => 0,
            0 => i64::MAX,
            grace_ms if self.is_cluster || self.has_sentinels() => grace_ms - MARGIN_MS,
            grace_ms => grace_ms,
        }
    }

    /// Set while the primary's lease has run out: this server may have been replaced, and so can vouch
    /// for no lease.
    pub fn doubt(&mut self, now: Now) -> Option<Pause> {
        if !self.lease.has_expired(now.steady_us) || self.is_turned_off() {
            self.doubt_since_us = None;
            return None;
        }
        self.doubt_since_us.get_or_insert(now.steady_us);
        Pause::of(DOUBT_MS, Reason::RoleInDoubt)
    }

    /// Whether a doubt keeps it from extending the leases that it knows. The wait after a stall doesn't, as
    /// long as the voters' proof holds, and a dead replica would otherwise cost every holder its lease.
    pub fn doubts_refreshes(&mut self, now: Now) -> bool {
        let has_proof = self.has_voters() && self.lease.awaited == Awaited::ReplicasAfterStall;
        self.doubt(now).is_some() && !has_proof
    }

    /// Whether the doubt began so lately that proof may well be on its way, as after a slow command.
    pub fn doubt_is_young(&self, now: Now) -> bool {
        self.doubt_since_us.is_some_and(|since_us| now.steady_us - since_us < HOLD_US)
    }

    /// The longest grace period that any semaphore is in.
    pub fn longest_grace(&self, now: Now) -> Option<Pause> {
        self.grace.longest(now).filter(|_| self.grace_ms > 0)
    }

    /// The same, or else a doubt.
    pub fn longest_pause(&mut self, now: Now) -> Option<Pause> {
        self.longest_grace(now).or(self.doubt(now))
    }

    /// What was written before this time is on every replica in sync.
    pub fn confirmed_us(&mut self, now: Now) -> i64 {
        if self.doubt(now).is_some() {
            return i64::MIN;
        } else if self.is_turned_off() {
            return i64::MAX;
        }
        // The failover that Sentinel still has to make may choose a replica of the old primary's, which
        // this server can't see. So a write waits for as long as the news of that would take.
        let awaits_sentinel = self.lease.sentinels.name_another_address()
            && self.promotion.as_ref().is_some_and(|promotion| promotion.is_by_failover);
        let settled_us = if awaits_sentinel { now.steady_us - NEWS_US } else { i64::MAX };
        self.lease.replicas.have_until_us().min(settled_us)
    }

    pub fn has_replicas(&self) -> bool {
        !self.lease.replicas.is_empty()
    }

    pub fn has_voters(&self) -> bool {
        self.lease.has_voters()
    }

    pub fn has_sentinels(&self) -> bool {
        self.lease.sentinels.count() > 0
    }

    pub fn expects_hellos(&self) -> bool {
        self.has_sentinels() || self.lease.sentinels.are_connected
    }

    /// Whether a hello has come that only [`Self::on_sentinel_connections`] can judge.
    pub fn needs_sentinel_connections(&self) -> bool {
        self.lease.sentinels.needs_connections
    }

    pub fn report(&self, now: Now) -> LeaseReport {
        self.lease.report(now.steady_us)
    }

    /// What would end its doubt, if it is in one.
    pub fn awaited(&self, now: Now) -> Option<Awaited> {
        (!self.is_turned_off() && self.lease.has_expired(now.steady_us))
            .then_some(self.lease.awaited)
    }

    pub fn layout(&self) -> &Layout {
        &self.lease.peers.layout
    }

    /// Whether slots that come to this node may bring a grace period, so that its layout must be fresh.
    pub fn awaits_slots(&self) -> bool {
        self.grace.awaits_slots()
    }

    pub fn known_servers(&self) -> KnownServers {
        let successors = self.lease.successors.as_ref();
        KnownServers {
            sentinels: self.lease.sentinels.known(),
            replicas: if self.has_sentinels() { self.lease.replicas.count() } else { 0 },
            successors: successors.map(|them| (them.addresses.clone(), self.successors_until)),
        }
    }

    /// The notice to send now.
    pub fn notice(&mut self, stream: Box<str>, now: Now) -> PrimaryNotice {
        let in_sync = self.standbys(now);
        self.confirm_all.on_notice_sent(!in_sync.is_empty(), now.steady_us);
        PrimaryNotice {
            stream,
            grace_ms: self.grace_ms,
            left_ms: self.left_ms(now),
            replicas: self.lease.replicas.count(),
            epoch: self.lease.sentinels.epoch(),
            sent_at: now.unix_ms(),
            term: self.term.id,
            is_stopping: false,
            in_sync,
        }
    }

    fn left_ms(&self, now: Now) -> i64 {
        self.longest_grace(now).map_or(0, |pause| pause.left_ms)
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
    pub fn set_grace_ms(&mut self, grace_ms: i64) {
        self.grace_ms = grace_ms;
    }

    fn grace_end_us(&self, now: Now) -> i64 {
        now.steady_us + self.grace_ms * 1000
    }

    pub fn key_evicted(&mut self, name: &Name, now: Now) {
        self.grace.begin_for(name, self.grace_end_us(now), now);
    }

    pub fn saw_weights_or_slots(&mut self, name: &Name) {
        self.weighted.add(name);
    }

    /// At a tick at which the server takes writes.
    pub fn on_serving(&mut self, now: Now) {
        self.served_with_proof = self.lease.is_proven(now.steady_us);
    }

    pub fn set_tick_us(&mut self, tick_us: i64) {
        self.tick_us = tick_us;
    }

    /// The server is running. This comes before all else, and says whether it was stalled until now.
    pub fn wake(&mut self, now: Now) -> bool {
        let slept_us = now.steady_us - std::mem::replace(&mut self.awake_at_us, now.steady_us);
        let was_stalled = slept_us > self.tick_us + STALL_US;
        if was_stalled {
            self.lease.on_stall(now.steady_us);
            self.standby.doubt(now);
            self.recompute(now);
        }
        was_stalled
    }

    /// Takes note of a step of the wall clock, and gives its size. After a small one the keys are still
    /// there, so their leases can simply last that much longer.
    pub fn follow_clock(&mut self, now: Now) -> Option<i64> {
        let step_ms = self.clock.take_step(now)?;
        self.standby.doubt(now);
        if self.grace_ms == 0 {
            self.clock.forget_lag();
        } else if self.clock.lag_ms() > LEAST_SLACK_MS {
            self.clock.forget_lag();
            if self.is_primary {
                self.grace.begin(Reason::ClockStep, self.grace_end_us(now));
                self.lease.on_clock_step(now.steady_us);
                self.recompute(now);
            }
        }
        Some(step_ms)
    }

    fn recompute(&mut self, now: Now) {
        if let Some(promotion) = &mut self.promotion {
            promotion.lease_has_held &= self.lease.is_proven(now.steady_us);
        }
        if self.is_primary {
            self.lease.recompute(now.steady_us);
            self.outwait_predecessor(now);
        } else {
            self.lease.sentinels.admit_newcomers(now.steady_us, now.steady_us);
        }
        self.update_standby(now);
        self.update_confirm_all();
    }

    /// Housekeeping, at least every second and after anything that may start or end a grace period.
    pub fn tick(&mut self, now: Now) {
        let now_us = now.steady_us;
        self.grace.forget_ended(now);
        self.clock.tick(self.grace_ms, now);
        if self.is_primary {
            self.adopt_sentinels(now);
        }
        self.recompute(now);
        if !self.is_primary {
            return;
        }
        self.announce(now);
        if self.is_turned_off() {
            return;
        }
        if self.lease.must_ask_replicas(now_us) {
            self.outgoing.push(Outgoing::AskReplicas);
        }
        let awaits_voters = self.predecessor.is_some() || self.standby.in_sync.is_some();
        if self.lease.needs_voters(now_us) || awaits_voters {
            for node in self.lease.peers.take_due(now_us) {
                self.send_with_question(&node, now);
                let question = Message::Question { asked_us: now_us };
                self.outgoing.push(Outgoing::Send(Some(node), question));
            }
        }
    }

    /// Sentinels that are not its voters, or that name an address which it doesn't know, are trusted once
    /// they have been steady for long enough. Another server may have had a term until they began.
    fn adopt_sentinels(&mut self, now: Now) {
        let (sentinels, grace_us) = (&self.lease.sentinels, self.grace_ms * 1000);
        if !self.lease.is_backed(now.steady_us)
            && let Some(since_us) = sentinels.steady_majority_since_us(grace_us, now.steady_us)
        {
            if !self.lease.is_proven(now.steady_us) {
                self.grace.begin(Reason::Promotion, since_us + grace_us);
            }
            self.lease.sentinels.trust_those_heard(now.steady_us);
            self.must_tell_again();
        }
    }

    /// Tells of the grace period whoever may have to serve the rest of it. A replica reads only the last
    /// notice, and the cluster's bus may lose messages, so it is told again for as long as it lasts.
    fn announce(&mut self, now: Now) {
        let (left_ms, replicas) = (self.left_ms(now), self.lease.replicas.count());
        let (grace_ms, standbys) = (self.grace_ms, self.standbys(now));
        let was_in_grace = self.told.as_ref().is_some_and(|told| told.left_ms > 0);
        let has_other_standbys = self.told.as_ref().is_none_or(|told| told.standbys != standbys);
        let is_known = self.told.as_ref().is_some_and(|told| {
            let is_repeated = left_ms > 0 || self.keeps_standbys();
            (told.grace_ms, told.replicas) == (grace_ms, replicas)
                && (!is_repeated || now.steady_us - told.at_us < JITTER_US)
                && if left_ms > 0 { left_ms <= told.left_ms } else { !was_in_grace }
        });
        if is_known && !has_other_standbys {
            return;
        }
        if self.is_cluster && self.confirms_all() && has_other_standbys {
            let message = Message::Standbys { replicas: standbys.clone() };
            self.outgoing.push(Outgoing::Send(None, message));
        }
        self.told = Some(Told { at_us: now.steady_us, left_ms, grace_ms, replicas, standbys });
        if self.has_replicas() {
            self.outgoing.push(Outgoing::TellReplicas);
        }
        if self.is_cluster && (left_ms > 0 || was_in_grace) {
            let (left_ms, slots) =
                (left_ms.try_into().unwrap_or(u32::MAX), self.layout().own_slots().to_vec());
            self.outgoing.push(Outgoing::Send(None, Message::Grace { left_ms, slots }));
        }
    }
}
