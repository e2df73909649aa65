//! The commands. Each has its entry in `COMMAND DOCS`. The core parses their arguments into a [`Command`],
//! and all then go through the same checks to the node.

mod acquire;
mod lease;
mod operator;
mod rates;
mod reads;

use std::ffi::CStr;
use std::fmt::Display;
use std::marker::PhantomData;

use redis_semaphore_core::protocol::{self, Mistake, Verb};
use redis_semaphore_core::{Caller, Command, Name, Owner, Shown, Ttl};

use crate::driver::{self, Driver};
use crate::server::{self, Context, KeyAccess, Spec, Str};
use crate::settings;

/// For replies that depend on the clock.
const DO_NOT_CACHE: &CStr = c"nondeterministic_output dont_cache";

const SINCE_FIRST: &CStr = c"0.1.0";
const SINCE_SECOND: &CStr = c"0.2.0";
const SINCE_THIRD: &CStr = c"0.3.0";

/// Gives the commands' names.
pub fn register(context: &Context) -> Result<Vec<&'static CStr>, String> {
    Ok(vec![
        context.register::<Checked<acquire::Acquire>>()?,
        context.register::<Checked<acquire::AcquireAll>>()?,
        context.register::<Checked<acquire::Listen>>()?,
        context.register::<Checked<lease::Refresh>>()?,
        context.register::<Checked<lease::Resize>>()?,
        context.register::<Checked<lease::Release>>()?,
        context.register::<Checked<lease::Revoke>>()?,
        context.register::<Checked<lease::Check>>()?,
        context.register::<Checked<rates::Settle>>()?,
        context.register::<Checked<rates::Pause>>()?,
        context.register::<Checked<reads::Status>>()?,
        context.register::<Checked<reads::Queues>>()?,
        context.register::<Checked<operator::SetLimit>>()?,
        context.register::<Checked<operator::IncrLimit>>()?,
        context.register::<Checked<operator::UnsetLimit>>()?,
        context.register::<Checked<operator::Cleanup>>()?,
        context.register::<Checked<operator::Reset>>()?,
        context.register::<Checked<operator::EndGrace>>()?,
        #[cfg(debug_assertions)]
        context.register::<Checked<operator::Panic>>()?,
    ])
}

/// Why a command fails before it reaches the node. The text is the error reply.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Arguments(#[from] Mistake),
    #[error("ERR BIND can't be used in a script, which has no connection of its own")]
    BoundInScript,
    #[error("ERR in a cluster SEM.QUEUES can't be used inside MULTI or a script")]
    QueuesInTransaction,
    #[error(
        "NOPERM no permission for '{0}': a semaphore needs its name, and that with :owners and :fencing"
    )]
    NoPermission(Shown),
    #[error("CROSSSLOT in a cluster a semaphore's name needs a hash tag, such as '{{{0}}}'")]
    NoHashTag(Shown),
    #[error("CROSSSLOT the names must share a hash tag")]
    SeveralSlots,
    #[error("ERR '{0}' is listed twice, or is a key of another of the semaphores")]
    SharedKey(Shown),
    #[error("TRYAGAIN this semaphore's slot is being moved")]
    SlotOnTheMove,
    #[error("READONLY this command needs the primary: a replica may be behind")]
    OnReplica,
    #[error("ERR a semaphore command can't run inside another")]
    Reentered,
}

struct Session<'a> {
    driver: &'a mut Driver,
    db: i32,
}

impl protocol::Session for Session<'_> {
    type Word = Str;

    fn name(&mut self, text: &[u8]) -> Name {
        self.driver.name(self.db, text)
    }

    fn new_owner(&mut self) -> Owner {
        self.driver.new_owner()
    }

    fn default_ttl(&self) -> Ttl {
        settings::default_ttl()
    }
}

trait Handler {
    const VERB: Verb;
    const SPEC: Spec;

    /// See [`server::Command::count_names`].
    fn count_names(_args: &[Str]) -> usize {
        0
    }

    /// Refuses what this command can't do in this context, and subscribes to the events that it needs.
    fn check(_context: &Context, _command: &Command) -> Result<(), Failure> {
        Ok(())
    }
}

struct Checked<H>(PhantomData<H>);

impl<H: Handler> server::Command for Checked<H> {
    const SPEC: Spec = H::SPEC;

    fn count_names(args: &[Str]) -> usize {
        H::count_names(args)
    }

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let run = |driver: &mut Driver| {
            driver.before_command();
            let command =
                protocol::parse(H::VERB, args, &mut Session { driver, db: context.db() })?;
            H::check(context, &command)?;
            submit(context, driver, &command, H::SPEC.access)
        };
        driver::with(run).ok_or(Failure::Reentered)?
    }
}

fn submit(
    context: &Context,
    driver: &mut Driver,
    command: &Command,
    access: Option<KeyAccess>,
) -> Result<(), Failure> {
    let user = context.user_name();
    if let Some(access) = access {
        check_keys(context, driver, command, user.as_ref(), access)?;
    }
    let caller = Caller {
        connection: context.client_id(),
        db: context.db(),
        user: user.map(|user| user.bytes().into()),
        can_block: context.may_block(),
    };
    driver.command(context, &caller, command);
    Ok(())
}

/// The server knows only of the keys among a command's arguments, so it checks neither the permissions
/// nor the slot of a semaphore's other two.
fn check_keys(
    context: &Context,
    driver: &Driver,
    command: &Command,
    user: Option<&Str>,
    access: KeyAccess,
) -> Result<(), Failure> {
    let all: smallvec::SmallVec<[_; 1]> =
        command.names().map(|name| driver.key_names(name)).collect();
    for names in &all {
        // Two handles on one key would not see each other delete it.
        let is_its_name = |key: &&Str| key.bytes() == names.name.bytes();
        if all.len() > 1
            && all.iter().flat_map(|other| other.keys()).filter(is_its_name).count() > 1
        {
            return Err(Failure::SharedKey(Shown::new(names.name.bytes())));
        }
        if let Some(key) = context.forbidden_key(user, &[&names.owners, &names.fencing], access) {
            return Err(Failure::NoPermission(Shown::new(key.bytes())));
        }
    }
    // A writable replica would grant permits that its primary knows nothing of.
    if access == KeyAccess::Write && context.is_replica() {
        return Err(Failure::OnReplica);
    }
    let Some(first) = all.first().filter(|_| context.is_cluster()) else { return Ok(()) };
    if first.name.slot().is_none() {
        return Err(Failure::NoHashTag(Shown::new(first.name.bytes())));
    }
    if all.iter().any(|names| names.name.slot() != first.name.slot()) {
        return Err(Failure::SeveralSlots);
    }
    let is_settled = match access {
        KeyAccess::Read => context.may_read(first.phantoms()),
        KeyAccess::Write => context.may_write(first.phantoms()),
    };
    if is_settled { Ok(()) } else { Err(Failure::SlotOnTheMove) }
}
