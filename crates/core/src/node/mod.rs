//! One server's part of the semaphores: commands and events in, replies and actions out.
//!
//! The node owns the parts, which know nothing of each other, and its methods are what joins them:
//! - `commands`, `updates` and `reads` run the commands, and `transaction` is the one path by which keys
//!   are written.
//! - `delivery` takes an outcome to its caller, once it is confirmed, and takes back what can't arrive.
//! - `windows` decides which of a window's calls need that confirmation, and `refusals` says why a call waits.
//! - `background` does the work that no command asked for, in batches of bounded time.
//! - `housekeeping` feeds the leadership and the journal, and `run` judges a start and a stop.
//!
//! No method's work grows with the number of waits or leases, unless it says so.

mod background;
mod commands;
mod delivery;
mod housekeeping;
mod reads;
mod refusals;
mod report;
mod run;
mod transaction;
mod updates;
mod windows;

use std::collections::{LinkedList, VecDeque};

use background::{Batches, Evictions, Search};
use housekeeping::Pace;
use report::Log;
pub use report::{Counters, Info, Totals};
use run::Run;
use windows::WindowedNames;

use crate::active::ActiveSemaphores;
use crate::calls::{Calls, State, Unblocking};
use crate::command::Recipient;
use crate::inboxes::Inboxes;
use crate::journal::Journal;
use crate::leadership::Leadership;
use crate::lease_index::{LeaseIndex, Scope};
use crate::queue::Queue;
use crate::tokens::TokenFloor;
use crate::{
    Action, CallId, Caller, Command, Error, Event, Guard, Host, Name, Needs, Now, Outcome,
    Response, Settings, Start,
};

pub struct Node {
    /// The time of the command or the event in hand.
    now: Now,
    settings: Settings,
    is_cluster: bool,
    unguarded: Option<Guard>,
    actions: VecDeque<Action>,

    // The semaphores. Their keys are the host's.
    active: ActiveSemaphores,
    tokens: TokenFloor,
    /// Multi-acquires that the transactions of this command or event may have let in.
    to_advance: VecDeque<CallId>,
    /// Queues that ended at a stroke, whose waiters have yet to be told why.
    dismissed: LinkedList<(Queue, Error)>,

    // The calls.
    calls: Calls,
    inboxes: Inboxes,
    unblocking: Unblocking,
    /// The `SEM.QUEUES` calls that are under way.
    listings: VecDeque<CallId>,
    /// Connections and inboxes that have closed, and whose waits and bound leases have yet to end.
    closed: LinkedList<Recipient>,

    // Durability.
    leases: LeaseIndex,
    journal: Journal,
    run: Run,
    search: Search,
    evictions: Evictions,
    windowed: WindowedNames,

    leadership: Leadership,
    pace: Pace,
    batches: Batches,
    counters: Counters,
    log: Log,
}

impl Node {
    /// Reads what earlier runs left, and waits for the disk.
    pub fn new(host: &impl Host, start: Start) -> Self {
        let (now, settings) = (housekeeping::exact_now(host), start.settings.clone());
        let (run, journal) = Run::recover(host, &start, now);
        let mut node = Self {
            now,
            leadership: Leadership::new(
                settings.grace_ms(),
                !host.is_replica(),
                start.is_cluster,
                now,
            ),
            settings,
            is_cluster: start.is_cluster,
            unguarded: start.unguarded,
            actions: VecDeque::new(),
            active: ActiveSemaphores::default(),
            tokens: TokenFloor::default(),
            to_advance: VecDeque::new(),
            dismissed: LinkedList::new(),
            calls: Calls::default(),
            inboxes: Inboxes::default(),
            unblocking: Unblocking::new(start.defers_replies),
            listings: VecDeque::new(),
            closed: LinkedList::new(),
            leases: LeaseIndex::default(),
            journal,
            run,
            search: Search::default(),
            evictions: Evictions::default(),
            windowed: WindowedNames::default(),
            pace: Pace::default(),
            batches: Batches::default(),
            counters: Counters::default(),
            log: Log::default(),
        };
        node.leadership.set_confirms_all(node.settings.confirms_all);
        if start.uptime_us.is_some() {
            node.begin_serving(host);
        }
        node
    }

    pub fn command(&mut self, host: &impl Host, caller: &Caller, command: &Command) -> Response {
        self.read_clocks(host);
        self.begin_serving(host);
        let call = self.calls.next_id();
        let outcome = self.execute(host, call, caller, command);
        self.advance_multi_acquires(host);
        self.schedule_restores();
        outcome.map_or(Response::Later(call), Response::Now)
    }

    /// The reply to a blocked client, which an [`Action::Unblock`] or `CLIENT UNBLOCK` is unblocking.
    pub fn reply(&mut self, host: &impl Host, call: CallId) -> Outcome {
        self.read_clocks(host);
        self.take_reply(host, call)
    }

