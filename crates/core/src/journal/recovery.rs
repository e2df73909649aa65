//! What the files of earlier runs say: how the last run ended, and which long leases it held.
//!
//! Servers may share a folder, so a start first decides whose each file is. A locked file is a running
//! neighbour's. Of the others, a server's *own* are those with its address. A server that finds none may
//! have been given a new address, so it *borrows* the newest files that share its port or its
//! `dbfilename`. It takes on their leases, but leaves those in the files, which may be a neighbour's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::disk::{Disk, Retired};
use super::format::{Coverage, FileId, FileName, Header, Identity, Record, Stamp, Stop};
use crate::leadership::KnownServers;
use crate::{GroupId, Lease, LeaseId, Name, Reason, Token, UnixMs, Window};

/// The verdict on the run before this one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LastRun {
    /// There is no record: this is a first start, or the folder was lost or restored.
    #[default]
    Unknown,
    /// It crashed, or stopped in a way that may have lost leases.
    Crashed,
    /// The same, but its journal has every lease.
    Recorded,
    /// It saved its leases, in data other than what this run has loaded.
    SavedElsewhere,
    /// It lost nothing.
    Clean,
}

impl LastRun {
    /// A server that only its own machine can reach is most likely somebody's first try, and a lost
    /// folder there takes its holders with it.
    pub fn reason_for_grace(self, others_can_connect: bool) -> Option<Reason> {
        match self {
            Self::Unknown => others_can_connect.then_some(Reason::UnknownStart),
            Self::Crashed => Some(Reason::Restart),
            Self::SavedElsewhere => Some(Reason::DataNotLoaded),
            Self::Recorded | Self::Clean => None,
        }
    }
}

/// The data that this run starts from, if there is any.
#[derive(Clone, Copy)]
pub(crate) enum Loaded {
    Snapshot(Option<Stamp>),
    Aof(Option<Stamp>),
}

#[derive(Default)]
pub(crate) struct Recovery {
    pub last_run: LastRun,
    pub held: BTreeMap<LeaseId, Lease>,
    /// Older data may bring back leases that have ended: these owners' grants, up to these tokens.
    pub ended: BTreeMap<LeaseId, Token>,
    pub windows: BTreeMap<Name, BTreeMap<Option<GroupId>, Window>>,
    /// The term in which the last run stopped, if it had windows.
    pub term: Option<i64>,
    pub servers: KnownServers,
    /// The last run's grace period, which `CONFIG SET` may have made longer than this run's.
    pub grace_ms: i64,
    pub coverage: Coverage,
    /// The files that could not be read whole, with a word on why.
    pub damaged: Vec<(PathBuf, String)>,
    pub borrowed: Vec<PathBuf>,
    /// The highest in the folder.
    pub(super) generation: u64,
    /// These files go once this run's own has all that they hold, oldest first.
    pub(super) superseded: Vec<Retired>,
    /// These files may be a neighbour's sign of a crash, so they go only after a grace period.
    pub(super) lingering: Vec<Retired>,
}

/// One unlocked file.
struct Found {
    path: PathBuf,
    name: FileName,
    id: FileId,
    bytes: Vec<u8>,
    header: Option<Header>,
    is_taken_over: bool,
    /// Its last record, if that is a stop.
    stop: Option<Stop>,
    damage: Option<String>,
}

