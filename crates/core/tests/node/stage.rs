//! Drives a server by lines of text.
//!
//! `1> acquire s a block=0` is a command on connection 1, and `1< granted a` its reply. `* wait 5` is
//! something that happens, and `? holders s` a question, whose answer begins with `=`. A line that ends
//! in `&` shares its turn of the event loop with the next. An acquire may name several semaphores, as
//! `s,t*2`: one permit of `s` and two of `t`. `t/1000` counts in a window of that length, and `t@5` has that limit.

use std::collections::{BTreeMap, BTreeSet};

use redis_semaphore_core::leadership::Message;
use redis_semaphore_core::{
    Acquire, Change, Command, Error, Event, EventKind, Grants, InboxEvent, Membership, Outcome,
    Part, Refusal, Reply, Request, Start, Store, Token, Ttl, Update,
};

use crate::server::{
    DEFAULT_TTL_MS, Server, Shorthands, lease, name, refresh, release, request, resize, usual_start,
};

pub struct Stage {
    pub server: Server,
    /// The tokens that a caller has been told of.
    pub delivered: BTreeSet<Token>,
    pub said: Vec<String>,
    /// Each connection's last command.
    asked: BTreeMap<u64, Command>,
}

fn code(error: Error) -> String {
    error.to_string().split(' ').next().unwrap().into()
}

fn option<'a>(words: &[&'a str], key: &str) -> Option<&'a str> {
    words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

fn number(words: &[&str], key: &str) -> Option<i64> {
    option(words, key).map(|value| value.parse().unwrap())
}

fn parse(words: &[&str]) -> Command {
    let (name, lease) = (name(words[1]), || lease(&name(words[1]), words[2]));
    match words[0] {
        "acquire" => Command::Acquire(parse_acquire(words)),
        "refresh" => refresh(lease(), number(words, "ttl").map(Ttl::from_ms_or_minus_one)),
        "resize" => resize(lease(), number(words, "permits").unwrap_or(1)),
        "release" => release(lease()),
        "revoke" => Command::Revoke(lease()),
        "reset" => Command::Reset(name),
        "limit" => {
            let group = option(words, "group").map(|id| id.as_bytes().into());
            Command::SetLimit {
                name,
                group,
                limit: words[2].parse().unwrap(),
                only_if_unset: false,
            }
        }
        "pause" => {
            let group = option(words, "group").map(|id| id.as_bytes().into());
            Command::Pause { name, group, length_ms: words[2].parse().ok() }
        }
        "listen" => Command::Listen {
            inbox: name.bytes().into(),
            most: number(words, "count").unwrap_or(1000) as usize,
            block_ms: number(words, "block"),
        },
        other => panic!("no command {other}"),
    }
}

fn parse_acquire(words: &[&str]) -> Acquire {
    let ttl_ms = number(words, "ttl").unwrap_or(DEFAULT_TTL_MS);
    let common = Request {
        priority: number(words, "priority").unwrap_or(0) as i32,
        slot: words.contains(&"slot"),
        binds: words.contains(&"bind"),
        ..request(number(words, "limit").unwrap_or(1), ttl_ms)
    };
    let part = |part: &str| {
        let mut request = Request { permits: number(words, "permits"), ..common.clone() };
        let mut rest = part;
        while let Some(at) = rest.rfind(['*', '/', '@']) {
            let value = rest[at + 1..].parse().unwrap();
            match &rest[at..=at] {
                "*" => request.permits = Some(value),
                "/" => (request.ttl, request.is_window) = (Ttl::Millis(value), true),
                _ => request.limit = Some(value),
            }
            rest = &rest[..at];
        }
        Part { name: name(rest), request }
    };
    let mut parts: Vec<_> = words[1].split_terminator(',').map(part).collect();
    if let Some(id) = option(words, "group") {
        let weight = number(words, "weight").unwrap_or(1);
        Membership::join(&mut parts, id.as_bytes().into(), number(words, "grouplimit"), weight);
    }
    Acquire {
        owner: words[2].as_bytes().into(),
        parts: parts.into(),
        block_ms: number(words, "block"),
        seniority_ms: number(words, "seniority").unwrap_or(0),
        inbox: option(words, "inbox").map(|inbox| inbox.as_bytes().into()),
        most_waiters: number(words, "maxwaiters"),
        explains: words.contains(&"explain"),
        as_array: words[1].contains(','),
    }
}

impl Stage {
    pub fn new() -> Self {
        let mut server = Server::new();
        server.turn_us = 2;
        server.settle();
        Self { server, delivered: BTreeSet::new(), said: Vec::new(), asked: BTreeMap::new() }
    }

    pub fn play(&mut self, line: &str) {
        self.said.push(line.into());
        self.server.host.pass(1);
        match line.trim_end_matches(" &").split(' ').collect::<Vec<_>>()[..] {
            ["*", ref words @ ..] => self.happen(words),
            ["?", ref words @ ..] => self.ask(words),
            [who, ref words @ ..] => {
                let connection = who.trim_end_matches('>').parse().unwrap();
                let reply = self.command(connection, words);
                self.said.extend(reply.map(|reply| format!("{connection}< {reply}")));
            }
            _ => unreachable!(),
        }
        if !line.ends_with('&') {
            self.server.settle();
        }
        for (connection, outcome) in std::mem::take(&mut self.server.replies) {
            let reply = self.read(connection, outcome);
            self.said.push(format!("{connection}< {reply}"));
        }
    }

    pub fn command(&mut self, connection: u64, words: &[&str]) -> Option<String> {
        let command = parse(words);
        let outcome = self.server.command(connection, &command);
        self.asked.insert(connection, command);
        Some(self.read(connection, outcome?))
    }