    pub fn event(&mut self, host: &impl Host, event: Event) {
        if let Event::TurnBegan = event {
            return self.unblocking.begin_turn(&self.calls);
        }
        self.read_clocks(host);
        match event {
            Event::Tick { every_us } => self.on_tick(host, every_us),
            Event::Alarm => self.on_alarm(host),
            Event::Timer => self.on_timer(host),
            Event::TurnBegan => {}
            Event::TurnEnded => self.end_turn(host),
            Event::Disk(report) => self.on_disk_report(report),

            Event::CallAbandoned(call) => self.abandon_call(call),
            Event::ReplyLost(reply) => self.take_back(reply),
            Event::Disconnected { connection } => {
                let inbox = self.inboxes.close_with(connection).map(Recipient::Inbox);
                inbox
                    .into_iter()
                    .chain([Recipient::Connection(connection)])
                    .for_each(|it| self.close(it));
            }

            Event::KeyChanged(name) => self.on_key_changed(name),
            Event::KeyEvicted(candidates) => self.on_eviction(host, candidates),
            Event::Flushed { db } => {
                self.leases.keys_are_gone(db);
                self.active.recheck_all();
            }
            Event::DatabasesSwapped => {
                self.recheck_everything();
                self.search.is_wanted = true;
            }

            Event::BlockingSaveStarted => self.run.is_saving = true,
            Event::SaveEnded { succeeded } => self.run.on_save_ended(succeeded),
            Event::SettingsChanged(settings) => self.change_settings(settings),
            Event::ShuttingDown => self.stop(host, true),
            Event::Unloading => self.stop(host, false),

            Event::Promoted { in_transaction } => self.on_promotion(host, in_transaction),
            Event::Demoted => self.on_demotion(host),
            Event::ReplicaJoined { in_promotion } => {
                if in_promotion && !self.is_cluster {
                    self.leadership.on_predecessor_joined();
                }
                self.on_replicas_changed(host, true);
            }
            Event::ReplicaLeft => self.on_replicas_changed(host, false),
            Event::Hello(hello, at_us) => self.on_hello(host, hello, at_us),
            Event::PrimaryLeft(mut notice) => {
                if !self.guards(Guard::Handover) {
                    notice.left_ms = 0;
                }
                self.leadership.on_notice(notice, self.now);
            }
            Event::Message { sender, message } => self.on_message(host, sender, message),
        }
        self.schedule_restores();
    }

    /// To be called until it gives `None`, after every command, reply and event.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn needs(&mut self) -> Needs {
        if !self.run.has_begun() {
            return Needs::default();
        }
        self.batches.watches_keys |= self.active.rechecks_are_late();
        let has_disk_job = self.journal.has_job(self.now);
        let awaits_confirmation = self.awaits_confirmation();
        Needs {
            now_us: self.now.steady_us,
            alarm_at_us: self.next_work_us(),
            follows_turns: self.calls.has_blocked_clients()
                || awaits_confirmation
                || has_disk_job
                || self.journal.is_busy(),
            needs_turn: !self.unblocking.is_empty()
                || has_disk_job
                || awaits_confirmation
                    && (self.pace.has_new_checkpoint
                        || self.must_ask_replicas()
                        || self.next_confirmed().is_some()),
            watches_keys: self.batches.watches_keys,
            hears_hellos: self.leadership.expects_hellos(),
        }
    }

    /// Whether [`Event::KeyChanged`] matters for this semaphore. It is cheaper than the event.
    pub fn watches(&self, name: &Name) -> bool {
        self.active.queue(name).is_some() || self.leases.has_any_of(name)
    }

    fn on_key_changed(&mut self, name: &Name) {
        if self.active.queue(name).is_some() {
            self.active.recheck_now(name);
        }
        if self.leases.has_any_of(name) {
            self.leases.sweep(Scope::Semaphore(name.clone()));
        }
    }

    /// Any semaphore's keys may have changed, or be another server's now.
    fn recheck_everything(&mut self) {
        self.active.recheck_all();
        if !self.leases.is_empty() {
            self.leases.sweep(Scope::All);
        }
    }

    fn guards(&self, guard: Guard) -> bool {
        self.unguarded != Some(guard)
    }

    /// Panics unless the parts agree with each other. Tests call it between any two inputs. It takes time
    /// in proportion to all that the node holds.
    pub fn check_invariants(&self) {
        self.calls.check_invariants();
        self.leases.check_invariants();
        assert!(self.to_advance.is_empty(), "a multi-acquire that may fit is tried or scheduled");
        for queue in self.active.check_invariants() {
            assert_eq!(
                queue.iter().count(),
                queue.len(),
                "each waiter is in one part of its queue"
            );
            let has_call = queue.iter().all(|waiter| self.calls.wait(waiter.call()).is_some());
            assert!(has_call, "a wait that has ended stands in no queue");
        }
        for (id, call) in self.calls.iter() {
            match &call.state {
                State::Queued(wait) => {
                    let is_in = |queue: &Queue| queue.get(wait).is_some();
                    let is_queued =
                        wait.names().all(|name| self.active.queue(name).is_some_and(is_in));
                    let is_dismissed = self.dismissed.iter().any(|(queue, _)| is_in(queue));
                    assert!(is_queued || is_dismissed, "a wait stands in all its queues");
                }
                State::Listing(_) => assert!(self.listings.contains(&id), "a listing goes on"),
                _ => {}
            }
            if let Recipient::Inbox(inbox) = call.recipient {
                let is_open = self.inboxes.connection_of(inbox).is_some();
                assert!(
                    is_open || self.closed.contains(&call.recipient),
                    "a closed inbox's calls end"
                );
            }
        }
    }
}
