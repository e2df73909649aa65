use std::fmt::Display;

use redis_semaphore_core::{Lease, Queue, Waiter};

use super::arguments::{Arguments, COUNT};
use super::lease::shown_expiry;
use super::{Call, DO_NOT_CACHE, Failure};
use crate::server::{Argument, Command, Context, KeyAccess, Reply, Spec, Str};

const DEFAULT_COUNT: i64 = 100;

pub struct Status;

impl Command for Status {
    const SPEC: Spec = Spec {
        name: c"sem.status",
        summary: c"Shows a semaphore's limit and use, and who holds and who waits.",
        complexity: c"O(log N) for N holders; OWNER adds O(its position), FULL adds O(count)",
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
        ],
    };

    fn run(context: &Context, args: &[Str]) -> Result<(), impl Display> {
        let mut args = Arguments::new(args);
        let name = args.name()?;
        let (mut owner, mut full, mut count) = (None, false, None);
        while let Some(option) = args.option(&["OWNER", "FULL", "COUNT"])? {
            match option {
                "OWNER" => owner = Some(args.owner()?),
                "FULL" => full = true,
                _ => count = Some(args.number(&COUNT)?),
            }
        }
        if count.is_some() && !full {
            return Err(Failure::Conflict("COUNT needs FULL"));
        }
        let most = full.then_some(count.unwrap_or(DEFAULT_COUNT) as usize);
        Call::run(context, name, KeyAccess::Read, |call| report(call, owner, most))
    }
}

fn report(call: &mut Call, owner: Option<&Str>, most: Option<usize>) -> Result<(), Failure> {
    let (status, lease, leases) = call.read(owner, |view| {
        let lease = owner.map(|owner| {
            view.lease(owner.bytes(), None).map(|lease| (owner.bytes().to_vec(), lease))
        });
        Ok((view.status()?, lease, most.map(|most| view.leases(most))))
    })?;
    let grace =
        call.state.failover.pause_for(&call.name, call.now).map_or(0, |pause| pause.left_ms);
    let available =
        if grace > 0 { Some(0) } else { status.limit.map(|limit| (limit - status.used).max(0)) };

    let (waiters, nobody) = (&call.state.waiters, Queue::default());
    let queue = (!call.context.is_replica()).then(|| waiters.queue(&call.name).unwrap_or(&nobody));
    let position = owner.map(|owner| Some(queue?.position(owner.bytes())? as i64));
    let describe = |waiter| WaiterReply::new(waiter, call);
    let line = most
        .map(|most| queue.unwrap_or(&nobody).iter().take(most).map(describe).collect::<Vec<_>>());

    call.context.reply_map(&[
        ("limit", Some(&status.limit)),
        ("limit_set", Some(&status.limit_is_set)),
        ("used", Some(&status.used)),
        ("available", Some(&available)),
        ("holders", Some(&status.holders)),
        ("waiters", Some(&queue.map(|queue| queue.len() as i64))),
        ("token", Some(&status.token)),
        ("grace", Some(&grace)),
        ("lease", if_asked(&lease)),
        ("position", if_asked(&position)),
        ("leases", if_asked(&leases)),
        ("queue", if_asked(&line)),
    ]);
    Ok(())
}

fn if_asked(value: &Option<impl Reply>) -> Option<&dyn Reply> {
    value.as_ref().map(|value| value as _)
}

impl Reply for (Vec<u8>, Lease) {
    fn send(&self, context: &Context) {
        let (owner, Lease { expires_at, record }) = self;
        context.reply_map(&[
            ("owner", Some(&owner.as_slice())),
            ("token", Some(&record.token)),
            ("permits", Some(&record.permits)),
            ("acquired_at", Some(&record.acquired_at)),
            ("expires_at", Some(&shown_expiry(*expires_at))),
            ("slot", Some(&record.slot)),
        ]);
    }
}

struct WaiterReply<'a> {
    waiter: &'a Waiter,
    waited_ms: i64,
    client_id: Option<i64>,
}

impl<'a> WaiterReply<'a> {
    fn new(waiter: &'a Waiter, call: &Call) -> Self {
        let client_id = call.state.waiters.client_id(waiter.ticket).map(u64::cast_signed);
        Self { waiter, waited_ms: call.now.ms_since(waiter.since_us), client_id }
    }
}

impl Reply for WaiterReply<'_> {
    fn send(&self, context: &Context) {
        context.reply_map(&[
            ("owner", Some(&&*self.waiter.owner)),
            ("permits", Some(&self.waiter.request.permits())),
            ("priority", Some(&i64::from(self.waiter.request.priority))),
            ("waited", Some(&self.waited_ms)),
            ("client_id", Some(&self.client_id)),
        ]);
    }
}
