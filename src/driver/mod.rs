//! Drives the node: gives it the server's commands and events, and carries out its actions.

mod alarm;
mod blocked;
mod hellos;
mod host;
mod info;
mod resetstat;

use std::ffi::CStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use alarm::Alarm;
use blocked::BlockedClients;
use hellos::Hellos;
use host::{Resources, Server, SystemClock};
use lazy_static::lazy_static;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use redis_semaphore_core::leadership::PrimaryNotice;
use redis_semaphore_core::protocol;
use redis_semaphore_core::{
    self as core, Action, Caller, Clock, Command, KeyspaceEvent, LogLevel, Name, Node, Outcome,
    Owner, Response,
};
use resetstat::ResetWatch;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::disk::DiskThreads;
use crate::server::{self, BlockedClient, Context, Event, InfoSection, Timer, Topic, Words};
use crate::settings;
use crate::store::{KeyNames, OWNERS_SUFFIX, semaphores_with_key};

lazy_static! {
    /// `None` while the module is not loaded, so that an unload leaves nothing allocated.
    static ref DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
}

/// How many sets of owners have expired. That also happens as the node opens them, when the driver is in
/// use, so the count is kept outside it.
static ABANDONED: AtomicI64 = AtomicI64::new(0);

/// Runs `action` on the driver. Gives `None` if that is in use further up the stack, which takes
/// another module calling back into this one.
pub fn with<T>(action: impl FnOnce(&mut Driver) -> T) -> Option<T> {
    lock()?.as_mut().map(action)
}

pub fn replace(driver: Option<Driver>) {
    if let Some(mut current) = lock() {
        *current = driver;
        ABANDONED.store(0, Relaxed);
    }
}

