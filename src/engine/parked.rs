//! Blocked clients, and the last step of an answer: sending it, to a caller that can use it.

use std::collections::BTreeMap;

use redis_semaphore_core::scheduler::{self, Letter, News};
use redis_semaphore_core::{Error, Name, Now, Scheduler, Ticket};

use crate::reply::EventReply;
use crate::server::{BlockedClient, Context, KeyAccess, Reply, Str, Topic};
use crate::store::Namer;

#[derive(Default)]
pub struct Parked {
    /// Each with whether we have unblocked it.
    clients: BTreeMap<Ticket, (BlockedClient, bool)>,
    /// Valkey holds a reply back for a turn, and drops it if the client goes meanwhile.
    server_holds_replies: bool,
    /// Whether a reply can trip `client-output-buffer-limit`, and so be dropped with its client.
    output_is_limited: bool,
    /// Grants that Valkey has held back, with their clients, to be checked against that limit.
    unchecked: Vec<(u64, Letter)>,
}

impl Parked {
    pub fn new(is_valkey: bool) -> Self {
        Self { server_holds_replies: is_valkey, ..Self::default() }
    }

    pub fn follow_config(&mut self, context: &Context) {
        let limits = context.config("client-output-buffer-limit");
        self.output_is_limited = limits.is_some_and(|limits| !limits.starts_with("normal 0 0 "));
    }

    pub fn block(&mut self, context: &Context, key: Option<&Str>, ticket: Ticket) {
        self.clients.insert(ticket, (BlockedClient::block(context, key, ticket), false));
    }

    pub fn mark_unblocked(&mut self, tickets: Vec<Ticket>) -> Vec<BlockedClient> {
        let take = |ticket| {
            let (client, is_unblocked) = self.clients.get_mut(&ticket)?;
            *is_unblocked = true;
            Some(client.clone())
        };
        tickets.into_iter().filter_map(take).collect()
    }

    pub fn forget(&mut self, ticket: Ticket) {
        self.clients.remove(&ticket);
    }

    pub fn has_unchecked(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub fn send_reply(
        &mut self,
        context: &Context,
        ticket: Ticket,
        scheduler: &mut Scheduler,
        namer: &mut Namer,
        now: Now,
    ) {
        let mut letter = match scheduler.reply(ticket, now) {
            Some(scheduler::Reply::Letter(letter)) => letter,
            Some(scheduler::Reply::Events(events)) => {
                return self.send_events(context, events, scheduler, namer, now);
            }
            None => return None::<i64>.send(context),
        };
        if !may_use(context, namer, &letter) {
            withdraw(&mut letter, scheduler, now);
        }
        letter.send(context);
        if self.server_holds_replies
            && self.clients.get(&ticket).is_some_and(|&(_, is_ours)| is_ours)
        {
            if self.output_is_limited {
                context.subscribe(Topic::Clients);
                self.unchecked.push((context.client_id(), letter.clone()));
            }
            scheduler.keep_until_sent(ticket, letter);
        } else if self.reply_is_dropped(context) {
            scheduler.take_back(&letter, now);
        }
    }

    pub fn send_events(
        &self,
        context: &Context,
        mut events: Vec<Letter>,
        scheduler: &mut Scheduler,
        namer: &mut Namer,
        now: Now,
    ) {
        let mut permitted: Option<Name> = None;
        for letter in events.iter_mut().filter(|letter| letter.has_grants()) {
            let is_single = matches!(letter.news, News::Answer(_));
            if is_single && permitted.as_ref() == Some(&letter.name)
                || may_use(context, namer, letter)
            {
                permitted = is_single.then(|| letter.name.clone());
            } else {
                withdraw(letter, scheduler, now);
            }
        }
        events.iter().map(EventReply).collect::<Vec<_>>().send(context);
        if events.iter().any(Letter::has_grants) && self.reply_is_dropped(context) {
            events.iter().for_each(|letter| scheduler.take_back(letter, now));
        }
    }

    /// Whether the reply that was just sent will never arrive.
    pub fn reply_is_dropped(&self, context: &Context) -> bool {
        self.output_is_limited && context.is_dropping(context.client_id())
    }

    /// The server has passed on the replies that it held. `closing` is a client that it is freeing, which
    /// can come first; otherwise this is the end of a turn.
    pub fn check_held_replies(
        &mut self,
        context: &Context,
        closing: Option<u64>,
        scheduler: &mut Scheduler,
        now: Now,
    ) {
        let is_due = |&mut (client_id, _): &mut (u64, Letter)| {
            closing.is_none_or(|closing| closing == client_id)
        };
        for (client_id, letter) in self.unchecked.extract_if(.., is_due) {
            if context.is_dropping(client_id) {
                scheduler.take_back(&letter, now);
            }
        }
    }
}

/// A user's permissions may have changed while it waited.
fn may_use(context: &Context, namer: &mut Namer, letter: &Letter) -> bool {
    letter.grants().all(|(name, _)| {
        let names = namer.of(name);
        let may_run = match letter.news {
            News::Grants(_) => {
                context.may_run(&[&Str::new(b"sem.macquire"), &Str::new(b"1"), &names.details])
            }
            _ => context.may_run(&[&Str::new(b"sem.acquire"), &names.details]),
        };
        may_run
            && context.forbidden_key(&[&names.owners, &names.fencing], KeyAccess::Write).is_none()
    })
}

fn withdraw(letter: &mut Letter, scheduler: &mut Scheduler, now: Now) {
    scheduler.take_back(letter, now);
    letter.fail(Error::PermissionLost);
}
