//! A server with the module: a real [`Leadership`], driven as the engine drives it.

use std::collections::VecDeque;

use redis_semaphore_core::leadership::{Outgoing, SentinelConfig, Hello, LastRun, Message, KnownSentinels};
use redis_semaphore_core::{Leadership, Name, Now, Reason, Ttl};

use super::bus::{Bus, SEMAPHORE};
use super::history::{Answer, History};
use super::replication::{News, Replication};
use super::world::{
    GRACE_MS, Guard, Id, Item, MS, NAMES, OUTSIDE, Packet, SECOND, TTL_MS, View, World,
};

const TICK_US: i64 = 100 * MS;
/// How long the scheduler holds an answer back before it gives up.
const HOLD_US: i64 = 3 * SECOND;

/// The module's file.
#[derive(Clone, Default)]
pub struct File {
    long_leases: usize,
    known_sentinels: Option<KnownSentinels>,
}

pub struct Server {
    id: Id,
    pub is_up: bool,
    pub wall_clock_lead_us: i64,
    pub replication: Replication,
    pub bus: Option<Bus>,
    pub file: File,
    leadership: Leadership,
    name: Name,
    /// The client on this server's side that has the ordinary lease.
    holder: Option<usize>,
    held: VecDeque<(i64, Answer)>,
    asked_until_us: i64,
    layout_read_us: i64,
    housekeeping_is_due: bool,
}

impl Server {
    /// It comes up with no data, in the role and with the file that it last had.
    pub fn start(
        id: Id,
        (upstream, bus, file): (Option<Id>, Option<Bus>, File),
        last_run: LastRun,
        world: &mut World,
    ) -> Self {
        let now = clock(0, world);
        let mut leadership = Leadership::new(GRACE_MS, upstream.is_none(), bus.is_some(), now);
        leadership.set_tick_us(TICK_US);
        let mut replication = Replication::new(id, upstream, world);
        if upstream.is_none() {
            let reason = last_run.reason_for_grace(true);
            leadership.started(reason, now.steady_us, file.known_sentinels.clone(), now);
            replication.keys.long_leases = file.long_leases;
        }
        Self {
            id,
            is_up: true,
            wall_clock_lead_us: 0,
            replication,
            bus,
            file,
            leadership,
            name: Name::new(0, SEMAPHORE),
            holder: None,
            held: VecDeque::new(),
            asked_until_us: 0,
            layout_read_us: -SECOND,
            housekeeping_is_due: true,
        }
    }

    /// One turn of the event loop.
    pub fn handle(&mut self, from: Id, packet: Packet, world: &mut World, history: &mut History) {
        match packet {
            Packet::Tick => world.deliver_after(TICK_US, self.id, self.id, Packet::Tick),
            Packet::ClientsTurn => {
                let delay_us = world.pick(MS..600 * MS);
                world.deliver_after(delay_us, OUTSIDE, self.id, Packet::ClientsTurn);
            }
            _ => {}
        }
        if !self.is_up {
            return;
        }
        let now = self.now(world);
        match packet {
            Packet::Tick => {
                self.housekeeping_is_due = true;
                self.replication.tick(world);
                self.bus.iter_mut().for_each(|bus| bus.tick(world));
                if self.serves(world) && self.may_grant(now, world) {
                    history.service.is_open(now.steady_us);
                }
            }
            Packet::ClientsTurn if self.serves(world) => self.serve_clients(now, world, history),
            Packet::Connect => self.leadership.on_sentinel_connected(),
            Packet::Hello(view) => {
                self.leadership.on_hello(hello(from, view), now);
                self.replication.append(Item::Hello(from, view), world);
            }
            Packet::Ping => {
                world.send(
                    self.id,
                    from,
                    Packet::Pong { is_primary: self.replication.is_primary() },
                );
            }
            Packet::ReplicaOf(upstream) => {
                if upstream.is_none() {
                    self.leadership.on_replicaof_no_one(now);
                }
                self.replication.follow(upstream, world);
                // Sentinel also has every connection closed, so all of them connect anew.
                world.deliver_after(TICK_US, from, self.id, Packet::Connect);
            }
            Packet::Module(message) => self.receive(from, message, now, world),
            Packet::Gossip { .. }
            | Packet::VoteRequest { .. }
            | Packet::Vote { .. }
            | Packet::ForceFailover => {
                let bus = self.bus.as_mut().expect("only a cluster has a bus");
                if let Some(primary) = bus.handle(from, packet, world) {
                    self.replication.follow(Some(primary).filter(|&id| id != self.id), world);
                }
            }
            _ => self.replication.handle(from, packet, world),
        }
        self.take_news(now, world);
        if self.housekeeping_is_due {
            self.keep_house(world);
        }
        self.end_turn(world, history);
    }

