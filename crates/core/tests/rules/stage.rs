//! Drives a scheduler as the module does, by lines of text.
//!
//! `1> acquire s a block=0` is a command on connection 1, and `1< granted a` its reply. `* wait 5` is
//! something that happens, and `? holders s` a question, whose answer begins with `=`. A line that ends
//! in `&` shares its turn of the event loop with the next.

use std::collections::{BTreeMap, BTreeSet};

use redis_semaphore_core::scheduler::{
    Letter, Lookout, News, Note, Obstacle, Recovery, Reply, Response, Site,
};
use redis_semaphore_core::{
    Error, Lease, Name, Now, Pause, Queue, Reason, Scheduler, Store, Terms, Ticket, Token, Ttl,
    View,
};

use crate::memory::Memory;
use crate::rig::START;

/// Longer leases are long.
pub const ORDINARY_MS: i64 = 30_000;
const TICK_US: i64 = 100_000;

#[derive(Default)]
pub struct Keyspace {
    pub semaphores: BTreeMap<Name, Memory>,
    pub now: Now,
    pub obstacle: Option<Obstacle>,
    pause_ends_us: i64,
    version: u64,
}

impl Keyspace {
    pub fn pause(&self) -> Option<Pause> {
        let left_ms = (self.pause_ends_us - self.now.steady_us) / 1000;
        (left_ms > 0).then_some(Pause { left_ms, reason: Reason::Promotion })
    }

    pub fn memory(&mut self, name: &Name) -> &mut Memory {
        let memory = self.semaphores.entry(name.clone()).or_default();
        memory.expire_keys(self.now.unix_ms());
        memory
    }

    pub fn view(&mut self, name: &Name) -> View<'_, Memory> {
        let now = self.now;
        View::open(self.memory(name), now).unwrap()
    }
}

impl Lookout for Keyspace {
    fn keyspace_version(&mut self) -> u64 {
        self.version
    }

    fn next_move_us(&mut self, name: &Name, queue: &Queue) -> Option<i64> {
        let (now, may_grant) = (self.now, self.pause().is_none());
        if matches!(self.obstacle, Some(Obstacle::Final(_) | Obstacle::Redirected(_))) {
            return Some(now.steady_us);
        }
        self.view(name).next_move(queue, may_grant).map(|at| now.steady_us_at(at))
    }

    fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease> {
        self.view(name).lease(owner, None)
    }
}

#[derive(Default)]
pub struct Stage {
    pub scheduler: Scheduler,
    pub keyspace: Keyspace,
    pub parked: BTreeMap<Ticket, u64>,
    pub notes: Vec<Note>,
    /// The tokens that a caller has been told of.
    pub delivered: BTreeSet<Token>,
    pub said: Vec<String>,
    pub failed_visits: usize,
    replicas_lag: bool,
    next_tick_us: i64,
}

pub fn name(text: &str) -> Name {
    Name::new(0, text.as_bytes())
}

fn code(error: Error) -> String {
    error.to_string().split(' ').next().unwrap().into()
}

impl Stage {
    pub fn new() -> Self {
        Self { keyspace: Keyspace { now: START, ..Keyspace::default() }, ..Self::default() }
    }

    pub fn play(&mut self, line: &str) {
        self.said.push(line.into());
        self.pass(1);
        self.keyspace.version += u64::from(!line.starts_with("* wait") && !line.starts_with('?'));
        match line.trim_end_matches(" &").split(' ').collect::<Vec<_>>()[..] {
            ["*", ref words @ ..] => self.happen(words),
            ["?", ref words @ ..] => self.ask(words),
            [who, ref words @ ..] => {
                let connection = who.trim_end_matches('>').parse().unwrap();
                match self.command(connection, words) {
                    Ok(Response::Now(reply)) => self.said.push(format!("{connection}< {reply}")),
                    Ok(Response::Later(ticket)) => _ = self.parked.insert(ticket, connection),
                    Err(error) => self.said.push(format!("{connection}< {}", code(error))),
                }
            }
            _ => unreachable!(),
        }
        if !line.ends_with('&') {
            self.run_turns();
        }
    }

