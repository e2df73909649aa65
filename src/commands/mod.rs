//! The commands: each parses its arguments, runs the rules and replies, with its docs beside it.

mod acquire;
mod arguments;
mod call;
mod error;
mod lease;
mod limit;
mod listen;
mod number;
mod operator;
mod options;
mod queues;
mod status;

use crate::server::Context;

/// For replies that depend on the clock.
const DO_NOT_CACHE: &std::ffi::CStr = c"nondeterministic_output dont_cache";

const SINCE_FIRST: &std::ffi::CStr = c"0.1.0";
const SINCE_SECOND: &std::ffi::CStr = c"0.2.0";

pub fn register(context: &Context) -> Result<(), String> {
    context.register::<acquire::Acquire>()?;
    context.register::<acquire::AcquireAll>()?;
    context.register::<lease::Resize>()?;
    context.register::<queues::Queues>()?;
    context.register::<lease::Refresh>()?;
    context.register::<lease::Release>()?;
    context.register::<lease::Check>()?;
    context.register::<lease::Revoke>()?;
    context.register::<listen::Listen>()?;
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
