//! The module's file in `dir`, whatever the persistence settings. It tells a crash from a clean stop,
//! and holds the long leases.
//!
//! Records gather in memory, and [`DiskJob`]s take them to the disk on other threads. Records are
//! counted, so a call can wait until the count of those written, or synced, has reached its *mark*.
//!
//! A start begins a new file. So does the journal when most records are outdated, or one could not be
//! written. The lease index then *copies* every long lease into it, and once that is synced the older
//! files go.

mod disk;
mod format;
mod recovery;

use std::io::{self, ErrorKind};
use std::mem::take;
use std::path::{Path, PathBuf};

pub use disk::{Disk, DiskJob, DiskReport};
use disk::{Retired, SyncJob};
pub(crate) use format::{Coverage, Record, Stop};
pub use format::{FileId, Identity, Stamp};
pub use recovery::LastRun;
pub(crate) use recovery::{Loaded, Recovery};

use crate::Now;
use crate::leadership::KnownServers;

/// A file may hold this many records beyond twice the long leases.
const SPARE_RECORDS: usize = 10_000;
/// A record that no call waits for is synced within this time, and a failed disk is tried again as often.
const PERIOD_US: i64 = 1_000_000;
/// A disk that leaves this much waiting in memory counts as failed.
const MOST_BUFFERED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The current file lacks some long leases, which the index is copying into it.
    Copying,
    /// The copy is complete. The next sync retires the older files.
    Copied,
    Whole,
    /// Records are dropped until a new file is begun, at this time. Before the start there is none either.
    Failed {
        retry_at_us: i64,
    },
}

/// What the sync that is under way will have achieved.
struct Syncing {
    mark: i64,
    /// The copy, by its file's generation.
    completes: Option<u64>,
}

pub(crate) struct Journal {
    identity: Identity,
    folder: PathBuf,
    /// The current file is in another folder.
    has_moved: bool,
    generation: u64,
    state: State,
    /// The file that records go to, and whether the next job has to make it.
    file: PathBuf,
    must_create: bool,
    /// It was begun after a failure, and is not whole yet.
    file_is_retry: bool,
    records_in_file: usize,
    /// Files that are needed until the copy is synced, oldest first.
    older: Vec<Retired>,
    /// The file before the current one, if it may have records that are not synced.
    unsynced_older: Option<PathBuf>,
    lingering: Vec<Retired>,
    /// Files for the next sync to retire.
    retired: Vec<Retired>,

    buffer: Vec<u8>,
    buffer_is_awaited: bool,
    /// Marks, each no higher than the one before.
    appended: i64,
    written: i64,
    synced: i64,
    /// The mark that the write which is under way will reach.
    writing: Option<i64>,
    syncing: Option<Syncing>,
    /// When the next sync is due, if anything needs one.
    sync_at_us: Option<i64>,
    /// Records were dropped, so no sync proves anything until a copy is complete.
    has_gaps: bool,
    /// Why the last write failed, until one succeeds.
    failure: Option<io::Error>,

    servers: KnownServers,
    has_described_servers: bool,
    grace_ms: i64,
    coverage: Coverage,
    /// The mark of the last change of those three, and the grace period that the disk has until then.
    described: i64,
    earlier_grace_ms: Option<i64>,
    /// The marks at which the coverage last left [`Coverage::Long`], and [`Coverage::All`].
    widened: i64,
    narrowed: i64,
}

/// Records, and how safe they are.
impl Journal {
    pub fn new(identity: Identity, folder: PathBuf, recovery: &mut Recovery) -> Self {
        Self {
            identity,
            folder,
            has_moved: false,
            generation: recovery.generation,
            state: State::Failed { retry_at_us: i64::MAX },
            file: PathBuf::new(),
            must_create: false,
            file_is_retry: false,
            records_in_file: 0,
            older: take(&mut recovery.superseded),
            unsynced_older: None,
            lingering: take(&mut recovery.lingering),
            retired: Vec::new(),
            buffer: Vec::new(),
            buffer_is_awaited: false,
            appended: 0,
            written: 0,
            synced: 0,
            writing: None,
            syncing: None,
            sync_at_us: None,
            has_gaps: false,
            failure: None,
            servers: KnownServers::default(),
            has_described_servers: recovery.servers != KnownServers::default(),
            grace_ms: 0,
            coverage: Coverage::default(),
            widened: 0,
            narrowed: 0,
            described: 0,
            earlier_grace_ms: None,
        }
    }

    pub fn append(&mut self, record: &Record) {
        self.appended += 1;
        if !matches!(self.state, State::Failed { .. }) {
            self.buffer = record.append_to(take(&mut self.buffer));
            self.records_in_file += 1;
        }
    }

    /// Records what a restart must know besides the leases, if it has changed.
    pub fn describe_server(&mut self, servers: KnownServers, grace_ms: i64) {
        if self.servers != servers || self.grace_ms != grace_ms {
            let earlier_ms = self.earlier_grace_ms.map_or(grace_ms, |_| self.synced_grace_ms());
            self.earlier_grace_ms = Some(earlier_ms.min(grace_ms));
            self.servers = servers;
            self.grace_ms = grace_ms;
            self.append_description();
            self.described = self.appended;
            self.hurry();
        }
    }