fn lock() -> Option<MutexGuard<'static, Option<Driver>>> {
    match DRIVER.try_lock() {
        Ok(guard) => Some(guard),
        // The keys are the truth, so the module carries on after a panic.
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

pub fn handle(context: &Context, event: Event) -> Option<()> {
    if let Event::Expired(key) = event {
        if !key.bytes().ends_with(OWNERS_SUFFIX) {
            return Some(());
        }
        // The last release deletes the set, so one that expires had a holder that never released.
        ABANDONED.fetch_add(1, Relaxed);
    }
    // Unblocking may call straight back into the module, so the driver must be free by then.
    with(|driver| driver.handle(context, event))?.iter().for_each(BlockedClient::unblock);
    Some(())
}

pub fn overhear(words: &Words) {
    if hellos::matters(words) {
        with(|driver| driver.hellos.before_command(words, SystemClock.now().steady_us));
    }
}

pub fn report(section: &InfoSection) {
    with(|driver| {
        driver.follow_resetstat();
        info::report(&driver.node.info(SystemClock.now()), ABANDONED.load(Relaxed), section);
    });
}

fn commands_run() -> [i64; 1] {
    server::statistics(["total_commands_processed"])
}

/// Any client may take any name, so only that of the connection to the primary is a notice.
fn notice_on(context: &Context, client_id: u64) -> Option<PrimaryNotice> {
    host::name_as_notice(context, client_id).filter(|_| context.is_link_to_primary(client_id))
}

pub struct Driver {
    node: Node,
    resources: Resources,
    blocked: BlockedClients,
    alarm: Alarm,
    disk: DiskThreads,
    /// The end of this turn of the event loop is known to be still ahead.
    turn_is_open: bool,
    follows_turns: bool,
    hellos: Hellos,
    resets: ResetWatch,
    /// How many commands the server had run at its last promotion.
    commands_at_promotion: Option<[i64; 1]>,
    /// Not the thread's own generator, whose destructor would keep an unloaded library mapped.
    random: StdRng,
}

impl Driver {
    pub fn new(context: &Context, commands: Vec<&'static CStr>) -> Self {
        let mut random = StdRng::from_os_rng();
        let resources = Resources::new(Uuid::from_bytes(random.random()));
        let server = Server { context, resources: &resources };
        Self {
            node: Node::new(&server, server.start()),
            resources,
            blocked: BlockedClients::new(context),
            alarm: Alarm::default(),
            disk: DiskThreads::default(),
            turn_is_open: false,
            follows_turns: false,
            hellos: Hellos::default(),
            resets: ResetWatch::new(commands),
            commands_at_promotion: None,
            random,
        }
    }

    pub fn new_owner(&mut self) -> Owner {
        let id = uuid::Builder::from_random_bytes(self.random.random()).into_uuid();
        id.hyphenated().encode_lower(&mut [0; Hyphenated::LENGTH]).as_bytes().into()
    }

    pub fn name(&self, db: i32, text: &[u8]) -> Name {
        self.resources.namer.borrow().name(db, text)
    }

    pub fn key_names(&self, name: &Name) -> Arc<KeyNames> {
        self.resources.key_names(name)
    }

    /// Also for a command that will fail its checks.
    pub fn before_command(&mut self) {
        self.resets.before_command(self.node.totals(), self.blocked.count());
    }

    /// Runs a command that has passed its checks, and replies or blocks the client.
    pub fn command(&mut self, context: &Context, caller: &Caller, command: &Command) {
        self.pass_on_hellos(context);
        match self.node.command(&Server { context, resources: &self.resources }, caller, command) {
            Response::Now(outcome) => {
                protocol::write(&outcome, &mut &*context);
                self.check_sent(context, &outcome);
            }
            Response::Later(call) => {
                // A client that is blocked on a key is redirected when that key's slot moves.
                let names = command.names().next().map(|name| self.key_names(name));
                self.resets.on_block();
                self.blocked.block(context, names.as_ref().map(|names| &names.phantoms()[0]), call);
            }
        }
        self.carry_out(context);
    }

    /// A reply can trip `client-output-buffer-limit`, and is then dropped with its client.
    fn check_sent(&mut self, context: &Context, outcome: &Outcome) {
        if let Ok(reply) = outcome
            && self.blocked.is_dropping(context, context.client_id(), reply)
        {
            self.tell(context, core::Event::ReplyLost(reply));
        }
    }

    fn tell(&mut self, context: &Context, event: core::Event) {
        self.node.event(&Server { context, resources: &self.resources }, event);
    }

    /// Gives the clients to unblock.
    fn handle(&mut self, context: &Context, event: Event) -> Vec<BlockedClient> {
        use core::Event as To;
        if let Event::BeforeSleep | Event::Cron { .. } | Event::Timer(_) = event {
            self.pass_on_hellos(context);
        }
        match event {
            Event::AfterSleep => {
                self.turn_is_open = true;
                self.tell(context, To::TurnBegan);
                return Vec::new();
            }
            Event::BeforeSleep => {
                self.turn_is_open = false;
                self.check_held_replies(context, None);
                self.take_disk_reports(context);
                self.tell(context, To::TurnEnded);
            }
            Event::Cron { hz } => {
                self.follow_resetstat();
                self.take_disk_reports(context);
                self.tell(context, To::Tick { every_us: 1_000_000 / hz.max(1) });
                self.alarm.stop_if_overdue(context, SystemClock.now().steady_us);
            }
            Event::Timer(tag) if self.alarm.take(tag) => self.tell(context, To::Alarm),
            Event::Timer(_) => self.tell(context, To::Timer),

            Event::ReplyDue(call) => {
                let outcome =
                    self.node.reply(&Server { context, resources: &self.resources }, call);
                protocol::write(&outcome, &mut &*context);
                if let Some(outcome) = self.blocked.keep_if_held(context, call, outcome) {
                    self.check_sent(context, &outcome);
                }
            }
            Event::WaiterGone(call) | Event::WaitOver { call, .. } => {
                let is_over = matches!(event, Event::WaitOver { .. });
                if matches!(event, Event::WaiterGone(_)) {
                    self.resets.on_blocked_client_left();
                }
                let held = self.blocked.end(call, is_over);
                match held.filter(|_| !matches!(event, Event::WaitOver { client_left: false, .. }))
                {
                    Some(reply) => self.tell(context, To::ReplyLost(&reply)),
                    None => self.tell(context, To::CallAbandoned(call)),
                }
            }
            Event::Disconnected { client_id } => {
                self.check_held_replies(context, Some(client_id));
                self.resources.link.get_mut().take_if(|link| link.client_id == client_id);
                self.tell(context, To::Disconnected { connection: client_id });
                if let Some(notice) = notice_on(context, client_id) {
                    self.tell(context, To::PrimaryLeft(notice));
                }
            }

            Event::Written(key) | Event::Expired(key) => {
                let mut names = semaphores_with_key(context.db(), key.bytes());
                names.retain(|(name, _)| self.node.watches(name));
                if names.is_empty() {
                    return Vec::new();
                }
                names.iter().for_each(|(name, _)| self.tell(context, To::KeyChanged(name)));
            }
            Event::Evicted(key) => {
                self.tell(context, To::KeyEvicted(&semaphores_with_key(context.db(), key.bytes())));
            }
            Event::Flushed { db } => self.tell(context, To::Flushed { db }),
            Event::DatabasesSwapped => self.tell(context, To::DatabasesSwapped),

            Event::BlockingSaveStarted => self.tell(context, To::BlockingSaveStarted),
            Event::SaveEnded { succeeded } => self.tell(context, To::SaveEnded { succeeded }),
            Event::ConfigChanged => {
                self.blocked.follow_config(context);
                self.tell(context, To::SettingsChanged(settings::read(context)));
            }
            Event::ShuttingDown => {
                self.finish_disk_jobs(context);
                self.tell(context, To::ShuttingDown);
            }

            Event::Promoted => {
                self.pass_on_hellos(context);
                self.tell(context, To::Promoted { in_transaction: context.is_in_transaction() });
                self.commands_at_promotion = Some(commands_run());
            }
            Event::Demoted => {
                context.subscribe(Topic::Clients);
                self.tell(context, To::Demoted);
            }
            Event::ReplicaJoined => {
                let in_promotion = self.commands_at_promotion.take() == Some(commands_run());
                self.tell(context, To::ReplicaJoined { in_promotion });
            }
            Event::ReplicaLeft => self.tell(context, To::ReplicaLeft),
            Event::Message { sender, payload } => {
                // A message of a newer version may not be understood.
                if let (Ok(sender), Ok(message)) =
                    (str::from_utf8(sender), postcard::from_bytes(payload))
                {
                    self.tell(context, To::Message { sender, message });
                }
            }
        }
        let to_unblock = self.carry_out(context);
        if context.is_subscribed(Topic::EventLoop) && !self.follows_turns {
            self.stop_following_turns(context, event);
        }
        to_unblock
    }

    /// The subscription can be ended only in some events, so a cron that finds it idle starts a timer.
    fn stop_following_turns(&mut self, context: &Context, event: Event) {
        match event {
            Event::WaitOver { .. } | Event::Timer(_) => {
                context.unsubscribe_from_event_loop();
                self.turn_is_open = false;
            }
            Event::Cron { .. } => _ = Timer::start(context, 0),
            _ => {}
        }
    }

    /// Ends every command and every event: does what the node asks, and sees to it that the server calls
    /// again when the node needs it to. Gives the clients to unblock.
    fn carry_out(&mut self, context: &Context) -> Vec<BlockedClient> {
        let mut to_unblock = Vec::new();
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Unblock(call) => to_unblock.extend(self.blocked.mark_unblocked(call)),
                Action::StartTimers(count) => (0..count).for_each(|_| _ = Timer::start(context, 0)),
                Action::Disk(job) => self.disk.run(job, &self.resources.files),
                Action::Publish(name, event, count) => {
                    let event = match event {
                        KeyspaceEvent::Expire => c"sem.expire",
                        KeyspaceEvent::Release => c"sem.release",
                        KeyspaceEvent::Limit => c"sem.limit",
                        KeyspaceEvent::Acquire => c"sem.acquire",
                    };
                    let names = self.key_names(&name);
                    (0..count).for_each(|_| context.notify(event, &names.hash));
                }
                Action::Log(LogLevel::Notice, text) => context.log_notice(&text),
                Action::Log(LogLevel::Warning, text) => context.log_warning(&text),
                Action::AskReplicas => context.send_to_replicas(c"REPLCONF", &[b"GETACK", b"*"]),
                Action::TellReplicas(notice) => {
                    let text = notice.text();
                    match notice.is_stopping {
                        false => {
                            context.send_to_replicas(c"CLIENT", &[b"SETNAME", text.as_bytes()])
                        }
                        true => {
                            context.send_last_to_replicas(&[b"CLIENT", b"SETNAME", text.as_bytes()])
                        }
                    }
                }
                Action::Send(node, message) => {
                    context.send_message(
                        node.as_deref(),
                        &postcard::to_stdvec(&message).unwrap_or_default(),
                    );
                }
            }
        }
        let needs = self.node.needs();
        context.overhear_commands(needs.hears_hellos);
        if needs.watches_keys {
            context.subscribe_to_key_writes();
        }
        self.follows_turns = needs.follows_turns || self.blocked.has_unchecked();
        if self.follows_turns {
            context.subscribe(Topic::EventLoop);
        }
        let delay_ms = self.alarm.set(context, needs.alarm_at_us, needs.now_us);
        // Redis 7.0 may have settled already how long to sleep, and would then miss a new timer.
        if (needs.needs_turn || delay_ms.is_some_and(|delay_ms| delay_ms < 100))
            && !self.turn_is_open
        {
            server::wake_event_loop();
        }
        to_unblock
    }

    fn check_held_replies(&mut self, context: &Context, closing: Option<u64>) {
        for reply in self.blocked.take_dropped(context, closing) {
            self.tell(context, core::Event::ReplyLost(&reply));
        }
    }

    fn take_disk_reports(&mut self, context: &Context) {
        for report in self.disk.take_reports() {
            self.tell(context, core::Event::Disk(report));
        }
    }

    fn finish_disk_jobs(&mut self, context: &Context) {
        self.disk.finish();
        self.take_disk_reports(context);
    }

    #[inline(always)]
    fn pass_on_hellos(&mut self, context: &Context) {
        if !self.hellos.is_empty() {
            for (hello, at_us) in self.hellos.take() {
                self.tell(context, core::Event::Hello(hello, at_us));
            }
        }
    }

    fn follow_resetstat(&mut self) {
        if let Some(at_reset) = self.resets.look(self.node.totals(), self.blocked.count()) {
            self.node.count_from(at_reset);
            ABANDONED.store(0, Relaxed);
        }
    }

    pub fn prepare_unload(&mut self, context: &Context) -> Result<(), &'static str> {
        let objection =
            self.node.objection_to_unload(&Server { context, resources: &self.resources });
        objection.map_or(Ok(()), Err)?;
        self.finish_disk_jobs(context);
        Ok(())
    }

    pub fn unload(&mut self, context: &Context) {
        self.tell(context, core::Event::Unloading);
    }
}
