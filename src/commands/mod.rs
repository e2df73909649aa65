//! The commands: each parses its arguments, runs the rules and replies, with its docs beside it.

mod acquire;
mod arguments;
mod error;
mod lease;
mod limit;
mod operator;
mod status;

use redis_semaphore_core::{Error, Now, Semaphore, View};

pub use acquire::GrantReply;
pub use arguments::integer_in;
pub use error::Shown;

use crate::clock;
use crate::server::{Context, KeyAccess, Mode, Reply, Str};
use crate::state::{self, State};
use crate::store::{Keys, Name, has_hash_tag};
use error::Failure;

/// For replies that depend on the clock.
const DO_NOT_CACHE: &std::ffi::CStr = c"nondeterministic_output dont_cache";

pub fn register(context: &Context) -> Result<(), String> {
    context.register::<acquire::Acquire>()?;
    context.register::<lease::Refresh>()?;
    context.register::<lease::Release>()?;
    context.register::<lease::Check>()?;
    context.register::<status::Status>()?;
    context.register::<limit::SetLimit>()?;
    context.register::<limit::IncrLimit>()?;
    context.register::<limit::UnsetLimit>()?;
    context.register::<operator::Cleanup>()?;
    context.register::<operator::Reset>()?;
    context.register::<operator::EndGrace>()?;
    #[cfg(debug_assertions)]
    context.register::<operator::Panic>()?;
    Ok(())
}

/// A command on one semaphore, past the checks that they all share.
struct Call<'a> {
    context: &'a Context,
    state: &'a mut State,
    name: Name,
    now: Now,
}

impl Call<'_> {
    fn run(
        context: &Context,
        name: &Str,
        access: KeyAccess,
        body: impl FnOnce(&mut Call) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let checked = |state: &mut State| {
            let name = state.name(context.db(), name.bytes());
            if let Some(key) = context.forbidden_key([name.owners(), name.fencing()], access) {
                return Err(Failure::NoPermission(Shown::new(key.bytes())));
            }
            // A writable replica would grant permits that its primary knows nothing of.
            if access == KeyAccess::Write && context.is_replica() {
                return Err(Failure::OnReplica);
            }
            if state.is_cluster {
                check_slot(context, &name, access)?;
            }
            body(&mut Call { context, state, name, now: clock::now() })
        };
        state::with(checked).unwrap_or(Err(Failure::Reentered))
    }

    fn write<T>(
        &mut self,
        owner: Option<&Str>,
        operation: impl FnOnce(&mut Semaphore<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.state.operate(self.context, &self.name, owner, self.now, operation)
    }

    fn read<T>(
        &self,
        owner: Option<&Str>,
        look: impl FnOnce(&mut View<Keys>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut keys = Keys::open(self.context, &self.name, owner, Mode::Read)?;
        look(&mut View::open(&mut keys, self.now)?)
    }

    /// For commands that tell a client that its lease is good.
    fn must_be_sure_of_role(&mut self) -> Result<(), Failure> {
        self.state.failover.doubt(self.now).map_or(Ok(()), |_| Err(Failure::RoleInDoubt))
    }
}

/// The server routes by the name alone, and doesn't know that the other two keys may have left.
fn check_slot(context: &Context, name: &Name, access: KeyAccess) -> Result<(), Failure> {
    if !has_hash_tag(name.bytes()) {
        return Err(Failure::NoHashTag(Shown::new(name.bytes())));
    }
    let is_settled = match access {
        KeyAccess::Read => context.may_read(name.phantoms()),
        KeyAccess::Write => context.may_write(name.phantoms()),
    };
    if is_settled { Ok(()) } else { Err(Failure::SlotOnTheMove) }
}

/// For commands whose reply is just what the operation returns.
fn write_and_reply<T: Reply>(
    context: &Context,
    name: &Str,
    operation: impl FnOnce(&mut Semaphore<Keys>) -> Result<T, Error>,
) -> Result<(), Failure> {
    Call::run(context, name, KeyAccess::Write, |call| {
        call.write(None, operation)?.send(context);
        Ok(())
    })
}
