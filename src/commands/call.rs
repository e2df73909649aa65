//! What every command on one semaphore goes through.

use std::sync::Arc;

use redis_semaphore_core::scheduler::{Caller, Response, Site};
use redis_semaphore_core::{Error, Now, Recipient, Scheduler, Semaphore, View};

use super::error::Failure;
use crate::engine::{self, Engine};
use crate::server::{Context, KeyAccess, Mode, Reply, Str};
use crate::store::{KeyNames, Keys};
use crate::text::Shown;

pub fn with_engine(
    context: &Context,
    body: impl FnOnce(&mut Engine, Now) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let run = |engine: &mut Engine| {
        let now = engine.now_serving(context);
        let outcome = body(engine, now);
        engine.settle(context, now);
        outcome
    };
    engine::with(run).unwrap_or(Err(Failure::Reentered))
}

/// A command on one semaphore, past the checks that they all share.
pub struct Call<'a> {
    pub context: &'a Context,
    pub engine: &'a mut Engine,
    pub names: &'a KeyNames,
    pub now: Now,
}

impl Call<'_> {
    pub fn run(
        context: &Context,
        name: &Str,
        access: KeyAccess,
        body: impl FnOnce(&mut Call) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        with_engine(context, |engine, now| {
            let names = &*engine.namer.get(context.db(), name.bytes());
            if let Some(key) = context.forbidden_key(&[&names.owners, &names.fencing], access) {
                return Err(Failure::NoPermission(Shown::new(key.bytes())));
            }
            // A writable replica would grant permits that its primary knows nothing of.
            if access == KeyAccess::Write && context.is_replica() {
                return Err(Failure::OnReplica);
            }
            if context.is_cluster() {
                check_slot(context, names, access)?;
            }
            body(&mut Call { context, engine, names, now })
        })
    }

    /// The calling connection, which waits only if the server lets it and `is_willing`.
    pub fn caller(&self, is_willing: bool) -> Caller {
        Caller::new(
            Recipient::connection(self.context.client_id()),
            is_willing && self.context.may_block(),
        )
    }

    pub fn write<T>(
        &mut self,
        owner: Option<&Str>,
        operation: impl FnOnce(&mut Scheduler, &mut Site<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.engine.write(self.context, self.names, owner, self.now, operation)
    }

    pub fn read<T>(
        &self,
        owner: Option<&Str>,
        look: impl FnOnce(&mut View<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut keys = Keys::open(self.context, self.names, owner, Mode::Read);
        look(&mut View::open(&mut keys, self.now)?)
    }

    /// Replies, or parks the client until the scheduler has its answer.
    pub fn respond<T, R: Reply>(&mut self, response: Response<T>, reply: impl FnOnce(T) -> R) {
        match response {
            Response::Now(value) => reply(value).send(self.context),
            Response::Later(ticket) => self.engine.park(self.context, Some(self.names), ticket),
        }
    }
}

/// The checks for the semaphores of one wait, whose first is the call's own.
pub fn check_all(call: &mut Call, listed: &[&Str]) -> Result<Vec<Arc<KeyNames>>, Failure> {
    let context = call.context;
    let all: Vec<_> =
        listed.iter().map(|name| call.engine.namer.get(context.db(), name.bytes())).collect();
    let keys: Vec<_> = all.iter().flat_map(|names| names.keys()).collect();
    // Two handles on one key would not see each other delete it.
    let is_shared =
        |name: &&&Str| keys.iter().filter(|key| key.bytes() == name.bytes()).count() > 1;
    if let Some(name) = listed.iter().find(is_shared) {
        return Err(Failure::SharedKey(Shown::new(name.bytes())));
    }
    if let Some(key) = context.forbidden_key(&keys, KeyAccess::Write) {
        return Err(Failure::NoPermission(Shown::new(key.bytes())));
    }
    if context.is_cluster() && all.iter().any(|names| names.name.slot() != call.names.name.slot()) {
        return Err(Failure::SeveralSlots);
    }
    Ok(all)
}

/// The server routes by the name alone, and doesn't know that the other two keys may have left.
fn check_slot(context: &Context, names: &KeyNames, access: KeyAccess) -> Result<(), Failure> {
    if names.name.slot().is_none() {
        return Err(Failure::NoHashTag(Shown::new(names.name.bytes())));
    }
    let is_settled = match access {
        KeyAccess::Read => context.may_read(names.phantoms()),
        KeyAccess::Write => context.may_write(names.phantoms()),
    };
    if is_settled { Ok(()) } else { Err(Failure::SlotOnTheMove) }
}

/// For an operator's commands, whose reply is just what the operation returns. The log gets what
/// `describe` makes of that.
pub fn write_and_reply<T: Reply>(
    context: &Context,
    name: &Str,
    operation: impl FnOnce(&mut Semaphore<Keys>) -> Result<T, Error>,
    describe: impl FnOnce(&T) -> Option<String>,
) -> Result<(), Failure> {
    Call::run(context, name, KeyAccess::Write, |call| {
        let outcome = call.write(None, |scheduler, site| scheduler.operate(site, operation))?;
        outcome.send(context);
        if let Some(change) = describe(&outcome) {
            call.engine.log.change(context, &call.names.name, &change, call.now.steady_us);
        }
        Ok(())
    })
}
