//! A server's inbox, through which waits get their outcomes, holders their notices, and tasks the replies that
//! the server had to confirm.
//!
//! An acquire's *reply* is either its *outcome* or `WAITING`, in which case the outcome comes later as an
//! *event*. Replies and events come over different links, so an event may overtake its acquire's `WAITING`.
//! Each `WAITING` has exactly one outcome, and an owner's outcomes come in the order of its acquires, which is
//! enough to pair them.

use std::collections::VecDeque;
use std::mem::{replace, take};
use std::time::Instant;

use bstr::BString;
use rand::Rng;
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::claim::{Notice, Stage};
use super::timing::{LINGER, LISTEN_FOR, LONGEST_GAP};
use super::{ClaimId, Expected, Failure, Lane, Rules, ServerId, TaskId};
use crate::error::{Error, Loss, Result};
use crate::hello::Hello;
use crate::resp::Reply;

/// The first module that has windows, and whose refreshes, resizes and releases take `INBOX`: 0.3.0.
const OLDEST_MODULE: u64 = 300;

pub struct Inbox {
    pub serial: u64,
    pub name: String,
    /// How many links have yet to show that they reach a primary. All three are tried, so that no lease is
    /// taken that couldn't be refreshed.
    unready: usize,
    /// The claims that wait for it to open.
    pub joining: Vec<ClaimId>,
    /// When the last two `SEM.LISTEN`s were sent.
    earlier_listen: Instant,
    last_listen: Instant,
    /// The outcomes that have overtaken their `WAITING`, by name and owner.
    early: FxHashMap<(BString, BString), VecDeque<Result<Vec<u8>>>>,
}

impl Inbox {
    pub fn is_open(&self) -> bool {
        self.unready == 0
    }

    pub fn take_early_outcome(&mut self, name: &[u8], owner: &[u8]) -> Option<Result<Vec<u8>>> {
        if self.early.is_empty() {
            return None;
        }
        let key = (name.into(), owner.into());
        let outcomes = self.early.get_mut(&key)?;
        let outcome = outcomes.pop_front();
        if outcomes.is_empty() {
            self.early.remove(&key);
        }
        outcome
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    event: &'a [u8],
    name: &'a [u8],
    owner: &'a [u8],
    /// What the call would have replied.
    #[serde(borrow, alias = "grant", alias = "refusal")]
    reply: Option<Reply<'a>>,
    error: Option<&'a [u8]>,
    token: Option<u64>,
    tag: Option<u64>,
}

/// Opening.
impl Rules {
    /// The server's inbox, which this begins to open if there is none.
    pub(super) fn inbox(&mut self, server: ServerId) -> &mut Inbox {
        if self.servers[server].inbox.is_none() {
            self.servers[server].inbox = Some(Inbox {
                serial: self.next_id(),
                name: format!("{:032x}", self.random.random::<u128>()),
                unready: 3,
                joining: Vec::new(),
                earlier_listen: self.now,
                last_listen: self.now,
                early: FxHashMap::default(),
            });
            for lane in [Lane::General, Lane::KeepAlive, Lane::Listener] {
                self.greet(server, lane);
            }
        }
        self.servers[server].inbox.as_mut().expect("it has just been made")
    }

    fn greet(&mut self, server: ServerId, lane: Lane) {
        let inbox = self.inbox(server);
        let (serial, name) = (inbox.serial, inbox.name.clone());
        self.command.clear();
        self.command.add("HELLO");
        self.send(server, lane, Expected::Hello(serial), self.reply_timeout());
        if lane == Lane::Listener {
            self.command.clear();
            self.command.add(("SEM.LISTEN", name.as_str()));
            self.send(server, lane, Expected::FirstListen(serial), self.reply_timeout());
        }
    }

    fn is_opening(&self, server: ServerId, serial: u64) -> bool {
        self.servers[server].inbox.as_ref().is_some_and(|inbox| inbox.serial == serial)
    }

    pub(super) fn on_hello(
        &mut self,
        server: ServerId,
        lane: Lane,
        serial: u64,
        reply: Result<Reply>,
    ) {
        if !self.is_opening(server, serial) {
            return;
        }
        let error = match reply.and_then(Reply::read::<Hello>) {
            Err(error) => error,
            Ok(hello) if hello.is_replica() => return self.on_replica_reached(server, lane),
            Ok(hello) => match hello.module_number() {
                None => Error::NoModule,
                Some(..OLDEST_MODULE) => Error::OldModule,
                Some(_) if lane == Lane::Listener => return,
                Some(_) => return self.on_link_ready(server),
            },
        };
        self.close_inbox(server, Some(lane), error.into());
    }

    fn on_replica_reached(&mut self, server: ServerId, lane: Lane) {
        let address = &self.servers[server].peer.address;
        let cure = "give the URL the primary's address, or the Sentinels' with ?sentinel=SERVICE";
        let error = Error::server("READONLY", format!("{address} leads to a replica: {cure}"));
        if self.may_redial(server) {
            let tasks = self.disconnect(server, lane);
            self.greet(server, lane);
            self.fail_tasks(tasks, &error);
        } else {
            self.close_inbox(server, None, error.into());
        }
    }

