use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt::Display;

use redis_semaphore_core::{Name, Now, View};

use super::arguments::Arguments;
use super::call::with_engine;
use super::error::Failure;
use super::number::COUNT;
use super::{DO_NOT_CACHE, SINCE_SECOND};
use crate::engine::Engine;
use crate::reply::QueueReply;
use crate::server::{Argument, Command, Context, Mode, Reply, Spec, Str};
use crate::store::Keys;

const DEFAULT_COUNT: i64 = 100;

pub struct Queues;

impl Command for Queues {
    const SPEC: Spec = Spec {
        name: c"sem.queues",
        summary: c"Lists the semaphores that have waiters, longest wait first.",
        complexity: c"O(Q) for Q semaphores that have waiters",
        since: SINCE_SECOND,
        flags: "readonly",
        acl_categories: c"read slow",
        tips: Some(DO_NOT_CACHE),
        access: None,
        arguments: &[Argument::IntegerOption(c"COUNT", c"count")],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let (mut args, mut most) = (Arguments::new(args), DEFAULT_COUNT);
        while args.option(&["COUNT"])?.is_some() {
            most = args.number(&COUNT)?;
        }
        // There the server would look every key up in the transaction's own slot.
        if context.is_cluster() && !context.may_block() {
            return Err(Failure::Conflict(
                "in a cluster SEM.QUEUES can't be used inside MULTI or a script",
            ));
        }
        with_engine(context, |engine, now| {
            let queues = engine.scheduler.queues(context.db());
            let mut by_age: BinaryHeap<_> = queues
                .filter_map(|(name, queue)| Some(Reverse((queue.oldest_since_us()?, name.clone()))))
                .collect();
            let oldest_first = std::iter::from_fn(|| by_age.pop());
            let described = oldest_first.filter_map(|Reverse((since_us, name))| {
                describe(context, engine, name, since_us, now)
            });
            described.take(most as usize).collect::<Vec<_>>().send(context);
            Ok(())
        })
    }
}

fn describe(
    context: &Context,
    engine: &mut Engine,
    name: Name,
    since_us: i64,
    now: Now,
) -> Option<QueueReply> {
    let names = Some(engine.namer.of(&name)).filter(|names| context.may_see(&names.keys()))?;
    let status = View::open(&mut Keys::open(context, &names, None, Mode::Peek), now)
        .and_then(|mut view| view.status())
        .ok()?;
    let queue = engine.scheduler.queue(&name)?;
    Some(QueueReply {
        waiters: queue.len() as i64,
        waited_ms: now.ms_since(since_us),
        used: status.used,
        limit: status.limit.or_else(|| queue.iter().next()?.request.limit),
        name,
    })
}
