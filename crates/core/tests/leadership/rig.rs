//! One server whose neighbours behave as a test says, while time passes in ticks of 100 ms.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use redis_semaphore_core::leadership::Leadership;
use redis_semaphore_core::leadership::{
    Hello, Layout, Message, Outgoing, Position, Replica, SentinelConfig, SentinelConnections,
    SlotOwner,
};
use redis_semaphore_core::{Name, Now, Pause, Reason, Token};

pub const GRACE_MS: i64 = 35_000;
pub const TICK_MS: i64 = 100;
pub const OPEN: Option<Reason> = None;
pub const DOUBT: Option<Reason> = Some(Reason::RoleInDoubt);
pub const SENTINELS: [&str; 3] = ["s1", "s2", "s3"];

struct ReplicaState {
    answers: bool,
    offset: i64,
    is_online: bool,
}

pub struct Rig {
    pub leadership: Leadership,
    pub now_ms: i64,
    pub wall_clock_lead_ms: i64,
    /// What the Sentinels that are heard say every 2 s.
    pub hellos: BTreeMap<&'static str, SentinelConfig>,
    pub election: u64,
    /// Behind NAT it is not the one that the Sentinels name.
    pub own_address: &'static str,
    /// Whether the cluster's nodes that answer take this one for a primary.
    pub opinions: BTreeMap<&'static str, bool>,
    /// What was left of its grace period in each notice to its replicas.
    pub notices: Vec<i64>,
    /// What it told the cluster, apart from its questions.
    pub told: Vec<Outgoing>,
    pub questions: usize,
    next_hellos_ms: i64,
    offset: i64,
    replicas: BTreeMap<&'static str, ReplicaState>,
}

pub fn config(address: &str, epoch: u64) -> SentinelConfig {
    SentinelConfig { address: address.into(), epoch }
}

pub fn position(stream: &str, offset: i64) -> Position {
    Position { stream: stream.into(), offset }
}

pub fn pause(left_ms: i64, reason: Reason) -> Option<Pause> {
    Some(Pause { left_ms, reason })
}

pub fn owner(id: &str, slots: RangeInclusive<u16>) -> SlotOwner {
    SlotOwner {
        id: id.into(),
        address: None,
        is_me: id == "me",
        is_failing: false,
        slots: vec![slots],
    }
}

/// The semaphore `{b}` lies in this server's slots, and `{c}` in those of p1.
pub fn three_shards(own_replicas: usize) -> Layout {
    let owners =
        vec![owner("me", 0..=5000), owner("p1", 5001..=10_000), owner("p2", 10_001..=16_383)];
    Layout { owners, own_replicas, own_primary: None }
}

impl Rig {
    pub fn new(is_primary: bool, is_cluster: bool) -> Self {
        let mut rig = Self {
            leadership: Leadership::default(),
            now_ms: 0,
            wall_clock_lead_ms: 0,
            hellos: BTreeMap::new(),
            election: 0,
            own_address: "me",
            opinions: BTreeMap::new(),
            notices: Vec::new(),
            told: Vec::new(),
            questions: 0,
            next_hellos_ms: 2000,
            offset: 0,
            replicas: BTreeMap::new(),
        };
        rig.leadership = Leadership::new(GRACE_MS, is_primary, is_cluster, rig.now());
        rig.leadership.set_tick_us(TICK_MS * 1000);
        rig
    }

