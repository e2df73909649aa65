//! The connections: three to each server, however many waits and leases there are.
//!
//! Commands on a link are pipelined, and their replies come in order. A link opens when it is first needed,
//! and is closed when it owes replies and none comes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::timers::Timer;
use super::timing::REPLY_TIMEOUT;
use super::{Action, Expected, Failure, Lane, LinkId, Rules, ServerId, TaskId};
use crate::error::Error;
use crate::layout::{Address, Peer};
use crate::resp::Reply;

const LANES: [Lane; 3] = [Lane::General, Lane::KeepAlive, Lane::Listener];
/// How many connections in a row may reach a replica before an address is taken to lead nowhere else. A load
/// balancer may spread them over a primary and its replicas.
const MOST_REDIALS: u32 = 100;

pub struct Server {
    pub peer: Peer,
    links: [Option<Link>; 3],
    pub inbox: Option<Inbox>,
    /// How many connections have reached a replica since an inbox last opened.
    pub redials: u32,
}

struct Link {
    id: LinkId,
    is_connected: bool,
    has_replied: bool,
    unsent: Vec<u8>,
    owed: VecDeque<Expected>,
    /// The shortest timeout of the commands that were sent since it was last idle.
    timeout: Duration,
    /// When it last made progress, or began to owe a reply.
    quiet_since: Instant,
}

/// The driver's side.
impl Rules {
    /// The bytes to send, from which the driver removes what it has sent.
    pub fn unsent(&mut self, link: LinkId) -> Option<&mut Vec<u8>> {
        self.link(link).map(|link| &mut link.unsent)
    }

    /// One step of opening the link has succeeded, such as the TLS handshake.
    pub fn on_progress(&mut self, link: LinkId) {
        let now = self.now;
        if let Some(link) = self.link(link) {
            link.quiet_since = now;
            self.heard_at = now;
        }
    }

    pub fn on_connected(&mut self, link: LinkId) {
        self.on_progress(link);
        if let Some(link) = self.link(link) {
            link.is_connected = true;
        }
    }

    pub fn on_reply(&mut self, id: LinkId, reply: Reply) {
        self.on_progress(id);
        let Some(link) = self.link(id).filter(|_| !reply.is_push()) else { return };
        link.has_replied = true;
        let (expected, LinkId { server, lane, .. }) = (link.owed.pop_front(), id);
        let outcome = match reply.error() {
            Some(text) => Err(Error::from_reply(text, &self.servers[server].peer)),
            None => Ok(reply),
        };
        match expected {
            Some(Expected::Hello(inbox)) => self.on_hello(server, lane, inbox, outcome),
            Some(Expected::FirstListen(inbox)) => self.on_first_listen(server, inbox, outcome),
            Some(Expected::Events) => self.on_events(server, outcome),
            Some(Expected::Acquire(claim)) => self.on_acquire_reply(server, claim, outcome),
            Some(Expected::Task(task)) => self.on_task_reply(server, lane, task, outcome),
            None => {
                let unasked = Error::Protocol("the server answered what nobody asked".into());
                self.close_link(server, lane, outcome.err().unwrap_or(unasked));
            }
        }
    }

    /// The link could not be opened, or has broken.
    pub fn on_closed(&mut self, id: LinkId, mut error: Error) {
        let Some(link) = self.link(id) else { return };
        let was_shut_out = link.is_connected && !link.has_replied;
        if let Error::Unreachable { reason, .. } = &mut error
            && was_shut_out
            && !self.routing.is_established
        {
            *reason += ", before any reply. A proxy such as twemproxy does that to HELLO and the SEM.* commands: \
                connect to the server itself. If that takes only TLS, write rediss://";
        }
        self.close_link(id.server, id.lane, error);
    }

    fn link(&mut self, id: LinkId) -> Option<&mut Link> {
        self.servers[id.server].links[id.lane as usize].as_mut().filter(|link| link.id == id)
    }
}

/// The rules' side.
impl Rules {
    pub(super) fn server_at(&mut self, address: &Address, is_sentinel: bool) -> ServerId {
        let is_it = |server: &Server| {
            server.peer.address == *address && server.peer.is_sentinel == is_sentinel
        };
        self.servers.iter().position(is_it).unwrap_or_else(|| {
            let peer = Peer { address: address.clone(), is_sentinel };
            self.servers.push(Server { peer, links: Default::default(), inbox: None, redials: 0 });
            self.servers.len() - 1
        })
    }

    /// How long a link may be silent, unless a command needs its reply sooner.
    pub(super) fn reply_timeout(&self) -> Duration {
        self.timeouts.socket.unwrap_or_default().max(REPLY_TIMEOUT)
    }

    /// Sends [`Self::command`]. `timeout` bounds the link's silence and not this one reply, so a long pipeline
    /// that keeps moving never times out.
    pub(super) fn send(
        &mut self,
        server: ServerId,
        lane: Lane,
        expected: Expected,
        timeout: Duration,
    ) {
        if self.servers[server].links[lane as usize].is_none() {
            self.connect(server, lane);
        }
        let link =
            self.servers[server].links[lane as usize].as_mut().expect("it has just been made");
        let was_idle = link.owed.is_empty();
        if was_idle {
            link.quiet_since = self.now;
            link.timeout = timeout;
        } else if timeout < link.timeout {
            // The silence so far doesn't count against the shorter timeout.
            link.timeout = link.timeout.min(self.now - link.quiet_since + timeout);
        }
        if link.unsent.is_empty() {
            self.actions.push_back(Action::Send { link: link.id, was_idle });
        }
        self.command.write_to(&mut link.unsent);
        link.owed.push_back(expected);
        self.timers.set_no_later_than(Timer::Link(server, lane), link.quiet_since + link.timeout);
    }