    /// One operation, and the attempts that follow from it. The last few of many are put off.
    pub fn on<T>(
        &mut self,
        names: &[Name],
        action: impl FnOnce(&mut Scheduler, &mut [Site<Memory>]) -> T,
    ) -> T {
        let outcome = self.open(names, action);
        for attempts in 0.. {
            let Some(wait) = self.scheduler.next_attempt() else { break };
            if attempts == 3 {
                self.scheduler.put_off_attempts(wait, self.keyspace.now);
            } else {
                self.open(&wait.names().cloned().collect::<Vec<_>>(), |scheduler, sites| {
                    scheduler.attempt(sites, &wait)
                });
            }
        }
        outcome
    }

    fn open<T>(
        &mut self,
        names: &[Name],
        action: impl FnOnce(&mut Scheduler, &mut [Site<Memory>]) -> T,
    ) -> T {
        let (now, pause, default_ttl) =
            (self.keyspace.now, self.keyspace.pause(), Ttl::Millis(1000));
        let terms = Terms { now, pause, default_ttl, ordinary_ms: ORDINARY_MS, plain_from: None };
        let mut stores: Vec<_> =
            names.iter().map(|name| std::mem::take(self.keyspace.memory(name))).collect();
        let sites =
            names.iter().zip(&mut stores).map(|(name, store)| Site::new(name, store, &terms));
        let outcome = action(&mut self.scheduler, &mut sites.collect::<Vec<_>>());
        self.keyspace.semaphores.extend(names.iter().cloned().zip(stores));
        outcome
    }

    pub fn read(&mut self, letter: &Letter) -> String {
        let owner = letter.owner.escape_ascii();
        self.delivered.extend(letter.grants().map(|(_, grant)| grant.token));
        match letter.news {
            News::Answer(Ok(Some(_))) | News::Grants(_) => format!("granted {owner}"),
            News::Answer(Ok(None)) => format!("refused {owner}"),
            News::Answer(Err(error)) => format!("{} {owner}", code(error)).trim_end().into(),
            News::Number(_) => "ok".into(),
            News::Revoked(_) => format!("revoked {owner}"),
            News::Ended(_) => format!("ended {owner}"),
        }
    }

    pub fn read_events(&mut self, events: &[Letter]) -> String {
        format!(
            "[{}]",
            events.iter().map(|letter| self.read(letter)).collect::<Vec<_>>().join(", ")
        )
    }

    fn happen(&mut self, words: &[&str]) {
        let (now, amount) = (self.keyspace.now, || words[1].parse::<i64>().unwrap());
        match *words {
            ["wait", _] => self.wait(amount() * 1000),
            ["grace", _] => self.keyspace.pause_ends_us = now.steady_us + amount() * 1000,
            ["close", _] => {
                self.scheduler.connection_closed(amount() as u64);
                if let Some(ticket) = self.ticket_of(amount() as u64) {
                    self.parked.remove(&ticket);
                    self.scheduler.call_ended(ticket, true, now);
                }
            }
            ["unblock", _] => {
                self.ticket_of(amount() as u64).into_iter().for_each(|ticket| self.reply(ticket))
            }
            ["zrem", semaphore, owner] => {
                self.keyspace.memory(&name(semaphore)).remove_owner(owner.as_bytes())
            }
            ["flush"] => self.keyspace.semaphores.clear(),
            ["writes", state] => {
                self.keyspace.obstacle = (state == "stop").then_some(Obstacle::NoWrites)
            }
            ["replicas", state] => self.replicas_lag = state == "lag",
            ["cluster", "down"] => {
                self.keyspace.obstacle = Some(Obstacle::Redirected(Error::ClusterDown))
            }
            ["stall", _] => {
                self.pass(amount() * 1000);
                self.scheduler.excuse_listeners(self.keyspace.now);
            }
            ["demotion"] => {
                self.keyspace.obstacle = Some(Obstacle::Final(Error::Demoted));
                self.scheduler.demoted(now);
            }
            ["step", _] => {
                self.keyspace.now.unix_us += amount() * 1000;
                self.scheduler.clock_stepped(amount(), self.keyspace.now);
            }
            ["crash"] => {
                let recovery = self.recovery();
                (self.scheduler, self.parked, self.notes) = Default::default();
                self.scheduler.recover(recovery, true, now);
            }
            _ => panic!("nothing like {words:?} happens"),
        }
        if words[0] != "wait" && words[0] != "zrem" && words[0] != "flush" {
            self.scheduler.review_all();
        }
    }