    fn read(&mut self, connection: u64, outcome: Outcome) -> String {
        let grants =
            outcome.iter().flat_map(Reply::grants).flat_map(|grants: &Grants| &grants.parts);
        self.delivered.extend(grants.map(|grant| grant.token));
        match (&self.asked[&connection], outcome) {
            (_, Ok(Reply::Waiting)) => "WAITING".into(),
            (Command::Acquire(acquire), outcome) => {
                let word = match outcome {
                    Ok(Reply::Nil) => "refused".into(),
                    Ok(Reply::Refused(refusal)) => explanation(&refusal),
                    Ok(_) => "granted".into(),
                    Err(error) => code(error),
                };
                format!("{word} {}", acquire.owner.escape_ascii())
            }
            (_, Err(error)) => code(error),
            (_, Ok(Reply::Events(events))) => {
                format!("[{}]", events.iter().map(describe).collect::<Vec<_>>().join(", "))
            }
            (Command::Update(Update { change: Change::Release, .. }), Ok(Reply::Integer(0)))
            | (_, Ok(Reply::Nil)) => "nil".into(),
            (Command::Update(Update { change: Change::Release | Change::Refresh(_), .. }), _) => {
                "ok".into()
            }
            (_, Ok(Reply::Integer(number))) => number.to_string(),
            (_, other) => panic!("no words for {other:?}"),
        }
    }

    fn happen(&mut self, words: &[&str]) {
        let (server, amount) = (&mut self.server, || words[1].parse::<i64>().unwrap());
        match *words {
            ["wait", _] => server.wait(amount()),
            ["stall", _] => server.host.pass(amount() * 1000),
            ["step", _] => server.host.step_wall_clock(amount() * 1000),
            ["grace", _] => {
                // What is left of the old primary's grace period comes with a planned switch.
                server.event(Event::Promoted { in_transaction: false });
                let (at, left_ms) = (server.host.inherited.clone(), amount() as u32);
                server.event(Event::Message {
                    sender: "old",
                    message: Message::StoodDown { at, left_ms },
                });
            }
            ["close", _] => server.disconnect(amount() as u64),
            ["unblock", _] => {
                server.call_of(amount() as u64).into_iter().for_each(|it| server.unblock(it))
            }
            ["zrem", text, owner] => {
                server.meddle(&name(text), |keys| keys.remove_owner(owner.as_bytes()))
            }
            ["flush"] => server.flush(),
            ["writes", state] => {
                server.host.refuses_writes = state == "stop";
                server.host.cluster_is_down = false;
            }
            ["disk", state] => server.disk_is_stalled = state == "stalls",
            ["cluster", "forms"] => {
                *server = Server::with(Start { is_cluster: true, ..usual_start() })
            }
            ["cluster", "down"] => server.host.cluster_is_down = true,
            ["demotion"] => {
                server.host.is_replica = true;
                server.event(Event::Demoted);
            }
            ["crash"] => server.restart(),
            _ => panic!("nothing like {words:?} happens"),
        }
    }

    fn ask(&mut self, words: &[&str]) {
        let answer = match *words {
            ["holders", text] => {
                let leases = self.server.status(&name(text)).leases.unwrap();
                let owners: BTreeSet<_> =
                    leases.iter().map(|(owner, _)| owner.escape_ascii().to_string()).collect();
                owners.into_iter().fold(String::new(), |all, owner| all + " " + &owner)
            }
            ["used", text] => format!(" {}", self.server.status(&name(text)).used),
            ["reserved", text] => format!(" {}", self.server.status(&name(text)).reserved),
            ["why", text] => self.server.status(&name(text)).queue.unwrap().iter().fold(
                String::new(),
                |all, it| {
                    let at = it.blocked_by.as_ref().unwrap().bytes().escape_ascii();
                    format!("{all} {}:{}@{at}", it.owner.escape_ascii(), it.reason.word())
                },
            ),
            ["bound"] => format!(" {}", self.server.info().bound_leases),
            ["timer"] => self.server.node.needs().alarm_at_us.map_or(" none", |_| " set").into(),
            _ => panic!("no question {words:?}"),
        };
        self.said.push(format!("={answer}"));
    }
}

/// The time is rounded, since the lines themselves take some.
fn explanation(refusal: &Refusal) -> String {
    let after =
        refusal.retry_after_ms.map_or(String::new(), |ms| format!(" for {}", (ms + 5) / 10 * 10));
    format!("{} at {}{after}:", refusal.reason.word(), refusal.name.bytes().escape_ascii())
}

fn describe(event: &InboxEvent) -> String {
    let word = match event.kind {
        EventKind::Confirmed { .. } | EventKind::Unconfirmed { .. } => {
            unreachable!("no step has INBOX on an update")
        }
        EventKind::Granted(_) => "granted".into(),
        EventKind::Refused(None) => "refused".into(),
        EventKind::Refused(Some(ref refusal)) => explanation(refusal),
        EventKind::Failed(error) => code(error),
        EventKind::Revoked(_) => "revoked".into(),
        EventKind::Ended(_) => "ended".into(),
    };
    format!("{word} {}", event.owner.escape_ascii())
}

/// Plays a transcript, and checks that it comes out as written.
#[track_caller]
pub fn transcript(text: &str) -> Stage {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let mut stage = Stage::new();
    lines
        .iter()
        .filter(|line| !line.contains('<') && !line.starts_with('='))
        .for_each(|line| stage.play(line));
    assert!(stage.said == lines, "it went otherwise:\n{}", stage.said.join("\n"));
    stage
}