    pub(super) fn on_first_listen(&mut self, server: ServerId, serial: u64, reply: Result<Reply>) {
        match reply {
            _ if !self.is_opening(server, serial) => {}
            // A refresh may have used the inbox already, so there can be events.
            Ok(events) => self.on_events(server, Ok(events)),
            Err(error) => self.close_inbox(server, Some(Lane::Listener), error.into()),
        }
        if self.is_opening(server, serial) {
            self.on_link_ready(server);
        }
    }

    fn on_link_ready(&mut self, server: ServerId) {
        let inbox = self.inbox(server);
        inbox.unready -= 1;
        if inbox.is_open() {
            let joining = take(&mut inbox.joining);
            self.routing.is_established = true;
            self.servers[server].redials = 0;
            self.resume_waits(joining, None);
        }
    }
}

/// Listening.
impl Rules {
    pub(super) fn on_events(&mut self, server: ServerId, reply: Result<Reply>) {
        let (now, is_unused) =
            (self.now, self.is_idle() && self.now - self.last_under_way > LINGER);
        let inbox = self.inbox(server);
        let gap = now - replace(&mut inbox.earlier_listen, replace(&mut inbox.last_listen, now));
        let events = match reply.and_then(Reply::read::<Vec<Event>>) {
            Ok(_) if gap > LONGEST_GAP || is_unused => {
                let error =
                    Error::unreachable(&self.servers[server].peer.address, "its inbox closed");
                return self.close_all(server, error);
            }
            Ok(events) => events,
            Err(error) => return self.close_inbox(server, Some(Lane::Listener), error.into()),
        };
        let name = &self.servers[server].inbox.as_ref().expect("it is open").name;
        self.command.clear();
        self.command.add(("SEM.LISTEN", name.as_str())).add(("BLOCK", LISTEN_FOR));
        self.send(server, Lane::Listener, Expected::Events, LISTEN_FOR + self.reply_timeout());
        for event in events {
            self.on_event(server, event);
        }
    }

    fn on_event(&mut self, server: ServerId, event: Event) {
        let outcome = match event.error {
            Some(text) => Err(Error::from_reply(text, &self.servers[server].peer)),
            None => Ok(event.reply.unwrap_or(Reply::NIL)),
        };
        match (event.event, event.tag) {
            (b"granted" | b"refused" | b"failed", _) => {
                self.on_outcome_event(server, &event, outcome)
            }
            (b"confirmed" | b"unconfirmed", Some(tag)) => {
                self.on_task_outcome(TaskId(tag), outcome)
            }
            (b"revoked", _) => self.notify(server, &event, Loss::Revoked),
            (b"ended", _) => self.notify(server, &event, Loss::Ended),
            _ => {}
        }
    }

    fn claims_of(&self, server: ServerId, owner: &[u8]) -> impl Iterator<Item = ClaimId> {
        let all = self.by_owner.get(owner).into_iter().flatten().copied();
        all.filter(move |id| self.claims[id].server == Some(server))
    }

    fn on_outcome_event(&mut self, server: ServerId, event: &Event, outcome: Result<Reply>) {
        let is_queued = |id: &ClaimId| {
            self.claims[id].stage == Stage::Queued && self.claims[id].name() == event.name
        };
        let queued = self.claims_of(server, event.owner).filter(is_queued);
        match queued.min_by_key(|id| self.claims[id].wait.attempt) {
            Some(id) => self.on_outcome(id, outcome),
            None => {
                let early = self.inbox(server).early.entry((event.name.into(), event.owner.into()));
                early.or_default().push_back(outcome.map(|reply| reply.0.to_vec()));
            }
        }
    }

    fn notify(&mut self, server: ServerId, event: &Event, loss: Loss) {
        for id in Vec::from_iter(self.claims_of(server, event.owner)) {
            self.on_notice(
                id,
                Notice { name: event.name.into(), token: event.token, loss: loss.clone() },
            );
        }
    }

    /// The waits start again in a new inbox, with their seniority. Leases go on, but for bound ones.
    pub(super) fn on_inbox_closed(
        &mut self,
        server: ServerId,
        failure: &Failure,
        was_demoted: bool,
    ) {
        let here = self.claims.iter().filter(|(_, claim)| claim.server == Some(server));
        let mut ids = Vec::from_iter(here.map(|(&id, _)| id));
        ids.sort_unstable();
        for id in ids {
            let Some(claim) = self.claims.get_mut(&id) else { continue };
            claim.server = None;
            match claim.stage {
                Stage::Joining | Stage::Asked | Stage::Queued => {
                    self.on_attempt_failure(id, failure.clone())
                }
                // A server that has become a replica can't end the leases that were bound to the inbox.
                _ if claim.has_grant() && claim.options.bind && !was_demoted => {
                    self.lose(id, Loss::Disconnected)
                }
                _ => {}
            }
        }
    }
}