    fn connect(&mut self, server: ServerId, lane: Lane) {
        let id = LinkId { serial: self.next_id(), server, lane };
        self.actions.push_back(Action::Connect(id, self.servers[server].peer.clone()));
        self.servers[server].links[lane as usize] = Some(Link {
            id,
            is_connected: false,
            has_replied: false,
            unsent: Vec::new(),
            owed: VecDeque::new(),
            timeout: REPLY_TIMEOUT,
            quiet_since: self.now,
        });
    }

    pub(super) fn quiet_since(&self, server: ServerId, lane: Lane) -> Option<Instant> {
        self.servers[server].links[lane as usize].as_ref().map(|link| link.quiet_since)
    }

    pub(super) fn silence_of(&self, server: Option<ServerId>) -> Error {
        let address = server.map(|server| self.servers[server].peer.address.to_string());
        Error::unreachable(address.as_deref().unwrap_or("the server"), "no reply in time")
    }

    pub(super) fn on_link_timer(&mut self, server: ServerId, lane: Lane) {
        let link = self.servers[server].links[lane as usize].as_ref();
        match link.filter(|link| !link.owed.is_empty()).map(|link| link.quiet_since + link.timeout)
        {
            Some(at) if at <= self.now => {
                self.close_link(server, lane, self.silence_of(Some(server)))
            }
            Some(at) => self.timers.set(Timer::Link(server, lane), at),
            None => {}
        }
    }

    /// After a link has reached a replica, says whether a new one to the same address is worth a try at once.
    pub(super) fn may_redial(&mut self, server: ServerId) -> bool {
        let redials = &mut self.servers[server].redials;
        *redials = redials.saturating_add(1);
        *redials <= MOST_REDIALS && self.routing.is_fixed()
    }

    /// Closes one link, and the inbox too if the client can no longer tell what that holds.
    pub(super) fn close_link(&mut self, server: ServerId, lane: Lane, error: Error) {
        let Server { links, inbox, .. } = &self.servers[server];
        let Some(link) = &links[lane as usize] else { return };
        let failure = Failure { error, was_sent: link.is_connected };
        let concerns_inbox = |expected: &Expected| match expected {
            Expected::Task(_) => false,
            Expected::Hello(serial) => inbox.as_ref().is_some_and(|inbox| inbox.serial == *serial),
            _ => true,
        };
        if lane == Lane::Listener || link.owed.iter().any(concerns_inbox) {
            self.close_inbox(server, Some(lane), failure);
        } else {
            let tasks = self.disconnect(server, lane);
            self.fail_tasks(tasks, &failure.error);
        }
    }

    pub(super) fn close_all(&mut self, server: ServerId, error: Error) {
        self.close_inbox(server, None, error.into());
    }

    /// Closes the inbox, and this lane or else all. The server then cancels the waits, takes back the grants
    /// that it has not delivered, and refuses any acquire that is still on its way.
    pub(super) fn close_inbox(&mut self, server: ServerId, lane: Option<Lane>, failure: Failure) {
        let inbox = self.servers[server].inbox.take();
        // What broke one link of an open inbox has most likely broken the others, perhaps silently.
        let was_open = inbox.as_ref().is_some_and(Inbox::is_open);
        let is_closed = |other: &Lane| {
            was_open || *other == Lane::Listener || lane.is_none_or(|it| it == *other)
        };
        let mut tasks = Vec::new();
        for lane in LANES.into_iter().filter(is_closed) {
            tasks.extend(self.disconnect(server, lane));
        }
        let was_demoted = failure.error.is_demotion();
        let failure = match failure.error {
            Error::Unreachable { .. } if was_open => failure.error.into(),
            // Whatever the cause, nobody knows what became of the commands in flight.
            error if was_open => Error::unreachable(
                &self.servers[server].peer.address,
                format!("its inbox closed: {error}"),
            )
            .into(),
            _ => failure,
        };
        if inbox.is_some() {
            tasks.extend(
                self.tasks_that_await_confirmation(server).into_iter().map(|task| (task, true)),
            );
            self.on_inbox_closed(server, &failure, was_demoted);
        }
        self.fail_tasks(tasks, &failure.error);
    }

    /// Gives the tasks whose replies the link owed, and for each whether it may have been sent.
    pub(super) fn disconnect(&mut self, server: ServerId, lane: Lane) -> Vec<(TaskId, bool)> {
        let Some(link) = self.servers[server].links[lane as usize].take() else {
            return Vec::new();
        };
        self.timers.clear(Timer::Link(server, lane));
        self.actions.push_back(Action::Disconnect(link.id));
        let task = |expected| match expected {
            Expected::Task(task) => Some((task, link.is_connected)),
            _ => None,
        };
        link.owed.iter().copied().filter_map(task).collect()
    }

    pub(super) fn fail_tasks(&mut self, tasks: Vec<(TaskId, bool)>, error: &Error) {
        for (task, was_sent) in tasks {
            self.on_task_failure(task, Failure { error: error.clone(), was_sent });
        }
    }

    /// Closes every link, when nothing is under way on any.
    pub(super) fn hang_up(&mut self) {
        for server in 0..self.servers.len() {
            self.servers[server].inbox = None;
            for lane in LANES {
                self.disconnect(server, lane);
            }
        }
    }
}
