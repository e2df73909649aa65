//! One Sentinel. Each method follows the function of sentinel.c that its comment names.

use std::collections::BTreeMap;

use super::world::{Id, MS, Packet, Reply, Report, Request, SECOND, View, World};

const PING_PERIOD_US: i64 = SECOND;
const INFO_PERIOD_US: i64 = 10 * SECOND;
const MIN_LINK_AGE_US: i64 = 15 * SECOND;
const ELECTION_TIMEOUT_US: i64 = 10 * SECOND;
const MOST_PENDING: usize = 100;
const LONG_AGO: i64 = -1000 * SECOND;

/// A server, as one Sentinel sees it.
struct Instance {
    /// The connection's number, which the server and its replies repeat.
    link: Option<u64>,
    connected_at_us: i64,
    pending: usize,
    unanswered_ping_us: Option<i64>,
    ping_at_us: i64,
    pong_at_us: i64,
    published_at_us: i64,
    info_at_us: i64,
    report: Option<Report>,
    /// Since when it has reported this role, and this primary.
    role_since_us: i64,
    /// When it was last found to be down, and whether it still is.
    down_since_us: i64,
    is_down: bool,
    /// When the leader told it to follow the new primary.
    reconfigured_at_us: Option<i64>,
}

impl Instance {
    fn new(now_us: i64) -> Self {
        Self {
            link: None,
            connected_at_us: LONG_AGO,
            pending: 0,
            unanswered_ping_us: Some(now_us),
            ping_at_us: LONG_AGO,
            pong_at_us: now_us,
            published_at_us: now_us,
            info_at_us: LONG_AGO,
            report: None,
            role_since_us: now_us,
            down_since_us: LONG_AGO,
            is_down: false,
            reconfigured_at_us: None,
        }
    }

    fn send(&mut self, from: Id, to: Id, request: Request, world: &mut World) {
        if let Some(link) = self.link {
            self.pending += 1;
            world.send(from, to, Packet::Request(link, request));
        }
    }

    fn follows(&self) -> Option<Id> {
        self.report.as_ref()?.upstream
    }
}

#[derive(Clone, Copy, Default)]
struct Peer {
    says_down: bool,
    vote: Option<(Id, u64)>,
    replied_at_us: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    WaitStart { is_forced: bool },
    SelectReplica,
    SendPromotion(Id),
    WaitPromotion(Id),
    Reconfigure(Id),
}

#[derive(Clone, Copy)]
struct Failover {
    stage: Stage,
    epoch: u64,
    stage_since_us: i64,
}

pub struct Sentinel {
    id: Id,
    /// It is new at a start from a new configuration file.
    pub run_id: u64,
    pub is_up: bool,
    pub view: View,
    current_epoch: u64,
    instances: BTreeMap<Id, Instance>,
    peers: BTreeMap<Id, Peer>,
    peers_greeted_at_us: i64,
    vote: Option<(Id, u64)>,
    failover: Option<Failover>,
    failover_start_us: i64,
}

impl Sentinel {
    pub fn new(id: Id, view: View, world: &mut World) -> Self {
        Self {
            id,
            run_id: world.serial(),
            is_up: true,
            view,
            current_epoch: view.epoch,
            instances: [(view.primary, Instance::new(world.now_us))].into(),
            peers: world
                .setup
                .voters()
                .filter(|&it| it != id)
                .map(|it| (it, Peer::default()))
                .collect(),
            peers_greeted_at_us: world.now_us,
            vote: None,
            failover: None,
            failover_start_us: LONG_AGO,
        }
    }

    pub fn kill(&mut self, world: &mut World) {
        self.is_up = false;
        self.close_links(world);
    }

