//! Every command but an acquire, with its retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bstr::BString;
use smallvec::SmallVec;

use super::claim::{Claim, Stage};
use super::timers::Timer;
use super::timing::{
    Backoff, CLEAN_UP_WINDOW, CONFIRMATION_TIMEOUT, LONGEST_PAUSE, LONGEST_RELEASE, PATIENCE,
    REPLY_TIMEOUT, RETRY_WINDOW,
};
use super::{Answer, ClaimId, Concern, Expected, Failure, Lane, Rules, ServerId, TaskId, Ticket};
use crate::error::{Error, Result};
use crate::layout::Peer;
use crate::resp::{Command, Reply};

/// A command that belongs to no claim, such as a status.
pub struct Question {
    pub command: Command,
    pub to: Recipient,
    /// False if it may be retried only while the server is known not to have run it.
    pub is_repeatable: bool,
    /// A refresh or a release, which takes `INBOX`. It goes through the inbox only if one is open already, so
    /// that a client which only operates needs no permission for one.
    pub may_be_confirmed: bool,
}

pub enum Recipient {
    /// Whichever server has this name, through outages.
    PrimaryOf(BString),
    /// This server alone. It is asked again only if the link had died while idle.
    Peer(Peer),
}

/// A command about one of a claim's names.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    Refresh,
    /// One attempt at a refresh, before the caller has the grant.
    Check,
    Shrink(u64),
    Grow(u64),
    Settle {
        token: u64,
        delta: i64,
    },
    /// It is retried for as long as the lease may last.
    Release {
        token: Option<u64>,
        ttl: Option<Duration>,
    },
    /// A last refresh, which leaves the lease to lapse after this long.
    Linger(Duration),
    /// A release by the owner id alone, which also ends its wait.
    Withdraw,
}

/// Each with the position of its name.
pub type Updates = SmallVec<[(usize, Update); 1]>;

/// Who waits for a task.
#[derive(Clone, Copy, Debug)]
pub enum Caller {
    Ticket(Ticket),
    /// Its claim, whose next step follows once all such tasks have answered.
    Claim,
}

pub struct Task {
    work: Work,
    /// None once it has been answered. The task may go on in the background.
    pub caller: Option<Caller>,
    stage: TaskStage,
    began: Instant,
    /// When the present attempt began.
    pub sent: Instant,
    backoff: Backoff,
    /// An earlier attempt may have had its effect.
    pub may_have_worked: bool,
    /// The token that a refresh named.
    pub token: Option<u64>,
}

enum Work {
    Ask(Box<Question>),
    Update { claim: ClaimId, part: usize, update: Update },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskStage {
    Routing,
    Sent { server: ServerId, lane: Lane, inbox_was_open: bool },
    Confirming(ServerId),
    Pausing,
}

impl Update {
    /// Whether it only tidies up after work that is done. Its failure is then no reason to keep a caller waiting,
    /// nor to fail it.
    pub fn follows_the_work(self) -> bool {
        !matches!(self, Self::Refresh | Self::Check | Self::Grow(_))
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Refresh | Self::Check => "refresh",
            Self::Shrink(_) | Self::Grow(_) => "resize",
            Self::Settle { .. } => "settlement",
            Self::Release { .. } | Self::Linger(_) | Self::Withdraw => "release",
        }
    }
}

impl Task {
    pub fn is_for_a_claim(&self) -> bool {
        matches!(self.work, Work::Update { .. })
    }
}

/// Starting.
impl Rules {
    pub fn ask(&mut self, question: Question) -> Ticket {
        let ticket = self.next_ticket();
        self.start_task(Work::Ask(Box::new(question)), Some(Caller::Ticket(ticket)));
        ticket
    }

    pub(super) fn start_updates(&mut self, id: ClaimId, caller: Option<Caller>, updates: Updates) {
        // All are counted first, since one may be over before the next has begun.
        let (claim, count) = (self.claim(id), updates.len());
        claim.tasks += count as u32;
        if let Some(Caller::Claim) = caller {
            claim.awaited += count as u32;
        }
        self.under_way += count;
        for (part, update) in updates {
            self.start_task(Work::Update { claim: id, part, update }, caller);
        }
    }

    fn start_task(&mut self, work: Work, caller: Option<Caller>) {
        let (id, now, backoff) = (TaskId(self.next_id()), self.now, Backoff::default());
        let stage = TaskStage::Routing;
        let task = Task {
            work,
            caller,
            stage,
            began: now,
            sent: now,
            backoff,
            may_have_worked: false,
            token: None,
        };
        self.tasks.insert(id, task);
        self.attempt_task(id);
    }