    pub fn set_coverage(&mut self, coverage: Coverage) {
        let before = std::mem::replace(&mut self.coverage, coverage);
        if before != coverage {
            self.append(&Record::Coverage(coverage));
            match before {
                Coverage::Long => self.widened = self.appended,
                Coverage::New => {}
                Coverage::All => self.narrowed = self.appended,
            }
            self.hurry();
        }
    }

    /// Whether a restart is sure to learn that the server confirms every lease.
    pub fn tells_of_confirming_all(&self) -> bool {
        self.coverage != Coverage::Long && self.synced() >= self.widened
    }

    pub fn claims_all_leases(&self) -> bool {
        self.coverage == Coverage::All && self.is_written()
    }

    /// Whether a restart might take the journal for a record of every lease.
    pub fn may_claim_all_leases(&self) -> bool {
        self.coverage == Coverage::All || self.synced < self.narrowed
    }

    /// Whether its files have, or will have, every record so far.
    pub fn is_sound(&self) -> bool {
        !self.has_gaps
    }

    /// The grace period that a restart is sure to learn of.
    pub fn synced_grace_ms(&self) -> i64 {
        self.earlier_grace_ms.filter(|_| self.synced() < self.described).unwrap_or(self.grace_ms)
    }

    fn append_description(&mut self) {
        // Release 0.2.0 reads no further than this record, so a server that has no use for it is spared it.
        if self.servers != KnownServers::default() || self.has_described_servers {
            self.has_described_servers = true;
            self.append(&Record::Servers(self.servers.clone()));
        }
        self.append(&Record::Grace { length_ms: self.grace_ms });
        if self.coverage != Coverage::default() {
            self.append(&Record::Coverage(self.coverage));
        }
    }

    /// The mark of the records so far.
    pub fn mark(&self) -> i64 {
        self.appended
    }

    /// A reply that doesn't wait for the records so far should still not overtake them.
    pub fn write_before_replies(&mut self) {
        self.buffer_is_awaited = true;
    }

    /// A call waits for the records so far to be synced.
    pub fn hurry(&mut self) {
        self.sync_at_us = Some(0);
    }

    /// The records up to this mark survive a crash of the process, or it is no use waiting for that.
    pub fn written(&self) -> i64 {
        if self.failure.is_some() { i64::MAX } else { self.written }
    }

    /// The records up to this mark survive a crash of the machine, or the server does without a journal.
    pub fn synced(&self) -> i64 {
        if self.failure.is_some() && !self.refuses_leases() { i64::MAX } else { self.synced }
    }

    pub fn is_written(&self) -> bool {
        self.written() >= self.appended
    }

    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Whether long leases must be refused, as on a full disk. A folder that takes no file at all is
    /// how the server was set up, and long leases go unprotected there, unless a restart might miss that.
    pub fn refuses_leases(&self) -> bool {
        use ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem};
        let kind = self.failure.as_ref().map(io::Error::kind);
        kind.is_some_and(|kind| {
            self.may_claim_all_leases()
                || !matches!(kind, PermissionDenied | ReadOnlyFilesystem | NotFound)
        })
    }
}

/// Files.
impl Journal {
    /// Makes this run's first file, and waits for the disk. Says whether a crash of this run will show.
    ///
    /// If not, the next start would find the last run's clean stop again. So where no file can be made,
    /// that stop is spoilt by a record after it. A `borrowed` file always gets one.
    pub fn start(&mut self, disk: &dyn Disk, borrowed: &[PathBuf], now: Now) -> bool {
        self.begin_file();
        self.flush(disk, now);
        let takeover = Record::Header(self.identity.header(self.generation, FileId::default()));
        let spoil =
            |path: &Path| disk.append(path, &takeover.encode()).and(disk.sync(path)).is_ok();
        for path in borrowed {
            spoil(path);
        }
        self.failure.is_none() || self.older.last().is_some_and(|own| spoil(&own.path))
    }

    /// `dir` may have changed. A journal that has failed tries again at once in any case.
    pub fn move_to(&mut self, folder: &Path) {
        self.folder = folder.into();
        self.has_moved = self.file.parent() != Some(folder);
        if let State::Failed { retry_at_us } = &mut self.state {
            *retry_at_us = 0;
        }
    }

    /// Begins a new file if one is due, and says whether it did. Its live `entries` must then be copied.
    pub fn renew_file(&mut self, entries: usize, now: Now) -> bool {
        let is_due = match self.state {
            State::Failed { retry_at_us } => now.steady_us >= retry_at_us && !self.is_busy(),
            State::Whole => self.records_in_file > 2 * entries + SPARE_RECORDS || self.has_moved,
            State::Copying | State::Copied => false,
        };
        if is_due {
            self.begin_file();
        }
        is_due
    }