    fn close_links(&mut self, world: &mut World) {
        for (&server, instance) in &mut self.instances {
            instance.send(self.id, server, Request::Close, world);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.failover.is_none()
    }

    fn primary(&self) -> &Instance {
        &self.instances[&self.view.primary]
    }

    /// `sentinelGetCurrentMasterAddress`: a leader names the new primary before it switches to it.
    fn hello(&self) -> Request {
        let primary = match self.failover {
            Some(Failover { stage: Stage::Reconfigure(promoted), .. }) => promoted,
            _ => self.view.primary,
        };
        let view = View { primary, ..self.view };
        Request::Hello { run_id: self.run_id, view, election: self.current_epoch }
    }

    /// `sentinelHandleRedisInstance`
    fn tick(&mut self, world: &mut World) {
        for server in self.instances.keys().copied().collect::<Vec<_>>() {
            self.keep_link(server, world);
            self.send_periodic_commands(server, world);
            self.check_subjectively_down(server, world);
        }
        if world.now_us - self.peers_greeted_at_us > world.setup.hello_period_us {
            self.peers_greeted_at_us = world.now_us;
            self.peers
                .keys()
                .for_each(|&to| world.send(self.id, to, Packet::Request(0, self.hello())));
        }
        let may_start =
            world.now_us - self.failover_start_us >= 2 * world.setup.failover_timeout_us;
        let starts = self.failover.is_none() && self.is_objectively_down(world) && may_start;
        if starts {
            self.start_failover(false, world);
        }
        self.advance_failover(world);
        self.ask_peers(starts, world);
    }

    /// `sentinelReconnectInstance`, and the closing of a link that seems stuck.
    fn keep_link(&mut self, server: Id, world: &mut World) {
        let (instance, now_us) = (self.instances.get_mut(&server).unwrap(), world.now_us);
        let is_stuck = instance
            .unanswered_ping_us
            .is_some_and(|at_us| now_us - at_us > world.setup.detection_us / 2);
        if is_stuck && now_us - instance.connected_at_us > MIN_LINK_AGE_US {
            instance.send(self.id, server, Request::Close, world);
            instance.link = None;
        }
        if instance.link.is_none() && now_us - instance.connected_at_us >= PING_PERIOD_US {
            instance.link = Some(world.serial());
            instance.connected_at_us = now_us;
            instance.send(self.id, server, Request::Connect { run_id: self.run_id }, world);
            instance.pending = 0;
            instance.ping_at_us = LONG_AGO;
        }
    }

    /// `sentinelSendPeriodicCommands`: a hello and an `INFO` are sent at every tick until one is answered.
    fn send_periodic_commands(&mut self, server: Id, world: &mut World) {
        let is_urgent = self.failover.is_some() || self.is_objectively_down(world);
        let (hello, is_replica, now_us) = (self.hello(), server != self.view.primary, world.now_us);
        let instance = self.instances.get_mut(&server).unwrap();
        if instance.link.is_none() || instance.pending >= MOST_PENDING {
            return;
        }
        let is_unlinked = instance.report.as_ref().is_some_and(|it| it.unlinked_us > 0);
        let info_period_us =
            if is_replica && (is_urgent || is_unlinked) { SECOND } else { INFO_PERIOD_US };
        if now_us - instance.info_at_us > info_period_us {
            instance.send(self.id, server, Request::Info, world);
        }
        if now_us - instance.pong_at_us > PING_PERIOD_US
            && now_us - instance.ping_at_us > PING_PERIOD_US / 2
            || instance.ping_at_us == LONG_AGO
        {
            instance.ping_at_us = now_us;
            instance.unanswered_ping_us.get_or_insert(now_us);
            instance.send(self.id, server, Request::Ping, world);
        }
        if now_us - instance.published_at_us > world.setup.hello_period_us {
            instance.send(self.id, server, hello, world);
        }
    }

    /// `sentinelCheckSubjectivelyDown`
    fn check_subjectively_down(&mut self, server: Id, world: &World) {
        let (instance, now_us) = (self.instances.get_mut(&server).unwrap(), world.now_us);
        let silent_since_us =
            instance.unanswered_ping_us.or(instance.link.is_none().then_some(instance.pong_at_us));
        let is_miscast = server == self.view.primary
            && instance.follows().is_some()
            && now_us - instance.role_since_us > world.setup.detection_us + 2 * INFO_PERIOD_US;
        let is_down =
            is_miscast || silent_since_us.is_some_and(|it| now_us - it > world.setup.detection_us);
        if is_down && !instance.is_down {
            instance.down_since_us = now_us;
        }
        instance.is_down = is_down;
    }

    /// `sentinelCheckObjectivelyDown`
    fn is_objectively_down(&self, world: &World) -> bool {
        self.primary().is_down
            && 1 + self.peers.values().filter(|it| it.says_down).count() >= world.setup.quorum
    }

    /// `sentinelAskMasterStateToOtherSentinels`
    fn ask_peers(&mut self, is_forced: bool, world: &mut World) {
        let is_down = self.primary().is_down;
        for (&to, peer) in &mut self.peers {
            let age_us = world.now_us - peer.replied_at_us;
            if age_us > 5 * SECOND {
                (peer.says_down, peer.vote) = (false, None);
            }
            if is_down && (is_forced || age_us >= SECOND) {
                let (primary, epoch) = (self.view.primary, self.current_epoch);
                let request =
                    Request::IsDown { primary, epoch, wants_vote: self.failover.is_some() };
                world.send(self.id, to, Packet::Request(0, request));
            }
        }
    }

    /// `sentinelVoteLeader`: it votes for the first that asks, whatever it thinks of the primary.
    fn vote_for(&mut self, candidate: Id, epoch: u64, world: &mut World) {
        self.current_epoch = self.current_epoch.max(epoch);
        if self.vote.is_none_or(|(_, voted_in)| voted_in < epoch) && self.current_epoch == epoch {
            self.vote = Some((candidate, epoch));
            if candidate != self.id {
                self.failover_start_us = world.now_us + world.pick(0..SECOND);
            }
        }
    }

    /// `sentinelStartFailover`
    fn start_failover(&mut self, is_forced: bool, world: &mut World) {
        self.current_epoch += 1;
        let stage = Stage::WaitStart { is_forced };
        self.failover =
            Some(Failover { stage, epoch: self.current_epoch, stage_since_us: world.now_us });
        self.failover_start_us = world.now_us + world.pick(0..SECOND);
    }

    /// `sentinelGetLeader`
    fn is_elected(&mut self, epoch: u64, world: &mut World) -> bool {
        let votes: Vec<_> = self
            .peers
            .values()
            .filter_map(|it| it.vote)
            .filter(|it| it.1 == self.current_epoch)
            .collect();
        let count = |candidate: Id| votes.iter().filter(|vote| vote.0 == candidate).count();
        let favourite = votes.iter().map(|vote| vote.0).max_by_key(|&it| count(it));
        let own_count = count(self.id);
        self.vote_for(favourite.unwrap_or(self.id), epoch, world);
        let needed = world.setup.quorum.max(world.setup.other_voters / 2 + 1);
        own_count + usize::from(self.vote == Some((self.id, epoch))) >= needed
    }

    /// `sentinelSelectSlave`: any replica that it has ever seen will do, even one that never synced.
    fn select_replica(&self, world: &World) -> Option<Id> {
        let (primary, now_us) = (self.primary(), world.now_us);
        let down_us = if primary.is_down { now_us - primary.down_since_us } else { 0 };
        let oldest_info_us = if primary.is_down { 5 * SECOND } else { 3 * INFO_PERIOD_US };
        let offset_if_fit = |(&id, instance): (&Id, &Instance)| {
            let report = instance.report.as_ref()?;
            let is_fit = id != self.view.primary
                && !instance.is_down
                && instance.link.is_some()
                && now_us - instance.pong_at_us <= 5 * SECOND
                && now_us - instance.info_at_us <= oldest_info_us
                && report.unlinked_us <= down_us + 10 * world.setup.detection_us;
            is_fit.then_some((id == world.favourite, report.offset, id))
        };
        self.instances.iter().filter_map(offset_if_fit).max().map(|(_, _, id)| id)
    }

    /// `sentinelFailoverStateMachine`, which takes one step in a tick.
    fn advance_failover(&mut self, world: &mut World) {
        let Some(failover) = self.failover else { return };
        let timeout_us = world.setup.failover_timeout_us;
        let is_overdue = world.now_us - failover.stage_since_us > timeout_us;
        let next = match failover.stage {
            Stage::WaitStart { is_forced }
                if self.is_elected(failover.epoch, world) || is_forced =>
            {
                Some(Stage::SelectReplica)
            }
            Stage::WaitStart { .. } => {
                let has_time =
                    world.now_us - self.failover_start_us <= ELECTION_TIMEOUT_US.min(timeout_us);
                has_time.then_some(failover.stage)
            }
            Stage::SelectReplica => self.select_replica(world).map(Stage::SendPromotion),
            Stage::SendPromotion(id) if self.instances[&id].link.is_some() => {
                self.instances.get_mut(&id).unwrap().send(
                    self.id,
                    id,
                    Request::ReplicaOf(None),
                    world,
                );
                Some(Stage::WaitPromotion(id))
            }
            Stage::SendPromotion(_) | Stage::WaitPromotion(_) => {
                (!is_overdue).then_some(failover.stage)
            }
            Stage::Reconfigure(promoted) => return self.reconfigure(promoted, is_overdue, world),
        };
        if next != Some(failover.stage) {
            self.failover =
                next.map(|stage| Failover { stage, stage_since_us: world.now_us, ..failover });
        }
    }

    /// `sentinelFailoverReconfNextSlave` with `parallel-syncs 1`, and `sentinelFailoverDetectEnd`.
    fn reconfigure(&mut self, promoted: Id, is_overdue: bool, world: &mut World) {
        let (old, now_us) = (self.view.primary, world.now_us);
        let is_left = |(id, instance): &(&Id, &mut Instance)| {
            let is_done = instance
                .report
                .as_ref()
                .is_some_and(|it| it.upstream == Some(promoted) && it.unlinked_us == 0)
                || instance.reconfigured_at_us.is_some_and(|at_us| now_us - at_us > 10 * SECOND);
            ![old, promoted].contains(id) && !instance.is_down && !is_done
        };
        let mut left: Vec<_> = self.instances.iter_mut().filter(is_left).collect();
        let is_over = left.is_empty() || is_overdue;
        if is_overdue || left.iter().all(|(_, instance)| instance.reconfigured_at_us.is_none()) {
            let reachable = left.iter_mut().filter(|(_, instance)| instance.link.is_some());
            for (id, instance) in reachable.take(if is_overdue { usize::MAX } else { 1 }) {
                instance.reconfigured_at_us = Some(now_us);
                instance.send(self.id, **id, Request::ReplicaOf(Some(promoted)), world);
            }
        }
        if is_over && !self.instances[&promoted].is_down {
            self.switch(promoted, world);
        }
    }

    /// `sentinelResetMasterAndChangeAddress`: it keeps every address, and connects to each anew.
    fn switch(&mut self, primary: Id, world: &mut World) {
        self.close_links(world);
        let published_at_us = self.primary().published_at_us;
        self.instances.values_mut().for_each(|instance| *instance = Instance::new(world.now_us));
        self.instances.insert(primary, Instance { published_at_us, ..Instance::new(world.now_us) });
        self.view.primary = primary;
        world.trace(self.id, self.view);
        self.failover = None;
        self.failover_start_us = LONG_AGO;
    }

    /// `sentinelRefreshInstanceInfo`
    fn on_info(&mut self, server: Id, report: Report, world: &mut World) {
        let (primary, now_us) = (self.view.primary, world.now_us);
        for &replica in report.replicas.iter().filter(|_| server == primary) {
            self.instances.entry(replica).or_insert_with(|| Instance::new(now_us));
        }
        let looks_sane = !self.primary().is_down
            && self.primary().follows().is_none()
            && now_us - self.primary().info_at_us < 2 * INFO_PERIOD_US;
        let (instance, upstream) = (self.instances.get_mut(&server).unwrap(), report.upstream);
        if instance.report.replace(report).is_some_and(|last| last.upstream != upstream) {
            instance.role_since_us = now_us;
        }
        instance.info_at_us = now_us;
        match &mut self.failover {
            Some(failover)
                if failover.stage == Stage::WaitPromotion(server) && upstream.is_none() =>
            {
                (failover.stage, failover.stage_since_us) = (Stage::Reconfigure(server), now_us);
                self.view.epoch = failover.epoch;
                self.peers_greeted_at_us = LONG_AGO;
                self.instances
                    .values_mut()
                    .for_each(|instance| instance.published_at_us = LONG_AGO);
            }
            Some(Failover { stage: Stage::Reconfigure(id), .. }) if *id == server => {}
            _ if server != primary && upstream != Some(primary) && looks_sane => {
                let wait_us = match upstream {
                    None => 4 * world.setup.hello_period_us,
                    Some(_) => world.setup.failover_timeout_us,
                };
                if now_us - instance.role_since_us.max(instance.down_since_us) > wait_us {
                    instance.send(self.id, server, Request::ReplicaOf(Some(primary)), world);
                }
            }
            _ => {}
        }
    }

    fn on_reply(&mut self, from: Id, link: u64, reply: Reply, world: &mut World) {
        let Some(instance) = self.instances.get_mut(&from).filter(|it| it.link == Some(link))
        else {
            return;
        };
        instance.pending = instance.pending.saturating_sub(1);
        match reply {
            Reply::Reset => instance.link = None,
            Reply::Pong => {
                (instance.unanswered_ping_us, instance.pong_at_us) = (None, world.now_us)
            }
            Reply::Published => instance.published_at_us = world.now_us,
            Reply::Info(report) => self.on_info(from, report, world),
            Reply::Done | Reply::IsDown { .. } => {}
        }
    }

    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World) {
        if let Packet::Tick = packet {
            let delay_us = world.pick(50 * MS..100 * MS);
            world.deliver_after(delay_us, self.id, self.id, Packet::Tick);
        }
        match packet {
            _ if !self.is_up => {}
            Packet::Tick => self.tick(world),
            Packet::ForceFailover
                if self.failover.is_none() && self.select_replica(world).is_some() =>
            {
                self.start_failover(true, world);
            }
            // `sentinelProcessHelloMessage`
            Packet::Request(_, Request::Hello { view, election, .. }) => {
                self.current_epoch = self.current_epoch.max(election);
                if view.epoch > self.view.epoch {
                    self.view.epoch = view.epoch;
                    if view.primary != self.view.primary {
                        self.switch(view.primary, world);
                    }
                }
            }
            Packet::Request(_, Request::IsDown { primary, epoch, wants_vote }) => {
                let is_ours = primary == self.view.primary;
                if is_ours && wants_vote {
                    self.vote_for(from, epoch, world);
                }
                let (is_down, vote) = (
                    is_ours && self.primary().is_down,
                    self.vote.filter(|_| is_ours && wants_vote),
                );
                world.send(self.id, from, Packet::Reply(0, Reply::IsDown { is_down, vote }));
            }
            Packet::Reply(_, Reply::IsDown { is_down, vote }) => {
                let peer = self.peers.get_mut(&from).unwrap();
                *peer = Peer {
                    says_down: is_down,
                    vote: vote.or(peer.vote),
                    replied_at_us: world.now_us,
                };
            }
            Packet::Reply(link, reply) => self.on_reply(from, link, reply, world),
            _ => {}
        }
    }
}
