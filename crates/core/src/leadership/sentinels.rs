//! The Sentinels as voters: who they are, whether the primary that they name is this server, and when
//! they said so. They can't be asked, but each greets every server regularly with a *hello*.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::timing::{
    DEMOTION_US, HELLO_PERIOD_US, JITTER_US, LEASE_US, NEVER, OVERDUE_US, VOTER_TIMEOUT_US,
};
use super::voter::Backing;

const MOST_SENTINELS: usize = 64;
/// A Sentinel puts this much of its id in the names of its connections.
const ID_LENGTH: usize = 8;

pub type SentinelId = Box<str>;

/// Whom the Sentinels take for the primary. Every failover gives it a higher epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentinelConfig {
    pub address: Box<str>,
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub sentinel: SentinelId,
    pub config: SentinelConfig,
    /// It rises as soon as the Sentinel takes part in an election, well before the config changes.
    pub election: u64,
}

impl Hello {
    /// Reads a message on `__sentinel__:hello`.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let text = str::from_utf8(message).ok().filter(|text| text.len() <= 2048)?;
        let [_, _, id, election, _, host, port, epoch] = text.split(',').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let config =
            SentinelConfig { address: format!("{host}:{port}").into(), epoch: epoch.parse().ok()? };
        Some(Self {
            sentinel: id.get(..ID_LENGTH)?.into(),
            config,
            election: election.parse().ok()?,
        })
    }
}

/// The subscribers of the hello channel whose user may run `REPLICAOF`. Nobody else could replace this
/// server, so nobody else is taken for a Sentinel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SentinelConnections {
    pub named: Vec<SentinelId>,
    /// Those that could not name their connections. They may have any id.
    pub unnamed: usize,
    /// The addresses at which they reach this server, and the one that it announces.
    pub own_addresses: Vec<Box<str>>,
}

/// What a restart must know of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownSentinels {
    pub ids: Vec<SentinelId>,
    /// How many there are, whether or not their ids are known.
    pub count: usize,
    /// The last config that they were known to have.
    pub config: Option<SentinelConfig>,
    /// Whether that config means this server. If not, it names a primary that this server followed.
    pub config_is_ours: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// It has greeted, and its connection has yet to be looked for.
    Unverified,
    /// It is a Sentinel, but may be one that knows nothing of what the voters have decided.
    Newcomer,
    Voter,
}

#[derive(Debug)]
struct Sentinel {
    standing: Standing,
    backing: Backing,
    last_hello: Option<Hello>,
    /// When its last hello arrived, and the earliest time at which that can have been sent.
    heard_at_us: i64,
    sent_at_us: i64,
    /// The pauses before its last two hellos.
    gaps_us: [i64; 2],
    /// Until then, its hellos may be ones that were held up together with the last.
    burst_until_us: i64,
    /// Since then it has named the same config, without a long silence.
    steady_since_us: i64,
}

impl Sentinel {
    fn new(standing: Standing, now_us: i64) -> Self {
        Self {
            standing,
            backing: Backing { calm_since_us: now_us, ..Backing::NONE },
            last_hello: None,
            heard_at_us: now_us,
            sent_at_us: NEVER,
            gaps_us: [HELLO_PERIOD_US; 2],
            burst_until_us: NEVER,
            steady_since_us: now_us,
        }
    }

    /// A hello may have lain in a buffer for any length of time, so it counts for the moment at which it
    /// was due. Those that follow it in a burst were held up with it, and add nothing.
    fn on_hello(&mut self, hello: Hello, now_us: i64) {
        let gap_us = now_us - self.heard_at_us;
        let period_us = self.gaps_us[0].max(self.gaps_us[1]).min(HELLO_PERIOD_US);
        let is_late = gap_us > period_us + JITTER_US;
        if gap_us >= JITTER_US && now_us >= self.burst_until_us {
            self.sent_at_us = now_us.min(self.heard_at_us + period_us);
            self.gaps_us = [self.gaps_us[1], gap_us];
        }
        let last = self.last_hello.as_ref();
        if is_late {
            self.burst_until_us = now_us + period_us - JITTER_US;
        }
        if is_late || last.is_some_and(|last| last.election != hello.election) {
            self.backing.calm_since_us = now_us;
        }
        if gap_us > LEASE_US || last.is_none_or(|last| last.config != hello.config) {
            self.steady_since_us = now_us;
        }
        self.heard_at_us = now_us;
        self.last_hello = Some(hello);
    }

    /// What it names, unless it has fallen silent.
    fn config(&self, now_us: i64) -> Option<&SentinelConfig> {
        let hello = self.last_hello.as_ref()?;
        self.is_present(now_us).then_some(&hello.config)
    }