    fn now(&mut self, world: &mut World) -> Now {
        let now = clock(self.wall_clock_lead_us, world);
        self.housekeeping_is_due |= self.leadership.follow_clock(now).is_some();
        self.housekeeping_is_due |= self.leadership.wake(now);
        if world.setup.ignored == Some(Guard::ClockLag) {
            now
        } else {
            self.leadership.with_lag(now)
        }
    }

    fn take_news(&mut self, now: Now, world: &mut World) {
        for news in std::mem::take(&mut self.replication.news) {
            match news {
                News::Promoted(inherited) => {
                    self.leadership.promoted(inherited, now);
                    self.layout_read_us = -SECOND;
                }
                News::Demoted(at) => {
                    self.leadership.demoted(at, now);
                    self.held.clear();
                    self.holder = None;
                }
                News::ReplicaJoined => {
                    self.look_at_replicas(now);
                    self.leadership.must_tell_replicas();
                }
                News::ReplicaLeft => self.look_at_replicas(now),
                News::FailoverRequest(at) => self.leadership.on_failover_request(at),
                News::Item(Item::GraceNotice(notice)) => self.leadership.on_grace_notice(notice, now),
                News::Item(Item::Hello(from, view)) => {
                    self.leadership.on_hello(hello(from, view), now);
                    continue;
                }
                News::Item(_) => continue,
            }
            self.housekeeping_is_due = true;
        }
        self.carry_out_actions(world);
    }

    fn keep_house(&mut self, world: &mut World) {
        let now = self.now(world);
        self.housekeeping_is_due = false;
        let is_watched =
            self.leadership.awaits_slots() || self.leadership.longest_grace(now).is_some();
        self.refresh_layout(if is_watched { 190 * MS } else { 990 * MS }, now, world);
        if self.leadership.has_replicas() {
            self.look_at_replicas(now);
        }
        self.leadership.tick(now);
        self.carry_out_actions(world);
        self.leadership.longest_pause(now);
        self.file.known_sentinels = self.leadership.known_sentinels();
        self.note_long_leases();
    }

    fn note_long_leases(&mut self) {
        if self.replication.is_primary() {
            self.file.long_leases = self.replication.keys.long_leases;
        }
    }

    fn look_at_replicas(&mut self, now: Now) {
        self.leadership.on_replicas(self.replication.offset, &self.replication.online(now), now);
    }

    fn refresh_layout(&mut self, oldest_us: i64, now: Now, world: &World) {
        let is_due = now.steady_us - self.layout_read_us >= oldest_us;
        if let Some(bus) = self.bus.as_ref().filter(|_| is_due) {
            self.layout_read_us = now.steady_us;
            self.leadership.on_layout(bus.layout(world));
        }
    }

    fn receive(&mut self, from: Id, message: Message, now: Now, world: &mut World) {
        let sender = NAMES[from];
        if matches!(message, Message::Question { .. } | Message::Grace { .. }) {
            let is_known = self.leadership.layout().owner(sender).is_some();
            self.refresh_layout(if is_known { 90 * MS } else { 0 }, now, world);
        }
        self.housekeeping_is_due |= matches!(message, Message::StoodDown { .. });
        self.leadership.receive(sender, message, now);
    }

    fn carry_out_actions(&mut self, world: &mut World) {
        for action in self.leadership.take_outgoing() {
            match action {
                Outgoing::AskReplicas => _ = self.replication.append(Item::GetAck, world),
                Outgoing::TellReplicas { left_ms } => {
                    if !self.replication.append(self.replication.notice(left_ms), world) {
                        self.leadership.must_tell_replicas();
                    }
                }
                Outgoing::Send(node, message) => {
                    let is_meant = |&to: &Id| {
                        to != self.id && node.as_deref().is_none_or(|node| node == NAMES[to])
                    };
                    for to in world.setup.nodes().filter(is_meant) {
                        world.send(self.id, to, Packet::Module(message.clone()));
                    }
                }
            }
        }
    }