    pub(super) fn attempt_task(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        task.sent = self.now;
        let to_peer = match &task.work {
            Work::Ask(question) => matches!(question.to, Recipient::Peer(_)),
            &Work::Update { claim, update, .. } => match self.why_needless(claim, update) {
                Some(error) => return self.end_task(id, Err(error)),
                None => false,
            },
        };
        if let Some(patience) = self.patience_of(&self.tasks[&id]) {
            self.timers.set(Timer::Task(id), self.now + patience);
        }
        let must_wait = !to_peer && self.must_await_layout();
        let mut task = self.tasks.remove(&id).expect("it was there");
        let sent = if must_wait {
            self.routing.park_task(id);
            Ok(TaskStage::Routing)
        } else {
            self.send_task(id, &mut task)
        };
        task.stage = *sent.as_ref().unwrap_or(&TaskStage::Routing);
        self.tasks.insert(id, task);
        if let Err(error) = sent {
            self.on_task_failure(id, Failure::unsent(error));
        }
    }

    fn send_task(&mut self, id: TaskId, task: &mut Task) -> Result<TaskStage> {
        let mut timeout = self.reply_timeout();
        let (server, lane, takes_inbox) = match task.work {
            Work::Ask(ref question) => {
                let server = match &question.to {
                    Recipient::PrimaryOf(name) => self.primary_of(name)?,
                    Recipient::Peer(peer) => self.server_at(&peer.address, peer.is_sentinel),
                };
                self.command.clone_from(&question.command);
                let takes_inbox = question.may_be_confirmed && self.servers[server].inbox.is_some();
                (server, if takes_inbox { Lane::KeepAlive } else { Lane::General }, takes_inbox)
            }
            Work::Update { claim, part, update } => {
                let options = Arc::clone(&self.claim(claim).options);
                let server = self.primary_of(&options.parts[part].name)?;
                let takes_inbox = !matches!(update, Update::Settle { .. });
                if takes_inbox {
                    // Only an update that must be confirmed needs the inbox to be open, so none waits for that.
                    self.inbox(server);
                }
                let claim = &self.claims[&claim];
                task.token = claim.grants.get(part).and_then(|grant| grant.known_token());
                self.command.clear();
                write_update(&mut self.command, claim, part, update);
                if let Update::Refresh = update {
                    timeout = timeout.min(claim.grants[part].refresh_timeout());
                }
                (server, Lane::KeepAlive, takes_inbox)
            }
        };
        let inbox = self.servers[server].inbox.as_ref().filter(|_| takes_inbox);
        if let Some(inbox) = inbox {
            self.command.add(("INBOX", inbox.name.as_str())).add(("TAG", id.0));
        }
        let inbox_was_open = inbox.is_some_and(|inbox| inbox.is_open());
        self.send(server, lane, Expected::Task(id), timeout);
        Ok(TaskStage::Sent { server, lane, inbox_was_open })
    }
}

fn write_update(command: &mut Command, claim: &Claim, index: usize, update: Update) {
    let (part, grant) = (&claim.options.parts[index], claim.grants.get(index));
    let (lease, token) = ((&part.name, &*claim.owner), grant.and_then(|grant| grant.known_token()));
    match update {
        // A refresh names the TTL, since the deadline is computed from that, and another client may have changed
        // the one that the server has stored.
        Update::Refresh | Update::Check => {
            let ttl = grant.and_then(|grant| grant.ttl);
            command
                .add(("SEM.REFRESH", lease))
                .option("TOKEN", token)
                .option("TTL", ttl)
                .flag("PERSIST", ttl.is_none())
        }
        Update::Linger(length) => {
            command.add(("SEM.REFRESH", lease)).option("TOKEN", token).add(("TTL", length))
        }
        Update::Shrink(permits) | Update::Grow(permits) => {
            command.add(("SEM.RESIZE", lease)).add(permits).option("TOKEN", token)
        }
        Update::Settle { token, delta } => command
            .add(("SEM.SETTLE", &part.name))
            .add((token, delta))
            .option("GROUP", claim.options.group.as_ref())
            .option("WINDOW", part.ttl),
        Update::Release { token, .. } => command.add(("SEM.RELEASE", lease)).option("TOKEN", token),
        Update::Withdraw => command.add(("SEM.RELEASE", lease)),
    };
}