impl Recovery {
    pub fn read(
        disk: &dyn Disk,
        folder: &Path,
        me: &Identity,
        loaded: Loaded,
        may_borrow: bool,
        now: UnixMs,
    ) -> Self {
        let mut recovery = Self::default();
        let mut files = Vec::new();
        for path in disk.list(folder) {
            let Some(name) = FileName::parse(&path) else { continue };
            recovery.generation = recovery.generation.max(name.generation);
            files.extend(Found::read(disk, path, name));
        }
        files.sort_by_key(|file| file.name.generation);

        // A file of release 0.2.0 doesn't give its writer's whole address, so it is always in question.
        let has_own = files.iter().any(|file| file.is_own(me) && file.is_in_use());
        let is_in_question = |file: &Found| {
            may_borrow
                && !file.is_own(me)
                && file.is_related(me)
                && (!has_own || file.name.digest.is_none())
        };
        let lender = files.iter().rfind(|file| is_in_question(file) && !file.is_taken_over);
        let lender = lender.map(|file| file.name.run_id.as_str());

        // Each run is judged by its newest file.
        let mut verdicts = BTreeMap::new();
        let mut all_are_intact = true;
        for file in &files {
            let is_borrowed = is_in_question(file) && Some(&*file.name.run_id) == lender;
            let retired = Retired { path: file.path.clone(), is_damaged: file.damage.is_some() };
            if !is_borrowed && !file.is_own(me) {
                // Nobody has come back for it through a whole run of the server that took it over.
                if !has_own && is_in_question(file) && file.is_taken_over {
                    recovery.lingering.push(retired);
                }
                continue;
            }
            recovery.replay(file);
            all_are_intact &= !is_borrowed && file.is_intact();
            recovery.damaged.extend(file.damage.clone().map(|why| (file.path.clone(), why)));
            // A file of this very run is from before the module was last unloaded.
            let is_this_run = file.name.run_id == me.run_id;
            recovery.last_run = if is_this_run { LastRun::Clean } else { file.judge(loaded) };
            // Data that the last stop saved shows no lease that had ended by then.
            let was_saved = is_this_run || matches!(file.stop, Some(Stop::Saved { .. }));
            if was_saved && recovery.last_run == LastRun::Clean {
                recovery.ended.clear();
            }
            verdicts.insert(&file.name.run_id, recovery.last_run);
            if is_this_run {
                recovery.servers = KnownServers::default();
            }
            if is_borrowed {
                recovery.borrowed.push(file.path.clone());
                let mut windows = recovery.windows.values().flat_map(BTreeMap::values);
                if recovery.held.values().all(|lease| lease.expires_at <= now)
                    && windows.all(|window| window.ends_at() <= now)
                {
                    recovery.lingering.push(retired);
                }
            } else if file.bytes.is_empty() && file.name.digest.is_none() {
                recovery.lingering.push(retired);
            } else {
                recovery.superseded.push(retired);
            }
        }
        // An operator's marker comes with a backup, whose leases are wanted even if they have ended since.
        if files.iter().any(|file| file.bytes.is_empty() && file.name.digest.is_none()) {
            recovery.ended.clear();
        }
        if verdicts.values().any(|&verdict| verdict == LastRun::Crashed) {
            let is_recorded = all_are_intact
                && recovery.coverage == Coverage::All
                && recovery.last_run == LastRun::Crashed;
            recovery.last_run = if is_recorded { LastRun::Recorded } else { LastRun::Crashed };
        }
        recovery
    }

    fn replay(&mut self, file: &Found) {
        (self.coverage, self.term) = (Coverage::default(), None);
        Record::read_all(&file.bytes, |record| match record {
            Record::Held(held) => {
                let (id, lease) = held.into_lease();
                // A lease that left with its slot, or to another database, may have come back.
                if self.ended.get(&id).is_some_and(|&token| Some(token) >= lease.details.token) {
                    self.ended.remove(&id);
                }
                self.held.insert(id, lease);
            }
            Record::Dropped { db, name, owner, token } => {
                self.end(LeaseId { name: Name::new(db, &name), owner: owner.into() }, token);
            }
            Record::Reset { db, name } => {
                let name = Name::new(db, &name);
                self.windows.remove(&name);
                while let Some((id, lease)) =
                    self.held.range(LeaseId::before_all_of(&name)..).next()
                    && id.name == name
                {
                    self.end(id.clone(), lease.details.token);
                }
            }
            Record::Sentinels(sentinels) => {
                self.servers = sentinels.map(Into::into).unwrap_or_default()
            }
            Record::Servers(servers) => self.servers = servers,
            Record::Grace { length_ms } => self.grace_ms = length_ms,
            Record::Coverage(coverage) => self.coverage = coverage,
            Record::Window { db, name, group, encoded } => {
                let (windows, group) =
                    (self.windows.entry(Name::new(db, &name)).or_default(), group.map(Into::into));
                match Window::decode(&encoded) {
                    Some(window) => windows.insert(group, window),
                    None => windows.remove(&group),
                };
            }
            Record::Term(id) => self.term = Some(id),
            Record::Header(_) | Record::Stopped(_) => {}
        });
    }