    fn end_turn(&mut self, world: &mut World, history: &mut History) {
        let Some(&(latest_us, _)) = self.held.back() else { return };
        let now = self.now(world);
        let is_new = latest_us >= std::mem::replace(&mut self.asked_until_us, now.steady_us);
        if self.leadership.has_replicas() {
            self.look_at_replicas(now);
            if is_new {
                self.leadership.must_confirm(self.replication.offset, now);
                self.carry_out_actions(world);
            }
        }
        let confirmed_us = match world.setup.ignored {
            Some(Guard::Confirmation) => i64::MAX,
            _ => self.leadership.confirmed_us(now),
        };
        while let Some(&(sent_us, answer)) = self.held.front() {
            if sent_us < confirmed_us {
                history.answer(answer, sent_us, now.steady_us);
            } else if now.steady_us - sent_us < HOLD_US {
                break;
            } else if let Answer::Ordinary { .. } = answer {
                history.service.failed_refreshes += 1;
            }
            history.service.has_held_back(sent_us, now.steady_us);
            self.held.pop_front();
        }
    }

    fn serves(&self, world: &World) -> bool {
        self.replication.takes_writes()
            && self.bus.as_ref().is_none_or(|bus| bus.serves_slot(world))
    }

    fn may_grant(&mut self, now: Now, world: &World) -> bool {
        let pause = self.leadership.context(&self.name, Ttl::Millis(TTL_MS), now).pause;
        pause.is_none_or(|pause| {
            let guard = if pause.reason == Reason::RoleInDoubt { Guard::Doubt } else { Guard::Grace };
            world.setup.ignored == Some(guard)
        })
    }

    /// Each server has clients of its own, who take whatever it gives and never look elsewhere.
    fn serve_clients(&mut self, now: Now, world: &mut World, history: &mut History) {
        let (sent_us, may_grant) = (now.steady_us, self.may_grant(now, world));
        let keys = &mut self.replication.keys;
        let live = keys.ordinary.filter(|&(_, expiry)| expiry > now.lapsed_until());
        // Now and then a holder stops refreshing, and uses its lease to the end.
        self.holder.take_if(|_| world.chance(0.01));
        if self.holder.take_if(|&mut holder| live.is_none_or(|(id, _)| id != holder)).is_some() {
            history.service.failed_refreshes += 1;
        }
        if live.is_none() && may_grant {
            self.holder = Some(history.new_holder());
        }
        let mut has_written = false;
        if let Some(holder) = self.holder {
            let is_in_doubt =
                self.leadership.doubt(now).is_some() && world.setup.ignored != Some(Guard::Doubt);
            if !is_in_doubt {
                history.answer(Answer::Ordinary { holder }, sent_us, sent_us);
            } else if self.leadership.doubt_is_young(now) {
                self.held.push_back((sent_us, Answer::Ordinary { holder }));
            } else {
                history.service.failed_refreshes += 1;
                return;
            }
            keys.ordinary = Some((holder, now.unix_ms() + TTL_MS));
            has_written = true;
        }
        if may_grant && world.chance(world.setup.long_share) {
            self.held.push_back((sent_us, Answer::Long { mutex: keys.long_leases }));
            keys.long_leases += 1;
            has_written = true;
        }
        if has_written {
            self.replication.append(Item::Write, world);
            self.note_long_leases();
        }
    }
}

/// No two readings are the same.
fn clock(wall_clock_lead_us: i64, world: &mut World) -> Now {
    world.now_us += 1;
    let unix_us = 1_800_000_000 * SECOND + world.now_us + wall_clock_lead_us;
    Now { unix_us, steady_us: world.now_us, lag_ms: 0 }
}

fn hello(sentinel: Id, View { primary, epoch }: View) -> Hello {
    let config = SentinelConfig { address: NAMES[primary].into(), epoch };
    Hello { sentinel: NAMES[sentinel].into(), config, election: epoch }
}