    /// It is a Sentinel, and no hello of its is overdue.
    fn is_present(&self, now_us: i64) -> bool {
        self.standing > Standing::Unverified && now_us - self.heard_at_us <= OVERDUE_US
    }
}

/// How a hello changes what the Sentinels were known to have decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// A failover has chosen this server. If it `is_next`, no epoch is left for one in between.
    ForUs {
        is_next: bool,
    },
    ForAnother,
}

#[derive(Debug, Default)]
pub(super) struct Sentinels {
    by_id: BTreeMap<SentinelId, Sentinel>,
    /// The voters' places: the most that were connected at once. A silent voter keeps its place until a
    /// newcomer needs it, so neither silence nor a change of ids moves the majority.
    count: usize,
    connected: usize,
    own_addresses: Vec<Box<str>>,
    /// The latest config that is known, apart from a rival's, and whether it means this server.
    config: Option<SentinelConfig>,
    config_is_ours: bool,
    /// The epoch of a later config, which names another server.
    rival_epoch: Option<u64>,
    /// It has been a replica, so the config from before any failover may mean another server.
    first_config_may_be_anothers: bool,
    /// Sentinel has promoted this server. A new config is the news of that, whatever its address, if it comes
    /// by this time or leaves no epoch for another failover.
    chosen_until_us: Option<i64>,
    /// A hello has come that only a look at the connections can judge.
    pub needs_connections: bool,
    pub are_connected: bool,
    /// Silent voters were dropped. Their dead connections may linger, and must not bring them back.
    has_dropped_voters: bool,
}

/// Who they are.
impl Sentinels {
    pub fn count(&self) -> usize {
        self.count
    }

    fn voters(&self) -> impl Iterator<Item = (&SentinelId, &Sentinel)> {
        self.by_id.iter().filter(|(_, sentinel)| sentinel.standing == Standing::Voter)
    }

    pub fn backings(&self) -> Vec<Backing> {
        let mut backings: Vec<_> = self.voters().map(|(_, sentinel)| sentinel.backing).collect();
        backings.resize(self.count(), Backing::NONE);
        backings
    }

    /// A majority of the voters has greeted at this time or later.
    pub fn majority_heard_at_us(&self) -> i64 {
        let mut heard_us: Vec<_> = self.voters().map(|(_, voter)| voter.heard_at_us).collect();
        heard_us.sort_unstable_by(|one, other| other.cmp(one));
        heard_us.get(self.count / 2).copied().unwrap_or(NEVER)
    }

    pub fn known(&self) -> KnownSentinels {
        KnownSentinels {
            ids: self.voters().map(|(id, _)| id.clone()).collect(),
            count: self.count,
            config: self.config.clone(),
            config_is_ours: self.config_is_ours,
        }
    }

    pub fn after_restart(known: KnownSentinels, now_us: i64) -> Self {
        let KnownSentinels { ids, count, config, config_is_ours } = known;
        let by_id =
            ids.into_iter().map(|id| (id, Sentinel::new(Standing::Voter, now_us))).collect();
        Self { by_id, count, config, config_is_ours, ..Self::default() }
    }

    pub fn on_connections(&mut self, connections: SentinelConnections, now_us: i64) {
        let SentinelConnections { mut named, mut unnamed, own_addresses } = connections;
        self.needs_connections = false;
        self.are_connected = named.len() + unnamed > 0;
        if self.has_dropped_voters {
            named.retain(|id| self.by_id.contains_key(id));
        }
        // A connection without a name may be anybody's, so it counts only for a Sentinel that greets.
        unnamed = unnamed.min(self.by_id.values().filter(|it| it.last_hello.is_some()).count());
        self.connected = (named.len() + unnamed).min(MOST_SENTINELS);
        if self.count == 0 {
            self.count = self.connected;
        }
        if self.connected > 0 {
            self.own_addresses = own_addresses;
        }
        self.by_id.retain(|id, sentinel| match sentinel.standing {
            Standing::Voter => true,
            _ => named.contains(id) || unnamed > 0 && now_us - sentinel.heard_at_us <= LEASE_US,
        });
        for id in named.into_iter().take(MOST_SENTINELS) {
            self.by_id.entry(id).or_insert_with(|| Sentinel::new(Standing::Newcomer, now_us));
        }
        // A place that no voter has had yet goes to whoever comes.
        let mut vacancies = self.count.saturating_sub(self.voters().count());
        for sentinel in self.by_id.values_mut().filter(|it| it.standing < Standing::Voter) {
            sentinel.standing = if vacancies > 0 { Standing::Voter } else { Standing::Newcomer };
            vacancies = vacancies.saturating_sub(1);
        }
    }

