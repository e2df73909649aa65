//! Looks at semaphores between commands, without writing.

use redis_semaphore_core::scheduler::{Lookout, Obstacle};
use redis_semaphore_core::{Authority, Error, Lease, Name, Now, Queue, View};

use crate::server::{Context, Key, KeyKind, Mode, Str};
use crate::settings;
use crate::store::{FENCING_SUFFIX, KeyNames, Keys, Namer, OWNERS_SUFFIX, expiry_of};

pub struct Keyspace<'a> {
    pub context: &'a Context,
    pub namer: &'a mut Namer,
    pub authority: &'a mut Authority,
    pub cluster_is_down: bool,
    pub now: Now,
}

impl Keyspace<'_> {
    /// It selects the semaphore's database, so it is not for commands.
    pub fn peek<T>(
        &mut self,
        name: &Name,
        look: impl FnOnce(&mut View<Keys>) -> T,
    ) -> Result<T, Error> {
        if !self.context.select_db(name.db()) {
            return Err(Error::WrongType);
        }
        let names = self.namer.of(name);
        let mut keys = Keys::open(self.context, &names, None, Mode::Peek);
        Ok(look(&mut View::open(&mut keys, self.now)?))
    }

    fn redirection(&self, name: &Name) -> Option<Error> {
        if self.cluster_is_down { Some(Error::ClusterDown) } else { self.move_of(name) }
    }

    /// The redirection to another node, if the slot is that one's.
    fn move_of(&self, name: &Name) -> Option<Error> {
        if !self.context.is_cluster() {
            return None;
        }
        self.authority.layout().redirection(name.slot()?)
    }

    /// Whether it is this server that keeps the semaphore, and a write would not crash it. It selects
    /// the database.
    pub fn may_restore(&self, name: &Name) -> bool {
        let context = self.context;
        !(context.is_replica() || context.writes_are_paused() || self.move_of(name).is_some())
            && context.select_db(name.db())
    }

    /// Why a timer may not write this semaphore now. It selects its database.
    pub fn obstacle(&self, names: &KeyNames) -> Option<Obstacle> {
        let context = self.context;
        if context.is_replica() || !context.select_db(names.name.db()) {
            Some(Obstacle::Final(Error::Demoted))
        } else if context.writes_are_paused() {
            Some(Obstacle::NoWrites)
        } else if context.may_write(names.phantoms()) {
            None
        } else if self.cluster_is_down
            || context.is_cluster() && !context.may_read(names.phantoms())
        {
            Some(
                self.redirection(&names.name).map_or(Obstacle::SlotOnTheMove, Obstacle::Redirected),
            )
        } else {
            Some(Obstacle::NoWrites)
        }
    }

    /// The semaphore that this key was part of, if it had holders. The server tells of an eviction only
    /// afterwards, so the answer comes from the keys that remain.
    pub fn semaphore_hit_by_eviction(&mut self, key: &[u8]) -> Option<Name> {
        let db = self.context.db();
        if self.context.is_cluster() {
            Name::new(db, key).slot()?;
        }
        let lost_its_owners = key.strip_suffix(OWNERS_SUFFIX).map(|text| Name::new(db, text));
        let lost_its_owners = lost_its_owners
            .filter(|name| self.peek(name, |view| view.remembers_holders()) == Ok(true));
        lost_its_owners.or_else(|| {
            let mut candidates = key.strip_suffix(FENCING_SUFFIX).into_iter().chain([key]);
            candidates
                .find(|text| has_live_owner(self.context, text, self.now))
                .map(|text| Name::new(db, text))
        })
    }
}

impl Lookout for Keyspace<'_> {
    /// Counters of which at least one moves whenever a key changes, even as the others are reset.
    fn keyspace_version(&mut self) -> u64 {
        let (stats, persistence) =
            (self.context.server_info(c"stats"), self.context.server_info(c"persistence"));
        let counters = ["total_commands_processed", "expired_keys", "evicted_keys"]
            .map(|name| stats.number(name));
        let counters =
            counters.into_iter().chain([persistence.number("rdb_changes_since_last_save")]);
        counters
            .flatten()
            .fold(0, |version: u64, counter| version.rotate_left(16) ^ counter.cast_unsigned())
    }

    fn next_move_us(&mut self, name: &Name, queue: &Queue) -> Option<i64> {
        let now = self.now;
        if self.context.is_replica() || self.redirection(name).is_some() {
            return Some(now.steady_us);
        }
        let pause = self.authority.terms(name, settings::default_ttl(), now).pause;
        let at = self.peek(name, |view| view.next_move(queue, pause.is_none())).unwrap_or(Some(0));
        let pause_end_us = pause.map(|pause| now.steady_us + pause.left_ms * 1000);
        at.map(|at| now.steady_us_at(at).max(now.steady_us)).into_iter().chain(pause_end_us).min()
    }

    fn lease(&mut self, name: &Name, owner: &[u8]) -> Option<Lease> {
        if self.context.is_replica() {
            None
        } else {
            self.peek(name, |view| view.lease(owner, None)).ok()?
        }
    }
}

/// In the selected database.
pub fn has_live_owner(context: &Context, name: &[u8], now: Now) -> bool {
    let owners = Str::joined(name, OWNERS_SUFFIX);
    let key = Key::open(context, &owners, Mode::Peek);
    key.kind() == KeyKind::SortedSet
        && key.highest_score().is_some_and(|score| expiry_of(score) > now.lapse_line())
}
