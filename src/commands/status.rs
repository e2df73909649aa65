use std::fmt::Display;

use redis_semaphore_core::{GroupId, Queue};

use super::arguments::Arguments;
use super::call::Call;
use super::error::Failure;
use super::limit::GROUP_ARGUMENT;
use super::number::COUNT;
use super::{DO_NOT_CACHE, SINCE_FIRST};
use crate::reply::{WaiterReply, if_any};
use crate::server::{Argument, Command, Context, KeyAccess, Spec, Str};

const DEFAULT_COUNT: i64 = 100;

pub struct Status;

impl Command for Status {
    const SPEC: Spec = Spec {
        name: c"sem.status",
        summary: c"Shows a semaphore's limit and use, and who holds and who waits.",
        complexity: c"O(log N) for N holders; OWNER adds O(its position), FULL adds O(count)",
        since: SINCE_FIRST,
        flags: "readonly",
        acl_categories: c"read slow",
        tips: Some(DO_NOT_CACHE),
        access: Some(KeyAccess::Read),
        arguments: &[
            Argument::Name,
            Argument::TextOption(c"OWNER", c"owner"),
            Argument::Group(
                c"lists",
                &[Argument::Flag(c"FULL"), Argument::IntegerOption(c"COUNT", c"count")],
            ),
            GROUP_ARGUMENT,
        ],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let name = args.name()?;
        let (mut owner, mut full, mut count, mut group) = (None, false, None, None);
        while let Some(option) = args.option(&["OWNER", "FULL", "COUNT", "GROUP"])? {
            match option {
                "OWNER" => owner = Some(args.owner()?),
                "FULL" => full = true,
                "GROUP" => group = Some(args.group()?),
                _ => count = Some(args.number(&COUNT)?),
            }
        }
        if count.is_some() && !full {
            return Err(Failure::Conflict("COUNT needs FULL"));
        }
        let most = full.then_some(count.unwrap_or(DEFAULT_COUNT) as usize);
        Call::run(context, name, KeyAccess::Read, |call| report(call, owner, most, group))
    }
}

fn report(
    call: &mut Call,
    owner: Option<&Str>,
    most: Option<usize>,
    group: Option<GroupId>,
) -> Result<(), Failure> {
    let (status, lease, leases, in_group, awaits_repair) = call.read(owner, |view| {
        let lease = owner.map(|owner| {
            view.lease(owner.bytes(), None).map(|lease| (owner.bytes().to_vec(), lease))
        });
        let in_group = group.as_ref().map(|id| view.group(id));
        Ok((
            view.status()?,
            lease,
            most.map(|most| view.leases(most)),
            in_group,
            view.awaits_repair(),
        ))
    })?;
    let (name, now) = (&call.names.name, call.now);
    if awaits_repair {
        call.engine.scheduler.plan_visit(name, now);
    }
    let pause = call.engine.terms(name, now).pause;
    let (grace, reason) =
        (pause.map_or(0, |pause| pause.left_ms), pause.map(|pause| pause.reason.to_string()));
    let available =
        if grace > 0 { Some(0) } else { status.limit.map(|limit| (limit - status.used).max(0)) };

    let (scheduler, nobody) = (&call.engine.scheduler, Queue::default());
    let queue = (!call.context.is_replica()).then(|| scheduler.queue(name).unwrap_or(&nobody));
    let position = owner.map(|owner| Some(queue?.position(owner.bytes())? as i64));
    let describe = |waiter| {
        let client_id = scheduler.connection_of(waiter);
        WaiterReply { waiter, waited_ms: now.ms_since(waiter.since_us), client_id }
    };
    let line = most
        .map(|most| queue.unwrap_or(&nobody).iter().take(most).map(describe).collect::<Vec<_>>());

    let waiting = queue.zip(group).map(|(queue, id)| queue.group(&id));
    let group_waiters = in_group.map(|_| waiting.map(|(waiters, _)| waiters as i64));
    let group_limit = in_group.map(|group| group.limit.or(waiting.and_then(|(_, limit)| limit)));

    call.context.reply_map(&[
        ("limit", Some(&status.limit)),
        ("limit_set", Some(&status.limit_is_set)),
        ("used", Some(&status.used)),
        ("available", Some(&available)),
        ("holders", Some(&status.holders)),
        ("waiters", Some(&queue.map(|queue| queue.len() as i64))),
        ("token", Some(&status.token)),
        ("grace", Some(&grace)),
        ("lease", if_any(&lease)),
        ("position", if_any(&position)),
        ("leases", if_any(&leases)),
        ("queue", if_any(&line)),
        ("group_used", if_any(&in_group.map(|group| group.used))),
        ("group_waiters", if_any(&group_waiters)),
        ("group_limit", if_any(&group_limit)),
        ("grace_reason", if_any(&reason.as_ref().map(String::as_bytes))),
    ]);
    Ok(())
}