    /// For when the voters are known to have promoted nobody by `proof_us`. A newcomer then takes a new
    /// place, if more Sentinels greet at once than there are places, or that of a voter who was silent by then.
    pub fn admit_newcomers(&mut self, proof_us: i64, now_us: i64) {
        let greeting = self.by_id.values().filter(|it| it.config(now_us).is_some()).count();
        self.count = self.count.max(greeting.min(self.connected));
        let is_waiting =
            |it: &Sentinel| it.standing == Standing::Newcomer && it.config(now_us).is_some();
        while self.by_id.values().any(is_waiting)
            && (self.voters().count() < self.count
                || self.drop_a_voter_silent_since(proof_us, now_us))
            && let Some(newcomer) = self.by_id.values_mut().find(|it| is_waiting(it))
        {
            newcomer.standing = Standing::Voter;
        }
        if self.drop_a_voter_silent_since(proof_us - VOTER_TIMEOUT_US, now_us) {
            self.count -= 1;
        }
    }

    fn drop_a_voter_silent_since(&mut self, before_us: i64, now_us: i64) -> bool {
        let silent = self
            .voters()
            .filter(|(_, it)| it.heard_at_us < before_us && it.config(now_us).is_none());
        let id = silent.min_by_key(|(_, voter)| voter.heard_at_us).map(|(id, _)| id.clone());
        id.is_some_and(|id| self.by_id.remove(&id).is_some())
    }

    /// The Sentinels that still greet become the only voters, and what they name means this server.
    pub fn trust_those_heard(&mut self, now_us: i64) {
        self.by_id.retain(|_, sentinel| sentinel.is_present(now_us));
        self.has_dropped_voters |= self.by_id.len() < self.count;
        self.count = self.by_id.len();
        self.config = self.latest_named(now_us).cloned();
        self.config_is_ours = self.config.is_some();
        self.rival_epoch = None;
        for sentinel in self.by_id.values_mut() {
            sentinel.standing = Standing::Voter;
            if sentinel.config(now_us) == self.config.as_ref() {
                sentinel.backing.said_at_us = sentinel.sent_at_us;
            }
        }
    }

    fn latest_named(&self, now_us: i64) -> Option<&SentinelConfig> {
        self.by_id.values().filter_map(|it| it.config(now_us)).max_by_key(|config| config.epoch)
    }

    /// For a server that no majority of its voters backs: they were all replaced, or know it by an address
    /// that it doesn't recognise. If a majority's worth of Sentinels have named one config for long enough
    /// to trust them, this gives the time at which they began.
    pub fn steady_majority_since_us(&self, grace_us: i64, now_us: i64) -> Option<i64> {
        let config = self.latest_named(now_us)?;
        let wait_us = if self.names_us(config) {
            grace_us
        } else if self.may_be_us(config) {
            // Had they meant another server, they would have demoted this one by then.
            DEMOTION_US
        } else {
            return None;
        };
        let agreeing = || self.by_id.values().filter(|it| it.config(now_us) == Some(config));
        if self.names_us(config) && agreeing().all(|it| it.standing == Standing::Voter) {
            return None;
        }
        let mut since_us: Vec<_> = agreeing().map(|sentinel| sentinel.steady_since_us).collect();
        since_us.sort_unstable();
        since_us.get(self.count / 2).copied().filter(|since_us| now_us - since_us >= wait_us)
    }
}

/// Whom they name.
impl Sentinels {
    pub fn have_chosen_another(&self) -> bool {
        self.rival_epoch.is_some()
    }

    pub fn name_another_address(&self) -> bool {
        self.config.as_ref().is_some_and(|config| !self.own_addresses.contains(&config.address))
    }

    /// An address that it doesn't know as its own may still be, if it has no record of any, or went by that one.
    fn may_be_us(&self, config: &SentinelConfig) -> bool {
        let went_by_it =
            |known: &SentinelConfig| self.config_is_ours && known.address == config.address;
        self.config.as_ref().is_none_or(went_by_it)
    }

    /// Whether a majority of the voters has named it since this time.
    pub fn majority_names_us(&self, since_us: i64) -> bool {
        let names_us = |voter: &Sentinel| {
            voter.heard_at_us > since_us
                && voter.last_hello.as_ref().is_some_and(|it| self.names_us(&it.config))
        };
        self.voters().filter(|(_, voter)| names_us(voter)).count() > self.count / 2
    }

