//! One server's clients. They take whatever it gives them, and never look elsewhere.
//!
//! They want one mutex with an ordinary lease, which they refresh, and a row of mutexes with `PERSIST`
//! leases, of which they keep the last few.

use std::collections::{BTreeMap, VecDeque};

use redis_semaphore_core::{Command, Error, Name, Outcome, Reply};

use super::history::{Answer, History};
use super::world::{TTL_MS, World};
use crate::server::{Server, acquire, lease, name, refresh, release, request};

/// All the mutexes have this hash tag.
pub const MUTEX: &str = "{jobs}";
const LONG_MUTEXES: usize = 24;
const LONG_LEASES_KEPT: usize = 3;

#[derive(Clone, Copy)]
enum Call {
    Acquire { holder: usize },
    Refresh { holder: usize },
    AcquireLong { mutex: usize, holder: usize },
    ReleaseLong,
}

#[derive(Default)]
pub struct Clients {
    holder: Option<usize>,
    long_leases: VecDeque<(usize, usize)>,
    /// The calls that are blocked, and when each was sent, by connection.
    pending: BTreeMap<u64, (Call, i64)>,
    last_connection: u64,
    wants_long_lease_since_us: Option<i64>,
}

fn long_mutex(index: usize) -> Name {
    name(&format!("{MUTEX}{index}"))
}

impl Clients {
    pub fn take_turn(&mut self, server: &mut Server, world: &mut World, history: &mut History) {
        // Now and then a holder stops refreshing, and uses its lease to the end.
        self.holder.take_if(|_| world.chance(0.01));
        if let Some(holder) = self.holder {
            let lease = lease(&name(MUTEX), holder.to_string());
            let refresh = refresh(lease, None);
            self.send(Call::Refresh { holder }, refresh, server, history);
        } else {
            let holder = history.new_holder();
            let call = acquire(&name(MUTEX), holder.to_string(), &request(1, TTL_MS));
            self.send(Call::Acquire { holder }, Command::Acquire(call), server, history);
        }
        if world.chance(world.setup.long_share) {
            self.take_long_lease(server, history);
        }
    }

    /// It takes the first mutex that is free, so a forgotten lease is soon granted again.
    fn take_long_lease(&mut self, server: &mut Server, history: &mut History) {
        let holder = history.new_holder();
        for mutex in 0..LONG_MUTEXES {
            let call = acquire(&long_mutex(mutex), holder.to_string(), &request(1, -1));
            if !self.send(
                Call::AcquireLong { mutex, holder },
                Command::Acquire(call),
                server,
                history,
            ) {
                break;
            }
        }
        if self.long_leases.len() > LONG_LEASES_KEPT
            && let Some((mutex, holder)) = self.long_leases.pop_front()
        {
            history.long_leases.remove(&mutex);
            let release = release(lease(&long_mutex(mutex), holder.to_string()));
            self.send(Call::ReleaseLong, release, server, history);
        }
    }

    /// Says whether the reply was nil at once.
    fn send(
        &mut self,
        call: Call,
        command: Command,
        server: &mut Server,
        history: &mut History,
    ) -> bool {
        let sent_us = server.now_us();
        self.last_connection += 1;
        let Some(outcome) = server.command(self.last_connection, &command) else {
            if let Call::AcquireLong { .. } = call {
                self.wants_long_lease_since_us.get_or_insert(sent_us);
            }
            self.pending.insert(self.last_connection, (call, sent_us));
            return false;
        };
        self.on_reply(call, &outcome, sent_us, sent_us, history);
        outcome == Ok(Reply::Nil)
    }

    pub fn read_replies(&mut self, server: &mut Server, history: &mut History) {
        for (connection, outcome) in std::mem::take(&mut server.replies) {
            if let Some((call, sent_us)) = self.pending.remove(&connection) {
                self.on_reply(call, &outcome, sent_us, server.now_us(), history);
            }
        }
    }

    /// A server that becomes a replica fails its blocked clients.
    pub fn disconnect(&mut self, server: &mut Server) {
        self.holder = None;
        std::mem::take(&mut self.pending).into_keys().for_each(|it| server.disconnect(it));
    }

    fn on_reply(
        &mut self,
        call: Call,
        outcome: &Outcome,
        sent_us: i64,
        now_us: i64,
        history: &mut History,
    ) {
        match (call, outcome) {
            (Call::Acquire { holder }, Ok(Reply::Granted(_))) => {
                self.holder = Some(holder);
                history.answer(Answer::Ordinary { holder }, sent_us, now_us);
            }
            (Call::Refresh { holder }, Ok(Reply::Integer(_))) => {
                history.answer(Answer::Ordinary { holder }, sent_us, now_us);
            }
            (Call::Refresh { .. }, Err(Error::Demoted)) => {}
            (Call::Refresh { holder }, _) => {
                history.service.failed_refreshes += 1;
                self.holder.take_if(|it| *it == holder && outcome.is_ok());
            }
            (Call::AcquireLong { mutex, holder }, Ok(Reply::Granted(_))) => {
                self.long_leases.push_back((mutex, holder));
                history.service.has_held_back(
                    self.wants_long_lease_since_us.take().unwrap_or(sent_us),
                    now_us,
                );
                history.answer(Answer::Long { mutex }, sent_us, now_us);
            }
            _ => {}
        }
    }
}