/// Outcomes.
impl Rules {
    pub(super) fn on_task_reply(
        &mut self,
        server: ServerId,
        lane: Lane,
        id: TaskId,
        reply: Result<Reply>,
    ) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let had_inbox = matches!(task.stage, TaskStage::Sent { inbox_was_open: true, .. });
        match reply {
            Ok(reply) if reply.is_waiting() => {
                task.stage = TaskStage::Confirming(server);
                self.timers.set(Timer::Task(id), self.now + CONFIRMATION_TIMEOUT);
            }
            // A new link may reach the primary through the same address.
            Err(error) if error.code() == Some("READONLY") => {
                let is_unrouted =
                    matches!(&task.work, Work::Ask(it) if matches!(it.to, Recipient::Peer(_)));
                self.close_link(
                    server,
                    lane,
                    Error::unreachable(&self.servers[server].peer.address, &error),
                );
                if !is_unrouted && self.may_redial(server) {
                    self.retry_task(id, Duration::ZERO);
                } else {
                    self.on_task_outcome(id, Err(error));
                }
            }
            Err(error) if error.code() == Some("SEMNOINBOX") && had_inbox => {
                self.close_all(server, error.clone());
                self.on_task_outcome(id, Err(error));
            }
            outcome => self.on_task_outcome(id, outcome),
        }
    }

    pub(super) fn on_task_outcome(&mut self, id: TaskId, outcome: Result<Reply>) {
        let Some(task) = self.tasks.get(&id) else { return };
        match (outcome, &task.work) {
            (Err(error), _) => self.on_task_failure(id, error.into()),
            // A renewal has overtaken the refresh, which is repeated with the new token.
            (Ok(reply), &Work::Update { claim, part, update: Update::Refresh })
                if reply.is_nil()
                    && self.claims[&claim]
                        .grants
                        .get(part)
                        .is_some_and(|it| it.known_token() != task.token) =>
            {
                self.retry_task(id, Duration::ZERO);
            }
            (outcome, _) => self.end_task(id, outcome),
        }
    }

    pub(super) fn on_task_failure(&mut self, id: TaskId, failure: Failure) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        task.may_have_worked |= failure.was_sent && failure.error.may_have_worked();
        let task = &self.tasks[&id];
        // A lookup's own questions fail whenever a Sentinel or a node is down, which says nothing of the layout.
        if !matches!(&task.work, Work::Ask(question) if matches!(question.to, Recipient::Peer(_))) {
            self.routing.note_failure(&failure.error);
        }
        if !self.may_retry_task(task, &failure) {
            return self.end_task(id, Err(failure.error));
        }
        let mut longest_pause = LONGEST_PAUSE;
        if let Work::Update { claim, part, update } = task.work {
            if update.follows_the_work() && self.now - task.began >= PATIENCE {
                self.stop_waiting_for(id, failure.error);
            } else if let Update::Refresh = update {
                let Claim { options, grants, .. } = &self.claims[&claim];
                longest_pause = grants
                    .get(part)
                    .map_or(LONGEST_PAUSE, |it| it.longest_pause(&options.parts[part]));
                if failure.error.code() != Some("SEMNOINBOX") {
                    self.warn(
                        claim,
                        Concern::Delay,
                        format!("refresh failed; retrying: {}", failure.error),
                    );
                }
            }
        }
        let backoff =
            &mut self.tasks.get_mut(&id).expect("an update goes on without its caller").backoff;
        let pause = backoff.next_pause(longest_pause, &mut self.random);
        self.retry_task(id, pause);
    }

    fn may_retry_task(&self, task: &Task, Failure { error, was_sent }: &Failure) -> bool {
        let window = match &task.work {
            Work::Ask(question) => match question.to {
                Recipient::Peer(_) => {
                    let was_idle =
                        *was_sent && error.outcome_is_unknown() && task.backoff.failures == 0;
                    return was_idle && self.now - task.began < REPLY_TIMEOUT / 2;
                }
                _ if !question.is_repeatable && *was_sent && error.outcome_is_unknown() => {
                    return false;
                }
                _ if self.routing.is_established => RETRY_WINDOW,
                _ => self.timeouts.first_contact,
            },
            &Work::Update { claim, part, update } => match update {
                // It ends with the lease's deadline.
                Update::Refresh if task.caller.is_none() => Duration::MAX,
                Update::Refresh | Update::Shrink(_) | Update::Grow(_) => RETRY_WINDOW,
                Update::Check => Duration::ZERO,
                // Counting a cost twice is safe, but giving it back twice is not.
                Update::Settle { delta: ..0, .. } if task.may_have_worked => return false,
                Update::Settle { .. } => until_the_end(self.claims[&claim].options.parts[part].ttl),
                Update::Release { ttl, .. } => until_the_end(ttl),
                Update::Linger(_) => until_the_end(self.claims[&claim].grants[part].ttl),
                Update::Withdraw => CLEAN_UP_WINDOW,
            },
        };
        error.is_transient() && self.now - task.began < window
    }

    fn retry_task(&mut self, earlier: TaskId, pause: Duration) {
        self.timers.clear(Timer::Task(earlier));
        let (id, task) =
            (TaskId(self.next_id()), self.tasks.remove(&earlier).expect("it has just failed"));
        self.tasks.insert(id, Task { stage: TaskStage::Pausing, ..task });
        self.timers.set(Timer::Task(id), self.now + pause);
    }

    /// How long its caller bears with silence, if that is less than the link would.
    fn patience_of(&self, task: &Task) -> Option<Duration> {
        match task.work {
            Work::Ask(_) => self.timeouts.socket,
            // A new attempt at an acquire must follow the return of its grant, however long that takes.
            Work::Update { claim, .. } if self.claims[&claim].stage == Stage::Returning => None,
            Work::Update { update, .. } => {
                (update.follows_the_work() && task.caller.is_some()).then(|| self.patience())
            }
        }
    }

    pub(super) fn on_task_timer(&mut self, id: TaskId) {
        let task = &self.tasks[&id];
        let (server, heard_at) = match task.stage {
            TaskStage::Pausing => return self.attempt_task(id),
            TaskStage::Confirming(server) => {
                let error =
                    Error::unreachable(&self.servers[server].peer.address, "no confirmation came");
                return self.on_task_failure(id, error.into());
            }
            TaskStage::Routing => (None, Some(self.heard_at)),
            TaskStage::Sent { server, lane, .. } => (Some(server), self.quiet_since(server, lane)),
        };
        let Some(patience) = self.patience_of(task) else { return };
        match heard_at.unwrap_or(task.sent).max(task.sent) + patience {
            at if at > self.now => self.timers.set(Timer::Task(id), at),
            _ if task.is_for_a_claim() => self.stop_waiting_for(id, self.silence_of(server)),
            _ => self.end_task(id, Err(self.silence_of(server))),
        }
    }

    /// Answers an update's caller, and lets the update go on in the background.
    fn stop_waiting_for(&mut self, id: TaskId, error: Error) {
        let has_patience = self.patience_of(&self.tasks[&id]).is_some();
        let task = self.tasks.get_mut(&id).expect("it goes on");
        if let Work::Update { claim, part, update } = task.work
            && let Some(caller) = task.caller.take_if(|_| has_patience)
        {
            let text =
                format!("{} failed, and is retried in the background: {error}", update.word());
            self.warn(claim, Concern::Unfinished, text);
            self.tell_of_success(claim, part, caller);
        }
    }

    fn end_task(&mut self, id: TaskId, outcome: Result<Reply>) {
        self.timers.clear(Timer::Task(id));
        let task = self.tasks.remove(&id).expect("a task ends once");
        match (&task.work, task.caller) {
            (&Work::Update { claim, part, update }, _) => {
                self.on_update_ended(claim, part, update, &task, outcome.and_then(Reply::read));
                self.claim(claim).tasks -= 1;
                self.one_less_under_way();
                self.forget_if_unused(claim);
            }
            (Work::Ask(_), Some(Caller::Ticket(ticket))) => {
                self.answer(ticket, outcome.map(|reply| Answer::Reply(reply.0.to_vec())));
            }
            (Work::Ask(_), _) => {}
        }
    }

    pub(super) fn tasks_that_await_confirmation(&self, server: ServerId) -> Vec<TaskId> {
        let waiting =
            self.tasks.iter().filter(|(_, task)| task.stage == TaskStage::Confirming(server));
        let mut ids = Vec::from_iter(waiting.map(|(&id, _)| id));
        ids.sort_unstable();
        ids
    }
}

/// How long to retry for a lease or a window of this length. A permit shouldn't wait for its TTL just because
/// a failover took longer than its holder would.
fn until_the_end(length: Option<Duration>) -> Duration {
    length.unwrap_or(LONGEST_RELEASE).clamp(PATIENCE, LONGEST_RELEASE)
}