    /// Behind NAT a server doesn't know its address. But while the config stays one that was known to mean
    /// it, the Sentinels have promoted nobody.
    fn names_us(&self, config: &SentinelConfig) -> bool {
        self.own_addresses.contains(&config.address)
            || self.config_is_ours && self.config.as_ref() == Some(config)
    }

    pub fn on_hello(&mut self, hello: Hello, is_primary: bool, now_us: i64) -> Option<Decision> {
        if !self.by_id.contains_key(&hello.sentinel) && self.by_id.len() < 2 * MOST_SENTINELS {
            self.by_id.insert(hello.sentinel.clone(), Sentinel::new(Standing::Unverified, now_us));
        }
        let standing = self.by_id.get(&hello.sentinel).map(|sentinel| sentinel.standing);
        let is_verified = standing > Some(Standing::Unverified);
        self.needs_connections |= !is_verified;
        let decision =
            is_verified.then(|| self.follow(&hello.config, is_primary, now_us)).flatten();
        let backs_us = is_primary && self.names_us(&hello.config);
        let sentinel = self.by_id.get_mut(&hello.sentinel)?;
        sentinel.on_hello(hello, now_us);
        if backs_us {
            sentinel.backing.said_at_us = sentinel.sent_at_us;
        }
        decision.or_else(|| self.forget_higher_epoch(now_us))
    }

    /// Takes on a config that is newer than the known one. An older one is a Sentinel that lags.
    fn follow(
        &mut self,
        config: &SentinelConfig,
        is_primary: bool,
        now_us: i64,
    ) -> Option<Decision> {
        let known_epoch = self.config.as_ref().map(|known| known.epoch);
        if Some(config.epoch) <= known_epoch || Some(config.epoch) < self.rival_epoch {
            return None;
        }
        // Before the first failover, the primary is the one that the operator told them of.
        let is_first = config.epoch == 0 && !self.first_config_may_be_anothers;
        let is_next = known_epoch.is_some_and(|known| config.epoch == known + 1);
        let was_chosen = config.epoch > 0
            && self.chosen_until_us.take().is_some_and(|until_us| now_us < until_us || is_next);
        let is_ours = is_primary && (self.names_us(config) || is_first || was_chosen);
        if is_ours || !is_primary || config.epoch == 0 {
            self.config = Some(config.clone());
            self.config_is_ours = is_ours;
            self.rival_epoch = None;
        } else {
            // The address may be one of its own that it has yet to see.
            self.needs_connections |= self.rival_epoch.replace(config.epoch) != Some(config.epoch);
        }
        known_epoch
            .map(|_| if is_ours { Decision::ForUs { is_next } } else { Decision::ForAnother })
    }

    /// Sentinels that were set up anew count from 0 again. Once they have all settled on a lower epoch, that
    /// is the one which the next failover will exceed. If they had chosen another server, this undoes it.
    fn forget_higher_epoch(&mut self, now_us: i64) -> Option<Decision> {
        let latest = self.latest_named(now_us)?.clone();
        let known_epoch = self.rival_epoch.or(self.config.as_ref().map(|known| known.epoch))?;
        let has_settled = |it: &Sentinel| {
            it.config(now_us) == Some(&latest) && now_us - it.steady_since_us > LEASE_US
        };
        if latest.epoch >= known_epoch || !self.voters().all(|(_, voter)| has_settled(voter)) {
            return None;
        }
        self.config_is_ours = self.names_us(&latest);
        self.config = Some(latest);
        self.rival_epoch
            .take_if(|_| self.config_is_ours)
            .map(|_| Decision::ForUs { is_next: false })
    }

    /// What they said of this server's last term no longer counts.
    pub fn change_role(&mut self, is_by_sentinel: bool, now_us: i64) {
        self.config_is_ours = false;
        self.first_config_may_be_anothers = true;
        self.rival_epoch = None;
        self.chosen_until_us = is_by_sentinel.then_some(now_us + LEASE_US);
        for sentinel in self.by_id.values_mut() {
            sentinel.backing.said_at_us = NEVER;
        }
    }

    /// The epoch of the last config that this server knows, apart from a rival's.
    pub fn epoch(&self) -> u64 {
        self.config.as_ref().map_or(0, |config| config.epoch)
    }

    /// After `FAILOVER` they go on naming the old primary, which has handed its role to this server.
    pub fn inherit_config(&mut self) {
        self.config_is_ours = self.config.is_some();
        // If none has greeted yet, it takes the old primary's claim to their first config.
        self.first_config_may_be_anothers = self.config.is_some();
    }
}