    fn begin_file(&mut self) {
        // Retries that fail must not leave a file each. A retry's file has confirmed no call, so the
        // next retry can overwrite it.
        if take(&mut self.has_moved) || !self.file_is_retry {
            self.generation += 1;
            let new = self.folder.join(self.identity.file_name(self.generation));
            let path = std::mem::replace(&mut self.file, new);
            if path.parent().is_some() {
                self.unsynced_older = (!self.has_gaps).then(|| path.clone());
                self.older.push(Retired { path, is_damaged: false });
            }
        }
        self.file_is_retry = self.has_gaps;
        self.state = State::Copying;
        self.must_create = true;
        self.records_in_file = 0;
        self.append_description();
    }

    /// The generation of the file that awaits a copy of every long lease, if one does.
    pub fn awaited_copy(&self) -> Option<u64> {
        (self.state == State::Copying).then_some(self.generation)
    }

    pub fn copy_is_complete(&mut self) {
        if self.state == State::Copying {
            self.state = State::Copied;
            self.hurry();
        }
    }

    /// The grace period that earlier runs' files asked for is over.
    pub fn retire_lingering(&mut self) {
        if !self.lingering.is_empty() {
            self.retired.append(&mut self.lingering);
            self.hurry();
        }
    }

    /// Ends this run's records, with `stop` if it loses nothing, and waits for the disk.
    pub fn close(&mut self, disk: &dyn Disk, stop: Option<Stop>, now: Now) {
        if let Some(stop) = stop.filter(|_| matches!(self.state, State::Whole | State::Copied)) {
            self.append(&Record::Stopped(stop));
        }
        self.flush(disk, now);
    }
}

/// Jobs.
impl Journal {
    pub fn is_busy(&self) -> bool {
        self.writing.is_some() || self.syncing.is_some()
    }

    pub fn has_job(&self, now: Now) -> bool {
        self.writing.is_none() && (!self.buffer.is_empty() || self.sync_is_due(now))
    }

    fn sync_is_due(&self, now: Now) -> bool {
        self.syncing.is_none()
            && self.sync_at_us.is_some_and(|at_us| at_us <= now.steady_us)
            && !matches!(self.state, State::Failed { .. })
    }

    pub fn next_job(&mut self, now: Now) -> Option<DiskJob> {
        if self.buffer.len() > MOST_BUFFERED_BYTES {
            self.fail(ErrorKind::TimedOut.into(), now);
        }
        // Behind a write that is still under way, the disk is too slow to wait for.
        let is_awaited = take(&mut self.buffer_is_awaited);
        if !self.has_job(now) {
            return None;
        }
        let sync = self.sync_is_due(now).then(|| self.begin_sync());
        if sync.is_none() {
            self.sync_at_us.get_or_insert(now.steady_us + PERIOD_US);
        }
        self.writing = Some(self.appended);
        let header = self.identity.header(self.generation, FileId::default());
        Some(DiskJob {
            file: self.file.clone(),
            header: take(&mut self.must_create).then_some(header),
            keeps_empty_file: self.written == 0,
            bytes: take(&mut self.buffer),
            is_awaited,
            is_write_needed: true,
            sync,
        })
    }

    fn begin_sync(&mut self) -> SyncJob {
        let completes = (self.state == State::Copied).then_some(self.generation);
        let mut retired = take(&mut self.retired);
        let mut files = Vec::new();
        match completes {
            Some(_) => retired.extend(self.older.iter().cloned()),
            None => files.extend(self.unsynced_older.clone()),
        }
        files.push(self.file.clone());
        self.sync_at_us = None;
        self.syncing = Some(Syncing { mark: self.appended, completes });
        SyncJob { files, retired }
    }

    pub fn on_report(&mut self, report: DiskReport, now: Now) {
        match report {
            DiskReport::Written(Ok(())) => {
                self.written = self.writing.take().unwrap_or(self.written);
                if !matches!(self.state, State::Failed { .. }) {
                    self.failure = None;
                }
            }
            DiskReport::Written(Err(error)) => {
                self.writing = None;
                self.fail(error, now);
            }
            DiskReport::Synced(Ok(())) => {
                let Some(Syncing { mark, completes }) = self.syncing.take() else { return };
                if completes == Some(self.generation) {
                    self.older.clear();
                    self.unsynced_older = None;
                    self.file_is_retry = false;
                    if self.state == State::Copied {
                        self.state = State::Whole;
                        self.has_gaps = false;
                    }
                }
                if !self.has_gaps {
                    self.synced = mark;
                }
            }
            DiskReport::Synced(Err(error)) => {
                self.syncing = None;
                self.fail(error, now);
            }
        }
    }

    fn fail(&mut self, error: io::Error, now: Now) {
        if matches!(self.state, State::Failed { .. }) {
            return;
        }
        // After a first failure the journal tries again at once: the file may only have been deleted.
        let retry_at_us = now.steady_us + if self.has_gaps { PERIOD_US } else { 0 };
        self.state = State::Failed { retry_at_us };
        self.failure = Some(error);
        self.has_gaps = true;
        self.buffer = Vec::new();
    }

    /// Writes and syncs all that there is, on this thread. No job may be under way.
    fn flush(&mut self, disk: &dyn Disk, now: Now) {
        self.hurry();
        if let Some(job) = self.next_job(now) {
            job.run(disk, |report| self.on_report(report, now));
        }
    }
}
