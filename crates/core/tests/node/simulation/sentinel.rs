//! One of three Sentinels with a quorum of two, at Sentinel's own pace.

use super::world::{FIRST_VOTER, Id, MS, Packet, SECOND, View, World};

const TICK_US: i64 = 100 * MS;
const HELLO_EVERY_US: i64 = 2 * SECOND;
const INFO_EVERY_US: i64 = 10 * SECOND;

#[derive(Clone, Copy, Default)]
struct Watch {
    next_ping_us: i64,
    next_hello_us: i64,
    pong_at_us: i64,
    /// Since when it has reported a role that it should not have.
    miscast_since_us: Option<i64>,
}

#[derive(Clone, Copy)]
enum Failover {
    Standing { until_us: i64 },
    Elected { until_us: i64 },
    Promoting(Id),
    Reconfiguring { until_us: i64 },
}

pub struct Sentinel {
    id: Id,
    view: View,
    watches: [Watch; FIRST_VOTER],
    failover: Option<Failover>,
    /// The last epoch in which it voted or stood.
    epoch: u64,
    /// Having voted, it leaves the failover to the other.
    defers_until_us: i64,
    /// How long it leaves a second primary alone: 8 s from the `INFO` that shows it.
    tolerance_us: i64,
}

impl Sentinel {
    pub fn new(id: Id, view: View, world: &mut World) -> Self {
        let watches = [(); FIRST_VOTER]
            .map(|()| Watch { next_hello_us: world.pick(0..HELLO_EVERY_US), ..Watch::default() });
        let tolerance_us = 8 * SECOND + world.pick(0..INFO_EVERY_US);
        Self {
            id,
            view,
            watches,
            failover: None,
            epoch: view.epoch,
            defers_until_us: 0,
            tolerance_us,
        }
    }

    fn is_silent(&self, server: Id, world: &World) -> bool {
        world.now_us - self.watches[server].pong_at_us > world.setup.detection_us + SECOND
    }

    fn miscast_us(&self, server: Id, world: &World) -> i64 {
        self.watches[server].miscast_since_us.map_or(0, |since_us| world.now_us - since_us)
    }

    fn primary_is_down(&self, world: &World) -> bool {
        self.is_silent(self.view.primary, world)
            || self.miscast_us(self.view.primary, world)
                > world.setup.detection_us + 2 * INFO_EVERY_US
    }

    fn tell_sentinels(&self, packet: &Packet, world: &mut World) {
        for to in world.setup.voters().filter(|&to| to != self.id) {
            world.send(self.id, to, packet.clone());
        }
    }

    fn tick(&mut self, world: &mut World) {
        let (now_us, delay_us) = (world.now_us, world.pick(TICK_US / 2..TICK_US));
        world.deliver_after(delay_us, self.id, self.id, Packet::Tick);
        for server in world.setup.shard() {
            let watch = &mut self.watches[server];
            if now_us >= watch.next_ping_us {
                watch.next_ping_us = now_us + SECOND;
                world.send(self.id, server, Packet::Ping);
            }
            if now_us >= watch.next_hello_us {
                watch.next_hello_us = now_us + HELLO_EVERY_US;
                world.send(self.id, server, Packet::Hello(self.view));
                if server == self.view.primary {
                    self.tell_sentinels(&Packet::Hello(self.view), world);
                }
            }
        }
        match self.failover {
            None if now_us >= self.defers_until_us && self.primary_is_down(world) => {
                self.epoch += 1;
                let until_us = now_us + world.pick(SECOND / 4..SECOND);
                self.failover = Some(Failover::Standing { until_us });
                let (against, epoch) = (self.view.primary, self.epoch);
                self.tell_sentinels(
                    &Packet::VoteRequest { against, epoch, is_forced: false },
                    world,
                );
            }
            Some(Failover::Standing { until_us }) if now_us >= until_us => self.failover = None,
            Some(Failover::Elected { until_us }) if now_us >= until_us => self.promote(world),
            Some(Failover::Reconfiguring { until_us }) if now_us >= until_us => {
                self.switch(self.view, world);
            }
            _ => {}
        }
    }