    fn ask(&mut self, words: &[&str]) {
        let answer = match *words {
            ["holders", semaphore] => {
                let leases = self.keyspace.view(&name(semaphore)).leases(usize::MAX);
                let owners: BTreeSet<_> =
                    leases.iter().map(|(owner, _)| owner.escape_ascii().to_string()).collect();
                owners.into_iter().fold(String::new(), |all, owner| all + " " + &owner)
            }
            ["used", semaphore] => {
                format!(" {}", self.keyspace.view(&name(semaphore)).status().unwrap().used)
            }
            ["bound"] => format!(" {}", self.scheduler.gauges().bound_leases),
            ["timer"] => self.scheduler.next_us().map_or(" none", |_| " set").into(),
            _ => panic!("no question {words:?}"),
        };
        self.said.push(format!("={answer}"));
    }

    pub fn recovery(&self) -> Recovery {
        let mut recovery = Recovery::default();
        self.notes.iter().for_each(|note| recovery.add(note.clone()));
        recovery
    }

    pub fn ticket_of(&self, connection: u64) -> Option<Ticket> {
        self.parked.iter().find_map(|(&ticket, &parked)| (parked == connection).then_some(ticket))
    }

    fn reply(&mut self, ticket: Ticket) {
        let Some(connection) = self.parked.remove(&ticket) else { return };
        let text = match self
            .scheduler
            .reply(ticket, self.keyspace.now)
            .expect("a parked call has a reply")
        {
            Reply::Letter(letter) => self.read(&letter),
            Reply::Events(events) => self.read_events(&events),
        };
        self.said.push(format!("{connection}< {text}"));
        self.scheduler.call_ended(ticket, false, self.keyspace.now);
    }

    fn pass(&mut self, us: i64) {
        self.keyspace.now.unix_us += us;
        self.keyspace.now.steady_us += us;
    }

    /// Sleeps from one timer or tick to the next, so what the scheduler doesn't ask for doesn't happen.
    fn wait(&mut self, us: i64) {
        let until_us = self.keyspace.now.steady_us + us;
        while self.keyspace.now.steady_us < until_us {
            let wake_us =
                self.scheduler.next_us().unwrap_or(i64::MAX).min(self.next_tick_us).min(until_us);
            self.pass((wake_us - self.keyspace.now.steady_us).max(0));
            if self.keyspace.now.steady_us >= self.next_tick_us {
                self.next_tick_us = self.keyspace.now.steady_us + TICK_US;
                self.scheduler.tick(self.keyspace.now);
            }
            self.run_turns();
        }
    }

    fn run_turns(&mut self) {
        for turn in 0.. {
            assert!(turn < 10_000, "the scheduler never comes to rest");
            self.pass(1);
            let now = self.keyspace.now;
            self.scheduler.begin_turn();
            if self.scheduler.next_us().is_some_and(|at_us| at_us <= now.steady_us) {
                while self.scheduler.step(&mut self.keyspace, now) {}
                self.visit_next();
            }
            self.pass(1);
            self.notes.extend(self.scheduler.take_notes());
            self.scheduler.confirm(if self.replicas_lag { 0 } else { i64::MAX }, self.keyspace.now);
            self.scheduler.end_turn().into_iter().for_each(|ticket| self.reply(ticket));
            if !self.scheduler.needs_turn()
                && self.scheduler.next_us().is_none_or(|at_us| at_us > now.steady_us)
            {
                return;
            }
        }
    }

    fn visit_next(&mut self) {
        let now = self.keyspace.now;
        let Some(name) = self.scheduler.due_visits(now).next().cloned() else { return };
        match self.keyspace.obstacle {
            Some(obstacle) => {
                self.failed_visits += 1;
                self.scheduler.obstructed(&name, obstacle, now);
            }
            None => self.on(&[name], |scheduler, sites| scheduler.visit(&mut sites[0])).unwrap(),
        }
    }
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