    /// A primary that has run for 10 s with these replicas, and no voters.
    pub fn primary(replicas: &[&'static str]) -> Self {
        Self::new(true, false).settled_with(replicas)
    }

    pub fn under_sentinels(replicas: &[&'static str]) -> Self {
        let mut rig = Self::new(true, false);
        rig.finds_connections_of(Vec::new());
        rig.sentinels_name("me", 0);
        rig.settled_with(replicas)
    }

    pub fn in_cluster(replicas: &[&'static str]) -> Self {
        let mut rig = Self::new(true, true);
        rig.sees(three_shards(replicas.len()));
        rig.opinions = [("p1", true), ("p2", true)].into();
        rig.settled_with(replicas)
    }

    /// The same server after a restart that needs no grace period.
    pub fn restarted(&self) -> Self {
        let mut rig = Self::new(true, false);
        rig.wall_clock_lead_ms = self.now_ms + self.wall_clock_lead_ms;
        rig.leadership = Leadership::new(GRACE_MS, true, false, rig.now());
        rig.own_address = self.own_address;
        rig.with(|leadership, now| leadership.started(self.leadership.known_servers(), now));
        rig.finds_connections_of(Vec::new());
        rig
    }

    pub fn begins_grace(&mut self, reason: Reason) {
        self.leadership.begin_grace(reason, (self.now_ms + GRACE_MS) * 1000);
    }

    pub fn settled_with(mut self, replicas: &[&'static str]) -> Self {
        replicas.iter().for_each(|replica| self.replica_joins(replica));
        self.run(10_000);
        self.told.clear();
        self.notices.clear();
        self
    }

    pub fn now(&self) -> Now {
        let unix_ms = 1_800_000_000_000 + self.now_ms + self.wall_clock_lead_ms;
        Now { unix_us: unix_ms * 1000, steady_us: self.now_ms * 1000, lag_ms: 0 }
    }

    /// Tells the leadership something, or asks it, at the present time.
    pub fn with<T>(&mut self, call: impl FnOnce(&mut Leadership, Now) -> T) -> T {
        let now = self.now();
        self.leadership.follow_clock(now);
        self.leadership.wake(now);
        call(&mut self.leadership, now)
    }

    pub fn sees(&mut self, layout: Layout) -> bool {
        self.with(|leadership, now| leadership.on_layout(layout, now))
    }

    /// It has the old primary's stream up to 500.
    pub fn promote(&mut self, is_by_sentinel: bool) {
        self.with(|leadership, now| leadership.promoted(position("old", 500), is_by_sentinel, now));
    }

    /// Those whose names begin with the same letter and digit are behind one address.
    pub fn replica_joins(&mut self, name: &'static str) {
        self.replicas.insert(name, ReplicaState { answers: true, offset: 0, is_online: true });
        self.look();
        self.leadership.must_tell_again();
    }

    pub fn replica_begins_its_first_sync(&mut self, name: &'static str) {
        self.replicas.insert(name, ReplicaState { answers: false, offset: 0, is_online: false });
    }

    pub fn replica_leaves(&mut self, name: &str) {
        self.replicas.remove(name);
        self.look();
    }

    pub fn replica_answers(&mut self, name: &str, answers: bool) {
        self.replicas.get_mut(name).unwrap().answers = answers;
    }

    /// One acknowledgement, of all that has been written so far.
    pub fn replica_acks(&mut self, name: &str) {
        let replica = self.replicas.get_mut(name).unwrap();
        replica.offset = self.offset;
    }

    pub fn sentinels_name(&mut self, address: &str, epoch: u64) {
        self.these_name(&SENTINELS, address, epoch);
    }

    pub fn these_name(&mut self, sentinels: &[&'static str], address: &str, epoch: u64) {
        self.hellos =
            sentinels.iter().map(|&sentinel| (sentinel, config(address, epoch))).collect();
    }

    pub fn hears(&mut self, sentinel: &str, config: SentinelConfig) {
        let hello = Hello { sentinel: sentinel.into(), config, election: self.election };
        self.with(|leadership, now| leadership.on_hello(hello, now.steady_us, now));
    }

    pub fn finds_connections_of(&mut self, named: Vec<Box<str>>) {
        let own_addresses = vec![self.own_address.into()];
        let connections = SentinelConnections { named, unnamed: 0, own_addresses };
        self.with(|leadership, now| leadership.on_sentinel_connections(connections, now));
    }

    pub fn receives(&mut self, sender: &str, message: Message) {
        self.with(|leadership, now| leadership.receive(sender, message, now));
    }

    pub fn is_cut_off(&mut self) {
        self.replicas.values_mut().for_each(|replica| replica.answers = false);
        self.hellos.clear();
        self.opinions.clear();
    }

    pub fn stalls(&mut self, for_ms: i64) {
        self.now_ms += for_ms;
    }

    fn look(&mut self) {
        let replica = |(&name, state): (&&str, &ReplicaState)| Replica {
            address: name[..2].into(),
            offset: state.offset,
            is_online: state.is_online,
        };
        let (online, offset): (Vec<_>, _) =
            (self.replicas.iter().map(replica).collect(), self.offset);
        self.with(|leadership, now| leadership.on_replicas(offset, &online, now));
    }

    fn tick(&mut self) {
        self.now_ms += TICK_MS;
        for replica in self.replicas.values_mut().filter(|replica| replica.answers) {
            replica.offset = self.offset;
        }
        if self.now_ms >= self.next_hellos_ms {
            self.next_hellos_ms = (self.now_ms / 2000 + 1) * 2000;
            self.hellos.clone().into_iter().for_each(|(from, config)| self.hears(from, config));
        }
        let is_needed =
            !self.leadership.has_sentinels() || self.leadership.needs_sentinel_connections();
        if is_needed && (!self.hellos.is_empty() || self.leadership.has_sentinels()) {
            let named = self.hellos.keys().map(|&id| id.into()).collect();
            self.finds_connections_of(named);
        }
        self.look();
        self.with(Leadership::tick);
        for action in self.leadership.take_outgoing() {
            match action {
                Outgoing::AskReplicas => self.offset += 37,
                Outgoing::Send(Some(to), Message::Question { asked_us }) => {
                    self.questions += 1;
                    if let Some(&agrees) = self.opinions.get(&*to) {
                        self.receives(&to, Message::Answer { asked_us, agrees });
                    }
                }
                Outgoing::TellReplicas => {
                    self.offset += 60;
                    let now = self.now();
                    self.notices.push(self.leadership.notice("own".into(), now).left_ms);
                }
                action => self.told.push(action),
            }
        }
    }

    pub fn run(&mut self, for_ms: i64) {
        (0..for_ms / TICK_MS).for_each(|_| self.tick());
    }

    pub fn pause_of(&mut self, name: &str) -> Option<Pause> {
        self.with(|leadership, now| leadership.pause(&Name::new(0, name.as_bytes()), now))
    }

    pub fn plain_from(&mut self, name: &str) -> Option<Token> {
        self.leadership.plain_from(&Name::new(0, name.as_bytes()))
    }

    pub fn pause(&mut self) -> Option<Pause> {
        self.pause_of("{b}")
    }

    pub fn state(&mut self) -> Option<Reason> {
        self.pause().map(|pause| pause.reason)
    }

    #[track_caller]
    pub fn stays(&mut self, state: Option<Reason>, for_ms: i64) {
        for passed_ms in (0..for_ms).step_by(TICK_MS as usize) {
            assert_eq!(self.state(), state, "after {passed_ms} ms");
            self.tick();
        }
    }

    /// How long it takes until the condition holds, if it does within this time.
    fn time_until(&mut self, most_ms: i64, holds: impl Fn(&mut Self) -> bool) -> Option<i64> {
        let start_ms = self.now_ms;
        while !holds(self) {
            if self.now_ms - start_ms >= most_ms {
                return None;
            }
            self.tick();
        }
        Some(self.now_ms - start_ms)
    }

    #[track_caller]
    pub fn becomes(&mut self, state: Option<Reason>, after_ms: RangeInclusive<i64>) {
        let took_ms = self.time_until(*after_ms.end(), |rig| rig.state() == state);
        assert!(took_ms.is_some_and(|ms| after_ms.contains(&ms)), "{state:?} after {took_ms:?} ms");
    }

    /// Writes a long lease, and gives how long its answer is held. It is given up after 3 s.
    pub fn long_write(&mut self) -> Option<i64> {
        self.offset += 100;
        let (offset, written_us) = (self.offset, self.now().steady_us);
        // The turn ends a moment later.
        let now = Now { steady_us: written_us + 1, ..self.now() };
        self.leadership.wake(now);
        self.leadership.must_confirm(offset, now);
        self.time_until(3000, |rig| rig.with(Leadership::confirmed_us) > written_us)
    }

    #[track_caller]
    pub fn confirms(&mut self, after_ms: RangeInclusive<i64>) {
        let took_ms = self.long_write();
        assert!(took_ms.is_some_and(|ms| after_ms.contains(&ms)), "confirmed after {took_ms:?} ms");
    }
}