    fn end(&mut self, id: LeaseId, token: Option<Token>) {
        // A start repeats the ends of earlier leases, whose owners may hold again by now.
        let is_later = |held: &Lease| token.is_some() && held.details.token > token;
        if !self.held.get(&id).is_some_and(is_later) {
            self.held.remove(&id);
        }
        self.ended.extend(token.map(|token| (id, token)));
    }
}

impl Found {
    fn read(disk: &dyn Disk, path: PathBuf, name: FileName) -> Option<Self> {
        let ((id, bytes), mut damage) = match disk.read(&path)? {
            Ok(contents) => (contents, None),
            Err(error) => (Default::default(), Some(format!("can't be read ({error})"))),
        };
        let (mut header, mut is_taken_over, mut stop, mut is_first) = (None, false, None, true);
        let unread = Record::read_all(&bytes, |record| {
            stop = None;
            match record {
                Record::Header(first) if is_first => header = Some(first),
                Record::Header(_) => is_taken_over = true,
                Record::Stopped(last) => stop = Some(last),
                _ => {}
            }
            is_first = false;
        });
        if unread > 0 {
            let length = bytes.len();
            damage = Some(format!(
                "is damaged or in a newer format: {unread} of its {length} bytes can't be read"
            ));
        }
        Some(Self { path, name, id, bytes, header, is_taken_over, stop, damage })
    }

    /// An empty marker, as release 0.1.0 and operators make them, is for whoever starts next.
    fn is_own(&self, me: &Identity) -> bool {
        match (self.name.digest, &self.header) {
            (Some(digest), _) => digest == me.digest(),
            (None, Some(header)) => {
                header.port == me.port && header.snapshot_name == me.snapshot_name
            }
            (None, None) => true,
        }
    }

    /// One server seldom changes both its port and its `dbfilename` at once.
    fn is_related(&self, me: &Identity) -> bool {
        let header = self.header.as_ref();
        header
            .is_none_or(|header| header.port == me.port || header.snapshot_name == me.snapshot_name)
    }

    /// Whether it shows that its writer's last run was at the address that it gives.
    fn is_in_use(&self) -> bool {
        !self.is_taken_over && (self.header.is_some() || self.name.digest.is_some())
    }

    /// Whether it is the very file that its server wrote last, and no copy or marker.
    fn is_intact(&self) -> bool {
        let is_original = self.header.as_ref().is_some_and(|header| header.file == self.id);
        is_original && self.damage.is_none() && !self.is_taken_over
    }

    fn judge(&self, loaded: Loaded) -> LastRun {
        let Some(stop) = self.stop.filter(|_| self.damage.is_none()) else {
            return LastRun::Crashed;
        };
        if self.header.as_ref().is_none_or(|header| header.file != self.id) {
            // This is a copy, and the server may well have run since it was made.
            return LastRun::Unknown;
        }
        let (Stop::NoLiveLease { snapshot, aof } | Stop::Saved { snapshot, aof }) = stop;
        let (left, loaded) = match loaded {
            Loaded::Snapshot(loaded) => (snapshot, loaded),
            Loaded::Aof(loaded) => (aof, loaded),
        };
        match stop {
            Stop::NoLiveLease { .. } if loaded.is_none() || loaded == left => LastRun::Clean,
            // Other data is another server's, whose holders may still be at work.
            Stop::NoLiveLease { .. } => LastRun::Unknown,
            Stop::Saved { .. } if left.is_some() && loaded == left => LastRun::Clean,
            Stop::Saved { .. } => LastRun::SavedElsewhere,
        }
    }
}