    fn promote(&mut self, world: &mut World) {
        let mut replicas = [world.setup.favourite].into_iter().chain(world.setup.shard());
        let answers = |id: Id| world.now_us - self.watches[id].pong_at_us < 2 * SECOND;
        let chosen = replicas.find(|&id| id != self.view.primary && answers(id));
        self.failover = chosen.map(Failover::Promoting);
        chosen.inspect(|&id| world.send(self.id, id, Packet::ReplicaOf(None)));
    }

    /// The leader names the new primary at once, and switches when the replicas follow that.
    fn announce(&mut self, primary: Id, world: &mut World) {
        for server in world.setup.shard() {
            self.watches[server].next_hello_us = 0;
            if server != primary && server != self.view.primary {
                world.send(self.id, server, Packet::ReplicaOf(Some(primary)));
            }
        }
        self.view = View { primary, epoch: self.epoch };
        let until_us = world.now_us + world.pick(TICK_US..2 * SECOND);
        self.failover = Some(Failover::Reconfiguring { until_us });
    }

    /// It connects to every server anew, and says nothing for 2 s.
    fn switch(&mut self, view: View, world: &mut World) {
        (self.view, self.epoch, self.failover) = (view, self.epoch.max(view.epoch), None);
        let (pong_at_us, next_hello_us) = (world.now_us, world.now_us + HELLO_EVERY_US);
        for server in world.setup.shard() {
            self.watches[server] = Watch { pong_at_us, next_hello_us, ..Watch::default() };
            world.send(self.id, server, Packet::Connect);
        }
    }

    fn hear_pong(&mut self, server: Id, is_primary: bool, world: &mut World) {
        if world.now_us - self.watches[server].pong_at_us > world.setup.detection_us / 2 + SECOND {
            world.send(self.id, server, Packet::Connect);
        }
        let watch = &mut self.watches[server];
        watch.pong_at_us = world.now_us;
        watch.miscast_since_us = (is_primary != (server == self.view.primary))
            .then(|| watch.miscast_since_us.unwrap_or(world.now_us));
        let primary_is_sane = !self.is_silent(self.view.primary, world)
            && self.watches[self.view.primary].miscast_since_us.is_none();
        match self.failover {
            Some(Failover::Promoting(id)) if id == server && is_primary => self.announce(id, world),
            None if primary_is_sane && self.miscast_us(server, world) > self.tolerance_us => {
                world.send(self.id, server, Packet::ReplicaOf(Some(self.view.primary)));
            }
            _ => {}
        }
    }

    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World) {
        let is_free = matches!(self.failover, None | Some(Failover::Standing { .. }));
        match packet {
            Packet::Tick => self.tick(world),
            Packet::Pong { is_primary } => self.hear_pong(from, is_primary, world),
            Packet::Hello(view) if view.epoch > self.view.epoch => self.switch(view, world),
            Packet::ForceFailover => {
                self.epoch += 1;
                self.promote(world);
            }
            Packet::VoteRequest { against, epoch, .. } => {
                let agrees = against == self.view.primary && self.primary_is_down(world);
                if agrees && is_free && epoch > self.epoch && world.now_us >= self.defers_until_us {
                    (self.epoch, self.failover) = (epoch, None);
                    self.defers_until_us = world.now_us + 5 * SECOND;
                    world.send(self.id, from, Packet::Vote { epoch });
                }
            }
            Packet::Vote { epoch } if epoch == self.epoch && is_free && self.failover.is_some() => {
                let until_us = world.now_us + world.pick(TICK_US..4 * TICK_US);
                self.failover = Some(Failover::Elected { until_us });
            }
            _ => {}
        }
    }
}
